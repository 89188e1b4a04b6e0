"""What the protocol's other calls answer. The same fields serve JSON and protobuf."""

from collections.abc import Iterable
from typing import Any

from onnxsmith.model.signature import Signature, TensorSpec
from onnxsmith.release import VERSION
from onnxsmith.serve.protocol.tensors import DATATYPES

Document = dict[str, Any]
_PLATFORM = "onnxsmith"
_EXTENSIONS = ["binary_tensor_data", "model_configuration", "parameters", "statistics"]
SERVER_METADATA = {"name": _PLATFORM, "version": VERSION, "extensions": _EXTENSIONS}


def served_outputs(signature: Signature) -> list[TensorSpec]:
    """The protocol has only tensors. scikit-learn's list of maps becomes a row for each map."""
    return [
        spec if spec.dtype is not None else TensorSpec(spec.name, "tensor(float)", [None, None])
        for spec in signature.outputs
        if spec.dtype is not None or spec.type.startswith("seq(map(")
    ]


def model_metadata(name: str, versions: Iterable[int], signature: Signature) -> Document:
    return {
        "name": name,
        "versions": list(map(str, sorted(versions))),
        "platform": _PLATFORM,
        "inputs": _tensors(signature.inputs),
        "outputs": _tensors(served_outputs(signature)),
    }


def model_config(name: str, signature: Signature) -> Document:
    """A largest batch of 0 tells Triton's tools that each shape is whole, batch axis included."""

    def specs(given: Iterable[TensorSpec]) -> list[Document]:
        return [
            {
                "name": tensor["name"],
                "data_type": f"TYPE_{tensor['datatype']}".replace("BYTES", "STRING"),
                "dims": tensor["shape"],
            }
            for tensor in _tensors(given)
        ]

    return {
        "name": name,
        "platform": _PLATFORM,
        "backend": _PLATFORM,
        "max_batch_size": 0,
        "input": specs(signature.inputs),
        "output": specs(served_outputs(signature)),
    }


def _tensors(specs: Iterable[TensorSpec]) -> list[Document]:
    return [
        {
            "name": spec.name,
            "datatype": DATATYPES[spec.dtype],
            "shape": [size if isinstance(size, int) else -1 for size in spec.shape],
        }
        for spec in specs
        if spec.dtype is not None
    ]
