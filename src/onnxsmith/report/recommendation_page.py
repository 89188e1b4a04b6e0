"""The report of `recommend`, from its JSON document."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from onnxsmith.bundle.manifest import REPORT_NAME
from onnxsmith.errors import visible
from onnxsmith.files import without_folders
from onnxsmith.report import charts
from onnxsmith.report.pages import render

Document = dict[str, Any]
_MARK = b'<meta name="generator" content="onnxsmith">'
_LONGEST_NAME = 22


def is_our_page(path: Path) -> bool:
    with path.open("rb") as file:
        return _MARK in file.read(1000)


def recommendation_page(
    result: Document, command: str, private: Sequence[Path], keep_samples: bool
) -> str:
    """No message on it names one of the `private` folders."""
    limits = result["limits"]
    least = None if limits["score"] is None else charts.Limit("--min-score", limits["score"])
    frontiers = []
    for kind, unit, title in (
        ("latency", 1, "median latency (ms)"),
        ("memory", 1e6, "memory (MB)"),
    ):
        marks = [_mark(each, kind, unit, result) for each in result["measured"]]
        most = charts.Limit(f"--max-{kind}", limits[kind] / unit) if limits[kind] else None
        frontiers.append(charts.frontier_chart(marks, most, least, title, visible(result["score"])))
    folder = Path(result["report"]).parent
    links = {
        each["name"]: quote(Path(os.path.relpath(page, folder)).as_posix(), errors="replace")
        for each in result["measured"]
        if (page := Path(each["bundle"], REPORT_NAME)).is_file()
    }
    return render(
        "recommendation.html",
        result=result,
        command=command,
        frontiers=frontiers,
        links=links,
        public=partial(without_folders, folders=private),
        keep_samples=keep_samples,
    )


def _mark(option: Document, kind: str, unit: float, result: Document) -> charts.Mark:
    name, score = visible(option["name"]).removesuffix(".bundle"), option["score"]
    colours = {result["pick"]: charts.GOOD, result["fallback"]: charts.OTHER}
    return charts.Mark(
        name if len(name) <= _LONGEST_NAME else f"…{name[1 - _LONGEST_NAME :]}",
        (option[kind]["value"] if kind == "latency" else option[kind]) / unit,
        score["value"],
        (score["low"], score["high"]),
        colours.get(option["name"], charts.PLAIN),
        is_hollow=bool(option["misses"]),
    )
