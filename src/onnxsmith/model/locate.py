"""From what the user typed to an ONNX file and the settings that belong to it."""

import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from onnxsmith.errors import InputError, one_line

_SIDECARS = (
    "config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "sentence_bert_config.json",
    "modules.json",
    "1_Pooling/config.json",
)
_USUAL_NAMES = ("model.onnx", "onnx/model.onnx")


@dataclass(frozen=True)
class ModelFiles:
    name: str  # short, for the default bundle name
    origin: str  # what the bundle records: never a path of this machine
    graph: Path
    sidecar_folders: tuple[Path, ...] = ()

    def sidecar(self, name: str) -> Path | None:
        paths = (folder / name for folder in self.sidecar_folders)
        return next((path for path in paths if path.is_file()), None)

    def settings(self, name: str) -> dict[str, Any]:
        """A JSON object beside the model; empty where there is no such file."""
        path = self.sidecar(name)
        settings = read_json(path) if path else {}
        if not isinstance(settings, dict):
            raise InputError(f"{path}: holds no JSON object. Repair or remove the file.")
        return settings

    def class_names(self) -> tuple[str, ...]:
        names = self.settings("config.json").get("id2label")
        if not isinstance(names, dict):
            return ()
        return tuple(str(names.get(str(index), index)) for index in range(len(names)))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON ({error}). Repair or remove the file.") from error


def locate_model(model: str | Path) -> ModelFiles:
    if isinstance(model, str) and model.startswith("hf:"):
        repository = model.removeprefix("hf:")
        return _in_folder(_download(repository), repository.rpartition("/")[2], model)
    path = Path(model).expanduser()
    if path.is_dir():
        name = path.resolve().name
        return _in_folder(path, name, name)
    if not path.is_file():
        raise InputError(
            f"{model}: no such file or folder. "
            "Give an .onnx file, a folder that holds one, or hf:ORG/NAME."
        )
    folder = path.absolute().parent
    # Hugging Face repositories keep their graphs in onnx/, below the settings.
    folders = (folder, folder.parent) if folder.name == "onnx" else (folder,)
    return ModelFiles(path.stem, path.name, path, folders)


def _in_folder(folder: Path, name: str, origin: str) -> ModelFiles:
    graphs = [*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")]
    chosen = _choose_graph([path.relative_to(folder).as_posix() for path in graphs], str(folder))
    graph = folder / chosen
    return ModelFiles(name, origin, graph, (graph.parent, folder))


def _choose_graph(graphs: list[str], where: str) -> str:
    for name in _USUAL_NAMES:
        if name in graphs:
            return name
    if not graphs:
        raise InputError(f"{where}: holds no .onnx file. Export the model to ONNX first.")
    if len(graphs) > 1:
        raise InputError(
            f"{where}: holds several models ({', '.join(sorted(graphs))}). Give the path of one."
        )
    return graphs[0]


def _download(repository: str) -> Path:
    """Fetch one graph, its weights and its settings: not the repository's other formats."""
    import huggingface_hub as hub

    from onnxsmith.model.graph_files import external_locations, read_structure

    try:
        try:
            files = hub.list_repo_files(repository)
        except Exception as listing_error:
            # Offline, an earlier download still serves.
            for name in _USUAL_NAMES:
                if isinstance(cached := hub.try_to_load_from_cache(repository, name), str):
                    return Path(cached).parents[name.count("/")]
            raise listing_error
        graph = _choose_graph([n for n in files if n.endswith(".onnx")], f"hf:{repository}")
        folder = Path(hub.snapshot_download(repository, allow_patterns=[graph, *_SIDECARS]))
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
