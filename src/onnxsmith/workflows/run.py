"""`run`: files and texts through a model's own pipeline, to answers."""

import os
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxsmith.bundle.session import Session
from onnxsmith.data.decoding import USUAL_DECODING, DecodingOptions
from onnxsmith.data.delimited import RowId, RowRules
from onnxsmith.data.reading import (
    data_files,
    holds_images,
    is_data_name,
    needs_preprocessing,
    stream_samples,
)
from onnxsmith.data.samples import Sample
from onnxsmith.data.tables import TABLE_SUFFIXES
from onnxsmith.data.texts import Text, texts_of
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Feed, Outputs, Signature
from onnxsmith.progress import Prefixed, current_progress, reporting_to
from onnxsmith.scratch import scratch_folder
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.display import shortened
from onnxsmith.tasks.outputs import AnyOutputs
from onnxsmith.tasks.pipeline import Pipeline, Result


class GivenText(str):
    """An input that is a text, even if it looks like a path."""


@dataclass(frozen=True)
class Answer:
    result: Result
    task: Task
    signature: Signature

    @property
    def input(self) -> str:
        """The text itself, or where the image or the arrays are."""
        return " | ".join(texts_of(self.result.sample)) if self.is_text else self.result.name

    @property
    def is_text(self) -> bool:
        return isinstance(self.result.sample, Text)

    @property
    def id(self) -> RowId:
        return getattr(self.result.sample, "id", None)

    @property
    def error(self) -> str | None:
        return str(self.result.error) if self.result.error else None


@dataclass
class Timing:
    """Without the time that it takes to show or to write the answers."""

    answers: int = 0
    seconds: float = 0  # from raw input to answer
    model_seconds: float = 0

    def document(self) -> dict[str, Any]:
        each = 1000 / max(self.answers, 1)
        return {
            "milliseconds": each * self.seconds,
            "model_milliseconds": each * self.model_seconds,
        }


@dataclass(frozen=True)
class RunOptions:
    min_score: float
    prompt_name: str | None
    rules: RowRules
    keeps_outputs: bool
    decoding: DecodingOptions = USUAL_DECODING


class Running:
    def __init__(self, session: Session, inputs: Sequence[str], options: RunOptions) -> None:
        """An input is a file or a folder; for a text model, anything else is a text."""
        self.session, self._inputs, self._options = session, inputs, options
        self.failures, self.timing = 0, Timing()
        # With tensors in, a plain file gives tensors out, whatever its settings say.
        is_raw = not session.is_plain or any(map(_is_raw, inputs))
        self._own = self._pipeline(session.pipeline if is_raw else AnyOutputs().pipeline(None))
        self.task = self._own.task

    def answers(self) -> Iterator[Answer]:
        """One for each row, in order; one that fails has an `error`, unless they all do."""
        held_back: list[Answer] | None = []  # until one succeeds
        for answer in self._every_answer():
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

    def _pipeline(self, own: Pipeline) -> Pipeline:
        options = self._options
        pipeline = own.with_options(options.min_score, options.prompt_name, options.decoding)
        if pipeline.steps:
            pipeline.steps.warm_up()
        return pipeline

    def _every_answer(self) -> Iterator[Answer]:
        with scratch_folder() as scratch:
            if self.task.pair_parts and len(self._inputs) > 1 and _is_text(self._inputs[0]):
                for given in self._inputs:
                    self._check(given, self.session, self._own, scratch)
                yield from self._answers_to(self._paired(scratch), self.session, self._own)
                return
            sides = [(given, *self._side_for(given)) for given in self._inputs]
            for given, session, pipeline in sides:
                self._check(given, session, pipeline, scratch)
            for given, session, pipeline in sides:
                samples = self._samples(given, session, pipeline, scratch)
                yield from self._answers_to(samples, session, pipeline)

    def _paired(self, scratch: Path) -> Iterator[Sample]:
        """The first text with each of the others, be they given as such or in files."""
        first, *others = self._inputs
        for given in others:
            for sample in self._samples(given, self.session, self._own, scratch):
                if not isinstance(sample, Text) or len(sample.texts) > 1:
                    raise InputError(f"{given}: has no single texts to pair with {first!r}.")
                yield replace(sample, texts=(first, *sample.texts))

    def _side_for(self, given: str) -> tuple[Session, Pipeline]:
        if self._own.steps and (tower := self.session.text_tower) and _is_raw(given):
            is_text = _is_text(given) or not holds_images(Path(given), self._options.rules)
            if is_text:
                return tower, self._pipeline(tower.pipeline)
        return self.session, self._own

    def _check(self, given: str, session: Session, pipeline: Pipeline, scratch: Path) -> None:
        """A wrong path or a broken table is refused before any work is done that it would waste."""
        is_text = _takes_text(pipeline) and _is_text(given)
        if is_text or data_files(Path(given), pipeline.steps)[0].suffix.lower() in TABLE_SUFFIXES:
            with reporting_to(Prefixed(current_progress(), given, is_quiet=True)):
                deque(self._samples(given, session, pipeline, scratch), maxlen=0)

    def _samples(
        self, given: str, session: Session, pipeline: Pipeline, scratch: Path
    ) -> Iterator[Sample]:
        if _takes_text(pipeline) and _is_text(given):
            yield _text(given, pipeline)
            return
        terms = (_signature(session), pipeline.steps, scratch, self._options.rules)
        task, options = pipeline.task, self._options
        has_prompt = (options.prompt_name, options.decoding.prompt) != (None, None)
        for sample in stream_samples(Path(given), *terms)[1]:
            if not isinstance(sample, Text):
                yield sample
            elif task.joins_pairs or has_prompt:
                yield from sample.parts(task.joins_pairs)
            else:
                yield from sample.with_retrieval_prompts().parts(joins_pairs=False)

    def _answers_to(
        self, samples: Iterable[Sample], session: Session, pipeline: Pipeline
    ) -> Iterator[Answer]:
        timing, signature = self.timing, _signature(session)

        def timed(names: Sequence[str] | None, feed: Feed, /) -> Outputs:
            before = time.perf_counter()
            outputs = session.run(names, feed)
            timing.model_seconds += time.perf_counter() - before
            return outputs

        since = time.perf_counter()
        for result in session.results(pipeline, samples, self._options.keeps_outputs, timed):
            timing.answers += 1
            timing.seconds += time.perf_counter() - since
            if pipeline.task.keeps_state:  # its graphs are not run through `timed`
                timing.model_seconds = timing.seconds
            yield Answer(result, pipeline.task, signature)
            since = time.perf_counter()


def _signature(session: Session) -> Signature:
    return Signature(tuple(session.get_inputs()), tuple(session.get_outputs()))


def _takes_text(pipeline: Pipeline) -> bool:
    return bool(pipeline.steps and pipeline.steps.takes_text)


def _is_text(given: str) -> bool:
    # Not Path.exists, which raises for a text longer than a file name can be.
    is_like_a_path = is_data_name(given) or ("/" in given and " " not in given)
    return isinstance(given, GivenText) or not (is_like_a_path or os.path.exists(given))  # noqa: PTH110


def _is_raw(given: str) -> bool:
    return _is_text(given) or needs_preprocessing(Path(given))


def _text(text: str, pipeline: Pipeline) -> Text:
    if text != text.encode(errors="replace").decode():
        raise InputError(f"The text {text!r} is not UTF-8. Give a text or a file.")
    assert pipeline.steps is not None
    return Text(repr(shortened(text)), (text,), None, pipeline.steps, joined=True)
