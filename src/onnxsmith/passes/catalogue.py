"""The table of passes, by the names that recipes and bundles know them by."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from onnxsmith.model.decoders import CONFIG_NAME, copy_companions
from onnxsmith.model.graph_files import save_model
from onnxsmith.passes.base import Context, Pass
from onnxsmith.passes.blocks import BlockwiseWeights, Int8Weights
from onnxsmith.passes.cleanup import Clean
from onnxsmith.passes.dynamic_int8 import DynamicInt8
from onnxsmith.passes.fp16.converting import Fp16
from onnxsmith.passes.fusion.entry import FuseBlocks
from onnxsmith.passes.int8.quantizing import MatricesInt8, StaticInt8
from onnxsmith.passes.int8.storage import Int8Storage, Int8Tables
from onnxsmith.passes.int8.symmetric import SymmetricInt8
from onnxsmith.passes.nncf_int8 import NncfInt8
from onnxsmith.passes.pruning.entry import Prune
from onnxsmith.passes.rewrites.branches import merge_siblings
from onnxsmith.passes.rewrites.copies import remove_concatenations
from onnxsmith.passes.rewrites.entry import (
    DropLayers,
    FuseAttention,
    KeepQueries,
    MergeTokens,
    Rewrite,
    SampleEachPoint,
    SaveWork,
    ShrinkImage,
)
from onnxsmith.passes.rewrites.grid_sampling import sample_by_gathers

TOKEN_MERGES = {f"merged-{percent}%": MergeTokens(percent) for percent in range(15, 80, 10)}
PRUNINGS = {f"pruned-{percent}%": Prune(percent) for percent in (10, 15, 20, 30, 40, 50, 60)}
RESIZINGS = {f"resized-{percent}%": ShrinkImage(percent) for percent in (85, 70, 55, 40)}
FEWER_QUERIES = {f"queries-{percent}%": KeepQueries(percent) for percent in (75, 50, 35, 25, 15)}
FEWER_LAYERS = {f"layers-{count}": DropLayers(count) for count in (1, 2, 3)}
DECODER_QUANTIZERS = {
    f"int{bits}-block{block}": BlockwiseWeights(bits, block)
    for bits in (8, 4)
    for block in (32, 64, 128)
}
STATIC_QUANTIZERS = {
    "int8-static": StaticInt8("all"),
    "int8-convolutions": StaticInt8("convolutions"),
    "int8-matrices": MatricesInt8(),
    "int8-symmetric": SymmetricInt8(),
}
# Each of these trades one cost for another, so only timing can tell whether it pays.
TRADES: dict[str, Pass] = {
    "fused": FuseAttention(),
    "pointwise": SampleEachPoint(),
    "siblings": Rewrite(merge_siblings),
    "unjoined": Rewrite(remove_concatenations),
}
PASSES: dict[str, Pass] = {
    "clean": Clean(),
    "rewritten": SaveWork(),
    "gathers": Rewrite(sample_by_gathers),
    "tables": Int8Tables(),
    "int8-storage": Int8Storage(),
    "int8-kernels": FuseBlocks(),
    "int8-dynamic": DynamicInt8(per_channel=True),
    "int8-dynamic-per-tensor": DynamicInt8(per_channel=False),
    "int8-weights": Int8Weights(),
    "int8-nncf": NncfInt8(),
    "fp16": Fp16(),
    **TRADES,
    **TOKEN_MERGES,
    **PRUNINGS,
    **RESIZINGS,
    **FEWER_QUERIES,
    **FEWER_LAYERS,
    **STATIC_QUANTIZERS,
    **DECODER_QUANTIZERS,
}


def apply_passes(names: Sequence[str], source: Path, target: Path, context: Context) -> bool:
    """One after the other, in memory. Nothing is written if one finds nothing to change."""
    model = ir.load(source)
    for name in names:
        if not replace(PASSES[name], context=context)(model).modified:
            return False
    save_graph(model, source, target)
    return True


def save_graph(model: ir.Model, source: Path, target: Path) -> None:
    """With the settings that lie beside a decoder."""
    save_model(model, target)
    if source.with_name(CONFIG_NAME).exists():
        copy_companions(source, target.parent)
