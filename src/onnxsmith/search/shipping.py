"""Turn a search's findings into a bundle."""

import dataclasses
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from onnxsmith.bundle.manifest import Manifest, Outcome, Probes, Search, TrialRecord, Variant
from onnxsmith.bundle.writing import Staging, staging
from onnxsmith.data.inputs import Preprocessing
from onnxsmith.evaluation.domain import Domain
from onnxsmith.evaluation.loaded_model import Timing
from onnxsmith.files import without_folders
from onnxsmith.search.domains import declaring_its_domain, domains_of
from onnxsmith.search.history import Trial
from onnxsmith.search.job import Job
from onnxsmith.search.raw_time import milliseconds_around
from onnxsmith.search.search import Findings
from onnxsmith.search.selection import MAX_FINALISTS


def write_bundle(
    job: Job, findings: Findings, destination: Path, report: Callable[[Manifest], str | None]
) -> None:
    executor, settings = job.source.executor, job.settings
    shipped = _shipped(findings, job)
    digests = job.split.tuning_digests if settings.keep_samples else job.split.salted_digests
    domains = list(zip(shipped, domains_of(shipped, job, findings), strict=True))
    executor.clock.begin("writing")
    timing = None if findings.stopped_by == "interrupt" else findings.source_time
    around = milliseconds_around(job, timing.seconds) if timing and timing.seconds else None
    executor.progress.working_on("Writing the bundle")
    with staging(destination) as stage:
        variants = tuple(_variant(*each, domains, job, stage) for each in domains)
        preprocessing = _portable(job.preprocessing, stage)
        manifest = Manifest(
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            model=job.source.model.origin,
            signature=job.source.signature,
            preprocessing=preprocessing,
            task=job.task.with_names_from_data(findings.score, job.split.calibration),
            search=Search(
                budget=settings.budget,
                objective=settings.objective,
                require_proof=settings.require_proof,
                keep_float=settings.keep_float,
                shapes=tuple(map(str, settings.shapes)),
                seed=settings.seed,
                sample_kind=job.split.calibration.kind,
                tuning_samples=findings.calibration_samples,
                checking_samples=findings.held_out_samples,
                finalists=findings.finalists,
                max_finalists=MAX_FINALISTS,
                seconds=round(executor.clock.spent, 1),
                stopped_by=findings.stopped_by,
                warnings=tuple(without_paths(text, job) for text in executor.progress.warnings),
                tuning_digests=" ".join(digests),
                keep_structure=settings.keep_structure,
                around_milliseconds=around,
            ),
            trials=tuple(_record(each, shipped, findings, job) for each in findings.trials),
            regions=findings.regions,
            variants=variants,
            files=stage.files,
            text_tower=stage.add_bundle(job.text_tower) if job.text_tower else None,
        )
        if job.earlier:
            manifest = replace(manifest, task=job.earlier.manifest.task)
            manifest = job.earlier.joined(manifest, stage, executor.progress.say)
        stage.commit(manifest, report(manifest))


def _shipped(findings: Findings, job: Job) -> list[Trial]:
    """The winner, the fastest verified ones that go where it cannot, and the source."""
    shipped = [findings.winner]
    verified = (each for each in findings.trials if each.is_verified and not each.changes_structure)
    for trial in sorted(verified, key=lambda each: -each.speed):
        last, recipe = shipped[-1], trial.recipe
        takes_larger = last.largest_batch and not recipe.max_rows
        needs_no_device = last.recipe.device != "cpu" and recipe.device == "cpu"
        goes_further = (last.recipe.shapes or takes_larger or needs_no_device) and not recipe.shapes
        needs_no_kernels = last.recipe.needs_kernels and not recipe.needs_kernels
        takes_other_lengths = last.changes_structure and len(job.split.shapes) > 1
        is_finer = last.recipe.emulates and (last.recipe.precision, recipe.precision) == (
            "int8",
            "fp16",
        )
        if (
            goes_further
            or is_finer
            or takes_other_lengths
            or (needs_no_kernels and job.settings.wants_speed)
        ):
            shipped.append(trial)
    return list({each.recipe: each for each in (*shipped, findings.source)}.values())


def _variant(
    trial: Trial,
    domain: Domain | None,
    shipped: list[tuple[Trial, Domain | None]],
    job: Job,
    stage: Staging,
) -> Variant:
    assert trial.build is not None
    users = ((each.recipe, own) for each, own in shipped if each.build == trial.build)
    build = declaring_its_domain(trial.build, users, job)
    part = stage.add_part("graph" if trial.recipe.passes else "source", build.files)
    probes = None
    if trial.probes:
        path, tolerances, allowances = trial.probes
        file = f"{stage.add_part('probes', {path.name: path})}/{path.name}"
        probes = Probes(file, tolerances, job.has_data and job.settings.keep_samples, allowances)
    return Variant(
        graph=f"{part}/{build.graph.name}",
        files=tuple(f"{part}/{name}" for name in sorted(build.files)),
        recipe=replace(trial.recipe, largest_batch=trial.largest_batch, emulates=None),
        settings=trial.engine_settings,
        host=job.source.executor.host,
        probes=probes,
        speedup=None if trial.recipe.emulates else trial.speedup,
        drop=trial.drop,
        hardware=None if trial.recipe.emulates else trial.hardware,
        target=trial.recipe.emulates,
        domain=domain,
    )


def _portable(preprocessing: Preprocessing | None, stage: Staging) -> Preprocessing | None:
    if preprocessing is None:
        return None
    files = {
        name: f"{stage.add_part(Path(name).stem, {name: Path(path)})}/{name}"
        for name, path in preprocessing.files.items()
    }
    return preprocessing.with_files(files)


def _record(trial: Trial, shipped: list[Trial], findings: Findings, job: Job) -> TrialRecord:
    outcome: Outcome
    reason = without_paths(trial.reason, job)
    if trial in shipped:
        has_won = trial is shipped[0] and not findings.verified_nothing
        outcome, reason = "winner" if has_won else "fallback", ""
    elif trial.outcome:
        outcome = trial.outcome
    elif 0 < trial.merit <= shipped[0].merit:
        outcome = "slower" if job.settings.wants_speed else "larger"
    elif trial.is_verified:
        outcome, reason = "slower", "not clearly faster than the winner, for what it risks"
    else:
        outcome, reason = "unchecked", "no finalist's place was left"
        if findings.stopped_by:
            reason = "the search was stopped"
        elif trial.changes_structure:
            reason = "it gains too little, or a safer one failed"
    if trial.recipe.emulates:
        trial = dataclasses.replace(trial, speedup=None)
        reason = "taken to be; nothing was timed" if outcome == "slower" else reason
    source = findings.source_time or Timing(0)
    first_speedup = trial.first_token_speedup or float(trial is findings.source)
    return TrialRecord(
        recipe=trial.recipe,
        outcome=outcome,
        reason=reason,
        milliseconds=_milliseconds(source.seconds, trial.speed),
        speedup=trial.speedup,
        size=trial.build.size if trial.build else None,
        memory=trial.memory,
        forecast=trial.forecast,
        distance=trial.distance,
        tuning_drop=trial.calibration_drop,
        drop=trial.drop,
        cpu_share=trial.cpu_share,
        expected_drop=trial.expected_drop,
        first_token_milliseconds=_milliseconds(source.first_token, first_speedup),
        slow_path=trial.slow_path,
    )


def _milliseconds(source_seconds: float, speedup: float) -> float | None:
    return 1000 * source_seconds / speedup if source_seconds and speedup else None


def without_paths(message: str, job: Job) -> str:
    """Also without the samples' names, which may be those of people."""
    scratch = job.source.executor.scratch
    if job.has_data and not job.settings.keep_samples:
        named = (each.name for each in (*job.split.calibration, *job.split.held_out))
        for name in sorted((name for name in named if name in message), key=len, reverse=True):
            message = message.replace(name, "a sample")
    return without_folders(message, [scratch, Path(job.split.calibration.origin).parent])
