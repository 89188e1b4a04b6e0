"""`--keep-float`: a pattern that matches no layer is a mistake, and is refused."""

from onnxsmith.errors import InputError
from onnxsmith.execution.worker import WorkerError
from onnxsmith.passes.naming import KeptFloat, layer_names
from onnxsmith.search.builds import Build, Builds
from onnxsmith.search.cache import SearchCache
from onnxsmith.search.job import Job

_NAMES_SHOWN = 3


def check_pins_early(job: Job, cache: SearchCache) -> None:
    """Before the source is scored, which can take minutes. Cleaning gives layers their names."""
    source = job.source.candidate
    if source.recipe.is_decoder and source.build:  # whose layers have names, and are not cleaned
        check_pins(job, source.build)
    elif job.settings.keep_float and source.build:
        builds = Builds(source.build, job.split.calibration.head(1), (), source.executor, cache)
        try:
            cleaned = builds.get(("clean",))
        except WorkerError:
            return  # the search will go on with the source graph, and check them there
        check_pins(job, cleaned)


def check_pins(job: Job, build: Build) -> None:
    for pattern in job.settings.keep_float:
        if not (pinned := KeptFloat((pattern,)).among(build.graph)):
            names = layer_names(build.graph)
            some = ", ".join(map(repr, names[:: len(names) // _NAMES_SHOWN + 1])) or "none"
            raise InputError(f"--keep-float {pattern!r} matches no layer. Some are: {some}.")
        job.source.candidate.executor.progress.say(
            f"{pattern!r} keeps {len(pinned)} layers in float."
        )
