"""From what a caller gives in Python or in a request to a sample."""

import io
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from onnxsmith.data.audio_preprocessing import AudioPreprocessing
from onnxsmith.data.columns import LABEL_NAMES, input_names
from onnxsmith.data.delimited import MAX_FIELD_CHARACTERS, id_columns, key_columns, plain_name
from onnxsmith.data.downmix import block_size, downmix
from onnxsmith.data.image_files import reading_image
from onnxsmith.data.images import ends_as_an_image
from onnxsmith.data.input_files import RawInput, Upload
from onnxsmith.data.inputs import Prepared, Preprocessing
from onnxsmith.data.recordings import LEAST_RATE, MOST_RATE, Waveform
from onnxsmith.data.samples import Sample
from onnxsmith.data.text_preprocessing import TextPreprocessing
from onnxsmith.data.texts import Text
from onnxsmith.data.video import is_video
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Array, Feed

_MOST_CHANNELS = 2  # more rows may as well be a batch of recordings


@dataclass(frozen=True)
class TokenIds:
    """A text that a client has tokenized with the model's own tokenizer."""

    name: str
    ids: Sequence[int]
    preprocessing: TextPreprocessing
    label: None = None

    def prepare(self) -> Prepared:
        return self.preprocessing.prepare_ids(self.ids)

    def feeds(self) -> list[Feed]:
        return self.prepare().feeds


def is_one_input(given: Any, takes_pairs: bool) -> bool:
    """A tuple of two texts is one input, a pair. A list of two is two inputs."""
    if isinstance(given, np.ndarray):
        return given.ndim == 0 or (given.dtype.kind in "biuf" and given.ndim <= 3)
    if isinstance(given, tuple):
        return takes_pairs and len(given) == 2 and all(isinstance(each, str) for each in given)
    is_whole = isinstance(given, str | bytes | bytearray | memoryview | Mapping)
    return is_whole or hasattr(given, "read") or not isinstance(given, Iterable)


def is_text(given: Any) -> bool:
    """For a model that takes both: a string that ends as an image's name does is a path."""
    return isinstance(given, str) and not (ends_as_an_image(given) and "\n" not in given)


def as_sample(given: Any, name: str, steps: Preprocessing, bgr: bool = False) -> Sample:
    """`bgr` says that an array has its channels as OpenCV has them."""
    if steps.takes_text:
        return Text(name, _texts(given, name), None, steps, joined=True)
    if isinstance(steps, AudioPreprocessing) and isinstance(given, np.ndarray | Mapping):
        return RawInput(name, _waveform(given, name, steps.rate), steps)
    if isinstance(given, str | os.PathLike):
        if not os.path.isfile(path := os.path.expanduser(given)):  # noqa: PTH111, PTH113
            raise InputError(
                f"{name}: {path[:200]!r} is no file, and the model takes {steps.noun}."
            )
        if is_video(Path(path)) and not steps.takes_audio:
            raise InputError(f"{name}: is a video. Give its frames, or use `onnxsmith run`.")
        return RawInput(path, Path(path), steps)
    if isinstance(given, io.TextIOBase):
        raise InputError(f"{name}: is open as text. Open it with the mode 'rb'.")
    content = given.read() if hasattr(given, "read") else given
    if isinstance(content, bytes | bytearray | memoryview):
        if not content and content is not given:
            raise InputError(f"{name}: is empty, or at its end. Rewind it with seek(0).")
        return RawInput(name, Upload(bytes(content), name), steps)
    if steps.takes_images:
        from PIL import Image

        if isinstance(given, np.ndarray):
            return RawInput(name, _frame(given, name, bgr), steps)
        if isinstance(given, Image.Image):
            if not given.width or not given.height:
                raise InputError(f"{name}: has no pixels.")
            with reading_image(name):  # a copy, since the caller may seek in it or close it
                return RawInput(name, given.copy(), steps)
    more = ", a Pillow image or a NumPy frame" * steps.takes_images
    more += ", or a NumPy array of samples" * steps.takes_audio
    raise InputError(f"{name}: is a {type(given).__name__}. Give a file's path or bytes{more}.")


def _texts(given: Any, name: str) -> tuple[str, ...]:
    parts: tuple[Any, ...] = (given,)
    if isinstance(given, Mapping):
        parts = _named_texts(given, name)
    elif isinstance(given, tuple | list) or (isinstance(given, np.ndarray) and given.ndim):
        parts = tuple(given[:3])
    others = [each for each in parts if not isinstance(each, str)]
    if others or not 0 < len(parts) < 3:
        found = f"has a {type(others[0]).__name__}" if others else f"has {len(given)} texts"
        raise InputError(
            f"{name}: {found} where the model takes text. Give a string, or a pair as a tuple."
        )
    for text in parts:
        if len(text) > MAX_FIELD_CHARACTERS:
            raise InputError(f"{name}: has over {MAX_FIELD_CHARACTERS:,} characters. Split it.")
        if not text.isascii() and text != text.encode(errors="replace").decode():
            raise InputError(f"{name}: is not valid Unicode. Decode its file as UTF-8.")
    return parts


def _named_texts(given: Mapping[Any, Any], name: str) -> tuple[Any, ...]:
    """By the names that a table's columns have. No text is left out beside a lone one."""
    keys, values = list(map(str, given)), list(given.values())
    names, ids = list(map(plain_name, keys)), id_columns(keys) + key_columns(keys)
    wanted = input_names(names)
    has_further_text = any(
        isinstance(values[at], str) and own not in (*wanted, *LABEL_NAMES) and at not in ids
        for at, own in enumerate(names)
    )
    if not wanted or (len(wanted) == 1 and has_further_text):
        raise InputError(
            f"{name}: has the keys {keys[:10]}. Give `text` alone, `text` and `text_pair`, `query` "
            "and `passage`, or `question` and `context`."
        )
    return tuple(values[names.index(each)] for each in wanted)


def _waveform(given: Array | Mapping[Any, Any], name: str, usual_rate: int) -> Waveform:
    """A dict is as in transformers and datasets. A bare array is at the model's own rate."""
    samples, rate = given, usual_rate
    if isinstance(given, Mapping):
        samples, rate = given.get("array", given.get("raw", ())), given.get("sampling_rate", 0)
    array = np.asarray(samples)
    if not isinstance(rate, Real) or rate % 1 or not LEAST_RATE <= int(rate) <= MOST_RATE:
        raise InputError(
            f'{name}: give an "array" and its "sampling_rate", of {LEAST_RATE:,} to {MOST_RATE:,}.'
        )
    is_pcm, channels = array.dtype == np.int16, min(array.shape) if array.ndim == 2 else 1
    if (
        not (is_pcm or array.dtype.kind == "f")
        or array.ndim not in (1, 2)
        or channels > _MOST_CHANNELS
    ):
        raise InputError(
            f"{name}: is {array.dtype} of shape {array.shape}. Give samples as floats or int16, in "
            f"at most {_MOST_CHANNELS} channels, and several recordings as a list."
        )
    array = np.asarray(array / (2**15 if is_pcm else 1), np.float32)
    if channels > 1:
        columns, size = np.moveaxis(array, np.argmin(array.shape), 1), block_size(int(rate))
        blocks = np.split(columns, range(size, len(columns), size))
        array = np.concatenate([*downmix(blocks, int(rate))])
    return Waveform(name, array.ravel(), int(rate))


def _frame(array: Array, name: str, bgr: bool) -> Any:
    from PIL import Image

    pixels = array[..., 0] if array.shape[2:] == (1,) else array
    if (
        array.dtype != np.uint8
        or not array.size
        or pixels.ndim < 2
        or pixels.shape[2:] not in ((), (3,), (4,))
    ):
        raise InputError(
            f"{name}: is {array.dtype} of shape {array.shape}. Give a frame as uint8, with height, "
            "width and channels. A tensor that is already prepared goes to `run`."
        )
    if pixels.ndim == 2:
        return Image.fromarray(pixels.copy())
    # A copy in any case, since a camera's loop may fill the array anew before its turn comes.
    layout = ("BGR" if bgr else "RGB") + "X" * (pixels.shape[2] == 4)
    return Image.frombytes("RGB", pixels.shape[1::-1], pixels.tobytes(), "raw", layout)
