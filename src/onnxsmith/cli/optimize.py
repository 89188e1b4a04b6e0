"""Find the fastest form of a model that stays within an accuracy budget."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from functools import partial

from onnxsmith.cli.terminal import live_progress, show_json


def add_arguments(parser: ArgumentParser) -> None:
    """Each flag is an argument of `onnxsmith.optimize`, which holds the defaults and the checks."""
    parser.add_argument("model", metavar="MODEL", help="an .onnx file, a folder, or hf:ORG/NAME")
    add = partial(parser.add_argument, default=SUPPRESS)
    add("--data", metavar="PATH", help="samples: .npz, photos, or TXT, CSV, TSV or JSONL")
    add("-o", "--output", metavar="BUNDLE", help="the folder to write (default: NAME.bundle)")
    add("--max-drop", metavar="DROP", help="1%% is relative (the default), 0.5pt is absolute")
    add("--require-proof", action="store_true", help="the whole 95%% interval must be in budget")
    add("--time-limit", metavar="TIME", help="such as 90s, 10m (the default) or 1h")
    add("--no-samples", dest="keep_samples", action="store_false", help="put none in the bundle")
    add("--seed", type=int, metavar="N", help="chooses how the samples are split (default: 0)")

    add = partial(parser.add_argument_group("candidates").add_argument, default=SUPPRESS)
    repeated = partial(add, action="append", metavar="NAME")
    repeated("--engine", dest="engines", help="onnxruntime or openvino; repeat it for several")
    repeated("--precision", dest="precisions", help="fp32, bf16 or int8; repeat it for several")
    add("--threads", type=int, metavar="N", help="for each call (default: every core)")

    add = partial(parser.add_argument_group("scoring").add_argument, default=SUPPRESS)
    add("--task", metavar="NAME", help="classification, embedding or outputs (default: inferred)")
    add("--pooling", metavar="NAME", help="of an embedding's tokens: mean, cls, last or max")
    add("--metric", metavar="FILE.py:FUNCTION", help="f(outputs, labels); higher is better")

    add = partial(parser.add_argument_group("preprocessing").add_argument, default=SUPPRESS)
    add("--image-size", type=int, metavar="N", help="the side of the square that the model takes")
    add("--resize", metavar="HOW", help="stretch, crop or letterbox")
    add("--mean", type=_numbers, metavar="R,G,B", help="subtracted from each channel")
    add("--std", type=_numbers, metavar="R,G,B", help="then divides each channel")
    add("--tokenizer", metavar="PATH", help="a tokenizer.json, or its folder")


def execute(arguments: Namespace) -> None:
    options = {k: value for k, value in vars(arguments).items() if k not in ("command", "json")}
    with live_progress():
        from huggingface_hub.utils.tqdm import disable_progress_bars

        from onnxsmith.cli.results import show_result
        from onnxsmith.workflows.optimize import optimize

        disable_progress_bars()  # they would tear the live display
        bundle = optimize(**options)
    if arguments.json:
        show_json(bundle.summary())
    else:
        show_result(bundle.path)


def _numbers(written: str) -> list[float]:
    try:
        return [float(part) for part in written.strip("[]() ").split(",")]
    except ValueError:
        raise ArgumentTypeError(f"{written!r} is not like 0.485,0.456,0.406") from None
