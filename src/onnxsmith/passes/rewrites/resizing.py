"""Give a convolutional network a smaller image than it is called with."""

import numpy as np

from onnxsmith.passes.editing import Editor, no_match

_STRIDE = 32  # of most backbones: a side that it does not divide costs as much as the next
_LEAST_SIDE = 32


def shrink_image(editor: Editor, percent: int) -> None:
    """To about so many percent of each side, if every output keeps its shape."""
    images = [value for value in editor.graph.inputs if editor.rank(value) == 4]
    if len(images) != 1 or images[0].dtype is None or images[0].dtype.numpy() != np.float32:
        return no_match(editor.graph, "it does not take one image in float32")
    shape = np.array(editor.shape(images[0]))
    is_side = (shape >= _LEAST_SIDE) & (np.arange(4) > 0)
    if is_side.sum() != 2:
        return no_match(editor.graph, "its input has no two sides of an image")
    step = np.where(shape >= 5 * _STRIDE, _STRIDE, 4)
    sides = np.rint(shape * percent / 100 / step) * step
    scales = np.where(is_side, (sides + 0.01) / shape, 1).astype(np.float32)
    shapes = list(map(editor.shape, editor.graph.outputs))
    editor.insert_after(
        images[0], lambda image: editor.add("Resize", image, None, scales, mode="linear")
    )
    if editor.output_shapes_now() != shapes:
        editor.give_up("it takes no smaller image, or answers one in other shapes")
    return None
