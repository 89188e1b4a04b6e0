"""Build an encoder-decoder's two graphs each on its own, and measure what their blocks lose."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxsmith.data.samples import Sample, Samples
from onnxsmith.engines.generation.runner import EncoderDecoder, Layout
from onnxsmith.engines.recipe import Recipe
from onnxsmith.execution.executor import Executor
from onnxsmith.model.generation import CROSS, decoder_beside, encoder_feed
from onnxsmith.model.graph_files import GRAPH_NAME, external_locations, read_structure
from onnxsmith.model.packing import pack, unpack
from onnxsmith.model.signature import Feed, Outputs, feed_bytes
from onnxsmith.passes.base import Context
from onnxsmith.passes.cascade import Gate
from onnxsmith.passes.fusion.entry import make_switchable
from onnxsmith.passes.naming import KeptFloat
from onnxsmith.passes.tracing import Snapshot, open_session
from onnxsmith.search.builds import Build, Builds
from onnxsmith.search.cache import SearchCache
from onnxsmith.search.sensitivity import switched_sensitivities
from onnxsmith.tasks.base import Task

_RECORDED_SAMPLES, _STEPS_A_SAMPLE, _MOST_BYTES = 24, 24, 400_000_000
_SWITCHES = "switches"


@dataclass(frozen=True)
class EncoderInputs:
    whole: Sample
    label: None = None

    @property
    def name(self) -> str:
        return self.whole.name

    def feeds(self) -> list[Feed]:
        return list(map(encoder_feed, self.whole.feeds()))


@dataclass(frozen=True)
class DecoderSteps:
    """Some of the decoder's calls, as the source model made them for one sample."""

    name: str
    path: Path
    label: None = None

    def feeds(self) -> list[Feed]:
        cross, *steps = unpack(self.path.read_bytes(), list)
        return [cross | each for each in steps]


def of_encoder(samples: Samples) -> Samples:
    return samples.select(list(map(EncoderInputs, samples)))


def record_steps(graph: Path, samples: Samples, folder: Path) -> int:
    """Returns for how many of the samples. Each holds its cross-attention, which is large."""
    encoder, decoder, calls = open_session(graph), open_session(decoder_beside(graph)), []

    def decode(names: Sequence[str] | None, feed: Feed, /) -> Outputs:
        calls.append(feed)
        return list(decoder.run(names, feed))

    model, size = EncoderDecoder(encoder.run, decode, Layout.of(graph)), 0
    for count, sample in enumerate(samples.head(_RECORDED_SAMPLES), 1):
        calls.clear()
        model(None, sample.feeds()[0])
        cross = {name: array for name, array in calls[0].items() if name.startswith(CROSS)}
        chosen = calls[:: len(calls) // _STEPS_A_SAMPLE + 1]
        steps = [{name: each[name] for name in each.keys() - cross.keys()} for each in chosen]
        (folder / str(count)).write_bytes(pack([cross, *steps]))
        if (size := size + sum(map(feed_bytes, (cross, *steps)))) > _MOST_BYTES:
            break
    return count


class BuildsOfBoth(Builds):
    """`get` gives the encoder alone, and `of` a folder with both."""

    def __init__(
        self, source: Build, context: Context, executor: Executor, cache: SearchCache
    ) -> None:
        own = replace(context, calibration=of_encoder(context.calibration))
        super().__init__(source, own, executor, cache)
        self._samples = context.calibration

    @property
    def decoder_steps(self) -> Samples:
        def record() -> Samples:
            folder, samples = self._executor.new_folder(), self._samples
            self._executor.progress.working_on("Recording the decoder's steps")
            count = self._executor.call(record_steps, self._source.graph, samples, folder)
            named = enumerate(samples.head(count), 1)
            return samples.select([DecoderSteps(each.name, folder / str(n)) for n, each in named])

        return self._once("steps", record)

    def of(self, recipe: Recipe, gate: Gate | None = None) -> Build:
        assert recipe.decoder is not None
        if not recipe.passes and not recipe.decoder.passes:
            return self._source
        graphs = [self.get(recipe.passes, recipe.float_layers).graph]
        graphs.append(decoder_beside(self._source.graph))
        if passes := recipe.decoder.passes:
            graphs[1] = (
                self._once("decoders", self._decoders).get(passes, recipe.float_layers).graph
            )
        return self._once(tuple(graphs), partial(self._joined, graphs))

    def _decoders(self) -> Builds:
        source = replace(self._source, graph=decoder_beside(self._source.graph))
        context = replace(self._context, calibration=self.decoder_steps)
        return Builds(source, context, self._executor, self._cache, source.graph.name)

    def _joined(self, graphs: list[Path]) -> Build:
        folder = self._executor.new_folder()
        for graph in graphs:
            (folder / graph.name).hardlink_to(graph)
            for name in external_locations(read_structure(graph)):  # which may not be links
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(graph.parent / name, folder / name)
        return Build.of(folder / GRAPH_NAME)


class _Switched:
    """Stands in for one session, whose switches are the encoder's and then the decoder's."""

    def __init__(self, parts: list[tuple[Any, str, int]], layout: Layout) -> None:
        self._first_count, self._chosen = parts[0][2], [np.empty(0)] * 2

        def run(at: int, names: Sequence[str] | None, feed: Feed, /) -> Outputs:
            session, switches, _ = parts[at]
            return list(session.run(names, feed | {switches: self._chosen[at]}))

        self._model = EncoderDecoder(partial(run, 0), partial(run, 1), layout)

    def run(self, names: Sequence[str] | None, feed: Feed) -> Outputs:
        self._chosen = np.split(feed[_SWITCHES], [self._first_count])
        return self._model(names, {name: feed[name] for name in feed.keys() - {_SWITCHES}})


def measure_both(
    encoder: Path,
    source: Path,
    steps: Samples,
    kept: KeptFloat,
    task: Task,
    samples: Samples,
    seconds: float,
) -> list[tuple[tuple[str, ...], int, float]]:
    """As `measure_blocks`, by what each block does to the whole pipeline's tokens."""
    parts, sizes = [], dict[tuple[str, ...], int]()
    for graph, calibration in ((encoder, of_encoder(samples)), (decoder_beside(source), steps)):
        switches, own = make_switchable(model := ir.load(graph), Context(calibration, kept))
        parts.append((Snapshot(model).session(), switches, len(own)))
        sizes |= own
    session, names = _Switched(parts, Layout.of(source)), [layers[0] for layers in sizes]
    found = switched_sensitivities(session, _SWITCHES, names, task, samples, seconds)
    return [(layers, count, found[layers[0]]) for layers, count in sizes.items()]
