"""What the tests do to the compile cache from other processes: `python cache_trials.py TRIAL ...`.

Each `load` runs in a fork, which is quicker to get than a new interpreter. It prints a JSON line.
"""

import ctypes
import errno
import json
import logging
import os
import resource
import signal
import sys
import warnings
from itertools import count
from pathlib import Path

import numpy as np

import onnxsmith
import onnxsmith.bundle.loading
import onnxsmith.model.traits
from onnxsmith.engines.loading import get_engine

_CHANGES = ("open", "os.mkdir", "os.rename", "os.remove", "os.utime", "fcntl.flock", "os.fsync")
FEED = {"x": np.linspace(-1, 1, 128, dtype=np.float32).reshape(2, 64)}


def report(model, engine):
    compilations = []
    logger = logging.getLogger("onnxsmith")
    logger.setLevel(logging.INFO)
    logger.addFilter(compilations.append)
    with warnings.catch_warnings(record=True, action="always") as caught:
        session = onnxsmith.load(model, engine=engine, strict=True)
    found = {
        "answer": session.run(None, FEED)[0].tolist(),
        "cache": session.info.cache,
        "folder": os.environ["ONNXSMITH_CACHE"],
        "compilations": len(compilations),
        "warnings": [str(each.message) for each in caught],
    }
    os.write(1, json.dumps(found).encode() + b"\n")
    return session


def fork(*steps):
    if child := os.fork():
        return child
    status = 1
    try:
        for step in steps:
            step()
        status = 0
    except BaseException:
        logging.exception("the trial failed")
    os._exit(status)


def finish(child):
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL), status
    return status


def at_step(wanted, act):
    """`act` at the cache's file operation of that number."""
    steps, cache, fsync = count(), os.environ["ONNXSMITH_CACHE"], os.fsync

    def hook(event, arguments):
        is_ours = event in ("fcntl.flock", "os.fsync") or str(arguments[:1]).count(cache)
        if event in _CHANGES and is_ours and next(steps) == wanted:
            Path(f"{cache}.reached").touch()
            act()

    os.fsync = lambda descriptor: (sys.audit("os.fsync"), fsync(descriptor))
    sys.addaudithook(hook)


def at_each_step(load, act):
    """On an empty cache each time, and then two more loads. Ends after the last step."""
    home = os.environ["ONNXSMITH_CACHE"]
    for step in count():
        os.environ["ONNXSMITH_CACHE"] = cache = f"{home}/{step}"
        finish(fork(lambda step=step: at_step(step, act), load))
        finish(fork(load, load))
        if not Path(f"{cache}.reached").exists():
            return


def killed(load):
    at_each_step(load, lambda: os.kill(os.getpid(), signal.SIGKILL))


def disk_full(load):
    def refuse():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    at_each_step(load, refuse)


def files_limited(load):
    """The system itself cuts off the writes, also those in an engine's native code."""
    for size in (0, 2_000, 20_000):
        finish(fork(lambda size=size: resource.setrlimit(resource.RLIMIT_FSIZE, (size,) * 2), load))
    finish(fork(load, load))


def race(load):
    gate, opener = os.pipe()
    children = [fork(lambda: os.read(gate, 1), load) for _ in range(8)]
    os.write(opener, b"x" * 8)
    for child in children:
        finish(child)


def drop_capabilities():
    """Permissions then bind root too. Another user might not be able to read the project."""
    version_3, none = (ctypes.c_uint32 * 2)(0x20080522), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(version_3, none) == 0


def read_only(load):
    """Once with the artifact in it, and once without."""
    cache = Path(os.environ["ONNXSMITH_CACHE"])
    load()
    (cache / "empty").mkdir()
    for path in (*cache.rglob("*"), cache):
        path.chmod(path.stat().st_mode & 0o555)
    if os.getuid() == 0:
        drop_capabilities()
    load()
    os.environ["ONNXSMITH_CACHE"] = str(cache / "empty")
    load()


def hold(load):
    session = load()
    sys.stdin.read()
    del session


if __name__ == "__main__":
    trial, model, engine = sys.argv[1:]
    get_engine("onnxruntime"), get_engine(engine)
    globals()[trial](lambda: report(model, engine))
