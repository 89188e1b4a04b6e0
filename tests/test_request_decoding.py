"""Whatever bytes come, the decoders give a feed or a `RequestError`, and in little memory."""

import json
import random
import tracemalloc

import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from onnxsmith.serve.failures import RequestError, TooLargeError
from onnxsmith.serve.protocol import predictions, rest, rpc
from onnxsmith.serve.protocol.inference import Answer, Origin
from onnxsmith.serve.protocol.tensors import DATATYPES, DTYPES, to_raw, to_values

MAX_BODY = 100_000
ODD = [
    *(None, True, 0, -1, 1, 2, 255, 256, 2**31, 2**63, -(2**63) - 1, 2**64, 10**400, 1.5, 1e39),
    *(float("nan"), float("inf"), "", "1", "\ud800", "\0", "FP32", "BF16", "BYTES", "BOOL"),
    *([], [[]], [0], [-1], [2**62, 2**62], [0, 2**62], [1] * 70, [[1], 2], ["a", "b"], {}),
    *({"binary_data_size": size} for size in (0, 8, -1, 2**70, "8", True, 1.0)),
    *({"timeout": each} for each in (-1, "soon", 10**400, float("nan"))),
    {"routing_key": [1]},
    {"routing_key": "\ud800"},
]


def random_feed(rng):
    feed = {}
    for number in range(rng.randint(1, 3)):
        dtype = rng.choice(list(DTYPES.values()))
        shape = [rng.choice([0, 1, 2, 2, 3]) for _ in range(rng.randint(0, 3))]
        values = np.random.default_rng(rng.getrandbits(32)).integers(0, 100, shape)
        as_texts = np.array([f"é{each}" for each in values.flat], object).reshape(shape)
        feed[f"x{number}"] = as_texts if dtype.kind == "O" else values.astype(dtype)
    return feed


def as_rest(feed, rng):
    inputs, blobs = [], b""
    for name, array in feed.items():
        inputs.append({"name": name, "datatype": DATATYPES[array.dtype], "shape": [*array.shape]})
        if rng.random() < 0.5:
            blobs += (raw := to_raw(array))
            inputs[-1]["parameters"] = {"binary_data_size": len(raw)}
        else:
            inputs[-1]["data"] = array.tolist() if rng.random() < 0.5 else to_values(array)
    outputs = [{"name": "y", "parameters": {"binary_data": True}}]
    return {"id": "7", "inputs": inputs, "outputs": outputs, "parameters": {"timeout": 9}}, blobs


def read_rest(text, blobs):
    inference, wanted = rest.read_inference(text + blobs, b"%d" % len(text), MAX_BODY)
    rest.write_answer(Answer(Origin("m", "1", {}), inference.feed), inference.id, wanted)
    return inference


def as_rpc(feed):
    request = service_pb2.ModelInferRequest(model_name="m", id="7")
    request.parameters["timeout"].int64_param = 9
    for name, array in feed.items():
        request.inputs.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
        request.raw_input_contents.append(to_raw(array))
    return request.SerializeToString()


def read_rpc(message):
    inference = rpc.read_inference(rpc.parse_inference(message, MAX_BODY), MAX_BODY)
    rpc.write_answer(Answer(Origin("m", "1", {}), inference.feed), inference.id)
    return inference


def with_an_odd_value(document, rng):
    if not document or not isinstance(document, dict | list) or rng.random() < 0.15:
        return rng.choice(ODD)
    key = rng.choice(list(document) if isinstance(document, dict) else range(len(document)))
    changed = document.copy()
    changed[key] = with_an_odd_value(document[key], rng)
    if rng.random() < 0.05:
        del changed[key]
    return changed


def damaged(content, rng):
    for _ in range(rng.randint(1, 3)):
        at = rng.randint(0, len(content))
        new = rng.choice([rng.randbytes(1), rng.randbytes(1), b"\xff" * 9, content[at:][:9], b""])
        content = content[:at] + new + content[at + rng.choice([0, 1, 1, 4, 1000]) :]
    return content


def test_a_feed_survives_every_way_of_sending_it():
    rng = random.Random(0)
    for _ in range(300):
        document, blobs = as_rest(feed := random_feed(rng), rng)
        for inference in (read_rest(json.dumps(document).encode(), blobs), read_rpc(as_rpc(feed))):
            assert (inference.id, inference.timeout) == ("7", 9e-6)
            for name, array in feed.items():
                np.testing.assert_array_equal(inference.feed[name], array, strict=True)


def odd_json(rng):
    document, blobs = as_rest(random_feed(rng), rng)
    return read_rest(json.dumps(with_an_odd_value(document, rng)).encode(), blobs)


def damaged_json(rng):
    document, blobs = as_rest(random_feed(rng), rng)
    text = json.dumps(document).encode()
    if rng.random() < 0.5:
        return read_rest(text, damaged(blobs, rng))
    return read_rest(damaged(text, rng), blobs)


def damaged_protobuf(rng):
    return read_rpc(damaged(as_rpc(random_feed(rng)), rng))


def own_routes(rng):
    texts, feedback = {"texts": ["a", ["b", "c"]]}, {"version": 1, "outcome": 0.5}
    document = rng.choice([texts, {"text": "a"}, {"image": "YWJj"}, feedback])
    body = json.dumps(with_an_odd_value(document, rng)).encode()
    body = damaged(body, rng) if rng.random() < 0.3 else body
    if document is feedback:
        assert 0 <= predictions.read_feedback(body, MAX_BODY)[1] <= 1
    else:
        _, texts = predictions.read_prediction(body, b"", rng.random() < 0.5, MAX_BODY)
        assert all(text.encode() for each in texts for text in each)


@pytest.mark.parametrize("decode", [odd_json, damaged_json, damaged_protobuf, own_routes])
def test_fuzzing(decode):
    rng, taken, refused = random.Random(0), 0, 0
    tracemalloc.start()
    try:
        for _ in range(2500):
            try:
                if inference := decode(rng):
                    assert (inference.timeout or 1) > 0 and inference.routing_key != b""
                taken += 1
            except RequestError as error:
                assert 0 < len(str(error).encode()) < 1000
                refused += 1
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()
    assert min(taken, refused) > 50


@pytest.mark.parametrize(
    ("datatype", "data"),
    [("UINT8", 256), ("UINT64", -1), ("INT32", 1.5), ("FP16", 1e6), ("BOOL", 2), ("FP32", "1")],
)
def test_a_value_is_never_bent_to_fit(datatype, data):
    document = {"inputs": [{"name": "x", "datatype": datatype, "shape": [1], "data": [data]}]}
    with pytest.raises(RequestError, match=f"no {datatype}"):
        read_rest(json.dumps(document).encode(), b"")


def test_json_that_would_swell_is_refused():
    with pytest.raises(TooLargeError):
        read_rest(b'{"inputs": [' + b"[]," * 30_000, b"")
    with pytest.raises(RequestError):
        read_rest(b"[" * 5000, b"")
