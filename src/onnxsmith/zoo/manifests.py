"""Read a manifest in the ONNX Model Zoo's format: the zoo's own, or a team's."""

import json
import re
from pathlib import PurePosixPath
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from onnxsmith.data.image_settings import CONFIG_NAME
from onnxsmith.errors import InputError, one_line
from onnxsmith.files import leaves_its_folder
from onnxsmith.zoo.entries import ZOO_TASKS, Entry, File, Sha256, Size, ZooTask

ONNX_ZOO = "the ONNX Model Zoo"
_TASKS_BY_TAG: dict[str, ZooTask] = {  # the first that a model has
    **{task: task for task in ZOO_TASKS},
    "preprocessing": "other",
    "fcn": "segmentation",
    "duc": "segmentation",
    "ultraface": "detection",
    "object-detection-segmentation": "detection",
    "body-analysis": "face-analysis",
    "roberta": "text-classification",
    "gpt-2": "text-generation",
    "t5": "text-generation",
    "machine-comprehension": "question-answering",
}
_PRECISIONS = {"int8": "int8", "qdq": "int8", "int4": "int4", "fp16": "fp16", "bf16": "bf16"}
# The manifest has no preprocessing. By their READMEs, these families take ImageNet's usual one.
_USUAL_FAMILIES = re.compile(
    r"resnet\d+-v|mobilenetv2|squeezenet1\.1|vgg\d+-(bn-)?\d|shufflenet-v2"
)
_USUAL_WORDS = "shorter side to 256, centre crop 224x224, ImageNet's mean and std"
_USUAL_SETTINGS = {
    "size": {"shortest_edge": 256},
    "crop_size": 224,
    "image_mean": (0.485, 0.456, 0.406),
    "image_std": (0.229, 0.224, 0.225),
}


class _Extra(Struct):
    path: str
    sha: Sha256
    bytes: Size


class _Metadata(Struct):
    model_sha: Sha256
    model_bytes: Size
    tags: list[str] = []
    model_with_data_path: str | None = None
    model_with_data_sha: Sha256 | None = None
    model_with_data_bytes: Size | None = None
    license: str | None = None
    extra_files: list[_Extra] = []


class _Listed(Struct):
    model_path: str
    metadata: _Metadata
    model: str = ""
    opset_version: int | None = None


def parse_manifest(content: bytes, where: str) -> list[Entry]:
    entries: dict[str, Entry] = {}
    place = ""
    try:
        for number, fields in enumerate(
            msgspec.convert(json.loads(content), list[dict[str, Any]]), 1
        ):
            place = f"entry {number}, {fields.get('model_path')!r}: "
            entry = _entry(msgspec.convert(fields, _Listed, strict=False), where)
            if (other := entries.setdefault(entry.name.casefold(), entry)) is not entry:
                raise ValueError(f"{other.folder}/{other.graph} has that name too; rename one")
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise InputError(
            f"{where}: is not a manifest in the ONNX Model Zoo's format "
            f"({one_line(f'{place}{error}', 300)})."
        ) from error
    return list(entries.values())


def with_known_preprocessing(entry: Entry) -> Entry:
    """For an entry of the ONNX Model Zoo itself."""
    if entry.task != "image-classification" or not _USUAL_FAMILIES.match(entry.name):
        return entry
    settings: dict[str, Any] = {CONFIG_NAME: _USUAL_SETTINGS}
    return replace(entry, preprocessing=_USUAL_WORDS, settings=settings)


def _entry(listed: _Listed, where: str) -> Entry:
    own, path = listed.metadata, _path(listed.model_path)
    if path.suffix.lower() != ".onnx":
        raise ValueError(f"{listed.model_path!r} is no .onnx file")
    files = [File(path.name, own.model_bytes, own.model_sha.lower())]
    files += [File(str(_path(each.path)), each.bytes, each.sha.lower()) for each in own.extra_files]
    if len({file.path.casefold() for file in files}) < len(files):
        raise ValueError(f"{listed.model_path!r} has two files of one name")
    archive = None
    if own.model_with_data_path:
        if own.model_with_data_sha is None or own.model_with_data_bytes is None:
            raise ValueError(f"{own.model_with_data_path!r} lacks its hash or its size")
        packed = str(_path(own.model_with_data_path))
        archive = File(packed, own.model_with_data_bytes, own.model_with_data_sha.lower())
    name = path.parent.name if path.stem == "model" and path.parent.name else path.stem
    words = re.split(r"[^a-z\d]+", f"{path.stem} {listed.model}".lower())
    return Entry(
        name=name,
        title=listed.model or name,
        task=_task(own.tags),
        listed_in=where,
        precision=next((_PRECISIONS[word] for word in words if word in _PRECISIONS), "fp32"),
        opset=listed.opset_version,
        licence=own.license,
        folder=str(path.parent),
        files=tuple(files),
        graph=path.name,
        archive=archive,
    )


def _path(written: str) -> PurePosixPath:
    path = PurePosixPath(written.strip().replace("\\", "/"))
    if leaves_its_folder(str(path)) or not path.name or not written.strip().isprintable():
        raise ValueError(f"{written!r} is not a path below the manifest's folder")
    return path


def _task(written: list[str]) -> ZooTask:
    tags = {"-".join(tag.lower().replace("_", " ").split()) for tag in written}
    if task := next((task for tag, task in _TASKS_BY_TAG.items() if tag in tags), None):
        return task
    if "classification" in tags:
        return "text-classification" if "text" in tags else "image-classification"
    return "other"
