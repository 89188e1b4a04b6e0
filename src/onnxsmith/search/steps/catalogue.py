"""The table of steps. A step gets its turn when none above it has anything new to propose."""

from onnxsmith.search.steps import precisions
from onnxsmith.search.steps.base import Step
from onnxsmith.search.steps.graphs import CheckTheGraph, TryGathers, TryWithoutRewrites
from onnxsmith.search.steps.knobs import CheapPasses, TurnKnobs
from onnxsmith.search.steps.mixing import Mix, starts_of_mixes
from onnxsmith.search.steps.pairing import PairAnew
from onnxsmith.search.steps.precisions import AnyShape, Precisions, StandardFallback
from onnxsmith.search.steps.tuning import Tune, best_of_each_kind

STEPS: tuple[Step, ...] = (
    CheckTheGraph(),
    TryGathers(),
    Precisions(precisions.likeliest),
    Precisions(precisions.one_for_each_engine),
    TryWithoutRewrites(),
    Precisions(precisions.calibrated),
    Precisions(precisions.uncalibrated_before_a_mix),
    Tune(starts_of_mixes),
    Mix(),
    Precisions(precisions.uncalibrated),
    PairAnew(),
    Tune(best_of_each_kind),
    Precisions(precisions.last_resort),
    StandardFallback(),
    AnyShape(),
)
# Once a trial with the source's structure is verified.
RESTRUCTURING_STEPS: tuple[Step, ...] = (CheapPasses(), TurnKnobs())
