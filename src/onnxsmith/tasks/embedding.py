"""Embedding: one vector a row, compared by cosine."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self, get_args

import numpy as np
from msgspec.structs import replace

from onnxsmith.data.delimited import is_number
from onnxsmith.data.samples import Sample, Samples
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Array, Feed, Outputs, Signature
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.evidence import Losses, Resampled
from onnxsmith.tasks.readings import Reading, Readings
from onnxsmith.tasks.rows import as_rows, mean_or_zero, paired_rows
from onnxsmith.tasks.sentence_modules import Layer, Pooling

POOLINGS: tuple[Pooling, ...] = get_args(Pooling)
_NEIGHBOURS = 10
_MAX_NEIGHBOUR_POOL = 2000


class Embedding(Task, frozen=True, tag="embedding"):
    output: int
    pooling: Pooling | None  # None where the model returns one vector a row
    mask_input: str | None = None
    more_poolings: tuple[Pooling, ...] = ()  # joined to the first, end to end
    layers: tuple[Layer, ...] = ()  # after the pooling
    dimensions: int | None = None  # that are kept, from the first
    prompt_tokens: int | None = None  # that the pooling leaves out; None if it pools prompts too

    @property
    def scored_outputs(self) -> tuple[int, ...]:
        return (self.output,)

    def describe(self, signature: Signature) -> str:
        poolings = " and ".join(filter(None, (self.pooling, *self.more_poolings)))
        steps = [
            f"{poolings} pooling of " * bool(poolings) + repr(signature.outputs[self.output].name)
        ]
        steps += [type(layer).__name__ for layer in self.layers]
        steps += [f"the first {self.dimensions} values"] * bool(self.dimensions)
        return f"embedding ({', then '.join(steps)})"

    def after_prompt(self, tokens: int) -> Self:
        """For texts that begin with a prompt of that length."""
        return self if self.prompt_tokens is None else replace(self, prompt_tokens=tokens)

    def read(self, feed: Feed, outputs: Outputs) -> Outputs:
        output = np.asarray(outputs[self.output], np.float32)
        vectors = self._pooled(feed, output) if self.pooling else as_rows(output)
        for layer in self.layers:
            vectors = layer(vectors)
        return [vectors[:, : self.dimensions]]

    def _pooled(self, feed: Feed, output: Array) -> Array:
        poolings = (self.pooling, *self.more_poolings)
        if not output.size:
            return np.zeros((len(output), len(poolings) * output.shape[-1]), np.float32)
        mask = feed.get(self.mask_input or "")
        if mask is None or mask.shape != output.shape[:2]:
            mask = np.ones(output.shape[:2])
        rows = []
        for row, real in zip(output, mask != 0, strict=True):
            tokens = row[real] if real.any() else row
            skipped = min(self.prompt_tokens or 0, len(tokens) - 1)
            rows.append(np.concatenate([_pool(how, tokens, skipped) for how in poolings]))
        return np.stack(rows)

    def distance(self, source: Iterable[Reading], candidate: Iterable[Reading]) -> float:
        return mean_or_zero(_turn(*paired_rows(source, candidate, np.zeros_like)))

    def answer(self, reading: Outputs, signature: Signature) -> dict[str, Any]:
        [vectors] = reading
        return {"embedding": vectors[0] if len(vectors) == 1 else vectors}

    def remarks(self, source: Readings, candidate: Readings) -> dict[str, float]:
        first, second = (islice(side, _MAX_NEIGHBOUR_POOL) for side in (source, candidate))
        expected, actual = (
            _unit(side[:_MAX_NEIGHBOUR_POOL]) for side in paired_rows(first, second, np.zeros_like)
        )
        remarks = {"mean cosine": 1 - mean_or_zero(_turn(expected, actual))}
        # A text that comes twice would be its own neighbour.
        distinct = np.unique(expected, axis=0, return_index=True)[1]
        if (count := min(_NEIGHBOURS, len(distinct) // 4)) > 0:
            wanted, found = (_neighbours(side[distinct], count) for side in (expected, actual))
            kept = (wanted[:, :, np.newaxis] == found[:, np.newaxis, :]).any(axis=2)
            remarks[f"neighbour recall@{count}"] = float(kept.mean())
        return remarks


@dataclass(frozen=True)
class Cosine:
    name: str = "cosine to the source's vectors"

    def evidence(self, source: Readings, candidate: Readings, samples: Samples) -> Losses:
        # One figure a sample: the two texts of a pair are alike, and so not independent.
        lost = [
            mean_or_zero(_turn(*paired_rows([expected], [actual], np.zeros_like)))
            for expected, actual in zip(source, candidate, strict=True)
        ]
        return Losses(np.ones(len(lost)), np.array(lost))


@dataclass(frozen=True)
class Spearman:
    name: str = "Spearman"

    def evidence(self, source: Readings, candidate: Readings, samples: Samples) -> Resampled:
        truth = np.array([pair_score(sample) for sample in samples])
        columns = np.stack([truth, _similarities(source), _similarities(candidate)])

        def scores(indices: Array) -> tuple[float, float]:
            from scipy.stats import rankdata

            with np.errstate(invalid="ignore"):  # a constant column correlates with nothing
                correlations = np.corrcoef(rankdata(columns[:, indices], axis=1))
            _, first, second = np.nan_to_num(np.atleast_2d(correlations)[0])
            return float(first), float(second)

        return Resampled(len(truth), scores)


def _pool(how: Pooling | None, tokens: Array, skipped: int) -> Any:
    kept = tokens[skipped:]
    match how:
        case "cls" | "last":
            return kept[0 if how == "cls" else -1]
        case "max":
            return kept.max(axis=0)
        case "mean-sqrt":
            return kept.sum(axis=0) / len(kept) ** 0.5
        case "weighted-mean":
            return np.average(kept, 0, np.arange(skipped, len(tokens), dtype=np.float32) + 1)
    return kept.mean(axis=0)


def pair_score(sample: Sample) -> float:
    if not is_number(sample.label):
        raise InputError(
            f"{sample.name}: the score {sample.label!r} is not a number. "
            "Give each pair a similarity score, or leave the column out."
        )
    return float(sample.label.replace(",", "."))


def cosines(first: Array, second: Array) -> Array:
    """Of each row with the other's."""
    return 1 - _turn(first, second)


def _similarities(readings: Readings) -> Array:
    return np.array([cosines(first, second)[0] for [first], [second] in readings])


def _unit(vectors: Array) -> Array:
    lengths = np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
    return np.asarray(vectors / np.where(lengths > 0, lengths, 1))


def _turn(first: Array, second: Array) -> Array:
    """1 - cosine of each row; 0 for two zero vectors, and 1 for only one."""
    products = (_unit(first) * _unit(second)).sum(axis=1)
    return np.where(first.any(axis=1) | second.any(axis=1), np.maximum(1 - products, 0), 0)


def _neighbours(vectors: Array, count: int) -> Array:
    similarity = vectors @ vectors.T
    np.fill_diagonal(similarity, -np.inf)
    return np.argpartition(-similarity, count, axis=1)[:, :count]
