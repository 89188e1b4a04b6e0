"""Write each portable variant, reload it on the bare engine, and keep the best that is right."""

import statistics
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from onnxsmith.bundle.manifest import Manifest
from onnxsmith.data.samples import given_samples
from onnxsmith.engines.catalogue import ONNX_RUNTIME, OPENVINO
from onnxsmith.engines.loading import get_engine
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import OnnxsmithError, one_line
from onnxsmith.evaluation.domain import Domain
from onnxsmith.evaluation.loaded_model import Loadable, LoadedModel
from onnxsmith.evaluation.model_process import ModelProcess
from onnxsmith.evaluation.timer import THOROUGH, Timer
from onnxsmith.execution.executor import Executor
from onnxsmith.exporting.graphs import (
    Edit,
    add_biases_apart,
    fix_sizes,
    run_row_by_row,
    write_edited,
)
from onnxsmith.exporting.records import ExportedVariant, Format, LeftOut, Request
from onnxsmith.exporting.variants import Answered
from onnxsmith.measure.timing import LEAST_DIFFERENCE, seconds_of, speed_ratio
from onnxsmith.model.graph_files import GRAPH_NAME, declared_signature
from onnxsmith.model.signature import Feed, Outputs, Signature
from onnxsmith.tasks.relative_error import FP32_TOLERANCE

ENGINES: dict[Format, tuple[str, ...]] = {
    "onnx": (ONNX_RUNTIME,),
    "openvino": (OPENVINO,),
    "triton": (ONNX_RUNTIME, OPENVINO),
}
_FURTHER = 1.5  # from the source than in the bundle, since another engine rounds otherwise


class UnfitError(OnnxsmithError):
    """A variant cannot be exported as asked."""


@dataclass(frozen=True)
class Written:
    model: Loadable  # its graph has a folder to itself
    ports: Signature  # as the engine has them


@dataclass(frozen=True)
class Choice:
    answered: Answered
    written: Written
    edits: tuple[Edit, ...]
    result: ExportedVariant

    @property
    def speedup(self) -> float:
        return self.result.speedup or 0


@dataclass
class Chooser:
    folder: Path
    manifest: Manifest
    request: Request
    stem: str  # of the files' names, by which a graph refers to its weights
    executor: Executor
    feeds: list[Feed]
    from_samples: bool
    variants: list[Answered]
    edits: Sequence[Edit] = ()
    needed_feed: int | None = None  # the place of a padded batch that it must take
    left_out: list[LeftOut] = field(default_factory=list)

    def best(self) -> Choice:
        """One that needs a setting only if the others are slower than both it and the source."""
        if not (choices := list(self._passing())):
            reasons = "; ".join(f"{each.variant}: {each.reason}" for each in self.left_out)
            raise OnnxsmithError(f"No variant can be exported so. {reasons}.")
        bare = [each for each in choices if not each.result.settings]
        if choices[0].result.gpu or self.manifest.search.objective in ("size", "memory"):
            return (bare or choices)[0]
        best = _fastest(choices)
        if bare and _fastest(bare).speedup * (1 + LEAST_DIFFERENCE) > min(1, best.speedup):
            best = _fastest(bare)
        for each in choices[: choices.index(best)]:
            reason = f"it is no faster there ({each.speedup:.2f}x the source)"
            if each.result.settings:
                reason = "it strays there with the default settings"
            self.left_out.append(LeftOut(each.result.variant, each.result.engine, reason))
        return best

    def write(
        self, answered: Answered, engine: str, edits: Sequence[Edit], is_bare: bool
    ) -> Written:
        graph, executor = self.folder / answered.variant.graph, self.executor
        path = executor.new_folder() / f"{self.stem}{'.xml' if engine == OPENVINO else '.onnx'}"
        signature, ports = executor.call(_write, graph, path, edits)
        return Written(Loadable(path, Recipe(engine, "fp32"), signature, is_bare=is_bare), ports)

    def check(self, errors: Sequence[float], own_errors: Sequence[float], room: float) -> None:
        """Both are from the source's answers."""
        error, most = statistics.fmean(errors), _FURTHER * statistics.fmean(own_errors) + room
        if not error <= most:
            raise UnfitError(
                f"it strays there (relative error {error:.2g}, at most {most:.2g} expected)"
            )

    def errors(self, expected: dict[int, Outputs], actual: dict[int, Outputs]) -> list[float]:
        count, task = len(self.manifest.signature.outputs), self.manifest.task
        places = [at for at in actual if at in expected]
        return [
            task.disagreement(self.feeds[at], expected[at], actual[at][:count]) for at in places
        ]

    def _passing(self) -> Iterator[Choice]:
        for answered in self.variants:
            recipe = answered.variant.recipe
            if reason := self._objection(answered):
                self.left_out.append(LeftOut(str(recipe), None, reason))
                continue
            for engine in (ONNX_RUNTIME,) if recipe.is_nvidia else ENGINES[self.request.format]:
                self.executor.progress.working_on(f"Checking {recipe} on {engine}")
                try:
                    yield self._with_fewest_settings(answered, engine)
                except OnnxsmithError as error:
                    self.executor.clock.check()
                    self.left_out.append(LeftOut(str(recipe), engine, one_line(error)))
                    continue
                if recipe.is_nvidia:  # nothing is timed, so the bundle's order holds
                    return

    def _with_fewest_settings(self, answered: Answered, engine: str) -> Choice:
        """OpenVINO's defaults may mean BF16, and an IR cannot say otherwise."""
        try:
            return self._tried(answered, engine, is_bare=True)
        except UnfitError:
            if self.request.format != "openvino":
                raise
            return self._tried(answered, engine, is_bare=False)

    def _objection(self, answered: Answered) -> str | None:
        recipe, request = answered.variant.recipe, self.request
        objections = {
            "it needs onnxsmith's fused kernels": recipe.needs_kernels,
            f"it cannot be compared here: {answered.fault}": answered.fault,
            "it is for an NVIDIA GPU": recipe.is_nvidia and request.format == "openvino",
            "its INT8 is for TensorRT alone": recipe.is_nvidia
            and (request.format, recipe.precision) == ("triton", "int8"),
            "it was checked at one size only": request.any_shape
            and answered.fixed_sizes(self.manifest.signature),
            "it was not found right on padded batches": self.needed_feed
            not in (None, *answered.answers),
            "it takes none of the inputs to compare on": not answered.answers,
        }
        return next((words for words, applies in objections.items() if applies), None)

    def _tried(self, answered: Answered, engine: str, is_bare: bool) -> Choice:
        variant, source, edits = answered.variant, self.variants[-1], list[Edit]()
        if sizes := answered.fixed_sizes(self.manifest.signature):
            edits.append(partial(fix_sizes, sizes))
        if variant.recipe.max_rows and not variant.recipe.shapes:
            edits.append(run_row_by_row)
        if (is_for_gpu := variant.recipe.is_nvidia) and variant.recipe.precision == "int8":
            edits.append(add_biases_apart)
        written = self.write(answered, engine, edits := [*edits, *self.edits], is_bare)
        feeds = [self.feeds[at] for at in answered.answers]
        with closing(ModelProcess(written.model, self.executor)) as process:
            answers = dict(zip(answered.answers, process.answer(feeds), strict=True))
            errors, own = (
                self.errors(source.answers, each) for each in (answers, answered.answers)
            )
            self.check(errors, own, FP32_TOLERANCE)
            settings = (
                {} if is_bare else process.ask(self.executor.max_timeout, LoadedModel.facts)[0]
            )
            kept = None if is_for_gpu else self._speed(process, answered, feeds)
        # A call goes to the first variant that takes it.
        bundled = {at: a for each in self.variants[::-1] for at, a in each.answers.items()}
        speedup = kept and kept * (variant.speedup or 1)
        # A graph with its preprocessing makes its own values.
        domain = (
            Domain(answered.domain.sizes) if self.request.with_preprocessing else answered.domain
        )
        result = ExportedVariant(
            variant=str(variant.recipe),
            precision=variant.recipe.precision,
            engine=engine,
            gpu=variant.target or variant.hardware if is_for_gpu else None,
            error=statistics.fmean(self.errors(bundled, answers)),
            inputs=len(feeds),
            from_samples=self.from_samples,
            speed=None
            if not speedup or self.manifest.variants[0].target
            else speedup / (self.manifest.variants[0].speedup or 1),
            speedup=speedup,
            is_drop_measured=max(errors) <= FP32_TOLERANCE
            or bool(variant.drop and (is_for_gpu or engine == variant.recipe.place)),
            limits=tuple(domain.limits()),
            settings=settings,
        )
        return Choice(answered, written, tuple(edits), result)

    def _speed(self, exported: ModelProcess, answered: Answered, feeds: list[Feed]) -> float:
        """Over the same variant in the bundle, whose own speed the search took on real samples.

        On made-up inputs a cascade is always unsure, so it cannot be timed beside other variants.
        """
        recipe = replace(answered.variant.recipe, batch=1)
        own = Loadable(self.folder / answered.variant.graph, recipe, self.manifest.signature)
        timer = Timer(given_samples(feeds), seconds_of(exported.answer, feeds[:1]))
        callers = replace(exported.recipe, streams=recipe.streams)
        with (
            closing(exported.with_recipe(callers)) as first,
            closing(ModelProcess(own, self.executor)) as second,
        ):
            exported.unload()
            times = timer.measure([first, second], THOROUGH)
        return speed_ratio(*([each.seconds for each in side] for side in times)).value


def _fastest(choices: list[Choice]) -> Choice:
    """A tie goes to the later, which is the safer."""
    best, *bolder = choices[::-1]
    for each in bolder:
        if each.speedup > (1 + LEAST_DIFFERENCE) * best.speedup:
            best = each
    return best


def _write(graph: Path, target: Path, edits: Sequence[Edit]) -> tuple[Signature, Signature]:
    """In a worker. Returns the file's signature as declared, and as the engine has it."""
    if target.suffix == ".onnx":
        write_edited(graph, target, edits)
        return declared_signature(target), get_engine(ONNX_RUNTIME).read_signature(target)
    get_engine(OPENVINO)  # its error says how to install it
    from onnxsmith.exporting.openvino_ir import write_ir

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        write_edited(graph, edited := Path(folder, GRAPH_NAME), edits)
        return declared_signature(edited), write_ir(edited, target)
