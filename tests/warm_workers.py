"""One fork server for many tests' jobs, which would each spend seconds on the same imports.

The server imports this module too. Its children take on the test's folder, settings and cores.
"""

import os
import pickle
import sys
from pathlib import Path

from onnxsmith.execution.fork_server import ForkServer
from onnxsmith.files import write_whole
from onnxsmith.search.source import WORKERS_NEED

PYTORCH = ("torch._dynamo", "torch.onnx", "onnxscript", "transformers.pipelines", "timm")
_STATE, _PER_TEST = "WARM_WORKERS_STATE", ("ONNXSMITH_", "PYTEST_")
_MOST_SERVERS = 3


def cores():
    """Those that this process may run on; none where the system does not say."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def _settings():
    return {name: value for name, value in os.environ.items() if name.startswith(_PER_TEST)}


class _SharedServer(ForkServer):
    def __init__(self, modules, state):
        self._state, os.environ[_STATE] = state, str(state)
        super().__init__([*modules, __name__])
        del os.environ[_STATE]

    def fork(self, folder, log):
        write_whole(self._state, pickle.dumps((Path.cwd(), _settings(), cores())))
        return super().fork(folder, log)

    def close(self):
        """A job that ends leaves it running."""


class Servers:
    def __init__(self, folder):
        self._state, self._running = folder / "state", {}

    def get(self, modules):
        """A library reads the environment as it is imported, so another one needs its own."""
        environment = frozenset(os.environ.items() - _settings().items())
        key = (modules, tuple(sys.path), environment)
        server = self._running.pop(key, None)
        self._running[key] = server or _SharedServer([*WORKERS_NEED, *modules], self._state)
        self.close(keep=_MOST_SERVERS)
        return self._running[key]

    def close(self, keep=0):
        while len(self._running) > keep:
            ForkServer.close(self._running.pop(next(iter(self._running))))


def _follow_the_test(state):
    folder, settings, allowed = pickle.loads(state.read_bytes())
    os.chdir(folder)
    if allowed:
        os.sched_setaffinity(0, allowed)
    for name in _settings():
        del os.environ[name]
    os.environ.update(settings)


if _state := os.environ.pop(_STATE, None):
    _server = os.getpid()
    os.register_at_fork(
        after_in_child=lambda: os.getppid() == _server and _follow_the_test(Path(_state))
    )
