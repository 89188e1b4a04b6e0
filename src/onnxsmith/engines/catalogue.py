"""The table of engines. Each is imported only when it is used."""

import re
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from onnxsmith.engines.base import DECODER_ENGINE, Engine, Recipe, default_device, place_name
from onnxsmith.engines.batches import in_pieces
from onnxsmith.engines.buckets import in_buckets
from onnxsmith.engines.installs import clash
from onnxsmith.engines.provider_table import KNOWN
from onnxsmith.errors import InputError, OnnxsmithError, one_line
from onnxsmith.model.signature import Runner, Signature

ENGINES = {
    "onnxruntime": "onnxsmith.engines.onnx_runtime",
    "openvino": "onnxsmith.engines.open_vino",
    "tensorrt": "onnxsmith.engines.tensor_rt",
    DECODER_ENGINE: "onnxsmith.engines.gen_ai",
}
_EXTRAS = {"tensorrt": ("tensorrt", "tensorrt_rtx"), DECODER_ENGINE: ("onnxruntime_genai",)}
CPU_ENGINES = ("onnxruntime", "openvino")  # the first that runs the source is the reference
PRECISIONS = ("fp32", "bf16", "fp16", "int8", "int4")
_DEVICE = re.compile(r"[a-z\d_]{1,64}(\.[a-z\d]{1,8}){0,2}", re.ASCII)
_ALIASES = {"directml": "dml"}


class EngineUnavailableError(OnnxsmithError):
    pass


def get_engine(name: str) -> Engine:
    if name not in ENGINES:
        raise EngineUnavailableError(f"this onnxsmith has no engine {name!r}; upgrade it")
    try:
        return cast(Engine, import_module(ENGINES[name]))
    except (ImportError, OSError) as error:
        raise EngineUnavailableError(
            f"{name} cannot be imported ({one_line(error, 160)}); {how_to_install(name)}"
        ) from error


def is_installed(name: str) -> bool:
    """Without importing it."""
    return name in CPU_ENGINES or any(map(find_spec, _EXTRAS[name]))


def how_to_install(name: str) -> str:
    if name == DECODER_ENGINE:
        return "install onnxsmith's extra `llm`"
    if name == "tensorrt":
        return "install onnxsmith's extra `tensorrt`, or `tensorrt-rtx` for an RTX GPU"
    return (name == "onnxruntime" and clash()) or f"run `pip install {name}`"


def parse_device(written: str) -> tuple[str, str]:
    """The engine's name and the device's, from NAME or NAME:DEVICE."""
    name, _, device = (part.strip() for part in written.lower().partition(":"))
    if name not in ENGINES:
        raise InputError(f"Unknown engine {written!r}. Choose from {', '.join(ENGINES)}.")
    device = device.replace("executionprovider", "").removesuffix(".0") or default_device(name)
    if not _DEVICE.fullmatch(device):
        raise InputError(
            f"The engine {written!r} is not like onnxruntime:cuda or tensorrt:gpu.1. "
            "`onnxsmith engines` lists them."
        )
    return name, _ALIASES.get(device, device)


def parse_place(written: str) -> str:
    return place_name(*parse_device(written))


def recipe_on(place: str, precision: str, **fields: Any) -> Recipe:
    engine, device = parse_device(place)
    return Recipe(engine, precision, device=device, **fields)


def needs_profile(recipe: Recipe) -> bool:
    """Whether it must be told the range of each dynamic input before it compiles."""
    provider = KNOWN.get(recipe.device.partition(".")[0])
    return recipe.engine == "tensorrt" or bool(provider and provider.profile_option)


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
