"""A real server under constant load, while its registry changes."""

import shutil
import signal
from collections import Counter

import numpy as np
import psutil
import tritonclient.grpc

from onnxsmith.registry.records import Policy

from serving import WHY, bundle, constant_load, published, registry_of, scaler, serving, until

QUICK = {"min_requests": 20, "min_seconds": 0, "max_slowdown": 100}  # speed decides nothing


def answered_by(server, name, value=3, **options):
    """The model and the version, which must be the ones whose factor the answer has."""
    response = server.infer(name, value, **options)
    assert response.status_code == 200, response.text
    answer = response.json()
    assert response.headers["x-model-version"] == answer["model_version"]
    factor = 100 if answer["model_name"] == "light" else int(answer["model_version"])
    assert answer["outputs"][0]["data"] == [factor * value, factor]
    return "light" if factor == 100 else factor


def over_grpc(client, name):
    tensor = tritonclient.grpc.InferInput("x", [1, 2], "FP32")
    tensor.set_data_from_numpy(np.ones((1, 2), np.float32))
    result = client.infer(name, [tensor])
    assert result.as_numpy("y")[0, 0] == int(result.get_response().model_version)
    return int(result.get_response().model_version)


def await_only(results, expected):
    start = len(results)
    until(lambda: len(results) > start + 30 and set(results[-30:]) == {expected})


def test_promotion_and_rollback_lose_no_request(tmp_path):
    registry = registry_of(tmp_path, m=[scaler(1), scaler(2), scaler(3)])
    with (
        serving(tmp_path) as server,
        tritonclient.grpc.InferenceServerClient(server.grpc) as client,
        constant_load(lambda: answered_by(server, "m"), 2) as results,
        constant_load(lambda: over_grpc(client, "m"), 2) as others,
    ):
        await_only(results, 1)
        first_worker = server.version("m", 1)["pid"]
        registry.promote("m", 2, WHY)
        await_only(results, 2)
        registry.rollback("m", WHY)
        await_only(results, 1)
        assert server.version("m", 1)["pid"] == first_worker  # it was kept warm
        registry.promote("m", 3, WHY)
        registry.retire("m", 1, None, WHY)
        registry.prune()
        await_only(results, 3)
        await_only(others, 3)
        until(lambda: not psutil.pid_exists(first_worker))
        pinned = server.infer("m/versions/1").json()
        assert (pinned["model_version"], pinned["parameters"]) == ("3", {"retired_version": "1"})
        assert server.infer("m/versions/2").status_code == 404
    assert set(results) == {1, 2, 3} and set(others) <= {1, 2, 3}


def test_a_bad_canary_is_rolled_back_and_a_good_one_goes_live(tmp_path):
    registry = registry_of(tmp_path, m=[scaler(1), scaler(2, takes=3), scaler(3), scaler(4)])
    with (
        serving(tmp_path) as server,
        constant_load(lambda: answered_by(server, "m")) as results,
        constant_load(lambda: server.infer("m", 5000).status_code, 1) as nonsense,
        constant_load(lambda: server.infer("m", "3").status_code, 1) as malformed,
    ):
        registry.roll_out("m", 2, "canary", 0.2, Policy(**QUICK), WHY)
        until(lambda: not registry.model("m").rollout)
        verdict = registry.history("m")[-1]
        assert (verdict.action, verdict.version) == ("rollback", 2)
        assert "it failed" in verdict.reason and "server" in verdict.by
        assert until(lambda: server.alerts().get("rollback"))["version"] == 2
        registry.roll_out("m", 2, "canary", 0.3, Policy(**QUICK), WHY)
        until(lambda: server.log.count("Alert rollback firing") == 2)
        until(lambda: not registry.model("m").rollout)
        registry.roll_out("m", 4, "canary", 0.2, Policy(**QUICK), WHY)
        until(lambda: not registry.model("m").rollout)
        assert "it agrees with the live version by 0.0%" in registry.history("m")[-1].reason
        registry.roll_out(
            "m", 3, "canary", 0.2, Policy(steps=(0.5,), min_agreement=0, **QUICK), WHY
        )
        until(lambda: registry.model("m").live.number == 3)
        await_only(results, 3)
    assert set(results) - {4} == {1, 3} and set(nonsense) == set(malformed) == {400}
    assert [each.action for each in registry.history("m")[-3:]] == ["canary", "canary", "promote"]


def test_a_shadow_is_compared_and_a_canary_is_sticky_and_judged_by_outcomes(tmp_path):
    registry = registry_of(tmp_path, m=[scaler(1), scaler(2)])
    registry.roll_out("m", 2, "shadow", 1, Policy(), WHY)

    def rollout_at(share):
        return until(lambda: (now := server.status("m")["rollout"]) and now["share"] == share)

    def canarys_callers():
        keys = ({"x-routing-key": f"user {number}"} for number in range(100))
        return {k["x-routing-key"] for k in keys if answered_by(server, "m", headers=k) == 2}

    with serving(tmp_path) as server:
        rollout_at(1)
        assert {answered_by(server, "m") for _ in range(20)} == {1}
        until(lambda: server.status("m")["rollout"]["candidate"]["compared"] >= 16)
        assert server.status("m")["rollout"]["candidate"]["agreement"]["high"] < 0.5
        assert server.metric("nv_inference_request_success", version="2") >= 16

        registry.roll_out("m", 2, "canary", 0.2, policy := Policy(manual=True, **QUICK), WHY)
        rollout_at(0.2)
        few = canarys_callers()
        assert 10 <= len(few) <= 30 and canarys_callers() == few
        assert answered_by(server, "m", parameters={"routing_key": min(few)}) == 2
        registry.roll_out("m", 2, "canary", 0.6, policy, WHY)
        rollout_at(0.6)
        assert few < canarys_callers()

        for version, outcome in [(1, True)] * 40 + [("2", 0.1)] * 40:
            server.http.post("/v1/models/m:feedback", json={"version": version, "outcome": outcome})
        until(lambda: not registry.model("m").rollout)
        assert "mean outcome is 0.100" in registry.history("m")[-1].reason


def test_the_live_version_answers_for_a_canary_that_gives_nan_or_hangs(tmp_path):
    registry = registry_of(tmp_path, m=[scaler(1), scaler(np.nan), scaler(3)])
    with serving(tmp_path) as server:
        registry.roll_out("m", 2, "canary", 0.5, Policy(), WHY)
        with constant_load(lambda: answered_by(server, "m"), 1) as results:
            until(lambda: not registry.model("m").rollout)
        assert set(results) == {1} and "it failed" in registry.history("m")[-1].reason

        registry.roll_out("m", 3, "canary", 0.99, Policy(), WHY)
        until(lambda: answered_by(server, "m") == 3)
        with server.frozen("m", 3):
            assert answered_by(server, "m", headers={"x-timeout-ms": "2000"}) == 1


def test_what_cannot_load_never_takes_over(tmp_path):
    registry = registry_of(tmp_path, m=[scaler(1)])
    broken = scaler(2)
    broken.graph.node[0].op_type = "NoSuchOperator"
    published(registry, "m", bundle(tmp_path / "broken", broken))
    with serving(tmp_path) as server, constant_load(lambda: answered_by(server, "m"), 1) as results:
        registry.roll_out("m", 2, "canary", 0.5, Policy(), WHY)
        until(lambda: not registry.model("m").rollout)
        assert "cannot load" in registry.history("m")[-1].reason
        registry.promote("m", 2, WHY)
        assert "NoSuchOperator" in until(lambda: server.alerts().get("load"))["message"]
        (registry.folder / "registry.sqlite").write_bytes(b"damaged" * 1000)
        until(lambda: server.alerts().get("registry"))
        (registry.folder / "registry.sqlite").unlink()
        until(lambda: "no longer holds 'm'" in server.alerts()["registry"]["message"])
        await_only(results, 1)
    assert set(results) == {1}


def test_a_failing_model_falls_back_to_the_light_one_and_recovers(tmp_path):
    registry = registry_of(tmp_path, m=[scaler(1)], light=[scaler(100)])
    stored = registry.shelf.path(registry.model("m").live.digest)
    with (
        serving(tmp_path, "--fallback", "m=light") as server,
        constant_load(lambda: answered_by(server, "m")) as results,
    ):
        await_only(results, 1)
        shutil.move(stored, tmp_path / "away")  # so that it cannot start again
        server.worker("m").send_signal(signal.SIGSEGV)
        await_only(results, "light")
        response = server.infer("m")
        assert response.headers["x-fallback-from"] == "m"
        assert response.json()["parameters"].keys() == {"fallback_from", "fallback_reason"}
        until(lambda: {"fallback", "load", "crash"} <= server.alerts().keys())
        assert server.infer("m/versions/1").status_code == 503  # it asked for that very version
        assert server.metric("onnxsmith_breaker_open") == 1
        shutil.move(tmp_path / "away", stored)
        until(lambda: server.metric("onnxsmith_breaker_open") == 0)
        await_only(results, 1)
    assert Counter(results).keys() == {1, "light"}
    assert "SIGSEGV" in server.log


def test_an_overloaded_model_falls_back_too(tmp_path):
    registry_of(tmp_path, m=[scaler(1)], light=[scaler(100)])
    flags = "--fallback=m=light", "--max-queue=4", "--max-batch=1", "--streams=1"
    with (
        serving(tmp_path, *flags) as server,
        constant_load(lambda: answered_by(server, "m"), 7) as results,
        server.frozen("m"),
    ):
        until(lambda: server.version("m")["waiting"] == 4)
        assert "overloaded" in server.infer("m").json()["parameters"]["fallback_reason"]
        await_only(results, "light")
    assert "light" in results
