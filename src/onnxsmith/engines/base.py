"""What every engine provides. An engine is a module; it neither times nor judges itself."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from onnxsmith.model.signature import Feed, Outputs, Signature, format_shape


class Recipe(Struct, frozen=True):
    """Everything that makes one runnable thing out of the source model."""

    engine: str
    precision: str
    passes: tuple[str, ...] = ()
    device: str = "cpu"
    shapes: dict[str, tuple[int, ...]] | None = None  # None: whatever the source accepts
    threads: int | None = None  # None: every core of the machine that loads it
    # A larger batch runs in pieces of this many rows, as it was measured.
    max_rows: int | None = None
    largest_batch: int | None = None  # beyond it the pieces do not pay, and the next variant runs

    def for_shapes(self, shapes: dict[str, tuple[int, ...]] | None) -> "Recipe":
        return replace(self, shapes=shapes)

    @property
    def takes_every_shape(self) -> bool:
        return self.shapes is None and self.largest_batch is None

    def __str__(self) -> str:
        quantizer = next((name for name in self.passes if name.startswith(self.precision)), None)
        rewrites = (name for name in self.passes if name not in ("clean", quantizer))
        words = [self.engine, quantizer or self.precision, *rewrites]
        if not self.passes:
            words.append("(source)")
        if self.shapes:
            words.append(format_shape(max(self.shapes.values(), key=len)))
        return " ".join(words)


class Runner(Protocol):
    def __call__(self, names: Sequence[str] | None, feed: Feed, /) -> Outputs:
        """Safe under threads. The arrays that it returns are the caller's own."""


class Engine(Protocol):
    # The families of passes whose graphs it has fast kernels for.
    KERNELS: tuple[str, ...]

    def version(self) -> str: ...

    def float_precisions(self) -> tuple[str, ...]:
        """Those in which it can run a float graph natively on this machine."""

    def read_signature(self, graph: Path) -> Signature: ...

    def load(self, graph: Path, recipe: Recipe, signature: Signature) -> Runner:
        """Raises the engine's own error if it cannot run the graph."""

    def settings(self, recipe: Recipe) -> dict[str, str]:
        """The engine's own options, for a service that loads the graph without onnxsmith."""
