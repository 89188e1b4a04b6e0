"""`run`: photos, text or arrays through a bundle's own preprocessing, to answers."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxsmith.bundle.answering import bundled_preprocessing, refuse_language_model, sure_boxes
from onnxsmith.bundle.loading import load
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.data.photos import Photo
from onnxsmith.data.reading import data_files, is_data_name, stream_samples
from onnxsmith.data.samples import Sample, counted_rows
from onnxsmith.data.text_preprocessing import TextPreprocessing
from onnxsmith.data.texts import Text, joined
from onnxsmith.errors import BundleError, InputError
from onnxsmith.model.signature import Outputs, Signature
from onnxsmith.tasks.base import read_answer
from onnxsmith.tasks.catalogue import AnyTask
from onnxsmith.tasks.detection import Detection
from onnxsmith.tasks.embedding import Embedding
from onnxsmith.tasks.outputs import AnyOutputs


@dataclass(frozen=True)
class Answer:
    input: str  # the text itself, or where the photo or the arrays are
    is_text: bool
    outputs: Outputs
    reading: Outputs  # in the task's terms
    photo: Path | None = None


class Running:
    """A loaded bundle, or a plain ONNX file, with what it takes to feed and to read it."""

    def __init__(
        self, path: Path, min_score: float, strict: bool, threads: int | None, remote: str | None
    ) -> None:
        if not 0 <= min_score <= 1:
            raise InputError(
                f"--min-score is {min_score:g}. Give a share from 0 to 1, such as 0.4."
            )
        self._min_score = min_score
        manifest = read_manifest(path) if path.is_dir() else None
        if manifest:
            refuse_language_model(path, manifest)
        self.session = load(path, strict=strict, threads=threads, remote=remote)
        ports = (self.session.get_inputs(), self.session.get_outputs())
        self.signature = Signature(*map(tuple, ports))
        self.task: AnyTask = manifest.task if manifest else AnyOutputs()
        self._steps = bundled_preprocessing(path, manifest) if manifest else None

    def answers(self, inputs: Sequence[str]) -> Iterator[Answer]:
        """An input is a file or a folder; for a text model, anything else is a text."""
        for given in inputs:
            if not self._is_text(given):
                data_files(Path(given))  # refuse a wrong path before any answer is shown
        with tempfile.TemporaryDirectory(prefix="onnxsmith-") as scratch:
            for given in inputs:
                kind, samples = self._samples(given, Path(scratch))
                repeats = self._steps.batch if self._steps and kind != "arrays" else 1
                for sample in samples:
                    yield from self._answer(sample, repeats)

    def _is_text(self, given: str) -> bool:
        # Not Path.exists, which raises for a text longer than a file name can be.
        if not isinstance(self._steps, TextPreprocessing) or os.path.exists(given):  # noqa: PTH110
            return False
        is_like_a_path = is_data_name(given) or ("/" in given and " " not in given)
        return not is_like_a_path

    def _samples(self, given: str, scratch: Path) -> tuple[str, Iterator[Sample]]:
        if not self._is_text(given):
            return stream_samples(Path(given), self.signature, self._steps, scratch)
        assert isinstance(self._steps, TextPreprocessing)
        if not given.strip() or given != given.encode(errors="replace").decode():
            raise InputError(f"The text {given!r} is empty or not UTF-8. Give a text or a file.")
        return "texts", iter([Text(given, (given,), None, self._steps)])

    def _answer(self, sample: Sample, repeats: int) -> Iterator[Answer]:
        names = [sample.name]
        if isinstance(sample, Text):
            reads_each_alone = isinstance(self.task, Embedding)
            names = list(sample.texts) if reads_each_alone else [" | ".join(sample.texts)]
            sample = sample if reads_each_alone else joined(sample)
        for name, feed in zip(names, sample.feeds(), strict=True):
            try:
                outputs = self.session.run(None, feed)
            except BundleError:
                raise
            except InputError as error:
                raise InputError(f"{sample.name}: {error}") from error
            reading = read_answer(self.task, feed, outputs, sample, repeats)
            photo = sample.path if isinstance(sample, Photo) else None
            if isinstance(self.task, Detection):
                reading = sure_boxes(reading, self._min_score, self._steps, photo)
            outputs = counted_rows(outputs, sample, repeats)
            yield Answer(name, isinstance(sample, Text), outputs, reading, photo)
