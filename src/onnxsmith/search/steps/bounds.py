"""Whether a recipe can still win, going by what others have done on the same engine."""

from onnxsmith.engines.recipe import Recipe
from onnxsmith.search.history import Trial
from onnxsmith.search.state import SearchState

_FAR_AHEAD = 2  # times the source; short of that, everything is tried
# Half the bits give at most twice the speed. At equal bits only the kernels differ, and in INT8
# only how a product's input is quantized.
_BY_KERNELS, _BY_CALIBRATION = 1.4, 1.25
_BITS = {"fp32": 32, "bf16": 16, "fp16": 16, "int8": 8}


def is_far_ahead(state: SearchState, leader: Trial) -> bool:
    return state.job.settings.wants_speed and leader.speed >= _FAR_AHEAD


def may_win(state: SearchState, recipe: Recipe, leader: Trial | None = None) -> bool:
    """Against the best so far, unless another leader is given."""
    leader = leader or state.history.best
    if not is_far_ahead(state, leader) or recipe.needs_kernels or recipe.is_decoder:
        return True
    fastest: dict[str, float] = {}
    for trial in state.history:
        own = trial.recipe
        if own.place == recipe.place and trial.speedup and not own.needs_kernels:
            fastest[own.precision] = max(trial.speedup, fastest.get(own.precision, 0))
    bounds = (speed * _most_gain(recipe.precision, known) for known, speed in fastest.items())
    return min(bounds, default=float("inf")) > leader.speed


def _most_gain(precision: str, over: str) -> float:
    """INT8 can be far slower than float, and so sets it no bound."""
    if over == "int8":
        return _BY_CALIBRATION if precision == "int8" else float("inf")
    return max(_BITS.get(over, 32) / _BITS.get(precision, 8), _BY_KERNELS)
