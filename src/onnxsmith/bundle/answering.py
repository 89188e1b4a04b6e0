"""What `run` and the server share to feed a bundle and to give its answers."""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from onnxsmith.bundle.checksums import verify_files
from onnxsmith.bundle.manifest import Manifest
from onnxsmith.data.image_preprocessing import ImagePreprocessing
from onnxsmith.data.photo_files import PhotoFile, photo_size
from onnxsmith.data.preprocessing import Preprocessing
from onnxsmith.data.text_preprocessing import TextPreprocessing
from onnxsmith.errors import BundleError, InputError
from onnxsmith.model.signature import Outputs
from onnxsmith.tasks.boxes import CORNERS, SCORE

ANSWER_ENCODER = msgspec.json.Encoder(enc_hook=lambda array: array.tolist())


def bundled_preprocessing(folder: Path, manifest: Manifest) -> Preprocessing | None:
    steps = manifest.preprocessing
    if not isinstance(steps, TextPreprocessing):
        return steps
    try:
        verify_files(folder, manifest, [steps.tokenizer])
    except BundleError as error:
        raise BundleError(f"{error}. Copy the bundle again.") from error
    return replace(steps, tokenizer=str(folder / steps.tokenizer))


def refuse_language_model(folder: Path, manifest: Manifest) -> None:
    if manifest.is_language_model:
        raise InputError(
            f"{folder}: is a language model, which this command does not take. `generate` runs "
            "it, and its report has its speed and perplexity."
        )


def sure_boxes(
    reading: Outputs, min_score: float, steps: Preprocessing | None, photo: PhotoFile | None
) -> Outputs:
    """In the upright photo's pixels. Without a photo they stay shares of the model's input."""
    sure = [boxes[boxes[:, SCORE] >= min_score] for boxes in reading]
    if photo and isinstance(steps, ImagePreprocessing):
        size = photo_size(photo)
        for boxes in sure:
            boxes[:, CORNERS] = steps.to_photo(boxes[:, CORNERS], size).clip(0, 1) * (*size, *size)
    return sure
