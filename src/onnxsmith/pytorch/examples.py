"""From example arguments to named tensors, and from such tensors back to a call."""

import inspect
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from onnxsmith.data.arrays import LABELS_KEY, opened_feed
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Array, Feed
from onnxsmith.pytorch.records import ExportOptions


@dataclass(frozen=True)
class Example:
    """Tensors, however they are nested, are the inputs. Other values stay as they were given."""

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    feed: Feed

    @property
    def is_flat(self) -> bool:
        return all(map(_is_tensor, (*self.arguments, *self.keywords.values())))

    def call(self, model: Any, inputs: dict[str, Any]) -> Any:
        tensors = iter(inputs.values())
        arguments, keywords = pytree.tree_map(
            lambda leaf: next(tensors) if _is_tensor(leaf) else leaf,
            (self.arguments, self.keywords),
        )
        return model(*arguments, **keywords)


def example_for(module: Any, options: ExportOptions) -> Example | None:
    if (given := options.example_inputs) is None:
        return None
    if isinstance(given, str | os.PathLike):
        given = _read_example(Path(given).expanduser())
    parameters = inspect.signature(module.forward).parameters.values()
    arguments, keywords = (), {}
    if isinstance(given, Mapping):
        names = list(given)
        # One input cannot be mixed up, and another model's names need not be this one's.
        may_rename = len(given) == 1 or options.example_is_borrowed
        keys = _parameter_names(names, list(parameters), may_rename)
        if keys is None:
            arguments = tuple(given.values())
        else:
            keywords = dict(zip(keys, given.values(), strict=True))
    else:
        arguments = given if isinstance(given, tuple) else (given,)
        names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        names += [f"input_{index}" for index in range(len(names), len(arguments))]
    has_doubles = any(weights.dtype == torch.float64 for weights in module.parameters())
    feed = {}
    for name, value in zip(names, (*arguments, *keywords.values()), strict=False):
        leaves = list(filter(_is_tensor, pytree.tree_leaves(value)))
        for index, leaf in enumerate(leaves):
            array = as_numpy(leaf)
            is_numpys_default = array.dtype == np.float64 and not has_doubles
            key = name if leaf is value else f"{name}_{index}"
            feed[key] = array.astype(np.float32) if is_numpys_default else array
    if not feed:
        raise InputError("The example inputs hold no tensor. Give tensors or arrays.")
    return Example(arguments, keywords, feed)


def program_example(program: Any) -> Example:
    inputs = {node.name for node in program.graph.nodes if torch.is_tensor(node.meta.get("val"))}
    names = [name for name in program.graph_signature.user_inputs if name in inputs]
    tensors = map(as_numpy, filter(_is_tensor, pytree.tree_leaves(program.example_inputs)))
    arguments, keywords = program.example_inputs
    return Example(arguments, keywords, dict(zip(names, tensors, strict=True)))


def as_numpy(value: Any) -> Array:
    try:
        return np.asarray(value.numpy(force=True) if torch.is_tensor(value) else value)
    except TypeError as error:
        raise InputError(
            f"Tensors of {value.dtype} cannot be exported. Call .float() on the model and the "
            "example; `optimize` tries the lower precisions itself."
        ) from error


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def _parameter_names(
    keys: list[str], parameters: list[inspect.Parameter], may_rename: bool
) -> list[str] | None:
    """The parameter that each key stands for; None if they can only go by position."""
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    strays = [key for key in keys if key not in named]
    spare = [name for name in named if name not in keys]
    if may_rename and len(strays) <= len(spare):
        renamed = dict(zip(strays, spare, strict=False))
        return [renamed.get(key, key) for key in keys]
    if not named and any(p.kind is not p.VAR_KEYWORD for p in parameters):
        return None
    if strays and not any(p.kind is p.VAR_KEYWORD for p in parameters):
        raise InputError(
            f"The example has {strays[0]!r}, but forward() takes {', '.join(named)}. Rename it."
        )
    return keys


def _read_example(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"{path}: no such file. Give --example an .npz of the model's inputs.")
    with opened_feed(path) as archive:
        arrays = {name: archive[name] for name in archive if name != LABELS_KEY}
    return tuple(arrays.values()) if "arr_0" in arrays else arrays
