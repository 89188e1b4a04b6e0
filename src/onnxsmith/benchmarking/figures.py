"""What `bench` finds. Its JSON document is these records, and is read back as a baseline."""

from typing import Annotated

from msgspec import Meta, Struct

from onnxsmith.host import Host
from onnxsmith.measure.differences import Factor, Finding

Positive = Annotated[float, Meta(gt=0, lt=1e30)]
Starts = Annotated[tuple[Positive, ...], Meta(min_length=2)]  # a figure from each start


class Spread(Struct, frozen=True):
    """A figure with its ends: for a time, those of single starts; for a score, its interval."""

    value: float
    low: float
    high: float


class Latency(Struct, frozen=True):
    """Milliseconds a call. A percentile is None where there were too few calls for it."""

    p50: Spread
    p90: Spread | None
    p99: Spread | None
    calls: int
    medians: Starts


class Throughput(Struct, frozen=True):
    batch: int
    concurrency: int
    samples_a_second: Spread | None
    rates: Starts | None
    note: str | None  # why it was not measured, or what it fell back on


class Energy(Struct, frozen=True):
    joules: float | None  # an inference: all that the counters count meanwhile
    joules_above_idle: float | None = None
    counters: tuple[str, ...] = ()
    note: str | None = None  # why it was not measured


class Cost(Struct, frozen=True):
    per_million: float  # samples, at the best throughput, in the price's currency
    saving: float  # a share of the first model's cost


class Speed(Factor, frozen=True):
    """Over the first model."""

    finding: Finding


class Figures(Struct, frozen=True):
    name: str
    engine: str
    precision: str
    fallback: str | None
    inputs: str
    rows: int  # samples in one input
    size: Positive  # bytes of the graph that runs, with its weights
    memory: Positive  # bytes of the whole process, at its peak
    cold_start: float  # seconds
    warm_start: Spread
    latency: Latency
    speed: Speed | None
    throughput: tuple[Throughput, ...]
    energy: Energy
    cost: Cost | None = None

    @property
    def best_rate(self) -> float:
        """Samples a second."""
        rates = (cell.samples_a_second for cell in self.throughput)
        return max((rate.value for rate in rates if rate), default=0)


class Noise(Struct, frozen=True):
    is_too_noisy: bool
    other_load: float  # the share of the CPUs that other programs or machines took
    yardstick: Starts  # seconds for a fixed model, timed in turn with the models


class Regression(Struct, frozen=True):
    model: str
    figure: str
    before: float
    now: float
    worse_by: float  # a share


class Result(Struct, frozen=True):
    created: str
    host: Host
    models: tuple[Figures, ...]
    noise: Noise
    price_per_hour: float | None = None
    regressions: tuple[Regression, ...] | None = None  # None without a baseline
    warnings: tuple[str, ...] = ()
