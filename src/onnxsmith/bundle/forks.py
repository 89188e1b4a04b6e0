"""Sessions keep working in a forked child, as under `gunicorn --preload`.

A lock that another thread holds at the fork is never freed in the child.
"""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakSet

if TYPE_CHECKING:
    from onnxsmith.bundle.session import Session

_POLL_SECONDS, _PATIENCE_SECONDS = 0.001, 0.2
_sessions: "WeakSet[Session]" = WeakSet()
_forking = threading.local()


def keep_across_forks(session: "Session") -> None:
    _sessions.add(session)


def _another_thread_runs() -> bool:
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # it has just ended
            state = (thread / "stat").read_bytes().rpartition(b")")[2].split()[0]
            if state in (b"R", b"D") and int(thread.name) != threading.get_native_id():
                return True
    return False


def _before_fork() -> None:
    """An engine holds locks while it compiles, and its threads do as they go to sleep."""
    for session in list(_sessions):
        session.before_fork()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (is_busy := bool(_sessions) and _another_thread_runs()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    _forking.was_busy = is_busy


def _after_fork_in_child() -> None:
    for session in list(_sessions):
        session.after_fork_in_child(_forking.was_busy)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
