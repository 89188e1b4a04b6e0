"""Make an export fail at the sizes at which the model's code takes a path that was not traced."""

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from onnxsmith.passes.editing import Editor, integers
from onnxsmith.pytorch.torch_model import FreeAxis, TorchModel


def refuse_sizes(model: TorchModel, path: Path, limits: Sequence[tuple[FreeAxis, int]]) -> None:
    """Each limit is the first size that is wrong, going outwards from the example's.

    ONNX has no assertion, so each output is reshaped: to its own shape, or to one that cannot fit.
    """
    editor = Editor(ir.load(path))
    inputs, beyond, words = {value.name: value for value in editor.graph.inputs}, [], []
    for axis, limit in limits:
        spec, at = next(place for place, each in model.axis_places().items() if each == axis)
        is_above = limit > axis.size
        size = editor.add("Shape", inputs[spec], start=at, end=at + 1)
        beyond.append(
            editor.add("GreaterOrEqual" if is_above else "LessOrEqual", size, integers(limit))
        )
        words.append(f"{axis.name} must be {'under' if is_above else 'over'} {limit}")
    count = editor.add(
        "ReduceSum", editor.add("Cast", editor.add("Concat", *beyond, axis=0), to=ir.DataType.INT64)
    )

    def checked(output: ir.Value) -> ir.Value:
        shape = editor.add("Add", editor.add("Shape", output), count)
        return editor.add("Reshape", output, shape, name=", ".join(words), allowzero=1)

    for output in list(editor.graph.outputs):
        editor.insert_after(output, checked)
    editor.finish(keep_shapes=True)
    ir.save(editor.model, path)  # which leaves any weights file as it is
