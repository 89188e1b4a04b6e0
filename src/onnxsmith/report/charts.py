"""Charts, as SVG pictures that a page can hold. Each is drawn for a wide and a narrow screen."""

import base64
import io
import statistics
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib.style
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.transforms import Bbox

GOOD, BAD, DOUBTFUL, OTHER, PLAIN = "#1a7f4b", "#c23b33", "#9a6410", "#2b6cb0", "#667085"
_FAINT = "#e4e7ec"
_WIDE, _NARROW = 9.0, 3.7  # inches
_STYLE = {
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "onnxsmith",
    "text.parse_math": False,
    "font.size": 9.5,
    "text.color": "#1d2939",
    "axes.edgecolor": PLAIN,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": _FAINT,
    "legend.frameon": False,
}
_NAME_PLACES = [(x * far, y * far) for far in (1, 4) for y in (1, -1) for x in (1, -1)]


@dataclass(frozen=True)
class Chart:
    wide: str  # data: URLs
    narrow: str


@dataclass(frozen=True)
class Mark:
    name: str
    x: float
    y: float | None  # None: not measured
    span: tuple[float, float] | None
    colour: str
    is_hollow: bool = False
    shape: str = "o"


@dataclass(frozen=True)
class Limit:
    name: str
    value: float


def trials_chart(marks: Sequence[Mark], budget: Limit, x_title: str, y_title: str) -> Chart:
    """The scale of the drop is even around the budget, and logarithmic far from it."""
    measured = [mark for mark in marks if mark.y is not None]
    others = [Mark(m.name, m.x, 0, None, m.colour, True) for m in marks if m.y is None]
    even = max(2 * budget.value, 1)

    def draw(figure: Figure) -> None:
        heights = [7, 1] if others else [1]
        grid = figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)
        axes, lowest = grid[0, 0], grid[-1, 0]
        axes.set_yscale("symlog", linthresh=even, linscale=1.2)
        ends = [end for mark in measured for end in (mark.y or 0, *(mark.span or ()))]
        axes.set_ylim(1.2 * min(-even / 3, *ends), 1.3 * max(even, *ends))
        low, high = axes.get_ylim()
        steps = (0, even / 2, even, *(step * even for step in (2.5, 5, 10, 25, 50)))
        axes.set_yticks([y for y in sorted({*steps, *(-y for y in steps)}) if low <= y <= high])
        axes.yaxis.set_major_formatter(lambda y, _: f"{y + 0:g}")
        axes.set_ylabel(y_title)
        axes.axhspan(budget.value, high, color=BAD, alpha=0.05, linewidth=0)
        _limit_across(axes, budget, is_left=True)
        _plot(axes, measured)
        if others:
            _plot(lowest, others)
            lowest.set_yticks([0], ["not\nmeasured"])
        _logarithmic_x(lowest, [mark.x for mark in marks], x_title)
        _lay_out(figure)
        _name(axes, measured)
        _name(lowest, others)

    return _chart(draw, 4.3)


def frontier_chart(
    marks: Sequence[Mark], most: Limit | None, least: Limit | None, x_title: str, y_title: str
) -> Chart:
    """A line joins those that no other beats on both axes."""

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        best: list[tuple[float, float]] = []
        for x, y in sorted((mark.x, mark.y or 0) for mark in marks):
            best += [(x, y)] if not best or y > best[-1][1] else []
        axes.step(*zip(*best, strict=True), where="post", color=PLAIN, linewidth=1, alpha=0.6)
        _plot(axes, marks)
        _logarithmic_x(
            axes, [*(mark.x for mark in marks), *([most.value] if most else [])], x_title
        )
        if most:
            axes.axvline(most.value, color=BAD, linestyle="--", linewidth=1)
            place: dict[str, Any] = {
                "xycoords": axes.get_xaxis_transform(),
                "textcoords": "offset points",
            }
            is_left = most.value < statistics.geometric_mean(axes.get_xlim())
            place |= {"ha": "left" if is_left else "right", "va": "top", "color": BAD}
            axes.annotate(most.name, (most.value, 1), (4 if is_left else -4, 0), **place)
        if least:
            _limit_across(axes, least, is_left=False)
        axes.set_ylabel(y_title)
        axes.margins(y=0.2)
        _lay_out(figure)
        _name(axes, marks)

    return _chart(draw, 3.2)


def bars_chart(names: Sequence[str], series: dict[str, Sequence[float]], title: str) -> Chart:
    def draw(figure: Figure) -> None:
        axes, height = figure.subplots(), 0.8 / len(series)
        for number, (label, values) in enumerate(series.items()):
            places = [row + (number + 0.5) * height - 0.4 for row in range(len(names))]
            axes.barh(places, values, height, label=label, color=(PLAIN, GOOD)[number])
        axes.set_yticks(range(len(names)), names)
        axes.invert_yaxis()
        axes.set_xlabel(title)
        axes.grid(axis="x")
        figure.legend(loc="outside upper right", ncols=2)
        _lay_out(figure)

    return _chart(draw, 1.1 + 0.32 * len(names))


def _chart(draw: Callable[[Figure], None], height: float) -> Chart:
    urls = []
    # The caller's own style stays out. Glyphs that its fonts lack are the browser's to find.
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings(action="ignore"):
        for width in (_WIDE, _NARROW):
            draw(figure := Figure(figsize=(width, height)))
            figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
            urls.append(f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}")
    return Chart(*urls)


def _lay_out(figure: Figure) -> None:
    """Once. A figure that keeps a layout engine is laid out and drawn anew when it is saved."""
    ConstrainedLayoutEngine().execute(figure)


def _plot(axes: Axes, marks: Sequence[Mark]) -> None:
    axes.grid()
    for mark in marks:
        is_faint, layer = mark.is_hollow, 4 if mark.colour == GOOD else 3
        if mark.span:
            style: dict[str, Any] = {"alpha": 0.3 if is_faint else 1, "zorder": layer - 1}
            axes.plot([mark.x] * 2, mark.span, "_-", color=mark.colour, linewidth=1.3, **style)
        face = "white" if mark.is_hollow else mark.colour
        axes.plot(mark.x, mark.y or 0, mark.shape, color=mark.colour, mfc=face, zorder=layer)


def _limit_across(axes: Axes, limit: Limit, is_left: bool) -> None:
    axes.axhline(limit.value, color=BAD, linestyle="--", linewidth=1)
    place: dict[str, Any] = {"xycoords": axes.get_yaxis_transform(), "textcoords": "offset points"}
    place |= {"ha": "left" if is_left else "right", "color": BAD}
    axes.annotate(limit.name, (int(not is_left), limit.value), (4 if is_left else -4, 3), **place)


def _logarithmic_x(axes: Axes, values: Sequence[float], title: str) -> None:
    low, high = min(values) / 1.2, max(values) * 1.3
    axes.set_xscale("log")
    axes.set_xlim(low, high)
    if high / low < 3:
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6))
    else:
        steps = (1, 1.5, 2, 3, 5, 7) if high / low < 10 else (1, 2, 5) if high / low < 200 else (1,)
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=steps))
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:g}")
    axes.set_xlabel(title)


def _name(axes: Axes, marks: Sequence[Mark]) -> None:
    """Each name goes to the first corner of its mark where it covers nothing, or else least."""
    points = (axes.transData.transform((mark.x, mark.y or 0)) for mark in marks)
    taken = [Bbox([point - 4, point + 4]) for point in points]
    for mark in marks:
        text = axes.annotate(mark.name, (mark.x, mark.y or 0), (0, 0), textcoords="offset points")
        text.set(color=mark.colour, fontsize=9, in_layout=False, zorder=5)
        tried = []
        for x, y in _NAME_PLACES:
            place = {"ha": "left" if x > 0 else "right", "va": "bottom" if y > 0 else "top"}
            text.set(**place, position=(3 * x, 3 * y))
            box = text.get_window_extent()
            is_inside = axes.bbox.x0 <= box.x0 and box.x1 <= axes.bbox.x1
            tried.append((box.count_overlaps(taken) + 9 * (not is_inside), place, (x, y), box))
            if not tried[-1][0]:
                break
        _, place, (x, y), box = min(tried, key=lambda each: each[0])
        text.set(**place, position=(3 * x, 3 * y))
        taken.append(box.padded(5))
