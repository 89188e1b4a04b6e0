"""Find the fastest form of a model that stays within an accuracy budget."""

from argparse import ArgumentParser, Namespace
from functools import partial

from onnxsmith.cli import flags
from onnxsmith.cli.terminal import live_progress, prints_aside, show_json


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="an .onnx or .pt2 file, a folder, hf:ORG/NAME, zoo:NAME or a bundle",
    )
    add = flags.optional(parser)
    add("-o", "--output", metavar="BUNDLE", help="the folder to write (default: NAME.bundle)")
    add("--time-limit", metavar="TIME", help="such as 90s or 1h (default: 10m; 20m if slow)")
    add("--no-cache", dest="use_cache", action="store_false", help="reuse and keep no measurement")
    add("-v", "--verbose", action="store_true", help="list every candidate, and each module's loss")
    add = flags.optional(search := flags.add_search_flags(parser, "the search"))
    add("--require-proof", action="store_true", help="the drop's 95%% bound must be in budget")
    add("--keep-structure", action="store_true", help="remove no work: no pruning, no cascade")
    add("--unlabelled", metavar="PATH", help="more samples like --data, without labels")
    add("--to-label", metavar="FILE.csv", help="list those whose class changes; read their labels")
    add("--objective", metavar="NAME", help="latency (the default), throughput, memory or size")
    add("--target", metavar="GPU", help="such as sm89: for an NVIDIA GPU that is not here")
    repeated = partial(add, action="append")
    repeated("--keep-float", metavar="PATTERN", help="keep layers with such names out of INT8")
    repeated("--shape", dest="shapes", metavar="INPUT=MIN:OPT:MAX", help="such as x=1x8:1x32:4x256")
    flags.add_engine_options(search)
    flags.add_data_flags(parser)
    flags.add_pytorch_flags(parser)


def execute(arguments: Namespace) -> None:
    verbose = vars(arguments).pop("verbose", False)
    with live_progress(), prints_aside():
        from onnxsmith.cli.results import show_result
        from onnxsmith.workflows.optimize import optimize

        bundle = optimize(**flags.given_options(arguments))
    if arguments.json:
        show_json(bundle.summary())
    else:
        show_result(bundle.path, verbose)
