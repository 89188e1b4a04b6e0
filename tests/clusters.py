"""A real Ray cluster of two nodes. It may start only where nothing but loopback can be reached."""

import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from docs import commands
from serving import until

ADDRESS = "127.0.1.1:6379"
RAY = Path(sys.executable).with_name("ray")
ISOLATED = ("unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && "$@"', "sh")
# Each node has a disk of its own, as far as the tests' files go: they are hidden from it.
_HIDING = ("unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"')


def is_isolated():
    return [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == ["lo"]


def start_commands():
    """The docs' own, for the head and for another node."""
    lines = (line for line in commands("ray") if line.startswith("ray start"))
    return [shlex.split(line.replace("10.0.0.", "127.0.1."))[1:] for line in lines]


class Node:
    def __init__(self, folder, hidden, *arguments):
        assert is_isolated()
        self.cache = folder / "cache"
        (folder / "tmp").mkdir(parents=True)
        own = {"ONNXSMITH_CACHE": str(self.cache), "TMPDIR": str(folder / "tmp")}
        small = ("--num-cpus=1", "--object-store-memory=200000000", "--block")
        with (log := folder / "ray.log").open("w") as output:
            self._process = subprocess.Popen(
                [*_HIDING, hidden, RAY, *arguments, *small],
                env=os.environ | own,
                stdout=output,
                stderr=output,
                cwd=folder,
            )
        until(lambda: "runtime started" in log.read_text() or self._process.poll() is not None)
        assert self._process.poll() is None, log.read_text()

    def processes(self, title=""):
        """Those whose command begins so. Ray names a worker after its task."""
        found = []
        with suppress(psutil.Error):
            for child in psutil.Process(self._process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    found += [child] * " ".join(child.cmdline()).startswith(title)
        return found

    def kill(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        self._process.kill()
        self._process.wait()


@contextmanager
def two_nodes(hidden):
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    folder, nodes = Path(tempfile.mkdtemp(prefix="ray")), []  # short, for its sockets' sake
    try:
        head, other = start_commands()
        nodes.append(Node(folder / "a", hidden, *head, f"--temp-dir={folder}"))
        nodes.append(Node(folder / "b", hidden, *other))
        yield nodes
    finally:
        for node in nodes:
            node.kill()
        shutil.rmtree(folder, ignore_errors=True)
