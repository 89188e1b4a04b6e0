"""Why a request gets no answer, in HTTP's and in gRPC's terms."""


class RequestError(Exception):
    """The request is at fault, unless a subclass says otherwise."""

    status, grpc_code = 400, "INVALID_ARGUMENT"


class NoTokenError(RequestError):
    status, grpc_code = 401, "UNAUTHENTICATED"


class ForbiddenError(RequestError):
    status, grpc_code = 403, "PERMISSION_DENIED"


class NotFoundError(RequestError):
    status, grpc_code = 404, "NOT_FOUND"


class WrongMethodError(RequestError):
    status, grpc_code = 405, "UNIMPLEMENTED"


class TooLargeError(RequestError):
    status, grpc_code = 413, "RESOURCE_EXHAUSTED"


class NoAnswerError(RequestError):
    """The request is well formed, and another version may yet answer it."""

    triton_reason = "OTHER"


class FeedRefusedError(NoAnswerError):
    """The engine fails on these values, and still answers others."""


class PromptTooLongError(FeedRefusedError):
    pass


class FaultError(NoAnswerError):
    """The engine has crashed, or fails whatever it is given."""

    status, grpc_code, triton_reason = 500, "INTERNAL", "BACKEND"


class UnavailableError(NoAnswerError):
    """Not running at the moment, or overloaded."""

    status, grpc_code, triton_reason = 503, "UNAVAILABLE", "REJECTED"


class OverloadedError(UnavailableError):
    """A version's queue is full, or too long for the request's deadline."""


class LateError(NoAnswerError):
    status, grpc_code, triton_reason = 504, "DEADLINE_EXCEEDED", "REJECTED"

    def __init__(self, message: str = "it gave no answer in the time allowed") -> None:
        super().__init__(message)


def quoted(text: object, limit: int = 80) -> str:
    """Something that a client sent, short and printable enough to stand in a message."""
    shown = repr(text[:limit] if isinstance(text, str | bytes | list) else text)
    return shown if len(shown) <= limit else f"{shown[:limit]}..."
