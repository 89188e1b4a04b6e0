"""INT8 that needs no calibration, by ONNX Runtime's quantizers."""

from pathlib import Path

import onnx
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.quantization.onnx_model import ONNXModel

from onnxsmith.host import this_host
from onnxsmith.model.graph_files import is_large, save_proto
from onnxsmith.passes.counting import require_quantized
from onnxsmith.passes.naming import KeptFloat
from onnxsmith.passes.vectors import products_with_a_vector

_BLOCK = 128
_INT8_ARITHMETIC = 4  # MatMulNBits' accuracy level


def quantize_dynamic(source: Path, target: Path, kept: KeptFloat, per_channel: bool) -> None:
    """8-bit weights; each activation is scaled to 8 bits while the model runs."""
    quantization.quantize_dynamic(
        source,
        target,
        # Not Conv, whose integer kernel is slower than the float one, nor embedding tables,
        # which cost accuracy and save no time.
        op_types_to_quantize=["MatMul", "Attention", "LSTM"],
        nodes_to_exclude=_excluded(source, kept),
        per_channel=per_channel,
        reduce_range=this_host().int8_saturates,
        use_external_data_format=is_large(source),
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )
    require_quantized(source, target)


def quantize_weights(source: Path, target: Path, kept: KeptFloat) -> None:
    """8-bit weights with a scale for each small block: the most accurate INT8."""
    model = ONNXModel(onnx.load(source))
    model.replace_gemm_with_matmul()  # the quantizer knows only MatMul
    quantizer = MatMulNBitsQuantizer(
        model.model,
        bits=8,
        block_size=_BLOCK,
        is_symmetric=True,
        accuracy_level=_INT8_ARITHMETIC,
        nodes_to_exclude=_excluded(source, kept),
    )
    quantizer.process()
    save_proto(quantizer.model.model, target)
    require_quantized(source, target)


def _excluded(source: Path, kept: KeptFloat) -> list[str]:
    pinned = kept.among(source)
    former_gemms = (f"{name}_MatMul" for name in pinned)  # as the quantizers rename them
    return [*products_with_a_vector(source), *pinned, *former_gemms]
