"""Hold a benchmark to an earlier one."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

import msgspec

from onnxsmith.benchmarking.figures import Figures, Regression, Result
from onnxsmith.errors import InputError, one_line
from onnxsmith.host import Host, this_host
from onnxsmith.measure.differences import Factor, unpaired_factor
from onnxsmith.progress import Progress

_MOST_BYTES = 20_000_000
_WORTH_SAYING = 1.05


def read_baseline(path: Path) -> Result:
    if not path.is_file():
        raise InputError(f"{path}: no such file. Make one with `onnxsmith bench ... --json`.")
    if path.stat().st_size > _MOST_BYTES:
        raise InputError(f"{path}: has over {_MOST_BYTES:,} bytes, which no baseline has.")
    try:
        baseline = msgspec.convert(json.loads(path.read_bytes()), Result)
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
    # A machine that is slower today excuses as much; one that is faster accuses nobody.
    excuse = max(1, unpaired_factor(result.noise.yardstick, baseline.noise.yardstick).value)
    if excuse > _WORTH_SAYING:
        progress.warn(
            f"The machine itself is {excuse - 1:.0%} slower than for the baseline. "
            "That much is allowed for."
        )
    for now, before in zip(result.models, earlier, strict=True):
        if before is None:
            progress.warn(f"The baseline has no {now.name}, which is therefore not checked.")
            continue
        if before.inputs != now.inputs:
            progress.warn(f"{now.name} runs on {now.inputs}; the baseline had {before.inputs}.")
        for figure, old, new, worse in _changes(before, now, excuse):
            if worse.value > 1 + allowed and worse.low > 1:
                yield Regression(now.name, figure, old, new, worse.value - 1)
            elif worse.value > 1 + allowed:
                progress.warn(
                    f"{now.name}: its {figure} seems {worse.value - 1:.0%} worse than the "
                    "baseline's, but it is too noisy to tell."
                )


def _changes(
    before: Figures, now: Figures, excuse: float
) -> Iterator[tuple[str, float, float, Factor]]:
    """Each figure's name, its two values, and how many times worse it is."""
    medians = [each / excuse for each in now.latency.medians]
    slower = unpaired_factor(medians, before.latency.medians)
    yield "median latency", before.latency.p50.value, now.latency.p50.value, slower
    # Only the best: each further figure that is tested is one more chance of a false alarm.
    old_rates, new_rates = (
        {(cell.batch, cell.concurrency): cell.rates for cell in each.throughput if cell.rates}
        for each in (before, now)
    )
    if common := [cell for cell in old_rates if cell in new_rates]:
        best = max(common, key=lambda cell: median(old_rates[cell]))
        fewer = unpaired_factor(old_rates[best], [rate * excuse for rate in new_rates[best]])
        yield "throughput", median(old_rates[best]), median(new_rates[best]), fewer
    for name, old, new in (("memory", before.memory, now.memory), ("size", before.size, now.size)):
        yield name, old, new, Factor(*[new / old] * 3)


def _hardware(host: Host) -> str:
    return f"{host.cpu} ({', '.join([f'{host.cores} cores', *host.features])})"
