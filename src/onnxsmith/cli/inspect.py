"""Show what a model or a bundle is, and whether it is valid."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from onnxsmith.cli.terminal import live_progress, show, show_json


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an .onnx file, a folder or a bundle")


def execute(arguments: Namespace) -> int:
    with live_progress():
        from onnxsmith.workflows.inspect import inspect

        found = inspect(arguments.model)
    if arguments.json:
        show_json(found)
    else:
        (_show_bundle if found["kind"] == "bundle" else _show_model)(found)
    return 0 if found["valid"] else 1


def _field(name: str, *lines: object, style: str = "") -> None:
    for index, line in enumerate(lines):
        show(f"{name * (index == 0):<14}{line}", style)


def _show_tensors(found: dict[str, Any]) -> None:
    from onnxsmith.model.signature import TensorSpec

    for side in ("inputs", "outputs"):
        _field(side.title(), *(TensorSpec(**spec) for spec in found[side]))


def _show_model(found: dict[str, Any]) -> None:
    from onnxsmith.model.signature import format_shape

    made_by = f", made by {found['producer']}" if found["producer"] else ""
    _field("Model", f"{found['model']}, {decimal(found['size'])}{made_by}")
    opsets = ", ".join(f"{domain} {version}" for domain, version in found["opsets"].items())
    _field("Opsets", f"{opsets}; IR version {found['ir_version']}")
    _show_tensors(found)
    _field("Operators", ", ".join(f"{name} {count}" for name, count in found["operators"].items()))
    _field("Parameters", f"{found['parameters']:,}")
    if operations := found["operations"]:
        shapes = ", ".join(map(format_shape, operations["shapes"].values()))
        _field(
            "Operations",
            f"{'at least ' * (not operations['complete'])}{operations['count']:,} at {shapes}",
        )
    _field("Structure", found["fault"] or "valid", style="red" * (not found["valid"]))
    for engine in found["engines"]:
        stopped_by = f"stopped by {', '.join(engine['operators'])}: " * bool(engine["operators"])
        _field(engine["name"], "takes it" if engine["takes_it"] else stopped_by + engine["problem"])
    _field("Warnings", *found["warnings"], style="yellow")


def _show_bundle(found: dict[str, Any]) -> None:
    from onnxsmith.cli.results import show_findings

    host = found["variants"][0]["host"]
    _field("Bundle", f"of {found['model']}, made {found['created']} on {host['cpu']}")
    _show_tensors(found)
    _field("Task", found["task"])
    _field("Preprocessing", found["preprocessing"] or "none")
    _field("Files", found["fault"] or "all present", style="red" * (not found["valid"]))
    _field("Warnings", *found["search"]["warnings"], style="yellow")
    show_findings(Path(found["bundle"]), verbose=True)
