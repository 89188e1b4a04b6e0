"""Samples from ONNX's own `test_data_set_N` folders, which also hold the expected outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxsmith.data.samples import FileSample
from onnxsmith.errors import InputError, one_line
from onnxsmith.model.signature import Feed, Outputs, Signature, TensorSpec

_PREFIX = "test_data_set_"


@dataclass(frozen=True)
class RecordedRun(FileSample):
    signature: Signature
    label: None = None

    def feeds(self) -> list[Feed]:
        specs = self.signature.inputs
        return [dict(zip((spec.name for spec in specs), self._read("input", specs), strict=True))]

    def expected(self) -> Outputs:
        return self._read("output", self.signature.outputs)

    def _read(self, side: str, specs: Sequence[TensorSpec]) -> list[Any]:
        paths = [self.path / f"{side}_{index}.pb" for index in range(len(specs))]
        if missing := [path for path in paths if not path.is_file()]:
            raise InputError(f"{missing[0]}: is missing; the model has {len(specs)} {side}s.")
        return [_read_value(path, spec) for path, spec in zip(paths, specs, strict=True)]


def recorded_runs(folder: Path) -> list[Path]:
    if folder.name.startswith(_PREFIX) and folder.is_dir():
        return [folder]
    runs = (path for path in folder.glob(f"{_PREFIX}*") if path.is_dir())
    return sorted(runs, key=lambda path: (len(path.name), path.name))


def _read_value(path: Path, spec: TensorSpec) -> Any:
    import onnx
    from google.protobuf.message import DecodeError

    content, helper = path.read_bytes(), onnx.numpy_helper
    try:
        if spec.type.startswith("seq"):
            return helper.to_list(onnx.SequenceProto.FromString(content))
        if spec.type.startswith("map"):
            return helper.to_dict(onnx.MapProto.FromString(content))
        if spec.type.startswith("optional"):
            return helper.to_optional(onnx.OptionalProto.FromString(content))
        tensor = onnx.TensorProto.FromString(content)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError("its values lie in another file")
        return helper.to_array(tensor)
    except (DecodeError, ValueError, TypeError, KeyError) as error:
        raise InputError(
            f"{path}: is not a saved value for {spec} ({one_line(error, 120)}). Save it again."
        ) from error
