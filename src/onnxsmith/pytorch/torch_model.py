"""Any PyTorch model in one form: named tensors in, named tensors out."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import torch

from onnxsmith.errors import InputError, one_line
from onnxsmith.model.signature import Feed, Outputs, Signature, TensorSpec, tensor_type
from onnxsmith.pytorch.examples import as_numpy
from onnxsmith.pytorch.library_settings import Library

Call = Callable[[Any, dict[str, Any]], Any]  # (the model, its inputs by name) to its outputs
Axes = dict[str, dict[int, str]]  # for each input, the names of the axes that may vary
BATCH = "batch"
# Those of transformers on tensors' values. The export is compared with PyTorch instead.
_UNTRACEABLE_CHECKS_OFF = {"TRANSFORMERS_DISABLE_TORCH_CHECK": "1"}


class FreeAxis(NamedTuple):
    name: str
    size: int  # in the example: two sequences need not be alike


class Flat(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, call: Call, input_names: Sequence[str]) -> None:
        super().__init__()
        self.model = model
        self.call = call
        self.input_names = list(input_names)

    def named_outputs(self, *inputs: Any) -> dict[str, Any]:
        outputs = self.call(self.model, dict(zip(self.input_names, inputs, strict=True)))
        # A port cannot be an input and an output at once.
        return {
            name: tensor.clone() if any(tensor is given for given in inputs) else tensor
            for name, tensor in _tensors(outputs, "output")
        }

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        return tuple(self.named_outputs(*inputs).values())


def _tensors(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping) or hasattr(value, "_asdict"):
        for key, item in (value if isinstance(value, Mapping) else value._asdict()).items():
            yield from _tensors(item, str(key) if name == "output" else f"{name}_{key}")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _tensors(item, f"{name}_{index}")


def usual_axes(example: Feed) -> Axes:
    """The batch, and the second axis of token ids and of [batch, time, features]."""
    batch = next((len(array) for array in example.values() if array.ndim), None)
    axes: Axes = {name: {} for name in example}
    for name, array in example.items():
        if array.ndim and len(array) == batch:
            axes[name][0] = BATCH
            if array.ndim == 3 or (array.ndim == 2 and array.dtype.kind in "ib"):
                axes[name][1] = "sequence"
    return axes


@dataclass
class TorchModel:
    name: str
    module: Flat
    example: Feed
    axes: Axes
    library: Library = field(default_factory=Library)
    program: Any = None  # where it came as a traced program already
    generates: bool = False  # an encoder-decoder, whose example is only its encoder's
    warnings: list[str] = field(default_factory=list)
    # The nearest sizes at which, by the tracer's word, the model's code takes another path.
    edges: list[tuple[FreeAxis, int]] = field(default_factory=list)

    @property
    def free_axes(self) -> list[FreeAxis]:
        return list(self.axis_places().values())

    def axis_places(self) -> dict[tuple[str, int], FreeAxis]:
        """By input and position."""
        return {
            (spec, axis): FreeAxis(name, self.example[spec].shape[axis])
            for spec, axes in self.axes.items()
            for axis, name in axes.items()
        }

    def choose_axes(self, chosen: Mapping[str, Mapping[int, str]]) -> None:
        if chosen and self.program:
            raise InputError(f"{self.name}: keeps the axes that it was traced with. Name none.")
        for spec, axes in chosen.items():
            if spec not in self.example:
                raise InputError(
                    f"{self.name}: has no input {spec!r}, only {', '.join(self.example)}."
                )
            rank = self.example[spec].ndim
            if not isinstance(axes, Mapping) or not all(
                axis in range(rank) and str(name).isidentifier() for axis, name in axes.items()
            ):
                raise InputError(
                    f"{self.name}: {spec!r} has {rank} axes. Give the free ones names, by their "
                    f"positions from 0, not {axes!r}."
                )
            self.axes = {**self.axes, spec: dict(axes)}

    def resized(self, sizes: dict[FreeAxis, int]) -> Feed:
        """The example's own values, repeated or cut, so that indices and masks stay valid."""
        feed = dict(self.example)
        for (spec, at), axis in self.axis_places().items():
            feed[spec] = feed[spec].take(range(sizes[axis]), at, mode="wrap")
        return feed

    def tensors(self, feed: Feed) -> tuple[Any, ...]:
        return tuple(torch.tensor(feed[name]) for name in self.example)

    def run(self, names: Sequence[str] | None, feed: Feed, /) -> Outputs:
        outputs = self._answer(feed)
        return [outputs[name] for name in names or outputs]

    def signature(self) -> Signature:
        try:
            with self._without_state():
                outputs = self._answer(self.example)
        except InputError:
            raise
        except Exception as error:  # the user's model may raise anything
            raise InputError(
                f"{self.name}: does not run on the example inputs {list(self.example)} "
                f"({type(error).__name__}: {one_line(error)}). Give ones that it takes."
            ) from error
        if not outputs:
            raise InputError(f"{self.name}: returns no tensor. Wrap it in a module that does.")
        inputs = (
            TensorSpec(
                name,
                tensor_type(a.dtype),
                [self.axes[name].get(i, n) for i, n in enumerate(a.shape)],
            )
            for name, a in self.example.items()
        )
        # ONNX has one space of names for both.
        results = (
            TensorSpec(
                name + "_out" * (name in self.example), tensor_type(a.dtype), [None] * a.ndim
            )
            for name, a in outputs.items()
        )
        return Signature(tuple(inputs), tuple(results))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Without dropout, and without changing the mode that the caller's module is in."""
        modes = {part: part.training for part in self.module.modules()}
        if self.program is None:  # a traced program has its mode built in
            self.module.eval()
        try:
            with torch.no_grad(), mock.patch.dict(os.environ, _UNTRACEABLE_CHECKS_OFF):
                yield
        finally:
            for part, training in modes.items():
                part.training = training

    @contextmanager
    def _without_state(self) -> Iterator[None]:
        before = {name: (live, live.clone()) for name, live in self.module.model.named_buffers()}
        yield
        changed = [
            name
            for name, (live, kept) in before.items()
            if not torch.equal(live.nan_to_num(), kept.nan_to_num())
        ]
        for name in changed:
            before[name][0].copy_(before[name][1])
        if changed:
            raise InputError(
                f"{self.name}: changes its buffer {changed[0]!r} as it runs, which ONNX cannot. "
                "Make a state an input and an output; call .eval() before saving a .pt2 file."
            )

    def _answer(self, feed: Feed) -> Feed:
        with self.evaluating():
            outputs = self.module.named_outputs(*self.tensors(feed))
        return {name: as_numpy(tensor) for name, tensor in outputs.items()}
