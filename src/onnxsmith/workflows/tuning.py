"""`optimize BUNDLE`: search again for its model, on this machine or for a target."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxsmith.bundle.manifest import holds_bundle, read_manifest
from onnxsmith.bundle.tuning import EarlierBundle
from onnxsmith.data.image_preprocessing import ImageOptions
from onnxsmith.engines.catalogue import parse_device
from onnxsmith.errors import InputError, OnnxsmithError
from onnxsmith.search.job import Settings
from onnxsmith.tasks.clues import TaskFlags
from onnxsmith.workflows.options import DataOptions


def earlier_bundle(model: Any) -> EarlierBundle | None:
    if isinstance(model, str | os.PathLike) and holds_bundle(folder := Path(model).expanduser()):
        return EarlierBundle(folder, read_manifest(folder))
    return None


def check_for_tuning(earlier: EarlierBundle, has_data: bool, options: DataOptions) -> None:
    if not has_data and earlier.manifest.search.checking_samples:
        raise InputError(
            f"{earlier.folder}: holds none of the samples that it was made with, and the drop "
            "must be measured again. Give --data."
        )
    settled = {
        "its task": options.task or replace(options.flags, postprocess=None) != TaskFlags(),
        "its preprocessing": options.image != ImageOptions() or options.tokenizer,
        "its prompts": options.prompts != (None, None),
        "how it decodes": options.decoding.given,
    }
    if what := next((what for what, is_given in settled.items() if is_given), None):
        raise InputError(
            f"{earlier.folder}: has settled {what}, so that all machines answer alike. Leave out "
            "those flags, or optimize the model itself."
        )


def check_searched_this_cpu(earlier: EarlierBundle, settings: Settings) -> None:
    """A search that ends with the source counts as this CPU's, and would replace its winner."""
    devices = {parse_device(name)[1] for name in settings.engines}
    if settings.target or (devices and "cpu" not in devices):
        place = settings.target or " or ".join(settings.engines)
        raise OnnxsmithError(
            f"Nothing for {place} beat the source within the budget, so {earlier.folder} stays "
            "as it was."
        )
