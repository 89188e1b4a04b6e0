"""Turn a search's findings into a bundle."""

from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from onnxsmith.bundle.manifest import Manifest, Outcome, Probes, Search, Trial, Variant
from onnxsmith.bundle.writing import Staging, staging
from onnxsmith.data.inputs import Preprocessing
from onnxsmith.evaluation.domain import Domain
from onnxsmith.files import without_folders
from onnxsmith.search.candidate import Candidate
from onnxsmith.search.domains import declaring_its_domain, domain_of
from onnxsmith.search.job import Job
from onnxsmith.search.judge import MAX_FINALISTS
from onnxsmith.search.search import Findings
from onnxsmith.search.selection import speed


def write_bundle(
    job: Job, findings: Findings, destination: Path, report: Callable[[Manifest], str | None]
) -> None:
    executor, settings = job.source.candidate.executor, job.settings
    shipped = _shipped(findings, settings.wants_speed)
    digests = job.split.tuning_digests if settings.keep_samples else job.split.salted_digests
    domains = {candidate: domain_of(candidate, job, findings) for candidate in shipped}
    executor.progress.working_on("Writing the bundle")
    with staging(destination) as stage:
        variants = tuple(_variant(candidate, domains, job, stage) for candidate in shipped)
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
                tuning_samples=findings.tuning_samples,
                checking_samples=findings.checking_samples,
                finalists=findings.finalists,
                max_finalists=MAX_FINALISTS,
                seconds=round(executor.clock.spent, 1),
                stopped_by=findings.stopped_by,
                warnings=tuple(without_paths(text, job) for text in executor.progress.warnings),
                tuning_digests=" ".join(digests),
            ),
            trials=tuple(_trial(each, shipped, findings, job) for each in findings.candidates),
            regions=tuple(findings.regions),
            variants=variants,
            files=stage.files,
        )
        stage.commit(manifest, report(manifest))


def _shipped(findings: Findings, wants_speed: bool) -> list[Candidate]:
    """The winner, the fastest verified ones that go where it cannot, and the source."""
    shipped = [findings.leader]
    verified = (each for each in findings.candidates if each.verified)
    for candidate in sorted(verified, key=speed, reverse=True):
        last, recipe = shipped[-1], candidate.recipe
        takes_larger = last.largest_batch and not recipe.max_rows
        needs_no_device = last.recipe.device != "cpu" and recipe.device == "cpu"
        goes_further = (last.recipe.shapes or takes_larger or needs_no_device) and not recipe.shapes
        needs_no_kernels = wants_speed and last.recipe.needs_kernels and not recipe.needs_kernels
        if goes_further or needs_no_kernels:
            shipped.append(candidate)
    return list(dict.fromkeys([*shipped, findings.candidates[0]]))


def _variant(
    candidate: Candidate, domains: dict[Candidate, Domain | None], job: Job, stage: Staging
) -> Variant:
    build = declaring_its_domain({c: d for c, d in domains.items() if c.build == candidate.build})
    part = stage.add_part("graph" if candidate.recipe.passes else "source", build.files)
    probes = None
    if candidate.probes:
        path, tolerances, allowances = candidate.probes
        file = f"{stage.add_part('probes', {path.name: path})}/{path.name}"
        probes = Probes(file, tolerances, job.has_data and job.settings.keep_samples, allowances)
    return Variant(
        graph=f"{part}/{build.graph.name}",
        files=tuple(f"{part}/{name}" for name in sorted(build.files)),
        recipe=replace(candidate.recipe, largest_batch=candidate.largest_batch),
        settings=candidate.engine_settings,
        host=candidate.executor.host,
        probes=probes,
        speedup=candidate.speedup,
        drop=candidate.drop,
        hardware=candidate.hardware,
        domain=domains[candidate],
    )


def _portable(preprocessing: Preprocessing | None, stage: Staging) -> Preprocessing | None:
    if preprocessing is None:
        return None
    files = {
        name: f"{stage.add_part(Path(name).stem, {name: Path(path)})}/{name}"
        for name, path in preprocessing.files.items()
    }
    return preprocessing.with_files(files)


def _trial(candidate: Candidate, shipped: list[Candidate], findings: Findings, job: Job) -> Trial:
    outcome: Outcome
    reason = without_paths(candidate.reason, job)
    if candidate in shipped:
        has_won = candidate is shipped[0] and not findings.verified_nothing
        outcome, reason = "winner" if has_won else "fallback", ""
    elif candidate.outcome:
        outcome = candidate.outcome
    elif findings.merits[candidate] <= findings.merits[shipped[0]]:
        outcome = "slower" if job.settings.wants_speed else "larger"
    else:
        outcome = "unchecked"
        reason = "the search was stopped" if findings.stopped_by else "no finalist's place was left"
    milliseconds = None
    if findings.source_milliseconds and candidate.speedup:
        milliseconds = findings.source_milliseconds / candidate.speedup
    first, first_speedup = findings.source_first_token, candidate.first_token_speedup
    return Trial(
        recipe=candidate.recipe,
        outcome=outcome,
        reason=reason,
        milliseconds=milliseconds,
        speedup=candidate.speedup,
        size=candidate.build.size if candidate.build else None,
        memory=candidate.memory,
        forecast=candidate.forecast,
        distance=candidate.distance,
        tuning_drop=candidate.tuning_drop,
        drop=candidate.drop,
        cpu_share=candidate.cpu_share,
        expected_drop=candidate.expected_drop,
        first_token_milliseconds=first / first_speedup if first and first_speedup else None,
    )


def without_paths(message: str, job: Job) -> str:
    """Also without the samples' names, which may be those of people."""
    scratch = job.source.candidate.executor.scratch
    if job.has_data and not job.settings.keep_samples:
        named = (each.name for each in (*job.split.calibration, *job.split.held_out))
        for name in sorted((name for name in named if name in message), key=len, reverse=True):
            message = message.replace(name, "a sample")
    return without_folders(message, [scratch, Path(job.split.calibration.origin).parent])
