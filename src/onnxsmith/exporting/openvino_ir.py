"""Write a graph as OpenVINO's IR."""

from pathlib import Path

import openvino as ov
from msgspec.structs import replace

from onnxsmith.engines.base import engine_errors, require_numbers
from onnxsmith.engines.open_vino import attends_over_any_length
from onnxsmith.model.graph_files import declared_signature
from onnxsmith.model.signature import Signature, tensor_type


@engine_errors
def write_ir(graph: Path, target: Path) -> Signature:
    """Returns its inputs and outputs as OpenVINO has worked them out."""
    require_numbers(declared := declared_signature(graph))
    model = ov.Core().read_model(graph)
    if attends_over_any_length(model):  # so that the one call which spoils later ones is refused
        model.reshape({at: _from_two(each.partial_shape) for at, each in enumerate(model.inputs)})
    ov.save_model(model, target, compress_to_fp16=False)
    inputs, outputs = (
        tuple(
            replace(
                spec,
                type=tensor_type(port.element_type.to_dtype()),
                shape=[n.get_length() if n.is_static else None for n in port.partial_shape],
            )
            for spec in specs
            for port in [each for each in ports if spec.name in each.names][:1]
        )
        for specs, ports in ((declared.inputs, model.inputs), (declared.outputs, model.outputs))
    )
    return Signature(inputs, outputs)


def _from_two(shape: ov.PartialShape) -> ov.PartialShape:
    sizes = (ov.Dimension(2, -1) if at and n.is_dynamic else n for at, n in enumerate(shape))
    return ov.PartialShape(list(sizes))
