"""From measured options to a pick, a fallback, or the limit that has to give."""

import operator
from collections.abc import Callable, Sequence

from msgspec import Struct

from onnxsmith.benchmarking.figures import Spread
from onnxsmith.bundle.manifest import Manifest
from onnxsmith.recommending.limits import Limits, Miss
from onnxsmith.registry.compatibility import misfits
from onnxsmith.tasks.scores import Score

LIGHTER = 0.8  # of the pick's latency


class Option(Struct, frozen=True):
    """A model's bundle. All of it was measured here."""

    name: str
    bundle: str
    engine: str
    precision: str
    score: Spread  # with its 95% interval
    latency: Spread  # the median, in milliseconds; a limit holds for the slowest start's
    memory: int
    size: int
    verdict: str  # on what optimizing it has lost
    misses: tuple[Miss, ...]
    on_frontier: bool = False
    standing: str = ""  # in words


class Relaxation(Struct, frozen=True):
    model: str
    misses: tuple[Miss, ...]

    def __str__(self) -> str:
        return f"Relax {' and '.join(map(str, self.misses))} to let in {self.model}."


def is_on_frontier(option: Option, options: Sequence[Option]) -> bool:
    """No other is as good in score, latency and memory, and better in one."""

    def costs(each: Option) -> tuple[float, ...]:
        return -each.score.value, each.latency.value, each.memory

    own = costs(option)
    rivals = (theirs for theirs in map(costs, options) if theirs != own)
    return not any(all(map(operator.le, theirs, own)) for theirs in rivals)


def choose(options: Sequence[Option], limits: Limits) -> Option | None:
    """The best score within the limits. If the score is all that is asked, the fastest with it."""
    fitting = [option for option in options if not option.misses]
    if set(limits.given) == {"score"}:
        return min(fitting, key=lambda option: option.latency.value, default=None)
    return max(fitting, key=_merit, default=None)


def choose_fallback(
    pick: Option, options: Sequence[Option], objection: Callable[[Option], str | None]
) -> Option | str:
    """The best that is clearly faster and can stand in; or why there is none."""
    lighter = [
        option
        for option in options
        if option.latency.value <= LIGHTER * pick.latency.value
        and all(miss.limit == "score" for miss in option.misses)
    ]
    if not lighter:
        return "none of the measured models is clearly lighter"
    if able := [option for option in lighter if not objection(option)]:
        return max(able, key=_merit)
    best = max(lighter, key=_merit)
    return f"{best.name} is lighter, but {objection(best)}"


def cannot_stand_in(
    pick: Manifest, other: Manifest, pick_score: Score, other_score: Score
) -> str | None:
    """A caller must be able to take its answer for the pick's."""
    if type(pick.task) is not type(other.task):
        return "it has another task"
    if type(pick.preprocessing) is not type(other.preprocessing):
        return "it takes other inputs"
    answers_tensors = not pick.preprocessing or pick.task.keeps_raw_outputs
    if answers_tensors and (found := misfits(pick, other)):
        return found[0]
    if pick.task.not_interchangeable and _source(pick) != _source(other):
        return pick.task.not_interchangeable
    has_other_count = pick.task.class_count != other.task.class_count
    if pick_score.numbering != other_score.numbering or has_other_count:
        return "it numbers the classes differently"
    return None


def relaxations(options: Sequence[Option]) -> list[Relaxation]:
    """For each limit that is enough alone, the least change. If none is, the nearest model's."""
    nearest = sorted(options, key=lambda option: sum(miss.share for miss in option.misses))
    single: dict[str, Option] = {}
    for option in (option for option in nearest if len(option.misses) == 1):
        single.setdefault(option.misses[0].limit, option)
    return [Relaxation(each.name, each.misses) for each in single.values() or nearest[:1]]


def _merit(option: Option) -> tuple[float, float]:
    return option.score.value, -option.latency.value


def _source(manifest: Manifest) -> list[str]:
    return [manifest.files[name].sha256 for name in manifest.variants[-1].files]
