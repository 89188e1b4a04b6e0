"""The service that answers a version's requests."""

import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnxsmith.bundle.batch_trial import BatchTrial
from onnxsmith.bundle.batching import Batching
from onnxsmith.bundle.manifest import Manifest
from onnxsmith.bundle.session import Session, SessionInfo
from onnxsmith.cache.digests import digest
from onnxsmith.data.generated import generated_samples
from onnxsmith.data.inputs import Preprocessing
from onnxsmith.errors import BundleError, InputError, OnnxsmithError, one_line
from onnxsmith.model.signature import Feed, Outputs, Signature
from onnxsmith.serve.failures import FaultError, FeedRefusedError, LateError, NoAnswerError
from onnxsmith.serve.worker.sessions import Sessions
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.outputs import AnyOutputs
from onnxsmith.tasks.pipeline import Pipeline


@dataclass(frozen=True)
class Description:
    signature: Signature
    task: Task
    preprocessing: Preprocessing | None
    encoding: str | None  # equal for models that read the same meaning into a tensor
    batching: Batching
    concurrency: int  # calls side by side
    busy_concurrency: int  # once there are more requests than this
    has_source: bool  # beside what answers, so that there is something to replay on
    seconds: float  # for a call
    info: SessionInfo
    warnings: list[str]
    text_tower: "Description | None" = None

    def for_feed(self, feed: Feed) -> "Description":
        """The tower that takes such inputs."""
        tower = self.text_tower
        return tower if tower and tower.signature.inputs[0].name in feed else self

    def for_input(self, is_text: bool) -> "Description":
        return self.text_tower if self.text_tower and is_text else self


class Done(NamedTuple):
    answers: list[Outputs | NoAnswerError]
    have_nan: list[bool]
    started: float
    seconds: float
    executions: int
    news: tuple[SessionInfo, list[str]] | None  # after a step down to another variant


class Running:
    def __init__(
        self,
        path: Path,
        manifest: Manifest | None,
        streams: int | None,
        max_batch: int,
        is_text_tower: bool = False,
    ) -> None:
        self._warnings: deque[str] = deque()
        self._sessions = sessions = Sessions(path, self._warnings.append, streams, is_text_tower)
        signature = sessions.chain.signature
        self._names = [spec.name for spec in signature.outputs]
        feeds, seconds = self._warm_up(sessions.chain.probes(), signature)
        self._known_good = feeds[0] if feeds else None
        pipeline = self._pipeline(is_plain=manifest is None)
        task, steps = pipeline.task, pipeline.steps
        self._batching = Batching(why_not="there is no input to try them with")
        if self._known_good:
            self._batching = BatchTrial(sessions.chain, task, self._known_good).decide(
                max_batch, steps
            )
        sessions.prepare_for_load(feeds)
        self.concurrency = sessions.busy_concurrency
        self._text_tower = None
        if sessions.chain.text_tower:
            own = manifest and manifest.text_tower
            self._text_tower = Running(path, own, streams, max_batch, is_text_tower=True)
            self._warnings += self._text_tower.description.warnings
        self.description: Description = Description(
            signature=signature,
            task=task,
            preprocessing=steps,
            encoding=digest(steps.encoding) if steps else None,
            batching=self._batching,
            concurrency=sessions.concurrency,
            busy_concurrency=sessions.busy_concurrency,
            has_source=bool(manifest) and not sessions.best.is_source,
            seconds=seconds,
            info=sessions.own.info,
            warnings=self._new_warnings(),
            text_tower=self._text_tower.description if self._text_tower else None,
        )

    def _pipeline(self, is_plain: bool) -> Pipeline:
        try:
            return self._sessions.own.pipeline
        except InputError as error:
            if not is_plain:
                raise
            self._warnings.append(f"It takes only tensors. {error}")
            return AnyOutputs().pipeline(None)

    def __call__(self, feeds: list[Feed], deadline: float, is_busy: bool) -> Done:
        if self._text_tower and self.description.for_feed(feeds[0]) is not self.description:
            return self._text_tower(feeds, deadline, is_busy)
        with self._sessions.take(is_busy) as session:
            started = time.monotonic()
            answers: list[Outputs | NoAnswerError] = []
            if len(feeds) > 1 and started < deadline:
                with suppress(Exception):  # then each runs alone, and fails alone
                    outputs = session.run(None, self._batching.join(feeds))
                    answers += self._batching.part(feeds, self._names, outputs)
            executions = 1 if answers else len(feeds)
            answers = answers or [self._alone(session, feed, deadline) for feed in feeds]
            seconds = time.monotonic() - started
        news = (session.info, self._new_warnings()) if self._warnings else None
        return Done(answers, list(map(_has_nan, answers)), started, seconds, executions, news)

    def _alone(self, session: Session, feed: Feed, deadline: float) -> Outputs | NoAnswerError:
        if time.monotonic() > deadline:
            return LateError()
        try:
            return session.run(None, feed)
        except OnnxsmithError as error:
            may_be_the_feed = isinstance(error, InputError) and not isinstance(error, BundleError)
            is_the_feed = may_be_the_feed and self._still_works(session)
            return (FeedRefusedError if is_the_feed else FaultError)(one_line(error))

    def _still_works(self, session: Session) -> bool:
        try:
            return not self._known_good or bool(session.run(None, self._known_good))
        except OnnxsmithError:
            return False

    def _warm_up(self, probes: list[Feed], signature: Signature) -> tuple[list[Feed], float]:
        """Feeds that it answers, and the seconds that the first takes once it is warm."""
        session = self._sessions.own
        try:
            feeds = probes or [next(generated_samples(signature, 1).feeds())]
            for each in feeds:  # each length of text may have its own compiled graph
                session.run(None, each)
            started = time.monotonic()
            session.run(None, feeds[0])
        except InputError:
            if probes:
                raise
            self._warnings.append("It does not run on generated inputs, so it starts cold.")
            return [], 0
        return feeds, time.monotonic() - started

    def _new_warnings(self) -> list[str]:
        taken = []
        with suppress(IndexError):  # other threads add and take meanwhile
            while True:
                taken.append(self._warnings.popleft())
        return taken


def _has_nan(answer: Outputs | NoAnswerError) -> bool:
    return isinstance(answer, list) and any(
        isinstance(output, np.ndarray) and output.dtype.kind == "f" and bool(np.isnan(output).any())
        for output in answer
    )
