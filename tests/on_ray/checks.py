"""What `test_ray.py` runs inside a network namespace. The last check takes a node away."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import openai
import psutil
import pytest
import tritonclient.grpc as triton

import onnxsmith
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.registry.records import Policy

import toys
from clusters import ADDRESS, two_nodes
from serving import STORED, WHY, constant_load, registry_of, scaler, serving, until

pytestmark = [pytest.mark.full, pytest.mark.cold]
TASK, REPLICA = "ray::_on_a_node", "ray::ServeReplica"


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with two_nodes(hidden=tmp_path_factory.getbasetemp()) as nodes:
        yield nodes


@pytest.fixture(autouse=True)
def hidden_scratch(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def verdicts(bundle):
    trials = read_manifest(bundle.path).trials
    return [(str(t.recipe), t.outcome, t.drop, t.tuning_drop, t.distance) for t in trials]


def test_a_wrong_token_is_refused(nodes, tmp_path):
    command = [sys.executable, "-m", "onnxsmith", "serve", STORED / "text", "--ray", ADDRESS]
    wrong = os.environ | {"RAY_AUTH_TOKEN": "0" * 64}
    del wrong["RAY_AUTH_MODE"]
    done = subprocess.run(command, env=wrong, capture_output=True, text=True)
    assert done.returncode == 2 and "RAY_AUTH_TOKEN" in done.stderr
    assert "Traceback" not in done.stderr


def test_the_search_reaches_the_local_verdicts_though_workers_are_killed(
    nodes, tmp_path, transcript
):
    """By size, which no noise can reorder. Every candidate is raced all the same."""
    model, data = toys.save(toys.classifier(), tmp_path / "m.onnx"), toys.classifier_data(200)
    options = {"objective": "size", "engines": "onnxruntime", "precisions": "int8"}
    options |= {"use_cache": False, "time_limit": "1h"}
    local = onnxsmith.optimize(model, data, output=tmp_path / "local", **options)

    def kill(choose):
        for task in (each for node in nodes for each in node.processes(TASK)):
            with suppress(psutil.Error):
                if task.children():  # in the middle of its trial
                    choose(task).kill()
                    return True
        return False

    def kill_one_of_each():
        assert is_trying.wait(300)
        until(lambda: kill(lambda rays: rays))
        until(lambda: kill(lambda rays: rays.children()[0]))

    is_trying = threading.Event()
    transcript.on_activity = lambda activity: activity.startswith("Trying") and is_trying.set()
    with ThreadPoolExecutor() as aside:
        killing = aside.submit(kill_one_of_each)
        working = [aside.submit(until, partial(node.processes, TASK)) for node in nodes]
        spread = onnxsmith.optimize(model, data, output=tmp_path / "ray", ray=ADDRESS, **options)
        killing.result()
        assert all(each.result() for each in working)
    assert verdicts(spread) == verdicts(local) and spread.precision == "int8"
    assert any("Using 2 of the cluster's 2 nodes" in line for line in transcript.said)
    assert not any(any(node.cache.glob("search/*/content")) for node in nodes)  # use_cache
    assert "Not measured for the" not in spread.report.read_text()
    onnxsmith.load(spread, strict=True)


def test_recommend_scores_texts_and_times_bundles_there(nodes, tmp_path):
    bundles = [shutil.copytree(STORED / "text", tmp_path / name) for name in ("a", "b")]
    chance = np.random.default_rng(0)
    texts = (" ".join(f"w{n}" for n in chance.integers(0, 20, 5)) for _ in range(40))
    (data := tmp_path / "texts.txt").write_text("\n".join(texts))

    def metric(outputs, labels):
        return float(np.abs(outputs[0]).mean())

    arguments = {"data": data, "metric": metric, "output": tmp_path / "out"}
    found = onnxsmith.recommend(*bundles, **arguments, ray=ADDRESS)
    assert found["pick"] and not found["left_out"]
    assert any(any(node.cache.glob("search/*/content")) for node in nodes)


def test_tritonclient_is_answered_through_a_promotion_a_bad_canary_and_a_lost_replica(
    nodes, tmp_path
):
    registry = registry_of(tmp_path, m=[scaler(1), scaler(2), scaler(3, takes=2)])

    def ask():
        tensor = triton.InferInput("x", [1, 2], "FP32")
        tensor.set_data_from_numpy(np.float32([[3, 1]]))
        result = client.infer("m", [tensor])
        return int(result.get_response().model_version), float(result.as_numpy("y")[0, 0])

    def more_answers():
        count = len(results)
        until(lambda: len(results) > count + 50)

    flags = ("--ray", ADDRESS, "--replicas=2", "--standby=0")
    with serving(tmp_path, *flags) as server:
        client = triton.InferenceServerClient(server.grpc)
        assert [len(node.processes(REPLICA)) for node in nodes] == [1, 1]
        assert all(any(node.cache.glob("compiled/*.json")) for node in nodes)
        assert not (tmp_path / "cache/compiled").exists()
        with constant_load(ask) as results:
            more_answers()
            registry.promote("m", 2, WHY)
            until(lambda: results[-1] == (2, 6))
            until(lambda: sum(len(node.processes(REPLICA)) for node in nodes) == 2)

            lost = next(each for node in reversed(nodes) for each in node.processes(REPLICA))
            lost.kill()
            more_answers()
            until(lambda: sum(len(node.processes(REPLICA)) for node in nodes) == 2)

            registry.roll_out("m", 3, "canary", 0.5, Policy(), WHY)
            until(lambda: not registry.model("m").rollout)
            assert "it failed" in registry.history("m")[-1].reason
            registry.rollback("m", WHY, leaving=2)
            until(lambda: results[-1] == (1, 3))
        assert set(results) == {(1, 3), (2, 6)}
    assert not any(node.processes(REPLICA) for node in nodes)


def test_a_bundle_that_no_replica_can_load_is_refused_with_the_cause(nodes, tmp_path):
    broken = shutil.copytree(STORED / "text", tmp_path / "text")
    for graph in broken.glob("*/model.onnx"):
        graph.write_bytes(b"junk")
    command = [sys.executable, "-m", "onnxsmith", "serve", broken, "--port=0", "--ray", ADDRESS]
    done = subprocess.run([*command, "--json"], capture_output=True, text=True)
    assert done.returncode == 2 and "checksum" in json.loads(done.stdout)["error"]


def test_texts_and_replies_go_on_when_a_node_is_lost(nodes, tmp_path):
    bundles = [shutil.copytree(STORED / name, tmp_path / name) for name in ("text", "language")]
    with serving(tmp_path, *bundles, "--ray", ADDRESS, "--replicas=2") as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)

        def chat(text):
            messages = [{"role": "user", "content": text}]
            request = {"model": "language", "messages": messages, "max_tokens": 9, "stream": True}
            return list(client.chat.completions.create(**request))

        def predict():
            return json.dumps(server.http.post("/v1/models/text:predict", content="w1").json())

        assert len(chat("Hello")) == 10
        with pytest.raises(openai.BadRequestError, match="context holds"):
            chat("x" * 600)
        with constant_load(predict) as results:
            until(lambda: len(results) > 20)
            nodes[1].kill()
            count = len(results)
            until(lambda: len(results) > count + 200)
        assert len(set(results)) == 1 and "embedding" in results[0]
        assert len(chat("Hello")) == 10
