"""Compare two models' answers, and find where they part. Exits with 1 if they differ."""

from argparse import ArgumentParser, Namespace
from typing import Any

from onnxsmith.cli.flags import add_data_flags, add_pytorch_flags, given_options, optional
from onnxsmith.cli.terminal import live_progress, plain, show, show_json, show_table

_LAYERS_BEFORE, _LAYERS_AFTER = 3, 4


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("first", metavar="A", help="the reference: a model, a bundle or PyTorch")
    parser.add_argument("second", nargs="?", metavar="B", help="what is held to it")
    add = optional(parser)
    add(
        "--tolerance", type=float, metavar="ERROR", help="of each output, relative (default: 0.001)"
    )
    add("--max-drop", metavar="DROP", help="judge by the task's score, as in 1%% or 0.5pt")
    add("--require-proof", action="store_true", help="the drop's 95%% bound must be in budget")
    add("--layers", action="store_true", help="name the first layer at which they part")
    add("--engine", dest="engines", action="append", metavar="NAME", help="for both, or for each")
    add("--python", dest="pythons", action="append", metavar="PATH", help="also run B there")
    add_data_flags(parser)
    add_pytorch_flags(parser)


def execute(arguments: Namespace) -> int:
    with live_progress():
        from onnxsmith.workflows.compare import compare

        document = compare(**given_options(arguments))
    if arguments.json:
        show_json(document)
    else:
        for comparison in document["comparisons"]:
            _show(comparison)
    return 0 if document["passed"] else 1


def _show(comparison: dict[str, Any]) -> None:
    show()
    show("{second} against {first}, on {samples:,} samples".format_map(comparison), "bold")
    rows = [
        (output["output"], f"{output['relative_error']:.2g}", _number(output["largest_difference"]))
        for output in comparison["outputs"]
    ]
    if rows:
        header = ("Output", "Relative error", "Largest difference")
        show_table(header, rows, right=(1, 2))
    if drop := comparison["drop"]:
        value, low, high = (
            f"{drop[k] * 100:z.2f}{comparison['drop_unit']}" for k in ("value", "low", "high")
        )
        show(
            f"Drop: {value}, 95% bounds {low} to {high} "
            f"({drop['score']} {drop['source']:.4f} to {drop['candidate']:.4f})."
        )
    if comparison.get("layers_sample"):
        _show_layers(comparison)
    passed = comparison["passed"]
    show(
        f"{'Passed' if passed else 'Failed'}: {comparison['verdict']}.",
        "green" if passed else "red",
    )


def _show_layers(comparison: dict[str, Any]) -> None:
    layers, parting = comparison["layers"], comparison["first_divergence"]
    where = f"{len(layers):,} matching tensors, on {comparison['layers_sample']}"
    if parting is None:
        show(f"No layer is over the tolerance ({where}).")
        return
    node = f"{parting['operator']} {parting['node']!r}" if parting["node"] else parting["operator"]
    show(f"They first part at {parting['tensor']!r}, made by {node} ({where}):")
    position = layers.index(parting)
    rows = (
        [
            plain(cell, "bold red" * (layer == parting))
            for cell in (layer["tensor"], layer["operator"], f"{layer['error']:.2g}")
        ]
        for layer in layers[max(0, position - _LAYERS_BEFORE) : position + _LAYERS_AFTER]
    )
    show_table(("Tensor", "Operator", "Relative error"), rows, right=(2,))


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.2g}"
