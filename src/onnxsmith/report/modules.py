"""A model's layers, grouped by module: what INT8 loses and saves in each, and what they run in."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from onnxsmith.bundle.manifest import Manifest, RegionResult
from onnxsmith.model.layer_weights import LayerWeights

_MOST_MODULES, _NEARLY_ALL = 14, 0.9
_INDEX = re.compile(r"(?<![a-zA-Z\d])\d+")


@dataclass
class Module:
    name: str
    regions: list[RegionResult] = field(default_factory=list)  # those that were measured
    shipped: list[LayerWeights] = field(default_factory=list)  # as the winner has them

    @property
    def layers(self) -> list[str]:
        return [layer for region in self.regions for layer in region.layers]

    @property
    def sensitivity(self) -> float:
        return sum(region.sensitivity for region in self.regions)

    @property
    def milliseconds_saved(self) -> float:
        return sum(region.milliseconds_saved for region in self.regions)

    @property
    def repairs(self) -> str:
        counts = Counter(repair for region in self.regions for repair in region.repairs)
        return ", ".join(f"{count} {repair}" for repair, count in counts.most_common())

    @property
    def weights(self) -> int:
        return sum(layer.count for layer in self.shipped)

    @property
    def precisions(self) -> list[tuple[str, int]]:
        """With how many layers have each."""
        return Counter(layer.precision for layer in self.shipped).most_common()


def modules_of(
    regions: Sequence[RegionResult], shipped: Sequence[LayerWeights] = ()
) -> list[Module]:
    # A region's layers go where its first one does.
    leaders = {layer: region.name for region in regions for layer in region.layers}
    placed = [leaders.get(layer.name, layer.name) for layer in shipped]
    names = list(dict.fromkeys([*(region.name for region in regions), *placed]))
    homes = dict(zip(names, module_names(names), strict=True))
    modules = {home: Module(home) for home in homes.values()}
    for region in regions:
        modules[homes[region.name]].regions.append(region)
    for name, layer in zip(placed, shipped, strict=True):
        modules[homes[name]].shipped.append(layer)
    return list(modules.values())


def module_remarks(regions: Sequence[RegionResult], manifest: Manifest) -> Iterator[str]:
    if regions and regions[0].is_estimated and not manifest.variants[0].target:
        yield "The saving is that of the whole model, shared out by multiplications."
    if regions and manifest.search.keep_float:
        yield "Layers that --keep-float pins are in float too; their loss was not measured."


def module_names(layers: Sequence[str]) -> list[str]:
    """As much of each layer's path as keeps the modules few.

    Repeated blocks count as one, unless that leaves nearly all the layers in one module.
    """
    paths = [name.strip("/") for name in layers]
    merged = _modules([_INDEX.sub("*", path) for path in paths])
    if _largest(merged) <= _NEARLY_ALL * len(layers):
        return merged
    by_block = _modules([_with_first_index(path) for path in paths])
    return min(merged, by_block, key=_largest)


def _largest(modules: list[str]) -> int:
    return max(Counter(modules).values(), default=0)


def _with_first_index(path: str) -> str:
    end = found.end() if (found := _INDEX.search(path)) else 0
    return path[:end] + _INDEX.sub("*", path[end:])


def _modules(paths: Sequence[str]) -> list[str]:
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
