"""Open a module, a traced program or a pickled model."""

import copy
import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from onnxsmith.data.arrays import LABELS_KEY, opened_feed
from onnxsmith.errors import InputError, one_line
from onnxsmith.model.locate import Checkpoint
from onnxsmith.model.signature import Feed
from onnxsmith.pytorch import hugging_face
from onnxsmith.pytorch.entry import ExportOptions
from onnxsmith.pytorch.program_files import check_expansion, code_in_program
from onnxsmith.pytorch.torch_model import Axes, Flat, TorchModel, usual_axes


def from_checkpoint(checkpoint: Checkpoint, options: ExportOptions) -> TorchModel:
    path = checkpoint.path
    if path.is_dir():
        return _as_known(*hugging_face.load_folder(checkpoint, options), checkpoint.origin, options)
    try:
        return (
            _from_program(path, options)
            if path.suffix.lower() == ".pt2"
            else _unpickle(path, options)
        )
    except InputError:
        raise
    except Exception as error:  # unpickling may raise anything
        raise InputError(
            f"{path}: PyTorch cannot load it ({type(error).__name__}: {one_line(error, 200)}). "
            "Save it again with torch.export.save, or pass the module to onnxsmith.export."
        ) from error


def from_module(module: Any, options: ExportOptions) -> TorchModel:
    if any(tensor.device.type != "cpu" for tensor in (*module.parameters(), *module.buffers())):
        module = copy.deepcopy(module).cpu()
    return _as_known(module, hugging_face.folder_of(module), type(module).__name__, options)


def _as_known(module: Any, folder: Path | None, name: str, options: ExportOptions) -> TorchModel:
    """Models of transformers and timm say what they take; others need an example."""
    example = _example(module, options.example_inputs)
    if known := hugging_face.recognise(module, folder, name, example, options):
        return known
    if example is None:
        raise InputError(
            f"{name}: needs example inputs. Give example_inputs in Python, or --example with an "
            ".npz that holds an array for each argument of its forward()."
        )
    by_name = set(example) <= set(inspect.signature(module.forward).parameters)

    def call(model: Any, inputs: dict[str, Any]) -> Any:
        return model(**inputs) if by_name else model(*inputs.values())

    return TorchModel(name, Flat(module, call, list(example)), example, usual_axes(example))


def _example(module: Any, given: Any) -> Feed | None:
    if given is None:
        return None
    if isinstance(given, str | os.PathLike):
        given = _read_example(Path(given).expanduser())
    if not isinstance(given, Mapping):
        values = given if isinstance(given, tuple | list) else (given,)
        parameters = inspect.signature(module.forward).parameters.values()
        names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        names += [f"input_{index}" for index in range(len(names), len(values))]
        given = dict(zip(names, values, strict=False))
    example = {}
    weights = {parameter.dtype for parameter in module.parameters()}
    for name, value in given.items():
        if not isinstance(value, torch.Tensor | np.ndarray):
            raise InputError(
                f"The example input {name!r} is a {type(value).__name__}. Give tensors or arrays; "
                "fix other arguments in a module that wraps the model."
            )
        array = value.numpy(force=True) if isinstance(value, torch.Tensor) else value
        is_numpys_default = array.dtype == np.float64 and torch.float64 not in weights
        example[name] = array.astype(np.float32) if is_numpys_default else array
    return example


def _read_example(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"{path}: no such file. Give --example an .npz of the model's inputs.")
    with opened_feed(path) as archive:
        arrays = {name: archive[name] for name in archive.files if name != LABELS_KEY}
    return tuple(arrays.values()) if "arr_0" in arrays else arrays


def _unpickle(path: Path, options: ExportOptions) -> TorchModel:
    if not options.allow_pickle:
        raise InputError(
            f"{path}: is a pickle, which can run any code when it is loaded. If you trust it, "
            "give --allow-pickle."
        )
    loaded = torch.load(path, map_location="cpu", weights_only=False)
    if isinstance(loaded, Mapping):
        loaded = next((v for v in loaded.values() if isinstance(v, torch.nn.Module)), None)
    if not isinstance(loaded, torch.nn.Module):
        raise InputError(
            f"{path}: holds weights but no model. Build the module in Python, load the weights "
            "into it, and pass it to onnxsmith.export."
        )
    return _as_known(loaded, None, path.name, options)


def _from_program(path: Path, options: ExportOptions) -> TorchModel:
    check_expansion(path)
    if not options.allow_pickle and (code := code_in_program(path)):
        raise InputError(
            f"{path}: holds {code}, which can run any code when it is loaded. If you trust it, "
            "give --allow-pickle."
        )
    program = torch.export.load(path)
    if not program.example_inputs:
        raise InputError(f"{path}: was saved without its example inputs. Export it again.")
    leaves, structure = torch.utils._pytree.tree_flatten(program.example_inputs)
    positions = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    nodes = {node.name: node for node in program.graph.nodes}
    names = [name for name in program.graph_signature.user_inputs if name in nodes]
    axes: Axes = {name: {} for name in names}
    for name in names:
        for axis, size in enumerate(nodes[name].meta["val"].shape):
            if not isinstance(size, int):
                axes[name][axis] = ("batch", "sequence")[axis] if axis < 2 else f"axis_{axis}"

    def call(model: Any, inputs: dict[str, Any]) -> Any:
        given = dict(zip(positions, inputs.values(), strict=True))
        filled = [given.get(index, leaf) for index, leaf in enumerate(leaves)]
        arguments, keywords = torch.utils._pytree.tree_unflatten(filled, structure)
        return model(*arguments, **keywords)

    example = {name: leaves[i].numpy(force=True) for name, i in zip(names, positions, strict=True)}
    module = Flat(program.module(check_guards=False), call, names)  # guards are Python source
    return TorchModel(path.name, module, example, axes, program=program)
