"""Find a variant's domain, by comparing it with the source model away from the samples."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxsmith.data.statistics import Statistics
from onnxsmith.engines.recipe import Recipe
from onnxsmith.evaluation.comparison import Comparison
from onnxsmith.evaluation.domain import Domain, Values, has_range, integer_inputs
from onnxsmith.evaluation.float_checks import check_floats
from onnxsmith.evaluation.integer_checks import EXACT_IN_FLOAT32, check_integers
from onnxsmith.evaluation.mask_checks import PadIds, check_masks, find_masks
from onnxsmith.evaluation.shape_checks import axis_groups, check_sizes
from onnxsmith.model.signature import Feed, Runner, Shapes, Signature, TensorSpec
from onnxsmith.tasks.base import Task


@dataclass(frozen=True)
class Experience:
    """What a variant has been measured on."""

    signature: Signature
    task: Task
    feeds: Sequence[Feed]  # a few of the samples
    shapes: Sequence[Shapes]  # of them all
    statistics: Statistics  # of them all
    wanted: Sequence[Shapes] = field(default=())  # the largest that the user means to send
    pad_ids: PadIds = field(default_factory=dict)
    # It answers so differently that a comparison cannot tell whether it is right at other lengths.
    keeps_to_lengths: bool = False


def find_domain(
    source: Runner,
    variant: Runner,
    recipe: Recipe,
    experience: Experience,
    is_calibrated: bool,
    seconds: float,
) -> Domain:
    """What there is no time to check stays outside, so with 0 seconds it is the samples' own.

    Args:
        source: The source model.
        variant: The variant, as `recipe` has it.
        recipe: Tells which shapes the variant is compiled for.
        experience: What the variant is known to be right on.
        is_calibrated: Whether its quantization parameters come from those very samples.
        seconds: After them, no further call begins.
    """
    comparison = Comparison(source, variant, experience.task, experience.feeds, seconds)
    values = _check_values(
        experience.signature.inputs, experience, recipe, is_calibrated, comparison
    )
    shapes = [*experience.shapes, *filter(None, recipe.compiled_shapes)]
    groups = [] if recipe.shapes else axis_groups(experience.signature, shapes, comparison)
    sizes = check_sizes(
        groups, shapes, experience.wanted, recipe, comparison, experience.keeps_to_lengths
    )
    masks = find_masks(experience.feeds, experience.statistics)
    return Domain(sizes, values, check_masks(masks, sizes, comparison, experience.pad_ids))


def find_integer_domain(
    source: Runner, variant: Runner, recipe: Recipe, experience: Experience, seconds: float
) -> Domain:
    """For the source's own graph on another engine, where only integers are known to differ."""
    comparison = Comparison(source, variant, experience.task, experience.feeds, seconds)
    specs = integer_inputs(experience.signature)
    return Domain(values=_check_values(specs, experience, recipe, False, comparison))


def _check_values(
    specs: Iterable[TensorSpec],
    experience: Experience,
    recipe: Recipe,
    is_calibrated: bool,
    comparison: Comparison,
) -> dict[str, Values]:
    masks = find_masks(experience.feeds, experience.statistics)
    values = {}
    for spec in filter(has_range, specs):
        if not (seen := experience.statistics.get(spec.name)):
            continue
        channels = seen.channels if len(spec.shape) > 2 and spec.fixed_size(1) else None
        seen = seen if spec.fixed_size(-1) else seen.pooled()
        if spec.name in masks:
            values[spec.name] = Values((0,), (1,))
        elif spec.kind == "f":
            values[spec.name] = check_floats(spec, seen, channels, is_calibrated, comparison)
        elif (found := check_integers(spec, seen, recipe, comparison)) != _every_value(spec):
            values[spec.name] = found
    return values


def _every_value(spec: TensorSpec) -> Values:
    assert spec.dtype is not None
    limits = np.iinfo(spec.dtype)
    return Values((limits.min,), (limits.max,))


def assumed_domain(signature: Signature, recipe: Recipe) -> Domain:
    """Where nothing can be compared: finite floats, and integers that the engine holds exactly."""
    values = {}
    for spec in filter(has_range, signature.inputs):
        if spec.kind == "f":
            largest = float(np.finfo(np.dtype(spec.dtype)).max)
            values[spec.name] = Values((-largest,), (largest,))
        elif not recipe.has_int64 and spec in integer_inputs(signature):
            values[spec.name] = Values((-EXACT_IN_FLOAT32,), (EXACT_IN_FLOAT32,))
    return Domain(values=values)
