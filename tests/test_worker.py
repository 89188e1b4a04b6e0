import operator
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from onnxsmith.errors import InputError
from onnxsmith.execution import fork_server
from onnxsmith.execution import worker as worker_module
from onnxsmith.execution.clock import Clock, OutOfTimeError
from onnxsmith.execution.executor import open_executor
from onnxsmith.execution.worker import WorkerError
from onnxsmith.measure.budget import Budget
from onnxsmith.progress import Progress
from onnxsmith.search.source import WORKERS_NEED

pytestmark = pytest.mark.cold


@pytest.fixture(params=["fresh", "forked"])
def executor(request):
    with open_executor(Clock(limit=1), Progress()) as executor:
        if request.param == "forked":
            executor.preload([])
        yield executor


def fill_memory():
    hoard = np.ones(50_000_000)
    time.sleep(60)
    return len(hoard)


def test_it_keeps_an_object_and_outlives_errors_and_printing(executor):
    worker = executor.new_worker()
    worker.hold(60, list, "abc")
    assert worker.call(60, os.write, 1, b"a library's chatter") == 19
    with pytest.raises(WorkerError, match="IndexError"):
        worker.ask(60, operator.getitem, 7)
    with pytest.raises(InputError, match="needs a number and a unit"):
        worker.call(60, Budget.parse, "1")
    assert worker.ask(60, operator.getitem, 1) == "b"
    assert worker.ask(60, sorted, reverse=True) == ["c", "b", "a"]


def test_no_thread_waits_on_its_standard_input(executor):
    """On Windows, importing NumPy would wait for ever behind one."""
    worker = executor.new_worker(is_fresh=True)
    assert worker.call(60, os.read, 0, 1) == b""
    assert worker.call(60, operator.add, 1, 2) == 3


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ((signal.raise_signal, signal.SIGSEGV), r"crashed \(SIGSEGV\)"),
        ((os._exit, 3), r"crashed \(exit status 3\)"),
        ((signal.raise_signal, signal.SIGKILL), "most likely for running out of memory"),
        ((bytearray, 2**60), "ran out of memory"),
    ],
)
def test_a_death_has_its_reason(executor, call, reason):
    with pytest.raises(WorkerError, match=reason):
        executor.new_worker().call(60, *call)


def test_a_hanging_worker_is_ended(executor):
    worker = executor.new_worker()
    pid = worker.call(60, os.getpid)
    with pytest.raises(WorkerError, match="no answer within 1 s"):
        worker.call(1, time.sleep, 600)
    assert not psutil.pid_exists(pid)


def test_a_worker_that_fills_the_memory_is_ended(executor, monkeypatch):
    monkeypatch.setattr(worker_module, "MEMORY_SHARE", 3e8 / psutil.virtual_memory().available)
    with pytest.raises(WorkerError, match="ran out of memory"):
        executor.new_worker().call(60, fill_memory)


def test_the_searchs_own_limit_blames_no_candidate(executor):
    with executor.clock.enforced(), pytest.raises(OutOfTimeError):
        executor.new_worker().call(600, time.sleep, 600)


def test_a_worker_has_its_own_temporary_folder(executor):
    first, second = (executor.new_worker().call(60, tempfile.gettempdir) for _ in range(2))
    assert first != second and Path(first).parent == executor.scratch


@pytest.mark.skipif(not fork_server.IS_SUPPORTED, reason="workers are not forked here")
def test_workers_are_forked_unless_they_must_be_fresh_or_the_server_is_gone():
    with open_executor(Clock(60), Progress()) as executor:
        executor.preload(["wave"])
        worker = executor.new_worker()
        assert worker.call(60, eval, "'wave' in __import__('sys').modules")
        assert executor.new_worker(is_fresh=True).call(60, os.getppid) == os.getpid()
        os.kill(worker.call(60, os.getppid), signal.SIGKILL)
        assert executor.new_worker().call(60, os.getppid) == os.getpid()
        assert worker.call(60, len, "abc") == 3 and worker.is_running
        worker.close()
        assert not worker.is_running


def test_what_a_search_preloads_imports_no_engine():
    script = f"import sys, {', '.join(WORKERS_NEED)}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "onnxscript" in modules and not {"onnxruntime", "openvino"} & set(modules)


@pytest.mark.parametrize("server", ["None", "ForkServer([])"])
def test_a_busy_worker_does_not_outlive_a_killed_parent(tmp_path, server):
    script = (
        "import os, pathlib, time\n"
        "from onnxsmith.execution.worker import Clock, ForkServer, Worker\n"
        f"worker = Worker(pathlib.Path.cwd(), Clock(600), {server})\n"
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
