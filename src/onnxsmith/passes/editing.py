"""Change a graph, knowing the shape that each of its tensors takes on a real sample."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as ir_passes

from onnxsmith.data.samples import NO_SAMPLES, Samples
from onnxsmith.model.signature import Array
from onnxsmith.passes.tracing import Shape, Snapshot, trace_shapes

Operand = ir.Value | Array | np.generic | None
Found = TypeVar("Found")
RUNTIME_DOMAIN = "com.microsoft"
_log = logging.getLogger("onnxsmith.passes")


class Editor:
    """New nodes go to the end of the graph; `finish` sorts it, and removes what nothing reads."""

    def __init__(self, model: ir.Model, samples: Samples = NO_SAMPLES) -> None:
        self.model = model
        self.unedited = Snapshot(model)
        self.graph = self.model.graph
        self.is_changed = False
        self._samples = samples
        self._trace = 0  # the one that `shape` reads
        self._traced_as: dict[ir.Value, str] = {}  # a new tensor has the shape of what it replaced
        self._names = {node.name for node in self.graph.all_nodes()}
        self._names |= {value.name for node in self.graph.all_nodes() for value in node.outputs}
        for graph in model.graphs():
            self._names |= {*graph.initializers, *(value.name for value in graph.inputs)}
        named = set()
        for node in self.graph:  # layers are told apart by name
            if not node.name or node.name in named:
                node.name = self.new_name(node.op_type)
            named.add(node.name)

    @property
    def opset(self) -> int:
        return self.model.opset_imports.get("", 0)

    def nodes(self, *op_types: str) -> Iterator[ir.Node]:
        """Those of the current graph that are there now, and still in use when their turn comes."""
        for node in list(self.graph):
            if node.graph is self.graph and is_op(node, *op_types):
                yield node

    @contextmanager
    def inside(self, graph: ir.Graph) -> Iterator[None]:
        """Work on a branch or a loop's body. Weights go to the main graph, which all can read."""
        outer, self.graph = self.graph, graph
        try:
            yield
        finally:
            self.graph = outer

    def branch(self, compute: Callable[[], Sequence[ir.Value]]) -> ir.Graph:
        """For an If: the nodes that `compute` adds, and the float tensors that it returns."""
        graph = ir.Graph([], [], nodes=[], name=self.new_name("branch"))
        with self.inside(graph):
            graph.outputs.extend(self.add("Identity", result) for result in compute())
        for output in graph.outputs:
            output.dtype = ir.DataType.FLOAT
        return graph

    def add_switches(self, count: int) -> ir.Value:
        """A further input, of booleans."""
        self.graph.inputs.append(
            value := ir.val(self.new_name("switches"), ir.DataType.BOOL, [count])
        )
        return value

    def shape(self, value: ir.Value | None) -> Shape | None:
        if value is not None and value.const_value is not None:
            return tuple(value.const_value.shape.numpy())
        if value is None:
            return None
        trace = self._traces[self._trace]
        return trace.get(value.name or "", trace.get(self._traced_as.get(value, "")))

    def rank(self, value: ir.Value | None) -> int:
        """0 where it is unknown."""
        return len(self.shape(value) or ())

    def shapes(self, value: ir.Value | None) -> list[Shape | None]:
        """On the sample, and then at other input sizes."""
        return self.at_each_size(lambda: self.shape(value))

    def at_each_size(self, look: Callable[[], Found]) -> list[Found]:
        """What `look` finds with the sample's shapes, and then with those at other input sizes.

        A pattern that holds at only some of them is a coincidence, such as one window that is as
        long as the sample.
        """
        found, earlier = [], self._trace
        try:
            for number in range(len(self._traces)):
                self._trace = number
                found.append(look())
        finally:
            self._trace = earlier
        return found

    def have_one_shape(self, first: ir.Value, second: ir.Value) -> bool:
        return None not in (shapes := self.shapes(first)) and shapes == self.shapes(second)

    def output_shapes_now(self) -> list[Shape | None] | None:
        """Of the graph as it has been edited. None if it does not run."""
        self.finish()
        try:
            shapes = trace_shapes(Snapshot(self.model), self._samples)[0]
        except Exception:  # the engine's own types
            return None
        return [shapes.get(value.name or "") for value in self.graph.outputs]

    def give_up(self, reason: str) -> None:
        """After edits that have not worked out. The model is of no more use, and not written."""
        no_match(self.graph, reason)
        self.is_changed = False

    @cached_property
    def _traces(self) -> list[dict[str, Shape]]:
        return trace_shapes(self.unedited, self._samples)

    def add_successor(
        self, old: ir.Node, op_type: str, *inputs: Operand, **attributes: Any
    ) -> ir.Value:
        """Users pin layers by name and read results by module, so the first inherits its name."""
        node = self.add_node(op_type, inputs, attributes, old.name or "", len(old.outputs))
        if not old.meta.get("has successor"):
            node.name, old.meta["has successor"] = old.name, True
        return node.outputs[0]

    def add(self, op_type: str, *inputs: Operand, name: str = "", **attributes: Any) -> ir.Value:
        return self.add_node(op_type, inputs, attributes, name).outputs[0]

    def add_node(
        self,
        op_type: str,
        inputs: Sequence[Operand],
        attributes: dict[str, Any],
        name: str = "",
        outputs: int = 1,
    ) -> ir.Node:
        """An operator outside the standard is written DOMAIN::NAME."""
        domain, _, op_type = op_type.rpartition("::")
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        operands = [self.operand(each) for each in inputs]
        name = self.new_name(name or op_type)
        node = ir.node(op_type, operands, attributes, domain=domain, num_outputs=outputs, name=name)
        for value in node.outputs:
            value.name = self.new_name(f"{name}/output")
        self.graph.append(node)
        self.is_changed = True
        return node

    def operand(self, operand: Operand) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        tensor = ir.tensor(np.asarray(operand, order="C"), name=self.new_name("constant"))
        value = ir.val(tensor.name, tensor.dtype, np.shape(operand), const_value=tensor)
        self.model.graph.register_initializer(value)
        return value

    def new_name(self, wanted: str) -> str:
        name = wanted
        while name in self._names:
            name = f"{wanted}.{len(self._names)}" if name == wanted else f"{name}_"
        self._names.add(name)
        return name

    def set_input(self, node: ir.Node, position: int, operand: Operand) -> None:
        earlier = node.inputs[position] if position < len(node.inputs) else None
        node.resize_inputs(max(len(node.inputs), position + 1))
        node.replace_input_with(position, self.operand(operand))
        self.is_changed = True
        self._drop_unused(earlier)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Whatever read `old` reads `new`, which must not be computed from it."""
        if old.is_graph_output():
            _hand_over_name(old, new := self.add("Identity", new))
        self._traced_as.setdefault(new, self._traced_as.get(old, old.name or ""))
        ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)
        self.is_changed = True
        self._drop_unused(old)

    def substitute(self, old: ir.Value, new: ir.Value) -> None:
        """As `replace`, but `new` takes the name, by which `compare` pairs two graphs' tensors."""
        _hand_over_name(old, new)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        self._drop_unused(old)

    def insert_after(self, old: ir.Value, make: Callable[[ir.Value], ir.Value]) -> ir.Value:
        """Whatever read the values of `old` reads what `make` computes from it, in its shape."""
        readers = [use for use in old.uses() if not is_op(use.node, "Shape", "Size")]
        new = make(old)
        for reader, position in readers:
            reader.replace_input_with(position, new)
        for position in [at for at, each in enumerate(self.graph.outputs) if each is old]:
            self.graph.outputs[position] = new
        if new.is_graph_output():
            _hand_over_name(old, new)
        return new

    def _drop_unused(self, start: ir.Value | None) -> None:
        """At once, since a dead reader would hide that a tensor has only one."""
        waiting = [start]
        while waiting:
            node = producer(waiting.pop())
            if node is None or node.graph is not self.graph:
                continue
            if not any(value.uses() or value.is_graph_output() for value in node.outputs):
                waiting += node.inputs
                self.graph.remove(node, safe=True)

    def finish(self, keep_shapes: bool = False) -> ir.passes.PassResult:
        if not self.is_changed:
            return ir.passes.PassResult(self.model, modified=False)
        for node in () if keep_shapes else self.graph:
            for value in node.outputs:
                if not value.is_graph_output():
                    value.shape = None  # a rewrite may have changed it
        self.graph.sort()
        ir_passes.RemoveUnusedNodesPass()(self.model)
        return ir.passes.PassResult(self.model, modified=True)

    def renewed(self) -> "Editor":
        """One that knows the shapes of the graph as it is now. Tracing them again takes time."""
        return Editor(self.model, self._samples) if self.finish().modified else self


def _hand_over_name(old: ir.Value, new: ir.Value) -> None:
    new.name, old.name = old.name, new.name
    new.type, new.shape = old.type, old.shape


def no_match(where: ir.Node | ir.Value | ir.Graph, reason: str) -> Found | None:
    """Log why a pattern is left alone. Returns None, for the matcher to return."""
    _log.debug("%s is left as it is: %s", where.name, reason)
    return None


def is_op(node: ir.Node, *op_types: str) -> bool:
    return node.op_type in op_types and node.domain == ""


def producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return node if node is not None and (not op_types or is_op(node, *op_types)) else None


def sole_reader(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The one node that reads it, once, in the same graph."""
    uses = list(value.uses())
    if len(uses) != 1 or value.is_graph_output() or uses[0].node.graph is not value.graph:
        return None
    return uses[0].node if not op_types or is_op(uses[0].node, *op_types) else None


def data_readers(value: ir.Value) -> list[ir.Node]:
    """Those that read more than its shape."""
    return [node for node in value.consumers() if not is_op(node, "Shape")]


def reachable(
    starts: Iterable[Found], neighbours: Callable[[Found], Iterable[Found]]
) -> set[Found]:
    """The starts, and all that lies any number of steps from them."""
    waiting = list(found := set(starts))
    while waiting:
        waiting += (new := set(neighbours(waiting.pop())) - found)
        found |= new
    return found


def operands_behind(value: ir.Value) -> list[ir.Value]:
    """Those whose values, and not just their shape, it is computed from."""
    node = value.producer()
    return [] if node is None or is_op(node, "Shape") else list(filter(None, node.inputs))


def nodes_between(start: ir.Value, end: ir.Value) -> set[ir.Node]:
    """Those that `end` needs, and that are computed from the values of `start`."""

    def made_by(*values: ir.Value | None) -> set[ir.Node]:
        return {node for each in values if each and each is not start and (node := each.producer())}

    makers = reachable(made_by(end), lambda node: made_by(*node.inputs))

    def readers(*values: ir.Value) -> set[ir.Node]:
        return {node for value in values for node in data_readers(value) if node in makers}

    return reachable(readers(start), lambda node: readers(*node.outputs))


def operand(node: ir.Node, position: int) -> ir.Value:
    """An input that the operator must have."""
    value = node.inputs[position]
    assert value is not None
    return value


def constant(value: ir.Value | None) -> Array | None:
    if value is None or value.is_graph_input():
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def scalar(value: ir.Value | None) -> float | None:
    array = constant(value)
    return float(array.item()) if array is not None and array.size == 1 else None


def other_operand(node: ir.Node, known: ir.Value) -> ir.Value:
    return operand(node, 1 if node.inputs[0] is known else 0)


def with_scalar(node: ir.Node) -> tuple[ir.Value, float] | None:
    """Of an Add or a Mul with one constant number: the other operand, and that number."""
    for side in (0, 1):
        if (number := scalar(node.inputs[side])) is not None:
            return operand(node, 1 - side), number
    return None


def integers(*values: int) -> Array:
    return np.array(values, np.int64)
