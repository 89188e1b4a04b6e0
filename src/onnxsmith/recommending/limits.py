"""What the user asks of a model, and by how much one misses it."""

import math
from typing import Literal, Self

from msgspec import Struct

from onnxsmith.errors import InputError
from onnxsmith.quantities import parse_duration, parse_share, parse_size

Kind = Literal["latency", "memory", "size", "score"]
FLAGS: dict[Kind, str] = {
    "latency": "--max-latency",
    "memory": "--max-memory",
    "size": "--max-size",
    "score": "--min-score",
}


class Miss(Struct, frozen=True):
    limit: Kind
    allowed: float
    needed: float  # rounded so that it can be typed

    @property
    def share(self) -> float:
        """Of the limit, by which it would have to give."""
        return abs(self.needed - self.allowed) / (abs(self.allowed) or 1)

    def __str__(self) -> str:
        was, wanted = (written(self.limit, value) for value in (self.allowed, self.needed))
        if self.limit == "score":
            return f"--min-score from {was} to {wanted} (by {self.allowed - self.needed:.3g})"
        change = (
            f"by {self.share:.0%}" if self.share < 1 else f"{self.share + 1:,.1f} times as much"
        )
        return f"{FLAGS[self.limit]} from {was} to {wanted} ({change})"


class Limits(Struct, frozen=True):
    latency: float | None = None  # milliseconds
    memory: int | None = None  # bytes
    size: int | None = None
    score: float | None = None

    @classmethod
    def parse(
        cls, latency: str | None, memory: str | None, size: str | None, score: str | float | None
    ) -> Self:
        return cls(
            None if latency is None else 1000 * parse_duration(str(latency), FLAGS["latency"]),
            None if memory is None else parse_size(str(memory), FLAGS["memory"]),
            None if size is None else parse_size(str(size), FLAGS["size"]),
            None if score is None else _score(str(score).strip()),
        )

    @property
    def given(self) -> dict[Kind, float]:
        return {kind: value for kind in FLAGS if (value := getattr(self, kind)) is not None}

    def misses(self, figures: dict[Kind, float]) -> tuple[Miss, ...]:
        return tuple(
            Miss(kind, allowed, _rounded(figures[kind], is_up=kind != "score"))
            for kind, allowed in self.given.items()
            if (figures[kind] < allowed if kind == "score" else figures[kind] > allowed)
        )


def written(kind: Kind, value: float) -> str:
    """As its flag takes it."""
    if kind == "score":
        return f"{value:g}"
    if kind == "latency":
        return f"{value:.6f}".rstrip("0").rstrip(".") + "ms"
    power = min(3, int(math.log10(max(value, 1))) // 3)
    return f"{value / 1000**power:g}{('B', 'kB', 'MB', 'GB')[power]}"


def _score(text: str) -> float:
    if text.endswith("%"):
        return parse_share(text, FLAGS["score"])
    try:
        if math.isfinite(value := float(text.replace(",", "."))):
            return value
    except ValueError:
        pass
    raise InputError(f"--min-score is {text!r}. Give a score such as 0.8, or 80%.")


def _rounded(value: float, is_up: bool) -> float:
    """To three digits, towards the side on which the model passes."""
    step = 10.0 ** (math.floor(math.log10(abs(value))) - 2) if value else 1
    return float(f"{(math.ceil if is_up else math.floor)(round(value / step, 9)) * step:.3g}")
