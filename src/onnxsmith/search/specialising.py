"""Which shapes a recipe is compiled for."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from msgspec.structs import replace

from onnxsmith.engines.buckets import Buckets, Padding
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import InputError
from onnxsmith.evaluation.padding_check import find_padding
from onnxsmith.model.shape_ranges import shapes_at
from onnxsmith.model.signature import Shapes, format_shape
from onnxsmith.search.job import Job

# Each bucket is compiled on its own, and holds its own copy of the weights.
MOST_BUCKETS, MOST_BUCKET_BYTES, MOST_BUCKET_SECONDS = 8, 1_000_000_000, 15
_COMMON = 0.1  # of the samples: a shape that cannot be padded needs as many to get a bucket
_COVERED = 0.99  # the longest few go to the general graph
_MOST_LENGTHS = 128


@dataclass(frozen=True)
class Specialiser:
    seen: tuple[tuple[Shapes, int], ...]  # with their counts; the user's OPT counts as the most
    padding: Padding | None
    shared: Shapes | None = None  # by all the samples
    batch: int = 1  # the samples in a usual call
    lengths: tuple[int, int] | None = None  # the user's least and most, for a padded axis

    def at_shared_shapes(self, recipe: Recipe) -> Recipe | None:
        return recipe.for_shapes(self.shared) if self.shared and recipe.batch == 1 else None

    def in_buckets(self, recipe: Recipe, size: int, load_seconds: float) -> Recipe | None:
        count = int(min(MOST_BUCKETS, MOST_BUCKET_BYTES / size, MOST_BUCKET_SECONDS / load_seconds))
        if count < 1 or not self.seen:
            return None
        if padding := self.padding:
            lengths = self._lengths(padding, count)
            chosen = [padding.at_length(self.seen[0][0], length) for length in lengths]
        else:
            least = _COMMON * sum(times for _, times in self.seen)
            ranked = sorted(self.seen, key=lambda item: -item[1])[:count]
            chosen = [shapes for shapes, times in ranked if times >= least]
        batched = tuple(_times(shapes, recipe.batch) for shapes in chosen)
        return replace(recipe, buckets=Buckets(batched, self.padding)) if chosen else None

    def _lengths(self, padding: Padding, count: int) -> list[int]:
        counts = Counter({padding.length(shapes): times for shapes, times in self.seen})
        if self.lengths:
            least, most = self.lengths
            counts = Counter({n: times for n, times in counts.items() if least <= n <= most})
            counts[most] += 1
        else:
            ordered = sorted(counts.elements())
            longest = ordered[round(_COVERED * (len(ordered) - 1))]
            counts = Counter({n: times for n, times in counts.items() if n <= longest})
        return bucket_lengths(counts, count)


def bucket_lengths(counts: Mapping[int, int], most: int) -> list[int]:
    """At most so many lengths, which hold all the sequences with the least padding."""
    lengths = sorted(counts)
    ends = lengths[:: -(len(lengths) // _MOST_LENGTHS + 1)][::-1]
    held = [sum(times for n, times in counts.items() if n <= end) for end in ends]

    @cache
    def best(last: int, buckets: int) -> tuple[int, tuple[int, ...]]:
        """The places filled, and the lengths, for the sequences up to ends[last]."""
        options: list[tuple[int, tuple[int, ...]]] = [(held[last] * ends[last], (ends[last],))]
        for before in range(last) if buckets > 1 else ():
            places, chosen = best(before, buckets - 1)
            options.append(
                (places + (held[last] - held[before]) * ends[last], (*chosen, ends[last]))
            )
        return min(options)

    return list(best(len(ends) - 1, most)[1])


def make_specialiser(job: Job) -> Specialiser:
    source, seen = job.source, job.split.shapes
    is_dynamic = any(spec.is_dynamic for spec in source.signature.inputs)
    if not is_dynamic or not seen or source.recipe.decoder:
        return Specialiser((), None)
    padding = find_padding(source.process, [shapes for shapes, _ in seen], job.split.calibration)
    if not job.settings.shapes:
        return Specialiser(seen, padding, job.split.shared_shapes)
    one, batch = _usual_call(job, padding)
    weighed = ((one, sum(times for _, times in seen)), *_others_in_range(job, one, batch))
    lengths = _length_range(job, padding, one) if padding else None
    return Specialiser(weighed, padding, job.split.shared_shapes, batch, lengths)


def _usual_call(job: Job, padding: Padding | None) -> tuple[Shapes, int]:
    """The user's OPT, as the shapes of one sample and the number of them."""
    ranges, seen = job.settings.shapes, job.split.shapes
    commonest = max(seen, key=lambda item: item[1])[0]
    usual = shapes_at("usual", ranges, job.source.signature, commonest)
    first = ranges[0].name
    batch = max(1, usual[first][0] // commonest[first][0]) if commonest[first] else 1
    padded = [padding.at_length(commonest, padding.length(usual))] if padding else []
    for shapes in (*padded, *(shapes for shapes, _ in seen)):
        if _times(shapes, batch) == usual:
            return shapes, batch
    wanted, found = (
        ", ".join(f"{name} {format_shape(shape)}" for name, shape in each.items())
        for each in (usual, commonest)
    )
    raise InputError(
        f"--shape asks for {wanted}, but no sample has that shape, alone or in a batch (most "
        f"have {found}), so it cannot be measured. Give such samples; for images, set "
        "--image-size."
    )


def _others_in_range(job: Job, one: Shapes, batch: int) -> list[tuple[Shapes, int]]:
    others = [(shapes, times) for shapes, times in job.split.shapes if shapes != one]
    inside = [
        (shapes, times)
        for shapes, times in others
        if all(each.holds(_times(shapes, batch)[each.name]) for each in job.settings.shapes)
    ]
    if outside := sum(times for _, times in others) - sum(times for _, times in inside):
        total = sum(times for _, times in job.split.shapes)
        job.source.executor.progress.warn(
            f"{outside:,} of {total:,} feeds lie outside --shape. They will run, but no graph is "
            "compiled for them."
        )
    return inside


def _length_range(job: Job, padding: Padding, one: Shapes) -> tuple[int, int] | None:
    if not (given := next((r for r in job.settings.shapes if r.name in padding.inputs), None)):
        return None
    axis = padding.inputs[given.name][0]
    least, most = given.least[axis], given.most[axis]
    shapes = [shapes for shapes, _ in job.split.shapes]
    if most > max(map(padding.length, shapes)):
        longer = [*shapes, padding.at_length(one, most)]
        if not find_padding(job.source.process, longer, job.split.calibration):
            raise InputError(
                f"--shape {given}: the source model fails, or answers differently, when a sample "
                f"is padded to {most}. Lower MAX."
            )
    return least, most


def _times(shapes: Shapes, batch: int) -> Shapes:
    return {name: (shape[0] * batch, *shape[1:]) if shape else () for name, shape in shapes.items()}
