"""How far outputs lie from the source's, whatever they mean."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from onnxsmith.model.signature import Array, Outputs
from onnxsmith.tasks.evidence import Errors, Losses
from onnxsmith.tasks.predictions import Prediction, paired_outputs

# Channels whose peaks differ by this factor are taken for different quantities.
_SCALE_GAP = 8
_MAX_CHANNELS = 4096
FP32_TOLERANCE = 1e-3  # the relative error up to which two forms of a model count as the same
_NEGLIGIBLE = 1e-5  # of an output's peak: near the rounding noise of FP32 itself


def relative_distance(source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
    """The relative error of the worst output."""
    return max(map(pooled_error, output_errors(source, candidate)))


def answer_error(expected: Outputs, actual: Outputs) -> float:
    """The relative error of the worst output of one answer."""
    return relative_distance([[expected]], [[actual]])


def pooled_error(errors: Errors) -> float:
    earned, lost = float(errors.losses.earned.sum()), float(errors.losses.lost.sum())
    return float((lost / earned) ** errors.power) if earned else float(lost > 0)


def output_errors(source: Iterable[Prediction], candidate: Iterable[Prediction]) -> list[Errors]:
    """One record for each output, and for each group of channels that has a scale of its own."""
    groups = _scale_groups(source)
    totals: dict[tuple[int, int, bool], list[tuple[float, float]]] = defaultdict(list)
    for expected, actual in paired_outputs(source, candidate):
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            wanted, found = map(as_array, pair)
            is_float = wanted.dtype.kind == "f"
            for part, total in enumerate(_compare(wanted, found, groups.get(index, []))):
                totals[index, part, is_float].append(total)
    errors = []
    for (_, _, is_float), rows in totals.items():
        earned, lost = np.array(rows).T
        worst_case = None if is_float else float(earned.max())
        errors.append(Errors(Losses(earned, lost, worst_case), power=0.5 if is_float else 1))
    return errors


def as_array(output: Any) -> Array:
    """A tensor as it is; the values of a sequence or a map in one flat array."""
    if output is None:  # an optional output that is absent
        return np.empty(0)
    if isinstance(output, dict):
        return np.array(list(output.values()))
    if isinstance(output, list):
        return np.concatenate([as_array(item).ravel() for item in output] or [np.empty(0)])
    return np.asarray(output)


_Group = tuple[int, Array]  # an axis, and which of its channels


def _compare(wanted: Array, found: Array, groups: list[_Group]) -> Iterator[tuple[float, float]]:
    """(earned, lost): sums of squares for floats, counts for everything else."""
    if wanted.dtype.kind != "f":
        size = max(wanted.size, found.size)
        yield size, int(np.sum(wanted != found)) if wanted.shape == found.shape else size
        return
    values = np.where(np.isfinite(wanted), wanted, 0).astype(np.float64)
    earned = np.square(values)
    if wanted.shape != found.shape:  # a data-dependent size changed: nothing can be matched
        lost = max(earned.sum(), np.square(np.nan_to_num(found, posinf=0, neginf=0)).sum(), 1)
        yield earned.sum(), lost
        yield from ((earned.take(channels, axis).sum(),) * 2 for axis, channels in groups)
        return
    same = (wanted == found) | (np.isnan(wanted) & np.isnan(found))
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.where(same, 0, np.square(wanted.astype(np.float64) - found))
    # A NaN or an infinity in the wrong place costs as much as the whole output.
    gaps = np.where(np.isfinite(gaps), gaps, max(earned.sum(), 1))
    yield earned.sum(), gaps.sum()
    for axis, channels in groups:
        yield earned.take(channels, axis).sum(), gaps.take(channels, axis).sum()


def _scale_groups(source: Iterable[Prediction]) -> dict[int, list[_Group]]:
    """Find boxes (0..640) beside scores (0..1), so that the first cannot hide the second's loss."""
    peaks: dict[tuple[int, int], Array] = {}
    ragged = set()
    feeds = 0
    for outputs in (outputs for prediction in source for outputs in prediction):
        feeds += 1
        for index, output in enumerate(map(as_array, outputs)):
            if output.dtype.kind != "f" or output.ndim < 2:
                ragged.update({(index, 1), (index, -1)})
                continue
            sizes = np.abs(np.where(np.isfinite(output), output, 0))
            for axis in (1, -1) if output.ndim > 2 else (-1,):
                others = tuple(a for a in range(output.ndim) if a != axis % output.ndim)
                peak = sizes.max(axis=others, initial=0)
                known = peaks.setdefault((index, axis), peak)
                if known.shape == peak.shape and len(peak) <= _MAX_CHANNELS:
                    np.maximum(known, peak, out=known)
                else:
                    ragged.add((index, axis))
    groups: dict[int, list[_Group]] = defaultdict(list)
    for (index, axis), peak in peaks.items():
        if (index, axis) not in ragged:
            groups[index] += [(axis, channels) for channels in _split_at_gaps(peak)]
    # In a single answer, any value that happens to be small would look like a scale of its own.
    return groups if feeds > 1 else {}


def _split_at_gaps(peaks: Array) -> list[Array]:
    order = np.argsort(peaks)
    order = order[peaks[order] > peaks.max(initial=0) * _NEGLIGIBLE]
    gaps = np.flatnonzero(peaks[order[1:]] > _SCALE_GAP * peaks[order[:-1]]) + 1
    return np.split(order, gaps) if len(gaps) else []
