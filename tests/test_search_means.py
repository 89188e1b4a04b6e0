"""Whole searches that mix precisions, merge tokens, follow an objective or use the cache."""

import msgspec
import numpy as np
import pytest

import onnxsmith
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.cache.content import ContentStore
from onnxsmith.cli.results import show_result
from onnxsmith.evaluation.loaded_model import Timing
from onnxsmith.evaluation.timer import BRIEF, Timer
from onnxsmith.execution.executor import Executor
from onnxsmith.execution.worker import Worker
from onnxsmith.host import _cpu_quota, this_host, usable_cores
from onnxsmith.search.cache import SearchCache

import toy_transformers as nets
import toys

INT8_ON_OPENVINO = {"engines": "openvino", "precisions": "int8"}
ROWS = [{"x": toys.normal(4, 32, seed=n)} for n in range(60)]


@pytest.fixture
def optimize(tmp_path, transcript):
    def optimize(model, data, **options):
        bundle = onnxsmith.optimize(model, data, output=tmp_path / "out", **options)
        return read_manifest(bundle.path)

    return optimize


@pytest.mark.full
def test_only_the_layer_that_int8_ruins_stays_in_float(
    optimize, speeds, capsys, tmp_path, monkeypatch
):
    # In so small a graph the repairs, which differ by CPU, can leave it far behind int8-storage.
    monkeypatch.setattr("onnxsmith.search.steps.mixing.CLOSE", 0.5)
    manifest = optimize(
        toys.fragile_chain(), ROWS, max_drop="12%", objective="size", **INT8_ON_OPENVINO
    )
    mixes = [trial for trial in manifest.trials if "int8-static" in trial.recipe.passes]
    assert [(trial.recipe.float_layers, trial.forecast < 0.12) for trial in mixes] == [
        ((), False),
        (("fragile",), True),
    ]
    show_result(tmp_path / "out")
    assert "Share of INT8's loss" not in capsys.readouterr().out
    show_result(tmp_path / "out", verbose=True)
    assert "Share of INT8's loss" in capsys.readouterr().out


def test_a_mix_wins_and_a_second_budget_reuses_the_measurements(optimize, speeds, monkeypatch):
    speeds["openvino int8-static 4x32"] = 4
    speeds.update({f"openvino int8-static 4x32 float={count}": 3 for count in range(1, 6)})
    first = optimize(toys.fragile_chain(), ROWS, max_drop="12%", **INT8_ON_OPENVINO)
    assert "fragile" in first.variants[0].recipe.float_layers
    assert first.variants[0].drop.value < 0.12

    asked, request = set(), Worker.request

    def watched(worker, seconds, action, function, arguments):
        asked.add(function.__name__)
        return request(worker, seconds, action, function, arguments)

    monkeypatch.setattr(Worker, "request", watched)
    second = optimize(toys.fragile_chain(), ROWS, max_drop="12.1%", **INT8_ON_OPENVINO)
    assert second.variants[0].drop.value == first.variants[0].drop.value
    assert not asked & {"read", "write_plan", "measure_sensitivities", "apply_passes"}
    optimize(toys.fragile_chain(), ROWS[1:], engines="onnxruntime", precisions="fp32")
    assert "read" in asked


@pytest.mark.full
@pytest.mark.parametrize(("mixed", "is_tried"), [(3, False), (0.6, True)])
def test_a_slow_engine_gets_more_trials_only_if_the_mix_disappoints(
    optimize, speeds, mixed, is_tried
):
    speeds["openvino int8-static 4x32"] = 4
    speeds.update({f"openvino int8-static 4x32 float={count}": mixed for count in range(1, 6)})
    trials = optimize(toys.fragile_chain(), ROWS, max_drop="12%", precisions="int8").trials
    assert any(each.recipe.float_layers for each in trials)
    assert any("int8-dynamic-per-tensor" in each.recipe.passes for each in trials) == is_tried


@pytest.mark.full
def test_a_pin_is_kept_and_one_that_matches_nothing_is_refused(optimize, speeds):
    speeds["openvino int8-static 4x32"] = 4
    manifest = optimize(
        toys.fragile_chain(), ROWS, max_drop="12%", keep_float="frag", **INT8_ON_OPENVINO
    )
    assert (manifest.variants[0].speedup, manifest.regions) == (4, ())
    with pytest.raises(onnxsmith.InputError, match=r"matches no layer\. Some are: 'h0'"):
        optimize(toys.fragile_chain(), ROWS, keep_float="backbone", time_limit=0.1)


@pytest.mark.full
def test_as_many_tokens_are_merged_as_the_budget_allows(optimize, speeds):
    base = "onnxruntime fp32 rewritten"
    speeds[f"{base} 1x3x16x16"] = 1.1
    speeds.update({f"{base} merged-{n}% 1x3x16x16": 1 + n / 20 for n in range(15, 85, 10)})
    pixels = np.concatenate([nets.striped_pixels(seed) for seed in range(40)])
    options = {"engines": "onnxruntime", "precisions": "fp32", "task": "outputs", "threads": None}
    copies = optimize(nets.vision_model(0), {"pixels": pixels}, **options)
    assert "merged-75%" in copies.variants[0].recipe.passes
    all_different = optimize(
        nets.vision_model(0, positions=3), {"pixels": pixels}, max_drop="0.1%", **options
    )
    assert str(all_different.variants[0].recipe) == f"{base} 1x3x16x16"


def pretend_two_cores(monkeypatch):
    monkeypatch.setattr(Executor, "host", msgspec.structs.replace(this_host(), cores=2))


@pytest.mark.full
def test_a_trade_and_a_thread_count_stay_only_where_they_are_faster(optimize, speeds, monkeypatch):
    pretend_two_cores(monkeypatch)
    base = "onnxruntime fp32"
    speeds.update({base: 1.5, f"{base} rewritten": 1.2, f"{base} fused": 1.4})
    speeds[f"{base} threads=1"] = 1.8
    speeds.update({f"{base} siblings": 2, f"{base} siblings threads=1": 3})
    texts = [nets.text_feed(n, tokens=5 + n % 2) for n in range(20)]
    manifest = optimize(nets.text_model(0), texts, engines="onnxruntime", precisions="fp32")
    assert str(manifest.variants[0].recipe) == f"{base} siblings threads=1"
    assert manifest.variants[0].settings["intra_op_num_threads"] == "1"


@pytest.mark.full
@pytest.mark.parametrize(("at_first", "truly", "is_kept"), [(0.98, 1.1, True), (1.1, 0.98, False)])
def test_a_noisy_timing_does_not_decide_a_step(
    optimize, speeds, monkeypatch, at_first, truly, is_kept
):
    pretend_two_cores(monkeypatch)
    base, step = "onnxruntime fp32 1x64", "onnxruntime fp32 1x64 threads=1"
    speeds.update({base: 2, step: 2 * truly})
    steady, noisy_timings = Timer.measure, []

    def measure(timer, processes, length, speedup=1):
        times, names = steady(timer, processes, length), [str(each.recipe) for each in processes]
        if step not in names or length != BRIEF:
            return [own * 3 for own in times]
        noisy = timer.seconds_per_call * np.linspace(0.7, 1.3, 9) / (2 * at_first)
        noisy_timings.append(list(map(Timing, noisy)))
        times[names.index(step)] = noisy_timings[-1]
        return times

    monkeypatch.setattr(Timer, "measure", measure)
    manifest = optimize(
        toys.classifier(), toys.classifier_data(40), engines="onnxruntime", precisions="fp32"
    )
    assert noisy_timings
    assert str(manifest.variants[0].recipe) == (step if is_kept else base)


@pytest.mark.full
def test_a_misjudged_winner_leaves_no_error_in_those_timed_beside_it(optimize, speeds, monkeypatch):
    winner, other = "onnxruntime fp32 1x64", "onnxruntime fp32 1x64 threads=1"
    pretend_two_cores(monkeypatch)
    speeds.update({winner: 4, other: 1.2})
    steady = Timer.measure

    def measure(timer, processes, length, speedup=1):
        times = steady(timer, processes, length)
        if length == BRIEF and str(processes[0].recipe).endswith("(source)"):
            times[0] = [Timing(2 * each.seconds) for each in times[0]]
        return times

    monkeypatch.setattr(Timer, "measure", measure)
    manifest = optimize(
        toys.classifier(), toys.classifier_data(40), engines="onnxruntime", precisions="fp32"
    )
    found = {str(each.recipe): each.speedup for each in manifest.trials}
    assert (found[winner], found[other]) == pytest.approx((4, 1.2))


@pytest.mark.full
@pytest.mark.parametrize(("truly", "drift", "wins"), [(1.2, 0.8, True), (1.01, 1.2, False)])
def test_a_changed_structure_wins_by_its_time_beside_the_base(
    optimize, speeds, monkeypatch, truly, drift, wins
):
    """Its brief timing promises a fifth, and then the source's speed drifts."""
    base = "onnxruntime fp32 rewritten 1x3x16x16"
    merged = "onnxruntime fp32 rewritten merged-45% 1x3x16x16"
    speeds[base] = 2
    steady = Timer.measure

    def measure(timer, processes, length, speedup=1):
        speeds[merged] = 2 * (1.2 if length == BRIEF else truly)
        times, names = steady(timer, processes, length), [str(each.recipe) for each in processes]
        if merged in names and names[0].endswith("(source)"):
            times[0] = [Timing(drift * each.seconds) for each in times[0]]
        return times

    monkeypatch.setattr(Timer, "measure", measure)
    pixels = np.concatenate([nets.striped_pixels(seed) for seed in range(40)])
    options = {"engines": "onnxruntime", "precisions": "fp32", "task": "outputs"}
    manifest = optimize(nets.vision_model(0), {"pixels": pixels}, **options)
    assert str(manifest.variants[0].recipe) == (merged if wins else base)
    found = {str(each.recipe): each.speedup for each in manifest.trials}
    assert (found[base], found[merged]) == pytest.approx((2, 2 * truly))


@pytest.mark.full
def test_throughput_is_timed_with_streams_and_batches(optimize, tmp_path, capsys):
    """With the real stopwatch, so only what was tried is known beforehand."""
    manifest = optimize(
        toys.classifier(),
        toys.classifier_data(40),
        objective="throughput",
        engines="openvino",
        precisions="fp32",
    )
    timed = [trial.recipe for trial in manifest.trials if trial.speedup]
    assert {recipe.streams for recipe in timed} == {1, usable_cores()}
    assert [trial.reason for trial in manifest.trials if trial.outcome == "failed"] == []


@pytest.mark.full
def test_the_best_batch_is_kept_and_reported(optimize, speeds, tmp_path, capsys, monkeypatch):
    pretend_two_cores(monkeypatch)
    speeds.update(
        {"openvino fp32 1x64 streams=2": 2, "openvino fp32 buckets=1 streams=2 batch=4": 5}
    )
    manifest = optimize(
        toys.classifier(),
        toys.classifier_data(40),
        objective="throughput",
        engines="openvino",
        precisions="fp32",
    )
    winner = manifest.variants[0]
    assert (winner.recipe.buckets.shapes, winner.settings["NUM_STREAMS"]) == (
        ({"x": (4, 64)},),
        "2",
    )
    show_result(tmp_path / "out")
    shown = " ".join(capsys.readouterr().out.split())
    assert "2 calls at a time, of 4 samples each" in shown
    assert "as the source here with one call at a time, of 1" in shown
    assert "The drop is that of single samples" in shown


@pytest.mark.full
@pytest.mark.parametrize("objective", ["size", "memory"])
def test_the_smallest_wins_however_slow(optimize, speeds, objective, monkeypatch):
    monkeypatch.setattr("onnxsmith.search.space._UNCALIBRATED_INT8", ("int8-dynamic",))
    # A table is mapped from the cache, so only its rows in use would take memory.
    rows, width, outputs = (40_000, 256, 8) if objective == "size" else (800, 4096, 4096)
    model = toys.model(
        "g (int64[n, t] ids) => (float[n, t, k] y) {f = Gather(table, ids)\ny = MatMul(f, w)}",
        table=toys.normal(rows, width),
        w=toys.normal(width, outputs),
    )
    ids = np.arange(800).reshape(40, 20)
    manifest = optimize(
        model,
        {"ids": ids},
        objective=objective,
        max_drop="5%",
        engines="onnxruntime",
        use_cache=False,
    )
    source, winner = manifest.trials[0], next(t for t in manifest.trials if t.outcome == "winner")
    assert winner.speedup == 0.5
    assert winner.size < (0.3 if objective == "size" else 0.4) * source.size
    assert (winner.memory is not None) == (objective == "memory")


def test_a_damaged_entry_is_made_again_and_old_ones_go(tmp_path):
    store, made = SearchCache(ContentStore(tmp_path / "cache"), "context"), []

    def fetch(key):
        (folder := tmp_path / f"scratch{len(list(tmp_path.iterdir()))}").mkdir()
        store.remember(
            key, lambda: made.append(key) or (folder / "f").write_text(key * 5000), folder=folder
        )
        assert [path.read_text() for path in folder.iterdir()] == [key * 5000]

    fetch("a"), fetch("a")
    [kept] = (path for path in tmp_path.glob("cache/*/*") if path.stat().st_size == 5000)
    kept.write_text("b" * 5000)
    fetch("a"), fetch("b"), fetch("a")
    assert made == ["a", "a", "b"]
    ContentStore(tmp_path / "cache", limit=8000).evict()
    fetch("a"), fetch("b")
    assert made == ["a", "a", "b", "b"]


def test_a_cache_that_cannot_be_written_fails_nothing(tmp_path):
    (tmp_path / "file").touch()
    store = SearchCache(ContentStore(tmp_path / "file" / "cache"), "context")
    assert store.remember("key", lambda: 7) == 7
    store.evict()


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 2.5),
        ("0::/pods/one", {"pods/cpu.max": "100000 100000", "pods/one/cpu.max": "max 100000"}, 1),
        (
            "3:cpu,cpuacct:/hidden",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "300000\n",
                "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            },
            3,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, np.inf),
    ],
)
def test_a_containers_quota_is_read(tmp_path, own, files, cores):
    for name, text in {"../../../proc/self/cgroup": own, **files}.items():
        (path := (tmp_path / "sys/fs/cgroup" / name).resolve()).parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_text(text)
    assert _cpu_quota(tmp_path) == cores
