"""What the worker processes of a search and of a server have in common."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any


def start_module(
    module: str, *arguments: str, environment: dict[str, str] | None = None, **options: Any
) -> subprocess.Popen[bytes]:
    """Run a module in a new interpreter that imports from the same places as this one.

    Not `multiprocessing`, which imports the caller's script again, and so would run an unguarded
    `onnxsmith.optimize(...)` once more in every worker.
    """
    paths = {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    python = sys.executable
    if sys.platform == "win32" and sys.prefix != sys.base_prefix:
        # A virtual environment's python.exe only starts the real one, under another process id.
        python, paths["__PYVENV_LAUNCHER__"] = sys._base_executable, python
    return subprocess.Popen(
        [python, "-P", "-m", module, *arguments],
        env=os.environ | paths | (environment or {}),
        # Out of Ctrl-C's reach. In a session of its own, Linux would ignore its `nice`.
        process_group=0,
        **options,
    )


def become_worker() -> None:
    """Leave it to the parent when this process ends, unless memory runs out."""
    for number in (signal.SIGINT, signal.SIGTERM):  # a supervisor may signal every process
        signal.signal(number, signal.SIG_IGN)
    with suppress(OSError):  # on Linux: the kernel then kills this process, not its parent
        Path("/proc/self/oom_score_adj").write_text("1000")


def was_killed(status: int | None) -> bool:
    return _signal_name(status) == "SIGKILL"


def describe_exit(status: int | None) -> str:
    if was_killed(status):
        return "it was killed, most likely for running out of memory"
    return f"it crashed ({_signal_name(status) or f'exit status {status or 0}'})"


def _signal_name(status: int | None) -> str | None:
    return next((each.name for each in signal.Signals if -each == status), None)
