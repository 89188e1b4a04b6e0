"""The variants in their fallback order, and how each is got running."""

import ctypes
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from onnxsmith.bundle.domains import DomainAtLoad
from onnxsmith.cache.artifacts import ArtifactLoader, Opened
from onnxsmith.cache.judging import CheckFailedError
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import BundleError, one_line
from onnxsmith.evaluation.guard import Guard
from onnxsmith.model.signature import Feed, Runner, Signature

if TYPE_CHECKING:
    from onnxsmith.tasks.pipeline import Pipeline


@dataclass(eq=False)
class Stage:
    recipe: Recipe
    loader: ArtifactLoader
    is_source: bool
    measured_here: bool = False
    opened: Opened | None = None
    fault: str | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)
    guard: Guard | None = None  # None: it takes any values
    domain_at_load: DomainAtLoad | None = None  # gives it its guard as it is opened

    @property
    def wants_recompiling(self) -> bool:
        return bool(self.opened and self.opened.wants_recompiling)

    def takes(self, feed: Feed) -> bool:
        shapes, most = self.recipe.shapes, self.recipe.largest_batch
        if most and len(next(iter(feed.values()))) > most:
            return False
        if self.recipe.profile and self.recipe.outside_profile(feed):
            return False
        return shapes is None or all(feed[name].shape == shape for name, shape in shapes.items())

    def objection(self, feed: Feed) -> str | None:
        """Why the feed lies outside its domain. Only known once it is opened."""
        return self.guard.objection(feed) if self.guard else None

    def is_compiled(self) -> bool:
        """If so, its artifact is kept from eviction until it is opened."""
        has_domain = not self.domain_at_load or self.domain_at_load.known(self.loader)
        return bool(has_domain) and self.loader.reserve()

    def after_fork_in_child(self, was_busy: bool) -> None:
        """The child has none of the engines' threads.

        What was loaded still runs on the caller's own thread, unless it hands calls to others,
        or a busy thread may have held one of its locks. Freeing it would wait for ever.
        """
        self.lock = threading.Lock()  # another thread may have held it
        if self.opened:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.opened))  # not freed even at exit
        if self.recipe.device != "cpu":
            self.opened = None
            self.fault = "an accelerator does not survive a fork; load the session in each process"
        elif was_busy or (
            self.recipe.streams > 1 and not self.recipe.capabilities.streams_survive_fork
        ):
            self.opened = None  # the next call loads it again


@dataclass
class FallbackChain:
    name: str
    signature: Signature
    stages: list[Stage]
    strict: bool
    warn: Callable[[str], None]
    # Given what runs the model. It reads files, so it is made on first use.
    make_pipeline: Callable[[Runner], "Pipeline"]
    is_plain: bool = True  # a file, and no bundle
    keeps_state: bool = False  # as its task says
    probes: Callable[[], list[Feed]] = list  # inputs that it is known to take
    tolerance: float = 1e-3  # the relative error within which the best variant agrees with itself
    text_tower: "Callable[[], FallbackChain] | None" = None  # of a model such as CLIP
    _check_failed: bool = False

    def start(self, defer: bool = True) -> tuple[list[Stage], str | None]:
        """The stages that are left, and why any is not. No call will wait for a compilation.

        With `defer`, one behind the best that is compiled already is loaded when it is needed.
        """
        has_best = False
        for stage in self.stages:
            if (defer and has_best and self._reserve(stage)) or self.open(stage):
                has_best = True
                if stage.recipe.takes_every_shape:
                    break
        else:
            raise self.cannot_run()
        left = [stage for stage in self.stages if not stage.fault]
        faults = faults_of(self.stages)
        fallback = f"{faults}. Using {left[0].recipe}." if faults else None
        if fallback:
            self.warn(fallback)
        return left, fallback

    def is_compiled(self) -> bool:
        return all(map(self._reserve, self._needed()))

    def interim(self) -> Stage:
        """The source model as quickly as it can be had, without waiting for anyone's lock."""
        faults = []
        sources = (stage for stage in self.stages if stage.is_source)
        for stage in sorted(sources, key=lambda stage: stage.domain_at_load is not None):
            try:
                opened = stage.loader.open_uncached("the source model runs uncompiled", "miss")
                return Stage(stage.recipe, stage.loader, True, stage.measured_here, opened)
            except Exception as error:  # whatever goes wrong, there is a next variant to try
                faults.append(f"{stage.recipe}: {one_line(error)}")
        raise BundleError(
            f"{self.name}: has no source model that can answer meanwhile ({'; '.join(faults)}). "
            "Load it without `background`."
        )

    def open(self, stage: Stage) -> Opened | None:
        with stage.lock:
            if stage.opened is None and stage.fault is None:
                try:
                    stage.opened = self._opened(stage)
                except Exception as error:  # whatever goes wrong, there is a next variant to try
                    stage.fault = one_line(error)
                    self._check_failed |= isinstance(error, CheckFailedError)
        if stage.fault and self.strict:
            raise BundleError(f"{self.name}: {stage.recipe} cannot be used: {stage.fault}.")
        return stage.opened

    def recompile(self, stage: Stage) -> None:
        try:
            stage.opened = stage.loader.open("optimal")
        except Exception as error:  # whatever goes wrong, the old artifact still runs
            self.warn(
                f"{stage.recipe} cannot be recompiled ({one_line(error)}); it runs as it was."
            )

    def cannot_run(self) -> BundleError:
        return BundleError(
            f"{self.name}: cannot run here. {faults_of(self.stages)}. "
            "Copy it again, or optimize it here."
        )

    def _opened(self, stage: Stage) -> Opened:
        if not self._check_failed:
            opened = stage.loader.open()
            if stage.domain_at_load:
                stage.guard = Guard(stage.domain_at_load.find(stage.loader, opened.runner))
            return opened
        if not stage.is_source:
            raise CheckFailedError("passed over for that reason")
        return stage.loader.open_uncached("a compatibility check failed")

    def _needed(self) -> Iterator[Stage]:
        for stage in self.stages:
            yield stage
            if stage.recipe.takes_every_shape:
                break

    def _reserve(self, stage: Stage) -> bool:
        with suppress(Exception):  # opening it meets the same fault, and reports it
            return not self._check_failed and stage.is_compiled()
        return False


def faults_of(stages: Iterable[Stage]) -> str:
    return "; ".join(f"{stage.recipe}: {stage.fault}" for stage in stages if stage.fault)
