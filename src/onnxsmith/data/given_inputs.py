"""From what a caller gives in Python or in a request to a sample."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxsmith.data.delimited import MAX_FIELD_CHARACTERS, plain_name
from onnxsmith.data.image_files import reading_image
from onnxsmith.data.images import is_image
from onnxsmith.data.input_files import RawInput, Upload
from onnxsmith.data.inputs import Prepared, Preprocessing
from onnxsmith.data.samples import Sample
from onnxsmith.data.text_preprocessing import TextPreprocessing
from onnxsmith.data.texts import Text
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Array, Feed

_PAIR_KEYS = (("question", "context"), ("query", "passage"), ("text", "textpair"), ("text",))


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
    """Rather than several. A tuple of two texts is a pair, and a list of two is two inputs."""
    if isinstance(given, np.ndarray):
        return given.ndim == 0 or (given.dtype.kind in "biuf" and given.ndim <= 3)
    if isinstance(given, tuple):
        return takes_pairs and len(given) == 2 and all(isinstance(each, str) for each in given)
    is_whole = isinstance(given, str | bytes | bytearray | memoryview | Mapping)
    return is_whole or hasattr(given, "read") or not isinstance(given, Iterable)


def is_text(given: Any) -> bool:
    """For a model that takes both: a string that ends as an image's name does is a path."""
    return isinstance(given, str) and not (is_image(Path(given[-20:])) and "\n" not in given)


def as_sample(given: Any, name: str, steps: Preprocessing, bgr: bool = False) -> Sample:
    """`bgr` says that an array has its channels as OpenCV has them."""
    if steps.takes_text:
        return Text(name, _texts(given, name), None, steps, joined=True)
    if isinstance(given, str | os.PathLike):
        if not os.path.isfile(path := os.path.expanduser(given)):  # noqa: PTH111, PTH113
            raise InputError(
                f"{name}: {path[:200]!r} is no file, and the model takes {steps.noun}."
            )
        return RawInput(path, Path(path), steps)
    content = given.read() if hasattr(given, "read") else given
    if isinstance(content, bytes | bytearray | memoryview):
        return RawInput(name, Upload(bytes(content), name), steps)
    if steps.takes_images:
        from PIL import Image

        if isinstance(given, np.ndarray):
            return RawInput(name, _frame(given, name, bgr), steps)
        if isinstance(given, Image.Image):
            if not given.width or not given.height:
                raise InputError(f"{name}: has no pixels.")
            with reading_image(name):
                given.load()  # here, since threads may share it later
            return RawInput(name, given, steps)
    more = ", a Pillow image or a NumPy frame" * steps.takes_images
    raise InputError(f"{name}: is a {type(given).__name__}. Give a file's path or bytes{more}.")


def _texts(given: Any, name: str) -> tuple[str, ...]:
    parts: tuple[Any, ...] = (given,)
    if isinstance(given, Mapping):
        named = {plain_name(str(key)): value for key, value in given.items()}
        keys = next((keys for keys in _PAIR_KEYS if set(keys) <= named.keys()), ())
        parts = tuple(named[key] for key in keys)
    elif isinstance(given, tuple | list) or (isinstance(given, np.ndarray) and given.ndim):
        parts = tuple(given[:3])
    if not 0 < len(parts) < 3 or not all(isinstance(each, str) for each in parts):
        raise InputError(
            f"{name}: is a {type(given).__name__}, and the model takes text. Give a string, or a "
            "pair as a tuple of two."
        )
    for text in parts:
        if len(text) > MAX_FIELD_CHARACTERS:
            raise InputError(f"{name}: has over {MAX_FIELD_CHARACTERS:,} characters. Split it.")
        if not text.isascii() and text != text.encode(errors="replace").decode():
            raise InputError(f"{name}: is not valid Unicode. Decode its file as UTF-8.")
    return parts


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
