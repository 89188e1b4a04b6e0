"""`--ray`. What needs a cluster is in `on_ray/checks.py`."""

import shutil
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from clusters import ISOLATED
from conftest import lacking
from serving import STORED


@pytest.mark.full
@pytest.mark.alone
def test_on_two_nodes(tmp_path):
    if not find_spec("ray") or not shutil.which("unshare"):
        lacking("it needs Ray, which `make test-full` installs, and Linux")
    if subprocess.run([*ISOLATED, "true"]).returncode:
        lacking("it needs a network namespace, and `ip`")
    checks = Path(__file__).with_name("on_ray") / "checks.py"
    command = [sys.executable, "-m", "pytest", checks, "-p", "no:cacheprovider", "--durations=0"]
    command = [*ISOLATED, *command, f"--basetemp={tmp_path}/on"]
    process = subprocess.Popen(command, start_new_session=True)
    try:
        assert process.wait(timeout=15 * 60) == 0
    finally:
        if process.poll() is None:
            for each in psutil.Process(process.pid).children(recursive=True):
                each.kill()
            process.kill()


@pytest.mark.parametrize("address", ["", "local", "ray://head:10001", "head", "head:port"])
def test_an_address_that_ray_would_start_a_cluster_for_is_refused(cli, address):
    assert "HOST:PORT" in cli("optimize", "m.onnx", "--ray", address, status=2).err


def test_a_cluster_that_is_not_there_is_named_at_once(cli):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        err = cli("serve", STORED / "text", "--ray", address, status=2).err
    assert f"answers at {address}" in err if find_spec("ray") else "extra `ray`" in err
    assert "Give --ray" in cli("serve", STORED / "text", "--replicas=2", status=2).err
