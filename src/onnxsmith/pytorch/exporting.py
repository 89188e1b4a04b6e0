"""Write a PyTorch model as an ONNX file that has given its answers."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from onnxsmith.errors import OnnxsmithError, one_line
from onnxsmith.model.embedded import KEY_PREFIX
from onnxsmith.model.graph_files import save_model
from onnxsmith.model.signature import Signature
from onnxsmith.passes.cleanup import clean_model
from onnxsmith.pytorch.checking import check_export
from onnxsmith.pytorch.records import Exported
from onnxsmith.pytorch.torch_model import BATCH, Axes, TorchModel
from onnxsmith.pytorch.tracing import Tracer, symbolic_len, tracers


def export_checked(model: TorchModel, target: Path) -> Exported:
    signature = model.signature()
    failures = []
    for tracer in tracers(model):
        try:
            axes = _write(model, signature, tracer, target)
            checked = check_export(replace(model, axes=axes), target)
        except OnnxsmithError as error:
            failures.append(error)
            continue
        notes = (
            *model.warnings,
            *model.library.warnings,
            *_fixed_axes(model, axes),
            *checked.warnings,
        )
        return Exported(checked.checks, notes, checked.library)
    raise OnnxsmithError(f"{model.name}: {failures[0]}") from failures[0]


def _fixed_axes(model: TorchModel, free: Axes) -> Iterator[str]:
    if model.program and not any(BATCH in own.values() for own in free.values()):
        yield "The .pt2 file fixes the batch size. To free it, save it with dynamic_shapes."
    lost = [
        f"{axis.name!r} of {spec!r} at {axis.size}"
        for (spec, at), axis in model.axis_places().items()
        if at not in free[spec]
    ]
    if lost:
        yield (
            f"Tracing fixes the axis {', '.join(lost)}: the export takes no other size. If other "
            "axes are the free ones, name them with --axes."
        )


def _write(model: TorchModel, signature: Signature, tracer: Tracer, target: Path) -> Axes:
    """Returns the axes that stayed free."""
    try:
        with _quietly(), model.evaluating(), symbolic_len(model.module):
            graph = tracer(model, signature)
            clean_model(graph)
    except Exception as error:  # tracing runs the user's code
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = f"{type(cause).__name__}: {one_line(cause)}"
        raise OnnxsmithError(f"PyTorch cannot export it ({reason}).") from error
    for node in graph.graph.all_nodes():
        # Stack traces hold the paths of the machine that exported it.
        node.metadata_props.pop("pkg.torch.onnx.stack_trace", None)
    graph.metadata_props.update(
        {KEY_PREFIX + name: text for name, text in model.library.files.items()}
    )
    axes = _name_axes(graph.graph, model)
    save_model(graph, target)
    return axes


def _name_axes(graph: ir.Graph, model: TorchModel) -> Axes:
    """Replace the tracer's symbols by names. Returns the axes that have one."""
    names: dict[str, str] = {}
    free: Axes = {name: {} for name in model.axes}
    shapes = {value.name: value.shape for value in graph.inputs}
    for (spec, at), axis in model.axis_places().items():
        if (shape := shapes.get(spec)) and not (size := str(shape[at])).isdigit():
            # Two sequences need not be of one length.
            first = next(each for each in model.free_axes if each.name == axis.name)
            names.setdefault(size, axis.name if axis == first else f"{spec}_{axis.name}")
            free[spec][at] = axis.name
    for value in (*graph.inputs, *(value for node in graph.all_nodes() for value in node.outputs)):
        if value.shape is not None:
            sizes = (int(str(size)) if str(size).isdigit() else size for size in value.shape)
            value.shape = ir.Shape([names.get(str(size), size) for size in sizes])
    return free


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter logs much that a user cannot act on."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
