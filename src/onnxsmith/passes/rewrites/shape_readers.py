"""A Shape node that reads a tensor inside a block would keep the block running once it is replaced.

Masks are often cut or expanded to the shape of the keys or the scores.
"""

from collections.abc import Sequence

import onnx_ir as ir

from onnxsmith.passes.editing import Editor, integers, is_op


def read_shape_elsewhere(editor: Editor, value: ir.Value, sources: Sequence[ir.Value]) -> None:
    """Compute its shape from those of earlier tensors, if each axis is fixed or one of theirs."""
    for node in [each for each in value.consumers() if is_op(each, "Shape")]:
        bounds = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
        wanted = _sizes_by_axis(editor, value)[bounds]
        places = {
            sizes: (source, axis)
            for source in sources
            for axis, sizes in enumerate(_sizes_by_axis(editor, source))
            if len(set(sizes)) > 1
        }
        is_known = all(sizes in places or len(set(sizes)) == 1 for sizes in wanted)
        if not wanted or not is_known or node.graph is not editor.graph:
            continue
        parts = [
            editor.add("Shape", place[0], start=place[1], end=place[1] + 1)
            if (place := places.get(sizes))
            else integers(sizes[0])
            for sizes in wanted
        ]
        editor.replace(node.outputs[0], editor.add("Concat", *parts, axis=0))


def _sizes_by_axis(editor: Editor, value: ir.Value) -> list[tuple[int, ...]]:
    """Each axis's size in each trace. Nothing if the rank is unknown or varies."""
    shapes = [shape or () for shape in editor.shapes(value)]
    return list(zip(*shapes, strict=True)) if len(set(map(len, shapes))) == 1 else []
