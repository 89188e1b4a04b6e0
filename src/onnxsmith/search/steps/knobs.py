"""Spend what is left of the budget: take work out of the verified trial, one knob after another."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from onnxsmith.passes import catalogue
from onnxsmith.passes.base import Pass
from onnxsmith.search.cascades import likeliest_cascade, may_cascade
from onnxsmith.search.history import BEATEN, Proposal, Trial
from onnxsmith.search.state import SearchState
from onnxsmith.search.steps.base import Step, with_pass, without_pass
from onnxsmith.search.steps.graphs import graph_for

_LEFT_FOR_PRUNING = 0.5  # of the budget: with more spent, its plan is not worth the time
_PRUNING_CALLS, _PRUNING_SHARE = 400, 0.04  # that its plan takes the source; of the time limit
_FEWEST_WEIGHTS = 1_000_000  # a smaller model's time goes into its calls, not its layers
_MOST_FOR_AN_IMAGE_MODEL = 0.5  # of the weights, in matrices


@dataclass(frozen=True)
class Knob:
    passes: Mapping[str, Pass]  # the gentlest first
    suits: Callable[[SearchState], bool]
    first: int  # the strength that is tried first
    cheap: tuple[int, ...] = ()  # those that are tried as a cascade's first pass


def _is_convolutional(state: SearchState) -> bool:
    traits, task = state.job.source.traits, state.job.task
    is_mostly = traits.matrix_weights < _MOST_FOR_AN_IMAGE_MODEL * traits.weights
    return (
        is_mostly and not traits.has_attention and not task.finds_objects and not task.drawn_suffix
    )


def _is_vision_transformer(state: SearchState) -> bool:
    traits = state.job.source.traits
    has_patches = traits.convolution_weights > 0 and not state.job.task.finds_objects
    return traits.has_attention and has_patches


def _has_a_decoder(state: SearchState) -> bool:
    return state.job.task.finds_objects and state.job.source.traits.has_attention


def _is_worth_pruning(state: SearchState) -> bool:
    seconds = _PRUNING_CALLS * state.checks.seconds_per_call
    is_quick = seconds < _PRUNING_SHARE * state.job.source.executor.clock.limit
    return is_quick and state.job.source.traits.weights > _FEWEST_WEIGHTS


_PRUNING = Knob(catalogue.PRUNINGS, _is_worth_pruning, first=0, cheap=(4, 5))
# Those that cost least to try are first.
KNOBS = (
    Knob(catalogue.FEWER_QUERIES, _has_a_decoder, first=2),
    Knob(catalogue.FEWER_LAYERS, _has_a_decoder, first=0),
    Knob(catalogue.RESIZINGS, _is_convolutional, first=0, cheap=(1, 2)),
    Knob(catalogue.TOKEN_MERGES, _is_vision_transformer, first=3, cheap=(6,)),
    _PRUNING,
)


class CheapPasses(Step):
    """A cascade's first pass may lose far more than the budget. The first knob that has one."""

    def propose(self, state: SearchState) -> Iterator[Proposal]:
        for knob in (each for each in KNOBS if may_cascade(state) and each.suits(state)):
            names = [list(knob.passes)[at] for at in knob.cheap]
            proposals = [_turned(state, state.history.base, name) for name in names]
            yield from proposals
            if any((trial := state.history.trial_of(p)) and trial.speedup for p in proposals):
                return
            if not all(map(state.history.has_tried, proposals)):
                return


class TurnKnobs(Step):
    """Each by bisection on the forecast, from the best that those before it have given."""

    def propose(self, state: SearchState) -> Iterator[Proposal]:
        history, start = state.history, state.history.base
        to_beat = cascade.speed if (cascade := likeliest_cascade(state)) else 0
        for knob in (each for each in KNOBS if each.suits(state)):
            names = list(knob.passes)
            known = [history.trial_of(_turned(state, start, name)) for name in names]
            is_spent = start.excess > _LEFT_FOR_PRUNING or to_beat
            if knob is _PRUNING and is_spent and not any(known):
                continue
            low, high, best = 0, len(names), start
            while low < high:
                at = knob.first if (low, high) == (0, len(names)) else (low + high) // 2
                # One that is too lossy, and still no faster than a cascade, is the knob's limit.
                if any(t and not _is_within(t) and t.speed <= to_beat for t in known[: high + 1]):
                    break
                if not history.has_tried(proposal := _turned(state, start, names[at])):
                    yield proposal
                    return
                if (trial := known[at]) and _is_within(trial):
                    low = at + 1
                    best = trial if trial.excess <= 1 and trial.speed > best.speed else best
                else:
                    high = at
            start = best


def _is_within(trial: Trial) -> bool:
    return trial.outcome in (None, *BEATEN)


def _turned(state: SearchState, trial: Trial, name: str) -> Proposal:
    recipe = trial.recipe
    for each in () if recipe.passes else graph_for(state, recipe.place):
        recipe = with_pass(recipe, each)
    turned = with_pass(without_pass(recipe, "fused"), name)  # it must see inside the attention
    return state.like_the_base(with_pass(turned, "fused") if "fused" in recipe.passes else turned)
