"""Layers' names: what users pin them by, and what results are grouped by."""

import ast
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import onnx_ir as ir

from onnxsmith.model.graph_files import read_nodes

_LAYER_OPS = ("Conv", "ConvTranspose", "MatMul", "Gemm", "LSTM")
_SCOPES = "pkg.torch.onnx.name_scopes"  # the modules that a node lies in, and then its own name


@dataclass(frozen=True)
class KeptFloat:
    patterns: tuple[str, ...] = ()  # the user's: any part of a name, with * and ?
    names: tuple[str, ...] = ()  # the search's

    def __contains__(self, name: str) -> bool:
        patterns = (f"*{pattern.replace('[', '[[]')}*" for pattern in self.patterns)
        return name in self.names or any(fnmatchcase(name, pattern) for pattern in patterns)

    def among(self, graph: Path) -> list[str]:
        return [name for name in layer_names(graph) if name in self]


def layer_names(graph: Path) -> list[str]:
    return [node.name or "" for node in read_nodes(graph) if _is_layer(node)]


def _is_layer(node: ir.Node) -> bool:
    """An embedding table is one too."""
    if node.op_type == "Gather" and (table := node.inputs[0]) and table.is_initializer():
        return (
            table.dtype == ir.DataType.FLOAT and table.shape is not None and len(table.shape) == 2
        )
    return node.op_type in _LAYER_OPS


def name_layers(model: ir.Model) -> None:
    """PyTorch's exporter numbers them, and notes their module aside; other tools name none."""
    for node in model.graph.all_nodes():
        if not _is_layer(node):
            continue
        with suppress(ValueError, SyntaxError, TypeError, LookupError):
            if module := ast.literal_eval(node.metadata_props[_SCOPES])[-2]:
                node.name = f"{module}/{node.op_type}"
        node.name = node.name or node.outputs[0].name
