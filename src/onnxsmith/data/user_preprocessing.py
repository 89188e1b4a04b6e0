"""From an image to a model's inputs, by the user's own function."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxsmith.data.arrays import fit_to_spec
from onnxsmith.data.image_files import read_image
from onnxsmith.data.inputs import Prepared, Preprocessing
from onnxsmith.data.user_functions import UserFunction
from onnxsmith.model.signature import Array, Feed, Signature

_WHOLE = (0.0, 0.0, 1.0, 1.0)


class UserPreprocessing(Preprocessing, frozen=True, tag="user"):
    function: UserFunction
    signature: Signature
    batch: int = 1

    noun = "images"
    takes_images = True

    def describe(self) -> str:
        return f"by {self.function.name}"

    @property
    def encoding(self) -> object:
        return self.function.name

    def feed(self, *raw: Any, **_: Any) -> Feed:
        return self.prepare(*raw).feeds[0]

    def prepare(self, *raw: Any) -> Prepared:
        image = read_image(raw[0], "RGB").copy()  # the function may draw on it, or shrink it
        size, (given, _) = image.size, _called(self.function, image)
        specs = self.signature.inputs
        named = given if isinstance(given, Mapping) else {specs[0].name: given}
        if named.keys() != {spec.name for spec in specs}:
            wanted = self.signature.describe_inputs()
            raise self.function.fault(f"gives {list(named)}, but the model takes {wanted}")
        where = f"the result of {self.function.name}"
        feed = {spec.name: fit_to_spec(np.asarray(named[spec.name]), spec, where) for spec in specs}
        return Prepared([feed], size=size)

    def to_original(self, corners: Array, upright_size: tuple[int, int]) -> Array:
        origin, end = np.split(np.array(_placement(self.function, upright_size)), 2)
        return np.asarray((corners - np.tile(origin, 2)) / np.tile(end - origin, 2))


def _called(function: UserFunction, image: Any) -> tuple[Any, tuple[float, ...]]:
    """The inputs, and where the image lies in the model's picture."""
    result = function(image)
    if not isinstance(result, tuple):
        return result, _WHOLE
    try:
        inputs, (left, top, right, bottom) = result
        if 0 < right - left < 10 and 0 < bottom - top < 10:
            return inputs, (left, top, right, bottom)
    except (TypeError, ValueError):
        pass
    raise function.fault("gives a tuple that is not the inputs and four shares of the picture")


def _placement(function: UserFunction, size: tuple[int, int]) -> tuple[float, ...]:
    from PIL import Image

    return _called(function, Image.new("RGB", size))[1]
