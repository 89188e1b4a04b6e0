"""Language models behind the server, with the real `openai` client."""

import asyncio
import json
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import openai
import pytest

from onnxsmith.registry.registry import Registry
from onnxsmith.serve.attempt import Attempt
from onnxsmith.serve.front.routes import application
from onnxsmith.serve.service import Service
from onnxsmith.serve.settings import Settings
from onnxsmith.serve.worker.process import Process

from serving import STORED, TIMEOUT, WHY, published, serving, until

BUNDLE = STORED / "language"  # a token is a byte, and its context holds 512
HELLO = [{"role": "user", "content": "Hello"}]
TOKENS = "onnxsmith_generated_tokens_total"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    with serving(folder, BUNDLE, STORED / "text", "--streams=2", "--max-queue=4") as server:
        yield server


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def chat(server, model="language", messages=HELLO, **options):
    return client_of(server).chat.completions.create(model=model, messages=messages, **options)


def events(response):
    assert response.headers["content-type"] == "text/event-stream"
    return [json.loads(line[6:]) for line in response.iter_lines() if line]


def test_the_openai_client_gets_the_same_reply_whole_and_streamed(server):
    options = {"max_completion_tokens": 30, "temperature": 1, "seed": 7}
    whole = chat(server, **options)
    [choice] = whole.choices
    assert (choice.finish_reason, whole.usage.completion_tokens) == ("length", 30)
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    *chunks, usage = chat(
        server, messages=parts, **options, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(each.choices[0].delta.content for each in chunks) == choice.message.content
    assert [each.choices[0].delta.role for each in chunks[:2]] == ["assistant", None]
    assert chunks[-1].choices[0].finish_reason == "length" and usage.usage == whole.usage
    [stopped] = chat(server, **options, stop=" ").choices
    assert stopped.message.content == choice.message.content.partition(" ")[0]
    assert [model.id for model in client_of(server).models.list()] == ["language", "text"]


def test_a_top_p_of_0_is_greedy_and_an_assistant_may_have_said_nothing(server):
    def reply(said, **options):
        messages = [{"role": "assistant", "content": said}, {"role": "user", "content": "Hello"}]
        create = client_of(server).chat.completions.create
        return create(model="language", messages=messages, max_tokens=8, **options).choices[0]

    assert reply(None, top_p=0, temperature=1.5) == reply("", temperature=0)


def test_tritons_routes_continue_a_text(server):
    body = {"id": "7", "text_input": "The", "max_tokens": 9, "parameters": {"stream": False}}
    whole = server.http.post("/v2/models/language/versions/1/generate", json=body).json()
    assert (whole["id"], whole["model_version"], len(whole["text_output"])) == ("7", "1", 9)
    with server.http.stream("POST", "/v2/models/language/generate_stream", json=body) as response:
        pieces = events(response)
    assert len(pieces) == 10 and pieces[-1]["parameters"] == {"finish_reason": "length"}
    assert "".join(each["text_output"] for each in pieces) == whole["text_output"]
    assert server.http.get("/v2/models/language").json()["inputs"][0]["name"] == "text_input"


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_the_context_is_a_clear_error(server, stream):
    before = server.metric("onnxsmith_errors_total", model="language")
    with pytest.raises(openai.BadRequestError, match="context holds 512 tokens") as caught:
        chat(server, messages=[{"role": "user", "content": "x" * 600}], stream=stream)
    assert caught.value.code == "context_length_exceeded"
    assert server.metric("onnxsmith_errors_total", model="language") == before


def test_what_cannot_be_done_is_refused_and_not_ignored(server):
    for options in ({"n": 2}, {"frequency_penalty": 1}, {"top_p": 2}, {"model": "text"}):
        with pytest.raises(openai.BadRequestError):
            chat(server, **options)
    with pytest.raises(openai.NotFoundError):
        chat(server, model="gpt")
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        client_of(server).responses.create(model="language", input="a")
    assert client_of(server).models.retrieve("language").id == "language"
    for route, body, cause in (
        ("/v2/models/language/generate", b'{"text_input": "a", "beams": 2}', "'beams'"),
        ("/v2/models/language/generate", b'{"text_input": "\\ud800NaN"}', "UTF-8"),
        ("/v2/models/language/generate_stream", b"[]", "text_input"),
        ("/v1/models/language:predict", b"a", "/generate"),
    ):
        response = server.http.post(route, content=body)
        assert response.status_code == 400 and cause in response.json()["error"]


@pytest.mark.parametrize("route", ["generate", "generate_stream"])
def test_a_client_that_hangs_up_stops_its_generation(server, route):
    def ask():
        host, port = server.address.split(":")
        connection = socket.create_connection((host, port))
        body = json.dumps({"text_input": "The", "max_tokens": 500})
        head = f"POST /v2/models/language/{route} HTTP/1.1\r\nHost: localhost\r\n"
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        return connection

    def waiting():
        return server.metric("nv_inference_pending_request_count", model="language")

    def refusals():
        return sum(each.value for each in server.samples() if "refusals" in each.name)

    before = server.metric(TOKENS)
    with server.frozen("language"):
        connections = [ask() for _ in range(6)]
        until(lambda: waiting() == 4)  # two have their turn
        with pytest.raises(openai.InternalServerError, match="overloaded"):
            chat(server)
        refused = refusals()
        for connection in connections:
            connection.close()
        until(lambda: refusals() == refused + 6)
    assert chat(server, max_tokens=5).usage.completion_tokens == 5
    assert server.metric(TOKENS) == before + 5


def test_a_crash_is_an_error_and_the_next_request_is_answered(server):
    with ThreadPoolExecutor(3) as threads, server.frozen("language") as worker:
        replies = [threads.submit(chat, server, max_tokens=3) for _ in range(3)]
        until(lambda: server.metric("nv_inference_pending_request_count", model="language"))
        worker.kill()
        until(lambda: not worker.is_running())
    assert sorted(type(each.exception()).__name__ for each in replies) == [
        *["InternalServerError"] * 2,
        "NoneType",
    ]


def test_it_is_published_shadowed_promoted_and_rolled_back(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("ONNXSMITH_REGISTRY", str(tmp_path / "registry"))
    registry = published(Registry(tmp_path / "registry"), "chat", BUNDLE)
    manifest = (other := tmp_path / "other") / "manifest.json"
    shutil.copytree(BUNDLE, other)
    manifest.write_text(manifest.read_text().replace('"created": "2', '"created": "1'))
    assert "ms a token" in cli("registry", "publish", "chat", other, "--max-latency=10s").out
    cli("registry", "publish", "chat", STORED / "text", status=1)

    def version():
        return chat(server, "chat", max_tokens=8, temperature=1).system_fingerprint

    def agreement():
        own = (each for each in server.samples() if each.name.startswith("onnxsmith_agreement"))
        return {each.name.rpartition("_")[2]: each.value for each in own}

    with serving(tmp_path) as server:
        cli("registry", "promote", "chat", "2", "--shadow")
        until(lambda: version() == "1" and agreement().get("count"))
        assert (found := agreement())["sum"] == found["count"]  # though the replies are sampled
        registry.promote("chat", 2, WHY)
        until(lambda: version() == "2")
        cli("registry", "rollback", "chat")
        until(lambda: version() == "1")


def test_the_servers_own_failure_has_openais_form_and_keeps_its_cause_to_the_log(caplog):
    scope = {"method": "POST", "path": "/v1/chat/completions", "headers": [], "query_string": b""}
    service, send = Service(Settings()), AsyncMock()
    asyncio.run(application(service, scope, AsyncMock(side_effect=KeyError("s3cret")), send))
    start, end = (call.args[0] for call in send.call_args_list)
    assert (start["status"], json.loads(end["body"])["error"]["type"]) == (500, "server_error")
    assert service.refusals == {500: 1} and "s3cret" in caplog.text and b"s3cret" not in end["body"]


def test_a_hung_worker_is_killed_though_its_caller_has_left():
    async def hang():
        process = await Process.spawn()
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01):
                await process.call(time.sleep, (600,), timeout=0.5)
        return await asyncio.wait_for(process.end(), TIMEOUT)

    assert "hung" in asyncio.run(hang())


@pytest.mark.parametrize(("has_begun", "failures"), [(True, 0), (False, 1)])
def test_a_client_that_leaves_a_long_reply_discredits_no_version(has_begun, failures):
    async def leave():
        async def put(*_):
            await asyncio.sleep(TIMEOUT)

        inference_request = SimpleNamespace(put=put, has_begun=has_begun, is_spent=False)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.1):
                await Attempt(version, None, None, None, 0.05).through([version], inference_request)

    version = Mock(scheduler=SimpleNamespace(call_seconds=0, queue_seconds=0))
    asyncio.run(leave())
    assert version.note_failure.call_count == failures
