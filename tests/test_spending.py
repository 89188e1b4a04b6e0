"""Whole searches that change the structure, stop a check early, or take unlabelled samples."""

import csv
import json
from types import SimpleNamespace

import numpy as np
import pytest
import toy_structures as spare

import onnxsmith
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.bundle.summary import winning_trial
from onnxsmith.cli.results import show_result
from onnxsmith.data.split import further_sets
from onnxsmith.data.texts import Text
from onnxsmith.evaluation.loaded_model import Timing
from onnxsmith.evaluation.timer import Timer
from onnxsmith.search import held_out
from onnxsmith.search.label_file import offer_changed_samples
from onnxsmith.search.steps import knobs
from onnxsmith.tasks.classification.scores import Top1
from onnxsmith.tasks.classification.task import Classification
from onnxsmith.tasks.rows import softmax

import toy_transformers as nets
import toys
from conftest import fix_speeds

FLOAT = {"engines": "onnxruntime", "precisions": "fp32"}
DYNAMIC = "onnxruntime int8-dynamic 1x64"


@pytest.fixture
def shown(capsys):
    def shown(bundle):
        show_result(bundle.path)
        return " ".join(capsys.readouterr().out.split())

    return shown


def time_by_work(monkeypatch, slow_path=1.5):
    """A smaller image is quicker, and a cascade's time depends on the samples that it is given."""

    def speed(recipe, timer):
        if recipe.cascade:
            is_hard = next(timer.samples.feeds())["pixels"].mean() < 0.1
            return slow_path if is_hard else 9
        return 10 if "resized" in str(recipe) else 2 if recipe.passes else 1

    def measure(timer, processes, *_):
        return [[Timing(timer.seconds_per_call / speed(p.recipe, timer))] * 9 for p in processes]

    monkeypatch.setattr(Timer, "measure", measure)


@pytest.mark.reports
def test_a_cascade_wins_is_timed_by_its_mean_and_shows_its_slow_path(optimize, monkeypatch, shown):
    time_by_work(monkeypatch)
    bundle = optimize(spare.peak_classifier(), spare.peak_images(400), **FLOAT)
    manifest, words = read_manifest(bundle.path), shown(bundle)
    winner, drop = winning_trial(manifest), manifest.variants[0].drop
    assert winner.recipe.cascade
    assert (drop.value, drop.samples) == (0, 300)
    assert drop.distance < 0.01
    share, slow = winner.slow_path.share, winner.slow_path.speedup
    assert 0.15 < share < 0.35
    assert bundle.speedup == pytest.approx(1 / (share / slow + (1 - share) / 9))
    assert f"It is unsure of {share:.0%} of the samples" in words
    assert "the probability that moved to other classes is" in words
    assert "It is unsure of" in bundle.report.read_text(encoding="utf-8")
    fresh = spare.peak_images(40, hard=0.5, seed=1)
    session = onnxsmith.load(bundle, strict=True)
    answers = [session.run(None, {"pixels": image[None]})[0] for image in fresh["pixels"]]
    np.testing.assert_array_equal(np.argmax(answers, axis=2).ravel(), fresh["labels"])


@pytest.mark.full
@pytest.mark.parametrize("options", [{"keep_structure": True}, {"objective": "throughput"}, {}])
def test_no_cascade_wins_if_it_is_ruled_out_or_its_slow_path_is_too_slow(
    optimize, monkeypatch, options
):
    time_by_work(monkeypatch, slow_path=1.5 if options else 0.95)
    bundle = optimize(spare.peak_classifier(), spare.peak_images(400), **FLOAT, **options)
    trials = read_manifest(bundle.path).trials
    assert bundle.speedup == 2
    assert any("resized" in str(each.recipe) for each in trials) != ("keep_structure" in options)
    reasons = [each.reason for each in trials if each.recipe.cascade]
    assert reasons == ["on the inputs that it is unsure of, it is slower than the source"] * (
        not options
    )


@pytest.mark.full
def test_the_right_class_is_not_enough_if_the_probabilities_move_far(optimize, monkeypatch):
    """A faint, even colour names the class, and one bright pixel makes the source sure of it."""
    time_by_work(monkeypatch)
    data = spare.peak_images(200, hard=0)
    data["pixels"] /= 10
    data["pixels"][range(200), data["labels"], 3, 3] = 0.6
    bundle = optimize(spare.peak_classifier(), data, objective="throughput", **FLOAT)
    smaller = next(t for t in read_manifest(bundle.path).trials if "resized-85%" in t.recipe.passes)
    assert (smaller.outcome, smaller.tuning_drop.value) == ("too far", 0)
    assert smaller.reason.startswith("the probability that moved to other classes is 0.")
    assert bundle.speedup == 2


@pytest.mark.full
def test_pruning_climbs_from_the_safest_and_keeps_to_the_samples_lengths(
    optimize, monkeypatch, transcript, shown
):
    def speed(name, usual):
        cut = int(name.partition("pruned-")[2][:2] or 0)
        return 2 / (1 - cut / 100) if name.startswith("onnxruntime fp32 rewritten") else usual

    fix_speeds(monkeypatch, SimpleNamespace(get=speed))
    monkeypatch.setattr(knobs, "_FEWEST_WEIGHTS", 0)
    model, texts = (
        spare.redundant_encoder(1),
        [nets.text_feed(n, tokens=8 + n % 9) for n in range(500)],
    )
    bundle = optimize(model, texts, max_drop="5%", task="outputs", **FLOAT)
    manifest = read_manifest(bundle.path)
    checked = [line.partition(":")[0][8:] for line in transcript.said if line.startswith("Checked")]
    assert checked == sorted(checked)
    assert len(checked) > 2
    assert [str(each.recipe) for each in manifest.variants[:2]] == [checked[-1], checked[0]]
    assert (manifest.variants[0].drop.samples, manifest.variants[1].drop.samples) == (375, 400)
    frontier = [each["speedup"] for each in bundle.summary()["frontier"]]
    assert frontier == sorted(frontier)
    assert 2 <= frontier[0] < bundle.speedup
    assert "0.5% buys" in shown(bundle)
    long = nets.text_feed(0, tokens=40)
    with pytest.warns(onnxsmith.OnnxsmithWarning, match="fp32 rewritten"):
        [answer] = onnxsmith.load(bundle).run(None, long)
    np.testing.assert_allclose(answer, toys.reference(model, long)[0], atol=1e-3)


@pytest.mark.parametrize(
    ("count", "unlabelled", "sizes"),
    [
        (250, 0, (0, 0, 0)),
        (700, 0, (100, 100, 0)),
        (700, 60, (100, 70, 30)),
        (700, 2000, (400, 0, 1600)),
    ],
)
def test_a_fit_gets_unlabelled_samples_first_and_only_spare_held_out_ones(count, unlabelled, sizes):
    labelled, others = (toys.samples_of([{}] * n) for n in (count, unlabelled))
    fitting, borrowed, left = further_sets(list(labelled), others, labelled)
    assert (len(fitting), borrowed, len(left)) == sizes
    assert not set(map(id, fitting)) & set(map(id, (*left, *labelled.head(count - borrowed))))


def test_a_check_ends_once_it_is_clear_and_the_source_is_read_no_further(
    optimize, speeds, monkeypatch
):
    def watched(answers, trial, processes, samples, *more):
        read.append(len(samples))
        return real(answers, trial, processes, samples, *more)

    read, real = [], held_out.Answers.read
    monkeypatch.setattr(held_out.Answers, "read", watched)
    monkeypatch.setattr(held_out, "_WORTH_A_LOOK", 0)
    speeds["onnxruntime fp32"] = 2
    data = {"x": toys.normal(1100, toys.FEATURES)}
    drop = optimize(toys.classifier(), data, task="outputs", **FLOAT).summary()["drop"]
    assert (drop["verdict"], drop["samples"], max(read)) == ("proven", 200, 200)
    drop = optimize(toys.classifier(), data, max_drop="1.8%", **FLOAT).summary()["drop"]
    assert (drop["verdict"], drop["samples"]) == ("proven", 1000)


@pytest.fixture
def with_unlabelled(optimize, speeds, monkeypatch):
    """Dynamic INT8 changes the class of a few rows that lie near a tie."""
    speeds[DYNAMIC] = 3
    monkeypatch.setattr("onnxsmith.search.space._UNCALIBRATED_INT8", ("int8-dynamic",))
    monkeypatch.setattr("onnxsmith.search.steps.precisions.may_win", lambda *_: False)

    def search(**options):
        more = {"x": toys.normal(1600, toys.FEATURES, seed=5)}
        options = {"engines": "onnxruntime", "precisions": "int8", "unlabelled": more, **options}
        return optimize(toys.classifier(), toys.classifier_data(60), max_drop="4%", **options)

    return search


def test_unlabelled_samples_give_a_proof_and_the_changed_ones_can_be_labelled(
    with_unlabelled, tmp_path
):
    path = tmp_path / "changed.csv"
    first = with_unlabelled(to_label=path).summary()["drop"]
    header, *rows = csv.reader(path.read_text(encoding="utf-8-sig").splitlines())
    assert (first["samples"], first["unlabelled"], first["verdict"]) == (45, 1200, "proven")
    assert 0 < len(rows) == first["to_label"] < 40
    # As a spreadsheet saves it, with a column of the user's own.
    lines = [[*header, "note"], *([*row[:4], f" {row[2]}", "=seen"] for row in rows)]
    path.write_text("".join(";".join(line) + "\r\n" for line in lines), encoding="utf-8-sig")
    saved, second = path.read_bytes(), with_unlabelled(to_label=path).summary()["drop"]
    assert (second["samples"], second["to_label"]) == (45, 0)
    assert second["high"] < first["high"]
    assert path.read_bytes() == saved
    path.write_text(f"key,label\n{rows[0][0]},giraffe\n")
    with pytest.raises(onnxsmith.InputError, match=r"line 2: the label 'giraffe' is none of"):
        with_unlabelled(to_label=path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unlabelled": None, "to_label": "a.csv"}, "Give those too"),
        ({"to_label": "a.txt"}, "ends in .csv"),
        ({"metric": len}, "not with a --metric"),
        ({"unlabelled": "missing.npz"}, "missing.npz"),
    ],
)
def test_mistakes_with_unlabelled_samples(with_unlabelled, options, message):
    with pytest.raises(onnxsmith.InputError, match=message):
        with_unlabelled(**options)


def test_a_text_to_label_stays_text_and_earlier_labels_stay(tmp_path):
    steps = SimpleNamespace(
        prepare=lambda t: SimpleNamespace(feeds=[{"x": np.array(list(t.encode()))}])
    )
    texts = ['=HYPERLINK("x")', "same", "a,\nb; ü"]
    job = SimpleNamespace(
        task=Classification(0, 2, True, ("crane", "Crane")),
        score=Top1({"0": 0, "1": 1}, 2),
        split=SimpleNamespace(unlabelled=[Text("", (text,), None, steps) for text in texts]),
    )
    sides = [[[[np.eye(2)[[n]]]] for n in classes] for classes in ((0, 1, 1), (1, 1, 0))]
    (path := tmp_path / "changed.csv").write_text(
        "To do;;\nLabel;Key;Input;One answer\nyes;s0;old;\n"
    )
    assert [offer_changed_samples(path, job, sides) for _ in range(2)] == [2, 0]
    with path.open(encoding="utf-8-sig", newline="") as file:
        title, *rows = csv.reader(file)
    assert title[0] == "To do"
    assert rows[1] == ["yes", "s0", "old", ""]
    assert rows[2][3] == "crane (0)"
    assert [row[2] for row in rows[2:]] == [f"'{texts[0]}", texts[2]]


def test_the_flags_reach_the_search(cli, speeds, tmp_path):
    toys.save(toys.classifier(), tmp_path / "m.onnx")
    np.savez("labelled.npz", **toys.classifier_data(40))
    np.savez("more.npz", x=toys.normal(60, toys.FEATURES))
    speeds["onnxruntime fp32"] = 2
    flags = "--data labelled.npz --unlabelled more.npz --to-label new.csv --keep-structure --json"
    only = ("--engine", "onnxruntime", "--precision", "fp32")
    summary = json.loads(cli("optimize", "m.onnx", *flags.split(), *only).out)
    assert (summary["search"]["keep_structure"], summary["drop"]["unlabelled"]) == (True, 30)
    assert (tmp_path / "new.csv").read_text(encoding="utf-8-sig").startswith("key,input,")


@pytest.mark.parametrize("sharpness", [0.8, 1.6])
def test_a_model_that_is_less_sure_than_it_should_be_is_expected_to_lose_more(sharpness):
    logits = toys.normal(1000, 5, scale=2)
    labels = (sharpness * logits + np.random.default_rng(0).gumbel(size=logits.shape)).argmax(
        axis=1
    )
    samples = [SimpleNamespace(label=label) for label in labels]
    score = Top1({str(n): n for n in range(5)}, 5)
    fitted = score.fitted([[[row[None]]] for row in softmax(logits)], samples, None)
    assert fitted.drop_per_forecast == pytest.approx(sharpness * score.drop_per_forecast, rel=0.12)
