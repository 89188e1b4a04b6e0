"""Settings that travel inside an ONNX file, as metadata, rather than in files beside it."""

import ast
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import onnx

from onnxsmith.model.graph_files import read_structure
from onnxsmith.model.locate import SIDECARS, ModelFiles

KEY_PREFIX = "onnxsmith/"  # and then the name that the file would have


def with_embedded_settings(model: ModelFiles, folder: Path) -> ModelFiles:
    """Unpack them into `folder`. They go before files beside the model, which may be another's."""
    skeleton = read_structure(model.graph)
    metadata = {entry.key: entry.value for entry in skeleton.metadata_props}
    files = {
        name: metadata[KEY_PREFIX + name] for name in SIDECARS if KEY_PREFIX + name in metadata
    }
    with suppress(KeyError, ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        names = dict(ast.literal_eval(metadata["names"]))  # as Ultralytics writes its classes
        files.setdefault("config.json", json.dumps({"id2label": names}))
    if labels := _class_labels(skeleton.graph):
        files.setdefault("config.json", json.dumps({"id2label": dict(enumerate(labels))}))
    return with_settings(model, files, folder)


def _class_labels(graph: onnx.GraphProto) -> list[str]:
    """As the classifiers of `ai.onnx.ml` list them."""
    attributes = (attribute for node in graph.node for attribute in node.attribute)
    lists = [each for each in attributes if each.name.startswith("classlabels_")]
    for each in lists[-1:]:
        return [name.decode(errors="replace") for name in each.strings] or list(map(str, each.ints))
    return []


def with_settings(model: ModelFiles, files: dict[str, str], folder: Path) -> ModelFiles:
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return replace(model, sidecar_folders=(folder, *model.sidecar_folders))
