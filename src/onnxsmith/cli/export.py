"""Write a bundle as plain files, or a PyTorch model as ONNX. Each is checked."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from msgspec.structs import asdict

from onnxsmith.cli.flags import add_pytorch_flags, given_options, optional
from onnxsmith.cli.terminal import live_progress, show, show_json
from onnxsmith.documents import as_document


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="a bundle, a .pt2 file, a folder, hf:ORG/NAME or zoo:NAME"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="PATH",
        help="FILE.onnx; for a bundle also FILE.xml or a folder",
    )
    add = optional(parser.add_argument_group("a bundle"))
    add("--format", metavar="NAME", help="onnx, openvino or triton (default: by PATH, else onnx)")
    add("--with-preprocessing", action="store_true", help="the graph takes raw RGB images")
    add("--any-shape", action="store_true", help="no variant that takes only one size")
    add("--data", metavar="PATH", help="samples to compare on, in place of the bundle's probes")
    add("--target", metavar="GPU", help="such as sm89: its variant for that GPU")
    add = optional(parser.add_argument_group("tracing"))
    add("--image-size", type=int, metavar="N", help="default: the model's own")
    add(
        "--axes",
        type=_axes,
        action="append",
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
    options["axes"] = dict(options.get("axes", ()))
    source, output = options.pop("source"), options.pop("output").expanduser()
    with live_progress():
        from onnxsmith.exporting.sentences import export_sentences
        from onnxsmith.model.locate import parts_beside
        from onnxsmith.pytorch.records import Exported
        from onnxsmith.workflows.export import export_any

        exported = export_any(source, output, **options)
    if isinstance(exported, Exported) and arguments.json:
        show_json({"model": str(output), **asdict(exported)})
    elif isinstance(exported, Exported):
        parts = (f", and its {what} {p}" for p, what in parts_beside(output).items() if p.exists())
        show(f"Wrote {output}{''.join(parts)}.")
    elif arguments.json:
        show_json(as_document(exported))
    else:
        for sentence in export_sentences(exported):
            show(sentence)
