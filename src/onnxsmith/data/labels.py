"""Labels that are more than a class or a number."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar


class TaskLabel:
    """One that only one task can score. Its `str` is what the report shows, if anything."""

    holds: ClassVar[str]
    task: ClassVar[str]

    def __str__(self) -> str:
        return ""


@dataclass(frozen=True)
class Tags(TaskLabel):
    """One for each word of a text."""

    spans: tuple[tuple[int, int], ...]  # of the words, in characters
    tags: tuple[str, ...]

    holds, task = "a tag for each word", "token-classification"

    def __str__(self) -> str:
        return " ".join(self.tags)


@dataclass(frozen=True)
class Answers(TaskLabel):
    """Each is right. None at all if the context does not answer the question."""

    texts: tuple[str, ...]

    holds, task = "answers to questions", "question-answering"

    def __str__(self) -> str:
        return " / ".join(dict.fromkeys(self.texts))


@dataclass(frozen=True)
class Mask(TaskLabel):
    path: Path

    holds, task = "masks", "segmentation"


@dataclass(frozen=True)
class Target(TaskLabel):
    """The image that the model should make."""

    path: Path

    holds, task = "target images", "image-to-image"
