"""`optimize BUNDLE`: search again for its model, on this machine or for a target."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxsmith.bundle.manifest import holds_bundle, read_manifest
from onnxsmith.bundle.tuning import EarlierBundle
from onnxsmith.data.image_preprocessing import ImageOptions
from onnxsmith.errors import InputError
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
