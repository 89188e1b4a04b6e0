"""Open whatever the user gave as data."""

import heapq
import random
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from onnxsmith.data import arrays, images
from onnxsmith.data.annotations import coco_images
from onnxsmith.data.audio import folder_recordings, table_recordings
from onnxsmith.data.audio_preprocessing import AudioPreprocessing
from onnxsmith.data.beir import qrels_of
from onnxsmith.data.columns import Row
from onnxsmith.data.delimited import SAMPLING, RowRules, opened_text
from onnxsmith.data.features import FeatureRow, feature_rows, takes_features
from onnxsmith.data.folders import visible_files
from onnxsmith.data.image_preprocessing import image_input
from onnxsmith.data.input_files import InputFile, table_files
from onnxsmith.data.inputs import Preprocessing
from onnxsmith.data.recorded_runs import RecordedRun, recorded_runs
from onnxsmith.data.recordings import AUDIO_SUFFIXES, is_audio
from onnxsmith.data.samples import MAX_SAMPLES, Sample, Samples, group_lot, group_of
from onnxsmith.data.tables import TABLE_SUFFIXES, read_rows
from onnxsmith.data.text_preprocessing import TOKENIZER_NAME
from onnxsmith.data.text_settings import text_inputs
from onnxsmith.data.texts import Text
from onnxsmith.data.typed_tables import TYPED_SUFFIXES
from onnxsmith.data.ultralytics_data import YAML_SUFFIXES, listed_images, listed_names
from onnxsmith.data.video import every_frame, is_video, sampled_frames
from onnxsmith.errors import InputError, one_line
from onnxsmith.model.signature import Signature
from onnxsmith.progress import current_progress

InMemory = Mapping[str, Any] | Iterable[Mapping[str, Any]]
_IMAGE_FORMS = "images or a folder of them, a table of their names, COCO JSON, data.yaml or a video"
_AUDIO_FORMS = "WAV, FLAC, MP3, Ogg or M4A files, a folder of them, or a table of their names"
_AUDIO_TABLES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")  # as Hugging Face has them
_TEXT_FORMS = "TXT, CSV, TSV, xlsx, JSONL, JSON, Parquet, CoNLL or a BEIR folder"
_COCO_KEY, _JSON_START = re.compile(r'"(images|annotations|categories)"\s*:\s*\[\s*\{'), 100_000
_ARRAY_FORMS = "an .npz or .npy, a folder of those, or a table of features"


def is_data_name(name: str | Path) -> bool:
    path = Path(name)
    is_listed = path.suffix.lower() in (*TABLE_SUFFIXES, *YAML_SUFFIXES)
    return is_listed or any(
        kind(path) for kind in (_is_arrays, images.is_image, is_audio, is_video)
    )


def data_files(
    path: Path, steps: Preprocessing | None = None, own: Collection[str] = ()
) -> list[Path]:
    """The file itself, or a folder's files of one kind.

    Args:
        path: What the user gave.
        steps: The model's, if they are known, so that an error names the forms that suit it.
        own: The suffixes of further kinds of input, beside those of `steps`.
    """
    if suffixes := (*own, *(steps.suffixes if steps else ())):
        among = [path] if path.is_file() else visible_files(path)
        if found := [file for file in among if file.suffix.lower() in suffixes]:
            return found
    if path.is_file():
        if not is_data_name(path):
            raise InputError(f"{path}: is not a kind of data that can be read. {_advice(steps)}")
        return [path]
    if not path.is_dir():
        raise InputError(f"{path}: no such file or folder. Check its name.")
    if runs := recorded_runs(path):
        return runs
    if qrels := qrels_of(path):
        return [qrels]
    files = list(visible_files(path))
    kinds = (_is_npz, images.is_image, arrays.is_npy, is_audio, is_video)
    feeds, pictures, *others = (list(filter(kind, files)) for kind in kinds)
    if feeds and pictures:
        raise InputError(f"{path}: holds both images and .npz files. Give a folder of one kind.")
    if not (found := next(filter(None, (feeds, pictures, *others)), [])):
        raise InputError(f"{path}: is no folder of samples. {_advice(steps)}")
    return found


def _advice(steps: Preprocessing | None) -> str:
    if steps is None:
        return "Give a table, or a file or folder of the model's inputs; docs/inputs.md lists them."
    return f"Give {_forms(steps)}; or {_ARRAY_FORMS}."


def _forms(steps: Preprocessing) -> str:
    return _TEXT_FORMS if steps.takes_text else _AUDIO_FORMS if steps.takes_audio else _IMAGE_FORMS


def needs_preprocessing(path: Path) -> bool:
    first = data_files(path)[0]
    return first.is_file() and not _is_arrays(first)


def holds_images(path: Path, rules: RowRules = SAMPLING) -> bool:
    """Itself, or as a list of their names."""
    first = data_files(path)[0]
    if first.suffix.lower() not in TABLE_SUFFIXES or is_coco(first):
        return first.is_file() and not _is_arrays(first)
    row = next(read_rows(first, rules), None)
    return row is not None and _names_an_image(row)


def open_samples(
    path: Path,
    signature: Signature,
    steps: Preprocessing | None,
    scratch: Path,
    seed: int,
    rules: RowRules = SAMPLING,
) -> Samples:
    if steps and steps.takes_audio:
        path = next(filter(Path.is_file, (path / name for name in _AUDIO_TABLES)), path)
    kind, stream = stream_samples(path, signature, steps, scratch, rules)
    items, available = _reservoir(stream, seed)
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
        labels_from_folders=kind in ("images", "recordings") and path.is_dir(),
        available=available,
        class_names=listed_names(path) if path.suffix.lower() in YAML_SUFFIXES else {},
    )


def stream_samples(
    path: Path,
    signature: Signature,
    steps: Preprocessing | None,
    scratch: Path,
    rules: RowRules = SAMPLING,
) -> tuple[str, Iterator[Sample]]:
    """The kind of the samples, and all of them in the order of the file."""
    first, *_ = files = data_files(path, steps)
    if isinstance(steps, AudioPreprocessing) and first.suffix.lower() in steps.suffixes:
        return "recordings", folder_recordings(path, files, steps, rules, scratch)
    if steps and first.suffix.lower() in steps.suffixes:
        return steps.noun, (InputFile(file, None, steps) for file in files)
    if first.is_dir():
        return "arrays", (RecordedRun(folder, signature) for folder in files)
    if arrays.is_npy(first):
        return "arrays", arrays.npy_samples(path, files, signature)
    if _is_npz(first):
        if path.is_dir():
            return "arrays", (arrays.feed_file(file, signature) for file in files)
        return "arrays", arrays.archive_rows(path, signature, scratch)
    if first.suffix.lower() in TABLE_SUFFIXES and not is_coco(first, steps):
        return _table_samples(first, signature, steps, scratch, rules)
    if not steps or not steps.takes_images or is_audio(first):
        raise _misfit(path, "recordings" if is_audio(first) else "images", signature, steps)
    return "images", _image_samples(path, files, steps, scratch, rules)


def _image_samples(
    path: Path, files: list[Path], steps: Preprocessing, scratch: Path, rules: RowRules
) -> Iterator[Sample]:
    if is_video(files[0]):
        if rules.every_row:
            return (frame for video in files for frame in every_frame(video, steps))
        return sampled_frames(files, steps, scratch)
    if path.is_dir():
        if any(map(is_video, visible_files(path))):
            current_progress().warn(f"{path}: has images, so its videos are left out. Name those.")
        return images.paired_images(path, files, steps, rules)
    if path.suffix.lower() in YAML_SUFFIXES:
        return (images.ImageSample(each, None, steps) for each in listed_images(path))
    if images.is_image(path):
        return iter([images.ImageSample(path, None, steps)])
    return coco_images(path, steps)


def _table_samples(
    path: Path, signature: Signature, steps: Preprocessing | None, scratch: Path, rules: RowRules
) -> tuple[str, Iterator[Sample]]:
    if steps is None and takes_features(signature) and not _takes_tokens(signature):
        [spec, *others] = signature.inputs
        if spec.kind == "O" and not others and (spec.shape[1:] or [1])[0] in (1, None):
            whole = (
                FeatureRow(r.where, ((spec, r.values),), r.label, False, r.id)
                for r in read_rows(path, rules)
            )
            return "table rows", whole  # the model has its own tokenizer
        if path.suffix.lower() in (".csv", ".tsv", *TYPED_SUFFIXES):
            return "table rows", feature_rows(path, signature, rules)
    rest = read_rows(path, rules)
    if (first := next(rest, None)) is None:
        raise InputError(f"{path}: holds no samples. Put one on each line.")
    rows = chain([first], rest)
    if steps and steps.takes_images:
        return "images", table_files(path, rows, images.ImageSample, steps, rules, scratch)
    if isinstance(steps, AudioPreprocessing):
        return "recordings", table_recordings(path, rows, steps, rules, scratch)
    if _names_a_recording(first):
        raise _misfit(path, "recordings", signature, steps)
    if not steps or not steps.takes_text or _names_an_image(first):
        raise _misfit(path, "images" if _names_an_image(first) else "text", signature, steps)
    texts = (Text(r.where, r.values, r.label, steps, id=r.id, group=r.group) for r in rows)
    return "text pairs" if len(first.values) == 2 else "texts", texts


def is_coco(path: Path, steps: Preprocessing | None = None) -> bool:
    """Rather than a list of records, or SQuAD."""
    if path.suffix.lower() != ".json":
        return False
    with opened_text(path) as file:
        start = file.read(_JSON_START).lstrip()
    if steps and steps.takes_images:
        return not start.startswith("[")
    return start.startswith("{") and _COCO_KEY.search(start) is not None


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


def _misfit(path: Path, kind: str, signature: Signature, steps: Preprocessing | None) -> InputError:
    if steps and (steps.takes_text or steps.takes_audio or kind == "recordings"):
        noun = steps.noun
        return InputError(
            f"{path}: holds no {noun}, and the model takes {noun}. Give {_forms(steps)}."
        )
    if kind == "recordings":
        return InputError(
            f"{path}: holds recordings, but nothing says how the model takes them. Put its "
            "preprocessor_config.json beside it, or give arrays that you have prepared."
        )
    if kind == "text" and text_inputs(signature):
        return InputError(
            f"{path}: is text, but the model came without a {TOKENIZER_NAME}. "
            "Give `optimize` one with --tokenizer."
        )
    if kind == "images" and image_input(signature):
        return InputError(
            f"{path}: the model has no preprocessing for images. "
            "Give an .npz, or optimize it with images or the image flags."
        )
    return InputError(
        f"{path}: holds {kind}, but the model takes {signature.describe_inputs()}. "
        "Give an .npz with one array for each input."
    )


def _names_an_image(row: Row) -> bool:
    return images.ends_as_an_image(row.values[0])


def _names_a_recording(row: Row) -> bool:
    return row.values[0].lower().endswith(AUDIO_SUFFIXES) and " " not in row.values[0]


def _is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def _is_arrays(path: Path) -> bool:
    return _is_npz(path) or arrays.is_npy(path)


def _reservoir(stream: Iterator[Sample], seed: int) -> tuple[list[Sample], int]:
    """A random choice of at most MAX_SAMPLES from a stream of any length, and that length.

    The samples of a group draw one lot, so that a query keeps its passages.
    """
    chance, count = random.Random(seed), 0
    kept: list[tuple[float, int, Sample]] = []
    for count, sample in enumerate(stream, 1):
        group = group_of(sample)
        lot = chance.random() if group is None else group_lot(group, seed)
        keep = heapq.heappush if len(kept) < MAX_SAMPLES else heapq.heappushpop
        keep(kept, (lot, count, sample))
    return [sample for *_, sample in sorted(kept, key=lambda entry: entry[1])], count
