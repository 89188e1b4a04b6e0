"""A loaded bundle: each call goes to the first variant that takes its shapes and works."""

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from msgspec.structs import replace as replace_fields

from onnxsmith.bundle.feeds import FeedChecker
from onnxsmith.engines.base import Recipe
from onnxsmith.errors import BundleError, InputError, OnnxsmithWarning, one_line
from onnxsmith.model.signature import Feed, Port, Runner, Signature


@dataclass(frozen=True)
class SessionInfo:
    engine: str
    precision: str
    cache: Literal["hit", "miss", "off"]
    fallback: str | None  # why a lesser variant is, or was, used in place of the best
    measured_here: bool  # whether speed and drop were measured on hardware like this


@dataclass
class Stage:
    """One variant. `open` verifies, loads and probes it."""

    recipe: Recipe
    open: Callable[[], Runner]
    measured_here: bool
    runner: Runner | None = None
    fault: str | None = None

    def takes(self, feed: Feed) -> bool:
        shapes, most = self.recipe.shapes, self.recipe.largest_batch
        if most and len(next(iter(feed.values()))) > most:
            return False
        return shapes is None or all(feed[name].shape == shape for name, shape in shapes.items())


class Session:
    """Stands in for `onnxruntime.InferenceSession`, and is safe under threads.

    Get one from `onnxsmith.load`.
    """

    def __init__(self, name: str, signature: Signature, stages: list[Stage], strict: bool) -> None:
        self._name = name
        self._signature = signature
        self._checker = FeedChecker(signature)
        self._stages = stages
        self._strict = strict
        self._lock = threading.RLock()
        self._announced: set[str] = set()
        self._info = self._start()

    @property
    def info(self) -> SessionInfo:
        return self._info

    def get_inputs(self) -> list[Port]:
        return _copies(self._signature.inputs)

    def get_outputs(self) -> list[Port]:
        return _copies(self._signature.outputs)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: None = None,
    ) -> list[Any]:
        """The named outputs, or all of them for None. The arrays are the caller's own."""
        if run_options is not None:
            raise InputError("run_options are ONNX Runtime's own, and are not supported.")
        feed = self._checker.check(output_names, input_feed)
        failures: list[tuple[Stage, Exception]] = []
        for stage in self._stages:
            if not stage.takes(feed) or (runner := stage.runner or self._open(stage)) is None:
                continue
            try:
                outputs = runner(output_names, feed)
            except Exception as error:  # each engine raises its own types
                failures.append((stage, error))
                if self._strict:
                    break
                continue
            if stage is not self._stages[0]:
                self._note_step_down(stage, failures)
            return outputs
        if not failures:
            raise BundleError(self._no_variant())
        last, cause = failures[-1]
        raise InputError(f"{last.recipe} cannot run this feed: {one_line(cause)}") from cause

    def _start(self) -> SessionInfo:
        """Loads variants until one takes every shape, so that no call waits for a compilation."""
        for stage in self._stages:
            if self._open(stage) and stage.recipe.takes_every_shape:
                break
        else:
            raise BundleError(self._no_variant())
        skipped = [f"{stage.recipe}: {stage.fault}" for stage in self._stages if stage.fault]
        self._stages = [stage for stage in self._stages if not stage.fault]
        best = self._stages[0]
        fallback = f"{'; '.join(skipped)}. Using {best.recipe}." if skipped else None
        if fallback:
            self._warn(fallback)
        return SessionInfo(
            best.recipe.engine, best.recipe.precision, "off", fallback, best.measured_here
        )

    def _open(self, stage: Stage) -> Runner | None:
        with self._lock:
            if stage.runner is None and stage.fault is None:
                try:
                    stage.runner = stage.open()
                except Exception as error:  # each engine raises its own types
                    stage.fault = one_line(error)
            if stage.fault and self._strict:
                raise BundleError(f"{self._name}: {stage.recipe} cannot be used: {stage.fault}.")
            return stage.runner

    def _note_step_down(self, stage: Stage, failures: list[tuple[Stage, Exception]]) -> None:
        best = self._stages[0].recipe
        if failures:
            topic = f"{failures[0][0].recipe} failed"
            cause = f"{topic} ({one_line(failures[0][1], 200)})"
        elif best.largest_batch:
            topic = cause = f"{best} does not pay on batches of over {best.largest_batch}"
        elif best.for_shapes(None) != replace_fields(stage.recipe, largest_batch=None):
            topic = cause = f"{best} takes no other shapes"
        else:
            return  # the same model, compiled for any shape
        with self._lock:
            if topic not in self._announced:
                self._announced.add(topic)
                fallback = f"{cause}. Such calls run on {stage.recipe}."
                self._info = replace(self._info, fallback=fallback)
                self._warn(fallback)

    def _no_variant(self) -> str:
        faults = "; ".join(
            f"{stage.recipe}: {stage.fault}" for stage in self._stages if stage.fault
        )
        return f"{self._name}: cannot run here. {faults}. Copy it again, or optimize it here."

    def _warn(self, message: str) -> None:
        warnings.warn(f"{self._name}: {message}", OnnxsmithWarning, stacklevel=5)


def _copies(ports: Sequence[Port]) -> list[Port]:
    return [replace_fields(port, shape=list(port.shape)) for port in ports]
