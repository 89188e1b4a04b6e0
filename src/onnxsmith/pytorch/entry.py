"""The way in to the rest of this package, which needs the `torch` extra."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxsmith.model.locate import Checkpoint, text_tower_beside
from onnxsmith.pytorch.extras import require_extra
from onnxsmith.pytorch.records import Exported, ExportOptions

if TYPE_CHECKING:
    from onnxsmith.pytorch.torch_model import TorchModel


def is_module(model: object) -> bool:
    return any(f"{kind.__module__}.{kind.__name__}" == _MODULE for kind in type(model).__mro__)


_MODULE = "torch.nn.modules.module.Module"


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
    source.require_safe_weights(options.allow_pickle)
    from onnxsmith.pytorch.decoders import build_decoder

    return build_decoder(source, options.trust_remote_code, target)


def export_to(source: Any, options: ExportOptions, target: Path) -> Exported:
    """`target` must be alone in its folder. A text tower, or a decoder, is written beside it."""
    model = open_torch_model(source, options)
    from onnxsmith.pytorch.exporting import export_checked
    from onnxsmith.pytorch.towers import has_towers

    if model.generates:
        from onnxsmith.pytorch.encoder_decoders import export_both

        return export_both(model, target)
    exported = export_checked(model, target)
    if not has_towers(model.module.model):
        return exported
    del model
    tower = open_torch_model(source, replace(options, as_text_tower=True, axes=None))
    text = export_checked(tower, text_tower_beside(target))
    return Exported(
        exported.checks + text.checks, exported.warnings + text.warnings, exported.library
    )
