"""What `run` gives back, as JSON or as arrays in a file."""

import os
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from onnxsmith.bundle.answering import ANSWER_ENCODER
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Array
from onnxsmith.tasks.embedding import Embedding
from onnxsmith.tasks.outputs import as_array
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
    partial = path.with_name(f".onnxsmith-{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            if path.suffix.lower() == ".npz":
                _write_arrays(file, running, answers)
            elif path.suffix.lower() == ".jsonl":
                file.writelines(_encode(running, answer) + b"\n" for answer in answers)
            else:
                file.writelines(as_json(running, answers))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _encode(running: Running, answer: Answer) -> bytes:
    fields: dict[str, Any] = running.task.answer(answer.reading, running.signature)
    name = answer.input.encode(errors="replace").decode()  # a file's name may be any bytes
    return ANSWER_ENCODER.encode({"input": name, **fields})


def _write_arrays(file: BinaryIO, running: Running, answers: Iterable[Answer]) -> None:
    task, names = running.task, [port.name for port in running.signature.outputs]
    columns: dict[str, list[Array]] = defaultdict(list)
    for answer in answers:
        outputs = dict(zip(names, map(as_array, answer.outputs), strict=True))
        if isinstance(task, Embedding) and task.pooling:
            if answer.is_text:
                del outputs[names[task.output]]  # token vectors mean little without their tokens
            outputs.setdefault("embeddings", answer.reading[0])
        for name, output in outputs.items():
            columns[name].append(
                np.atleast_1d(output.astype(str) if output.dtype == object else output)
            )
    # Not numpy.savez, which takes an output called "file" for its own argument.
    with zipfile.ZipFile(file, "w") as archive:
        for name, parts in columns.items():
            is_ragged = len({part.shape[1:] for part in parts}) > 1
            numbered = {f"{name}_{index}": part for index, part in enumerate(parts)}
            for key, array in (numbered if is_ragged else {name: np.concatenate(parts)}).items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
