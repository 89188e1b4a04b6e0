"""Real servers on loopback, and bundles for them that no search has had to make."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

import httpx2
import numpy as np
import psutil
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.bundle.writing import staging
from onnxsmith.evaluation.domain import Domain
from onnxsmith.host import this_host
from onnxsmith.model.graph_files import signature_of
from onnxsmith.registry.registry import Registry, Why
from onnxsmith.tasks.outputs import AnyOutputs

import toys

STORED = Path(__file__).with_name("bundles") / "format-1"
WHY = Why("a test", "")
TIMEOUT = 90  # seconds; only a failing test waits that long


def scaler(factor, takes=1000):
    """y is x times the factor. The engine fails on an x of `takes` or more."""
    return toys.model(
        """g (float[n, 2] x) => (float[n, 2] y) {
            wholes = Cast<to=7>(x)
            factors = Gather(table, wholes)
            y = Mul(x, factors)
        }""",
        table=np.full(takes, float(factor)),
    )


def bundle(folder, *models, task=None, drop=None):
    """Its variants are these models, on ONNX Runtime. The last is the source."""
    stored = read_manifest(STORED / "arrays")
    variants = []
    with tempfile.TemporaryDirectory() as scratch, staging(folder) as staged:
        for model in models:
            files = {"model.onnx": toys.save(model, Path(scratch, "model.onnx"))}
            graph = f"{staged.add_part('graph', files)}/model.onnx"
            own = {"graph": graph, "files": (graph,), "host": this_host(), "probes": None}
            if model is not models[-1]:
                own |= {"drop": drop, "domain": Domain()}
            variants.append(replace(stored.variants[-1], **own))
        own = {"signature": signature_of(models[-1]), "task": task or AnyOutputs()}
        staged.commit(replace(stored, **own, variants=tuple(variants), files=staged.files))
    return folder


def published(registry, name, *bundles):
    """Without the gates, which start a process each. The first goes live."""
    for path in bundles:
        with registry.shelf.arriving(path) as copy:
            number, _ = registry.publish(name, copy, "", WHY)
        if number == 1:
            registry.promote(name, 1, WHY)
    return registry


def registry_of(folder, **models):
    """By name, the models of its versions."""
    registry = Registry(folder / "registry")
    for name, versions in models.items():
        paths = (bundle(Path(tempfile.mkdtemp(dir=folder)), each) for each in versions)
        published(registry, name, *paths)
    return registry


def until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        assert time.monotonic() < deadline, "it has not come about"
        time.sleep(0.02)
    return result


def request_for(value, **fields):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [value, 1]}
    return {"inputs": [tensor], **fields}


class Server:
    def __init__(self, process, log, **client_options):
        self.process, self._log = process, log
        ready = json.loads(b"".join(takewhile(b"}\n".__ne__, process.stdout)) + b"}")
        assert "error" not in ready, self.log
        self.url, self.grpc = ready["http"], ready["grpc"]
        self.address = self.url.partition("//")[2]
        self.http = httpx2.Client(
            base_url=self.url, timeout=TIMEOUT, trust_env=False, **client_options
        )

    @property
    def log(self):
        return self._log.read_text()

    def infer(self, name, value=3, headers=None, **fields):
        path = f"/v2/models/{name}/infer"
        return self.http.post(path, json=request_for(value, **fields), headers=headers)

    def status(self, name=None):
        document = self.http.get("/v1/status").json()
        return next((m for m in document["models"] if m["model"] == name), {}) if name else document

    def version(self, name, number=1):
        versions = self.status(name).get("versions", ())
        return next((each for each in versions if each["version"] == number), {})

    def alerts(self):
        return {each["alert"]: each for each in self.status()["alerts"]}

    def samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        samples = (each for each in self.samples() if each.name == name)
        [value] = (each.value for each in samples if labels.items() <= each.labels.items())
        return value

    def worker(self, name, number=1):
        return psutil.Process(until(lambda: self.version(name, number).get("pid")))

    @contextmanager
    def frozen(self, name, number=1):
        """An engine that takes just as long as the test needs."""
        worker = self.worker(name, number)
        worker.suspend()
        try:
            # Its other threads go on answering until the main one has been woken for the signal.
            until(lambda: worker.status() == psutil.STATUS_STOPPED)
            yield worker
        finally:
            if worker.is_running():
                worker.resume()


@contextmanager
def serving(folder, *arguments, environment=(), **client_options):
    """With no bundle among the arguments, it serves the folder's registry."""
    places = {"ONNXSMITH_CACHE": folder / "cache", "ONNXSMITH_REGISTRY": folder / "registry"}
    command = [sys.executable, "-m", "onnxsmith", "serve", "--port=0", "--json", *arguments]
    with (log := folder / "server.log").open("w") as stderr:
        environment = {**os.environ, **places, **dict(environment)}
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, env=environment)
    with process:
        try:
            server = Server(process, log, **client_options)
            with server.http:
                yield server
            process.send_signal(signal.SIGTERM)
            assert process.wait(TIMEOUT) == 0, f"exit status {process.returncode}"
            assert "Traceback" not in server.log
        finally:
            process.kill()
            print(log.read_text())


@contextmanager
def constant_load(send, clients=3):
    """Yields the growing list of what `send` returns, and of its errors' texts."""
    results, is_over = [], threading.Event()

    def work():
        while not is_over.is_set():
            try:
                results.append(send())
            except Exception as error:
                results.append(repr(error))
                time.sleep(0.01)

    threads = [threading.Thread(target=work) for _ in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield results
    finally:
        is_over.set()
        for thread in threads:
            thread.join()
