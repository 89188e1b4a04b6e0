"""`recommend`: which model should be deployed here?"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Unpack

from onnxsmith.bundle.manifest import REPORT_NAME, holds_bundle
from onnxsmith.bundle.writing import check_writable
from onnxsmith.cache.location import cache_root
from onnxsmith.data.reading import InMemory
from onnxsmith.documents import as_document
from onnxsmith.errors import InputError
from onnxsmith.execution.clock import Clock, parse_time_limit
from onnxsmith.execution.executor import open_executor
from onnxsmith.files import write_whole
from onnxsmith.progress import current_progress
from onnxsmith.recommending.limits import FLAGS, Limits, written
from onnxsmith.report.recommendation_page import is_our_page, recommendation_page
from onnxsmith.workflows.bench import MOST_MODELS
from onnxsmith.workflows.candidate_models import Terms
from onnxsmith.workflows.commands import command_line, search_flags
from onnxsmith.workflows.contest import Contest
from onnxsmith.workflows.machines import nodes_at
from onnxsmith.workflows.optimize import search_settings
from onnxsmith.workflows.options import PathLike, ScoringFlags, data_options, data_path, short_names
from onnxsmith.zoo.entries import tasks_named

_OWN_TASKS = {  # by the zoo's
    "image-classification": "classification",
    "text-classification": "classification",
    "detection": "detection",
    "embedding": "embedding",
}


def recommend(
    *models: Any,
    data: PathLike | InMemory | None = None,
    task: str | None = None,
    max_latency: str | None = None,
    max_memory: str | None = None,
    max_size: str | None = None,
    min_score: str | float | None = None,
    output: PathLike = "recommendation",
    time_limit: str | float = "30m",
    max_drop: str = "1%",
    objective: str | None = None,
    engines: str | Iterable[str] = (),
    precisions: str | Iterable[str] = (),
    threads: int | None = None,
    keep_samples: bool = False,
    seed: int = 0,
    ray: str | None = None,
    **flags: Unpack[ScoringFlags],
) -> dict[str, Any]:
    """Plain data, with `pick`: the document that `onnxsmith recommend --json` prints.

    The arguments are that command's flags. Without `models`, the zoo's for the `task` are tried.
    """
    clock = Clock(parse_time_limit(time_limit))
    limits = Limits.parse(max_latency, max_memory, max_size, min_score)
    if data is None:
        raise InputError("Models are scored on your own labelled samples. Give --data.")
    if not models and task is None:
        raise InputError(f"Name some models, or give a --task: {', '.join(_OWN_TASKS)}.")
    if len(models) > MOST_MODELS:
        raise InputError(f"There are {len(models)} models. Give at most {MOST_MODELS}.")
    if not flags.get("metric") and (limits.score or 0) > 1:
        raise InputError(f"--min-score is {min_score}, and scores go up to 1. Write 0.8 or 80%.")
    zoo_tasks = [] if task is None or task == "outputs" else tasks_named(task)
    own_task = next((_OWN_TASKS[name] for name in zoo_tasks if name in _OWN_TASKS), task)
    options = data_options(own_task, None, **flags)
    # What is limited is what each model's search makes small.
    objective = objective or next((kind for kind in limits.given if kind != "score"), "latency")
    settings = search_settings(
        max_drop, objective, engines, precisions, threads, keep_samples, seed
    )
    _check_folder(folder := Path(output).expanduser())
    with nodes_at(ray) as nodes, open_executor(clock, current_progress()) as executor:
        executor.nodes = nodes
        path = data_path(data, executor)
        assert path is not None
        given = {"data": path, **search_flags(settings, options), "task": task}
        given |= {FLAGS[kind][2:]: written(kind, value) for kind, value in limits.given.items()}
        given |= {"time-limit": time_limit, "output": folder}
        command = command_line("recommend", short_names(models), given)
        contest = Contest(Terms(path, options, settings, command), limits, executor)
        contest.enter(models or contest.from_the_zoo(zoo_tasks))
        contest.optimize(folder)
        result = contest.decide(folder / REPORT_NAME)
        folder.mkdir(parents=True, exist_ok=True)
        document = as_document(result)
        named = (Path(each) for each in models if isinstance(each, str | os.PathLike))
        parents = (each.expanduser().parent for each in (path, folder, *named))
        private = [executor.scratch, cache_root(), *parents]
        page = recommendation_page(document, command, private, keep_samples)
        write_whole(folder / REPORT_NAME, page.encode(errors="replace"))
    return document


def _check_folder(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or holds_bundle(folder)):
        raise InputError(
            f"{folder}: is a file or a bundle. Give a folder for the bundles to go in."
        )
    if (page := folder / REPORT_NAME).exists() and not is_our_page(page):
        raise InputError(f"{page}: is not a recommendation's report. Choose another output.")
    check_writable(folder)
