"""From what the user typed to an ONNX file with its settings, or to a PyTorch checkpoint."""

import json
import os
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from onnxsmith.errors import InputError
from onnxsmith.model.decoders import CONFIG_NAME
from onnxsmith.model.generation import decoder_beside
from onnxsmith.model.hub import download

SIDECARS = (
    "config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "sentence_bert_config.json",
    "modules.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
    "vocab.json",
)
# The settings and weights of sentence-transformers' modules, each in a folder such as 2_Dense.
MODULE_FILES = ("[0-9]*_*/config.json", "[0-9]*_*/model.safetensors")
# Settings that only come from inside an ONNX file.
MODULES_NAME = "sentence_modules.json"  # those modules, as `export` writes them
ULTRALYTICS_NAME, OLD_YOLO_HEAD = "ultralytics.json", "YOLOv5"
_TOWERS = (
    "vision_model.onnx",
    "text_model.onnx",
)  # as Hugging Face's ONNX copies of CLIP have them
_USUAL_NAMES = ("model.onnx", "onnx/model.onnx")
_PART = re.compile(r"\.(text|decoder)\.onnx$")  # of the model that lies beside it
_CAUSAL = ("ForCausalLM", "LMHeadModel")
_TORCH_SUFFIXES = (".pt2", ".pt", ".pth", ".ckpt", ".bin")
_LOADER_SUFFIXES = (".json", ".txt", ".model", ".py", ".jinja")  # which transformers reads too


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

    @property
    def text_tower(self) -> Path | None:
        """The other graph of a model such as CLIP, of which this one takes the images."""
        is_copy = self.graph.name == _TOWERS[0]
        path = self.graph.with_name(_TOWERS[1]) if is_copy else text_tower_beside(self.graph)
        return path if path.is_file() else None

    @property
    def is_decoder(self) -> bool:
        return self.graph.with_name(CONFIG_NAME).is_file()

    def class_names(self) -> tuple[str, ...]:
        names = self.settings("config.json").get("id2label")
        if not isinstance(names, dict):
            return ()
        return tuple(str(names.get(str(index), index)) for index in range(len(names)))


@dataclass(frozen=True)
class Checkpoint:
    """A PyTorch file, or a Hugging Face folder of weights."""

    name: str
    origin: str
    path: Path

    def require_safe_weights(self, allow_pickle: bool) -> None:
        if not any(self.path.glob("*.safetensors")) and not allow_pickle:
            raise _pickled_weights(self.origin)


def text_tower_beside(graph: Path) -> Path:
    """Where `export` writes it."""
    return graph.with_name(f"{graph.stem}.text.onnx")


def parts_beside(graph: Path) -> dict[Path, str]:
    """The further graphs that a model may have, with what each is."""
    return {text_tower_beside(graph): "text tower", decoder_beside(graph): "decoder"}


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON ({error}). Repair or remove the file.") from error


def locate_model(
    model: str | Path, prefer_torch: bool = False, allow_pickle: bool = False
) -> ModelFiles | Checkpoint:
    """Where a folder or a repository holds both forms, the ONNX one unless `prefer_torch`."""
    if isinstance(model, str) and model.startswith("hf:"):
        repository = model.removeprefix("hf:")
        folder = download(repository, partial(_wanted_files, model, prefer_torch, allow_pickle))
        return _in_folder(folder, repository.rpartition("/")[2], model, prefer_torch)
    path = Path(model).expanduser()
    if path.is_dir():
        name = path.resolve().name
        return _in_folder(path, name, name, prefer_torch)
    if not path.is_file():
        raise InputError(
            f"{model}: no such file or folder. "
            "Give an .onnx or .pt2 file, a Hugging Face folder, hf:ORG/NAME or zoo:NAME."
        )
    if path.suffix.lower() in _TORCH_SUFFIXES:
        return Checkpoint(path.stem, path.name, path)
    if path.suffix.lower() == ".safetensors":
        raise InputError(f"{path}: holds only weights. Give its folder, with the config.json.")
    return onnx_file(path)


def onnx_file(path: Path) -> ModelFiles:
    folder = path.absolute().parent
    # Hugging Face repositories keep their graphs in onnx/, below the settings.
    folders = (folder, folder.parent) if folder.name == "onnx" else (folder,)
    return ModelFiles(path.stem, path.name, path, folders)


def is_language_model(model: object) -> bool:
    """Whether it names PyTorch weights of a causal one. It downloads only the config."""
    if isinstance(model, str) and model.startswith("hf:"):
        files: list[str] = []

        def only_the_config(listed: list[str]) -> list[str]:
            files.extend(listed)
            return ["config.json"]

        folder = download(model.removeprefix("hf:"), only_the_config)
    elif isinstance(model, str | os.PathLike) and Path(model).expanduser().is_dir():
        folder, files = Path(model).expanduser(), []
    else:
        return False
    files = files or [path.name for path in folder.iterdir()]
    # With modules.json, it has been made into an embedding model.
    if "modules.json" in files or not _torch_weights(files, prefer_torch=True):
        return False
    config = read_json(folder / "config.json")
    names = config.get("architectures") if isinstance(config, dict) else None
    return any(str(name).endswith(_CAUSAL) for name in names or ())


def _in_folder(folder: Path, name: str, origin: str, prefer_torch: bool) -> ModelFiles | Checkpoint:
    files = [
        path.relative_to(folder).as_posix() for path in (*folder.glob("*"), *folder.glob("onnx/*"))
    ]
    if _torch_weights(files, prefer_torch):
        return Checkpoint(name, origin, folder)
    graph = folder / _choose_graph([file for file in files if file.endswith(".onnx")], str(folder))
    return ModelFiles(name, origin, graph, (graph.parent, folder))


def _torch_weights(files: list[str], prefer_torch: bool) -> list[str]:
    """Empty where the ONNX form is to be used."""
    if "config.json" not in files or (set(files) & set(_USUAL_NAMES) and not prefer_torch):
        return []
    top = [file for file in files if "/" not in file]
    safe = [file for file in top if file.endswith(".safetensors")]
    return safe or [file for file in top if file.startswith("pytorch_model")]


def _wanted_files(
    where: str, prefer_torch: bool, allow_pickle: bool, files: list[str]
) -> list[str]:
    if weights := _torch_weights(files, prefer_torch):
        if not weights[0].endswith(".safetensors") and not allow_pickle:
            raise _pickled_weights(where)
        settings = (f for f in files if f.endswith(_LOADER_SUFFIXES) and "onnx/" not in f)
        return [*weights, *settings, *MODULE_FILES]
    graph = _choose_graph([file for file in files if file.endswith(".onnx")], where)
    others = [graph.replace(*_TOWERS)] if graph.endswith(_TOWERS[0]) else []
    return [graph, *others, *SIDECARS, *MODULE_FILES, *(f"onnx/{name}" for name in SIDECARS)]


def _pickled_weights(where: str) -> InputError:
    return InputError(
        f"{where}: has only pickled weights, which can run any code when they are loaded. "
        "If you trust them, give --allow-pickle."
    )


def _choose_graph(graphs: list[str], where: str) -> str:
    for name in (_TOWERS[0], f"onnx/{_TOWERS[0]}"):
        if name in graphs and name.replace(*_TOWERS) in graphs:
            return name
    graphs = [name for name in graphs if _PART.sub(".onnx", name) not in set(graphs) - {name}]
    for name in _USUAL_NAMES:
        if name in graphs:
            return name
    if not graphs:
        raise InputError(
            f"{where}: holds no .onnx file, and no config.json with weights. Check it."
        )
    if len(graphs) > 1:
        raise InputError(
            f"{where}: holds several models ({', '.join(sorted(graphs))}). Give the path of one."
        )
    return graphs[0]
