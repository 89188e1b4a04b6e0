"""Where an export's files go. Nothing is written over but an earlier file of the same name."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self, get_args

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

    def check(self, has_text_tower: bool) -> None:
        path = self.path
        if path.exists() and path.is_dir() != self.is_folder:
            raise InputError(
                f"{path}: is a {'file' if self.is_folder else 'folder'}. Choose another name."
            )
        if self.format == "triton":
            models = [self.name, *[f"{self.name}-text"] * has_text_tower]
            taken = [path / each for each in models if (path / each).exists()]
        elif self.is_folder:
            taken = [path] if path.exists() and any(path.iterdir()) else []
        else:  # as the weights or as another graph, these would count as a part of it
            own = {path.with_suffix(".bin"), *parts_beside(path)}
            is_again = path.exists() and (has_text_tower or self.format == "openvino")
            wrong = ".bin" if self.format == "onnx" else ".onnx"
            taken = [p for p in own if p.suffix != wrong and p.exists() and not is_again]
        if taken:
            raise InputError(f"{taken[0]}: is in the way. Remove it, or choose another -o.")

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
