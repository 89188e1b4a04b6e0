"""The pass `int8-kernels`, and the graph on which the search measures each block's sensitivity."""

from collections import ChainMap
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxsmith.kernels.library import FAMILY
from onnxsmith.passes.base import NO_LAYER, Context, Pass, RefusedError
from onnxsmith.passes.editing import Editor
from onnxsmith.passes.fusion.finding import Block, find_blocks
from onnxsmith.passes.fusion.padding import find_skipping
from onnxsmith.passes.fusion.parts import Linear
from onnxsmith.passes.fusion.quantization import (
    HIDDEN_GROUP,
    WIDEST_GROUP,
    Scheme,
    choose_scheme,
    sample_rows,
)
from onnxsmith.passes.fusion.stacks import join_blocks, read_shapes_from_input
from onnxsmith.passes.fusion.unfolding import unfold_convolutions
from onnxsmith.passes.fusion.writing import Writer, connect
from onnxsmith.passes.naming import KeptFloat
from onnxsmith.passes.rewrites.formulas import restore_formulas
from onnxsmith.passes.threads import numpy_threads

_FEWEST_OUTPUTS = 16  # of a lone layer: a narrower one is a head, which is cheap and sensitive


class FuseBlocks(Pass):
    family, quantizes = FAMILY, True

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        editor, blocks, schemes = _prepared(model, self.context)
        stacks = [
            stack
            for stack in join_blocks(editor, blocks)
            if any(_is_quantized(block, schemes) for block in stack)
        ]
        if not stacks and self.context.kept.names:  # a mix may leave all of an encoder in float
            return ir.passes.PassResult(model, modified=True)
        if not stacks:
            raise RefusedError(NO_LAYER)
        skippings = [find_skipping(editor, stack, self.context.calibration) for stack in stacks]
        for stack in stacks:
            read_shapes_from_input(editor, stack)
        nodes = list(map(Writer(editor, schemes).add_node, stacks, skippings))
        for stack, node, skipping in zip(stacks, nodes, skippings, strict=True):
            connect(editor, stack, node, skipping)
        return editor.finish()


def make_switchable(model: ir.Model, context: Context) -> tuple[str, dict[tuple[str, ...], int]]:
    """Make it compute each block both ways, and pass on the one that an input chooses.

    Returns that input's name and, in its order, each block's layers and number of weights.
    """
    editor, blocks, schemes = _prepared(model, context)
    blocks = [block for block in blocks if _is_quantized(block, schemes)]
    switches = editor.add_switches(len(blocks))
    writer = Writer(editor, schemes)
    fused = [writer.add_node([block]).outputs[0] for block in blocks]
    for position, block in enumerate(blocks):
        switch = editor.add("Gather", switches, np.int64(position))
        editor.insert_after(block.output, partial(editor.add, "Where", switch, fused[position]))
    editor.finish()
    sizes = {each.names: sum(one.weights.size for one in each.linears.values()) for each in blocks}
    return switches.name or "", sizes


def _prepared(
    model: ir.Model, context: Context
) -> tuple[Editor, list[Block], dict[Linear, Scheme]]:
    restore_formulas(editor := Editor(model, context.calibration))
    unfold_convolutions(editor, context.kept)
    editor = editor.renewed()
    blocks = find_blocks(editor)
    units = [unit for block in blocks for unit in _units(block, context.kept)]
    names = {linears[0].input.name or "" for linears, _ in units}
    rows = sample_rows(editor.unedited, names, context.calibration) if units else {}

    def chosen(unit: tuple[list[Linear], int]) -> dict[Linear, Scheme]:
        linears, group = unit
        weights = np.concatenate([each.weights for each in linears])
        scheme = choose_scheme(weights, rows[linears[0].input.name or ""], group)
        return dict.fromkeys(linears, scheme)

    with numpy_threads() as threads:
        schemes = dict(ChainMap(*threads.map(chosen, units)))
    return editor, blocks, schemes


def _units(block: Block, kept: KeptFloat) -> list[tuple[list[Linear], int]]:
    """The layers to quantize, together if they share a quantized input, with their widest group."""
    linears = block.linears
    units = [([linear], WIDEST_GROUP) for linear in linears.values()]
    if block.kind == "feed_forward":
        halves = [linears[part] for part in ("first", "side") if part in linears]
        units = [(halves, WIDEST_GROUP), ([linears["last"]], HIDDEN_GROUP)]
    if block.kind == "linear" and len(linears["first"].weights) < _FEWEST_OUTPUTS:
        return []
    return [
        (unit, group)
        for unit, group in units
        if not any(name in kept for linear in unit for name in linear.names)
    ]


def _is_quantized(block: Block, schemes: dict[Linear, Scheme]) -> bool:
    return any(linear in schemes for linear in block.linears.values())
