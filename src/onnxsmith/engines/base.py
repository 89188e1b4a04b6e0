"""What an engine provides. It compiles, loads and runs; it neither times nor evaluates itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Literal, NamedTuple, ParamSpec, TypeVar

from msgspec import Struct

from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import EngineError, OnnxsmithError
from onnxsmith.model.signature import Feed, Runner, Signature

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
# An engine's word on a compiled artifact, the worst first. "not applicable" is no word.
Compatibility = Literal["unsupported", "not applicable", "prefers recompilation", "optimal"]


class DeviceError(EngineError):
    """The accelerator or its driver has failed, whatever the input was."""


class InvalidFeedError(EngineError):
    """The engine has checked the feed's values, and refuses them."""


class NothingTakenError(EngineError):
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
    architecture: str = ""  # as after --target


class Kernel(NamedTuple):
    name: str  # holds one from the graph
    operator: str  # in the engine's own terms
    seconds: float  # the median


def engine_errors(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Raise `EngineError` in place of a library's own types. A runner's `__call__` needs this."""

    @wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return function(*arguments, **keywords)
        except (OnnxsmithError, OSError, MemoryError):
            raise
        except Exception as error:
            raise EngineError(str(error) or type(error).__name__) from error

    return call


class Engine(ABC):
    """Its public methods raise `EngineError`. The defaults suit one that keeps no compiled form."""

    def __init_subclass__(cls) -> None:
        for name, method in list(vars(cls).items()):
            if callable(method) and not name.startswith("_"):
                setattr(cls, name, engine_errors(method))

    @abstractmethod
    def version(self) -> str: ...

    @abstractmethod
    def device(self, name: str) -> Device:
        """Raises if it is not there, saying what to install."""

    @abstractmethod
    def load(self, graph: Path, recipe: Recipe, signature: Signature) -> list[Runner]:
        """One runner for each of the recipe's `compiled_shapes`."""

    def load_bare(self, graph: Path, signature: Signature) -> Runner:
        """On the CPU with its default settings, as a program without onnxsmith would."""
        raise NotImplementedError

    def other_devices(self) -> list[Device]:
        """Beside the default one."""
        return []

    def read_signature(self, graph: Path) -> Signature:
        """An engine that can tell quickly raises here for a graph that it cannot run."""
        from onnxsmith.model.graph_files import declared_signature

        return declared_signature(graph)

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
        return []

    def load_compiled(self, folder: Path, recipe: Recipe, signature: Signature) -> list[Runner]:
        raise EngineError(f"{recipe.engine} has no compiled form")

    def platform(self, recipe: Recipe) -> dict[str, str]:
        """All that an artifact depends on beside the model, the recipe and the CPU."""
        return {"engine": f"{recipe.engine} {self.version()}"}

    def compatibility(self, recipe: Recipe, written: str) -> Compatibility:
        """Of one compatibility string with the device. Raises if the check itself fails."""
        return "not applicable"

    def compatibility_strings(self, graph: Path, recipe: Recipe) -> list[str]:
        """Those of an ONNX file that is compiled already."""
        return []

    def profile(self, graph: Path, recipe: Recipe, feed: Feed, runs: int) -> list[Kernel]:
        """The kernels in the order in which they run.

        On the CPU only: an accelerator fuses whole blocks, under names of its own.
        """
        return []

    def settings(self, recipe: Recipe) -> dict[str, str]:
        """The engine's own options, for a service that loads the graph without onnxsmith."""
        return {}

    def platform_of(self, target: str) -> dict[str, str]:
        """If it `cross_compiles`. Raises `InputError` for a target that it does not know."""
        raise NotImplementedError

    def compile_for(self, target: str, graph: Path, recipe: Recipe, folder: Path) -> list[str]:
        """If it `cross_compiles`: as `compile`, for a device that is not here."""
        raise NotImplementedError


def cpu_share(runner: Runner) -> float | None:
    """Of the nodes, which an execution provider has left to the CPU."""
    return getattr(runner, "cpu_share", None)


def encoder_of(runner: Runner) -> Runner:
    """An encoder-decoder's first graph. Any other model is its own."""
    return getattr(runner, "encoder", runner)


def encoder_seconds(runner: Runner) -> float:
    """That an encoder-decoder has spent in its encoder so far."""
    return getattr(runner, "encoder_seconds", 0)


def require_numbers(signature: Signature) -> None:
    for spec in (*signature.inputs, *signature.outputs):
        if spec.kind not in "biuf":
            raise EngineError(f"{spec} is not a tensor of numbers")
