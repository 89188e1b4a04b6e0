"""INT8 that needs no calibration, by ONNX Runtime's quantizers."""

from dataclasses import dataclass
from pathlib import Path

import onnx

from onnxsmith.host import this_host
from onnxsmith.model.graph_files import is_large, save_proto
from onnxsmith.passes.base import FilePass
from onnxsmith.passes.counting import require_quantized
from onnxsmith.passes.naming import KeptFloat
from onnxsmith.passes.vectors import products_with_a_vector

_BLOCK = 128
_INT8_ARITHMETIC = 4  # MatMulNBits' accuracy level


@dataclass(frozen=True)
class DynamicInt8(FilePass):
    """8-bit weights; each activation is scaled to 8 bits while the model runs."""

    per_channel: bool

    family, quantizes, couples_rows = "int8-dynamic", True, True

    def write(self, source: Path, target: Path) -> None:
        from onnxruntime import quantization

        quantization.quantize_dynamic(
            source,
            target,
            # Not Conv, whose integer kernel is slower than the float one, nor embedding tables,
            # which cost accuracy and save no time.
            op_types_to_quantize=["MatMul", "Attention", "LSTM"],
            nodes_to_exclude=_excluded(source, self.context.kept),
            per_channel=self.per_channel,
            reduce_range=this_host().int8_saturates,
            use_external_data_format=is_large(source),
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
        require_quantized(source, target)


class Int8Weights(FilePass):
    """8-bit weights with a scale for each small block: the most accurate INT8."""

    family, quantizes = "int8-weights", True

    def write(self, source: Path, target: Path) -> None:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
        from onnxruntime.quantization.onnx_model import ONNXModel

        model = ONNXModel(onnx.load(source))
        model.replace_gemm_with_matmul()  # the quantizer knows only MatMul
        quantizer = MatMulNBitsQuantizer(
            model.model,
            bits=8,
            block_size=_BLOCK,
            is_symmetric=True,
            accuracy_level=_INT8_ARITHMETIC,
            nodes_to_exclude=_excluded(source, self.context.kept),
        )
        quantizer.process()
        save_proto(quantizer.model.model, target)
        require_quantized(source, target)


def _excluded(source: Path, kept: KeptFloat) -> list[str]:
    pinned = kept.among(source)
    former_gemms = (f"{name}_MatMul" for name in pinned)  # as the quantizers rename them
    return [*products_with_a_vector(source), *pinned, *former_gemms]
