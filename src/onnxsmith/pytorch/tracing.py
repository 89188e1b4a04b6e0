"""From a PyTorch model to an ONNX graph, by PyTorch's exporter or by that of transformers."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import onnx_ir as ir
import torch

from onnxsmith.model.signature import Signature
from onnxsmith.pytorch.torch_model import Flat, FreeAxis, TorchModel

Tracer = Callable[[TorchModel, Signature], ir.Model]
_NOT_MODEL_CODE = ("builtins", "onnxsmith", "torch")
_LONGEST_EDGE = 4096  # attention over more would exhaust the memory


def tracers(model: TorchModel) -> list[Tracer]:
    """PyTorch's gives the plainer graph. That of transformers has patches for its harder models."""
    return [_by_pytorch, *[_by_transformers] * hasattr(model.module.model, "main_input_name")]


@contextmanager
def symbolic_len(module: Any) -> Iterator[None]:
    """Python's `len` must return a plain number, so `len(batch)` would bake the batch size in."""

    def length(value: Any) -> Any:
        return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else len(value)

    names = {kind.__module__ for part in module.modules() for kind in type(part).__mro__}
    homes = (sys.modules.get(name) for name in names if name.split(".")[0] not in _NOT_MODEL_CODE)
    patched = [vars(home) for home in homes if home and "len" not in vars(home)]
    for home in patched:
        home["len"] = length
    try:
        yield
    finally:
        for home in patched:
            del home["len"]


def _example(model: TorchModel) -> tuple[Any, ...]:
    """PyTorch takes a size of 1 for a constant. A model that takes no other is traced as it is."""
    feed = model.example
    with suppress(Exception):
        larger = model.resized({axis: max(2, axis.size) for axis in model.free_axes})
        model.run(None, larger)
        feed = larger
    return model.tensors(feed)


def _free_sizes(model: TorchModel) -> dict[str, dict[int, Any]]:
    return {name: dict.fromkeys(model.axes[name], torch.export.Dim.AUTO) for name in model.example}


def _by_pytorch(model: TorchModel, signature: Signature) -> ir.Model:
    program = model.program or torch.export.export(
        model.module,
        _example(model),
        dynamic_shapes=(tuple(_free_sizes(model).values()),),
        strict=False,
    )
    model.edges = list(_edges(model, program))
    exported = torch.onnx.export(
        program,
        input_names=[spec.name for spec in signature.inputs],
        output_names=[spec.name for spec in signature.outputs],
        optimize=False,  # its optimizer would drop small epsilons; see `passes.cleanup`
        verbose=False,
    )
    graph: ir.Model = exported.model
    return graph


def _edges(model: TorchModel, program: Any) -> Iterator[tuple[FreeAxis, int]]:
    """A branch on a size narrows its range without a word, and ONNX cannot declare a range."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    given = (values.get(name) for name in program.graph_signature.user_inputs)
    for spec, tensor in zip(model.example, filter(torch.is_tensor, given), strict=True):
        for axis, name in model.axes[spec].items():
            size = tensor.shape[axis]
            if not isinstance(size, int) and size.node.expr in program.range_constraints:
                bounds = program.range_constraints[size.node.expr]
                free = FreeAxis(name, model.example[spec].shape[axis])
                if bounds.lower > 2:
                    yield free, int(bounds.lower) - 1
                if bounds.upper <= _LONGEST_EDGE:
                    yield free, int(bounds.upper) + 1


class _ByName(torch.nn.Module):  # type: ignore[misc]
    """The form that transformers' exporter expects of a model."""

    def __init__(self, flat: Flat) -> None:
        super().__init__()
        self.flat = flat
        self.config = flat.model.config

    def forward(self, **inputs: Any) -> dict[str, Any]:
        return self.flat.named_outputs(*(inputs[name] for name in self.flat.input_names))


def _by_transformers(model: TorchModel, signature: Signature) -> ir.Model:
    from transformers.exporters import OnnxConfig, OnnxExporter

    config = OnnxConfig(dynamic=True, dynamic_shapes=_free_sizes(model), optimize=False)
    inputs = dict(zip(model.example, _example(model), strict=True))
    graph: ir.Model = OnnxExporter().export(_ByName(model.module), inputs, config).program
    return graph
