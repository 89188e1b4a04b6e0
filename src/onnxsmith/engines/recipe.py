"""A recipe: the passes, the engine and the settings that make a variant of the source model."""

from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from onnxsmith.engines.buckets import Buckets
from onnxsmith.engines.catalogue import (
    ONNX_RUNTIME,
    Capabilities,
    capabilities,
    parse_device,
    place_name,
)
from onnxsmith.engines.options import BuildOptions
from onnxsmith.host import usable_cores
from onnxsmith.kernels.library import FAMILY
from onnxsmith.model.generation import has_decoder
from onnxsmith.model.shape_ranges import ShapeRange
from onnxsmith.model.signature import Feed, Shapes, format_shape


class Cascade(Struct, frozen=True):
    """A cheaper graph answers first, and the recipe's own only where that one is unsure."""

    passes: tuple[str, ...]  # of the cheaper graph
    margin: float  # the log of its likeliest class over the next, from which it is sure


class DecoderRecipe(Struct, frozen=True):
    """An encoder-decoder's second graph. It runs on the CPU, with the encoder's threads."""

    engine: str
    precision: str
    passes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.engine} {' '.join(self.passes) or self.precision}"


_PLAIN_DECODER = DecoderRecipe(ONNX_RUNTIME, "fp32")


class Recipe(Struct, frozen=True):
    engine: str
    precision: str
    passes: tuple[str, ...] = ()
    float_layers: tuple[str, ...] = ()  # which the search took out of INT8, or a decoder's INT4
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
    profile: tuple[ShapeRange, ...] = ()  # all that it takes, unless `shapes` narrows it further
    options: BuildOptions = BuildOptions()
    cascade: Cascade | None = None
    decoder: DecoderRecipe | None = None  # with one, the engine and the passes are the encoder's
    emulates: str | None = None  # a target: the CPU runs it in that GPU's place. Never shipped

    def __hash__(self) -> int:
        """Its shapes are dicts, which have none."""
        return hash((self.engine, self.precision, self.passes, self.float_layers))

    def for_shapes(self, shapes: Shapes | None) -> "Recipe":
        return replace(self, shapes=shapes)

    def for_graph(self, graph: Path) -> "Recipe":
        """If that has a decoder beside it, the decoder gets the same, as far as the CPU can."""
        if not has_decoder(graph):
            return self
        own = DecoderRecipe(self.engine, self.precision, self.passes)
        return replace(self, decoder=own if self.device == "cpu" else _PLAIN_DECODER)

    @property
    def of_decoder(self) -> "Recipe":
        assert self.decoder is not None
        shared = {name: getattr(self, name) for name in ("threads", "streams", "frugal", "decoder")}
        return Recipe(self.decoder.engine, self.decoder.precision, self.decoder.passes, **shared)

    @property
    def takes_every_shape(self) -> bool:
        return self.shapes is None and self.largest_batch is None and not self.profile

    def outside_profile(self, feed: Feed) -> str | None:
        for each in self.profile:
            if not each.holds(shape := feed[each.name].shape):
                return f"the shape {format_shape(shape)} lies outside its profile, {each}"
        return None

    @property
    def capabilities(self) -> Capabilities:
        return capabilities(self.engine)

    @property
    def device_kind(self) -> str:
        return self.device.partition(".")[0]

    @property
    def has_int64(self) -> bool:
        return self.device_kind in self.capabilities.int64_on

    @property
    def needs_profile(self) -> bool:
        return self.device_kind in self.capabilities.needs_profile_on

    @property
    def is_nvidia(self) -> bool:
        return self.device_kind in self.capabilities.nvidia_on

    @property
    def needs_kernels(self) -> bool:
        """Whether its graph has onnxsmith's own operator, and so is no standard ONNX."""
        return FAMILY in (*self.passes, *(self.decoder.passes if self.decoder else ()))

    @property
    def is_decoder(self) -> bool:
        return self.capabilities.is_decoder

    @property
    def place(self) -> str:
        return place_name(self.engine, self.device)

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
        if self.cascade:
            cheaper = (name for name in self.cascade.passes if name not in self.passes)
            words.append(f"cascade({' '.join(cheaper)})")
        if not self.passes:
            words.append("(source)")
        if self.shapes:
            words.append(format_shape(max(self.shapes.values(), key=len)))
        counts = {
            "int8" if self.is_decoder else "float": len(self.float_layers),
            "buckets": len(self.buckets.shapes) if self.buckets else 0,
            "threads": self.threads,
            "streams": self.streams if self.streams > 1 else 0,
            "batch": self.batch if self.batch > 1 else 0,
        }
        words += [f"{name}={count}" for name, count in counts.items() if count]
        words += ["frugal"] * self.frugal
        if self.decoder and self.passes:
            words.append(f"decoder({self.decoder})")
        return " ".join(words)


def recipe_on(place: str, precision: str, **fields: Any) -> Recipe:
    engine, device = parse_device(place)
    return Recipe(engine, precision, device=device, **fields)
