"""Settings that travel inside an ONNX file, as metadata, rather than in files beside it."""

import ast
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import onnx

from onnxsmith.model.generation import GENERATION_NAME
from onnxsmith.model.graph_files import read_structure
from onnxsmith.model.locate import (
    MODULES_NAME,
    OLD_YOLO_HEAD,
    SIDECARS,
    ULTRALYTICS_NAME,
    ModelFiles,
)

KEY_PREFIX = "onnxsmith/"  # and then the name that the file would have
_EMBEDDED = (*SIDECARS, MODULES_NAME, GENERATION_NAME)
_OLD_YOLO_SIDE = 640
_NO_LITERAL = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def with_embedded_settings(model: ModelFiles, folder: Path) -> ModelFiles:
    """Unpack them into `folder`. They go before files beside the model, which may be another's."""
    skeleton = read_structure(model.graph)
    metadata = {entry.key: entry.value for entry in skeleton.metadata_props}
    files = {
        name: text
        for key, text in metadata.items()
        if (name := key.removeprefix(KEY_PREFIX)) != key and name in _EMBEDDED
    }
    if "imgsz" in metadata and "task" in metadata:
        files[ULTRALYTICS_NAME] = json.dumps(_literals(metadata))
    elif {"stride", "names"} <= metadata.keys() and _has_rows_of_boxes(skeleton.graph):
        old = {"imgsz": _OLD_YOLO_SIDE, **_literals(metadata), "head": OLD_YOLO_HEAD}
        files[ULTRALYTICS_NAME] = json.dumps(old)
    with suppress(KeyError, *_NO_LITERAL):
        names = ast.literal_eval(metadata["names"])  # as Ultralytics writes its classes
        names = dict(enumerate(names) if isinstance(names, list) else names)
        files.setdefault("config.json", json.dumps({"id2label": names}))
    if labels := _class_labels(skeleton.graph):
        files.setdefault("config.json", json.dumps({"id2label": dict(enumerate(labels))}))
    return with_settings(model, files, folder)


def _literals(metadata: dict[str, str]) -> dict[str, object]:
    """Ultralytics writes each value as Python prints it."""
    found: dict[str, object] = {key: metadata[key] for key in ("task", "head") if key in metadata}
    if "head" not in found and "detr" in metadata.get("description", "").lower():
        found["head"] = "RTDETRDecoder"  # older versions name only the model
    for key in ("imgsz", "stride"):
        with suppress(KeyError, *_NO_LITERAL):
            found[key] = json.loads(json.dumps(ast.literal_eval(metadata[key])))
    return found


def _has_rows_of_boxes(graph: onnx.GraphProto) -> bool:
    """YOLOv5's classifiers have the metadata of its detectors."""
    return any(len(each.type.tensor_type.shape.dim) == 3 for each in graph.output[:1])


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
