"""The answers that a comparison holds the other side to, and the verdict on that side."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxsmith.diagnosis.differences import (
    Difference,
    TensorMap,
    count_invalid,
    differences,
    match_tensors,
)
from onnxsmith.diagnosis.layers import Probed, walk_layers
from onnxsmith.diagnosis.other_python import in_other_python
from onnxsmith.engines.catalogue import ONNX_RUNTIME
from onnxsmith.errors import InputError, OnnxsmithError, one_line
from onnxsmith.evaluation.answers import NoAnswerError, Run
from onnxsmith.evaluation.evaluator import Evaluator
from onnxsmith.execution.executor import Executor
from onnxsmith.measure.budget import Budget
from onnxsmith.model.signature import Feed, Outputs
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.outputs import AnyOutputs, reader_for
from onnxsmith.tasks.predictions import Predictions, paired_outputs
from onnxsmith.tasks.relative_error import FP32_TOLERANCE, answer_error, as_array
from onnxsmith.workflows.compared_models import ComparedModel
from onnxsmith.workflows.understanding import Subject, Understanding


@dataclass(frozen=True)
class Gate:
    tolerance: float | None
    budget: Budget | None
    require_proof: bool

    def with_defaults(self, sides: list[Subject], known: Understanding) -> "Gate":
        """A bundle never promised equal outputs: it is held to its own budget."""
        if self.tolerance is not None or self.budget:
            return self
        budgets = [side.manifest.search.budget for side in sides if side.manifest]
        if budgets and known.score:
            return replace(self, budget=budgets[-1])
        return replace(self, tolerance=FP32_TOLERANCE)


class _WholeOutputs(AnyOutputs, frozen=True, tag="whole outputs"):
    task: Task

    def read(self, feed: Feed, outputs: Outputs) -> Outputs:
        return self.task.compared_outputs(outputs)


def _outputs(run: Run) -> Predictions:
    return run.extras[-1]


class Reference:
    """Holds the reference's answers: the first model's, or the recorded ones if it is alone."""

    def __init__(
        self, first: ComparedModel, known: Understanding, gate: Gate, executor: Executor
    ) -> None:
        self._first, self._samples = first, known.samples
        self._gate, self._executor = gate, executor
        self._budget = gate.budget or Budget.parse("1%")  # for its unit
        self._reader = reader_for(known.task, known.score)
        self._evaluator = Evaluator(self._reader, known.extras, None, self._budget)
        self._expected = self._read(first)
        score = known.score and known.task.settle_score(
            known.score, self._expected.predictions, known.samples, executor.progress
        )
        self._evaluator = replace(self._evaluator, score=score)
        if known.score is None:
            executor.progress.warn(
                "There is no data, so the models are compared on generated inputs."
            )
        outputs = (output for prediction in _outputs(self._expected) for output in prediction[0])
        if any(0 < count_invalid(array) == array.size for array in map(as_array, outputs)):
            executor.progress.warn(f"{first.name} gives an output that is all NaN or infinite.")

    def against(self, other: ComparedModel, with_layers: bool) -> dict[str, Any]:
        specs = match_tensors(self._first.signature, other.signature)
        result: dict[str, Any] = {
            "first": self._first.name,
            "second": other.name,
            "samples": len(self._samples),
            "outputs": [],
            "error": None,
            "tolerance": self._gate.tolerance,
            "drop": None,
            "drop_unit": self._budget.unit,
        }
        if with_layers:
            result |= {"layers_sample": None, "first_divergence": None, "layers": []}
        if renamed := [f"{a!r} as {b!r}" for a, b in specs.inputs.items() if a != b]:
            self._executor.progress.say(f"{other.name} gets the input {', '.join(renamed)}.")

        def in_our_terms(_names: object, feed: Feed) -> Outputs:
            outputs = other.runner(None, _renamed(feed, specs, other))
            return [outputs[index] for index in specs.outputs]

        try:
            actual = self._read(replace(other, runner=in_our_terms))
        except NoAnswerError as error:
            return result | {"passed": False, "verdict": str(error)}
        result |= self._judged(actual)
        if with_layers and self._first.is_recorded:
            self._executor.progress.warn("Recorded outputs have no layers; give a second model.")
        elif with_layers:
            result |= self._layers(other, specs, actual)
        return result

    def in_other_python(self, side: ComparedModel, python: str) -> dict[str, Any]:
        if side.recipe.place != ONNX_RUNTIME and side.subject.manifest:
            raise InputError(
                f"--python tries other versions of onnxruntime, which {side.name} does not use."
            )
        with in_other_python(python, side.graph(), self._executor.new_folder()) as guest:
            name = f"{side.subject.model.origin} on onnxruntime {guest.version} ({python})"
            return self.against(replace(side, name=name, runner=guest), with_layers=False)

    def _read(self, side: ComparedModel) -> Run:
        tasks = [*self._evaluator.tasks, _WholeOutputs(self._reader)]
        return side.read(tasks, self._samples, self._executor.new_folder())

    def _judged(self, actual: Run) -> dict[str, Any]:
        expected, gate = self._expected, self._gate
        names = self._reader.compared_names(self._first.signature)
        outputs = differences(names, _outputs(expected), _outputs(actual))
        error, what = self._worst_error(outputs, actual)
        findings = [
            (False, f"{output.output!r} has {output.invalid_values:,} new NaN or infinite values")
            for output in outputs
            if output.invalid_values
        ]
        if gate.tolerance is not None:
            is_within = error <= gate.tolerance
            side = "within" if is_within else "over"
            findings.append(
                (is_within, f"{what} is {error:.2g}, {side} the tolerance of {gate.tolerance:g}")
            )
        drop, budget = None, self._budget
        # Outputs of other shapes cannot be scored; that fails a budget, and is no error.
        with suppress(ValueError, IndexError):
            if self._evaluator.score:
                drop = self._evaluator.drop(expected, actual, self._samples)
        if gate.budget and drop:
            measured = f"the drop of {drop.phrase(budget)}"
            words = f"against {budget}, {measured} is {drop.sentence(budget)}"
            enough = ("proven",) if gate.require_proof else ("proven", "not proven")
            findings.append((drop.verdict in enough, words))
        elif gate.budget:
            findings.append((False, "the answers cannot be scored"))
        return {
            "passed": all(passed for passed, _ in findings),
            "verdict": "; ".join(words for _, words in findings),
            "outputs": outputs,
            "error": error,
            "drop": drop,
        }

    def _worst_error(self, outputs: list[Difference], actual: Run) -> tuple[float, str]:
        errors = [(o.relative_error, f"the relative error of {o.output!r}") for o in outputs]
        if matched := self._reader.matched_error(self._expected.predictions, actual.predictions):
            scored = self._reader.scored_outputs or ()
            errors = [*(error for i, error in enumerate(errors) if i not in scored), matched]
        return max(errors)

    def _layers(self, other: ComparedModel, specs: TensorMap, actual: Run) -> dict[str, Any]:
        """On the sample on which the outputs differ most."""
        predictions = zip(_outputs(self._expected), _outputs(actual), strict=True)
        errors = [
            max(answer_error(*pair) for pair in paired_outputs([a], [b])) for a, b in predictions
        ]
        sample = self._samples.items[int(np.argmax(errors))]
        self._executor.progress.working_on(f"Walking the layers on {sample.name}")
        first, feed = self._first, sample.feeds()[0]
        sides = (
            Probed(first.graph(), first.recipe, first.signature.inputs, feed),
            Probed(
                other.graph(), other.recipe, other.signature.inputs, _renamed(feed, specs, other)
            ),
        )
        try:
            layers = list(walk_layers(*sides))
        except Exception as error:  # PyTorch and the ONNX libraries raise their own types
            raise OnnxsmithError(f"The layers cannot be read out: {one_line(error)}") from error
        limit = FP32_TOLERANCE if self._gate.tolerance is None else self._gate.tolerance
        parting = next((layer for layer in layers if layer.error > limit), None)
        return {"layers_sample": sample.name, "first_divergence": parting, "layers": layers}


def _renamed(feed: Feed, specs: TensorMap, other: ComparedModel) -> Feed:
    """Also in the other's types, as for an FP16 copy of an FP32 model."""
    types = {spec.name: spec.dtype for spec in other.signature.inputs}
    renamed = {specs.inputs[name]: value for name, value in feed.items()}
    return {
        name: value if types[name] is None else np.asarray(value, types[name])
        for name, value in renamed.items()
    }
