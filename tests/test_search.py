"""Whole searches, on real engines in real workers. `speeds` fixes only the stopwatch."""

import dataclasses
import os
import shlex
import shutil
import signal
import threading
from collections import defaultdict

import numpy as np
import psutil
import pytest
from msgspec.structs import replace

import onnxsmith
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.cli.main import main
from onnxsmith.cli.results import show_result
from onnxsmith.data.samples import Samples
from onnxsmith.execution.clock import Clock
from onnxsmith.execution.executor import Executor
from onnxsmith.execution.worker import Worker
from onnxsmith.host import this_host
from onnxsmith.passes.base import Context
from onnxsmith.search import selection
from onnxsmith.search.accuracy import AccuracyChecks

import toys

DYNAMIC = "onnxruntime int8-dynamic"
PER_TENSOR = "onnxruntime int8-dynamic-per-tensor"
WEIGHTS = "onnxruntime int8-weights"


@pytest.fixture
def uncalibrated_only(monkeypatch):
    """Most tests have no need of calibration, and NNCF takes seconds to start."""
    from onnxsmith.workflows import optimize as workflow

    real = workflow.search_space
    monkeypatch.setattr(
        workflow,
        "search_space",
        lambda *a: dataclasses.replace(real(*a), calibrated=[], last_resort=[]),
    )


def trials(bundle):
    return {str(trial.recipe): trial for trial in read_manifest(bundle.path).trials}


def ragged(data):
    """Feeds of one and of two rows, so that no candidate is specialised."""
    return [
        {key: array[n : n + 1 + n % 2] for key, array in data.items()} for n in range(0, 180, 3)
    ]


def test_a_specialised_winner_keeps_a_verified_general_variant(int8_bundle):
    manifest = read_manifest(int8_bundle.path)
    assert [str(variant.recipe) for variant in manifest.variants] == [
        "openvino int8-static 1x64",
        "openvino int8-static",
        "onnxruntime fp32 (source)",
    ]
    assert [variant.drop.samples for variant in manifest.variants[:2]] == [150, 150]
    assert (manifest.search.finalists, manifest.search.tuning_samples) == (1, 50)
    assert int8_bundle.speedup == 4
    assert int8_bundle.drop == manifest.variants[0].drop.value <= 0.01
    assert "not proven" in int8_bundle.verdict
    assert "more samples would tell" in int8_bundle.verdict


def test_no_held_out_sample_reaches_calibration_or_ranking(optimize, monkeypatch, transcript):
    """With the real stopwatch, and every candidate: watches all that is sent to any worker."""
    seen, request, doing = defaultdict(set), Worker.request, threading.local()
    transcript.on_activity = lambda activity: setattr(doing, "verb", activity.split()[0])

    def watched(worker, seconds, action, function, arguments):
        for each in (each.calibration if isinstance(each, Context) else each for each in arguments):
            feeds = each.feeds() if isinstance(each, Samples) else each
            for feed in feeds if isinstance(each, Samples | list) else ():
                rows = feed["x"] if isinstance(feed, dict) else ()
                seen[getattr(doing, "verb", ""), function.__name__].update(map(bytes, rows))
        return request(worker, seconds, action, function, arguments)

    monkeypatch.setattr(Worker, "request", watched)
    data = toys.classifier_data(60)
    bundle = optimize(toys.classifier(), {key: np.concatenate([a, a]) for key, a in data.items()})
    held_out = seen["Scoring", "read"]
    assert len(held_out) == 45
    assert len(seen["Building", "apply_passes"]) == len(seen["Trying", "read"]) == 15
    assert seen["Timing", "warm_up"]
    # "Loading" only looks at the shapes of the source's answers, to tell the task.
    allowed = {("Scoring", "read"), ("Checking", "read"), ("Loading", "answer_samples")}
    assert {step for step, rows in seen.items() if rows & held_out} <= allowed
    tried = trials(bundle)
    kinds = (DYNAMIC, PER_TENSOR, WEIGHTS, "openvino int8-static", "openvino fp32")
    assert {f"{kind} 1x64" for kind in kinds} < set(tried)
    assert len(seen["Calibrating", "write_plan"]) == 15
    assert all(trial.milliseconds > 0 for trial in tried.values())
    assert bundle.speedup >= 1


@pytest.mark.usefixtures("uncalibrated_only")
@pytest.mark.parametrize(("low", "finalists"), [(-0.05, 2), (0.005, 1)])
def test_only_a_failure_that_may_be_chance_gives_a_second_one(
    optimize, speeds, monkeypatch, low, finalists
):
    def failing(*arguments):
        trial = check(*arguments)
        drop = replace(trial.drop, value=0.012, low=low, verdict="over budget")
        return dataclasses.replace(trial, drop=drop).rejected("over budget")

    check = AccuracyChecks.check
    monkeypatch.setattr(AccuracyChecks, "check", failing)
    monkeypatch.setattr(selection, "_is_closer", lambda *_: False)
    speeds.update({PER_TENSOR: 5, DYNAMIC: 4.5, WEIGHTS: 4.1})
    bundle = optimize(toys.classifier(), ragged(toys.classifier_data()), engines="onnxruntime")
    assert read_manifest(bundle.path).search.finalists == finalists
    assert trials(bundle)[WEIGHTS].outcome == "unchecked"


@pytest.mark.usefixtures("uncalibrated_only")
def test_a_fast_but_ruined_candidate_loses_and_is_named(optimize, speeds):
    speeds.update({PER_TENSOR: 5, DYNAMIC: 4, "onnxruntime fp32": 1.5})
    bundle = optimize(toys.outlier_classifier(), ragged(toys.outlier_data()), engines="onnxruntime")
    assert (bundle.precision, bundle.speedup) == ("fp32", 1.5)
    assert trials(bundle)[PER_TENSOR].outcome == "over budget"
    rejected = bundle.summary()["fastest_rejected"]
    assert rejected["recipe"]["passes"][-1] == "int8-dynamic-per-tensor"
    assert float(rejected["budget_needed"].removesuffix("%")) > 30


@pytest.mark.usefixtures("uncalibrated_only")
def test_a_tie_goes_to_the_more_accurate_and_batch_mates_change_nothing(optimize, speeds, tmp_path):
    speeds.update({PER_TENSOR: 3.05, DYNAMIC: 3})
    model = toys.text_encoder()
    wide = toys.normal(64, 64, seed=1, scale=0.1) * np.where(np.arange(64) == 0, 40, 1)
    model.graph.initializer[4].raw_data = wide.astype(np.float32).tobytes()
    folder = toys.text_folder(tmp_path / "model")
    toys.save(model, folder / "onnx" / "model.onnx")
    (tmp_path / "texts.txt").write_text("\n".join(toys.sentences()))
    only = {"engines": "onnxruntime", "precisions": "int8"}
    budget = "20%" if this_host().int8_saturates else "1%"  # 7-bit weights lose more
    bundle = optimize(folder, tmp_path / "texts.txt", max_drop=budget, **only)
    tried = trials(bundle)
    assert tried[DYNAMIC].distance < tried[PER_TENSOR].distance
    assert (tried[DYNAMIC].outcome, tried[PER_TENSOR].outcome) == ("winner", "slower")
    assert bundle.verdict == "proven within budget"
    # 3 times as fast on one row, where a further row costs the source a quarter of a call.
    assert read_manifest(bundle.path).variants[0].recipe.largest_batch in (8, 9)
    session = onnxsmith.load(bundle)
    ids = np.arange(1, 51).reshape(10, 5)

    def run(rows):
        return session.run(None, {"input_ids": rows, "attention_mask": np.ones_like(rows)})[0]

    np.testing.assert_array_equal(run(ids[:4])[2:3], run(ids[2:3]))
    with pytest.warns(onnxsmith.OnnxsmithWarning, match=r"Such calls run on .* \(source\)"):
        assert not np.array_equal(run(ids)[2:3], run(ids[2:3]))


@pytest.mark.usefixtures("uncalibrated_only")
def test_require_proof_refuses_what_is_only_measured(optimize, speeds):
    speeds["onnxruntime fp32"] = 2
    options = {"engines": "onnxruntime", "precisions": "fp32", "require_proof": True}
    bundle = optimize(toys.classifier(), ragged(toys.classifier_data()), **options)
    assert trials(bundle)["onnxruntime fp32"].outcome == "not proven"
    assert bundle.speedup == 1
    needed = bundle.summary()["fastest_rejected"]["budget_needed"]
    again = optimize(toys.classifier(), ragged(toys.classifier_data()), max_drop=needed, **options)
    assert (again.speedup, again.verdict) == (2, "proven within budget")


def test_where_int8_is_slower_fp32_wins_and_the_result_says_so(optimize, speeds, capsys):
    data = {"pixels": toys.normal(20, 3, 16, 16)}
    bundle = optimize(toys.convolutions(), data, engines="onnxruntime")
    assert trials(bundle)["onnxruntime int8-nncf 1x3x16x16"].outcome == "slower"
    assert (bundle.precision, bundle.drop) == ("fp32", 0)
    show_result(bundle.path)
    assert "INT8 is slower than FP32" in capsys.readouterr().out


def test_the_terminal_shows_a_few_candidates_unless_it_is_verbose(kernel_bundle, capsys):
    names = [str(trial.recipe) for trial in read_manifest(kernel_bundle).trials]
    assert len(names) > 5

    def rows(verbose):
        show_result(kernel_bundle, verbose)
        lines = capsys.readouterr().out.splitlines()
        return [line for line in lines if line.strip().startswith("onnxruntime")], lines

    few, lines = rows(verbose=False)
    assert len(few) == 5 and sum("winner" in row or "fallback" in row for row in few) == 3
    assert f"--verbose and the report list {len(names) - 5} more." in lines
    assert len(rows(verbose=True)[0]) == len(names)


def test_the_terminal_ends_with_a_command_that_runs(int8_bundle, capsys):
    show_result(int8_bundle.path)
    program, *words = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert program == "onnxsmith"
    assert main([*words, "--starts", "2", "--duration", "0.1s"]) == 0


def test_scores_beside_boxes_survive(optimize, speeds):
    static, per_tensor = "openvino int8-static rewritten buckets=2", f"{PER_TENSOR} rewritten"
    speeds.update({static: 1.5, per_tensor: 1.9})
    feeds = ragged({"x": toys.normal(200, toys.FEATURES)})
    bundle = optimize(toys.boxes_and_scores(), feeds, precisions="int8", max_drop="5%")
    tried = trials(bundle)
    assert (tried[static].outcome, tried[per_tensor].outcome) == ("winner", "over budget")
    feed = {"x": toys.normal(50, toys.FEATURES, seed=9)}
    [found], [expected] = (
        onnxsmith.load(bundle).run(None, feed),
        toys.reference(toys.boxes_and_scores(), feed),
    )
    np.testing.assert_allclose(found[:, 4], expected[:, 4], atol=0.03)


@pytest.mark.usefixtures("uncalibrated_only")
@pytest.mark.cold
def test_a_crash_and_a_hang_are_rejected_trials(optimize, speeds, monkeypatch):
    monkeypatch.setattr(Executor, "timeout_for", lambda *_: 6)
    speeds.update({PER_TENSOR: 5, DYNAMIC: 4, WEIGHTS: 2})
    fates = {PER_TENSOR: signal.SIGSEGV, DYNAMIC: signal.SIGSTOP}
    hold = Worker.hold

    def doomed(worker, seconds, make, model):
        hold(worker, seconds, make, model)
        if fate := fates.get(str(model.recipe)):
            os.kill(worker.process_id, fate)

    monkeypatch.setattr(Worker, "hold", doomed)
    others = set(psutil.Process().children())  # other tests' fork server
    tried = trials(
        optimize(toys.classifier(), ragged(toys.classifier_data()), engines="onnxruntime")
    )
    assert (tried[PER_TENSOR].outcome, tried[PER_TENSOR].reason) == (
        "failed",
        "it crashed (SIGSEGV)",
    )
    assert tried[DYNAMIC].reason == "it gave no answer within 6 s"
    assert tried[WEIGHTS].outcome == "winner"
    assert set(psutil.Process().children()) <= others


@pytest.mark.usefixtures("uncalibrated_only")
def test_nan_is_a_rejected_trial(optimize, speeds):
    # Rounding takes the product below 1, and the root of what is left is no number.
    model = toys.model(
        """g (float[n, 128] x) => (float[n, 128] y) {
            product = MatMul(x, w)
            gap = Sub(product, x)
            raised = Add(gap, margin)
            y = Sqrt(raised)
        }""",
        w=np.eye(128),
        margin=1e-5,
    )
    tried = trials(optimize(model, ragged({"x": toys.normal(200, 128)}), engines="onnxruntime"))
    assert tried[DYNAMIC].outcome == "failed"
    assert "NaN or infinity in 'y'" in tried[DYNAMIC].reason


@pytest.mark.parametrize("stop", ["interrupt", "time limit", "error"])
def test_after_a_stop_the_best_so_far_is_checked_and_shipped(
    optimize, speeds, transcript, monkeypatch, stop
):
    speeds["openvino fp32 buckets=2"] = 2

    def stop_now(activity):
        if activity.startswith("Trying openvino int8-static"):
            raise KeyboardInterrupt if stop == "interrupt" else OSError("the disk is full")

    def run_out_of_time(message):
        if message.startswith("Tried openvino fp32"):
            monkeypatch.setattr(Clock, "spent", 599)  # into what is kept back for the check

    if stop == "time limit":
        transcript.say = run_out_of_time
    else:
        transcript.on_activity = stop_now
    options = {"engines": "openvino", "precisions": ["fp32", "int8"]}
    bundle = optimize(toys.classifier(), ragged(toys.classifier_data()), **options)
    manifest = read_manifest(bundle.path)
    assert (manifest.search.stopped_by, manifest.variants[0].drop.samples) == (stop, 69)  # rows
    assert onnxsmith.load(bundle, strict=True).info.engine == "openvino"


def test_a_check_that_is_interrupted_and_repeated_is_one_finalist(optimize, speeds, transcript):
    speeds["openvino fp32 1x64"] = 2
    transcript.press_ctrl_c_at("Checking")
    bundle = optimize(toys.classifier(), toys.classifier_data(), precisions="fp32")
    search = read_manifest(bundle.path).search
    assert (bundle.engine, search.stopped_by, search.finalists) == ("openvino", "interrupt", 1)


def test_an_early_stop_leaves_an_earlier_bundle(optimize, int8_bundle, transcript, tmp_path):
    shutil.copytree(int8_bundle, tmp_path / "out")
    with pytest.raises(onnxsmith.OnnxsmithError, match="stays as it was"):
        optimize(toys.classifier(), toys.classifier_data(), engines="onnxruntime", time_limit=0.1)
    transcript.press_ctrl_c_at("Building")
    with pytest.raises(KeyboardInterrupt):
        optimize(toys.classifier(), toys.classifier_data(), engines="onnxruntime")
    assert onnxsmith.load(tmp_path / "out", strict=True).info.precision == "int8"


def test_without_data_only_fp32_runs_and_it_says_so(optimize, speeds, transcript):
    speeds["openvino fp32"] = 2
    bundle = optimize(toys.classifier(), None)
    assert {trial.recipe.precision for trial in trials(bundle).values()} == {"fp32"}
    assert (bundle.engine, bundle.drop) == ("openvino", None)
    assert bundle.verdict.startswith("not measured")
    assert "generated inputs" in transcript.warnings[0]


@pytest.mark.parametrize("shape", [[1, 8], [1, -1]])
def test_a_baked_in_batch_is_found_and_said(optimize, speeds, transcript, shape):
    optimize(toys.baked_in_batch(shape), None, engines="onnxruntime")
    assert any("has the batch size baked in" in warning for warning in transcript.warnings)


@pytest.mark.parametrize(
    ("broken", "left"), [("openvino", "onnxruntime"), ("onnxruntime", "openvino")]
)
def test_the_search_goes_on_without_an_engine(
    optimize, speeds, transcript, tmp_path, monkeypatch, broken, left
):
    (tmp_path / f"{broken}.py").write_text("raise ImportError('not installed')")
    monkeypatch.syspath_prepend(tmp_path)
    speeds[f"{left} fp32"] = 2
    bundle = optimize(toys.classifier(), None)
    assert (bundle.engine, bundle.speedup) == (left, 2)
    assert any(f"pip install {broken}" in warning for warning in transcript.warnings)


def test_an_engine_that_cannot_run_the_model_is_a_failed_trial(optimize, speeds):
    model = toys.model("g (string[n] text) => (float[n] y) {y = Cast<to=1>(text)}")
    bundle = optimize(model, {"text": np.arange(20).astype(str)}, precisions="fp32")
    assert "not a tensor of numbers" in trials(bundle)["openvino fp32"].reason
    assert onnxsmith.load(bundle).run(None, {"text": np.array(["2.5"])})[0].tolist() == [2.5]


def test_a_metric_decides_and_no_sample_is_kept_if_so_asked(optimize, speeds):
    def right(outputs, labels):
        return np.mean(outputs["logits"].argmax(axis=1) == labels)

    speeds["onnxruntime fp32"] = 2
    data = toys.classifier_data(40)
    options = {"engines": "onnxruntime", "precisions": "fp32", "keep_samples": False}
    bundle = optimize(toys.classifier(), data, metric=right, **options)
    summary = bundle.summary()
    assert (summary["drop"]["score"], summary["drop"]["source"]) == ("right", 1)
    assert not summary["holds_samples"]
    kept = [array for path in bundle.path.rglob("*.npz") for array in np.load(path).values()]
    assert kept
    assert not any(np.isin(array, data["x"]).any() for array in kept)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"x": [[1], [1, 2]]}, {}, "give a list of dicts"),
        ({"wrong": np.ones((20, 64))}, {"engines": "onnxruntime"}, "^the given data.npz: has no"),
        (None, {"seed": 0.5}, "The seed is 0.5"),
    ],
)
def test_mistakes_in_python(optimize, data, options, message):
    with pytest.raises(onnxsmith.InputError, match=message):
        optimize(toys.classifier(), data, **options)
