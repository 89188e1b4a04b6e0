"""`--keep-float`: a pattern that matches no layer is a mistake, and is refused."""

from contextlib import suppress

from onnxsmith.errors import InputError
from onnxsmith.execution.worker import WorkerError
from onnxsmith.model.generation import decoder_beside
from onnxsmith.passes.base import Context
from onnxsmith.passes.naming import KeptFloat, layer_names
from onnxsmith.search.builds import Builds
from onnxsmith.search.cache import SearchCache
from onnxsmith.search.job import Job

_NAMES_SHOWN = 3


def check_pins(job: Job, cache: SearchCache) -> None:
    """Before the source is scored, which can take minutes. Cleaning gives layers their names."""
    source, patterns = job.source, job.settings.keep_float
    build = source.build
    if patterns and not source.model.is_decoder:  # whose layers have names, and are not cleaned
        with suppress(WorkerError):  # the search will go on with the source graph
            builds = Builds(build, Context(job.split.calibration.head(1)), source.executor, cache)
            build = builds.get(("clean",))
    graphs = [build.graph, *[decoder_beside(source.build.graph)] * bool(source.recipe.decoder)]
    for pattern in patterns:
        if not (pinned := [name for each in graphs for name in KeptFloat((pattern,)).among(each)]):
            names = layer_names(build.graph)
            some = ", ".join(map(repr, names[:: len(names) // _NAMES_SHOWN + 1])) or "none"
            raise InputError(f"--keep-float {pattern!r} matches no layer. Some are: {some}.")
        source.executor.progress.say(f"{pattern!r} keeps {len(pinned)} layers in float.")
