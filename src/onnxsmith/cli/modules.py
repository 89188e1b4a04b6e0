"""The table of what INT8 loses and saves in each module of a model."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from onnxsmith.bundle.manifest import Manifest, RegionResult
from onnxsmith.cli.terminal import plain, show, show_table
from onnxsmith.search.mixing import is_mixable

_MOST_MODULES = 14


def show_modules(manifest: Manifest) -> None:
    winner = manifest.variants[0].recipe
    is_mix = is_mixable(winner)
    modules: dict[str, list[RegionResult]] = defaultdict(list)
    for region, module in zip(
        manifest.regions, module_names([each.name for each in manifest.regions]), strict=True
    ):
        modules[module].append(region)
    rows = []
    for module, regions in modules.items():
        layers = [layer for region in regions for layer in region.layers]
        kept = sum(layer in winner.float_layers for layer in layers)
        repairs = Counter(repair for region in regions for repair in region.repairs)
        cells = (
            module,
            f"{sum(region.harm for region in regions):.0%}",
            f"{sum(region.milliseconds_saved for region in regions):.2f}",
            f"{kept} of {len(layers)}" if is_mix else "",
            ", ".join(f"{count} {repair}" for repair, count in repairs.most_common()),
        )
        rows.append([plain(cell) for cell in cells])
    header = ("Module", "Share of INT8's loss", "ms saved", "Layers in float", "Repairs")
    show_table(header, rows, right=(1, 2, 3))
    if manifest.regions[0].is_estimated:
        show("The saving is that of the whole model, shared out by multiplications.", "dim")
    if manifest.search.keep_float:
        show("Layers that --keep-float pins are in float too, and are not counted.", "dim")


def module_names(layers: Sequence[str]) -> list[str]:
    """As much of each layer's path as keeps the modules few. Repeated blocks count as one."""
    paths = [re.sub(r"(?<![a-zA-Z\d])\d+", "*", name.strip("/")) for name in layers]
    parts = [re.findall(r"[./]?[^./]+(?:\.\*)*", path) or [""] for path in paths]
    depths = dict.fromkeys(range(len(parts)), 0)

    def names(depths: dict[int, int]) -> list[str]:
        return ["".join(parts[index][:depth]) for index, depth in depths.items()]

    is_growing = True
    while is_growing:
        is_growing = False
        current = names(depths)
        for module, _ in Counter(current).most_common():
            members = [index for index, name in enumerate(current) if name == module]
            if len({tuple(parts[at][:-2]) for at in members}) == 1 and module:
                continue
            # The last two parts are a layer and its operator, not a module.
            deeper = depths | {
                at: depths[at] + 1 for at in members if depths[at] < max(1, len(parts[at]) - 2)
            }
            if deeper != depths and len(set(names(deeper))) <= _MOST_MODULES:
                depths, is_growing = deeper, True
                break
    return [name or "all" for name in names(depths)]
