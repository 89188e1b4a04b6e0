"""What every kind of raw input provides: how an image, a text or a recording becomes a feed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from msgspec import Struct

from onnxsmith.data.decoding import DecodingOptions
from onnxsmith.errors import InputError
from onnxsmith.model.locate import ModelFiles
from onnxsmith.model.signature import Array, Feed, Shapes, Signature


class Prepared(NamedTuple):
    """One raw input's feeds, with what it takes to give the answer in that input's terms."""

    feeds: list[Feed]  # several for a long text that is read in windows
    texts: tuple[str, ...] = ()
    encodings: Sequence[Any] = ()  # the tokenizer's, of each feed
    size: tuple[int, int] | None = None  # of the upright image: its width and height


class Preprocessing(Struct, frozen=True, tag_field="kind"):
    """A bundle stores its fields. Each subclass has a field `batch`: the rows of one feed."""

    noun: ClassVar[str]  # for its inputs, in messages
    takes_text: ClassVar[bool] = False
    takes_images: ClassVar[bool] = False
    takes_audio: ClassVar[bool] = False
    suffixes: ClassVar[tuple[str, ...]] = ()  # of the files that only this kind reads

    if TYPE_CHECKING:

        @property
        def batch(self) -> int: ...

    @classmethod
    def for_model(cls, model: ModelFiles, signature: Signature) -> Self:
        """For a task's own kind. Raises `InputError` if the model does not take it."""
        raise NotImplementedError

    def describe(self) -> str:
        return self.noun

    def feed(self, *raw: Any, **_: Any) -> Feed:
        """Of one or two texts, or of a file as a path or a binary stream."""
        raise NotImplementedError

    def prepare(self, *raw: Any) -> Prepared:
        """As `feed`, for all of a long text."""
        return Prepared([self.feed(*raw)])

    def decode(self, raw: Any) -> list[Array]:
        """The slow half of `feed`, for a kind with `most_decoded_bytes`. A search keeps it."""
        raise NotImplementedError

    def feed_of(self, decoded: list[Array]) -> Feed:
        """The other half."""
        raise NotImplementedError

    @property
    def most_decoded_bytes(self) -> int | None:
        return None

    def warm_up(self) -> None:
        """Do now what the first `feed` would wait for."""

    @property
    def files(self) -> dict[str, str]:
        """The paths of those that it needs, by their names in a bundle."""
        return {}

    def with_files(self, files: dict[str, str]) -> Self:
        return self

    @property
    def encoding(self) -> object:
        """Equal for models that read the same meaning into a tensor."""
        return self

    def usual_shapes(self) -> Shapes:
        """Of the inputs whose shape it decides."""
        return {}

    def largest_shapes(self) -> Shapes:
        """Of the inputs whose shape it limits."""
        return {}

    @property
    def pad_ids(self) -> dict[str, int]:
        """What its library pads each input with, unless that is 0."""
        return {}

    def to_original(self, corners: Array, upright_size: tuple[int, int]) -> Array:
        """From shares of the model's input to shares of the raw input."""
        return corners

    def picture_corners(self, upright_size: tuple[int, int]) -> Array:
        """Those of the model's whole input picture, in shares of the image."""
        return np.asarray(self.to_original(np.array([[0.0, 0, 1, 1]]), upright_size)[0])

    def with_prompt(self, name: str) -> Self:
        """One of the model's own."""
        raise InputError("The model takes no text, and so no prompt.")

    def with_decoding(self, options: DecodingOptions) -> Self:
        options.refuse_all_but()
        return self

    def for_retrieval(self) -> tuple[Self, Self]:
        """For queries and for passages."""
        return self, self

    @property
    def prompt_tokens(self) -> int:
        return 0
