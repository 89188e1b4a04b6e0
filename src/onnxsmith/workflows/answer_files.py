"""What `run` gives back, as JSON or as arrays in a file."""

import os
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from onnxsmith.bundle.answering import ANSWER_ENCODER
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Array
from onnxsmith.scratch import scratch_folder
from onnxsmith.tasks.relative_error import as_array
from onnxsmith.workflows.run import Answer, Running

_SUFFIXES = (".json", ".jsonl", ".npz")


def check_answer_file(path: Path, inputs: Sequence[str], bundle: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        raise InputError(f"{path}: give a file name that ends in {', '.join(_SUFFIXES)}.")
    if not path.parent.is_dir():
        raise InputError(f"{path}: its folder does not exist. Make it first.")
    taken = (Path(os.path.realpath(given)) for given in (*inputs, str(bundle)))
    if path.exists() and any(map(path.resolve().is_relative_to, taken)):
        raise InputError(f"{path}: belongs to the inputs or the bundle. Choose another output.")


def as_json(running: Running, answers: Iterable[Answer]) -> Iterator[bytes]:
    """One document, in pieces, so that a long file of inputs is never held in memory."""
    yield b'{"answers":['
    for index, answer in enumerate(answers):
        yield b",\n" * (index > 0) + _encode(running, answer)
    yield b'],"session":' + ANSWER_ENCODER.encode(running.session.info) + b"}\n"


def write_answers(path: Path, running: Running, answers: Iterable[Answer]) -> None:
    """The file appears whole or not at all."""
    with scratch_folder(path.parent) as scratch:
        with (unfinished := scratch / path.name).open("wb") as file:
            if path.suffix.lower() == ".npz":
                _write_arrays(file, running, answers)
            elif path.suffix.lower() == ".jsonl":
                file.writelines(_encode(running, answer) + b"\n" for answer in answers)
            else:
                file.writelines(as_json(running, answers))
        unfinished.replace(path)


def fields_of(running: Running, answer: Answer) -> dict[str, Any]:
    if answer.error:
        return {"error": _valid(answer.error)}
    return running.task.answer(answer.prediction, running.signature)


def _encode(running: Running, answer: Answer) -> bytes:
    own_id = {} if answer.id is None else {"id": answer.id}
    return ANSWER_ENCODER.encode(
        {"input": _valid(answer.input), **own_id, **fields_of(running, answer)}
    )


def _valid(text: str) -> str:
    """A file's name may be any bytes."""
    return text.encode(errors="replace").decode()


def _arrays(running: Running, answer: Answer) -> dict[str, Array]:
    task, names = running.task, [spec.name for spec in running.signature.outputs]
    outputs = dict(zip(names, map(as_array, answer.outputs), strict=True))
    outputs = task.arrays(outputs, answer.prediction, answer.is_text)
    return {
        name: np.atleast_1d(output.astype(str) if output.dtype == object else output)
        for name, output in outputs.items()
    }


def _write_arrays(file: BinaryIO, running: Running, answers: Iterable[Answer]) -> None:
    rows, ids, errors = [], [], []
    for answer in answers:
        rows.append({} if answer.error else _arrays(running, answer))
        ids.append(answer.id)
        errors.append(_valid(answer.error or ""))
    # A row that failed keeps its place.
    blanks = {
        name: np.full_like(part, np.nan) if part.dtype.kind == "f" else np.zeros_like(part)
        for name, part in next(filter(None, rows), {}).items()
    }
    columns = {name: [row.get(name, blank) for row in rows] for name, blank in blanks.items()}
    if any(each is not None for each in ids):
        columns.setdefault("input_id", [np.array(["" if each is None else each for each in ids])])
    if any(errors):
        columns.setdefault("input_error", [np.array(errors)])
    # Not numpy.savez, which takes an output called "file" for its own argument.
    with zipfile.ZipFile(file, "w") as archive:
        for name, parts in columns.items():
            is_ragged = len({part.shape[1:] for part in parts}) > 1
            numbered = {f"{name}_{index}": part for index, part in enumerate(parts)}
            for key, array in (numbered if is_ragged else {name: np.concatenate(parts)}).items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
