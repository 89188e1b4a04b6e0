"""Find the model to deploy here: optimize several, measure them on your data, and pick one."""

from argparse import ArgumentParser, Namespace
from typing import Any

from rich.filesize import decimal

from onnxsmith.cli import flags
from onnxsmith.cli.terminal import live_progress, plain, prints_aside, show, show_json, show_table
from onnxsmith.quantities import format_figure


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("models", nargs="*", metavar="MODEL", help="or BUNDLE (default: the zoo's)")
    add = flags.optional(parser)
    add("-o", "--output", metavar="FOLDER", help="for bundles and report (default: recommendation)")
    add("--time-limit", metavar="TIME", help="for all of it (default: 30m)")

    add = flags.optional(parser.add_argument_group("limits"))
    add("--max-latency", metavar="TIME", help="of the median call, such as 20ms")
    add("--max-memory", metavar="SIZE", help="of the whole process at its peak, such as 500MB")
    add("--max-size", metavar="SIZE", help="of the graph that runs, such as 50MB")
    add("--min-score", metavar="SCORE", help="on your labels, such as 0.8 or 80%%")

    add = flags.optional(flags.add_search_flags(parser, "each model's search"))
    add("--objective", metavar="NAME", help="latency, memory or size (default: what is limited)")

    tasks = "image-classification, text-classification, detection or embedding"
    flags.add_data_flags(parser, tasks)
    flags.add_trust_flags(parser.add_argument_group("PyTorch models"))


def execute(arguments: Namespace) -> int:
    options = flags.given_options(arguments)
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
