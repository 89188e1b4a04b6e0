"""Find the model to deploy here: optimize several, measure them on your data, and pick one."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from functools import partial
from typing import Any

from rich.filesize import decimal

from onnxsmith.cli.flags import (
    add_data_flags,
    add_ray_flag,
    add_samples_flags,
    add_trust_flags,
    given_options,
)
from onnxsmith.cli.terminal import live_progress, plain, prints_aside, show, show_json, show_table
from onnxsmith.quantities import format_figure


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("models", nargs="*", metavar="MODEL", help="or BUNDLE (default: the zoo's)")
    add = partial(parser.add_argument, default=SUPPRESS)
    add("-o", "--output", metavar="FOLDER", help="for bundles and report (default: recommendation)")
    add("--time-limit", metavar="TIME", help="for all of it (default: 30m)")

    add = partial(parser.add_argument_group("limits").add_argument, default=SUPPRESS)
    add("--max-latency", metavar="TIME", help="of the median call, such as 20ms")
    add("--max-memory", metavar="SIZE", help="of the whole process at its peak, such as 500MB")
    add("--max-size", metavar="SIZE", help="of the graph that runs, such as 50MB")
    add("--min-score", metavar="SCORE", help="on your labels, such as 0.8 or 80%%")

    add = partial(parser.add_argument_group("each model's search").add_argument, default=SUPPRESS)
    repeated = partial(add, action="append", metavar="NAME")
    add("--max-drop", metavar="DROP", help="1%% is relative (the default), 0.5pt is absolute")
    add("--objective", metavar="NAME", help="latency, memory or size (default: what is limited)")
    repeated("--engine", dest="engines", help="as `onnxsmith engines` lists it; repeatable")
    repeated("--precision", dest="precisions", help="fp32, bf16, fp16 or int8; repeatable")
    add("--threads", type=int, metavar="N", help="for each call (default: the fastest count)")
    add_samples_flags(parser)
    add("--seed", type=int, metavar="N", help="chooses how the samples are split (default: 0)")

    add_data_flags(parser, "image-classification, text-classification, detection or embedding")
    add_trust_flags(parser.add_argument_group("PyTorch models"))
    add_ray_flag(parser, "the trials")


def execute(arguments: Namespace) -> int:
    options = given_options(arguments)
    with live_progress(), prints_aside():
        from onnxsmith.workflows.recommend import recommend

        result = recommend(*options.pop("models"), **options)
    (show_json if arguments.json else _show)(result)
    return 0 if result["pick"] else 1


def _show(result: dict[str, Any]) -> None:
    show()
    show(f"Measured here, on the same {result['samples']:,} samples:")
    header = ("Model", "Engine", result["score"], "Median ms", "Memory", "Size", "Standing")
    rows = []
    for model in result["measured"]:
        cells = (
            model["name"],
            f"{model['engine']} {model['precision']}",
            "{value:.3f} ({low:.3f} to {high:.3f})".format(**model["score"]),
            "{} ({} to {})".format(*map(format_figure, model["latency"].values())),
            decimal(model["memory"]),
            decimal(model["size"]),
            model["standing"],
        )
        rows.append([plain(c, "bold green" * (model["name"] == result["pick"])) for c in cells])
    show_table(header, rows, right=(4, 5))
    show("In brackets: a score's 95% interval, and the fastest and the slowest start.", "dim")
    for model in result["left_out"]:
        show(f"Left out: {model['name']}: {model['reason']}.", "dim")
    show()
    for sentence in result["sentences"]:
        show(sentence)
    show(f"The evidence is in {result['report']}.")
    if result["serve"]:
        show("Serve it with:")
        show(f"    {result['serve']}", "bold")
