"""A pass."""

import numpy as np

from onnxsmith.passes.base import EditorPass


class ReluAsMax(EditorPass):
    def edit(self, editor):
        for node in editor.nodes("Relu"):
            editor.replace(node.outputs[0], editor.add("Max", node.inputs[0], np.float32(0)))
