"""From a raw input to an answer: preprocess, run the model's graphs, postprocess."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from onnxsmith.data.arrays import row_names
from onnxsmith.data.decoding import USUAL_DECODING, DecodingOptions
from onnxsmith.data.inputs import Prepared, Preprocessing
from onnxsmith.data.samples import Sample, SomeRows, counted_rows, prepare
from onnxsmith.data.texts import Text, prepare_texts, texts_of
from onnxsmith.errors import BundleError, InputError
from onnxsmith.host import usable_cores
from onnxsmith.model.signature import Feed, Outputs, Runner, feed_bytes
from onnxsmith.tasks.predictions import Prediction

if TYPE_CHECKING:
    from onnxsmith.tasks.base import Task
    from onnxsmith.tasks.language.replies import Reply

MAIN = "model"  # the name of the graph of a model that has only one
Graphs = Mapping[str, Runner]
# Answers each feed, in any order, and gives its place with it.
RunAll = Callable[[Sequence[Feed]], Iterable[tuple[int, Outputs | InputError]]]

# Samples are taken in chunks, within which they are sorted into batches. The first is one sample.
_GROWTH, _MOST_SAMPLES = 8, 2048
_MOST_BYTES, _MOST_CHARACTERS = 64_000_000, 1_000_000
_BYTES_A_PIXEL = 4


class Result(NamedTuple):
    sample: Sample
    name: str  # of the sample, or of one of its rows
    prediction: Outputs  # what `Task.answer` takes
    outputs: Outputs  # the graph's own, if they were asked for
    error: InputError | None = None


@dataclass
class Pipeline:
    """This one runs a single graph once on each feed. A task that needs more returns a subclass."""

    task: "Task"
    steps: Preprocessing | None

    def with_options(
        self,
        min_score: float,
        prompt_name: str | None = None,
        decoding: DecodingOptions = USUAL_DECODING,
    ) -> "Pipeline":
        if not isinstance(min_score, int | float | np.floating) or not 0 <= min_score <= 1:
            raise InputError(
                f"The least score is {min_score}. Give a share from 0 to 1, such as 0.4."
            )
        steps, task = self.steps, self.task.at_least(min_score)
        if prompt_name is not None and decoding.prompt is None:
            steps = (steps or Preprocessing()).with_prompt(prompt_name)
        if decoding.given:
            steps = (steps or Preprocessing()).with_decoding(decoding)
        return self if (task, steps) == (self.task, self.steps) else task.pipeline(steps)

    def prepare(self, samples: Sequence[Sample]) -> Sequence[Prepared | InputError]:
        """On all the cores, if there are several samples."""
        if len(samples) > 1:
            counts = {len(texts_of(sample)) for sample in samples}
            if counts == {0} and self.steps and self.steps.takes_images:
                with ThreadPoolExecutor(usable_cores(), "onnxsmith-read") as readers:
                    return list(readers.map(self._prepare, samples))
            are_taken = not any(map(self.task.objection_to_texts, counts))
            if are_taken and (prepared := prepare_texts(samples)):
                return prepared
        return list(map(self._prepare, samples))

    def read(self, sample: Sample, prepared: Prepared, answers: Iterable[Outputs]) -> Prediction:
        """From the graph's outputs for each of the sample's feeds."""
        pairs, repeats = zip(prepared.feeds, answers, strict=True), _repeats(sample)
        with np.errstate(all="ignore"):
            return [read_answer(self.task, *pair, sample, repeats) for pair in pairs]

    def postprocess(self, readings: Prediction, prepared: Prepared) -> Outputs:
        return self.task.postprocess(readings, prepared, self.steps)

    def results(
        self,
        graphs: Graphs,
        run_all: RunAll,
        samples: Iterable[Sample],
        keeps_outputs: bool = False,
    ) -> Iterator[Result]:
        """In order, each as soon as it is known, in flat memory. One that fails has an `error`."""
        stream, count = iter(samples), 1
        while chunk := _take(stream, count):
            prepared, largest = self.prepare(chunk), 1
            done = self._answered(chunk, prepared, run_all, keeps_outputs)
            for own, results in zip(prepared, _in_order(done), strict=True):
                largest = max(largest, _held_bytes(own, results))
                yield from results
            count = max(1, min(_GROWTH * count, _MOST_SAMPLES, _MOST_BYTES // largest))

    def timed_call(self, graphs: Graphs, feed: Feed) -> None:
        """The work that `bench` counts as one call."""
        graphs[MAIN](None, feed)

    def generate(self, graphs: Graphs, prompt: object, **options: Any) -> "Reply":
        raise InputError("This is no language model. Use `run`.")

    def _prepare(self, sample: Sample) -> Prepared | InputError:
        if objection := self.task.objection_to_texts(len(texts_of(sample))):
            return InputError(f"{sample.name}: {objection}")
        try:
            return prepare(sample)
        except BundleError:
            raise
        except InputError as error:
            return error

    def _answered(
        self,
        chunk: list[Sample],
        prepared: Sequence[Prepared | InputError],
        run_all: RunAll,
        keeps_outputs: bool,
    ) -> Iterator[tuple[int, list[Result]]]:
        """By place. A sample is read as soon as all its feeds are answered, to free the outputs."""
        feeds, owners = [], []
        for place, own in enumerate(prepared):
            if isinstance(own, InputError):
                yield place, _failed(chunk[place], own)
            else:
                feeds += own.feeds
                owners += [(place, own, window) for window in range(len(own.feeds))]
        waiting: dict[int, dict[int, Any]] = {}
        for at, outputs in run_all(feeds):
            place, own, window = owners[at]
            (parts := waiting.setdefault(place, {}))[window] = outputs
            if len(parts) == len(own.feeds):
                answers = [parts[window] for window in range(len(waiting.pop(place)))]
                yield place, self._finished(chunk[place], own, answers, keeps_outputs)

    def _finished(
        self, sample: Sample, prepared: Prepared, answers: list[Any], keeps_outputs: bool
    ) -> list[Result]:
        for answer in answers:
            if isinstance(answer, InputError):
                return _failed(sample, InputError(f"{sample.name}: {answer}"))
        parts = [(sample.name, sample)]
        size = len(next(iter(prepared.feeds[0].values()))) if (rows := row_names(sample)) else 0
        if rows and all(np.shape(output)[:1] == (size,) for output in answers[0]):
            parts = [(name, SomeRows(sample, size, (row,))) for row, name in enumerate(rows)]
        results = []
        for name, part in parts:
            try:
                prediction = self.postprocess(self._checked(part, prepared, answers), prepared)
            except BundleError:
                raise
            except InputError as error:
                results.append(Result(sample, name, [], [], InputError(f"{name}: {error}")))
                continue
            outputs = counted_rows(answers[0], part, _repeats(sample)) if keeps_outputs else []
            results.append(Result(sample, name, prediction, outputs))
        return results

    def _checked(self, sample: Sample, prepared: Prepared, answers: list[Outputs]) -> Prediction:
        readings = self.read(sample, prepared, answers)
        parts = () if self.task.keeps_raw_outputs else (part for own in readings for part in own)
        if any(np.isnan(part).any() for part in parts):
            raise InputError("the model answers it with NaN. Look for a missing value.")
        return readings


def read_answer(
    task: "Task", feed: Feed, outputs: Outputs, sample: Sample | None, repeats: int, place: int = 0
) -> Outputs:
    """What the task keeps of the outputs. `place` says which of the sample's feeds this is."""
    if isinstance(sample, Text):  # a pooling may leave out the prompt, which is the sample's own
        task = task.after(sample.steps_for(place))
    if repeats == 1 and not isinstance(sample, SomeRows):
        return task.read(feed, outputs)
    inputs = dict(zip(feed, counted_rows(list(feed.values()), sample, repeats), strict=True))
    return task.read(inputs, counted_rows(outputs, sample, repeats))


def _repeats(sample: Sample) -> int:
    """An image or a text is repeated to fill a fixed batch."""
    steps: Preprocessing | None = getattr(sample, "preprocessing", None)
    return steps.batch if steps else 1


def _failed(sample: Sample, error: InputError) -> list[Result]:
    return [Result(sample, name, [], [], error) for name in row_names(sample) or [sample.name]]


def _take(stream: Iterator[Sample], count: int) -> list[Sample]:
    chunk, characters = [], 0
    for sample in stream:
        chunk.append(sample)
        characters += sum(map(len, texts_of(sample)))
        if len(chunk) == count or characters > _MOST_CHARACTERS:
            break
    return chunk


def _in_order(done: Iterable[tuple[int, list[Result]]]) -> Iterator[list[Result]]:
    early, following = {}, 0
    for place, results in done:
        early[place] = results
        while following in early:
            yield early.pop(following)
            following += 1


def _held_bytes(prepared: Prepared | InputError, results: list[Result]) -> int:
    if isinstance(prepared, InputError):
        return 0
    width, height = prepared.size or (0, 0)
    kept = (part for each in results for part in (*each.prediction, *each.outputs))
    arrays = sum(getattr(part, "nbytes", 0) for part in kept)
    return sum(map(feed_bytes, prepared.feeds)) + _BYTES_A_PIXEL * width * height + arrays
