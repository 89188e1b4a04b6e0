"""`zoo search`, `zoo pull`, and the model that `zoo:NAME` stands for."""

import filecmp
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from onnxsmith.data.recorded_runs import recorded_runs
from onnxsmith.engines.catalogue import CPU_ENGINES, PRECISIONS
from onnxsmith.errors import InputError, OnnxsmithError
from onnxsmith.execution.clock import Clock
from onnxsmith.execution.executor import Executor, open_executor
from onnxsmith.execution.worker import WorkerError
from onnxsmith.files import PARTIAL_SUFFIX
from onnxsmith.model.locate import Checkpoint, ModelFiles, locate_model
from onnxsmith.progress import current_progress
from onnxsmith.quantities import parse_size
from onnxsmith.workflows.options import one_of
from onnxsmith.zoo.entries import ZOO_TASKS, Entry, tasks_named
from onnxsmith.zoo.listing import Zoo
from onnxsmith.zoo.pulling import TEST_DATA, pull
from onnxsmith.zoo.validation import tolerance_for, worst_error

PREFIX = "zoo:"
_PASSED = "passed"  # an empty file among the test data
_FACTS = (
    *("name", "title", "task", "listed_in", "size", "opset", "precision", "licence", "answers"),
    *("preprocessing", "parameters", "operations", "published"),
)


class Validation(Struct, frozen=True):
    passed: bool | None  # None where nothing was run
    finding: str


def search_zoo(
    words: list[str],
    task: str | None = None,
    max_size: str | None = None,
    opset: str | None = None,
    precision: str | None = None,
    manifest: str | None = None,
    mirror: str | None = None,
) -> dict[str, Any]:
    tasks = ZOO_TASKS if task is None else tasks_named(task)
    most = None if max_size is None else parse_size(max_size, "--max-size")
    opsets = None if opset is None else _opsets(opset)
    precisions = PRECISIONS if precision is None else [one_of(PRECISIONS, "precision", precision)]
    wanted = [_letters(word) for text in words for word in text.split()]
    found = [
        entry
        for entry in Zoo(current_progress(), manifest, mirror).entries()
        if entry.task in tasks
        and entry.precision in precisions
        and (most is None or entry.size <= most)
        and (opsets is None or (entry.opset or 0) in opsets)
        and all(word in _letters(f"{entry.name} {entry.title} {entry.task}") for word in wanted)
    ]
    return {"models": list(map(facts_of, found))}


def facts_of(entry: Entry) -> dict[str, Any]:
    facts = {name: getattr(entry, name) for name in _FACTS}
    facts |= {"format": "onnx" if entry.graph else "pytorch", "has_test_data": bool(entry.archive)}
    plain: dict[str, Any] = msgspec.to_builtins(facts)
    return plain


def pull_model(
    name: str,
    output: str | None = None,
    validate: bool = True,
    manifest: str | None = None,
    mirror: str | None = None,
) -> dict[str, Any]:
    with open_executor(Clock(None), current_progress()) as executor:
        entry = (zoo := Zoo(executor.progress, manifest, mirror)).find(name)
        folder = pull(zoo, entry, validate, executor.progress)
        validation = Validation(None, "not validated, as asked")
        if validate:
            validation = _validate(entry, folder, executor)
    if output is not None and validation.passed is not False:
        folder = _copy_out(entry, folder, Path(output).expanduser())
    path = folder / (entry.graph or "")
    return {**facts_of(entry), "path": str(path), "validation": msgspec.to_builtins(validation)}


def zoo_model(written: str, prefer_torch: bool, executor: Executor) -> ModelFiles | Checkpoint:
    entry = (zoo := Zoo(executor.progress)).find(written)
    folder = pull(zoo, entry, True, executor.progress)
    path = folder / (entry.graph or "")
    if entry.archive and not (folder / TEST_DATA / _PASSED).exists():
        validation = _validate(entry, folder, executor)
        if validation.passed is False:
            raise OnnxsmithError(
                f"{written}: {validation.finding}. To use it all the same, give its path, {path}."
            )
        executor.progress.say(f"{written}: {validation.finding}.")
    return replace(locate_model(path, prefer_torch), name=entry.name, origin=PREFIX + entry.name)


def _validate(entry: Entry, folder: Path, executor: Executor) -> Validation:
    runs = recorded_runs(folder / TEST_DATA)
    if not runs or not entry.graph:
        return Validation(None, "it has no test data to be validated on")
    executor.progress.working_on(f"Running {entry.name} on its test data")
    (folder / TEST_DATA / _PASSED).unlink(missing_ok=True)
    refusals, tolerance = [], tolerance_for(entry.precision)
    for engine in CPU_ENGINES:  # the first that runs it is the one that `optimize` trusts
        try:
            with executor.brief_worker() as worker:
                subject = (engine, folder / entry.graph, runs)
                error = worker.call(executor.max_timeout, worst_error, *subject)
        except (WorkerError, InputError) as refusal:
            refusals.append(f"{engine}: {refusal}".removesuffix("."))
            continue
        figures = f"on {engine} (relative error {error:.1g}, at most {tolerance:g} expected)"
        if not error <= tolerance:
            return Validation(False, f"it answers its own test data wrongly {figures}")
        (folder / TEST_DATA / _PASSED).touch()
        return Validation(True, f"it answers its own test data rightly {figures}")
    return Validation(False, f"no engine runs it on its test data ({'; '.join(refusals)})")


def _copy_out(entry: Entry, folder: Path, output: Path) -> Path:
    names = [*(file.path for file in entry.files), *entry.settings]
    for name in names:
        if (output / name).exists() and not filecmp.cmp(folder / name, output / name, False):
            raise InputError(f"{output / name}: is another file. Choose another output folder.")
    for target in (output / name for name in names if not (output / name).exists()):
        target.parent.mkdir(parents=True, exist_ok=True)
        unfinished = target.with_name(target.name + PARTIAL_SUFFIX)
        shutil.copyfile(folder / target.relative_to(output), unfinished).replace(target)
    return output


def _opsets(written: str) -> range:
    text = written.strip()
    least, dash, most = text.replace("+", "-").partition("-")
    with suppress(ValueError):
        if opsets := range(max(1, int(least)), int(most or (1000 if dash else least)) + 1):
            return opsets
    raise InputError(f"--opset is {written!r}. Write 12, 11-13, or 12+ for 12 and later.")


def _letters(text: str) -> str:
    """So that resnet50 finds ResNet-50."""
    return "".join(letter for letter in text.casefold() if letter.isalnum() or letter == " ")
