"""No engine reports to its maker, in any process of a whole job."""

import json
import os
import subprocess
import sys

import numpy as np

from onnxsmith.telemetry import SWITCHES

import toys

# Every Python process runs this first. It stops whatever would leave, before noting it.
WATCHER = """
import json, os, sys

SWITCHES, LOG = {switches!r}, {log!r}
LIBRARIES = ("onnxruntime", "openvino", "nncf", "openvino_telemetry")

def note(**fields):
    with open(LOG, "a") as log:
        log.write(json.dumps(dict(fields, pid=os.getpid())) + "\\n")

def watch(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "urllib.Request"):
        note(network=event)
        raise OSError("no network in this test")
    if event == "import" and arguments[0] in LIBRARIES:
        is_off = all(os.environ.get(name) == "1" for name in SWITCHES)
        note(library=arguments[0], is_off=is_off)
        if not is_off:
            raise ImportError("its telemetry is still on")

sys.addaudithook(watch)
"""


def test_telemetry_is_off_before_any_process_imports_an_engine(tmp_path):
    log, home = tmp_path / "log.jsonl", tmp_path / "home"
    home.mkdir()
    (tmp_path / "sitecustomize.py").write_text(WATCHER.format(switches=SWITCHES, log=str(log)))
    toys.save(toys.classifier(), tmp_path / "toy.onnx")
    np.savez(tmp_path / "data.npz", **toys.classifier_data(20))
    # Without CI, under which OpenVINO's telemetry would switch itself off.
    kept = {k: v for k, v in os.environ.items() if k not in (*SWITCHES, "CI") and "XDG" not in k}
    environment = kept | {"PYTHONPATH": str(tmp_path), "HOME": str(home)}
    for arguments in (
        "optimize toy.onnx --data data.npz --precision int8 --engine openvino --objective memory",
        "run toy.bundle data.npz",
    ):
        command = [sys.executable, "-m", "onnxsmith", *arguments.split()]
        subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True)
    notes = [json.loads(line) for line in log.read_text().splitlines()]
    assert not [note for note in notes if "network" in note]
    assert all(note["is_off"] for note in notes)
    assert {note["library"] for note in notes} >= {"onnxruntime", "openvino", "nncf"}
    assert len({note["pid"] for note in notes}) > 3
    # Where they would keep a device's identity, and events that wait to be sent.
    fonts = home.glob(".cache/matplotlib/fontlist-*.json")  # for the report's charts
    assert {path for path in home.rglob("*") if path.is_file()} == set(fonts)


def test_the_installed_openvino_telemetry_obeys_the_switch():
    import openvino_telemetry

    assert openvino_telemetry.Telemetry.opted_out_by_env()
