"""What the registry holds."""

from typing import Literal

from msgspec import Struct

from onnxsmith.errors import InputError, OnnxsmithError

State = Literal["candidate", "live", "retired"]
_LONGEST_NAME = 128


class RefusedError(OnnxsmithError):
    """A gate or a rule has said no, and nothing was changed."""


class Version(Struct, frozen=True):
    number: int
    state: State
    digest: str  # of the manifest, which holds the checksum of every other file
    published: str
    description: str
    successor: int | None  # answers for it once it is retired; None: whichever version is live


class Policy(Struct, frozen=True):
    """When a canary advances or is rolled back."""

    steps: tuple[float, ...] = (0.25, 0.5)  # after the last of them it goes live
    manual: bool = False  # it never advances, though it may be rolled back
    min_requests: int = 200  # on each side, at each step
    min_seconds: float = 60
    max_extra_errors: float = 0.01
    max_slowdown: float = 0.5
    max_outcome_drop: float = 0.01
    min_agreement: float | None = None


class Rollout(Struct, frozen=True):
    version: int
    mode: Literal["canary", "shadow"]
    share: float
    policy: Policy
    step: int  # the history's entry that began this share; it is never used again


class Model(Struct, frozen=True):
    name: str
    versions: dict[int, Version]
    former: tuple[int, ...]  # what `rollback` would return to, the next one first
    rollout: Rollout | None

    @property
    def live(self) -> Version | None:
        return next((each for each in self.versions.values() if each.state == "live"), None)

    def version(self, number: int) -> Version:
        if number not in self.versions:
            newest = len(self.versions)
            raise InputError(f"{self.name!r} has no version {number}. Its newest is {newest}.")
        return self.versions[number]

    def heir(self, number: int) -> int | None:
        """The version that answers in its name; None for whichever is live."""
        version = self.versions[number]
        while version.state == "retired":
            if version.successor is None:
                return None
            version = self.versions[version.successor]
        return version.number


class Event(Struct, frozen=True):
    at: str
    action: str
    version: int
    change: str
    by: str
    reason: str


def check_name(name: str) -> str:
    """Any text that can be one segment of a URL's path."""
    is_segment = name not in ("", ".", "..") and "/" not in name and name == name.strip()
    if not is_segment or not name.isprintable() or len(name) > _LONGEST_NAME:
        raise InputError(
            f"{name!r} cannot be a model's name. Give up to {_LONGEST_NAME} printable characters, "
            "with no / and no space at either end."
        )
    return name
