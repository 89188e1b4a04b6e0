"""The way in to the rest of this package, which needs the `torch` extra."""

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from onnxsmith.errors import InputError
from onnxsmith.model.locate import Checkpoint, pickled_weights

if TYPE_CHECKING:
    from onnxsmith.pytorch.torch_model import TorchModel


@dataclass(frozen=True)
class ExportOptions:
    example_inputs: Any = None  # tensors or arrays: one, a tuple, a dict; or an .npz file's path
    image_size: int | None = None
    trust_remote_code: bool = False
    allow_pickle: bool = False
    axes: Mapping[str, Mapping[int, str]] | None = None  # the free ones, by input
    as_decoder: bool = False
    example_is_borrowed: bool = False  # from the other model of a comparison


class Check(Struct, frozen=True):
    shapes: dict[str, tuple[int, ...]]
    error: float  # relative, of the worst output


class Exported(Struct, frozen=True):
    checks: tuple[Check, ...]
    warnings: tuple[str, ...]
    library: str | None = None  # whose final answers to raw inputs it gives


def is_module(model: object) -> bool:
    return any(f"{kind.__module__}.{kind.__name__}" == _MODULE for kind in type(model).__mro__)


_MODULE = "torch.nn.modules.module.Module"


def require_extra(name: str, *packages: str) -> None:
    if missing := [package for package in packages if not importlib.util.find_spec(package)]:
        raise InputError(
            f"{name}: is a PyTorch model, and exporting it needs {' and '.join(missing)}. "
            "Install onnxsmith with its torch extra, as in `pip install '.[torch]'`."
        )


def open_torch_model(source: Any, options: ExportOptions) -> "TorchModel":
    """From a `Checkpoint` or a `torch.nn.Module`."""
    require_extra(source.origin if isinstance(source, Checkpoint) else "The model", "torch")
    from onnxsmith.pytorch.sources import from_checkpoint, from_module

    opener = from_checkpoint if isinstance(source, Checkpoint) else from_module
    model = opener(source, options)
    model.choose_axes(options.axes or {})
    return model


def export_decoder(source: Checkpoint, options: ExportOptions, target: Path) -> Exported:
    """As `export_to`, but with a key-value cache."""
    if not any(source.path.glob("*.safetensors")) and not options.allow_pickle:
        raise pickled_weights(source.origin)
    from onnxsmith.pytorch.decoders import build_decoder

    return build_decoder(source, options.trust_remote_code, target)


def require_llm_extra(name: str) -> None:
    packages = ("onnxruntime_genai", "torch", "transformers")
    if not all(map(importlib.util.find_spec, packages)):
        raise InputError(
            f"{name}: is a language model. Install onnxsmith with its llm extra, as in "
            "`pip install '.[llm]'`."
        )


def export_to(source: Any, options: ExportOptions, target: Path) -> Exported:
    """`target` must be alone in its folder."""
    model = open_torch_model(source, options)
    from onnxsmith.pytorch.exporting import export_checked

    return export_checked(model, target)
