"""A real Ray cluster of two nodes. It may start only where nothing but loopback can be reached."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from serving import until

ADDRESS = "127.0.0.1:6379"
RAY = Path(sys.executable).with_name("ray")
ISOLATED = ("unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && "$@"', "sh")
# Each node has a disk of its own, as far as the tests' files go: they are hidden from it.
_HIDING = ("unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"')


def is_isolated():
    return [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == ["lo"]


class Node:
    def __init__(self, folder, hidden, *flags):
        assert is_isolated()
        self.cache = folder / "cache"
        (folder / "tmp").mkdir(parents=True)
        own = {"ONNXSMITH_CACHE": str(self.cache), "TMPDIR": str(folder / "tmp")}
        usual = ("--node-ip-address=127.0.0.1", "--disable-usage-stats", "--block")
        small = ("--num-cpus=1", "--object-store-memory=200000000")
        with (log := folder / "ray.log").open("w") as output:
            self._process = subprocess.Popen(
                [*_HIDING, hidden, RAY, "start", *usual, *small, *flags],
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
        head = ("--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={folder}")
        nodes.append(Node(folder / "a", hidden, *head))
        nodes.append(Node(folder / "b", hidden, f"--address={ADDRESS}"))
        yield nodes
    finally:
        for node in nodes:
            node.kill()
        shutil.rmtree(folder, ignore_errors=True)
