"""All that the samples decide, worked out once. Any mix of INT8 and float is written from it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxsmith.data.samples import Samples
from onnxsmith.host import this_host
from onnxsmith.model.packing import pack, unpack
from onnxsmith.model.signature import Array
from onnxsmith.passes.editing import Editor
from onnxsmith.passes.int8.activations import Activations, measure_activations
from onnxsmith.passes.int8.parameters import QuantizationParameters, choose_parameters
from onnxsmith.passes.int8.regions import Region, Tensor, find_regions
from onnxsmith.passes.int8.rounding import round_together
from onnxsmith.passes.layers import Layer
from onnxsmith.passes.naming import KeptFloat
from onnxsmith.passes.threads import numpy_threads

_EIGHT_BITS, _SEVEN_BITS = 127, 63
_MOST_BIAS_STEPS = 2**30  # which leaves as much for the products
_SMALL_VALUE = 100  # two products of such a value and any weights fit into 16 bits


class Rounded(NamedTuple):
    quantized: Array
    scales: Array  # for each output channel
    bias: Array


@dataclass(frozen=True)
class RegionPlan:
    qparams: QuantizationParameters
    rounded: dict[str, Rounded]  # by layer
    addend_reaches: dict[str, float]
    multiplications: float  # in a call
    is_symmetric: bool  # for a GPU: no zero points, and scales that FP16 holds
    is_one_pixel: bool  # it convolves an image that has been pooled to that

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(self.rounded)

    @property
    def weights(self) -> int:
        return sum(each.quantized.size for each in self.rounded.values())


Plan = dict[str, RegionPlan]  # by the region's name, in the order in which they run


def make_plan(
    model: ir.Model, calibration: Samples, kept: KeptFloat, symmetric: bool = False
) -> Plan:
    regions = find_regions(editor := Editor(model, calibration), kept)
    seen = measure_activations(editor.unedited, regions, calibration) if regions else {}
    usable = [each for each in regions if all(tensor in seen for tensor in each.rounded_tensors)]
    with numpy_threads() as threads:
        plans = threads.map(lambda region: _plan_region(region, seen, symmetric), usable)
        return {region.name: plan for region, plan in zip(usable, plans, strict=True)}


def write_plan(
    source: Path, target: Path, calibration: Samples, kept: KeptFloat, symmetric: bool = False
) -> None:
    target.write_bytes(pack(make_plan(ir.load(source), calibration, kept, symmetric)))


def read_plan(path: Path) -> Plan:
    return unpack(path.read_bytes(), Plan)


def _plan_region(region: Region, seen: dict[Tensor, Activations], symmetric: bool) -> RegionPlan:
    inputs = seen[region.tensor(region.input)]
    qparams, largest = choose_parameters(region, inputs, _EIGHT_BITS, symmetric), _EIGHT_BITS
    if (
        not symmetric
        and this_host().int8_saturates
        and not _has_small_values(region, qparams, inputs)
    ):
        qparams, largest = choose_parameters(region, inputs, _SEVEN_BITS), _SEVEN_BITS
    addends = {
        layer.name: seen[region.tensor(layer.output)]
        for layer in region.layers
        if layer.output in region.addends
    }
    reaches = {name: float(np.abs([each.lows, each.highs]).max()) for name, each in addends.items()}
    rounded = {
        layer.name: _rounded(layer, qparams, inputs, largest, symmetric) for layer in region.layers
    }
    strides = (math.prod(layer.geometry.get("strides", ())) for layer in region.layers)
    products = sum(each.weights.size / by for each, by in zip(region.layers, strides, strict=True))
    is_one_pixel = region.is_convolution and inputs.is_one_pixel
    return RegionPlan(qparams, rounded, reaches, inputs.rows * products, symmetric, is_one_pixel)


def _rounded(
    layer: Layer,
    qparams: QuantizationParameters,
    inputs: Activations,
    largest: int,
    fp16_scales: bool,
) -> Rounded:
    """With a bias that keeps each output channel's mean as it was."""
    weights, covariance = layer.weights, inputs.covariance if layer.groups == 1 else None
    if (smoothing := qparams.smoothing) is not None:
        weights = weights * layer.along_inputs(smoothing)
        covariance = None if covariance is None else covariance / np.outer(smoothing, smoothing)
    # Engines add the bias to 32-bit sums. In a dead channel's tiny steps it would overflow them.
    least_scales = np.abs(layer.bias, dtype=float) / (qparams.scale * _MOST_BIAS_STEPS)
    quantized, scales = round_together(weights, largest, covariance, fp16_scales, least_scales)
    wanted = layer.response(layer.weights, inputs.mean.astype(np.float32))
    got = layer.response(quantized, qparams.scaled(inputs.mean).astype(np.float32)) * scales
    return Rounded(quantized, scales, (layer.bias + wanted - got).astype(np.float32))


def _has_small_values(region: Region, qparams: QuantizationParameters, inputs: Activations) -> bool:
    """Without VNNI, large activations overflow 8-bit weights. Behind a ReLU nearly all are small,
    and there the eighth bit is worth more than the rare overflow costs."""
    usual = (
        qparams.scaled(inputs.mean + 2 * np.sqrt(inputs.variance)) / qparams.scale
        + qparams.zero_point
    )
    return region.is_convolution and bool(usual.mean() < _SMALL_VALUE)
