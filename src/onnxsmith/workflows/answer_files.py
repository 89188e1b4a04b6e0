"""What `run` gives back, as JSON, arrays or subtitles in a file."""

import os
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np

from onnxsmith.bundle.answering import ANSWER_ENCODER
from onnxsmith.data.video import Frame
from onnxsmith.errors import InputError, OnnxsmithError
from onnxsmith.files import unused_path
from onnxsmith.model.signature import Array
from onnxsmith.progress import current_progress
from onnxsmith.scratch import scratch_folder
from onnxsmith.tasks.predictions import Predictions
from onnxsmith.tasks.relative_error import as_array
from onnxsmith.workflows.run import Answer, Running

_SUFFIXES = (".json", ".jsonl", ".npz", ".srt")


def check_answer_file(path: Path, inputs: Sequence[str], bundle: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        raise InputError(f"{path}: give a file name that ends in {', '.join(_SUFFIXES)}.")
    if not path.parent.is_dir():
        raise InputError(f"{path}: its folder does not exist. Make it first.")
    taken = (Path(os.path.realpath(given)) for given in (*inputs, str(bundle)))
    if path.exists() and any(map(path.resolve().is_relative_to, taken)):
        raise InputError(f"{path}: belongs to the inputs or the bundle. Choose another output.")


def as_json(running: Running, answers: Iterable[Answer]) -> Iterator[bytes]:
    """One document, in pieces. A failure after the first answer ends it with an `error`."""
    opening = b'{"answers":['
    try:
        for answer in answers:
            yield opening + _encode(answer)
            opening = b",\n"
    except (OnnxsmithError, OSError, KeyboardInterrupt) as error:
        if opening == b",\n":
            yield b'],"error":%b}\n' % ANSWER_ENCODER.encode(_valid(str(error) or "Interrupted."))
        raise
    rest = ANSWER_ENCODER.encode(
        {"session": running.session.info, "timing": running.timing.document()}
    )
    yield opening.removeprefix(b",\n") + b"]," + rest[1:] + b"\n"


def write_answers(path: Path, running: Running, answers: Iterable[Answer]) -> None:
    """The file appears whole or not at all."""
    if path.suffix.lower() == ".jsonl":
        _write_lines(path, answers)
        return
    with scratch_folder(path.parent) as scratch:
        with (unfinished := scratch / path.name).open("wb") as file:
            if path.suffix.lower() == ".npz":
                _write_arrays(file, answers, scratch)
            elif path.suffix.lower() == ".srt":
                file.write(_subtitles(path, answers).encode())
            else:
                file.writelines(as_json(running, answers))
        unfinished.replace(path)


def fields_of(answer: Answer) -> dict[str, Any]:
    if answer.error:
        return {"error": _valid(answer.error)}
    return answer.task.answer(answer.result.prediction, answer.signature)


def _subtitles(path: Path, answers: Iterable[Answer]) -> str:
    first, *others = islice(answers, 2)
    if others:
        raise InputError(
            f"{path}: holds the subtitles of one recording. Give one, or a .json file."
        )
    return first.task.subtitles(first.result.prediction)


def _write_lines(path: Path, answers: Iterable[Answer]) -> None:
    """Into a file beside it, which can be followed meanwhile and outlasts a failure."""
    lines = (_encode(answer) + b"\n" for answer in answers)
    first = next(lines, b"")
    with (unfinished := unused_path(path.parent, path.stem, ".partial.jsonl")).open("xb") as file:
        try:
            for line in chain([first], lines):
                file.write(line)
                file.flush()
        except BaseException:
            current_progress().warn(f"The answers so far are in {unfinished}.")
            raise
    unfinished.replace(path)


def _encode(answer: Answer) -> bytes:
    own: dict[str, Any] = {"input": _valid(answer.input)}
    if answer.id is not None:
        own["id"] = answer.id
    if isinstance(sample := answer.result.sample, Frame) and sample.moment:
        own |= {"frame": sample.moment.frame, "seconds": sample.moment.seconds}
    return ANSWER_ENCODER.encode(own | fields_of(answer))


def _valid(text: str) -> str:
    """A file's name may be any bytes."""
    return text.encode(errors="replace").decode()


def _arrays(answer: Answer) -> dict[str, Array]:
    result, names = answer.result, [spec.name for spec in answer.signature.outputs]
    outputs = dict(zip(names, map(as_array, result.outputs), strict=False))  # a transcript has none
    outputs = answer.task.arrays(outputs, result.prediction, answer.is_text)
    return {
        name: np.atleast_1d(output.astype(str) if output.dtype == object else output)
        for name, output in outputs.items()
    }


@dataclass
class _Column:
    """An array of the file. Its parts wait on the disk, since its header needs their number."""

    blank: Array  # keeps the place of a row that has failed
    dtype: np.dtype[Any]
    is_ragged: bool = False
    rows: int = 0
    parts: int = 0

    def add(self, part: Array) -> None:
        self.is_ragged |= part.shape[1:] != self.blank.shape[1:]
        self.dtype = np.result_type(self.dtype, part.dtype)
        self.rows, self.parts = self.rows + len(part), self.parts + 1


def _write_arrays(file: BinaryIO, answers: Iterable[Answer], scratch: Path) -> None:
    ids, errors = [], []
    columns: dict[str, _Column] = {}

    def rows() -> Iterator[Any]:
        for answer in answers:
            ids.append(answer.id)
            errors.append(_valid(answer.error or ""))
            row = {} if answer.error else _arrays(answer)
            for name, part in row.items():
                if name not in columns:
                    is_float = part.dtype.kind == "f"
                    blank = np.full_like(part, np.nan) if is_float else np.zeros_like(part)
                    columns[name] = _Column(blank, part.dtype)
                columns[name].add(part)
            yield list(row.items())

    kept: Any = Predictions.write(scratch / "rows", rows())
    notes = {}
    if any(each is not None for each in ids):
        notes["input_id"] = np.array(["" if each is None else each for each in ids])
    if any(errors):
        notes["input_error"] = np.array(errors)
    # Not numpy.savez, which takes an output called "file" for its own argument.
    with zipfile.ZipFile(file, "w") as archive:

        def member(name: str) -> IO[bytes]:
            return archive.open(f"{name}.npy", "w", force_zip64=True)

        for name, column in columns.items():
            parts = (dict(row).get(name, column.blank) for row in kept)
            if column.is_ragged:
                for index, part in enumerate(parts):
                    with member(f"{name}_{index}") as own:
                        np.save(own, part, allow_pickle=False)
                continue
            count = column.rows + (len(ids) - column.parts) * len(column.blank)
            shape = (count, *column.blank.shape[1:])
            with member(name) as own:
                header = {"descr": column.dtype.str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(own, header)
                own.writelines(part.astype(column.dtype).tobytes() for part in parts)
        for name in notes.keys() - columns.keys():
            with member(name) as own:
                np.save(own, notes[name], allow_pickle=False)
