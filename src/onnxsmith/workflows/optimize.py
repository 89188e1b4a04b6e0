"""`optimize`: from a model, samples and a budget to a bundle."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeVar, cast

import numpy as np
import onnx

from onnxsmith.bundle.manifest import holds_bundle
from onnxsmith.bundle.summary import Bundle
from onnxsmith.bundle.writing import check_destination
from onnxsmith.data.image_preprocessing import RESIZES, ImageOptions
from onnxsmith.data.reading import InMemory, data_files, spool
from onnxsmith.engines.catalogue import PRECISIONS, parse_engine
from onnxsmith.errors import InputError, OnnxsmithError
from onnxsmith.measure.budget import Budget
from onnxsmith.model.graph_files import GRAPH_NAME, save_proto
from onnxsmith.model.locate import ModelFiles, locate_model
from onnxsmith.progress import current_progress
from onnxsmith.search.candidate import CandidateError
from onnxsmith.search.clock import Clock, parse_duration
from onnxsmith.search.job import Settings
from onnxsmith.search.lab import Lab, open_lab
from onnxsmith.search.proposals import propose
from onnxsmith.search.search import search
from onnxsmith.search.shipping import write_bundle
from onnxsmith.search.source import open_source
from onnxsmith.tasks.catalogue import TASK_NAMES
from onnxsmith.tasks.embedding import POOLINGS
from onnxsmith.tasks.user_metric import Metric, load_metric
from onnxsmith.workflows.preparation import DataOptions, prepare_job

PathLike = str | os.PathLike[str]
_MAX_IMAGE_SIZE = 8192
_MAX_THREADS = 1024
Choice = TypeVar("Choice", bound=str)


def optimize(
    model: PathLike | onnx.ModelProto,
    data: PathLike | InMemory | None = None,
    *,
    output: PathLike | None = None,
    max_drop: str = "1%",
    require_proof: bool = False,
    time_limit: str | float = "10m",
    engines: str | Iterable[str] = (),
    precisions: str | Iterable[str] = (),
    threads: int | None = None,
    task: str | None = None,
    pooling: str | None = None,
    metric: str | Metric | None = None,
    image_size: int | None = None,
    resize: str | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    tokenizer: PathLike | None = None,
    keep_samples: bool = True,
    seed: int = 0,
) -> Bundle:
    """Write a bundle of the fastest candidate that is measured to stay within `max_drop`.

    `data` is a path, a dict of arrays with the samples along their first axis, or an iterable
    of feeds. The other arguments are the flags of `onnxsmith optimize`. Progress is logged to the
    "onnxsmith" logger. Raises `InputError` for anything that the caller has to correct.
    """
    if not isinstance(seed, int):
        raise InputError(f"The seed is {seed!r}. Give a whole number.")
    clock = Clock(parse_duration(time_limit))
    settings = Settings(
        budget=Budget.parse(max_drop),
        require_proof=require_proof,
        engines=tuple(dict.fromkeys(map(parse_engine, _several(engines)))),
        precisions=tuple({_one_of(PRECISIONS, "precision", p): 0 for p in _several(precisions)}),
        threads=_count("thread count", threads, _MAX_THREADS),
        keep_samples=keep_samples,
        seed=seed,
    )
    options = DataOptions(
        task=None if task is None else _one_of(TASK_NAMES, "task", task),
        pooling=None if pooling is None else _one_of(POOLINGS, "pooling", pooling),
        metric=load_metric(metric) if isinstance(metric, str) else metric,
        image=ImageOptions(
            size=_count("image size", image_size, _MAX_IMAGE_SIZE),
            resize=None if resize is None else _one_of(RESIZES, "resize", resize),
            mean=_numbers(mean),
            std=_numbers(std),
        ),
        tokenizer=None if tokenizer is None else Path(tokenizer).expanduser(),
    )
    if data is None and (metric or require_proof):
        raise InputError("A metric or a proof needs samples. Give --data.")
    with open_lab(clock, current_progress()) as lab:
        return _optimize(model, _data_path(data, lab), output, settings, options, lab)


def _optimize(
    model: PathLike | onnx.ModelProto,
    data: Path | None,
    output: PathLike | None,
    settings: Settings,
    options: DataOptions,
    lab: Lab,
) -> Bundle:
    if output is not None:
        check_destination(Path(output).expanduser())  # before any download
    files = _model_files(model, lab)
    destination = Path(f"{files.name}.bundle" if output is None else output).expanduser()
    check_destination(destination)
    source = open_source(files, settings.threads, lab)
    proposals = propose(source, settings, data is not None, lab)
    try:
        job = prepare_job(source, data, settings, options)
        findings = search(job, proposals)
    except CandidateError as error:
        remedy = "Check that the data suits it" if data else "Give real samples with --data"
        raise InputError(f"{files.graph}: the model does not run: {error}. {remedy}.") from error
    found_nothing = findings.leader is source.candidate
    if findings.stopped_by and found_nothing and holds_bundle(destination):
        kept = f"No candidate was verified yet, so {destination} stays as it was."
        if findings.stopped_by == "time limit":
            raise OnnxsmithError(f"The time is up. {kept} Give a longer --time-limit.")
        lab.progress.say(kept)
        raise KeyboardInterrupt
    write_bundle(job, findings, destination)
    return Bundle(destination)


def _model_files(model: PathLike | onnx.ModelProto, lab: Lab) -> ModelFiles:
    if isinstance(model, str | os.PathLike):
        lab.progress.working_on("Fetching the model")
        return locate_model(model if isinstance(model, str) else Path(model))
    if not isinstance(model, onnx.ModelProto):
        raise InputError(
            f"The model is a {type(model).__name__}. Give a path, hf:ORG/NAME or a ModelProto."
        )
    graph = lab.new_folder() / GRAPH_NAME
    save_proto(model, graph)
    return ModelFiles("model", "a ModelProto", graph)


def _data_path(data: PathLike | InMemory | None, lab: Lab) -> Path | None:
    if data is None:
        return None
    if not isinstance(data, str | os.PathLike):
        data = spool(data, lab.new_folder())
    path = Path(data).expanduser()
    data_files(path)  # a wrong path is refused before the model is read
    return path


def _several(names: str | Iterable[str]) -> list[str]:
    """Also from one text with commas, as people type lists."""
    return [
        part
        for name in ([names] if isinstance(names, str) else names or ())
        for part in name.split(",")
    ]


def _one_of(choices: Sequence[Choice], what: str, written: str) -> Choice:
    if (name := written.strip().lower()) not in choices:
        raise InputError(f"Unknown {what} {written!r}. Choose from {', '.join(choices)}.")
    return cast(Choice, name)


def _count(what: str, value: int | None, most: int) -> int | None:
    if value is not None and (not isinstance(value, int) or not 1 <= value <= most):
        raise InputError(f"The {what} is {value!r}. Give a whole number from 1 to {most}.")
    return value


def _numbers(values: float | Sequence[float] | None) -> tuple[float, ...] | None:
    return None if values is None else tuple(np.ravel(values).astype(float).tolist())
