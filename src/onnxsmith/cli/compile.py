"""Compile ahead of time: into the cache, and into a folder for a fleet."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from rich.filesize import decimal

from onnxsmith.cli.flags import add_engine_options, given_options
from onnxsmith.cli.terminal import live_progress, show, show_json


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="BUNDLE", help="or a plain .onnx file")
    add = partial(parser.add_argument, default=SUPPRESS)
    add("-o", "--output", metavar="DIR", help="also write the artifacts here, to be a remote")
    add("--strict", action="store_true", help="fail rather than fall back")
    add("--threads", type=int, metavar="N", help="as it will be loaded")
    add("--target", metavar="GPU", help="such as sm89: build with TensorRT-RTX for another GPU")

    plain = parser.add_argument_group("for a plain .onnx file")
    add = partial(plain.add_argument, default=SUPPRESS)
    add("--engine", metavar="NAME", help="as `onnxsmith engines` lists it (default: onnxruntime)")
    add("--precision", metavar="NAME", help="the model's own (the default), or bf16")
    add("--shape", dest="shapes", action="append", metavar="INPUT=MIN:OPT:MAX", help="or x=1x32")
    add_engine_options(plain)


def execute(arguments: Namespace) -> None:
    with live_progress():
        from onnxsmith.workflows.compile import compile

        result = compile(**given_options(arguments))
    if arguments.json:
        show_json(result)
        return
    for artifact in result["artifacts"]:
        done = "was compiled already" if artifact["cache"] == "hit" else "compiled"
        reason = f" ({artifact['cache_reason']})" if artifact["cache_reason"] else ""
        show(f"{artifact['recipe']}: {done}, {decimal(artifact['size'])}{reason}")
        if artifact["metadata"]:
            show(f"  wrote {artifact['metadata']}")
    if result["cache"]:
        show(f"The cache is {result['cache']}.")
    else:
        folder = str(Path(result["artifacts"][0]["metadata"]).parent)
        show(f"On the GPU: onnxsmith.load({arguments.model!r}, remote={folder!r})")
