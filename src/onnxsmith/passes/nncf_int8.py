"""Calibrated INT8 by NNCF: per-channel weights, bias correction, SmoothQuant for transformers."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxsmith.data.samples import Samples
from onnxsmith.host import this_host
from onnxsmith.model.graph_files import GRAPH_NAME, SINGLE_FILE_LIMIT, save_model, weight_bytes
from onnxsmith.model.signature import Feed
from onnxsmith.model.traits import Traits, read_traits
from onnxsmith.passes.base import NO_LAYER, Pass, RefusedError
from onnxsmith.passes.editing import Editor, constant


class _Feeds:
    """Read anew on each of NNCF's several walks through the samples."""

    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self._count = len(samples) * len(samples.items[0].feeds())

    def __iter__(self) -> Iterator[Feed]:
        return self._samples.feeds()

    def __len__(self) -> int:
        return self._count


class NncfInt8(Pass):
    family, quantizes, is_calibrated = "int8-nncf", True, True

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        _give_own_weights(Editor(model))
        earlier = _dequantizations(model)
        with tempfile.TemporaryDirectory() as folder:
            model.graph = ir.from_proto(self._quantized(model, Path(folder, GRAPH_NAME))).graph
        if _dequantizations(model) <= earlier:  # NNCF leaves a graph in float without a word
            raise RefusedError(NO_LAYER)
        return ir.passes.PassResult(model, modified=True)

    def _quantized(self, model: ir.Model, source: Path) -> onnx.ModelProto:
        import nncf
        from nncf.onnx.quantization.backend_parameters import BackendParameters

        save_model(model, source)
        advanced = nncf.AdvancedQuantizationParameters()
        if weight_bytes(model) > SINGLE_FILE_LIMIT:
            advanced.backend_params[BackendParameters.EXTERNAL_DATA_DIR] = str(source.parent)
        traits = read_traits(source)
        advanced.overflow_fix = nncf.OverflowFix[_overflow_fix(traits)]
        feeds, kept = _Feeds(self.context.calibration), self.context.kept.among(source)
        quantized: onnx.ModelProto = nncf.quantize(
            onnx.load(source, load_external_data=False),
            nncf.Dataset(feeds),
            subset_size=len(feeds),
            model_type=nncf.ModelType.TRANSFORMER if traits.has_attention else None,
            ignored_scope=nncf.IgnoredScope(
                [*_products_with_a_vector(model), *kept], validate=False
            ),
            advanced_parameters=advanced,
        )
        onnx.load_external_data_for_model(quantized, str(source.parent))
        return quantized


def _dequantizations(model: ir.Model) -> int:
    return sum(node.op_type == "DequantizeLinear" for node in model.graph.all_nodes())


def _products_with_a_vector(model: ir.Model) -> list[str]:
    """Their nodes' names. NNCF takes each of the vector's values for a channel: ONNX Runtime then
    refuses the graph, and OpenVINO answers wrongly."""
    vectors = {value for value in model.graph.initializers.values() if len(value.shape or ()) < 2}
    return [str(n.name) for n in model.graph if n.op_type == "MatMul" and vectors & set(n.inputs)]


def _overflow_fix(traits: Traits) -> str:
    """Which layers get 7-bit weights, where sums of 8-bit products can overflow.

    Signed activations are shifted to around 128, and overflow. Those behind a ReLU, as in most
    convolutional networks, are nearly all small: there the lost bit costs more than it saves.
    """
    if not this_host().int8_saturates:
        return "DISABLE"
    if traits.relies_on_matrices:
        return "ENABLE"
    return "FIRST_LAYER"


def _give_own_weights(editor: Editor) -> None:
    """NNCF corrects each layer's weights and bias in place, so no two layers may share one."""
    for node in editor.nodes("Conv", "ConvTranspose", "MatMul", "Gemm"):
        for position, value in enumerate(node.inputs):
            if value and len(value.uses()) > 1 and (shared := constant(value)) is not None:
                editor.set_input(node, position, shared)
