"""Measure models and bundles side by side: start, latency, throughput, memory, energy, cost."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

from rich.filesize import decimal

from onnxsmith.cli.flags import add_preprocessing_flags, add_pytorch_flags, given_options, optional
from onnxsmith.cli.terminal import live_progress, show, show_json, show_table
from onnxsmith.quantities import format_figure

Document = dict[str, Any]
_UNITS = {"median latency": " ms", "throughput": " a second"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "models", nargs="+", metavar="MODEL", help="or BUNDLE; the first is the base"
    )
    add = optional(parser)
    repeated, listed = partial(add, action="append"), partial(add, action="extend", type=_counts)
    add("--data", metavar="PATH", help="samples to time on (default: probes, or generated inputs)")
    repeated("--shape", dest="shapes", metavar="INPUT=SHAPE", help="of generated inputs: x=1x128")
    repeated("--engine", dest="engines", metavar="NAME", help="for plain models; repeatable")
    add("--threads", type=int, metavar="N", help="for each call")
    listed("--batch", dest="batches", metavar="N,N", help="for throughput (default: 1,8)")
    listed("--concurrency", metavar="N,N", help="callers at once, for throughput (default: 1,4)")
    add("--starts", type=int, metavar="N", help="of each model (default: 5, and more if unclear)")
    add("--duration", metavar="TIME", help="to time latency for, in each start (default: 1s)")
    add("--price-per-hour", type=float, metavar="PRICE", help="of this machine, such as 0.34")
    add("--baseline", metavar="FILE", help="an earlier --json result; exits 1 on a regression")
    add("--max-regression", metavar="SHARE", help="that the baseline lets pass (default: 10%%)")
    add_preprocessing_flags(parser)
    add_pytorch_flags(parser)


def execute(arguments: Namespace) -> int:
    options = given_options(arguments)
    with live_progress():
        from onnxsmith.workflows.bench import bench

        result = bench(*options.pop("models"), **options)
    (show_json if arguments.json else _show)(result)
    return 0 if result["passed"] else 1


def _counts(written: str) -> list[int]:
    try:
        return [int(part) for part in written.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"{written!r} is not like 1,8,32") from None


def _show(result: Document) -> None:
    models = result["models"]
    columns = [dict(_column(model)) for model in models]
    rows = [[title, *(own[title] for own in columns)] for title in columns[0]]
    show_table(["", *(model["name"] for model in models)], rows)
    show(
        f"In brackets: the lowest and highest of {len(models[0]['latency']['medians'])} starts. "
        "Memory is the whole process's.",
        "dim",
    )
    for line in dict.fromkeys(note for model in models for note in _notes(model)):
        show(line, "dim")
    show()
    for model in models[1:]:
        show(_comparison(model, models[0]))
    for found in result["regressions"] or ():
        show(_regression(found), "red")
    if result["regressions"] == []:
        show("No regression against the baseline.")
    if result["noise"]["is_too_noisy"]:
        show("The machine was noisy: see the warning.", "yellow")


def _column(model: Document) -> Iterator[tuple[str, str]]:
    yield "Engine", f"{model['engine']} {model['precision']}"
    yield "Inputs", model["inputs"]
    yield "Size", decimal(int(model["size"]))
    yield "Peak memory", decimal(int(model["memory"]))
    yield "Cold start, s", format_figure(model["cold_start"])
    yield "Warm start, s", _spread(model["warm_start"])
    for name in ("p50", "p90", "p99"):
        yield f"Latency {name}, ms", _spread(model["latency"][name], "too few calls")
    for cell in model["throughput"]:
        yield f"Samples/s, {_cell(cell)}", _spread(cell["samples_a_second"])
    energy, joules = model["energy"], "not measured"
    if energy["joules"]:
        whole, own = (format_figure(1000 * energy[key]) for key in ("joules", "joules_above_idle"))
        joules = f"{whole}; {own} above idle ({', '.join(energy['counters'])})"
    yield "Energy an inference, mJ", joules
    if cost := model["cost"]:
        saving = f"{'saves' if cost['saving'] > 0 else 'adds'} {abs(cost['saving']):.0%}"
        yield (
            "Cost of a million",
            format_figure(cost["per_million"]) + f"; {saving}" * bool(model["speed"]),
        )


def _notes(model: Document) -> Iterator[str]:
    if note := model["energy"]["note"]:
        yield f"Energy is not measured: {note}."
    if (rows := model["rows"]) > 1:
        yield f"An input of {model['name']} holds {rows} samples, and a batch N times that."
    for cell in model["throughput"]:
        if cell["note"]:
            yield f"{model['name']}, batch {cell['batch']}: {cell['note']}."
    if model["cost"]:
        yield "The cost is that at each model's best throughput, on a machine that is kept busy."


def _comparison(model: Document, first: Document) -> str:
    speed, name, base = model["speed"], model["name"], first["name"]
    interval = (
        f"{speed['value']:.2f}x as fast; 95% interval {speed['low']:.2f} to {speed['high']:.2f}"
    )
    if speed["finding"] in ("faster", "slower"):
        return f"{name} is {speed['finding']} than {base} ({interval})."
    return f"{name} against {base}: {speed['finding']} ({interval})."


def _regression(found: Document) -> str:
    unit = _UNITS.get(found["figure"])
    before, now = (
        format_figure(value) + unit if unit else decimal(int(value))
        for value in (found["before"], found["now"])
    )
    more = "more time a sample, allowing for the machine's state" if unit else "more"
    return (
        f"Regression: {found['model']}: its {found['figure']} went from {before} to {now} "
        f"({found['worse_by']:.0%} {more})."
    )


def _cell(cell: Document) -> str:
    return f"batch {cell['batch']}, {cell['concurrency']} at once"


def _spread(spread: Document | None, otherwise: str = "not measured") -> str:
    if spread is None:
        return otherwise
    return "{} ({} to {})".format(*(format_figure(spread[key]) for key in ("value", "low", "high")))
