"""What an engine for language models provides beside a runner: tokens, one after the other."""

from collections.abc import Generator, Sequence
from typing import Annotated, Protocol, runtime_checkable

from msgspec import Meta, Struct

from onnxsmith.model.signature import Runner


class Sampling(Struct, frozen=True, forbid_unknown_fields=True):
    """None stands for the model's own setting."""

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None  # 0 is greedy
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None  # 0 is greedy too
    top_k: Annotated[int, Meta(ge=0)] | None = None  # 0 is no limit
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    seed: int | None = None


GREEDY = Sampling(temperature=0, repetition_penalty=1)
TIMED_PROMPT, TIMED_TOKENS = 64, 16  # the most tokens of a timed prompt, and those of its reply


@runtime_checkable
class Decoder(Runner, Protocol):
    def tokens(
        self, prompt: Sequence[int], most: int, sampling: Sampling, may_stop: bool = True
    ) -> Generator[int | None, None, None]:
        """Computed as they are asked for. None follows each part of a long prompt but the last.

        It ends before a stop token, or after `most`, for which the context must have room.
        """
