"""Run a graph to see inside it. Shape inference gives up on most exported graphs; this cannot."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxsmith.data.samples import Samples
from onnxsmith.host import usable_cores
from onnxsmith.kernels.library import register_if_available
from onnxsmith.model.signature import Feed

Shape = tuple[int, ...]

_FEEDS_LOOKED_AT = 8
_FATAL_ONLY = 4
_SMALL_BYTES = 1024
_WEIGHT_TYPES = {ir.DataType[name] for name in ("FLOAT", "FLOAT16", "DOUBLE", "INT8", "UINT8")}


def open_session(graph: Path | bytes, optimized: bool = True, options: Any = None) -> Any:
    import onnxruntime as ort

    options = options or ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = usable_cores()
    # NumPy runs between its calls, and other builds beside it.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    register_if_available(options)
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # In the file's order, so that a tensor is freed as soon as its watcher has seen it.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        options.add_session_config_entry("session.disable_prepacking", "1")  # it runs few times
    return ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


class Snapshot:
    """A model as it is now, to be run however it is edited later. Its weights are not copied."""

    def __init__(self, model: ir.Model) -> None:
        self._inputs = {value.name for value in model.graph.inputs if not value.is_initializer()}
        self._weights: dict[str, ir.TensorProtocol] = {}
        for graph in model.graphs():
            for name, value in graph.initializers.items():
                if (tensor := value.const_value) is None:
                    continue
                if graph is model.graph and value.uses() and _is_handed_over(tensor):
                    self._weights[name], shape = tensor, ir.Shape(tensor.shape.numpy())
                    value.const_value = ir.ExternalTensor(
                        "in-memory", 0, tensor.nbytes, tensor.dtype, shape=shape, name=name
                    )
                elif isinstance(tensor, ir.ExternalTensor):
                    [value.const_value] = ir.external_data.convert_tensors_from_external([tensor])
        try:
            self._structure = ir.to_proto(model).SerializeToString()
        finally:
            for name, tensor in self._weights.items():
                model.graph.initializers[name].const_value = tensor

    def session(
        self,
        choose: Callable[[onnx.GraphProto], Iterable[str]] = lambda _: (),
        optimized: bool = True,
    ) -> Any:
        """`choose` names further tensors to return, and may add the nodes that make them."""
        import onnxruntime as ort

        model = onnx.ModelProto.FromString(self._structure)
        returned = {output.name for output in model.graph.output}
        for name in list(choose(model.graph)):
            if name not in returned:
                model.graph.output.add(name=name)
        arrays = (np.ascontiguousarray(tensor.numpy()) for tensor in self._weights.values())
        values, options = list(map(ort.OrtValue.ortvalue_from_numpy, arrays)), ort.SessionOptions()
        if values:
            options.add_external_initializers(list(self._weights), values)
        session = open_session(model.SerializeToString(), optimized, options)
        session.weights = values  # it may go on reading them
        return session

    def tensors(self, names: set[str], feeds: Iterable[Feed]) -> Iterator[Feed]:
        """Each feed, with the values that these tensors take on it."""
        inside = sorted(names - self._inputs)
        session = self.session(lambda _: inside) if inside else None
        for feed in feeds:
            yield feed | dict(
                zip(inside, session.run(inside, feed) if session else (), strict=True)
            )


def _is_handed_over(tensor: ir.TensorProtocol) -> bool:
    """Shapes and axes must be in the graph itself, where shape inference reads them."""
    return tensor.nbytes > _SMALL_BYTES and tensor.dtype in _WEIGHT_TYPES


def trace_shapes(source: Snapshot, samples: Samples) -> list[dict[str, Shape]]:
    """Each tensor's shape on a sample, and then with each dynamic axis at another size.

    The first has two rows if the model takes them, so that no batch axis passes for a broadcast.
    """
    watched: dict[str, str] = {}

    def add_shape_nodes(graph: onnx.GraphProto) -> Iterable[str]:
        made = [name for node in graph.node if _makes_tensors(node) for name in node.output]
        for name in filter(None, made):
            watched[name] = f"{name}/traced shape"
            graph.node.append(onnx.helper.make_node("Shape", [name], [watched[name]]))
        return watched.values()

    session = source.session(add_shape_nodes, optimized=False)

    def trace(feed: Feed) -> dict[str, Shape]:
        shapes = session.run(list(watched.values()), feed)
        found = {name: tuple(shape.tolist()) for name, shape in zip(watched, shapes, strict=True)}
        return found | {name: array.shape for name, array in feed.items()}

    def first_taken(*feeds: Feed) -> tuple[Feed, dict[str, Shape]] | None:
        for feed in feeds:
            with suppress(Exception):  # the engine's own types: it does not take that size
                return feed, trace(feed)
        return None

    feeds = samples.head(_FEEDS_LOOKED_AT).feeds()
    feed = max(feeds, key=lambda feed: sum(array.size for array in feed.values()))
    is_one_row = all(array.shape[:1] == (1,) for array in feed.values())
    rows = {(name, 0) for name in feed}
    feed, first = (is_one_row and first_taken(_scaled(feed, rows, 2))) or (feed, trace(feed))
    others = (
        first_taken(_scaled(feed, axes, 2), _scaled(feed, axes, 0.5))
        for axes in _dynamic_axes(session)
    )
    return [first, *(found[1] for found in others if found)]


def _dynamic_axes(session: Any) -> set[frozenset[tuple[str, int]]]:
    """Those that may have to change together: by their name, and by their position."""
    groups = defaultdict(set)
    for spec in session.get_inputs():
        for axis, size in enumerate(spec.shape):
            for key in () if isinstance(size, int) else {size or axis, axis}:
                groups[key].add((spec.name, axis))
    return set(map(frozenset, groups.values()))


def _scaled(feed: Feed, axes: Iterable[tuple[str, int]], factor: float) -> Feed:
    scaled = dict(feed)
    for name, axis in axes:
        if size := scaled[name].shape[axis]:
            scaled[name] = scaled[name].take(range(math.ceil(factor * size)), axis, mode="wrap")
    return scaled


def _makes_tensors(node: onnx.NodeProto) -> bool:
    is_container = "Sequence" in node.op_type or node.op_type in ("Optional", "If", "Loop", "Scan")
    return not is_container or node.op_type in ("SequenceAt", "ConcatFromSequence")
