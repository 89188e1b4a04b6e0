"""Read, validate, copy and write an ONNX file together with its external weights."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, Message

from onnxsmith.errors import InputError, one_line
from onnxsmith.model.generation import decoder_beside, has_decoder
from onnxsmith.model.signature import Signature, TensorSpec
from onnxsmith.model.skeleton import read_skeleton
from onnxsmith.model.weight_paths import weight_file

GRAPH_NAME = "model.onnx"
# Protobuf stops at 2 GB; below this size one self-contained file is the handier form.
SINGLE_FILE_LIMIT = 1_500_000_000

_OTHER_FORMATS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model. Run `git lfs pull`.",
    b"PK\x03\x04": "is a zip archive (a PyTorch checkpoint?), not ONNX. Name it .pt or .pt2.",
    b"<?xml": "is XML (OpenVINO's IR?), not ONNX. Give the model that it was made from.",
    b"<": "is a web page, not ONNX. Download the raw file.",
}


def read_structure(path: Path) -> onnx.ModelProto:
    """The model without its weights, or an error that says what the file is instead."""
    with path.open("rb") as file:
        head = file.read(64).lstrip()
    for magic, explanation in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise InputError(f"{path}: {explanation}")
    damaged = InputError(
        f"{path}: is not an ONNX model, or is cut short ({path.stat().st_size:,} bytes). "
        "Export or download it again."
    )
    try:
        model = read_skeleton(path)
    except DecodeError as error:
        raise damaged from error
    # Protobuf also parses an empty file, and one cut between two fields.
    if not model.graph.output or not model.opset_import:
        raise damaged
    return model


def external_locations(model: onnx.ModelProto) -> dict[str, int]:
    """Each weights file that the model names, with the size that it must at least have."""
    sizes: dict[str, int] = {}
    for tensor in _tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            entry = {field.key: field.value for field in tensor.external_data}
            location = entry.get("location", "")
            end = sum(
                int(entry[key]) for key in ("offset", "length") if entry.get(key, "").isdigit()
            )
            sizes[location] = max(sizes.get(location, 0), end)
    return sizes


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Every tensor, wherever it is nested: initializers, attributes, subgraphs, functions."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None and field.message_type.name != "ValueInfoProto":
            for child in [value] if isinstance(value, Message) else value:
                yield from _tensors(child)


def further_files(path: Path) -> dict[str, int]:
    """The least size of each weights file, and of an encoder's decoder and its weights."""
    own = external_locations(read_structure(path))
    if not has_decoder(path):
        return own
    return own | {decoder_beside(path).name: 0} | further_files(decoder_beside(path))


def weight_files(path: Path) -> dict[str, Path]:
    """The model's further files by their relative names, each checked."""
    return {name: weight_file(path, name, size) for name, size in further_files(path).items()}


def copy_model(path: Path, folder: Path) -> Path:
    """Copy a model byte for byte, as plain files, into a folder of its own."""
    files = weight_files(path)
    name = GRAPH_NAME if GRAPH_NAME not in files else path.name
    if decoder := files.pop(decoder_beside(path).name, None):
        files[decoder_beside(Path(name)).name] = decoder
    for relative, original in {**files, name: path}.items():
        (folder / relative).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original, folder / relative)
    return folder / name


def write_with_input_sizes(path: Path, target: Path, sizes: Mapping[tuple[str, int], int]) -> None:
    """Copy the graph, but no external weights, with sizes declared by input name and axis."""
    model = onnx.load(path, load_external_data=False)
    inputs = {value.name: value.type.tensor_type.shape.dim for value in model.graph.input}
    for (name, axis), size in sizes.items():
        inputs[name][axis].dim_value = size
    target.write_bytes(model.SerializeToString())


def structural_fault(path: Path) -> str | None:
    """What the ONNX checker objects to. It is stricter than the engines are."""
    try:
        onnx.checker.check_model(path)
    except onnx.checker.ValidationError as error:
        return one_line(error)
    return None


def declared_signature(path: Path) -> Signature:
    return signature_of(read_structure(path))


def signature_of(model: onnx.ModelProto) -> Signature:
    """As the file declares it. Weights that are listed as inputs are left out."""

    def spec(value: onnx.ValueInfoProto) -> TensorSpec:
        sizes = value.type.tensor_type.shape.dim
        shape = [
            s.dim_value if s.HasField("dim_value") and s.dim_value >= 0 else s.dim_param or None
            for s in sizes
        ]
        return TensorSpec(value.name, _type_name(value.type), shape)

    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = (value for value in model.graph.input if value.name not in weights)
    return Signature(tuple(map(spec, inputs)), tuple(map(spec, model.graph.output)))


def _type_name(declared: onnx.TypeProto) -> str:
    def element(code: int) -> str:
        names = {number: name for name, number in onnx.TensorProto.DataType.items()}
        return names.get(code, "undefined").lower()

    match declared.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(declared.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(declared.optional_type.elem_type)})"
        case "map_type":
            entries = declared.map_type
            return f"map({element(entries.key_type)},{_type_name(entries.value_type)})"
    return f"tensor({element(declared.tensor_type.elem_type)})"


def read_nodes(path: Path) -> list[ir.Node]:
    """With the shapes of their weights, but not the values."""
    return list(to_ir(read_structure(path)).graph.all_nodes())


def to_ir(model: onnx.ModelProto) -> ir.Model:
    """To look at, not to save: the proto's maps lose their type."""
    for value in _map_values(model):
        value.ClearField("type")
    return ir.from_proto(model)


def has_maps(model: onnx.ModelProto) -> bool:
    """onnx-ir cannot represent them, so no pass that is built on it takes such a model."""
    return bool(_map_values(model))


def _map_values(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    values = (*model.graph.input, *model.graph.output, *model.graph.value_info)
    return [value for value in values if "map(" in _type_name(value.type)]


def weight_bytes(model: ir.Model) -> int:
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    return sum(value.const_value.nbytes for value in values if value.const_value is not None)


def save_model(model: ir.Model, path: Path) -> None:
    if weight_bytes(model) > SINGLE_FILE_LIMIT:
        ir.save(model, path, external_data=f"{path.name}.data")
    else:
        ir.save(ir.external_data.load_to_model(model), path)


def save_proto(model: onnx.ModelProto, path: Path) -> None:
    if has_maps(model):
        path.write_bytes(model.SerializeToString())
    else:
        save_model(ir.from_proto(model), path)
