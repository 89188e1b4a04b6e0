"""A language model's reply, as a stream of text."""

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Literal

from onnxsmith.errors import InputError, OnnxsmithError, one_line

FinishReason = Literal["stop", "length"]


class ContextLengthError(InputError):
    """The prompt leaves no room for a reply."""


class Reply:
    """Iterate over it for the text in pieces, each of which is computed when it is asked for.

    Get one from `Session.generate`.
    """

    def __init__(
        self,
        tokens: Generator[int | None, None, None],
        decode: Callable[[int], str | None],
        prompt_tokens: int,
        most: int,
        stops: Sequence[str],
    ) -> None:
        self.text = ""  # so far
        self.tokens: list[int] = []
        self.prompt_tokens = prompt_tokens
        self.finish_reason: FinishReason | None = None  # until it has ended by itself
        self._steps = self._write(_in_our_terms(tokens), decode, most, stops)

    def __iter__(self) -> Iterator[str]:
        return filter(None, self._steps)

    def read(self) -> str:
        """The whole text, once the rest has been generated."""
        for _ in self:
            pass
        return self.text

    def close(self) -> None:
        """End it early, and give back its memory."""
        self._steps.close()

    def _write(
        self,
        tokens: Generator[int | None, None, None],
        decode: Callable[[int], str | None],
        most: int,
        stops: Sequence[str],
    ) -> Generator[str, None, None]:
        """A piece for each step of the engine, even if it is empty."""
        held, has_met_a_stop = "", False
        for token in tokens:
            if token is not None:
                self.tokens.append(token)
                held += decode(token) or ""
            if found := [held.index(stop) for stop in stops if stop in held]:
                held, has_met_a_stop = held[: min(found)], True
                break
            sure = _before_a_possible_stop(held, stops)
            piece, held = held[:sure], held[sure:]
            self.text += piece
            yield piece
        tokens.close()
        self.text += held
        self.finish_reason = "stop" if has_met_a_stop or len(self.tokens) < most else "length"
        yield held


def step(reply: Reply) -> str:
    """For a server, which must get its turn also while a long prompt is read."""
    return next(reply._steps)


def _in_our_terms(tokens: Generator[int | None, None, None]) -> Generator[int | None, None, None]:
    try:
        yield from tokens
    except RuntimeError as error:
        raise OnnxsmithError(f"The engine has failed: {one_line(error)}") from error


def _before_a_possible_stop(text: str, stops: Sequence[str]) -> int:
    starts = (at for at in range(len(text)) if any(s.startswith(text[at:]) for s in stops))
    return next(starts, len(text))
