"""A segmenter's metrics, with masks and without."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from onnxsmith.data.image_files import read_image, upright_size
from onnxsmith.data.images import ImageSample
from onnxsmith.data.samples import Samples
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Array
from onnxsmith.progress import Progress
from onnxsmith.tasks.evidence import Losses, Resampled
from onnxsmith.tasks.predictions import Prediction, Predictions, paired_outputs
from onnxsmith.tasks.rows import softmax
from onnxsmith.tasks.scores import CHANCE_MARGIN, LabelledScore, Score
from onnxsmith.tasks.segmentation.masks import Scores, images_of, mask_of

_IGNORED = 255
_SAME_SHAPE = 0.03  # of the ratio of width to height
_LEAST_SHARE = 0.01  # of the pixels: a rarer class weighs no more than one of this size

# For each image, rows of a mask's value, the model's class there, and a count of pixels.
Counts = list[Array]


@dataclass(frozen=True)
class MeanIou(LabelledScore):
    """Over all pixels of the set, and the classes that its masks or the answers have."""

    classes: int
    offset: int = 0  # of a mask's values over the model's classes
    foreground: int | None = None  # the class that a black and white mask shows
    name: str = "mIoU"
    _source: dict[Predictions, Counts] = field(default_factory=dict, compare=False)

    is_graded = True

    def fitted(self, source: Predictions, samples: Samples, progress: Progress) -> Score:
        """No file says how masks are numbered, so the way that suits the source best is taken."""
        counts = self._source[source] = _counts(source, samples)
        values, found, pixels = np.concatenate(counts).T
        kinds = set(values.tolist())
        # With more values than classes, the greys of a soft edge or of JPEG lie between the two.
        is_white = kinds <= {0, _IGNORED} or (self.classes == 2 and len(kinds) > 3)
        if is_white and max(kinds) > _IGNORED / 2:
            is_on = (values > _IGNORED / 2) & (found > 0)
            best = int(np.bincount(found[is_on], pixels[is_on], 2)[1:].argmax()) + 1
            progress.say(f"The masks' white is taken for class {best}.")
            return replace(self, foreground=best)
        if (most := max(kinds - {_IGNORED}, default=0)) > self.classes:
            raise InputError(
                f"{samples.origin}: its masks have the value {most}, but the model has "
                f"{self.classes} classes. Give each pixel its class's number, or 255 to ignore it."
            )
        options = (self, replace(self, offset=1))[most == self.classes :]
        chosen = max(options, key=lambda each: _mean_iou(each._areas(counts).sum(axis=0)))
        if chosen.offset:
            progress.say("A mask's value N is taken for class N - 1, and its 0 is ignored.")
        return chosen

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> Resampled:
        if source not in self._source:
            self._source[source] = _counts(source, samples)
        expected = self._areas(self._source[source])
        actual = expected if candidate == source else self._areas(_counts(candidate, samples))

        def scores(indices: Array) -> tuple[float, float]:
            return _mean_iou(expected[indices].sum(axis=0)), _mean_iou(actual[indices].sum(axis=0))

        return Resampled(len(samples), scores)

    def near_chance(self, source: Predictions, samples: Samples) -> float | None:
        """To guess is to give every pixel the commonest class."""
        value, _ = self.evidence(source, source, samples).scores(np.arange(len(samples)))
        true = self._areas(self._source[source]).sum(axis=0)[1]
        chance = true.max() / max(true.sum(), 1) / max(np.count_nonzero(true), 1)
        return None if value - chance >= CHANCE_MARGIN * (1 - chance) else value

    def _areas(self, counts: Counts) -> Array:
        """By image: each class's pixels that are right, that are true, and that are given."""
        areas = []
        for values, found, pixels in (rows.T for rows in counts):
            if self.foreground is None:
                true = values - self.offset
                is_used = (true >= 0) & (true < self.classes) & (found >= 0)
                is_used &= (values != _IGNORED) | (self.classes > _IGNORED)
            else:
                true, is_used = (values > _IGNORED / 2).astype(int), found >= 0
                found = (found == self.foreground).astype(int)
            true, found, pixels = true[is_used], found[is_used], pixels[is_used]
            parts = ((true, pixels * (true == found)), (true, pixels), (found, pixels))
            areas.append([np.bincount(*part, self.classes) for part in parts])
        return np.array(areas)


def _mean_iou(areas: Array) -> float:
    right, true, given = areas
    union = true + given - right
    return float((right[union > 0] / union[union > 0]).mean()) if union.any() else 0


def _counts(predictions: Predictions, samples: Samples) -> Counts:
    counts = []
    for [reading], sample in zip(predictions, samples, strict=True):
        assert isinstance(sample, ImageSample)
        truth = _true_mask(sample)
        found = mask_of(next(images_of(reading)), upright_size(sample.path), sample.preprocessing)
        span = int(found.max()) + 2
        pixels = np.bincount((truth * span + found + 1).ravel())
        [pairs] = np.nonzero(pixels)
        counts.append(np.column_stack([pairs // span, pairs % span - 1, pixels[pairs]]))
    return counts


def _true_mask(sample: ImageSample) -> Array:
    """At the image's size. A palette's indices are the classes."""
    from PIL import Image

    path, (width, height) = sample.label.path, upright_size(sample.path)
    mask = read_image(path, None)
    if abs(mask.width * height / (mask.height * width) - 1) > _SAME_SHAPE:
        raise InputError(
            f"{path}: is {mask.width}x{mask.height}, but its upright image is {width}x{height}."
        )
    mask = mask.convert("L") if mask.mode == "1" else mask
    values = np.atleast_3d(mask.resize((width, height), Image.Resampling.NEAREST)).astype(int)
    if values.shape[2] > 2 and (values[..., :3] != values[..., :1]).any():
        raise InputError(
            f"{path}: is in colour. Save masks in grey or with a palette, with each pixel's class."
        )
    return values[..., 0].clip(0, 2**16)


@dataclass(frozen=True)
class MaskAgreement(Score):
    """A changed pixel costs as much as the source preferred its class. All classes weigh alike."""

    classes: int
    logits: bool
    name: str = "source probability of the mask"

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> Losses:
        return self.losses(source, candidate)

    def losses(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> Losses:
        rows = []
        for classes, expected, actual in self.probabilities(source, candidate):
            own, chosen, best = expected.argmax(axis=0), actual.argmax(axis=0), expected.max(axis=0)
            lost = best - np.take_along_axis(expected, chosen[np.newaxis], 0)[0]
            # As in IoU, a wrong pixel counts against both classes.
            sums = [
                np.bincount(classes[at], each, self.classes)
                for at, each in ((own, best), (own, lost), (chosen, lost))
            ]
            rows.append(np.array([sums[0], sums[1] + sums[2]]) / len(best))
        earned, lost = np.swapaxes(rows, 0, 1)
        weights = 1 / np.maximum(earned.mean(axis=0), _LEAST_SHARE)
        whole = (earned @ weights).mean()
        return Losses(earned @ weights / whole, lost @ weights / whole)

    def probabilities(
        self, source: Iterable[Prediction], candidate: Iterable[Prediction]
    ) -> Iterator[tuple[Array, Array, Array]]:
        """For each image: the classes of either model, and both tables of classes by pixels."""
        for readings in paired_outputs(source, candidate):
            for first, second in zip(*map(images_of, readings), strict=True):
                classes = np.union1d(first.classes, second.classes)
                yield classes, self._table(first, classes), self._table(second, classes)

    def _table(self, scores: Scores, classes: Array) -> Array:
        own = scores.planes.reshape(len(scores.classes), -1)
        table = np.zeros((len(classes), own.shape[1]), np.float32)
        table[np.searchsorted(classes, scores.classes)] = softmax(own, 0) if self.logits else own
        return table
