"""`load`: from a bundle, or a plain ONNX file, to a session."""

import os
import warnings
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from onnxsmith.bundle.checksums import verify_files
from onnxsmith.bundle.manifest import Manifest, Variant, read_manifest
from onnxsmith.bundle.probes import replay_probes
from onnxsmith.bundle.session import Session, Stage
from onnxsmith.engines.base import Recipe
from onnxsmith.engines.catalogue import ENGINES, get_engine, load_runner
from onnxsmith.errors import InputError, OnnxsmithWarning, one_line
from onnxsmith.host import this_host
from onnxsmith.model.signature import Runner


def load(
    path: str | os.PathLike[str], *, strict: bool = False, threads: int | None = None
) -> Session:
    """Load a bundle, or an .onnx file at its own precision.

    A variant that is damaged, lacks its engine or answers its probes wrongly is passed over with
    a warning; under `strict` it is an error. `threads` overrides the bundle's thread count.
    """
    if threads is not None and threads < 1:
        raise InputError(f"threads is {threads}. Give 1 or more.")
    path = Path(path).expanduser()
    if path.is_file():
        return _load_model(path, strict, threads)
    manifest = read_manifest(path)
    stages = []
    for variant in manifest.variants:
        recipe = replace(variant.recipe, threads=threads or variant.recipe.threads)
        opener = partial(open_variant, path.absolute(), manifest, replace(variant, recipe=recipe))
        stages.append(Stage(recipe, opener, variant.host.has_same_hardware(this_host())))
    session = Session(str(path), manifest.signature, stages, strict)
    if not session.info.measured_here and len(stages) > 1:
        made_on = manifest.variants[0].host
        warnings.warn(
            f"{path}: was made on other hardware ({made_on.cpu}: {' '.join(made_on.features)}), so "
            "its speed and drop count as not measured here. Run `onnxsmith optimize` here.",
            OnnxsmithWarning,
            stacklevel=2,
        )
    return session


def open_variant(folder: Path, manifest: Manifest, variant: Variant) -> Runner:
    verify_files(folder, manifest, variant.files)
    runner = load_runner(folder / variant.graph, variant.recipe, manifest.signature)
    if variant.probes:
        verify_files(folder, manifest, [variant.probes.file])
        replay_probes(folder, manifest, variant.probes, runner)
    return runner


def _load_model(path: Path, strict: bool, threads: int | None) -> Session:
    from onnxsmith.model.graph_files import weight_files
    from onnxsmith.model.traits import read_traits

    weight_files(path)  # names what is wrong with a file that is no whole model
    precision = read_traits(path).precision
    faults = []
    for name in ENGINES:
        try:
            signature = get_engine(name).read_signature(path)
        except Exception as error:  # each engine raises its own types
            faults.append(f"{name}: {one_line(error)}")
            continue
        stages = []
        for engine in ENGINES:
            recipe = Recipe(engine, precision, threads=threads)
            opener = partial(load_runner, path.absolute(), recipe, signature)
            stages.append(Stage(recipe, opener, measured_here=False))
        return Session(str(path), signature, stages, strict)
    raise InputError(f"{path}: no engine can run it. {'; '.join(faults)}")
