"""Mixed precision: keep in float the regions that buy the most accuracy for the least time.

For a decoder the low precision is INT4, and what is kept out of it gets INT8.
"""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from onnxsmith.bundle.manifest import RegionResult
from onnxsmith.passes.catalogue import DECODER_QUANTIZERS
from onnxsmith.search.history import CLOSE, TOO_LOSSY, History, Proposal, Trial
from onnxsmith.search.regions import is_mixable
from onnxsmith.search.state import SearchState
from onnxsmith.search.steps.base import Step

_AIM = 0.7  # of the budget: the held-out samples will not agree with the forecast exactly
_LEAST_STEP, _STEP_AFTER_A_VERDICT = 0.7, 0.35  # of the sensitivity that the last mix had
_MOST_MIXES = 5
_MOST_FOR_BF16 = 0.5  # of the budget
_LEAST_SAVING = 0.05  # of the average: a region's time is too noisy to say that it saves none


class Mix(Step):
    """Steps from a trial that is INT8 throughout towards float, until one is within the budget."""

    def propose(self, state: SearchState) -> Iterator[Proposal]:
        for whole in _wholes(state.history):
            *earlier, last = _mixes(state.history, whole)
            if _is_worth_mixing(last, state.history) and len(earlier) < _MOST_MIXES:
                gentler = _gentler(state, whole, last)
                if gentler and not state.history.has_tried(gentler):
                    yield gentler
                    return  # its result may spare the other kind its measuring


def starts_of_mixes(state: SearchState) -> list[Trial]:
    """They are tuned first, since a change to the graph needs its regions measured anew."""
    history = state.history
    unmixed = (each for each in _wholes(history) if len(_mixes(history, each)) == 1)
    return [e for e in unmixed if _is_worth_mixing(e, history) and not e.recipe.is_decoder][:1]


def _wholes(history: History) -> list[Trial]:
    """The best with the fused kernels and the best without; or a decoder's most faithful INT4."""
    trials = [
        each
        for each in history
        if each.merit and each.pays and each.is_offered and not each.recipe.float_layers
    ]
    if fours := [each for each in trials if each.recipe.precision == "int4" and each.recipe.passes]:
        return [min(fours, key=lambda each: each.distance or 0)]
    kinds: dict[bool, Trial] = {}
    for trial in sorted(trials, key=lambda each: -each.merit):
        if is_mixable(trial.recipe):
            kinds.setdefault(trial.recipe.needs_kernels, trial)
    return list(kinds.values())


def _mixes(history: History, whole: Trial) -> list[Trial]:
    """The whole, and then the mixes that were made from it."""
    graph = (whole.recipe.place, whole.recipe.passes)
    mixes = (each for each in history if each.change == "mix")
    return [whole, *(each for each in mixes if (each.recipe.place, each.recipe.passes) == graph)]


def _is_worth_mixing(trial: Trial, history: History) -> bool:
    is_lossy = trial.outcome in (*TOO_LOSSY, "unchecked")
    return is_lossy and trial.merit > CLOSE * history.best.merit


def _gentler(state: SearchState, whole: Trial, last: Trial) -> Proposal | None:
    rest = _rest_of_a_mix(state, whole)
    in_bf16 = rest is not None and rest.recipe.precision == "bf16"
    if in_bf16 and last is not whole and not last.recipe.rest_in_bf16:
        rest, in_bf16 = None, False
    floor = rest.excess if rest else 0  # what no mix gets below
    step, own = _STEP_AFTER_A_VERDICT, last.excess - floor * last.recipe.rest_in_bf16
    if last.excess > 1:
        step = min(_LEAST_STEP, (_AIM - floor) / own)
    elif in_bf16 and floor > step * own:  # most of what the next mix lost would be BF16's doing
        in_bf16, step = False, 1 if last.recipe.rest_in_bf16 and last is not whole else step
    recipe = replace(whole.recipe, rest_in_bf16=in_bf16)
    regions = state.regions.for_a_mix(whole, recipe, list(state.history))
    is_timed = state.job.settings.wants_speed and not recipe.needs_kernels and not recipe.is_decoder
    gains = {each.name: each.milliseconds_saved if is_timed else each.weights for each in regions}
    share = sum(each.sensitivity for each in regions if each.name not in last.recipe.float_layers)
    floated = choose_float(regions, gains, share * step) if regions else []
    if not 0 < len(floated) < len(regions):
        return None
    layers = tuple(layer for each in regions if each in floated for layer in each.layers)
    return Proposal(replace(recipe, float_layers=layers), change="mix")


def _rest_of_a_mix(state: SearchState, whole: Trial) -> Trial | None:
    """The trial that is all in the precision of what a mix leaves out, unless that is FP32."""
    own = [e for e in state.history if e.recipe.place == whole.recipe.place and e.merit]
    if whole.recipe.is_decoder:
        block = DECODER_QUANTIZERS[whole.recipe.passes[-1]].block
        return next((each for each in own if each.recipe.passes == (f"int8-block{block}",)), None)
    first = {each.recipe.precision: each for each in reversed(own)}
    bf16, fp32 = first.get("bf16"), first.get("fp32")
    if not bf16 or not state.job.settings.wants_speed or bf16.excess > _MOST_FOR_BF16:
        return None
    return bf16 if not fp32 or bf16.merit > CLOSE * fp32.merit else None


def choose_float(
    regions: Sequence[RegionResult], gains: dict[str, float], share: float
) -> list[RegionResult]:
    """Those to keep in float, so that the others have at most this share of the sensitivity."""
    least = _LEAST_SAVING * sum(map(abs, gains.values())) / len(gains) or 1
    ranked = sorted(regions, key=lambda each: -each.sensitivity / max(gains[each.name], least))
    left, floated = sum(each.sensitivity for each in regions), []
    for region in ranked:
        if left > share:
            floated.append(region)
            left -= region.sensitivity
    for region in reversed(floated.copy()):  # a large last step can make earlier ones needless
        if left + region.sensitivity <= share and gains[region.name] > least:
            floated.remove(region)
            left += region.sensitivity
    return floated
