"""`bench`: models and bundles side by side."""

import math
from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import Any, Unpack

from msgspec.structs import replace

from onnxsmith.benchmarking.baseline import counterparts, read_baseline, regressions
from onnxsmith.benchmarking.figures import Cost, Figures, Result
from onnxsmith.benchmarking.running import Plan, run_benchmark
from onnxsmith.data.reading import InMemory
from onnxsmith.documents import as_document
from onnxsmith.errors import InputError
from onnxsmith.execution.clock import Clock
from onnxsmith.execution.executor import Executor, open_executor
from onnxsmith.model.generation import has_decoder, whole_signature
from onnxsmith.model.graph_files import declared_signature
from onnxsmith.model.shape_ranges import parse_ranges
from onnxsmith.progress import current_progress
from onnxsmith.pytorch.records import ExportOptions
from onnxsmith.quantities import parse_duration, parse_share
from onnxsmith.workflows.export import as_onnx, find_model_or_bundle
from onnxsmith.workflows.options import (
    ModelFlags,
    PathLike,
    check_keywords,
    count,
    data_options,
    data_path,
    engines_named,
    short_names,
    thread_count,
)
from onnxsmith.workflows.tested_models import Inputs, models_under_test
from onnxsmith.workflows.understanding import Subject

MOST_MODELS = 16
_USUAL_BATCHES, _USUAL_CALLERS = (1, 8), (1, 4)
_MOST_BATCH, _MOST_CALLERS, _MOST_STARTS = 4096, 256, 100


def bench(
    *models: Any,
    data: PathLike | InMemory | None = None,
    shapes: str | Iterable[str] = (),
    engines: str | Iterable[str] = (),
    threads: int | None = None,
    batches: int | Iterable[int] = (),
    concurrency: int | Iterable[int] = (),
    starts: int | None = None,
    duration: str = "1s",
    price_per_hour: float | None = None,
    baseline: PathLike | None = None,
    max_regression: str | None = None,
    example_inputs: Any = None,
    **flags: Unpack[ModelFlags],
) -> dict[str, Any]:
    """Plain data, with `passed`: the document that `onnxsmith bench --json` prints.

    The arguments are that command's flags. A model is a bundle, or anything that `optimize` takes.
    """
    check_keywords(flags, ModelFlags)
    chosen = engines_named(engines)
    if not 1 <= len(models) <= MOST_MODELS:
        raise InputError(f"There are {len(models)} models. Give from 1 to {MOST_MODELS}.")
    if price_per_hour is not None and not 0 < price_per_hour < math.inf:
        raise InputError(f"The price is {price_per_hour}. Give what an hour costs, such as 0.34.")
    if max_regression is not None and baseline is None:
        raise InputError("--max-regression is for --baseline. Give both.")
    if data is not None and shapes:
        raise InputError("--shape is for generated inputs. Leave out --shape or --data.")
    allowed = parse_share(max_regression or "10%", "--max-regression", most=10)
    ranges = parse_ranges(shapes)
    options = data_options(None, example_inputs, **flags)
    baseline_path = None if baseline is None else Path(baseline).expanduser()
    earlier = read_baseline(baseline_path) if baseline_path else None
    plan = _plan(batches, concurrency, starts, duration, earlier)
    with open_executor(Clock(math.inf), current_progress()) as executor:
        inputs = Inputs(data_path(data, executor), ranges, options)
        subjects = (_subject(model, options.exporting, executor) for model in models)
        named = dict(zip(subjects, short_names(models), strict=True))
        if chosen and all(subject.manifest for subject in named):
            raise InputError("--engine is for ONNX models: a bundle brings its own.")
        tested_models = [*models_under_test(named, inputs, chosen, thread_count(threads), executor)]
        if len(kinds := {tested.inputs for tested in tested_models}) > 1 and data is None:
            executor.progress.warn(
                f"The models run on unlike inputs ({'; '.join(sorted(kinds))}). Give --data."
            )
        if earlier and baseline_path:
            matched = counterparts(earlier, [each.name for each in tested_models], baseline_path)
        result = run_benchmark(tested_models, plan, executor)
        if earlier:
            found = regressions(result, earlier, matched, allowed, executor.progress)
            result = replace(result, regressions=tuple(found))
        if price_per_hour:
            priced = _priced(result.models, price_per_hour)
            result = replace(result, models=priced, price_per_hour=price_per_hour)
        result = replace(result, warnings=tuple(executor.progress.warnings))
    return {"passed": not result.regressions, **as_document(result)}


def _plan(
    batches: int | Iterable[int],
    callers: int | Iterable[int],
    starts: int | None,
    duration: str,
    baseline: Result | None,
) -> Plan:
    def counts(what: str, given: int | Iterable[int], most: int) -> list[int]:
        values = list(given) if isinstance(given, Iterable) else [given]
        return sorted({count(what, value, most) or 1 for value in values})

    sizes = counts("batch size", batches, _MOST_BATCH)
    concurrencies = counts("concurrency", callers, _MOST_CALLERS)
    return Plan(
        cells=list(product(sizes or _USUAL_BATCHES, concurrencies or _USUAL_CALLERS)),
        are_cells_asked_for=bool(sizes or concurrencies),
        with_energy=True,
        starts=count("number of starts", starts, _MOST_STARTS, least=2),
        seconds=parse_duration(str(duration), "--duration"),
        earlier_paces=baseline.noise.yardstick if baseline else (),
    )


def _subject(model: Any, options: ExportOptions, executor: Executor) -> Subject:
    if isinstance(found := find_model_or_bundle(model, options, executor), Path):
        return Subject.of_bundle(found)
    files = as_onnx(found, options, executor)
    signature = declared_signature(files.graph)
    return Subject(files, whole_signature(signature) if has_decoder(files.graph) else signature)


def _priced(models: Sequence[Figures], price: float) -> tuple[Figures, ...]:
    def rate(model: Figures) -> float:
        return model.best_rate or 1000 * model.rows / model.latency.p50.value

    return tuple(
        replace(each, cost=Cost(price / 3600 / rate(each) * 1e6, 1 - rate(models[0]) / rate(each)))
        for each in models
    )
