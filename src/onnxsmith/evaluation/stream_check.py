"""Samples are single steps, yet a stateful model runs on its own state: check that errors fade."""

from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from onnxsmith.data.samples import Samples
from onnxsmith.evaluation.answers import Answerer
from onnxsmith.evaluation.model_process import ModelError, ModelProcess
from onnxsmith.model.signature import Feed, Outputs, Signature, shapes_of
from onnxsmith.tasks.outputs import AnyOutputs
from onnxsmith.tasks.relative_error import FP32_TOLERANCE

_FEEDS_LOOKED_AT = 64
_FEWEST_STEPS, _MOST_STEPS, _SECONDS = 16, 400, 1
_ERROR_FACTOR = 2


@dataclass(frozen=True)
class StreamCheck:
    states: dict[str, int]  # by input, the output that it is fed from
    feeds: list[Feed]  # with the source's own states
    expected: list[Outputs]
    seconds: float

    def verify(self, process: ModelProcess, budget: float) -> None:
        """Against the error of single steps, which the verdict covers."""
        single = process.answer(self.feeds, self.seconds)
        _, carried = process.ask(self.seconds, Answerer.answer_stream, self.feeds, self.states)
        own_error, error = self._late_error(single), self._late_error(carried)
        if error > max(_ERROR_FACTOR * own_error, budget, FP32_TOLERANCE):
            raise ModelError(
                f"on its own state its error grows to {error:.2g} within {len(self.feeds)} steps, "
                f"from {own_error:.2g} in one",
                process.recipe,
            )

    def _late_error(self, answers: list[Outputs]) -> float:
        count = len(answers[0])
        read = [at for at in range(count) if at not in self.states.values()] or range(count)
        expected, actual = (
            [[[outputs[at] for at in read]] for outputs in side[len(side) // 2 :]]
            for side in (self.expected, answers)
        )
        return AnyOutputs().distance(expected, actual)


def stream_check(
    source: ModelProcess, samples: Samples, seconds_per_call: float, timeout: float
) -> StreamCheck | None:
    """None unless each input that looks like a state comes back as an output of its shape."""
    if not (signature := source.model.signature).carried_states():
        return None
    first, *others = islice(samples.feeds(), _FEEDS_LOOKED_AT)
    alike = [first, *(feed for feed in others if shapes_of(feed) == shapes_of(first))]
    [outputs] = source.answer([first], timeout)
    if not (states := _paired_states(signature, first, outputs)):
        return None
    steps = int(np.clip(_SECONDS / seconds_per_call, _FEWEST_STEPS, _MOST_STEPS))
    timeout = source.executor.timeout_for(steps * seconds_per_call)
    stream = list(islice(cycle(alike), steps))
    feeds, expected = source.ask(timeout, Answerer.answer_stream, stream, states)
    return StreamCheck(states, feeds, expected, timeout)


def _paired_states(signature: Signature, feed: Feed, outputs: Outputs) -> dict[str, int]:
    """In order, from the end: models return their states last."""
    states: dict[str, int] = {}
    for spec in reversed(signature.carried_states()):
        form = (feed[spec.name].shape, feed[spec.name].dtype)
        fitting = [
            at
            for at, output in enumerate(outputs)
            if isinstance(output, np.ndarray) and (output.shape, output.dtype) == form
            if at not in states.values()
        ]
        if not fitting:
            return {}
        states[spec.name] = fitting[-1]
    return states
