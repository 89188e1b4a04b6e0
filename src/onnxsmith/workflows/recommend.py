"""`recommend`: which model should be deployed here?"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

from onnxsmith.bundle.manifest import REPORT_NAME, Objective, holds_bundle
from onnxsmith.bundle.writing import check_writable
from onnxsmith.cache.location import cache_root
from onnxsmith.data.reading import InMemory
from onnxsmith.documents import as_document
from onnxsmith.errors import InputError
from onnxsmith.execution.clock import Clock, parse_time_limit
from onnxsmith.execution.executor import open_executor
from onnxsmith.files import write_whole
from onnxsmith.measure.budget import Budget
from onnxsmith.progress import current_progress
from onnxsmith.recommending.limits import FLAGS, Limits, written
from onnxsmith.report.recommendation_page import is_our_page, recommendation_page
from onnxsmith.search.job import Settings
from onnxsmith.tasks.user_metric import Metric
from onnxsmith.workflows.bench import MOST_MODELS
from onnxsmith.workflows.candidate_models import Terms
from onnxsmith.workflows.commands import command_line, search_flags
from onnxsmith.workflows.contest import Contest
from onnxsmith.workflows.export import export_options
from onnxsmith.workflows.machines import nodes_at
from onnxsmith.workflows.options import (
    Numbers,
    PathLike,
    checked_seed,
    data_options,
    data_path,
    engines_named,
    one_of,
    precisions_named,
    short_names,
    thread_count,
)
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
    pooling: str | None = None,
    metric: str | Metric | None = None,
    image_size: int | None = None,
    resize: str | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    bgr: bool = False,
    tokenizer: PathLike | None = None,
    ignore_outputs: str | Iterable[str] = (),
    reembed: bool = False,
    keep_samples: bool = False,
    seed: int = 0,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    ray: str | None = None,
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
    if not metric and (limits.score or 0) > 1:
        raise InputError(f"--min-score is {min_score}, and scores go up to 1. Write 0.8 or 80%.")
    zoo_tasks = [] if task is None or task == "outputs" else tasks_named(task)
    own_task = next((_OWN_TASKS[name] for name in zoo_tasks if name in _OWN_TASKS), task)
    options = data_options(
        own_task,
        pooling,
        metric,
        image_size,
        resize,
        mean,
        std,
        tokenizer,
        bgr=bgr,
        ignore_outputs=ignore_outputs,
        reembed=reembed,
    )
    settings = Settings(
        budget=Budget.parse(max_drop),
        objective=one_of(get_args(Objective), "objective", objective or _objective(limits)),
        engines=engines_named(engines),
        precisions=precisions_named(precisions),
        threads=thread_count(threads),
        keep_samples=keep_samples,
        seed=checked_seed(seed),
    )
    exporting = export_options(
        None, image_size, trust_remote_code, allow_pickle, as_encoder=options.asks_for_vectors
    )
    _check_folder(folder := Path(output).expanduser())
    with nodes_at(ray) as nodes, open_executor(clock, current_progress()) as executor:
        executor.nodes = nodes
        path = data_path(data, executor)
        assert path is not None
        flags = {"data": path, **search_flags(settings, options, exporting), "task": task}
        flags |= {FLAGS[kind][2:]: written(kind, value) for kind, value in limits.given.items()}
        flags |= {"time-limit": time_limit, "output": folder}
        command = command_line("recommend", short_names(models), flags)
        contest = Contest(Terms(path, options, settings, command), limits, exporting, executor)
        contest.enter(models or contest.from_the_zoo(zoo_tasks))
        contest.optimize(folder)
        result = contest.decide(folder / REPORT_NAME)
        folder.mkdir(parents=True, exist_ok=True)
        document = as_document(result)
        paths = [
            path,
            folder,
            *(Path(each) for each in models if isinstance(each, str | os.PathLike)),
        ]
        private = [executor.scratch, cache_root(), *(each.expanduser().parent for each in paths)]
        page = recommendation_page(document, command, private, keep_samples)
        write_whole(folder / REPORT_NAME, page.encode(errors="replace"))
    return document


def _objective(limits: Limits) -> str:
    """What is limited is what each model's search makes small."""
    return next((kind for kind in limits.given if kind != "score"), "latency")


def _check_folder(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or holds_bundle(folder)):
        raise InputError(
            f"{folder}: is a file or a bundle. Give a folder for the bundles to go in."
        )
    if (page := folder / REPORT_NAME).exists() and not is_our_page(page):
        raise InputError(f"{page}: is not a recommendation's report. Choose another output.")
    check_writable(folder)
