"""Start our server or MLServer on loopback, and load either with the same tritonclient."""

import asyncio
import json
import os
import socket
import sys
import tempfile
import time
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import cycle, takewhile
from pathlib import Path
from subprocess import PIPE

import grpc
import psutil
import tritonclient.grpc
import tritonclient.grpc.aio
import tritonclient.http.aio
from cases import ROOT
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from onnxsmith.host import usable_cores

MODEL = "model"
CLIENTS = {"grpc": tritonclient.grpc.aio, "http": tritonclient.http.aio}
MLSERVER = ROOT / "build/mlserver/bin/mlserver"


@dataclass
class Server:
    process: psutil.Popen
    addresses: dict[str, str]

    def family(self):
        return [self.process, *self.process.children(recursive=True)]

    def memory(self):
        return sum(each.memory_info().rss for each in self.family())

    def client(self, protocol):
        options = {"conn_limit": 0} if protocol == "http" else {}
        return CLIENTS[protocol].InferenceServerClient(self.addresses[protocol], **options)


@contextmanager
def running(command, **options):
    process = psutil.Popen(list(map(str, command)), **options)
    try:
        yield process
    finally:
        with suppress(psutil.Error):
            for each in (*process.children(recursive=True), process):
                each.kill()
        process.wait()


@contextmanager
def ours(bundle, *flags):
    with tempfile.TemporaryDirectory() as folder:
        (link := Path(folder, MODEL)).symlink_to(bundle)
        command = [sys.executable, "-m", "onnxsmith", "serve", link, "--port=0", "--json", *flags]
        with running(command, stdout=PIPE) as process:
            ready = json.loads(b"".join(takewhile(b"}\n".__ne__, process.stdout)) + b"}")
            yield Server(process, {"grpc": ready["grpc"], "http": ready["http"].partition("//")[2]})


@dataclass(frozen=True)
class MLServerSetup:
    workers: int
    threads: int | None
    in_a_thread: bool = False
    batch: int = 0
    wait: float = 0

    def __str__(self):
        place = "a thread" if self.in_a_thread else f"{self.workers} workers"
        batches = f"batches of {self.batch} within {self.wait * 1e3:g} ms" if self.batch else None
        return f"{place}, threads {self.threads or usable_cores()}, {batches or 'no batches'}"


@contextmanager
def mlserver(graph, setup):
    with ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        http_port, grpc_port = (each.getsockname()[1] for each in ports)
    extra = {"threads": setup.threads or usable_cores(), "in_a_thread": setup.in_a_thread}
    files = {
        "settings.json": {
            "host": "127.0.0.1",
            "http_port": http_port,
            "grpc_port": grpc_port,
            "debug": False,  # which logs every request
            "metrics_endpoint": None,
            "parallel_workers": setup.workers,
        },
        "model-settings.json": {
            "name": MODEL,
            "implementation": "mlserver_runtime.GraphModel",
            "max_batch_size": setup.batch,
            "max_batch_time": setup.wait,
            "parameters": {"uri": str(graph), "extra": extra},
        },
    }
    no_telemetry = {"OTEL_SDK_DISABLED": "true", "ORT_DISABLE_TELEMETRY": "1"}
    environment = os.environ | no_telemetry | {"PYTHONPATH": str(ROOT / "benchmarks")}
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_text(json.dumps(content))
        log, command = Path(folder, "log"), [MLSERVER, "start", "."]
        with (
            log.open("w") as output,
            running(command, cwd=folder, env=environment, stdout=output, stderr=output) as process,
        ):
            while not is_ready(address := f"127.0.0.1:{grpc_port}"):
                if process.poll() is not None:
                    raise RuntimeError(f"MLServer has not started with {setup}:\n{log.read_text()}")
                time.sleep(0.2)
            yield Server(process, {"grpc": address})


def is_ready(address):
    with (
        suppress(InferenceServerException),
        tritonclient.grpc.InferenceServerClient(address) as client,
    ):
        return client.is_model_ready(MODEL)
    return False


def as_inputs(feed, protocol):
    inputs = []
    for name, array in feed.items():
        tensor = CLIENTS[protocol].InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
        tensor.set_data_from_numpy(array)
        inputs.append(tensor)
    return inputs


async def closed_loop(server, protocol, feeds, clients, seconds):
    """Each client sends its next request once it has an answer. Their rate, and the latencies."""
    requests, latencies = cycle([as_inputs(feed, protocol) for feed in feeds]), []

    async def work():
        async with server.client(protocol) as client:
            while (sent := time.perf_counter()) < started + seconds:
                await client.infer(MODEL, next(requests))
                latencies.append(time.perf_counter() - sent)

    started = time.perf_counter()
    await asyncio.gather(*(work() for _ in range(clients)))
    return len(latencies) / (time.perf_counter() - started), latencies


@asynccontextmanager
async def sender(server, protocol, feeds):
    """Yields a call that sends the next feed, and says what came of it.

    Over gRPC the messages are made beforehand: tritonclient cannot make them fast enough.
    """
    if protocol == "http":
        requests = cycle([as_inputs(feed, protocol) for feed in feeds])
        client = server.client(protocol)
        call = partial(client.infer, MODEL)
    else:
        requests = cycle(list(map(as_message, feeds)))
        client = grpc.aio.insecure_channel(server.addresses[protocol])
        call = client.unary_unary("/inference.GRPCInferenceService/ModelInfer")

    async def send():
        try:
            await call(next(requests))
        except InferenceServerException as error:
            return "refused" if error.status() == "503" else error.status()
        except grpc.RpcError as error:
            return "refused" if error.code().name == "UNAVAILABLE" else error.code().name
        return "answered"

    async with client:
        yield send


def as_message(feed):
    request = tritonclient.grpc.service_pb2.ModelInferRequest(model_name=MODEL)
    for name, array in feed.items():
        request.inputs.add(name=name, shape=array.shape, datatype=np_to_triton_dtype(array.dtype))
        request.raw_input_contents.append(array.tobytes())
    return request.SerializeToString()
