"""Calibrated INT8 by NNCF: per-channel weights, bias correction, SmoothQuant for transformers."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import nncf
import onnx
import onnx_ir as ir
from nncf.onnx.quantization.backend_parameters import BackendParameters

from onnxsmith.data.samples import Samples
from onnxsmith.host import this_host
from onnxsmith.model.graph_files import is_large, save_model, save_proto
from onnxsmith.model.signature import Feed
from onnxsmith.model.traits import Traits, read_traits
from onnxsmith.passes.counting import require_quantized
from onnxsmith.passes.naming import KeptFloat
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


def quantize_with_nncf(source: Path, target: Path, calibration: Samples, kept: KeptFloat) -> None:
    prepared = target.parent / "prepared" / source.name
    prepared.parent.mkdir()
    save_model(_with_own_weights(ir.load(source)), prepared)
    advanced = nncf.AdvancedQuantizationParameters()
    if large := is_large(prepared):
        advanced.backend_params[BackendParameters.EXTERNAL_DATA_DIR] = str(prepared.parent)
    traits = read_traits(source)
    advanced.overflow_fix = _overflow_fix(traits)
    feeds = _Feeds(calibration)
    quantized = nncf.quantize(
        onnx.load(prepared, load_external_data=not large),
        nncf.Dataset(feeds),
        subset_size=len(feeds),
        model_type=nncf.ModelType.TRANSFORMER if traits.has_attention else None,
        ignored_scope=nncf.IgnoredScope(
            [*products_with_a_vector(source), *kept.among(source)], validate=False
        ),
        advanced_parameters=advanced,
    )
    onnx.load_external_data_for_model(quantized, str(prepared.parent))
    save_proto(quantized, target)
    shutil.rmtree(prepared.parent)
    require_quantized(source, target)


def _overflow_fix(traits: Traits) -> nncf.OverflowFix:
    """Which layers get 7-bit weights, where sums of 8-bit products can overflow.

    Signed activations are shifted to around 128, and overflow. Those behind a ReLU, as in most
    convolutional networks, are nearly all small: there the lost bit costs more than it saves.
    """
    if not this_host().int8_saturates:
        return nncf.OverflowFix.DISABLE
    if traits.relies_on_matrices:
        return nncf.OverflowFix.ENABLE
    return nncf.OverflowFix.FIRST_LAYER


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
