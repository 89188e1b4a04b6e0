"""A score that the user wrote: `f(outputs, labels) -> float`, higher is better."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxsmith.data.delimited import as_number, is_number
from onnxsmith.data.samples import Samples
from onnxsmith.data.user_functions import load_function
from onnxsmith.errors import InputError, one_line
from onnxsmith.model.signature import Array
from onnxsmith.tasks.evidence import Resampled
from onnxsmith.tasks.predictions import Predictions
from onnxsmith.tasks.scores import Score

Metric = Callable[[Any, Any], float]


class NamedOutputs(list[Any]):
    """The outputs in the model's order, which can also be taken by name."""

    def __init__(self, names: Sequence[str], outputs: Sequence[Any]) -> None:
        super().__init__(outputs)
        self.names = list(names)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self.names:
            raise KeyError(f"no output {key!r}; the model has {self.names}")
        return super().__getitem__(self.names.index(key) if isinstance(key, str) else key)


@dataclass(frozen=True)
class UserMetric(Score):
    function: Metric
    output_names: tuple[str, ...]
    name: str = field(init=False)

    usual_drop = None
    reads_raw_outputs = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", getattr(self.function, "__name__", "metric"))

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> Resampled:
        both = [list(source), list(candidate)]
        labels = _typed(samples.labels)

        def scores(indices: Array) -> tuple[float, float]:
            first, second = (
                self._call(
                    [outputs for index in indices for outputs in predictions[index]],
                    None if labels is None else [labels[index] for index in indices],
                )
                for predictions in both
            )
            return first, second

        return Resampled(len(samples), scores)

    def _call(self, answers: list[Any], labels: list[Any] | None) -> float:
        outputs = NamedOutputs(self.output_names, [_join(c) for c in zip(*answers, strict=True)])
        try:
            score = float(self.function(outputs, None if labels is None else _join(labels)))
        except Exception as error:  # the user's code may raise anything
            raise InputError(
                f"The metric {self.name} failed: {type(error).__name__}: {one_line(error)}. "
                "It gets a list with an array for each output and the labels, and returns a number."
            ) from error
        if not math.isfinite(score):
            raise InputError(f"The metric {self.name} returned {score}. It must return a number.")
        return score


def _join(parts: Sequence[Any]) -> Any:
    """One array along the first axis; a list, where the samples' shapes differ."""
    if any(isinstance(part, list | dict) for part in parts):
        return list(parts)
    arrays = [np.atleast_1d(part) for part in parts]
    return np.concatenate(arrays) if len({a.shape[1:] for a in arrays}) == 1 else list(parts)


def _typed(labels: list[Any] | None) -> list[Any] | None:
    """A table's labels are text; a column of numbers reaches the metric as numbers."""
    if labels is None or not all(isinstance(label, str) and is_number(label) for label in labels):
        return labels
    numbers = [as_number(label) for label in labels]
    return [int(n) for n in numbers] if all(n.is_integer() for n in numbers) else numbers


def load_metric(reference: str) -> Metric:
    return load_function(reference, "--metric")
