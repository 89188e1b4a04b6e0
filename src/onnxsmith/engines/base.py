"""What every engine provides. An engine is a module; it neither times nor judges itself."""

from pathlib import Path
from typing import Literal, Protocol

from msgspec import Struct
from msgspec.structs import replace

from onnxsmith.engines.buckets import Buckets
from onnxsmith.host import usable_cores
from onnxsmith.model.signature import Feed, Runner, Shapes, Signature, format_shape

# An engine's word on a compiled artifact, the worst first. "not applicable" is no word.
Compatibility = Literal["unsupported", "not applicable", "prefers recompilation", "optimal"]


class Recipe(Struct, frozen=True):
    """Everything that makes one runnable thing out of the source model."""

    engine: str
    precision: str
    passes: tuple[str, ...] = ()
    float_layers: tuple[str, ...] = ()  # those that the search took out of INT8
    rest_in_bf16: bool = False  # what an INT8 graph leaves in float
    device: str = "cpu"
    shapes: Shapes | None = None  # None: whatever the source accepts
    buckets: Buckets | None = None  # compiled beside the graph for any shape
    threads: int | None = None  # for each call; None: the cores of the machine that loads it
    streams: int = 1  # calls that run side by side, and share those cores
    batch: int = 1  # samples in each call when it was timed
    frugal: bool = False  # spend time to save memory
    # A larger batch runs in pieces of this many rows, as it was measured.
    max_rows: int | None = None
    largest_batch: int | None = None  # beyond it the pieces do not pay, and the next variant runs

    def for_shapes(self, shapes: Shapes | None) -> "Recipe":
        return replace(self, shapes=shapes)

    @property
    def takes_every_shape(self) -> bool:
        return self.shapes is None and self.largest_batch is None

    @property
    def place(self) -> str:
        return self.engine if self.device == "cpu" else f"{self.engine}:{self.device}"

    @property
    def compiled_shapes(self) -> list[Shapes | None]:
        return [self.shapes, *(self.buckets.shapes if self.buckets else ())]

    @property
    def threads_a_call(self) -> int:
        return self.threads or max(1, usable_cores() // self.streams)

    def __str__(self) -> str:
        quantizer = next((name for name in self.passes if name.startswith(self.precision)), None)
        rewrites = (name for name in self.passes if name not in ("clean", quantizer))
        words = [
            self.place,
            (quantizer or self.precision) + "+bf16" * self.rest_in_bf16,
            *rewrites,
        ]
        if not self.passes:
            words.append("(source)")
        if self.shapes:
            words.append(format_shape(max(self.shapes.values(), key=len)))
        counts = {
            "float": len(self.float_layers),
            "buckets": len(self.buckets.shapes) if self.buckets else 0,
            "threads": self.threads,
            "streams": self.streams if self.streams > 1 else 0,
            "batch": self.batch if self.batch > 1 else 0,
        }
        words += [f"{name}={count}" for name, count in counts.items() if count]
        return " ".join(words + ["frugal"] * self.frugal)


class Engine(Protocol):
    # The families of passes whose graphs it has fast kernels for, and "buckets" if it is so much
    # faster at fixed shapes that it pays to compile several.
    KERNELS: tuple[str, ...]

    def version(self) -> str: ...

    def float_precisions(self) -> tuple[str, ...]:
        """Those in which it can run a float graph natively on this machine."""

    def read_signature(self, graph: Path) -> Signature: ...

    def load(self, graph: Path, recipe: Recipe, signature: Signature) -> list[Runner]:
        """One for each of `compiled_shapes`. Raises its own error if it cannot run the graph."""

    def compile(self, graph: Path, recipe: Recipe, signature: Signature, folder: Path) -> list[str]:
        """Write all that `load_compiled` needs, or nothing if the device has nothing to keep.

        Returns the opaque compatibility strings, if there are any.
        """

    def load_compiled(self, folder: Path, recipe: Recipe, signature: Signature) -> list[Runner]: ...

    def platform(self, recipe: Recipe) -> dict[str, str]:
        """All that an artifact depends on beside the model, the recipe and the CPU."""

    def compatibility(self, recipe: Recipe, written: str) -> Compatibility:
        """Of one compatibility string with the device. Raises if the check itself fails."""

    def compatibility_strings(self, graph: Path, recipe: Recipe) -> list[str]:
        """Those of an ONNX file that is compiled already."""

    def profile(
        self, graph: Path, recipe: Recipe, feed: Feed, runs: int
    ) -> list[tuple[str, float]]:
        """The kernels in the order in which they run: a name from the graph, and median seconds."""

    def settings(self, recipe: Recipe) -> dict[str, str]:
        """The engine's own options, for a service that loads the graph without onnxsmith."""
