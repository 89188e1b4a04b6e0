"""The table of engines, and what each can do. Reading it imports none of them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

from onnxsmith.engines import cpp
from onnxsmith.engines.installs import clash
from onnxsmith.engines.provider_table import KNOWN
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Shapes


@dataclass(frozen=True)
class Capabilities:
    """The fields that end in `_on` list kinds of device, such as "cuda" for "cuda.gpu.1"."""

    implementation: str  # its `Engine`, as MODULE:CLASS
    packages: tuple[str, ...] = ()  # it needs one of them; empty if onnxsmith depends on it
    install: str = "install it"
    installation_fault: Callable[[], str | None] = lambda: None
    default_device: str = "cpu"
    is_reference: bool = False  # it may run the source model, and stand behind other engines
    is_decoder: bool = False  # it runs language models, and nothing else
    checks_indices: bool = False  # it refuses an index that others answer with zeros
    int64_on: tuple[str, ...] = ()  # elsewhere it computes int64 in 32 bits or fewer
    needs_profile_on: tuple[str, ...] = ()  # it must be told each dynamic input's range
    nvidia_on: tuple[str, ...] = ()
    lowers_to: tuple[str, ...] = ()  # the precisions in which it can run an FP32 graph as it is
    takes_options: bool = False  # those of --engine-option
    cross_compiles: bool = False
    streams_survive_fork: bool = True
    provider: str | None = None  # the execution provider of ONNX Runtime that is nearest to it
    cpp_lines: Callable[[str, dict[str, str], Shapes | None], list[str]] | None = None


ONNX_RUNTIME, OPENVINO, TENSORRT = "onnxruntime", "openvino", "tensorrt"
DECODER_ENGINE = "onnxruntime-genai"
ENGINES = {
    ONNX_RUNTIME: Capabilities(
        "onnxsmith.engines.onnx_runtime:OnnxRuntime",
        install="run `pip install onnxruntime`",
        installation_fault=clash,
        is_reference=True,
        checks_indices=True,
        int64_on=("cpu", "cuda"),
        needs_profile_on=tuple(name for name, known in KNOWN.items() if known.profile_option),
        nvidia_on=("cuda", "tensorrt", "nvtensorrtrtx"),
        cpp_lines=cpp.onnx_runtime,
    ),
    OPENVINO: Capabilities(
        "onnxsmith.engines.open_vino:OpenVino",
        install="run `pip install openvino`",
        is_reference=True,
        lowers_to=("bf16",),
        streams_survive_fork=False,
        provider="OpenVINOExecutionProvider",
        cpp_lines=cpp.open_vino,
    ),
    TENSORRT: Capabilities(
        "onnxsmith.engines.tensor_rt:TensorRt",
        packages=("tensorrt", "tensorrt_rtx"),
        install="install onnxsmith's extra `tensorrt`, or `tensorrt-rtx` for an RTX GPU",
        default_device="gpu",
        int64_on=("gpu",),
        needs_profile_on=("gpu",),
        nvidia_on=("gpu",),
        takes_options=True,
        cross_compiles=True,
        provider="TensorrtExecutionProvider",
    ),
    DECODER_ENGINE: Capabilities(
        "onnxsmith.engines.gen_ai:GenAi",
        packages=("onnxruntime_genai",),
        install="install onnxsmith's extra `llm`",
        is_decoder=True,
    ),
}
# The first that runs the source model is the one whose answers count.
CPU_ENGINES = tuple(name for name, engine in ENGINES.items() if engine.is_reference)
PRECISIONS = ("fp32", "bf16", "fp16", "int8", "int4")
_DEVICE = re.compile(r"[a-z\d_]{1,64}(\.[a-z\d]{1,8}){0,2}", re.ASCII)
_OLDEST_TARGET = 75  # that TensorRT runs on
_ALIASES = {"directml": "dml"}
_UNKNOWN = Capabilities("")  # a newer onnxsmith's bundle may name an engine that this one lacks


def capabilities(name: str) -> Capabilities:
    return ENGINES.get(name, _UNKNOWN)


def engines_that(can: Callable[[Capabilities], bool]) -> list[str]:
    return [name for name, engine in ENGINES.items() if can(engine)]


def is_installed(name: str) -> bool:
    """Without importing it."""
    packages = ENGINES[name].packages
    return not packages or any(map(find_spec, packages))


def how_to_install(name: str) -> str:
    return ENGINES[name].installation_fault() or ENGINES[name].install


def place_name(engine: str, device: str) -> str:
    """As users write it after --engine."""
    return engine if device == capabilities(engine).default_device else f"{engine}:{device}"


def parse_device(written: str) -> tuple[str, str]:
    """The engine's name and the device's, from NAME or NAME:DEVICE."""
    name, _, device = (part.strip() for part in written.lower().partition(":"))
    if name not in ENGINES:
        raise InputError(f"Unknown engine {written!r}. Choose from {', '.join(ENGINES)}.")
    device = device.replace("executionprovider", "").removesuffix(".0")
    device = device or ENGINES[name].default_device
    if not _DEVICE.fullmatch(device):
        raise InputError(
            f"The engine {written!r} is not like onnxruntime:cuda or tensorrt:gpu.1. "
            "`onnxsmith engines` lists them."
        )
    return name, _ALIASES.get(device, device)


def parse_target(written: str) -> str:
    """From sm89, SM_89 or the compute capability 8.9."""
    found = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", written.strip().lower(), re.ASCII)
    if not found or int("".join(found.groups())) < _OLDEST_TARGET:
        raise InputError(
            f"Unknown target {written!r}. Give an NVIDIA GPU's compute capability from "
            f"sm{_OLDEST_TARGET} on, such as sm89 for an L4 or an RTX 4090."
        )
    return f"sm{int(found[1])}{found[2]}"


def parse_place(written: str) -> str:
    return place_name(*parse_device(written))
