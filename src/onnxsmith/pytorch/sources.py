"""Open a module, a traced program or a pickled model."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from onnxsmith.errors import InputError, one_line
from onnxsmith.model.locate import Checkpoint
from onnxsmith.pytorch import hugging_face
from onnxsmith.pytorch.examples import example_for, program_example
from onnxsmith.pytorch.program_files import check_expansion, code_in_program, is_torchscript
from onnxsmith.pytorch.records import ExportOptions
from onnxsmith.pytorch.torch_model import Axes, Flat, TorchModel, usual_axes


def from_checkpoint(checkpoint: Checkpoint, options: ExportOptions) -> TorchModel:
    path = checkpoint.path
    if path.is_dir():
        return _as_known(
            hugging_face.load_folder(checkpoint, options), path, checkpoint.origin, options
        )
    opener = _from_program if path.suffix.lower() == ".pt2" else _unpickle
    try:
        return opener(path, options)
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
    if isinstance(module, torch.jit.ScriptModule):
        raise _torchscript(name)
    example = example_for(module, options)
    if example is None or example.is_flat:
        feed = example.feed if example else None
        if known := hugging_face.recognise(module, folder, name, feed, options):
            return known
    if example is None:
        raise InputError(
            f"{name}: needs example inputs. Give example_inputs in Python, or --example with an "
            ".npz that holds an array for each argument of its forward()."
        )
    flat = Flat(module, example.call, list(example.feed))
    return TorchModel(name, flat, example.feed, usual_axes(example.feed))


def _torchscript(name: object) -> InputError:
    return InputError(
        f"{name}: is TorchScript, which PyTorch's exporter no longer takes. Give the module that "
        "it was made from."
    )


def _unpickle(path: Path, options: ExportOptions) -> TorchModel:
    if is_torchscript(path):
        raise _torchscript(path)
    if not options.allow_pickle:
        raise InputError(
            f"{path}: is a pickle, which can run any code when it is loaded. If you trust it, "
            "give --allow-pickle."
        )
    loaded = torch.load(path, map_location="cpu", weights_only=False)
    if isinstance(loaded, Mapping):
        keys = [key for key, value in loaded.items() if isinstance(value, torch.nn.Module)]
        if len(keys) > 1:
            raise InputError(
                f"{path}: holds several models ({', '.join(map(str, keys))}). Load it in Python, "
                "and pass one of them to onnxsmith.export."
            )
        loaded = loaded[keys[0]] if keys else None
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
    example = program_example(program)
    nodes = {node.name: node for node in program.graph.nodes}
    names = list(example.feed)
    axes: Axes = {name: {} for name in names}
    for name in names:
        for axis, size in enumerate(nodes[name].meta["val"].shape):
            if not isinstance(size, int):
                axes[name][axis] = ("batch", "sequence")[axis] if axis < 2 else f"axis_{axis}"
    # Its guards are Python source.
    module = Flat(program.module(check_guards=False), example.call, names)
    model = TorchModel(path.name, module, example.feed, axes, program=program)
    if options.example_inputs is not None and not options.example_is_borrowed:
        model.warnings.append(f"{path.name} has its own example, so yours is not used.")
    return model
