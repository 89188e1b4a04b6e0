"""The sessions of one version: the bundle's own, and one for many requests at once.

A call is answered soonest with every core. Threads lose time waiting for each other, though, so
more calls a second are answered side by side, each with its share of the cores.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from onnxsmith.bundle.loading import usual_chain
from onnxsmith.bundle.session import Session
from onnxsmith.bundle.stages import FallbackChain
from onnxsmith.errors import OnnxsmithError
from onnxsmith.host import usable_cores
from onnxsmith.model.signature import Feed

_MOST_BUSY_CONCURRENCY = 4  # they share one interpreter, and the load has to fill them all
_MOST_COPIED_BYTES = 250_000_000  # the second session has weights of its own


class Sessions:
    def __init__(
        self,
        path: Path,
        warn: Callable[[str], None],
        streams: int | None,
        of_text_tower: bool = False,
    ) -> None:
        self._open, self._warn = partial(usual_chain, path, of_text_tower=of_text_tower), warn
        self.chain = self._open(warn, streams=streams)
        self.own = self._for_load = _loaded(self.chain)
        self.best = next(stage for stage in self.chain.stages if not stage.fault)
        self.concurrency = self.busy_concurrency = self.best.recipe.streams
        self._own_concurrency = threading.Semaphore(self.concurrency)
        recipe = self.best.recipe
        is_set = streams or recipe.streams > 1 or recipe.threads or recipe.frugal
        is_small = self.best.loader.source.files.size <= _MOST_COPIED_BYTES
        self._wants_another = recipe.device == "cpu" and is_small and not is_set

    def prepare_for_load(self, feeds: list[Feed]) -> None:
        """If the same variant does not start a second time, the first serves under load too."""
        concurrency = max(
            n for n in range(1, _MOST_BUSY_CONCURRENCY + 1) if usable_cores() % n == 0
        )
        if concurrency == 1 or not self._wants_another:
            return
        with suppress(OnnxsmithError):
            # What it could say while it loads has been said.
            chain = self._open(lambda _: None, streams=concurrency)
            session = _loaded(chain)
            for feed in feeds:
                session.run(None, feed)
            if _faulty(chain) == _faulty(self.chain):
                chain.warn = self._warn
                self._for_load, self.busy_concurrency = session, concurrency

    @contextmanager
    def take(self, is_busy: bool) -> Iterator[Session]:
        if is_busy:
            yield self._for_load
        else:
            with self._own_concurrency:
                yield self.own


def _loaded(chain: FallbackChain) -> Session:
    session = Session(chain, background=False)
    session.wait()
    return session


def _faulty(chain: FallbackChain) -> list[bool]:
    return [bool(stage.fault) for stage in chain.stages]
