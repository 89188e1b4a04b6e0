"""What `recommend` has found, and the sentences that say it."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace
from rich.filesize import decimal

from onnxsmith.benchmarking.figures import Figures
from onnxsmith.bundle.manifest import Manifest
from onnxsmith.bundle.summary import verdict_sentence
from onnxsmith.files import as_typed
from onnxsmith.host import Host
from onnxsmith.quantities import format_figure
from onnxsmith.recommending import choice
from onnxsmith.recommending.choice import Option, Relaxation
from onnxsmith.recommending.limits import FLAGS, Limits
from onnxsmith.recommending.scores import Scored
from onnxsmith.registry.compatibility import misfits, prepares_differently


@dataclass(frozen=True)
class Finalist:
    bundle: Path
    manifest: Manifest
    scored: Scored
    figures: Figures


class LeftOut(Struct, frozen=True):
    name: str
    reason: str
    has_failed: bool


class Conclusion(NamedTuple):
    pick: Option | None
    fallback: Option | None
    sentences: list[str]


class Recommendation(Struct, frozen=True, kw_only=True):
    pick: str | None  # a name among the measured
    fallback: str | None
    serve: str | None  # the command that serves them
    sentences: tuple[str, ...]
    relax: tuple[Relaxation, ...]
    limits: Limits
    score: str
    samples: int
    measured: tuple[Option, ...]  # the fastest first
    left_out: tuple[LeftOut, ...]
    published: tuple[dict[str, Any], ...]  # as the zoo lists them
    report: str
    host: Host
    created: str
    seconds: float
    warnings: tuple[str, ...]


def conclude(finalists: Sequence[Finalist], limits: Limits, **facts: Any) -> Recommendation:
    """`facts` are the fields that need no judgement."""
    options = sorted((_option(each, limits) for each in finalists), key=lambda o: o.latency.value)
    by_name = {each.figures.name: each for each in finalists}
    pick, fallback, sentences = _choose(options, by_name, limits)
    relax = () if pick else tuple(choice.relaxations(options))
    return Recommendation(
        pick=pick.name if pick else None,
        fallback=fallback.name if fallback else None,
        serve=_serve(pick, fallback) if pick else None,
        sentences=(*sentences, *map(str, relax), *_cut_short(finalists)),
        relax=relax,
        limits=limits,
        score=finalists[0].scored.score.name,
        measured=tuple(_with_standing(each, options, pick, fallback) for each in options),
        **facts,
    )


def _choose(options: list[Option], by_name: dict[str, Finalist], limits: Limits) -> Conclusion:
    if (pick := choice.choose(options, limits)) is None:
        return Conclusion(None, None, ["No model meets the limits."])
    picked = by_name[pick.name]

    def objection(option: Option) -> str | None:
        other = by_name[option.name]
        scores = (picked.scored.score, other.scored.score)
        return choice.cannot_stand_in(picked.manifest, other.manifest, *scores)

    said = [f"Pick: {_describe(pick, picked)}", *_doubts(pick, options, by_name, limits)]
    if isinstance(fallback := choice.choose_fallback(pick, options, objection), str):
        return Conclusion(pick, None, [*said, f"No fallback: {fallback}."])
    said.append(f"Fallback: {_describe(fallback, by_name[fallback.name])}")
    if _served_as(pick) == _served_as(fallback):
        said.append("To serve both, rename one: a model is served under its folder's name.")
    manifests = (picked.manifest, by_name[fallback.name].manifest)
    if misfits(*manifests) or prepares_differently(*manifests):
        said.append(
            "The two prepare or name their tensors differently: count on the fallback for images "
            "or text sent to :predict, not for tensors."
        )
    return Conclusion(pick, fallback, said)


def _cut_short(finalists: Sequence[Finalist]) -> Iterator[str]:
    for each in finalists:
        if cause := each.manifest.search.stopped_by:
            found = "nothing yet" if len(each.manifest.variants) == 1 else "perhaps not the best"
            yield (
                f"The search of {each.figures.name} was stopped by the {cause}, having verified "
                f"{found}; with more time it may be faster."
            )


def _serve(pick: Option, fallback: Option | None) -> str:
    words = ["onnxsmith", "serve", pick.bundle]
    if fallback and _served_as(pick) != _served_as(fallback):
        words += [fallback.bundle, "--fallback", f"{_served_as(pick)}={_served_as(fallback)}"]
    return shlex.join(words)


def _served_as(option: Option) -> str:
    return as_typed(Path(option.bundle)).stem


def _with_standing(
    option: Option, options: Sequence[Option], pick: Option | None, fallback: Option | None
) -> Option:
    on_frontier = choice.is_on_frontier(option, options)
    words = ["the pick"] if option is pick else ["the fallback"] if option is fallback else []
    if option.misses:
        words.append(f"misses {' and '.join(FLAGS[miss.limit] for miss in option.misses)}")
    words.append("on the frontier" if on_frontier else "beaten in score, latency and memory")
    return replace(option, on_frontier=on_frontier, standing="; ".join(words))


def _option(finalist: Finalist, limits: Limits) -> Option:
    figures, score = finalist.figures, finalist.scored.own()
    latency, memory, size = figures.latency.p50, int(figures.memory), int(figures.size)
    return Option(
        name=figures.name,
        bundle=str(finalist.bundle),
        engine=figures.engine,
        precision=figures.precision,
        score=score,
        latency=latency,
        memory=memory,
        size=size,
        verdict=verdict_sentence(finalist.manifest),
        misses=limits.misses(
            {"latency": latency.high, "memory": memory, "size": size, "score": score.value}
        ),
    )


def _describe(option: Option, finalist: Finalist) -> str:
    return (
        f"{option.name}, with {finalist.scored.score.name} {option.score.value:.3f} at "
        f"{format_figure(option.latency.value)} ms and {decimal(option.memory)} of memory."
    )


def _doubts(
    pick: Option, options: Sequence[Option], by_name: dict[str, Finalist], limits: Limits
) -> Iterator[str]:
    if limits.score is not None and pick.score.low < limits.score:
        yield f"Its score meets --min-score as measured, but may truly be {pick.score.low:.3f}."
    for other in (each for each in options if each is not pick):
        if not other.misses and other.latency.value <= choice.LIGHTER * pick.latency.value:
            lead = by_name[pick.name].scored.lead_over(by_name[other.name].scored)
            if lead.low <= 0:
                times = pick.latency.value / other.latency.value
                yield (
                    f"{other.name} is {times:.1f} times as fast, "
                    f"and these samples cannot tell that it is worse: the pick leads by "
                    f"{lead.value:.3f}, with a 95% interval of {lead.low:.3f} to {lead.high:.3f}."
                )
        is_near = [miss.limit for miss in other.misses] == ["latency"]
        is_near = is_near and other.latency.value <= other.misses[0].allowed
        if is_near and other.score.value > pick.score.value:
            yield (
                f"{other.name} scores higher and its median meets --max-latency, but in one "
                f"start it took {format_figure(other.latency.high)} ms."
            )
