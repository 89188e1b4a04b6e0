"""Hold a benchmark to an earlier one."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

import msgspec

from onnxsmith.benchmarking.figures import Figures, Regression, Result
from onnxsmith.errors import InputError, one_line
from onnxsmith.host import Host, this_host
from onnxsmith.measure.differences import Factor, paired_factor, unpaired_factor
from onnxsmith.progress import Progress

_MOST_BYTES = 20_000_000
_ALIKE = 0.1  # the share by which the yardstick may differ in one state of the machine
_FEWEST_ALIKE, _ENOUGH_ALIKE = 3, 5  # starts
Times = Sequence[float]  # one for each start


def read_baseline(path: Path) -> Result:
    if not path.is_file():
        raise InputError(f"{path}: no such file. Make one with `onnxsmith bench ... --json`.")
    if path.stat().st_size > _MOST_BYTES:
        raise InputError(f"{path}: has over {_MOST_BYTES:,} bytes, which no baseline has.")
    try:
        baseline = msgspec.convert(json.loads(path.read_bytes()), Result, strict=False)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise InputError(
            f"{path}: is not what `onnxsmith bench --json` prints ({one_line(error, 160)})."
        ) from error
    there, here = baseline.host, this_host()
    if not there.has_same_hardware(here) or there.cores != here.cores:
        raise InputError(
            f"{path}: was measured on {_hardware(there)}, and this is {_hardware(here)}. Times "
            "from other hardware say nothing here; make a baseline on this machine."
        )
    return baseline


def counterparts(baseline: Result, names: Sequence[str], path: Path) -> list[Figures | None]:
    """By name; by place if the names have changed, as a file's does with its version."""
    earlier = {model.name: model for model in baseline.models}
    new = [name for name in names if name not in earlier]
    gone = [model for name, model in earlier.items() if name not in names]
    if len(new) == len(gone):
        earlier |= dict(zip(new, gone, strict=True))
    if not earlier.keys() & set(names):
        raise InputError(f"{path}: has none of these models, only {', '.join(earlier)}.")
    return [earlier.get(name) for name in names]


def regressions(
    result: Result,
    baseline: Result,
    earlier: Sequence[Figures | None],
    allowed: float,
    progress: Progress,
) -> Iterator[Regression]:
    paces = (baseline.noise.yardstick, result.noise.yardstick)
    if not has_like_starts(*paces, least=_FEWEST_ALIKE):
        slower = median(paces[1]) / median(paces[0]) - 1
        if abs(slower) > _ALIKE:
            progress.warn(
                f"The machine itself is {abs(slower):.0%} {'slower' if slower > 0 else 'faster'} "
                "than for the baseline, so a regression of that much may be missed."
            )
    for now, before in zip(result.models, earlier, strict=True):
        if before is None:
            progress.warn(f"The baseline has no {now.name}, which is therefore not checked.")
            continue
        for was, has in zip(_setting(before), _setting(now), strict=True):
            if was != has:
                progress.warn(f"{now.name} runs on {has}; the baseline had {was}.")
        if _rates(before) and not _rates(before).keys() & _rates(now).keys():
            progress.warn(
                f"{now.name}: its throughput is not checked, since no --batch and --concurrency "
                "of the baseline's was measured."
            )
        for figure, old, new, worse in _changes(before, now, paces):
            if worse.value > 1 + allowed and worse.low > 1:
                yield Regression(now.name, figure, old, new, worse.value - 1)
            elif worse.value > 1 + allowed:
                progress.warn(
                    f"{now.name}: its {figure} seems {worse.value - 1:.0%} worse than the "
                    "baseline's, but it is too noisy to tell."
                )


def _changes(
    before: Figures, now: Figures, paces: tuple[Times, Times]
) -> Iterator[tuple[str, float, float, Factor]]:
    """Each figure's name, its two values, and how many times worse it is."""
    slower = _slowdown(before.latency.medians, now.latency.medians, *paces)
    yield "median latency", before.latency.p50.value, now.latency.p50.value, slower
    # Only the best: each further figure that is tested is one more chance of a false alarm.
    old_rates, new_rates = _rates(before), _rates(now)
    if common := [cell for cell in old_rates if cell in new_rates]:
        best = max(common, key=lambda cell: median(old_rates[cell]))
        old, new = ([1 / rate for rate in rates[best]] for rates in (old_rates, new_rates))
        fewer = _slowdown(old, new, *paces)
        yield "throughput", median(old_rates[best]), median(new_rates[best]), fewer
    for name, was, has in (("memory", before.memory, now.memory), ("size", before.size, now.size)):
        yield name, was, has, Factor(*[has / was] * 3)


def _setting(model: Figures) -> tuple[str, str]:
    return model.inputs, f"{model.engine} {model.precision}"


def _rates(model: Figures) -> dict[tuple[int, int], Times]:
    return {(cell.batch, cell.concurrency): cell.rates for cell in model.throughput if cell.rates}


def has_like_starts(old_paces: Times, new_paces: Times, least: int = _ENOUGH_ALIKE) -> bool:
    """Whether so many starts found the machine as one of the baseline's did."""
    return sum(any(_are_alike(old, new) for old in old_paces) for new in new_paces) >= least


def _slowdown(old: Times, new: Times, old_paces: Times, new_paces: Times) -> Factor:
    """Each start is held to those of the baseline that found the machine in the same state.

    Models differ in how much a state slows them, so dividing by the yardstick is the last resort.
    """
    earlier, ratios = list(zip(old, old_paces, strict=False)), []
    for seconds, pace in zip(new, new_paces, strict=False):
        if alike := [then for then, its_pace in earlier if _are_alike(its_pace, pace)]:
            ratios.append(seconds / median(alike))
    if len(ratios) >= _FEWEST_ALIKE:
        return paired_factor(ratios)
    excuse = max(1, median(new_paces) / median(old_paces))  # a faster machine accuses nobody
    return unpaired_factor([seconds / excuse for seconds in new], old)


def _are_alike(first: float, second: float) -> bool:
    return max(first, second) / min(first, second) - 1 <= _ALIKE


def _hardware(host: Host) -> str:
    return f"{host.cpu} ({', '.join([f'{host.cores} cores', *host.features])})"
