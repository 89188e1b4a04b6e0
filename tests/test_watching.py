"""Metrics, alerts, drift and the status page, all of one real server with an awkward name."""

import json
import re
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import quote, unquote

import pytest
import tritonclient.grpc

from onnxsmith.registry.records import Policy
from onnxsmith.serve.watch.alerts import Alerts, Subject

import toys
from conftest import ROOT, lacking
from serving import WHY, bundle, published, registry_of, scaler, serving, until

NAME = '<img src=x onerror="document.title=1"> {{7*7}} \\ é%0a'
IN_A_URL = quote(NAME)
RULES = ROOT / "examples/prometheus-rules.yml"


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.posts.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        self.send_response(500 if len(self.server.posts) == 1 else 204)
        self.end_headers()


@pytest.fixture(scope="module")
def webhook():
    with HTTPServer(("127.0.0.1", 0), Webhook) as receiver:
        receiver.posts = []
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        yield receiver
        receiver.shutdown()


@pytest.fixture(scope="module")
def server(tmp_path_factory, webhook):
    folder = tmp_path_factory.mktemp("watching")
    registry = registry_of(folder, **{NAME: [scaler(1), scaler(2)]})
    policy = Policy(manual=True, max_slowdown=100, min_agreement=0)
    registry.roll_out(NAME, 2, "canary", 0.3, policy, WHY)
    # As INT8 may deep inside, where no guard sees it, it clips what is larger than it has met.
    clipping = toys.model("g (float[n, 2] x) => (float[n, 2] y) { y = Min(x, top) }", top=10.0)
    published(registry, "clipping", bundle(folder / "clipping", clipping, scaler(1)))
    flags = ("--replay=100%", "--alert=latency=0.001ms", "--alert=memory=1MB")
    flags += ("--fallback", f"clipping={NAME}")
    environment = {"ONNXSMITH_WEBHOOK": f"http://127.0.0.1:{webhook.server_port}/s3cret"}
    with serving(folder, *flags, environment=environment | {"no_proxy": "*"}) as running:
        until(lambda: running.status(NAME)["rollout"])
        running.answers = [running.infer(IN_A_URL) for _ in range(60)]
        yield running


@pytest.fixture(scope="module")
def drifted(server):
    """The figures while the inputs were like the samples, and once they are not."""

    def send_until(value, condition):
        until(lambda: server.infer("clipping", value) and condition())
        return server.version("clipping")["drift"], server.alerts().get("drift")

    calm = send_until(5, lambda: server.version("clipping")["drift"])
    return calm, send_until(500, lambda: "drift" in server.alerts())


def test_a_name_stays_text_in_answers_and_headers(server):
    answer = server.answers[0]
    assert answer.json()["model_name"] == unquote(answer.headers["x-model-name"]) == NAME
    with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
        assert client.get_model_metadata(NAME).name == NAME


def test_the_metrics_count_what_each_version_answered(server):
    for version in ("1", "2"):
        answered = sum(each.headers["x-model-version"] == version for each in server.answers)
        own = {"model": NAME, "version": version}
        assert server.metric("nv_inference_request_success", **own) == answered > 0
        histogram = "onnxsmith_request_duration_seconds_bucket"
        assert server.metric(histogram, **own, le="+Inf") == answered
        assert server.metric(histogram, **own, le="6.25e-05") < answered
        assert server.metric("onnxsmith_memory_bytes", **own) > 10_000_000
    assert server.metric("onnxsmith_traffic_share", **own) == 0.3
    assert server.metric("onnxsmith_compile_cache", **own, result="miss") == 1


def test_drifting_inputs_raise_an_alarm(server, drifted):
    (calm, no_alert), (drift, alert) = drifted
    assert (calm["drop"]["value"], no_alert) == (0, None)
    assert drift["drop"]["low"] > drift["limit"] == 0.01 and alert["model"] == "clipping"
    assert server.version(NAME)["drift"] is None  # the source itself answers


def test_an_alert_reaches_the_log_and_the_webhook(server, webhook):
    [*_, post] = until(lambda: [each for each in webhook.posts if each["model"] == NAME])
    assert (post["status"], post["alert"]) == ("firing", "latency")
    assert NAME[:20] in post["message"] and "<" not in post["text"]
    assert webhook.posts[0] == webhook.posts[1]  # it was refused at first
    assert server.log.count("Alert memory firing") == 1 and "s3cret" not in server.log


def test_an_alert_is_told_once_and_does_not_flap(caplog):
    caplog.set_level("INFO")
    alerts, finding = Alerts(None), [(Subject("errors"), "It fails")]
    for second, conditions in enumerate([finding, [], finding, finding, *[[]] * 10]):
        alerts.update(conditions, second)
    assert caplog.messages == ["Alert errors firing: It fails.", "Alert errors resolved: It fails."]


def test_no_fault_of_the_webhook_ends_the_server(monkeypatch, webhook):
    for name in ("NO_PROXY", "no_proxy", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HTTP_PROXY", f"unknown://127.0.0.1:{webhook.server_port}")
    assert Alerts(f"http://127.0.0.1:{webhook.server_port}")._try_to_post({}) == "ValueError"


def test_the_rules_ask_only_for_metrics_that_exist(server, drifted):
    asked = set(re.findall(r"\b(?:onnxsmith|nv)_\w+", RULES.read_text()))
    assert len(asked) > 10 and asked <= {sample.name for sample in server.samples()}


@pytest.mark.full
def test_promtool_accepts_the_rules_and_each_fires_only_when_it_should(server, tmp_path):
    if not (
        promtool := shutil.which("promtool")
        or shutil.which(ROOT / "build/prometheus/usr/bin/promtool")
    ):
        lacking("it needs promtool, which `make test-full` gets from Debian")
    sick = {
        'up{job="onnxsmith"}': ("1+0x80", "0+0x80"),
        "onnxsmith_ready": ("1+0x80", "0+0x80"),
        "onnxsmith_traffic_share": ("1+0x80",) * 2,
        "onnxsmith_requests_total": ("0+100x80",) * 2,
        "onnxsmith_errors_total": ("0+1x80", "0+10x80"),
        'onnxsmith_request_duration_seconds_bucket{le="0.512"}': ("0+99x80", "0+50x80"),
        'onnxsmith_request_duration_seconds_bucket{le="2.048"}': ("0+100x80",) * 2,
        'onnxsmith_request_duration_seconds_bucket{le="+Inf"}': ("0+100x80",) * 2,
        'nv_inference_request_failure{reason="REJECTED"}': ("3+0x80", "0+5x80"),
        "onnxsmith_fallbacks_total": ("3+0x80", "0+5x80"),
        "onnxsmith_worker_crashes_total": ("3+0x80", "0+0x70 1+0x9"),
        'onnxsmith_drift{part="low"}': ("0.005+0x80", "0.02+0x80"),
        'onnxsmith_drift{part="limit"}': ("0.01+0x80",) * 2,
        "nv_cpu_memory_used_bytes": ("50+0x80", "95+0x80"),
        "nv_cpu_memory_total_bytes": ("100+0x80",) * 2,
        'onnxsmith_alert{alert="rollback"}': ("_x80", "1+0x80"),
    }

    def case(side, firing):
        series = [{"series": name, "values": values[side]} for name, values in sick.items()]
        check = {"expr": 'count(ALERTS{alertstate="firing"}) or vector(0)', "eval_time": "20m"}
        checks = [{**check, "exp_samples": [{"labels": "{}", "value": firing}]}]
        return {"interval": "15s", "input_series": series, "promql_expr_test": checks}

    cases = [case(0, 0), case(1, RULES.read_text().count("- alert:"))]
    (tmp_path / "cases.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": cases}))
    subprocess.run([promtool, "check", "rules", RULES], check=True)
    subprocess.run([promtool, "test", "rules", tmp_path / "cases.yml"], check=True)
    # It also lints, and so objects to the units in Triton's names; a fault of syntax is status 1.
    metrics = server.http.get("/metrics").content
    linted = subprocess.run([promtool, "check", "metrics"], input=metrics, capture_output=True)
    assert all(line.startswith(b"nv_") for line in linted.stderr.splitlines())
    assert linted.returncode in (0, 3)


@pytest.mark.full
def test_the_status_page_in_a_browser(server, drifted, browser):
    page, complaints = browser.new_page(viewport={"width": 360, "height": 700}), []
    page.on("console", complaints.append)
    page.goto(server.url)
    section = page.locator("section").first
    assert section.locator("h2").inner_text() == NAME and not page.locator("img").count()
    rows = [row.split("\t") for row in section.locator(".versions tbody tr").all_inner_texts()]
    assert [row[:3] for row in rows] == [
        ["1 live", "ready", "70%"],
        ["2 canary", "ready", "30%"],
    ]
    medians = section.locator(".rollout tbody td:nth-child(4)").all_inner_texts()
    for text in medians:
        median, low, high = map(float, re.findall(r"[\d.]+", text))
        assert 0 < low <= median <= high
    assert len(medians) == 2 and "too few requests" in section.locator(".decision").inner_text()
    assert "drift: 'clipping' version 1 loses" in page.locator("#alerts").inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.wait_for_event("load")  # it refreshes itself
    assert not complaints
