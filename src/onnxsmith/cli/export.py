"""Write a PyTorch or Hugging Face model as ONNX, checked against PyTorch."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from msgspec.structs import asdict

from onnxsmith.cli.flags import add_pytorch_flags, given_options, optional
from onnxsmith.cli.terminal import live_progress, show, show_json


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="a .pt2 file, a folder, hf:ORG/NAME or zoo:NAME"
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE.onnx")
    optional(parser)("--image-size", type=int, metavar="N", help="default: the model's own")
    parser.add_argument(
        "--axes",
        type=_axes,
        action="append",
        default=[],
        metavar="INPUT=batch,_,time",
        help="an input's free axes, with _ for a fixed one; repeat it for several",
    )
    add_pytorch_flags(parser)


def _axes(written: str) -> tuple[str, dict[int, str]]:
    spec, equals, listed = written.partition("=")
    if not equals:
        raise ArgumentTypeError(f"{written!r} is not like audio=batch,_,time")
    names = enumerate(name.strip() for name in listed.split(","))
    return spec.strip(), {axis: name for axis, name in names if name not in ("", "_")}


def execute(arguments: Namespace) -> None:
    options = given_options(arguments)
    options["axes"] = dict(arguments.axes)
    source, output = options.pop("source"), options.pop("output")
    with live_progress():
        from onnxsmith.model.locate import parts_beside
        from onnxsmith.pytorch.records import ExportOptions
        from onnxsmith.workflows.export import export_file

        exported = export_file(source, output, ExportOptions(**options))
    if arguments.json:
        show_json({"model": str(output), **asdict(exported)})
    else:
        parts = (f", and its {what} {p}" for p, what in parts_beside(output).items() if p.exists())
        show(f"Wrote {output}{''.join(parts)}.")
