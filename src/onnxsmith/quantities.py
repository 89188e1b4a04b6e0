"""Sizes, durations and shares as people type them. `what` names the setting in a message."""

import math
import re

from onnxsmith.errors import InputError

_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,9})?) ?([kmgt]?)(i?)(b?)", re.ASCII | re.IGNORECASE)
_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_TIME_PART = r"(\d{1,9}(?:\.\d+)?)\s*(ms|s|m|h)(?:ec|in)?\s*"
_SHARE = re.compile(r"(\d{1,6}(?:[.,]\d*)?|[.,]\d+)\s*%", re.ASCII)


def parse_size(written: str, what: str) -> int:
    """Bytes. A bare number is refused: whoever types 10 does not mean ten bytes."""
    match = _SIZE.fullmatch(written.strip())
    if not match or not (match[2] or match[4] or float(match[1]) == 0):
        raise InputError(f"{what} is {written!r}. Give a size with its unit, such as 500MB or 2GB.")
    base = 1024 if match[3] else 1000
    return int(float(match[1]) * base ** " kmgt".index(match[2].lower()))


def parse_duration(written: str, what: str, *, may_be_zero: bool = False) -> float:
    """Seconds. A bare number is refused: of a latency, 20 may as well mean milliseconds."""
    text = written.strip().lower()
    if text == "0" or re.fullmatch(f"({_TIME_PART})+", text):
        parts = re.findall(_TIME_PART, text)
        seconds = sum(float(count) * _SECONDS_IN[unit] for count, unit in parts)
        if seconds or may_be_zero:
            return seconds
    raise InputError(f"{what} {written!r} is not a duration. Write 50ms, 90s, 10m or 1h.")


def parse_share(written: str, what: str, most: float = 1) -> float:
    """A fraction. A bare number is refused: 0.5 may mean a half, or half a percent."""
    match = _SHARE.fullmatch(written.strip())
    if not match or (share := float(match[1].replace(",", ".")) / 100) > most:
        raise InputError(f"{what} is {written!r}. Give a share up to {most:.0%}, such as 10%.")
    return share


def format_share(share: float) -> str:
    return f"{share * 100:g}%"


def format_figure(value: float) -> str:
    """Three significant digits, and no exponent."""
    rounded = float(f"{value:.3g}")
    places = 2 - math.floor(math.log10(abs(rounded))) if rounded else 0
    return f"{rounded:,.{max(0, places)}f}"
