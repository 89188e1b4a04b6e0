"""Find the fastest form of a model that stays within an accuracy budget."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from functools import partial

from onnxsmith.cli.flags import (
    add_data_flags,
    add_engine_options,
    add_pytorch_flags,
    add_ray_flag,
    add_samples_flags,
    given_options,
)
from onnxsmith.cli.terminal import live_progress, prints_aside, show_json


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="an .onnx or .pt2 file, a folder, hf:ORG/NAME or zoo:NAME"
    )
    add = partial(parser.add_argument, default=SUPPRESS)
    add("-o", "--output", metavar="BUNDLE", help="the folder to write (default: NAME.bundle)")
    add("--max-drop", metavar="DROP", help="1%% is relative (the default), 0.5pt is absolute")
    add("--require-proof", action="store_true", help="the whole 95%% interval must be in budget")
    add("--objective", metavar="NAME", help="latency (the default), throughput, memory or size")
    add("--time-limit", metavar="TIME", help="such as 90s or 1h (default: 10m; 20m if slow)")
    add_samples_flags(parser)
    add("--no-cache", dest="use_cache", action="store_false", help="reuse and keep no measurement")
    add("--seed", type=int, metavar="N", help="chooses how the samples are split (default: 0)")
    add("-v", "--verbose", action="store_true", help="list every candidate, and each module's loss")
    add_ray_flag(parser, "the trials")
    candidates = parser.add_argument_group("candidates")
    add = partial(candidates.add_argument, default=SUPPRESS)
    repeated = partial(add, action="append", metavar="NAME")
    repeated("--engine", dest="engines", help="as `onnxsmith engines` lists it; repeatable")
    repeated("--precision", dest="precisions", help="fp32, bf16, fp16, int8 or int4; repeatable")
    repeated("--keep-float", metavar="PATTERN", help="keep layers with such names out of INT8")
    repeated("--shape", dest="shapes", metavar="INPUT=MIN:OPT:MAX", help="such as x=1x8:1x32:4x256")
    add("--threads", type=int, metavar="N", help="for each call (default: the fastest count)")
    add_engine_options(candidates)

    add_data_flags(parser)
    add_pytorch_flags(parser)


def execute(arguments: Namespace) -> None:
    verbose = vars(arguments).pop("verbose", False)
    with live_progress(), prints_aside():
        from onnxsmith.cli.results import show_result
        from onnxsmith.workflows.optimize import optimize

        bundle = optimize(**given_options(arguments))
    if arguments.json:
        show_json(bundle.summary())
    else:
        show_result(bundle.path, verbose)
