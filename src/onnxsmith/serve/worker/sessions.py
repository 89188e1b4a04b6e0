"""The sessions of one version: the bundle's own, and one for a crowd of requests.

A call is answered soonest with every core. Threads lose time waiting for each other, though, so
more calls a second are answered side by side, each with its share of the cores.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnxsmith.bundle.loading import usual_lineup
from onnxsmith.bundle.session import Session
from onnxsmith.bundle.stages import Lineup
from onnxsmith.errors import OnnxsmithError
from onnxsmith.host import usable_cores
from onnxsmith.model.signature import Feed

_MOST_CROWD_LANES = 4  # they share one interpreter, and a crowd has to fill them all
_MOST_COPIED_BYTES = 250_000_000  # the second session has weights of its own


class Sessions:
    def __init__(self, path: Path, warn: Callable[[str], None], streams: int | None) -> None:
        self._path, self._warn = path, warn
        self.lineup = usual_lineup(path, warn, streams=streams)
        self.own = self._for_a_crowd = _loaded(self.lineup)
        self.best = next(stage for stage in self.lineup.stages if not stage.fault)
        self.lanes = self.crowd_lanes = self.best.recipe.streams
        self._own_lanes = threading.Semaphore(self.lanes)
        recipe = self.best.recipe
        is_set = streams or recipe.streams > 1 or recipe.threads or recipe.frugal
        is_small = self.best.supply.source.files.size <= _MOST_COPIED_BYTES
        self._wants_another = recipe.device == "cpu" and is_small and not is_set

    def prepare_for_crowds(self, feeds: list[Feed]) -> None:
        """If the same variant does not start a second time, the first serves crowds too."""
        lanes = max(n for n in range(1, _MOST_CROWD_LANES + 1) if usable_cores() % n == 0)
        if lanes == 1 or not self._wants_another:
            return
        with suppress(OnnxsmithError):
            # What it could say while it loads has been said.
            lineup = usual_lineup(self._path, lambda _: None, streams=lanes)
            session = _loaded(lineup)
            for feed in feeds:
                session.run(None, feed)
            if _faulty(lineup) == _faulty(self.lineup):
                lineup.warn = self._warn
                self._for_a_crowd, self.crowd_lanes = session, lanes

    @contextmanager
    def take(self, is_crowded: bool) -> Iterator[Session]:
        if is_crowded:
            yield self._for_a_crowd
        else:
            with self._own_lanes:
                yield self.own


def _loaded(lineup: Lineup) -> Session:
    session = Session(lineup, background=False)
    session.wait()
    return session


def _faulty(lineup: Lineup) -> list[bool]:
    return [bool(stage.fault) for stage in lineup.stages]
