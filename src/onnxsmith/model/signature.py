"""A model's inputs and outputs, in ONNX Runtime's terms."""

import re
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Array = NDArray[Any]
Feed = dict[str, Array]
Outputs = list[Any]  # arrays, but for sequence and map ports
Shapes = dict[str, tuple[int, ...]]

_STATE_NAME = re.compile(r"state(?!s$)|cache|past|^(initial_)?[hc]x?(_?(\d+|in))?$")
_NUMPY_TYPES: dict[str, np.dtype[Any]] = {
    "tensor(float)": np.dtype("float32"),
    "tensor(double)": np.dtype("float64"),
    "tensor(string)": np.dtype("object"),
    **{
        f"tensor({name})": np.dtype(name)
        for name in (
            *("float16", "bool"),
            *("int8", "int16", "int32", "int64"),
            *("uint8", "uint16", "uint32", "uint64"),
        )
    },
}


def format_shape(shape: Sequence[int | str | None]) -> str:
    return "x".join("?" if size is None else str(size) for size in shape) or "scalar"


def tensor_type(dtype: np.dtype[Any]) -> str:
    return next(name for name, known in _NUMPY_TYPES.items() if known == dtype)


def feed_bytes(feed: Feed) -> int:
    return sum(array.nbytes for array in feed.values())


def shapes_of(feed: Feed) -> Shapes:
    return {name: array.shape for name, array in feed.items()}


class Runner(Protocol):
    def __call__(self, names: Sequence[str] | None, feed: Feed, /) -> Outputs:
        """Safe under threads. The arrays that it returns are the caller's own."""


class TensorSpec(Struct, frozen=True):
    """One input or output, with the attributes of `onnxruntime.NodeArg`."""

    name: str
    type: str
    shape: list[int | str | None]  # empty for a scalar, and where the rank is unknown

    @property
    def dtype(self) -> "np.dtype[Any] | None":
        """None for sequences, maps, and element types that NumPy lacks."""
        return _NUMPY_TYPES.get(self.type)

    @property
    def kind(self) -> str:
        """NumPy's letter for the element type: "f" for floats, "i" for signed integers."""
        return "?" if self.dtype is None else self.dtype.kind

    @property
    def is_dynamic(self) -> bool:
        return not all(isinstance(size, int) for size in self.shape)

    def fixed_size(self, axis: int) -> int | None:
        size = self.shape[axis] if self.shape else None
        return size if isinstance(size, int) else None

    def accepts_shape(self, shape: Sequence[int]) -> bool:
        if not self.shape:
            return True
        return len(shape) == len(self.shape) and all(
            declared == size or not isinstance(declared, int)
            for declared, size in zip(self.shape, shape, strict=True)
        )

    def __str__(self) -> str:
        element = self.type if self.kind in "?O" else self.dtype
        return f"{self.name!r} ({element} [{', '.join(format_shape([s]) for s in self.shape)}])"


class Signature(Struct, frozen=True):
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    def describe_inputs(self) -> str:
        return ", ".join(map(str, self.inputs))

    def carried_states(self) -> list[TensorSpec]:
        """Inputs that look like a state: named so, and with an output of the same rank."""
        return [
            spec
            for spec in self.inputs
            if len(self.inputs) > 1 and spec.kind == "f" and _STATE_NAME.search(spec.name.lower())
            if any(len(output.shape) == len(spec.shape) for output in self.outputs)
        ]
