"""The error family, and quoting other people's text in a message."""

import errno
import re

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class OnnxsmithError(Exception):
    """A failure whose message is written for the user."""


class InputError(OnnxsmithError, ValueError):
    """A model, a data file, an option or a feed cannot be used."""


class BundleError(InputError):
    """A bundle is missing, damaged, or cannot run on this machine."""


class EngineError(OnnxsmithError):
    """An engine is missing, or cannot compile, load or run a graph."""


class DiskFullError(OnnxsmithError, OSError):
    """A disk, or the user's quota on it, has no room for what must be written."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.errno = errno.ENOSPC


class OnnxsmithWarning(UserWarning):
    """The job went on, but not in the way that the caller may assume."""


def one_line(error: BaseException | str, limit: int = 400) -> str:
    """Another library's error, short enough to quote inside a message."""
    text = " ".join(str(error).split()) or type(error).__name__
    if len(text) <= limit:
        return text
    # Engines wrap the cause in layers of context, so the end matters most.
    return f"{text[: limit // 4]} ... {text[-3 * limit // 4 :]}"


def visible(text: str) -> str:
    """With its control characters spelled out, so that it cannot rearrange what is around it."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


class UnimplementedError(InputError):
    """A model's settings ask for something that onnxsmith does not do. The message names it."""
