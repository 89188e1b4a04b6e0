"""An engine: the onnx package's own evaluator."""

import onnx
from onnx.reference import ReferenceEvaluator

from onnxsmith.engines.base import Device, Engine, engine_errors


class Reference(Engine):
    def version(self):
        return onnx.__version__

    def device(self, name):
        return Device(name, "any CPU", ("fp32",), is_accelerator=False)

    def load(self, graph, recipe, signature):
        return [engine_errors(ReferenceEvaluator(str(graph)).run) for _ in recipe.compiled_shapes]
