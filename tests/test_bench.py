"""`bench` on real engines. What depends on times is tested on made-up ones."""

import json
import threading
import time
from collections import defaultdict, namedtuple
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

import onnxsmith
from onnxsmith.benchmarking import running
from onnxsmith.benchmarking.baseline import counterparts, regressions
from onnxsmith.benchmarking.figures import Result
from onnxsmith.benchmarking.loaded import _copies, rows_of
from onnxsmith.benchmarking.measurements import Measurement
from onnxsmith.benchmarking.noise import OtherLoad
from onnxsmith.measure import energy
from onnxsmith.measure.differences import finding, paired_factor, unpaired_factor
from onnxsmith.model.signature import shapes_of
from onnxsmith.progress import reporting_to
from onnxsmith.workflows.tested_models import timing_feeds

import toys
from conftest import Transcript
from serving import STORED

BRIEF = ("--starts=2", "--duration=20ms")


@pytest.fixture(scope="module")
def measured():
    """A stored bundle of a text model, after its source."""
    [source] = STORED.glob("text/source-*/model.onnx")
    options = {"starts": 2, "duration": "40ms", "batches": [1, 4], "concurrency": [2, 1]}
    with reporting_to(Transcript()):
        return onnxsmith.bench(source, STORED / "text", price_per_hour=3.6, **options)


@pytest.fixture
def result(measured):
    return msgspec.convert(measured, Result)


def test_every_figure_of_a_model_and_its_bundle(measured):
    source, bundle = measured["models"]
    assert (source["name"], bundle["name"]) == ("model.onnx", "text")
    assert source["inputs"] == bundle["inputs"] and "probes" in source["inputs"]
    assert source["size"] == next(STORED.glob("text/source-*/model.onnx")).stat().st_size
    for model in (source, bundle):
        latency = model["latency"]
        assert 0 < latency["p50"]["low"] <= latency["p50"]["value"] <= latency["p50"]["high"]
        assert len(latency["medians"]) == 2 and (latency["p99"] is None) == (latency["calls"] < 100)
        assert model["cold_start"] > 0 < model["warm_start"]["low"] and model["memory"] > 2e7
        cells = [(cell["batch"], cell["concurrency"]) for cell in model["throughput"]]
        assert cells == [(1, 1), (1, 2), (4, 1), (4, 2)]
        best = max(cell["samples_a_second"]["value"] for cell in model["throughput"])
        assert model["cost"]["per_million"] == pytest.approx(1000 / best)
        assert (model["energy"]["joules"] is None) == bool(model["energy"]["note"])
    assert source["speed"] is None and bundle["speed"]["low"] <= bundle["speed"]["high"]
    saving = 1 - bundle["cost"]["per_million"] / source["cost"]["per_million"]
    assert bundle["cost"]["saving"] == pytest.approx(saving)
    assert measured["passed"] and measured["regressions"] is None


def test_a_fixed_batch_and_a_regression_at_the_command_line(cli, tmp_path, measured):
    earlier = json.loads(json.dumps(measured))
    earlier["models"] = [earlier["models"][0] | {"size": 10}]
    (tmp_path / "earlier.json").write_text(
        json.dumps(earlier), encoding="utf-16"
    )  # as PowerShell's
    toys.save(toys.model("g (float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }"), tmp_path / "[b]")
    out, err = cli("bench", "[b]", *BRIEF, "--concurrency=1", "--baseline=earlier.json", status=1)
    assert "Regression: [b]: its size went from 10 bytes to" in out
    assert "[b], batch 8: not measured" in out and "the baseline had" in err
    assert out.split()[0] == "[b]"


@pytest.mark.full
def test_engines_side_by_side_on_images(cli, tmp_path):
    model, images = toys.colour_folder(tmp_path / "m"), toys.colour_images(tmp_path / "photos")
    flags = ("--engine=onnxruntime,openvino", "--data", images, "--batch=2", "--json")
    models = json.loads(cli("bench", model, *BRIEF, *flags).out)["models"]
    assert [(each["name"], each["engine"], each["inputs"]) for each in models] == [
        (f"m on {engine}", engine, "images, 1x3x8x8") for engine in ("onnxruntime", "openvino")
    ]


@pytest.mark.full
def test_starts_go_on_while_a_comparison_is_unclear_and_time_the_same_feeds(tmp_path, monkeypatch):
    def time_round(measurement, numbers, unmeasured):
        """Real calls; but the second model's luck swings from start to start."""
        real(measurement, numbers, unmeasured)
        asked[measurement.tested.name, len(measurement.rounds)].append(numbers)
        is_lucky = measurement.tested.name.endswith("(2)") and len(measurement.rounds) % 2
        measurement.rounds[-1][-1] = [0.5 if is_lucky else 1.0]
        return 1

    real, asked = Measurement.time_round, defaultdict(list)
    monkeypatch.setattr(Measurement, "time_round", time_round)
    monkeypatch.setattr(running, "MOST_STARTS", 6)
    with pytest.warns(onnxsmith.OnnxsmithWarning, match="noisy"):
        result = onnxsmith.bench(
            *[STORED / "arrays"] * 2, duration="10ms", batches=1, concurrency=1
        )
    assert len(result["models"][1]["latency"]["medians"]) == 6
    assert all(asked["arrays", start] == asked["arrays", 1] for start in range(2, 7))


def test_throughput_counts_rows_and_the_first_feeds_are_typical():
    assert rows_of({"x": np.ones((32, 3)), "mask": np.ones((32, 3)), "scale": np.ones(1)}) == 32
    assert rows_of({"x": np.ones((32, 3)), "state": np.ones((2, 32))}) == 1
    assert shapes_of(_copies({"x": np.ones((2, 3)), "k": np.ones(())}, 4)) == {"x": (8, 3), "k": ()}
    with pytest.raises(onnxsmith.InputError, match="no input"):
        _copies({}, 4)
    feeds, words = timing_feeds(toys.samples_of({"x": np.ones((1, n))} for n in range(1, 16)))
    assert [feed["x"].size for feed in feeds[:3]] == [8, 4, 12] and words.endswith("1x1 to 1x15")


def changed(result, slower=1, machine=1, memory=1, wobble=0.01):
    def around(value):
        return tuple(value * (1 + wobble * step) for step in (-2, -1, 0, 1, 2))

    model = result.models[0]
    model = replace(
        model,
        memory=1e8 * memory,
        latency=replace(model.latency, medians=around(slower)),
        throughput=(replace(model.throughput[0], rates=around(1000 / slower)),),
    )
    return replace(result, models=(model,), noise=replace(result.noise, yardstick=(machine,) * 5))


@pytest.mark.parametrize(
    ("change", "figures", "warning"),
    [
        ({}, [], None),
        ({"slower": 1.08, "memory": 1.08}, [], None),
        ({"slower": 1.15}, ["median latency", "throughput"], None),
        ({"memory": 1.15}, ["memory"], None),
        ({"slower": 1.3, "machine": 1.3}, [], "machine itself is 30% slower"),
        ({"slower": 1.6, "machine": 1.3}, ["median latency", "throughput"], "machine itself"),
        ({"machine": 0.7}, [], "30% faster"),
        ({"slower": 1.2, "wobble": 0.15}, [], "too noisy to tell"),
    ],
)
def test_what_counts_as_a_regression(result, change, figures, warning):
    before, now, progress = changed(result), changed(result, **change), Transcript()
    found = regressions(now, before, before.models, 0.1, progress)
    assert [each.figure for each in found] == figures
    assert warning in " ".join(progress.warnings) if warning else not progress.warnings


@pytest.mark.parametrize(("slower", "figures"), [(1, []), (1.15, ["median latency"])])
def test_starts_are_held_to_those_with_the_machine_in_the_same_state(result, slower, figures):
    def in_states(states, factor):
        """A slow state costs the yardstick 75%, and this model 30%."""
        medians = tuple(factor * (1 + 0.3 * slow + n / 1000) for n, slow in enumerate(states))
        model = replace(result.models[0], throughput=())
        model = replace(model, latency=replace(model.latency, medians=medians))
        noise = replace(result.noise, yardstick=tuple(1 + 0.75 * slow for slow in states))
        return replace(result, models=(model,), noise=noise)

    before, now = in_states((0, 0, 0, 0, 1), 1), in_states((1, 1, 0, 1, 1), slower)
    found = regressions(now, before, before.models, 0.1, Transcript())
    assert [each.figure for each in found] == figures


def test_a_baseline_is_matched_by_name_and_then_by_place(result):
    source, bundle = result.models
    assert counterparts(result, ["text", "model.onnx"], "f") == [bundle, source]
    assert counterparts(result, ["model.onnx", "text-v2"], "f") == [source, bundle]
    assert counterparts(result, ["text", "a", "b"], "f") == [bundle, None, None]
    with pytest.raises(onnxsmith.InputError, match="has none of these models"):
        counterparts(result, ["other"], "f")


def test_a_baseline_from_other_hardware_is_refused(cli, tmp_path, measured):
    other = measured | {"host": measured["host"] | {"cpu": "an abacus"}}
    (tmp_path / "b.json").write_text(json.dumps(other))
    assert "on an abacus" in cli("bench", STORED / "text", "--baseline=b.json", status=2).err


def test_intervals_hold_and_findings_follow_them():
    chance = np.random.default_rng(0)
    starts = np.exp(chance.normal(0, 0.03, (1000, 2, 5)))
    for factors in (
        [paired_factor(own) for own, _ in starts],
        [unpaired_factor(own, other) for own, other in starts],
    ):
        assert 0.93 < np.mean([each.low < 1 < each.high for each in factors]) < 0.98
    assert np.mean([finding(paired_factor(own)) == "no difference" for own, _ in starts]) > 0.95
    assert {finding(paired_factor(own / 1.15)) for own, _ in starts} == {"slower"}
    assert finding(paired_factor([1.02, 1.021, 1.019])) == "no difference"
    assert finding(paired_factor([0.7, 1, 1.4])) == "too noisy to tell"


def test_noise_is_complained_of(result):
    calm = changed(result).models
    assert not running._complaints(calm, 0.02)
    assert "others took 40%" in running._complaints(calm, 0.4)[0]
    assert "model.onnx took from" in running._complaints(changed(result, wobble=0.2).models, 0)[0]


def test_others_load_is_what_is_left_after_our_own(monkeypatch):
    times = namedtuple("times", "user steal idle")
    now = SimpleNamespace(cpu=times(0, 0, 0), own=(0, 0, 0, 0))
    monkeypatch.setattr("psutil.cpu_times", lambda percpu: [now.cpu])
    monkeypatch.setattr("psutil.Process.cpu_affinity", lambda _: [0], raising=False)
    monkeypatch.setattr("os.times", lambda: now.own)
    load = OtherLoad()
    now.cpu, now.own = times(7, 1, 2), (1, 0, 3, 1)
    assert load.share() == pytest.approx(0.3)


@pytest.fixture
def powercap(tmp_path, monkeypatch):
    """Stands in for RAPL, as Linux shows it."""
    zones = {"0": "package-0", "0:0": "core", "0:1": "dram", "1": "psys"}
    for zone, name in zones.items():
        (folder := tmp_path / f"intel-rapl:{zone}").mkdir()
        (folder / "name").write_text(f"{name}\n")
        (folder / "max_energy_range_uj").write_text("10000000\n")
    monkeypatch.setattr(energy, "POWERCAP", tmp_path)

    def show(microjoules):
        for zone in zones:
            (tmp_path / "new").write_text(f"{microjoules}\n")
            (tmp_path / "new").replace(tmp_path / f"intel-rapl:{zone}/energy_uj")

    show(9_000_000)
    return show


def test_rapl_counts_packages_and_memory_once_and_over_a_wrap(powercap):
    before = energy.read_all(counters := energy.counters_for(uses_nvidia=False))
    powercap(500_000)
    assert energy.joules_since(counters, before) == pytest.approx(2 * 1.5)


def test_without_a_counter_there_is_no_figure(powercap, tmp_path, monkeypatch):
    import pynvml

    def refuse():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", refuse)
    with pytest.raises(energy.NoCounterError, match="NVML"):  # though RAPL is there
        energy.counters_for(uses_nvidia=True)
    monkeypatch.setattr(energy, "POWERCAP", tmp_path / "absent")
    with pytest.raises(energy.NoCounterError, match="no RAPL"):
        energy.counters_for(uses_nvidia=False)


def test_nvml_counts_millijoules(powercap, monkeypatch):
    import pynvml

    readings = iter([0, 1000, 3500])
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 1)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", str)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", lambda _: next(readings))
    before = energy.read_all(counters := energy.counters_for(uses_nvidia=True))
    assert [each.name for each in counters] == ["NVML", "RAPL", "RAPL"]
    assert energy.joules_since(counters, before) == 2.5


@pytest.mark.full
def test_energy_reaches_the_table(cli, powercap):
    is_over = threading.Event()

    def count():
        while not is_over.wait(0.01):
            powercap(int(time.monotonic() * 1e6) % 10_000_000)

    (counting := threading.Thread(target=count)).start()
    try:
        out, _ = cli("bench", STORED / "text", *BRIEF, "--batch=1", "--concurrency=1")
    finally:
        is_over.set()
        counting.join()
    assert "above idle (RAPL)" in out and "not measured" not in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["absent.onnx"], "no such file"),
        (["--engine=openvino"], "a bundle brings its own"),
        (["--starts=1"], "from 2 to 100"),
        (["--batch=0"], "batch size"),
        (["--duration=5"], "not a duration"),
        (["--price-per-hour=nan"], "an hour costs"),
        (["--max-regression=5%"], "--baseline"),
        (["--baseline=absent.json"], "no such file"),
        (["--baseline", STORED / "text/manifest.json"], "is not what"),
        (["--shape=absent=1x2"], "absent"),
    ],
)
def test_mistakes(cli, flags, message):
    assert message in cli("bench", STORED / "text", *flags, status=2).err
