"""Stand-in inputs, for a search without data and for probes that hold no user's sample."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from onnxsmith.data.samples import Samples
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Array, Feed, Shapes, Signature, TensorSpec

_GUESSED_LENGTH = 16
_GUESSED_SIDE = 224
_ORIGINAL_SIZE = (640, 480)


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
        for spec in self.signature.inputs:
            shape = shapes[spec.name]
            if rows := self.table_sizes.get(spec.name):
                feed[spec.name] = random.integers(0, rows, shape).astype(spec.dtype)
            else:
                feed[spec.name] = _values(spec, shape, random, signed=self.index % 2 == 1)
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
    for spec in sorted(signature.inputs, key=lambda spec: spec.fixed_size(0) is not None):
        for name, size in zip(spec.shape, _guess_shape(spec, batch), strict=True):
            if isinstance(name, str):
                sizes.setdefault(name, size)
    return {
        spec.name: tuple(
            sizes[name] if isinstance(name, str) else size
            for name, size in zip(spec.shape, _guess_shape(spec, batch), strict=True)
        )
        for spec in signature.inputs
    }


def _guess_shape(spec: TensorSpec, batch: int) -> tuple[int, ...]:
    guesses = [batch, *[_GUESSED_LENGTH] * len(spec.shape)]
    if len(spec.shape) == 4:
        guesses = [
            batch,
            _GUESSED_SIDE if spec.fixed_size(3) in (1, 3) else 3,
            *[_GUESSED_SIDE] * 2,
        ]
    return tuple(spec.fixed_size(axis) or guesses[axis] for axis in range(len(spec.shape)))


def _values(
    spec: TensorSpec, shape: tuple[int, ...], random: np.random.Generator, signed: bool
) -> Array:
    if spec.dtype is None:
        raise InputError(f"The input {spec} is not a plain tensor, which is not supported.")
    if spec.kind == "O":
        return np.full(shape, "text", object)
    if "size" in spec.name.lower() and shape[1:] == (2,):  # of the image that a detector is shown
        return np.full(shape, _ORIGINAL_SIZE, spec.dtype)
    if "mask" in spec.name.lower() or (spec.kind != "f" and len(shape) < 2):
        return np.ones(shape, spec.dtype)
    if spec.kind == "f":
        # Scalars and vectors are often scales or rates, which must be positive.
        return np.asarray(random.uniform(-(signed and len(shape) > 1), 1, shape), spec.dtype)
    if spec.dtype == np.uint8:
        return random.integers(0, 256, shape, np.uint8)
    # Nothing says how large an index may be: 0 and 1 fit every table but that of token types.
    return random.integers(0, 1 if "type" in spec.name.lower() else 2, shape).astype(spec.dtype)
