"""`load`: from a bundle, or a plain ONNX file, to a session."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace as replace_fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from msgspec.structs import replace

from onnxsmith.bundle.plain_models import LoadOptions, plain_stages
from onnxsmith.bundle.session import Session
from onnxsmith.bundle.stages import FallbackChain
from onnxsmith.cache.artifacts import ArtifactLoader, Caching, Policy
from onnxsmith.cache.location import compiled_folder, size_limit
from onnxsmith.cache.remote import Remote
from onnxsmith.cache.store import Store
from onnxsmith.data.user_functions import UserFunctions
from onnxsmith.errors import InputError, OnnxsmithWarning
from onnxsmith.model.locate import ModelFiles
from onnxsmith.model.signature import Runner, Signature

if TYPE_CHECKING:
    from onnxsmith.tasks.pipeline import Pipeline


def load(
    path: str | os.PathLike[str],
    *,
    strict: bool = False,
    threads: int | None = None,
    background: bool = False,
    remote: str | os.PathLike[str] | None = None,
    policy: Policy = "optimal",
    use_cache: bool = True,
    engine: str | None = None,
    precision: str | None = None,
    shapes: str | Iterable[str] = (),
    engine_options: Mapping[str, str | int] | None = None,
    preprocess: str | Callable[..., Any] | None = None,
    postprocess: str | Callable[..., Any] | None = None,
) -> Session:
    """Load a bundle, or an .onnx file, compiled once and from then on taken from the cache.

    A variant that is damaged, lacks its engine or answers its probes wrongly is passed over with
    a warning; under `strict` it is an error. `threads` overrides the bundle's thread count.
    With `background`, the source model answers until the compilation is done. `remote` is a URL or
    a folder that `compile` has filled. With the `policy` "supported", an artifact that would be
    better recompiled is used meanwhile. `engine`, `precision`, `shapes` and `engine_options` are
    for an .onnx file. `preprocess` and `postprocess` are your own, if it was optimized with them.
    """
    if policy not in get_args(Policy):
        raise InputError(f"Unknown policy {policy!r}. Choose from {', '.join(get_args(Policy))}.")
    if remote and not use_cache:
        raise InputError("A remote is downloaded into the cache. Leave out one of the two.")
    store = Store(compiled_folder(), size_limit()) if use_cache else None
    caching = Caching(store, partial(warn, path), policy, Remote(remote) if remote else None)
    load_options = LoadOptions.parse(engine, precision, shapes, engine_options)
    chain = fallback_chain(path, caching, strict, threads, load_options)
    return Session(chain, background, UserFunctions.given(preprocess, postprocess))


def warn(path: str | os.PathLike[str], message: str) -> None:
    warnings.warn(f"{os.fspath(path)}: {message}", OnnxsmithWarning, stacklevel=2)


def usual_chain(
    path: Path,
    warn: Callable[[str], None],
    threads: int | None = None,
    streams: int | None = None,
    of_text_tower: bool = False,
) -> FallbackChain:
    """As `load` has it by default. `streams` shares the cores out among so many calls."""
    caching = Caching(Store(compiled_folder(), size_limit()), warn)
    chain = fallback_chain(path, caching, False, threads, LoadOptions())
    if of_text_tower and chain.text_tower:
        chain = chain.text_tower()
    for stage in chain.stages if streams else ():
        stage.recipe = replace(stage.recipe, streams=streams, threads=None)
        stage.loader = ArtifactLoader(stage.loader.source, stage.recipe, caching)
    return chain


def fallback_chain(
    given: str | os.PathLike[str],
    caching: Caching,
    strict: bool,
    threads: int | None,
    load_options: LoadOptions,
) -> FallbackChain:
    if threads is not None and threads < 1:
        raise InputError(f"threads is {threads}. Give 1 or more.")
    path = Path(given).expanduser()
    if path.is_file():
        signature, stages = plain_stages(path, caching, threads, load_options)
        pipeline = partial(_plain_pipeline, path.absolute(), signature)
        chain = FallbackChain(str(path), signature, stages, strict, caching.warn, pipeline)
        if other := ModelFiles("", "", path.absolute()).text_tower:
            own = replace_fields(load_options, ranges=())
            chain.text_tower = partial(fallback_chain, other, caching, strict, threads, own)
        return chain
    from onnxsmith.bundle.variants import bundle_chain  # slow to import for a plain file

    return bundle_chain(path, caching, strict, threads, load_options)


def _plain_pipeline(path: Path, signature: Signature, runner: Runner) -> "Pipeline":
    from onnxsmith.bundle.plain_pipeline import plain_pipeline  # `run` need not wait for this

    return plain_pipeline(path, signature, runner)
