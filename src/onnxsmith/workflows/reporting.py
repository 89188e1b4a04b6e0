"""Gather what a bundle's report shows, while the search's files are still there."""

from collections.abc import Sequence
from pathlib import Path

from onnxsmith.bundle.manifest import Manifest, RegionResult
from onnxsmith.engines.base import Kernel
from onnxsmith.errors import InputError, one_line
from onnxsmith.evaluation.loaded_model import profile_kernels
from onnxsmith.execution.worker import WorkerError
from onnxsmith.model.layer_weights import layer_weights
from onnxsmith.report.bundle_page import Material, bundle_page
from onnxsmith.report.changes import Changes
from onnxsmith.search.history import Trial
from onnxsmith.search.job import Job
from onnxsmith.search.search import Findings
from onnxsmith.search.shipping import without_paths

_PROFILE_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 1, 4, 21

Profile = Sequence[Kernel] | str  # or why there is none


def report_of(
    job: Job, findings: Findings, destination: Path, command: str, manifest: Manifest
) -> str | None:
    """Whatever goes wrong here, the search's result is still written."""
    progress, build = job.source.executor.progress, findings.winner.build
    job.source.executor.clock.begin("on the report")
    progress.working_on("Writing the report")
    assert build is not None
    try:
        material = Material(
            destination.resolve().name,
            command,
            layer_weights(build.graph),
            _regions(job, findings),
            *_profiles(job, findings),
            _changes(job, findings, manifest),
        )
        return bundle_page(manifest, material)
    except Exception as error:
        progress.warn(f"The bundle has no report: {type(error).__name__}: {one_line(error)}")
    return None


def _regions(job: Job, findings: Findings) -> Sequence[RegionResult] | str:
    if isinstance(survey := findings.regions or findings.survey, str):
        return f"Sensitivity is not measured: {without_paths(survey, job)}."
    return survey


def _profiles(job: Job, findings: Findings) -> tuple[Profile, Profile]:
    """The source's and the winner's."""
    if findings.stopped_by in ("interrupt", "error") or not findings.source_time:
        reason = "the search was stopped" if findings.stopped_by else "the model was never run"
        return (f"Not measured, since {reason}.",) * 2
    source, executor = findings.source, job.source.executor
    affordable = round(_PROFILE_SECONDS / findings.source_time.seconds)
    runs = max(_FEWEST_RUNS, min(_MOST_RUNS, affordable))

    def profile(trial: Trial, whose: str) -> Profile:
        assert trial.build is not None
        if trial.recipe.device != "cpu":
            return f"Not measured for the {whose}: an accelerator fuses whole blocks."
        subject = (trial.build.graph, trial.recipe, job.split.calibration, runs)
        try:
            return worker.call(executor.max_timeout, profile_kernels, *subject)
        except (WorkerError, InputError) as error:
            return f"Not measured for the {whose}: {without_paths(str(error), job)}."

    with executor.brief_worker() as worker:
        before = profile(source, "source")
        if findings.winner is source:
            return before, "The bundle runs the source model as it is."
        return before, profile(findings.winner, "bundle")


def _changes(job: Job, findings: Findings, manifest: Manifest) -> Changes | str:
    source, winner = findings.source, findings.winner
    if winner is source:
        return "None has changed: the bundle runs the source model."
    if not (answers := winner.predictions):
        return "There was no data to compare the answers on."
    if not job.settings.keep_samples:
        return "Your samples are left out. --keep-samples shows those that changed most."
    samples = job.split.held_out.head(len(answers[1]))
    task = manifest.task if job.reader is job.task else job.reader  # with the data's class names
    return Changes(task, findings.score, job.source.signature, samples, *answers)
