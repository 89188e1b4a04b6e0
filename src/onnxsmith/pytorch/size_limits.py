"""Make an export fail at the sizes at which the model's code takes a path that was not traced."""

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from onnxsmith.data.samples import Samples
from onnxsmith.passes.editing import Editor, integers
from onnxsmith.pytorch.torch_model import FreeAxis, TorchModel


def refuse_sizes(model: TorchModel, path: Path, limits: Sequence[tuple[FreeAxis, int]]) -> None:
    """Each limit is the first size that is wrong, going outwards from the example's.

    ONNX has no assertion, so each output is reshaped: to its own shape, or to one that cannot fit.
    """
    editor = Editor(ir.load(path), Samples("", (), "none"))
    inputs, beyond, words = {value.name: value for value in editor.graph.inputs}, [], []
    for axis, limit in limits:
        spec, at = next(
            (spec, at)
            for spec, axes in model.axes.items()
            for at, name in axes.items()
            if FreeAxis(name, model.example[spec].shape[at]) == axis
        )
        is_above = limit > axis.size
        size = editor.add("Shape", inputs[spec], start=at, end=at + 1)
        beyond.append(
            editor.add("GreaterOrEqual" if is_above else "LessOrEqual", size, integers(limit))
        )
        words.append(f"{axis.name} must be {'under' if is_above else 'over'} {limit}")
    count = editor.add(
        "ReduceSum", editor.add("Cast", editor.add("Concat", *beyond, axis=0), to=ir.DataType.INT64)
    )
    for position, output in enumerate(list(editor.graph.outputs)):
        shape = editor.add("Add", editor.add("Shape", output), count)
        checked = editor.add("Reshape", output, shape, name=", ".join(words), allowzero=1)
        checked.name, output.name = output.name, checked.name
        checked.type, checked.shape = output.type, output.shape
        editor.graph.outputs[position] = checked
    ir.save(editor.model, path)  # which leaves any weights file as it is
