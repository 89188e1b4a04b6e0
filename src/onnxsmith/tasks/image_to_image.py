"""Image to image, as in denoising, enhancement and super-resolution."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from onnxsmith.data.image_files import read_image, upright_size
from onnxsmith.data.image_preprocessing import ImagePreprocessing
from onnxsmith.data.images import ImageSample
from onnxsmith.data.inputs import Prepared, Preprocessing
from onnxsmith.data.labels import Target
from onnxsmith.data.samples import Sample, Samples
from onnxsmith.model.signature import Array, Feed, Outputs, Signature
from onnxsmith.progress import Progress
from onnxsmith.tasks.base import OneOutputTask
from onnxsmith.tasks.clues import Clues
from onnxsmith.tasks.display import Difference, Shown
from onnxsmith.tasks.evidence import Errors, Losses, Resampled, WorstError
from onnxsmith.tasks.pixels import (
    Layout,
    as_planes,
    has_counterparts,
    picture_name,
    picture_planes,
    pixel_outputs,
    with_counterparts,
)
from onnxsmith.tasks.predictions import Prediction, Predictions, paired_parts
from onnxsmith.tasks.scores import LabelledScore, Score, resampled_mean

_LEAST_CORRELATION = 0.3  # of an output with its input
_LARGEST_SHARE = 16  # an output beyond this is in 0..255
# An output is centred on zero if this share of it is this far below. A few pixels may overshoot.
_NEGATIVE_SHARE, _NEGATIVE = 0.01, -0.2
_LEAST_ERROR = 1e-10  # squared: 100 dB


class ImageToImage(OneOutputTask, frozen=True, tag="image-to-image"):
    """A prediction has each image as RGB or grey in 0..1, with the channels last."""

    layout: Layout
    # Each channel times its factor, plus its offset, is in 0..1.
    factors: tuple[float, ...] = (1,)
    offsets: tuple[float, ...] = (0,)
    bgr: bool = False

    is_slow_to_read = True
    drawn_suffix = ".png"  # it is the answer itself
    distance_name = "the root of the pixels' mean squared error, as a share of their range"

    @classmethod
    def recognises(cls, clues: Clues) -> bool:
        takes_images = clues.steps and clues.steps.takes_images
        if not takes_images or len(clues.answers[0]) > 1 or not (outputs := _pictures(clues)):
            return False
        if has_counterparts(clues.samples, Target):
            return True
        given = picture_planes(clues.first_feed[picture_name(clues.first_feed) or ""])[0]
        made = as_planes(clues.answers[0][0], outputs[0])[0]
        scale = made.shape[1] // given.shape[1]
        if not scale or (made := made[:, ::scale, ::scale]).shape != given.shape:
            return False
        with np.errstate(all="ignore"):
            return bool(np.corrcoef(given.ravel(), made.ravel())[0, 1] > _LEAST_CORRELATION)

    @classmethod
    def from_clues(cls, clues: Clues) -> Self:
        if not (outputs := _pictures(clues)):
            raise clues.unfit("image-to-image", "an image of one or three channels")
        index = min(outputs)
        steps = clues.steps if isinstance(clues.steps, ImagePreprocessing) else None
        bgr = bool(steps and steps.colour == "BGR")
        seen = [as_planes(answer[index], outputs[index]) for answer in clues.answers]
        is_centred = steps and any(steps.mean) and len(steps.mean) == seen[0].shape[1]
        unit = 255 if max(own.max() for own in seen) > _LARGEST_SHARE else 1
        if np.mean([(own < _NEGATIVE * unit).mean() for own in seen]) < _NEGATIVE_SHARE:
            return cls(index, outputs[index], (1 / unit,), (0,), bgr)
        if steps and is_centred:
            factors, offsets = (
                np.divide(own, 255 * steps.scale) for own in (steps.std, steps.mean)
            )
            return cls(index, outputs[index], tuple(factors.tolist()), tuple(offsets.tolist()), bgr)
        return cls(index, outputs[index], (min(0.5, 1 / unit),), (0.5,), bgr)

    def describe(self, signature: Signature) -> str:
        low, high = ((end - self.offsets[0]) / self.factors[0] for end in (0, 1))
        return f"image-to-image ({signature.outputs[self.output].name!r} in {low:.3g}..{high:.3g})"

    def read(self, feed: Feed, outputs: Outputs) -> Outputs:
        planes = as_planes(outputs[self.output], self.layout).astype(np.float32)
        planes *= np.array(self.factors, np.float32)[:, None, None]
        planes += np.array(self.offsets, np.float32)[:, None, None]
        return list((planes[:, ::-1] if self.bgr else planes).clip(0, 1).transpose(0, 2, 3, 1))

    def postprocess(
        self, readings: Prediction, prepared: Prepared, steps: Preprocessing | None
    ) -> Outputs:
        return [_as_bytes(_without_bars(own, prepared.size, steps)) for own in readings[0]]

    def answer(self, prediction: Outputs, signature: Signature) -> dict[str, Any]:
        return {"image": prediction[0] if len(prediction) == 1 else np.array(prediction)}

    def draw(self, image: Any, prediction: Outputs) -> Any:
        from PIL import Image

        return Image.fromarray(prediction[0]).convert("RGB")

    def arranged(self, samples: Samples, progress: Progress) -> Samples:
        return with_counterparts(samples, Target)

    def label_free_score(self) -> Score:
        return PixelError()

    def labelled_score(self, samples: Samples, progress: Progress) -> Score | None:
        return Psnr() if isinstance(samples.items[0].label, Target) else None

    def distance(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        return float(_squared_errors(source, candidate).mean() ** 0.5)

    def remarks(self, source: Predictions, candidate: Predictions) -> dict[str, float]:
        return {
            "PSNR to the source's images": float(_psnr(_squared_errors(source, candidate)).mean())
        }

    def show_answers(self, difference: Difference) -> list[Shown]:
        sides = difference.first_feeds
        return [Shown([], picture=self.draw(None, [_as_bytes(own[0])])) for own in sides]


@dataclass(frozen=True)
class PixelError(Score):
    """A drop of 1% is a PSNR of 40 dB against the source's images."""

    name: str = "1 - the pixels' RMS error"

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> WorstError:
        errors = _squared_errors(source, candidate)
        return WorstError((Errors(Losses(np.ones(len(errors)), errors), power=0.5),))


@dataclass(frozen=True)
class Psnr(LabelledScore):
    """In decibels, over all channels; the mean of the images'."""

    name: str = "PSNR"
    margin = 10
    usual_drop = None  # it depends on how far the source itself is from the targets

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> Resampled:
        errors = []
        for [[first]], [[second]], sample in zip(source, candidate, samples, strict=True):
            target = _target(sample, first.shape)
            errors.append([np.square(own - target).mean(dtype=float) for own in (first, second)])
        return resampled_mean(*_psnr(np.array(errors).T))


def _target(sample: Sample, shape: tuple[int, ...]) -> Array:
    """The part that the model was shown, at the size of its output."""
    from PIL import Image

    assert isinstance(sample, ImageSample)
    image = read_image(sample.label.path, "RGB" if shape[2] == 3 else "L")
    part = sample.preprocessing.picture_corners(upright_size(sample.path))
    image = image.crop(tuple((part * np.tile(image.size, 2)).round()))
    return (
        np.asarray(image.resize(shape[1::-1], Image.Resampling.BILINEAR), np.float32).reshape(shape)
        / 255
    )


def _pictures(clues: Clues) -> dict[int, Layout]:
    return {
        index: layout
        for index, layout in pixel_outputs(clues).items()
        if as_planes(clues.answers[0][index], layout).shape[1] in (1, 3)
    }


def _without_bars(image: Array, size: tuple[int, int] | None, steps: Preprocessing | None) -> Array:
    """Those of a letterbox."""
    if size is None or steps is None:
        return image
    start, end = steps.picture_corners(size).reshape(2, 2)
    shares = ((np.array([[0], [1]]) - start) / (end - start)).clip(0, 1)
    (left, top), (right, bottom) = (shares * image.shape[1::-1]).round().astype(int)
    return image[top : max(bottom, top + 1), left : max(right, left + 1)]


def _as_bytes(image: Array) -> Array:
    pixels = (255 * image + 0.5).astype(np.uint8, order="C")
    return np.asarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _squared_errors(source: Iterable[Prediction], candidate: Iterable[Prediction]) -> Array:
    pairs = paired_parts(source, candidate)
    return np.array(
        [np.square(a - b).mean(dtype=float) if a.shape == b.shape else 1 for a, b in pairs]
    )


def _psnr(squared_errors: Array) -> Array:
    return np.asarray(-10 * np.log10(squared_errors.clip(_LEAST_ERROR)))
