"""Samples from NumPy's files: one `.npz` or `.npy` of many samples, or a folder of feeds."""

import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxsmith.data.samples import FileSample, Sample, SomeRows
from onnxsmith.errors import InputError, one_line
from onnxsmith.model.signature import Array, Feed, Signature, TensorSpec, format_shape

LABELS_KEY = "labels"
MAX_FEED_BYTES = 2**31
_UNNAMED = "arr_0"  # as after np.savez(path, x)


@dataclass(frozen=True)
class FeedFile(FileSample):
    """A file that is one whole feed."""

    signature: Signature
    label: Any

    def feeds(self) -> list[Feed]:
        with opened_feed(self.path) as archive:
            keys = _keys_for_inputs(list(archive), self.signature, self.path)
            return [
                {
                    spec.name: fit_to_spec(archive[keys[spec.name]], spec, self.name)
                    for spec in self.signature.inputs
                }
            ]


@dataclass(frozen=True)
class ArrayRows:
    """Consecutive rows of arrays that were unpacked from an `.npz`."""

    origin: str
    arrays: tuple[tuple[TensorSpec, Path], ...]
    start: int
    count: int
    label: Any

    @property
    def name(self) -> str:
        return f"{self.origin}, sample {self.start}"

    def feeds(self) -> list[Feed]:
        feed = {}
        for spec, path in self.arrays:
            # Mapped anew each time, so that pages once read do not stay in this process.
            array = np.load(path, mmap_mode="r")
            if array.ndim == 0:
                rows = array
            elif _holds_whole_feeds(array, spec):
                rows = array[self.start]
            else:
                rows = array[np.arange(self.start, self.start + self.count) % len(array)]
            feed[spec.name] = fit_to_spec(np.array(rows), spec, self.name)
        return [feed]


def feed_file(path: Path, signature: Signature) -> FeedFile:
    with opened_feed(path) as archive:
        label = archive[LABELS_KEY] if _has_labels(list(archive), signature) else None
    return FeedFile(path, signature, label)


@contextmanager
def opened_feed(path: Path) -> Iterator[Any]:
    """An `.npz` or an `.npy` that may be read into memory."""
    with _reading(path):
        if is_npy(path):
            if path.stat().st_size > MAX_FEED_BYTES:
                raise InputError(f"{path}: is over 2 GB, the limit for one feed. Split it.")
            yield {_UNNAMED: np.array(np.lib.format.open_memmap(path, "r"))}
            return
        with zipfile.ZipFile(path) as members:
            if sum(member.file_size for member in members.infolist()) > MAX_FEED_BYTES:
                raise InputError(f"{path}: unpacks to over 2 GB, the limit for one feed. Split it.")
        with np.load(path) as archive:
            yield archive


def is_npy(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def npy_samples(path: Path, files: list[Path], signature: Signature) -> Iterator[Sample]:
    """A file for each input, by its name; or else files for the only input."""
    named, names = {file.stem: file for file in files}, [spec.name for spec in signature.inputs]
    if path.is_dir() and set(names) <= named.keys():
        kept = {key: named[key] for key in (*names, LABELS_KEY) if key in named}
        return _rows(path, kept, signature)
    if len(names) > 1:
        raise InputError(
            f"{path}: an .npy holds one array, but the model takes {signature.describe_inputs()}. "
            "Give an .npz, or a folder with an .npy named after each input."
        )
    with _reading(files[0]):
        rank = np.lib.format.open_memmap(files[0], "r").ndim
    if path.is_dir() or rank == len(signature.inputs[0].shape) - 1:  # one sample, with no batch
        return (FeedFile(file, signature, None) for file in files)
    return _rows(path, {names[0]: path}, signature)


def row_names(sample: Sample) -> list[str]:
    """Of an archive's rows, where a fixed batch makes one feed of several. Else empty."""
    whole = sample.whole if isinstance(sample, SomeRows) else sample
    if not isinstance(whole, ArrayRows) or whole.count == 1:
        return []
    count = len(sample.rows) if isinstance(sample, SomeRows) else whole.count
    return [replace(whole, start=whole.start + row, count=1).name for row in range(count)]


def archive_rows(path: Path, signature: Signature, scratch: Path) -> Iterator[Sample]:
    """The samples along the first axis. Arrays are unpacked to disk, never into memory."""
    with _reading(path):
        files = _unpack(path, signature, Path(tempfile.mkdtemp(dir=scratch)))
    return _rows(path, files, signature)


def _rows(path: Path, files: dict[str, Path], signature: Signature) -> Iterator[Sample]:
    with _reading(path):
        mapped = {key: np.lib.format.open_memmap(file, "r") for key, file in files.items()}
    lengths = {key: len(array) for key, array in mapped.items() if array.ndim > 0}
    if len(set(lengths.values())) != 1:
        found = ", ".join(f"{key!r} is {format_shape(a.shape)}" for key, a in mapped.items())
        raise InputError(
            f"{path}: the arrays do not hold the same number of samples ({found}). "
            "Put the samples along the first axis of each."
        )
    [length] = set(lengths.values())
    count = _rows_per_feed(mapped, signature)
    labels = mapped[LABELS_KEY] if _has_labels(mapped, signature) else None
    if labels is not None and labels.ndim == 0:
        raise InputError(f"{path}: 'labels' is a single value. Give one for each sample.")
    arrays = tuple((spec, files[spec.name]) for spec in signature.inputs)
    for start in range(0, length, count):
        # The last batch of a fixed size is filled up from the start.
        rows = np.arange(start, start + count) % length
        sample = ArrayRows(
            str(path), arrays, start, count, None if labels is None else np.array(labels[rows])
        )
        yield (
            sample
            if start + count <= length
            else SomeRows(sample, count, tuple(range(length - start)))
        )


def _unpack(path: Path, signature: Signature, folder: Path) -> dict[str, Path]:
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        keys = _keys_for_inputs(members, signature, path)
        if _has_labels(members, signature):
            keys[LABELS_KEY] = LABELS_KEY
        size = sum(members[key].file_size for key in keys.values())
        if size > shutil.disk_usage(folder).free / 2:
            raise InputError(
                f"{path}: unpacks to {size / 1e9:.1f} GB, over half of the free temporary space. "
                "Give fewer samples, or point TMPDIR at a larger disk."
            )
        files = {name: folder / f"{index}.npy" for index, name in enumerate(keys)}
        for name, key in keys.items():
            with archive.open(members[key]) as packed, files[name].open("wb") as unpacked:
                shutil.copyfileobj(packed, unpacked)
    return files


def _holds_whole_feeds(array: Array, spec: TensorSpec) -> bool:
    """One axis more than the input has: each row is a feed, batch axis included."""
    return array.ndim == len(spec.shape) + 1


def _rows_per_feed(arrays: Mapping[str, Array], signature: Signature) -> int:
    batched = [p for p in signature.inputs if not _holds_whole_feeds(arrays[p.name], p)]
    return max((spec.fixed_size(0) or 1 for spec in batched), default=1)


def _has_labels(keys: Collection[str], signature: Signature) -> bool:
    return LABELS_KEY in keys and all(spec.name != LABELS_KEY for spec in signature.inputs)


def _keys_for_inputs(keys: Collection[str], signature: Signature, path: Path) -> dict[str, str]:
    names = [spec.name for spec in signature.inputs]
    if len(names) == 1 and set(keys) - {LABELS_KEY} == {_UNNAMED}:
        return {names[0]: _UNNAMED}
    if missing := [name for name in names if name not in keys]:
        raise InputError(
            f"{path}: has no array named {missing[0]!r}; it holds {sorted(keys)}. "
            f"Save one array for each of the model's inputs: {signature.describe_inputs()}."
        )
    misspelt = [key for key in keys if key.lower() in ("y", "label", "labels", "target", "targets")]
    if LABELS_KEY not in keys and (stray := set(misspelt) - set(names)):
        raise InputError(f"{path}: holds {min(stray)!r}. If these are labels, name them 'labels'.")
    return {name: name for name in names}


def fit_to_spec(array: Array, spec: TensorSpec, where: str) -> Array:
    """Convert between number types where no meaning is lost, and check the shape."""
    if not spec.accepts_shape(array.shape) and spec.accepts_shape((1, *array.shape)):
        array = array[np.newaxis]
    if not spec.accepts_shape(array.shape):
        raise InputError(
            f"{where}: has shape {format_shape(array.shape)} for the input {spec}. "
            "Save the arrays in the model's layout."
        )
    if spec.dtype is None or array.dtype == spec.dtype:
        return array
    if spec.kind == "O" and array.dtype.kind in "US":
        return array.astype(str).astype(object)
    # Bytes for a float input are most likely pixels that were never normalised.
    raw_pixels = array.dtype == np.uint8 and spec.kind == "f" and array.ndim >= 3
    if array.dtype.kind in "biuf" and spec.kind != "O" and not raw_pixels:
        with np.errstate(invalid="ignore", over="ignore"):
            converted = array.astype(spec.dtype)
        if spec.kind == "f" and np.array_equal(np.isfinite(converted), np.isfinite(array)):
            return converted
        if np.array_equal(converted, array):
            return converted
    raise InputError(
        f"{where}: holds {array.dtype} values that do not fit the input {spec}. "
        "Save the values just as the model takes them."
    )


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError) as error:
        kind = ".npy" if is_npy(path) else ".npz"
        raise InputError(
            f"{path}: is not a readable {kind} of plain arrays ({one_line(error, 160)}). Save it "
            f"with NumPy; for samples of different shapes, use a folder with one {kind} each."
        ) from error
