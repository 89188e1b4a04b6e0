"""An attention mask adds -3.4e38, which FP16 lacks. Before a softmax, -10,000 does the same."""

import numpy as np
import onnx_ir as ir

from onnxsmith.passes.editing import Editor, constant, is_op
from onnxsmith.passes.fp16.peaks import Peaks

_MASKED = np.float32(-10_000)  # several can be added up in FP16
_LARGEST_SCORE = 1000  # so that a masked one stays far below all the others
_CARRIERS = (
    *("Add", "Mul", "Where", "Max", "Trilu", "Concat", "Expand", "Tile", "Slice", "Identity"),
    *("Reshape", "Squeeze", "Unsqueeze", "Transpose"),
)


def soften_masks(editor: Editor, peaks: Peaks) -> None:
    """Also notes in `peaks` that what carries such a mask needs no wider range than FP16's."""
    inputs = dict.fromkeys(value for node in editor.graph for value in peaks.floats(node.inputs))
    fills = [value for value in inputs if _is_fill(value)]
    carried = {fill: found for fill in fills if (found := _way_to_softmaxes(fill, peaks))}
    masks = {value for found in carried.values() for value in found}
    for fill, found in carried.items():
        nodes = {use.node for value in found for use in value.uses()}
        if not all(_keeps_it_a_mask(node, masks, peaks) for node in nodes):
            continue
        values = np.asarray(constant(fill))
        # An infinity stays: the graph may count on the NaN that a fully masked row then gives.
        softer = editor.operand(np.where(np.isinf(values), values, np.maximum(values, _MASKED)))
        assert softer is not None
        for use in list(fill.uses()):
            editor.set_input(use.node, use.idx, softer)
        peaks.by_name |= {value.name or "": 1.0 for value in (softer, *found)}


def _is_fill(value: ir.Value) -> bool:
    if (array := constant(value)) is None or not array.size or array.min() >= _MASKED:
        return False
    return bool(((array == 0) | (array < _MASKED)).all())


def _way_to_softmaxes(fill: ir.Value, peaks: Peaks) -> set[ir.Value]:
    """The tensors that hold it. Empty if any of them goes elsewhere."""
    found, waiting = {fill}, [fill]
    while waiting:
        if (value := waiting.pop()).is_graph_output():
            return set()
        for node in (node for node in value.consumers() if not is_op(node, "Softmax", "Shape")):
            if not is_op(node, *_CARRIERS, "Cast") or not peaks.is_float(node.outputs[0]):
                return set()
            waiting += {node.outputs[0]} - found
            found.add(node.outputs[0])
    return found


def _keeps_it_a_mask(node: ir.Node, masks: set[ir.Value], peaks: Peaks) -> bool:
    others = [value for value in peaks.floats(node.inputs) if value not in masks]
    if is_op(node, "Mul"):  # by zeros and ones, not by a scale that would make it small
        return all(peaks.of(value) in (0, 1) for value in others)
    return all(peaks.of(value) <= _LARGEST_SCORE for value in others)
