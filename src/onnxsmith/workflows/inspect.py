"""`inspect`: what a model or a bundle is, without loading its weights."""

import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.bundle.summary import Bundle
from onnxsmith.data.generated import guessed_shapes
from onnxsmith.diagnosis.operations import at_shapes, count_operations
from onnxsmith.diagnosis.traps import find_traps
from onnxsmith.diagnosis.weightless import all_graphs, all_nodes, constant_tensors, weightless
from onnxsmith.documents import as_document
from onnxsmith.engines.catalogue import ENGINES, is_installed
from onnxsmith.engines.loading import read_signature
from onnxsmith.errors import InputError
from onnxsmith.execution.clock import Clock
from onnxsmith.execution.executor import Executor, open_executor
from onnxsmith.execution.worker import WorkerError
from onnxsmith.model.graph_files import (
    GRAPH_NAME,
    read_structure,
    signature_of,
    structural_fault,
    weight_files,
)
from onnxsmith.model.locate import Checkpoint, ModelFiles, is_language_model
from onnxsmith.model.signature import Signature
from onnxsmith.progress import current_progress
from onnxsmith.pytorch.records import ExportOptions
from onnxsmith.workflows.export import find_model_or_bundle, model_name
from onnxsmith.workflows.options import PathLike

_SECONDS = 600


def inspect(model: PathLike | onnx.ModelProto) -> dict[str, Any]:
    """Plain data: the document that `onnxsmith inspect --json` prints."""
    with open_executor(Clock(_SECONDS), current_progress()) as executor:
        found = find_model_or_bundle(model, ExportOptions(), executor)
        if isinstance(found, Path):
            return _bundle(found)
        if isinstance(found, Checkpoint) and is_language_model(found.path):
            raise InputError(f"{found.origin}: is a language model in PyTorch. Run `optimize`.")
        if not isinstance(found, ModelFiles):
            raise InputError(f"{model_name(found)}: is not ONNX yet. Run `onnxsmith export` first.")
        return as_document(_model(found, executor))


def _bundle(folder: Path) -> dict[str, Any]:
    manifest = read_manifest(folder)
    damaged = [
        name
        for name, record in manifest.files.items()
        if not (folder / name).is_file() or (folder / name).stat().st_size != record.size
    ]
    more = {
        "created": manifest.created,
        "inputs": manifest.signature.inputs,
        "outputs": manifest.signature.outputs,
        "variants": manifest.variants,
        "valid": not damaged,
        "fault": f"{damaged[0]} is missing or has the wrong size" if damaged else None,
    }
    return {"kind": "bundle", **Bundle(folder).summary(), **as_document(more)}


def _model(files: ModelFiles, executor: Executor) -> dict[str, Any]:
    skeleton = read_structure(files.graph)
    operators = Counter(
        node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        for node in all_nodes(skeleton)
    )
    bare = executor.new_folder() / GRAPH_NAME
    bare.write_bytes(weightless(skeleton).SerializeToString())
    signature = signature_of(skeleton)
    size, fault = files.graph.stat().st_size, None
    try:
        size += sum(path.stat().st_size for path in weight_files(files.graph).values())
    except InputError as error:
        fault = str(error)
    executor.progress.working_on("Checking the graph")
    operations, warnings = None, []
    try:
        with executor.brief_worker() as worker:
            fault = fault or worker.call(_SECONDS, structural_fault, bare)
            warnings = worker.call(_SECONDS, _traps, files.graph, signature)
            operations = worker.call(_SECONDS, _operations, bare, signature)
    except WorkerError as error:
        warnings.append(f"Its shapes cannot be followed: {error}")
    tensors = [t for graph in all_graphs(skeleton.graph) for t in constant_tensors(graph).values()]
    return {
        "kind": "model",
        "model": files.origin,
        "size": size,
        "producer": f"{skeleton.producer_name} {skeleton.producer_version}".strip(),
        "ir_version": skeleton.ir_version,
        "opsets": {entry.domain or "ai.onnx": entry.version for entry in skeleton.opset_import},
        "inputs": signature.inputs,
        "outputs": signature.outputs,
        "operators": dict(operators.most_common()),
        "parameters": sum(math.prod(tensor.dims) for tensor in tensors if _is_weight(tensor)),
        "operations": operations,
        "valid": fault is None,
        "fault": fault,
        "engines": [
            _engine(name, bare, list(operators), executor)
            for name in filter(is_installed, ENGINES)
            if not ENGINES[name].is_decoder
        ],
        "warnings": warnings,
    }


def _is_weight(tensor: onnx.TensorProto) -> bool:
    """Not a scalar such as an epsilon, nor a list of sizes or indices."""
    return bool(tensor.dims) and tensor.data_type not in (ir.DataType.INT64, ir.DataType.BOOL)


def _traps(graph: Path, signature: Signature) -> list[str]:
    return list(find_traps(read_structure(graph), signature))


def _operations(bare: Path, signature: Signature) -> dict[str, Any]:
    shapes = guessed_shapes(signature)
    count, is_whole = count_operations(at_shapes(onnx.load(bare), shapes))
    return {"count": count, "complete": is_whole, "shapes": shapes}


def _engine(name: str, bare: Path, operators: list[str], executor: Executor) -> dict[str, Any]:
    executor.progress.working_on(f"Asking {name}")
    try:
        with executor.brief_worker() as worker:
            worker.call(_SECONDS, read_signature, name, bare)
    except WorkerError as error:
        problem = str(error).replace(str(bare), "the model")
        words = set(re.findall(r"\w+", problem))
        named = [operator for operator in operators if operator.rpartition(".")[2] in words]
        return {"name": name, "takes_it": False, "operators": named, "problem": problem}
    return {"name": name, "takes_it": True, "operators": [], "problem": None}
