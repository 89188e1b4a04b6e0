"""Keep sessions working in a forked child, as under `gunicorn --preload`.

The child has none of the engines' threads. What was loaded still runs on the caller's own thread,
unless it hands calls to others. Freeing it would wait for those threads for ever.
"""

import ctypes
import os
import threading
from typing import Protocol
from weakref import WeakSet

from onnxsmith.bundle.stages import Stage


class Forkable(Protocol):
    def _before_fork(self) -> None: ...

    def _after_fork_in_child(self) -> None: ...


sessions: WeakSet[Forkable] = WeakSet()


def inherit(stage: Stage) -> None:
    """Make a stage of the parent's fit for the child."""
    stage.lock = threading.Lock()  # another thread may have held it
    if stage.opened:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(stage.opened))  # not freed even at exit
    recipe = stage.recipe
    if recipe.device != "cpu":
        stage.opened = None
        stage.fault = "an accelerator does not survive a fork; load the session in each process"
    elif recipe.streams > 1 and not recipe.capabilities.streams_survive_fork:
        stage.opened = None  # the next call loads it again


def _before_fork() -> None:
    for session in list(sessions):
        session._before_fork()


def _after_fork_in_child() -> None:
    for session in list(sessions):
        session._after_fork_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
