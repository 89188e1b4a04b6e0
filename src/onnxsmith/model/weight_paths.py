"""Find a weights file that a graph names, without importing `onnx`."""

from pathlib import Path

from onnxsmith.errors import InputError
from onnxsmith.files import leaves_its_folder


def weight_file(graph: Path, location: str, size: int) -> Path:
    weights = graph.parent / location
    # In the Hugging Face cache the graph and its weights are links into one other folder.
    homes = (graph.parent.resolve(), graph.resolve().parent)
    inside = any(weights.resolve().is_relative_to(home) for home in homes)
    if leaves_its_folder(location) or not inside:
        raise InputError(
            f"{graph}: its weights file {location!r} lies outside the model's folder. "
            "Put a copy of the weights beside the model."
        )
    if not weights.is_file():
        raise InputError(
            f"{graph}: its weights file {location!r} is missing. Put it beside the model."
        )
    if weights.stat().st_size < size:
        raise InputError(
            f"{weights}: has {weights.stat().st_size:,} bytes, but {graph.name} needs {size:,}. "
            "It is cut short or a Git LFS pointer: download it again."
        )
    return weights
