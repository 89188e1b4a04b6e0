"""The order of a benchmark: start every model anew several times, and time them in turn."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

import numpy as np

from onnxsmith.benchmarking.baseline import has_like_starts
from onnxsmith.benchmarking.figures import (
    Energy,
    Figures,
    Latency,
    Noise,
    Result,
    Speed,
    Spread,
    Throughput,
)
from onnxsmith.benchmarking.loaded import Loaded, rows_of
from onnxsmith.benchmarking.measurements import Cell, Measurement, ModelUnderTest
from onnxsmith.benchmarking.noise import OtherLoad, Yardstick
from onnxsmith.engines.recipe import recipe_on
from onnxsmith.execution.executor import MIN_TIMEOUT, Executor
from onnxsmith.execution.worker import Worker
from onnxsmith.host import this_host
from onnxsmith.measure.differences import Factor, finding, paired_factor
from onnxsmith.measure.energy import NoCounterError, counters_for
from onnxsmith.measure.timing import SLOW_CALL_SECONDS, speed_ratio, time_in_turn

USUAL_STARTS, MOST_STARTS = 5, 12
_PRECISE = 0.05  # an interval's reach at which further starts add little
_FEWEST_ROUNDS, _MOST_ROUNDS, _MOST_CALLS = 4, 25, 20_000  # the last, in a round
_CELL_SHARE, _LONGEST_UNASKED_CELL = 0.25, 2.5  # of the seconds for latency; seconds
_ENERGY_SECONDS = 2  # NVML's counter moves about ten times a second
_FEWEST_CALLS = {50: 1, 90: 20, 99: 100}
_MOST_OTHER_LOAD, _MOST_SPREAD = 0.15, 0.15


@dataclass(frozen=True)
class Plan:
    cells: Sequence[Cell] = ()
    are_cells_asked_for: bool = False  # else those that would take long are left out
    with_energy: bool = False
    starts: int | None = None  # None: more than usual while a comparison is unclear
    seconds: float = 1  # for each model's latency, in each start
    earlier_paces: Sequence[float] = ()  # a baseline's yardstick


def run_benchmark(
    tested_models: Sequence[ModelUnderTest], plan: Plan, executor: Executor
) -> Result:
    measurements = [Measurement(each, executor, executor.new_folder()) for each in tested_models]
    load = OtherLoad()
    for measurement in measurements:
        executor.progress.working_on(f"Starting {measurement.tested.name} with an empty cache")
        measurement.start(is_weighed=False)
        measurement.stop()
    paces: list[float] = []
    schedule = None
    yardstick: Worker[Yardstick] = executor.new_worker()
    yardstick.hold(executor.max_timeout, Yardstick, executor.new_folder())
    energies = [Energy(None, note="not asked for")] * len(measurements)
    least = plan.starts or USUAL_STARTS
    for number in range(plan.starts or MOST_STARTS):
        is_comparable = not plan.earlier_paces or has_like_starts(plan.earlier_paces, paces)
        if number >= least and is_comparable and _are_settled(measurements):
            break
        executor.progress.working_on(
            f"Timing in turn (start {number + 1} of {max(least, number + 1)})"
        )
        turn = number % len(measurements)  # nobody always starts first
        in_turn = [*measurements[turn:], *measurements[:turn]]
        for measurement in in_turn:
            measurement.start(is_weighed=number < 2)
            measurement.warm_up()
            measurement.rounds.append([])
        schedule = schedule or _Schedule.of(measurements, plan.seconds)
        paces.append(schedule.time_latency(yardstick))
        if plan.with_energy and number == 0:
            energies = list(map(_energy, measurements))
        if number < least:
            _time_throughput(in_turn, plan, is_first=number == 0)
        for measurement in measurements:
            measurement.stop()
    yardstick.close()
    models = tuple(map(partial(_figures, plan, measurements[0]), measurements, energies))
    complaints = _complaints(models, share := load.share())
    for measurement in measurements:
        for warning in measurement.starts[-1].warnings:
            executor.progress.warn(f"{measurement.tested.name}: {warning}")
    if complaints:
        findings = {model.speed.finding for model in models if model.speed}
        verdict = "the times themselves, though not the comparisons, which were timed in turn"
        if not findings or "too noisy to tell" in findings:
            verdict = "these times"
        executor.progress.warn(
            f"The machine is noisy: {'; '.join(complaints)}. That puts in doubt {verdict}. "
            "Stop other programs, or measure again."
        )
    now = datetime.now(UTC).isoformat(timespec="seconds")
    return Result(now, this_host(), models, Noise(bool(complaints), share, tuple(paces)))


@dataclass(frozen=True)
class _Schedule:
    """The same in every start, or the starts would differ by the feeds that they happen to get."""

    rounds: int
    width: int  # feeds a round
    repeats: dict[Measurement, int]  # a quicker model gets them several times

    @classmethod
    def of(cls, measurements: Sequence[Measurement], seconds: float) -> "_Schedule":
        slowest = max(measurement.call_seconds for measurement in measurements)
        width = max(1, min(_MOST_CALLS, round(seconds / _MOST_ROUNDS / slowest)))
        rounds = max(_FEWEST_ROUNDS, min(_MOST_ROUNDS, round(seconds / width / slowest)))
        most = _MOST_CALLS // width
        return cls(
            rounds, width, {e: min(most, int(slowest / e.call_seconds)) for e in measurements}
        )

    def time_latency(self, yardstick: Worker[Yardstick]) -> float:
        """Returns the yardstick's time."""
        blocks: list[Callable[[int], float]] = [partial(self._block, e) for e in self.repeats]
        blocks.append(lambda _: yardstick.ask(MIN_TIMEOUT, Yardstick.seconds))
        return statistics.median(time_in_turn(blocks, 0, self.rounds)[-1])

    def _block(self, measurement: Measurement, number: int) -> float:
        feeds = [*range(number * self.width, (number + 1) * self.width)] * self.repeats[measurement]
        unmeasured = 0 if measurement.call_seconds > SLOW_CALL_SECONDS else 1 + len(feeds) // 8
        return measurement.time_round(feeds, unmeasured)


def _time_throughput(measurements: Sequence[Measurement], plan: Plan, is_first: bool) -> None:
    for cell in plan.cells:
        for measurement in measurements:
            if is_first:
                is_long = measurement.call_seconds * cell[0] * cell[1] > _LONGEST_UNASKED_CELL
                if is_long and cell != (1, 1) and not plan.are_cells_asked_for:
                    measurement.notes[cell] = (
                        "not measured: it would take long; give --batch for it"
                    )
                else:
                    measurement.rates[cell] = []
            if cell in measurement.rates:
                measurement.time_cell(cell, _CELL_SHARE * plan.seconds)


def _energy(measurement: Measurement) -> Energy:
    info = measurement.starts[-1].info
    recipe = recipe_on(info.engine, info.precision)
    try:
        counters = counters_for(recipe.is_nvidia)
    except NoCounterError as error:
        return Energy(None, note=str(error))
    joules, idle = measurement.ask(Loaded.energy, counters, _ENERGY_SECONDS)
    if not joules:  # as in some virtual machines
        return Energy(None, note="the counters do not move")
    return Energy(joules, max(0, joules - idle), tuple({each.name: 0 for each in counters}))


def _speed(measurement: Measurement, first: Measurement) -> Factor:
    own, other = (
        [list(map(statistics.median, rounds)) for rounds in each.rounds]
        for each in (measurement, first)
    )
    return paired_factor([speed_ratio(a, against=b).value for a, b in zip(own, other, strict=True)])


def _are_settled(measurements: Sequence[Measurement]) -> bool:
    """Narrow, or far from a tie. Never by whether it has just crossed one, which would be luck."""
    speeds = (_speed(measurement, measurements[0]) for measurement in measurements[1:])
    return all(s.reach <= _PRECISE or abs(np.log(s.value)) > 3 * np.log1p(s.reach) for s in speeds)


def _figures(plan: Plan, first: Measurement, measurement: Measurement, energy: Energy) -> Figures:
    tested, (cold, *warm) = measurement.tested, measurement.starts
    calls = [1000 * np.concatenate(rounds) for rounds in measurement.rounds]
    pooled = np.concatenate(calls)
    p50, p90, p99 = (
        _spread([np.percentile(own, at) for own in calls], np.percentile(pooled, at))
        if len(pooled) >= fewest
        else None
        for at, fewest in _FEWEST_CALLS.items()
    )
    assert p50 is not None
    speed = None if measurement is first else _speed(measurement, first)
    rates = {cell: measurement.rates.get(cell) for cell in plan.cells}
    return Figures(
        name=tested.name,
        engine=warm[-1].info.engine,
        precision=warm[-1].info.precision,
        fallback=warm[-1].info.fallback,
        inputs=tested.inputs,
        rows=rows_of(tested.feeds[0]),
        size=tested.size,
        memory=max(measurement.peaks),
        cold_start=cold.seconds,
        warm_start=_spread([start.seconds for start in warm]),
        latency=Latency(p50, p90, p99, len(pooled), tuple(float(np.median(c)) for c in calls)),
        speed=Speed(speed.value, speed.low, speed.high, finding(speed)) if speed else None,
        throughput=tuple(
            Throughput(*cell, _spread(own), tuple(own), measurement.notes.get(cell))
            if own
            else Throughput(*cell, None, None, measurement.notes[cell])
            for cell, own in rates.items()
        ),
        energy=energy,
    )


def _spread(values: Sequence[float], value: float | None = None) -> Spread:
    middle = statistics.median(values) if value is None else value
    return Spread(float(middle), float(min(middle, *values)), float(max(middle, *values)))


def _complaints(models: Sequence[Figures], load: float) -> list[str]:
    found = []
    if load > _MOST_OTHER_LOAD:
        found.append(f"others took {load:.0%} of the CPUs")
    for figures in models:
        medians = figures.latency.medians
        if max(medians) > (1 + _MOST_SPREAD) * min(medians):
            found.append(f"{figures.name} took from {min(medians):.3g} to {max(medians):.3g} ms")
        elif figures.speed and figures.speed.finding == "too noisy to tell":
            found.append(f"{figures.name} cannot be told from {models[0].name}")
    return found
