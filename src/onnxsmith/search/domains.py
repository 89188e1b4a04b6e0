"""Find each shipped variant's domain, and make its graph declare no shape outside it."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace

from onnxsmith.bundle.domains import wanted_shapes
from onnxsmith.engines.recipe import Recipe
from onnxsmith.evaluation.domain import Axis, Domain
from onnxsmith.evaluation.domain_checks import Experience, find_domain
from onnxsmith.evaluation.loaded_model import find_loaded_domain, first_feeds
from onnxsmith.execution.worker import WorkerError
from onnxsmith.model.generation import encoder_feed, encoder_inputs
from onnxsmith.model.graph_files import write_with_input_sizes
from onnxsmith.model.signature import Feed, Outputs, Signature, shapes_of
from onnxsmith.passes.catalogue import PASSES
from onnxsmith.search.builds import Build
from onnxsmith.search.encoder_decoders import of_encoder
from onnxsmith.search.history import Trial
from onnxsmith.search.job import Job
from onnxsmith.search.search import Findings
from onnxsmith.tasks.outputs import AnyOutputs

_TIME_SHARE, _LEAST_SECONDS, _MOST_SECONDS = 0.1, 15, 90  # for each variant
_SECONDS_IF_INTERRUPTED = 3
_FEWEST_FEEDS, _MOST_FEEDS, _BASELINE_SHARE = 4, 16, 0.1


def domains_of(trials: Sequence[Trial], job: Job, findings: Findings) -> list[Domain | None]:
    """None for the source model, and for a decoder, whose engine is the source's."""
    executor = job.source.executor
    executor.clock.begin("finding the domains")
    return [
        None if each is findings.source or each.recipe.is_decoder else _domain(each, job, findings)
        for each in trials
    ]


def _domain(trial: Trial, job: Job, findings: Findings) -> Domain:
    source, executor, recipe = job.source, job.source.executor, trial.recipe
    seconds = min(max(_TIME_SHARE * executor.clock.limit, _LEAST_SECONDS), _MOST_SECONDS)
    if findings.stopped_by == "interrupt":
        seconds = _SECONDS_IF_INTERRUPTED
    assert findings.source_time and trial.loadable
    affordable = int(_BASELINE_SHARE * seconds / findings.source_time.seconds)
    samples = job.split.calibration.head(min(max(affordable, _FEWEST_FEEDS), _MOST_FEEDS))
    shapes = [each for each, _ in job.split.shapes] or list(map(shapes_of, samples.feeds()))
    wanted = wanted_shapes(job.preprocessing, job.settings.shapes)
    pad_ids = job.preprocessing.pad_ids if job.preprocessing else {}
    seen = ((), shapes, job.split.statistics)
    experience = Experience(
        source.signature, job.task, *seen, wanted, pad_ids, trial.changes_structure
    )
    if recipe.decoder:  # whose scales follow each call, so only the encoder has a domain to find
        samples, experience = of_encoder(samples), _of_encoder(experience)
    is_calibrated = any(PASSES[name].is_calibrated for name in recipe.passes)
    executor.progress.working_on(f"Comparing {recipe} with the source at other inputs")
    try:
        with executor.brief_worker() as worker:
            terms = (source.process.model, trial.loadable, samples, experience, is_calibrated)
            return worker.call(executor.max_timeout + seconds, find_loaded_domain, *terms, seconds)
    except WorkerError as error:
        executor.progress.warn(
            f"{recipe} cannot be compared with the source at other inputs ({error}), so "
            "it gets only calls with the samples' shapes and values."
        )
    experience = replace(experience, feeds=first_feeds(samples))
    return find_domain(_unused, _unused, recipe, experience, is_calibrated, seconds=0)


def _of_encoder(whole: Experience) -> Experience:
    signature, shapes = encoder_inputs(whole.signature), list(map(encoder_feed, whole.shapes))
    statistics = encoder_feed(whole.statistics)
    return replace(
        whole, signature=signature, task=AnyOutputs(), shapes=shapes, statistics=statistics
    )


def _unused(names: Sequence[str] | None, feed: Feed, /) -> Outputs:
    raise AssertionError("nothing runs in no time")


def declaring_its_domain(
    build: Build, users: Iterable[tuple[Recipe, Domain | None]], job: Job
) -> Build:
    """The graph that these variants share, with each axis fixed that is right at one size only.

    The file may be loaded without onnxsmith, and then nothing else keeps other shapes away.
    """
    each_fixed = [_fixed_sizes(*user, job.source.signature) for user in users]
    fixed = dict(set.intersection(*(set(each.items()) for each in each_fixed)))
    if not fixed:
        return build
    folder = job.source.executor.new_folder()
    for name, path in build.files.items():
        if path != build.graph:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            os.link(path, folder / name)
    write_with_input_sizes(build.graph, folder / build.graph.name, fixed)
    return Build.of(folder / build.graph.name)


def _fixed_sizes(recipe: Recipe, domain: Domain | None, signature: Signature) -> dict[Axis, int]:
    if domain is None or not recipe.passes or recipe.profile:  # a profile needs its dynamic axes
        return {}
    sizes = {
        axis: each.least for each in domain.sizes if each.least == each.most for axis in each.axes
    }
    for name, shape in (recipe.shapes or {}).items():
        sizes |= {(name, axis): size for axis, size in enumerate(shape)}
    specs = {spec.name: spec for spec in signature.inputs}
    return {
        (name, axis): size
        for (name, axis), size in sizes.items()
        if specs[name].shape and specs[name].fixed_size(axis) is None
    }
