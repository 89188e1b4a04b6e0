"""Rule models out by cheap facts, before any time is spent on optimizing them."""

from collections.abc import Mapping, Sequence

import numpy as np
from rich.filesize import decimal

from onnxsmith.quantities import format_figure
from onnxsmith.recommending.limits import Limits
from onnxsmith.zoo.entries import Entry

SHORTLISTED = 4  # of the zoo's; all that the user names are tried
MOST_SPEEDUP = 8  # on a CPU. The benchmarks' best is 5.
_BYTES_A_WEIGHT = {"fp32": 4, "fp16": 2, "bf16": 2}


def shortlist(
    offered: Sequence[Entry], limits: Limits, has_torch: bool
) -> tuple[list[Entry], dict[str, str]]:
    """Spread from the lightest to the heaviest. Also, by name, why each other one is left out."""
    entries = [entry for entry in offered if entry.graph or has_torch]
    has_operations = all(entry.operations for entry in entries)
    ordered = sorted(
        entries, key=lambda each: (each.operations or 0) if has_operations else each.size
    )
    sizes = {entry.name: least_size(entry.size, entry.precision) for entry in ordered}
    left_out = too_large(sizes, limits)
    left_out |= {e.name: "it needs onnxsmith's torch extra" for e in offered if e not in entries}
    kept = [entry for entry in ordered if entry.name not in left_out]
    places = np.linspace(0, len(kept) - 1, min(len(kept), SHORTLISTED)).round().astype(int)
    for place, entry in enumerate(kept):
        if place not in places:
            left_out[entry.name] = f"only {SHORTLISTED} are tried; name it to have it measured"
    return [kept[place] for place in places], left_out


def least_size(size: int, precision: str) -> int:
    """With every weight in 8 bits."""
    return size // _BYTES_A_WEIGHT.get(precision, 1)


def too_large(least_sizes: Mapping[str, int], limits: Limits) -> dict[str, str]:
    """Never the smallest, which is measured so as to say how far the limit is from it."""
    most = min((each for each in (limits.size, limits.memory) if each is not None), default=None)
    smallest = min(least_sizes.values(), default=0)
    return {
        name: f"even in 8 bits its weights would take about {decimal(size)}"
        for name, size in least_sizes.items()
        if most is not None and size > max(most, smallest)
    }


def too_slow(milliseconds: Mapping[str, float], limits: Limits) -> dict[str, str]:
    """Never the fastest, for the same reason."""
    fastest = min(milliseconds.values(), default=0)
    return {
        name: f"unoptimized it takes {format_figure(own)} ms, over {MOST_SPEEDUP} times the limit"
        for name, own in milliseconds.items()
        if limits.latency is not None and own > max(MOST_SPEEDUP * limits.latency, fastest)
    }
