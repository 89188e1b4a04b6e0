"""Stand-in inputs, for a search without data and for probes that hold no user's sample."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from onnxsmith.data.samples import Samples
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Array, Feed, Port, Shapes, Signature

_GUESSED_LENGTH = 16
_GUESSED_SIDE = 224
_PHOTO_SIZE = (640, 480)


@dataclass(frozen=True)
class Generated:
    signature: Signature
    shapes: Shapes
    index: int
    table_sizes: Mapping[str, int]  # for inputs that are known to index a table
    label: None = None

    @property
    def name(self) -> str:
        return f"generated input {self.index}"

    def feeds(self) -> list[Feed]:
        random = np.random.default_rng(self.index)
        shapes = guessed_shapes(self.signature) | self.shapes
        feed = {}
        for port in self.signature.inputs:
            shape = shapes[port.name]
            if rows := self.table_sizes.get(port.name):
                feed[port.name] = random.integers(0, rows, shape).astype(port.dtype)
            else:
                feed[port.name] = _values(port, shape, random, signed=self.index % 2 == 1)
        return [feed]


def generated_samples(
    signature: Signature,
    count: int,
    shapes: Shapes | None = None,
    table_sizes: Mapping[str, int] | None = None,
) -> Samples:
    items = (Generated(signature, shapes or {}, index, table_sizes or {}) for index in range(count))
    return Samples("generated inputs", tuple(items), "generated inputs")


def guessed_shapes(signature: Signature, batch: int = 1) -> Shapes:
    """An axis's name has one size throughout: a state's batch axis need not be its first."""
    sizes: dict[str, int] = {}
    for port in sorted(signature.inputs, key=lambda port: port.fixed_size(0) is not None):
        for name, size in zip(port.shape, _guess_shape(port, batch), strict=True):
            if isinstance(name, str):
                sizes.setdefault(name, size)
    return {
        port.name: tuple(
            sizes[name] if isinstance(name, str) else size
            for name, size in zip(port.shape, _guess_shape(port, batch), strict=True)
        )
        for port in signature.inputs
    }


def _guess_shape(port: Port, batch: int) -> tuple[int, ...]:
    guesses = [batch, *[_GUESSED_LENGTH] * len(port.shape)]
    if len(port.shape) == 4:
        guesses = [
            batch,
            _GUESSED_SIDE if port.fixed_size(3) in (1, 3) else 3,
            *[_GUESSED_SIDE] * 2,
        ]
    return tuple(port.fixed_size(axis) or guesses[axis] for axis in range(len(port.shape)))


def _values(port: Port, shape: tuple[int, ...], random: np.random.Generator, signed: bool) -> Array:
    if port.dtype is None:
        raise InputError(f"The input {port} is not a plain tensor, which is not supported.")
    if port.kind == "O":
        return np.full(shape, "text", object)
    if "size" in port.name.lower() and shape[1:] == (2,):  # of the photo that a detector is shown
        return np.full(shape, _PHOTO_SIZE, port.dtype)
    if "mask" in port.name.lower() or (port.kind != "f" and len(shape) < 2):
        return np.ones(shape, port.dtype)
    if port.kind == "f":
        # Scalars and vectors are often scales or rates, which must be positive.
        return np.asarray(random.uniform(-(signed and len(shape) > 1), 1, shape), port.dtype)
    if port.dtype == np.uint8:
        return random.integers(0, 256, shape, np.uint8)
    # Nothing says how large an index may be: 0 and 1 fit every table but that of token types.
    return random.integers(0, 1 if "type" in port.name.lower() else 2, shape).astype(port.dtype)
