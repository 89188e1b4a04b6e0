"""Regression: a number, or a few, for each row."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxsmith.data.delimited import is_number
from onnxsmith.data.samples import Sample, Samples
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Array, Feed, Outputs, Signature
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.evidence import Resampled
from onnxsmith.tasks.outputs import AnyOutputs
from onnxsmith.tasks.readings import Reading, Readings


class Regression(Task, frozen=True, tag="regression"):
    output: int

    @property
    def scored_outputs(self) -> tuple[int, ...]:
        return (self.output,)

    def describe(self, signature: Signature) -> str:
        return f"regression (values in {signature.outputs[self.output].name!r})"

    def read(self, feed: Feed, outputs: Outputs) -> Outputs:
        output = np.atleast_1d(outputs[self.output])
        return [output.reshape(len(output), -1 if output.size else 1)]

    def distance(self, source: Iterable[Reading], candidate: Iterable[Reading]) -> float:
        return AnyOutputs().distance(source, candidate)

    def answer(self, reading: Outputs, signature: Signature) -> dict[str, Any]:
        return {"value": reading[0].squeeze().tolist()}


@dataclass(frozen=True)
class Correlation:
    name: str = "Pearson"  # the mean over the model's values

    def evidence(self, source: Readings, candidate: Readings, samples: Samples) -> Resampled:
        first, second = (
            np.concatenate([rows for [[rows]] in side]) for side in (source, candidate)
        )
        truth = np.concatenate(list(map(true_values, samples)))
        if truth.size != first.size:
            raise InputError(
                f"{samples.origin}: has {truth.size:,} labels for {first.size:,} values. Give one "
                "for each, or score it with --metric."
            )
        truth = truth.reshape(first.shape)

        def scores(indices: Array) -> tuple[float, float]:
            return _pearson(truth[indices], first[indices]), _pearson(
                truth[indices], second[indices]
            )

        return Resampled(len(truth), scores)


def true_values(sample: Sample) -> Array:
    written = np.ravel(sample.label).astype(str).tolist()
    if stray := [text for text in written if not is_number(text)]:
        raise InputError(f"{sample.name}: the label {stray[0]!r} is not a number. Correct it.")
    return np.array([float(text.replace(",", ".")) for text in written])


def _pearson(truth: Array, values: Array) -> float:
    a, b = (each - each.mean(axis=0, dtype=float) for each in (truth, values))
    spread = np.linalg.norm(a, axis=0) * np.linalg.norm(b, axis=0)
    return float(np.mean((a * b).sum(axis=0) / np.where(spread > 0, spread, 1)))
