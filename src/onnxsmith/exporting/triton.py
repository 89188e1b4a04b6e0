"""A model's `config.pbtxt`, for Triton Inference Server."""

from google.protobuf.text_encoding import CEscape

from onnxsmith.errors import InputError
from onnxsmith.model.signature import Signature, TensorSpec

CONFIG_NAME, VERSION_NAME = "config.pbtxt", "1"


def triton_config(name: str, backend: str, signature: Signature, is_for_gpu: bool) -> str:
    """The batch is an axis like any other: a model's rows need not be independent."""
    lines = [f"name: {_quoted(name)}", f'backend: "{backend}"', "max_batch_size: 0"]
    for role, specs in (("input", signature.inputs), ("output", signature.outputs)):
        lines += [f"{role} {{ {_fields(spec)} }}" for spec in specs]
    lines.append(f"instance_group {{ kind: KIND_{'GPU' if is_for_gpu else 'CPU'} }}")
    return "\n".join(lines) + "\n"


def check_for_triton(signature: Signature) -> None:
    for spec in (*signature.inputs, *signature.outputs):
        if spec.dtype is None:
            raise InputError(f"Triton takes only tensors, and {spec} is none.")


def _fields(spec: TensorSpec) -> str:
    assert spec.dtype is not None
    element = spec.dtype.name.upper().replace("FLOAT", "FP").replace("OBJECT", "STRING")
    sizes = [size if isinstance(size, int) else -1 for size in spec.shape]
    dims = f"dims: {sizes}" if sizes else "dims: [1] reshape { }"  # its way to say a scalar
    return f"name: {_quoted(spec.name)} data_type: TYPE_{element} {dims}"


def _quoted(text: str) -> str:
    return f'"{CEscape(text.encode(), as_utf8=False)}"'
