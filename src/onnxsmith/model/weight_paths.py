"""Find a weights file that a graph names, without importing `onnx`."""

from pathlib import Path

from onnxsmith.errors import InputError
from onnxsmith.files import leaves_its_folder


def weight_file(graph: Path, location: str, size: int) -> Path:
    weights = graph.parent / location
    inside = any(weights.resolve().is_relative_to(home) for home in _homes(graph))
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


def _homes(graph: Path) -> list[Path]:
    """The folders in which a graph's weights may lie, once their links are followed.

    In the Hugging Face cache, both files are links into REPOSITORY/blobs. A large file there is
    itself a link into the store that all repositories share: blobs, beside REPOSITORY.
    """
    homes = [graph.parent.resolve(), graph.resolve().parent]
    if graph.is_symlink():
        blobs = (graph.parent / graph.readlink()).parent.resolve()
        if blobs.name == "blobs" and blobs.parent.name.startswith("models--"):
            homes += [blobs, blobs.parent.with_name("blobs")]
    return homes
