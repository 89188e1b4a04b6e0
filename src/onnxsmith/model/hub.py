"""Fetch one form of a model from Hugging Face, with its settings: not the repository's others."""

from collections.abc import Callable
from pathlib import Path, PurePosixPath

from onnxsmith.errors import InputError, one_line


def download(repository: str, choose: Callable[[list[str]], list[str]]) -> Path:
    """The folder with the files that `choose` picks out of the repository's."""
    import huggingface_hub as hub

    from onnxsmith.model.graph_files import external_locations, read_structure

    try:
        try:
            wanted = choose(hub.list_repo_files(repository))
        except InputError:
            raise
        except Exception:
            if earlier := _earlier_download(repository):  # still serves when offline
                return earlier
            raise
        folder = Path(hub.snapshot_download(repository, allow_patterns=wanted))
        for graph in (name for name in wanted if name.endswith(".onnx")):
            for location in external_locations(read_structure(folder / graph)):
                weights = str(PurePosixPath(graph).parent / location)
                hub.hf_hub_download(repository, weights, revision=folder.name)
    except InputError:
        raise
    except Exception as error:  # the client raises its own, its HTTP library's and OS errors
        raise InputError(
            f"hf:{repository}: cannot be downloaded ({one_line(error, 240)}). "
            "Check the name and the network; a private model needs HF_TOKEN."
        ) from error
    return folder


def _earlier_download(repository: str) -> Path | None:
    import huggingface_hub as hub

    for name in ("config.json", "model.onnx", "onnx/model.onnx"):
        if isinstance(cached := hub.try_to_load_from_cache(repository, name), str):
            return Path(cached).parents[name.count("/")]
    return None
