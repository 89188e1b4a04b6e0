"""`optimize`: from a model, samples and a budget to a bundle."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack, get_args

from onnxsmith.bundle.manifest import Manifest, Objective, holds_bundle
from onnxsmith.bundle.summary import Bundle
from onnxsmith.bundle.writing import check_destination
from onnxsmith.cache.location import timings_folder
from onnxsmith.data.reading import InMemory
from onnxsmith.engines.catalogue import PRECISIONS, parse_target
from onnxsmith.engines.options import parse_options
from onnxsmith.errors import InputError, OnnxsmithError
from onnxsmith.evaluation.model_process import ModelError
from onnxsmith.execution.clock import Clock, parse_time_limit
from onnxsmith.execution.executor import Executor, open_executor
from onnxsmith.measure.budget import Budget
from onnxsmith.model.locate import ModelFiles, is_language_model
from onnxsmith.model.shape_ranges import check_ranges, parse_ranges
from onnxsmith.progress import current_progress
from onnxsmith.pytorch.extras import require_llm_extra
from onnxsmith.search.job import Job, Settings
from onnxsmith.search.label_file import check_label_file, offer_changed_samples
from onnxsmith.search.probing import is_random
from onnxsmith.search.search import Findings, search, source_alone
from onnxsmith.search.shipping import write_bundle
from onnxsmith.search.source import Source, open_source
from onnxsmith.search.space import search_space
from onnxsmith.search.targets import check_for_target
from onnxsmith.workflows.commands import command_line, search_flags
from onnxsmith.workflows.export import as_onnx, find_model, model_name
from onnxsmith.workflows.language import check_for_language
from onnxsmith.workflows.machines import nodes_at
from onnxsmith.workflows.options import (
    DataOptions,
    PathLike,
    ScoringFlags,
    data_options,
    data_path,
    engines_named,
    one_of,
    several,
    thread_count,
)
from onnxsmith.workflows.preparation import job_without_samples, prepare_job
from onnxsmith.workflows.reporting import report_of
from onnxsmith.workflows.towers import with_text_tower
from onnxsmith.workflows.tuning import check_for_tuning, check_searched_this_cpu, earlier_bundle


def optimize(
    model: Any,
    data: PathLike | InMemory | None = None,
    *,
    output: PathLike | None = None,
    max_drop: str | None = None,
    require_proof: bool = False,
    unlabelled: PathLike | InMemory | None = None,
    to_label: PathLike | None = None,
    keep_structure: bool = False,
    objective: str | None = None,
    time_limit: str | float | None = None,
    engines: str | Iterable[str] = (),
    precisions: str | Iterable[str] = (),
    keep_float: str | Iterable[str] = (),
    shapes: str | Iterable[str] = (),
    threads: int | None = None,
    target: str | None = None,
    engine_options: Mapping[str, str | int] | None = None,
    task: str | None = None,
    keep_samples: bool = False,
    use_cache: bool = True,
    seed: int | None = None,
    example_inputs: Any = None,
    ray: str | None = None,
    **flags: Unpack[ScoringFlags],
) -> Bundle:
    """Write a bundle of the fastest candidate that is measured to stay within `max_drop`.

    `model` is a path, "hf:ORG/NAME", "zoo:NAME", an `onnx.ModelProto` or a `torch.nn.Module`;
    or a bundle, which gets variants for this machine or the `target` beside its others.
    `data` is a path, a dict of arrays with the samples along their first axis, or an iterable
    of feeds. The other arguments are the flags of `onnxsmith optimize`. Progress is logged to the
    "onnxsmith" logger. Raises `InputError` for anything that the caller has to correct.
    """
    clock = Clock(None if time_limit is None else parse_time_limit(time_limit))
    if earlier := earlier_bundle(model):  # what it was asked for holds, unless another is given
        before = earlier.manifest.search
        max_drop, objective = max_drop or str(before.budget), objective or before.objective
        keep_float, shapes = keep_float or before.keep_float, shapes or before.shapes
        require_proof |= before.require_proof
        keep_structure |= before.keep_structure
        seed = before.seed if seed is None else seed
    max_drop, objective = "1%" if max_drop is None else max_drop, objective or "latency"
    settings = replace(
        search_settings(max_drop, objective, engines, precisions, threads, keep_samples, seed or 0),
        target=target and parse_target(target),
        require_proof=require_proof,
        keep_structure=keep_structure,
        to_label=None if to_label is None else Path(to_label).expanduser(),
        keep_float=_patterns(keep_float),
        shapes=parse_ranges(shapes),
        use_cache=use_cache,
        engine_options=parse_options(engine_options),
    )
    options = replace(data_options(task, example_inputs, **flags), earlier=earlier)
    if earlier:
        check_for_tuning(earlier, data is not None, options)
    if settings.target:
        check_for_target(settings, has_data=data is not None)
    exporting = options.exporting
    if data is None and (options.metric or require_proof):
        raise InputError("A metric or a proof needs samples. Give --data.")
    if unlabelled is not None and (data is None or options.metric):
        raise InputError("--unlabelled goes beside labelled --data, and not with a --metric.")
    if settings.to_label:
        check_label_file(settings.to_label, has_samples=unlabelled is not None)
    with nodes_at(ray, use_cache) as nodes, open_executor(clock, current_progress()) as executor:
        path = data_path(data, executor)
        options = replace(options, unlabelled=data_path(unlabelled, executor))
        if output is not None:
            check_destination(Path(output).expanduser())  # before any download
        if options.task in (None, "language") and is_language_model(model):
            require_llm_extra(os.fspath(model))
            check_for_language(path, settings, options)
            exporting = replace(exporting, as_decoder=True)
        if earlier:
            found, usual = earlier.model, earlier.folder
        else:
            found = find_model(model, exporting, executor, prefer_torch=exporting.as_decoder)
            usual = Path(f"{model_name(found)}.bundle")
        destination = Path(output or usual).expanduser()
        check_destination(destination)
        files = as_onnx(found, exporting, executor)
        given = {"data": path, **search_flags(settings, options)}
        given |= {"time-limit": time_limit, "output": destination}
        command = command_line(
            "optimize", [earlier.folder.resolve().name if earlier else files.origin], given
        )
        executor.nodes = nodes  # the export has run here
        make_bundle(files, path, settings, options, destination, command, executor)
    return Bundle(destination)


def search_settings(
    max_drop: str,
    objective: str,
    engines: str | Iterable[str],
    precisions: str | Iterable[str],
    threads: int | None,
    keep_samples: bool,
    seed: int,
) -> Settings:
    """From the arguments that `recommend` takes too."""
    if not isinstance(seed, int):
        raise InputError(f"The seed is {seed!r}. Give a whole number.")
    named = (one_of(PRECISIONS, "precision", each) for each in several(precisions))
    return Settings(
        budget=Budget.parse(max_drop),
        objective=one_of(get_args(Objective), "objective", objective),
        engines=engines_named(engines),
        precisions=tuple(dict.fromkeys(named)),
        threads=thread_count(threads),
        keep_samples=keep_samples,
        seed=seed,
    )


def make_bundle(
    model: ModelFiles,
    data: Path | None,
    settings: Settings,
    options: DataOptions,
    destination: Path,
    command: str | None,
    executor: Executor,
    replaces: bool = False,
) -> tuple[Job, Findings]:
    """`command` is what the report gives to reproduce it. Without one, there is no report.

    Unless it `replaces`, an earlier bundle outlives a search that is stopped with nothing found.
    """
    if settings.use_cache and not executor.nodes:
        executor.timings = timings_folder()
    if model.is_decoder:
        check_for_language(data, settings, options)
    tower = None
    if model.text_tower or (options.earlier and options.earlier.text_tower):
        executor.clock.begin("on the text tower")
        tower, data, options = with_text_tower(model, data, settings, options, executor, _part)
    executor.clock.begin("reading")
    source = open_source(model, settings.threads, executor)
    check_ranges(settings.shapes, source.signature)
    if settings.shapes and not settings.wants_speed:
        executor.progress.warn(f"For {settings.objective}, no graph is compiled for --shape.")
    try:
        job, findings = _search(source, data, settings, options)
    except ModelError as error:
        raise InputError(
            f"{source.model.graph}: the model does not run: {error}. Check that the data suits it."
        ) from error
    found_nothing = findings.winner is findings.source
    if findings.stopped_by and found_nothing and holds_bundle(destination) and not replaces:
        kept = f"No candidate was verified yet, so {destination} stays as it was."
        if findings.stopped_by == "time limit":
            raise OnnxsmithError(f"The time is up. {kept} Give a longer --time-limit.")
        executor.progress.say(kept)
        raise KeyboardInterrupt
    if options.earlier and found_nothing and command:
        check_searched_this_cpu(options.earlier, settings)

    def report(manifest: Manifest) -> str | None:
        nonlocal findings
        if command is None:
            return None
        try:
            return report_of(job, findings, destination, command, manifest)
        except KeyboardInterrupt:
            findings = replace(findings, stopped_by="interrupt")  # further searches may be waiting
            executor.progress.warn("Interrupted: the bundle is written without its report.")
            return None

    # A text tower's earlier searches lie within those of its image tower, which has a command.
    job = replace(job, text_tower=tower, earlier=options.earlier if command else None)
    write_bundle(job, findings, destination, report)
    if settings.to_label and (sides := findings.winner.unlabelled_predictions):
        new = offer_changed_samples(settings.to_label, job, sides)
        executor.progress.say(f"{new:,} changed samples were added to {settings.to_label}.")
    executor.progress.say(_time_sentence(executor.clock))
    return job, findings


def _part(
    model: ModelFiles,
    data: Path | None,
    settings: Settings,
    options: DataOptions,
    destination: Path,
    executor: Executor,
) -> None:
    _, findings = make_bundle(model, data, settings, options, destination, None, executor)
    if findings.stopped_by == "interrupt":
        raise KeyboardInterrupt


def _time_sentence(clock: Clock) -> str:
    phases = sorted(clock.by_phase().items(), key=lambda item: -item[1])
    parts = ", ".join(f"{seconds:.0f} s {phase}" for phase, seconds in phases if seconds >= 0.5)
    return f"It took {clock.spent:.0f} s: {parts}."


def _patterns(written: str | Iterable[str]) -> tuple[str, ...]:
    patterns = tuple(dict.fromkeys(pattern.strip() for pattern in several(written)))
    if "" in patterns:
        raise InputError("A --keep-float pattern is empty. Give a part of a layer's name.")
    return patterns


def _search(
    source: Source, data: Path | None, settings: Settings, options: DataOptions
) -> tuple[Job, Findings]:
    if odd := [spec for spec in source.signature.inputs if spec.dtype is None]:
        reason = f"samples cannot be given to the input {odd[0]}"
    elif not source.signature.inputs:
        reason = "it has no inputs"
    else:
        space = search_space(source, settings, data is not None, source.executor)
        try:
            job = prepare_job(source, data, settings, options)
            if not is_random(job):
                return job, search(job, space)
            source.executor.progress.warn(
                "The model is random: it answers one input in two ways, so no other form of it can "
                "be checked, and the bundle holds it alone. Export it without dropout, or with "
                "the noise as an input."
            )
            return job, source_alone(job)
        except ModelError as error:
            if data is not None:
                raise
            reason = f"{error}. Give real samples with --data"
    job = job_without_samples(source, settings, reason)
    return job, source_alone(job)
