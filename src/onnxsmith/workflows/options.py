"""Check the arguments that several jobs share."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, TypeVar, Unpack, cast, get_args

import numpy as np

from onnxsmith.bundle.tuning import EarlierBundle
from onnxsmith.data.decoding import DecodingOptions
from onnxsmith.data.delimited import RowRules, column_names
from onnxsmith.data.image_preprocessing import RESIZES, ImageOptions
from onnxsmith.data.reading import InMemory, data_files, spool
from onnxsmith.data.user_functions import Function, UserFunctions
from onnxsmith.engines.catalogue import parse_place
from onnxsmith.errors import InputError
from onnxsmith.execution.executor import Executor
from onnxsmith.pytorch.records import ExportOptions
from onnxsmith.tasks.catalogue import TASKS
from onnxsmith.tasks.clues import TaskFlags
from onnxsmith.tasks.detection.decoding import OUTPUT_FORMS
from onnxsmith.tasks.embedding.task import POOLINGS, Embedding
from onnxsmith.tasks.scores import Score
from onnxsmith.tasks.token_classification.entities import Aggregation
from onnxsmith.tasks.user_metric import Metric, load_metric

PathLike = str | os.PathLike[str]
Numbers = float | Sequence[float]
Choice = TypeVar("Choice", bound=str)
_MAX_IMAGE_SIZE, _MAX_THREADS = 8192, 1024
_TASK_OF_FLAG = {
    "pooling": "embedding",
    "aggregation": "token-classification",
    "output_form": "detection",
    "postprocess": "detection",
}


class ModelFlags(TypedDict, total=False):
    """Keyword arguments that say how a model is loaded and fed."""

    image_size: int | None
    resize: str | None
    mean: Numbers | None
    std: Numbers | None
    bgr: bool
    tokenizer: PathLike | None
    query_prompt: str | None
    passage_prompt: str | None
    language: str | None
    translate: bool | None
    prompt: str | None
    beams: int | None
    max_tokens: int | None
    text_columns: str | Sequence[str]
    query_column: str | None
    label_column: str | None
    id_column: str | None
    preprocess: str | Function | None
    postprocess: str | Function | None
    trust_remote_code: bool
    allow_pickle: bool


class ScoringFlags(ModelFlags, total=False):
    """With those that say how its answers are scored."""

    pooling: str | None
    aggregation: str | None
    output_form: str | None
    metric: str | Metric | None
    ignore_outputs: str | Iterable[str]
    reembed: bool


@dataclass(frozen=True)
class DataOptions:
    """Those arguments, checked."""

    task: str | None
    flags: TaskFlags
    metric: Metric | None
    image: ImageOptions
    tokenizer: Path | None
    ignored_outputs: tuple[str, ...]
    reembed: bool
    exporting: ExportOptions
    prompts: tuple[str | None, str | None]  # of queries, and of passages
    rules: RowRules
    functions: UserFunctions
    decoding: DecodingOptions
    score: Score | None = None  # in place of the task's own
    unlabelled: Path | None = None
    earlier: EarlierBundle | None = None  # which has settled the preprocessing and the task


def data_options(
    task: str | None = None, example_inputs: Any = None, **flags: Unpack[ScoringFlags]
) -> DataOptions:
    check_keywords(flags, ScoringFlags)
    functions = UserFunctions.given(flags.get("preprocess"), flags.get("postprocess"))
    own = TaskFlags(
        _chosen(POOLINGS, "pooling", flags.get("pooling")),
        _chosen(get_args(Aggregation), "aggregation", flags.get("aggregation")),
        _chosen(OUTPUT_FORMS, "output form", flags.get("output_form")),
        functions.postprocess,
    )
    task = _chosen(TASKS, "task", task)
    _check_task_flags(own, task)
    metric, tokenizer = flags.get("metric"), flags.get("tokenizer")
    image = ImageOptions(
        size=image_side(flags.get("image_size")),
        resize=_chosen(RESIZES, "resize", flags.get("resize")),
        mean=_numbers(flags.get("mean")),
        std=_numbers(flags.get("std")),
        bgr=flags.get("bgr", False),
    )
    return DataOptions(
        task=task,
        flags=own,
        metric=load_metric(metric) if isinstance(metric, str) else metric,
        image=image,
        tokenizer=None if tokenizer is None else Path(tokenizer).expanduser(),
        ignored_outputs=tuple(name.strip() for name in several(flags.get("ignore_outputs", ()))),
        reembed=flags.get("reembed", False),
        exporting=ExportOptions(
            example_inputs,
            image.size,
            flags.get("trust_remote_code", False),
            flags.get("allow_pickle", False),
            as_encoder=task == Embedding.name() or own.pooling is not None,
        ),
        prompts=(flags.get("query_prompt"), flags.get("passage_prompt")),
        rules=RowRules(columns=column_names(flags)),
        functions=functions,
        decoding=DecodingOptions.among(flags),
    )


def _check_task_flags(flags: TaskFlags, task: str | None) -> None:
    given = [name for name in _TASK_OF_FLAG if getattr(flags, name)]
    for name in given:
        if len(given) > 1 or task not in (None, _TASK_OF_FLAG[name]):
            others = (
                " and --".join(each.replace("_", "-") for each in given if each != name) or "task"
            )
            raise InputError(
                f"--{name.replace('_', '-')} is for the task {_TASK_OF_FLAG[name]}, and does not "
                f"go with that --{others}. Leave out one of the two."
            )


def check_keywords(given: Iterable[str], known: type[ModelFlags]) -> None:
    """Python does not hold `**flags` to their type."""
    if unknown := set(given) - known.__annotations__.keys():
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")


def data_path(data: PathLike | InMemory | None, executor: Executor) -> Path | None:
    if data is None:
        return None
    if not isinstance(data, str | os.PathLike):
        data = spool(data, executor.new_folder())
    path = Path(data).expanduser()
    own = [each for task in TASKS.values() if task.own_input for each in task.own_input.suffixes]
    data_files(path, own=own)  # a wrong path is refused before the model is read
    return path


def several(names: str | Iterable[str]) -> list[str]:
    """Also from one text with commas, as people type lists."""
    texts = [names] if isinstance(names, str) else names or ()
    return [part for text in texts for part in text.split(",")]


def one_of(choices: Collection[Choice], what: str, written: str) -> Choice:
    if (name := written.strip().lower()) not in choices:
        raise InputError(f"Unknown {what} {written!r}. Choose from {', '.join(choices)}.")
    return cast(Choice, name)


def short_names(models: Sequence[object]) -> list[str]:
    """Of a path its last part, or as many as tell it from the others."""

    def parts(number: int, model: object) -> tuple[str, ...]:
        if not isinstance(model, str | os.PathLike):
            return (f"model {number}",)
        if isinstance(model, str) and model.startswith(("hf:", "zoo:")):
            return (model,)
        return (path if (path := Path(model)).name not in ("", "..") else path.resolve()).parts

    def name(own: tuple[str, ...]) -> str:
        endings = (own[-length:] for length in range(1, len(own) + 1))
        others = [each for each in every if each != own]
        apart = (end for end in endings if all(each[-len(end) :] != end for each in others))
        return Path(*next(apart, own)).as_posix()

    every = [parts(number, model) for number, model in enumerate(models, 1)]
    return list(map(name, every))


def engines_named(engines: str | Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(parse_place, several(engines))))


def count(what: str, value: int | None, most: int, least: int = 1) -> int | None:
    if value is not None and (not isinstance(value, int) or not least <= value <= most):
        raise InputError(f"The {what} is {value!r}. Give a whole number from {least} to {most}.")
    return value


def thread_count(value: int | None) -> int | None:
    return count("thread count", value, _MAX_THREADS)


def image_side(value: int | None) -> int | None:
    return count("image size", value, _MAX_IMAGE_SIZE)


def _chosen(choices: Collection[Choice], what: str, written: str | None) -> Choice | None:
    return None if written is None else one_of(choices, what, written)


def _numbers(values: Numbers | None) -> tuple[float, ...] | None:
    return None if values is None else tuple(np.ravel(values).astype(float).tolist())
