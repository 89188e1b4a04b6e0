"""A loaded bundle: each call goes to the first variant that works and has it in its domain."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from msgspec.structs import replace as replace_fields

from onnxsmith.bundle.feeds import FeedChecker
from onnxsmith.bundle.forks import keep_across_forks
from onnxsmith.bundle.inference_session import InferenceSessionMethods
from onnxsmith.bundle.predicting import PredictionMethods
from onnxsmith.bundle.stages import FallbackChain, Stage, faults_of
from onnxsmith.cache.artifacts import CacheUse, Opened
from onnxsmith.data.user_functions import NO_FUNCTIONS, UserFunctions
from onnxsmith.engines.base import DeviceError, InvalidFeedError, cpu_share
from onnxsmith.errors import BundleError, InputError, OnnxsmithError, one_line
from onnxsmith.model.signature import Feed, Runner
from onnxsmith.tasks.language.replies import Reply

if TYPE_CHECKING:
    from onnxsmith.data.samples import Sample
    from onnxsmith.tasks.pipeline import Graphs, Pipeline, Result

Made = TypeVar("Made")


@dataclass(frozen=True)
class SessionInfo:
    engine: str
    precision: str
    cache: CacheUse
    cache_reason: str | None  # for anything but a plain hit
    fallback: str | None  # why a lesser variant is, or was, used in place of the best
    measured_here: bool  # whether speed and drop were measured on hardware like this
    state: Literal["ready", "compiling", "failed"] = "ready"
    cpu_share: float | None = None  # of the nodes, which an execution provider leaves to the CPU


class Session(InferenceSessionMethods, PredictionMethods):
    """Stands in for `onnxruntime.InferenceSession`, and is safe under threads.

    Get one from `onnxsmith.load`.
    """

    def __init__(
        self, chain: FallbackChain, background: bool, functions: UserFunctions = NO_FUNCTIONS
    ) -> None:
        self._chain, self._functions = chain, functions
        # These are made when they are first needed. Two threads may both make one, and one is kept.
        self._made: dict[str, Any] = {}
        self._checker = FeedChecker(chain.signature)
        self._lock = threading.Lock()
        self._announced: set[str] = set()
        self._failure: Exception | None = None
        self._compiler: threading.Thread | None = None
        self._stages: list[Stage] = []
        keep_across_forks(self)
        if background and not chain.is_compiled():
            interim = chain.interim()
            self._switch([interim], "The source model answers until the compilation is done.")
            self._in_background(self._start_aside)
        else:
            self._switch(*chain.start())
            if any(stage.wants_recompiling for stage in self._stages):
                self._in_background(self._recompile)

    @property
    def info(self) -> SessionInfo:
        return self._info

    def wait(self, timeout: float | None = None) -> bool:
        """Until no call in a variant's domain will wait for a load. False if still compiling."""
        if self._compiler:
            self._compiler.join(timeout)
            if self._compiler.is_alive():
                return False
        if self._failure:
            raise self._failure
        for stage in self._stages:
            if (stage.opened or self._open(stage)) and stage.recipe.takes_every_shape:
                break
        return True

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The named outputs, or all of them for None. The arrays are the caller's own.

        Of an `onnxruntime.RunOptions`, only `terminate` counts, and only as the call begins.
        """
        if run_options is not None and run_options.terminate:
            raise OnnxsmithError("The call is not run, since run_options.terminate is set.")
        feed = self._checker.check(output_names, input_feed)
        stages = self._stages  # a switch replaces the list, and this call ends on the old one
        failures: list[tuple[Stage, Exception]] = []
        outside = None  # why a variant that takes its shapes was passed over
        for stage in stages:
            if not stage.takes(feed) or (failures and _would_hide(failures, stage)):
                continue
            is_profiled = stages[0].recipe.profile and not stage.recipe.profile
            if is_profiled and self._chain.strict and not outside:
                raise _outside_profile(stages[0], feed)
            if not (opened := stage.opened or self._open(stage)):
                continue
            if objection := stage.objection(feed):
                outside = outside or f"{stage.recipe} is not checked for calls in which {objection}"
                continue
            try:
                outputs = opened.runner(output_names, feed)
            except Exception as error:  # also NumPy's, as a batch is padded or cut
                failures.append((stage, error))
                if self._chain.strict or isinstance(error, InputError):  # no variant takes it
                    break
                continue
            if stage is not stages[0]:
                passed = stages[: stages.index(stage)]
                self._note_step_down(passed, stage, failures, outside, feed)
            return outputs
        if outside and not failures:
            raise BundleError(
                f"{self._chain.name}: {outside}, and the source model cannot answer them. "
                f"{faults_of(self._chain.stages)}."
            )
        if not failures:
            raise self._failure or self._chain.cannot_run()
        last, cause = failures[-1]
        if isinstance(cause, DeviceError):
            raise OnnxsmithError(f"{last.recipe} has failed: {cause}") from cause
        raise InputError(f"{last.recipe} cannot run this feed: {one_line(cause)}") from cause

    def generate(
        self,
        prompt: str | Sequence[Mapping[str, str]],
        *,
        raw: bool = False,
        max_tokens: int | None = None,
        stop: str | Sequence[str] | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
    ) -> Reply:
        """A language model's reply to a text, or to messages with a "role" and a "content".

        A text goes into the chat template as a user's message, unless it is `raw` or the model
        has none. The other arguments are the flags of `onnxsmith generate`.
        """
        return self.pipeline.generate(
            self.graphs,
            prompt,
            raw=raw,
            max_tokens=max_tokens,
            stop=stop,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            repetition_penalty=repetition_penalty,
            seed=seed,
        )

    @property
    def pipeline(self) -> "Pipeline":
        def make() -> "Pipeline":
            own = self._chain.make_pipeline(self.run)
            if not any(self._functions):
                return own
            task, steps = self._functions.put_into(own.task), self._functions.put_into(own.steps)
            if task is own.task and steps is own.steps:
                raise InputError(f"{self._chain.name}: was not optimized with a function of yours.")
            return task.pipeline(steps)

        return self._once("pipeline", make)

    @property
    def text_tower(self) -> "Session | None":
        """Of a model such as CLIP, whose own session takes the images."""
        if (chain := self._chain.text_tower) is None:
            return None
        return self._once("text tower", lambda: Session(chain(), background=False))

    def results(
        self,
        pipeline: "Pipeline",
        samples: Iterable["Sample"],
        keeps_outputs: bool = False,
        runner: Runner | None = None,
    ) -> Iterator["Result"]:
        """`pipeline` is its own, with any options set. A `runner` takes the place of `run`."""
        from onnxsmith.bundle.batch_runner import BatchRunner

        batches = self._once("batches", lambda: BatchRunner(self._chain, pipeline))
        run_all = partial(batches.run_all, runner or self.run)
        return pipeline.results(self.graphs, run_all, samples, keeps_outputs)

    @property
    def is_plain(self) -> bool:
        """Whether it is of an .onnx file, and not of a bundle."""
        return self._chain.is_plain

    def answer(self, result: "Result") -> dict[str, Any]:
        return self.pipeline.task.answer(result.prediction, self._chain.signature)

    def _once(self, name: str, make: Callable[[], Made]) -> Made:
        made: Made = self._made.get(name) or self._made.setdefault(name, make())
        return made

    @property
    def graphs(self) -> "Graphs":
        """For its pipeline. Where they keep state between calls, one variant does them all."""
        from onnxsmith.tasks.pipeline import MAIN

        if not self._chain.keeps_state:
            return {MAIN: self.run}
        for stage in self._stages:
            if opened := stage.opened or self._open(stage):
                return {MAIN: opened.runner}
        raise self._failure or self._chain.cannot_run()

    def _open(self, stage: Stage) -> Opened | None:
        if (opened := self._chain.open(stage)) and opened.cache == "miss":
            self._update(cache="miss", cache_reason=opened.reason)
        return opened

    def _switch(self, stages: list[Stage], fallback: str | None) -> None:
        best = stages[0]
        opened = [stage.opened for stage in stages if stage.opened]
        telling = next((each for each in opened if each.cache == "miss"), opened[0])
        with self._lock:
            self._stages = stages
            self._info = SessionInfo(
                engine=best.recipe.place,
                precision=best.recipe.precision,
                cache=telling.cache,
                cache_reason=telling.reason,
                fallback=fallback,
                measured_here=best.measured_here,
                state="compiling" if self._compiler else "ready",
                cpu_share=cpu_share(opened[0].runner),
            )

    def before_fork(self) -> None:
        if self._compiler and self._compiler is not threading.current_thread():
            self._compiler.join()

    def after_fork_in_child(self, was_busy: bool) -> None:
        self._lock = threading.Lock()
        for stage in {*self._chain.stages, *self._stages}:
            stage.after_fork_in_child(was_busy)

    def _in_background(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except Exception as error:  # under `strict`, or a warning that was made an error
                self._failure = error
                if self._chain.strict:
                    self._stages = []
                self._update(fallback=str(error))
            finally:
                self._update(state="failed" if self._failure else "ready")

        self._update(state="compiling")
        # No daemon: an engine that is still compiling when Python shuts down aborts the process.
        self._compiler = threading.Thread(target=run, name="onnxsmith-compile")
        self._compiler.start()

    def _start_aside(self) -> None:
        try:
            self._switch(*self._chain.start())
        except BundleError as error:
            if self._chain.strict:
                raise
            self._announce("start", f"{error} The source model goes on answering.")
        self._recompile()

    def _recompile(self) -> None:
        for stage in self._stages:
            if stage.wants_recompiling:
                self._chain.recompile(stage)
                self._switch(self._stages, self._info.fallback)

    def _note_step_down(
        self,
        passed: list[Stage],
        stage: Stage,
        failures: list[tuple[Stage, Exception]],
        outside: str | None,
        feed: Feed,
    ) -> None:
        best = passed[0].recipe
        if failures:
            topic = f"{failures[0][0].recipe} failed"
            cause = f"{topic} ({one_line(failures[0][1], 200)})"
        elif outside:
            topic = cause = outside
        elif faults := faults_of(passed):
            topic = cause = faults
        elif misfit := best.outside_profile(feed):
            topic, cause = "profile", f"{best}: {misfit}"
        elif best.largest_batch:
            topic = cause = f"{best} does not pay on batches of over {best.largest_batch}"
        elif best.for_shapes(None) != replace_fields(stage.recipe, largest_batch=None):
            topic = cause = f"{best} takes no other shapes"
        else:
            return  # the same model, compiled for any shape
        self._announce(topic, f"{cause}. Such calls run on {stage.recipe}.")

    def _announce(self, topic: str, fallback: str) -> None:
        with self._lock:
            if topic in self._announced:
                return
            self._announced.add(topic)
        self._update(fallback=fallback)
        self._chain.warn(fallback)

    def _update(self, **fields: Any) -> None:
        with self._lock:
            self._info = replace(self._info, **fields)


def _would_hide(failures: list[tuple[Stage, Exception]], stage: Stage) -> bool:
    """An index that one engine has refused must not reach one that answers it with zeros."""
    is_refused = any(isinstance(error, InvalidFeedError) for _, error in failures)
    return is_refused and not stage.recipe.capabilities.checks_indices


def _outside_profile(best: Stage, feed: Feed) -> InputError:
    misfit = best.recipe.outside_profile(feed) or "it takes no other shapes"
    return InputError(
        f"{best.recipe}: {misfit}. Give a wider --shape, or load it without `strict` to run such "
        "calls on the next variant."
    )
