"""How far apart two sets of answers are, output by output."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from onnxsmith.errors import InputError
from onnxsmith.model.signature import Array, Signature, TensorSpec
from onnxsmith.tasks.outputs import AnyOutputs
from onnxsmith.tasks.predictions import Prediction, Predictions, paired_outputs
from onnxsmith.tasks.relative_error import as_array


class Difference(Struct, frozen=True):
    output: str
    relative_error: float
    largest_difference: float | None  # None for text, and where the shapes differ
    invalid_values: int  # NaN or infinite, where the reference's are not


@dataclass(frozen=True)
class TensorMap:
    """Where the first model's ports are in the second."""

    inputs: dict[str, str]
    outputs: list[int]


def match_tensors(first: Signature, second: Signature) -> TensorMap:
    """By name; those that two exports named differently, in their order."""

    def positions(
        own: tuple[TensorSpec, ...], other: tuple[TensorSpec, ...], side: str
    ) -> list[int]:
        names, other_names = [spec.name for spec in own], [spec.name for spec in other]
        if set(names) <= set(other_names) and (side == "outputs" or len(own) == len(other)):
            return [other_names.index(name) for name in names]
        if len(own) == len(other):
            spare = (index for index, name in enumerate(other_names) if name not in names)
            return [other_names.index(n) if n in other_names else next(spare) for n in names]
        raise InputError(
            f"The two models' {side} do not match: {names} against {other_names}. "
            "Give two forms of one model, the one with fewer outputs first."
        )

    found = positions(first.inputs, second.inputs, "inputs")
    inputs = {spec.name: second.inputs[i].name for spec, i in zip(first.inputs, found, strict=True)}
    return TensorMap(inputs, positions(first.outputs, second.outputs, "outputs"))


@dataclass(frozen=True)
class _OneOutput:
    answers: Predictions
    index: int

    def __iter__(self) -> Iterator[Prediction]:
        return ([[outputs[self.index]] for outputs in prediction] for prediction in self.answers)


def differences(names: list[str], expected: Predictions, actual: Predictions) -> list[Difference]:
    found = []
    for index, name in enumerate(names):
        sides = _OneOutput(expected, index), _OneOutput(actual, index)
        gaps, invalid = [], 0
        for [first], [second] in paired_outputs(*sides):
            wanted, got = as_array(first), as_array(second)
            gaps.append(_largest_gap(wanted, got))
            invalid += max(0, count_invalid(got) - count_invalid(wanted))
        largest = None if None in gaps else max(gap or 0.0 for gap in gaps)
        found.append(Difference(name, AnyOutputs().distance(*sides), largest, invalid))
    return found


def count_invalid(values: Array) -> int:
    return int(np.count_nonzero(~np.isfinite(values))) if values.dtype.kind == "f" else 0


def _largest_gap(wanted: Array, found: Array) -> float | None:
    if wanted.shape != found.shape or not {wanted.dtype.kind, found.dtype.kind} <= set("biuf"):
        return None
    finite = np.isfinite(wanted) & np.isfinite(found)
    return float(np.abs(wanted[finite].astype(np.float64) - found[finite]).max(initial=0))
