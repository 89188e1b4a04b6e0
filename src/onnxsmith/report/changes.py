"""The checking samples on which the winner's answer lies farthest from the source's."""

import base64
import heapq
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np

from onnxsmith.data.annotations import Annotation
from onnxsmith.data.passages import Passage
from onnxsmith.data.photo_files import photo_size, read_photo
from onnxsmith.data.photos import Photo
from onnxsmith.data.samples import Sample, Samples
from onnxsmith.data.texts import Text
from onnxsmith.model.signature import Array, Outputs, Signature
from onnxsmith.tasks.base import Score, Task
from onnxsmith.tasks.boxes import CLASS, CORNERS, SCORE, match_boxes
from onnxsmith.tasks.class_labels import label_keys
from onnxsmith.tasks.classification import Classification, ClassScores, Top1
from onnxsmith.tasks.detection import Detection
from onnxsmith.tasks.embedding import Embedding, cosines
from onnxsmith.tasks.language import LIKELIEST, LOG_PROBABILITY, LanguageModel, divergences
from onnxsmith.tasks.multi_label import MultiLabel
from onnxsmith.tasks.outputs import as_array
from onnxsmith.tasks.readings import Reading, Readings

_SHOWN_SAMPLES, _SHOWN_LINES, _SHOWN_BOXES = 6, 3, 12
_ROUNDING = 1e-4  # a distance under this is no change
_LEAST_SCORE, _SAME_BOX = 0.3, 0.5
_PHOTO_SIDE, _LONGEST_TEXT = 480, 300
_NEIGHBOUR_POOL = 2000
_DISTANCES: dict[type[Task], str] = {
    Classification: "the probability that moved to other classes",
    MultiLabel: "the share of the classes' probabilities that moved",
    Detection: "the share of the boxes' confidence that moved",
    Embedding: "1 minus the cosine between the two vectors",
    LanguageModel: "the mean divergence between the two's next tokens, in nats",
}


@dataclass(frozen=True)
class Box:
    corners: tuple[float, ...]  # shares of the photo
    caption: str
    is_common: bool  # the other side has it too

    @property
    def inset(self) -> str:
        """As CSS has it."""
        left, top, right, bottom = self.corners
        return " ".join(f"{share:.2%}" for share in (top, 1 - right, 1 - bottom, left))


@dataclass(frozen=True)
class Answer:
    lines: list[tuple[str, str]]  # what, and how much
    boxes: list[Box] = field(default_factory=list)


@dataclass(frozen=True)
class Change:
    name: str
    distance: float
    texts: tuple[str, ...]
    photo: str | None  # a data: URL
    label: str | None
    source: Answer
    bundle: Answer


@dataclass(frozen=True)
class Changes:
    """Both models' readings of the same samples."""

    task: Task
    score: Score | None
    signature: Signature
    samples: Samples
    source: Readings
    bundle: Readings

    @property
    def distance_is(self) -> str:
        return _DISTANCES.get(type(self.task), "the relative error of the worst output")

    @property
    def shows_neighbours(self) -> bool:
        return isinstance(self.task, Embedding) and self.samples.kind != "text pairs"

    def largest(self) -> list[Change]:
        # Not the readings themselves, which may be large.
        ranked = heapq.nlargest(
            _SHOWN_SAMPLES,
            (
                (self._is_overturned(a, b), self.task.distance([a], [b]), -place)
                for place, (a, b) in enumerate(zip(self.source, self.bundle, strict=True))
            ),
        )
        distances = {-place: far for is_new, far, place in ranked if is_new or far > _ROUNDING}
        changes = {
            place: self._change(place, distances[place], *pair)
            for place, pair in enumerate(zip(self.source, self.bundle, strict=True))
            if place in distances
        }
        return [changes[place] for place in distances]

    def overturned(self) -> int | None:
        """How many samples get another class. None for other tasks."""
        if not isinstance(self.task, Classification):
            return None
        return sum(map(self._is_overturned, self.source, self.bundle))

    def _is_overturned(self, source: Reading, bundle: Reading) -> bool:
        return isinstance(self.task, Classification) and any(
            (a.argmax(axis=1) != b.argmax(axis=1)).any()
            for [a], [b] in zip(source, bundle, strict=True)
        )

    def _change(self, place: int, distance: float, source: Reading, bundle: Reading) -> Change:
        sample = self.samples.items[place]
        texts = tuple(map(_short, sample.texts)) if isinstance(sample, Text) else ()
        match self.task:
            case LanguageModel() if isinstance(sample, Passage):
                texts, answers = _next_tokens(sample, source[0], bundle[0])
            case ClassScores():
                answers = _classes(self.task, source[0][0], bundle[0][0])
            case Detection():
                pairs = ((source[0][0], bundle[0][0]), (bundle[0][0], source[0][0]))
                answers = [_boxes(self.task, own, other, sample) for own, other in pairs]
            case Embedding():
                sides = ((source, self.source), (bundle, self.bundle))
                answers = [self._likeness(place, *side) for side in sides]
            case _:
                ports = self.signature.outputs
                read = [ports[at].name for at in self.task.scored_outputs or range(len(ports))]
                answers = _values(read, source[0], bundle[0])
        return Change(
            self._name(sample),
            distance,
            texts,
            _photo_url(sample.path) if isinstance(sample, Photo) else None,
            self._label(sample),
            *answers,
        )

    def _likeness(self, place: int, own: Reading, everyone: Readings) -> Answer:
        """A vector says nothing to a reader; what it is near to does."""
        vector = own[0][0][:1]
        if not self.shows_neighbours:
            return Answer([("cosine of the pair", f"{cosines(vector, own[1][0][:1])[0]:.4f}")])
        pool = np.concatenate([each[0][0][:1] for each in islice(everyone, _NEIGHBOUR_POOL)])
        near = cosines(np.broadcast_to(vector, pool.shape), pool)
        nearest = (at for at in np.argsort(-near, kind="stable") if at != place)
        lines = []
        for at in islice(nearest, _SHOWN_LINES):
            other = self.samples.items[at]
            what = _short(other.texts[0]) if isinstance(other, Text) else self._name(other)
            lines.append((what, f"{near[at]:.3f}"))
        return Answer(lines)

    def _name(self, sample: Sample) -> str:
        """From the data's own folder on, since a bundle is made to be passed on."""
        folder = Path(self.samples.origin).parent
        if isinstance(sample, Photo) and not sample.path.is_relative_to(folder):
            return sample.path.name
        return sample.name.removeprefix(str(folder / "_")[:-1])

    def _label(self, sample: Sample) -> str | None:
        if sample.label is None or isinstance(sample.label, Annotation):
            return None
        labels = label_keys(sample.label)[:_SHOWN_BOXES]
        if isinstance(self.task, Classification) and isinstance(self.score, Top1):
            labels = [self.task.class_name(self.score.class_of[label]) for label in labels]
        return _short(", ".join(labels))


def _classes(task: ClassScores, source: Array, bundle: Array) -> list[Answer]:
    """Of a batch, the row that has moved most."""
    is_overturned = source.argmax(axis=1) != bundle.argmax(axis=1)
    row = np.argmax(np.abs(source - bundle).sum(axis=1) + 2 * is_overturned)
    return [
        Answer(
            [
                (each["label"], f"{each['probability']:.1%}")
                for each in task.ranked(own, _SHOWN_LINES)
            ]
        )
        for own in (source[row], bundle[row])
    ]


def _next_tokens(
    passage: Passage, source: Outputs, bundle: Outputs
) -> tuple[tuple[str, ...], list[Answer]]:
    """The text up to the token that has moved most, and what each side expects there."""
    at = int(np.argmax(divergences(source, bundle)))
    answers = []
    for own in (source, bundle):
        best = islice(zip(own[LIKELIEST][at], own[LOG_PROBABILITY][at], strict=True), _SHOWN_LINES)
        answers.append(Answer([(repr(passage.text_of([t])), f"{np.exp(p):.1%}") for t, p in best]))
    before = " ".join(passage.text_of(passage.tokens[: at + 1]).split())
    return (f"…{before[-_LONGEST_TEXT:]}",), answers


def _boxes(task: Detection, own: Array, other: Array, sample: Sample) -> Answer:
    own, other = (boxes[boxes[:, SCORE] >= _LEAST_SCORE] for boxes in (own, other))
    is_common = match_boxes(other, own)[1] >= _SAME_BOX
    lines = [(task.class_name(int(box[CLASS])), f"{box[SCORE]:.0%}") for box in own[:_SHOWN_BOXES]]
    if not lines or not isinstance(sample, Photo):
        return Answer(lines or [(f"no box of {_LEAST_SCORE:.0%} or more", "")])
    corners = sample.preprocessing.to_photo(own[:, CORNERS], photo_size(sample.path)).clip(0, 1)
    boxes = [
        Box(tuple(place.tolist()), " ".join(line), bool(common))
        for place, line, common in zip(corners, lines, is_common, strict=False)
    ]
    return Answer([], boxes)


def _values(names: list[str], source: Outputs, bundle: Outputs) -> list[Answer]:
    """Of each output, the value that has moved most."""
    sides: tuple[list[tuple[str, str]], ...] = ([], [])
    for name, *outputs in zip(names, source, bundle, strict=True):
        for lines, line in zip(sides, _moved(name, *map(as_array, outputs)), strict=False):
            lines.append(line)
    return [Answer(lines[:_SHOWN_BOXES]) for lines in sides]


def _moved(name: str, first: Array, second: Array) -> Sequence[tuple[str, str]]:
    if first.shape != second.shape:
        return [(f"{name}, shape", str(array.shape)) for array in (first, second)]
    if not first.size:
        return []
    is_float = first.dtype.kind == "f"
    apart = np.nan_to_num(np.abs(first.astype(float) - second)) if is_float else first != second
    at = np.unravel_index(np.argmax(apart), first.shape)
    where = f"{name}[{', '.join(map(str, at))}]"
    return [
        (where, f"{array[at]:.6g}" if is_float else _short(str(array[at])))
        for array in (first, second)
    ]


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…"


def _photo_url(path: Path) -> str:
    """Small, and encoded anew, so that nothing of the file but its picture is passed on."""
    photo = read_photo(path, "RGB")
    photo.thumbnail((_PHOTO_SIDE, _PHOTO_SIDE))
    photo.info.clear()
    photo.save(encoded := io.BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
