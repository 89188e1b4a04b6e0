import operator
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from onnxsmith.errors import InputError
from onnxsmith.measure.budget import Budget
from onnxsmith.progress import Progress
from onnxsmith.search import worker as worker_module
from onnxsmith.search.clock import Clock, OutOfTimeError
from onnxsmith.search.lab import open_lab
from onnxsmith.search.worker import WorkerError


@pytest.fixture
def lab():
    with open_lab(Clock(limit=1), Progress()) as lab:
        yield lab


def fill_memory():
    hoard = np.ones(50_000_000)
    time.sleep(60)
    return len(hoard)


def test_it_keeps_an_object_and_outlives_errors_and_printing(lab):
    worker = lab.new_worker()
    worker.hold(60, list, "abc")
    assert worker.call(60, os.write, 1, b"a library's chatter") == 19
    with pytest.raises(WorkerError, match="IndexError"):
        worker.ask(60, operator.getitem, 7)
    with pytest.raises(InputError, match="needs a number and a unit"):
        worker.call(60, Budget.parse, "1")
    assert worker.ask(60, operator.getitem, 1) == "b"


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ((signal.raise_signal, signal.SIGSEGV), r"crashed \(SIGSEGV\)"),
        ((os._exit, 3), r"crashed \(exit status 3\)"),
        ((signal.raise_signal, signal.SIGKILL), "most likely for running out of memory"),
        ((bytearray, 2**60), "ran out of memory"),
    ],
)
def test_a_death_has_its_reason(lab, call, reason):
    with pytest.raises(WorkerError, match=reason):
        lab.new_worker().call(60, *call)


def test_a_hanging_worker_is_ended(lab):
    worker = lab.new_worker()
    pid = worker.call(60, os.getpid)
    with pytest.raises(WorkerError, match="no answer within 1 s"):
        worker.call(1, time.sleep, 600)
    assert not psutil.pid_exists(pid)


def test_a_worker_that_fills_the_memory_is_ended(lab, monkeypatch):
    monkeypatch.setattr(worker_module, "MEMORY_SHARE", 3e8 / psutil.virtual_memory().available)
    with pytest.raises(WorkerError, match="ran out of memory"):
        lab.new_worker().call(60, fill_memory)


def test_the_searchs_own_limit_blames_no_candidate(lab):
    with lab.clock.enforced(), pytest.raises(OutOfTimeError):
        lab.new_worker().call(600, time.sleep, 600)


def test_a_busy_worker_does_not_outlive_a_killed_parent(tmp_path):
    script = (
        "import os, pathlib, time\n"
        "from onnxsmith.search.worker import Clock, Worker\n"
        "worker = Worker(pathlib.Path.cwd(), Clock(600))\n"
        "print(worker.call(60, os.getpid), flush=True)\n"
        "worker.call(600, time.sleep, 600)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=-1, cwd=tmp_path) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    deadline = time.monotonic() + 30
    try:
        while worker.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)
    except psutil.NoSuchProcess:
        pass
