"""From an ONNX file to a serialised TensorRT engine. Its precisions are the graph's own."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxsmith.engines.nvidia.library import IS_RTX, LOG, NAME, failure, trt, warnings_meanwhile
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import EngineError, InputError, one_line
from onnxsmith.files import write_whole
from onnxsmith.model.shape_ranges import ShapeRange

_NODES_NAMED = 3
_DIGEST_BYTES = 32


@dataclass(frozen=True)
class Parsed:
    builder: Any
    network: Any
    parser: Any  # it owns the weights
    warnings: list[str]


def parse(graph: Path) -> Parsed:
    builder = trt.Builder(LOG)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, LOG)
    with warnings_meanwhile() as warnings:
        is_parsed = parser.parse_from_file(str(graph))  # which finds external weights too
    if not is_parsed:
        errors = [parser.get_error(at) for at in range(parser.num_errors)]
        if not errors:
            raise failure("cannot read the graph")
        LOG.errors.clear()
        named = "; ".join(map(_at_its_node, errors[:_NODES_NAMED]))
        more = f"; and {len(errors) - _NODES_NAMED} more" * (len(errors) > _NODES_NAMED)
        raise EngineError(f"{NAME} refuses {named}{more}")
    # It would read the unsigned codes as signed ones, and answer wrongly without another word.
    if any("uint8" in each.lower() and "zero" in each.lower() for each in warnings):
        raise EngineError(
            f"{NAME} takes only symmetric int8, and this graph is quantized to uint8. "
            "Optimize the float model"
        )
    return Parsed(builder, network, parser, warnings)


def _at_its_node(error: Any) -> str:
    cause = error.code().name.lower().replace("_", " ")
    if error.desc() != "false":  # all that some of its checks say
        cause += f": {one_line(error.desc(), 240)}"
    if not error.node_operator():
        return f"the graph ({cause})"
    return f"the {error.node_operator()} node {error.node_name() or error.node()!r} ({cause})"


def targets() -> list[str]:
    """The GPUs that it can build for without having them."""
    known = trt.ComputeCapability.__members__ if IS_RTX else ()
    return sorted((name.lower() for name in known if name[:2] == "SM"), key=lambda n: int(n[2:]))


def build(
    graph: Path, recipe: Recipe, target: str = "current", timings: Path | None = None
) -> bytes:
    """`timings` is a file of the kernels' speeds, which each build reads and adds to."""
    parsed = parse(graph)
    config = parsed.builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # with FP16's ten bits, what was kept FP32 would not be
    _set_profile(parsed, config, recipe)
    options = recipe.options
    if options.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace)
    if options.optimization_level is not None:
        config.builder_optimization_level = options.optimization_level
    if options.timing_iterations is not None:
        config.avg_timing_iterations = options.timing_iterations
    if IS_RTX:  # which times nothing as it builds
        timings, config.num_compute_capabilities = None, 1
        if not config.set_compute_capability(getattr(trt.ComputeCapability, target.upper()), 0):
            raise failure(f"cannot build for {target}")
    if timings and not config.set_timing_cache(config.create_timing_cache(_read(timings)), False):
        config.set_timing_cache(config.create_timing_cache(b""), False)
    LOG.errors.clear()
    if (plan := parsed.builder.build_serialized_network(parsed.network, config)) is None:
        raise failure("cannot build the engine")
    if timings:
        _write(timings, bytes(config.get_timing_cache().serialize()))
    return bytes(plan)  # its own buffer misstates the type of its elements


def _set_profile(parsed: Parsed, config: Any, recipe: Recipe) -> None:
    ranges = {each.name: each for each in recipe.profile}
    ranges |= {
        name: ShapeRange(name, *[shape] * 3) for name, shape in (recipe.shapes or {}).items()
    }
    inputs = [parsed.network.get_input(at) for at in range(parsed.network.num_inputs)]
    if steering := next((each.name for each in inputs if each.is_shape_tensor), None):
        raise EngineError(
            f"the values of the input {steering!r} decide shapes, and no profile is made for "
            "values. Export the model with that input as a constant"
        )
    if not (dynamic := [each.name for each in inputs if -1 in tuple(each.shape)]):
        return
    profile = parsed.builder.create_optimization_profile()
    for name in dynamic:
        if name not in ranges:
            raise InputError(f"{NAME} needs --shape {name}=MIN:OPT:MAX for that dynamic input")
        profile.set_shape(name, ranges[name].least, ranges[name].usual, ranges[name].most)
    if not profile or config.add_optimization_profile(profile) < 0:
        raise failure(f"refuses the shapes {', '.join(str(ranges[name]) for name in dynamic)}")


def _read(timings: Path) -> bytes:
    """Nothing if it is missing or damaged: TensorRT checks only its header."""
    with suppress(OSError):
        kept = timings.read_bytes()
        if hashlib.sha256(content := kept[_DIGEST_BYTES:]).digest() == kept[:_DIGEST_BYTES]:
            return content
    return b""


def _write(timings: Path, content: bytes) -> None:
    with suppress(OSError):
        timings.parent.mkdir(parents=True, exist_ok=True)
        write_whole(timings, hashlib.sha256(content).digest() + content)
