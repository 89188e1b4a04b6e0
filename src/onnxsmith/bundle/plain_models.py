"""The stages of a plain ONNX file: what the caller asked for, and then the file as it is."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self, get_args

from msgspec import Struct, structs

from onnxsmith.bundle.domains import DomainAtLoad
from onnxsmith.bundle.stages import Stage
from onnxsmith.cache.artifacts import ArtifactLoader, Caching
from onnxsmith.cache.digests import digest, file_digest
from onnxsmith.cache.judging import engine_verdict
from onnxsmith.cache.sources import Source, SourceFiles
from onnxsmith.cache.store import Store
from onnxsmith.engines.catalogue import CPU_ENGINES, ENGINES, engines_that, parse_device
from onnxsmith.engines.loading import get_engine, read_signature
from onnxsmith.engines.options import BuildOptions, parse_options
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import EngineError, InputError, OnnxsmithError, one_line
from onnxsmith.evaluation.domain import integer_inputs
from onnxsmith.model.generation import has_decoder, is_whole
from onnxsmith.model.shape_ranges import End, ShapeRange, check_ranges, parse_ranges, shapes_at
from onnxsmith.model.signature import Shapes, Signature
from onnxsmith.model.weight_paths import weight_file


class _Facts(Struct, frozen=True):
    """Kept by the graph's digest, since reading them takes longer than a warm start does."""

    graph: str
    signature: Signature
    precision: str
    weights: dict[str, int]  # each file's least size
    is_compiled: bool


@dataclass(frozen=True)
class LoadOptions:
    engine: str | None = None
    precision: str | None = None
    ranges: tuple[ShapeRange, ...] = ()
    options: BuildOptions = field(default_factory=BuildOptions)

    @classmethod
    def parse(
        cls,
        engine: str | None,
        precision: str | None,
        shapes: str | Iterable[str],
        options: Mapping[str, str | int] | None,
    ) -> Self:
        ranges = parse_ranges(shapes)
        return cls(engine or None, precision or None, ranges, parse_options(options))


def plain_stages(
    path: Path, caching: Caching, threads: int | None, load_options: LoadOptions
) -> tuple[Signature, list[Stage]]:
    name, device = parse_device(load_options.engine or CPU_ENGINES[0])
    if load_options.options != BuildOptions() and not ENGINES[name].takes_options:
        takers = " or ".join(engines_that(lambda engine: engine.takes_options))
        raise InputError(f"Engine options are for the engine {takers}. Name it, or leave them out.")
    source, facts = _open_source(path, caching.store)
    precision = _precision(load_options.precision, facts, name, device)
    wanted = Recipe(name, precision, device=device, threads=threads, options=load_options.options)
    wanted = wanted.for_graph(path)
    if facts.is_compiled:
        _check_compiled(path, wanted)
        loader = ArtifactLoader(source, wanted, replace(caching, store=None))
        return facts.signature, [Stage(wanted, loader, is_source=True)]
    as_it_is = [
        Recipe(each, facts.precision, threads=threads).for_graph(path) for each in CPU_ENGINES
    ]
    recipes = _at_shapes(wanted, load_options.ranges, facts.signature)
    recipes += [recipe for recipe in as_it_is if recipe not in recipes]
    stages = [
        Stage(recipe, ArtifactLoader(source, recipe, caching), is_source=recipe in as_it_is)
        for recipe in recipes
    ]
    if wanted.place != as_it_is[0].place and integer_inputs(facts.signature):
        if wanted.decoder:
            raise InputError(f"{path}: is an encoder-decoder. Give the engine to `optimize`.")
        reference = recipes.index(as_it_is[0])
        for stage in stages[:reference]:
            stage.domain_at_load = DomainAtLoad(stages[reference].loader)
    return facts.signature, stages


def _open_source(path: Path, store: Store | None) -> tuple[Source, _Facts]:
    files = SourceFiles(file_digest, "has changed since it was loaded")
    graph = path.absolute()
    facts = _facts(path, files.add(graph), store)
    if has_decoder(path) != is_whole(facts.signature):  # they were read before the decoder moved
        facts = _read_facts(path, facts.graph)
    weights = {
        name: files.add(weight_file(path, name, size).absolute())
        for name, size in facts.weights.items()
    }
    digests = {"graph": facts.graph, "weights": digest(weights)}
    return Source(path.name, graph, facts.signature, digests, files, lambda runner: None), facts


def _facts(path: Path, graph: str, store: Store | None) -> _Facts:
    if store is None:
        return _read_facts(path, graph)
    if (facts := store.recall(graph, "facts", _Facts)) is None or facts.graph != graph:
        store.keep(graph, "facts", facts := _read_facts(path, graph))
    return facts


def _read_facts(path: Path, graph: str) -> _Facts:
    from onnxsmith.model import graph_files
    from onnxsmith.model.traits import read_traits

    graph_files.weight_files(path)  # names what is wrong with a file that is no whole model
    model = graph_files.read_structure(path)
    is_compiled = any(node.op_type == "EPContext" for node in model.graph.node)
    facts = _Facts(
        graph=graph,
        signature=graph_files.signature_of(model) if is_compiled else _signature(path),
        precision=read_traits(path).precision,
        weights=graph_files.further_files(path),
        is_compiled=is_compiled,
    )
    if file_digest(path) != graph:
        raise InputError(f"{path}: changed while it was read. Load it once it is written.")
    return facts


def _signature(path: Path) -> Signature:
    faults = []
    for name in CPU_ENGINES:
        try:
            return read_signature(name, path)
        except EngineError as error:
            faults.append(f"{name}: {one_line(error)}")
    raise InputError(f"{path}: no engine can run it. {'; '.join(faults)}")


def _check_compiled(path: Path, recipe: Recipe) -> None:
    """An EPContext model has no source to fall back on."""
    if recipe.device == "cpu":
        problem = "name that provider, as in engine='onnxruntime:qnn'"
    else:
        strings = get_engine(recipe.engine).compatibility_strings(path, recipe)
        if engine_verdict(recipe, strings) != "unsupported":
            return
        problem = f"{recipe.place} does not support it here. Load its source model instead"
    raise InputError(f"{path}: is compiled for an execution provider; {problem}.")


def _precision(written: str | None, facts: _Facts, engine: str, device: str) -> str:
    if written is None or (wanted := written.strip().lower()) == facts.precision:
        return facts.precision
    offered = [facts.precision]
    if facts.precision == "fp32" and (lower := ENGINES[engine].lowers_to):
        try:
            native = get_engine(engine).device(device).precisions
            offered += [each for each in lower if each in native]
        except OnnxsmithError as error:
            raise InputError(f"{error}.") from error
    if wanted not in offered:
        raise InputError(
            f"{engine} runs this model in {' or '.join(offered)} here, not in {written!r}. "
            "`onnxsmith optimize` makes other precisions, and measures what they lose."
        )
    return wanted


def _at_shapes(
    wanted: Recipe, ranges: tuple[ShapeRange, ...], signature: Signature
) -> list[Recipe]:
    check_ranges(ranges, signature)
    if wanted.needs_profile:
        least, usual, most = (_whole_shapes(end, ranges, signature) for end in get_args(End))
        dynamic = (spec.name for spec in signature.inputs if spec.is_dynamic)
        profile = tuple(ShapeRange(name, least[name], usual[name], most[name]) for name in dynamic)
        return [structs.replace(wanted, profile=profile)]
    if ranges:
        return [wanted.for_shapes(_whole_shapes("usual", ranges, signature)), wanted]
    return [wanted]


def _whole_shapes(end: End, ranges: tuple[ShapeRange, ...], signature: Signature) -> Shapes:
    declared = {
        spec.name: tuple(size if isinstance(size, int) else -1 for size in spec.shape)
        for spec in signature.inputs
    }
    shapes = shapes_at(end, ranges, signature, declared)
    for spec in signature.inputs:
        if spec.dtype is None:
            raise InputError(f"The input {spec} is no tensor, so no shapes can be fixed.")
        if -1 in shapes[spec.name]:
            raise InputError(
                f"The input {spec} is left open. Give --shape {spec.name}=MIN:OPT:MAX for it."
            )
    return shapes
