"""Overload, deadlines, crashes, draining, and who may call."""

import asyncio
import math
import signal
import socket
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import httpx2
import numpy as np
import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from onnxsmith.bundle.batching import Batching
from onnxsmith.bundle.loading import usual_chain
from onnxsmith.serve.scheduler import Scheduler
from onnxsmith.serve.worker.running import Done, Running
from onnxsmith.serve.worker.sessions import Sessions

import toys
from serving import TIMEOUT, bundle, constant_load, scaler, serving, until


@pytest.fixture
def model(tmp_path):
    return toys.save(scaler(2), tmp_path / "m.onnx")


def over_grpc(client, **options):
    tensor = tritonclient.grpc.InferInput("x", [1, 2], "FP32")
    tensor.set_data_from_numpy(np.ones((1, 2), np.float32))
    return client.infer("m", [tensor], **options).as_numpy("y").tolist()


def test_deadlines_a_full_queue_and_draining(tmp_path, model):
    with (
        serving(tmp_path, model, "--max-queue=4", "--streams=1", "--drain-delay=1s") as server,
        tritonclient.grpc.InferenceServerClient(server.grpc) as client,
        ThreadPoolExecutor(4) as pool,
    ):
        with server.frozen("m"):
            assert server.infer("m", headers={"x-timeout-ms": "50"}).status_code == 504
            with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
                over_grpc(client, timeout=50_000)
            waiting = [pool.submit(server.infer, "m") for _ in range(3)]
            over_stream = pool.submit(over_grpc, client)
            until(lambda: server.version("m")["waiting"] == 4)
            refusal = server.infer("m")
            assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
            with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*overloaded"):
                over_grpc(client)
            failures = server.metric("nv_inference_request_failure", reason="REJECTED")
            assert failures == 4

            server.process.send_signal(signal.SIGTERM)
            until(lambda: "Draining" in server.log)
            until(lambda: not is_listening(server))
        assert [each.result().status_code for each in waiting] == [200] * 3
        assert over_stream.result() == [[2, 2]]
        assert server.process.wait(TIMEOUT) == 0


def is_listening(server):
    try:
        assert server.http.get("/v2/health/ready").status_code == 400
    except httpx2.TransportError:
        return False
    return True


def test_a_crash_loses_no_request_and_no_worker_outlives_the_server(tmp_path, model):
    with pytest.raises(AssertionError, match="exit status -9"), serving(tmp_path, model) as server:
        with constant_load(lambda: server.infer("m").status_code) as results:
            until(lambda: len(results) > 20)
            server.worker("m").send_signal(signal.SIGSEGV)
            until(
                lambda: server.version("m")["crashes"] and server.version("m")["state"] == "ready"
            )
        worker = server.worker("m")
        server.process.kill()
    assert set(results) == {200}
    until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


def test_a_request_that_crashes_the_engine_fails_alone(tmp_path):
    divider = toys.model(
        """g (float[n, 2] x) => (float[n, 2] y) {
            is_fatal = Equal(x, fatal)
            divisors = Where(is_fatal, minus_one, one)
            wholes = Div(least, divisors)
            floats = Cast<to=1>(wholes)
            y = Max(x, floats)
        }""",
        fatal=666.0,
        minus_one=-1,
        one=1,
        least=np.full((1, 2), -(2**63)),  # whose negative the CPU traps on
    )
    path, values = toys.save(divider, tmp_path / "m.onnx"), [1, 2, 3, 666, 5, 6]
    with (
        serving(tmp_path, path, "--timeout=90s", "--streams=1") as server,
        ThreadPoolExecutor(len(values)) as pool,
    ):
        with server.frozen("m"):
            sent = [pool.submit(server.infer, "m", value) for value in values]
            until(lambda: server.version("m")["waiting"] == len(values) - 2)
        assert [each.result().status_code for each in sent] == [200, 200, 200, 500, 200, 200]
        assert "SIGFPE" in sent[3].result().json()["error"]
        assert server.infer("m").status_code == 200


@pytest.mark.full
def test_an_engine_that_hangs_is_replaced(tmp_path, model):
    with serving(tmp_path, model, "--timeout=1s") as server, server.frozen("m"):
        assert server.infer("m").status_code == 504
        until(lambda: server.infer("m").status_code == 200)
        assert "hung" in until(lambda: server.alerts().get("crash"))["message"]


@pytest.mark.parametrize(
    ("body", "why_not"),
    [
        ("y = Relu(x)", None),
        ("y = Softmax<axis=0>(x)", "depends on its batch mates"),
        ("most = ReduceMax<axes=[0]>(x) y = Div(x, most)", "depends on its batch mates"),
        ("y = ReduceSum(x)", "row by row"),
        ("y = Transpose(x)", "row by row"),
    ],
)
def test_only_a_model_that_keeps_rows_apart_gets_batches(tmp_path, body, why_not):
    built = toys.model(f"g (float[n, 4] x) => (float[a, b] y) {{ {body} }}")
    batching = Running(toys.save(built, tmp_path / "m.onnx"), None, None, 32).description.batching
    assert batching.max_rows > 1 if why_not is None else why_not in batching.why_not


def test_streams_reach_every_variant(tmp_path):
    chain = usual_chain(bundle(tmp_path / "b", scaler(2), scaler(3)), print, streams=2)
    assert [stage.recipe.streams for stage in chain.stages] == [2, 2]


@pytest.mark.parametrize(
    ("cores", "streams", "concurrency", "threads"),
    [
        (1, None, 1, 1),
        (2, None, 2, 1),
        (6, None, 3, 2),
        (32, None, 4, 8),
        (8, 1, 1, 8),
        (8, 2, 2, 4),
    ],
)
def test_many_requests_share_out_the_cores(
    tmp_path, monkeypatch, cores, streams, concurrency, threads
):
    for module in ("engines.recipe", "serve.worker.sessions"):
        monkeypatch.setattr(f"onnxsmith.{module}.usable_cores", lambda: cores)
    sessions = Sessions(bundle(tmp_path / "b", scaler(2)), print, streams)
    sessions.prepare_for_load([])
    assert (sessions.concurrency, sessions.busy_concurrency) == (streams or 1, concurrency)
    with sessions.take(is_busy=True) as shared, sessions.take(is_busy=False) as alone:
        assert alone is sessions.own
        assert shared._stages[0].recipe.threads_a_call == threads
        assert shared.run(None, {"x": np.ones((1, 2), np.float32)})[0].tolist() == [[2, 2]]


def test_only_more_requests_than_can_run_count_as_load():
    async def send(count):
        scheduler, calls = Scheduler(9, print), []
        process = SimpleNamespace(send=lambda call, _: calls.append(call))
        concurrency = SimpleNamespace(
            for_feed=lambda _: SimpleNamespace(batching=Batching()),
            concurrency=1,
            busy_concurrency=3,
            seconds=0,
        )
        scheduler.attach(process, concurrency)
        jobs = [scheduler.run({}, time.monotonic() + 0.05, True) for _ in range(count)]
        await asyncio.gather(*jobs, return_exceptions=True)
        return [is_busy for *_, is_busy in calls]

    assert asyncio.run(send(3)) == [False, False]
    assert asyncio.run(send(6)) == [False, False, True, True]


def test_load_outlasts_a_short_queue_but_not_a_pause(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("onnxsmith.serve.scheduler.time", clock)

    async def send_waves(*waves):
        scheduler, is_busy, loop = Scheduler(9, lambda _: None), [], asyncio.get_running_loop()

        def answer(call, on_reply):
            is_busy.append(call[-1])
            loop.call_soon(on_reply, Done([[]], [False], 0, 0, 1, None))

        concurrency = SimpleNamespace(
            for_feed=lambda _: SimpleNamespace(batching=Batching()),
            concurrency=1,
            busy_concurrency=2,
            seconds=0,
        )
        scheduler.attach(SimpleNamespace(send=answer), concurrency)
        for clock.now, count in waves:
            await asyncio.gather(*(scheduler.run({}, math.inf, True) for _ in range(count)))
        return is_busy[-1]

    assert asyncio.run(send_waves((0, 4), (0.005, 1)))
    assert not asyncio.run(send_waves((0, 4), (0.1, 1)))


def test_a_token_guards_all_but_the_health_checks(tmp_path, model):
    (tmp_path / "token").write_text("s3cret\r\n", encoding="utf-8-sig")
    right, wrong = ({"authorization": f"Bearer {each}"} for each in ("s3cret", "s3cre"))
    with (
        serving(tmp_path, model, "--token-file", tmp_path / "token") as server,
        tritonclient.grpc.InferenceServerClient(server.grpc) as client,
    ):
        for path in ("/", "/metrics", "/v1/status", "/v2/models/m", "/v2/models/absent"):
            assert server.http.get(path).status_code == 401
        assert server.infer("m", headers=wrong).status_code == 401
        assert server.infer("m", headers=right).status_code == 200
        assert server.http.get("/", auth=("anyone", "s3cret")).status_code == 200
        assert server.http.get("/v2/health/ready").status_code == 200 and client.is_server_ready()
        for headers in (None, wrong):
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                over_grpc(client, headers=headers)
        assert over_grpc(client, headers=right) == [[2, 2]]
        assert "s3cret" not in server.log


def test_tls_on_both_ports_with_client_certificates(tmp_path, model):
    key, certificate = str(tmp_path / "key.pem"), str(tmp_path / "certificate.pem")
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    known, anonymous = (ssl.create_default_context(cafile=certificate) for _ in range(2))
    known.load_cert_chain(certificate, key)
    flags = ("--tls-cert", certificate, "--tls-key", key, "--tls-client-ca", certificate)
    with serving(tmp_path, model, *flags, verify=known) as server:
        assert server.url.startswith("https") and server.infer("m").status_code == 200
        with pytest.raises(httpx2.TransportError):
            httpx2.get(f"{server.url}/v2", verify=anonymous, trust_env=False)
        connect = tritonclient.grpc.InferenceServerClient
        trusting = {"ssl": True, "root_certificates": certificate}
        own = {"private_key": key, "certificate_chain": certificate}
        with connect(server.grpc, **trusting, **own) as client:
            assert over_grpc(client) == [[2, 2]]
        for options in ({}, trusting):
            with connect(server.grpc, **options) as client, pytest.raises(InferenceServerException):
                over_grpc(client)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "0.0.0.0"], "ONNXSMITH_TOKEN"),
        (["--host", ""], "ONNXSMITH_TOKEN"),
        (["--host", "localhost.example"], "ONNXSMITH_TOKEN"),
        (["--token-file", "m.onnx"], "one token"),
        (["--token-file", "absent"], "absent"),
        (["--tls-cert", "m.onnx"], "both"),
        (["--tls-cert", "m.onnx", "--tls-key", "m.onnx"], "PEM"),
        (["--port", "70000"], "65535"),
        (["--max-body", "lots"], "--max-body"),
        (["--fallback", "m=absent"], "two of the models"),
        (["--alert", "heat=1"], "latency"),
        (["--webhook", "file:///tmp/x"], "http"),
        (["m.onnx"], "Rename"),
    ],
)
def test_a_bad_flag_is_refused_before_anything_listens(cli, model, flags, message):
    assert message in cli("serve", model, *flags, status=2).err


def test_a_bundle_that_cannot_load_ends_the_server(cli, tmp_path):
    (tmp_path / "m.onnx").write_text("no model")
    assert "'m' cannot be served" in cli("serve", "m.onnx", "--port=0", status=2).err


def test_a_connection_that_stalls_is_closed(tmp_path, model):
    head = b"POST /v2/models/m/infer HTTP/1.1\r\nHost: localhost\r\n"
    whole = b"GET /v2/health/live HTTP/1.1\r\nHost: localhost\r\n\r\n"
    starts = [b"", head, head + b"Content-Length: 100\r\n\r\nabc", whole + head, whole]
    with serving(tmp_path, model, "--timeout=2s") as server, ExitStack() as stack:
        addresses = [*[server.address] * len(starts), server.grpc]
        clients = [
            stack.enter_context(socket.create_connection(each.split(":"), timeout=40))
            for each in addresses
        ]
        for client, start in zip(clients, starts, strict=False):
            client.sendall(start)
        clients[-2].recv(9999)
        clients[-2].sendall(b"\r\n")  # which begins no request, and yet is not idleness
        assert server.infer("m").status_code == 200
        for client in clients:
            with suppress(ConnectionResetError):
                while client.recv(9999):
                    pass
        assert server.infer("m").status_code == 200
