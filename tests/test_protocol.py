"""The real tritonclient, and plain HTTP, against one real server."""

import base64
import gzip
import json
import queue
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from onnxsmith.serve.protocol.tensors import Declared

import toys
from serving import STORED, request_for, scaler, serving, until

TYPES = {
    "BOOL": "bool",
    **{f"{u}INT{n}": f"{u.lower()}int{n}" for u in ("", "U") for n in (8, 16, 32, 64)},
    "FP16": "float16",
    "FP32": "float",
    "FP64": "double",
    "BYTES": "string",
}
TRANSPORTS = ("json", "binary", "grpc")


def echo():
    inputs = ", ".join(f"{kind}[n, m] in_{name}" for name, kind in TYPES.items())
    outputs = inputs.replace(" in_", " out_")
    nodes = "\n".join(f"out_{name} = Identity(in_{name})" for name in TYPES)
    return toys.model(f"g ({inputs}) => ({outputs}) {{ {nodes} }}")


def extremes(datatype):
    dtype = np.dtype(triton_to_np_dtype(datatype))
    if datatype == "BYTES":
        values = [text.encode() for text in ("", "café", "日本語", 'a"\n\\', "NaN", "😀")]
    elif datatype == "BOOL":
        values = [True, False, False, True, True, False]
    elif dtype.kind == "f":
        limits = np.finfo(dtype)
        values = [limits.min, limits.max, limits.smallest_subnormal, 0.1, -1 / 3, 0]
    else:
        limits = np.iinfo(dtype)
        values = [limits.min, limits.max, limits.max - 1, 0, 1, 2]
    return np.array(values, dtype).reshape(2, 3)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("protocol")
    models = [toys.save(echo(), folder / "echo.onnx"), toys.save(scaler(2), folder / "twice.onnx")]
    models += [shutil.copytree(STORED / name, folder / name) for name in ("text", "boxes")]
    flags = "--max-body=1MB", "--replay=0%", "--streams=1", "--fallback=text=boxes"
    with serving(folder, *models, *flags) as running:
        yield running


@pytest.fixture(params=TRANSPORTS)
def triton(request, server):
    module = tritonclient.grpc if request.param == "grpc" else tritonclient.http
    options = {} if request.param == "grpc" else {"binary_data": request.param == "binary"}

    def infer(model, feed, outputs=(), **further):
        inputs = [module.InferInput(name, a.shape, kind) for name, (kind, a) in feed.items()]
        for tensor, (_, array) in zip(inputs, feed.values(), strict=True):
            tensor.set_data_from_numpy(array, **options)
        wanted = [module.InferRequestedOutput(name, **options) for name in outputs]
        return client.infer(model, inputs, outputs=wanted or None, **further)

    address = server.grpc if request.param == "grpc" else server.address
    with module.InferenceServerClient(address) as client:
        client.ask, client.transport = infer, request.param
        client.as_json = {"as_json": True} if request.param == "grpc" else {}
        yield client


def test_every_data_type_comes_back_as_it_went(triton):
    feed = {f"in_{name}": (name, extremes(name)) for name in TYPES}
    result = triton.ask("echo", feed, [f"out_{name}" for name in TYPES])
    for name in TYPES:
        found, sent = result.as_numpy(f"out_{name}"), extremes(name)
        if name == "BYTES" and triton.transport == "json":
            found = np.vectorize(str.encode, otypes=[object])(found)
        assert found.dtype == sent.dtype
        np.testing.assert_array_equal(found, sent)


def test_tensors_may_be_empty_or_not_finite(triton):
    feed = {f"in_{name}": (name, extremes(name)[:0]) for name in TYPES}
    feed["in_FP32"] = ("FP32", odd := np.array([[np.nan, np.inf, -np.inf]], np.float32))
    result = triton.ask("echo", feed, ["out_FP32", "out_INT8"])
    np.testing.assert_array_equal(result.as_numpy("out_FP32"), odd)
    assert result.as_numpy("out_INT8").shape == (0, 3)
    assert result.as_numpy("out_BOOL") is None


@pytest.mark.parametrize("triton", ["binary", "grpc"], indirect=True)
def test_bf16_feeds_a_float_input(triton):
    result = triton.ask("twice", {"x": ("BF16", np.array([[1.5, -20]], np.float32))})
    assert result.as_numpy("y").tolist() == [[3, -40]]


def test_the_other_calls(triton):
    as_json = triton.as_json
    assert triton.is_server_live() and triton.is_server_ready()
    assert triton.is_model_ready("twice") and triton.is_model_ready("twice", "1")
    assert not triton.is_model_ready("absent") and not triton.is_model_ready("twice", "2")
    assert "binary_tensor_data" in triton.get_server_metadata(**as_json)["extensions"]
    [port] = triton.get_model_metadata("twice", **as_json)["inputs"]
    assert (port["name"], port["datatype"], list(map(int, port["shape"]))) == ("x", "FP32", [-1, 2])
    config = triton.get_model_config("echo", **as_json)
    types = [port["data_type"] for port in config.get("config", config)["input"]]
    assert types == [f"TYPE_{name}".replace("BYTES", "STRING") for name in TYPES]
    index = triton.get_model_repository_index(**as_json)
    names = {each["name"] for each in (index["models"] if as_json else index)}
    assert names == {"echo", "twice", "text", "boxes"}
    assert len(triton.get_inference_statistics(**as_json)["model_stats"]) == 4
    for change in (triton.load_model, triton.unload_model):
        with pytest.raises(InferenceServerException, match="onnxsmith registry"):
            change("twice")


def test_an_answer_names_its_request_and_is_counted(triton):
    def rows():
        [figures] = triton.get_inference_statistics("twice", **triton.as_json)["model_stats"]
        return int(figures.get("inference_count", 0))

    before, feed = rows(), {"x": ("FP32", np.ones((3, 2), np.float32))}
    result = triton.ask("twice", feed, request_id="é 7", model_version="1")
    answer = result.get_response(**triton.as_json)
    assert (answer["id"], answer["model_name"], answer["model_version"]) == ("é 7", "twice", "1")
    assert rows() == before + 3


@pytest.mark.parametrize(
    ("model", "feed", "message"),
    [
        ("absent", {"x": ("FP32", np.ones((1, 2), np.float32))}, "No model 'absent'"),
        ("twice", {"x": ("INT64", np.ones((1, 2), np.int64))}, "was given int64"),
        ("twice", {"x": ("FP32", np.ones((1, 3), np.float32))}, "shape 1x3"),
        ("twice", {"z": ("FP32", np.ones((1, 2), np.float32))}, "'[xz]'"),
        ("twice", {"x": ("FP32", np.full((1, 2), 5000, np.float32))}, "cannot run this feed"),
    ],
)
def test_a_bad_request_gets_its_cause_and_is_no_error_of_the_model(
    server, triton, model, feed, message
):
    with pytest.raises(InferenceServerException, match=message) as caught:
        triton.ask(model, feed)
    assert caught.value.status().endswith(("400", "404", "INVALID_ARGUMENT", "NOT_FOUND"))
    assert server.metric("onnxsmith_errors_total", model="twice") == 0


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_a_request_may_be_compressed(triton, algorithm):
    option = "compression" if triton.transport == "grpc" else "request_compression"
    feed = {"x": ("FP32", np.ones((500, 2), np.float32))}
    assert (
        triton.ask("twice", feed, **{f"{option}_algorithm": algorithm}).as_numpy("y") == 2
    ).all()


@pytest.mark.parametrize("triton", ["grpc"], indirect=True)
def test_a_stream_outlives_a_bad_request(triton):
    replies = queue.Queue()
    triton.start_stream(lambda result, error: replies.put(error or result.as_numpy("y").tolist()))
    for value in (1, 5000, 3):
        tensor = tritonclient.grpc.InferInput("x", [1, 2], "FP32")
        tensor.set_data_from_numpy(np.full((1, 2), value, np.float32))
        triton.async_stream_infer("twice", [tensor])
    first, second, third = (replies.get(timeout=60) for _ in range(3))
    assert (first, third) == ([[2, 2]], [[6, 6]]) and "cannot run" in str(second)


def test_grpc_takes_typed_contents_and_refuses_what_is_too_large(server):
    request = service_pb2.ModelInferRequest(model_name="twice")
    request.inputs.add(name="x", datatype="FP32", shape=[1, 2]).contents.fp32_contents[:] = [1, 4]
    with grpc.insecure_channel(server.grpc) as channel:
        infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        assert np.frombuffer(infer(request).raw_output_contents[0], "f").tolist() == [2, 8]
        request.raw_input_contents.append(bytes(50_000_000))
        for compression in (None, grpc.Compression.Gzip):
            with pytest.raises(grpc.RpcError) as caught:
                infer(request, compression=compression)
            assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_limits_hold_before_anything_is_allocated(server):
    path, huge = "/v2/models/twice/infer", request_for(1)
    huge["inputs"][0]["shape"] = [2**40, 2]
    assert server.http.post(path, json=huge).status_code == 413
    bomb = {"content": gzip.compress(bytes(50_000_000)), "headers": {"content-encoding": "gzip"}}
    assert "--max-body" in server.http.post(path, **bomb).json()["error"]
    assert server.http.post(path, content=iter([bytes(600_000)] * 2)).status_code == 413
    host, port = server.address.split(":")
    with socket.create_connection((host, port), timeout=60) as connection:  # and never a body
        head = f"POST {path} HTTP/1.1\r\nHost: {host}\r\nContent-Length: {2**40}\r\n\r\n"
        connection.sendall(head.encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_every_refusal_has_the_protocols_form(server):
    refusals = {
        400: server.http.post("/v2/models/twice/infer", content=b"{"),
        403: server.http.get("/v1/status", headers={"host": "pages.example"}),
        404: server.http.get("/v2/models/..%2F..%2Fetc"),
        405: server.http.get("/v2/models/twice/infer"),
    }
    for status, response in refusals.items():
        assert (response.status_code, list(response.json())) == (status, ["error"])
    assert server.infer("twice", headers={"sec-fetch-site": "cross-site"}).status_code == 403


def test_a_fallback_that_can_never_answer_is_an_alert(server):
    assert "lacks the input" in until(lambda: server.alerts().get("unfit"))["message"]


def test_json_spells_what_is_not_finite():
    found = Declared("x", "FP16", [4], 1000).from_values([1, "NaN", "Infinity", "-Infinity"])
    np.testing.assert_equal(found, [1, np.nan, np.inf, -np.inf])


def test_waiting_requests_share_a_call_and_a_bad_one_fails_alone(server):
    def calls_for(values):
        before = server.metric("nv_inference_exec_count", model="twice")
        with ThreadPoolExecutor(len(values)) as pool:
            with server.frozen("twice"):
                sent = [pool.submit(server.infer, "twice", value) for value in values]
                until(lambda: server.version("twice")["waiting"] == len(values) - 2)
            for value, response in zip(values, (each.result() for each in sent), strict=True):
                if value < 1000:
                    assert response.json()["outputs"][0]["data"] == [2 * value, 2]
                else:
                    assert response.status_code == 400
        return server.metric("nv_inference_exec_count", model="twice") - before

    assert calls_for(range(10)) < 6
    calls_for([*range(8), 5000, 9])


def embeddings(response):
    return np.array([each["embedding"] for each in response.json()["answers"]])


def test_texts_get_the_vectors_that_run_gives_however_they_are_batched(server, cli):
    texts = [" ".join(toys.WORDS[start : 2 * start]) for start in range(1, 13)]
    out, _ = cli("run", STORED / "text", *texts, "--json")
    expected = np.array([each["embedding"] for each in json.loads(out)["answers"]])
    assert "padded" in server.version("text")["batching"]
    response = server.http.post("/v1/models/text:predict", json={"texts": texts})
    np.testing.assert_allclose(embeddings(response), expected, atol=1e-4)
    assert response.headers["x-model-version"] == response.json()["model_version"] == "1"
    for saved in (texts[3].encode(), f"{texts[3]}\r\n".encode("utf-8-sig")):
        response = server.http.post("/v1/models/text:predict", content=saved)
        np.testing.assert_allclose(embeddings(response), expected[3:4], atol=1e-4)


def test_an_image_gets_its_boxes(server):
    image, path = (STORED / "scene.png").read_bytes(), "/v1/models/boxes:predict"
    for sent in ({"content": image}, {"json": {"image": base64.b64encode(image).decode()}}):
        [answer] = server.http.post(path, **sent).json()["answers"]
        [found] = answer["detections"]
        assert (found["label"], found["box"]) == ("blue", pytest.approx([6, 0, 30, 24], abs=2))
    [answer] = server.http.post(f"{path}?min_score=0", content=image).json()["answers"]
    assert len(answer["detections"]) > 1


@pytest.mark.parametrize(
    ("model", "body", "message"),
    [
        ("boxes", b"no image", "not a readable image"),
        ("boxes", (STORED / "scene.png").read_bytes()[:70], "not a readable image"),
        ("boxes", b'{"text": "w1"}', "takes images"),
        ("boxes", b'{"image": "/etc/passwd"}', "base64"),
        ("text", "w1".encode("utf-16"), "UTF-8"),
        ("text", b"", "empty"),
        ("text", b'{"txt": "w1"}', "unknown field"),
        ("text", b'{"texts": [["w1", "w2"]]}', "no pairs"),
        ("twice", b"w1", "no preprocessing"),
    ],
)
def test_what_cannot_be_predicted_says_why(server, model, body, message):
    response = server.http.post(f"/v1/models/{model}:predict", content=body)
    assert response.status_code == 400 and message in response.json()["error"]
