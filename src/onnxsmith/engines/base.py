"""What every engine provides. An engine is a module; it neither times nor judges itself."""

from pathlib import Path
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from msgspec import Struct
from msgspec.structs import replace

from onnxsmith.engines.buckets import Buckets
from onnxsmith.engines.options import BuildOptions
from onnxsmith.errors import OnnxsmithError
from onnxsmith.host import usable_cores
from onnxsmith.kernels.library import FAMILY
from onnxsmith.model.shape_ranges import ShapeRange
from onnxsmith.model.signature import Feed, Runner, Shapes, Signature, format_shape

# An engine's word on a compiled artifact, the worst first. "not applicable" is no word.
Compatibility = Literal["unsupported", "not applicable", "prefers recompilation", "optimal"]


DECODER_ENGINE = "onnxruntime-genai"  # for language models, and for nothing else


class DeviceError(OnnxsmithError):
    """The accelerator or its driver has failed, whatever the input was."""


class NothingTakenError(OnnxsmithError):
    """The device works, but would leave the whole graph to the CPU."""


class Device(Struct, frozen=True):
    name: str
    hardware: str = ""  # its model, for people and to tell whether a measurement holds
    precisions: tuple[str, ...] = ()
    # The families of passes whose graphs it has fast kernels for. Also "buckets" if it is so much
    # faster at fixed shapes that it pays to compile several.
    kernels: tuple[str, ...] = ()
    is_accelerator: bool = True
    problem: str | None = None  # why it cannot be used, and what to install


class Kernel(NamedTuple):
    name: str  # holds one from the graph
    operator: str  # in the engine's own terms
    seconds: float  # the median


def default_device(engine: str) -> str:
    return "gpu" if engine == "tensorrt" else "cpu"


def place_name(engine: str, device: str) -> str:
    """As users write it after --engine."""
    return engine if device == default_device(engine) else f"{engine}:{device}"


class Recipe(Struct, frozen=True):
    """Everything that makes one runnable thing out of the source model."""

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

    def for_shapes(self, shapes: Shapes | None) -> "Recipe":
        return replace(self, shapes=shapes)

    @property
    def takes_every_shape(self) -> bool:
        return self.shapes is None and self.largest_batch is None and not self.profile

    def outside_profile(self, feed: Feed) -> str | None:
        for each in self.profile:
            if not each.holds(shape := feed[each.name].shape):
                return f"the shape {format_shape(shape)} lies outside its profile, {each}"
        return None

    @property
    def has_int64(self) -> bool:
        """OpenVINO and many execution providers compute int64 in 32 bits or fewer."""
        return self.place in ("onnxruntime", "onnxruntime:cuda") or self.engine == "tensorrt"

    @property
    def needs_kernels(self) -> bool:
        """Whether its graph has onnxsmith's own operator, and so is no standard ONNX."""
        return FAMILY in self.passes

    @property
    def is_decoder(self) -> bool:
        return self.engine == DECODER_ENGINE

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
        return " ".join(words + ["frugal"] * self.frugal)


class Engine(Protocol):
    def version(self) -> str: ...

    def device(self, name: str) -> Device:
        """Raises `OnnxsmithError` if it is not there, saying what to install."""

    def other_devices(self) -> list[Device]:
        """Beside the default one."""

    def read_signature(self, graph: Path) -> Signature: ...

    def load(self, graph: Path, recipe: Recipe, signature: Signature) -> list[Runner]:
        """One for each of `compiled_shapes`. Raises its own error if it cannot run the graph."""

    def compile(
        self,
        graph: Path,
        recipe: Recipe,
        signature: Signature,
        folder: Path,
        timings: Path | None = None,
    ) -> list[str]:
        """Write all that `load_compiled` needs, or nothing if the device has nothing to keep.

        In the folder `timings` it may keep what makes later builds quicker.
        Returns the opaque compatibility strings, if there are any.
        """

    def load_compiled(self, folder: Path, recipe: Recipe, signature: Signature) -> list[Runner]: ...

    def platform(self, recipe: Recipe) -> dict[str, str]:
        """All that an artifact depends on beside the model, the recipe and the CPU."""

    def compatibility(self, recipe: Recipe, written: str) -> Compatibility:
        """Of one compatibility string with the device. Raises if the check itself fails."""

    def compatibility_strings(self, graph: Path, recipe: Recipe) -> list[str]:
        """Those of an ONNX file that is compiled already."""

    def profile(self, graph: Path, recipe: Recipe, feed: Feed, runs: int) -> list[Kernel]:
        """The kernels in the order in which they run.

        On the CPU only: an accelerator fuses whole blocks, under names of its own.
        """

    def settings(self, recipe: Recipe) -> dict[str, str]:
        """The engine's own options, for a service that loads the graph without onnxsmith."""


@runtime_checkable
class CrossCompiler(Protocol):
    """An engine that can compile for a device that is not here."""

    def platform_of(self, target: str) -> dict[str, str]:
        """Raises `InputError` for a target that it cannot compile for."""

    def compile_for(self, target: str, graph: Path, recipe: Recipe, folder: Path) -> list[str]: ...


def cpu_share(runner: Runner) -> float | None:
    """Of the nodes, which an execution provider has left to the CPU."""
    return getattr(runner, "cpu_share", None)


def require_numbers(signature: Signature) -> None:
    for port in (*signature.inputs, *signature.outputs):
        if port.kind not in "biuf":
            raise OnnxsmithError(f"{port} is not a tensor of numbers")
