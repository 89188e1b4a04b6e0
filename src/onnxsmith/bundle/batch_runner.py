"""Run many feeds, in batches once those are known to be right and to pay."""

from collections.abc import Iterator, Sequence

from onnxsmith.bundle.batch_trial import BatchTrial
from onnxsmith.bundle.batching import Batching
from onnxsmith.bundle.stages import FallbackChain
from onnxsmith.errors import BundleError, InputError
from onnxsmith.evaluation.answers import gains_from_batches
from onnxsmith.model.signature import Feed, Outputs, Runner
from onnxsmith.tasks.pipeline import Pipeline

_MOST_ROWS = 32
_WORTH_A_TRIAL = 64  # feeds that came in lists; the trial takes about a second


class BatchRunner:
    def __init__(self, chain: FallbackChain, pipeline: Pipeline) -> None:
        self._chain, self._pipeline = chain, pipeline
        self._names = [spec.name for spec in chain.signature.outputs]
        self._batching: Batching | None = None
        self._listed = 0

    def run_all(
        self, runner: Runner, feeds: Sequence[Feed]
    ) -> Iterator[tuple[int, Outputs | InputError]]:
        if len(feeds) < 2 or (batching := self._decided(feeds)) is None:
            yield from ((place, _alone(runner, feed)) for place, feed in enumerate(feeds))
            return
        for places in batching.sorted_batches(feeds):
            own = [feeds[at] for at in places]
            yield from zip(places, self._together(runner, batching, own), strict=True)

    def _together(
        self, runner: Runner, batching: Batching, feeds: list[Feed]
    ) -> Sequence[Outputs | InputError]:
        if len(feeds) > 1:
            try:
                return batching.part(feeds, self._names, runner(None, batching.join(feeds)))
            except ValueError:
                pass  # one by one, so that only the feed at fault fails
        return [_alone(runner, feed) for feed in feeds]

    def _decided(self, feeds: Sequence[Feed]) -> Batching | None:
        """Two threads may both make the trial, which does no harm."""
        self._listed += len(feeds)
        if self._batching is None and self._listed >= _WORTH_A_TRIAL:
            feed, *_ = self._chain.probes() or feeds
            is_on_cpu = self._chain.stages[0].recipe.device == "cpu"
            if is_on_cpu and not gains_from_batches(feed):
                self._batching = Batching(why_not="one feed keeps the cores busy")
            else:
                trial = BatchTrial(self._chain, self._pipeline.task, feed)
                self._batching = trial.decide(_MOST_ROWS, self._pipeline.steps)
        return self._batching


def _alone(runner: Runner, feed: Feed) -> Outputs | InputError:
    try:
        return runner(None, feed)
    except BundleError:
        raise
    except InputError as error:
        return error
