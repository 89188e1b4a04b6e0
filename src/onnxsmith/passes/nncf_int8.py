"""Calibrated INT8 by NNCF: per-channel weights, bias correction, SmoothQuant for transformers."""

from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxsmith.data.samples import Samples
from onnxsmith.host import this_host
from onnxsmith.model.graph_files import is_large, save_proto
from onnxsmith.model.signature import Feed
from onnxsmith.model.traits import Traits, read_traits
from onnxsmith.passes.base import FilePass
from onnxsmith.passes.counting import require_quantized
from onnxsmith.passes.vectors import products_with_a_vector

_LAYERS = ("Conv", "ConvTranspose", "MatMul", "Gemm")


class _Feeds:
    """Read anew on each of NNCF's several walks through the samples."""

    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self._count = len(samples) * len(samples.items[0].feeds())

    def __iter__(self) -> Iterator[Feed]:
        return self._samples.feeds()

    def __len__(self) -> int:
        return self._count


class NncfInt8(FilePass):
    family, quantizes, is_calibrated = "int8-nncf", True, True

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        return super().call(_with_own_weights(model))

    def write(self, source: Path, target: Path) -> None:
        import nncf
        from nncf.onnx.quantization.backend_parameters import BackendParameters

        advanced = nncf.AdvancedQuantizationParameters()
        if large := is_large(source):
            advanced.backend_params[BackendParameters.EXTERNAL_DATA_DIR] = str(source.parent)
        traits = read_traits(source)
        advanced.overflow_fix = nncf.OverflowFix[_overflow_fix(traits)]
        feeds = _Feeds(self.context.calibration)
        quantized = nncf.quantize(
            onnx.load(source, load_external_data=not large),
            nncf.Dataset(feeds),
            subset_size=len(feeds),
            model_type=nncf.ModelType.TRANSFORMER if traits.has_attention else None,
            ignored_scope=nncf.IgnoredScope(
                [*products_with_a_vector(source), *self.context.kept.among(source)], validate=False
            ),
            advanced_parameters=advanced,
        )
        onnx.load_external_data_for_model(quantized, str(source.parent))
        save_proto(quantized, target)
        require_quantized(source, target)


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


def _with_own_weights(model: ir.Model) -> ir.Model:
    """NNCF corrects each layer's weights and bias in place, so no two layers may share one."""
    for node in model.graph:
        for position, value in enumerate(node.inputs if node.op_type in _LAYERS else ()):
            if value is not None and value.is_initializer() and len(value.uses()) > 1:
                name = f"{value.name}/{node.name}/{position}"
                own = ir.val(name, value.dtype, value.shape, const_value=_renamed(value, name))
                model.graph.register_initializer(own)
                node.replace_input_with(position, own)
    return model


def _renamed(value: ir.Value, name: str) -> ir.TensorProtocol:
    assert value.const_value is not None
    return ir.tensor(value.const_value.numpy(), name=name)
