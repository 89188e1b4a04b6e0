"""A model as a catalogue or a manifest lists it. Nothing here was measured on this machine."""

from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct

from onnxsmith.errors import InputError

Sha256 = Annotated[str, Meta(pattern=r"\A[0-9a-fA-F]{64}\Z")]
Size = Annotated[int, Meta(ge=0, le=10**13)]
ZooTask = Literal[
    "image-classification",
    "detection",
    "text-classification",
    "embedding",
    "segmentation",
    "face-analysis",
    "question-answering",
    "text-generation",
    "style-transfer",
    "super-resolution",
    "other",
]
ZOO_TASKS: tuple[ZooTask, ...] = get_args(ZooTask)


class File(Struct, frozen=True):
    path: str  # below the entry's place
    size: Size
    sha256: Sha256


class Published(Struct, frozen=True):
    """What the model's card says."""

    score: str
    value: float
    data: str


class Entry(Struct, frozen=True, kw_only=True):
    name: str
    title: str
    task: ZooTask
    listed_in: str = "the catalogue"
    precision: str = "fp32"
    opset: int | None = None  # None for PyTorch weights
    licence: str | None = None
    answers: str | None = None  # its classes, or the length of its vectors
    preprocessing: str | None = None
    parameters: int | None = None
    operations: int | None = None  # for an image, or for 16 tokens
    published: Published | None = None
    # The files lie below `folder`, in a repository of the Hugging Face hub or beside a manifest.
    repository: str | None = None
    revision: str = "main"
    folder: str = ""
    files: tuple[File, ...]
    graph: str | None = None  # which of them is the ONNX model
    archive: File | None = None  # the model again, with its test data
    settings: dict[str, Any] = {}  # JSON files to write beside it, by name

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


def tasks_named(written: str) -> list[ZooTask]:
    """Several for a word such as "classification"."""
    word = "-".join(written.lower().replace("_", " ").split()).removesuffix("s")
    word = word.removeprefix("object-")
    names = (task for task in ZOO_TASKS if f"-{task.removesuffix('s')}".endswith(f"-{word}"))
    if not (found := list(names)):
        raise InputError(f"Unknown task {written!r}. Choose from {', '.join(ZOO_TASKS)}.")
    return found
