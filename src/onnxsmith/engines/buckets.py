"""Run a call on a graph that was compiled for its shape, or for one that it can be padded to."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from msgspec import Struct

from onnxsmith.model.signature import Feed, Outputs, Runner, Shapes, Signature

_SHAPES_REMEMBERED = 4096


class Padding(Struct, frozen=True):
    """The axes that are as long as the sequence, by port. Zeros at their ends change nothing."""

    inputs: dict[str, tuple[int, ...]]
    outputs: dict[str, tuple[int, ...]]

    def length(self, shapes: Shapes) -> int:
        name, axes = next(iter(self.inputs.items()))
        return shapes[name][axes[0]]

    def at_length(self, shapes: Shapes, length: int) -> Shapes:
        return {
            name: tuple(
                length if axis in self.inputs.get(name, ()) else size
                for axis, size in enumerate(shape)
            )
            for name, shape in shapes.items()
        }

    def cut(self, name: str, output: np.ndarray, length: int) -> np.ndarray:
        for axis in self.outputs.get(name, ()):
            output = output[(slice(None),) * axis + (slice(length),)]
        return np.asarray(output, order="C")


class Buckets(Struct, frozen=True):
    shapes: tuple[Shapes, ...]  # the shortest first
    padding: Padding | None = None


def padded(feed: Feed, shapes: Shapes) -> Feed:
    filled = {}
    for name, array in feed.items():
        filled[name] = np.zeros(shapes[name], array.dtype)
        filled[name][tuple(map(slice, array.shape))] = array
    return filled


def grown_axes(names: list[str], alone: Outputs, filled: Outputs) -> dict[str, tuple[int, ...]]:
    """By output, from the answers to a feed and to its padded copy."""
    grown = {
        name: tuple(
            axis for axis, (a, b) in enumerate(zip(x.shape, y.shape, strict=False)) if a != b
        )
        for name, x, y in zip(names, alone, filled, strict=True)
    }
    return {name: axes for name, axes in grown.items() if axes}


def in_buckets(
    buckets: Buckets, runners: Sequence[Runner], general: Runner, signature: Signature
) -> Runner:
    inputs = [spec.name for spec in signature.inputs]
    outputs = [spec.name for spec in signature.outputs]
    padding = buckets.padding

    @lru_cache(_SHAPES_REMEMBERED)
    def route(*sizes: tuple[int, ...]) -> tuple[Runner, Shapes | None, int]:
        """With the shapes to pad to, if any, and the length to cut back to."""
        shapes = dict(zip(inputs, sizes, strict=True))
        for bucket, runner in zip(buckets.shapes, runners, strict=True):
            if bucket == shapes:
                return runner, None, 0
            if padding and all(len(bucket[name]) == len(shapes[name]) for name in inputs):
                length = padding.length(shapes)
                is_shorter = 0 < length < padding.length(bucket)
                if is_shorter and padding.at_length(bucket, length) == shapes:
                    return runner, bucket, length
        return general, None, 0

    def run(names: Sequence[str] | None, feed: Feed, /) -> Outputs:
        runner, bucket, length = route(*[feed[name].shape for name in inputs])
        if bucket is None or padding is None:
            return runner(names, feed)
        answers = zip(names or outputs, runner(names, padded(feed, bucket)), strict=True)
        return [padding.cut(name, output, length) for name, output in answers]

    return run
