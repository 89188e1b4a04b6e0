"""Where a call's time goes. Each engine names its operators its own way, so they get families."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from onnxsmith.engines.base import Kernel

_OTHER = "other"
_FAMILIES = {  # the first that matches
    "fused kernels": r"^(Subgraph|Blocks)$",  # OpenVINO's, and our own
    "attention": r"Attention|SDPA|^MHA",
    "convolution": r"Conv(?!ert)|Deconvolution",
    "matrix product": r"MatMul|Gemm|FullyConnected|Einsum|LSTM|GRU|RNN",
    "quantizing, casts": r"[qQ]uantize|^Convert|^Cast",
    "normalization": r"Normali[sz]|^MVN|^RMS|^LRN",
    "softmax": r"Soft[mM]ax",
    "pooling, reduction": r"Pool|^Reduce|^TopK|^Arg|NonMax",
    "resampling": r"Resize|Interpolate|GridSample|Upsample|R[oO][iI]Align",
    "moving data": r"Reorder|Transpose|Reshape|Concat|Split|Slice|Gather|Scatter|[sS]queeze|Expand"
    r"|Broadcast|Tile|^Pad|Flatten|^Shape|Identity|Embed|^Constant|^Range|^Parameter|^Result",
    "element by element": r"^(QLinear)?(Add|Sub|Mul|Div|Pow|Sqrt|Exp|Log|Erf|Neg|Abs|Min|Max|Sum)"
    r"|[RG]elu|ReLU|Sigmoid|Tanh|Swish|Clip|Clamp|Eltwise|Where|Select|Equal|Less|Greater|^Mod",
}


@dataclass
class Family:
    """Each side has the milliseconds by the engine's own operator, the longest first."""

    name: str
    before: dict[str, float] = field(default_factory=dict)
    after: dict[str, float] = field(default_factory=dict)

    @property
    def milliseconds(self) -> tuple[float, float]:
        return sum(self.before.values()), sum(self.after.values())


def families(before: Sequence[Kernel], after: Sequence[Kernel]) -> list[Family]:
    found = {name: Family(name) for name in (*_FAMILIES, _OTHER)}
    for operator, milliseconds in _by_operator(before):
        found[family_of(operator)].before[operator] = milliseconds
    for operator, milliseconds in _by_operator(after):
        found[family_of(operator)].after[operator] = milliseconds
    used = (family for family in found.values() if family.before or family.after)
    return sorted(used, key=lambda family: -max(family.milliseconds))


def family_of(operator: str) -> str:
    return next((name for name, own in _FAMILIES.items() if re.search(own, operator)), _OTHER)


def _by_operator(kernels: Sequence[Kernel]) -> list[tuple[str, float]]:
    totals: dict[str, float] = defaultdict(float)
    for kernel in kernels:
        if kernel.seconds:
            totals[kernel.operator] += 1000 * kernel.seconds
    return sorted(totals.items(), key=lambda item: -item[1])
