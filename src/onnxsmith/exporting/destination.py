"""Where an export's files go. Nothing is written over but an earlier file of the same name."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self, get_args

from onnxsmith.bundle.checksums import file_record
from onnxsmith.bundle.manifest import Manifest
from onnxsmith.bundle.writing import check_writable
from onnxsmith.errors import InputError
from onnxsmith.exporting.records import Format
from onnxsmith.model.locate import parts_beside
from onnxsmith.scratch import scratch_folder

_FORMAT_OF_SUFFIX: dict[str, Format] = {".onnx": "onnx", ".xml": "openvino"}
Files = Mapping[str, Path | bytes]  # by their names relative to the destination's folder


@dataclass(frozen=True)
class Destination:
    path: Path  # as the user gave it
    format: Format
    name: str  # of the model, for Triton

    @classmethod
    def of(cls, bundle: Path, path: Path, written: str | None) -> Self:
        if path.suffix.lower() in (".engine", ".plan", ".trt"):
            raise InputError(f"{path}: TensorRT's engines are built by `onnxsmith compile`.")
        implied = _FORMAT_OF_SUFFIX.get(path.suffix.lower())
        known = (
            each for each in get_args(Format) if each == (written or implied or "onnx").lower()
        )
        if (chosen := next(known, None)) is None:
            raise InputError(
                f"Unknown format {written!r}. Choose from {', '.join(get_args(Format))}."
            )
        if implied not in (None, chosen):
            wanted = {"onnx": "FILE.onnx or ", "openvino": "FILE.xml or "}.get(chosen, "")
            raise InputError(f"{path}: is no name for the format {chosen}. Give {wanted}a folder.")
        if path.resolve().is_relative_to(bundle.resolve()):
            raise InputError(f"{path}: lies inside the bundle. Choose a place outside it.")
        return cls(path, chosen, bundle.resolve().stem)

    @property
    def is_folder(self) -> bool:
        return self.path.suffix.lower() not in _FORMAT_OF_SUFFIX

    @property
    def folder(self) -> Path:
        return self.path if self.is_folder else self.path.parent

    @property
    def stem(self) -> str:
        return "model" if self.is_folder else self.path.stem

    def check(self, manifest: Manifest) -> None:
        path = self.path
        if path.exists() and path.is_dir() != self.is_folder:
            raise InputError(
                f"{path}: is a {'file' if self.is_folder else 'folder'}. Choose another name."
            )
        if path.is_file() and file_record(path) == manifest.files[manifest.variants[-1].graph]:
            raise InputError(f"{path}: is the bundle's own source model. Choose another -o.")
        if taken := [each for each in self._must_be_free(manifest) if each.exists()]:
            raise InputError(f"{taken[0]}: is in the way. Remove it, or choose another -o.")
        check_writable(self.folder)

    def _must_be_free(self, manifest: Manifest) -> list[Path]:
        path = self.path
        if self.format == "triton":
            names = [self.name, f"{self.name}-text"] if manifest.text_tower else [self.name]
            return [path / name for name in names]
        if self.is_folder:
            return [path] if path.exists() and any(path.iterdir()) else []
        if path.exists() and (manifest.text_tower or self.format == "openvino"):
            return []  # an earlier export, whose other files are replaced with it
        # These would be taken for its weights, or for another of its graphs.
        if self.format == "openvino":
            return [path.with_suffix(".bin")]
        return list(parts_beside(path))

    def write(self, files: Files) -> None:
        """All are whole before any is moved in, and a graph comes after its weights."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with scratch_folder(self.folder) as scratch:
            for name, content in files.items():
                (staged := scratch / name).parent.mkdir(parents=True, exist_ok=True)
                if isinstance(content, Path):
                    shutil.move(content, staged)
                else:
                    staged.write_bytes(content)
            for each in sorted(
                scratch.iterdir(), key=lambda path: path.suffix in _FORMAT_OF_SUFFIX
            ):
                each.replace(self.folder / each.name)
