"""Open whatever the user gave as data."""

import random
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from onnxsmith.data import arrays, images
from onnxsmith.data.annotations import coco_images
from onnxsmith.data.delimited import SAMPLING, RowRules
from onnxsmith.data.features import FeatureRow, feature_rows, takes_features
from onnxsmith.data.image_preprocessing import image_input
from onnxsmith.data.input_files import InputFile
from onnxsmith.data.inputs import Preprocessing
from onnxsmith.data.recorded_runs import RecordedRun, recorded_runs
from onnxsmith.data.samples import MAX_SAMPLES, Sample, Samples
from onnxsmith.data.tables import TABLE_SUFFIXES, Row, read_rows
from onnxsmith.data.text_preprocessing import TOKENIZER_NAME, text_inputs
from onnxsmith.data.texts import Text
from onnxsmith.errors import InputError, one_line
from onnxsmith.model.signature import Signature

InMemory = Mapping[str, Any] | Iterable[Mapping[str, Any]]
_FORMS = (
    "an .npz, a folder of images (with any YOLO labels) or of .npz files, COCO JSON, "
    "or TXT, CSV, TSV or JSONL"
)


def is_data_name(name: str | Path) -> bool:
    path = Path(name)
    return (
        _is_npz(path) or images.is_image(path) or path.suffix.lower() in (*TABLE_SUFFIXES, ".json")
    )


def data_files(path: Path, suffixes: Collection[str] = ()) -> list[Path]:
    """The file itself, or a folder's images, feeds, recorded runs or files with these suffixes."""
    if suffixes:
        among = [path] if path.is_file() else images.visible_files(path)
        if own := [file for file in among if file.suffix.lower() in suffixes]:
            return own
    if path.is_file():
        if not is_data_name(path):
            raise InputError(f"{path}: is not a kind of data that can be read. Give {_FORMS}.")
        return [path]
    if not path.is_dir():
        raise InputError(f"{path}: no such file or folder. Give {_FORMS}.")
    if runs := recorded_runs(path):
        return runs
    files = list(images.visible_files(path))
    feeds, pictures = list(filter(_is_npz, files)), list(filter(images.is_image, files))
    if feeds and pictures:
        raise InputError(f"{path}: holds both images and .npz files. Give a folder of one kind.")
    if not feeds and not pictures:
        raise InputError(f"{path}: holds no images and no .npz files. Give {_FORMS}.")
    return feeds or pictures


def needs_preprocessing(path: Path) -> bool:
    first = data_files(path)[0]
    return first.is_file() and not _is_npz(first)


def holds_images(path: Path) -> bool:
    """Itself, or as a table of their names."""
    first = data_files(path)[0]
    if first.suffix.lower() not in TABLE_SUFFIXES:
        return images.is_image(first) or first.suffix.lower() == ".json"
    row = next(read_rows(first), None)
    return row is not None and _names_an_image(row)


def open_samples(
    path: Path, signature: Signature, steps: Preprocessing | None, scratch: Path, seed: int
) -> Samples:
    kind, stream = stream_samples(path, signature, steps, scratch)
    items, available = _reservoir(stream, random.Random(seed))
    unlabelled = [sample for sample in items if sample.label is None]
    if 0 < len(unlabelled) < len(items):
        raise InputError(
            f"{unlabelled[0].name}: has no label, while other samples do. Label all or none."
        )
    return Samples(
        origin=str(path),
        items=tuple(items),
        kind=kind,
        repeats=steps.batch if steps and kind != "arrays" else 1,
        labels_from_folders=kind == "images" and path.is_dir(),
        available=available,
    )


def stream_samples(
    path: Path,
    signature: Signature,
    steps: Preprocessing | None,
    scratch: Path,
    rules: RowRules = SAMPLING,
) -> tuple[str, Iterator[Sample]]:
    """The kind of the samples, and all of them in the order of the file."""
    files = data_files(path, steps.suffixes if steps else ())
    if steps and files[0].suffix.lower() in steps.suffixes:
        return steps.noun, (InputFile(file, None, steps) for file in files)
    if files[0].is_dir():
        return "arrays", (RecordedRun(folder, signature) for folder in files)
    if _is_npz(files[0]):
        if path.is_dir():
            return "arrays", (arrays.feed_file(file, signature) for file in files)
        return "arrays", arrays.archive_rows(path, signature, scratch)
    if images.is_image(files[0]) or files[0].suffix.lower() == ".json":
        if not steps or not steps.takes_images:
            raise _misfit(path, "images", signature)
        if not images.is_image(files[0]):
            return "images", coco_images(path, steps)
        kept = images.without_masks(path, files) if path.is_dir() else files
        return "images", images.folder_images(path, kept, steps)
    if steps is None and takes_features(signature) and not _takes_tokens(signature):
        [spec, *others] = signature.inputs
        if spec.kind == "O" and not others and (spec.shape[1:] or [1])[0] in (1, None):
            whole = (
                FeatureRow(r.where, ((spec, r.values),), r.label, False, r.id)
                for r in read_rows(path, rules)
            )
            return "table rows", whole  # the model has its own tokenizer
        if path.suffix.lower() in (".csv", ".tsv"):
            return "table rows", feature_rows(path, signature, rules)
    rows = read_rows(path, rules)
    if (first := next(rows, None)) is None:
        raise InputError(f"{path}: holds no samples. Put one on each line.")
    if steps and steps.takes_images:
        return "images", images.table_images(path, chain([first], rows), steps, rules)
    if not steps or not steps.takes_text or _names_an_image(first):
        raise _misfit(path, "images" if _names_an_image(first) else "text", signature)
    texts = (
        Text(row.where, row.values, row.label, steps, id=row.id) for row in chain([first], rows)
    )
    return "text pairs" if len(first.values) == 2 else "texts", texts


def spool(data: InMemory, scratch: Path) -> Path:
    """Write arrays that were given in Python to disk, where worker processes can read them."""
    path = scratch / "data"
    if isinstance(data, Mapping):
        _save(path.with_suffix(".npz"), data)
        return path.with_suffix(".npz")
    path.mkdir()
    for index, feed in zip(range(MAX_SAMPLES), data, strict=False):
        _save(path / f"{index:05}.npz", feed)
    return path


def _save(path: Path, feed: Any) -> None:
    if not isinstance(feed, Mapping):
        raise InputError("data must be a path, a dict of arrays by input name, or a list of dicts.")
    try:
        np.savez(path, **feed)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"data holds something that is not an array ({one_line(error, 120)}). For samples of "
            "different shapes, give a list of dicts."
        ) from error


def _takes_tokens(signature: Signature) -> bool:
    """Rather than a row of whole-number features, whose length is fixed."""
    specs = signature.inputs
    return bool(text_inputs(signature)) and (
        len(specs) > 1 or specs[0].fixed_size(1) is None or "ids" in specs[0].name
    )


def _misfit(path: Path, kind: str, signature: Signature) -> InputError:
    if kind == "text" and text_inputs(signature):
        return InputError(
            f"{path}: is text, but the model came without a {TOKENIZER_NAME}. "
            "Give `optimize` one with --tokenizer."
        )
    if kind == "images" and image_input(signature):
        return InputError(
            f"{path}: this bundle has no preprocessing for images. "
            "Give an .npz, or optimize again with images or the image flags."
        )
    return InputError(
        f"{path}: holds {kind}, but the model takes {signature.describe_inputs()}. "
        "Give an .npz with one array for each input."
    )


def _names_an_image(row: Row) -> bool:
    return images.is_image(Path(row.values[0][-20:]))


def _is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def _reservoir(stream: Iterator[Sample], chance: random.Random) -> tuple[list[Sample], int]:
    """A uniform choice of at most MAX_SAMPLES from a stream of any length, and that length."""
    kept: list[Sample] = []
    count = 0
    for count, sample in enumerate(stream, 1):
        if len(kept) < MAX_SAMPLES:
            kept.append(sample)
        elif (slot := chance.randrange(count)) < MAX_SAMPLES:
            kept[slot] = sample
    return kept, count
