"""The error family."""


class OnnxsmithError(Exception):
    """A failure whose message is written for the user."""


class InputError(OnnxsmithError, ValueError):
    """A model, a data file, an option or a feed cannot be used."""


class BundleError(InputError):
    """A bundle is missing, damaged, or cannot run on this machine."""


class OnnxsmithWarning(UserWarning):
    """The job went on, but not in the way that the caller may assume."""


def one_line(error: BaseException | str, limit: int = 400) -> str:
    """Another library's error, short enough to quote inside a message."""
    text = " ".join(str(error).split()) or type(error).__name__
    if len(text) <= limit:
        return text
    # Engines wrap the cause in layers of context, so the end matters most.
    return f"{text[: limit // 4]} ... {text[-3 * limit // 4 :]}"
