"""The command line that repeats a job, for its report. It holds no path of this machine."""

import os
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from onnxsmith.search.job import Settings
from onnxsmith.workflows.options import DataOptions

Flags = Mapping[str, Any]  # by name: a value, a list of them, or whether a switch is on


def command_line(command: str, models: Iterable[str], flags: Flags) -> str:
    words = ["onnxsmith", command, *(f"./{m}" if m.startswith("-") else m for m in models)]
    for name, given in flags.items():
        for value in given if isinstance(given, list) else [given]:
            if value is True:
                words.append(f"--{name}")
            elif value is not None and value is not False:
                text = value.resolve().name if isinstance(value, Path) else str(value)
                words += [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text]
    return shlex.join(words)


def search_flags(settings: Settings, options: DataOptions) -> Flags:
    image, metric, exporting = options.image, options.metric, options.exporting
    code, example = getattr(metric, "__code__", None), exporting.example_inputs
    columns = options.rules.columns
    engine_options = asdict(settings.engine_options)
    if size := engine_options["workspace"]:
        engine_options["workspace"] = f"{size}B"
    return {
        "max-drop": settings.budget,
        "require-proof": settings.require_proof,
        "unlabelled": options.unlabelled,
        "to-label": settings.to_label,
        "keep-structure": settings.keep_structure,
        "objective": None if settings.objective == "latency" else settings.objective,
        "engine": list(settings.engines),
        "precision": list(settings.precisions),
        "keep-float": list(settings.keep_float),
        "shape": list(settings.shapes),
        "threads": settings.threads,
        "target": settings.target,
        "engine-option": [f"{n}={v}" for n, v in engine_options.items() if v is not None],
        "task": options.task,
        "pooling": options.flags.pooling,
        "aggregation": options.flags.aggregation,
        "output-form": options.flags.output_form,
        **{flag: own and own.name for flag, own in options.functions._asdict().items()},
        **dict(zip(("query-prompt", "passage-prompt"), options.prompts, strict=True)),
        **{name.replace("_", "-"): value for name, value in options.decoding.given.items()},
        "text-column": list(columns.texts),
        **{f"{role}-column": getattr(columns, role) for role in ("query", "label", "id")},
        "metric": metric
        and f"{Path(code.co_filename).name if code else 'FILE.py'}:"
        + getattr(metric, "__name__", "FUNCTION"),
        "image-size": image.size,
        "resize": image.resize,
        "mean": image.mean and ",".join(map(str, image.mean)),
        "std": image.std and ",".join(map(str, image.std)),
        "bgr": image.bgr,
        "tokenizer": options.tokenizer,
        "ignore-output": list(options.ignored_outputs),
        "reembed": options.reembed,
        "example": Path(example) if isinstance(example, str | os.PathLike) else None,
        "trust-remote-code": exporting.trust_remote_code,
        "allow-pickle": exporting.allow_pickle,
        "keep-samples": settings.keep_samples,
        "seed": settings.seed or None,
    }
