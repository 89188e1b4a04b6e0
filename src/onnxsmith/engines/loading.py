"""Import an engine when it is first used, and get a recipe running on it."""

from functools import cache
from pathlib import Path
from pkgutil import resolve_name

from onnxsmith.engines.base import Engine
from onnxsmith.engines.batches import in_pieces
from onnxsmith.engines.buckets import in_buckets
from onnxsmith.engines.catalogue import ENGINES, how_to_install
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import EngineError, one_line
from onnxsmith.model.signature import Runner, Signature


def get_engine(name: str) -> Engine:
    if name not in ENGINES:
        raise EngineError(f"this onnxsmith has no engine {name!r}; upgrade it")
    try:
        return _instance(ENGINES[name].implementation)
    except (ImportError, OSError) as error:
        raise EngineError(
            f"{name} cannot be imported ({one_line(error, 160)}); {how_to_install(name)}"
        ) from error


def engine_of(recipe: Recipe) -> Engine:
    if recipe.emulates:
        return _instance("onnxsmith.engines.nvidia.emulation:Emulator")
    if recipe.decoder is None:
        return get_engine(recipe.engine)
    from onnxsmith.engines.generation.engine import BothEngines  # it needs the tokenizers

    return BothEngines(get_engine(recipe.engine), get_engine(recipe.decoder.engine))


def read_signature(engine: str, graph: Path) -> Signature:
    """Of the whole model, if it has a decoder beside it."""
    return engine_of(Recipe(engine, "fp32").for_graph(graph)).read_signature(graph)


@cache
def _instance(implementation: str) -> Engine:
    engine: Engine = resolve_name(implementation)()
    return engine


def load_runner(graph: Path, recipe: Recipe, signature: Signature) -> Runner:
    return _joined(engine_of(recipe).load(graph, recipe, signature), recipe, signature)


def load_compiled_runner(folder: Path, recipe: Recipe, signature: Signature) -> Runner:
    runners = engine_of(recipe).load_compiled(folder, recipe, signature)
    return _joined(runners, recipe, signature)


def _joined(runners: list[Runner], recipe: Recipe, signature: Signature) -> Runner:
    runner, *special = runners
    if recipe.buckets:
        runner = in_buckets(recipe.buckets, special, runner, signature)
    return in_pieces(runner, recipe.max_rows) if recipe.max_rows else runner
