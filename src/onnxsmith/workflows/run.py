"""`run`: images, text or arrays through a bundle's own preprocessing, to answers."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from onnxsmith.bundle.session import Session
from onnxsmith.data.arrays import ArrayRows
from onnxsmith.data.delimited import RowId, RowRules
from onnxsmith.data.images import ImageSample
from onnxsmith.data.reading import data_files, is_data_name, stream_samples
from onnxsmith.data.samples import Sample, SomeRows, counted_rows
from onnxsmith.data.tables import TABLE_SUFFIXES
from onnxsmith.data.texts import Text, joined
from onnxsmith.errors import BundleError, InputError
from onnxsmith.model.signature import Outputs, Signature
from onnxsmith.progress import Prefixed, current_progress, reporting_to
from onnxsmith.scratch import scratch_folder


@dataclass(frozen=True)
class Answer:
    input: str  # the text itself, or where the image or the arrays are
    id: RowId
    is_text: bool = False
    outputs: Outputs = field(default_factory=list)
    prediction: Outputs = field(default_factory=list)  # in the task's terms
    image: Path | None = None
    error: str | None = None  # why it has no outputs


class Running:
    """A loaded bundle, or a plain ONNX file, with what it takes to feed and to read it."""

    def __init__(
        self, session: Session, min_score: float, prompt_name: str | None, header: bool | None
    ) -> None:
        if not 0 <= min_score <= 1:
            raise InputError(
                f"--min-score is {min_score:g}. Give a share from 0 to 1, such as 0.4."
            )
        self.session, self._min_score = session, min_score
        self.signature = Signature(tuple(session.get_inputs()), tuple(session.get_outputs()))
        self.task, self._steps = session.pipeline.task, session.pipeline.steps
        self._rules = RowRules(every_row=True, header=header)
        self.failures = 0
        if prompt_name is not None:
            if not self._steps:
                raise InputError("The model takes no text. Leave out --prompt-name.")
            self._steps = self._steps.with_prompt(prompt_name)
            self.task = self.task.after(self._steps)
        self._pipeline = self.task.pipeline(self._steps)

    def answers(self, inputs: Sequence[str]) -> Iterator[Answer]:
        """One for each row, in order; one that fails has an `error`, unless they all do.

        An input is a file or a folder; for a text model, anything else is a text.
        """
        held_back: list[Answer] | None = []  # until one succeeds
        for answer in self._every_answer(inputs):
            if answer.error and held_back is not None:
                held_back.append(answer)
                continue
            for each in (*(held_back or ()), answer):
                if each.error:
                    self.failures += 1
                    current_progress().warn(each.error)
                yield each
            held_back = None
        if held_back:
            raise InputError(held_back[0].error)

    def _every_answer(self, inputs: Sequence[str]) -> Iterator[Answer]:
        with scratch_folder() as scratch:
            for given in inputs:
                self._check(given, scratch)
            for given in inputs:
                kind, samples = self._samples(given, scratch)
                repeats = self._steps.batch if self._steps and kind != "arrays" else 1
                for sample in samples:
                    yield from self._answers_to(sample, repeats)

    def _check(self, given: str, scratch: Path) -> None:
        """A wrong path or a broken table is refused before any work is done that it would waste."""
        is_text, own = self._is_text(given), self._steps.suffixes if self._steps else ()
        if is_text or data_files(Path(given), own)[0].suffix.lower() in TABLE_SUFFIXES:
            with reporting_to(Prefixed(current_progress(), given, is_quiet=True)):
                deque(self._samples(given, scratch)[1], maxlen=0)

    def _is_text(self, given: str) -> bool:
        # Not Path.exists, which raises for a text longer than a file name can be.
        if not (self._steps and self._steps.takes_text) or os.path.exists(given):  # noqa: PTH110
            return False
        is_like_a_path = is_data_name(given) or ("/" in given and " " not in given)
        return not is_like_a_path

    def _samples(self, given: str, scratch: Path) -> tuple[str, Iterator[Sample]]:
        if not self._is_text(given):
            return stream_samples(Path(given), self.signature, self._steps, scratch, self._rules)
        assert self._steps is not None
        if given != given.encode(errors="replace").decode():
            raise InputError(f"The text {given!r} is not UTF-8. Give a text or a file.")
        return "texts", iter([Text(repr(given), (given,), None, self._steps)])

    def _answers_to(self, sample: Sample, repeats: int) -> Iterator[Answer]:
        parts = [sample]
        if isinstance(sample, Text):  # an embedding model reads each text of a pair alone
            alone = [replace(sample, texts=(text,)) for text in sample.texts]
            parts = [joined(sample)] if self.task.joins_pairs else [*alone]
        for part in parts:
            name = " | ".join(part.texts) if isinstance(part, Text) else part.name
            empty = Answer(name, getattr(part, "id", None), isinstance(part, Text))
            try:
                yield from self._answer(part, repeats, empty)
            except BundleError:
                raise
            except InputError as error:
                for row in _rows_of(part) or [name]:
                    yield replace(empty, input=row, error=str(error))

    def _answer(self, sample: Sample, repeats: int, empty: Answer) -> list[Answer]:
        feed, outputs = self._pipeline.run(self.session.graphs, sample)
        parts = [(empty.input, sample)]
        size = len(next(iter(feed.values()))) if (rows := _rows_of(sample)) else 0
        if rows and all(np.shape(output)[:1] == (size,) for output in outputs):
            parts = [(name, SomeRows(sample, size, (row,))) for row, name in enumerate(rows)]
        image, answers = sample.path if isinstance(sample, ImageSample) else None, []
        for name, part in parts:
            try:
                terms = (part, repeats, self._min_score, image)
                prediction = self._pipeline.postprocess(feed, outputs, *terms)
            except InputError as error:
                answers.append(replace(empty, input=name, error=str(error)))
                continue
            own = counted_rows(outputs, part, repeats)
            answers.append(
                replace(empty, input=name, outputs=own, prediction=prediction, image=image)
            )
        return answers


def _rows_of(sample: Sample) -> list[str]:
    """The names of an archive's rows, where a fixed batch makes one feed of several."""
    whole = sample.whole if isinstance(sample, SomeRows) else sample
    if not isinstance(whole, ArrayRows) or whole.count == 1:
        return []
    count = len(sample.rows) if isinstance(sample, SomeRows) else whole.count
    return [replace(whole, start=whole.start + row, count=1).name for row in range(count)]
