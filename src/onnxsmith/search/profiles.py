"""The range of each dynamic input, for an engine that takes no shape outside it."""

import numpy as np

from onnxsmith.model.generation import encoder_inputs
from onnxsmith.model.shape_ranges import ShapeRange, shapes_at
from onnxsmith.model.signature import Shapes, shapes_of
from onnxsmith.search.job import Job

_USUAL_LARGEST_BATCH = 8


def can_profile(job: Job) -> bool:
    """Without samples or --shape, every size but the batch's would be a guess."""
    specs = job.source.signature.inputs
    has_open_sizes = any(not isinstance(size, int) for spec in specs for size in spec.shape[1:])
    return bool(job.split.shapes) or not has_open_sizes


def make_profile(job: Job, batch: int, takes_batches: bool) -> tuple[ShapeRange, ...]:
    """It holds all of --shape, and every sample, since each is measured."""
    signature, given = job.source.signature, job.settings.shapes
    seen = job.split.shapes or ((shapes_of(next(job.split.calibration.feeds())), 1),)
    commonest = max(seen, key=lambda item: item[1])[0]
    held = [shapes for shapes, _ in seen]
    if given:
        usual = shapes_at("usual", given, signature, commonest)
        held.append(shapes_at("least", given, signature, commonest))
        held.append(shapes_at("most", given, signature, commonest))
    else:
        usual = _with_rows(commonest, batch * _rows(commonest)) if batch > 1 else commonest
    if takes_batches:  # all inputs have as many rows, whatever their axes are called
        most = max(map(_rows, [*held, usual])) if given else _USUAL_LARGEST_BATCH
        usual = _with_rows(usual, _rows(usual))
        held.append(_with_rows(usual, most))
    return tuple(
        _range(spec.name, [shapes[spec.name] for shapes in (*held, usual)], usual[spec.name])
        for spec in encoder_inputs(signature).inputs
        if spec.is_dynamic
    )


def _range(name: str, shapes: list[tuple[int, ...]], usual: tuple[int, ...]) -> ShapeRange:
    least, most = (tuple(end(shapes, axis=0).tolist()) for end in (np.min, np.max))
    return ShapeRange(name, least, usual, most)


def _rows(shapes: Shapes) -> int:
    return max(shape[0] for shape in shapes.values())


def _with_rows(shapes: Shapes, rows: int) -> Shapes:
    return {name: (rows, *shape[1:]) for name, shape in shapes.items()}
