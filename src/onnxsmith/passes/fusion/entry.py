"""The pass `int8-kernels`, and the graph on which the search measures each block's sensitivity."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxsmith.data.samples import Samples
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
from onnxsmith.passes.fusion.writing import Writer, connect
from onnxsmith.passes.naming import KeptFloat
from onnxsmith.passes.rewrites.formulas import restore_gelus, restore_layer_norms

_FEWEST_OUTPUTS = 16  # of a lone layer: a narrower one is a head, which is cheap and sensitive


def fuse_blocks(source: Path, target: Path, calibration: Samples, kept: KeptFloat) -> None:
    with _prepared(source, calibration, kept) as (editor, blocks, schemes):
        stacks = [
            stack
            for stack in join_blocks(editor, blocks)
            if any(_is_quantized(block, schemes) for block in stack)
        ]
        skippings = [find_skipping(editor, stack, calibration) for stack in stacks]
        for stack in stacks:
            read_shapes_from_input(editor, stack)
        nodes = list(map(Writer(editor, schemes).add_node, stacks, skippings))
        for stack, node, skipping in zip(stacks, nodes, skippings, strict=True):
            connect(editor, stack, node, skipping)
        if stacks:
            editor.save(target)


def write_switchable(
    source: Path, target: Path, calibration: Samples, kept: KeptFloat
) -> tuple[str, dict[tuple[str, ...], int]]:
    """A graph that computes each block both ways, and passes on the one that an input chooses.

    Returns that input's name and, in its order, each block's layers and number of weights.
    """
    with _prepared(source, calibration, kept) as (editor, blocks, schemes):
        blocks = [block for block in blocks if _is_quantized(block, schemes)]
        switches = ir.val(editor.new_name("switches"), ir.DataType.BOOL, ir.Shape([len(blocks)]))
        editor.graph.inputs.append(switches)
        writer = Writer(editor, schemes)
        fused = [writer.add_node([block]).outputs[0] for block in blocks]
        for position, block in enumerate(blocks):
            switch = editor.add("Gather", switches, np.int64(position))
            editor.insert_after(block.output, partial(editor.add, "Where", switch, fused[position]))
        editor.save(target)
    sizes = {each.names: sum(one.weights.size for one in each.linears.values()) for each in blocks}
    return switches.name or "", sizes


@contextmanager
def _prepared(
    source: Path, calibration: Samples, kept: KeptFloat
) -> Iterator[tuple[Editor, list[Block], dict[Linear, Scheme]]]:
    with tempfile.TemporaryDirectory() as folder:
        editor = Editor(source, calibration)
        restore_layer_norms(editor)
        restore_gelus(editor)
        if editor.is_changed:  # the calibration runs a file, which must have the new tensors
            editor.save(source := Path(folder, source.name))
            editor = Editor(source, calibration)
        blocks = find_blocks(editor)
        units = [unit for block in blocks for unit in _units(block, kept)]
        names = {linears[0].input.name or "" for linears, _ in units}
        rows = sample_rows(source, names, calibration) if units else {}
        schemes: dict[Linear, Scheme] = {}
        for linears, group in units:
            weights = np.concatenate([each.weights for each in linears])
            scheme = choose_scheme(weights, rows[linears[0].input.name or ""], group)
            schemes |= dict.fromkeys(linears, scheme)
        yield editor, blocks, schemes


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
