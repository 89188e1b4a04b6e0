"""Flags that several commands share.

Each is an argument of the command's Python function, which holds the default and the check.
"""

from argparse import (
    SUPPRESS,
    ArgumentParser,
    ArgumentTypeError,
    BooleanOptionalAction,
    Namespace,
    _ArgumentGroup,
)
from collections.abc import Callable
from functools import partial
from typing import Any

# Not from the table of tasks, whose imports would slow every command's start.
TASK_HELP = (
    "classification, multi-label, regression, embedding, reranking, token-classification, "
    "question-answering, detection, segmentation, image-to-image, speech-recognition, "
    "text-to-text, language or outputs"
)


def given_options(arguments: Namespace) -> dict[str, Any]:
    given = {key: value for key, value in vars(arguments).items() if key not in ("command", "json")}
    if "engine_options" in given:
        given["engine_options"] = dict(given["engine_options"])
    return given


def optional(group: ArgumentParser | _ArgumentGroup) -> Callable[..., object]:
    """Adds flags that are passed on only if they are given."""
    return partial(group.add_argument, default=SUPPRESS)


def add_search_flags(parser: ArgumentParser, title: str) -> _ArgumentGroup:
    """Those of both `optimize` and `recommend`, in a group that is returned."""
    add = optional(group := parser.add_argument_group(title))
    repeated = partial(add, action="append", metavar="NAME")
    add("--max-drop", metavar="DROP", help="1%% is relative (the default), 0.5pt is absolute")
    repeated("--engine", dest="engines", help="as `onnxsmith engines` lists it; repeatable")
    repeated("--precision", dest="precisions", help="fp32, bf16, fp16, int8 or int4; repeatable")
    add("--threads", type=int, metavar="N", help="for each call (default: the fastest count)")
    add("--seed", type=int, metavar="N", help="chooses how the samples are split (default: 0)")
    add = partial(optional(group.add_mutually_exclusive_group()), dest="keep_samples")
    add("--keep-samples", action="store_true", help="put a few in the bundle and its report")
    add("--no-samples", action="store_false", help="put none there (the default)")
    add_ray_flag(group, "the trials")
    return group


def add_engine_options(group: _ArgumentGroup) -> None:
    group.add_argument(
        "--engine-option",
        dest="engine_options",
        action="append",
        type=partial(name_and_value, "workspace=2GB"),
        default=SUPPRESS,
        metavar="NAME=VALUE",
        help="for tensorrt: workspace=2GB, optimization_level=0 to 5, timing_iterations=N",
    )


def add_data_flags(parser: ArgumentParser, task_help: str = TASK_HELP) -> None:
    add = optional(parser.add_argument_group("samples and scoring"))
    add(
        "--data", metavar="PATH", help="a file or a folder of texts, images, video, audio or arrays"
    )
    add("--task", metavar="NAME", help=task_help)
    add(
        "--pooling",
        metavar="NAME",
        help="of an embedding's tokens: mean, cls, last, max, mean-sqrt or weighted-mean",
    )
    add("--aggregation", metavar="NAME", help="of a tagger's tokens into words: first or simple")
    add("--output-form", metavar="NAME", help="a detector's, such as yolo, yolox or nanodet")
    add("--metric", metavar="FILE.py:FUNCTION", help="f(outputs, labels); higher is better")
    add(
        "--ignore-output",
        dest="ignore_outputs",
        action="append",
        metavar="NAME",
        help="an output that you do not use, and the budget need not cover; repeatable",
    )
    add("--reembed", action="store_true", help="vectors need not match the source's, only score")
    add_preprocessing_flags(parser)


def add_preprocessing_flags(parser: ArgumentParser) -> None:
    add = optional(parser.add_argument_group("preprocessing"))
    add("--image-size", type=int, metavar="N", help="the side of the square that the model takes")
    add("--resize", metavar="HOW", help="stretch, crop, letterbox or none")
    add("--mean", type=_numbers, metavar="R,G,B", help="subtracted from each channel")
    add("--std", type=_numbers, metavar="R,G,B", help="then divides each channel")
    add("--bgr", action="store_true", help="the model takes blue first, as from OpenCV")
    add("--tokenizer", metavar="PATH", help="a tokenizer.json, or its folder")
    add("--query-prompt", metavar="TEXT", help="goes before an embedding model's queries")
    add("--passage-prompt", metavar="TEXT", help="goes before its passages")
    add_decoding_flags(parser)
    add_column_flags(parser)
    add_function_flags(parser)


def add_decoding_flags(parser: ArgumentParser) -> Callable[..., object]:
    """Returns what adds further ones to their group."""
    add = optional(parser.add_argument_group("speech and text to text"))
    add("--language", metavar="NAME", help="Whisper's, such as de or german; auto detects it")
    add("--translate", action=BooleanOptionalAction, help="Whisper writes English")
    add("--prompt", metavar="TEXT", help="goes before each text; for Whisper, before the speech")
    add("--beams", type=int, metavar="N", help="1 is greedy (default: the model's own)")
    add("--max-tokens", type=int, metavar="N", help="the most that it writes at a time")
    return add


def add_column_flags(parser: ArgumentParser) -> None:
    add = partial(optional(parser.add_argument_group("a table's columns")), metavar="NAME")
    add(
        "--text-column", dest="text_columns", action="append", help="or file names; twice for pairs"
    )
    add("--query-column", help="whose passages are in the --text-column")
    add("--label-column")
    add("--id-column")


def add_function_flags(parser: ArgumentParser) -> None:
    add = partial(optional(parser.add_argument_group("your own code")), metavar="FILE.py:FUNCTION")
    add("--preprocess", help="from a Pillow image to the model's inputs")
    add("--postprocess", help="from a detector's outputs to rows of corners, score and class")


def add_pytorch_flags(parser: ArgumentParser) -> None:
    add = optional(group := parser.add_argument_group("PyTorch models"))
    add("--example", dest="example_inputs", metavar="FILE.npz", help="inputs to trace it with")
    add_trust_flags(group)


def add_ray_flag(group: ArgumentParser | _ArgumentGroup, what: str) -> None:
    help_text = f"run {what} on the Ray cluster at HOST:PORT, or auto"
    group.add_argument("--ray", default=SUPPRESS, metavar="ADDRESS", help=help_text)


def add_trust_flags(group: _ArgumentGroup) -> None:
    add = optional(group)
    add("--trust-remote-code", action="store_true", help="run the code that the model brings")
    add("--allow-pickle", action="store_true", help="load pickled files, which can run code")


def name_and_value(example: str, written: str) -> tuple[str, str]:
    name, sign, value = written.partition("=")
    if not sign:
        raise ArgumentTypeError(f"{written!r} is not like {example}")
    return name, value


def _numbers(written: str) -> list[float]:
    try:
        return [float(part) for part in written.strip("[]() ").split(",")]
    except ValueError:
        raise ArgumentTypeError(f"{written!r} is not like 0.485,0.456,0.406") from None
