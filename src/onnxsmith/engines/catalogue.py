"""The table of engines. Each is imported only when it is used."""

from importlib import import_module
from pathlib import Path
from typing import cast

from msgspec import Struct

from onnxsmith.engines.base import Engine, Recipe
from onnxsmith.engines.batches import in_pieces
from onnxsmith.engines.buckets import in_buckets
from onnxsmith.errors import InputError, OnnxsmithError, one_line
from onnxsmith.model.signature import Runner, Signature

# By name, which is also what pip installs. The first that runs the source is the reference.
ENGINES = {
    "onnxruntime": "onnxsmith.engines.onnx_runtime",
    "openvino": "onnxsmith.engines.open_vino",
}
PRECISIONS = ("fp32", "bf16", "fp16", "int8", "int4")


class EngineUnavailableError(OnnxsmithError):
    pass


class EngineStatus(Struct, frozen=True):
    name: str
    available: bool
    version: str | None = None
    devices: tuple[str, ...] = ()
    precisions: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()
    problem: str | None = None


def get_engine(name: str) -> Engine:
    if name not in ENGINES:
        raise EngineUnavailableError(f"this onnxsmith has no engine {name!r}; upgrade it")
    try:
        return cast(Engine, import_module(ENGINES[name]))
    except (ImportError, OSError) as error:
        raise EngineUnavailableError(
            f"{name} cannot be imported ({one_line(error, 160)}); run `pip install {name}`"
        ) from error


def engine_status(name: str) -> EngineStatus:
    try:
        engine = get_engine(name)
    except EngineUnavailableError as error:
        return EngineStatus(name, available=False, problem=str(error))
    precisions = (*engine.float_precisions(), "int8")
    return EngineStatus(name, True, engine.version(), ("cpu",), precisions, engine.KERNELS)


def parse_device(written: str) -> tuple[str, str]:
    """The engine's name and the device's, from NAME or NAME:DEVICE."""
    name, _, device = written.strip().lower().partition(":")
    if name not in ENGINES:
        raise InputError(f"Unknown engine {written!r}. Choose from {', '.join(ENGINES)}.")
    return name, device or "cpu"


def parse_engine(written: str) -> str:
    name, device = parse_device(written)
    if device != "cpu":
        raise InputError(f"The engine {written!r} is not available: {name} runs on :cpu only.")
    return name


def load_runner(graph: Path, recipe: Recipe, signature: Signature) -> Runner:
    return _joined(get_engine(recipe.engine).load(graph, recipe, signature), recipe, signature)


def load_compiled_runner(folder: Path, recipe: Recipe, signature: Signature) -> Runner:
    runners = get_engine(recipe.engine).load_compiled(folder, recipe, signature)
    return _joined(runners, recipe, signature)


def _joined(runners: list[Runner], recipe: Recipe, signature: Signature) -> Runner:
    runner, *special = runners
    if recipe.buckets:
        runner = in_buckets(recipe.buckets, special, runner, signature)
    return in_pieces(runner, recipe.max_rows) if recipe.max_rows else runner
