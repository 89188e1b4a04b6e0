"""What every task provides. The defaults suit one whose answers are plain numbers."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
from msgspec import Struct

from onnxsmith.data.image_settings import ImageSettings
from onnxsmith.data.inputs import Prepared, Preprocessing
from onnxsmith.data.labels import TaskLabel
from onnxsmith.data.samples import Samples
from onnxsmith.data.texts import texts_of
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Array, Feed, Outputs, Signature
from onnxsmith.progress import Progress
from onnxsmith.tasks.audio_pipeline import AudioPipeline
from onnxsmith.tasks.clues import Clues
from onnxsmith.tasks.display import Difference, Shown, glimpse, moved_values, shortened
from onnxsmith.tasks.heads import Head
from onnxsmith.tasks.pipeline import Pipeline
from onnxsmith.tasks.predictions import Prediction, Predictions
from onnxsmith.tasks.relative_error import answer_error, relative_distance
from onnxsmith.tasks.rows import have_one_shape
from onnxsmith.tasks.scores import OutputError, Score


class Task(Struct, frozen=True, tag_field="kind"):
    """How a model's outputs are read, scored and shown. Its tag is its name after --task.

    A bundle stores its fields, so that `run` and the server can answer in its terms.
    """

    own_input: ClassVar[type[Preprocessing] | None] = None  # for other input than the usual
    joins_pairs: ClassVar[bool] = True  # the two texts of a pair go into one feed
    pair_parts: ClassVar[str | None] = None  # what the two are, if it takes nothing but pairs
    takes_pairs: ClassVar[bool] = True
    gives_vectors: ClassVar[bool] = False  # a prediction is a table of them, for `encode`
    ranks_pairs: ClassVar[bool] = False  # a prediction is a pair's logit, for `rank`
    keeps_raw_outputs: ClassVar[bool] = False  # so a NaN may be a right answer
    generates: ClassVar[bool] = False  # it answers token by token
    # Its graphs keep state between calls, so one variant answers them all, with no guard.
    keeps_state: ClassVar[bool] = False
    finds_objects: ClassVar[bool] = False  # so a decoder may have queries and layers to spare
    is_slow_to_read: ClassVar[bool] = False
    # Why another model of this task cannot answer in this one's place, if that is so.
    not_interchangeable: ClassVar[str | None] = None
    call_note: ClassVar[str] = ""  # what its pipeline's `timed_call` does, if not run the graph
    drawn_suffix: ClassVar[str | None] = None  # of the files of what it draws, if it does
    timed_unit: ClassVar[str] = "call"  # what a time in its bundle is for
    distance_name: ClassVar[str] = "the relative error of the worst output"
    # How much further than its precision a changed structure may move the answers, in budgets.
    allowed_distance: ClassVar[float] = 5

    # Recognising a model

    @classmethod
    def name(cls) -> str:
        return str(cls.__struct_config__.tag)

    @classmethod
    def recognises(cls, clues: Clues) -> bool:
        """Whether to take the model for one of its own when no --task is given."""
        return False

    @classmethod
    def from_clues(cls, clues: Clues) -> Self:
        """Raises `InputError` if the model does not suit it."""
        return cls()

    def describe(self, signature: Signature) -> str:
        return self.name()

    def usual_image_settings(self) -> ImageSettings | None:
        """For where neither the user nor the model's files say how to prepare an image."""
        return None

    def adapted(self, steps: Preprocessing) -> Preprocessing:
        """The preprocessing as it needs it, such as in windows."""
        return steps

    def objection_to_texts(self, count: int) -> str | None:
        """Why it does not answer so many texts as one input, if that is so."""
        if count == 1 and self.pair_parts:
            return f"is one text, and the model takes pairs of {self.pair_parts}."
        if count == 2 and not self.takes_pairs:
            return "is a pair, but the model reads each text alone, and takes no pairs."
        return None

    def after(self, steps: Preprocessing | None) -> Self:
        """For inputs that are prepared in this way."""
        return self

    def missing_from(self, steps: Preprocessing | None) -> str | None:
        """What it cannot answer without, if that preprocessing lacks it."""
        return None

    def read_samples(
        self, path: Path, steps: Preprocessing | None, progress: Progress
    ) -> Samples | None:
        """For a task that reads a data file in a way of its own."""
        return None

    # From outputs to an answer

    def pipeline(self, steps: Preprocessing | None) -> Pipeline:
        return (AudioPipeline if steps and steps.takes_audio else Pipeline)(self, steps)

    @property
    def scored_outputs(self) -> tuple[int, ...] | None:
        """The positions of the outputs that it reads; None for all."""
        return None

    @property
    def class_count(self) -> int | None:
        return None

    def read(self, feed: Feed, outputs: Outputs) -> Outputs:
        """The part of one answer that scoring needs, with a row for each row of the feed."""
        return outputs

    def at_least(self, min_score: float) -> Self:
        """One that reads only what has such a score, as a user wants to see it."""
        return self

    def postprocess(
        self, readings: Prediction, prepared: Prepared, steps: Preprocessing | None
    ) -> Outputs:
        """From what was read of each feed, a prediction in the terms of the raw input."""
        return readings[0]

    def answer(self, prediction: Outputs, signature: Signature) -> dict[str, Any]:
        """One prediction, as the fields of `run --json`."""
        names = (spec.name for spec in signature.outputs)
        return {"outputs": dict(zip(names, prediction, strict=True))}

    def arrays(
        self, outputs: dict[str, Array], prediction: Outputs, is_text: bool
    ) -> dict[str, Array]:
        """What `run` saves of one answer in an .npz file."""
        return outputs

    def subtitles(self, prediction: Outputs) -> str:
        """What `run` saves of one answer in an .srt file."""
        raise InputError("Subtitles are for the task speech-recognition. Choose another output.")

    def as_probe(self, feed: Feed) -> Feed:
        """A made-up feed, or a sample's, in a form that is valid and quick to answer."""
        return feed

    def head(self, answer: Outputs) -> Head | None:
        """None unless transformers' libraries can be told to read such an answer as it does."""
        return None

    # Scoring

    def arranged(self, samples: Samples, progress: Progress) -> Samples:
        """As it scores them: in groups, or with the labels in files that only it reads."""
        if other := getattr(samples.items[0], "counterpart", None):
            progress.warn(
                f"{samples.origin}: its {other.holds} are left out, since the model's task is not "
                f"{other.task}."
            )
        return samples

    def label_free_score(self) -> Score:
        return OutputError()

    def labelled_score(self, samples: Samples, progress: Progress) -> Score | None:
        """None if it has no use for these labels. A bad one is refused now, not after a search."""
        return None

    def choose_score(self, samples: Samples, progress: Progress) -> Score:
        if samples.labels is None:
            return self.label_free_score()
        if isinstance(label := samples.items[0].label, TaskLabel) and label.task != self.name():
            raise InputError(
                f"{samples.origin}: holds {label.holds}, but the model's task is not {label.task}. "
                f"Give --task {label.task} to see what it lacks, or give data without them."
            )
        score = self.labelled_score(samples, progress)
        if score is None and not samples.labels_from_folders:
            progress.warn(
                "This task has no use for the labels. Give a --task or --metric that has."
            )
        return score or self.label_free_score()

    def settle_score(
        self, score: Score, source: Predictions, samples: Samples, progress: Progress
    ) -> Score:
        """The score as it stands once the source's answers are known."""
        score = score.fitted(source, samples, progress)
        if (value := score.near_chance(source, samples)) is None:
            return score
        # A source that only guesses cannot get worse by its labels, so any candidate would pass.
        progress.warn(
            f"The source model itself scores near chance ({score.name} {value:.3f}). Check the "
            "preprocessing and the labels. Candidates are compared with its answers instead."
        )
        return self.label_free_score()

    def with_names_from_data(self, score: Score | None, samples: Samples) -> Self:
        return self

    def covers_output(self, index: int, signature: Signature, answers: list[Outputs]) -> bool:
        """Whether an output that it does not read follows from one that it does."""
        return False

    def remarks(self, source: Predictions, candidate: Predictions) -> dict[str, float]:
        """Figures that are reported beside the score, and decide nothing."""
        return {}

    @property
    def class_scores(self) -> Literal["logits", "probabilities"] | None:
        """What its output holds, if the answer is the likeliest class. A cascade needs that."""
        return None

    # Comparing two models' answers

    def distance(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        """How far the answers lie apart: smooth, so that a few samples can rank candidates."""
        return relative_distance(source, candidate)

    def sensitivity(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        """A distance that grows as the square of small errors, so that independent ones add up."""
        return self.distance(source, candidate) ** 2

    def forecast(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        """The relative drop of the label-free score, estimated from a few samples.

        A hundred labels cannot tell a drop of 0.5% from one of 2%, but how far the answers move
        can. A forecast only chooses what to try; the verdict is measured on the held-out set.
        """
        return self.distance(source, candidate)

    def likeness(self, first: Outputs, second: Outputs) -> float:
        """Of two models' predictions of one input, from 0 to 1. Neither is taken to be right."""
        if len(first) != len(second):
            return 0
        return float(np.clip(np.nan_to_num(1 - self.distance([[first]], [[second]])), 0, 1))

    def answer_likeness(self, first: Outputs, second: Outputs) -> float:
        """The same after `postprocess`, which does not depend on each model's own tokens."""
        return self.likeness(first, second)

    @property
    def reorders_outputs(self) -> bool:
        """Whether rounding changes the order of the outputs' rows, which then must be matched."""
        return False

    def disagreement(self, feed: Feed, expected: Outputs, actual: Outputs) -> float:
        """The relative error between two models' outputs for one feed."""
        return answer_error(expected, actual)

    def output_disagreements(self, feed: Feed, expected: Outputs, actual: Outputs) -> list[float]:
        """For each output, but a single figure for those that only make sense together."""
        if self.reorders_outputs:
            return [self.disagreement(feed, expected, actual)]
        return [answer_error([a], [b]) for a, b in zip(expected, actual, strict=True)]

    def compared_outputs(self, outputs: Outputs) -> Outputs:
        """The part that `compare` keeps of each answer, to compare value by value."""
        return outputs

    def compared_names(self, signature: Signature) -> list[str]:
        return [spec.name for spec in signature.outputs]

    def matched_error(
        self, source: Predictions, candidate: Predictions
    ) -> tuple[float, str] | None:
        """What `compare` holds the scored outputs to, if not their relative error, and its name."""
        return None

    def shortcomings(self, earlier: "Task") -> list[str]:
        """What the clients of an earlier version would miss in this one."""
        if earlier.name() != self.name():
            return []
        return [f"it has no {each}" for each in earlier.offers() if each not in self.offers()]

    def offers(self) -> list[str]:
        """What clients may rely on, and not every model of this task has."""
        return []

    def is_overturned(self, source: Prediction, candidate: Prediction) -> bool | None:
        """Whether the answer is another one. None for a task whose answers only move."""
        return None

    # Display

    def lines(self, answer: dict[str, Any]) -> list[str]:
        """For the terminal."""
        return [glimpse(name, value) for name, value in answer.get("outputs", answer).items()]

    def scores_phrase(self, score: str, source: float, candidate: float) -> str:
        return f"{score} {source:.4f} to {candidate:.4f}"

    def example_texts(self) -> tuple[str, ...]:
        """One input of a text model."""
        return ("Hello there.",)

    def python_use(self, signature: Signature, steps: Preprocessing | None) -> str:
        """A line of code that calls a loaded `session`."""
        if steps:
            texts = self.example_texts()
            example = texts if len(texts) > 1 else texts[0]
            file = "recording.wav" if steps.takes_audio else "image.jpg"
            return f"answer = session.predict({example if steps.takes_text else file!r})"
        feed = ", ".join(f"{spec.name!r}: ..." for spec in signature.inputs)
        return f"outputs = session.run(None, {{{feed}}})"

    def command_to_try(self, bundle: str) -> list[str] | None:
        """The words after `onnxsmith`, if a command needs no input from the user."""
        return None

    def draw(self, image: Any, prediction: Outputs) -> Any:
        """A new Pillow image that shows the answer to this one."""
        raise NotImplementedError

    def class_name(self, index: int) -> str:
        return str(index)

    def label_name(self, label: str, score: Score | None) -> str:
        return label

    def show_input(self, difference: Difference) -> tuple[str, ...]:
        return tuple(map(shortened, texts_of(difference.sample)))

    def show_answers(self, difference: Difference) -> list[Shown]:
        """The source's and the bundle's, for the report."""
        specs = difference.signature.outputs
        names = [specs[at].name for at in self.scored_outputs or range(len(specs))]
        return moved_values(names, *difference.first_feeds)

    def shows_neighbours(self, samples: Samples) -> bool:
        """Whether `show_answers` lists other samples."""
        return False


class OneOutputTask(Task, frozen=True):
    """It reads one output, into a table with a row for each row of the feed."""

    output: int

    @property
    def scored_outputs(self) -> tuple[int, ...]:
        return (self.output,)

    def likeness(self, first: Outputs, second: Outputs) -> float:
        return super().likeness(first, second) if have_one_shape(first, second) else 0
