"""Write a PyTorch or Hugging Face model as ONNX, checked against PyTorch."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from pathlib import Path

from onnxsmith.cli.flags import add_pytorch_flags, given_options
from onnxsmith.cli.terminal import live_progress, show, show_json


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a .pt2 file, a folder, or hf:ORG/NAME")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE.onnx")
    parser.add_argument(
        "--image-size", type=int, default=SUPPRESS, metavar="N", help="default: the model's own"
    )
    add_pytorch_flags(parser)


def execute(arguments: Namespace) -> None:
    options = given_options(arguments)
    source, output = options.pop("source"), options.pop("output")
    with live_progress():
        from onnxsmith.workflows.export import export_file, export_options

        exported = export_file(source, output, export_options(**options))
    if arguments.json:
        show_json({"model": str(output), "checks": exported.checks, "warnings": exported.warnings})
    else:
        show(f"Wrote {output}.")
