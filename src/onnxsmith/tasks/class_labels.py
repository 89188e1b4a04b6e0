"""Match the labels in a user's data to a classifier's outputs."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxsmith.data.samples import Samples
from onnxsmith.errors import InputError
from onnxsmith.progress import Progress

_WHOLE_NUMBER = re.compile(r"([-+]?\d{1,9})(?:[.,]0*)?")


def label_keys(label: Any) -> list[str]:
    """A sample's labels as text, one for each row. One-hot rows count as their class."""
    array = np.atleast_1d(label)
    if array.ndim == 2 and array.shape[1] > 1 and array.dtype.kind in "biuf":
        one_hot = np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all()
        array = array.argmax(axis=1) if one_hot else array
    if array.dtype.kind == "b":
        array = array.astype(int)
    return [str(value) for value in array.astype(str).ravel()]


def distinct_labels(samples: Samples) -> list[str]:
    return sorted({key for label in samples.labels or () for key in label_keys(label)})


def could_be_classes(labels: Sequence[str]) -> bool:
    """Names or whole numbers, rather than measurements."""
    fractions = (re.fullmatch(r"[-+]?\d*[.,]\d*[1-9]\d*(e[-+]?\d+)?", label) for label in labels)
    return bool(labels) and not any(fractions)


def match_labels(
    samples: Samples, classes: int, names: Sequence[str], progress: Progress
) -> dict[str, int] | None:
    """Each label's class; None where folder names turn out not to be classes."""
    labels = distinct_labels(samples)
    by_name = _classes_by_name(names)
    named = {label: by_name[key] for label in labels if (key := plain_name(label)) in by_name}
    if len(named) == len(labels):
        return named
    numbers = {
        label: int(match[1]) for label in labels if (match := _WHOLE_NUMBER.fullmatch(label))
    }
    numbered = {label: index for label, index in numbers.items() if 0 <= index < classes}
    if len(numbered) == len(labels):
        return numbered
    if len(labels) == classes and not named and could_be_classes(labels):
        if len(numbers) == len(labels):
            labels.sort(key=numbers.__getitem__)
        progress.say(
            f"The labels are taken in sorted order: {labels[0]!r} is class 0, "
            f"{labels[-1]!r} is class {classes - 1}."
        )
        return {label: index for index, label in enumerate(labels)}
    stray = next(label for label in labels if label not in (named or numbered))
    if samples.labels_from_folders:
        progress.warn(
            f"The folder {stray!r} names no class of the model, so the images count as unlabelled."
        )
        return None
    where = next(sample.name for sample in samples if stray in label_keys(sample.label))
    or_names = f", or the model's class names such as {names[0]!r}" if names else ""
    raise InputError(
        f"{where}: the label {stray!r} is none of the model's {classes} classes. "
        f"Use the numbers 0 to {classes - 1}{or_names}, or leave the labels out."
    )


def _classes_by_name(names: Sequence[str]) -> dict[str, int]:
    """A name such as "tench, Tinca tinca" also answers to each of its parts."""
    parts = {
        plain_name(part): index for index, name in enumerate(names) for part in name.split(",")
    }
    return parts | {plain_name(name): index for index, name in enumerate(names)}


def plain_name(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())
