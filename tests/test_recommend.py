"""`recommend`: its rules on made-up figures, and its course on tiny real models."""

import json
import shlex
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from msgspec.structs import replace
from test_report import visit
from test_zoo import listed

import onnxsmith
from onnxsmith.benchmarking.figures import Spread
from onnxsmith.benchmarking.running import Plan
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.cache.location import zoo_folder
from onnxsmith.data.samples import Samples
from onnxsmith.data.split import split_samples
from onnxsmith.progress import Progress
from onnxsmith.recommending import shortlist
from onnxsmith.recommending.limits import FLAGS, Limits, written
from onnxsmith.recommending.outcome import Finalist, conclude
from onnxsmith.recommending.scores import Scored
from onnxsmith.tasks.classification.scores import Top1
from onnxsmith.tasks.evidence import PairedHits, Resampled
from onnxsmith.workflows.options import short_names
from onnxsmith.zoo.listing import catalogue

import toys
from serving import STORED, serving

FACTS = dict.fromkeys(("samples", "left_out", "published", "report", "host", "created"))
FACTS |= {"seconds": 0, "warnings": ()}


def finalist(name, right, milliseconds, megabytes, classes=None, stored="arrays", slowest=None):
    hits = np.arange(1000) < right
    latency = SimpleNamespace(p50=Spread(milliseconds, milliseconds, slowest or milliseconds))
    figures = {"name": name, "engine": "", "precision": "", "latency": latency}
    figures |= {"memory": megabytes * 1e6, "size": megabytes * 1e5}
    scored = Scored(Top1(classes or {"a": 0}, 2), PairedHits(hits, hits))
    return Finalist(
        f"out/{name}.bundle", read_manifest(STORED / stored), scored, SimpleNamespace(**figures)
    )


FIELD = [
    finalist("small", 700, 5, 100),
    finalist("middle", 800, 15, 200),
    finalist("beaten", 750, 40, 300),
    finalist("large", 850, 100, 600),
]


def decided(field=FIELD, latency=None, memory=None, size=None, score=None):
    return conclude(field, Limits.parse(latency, memory, size, score), **FACTS)


@pytest.mark.parametrize(
    ("limits", "pick", "fallback"),
    [
        ({}, "large", "middle"),
        ({"latency": "50ms"}, "middle", "small"),
        ({"latency": "5ms"}, "small", None),
        ({"memory": "150MB"}, "small", None),
        ({"size": "25MB"}, "middle", "small"),
        ({"score": "75%"}, "middle", "small"),
        ({"score": 0.75, "latency": "1s"}, "large", "middle"),
    ],
)
def test_the_pick_and_its_fallback(limits, pick, fallback):
    result = decided(**limits)
    assert (result.pick, result.fallback, result.relax) == (pick, fallback, ())
    assert [each.name for each in result.measured if not each.on_frontier] == ["beaten"]
    assert (f"--fallback {pick}={fallback}" in result.serve) == bool(fallback)


def test_when_nothing_fits_each_limit_that_would_do_is_named():
    result = decided(latency="10ms", score="0.78")
    assert result.pick is None
    assert set(result.sentences[1:]) == {
        "Relax --max-latency from 10ms to 15ms (by 50%) to let in middle.",
        "Relax --min-score from 0.78 to 0.7 (by 0.08) to let in small.",
    }
    [both] = decided(latency="1ms", memory="50MB").relax
    assert (both.model, [miss.limit for miss in both.misses]) == ("small", ["latency", "memory"])


def test_a_relaxed_limit_as_printed_lets_the_model_in():
    chance = np.random.default_rng(0)
    for _ in range(300):
        figures = dict(
            zip(FLAGS, 10 ** chance.uniform((-2, 3, 2, -2), (4, 11, 11, 0)), strict=True)
        )
        misses = Limits(1e-3, 1, 1, 1).misses(figures)
        typed = Limits.parse(*(written(miss.limit, miss.needed) for miss in misses))
        assert len(misses) == 4 and not typed.misses(figures)


def test_doubts_are_said():
    field = [finalist("quick", 799, 5, 100), finalist("pick", 800, 15, 200)]
    field.append(finalist("shaky", 900, 19, 200, slowest=22))
    said = " ".join(decided(field, latency="20ms", score=0.79).sentences)
    assert "Pick: pick" in said and "may truly be 0.774" in said
    assert "quick is 3.0 times as fast, and these samples cannot tell" in said
    assert "shaky scores higher and its median meets --max-latency" in said
    assert "cannot tell" not in " ".join(decided().sentences)


def test_a_fallback_must_answer_in_the_picks_terms():
    other_classes = [FIELD[3], finalist("small", 700, 5, 100, classes={"a": 1})]
    assert "numbers the classes differently" in decided(other_classes).sentences[-1]
    pick, light = (finalist(*each, stored="text") for each in (("a", 9, 9, 9), ("b", 1, 1, 1)))
    files = {name: replace(record, sha256="0") for name, record in light.manifest.files.items()}
    stranger = Finalist(
        light.bundle, replace(light.manifest, files=files), light.scored, light.figures
    )
    assert decided([pick, light]).fallback == "b"
    assert "vectors cannot be compared" in decided([pick, stranger]).sentences[-1]


def test_a_scores_interval_is_wilsons_and_a_lead_is_paired():
    own = FIELD[1].scored.own()
    assert (own.value, own.low, own.high) == pytest.approx((0.8, 0.7741, 0.8236), abs=1e-4)
    values = np.random.default_rng(0).normal(0.5, 0.2, 400)
    first, second = (
        Scored(None, Resampled(400, lambda rows, less=less: (values[rows].mean() - less,) * 2))
        for less in (0, 0.02)
    )
    assert first.own().low < second.own().value and first.lead_over(second).low > 0


def test_cheap_facts_rule_out_but_never_the_last():
    images = [entry for entry in catalogue() if entry.task == "image-classification"]
    chosen, left_out = shortlist.shortlist(images, Limits(size=30_000_000), True)
    assert [each.name for each in chosen] == ["mobilenet-v3", "resnet-18", "resnet-50"]
    assert list(left_out) == ["vit-base"]
    assert [each.name for each in shortlist.shortlist(images, Limits(memory=1), True)[0]] == [
        "mobilenet-v3"
    ]
    spread, rest = shortlist.shortlist(catalogue(), Limits(), True)
    assert (len(spread), len(rest)) == (4, len(catalogue()) - 4)
    assert list(shortlist.too_slow({"a": 100, "b": 70, "c": 900}, Limits(latency=1))) == ["a", "c"]
    assert not shortlist.too_slow({"a": 100, "b": 70}, Limits(latency=20))


def test_models_share_a_split_whatever_their_preprocessing():
    def split(scale, tune_on=frozenset()):
        feeds = ({"x": np.array([[number * scale]])} for number in range(40))
        items = (SimpleNamespace(name=str(n), feeds=lambda f=f: [f]) for n, f in enumerate(feeds))
        return split_samples(Samples("", tuple(items), "arrays"), 0, 60, Progress(), tune_on)

    def names(split):
        return {sample.name for sample in split.calibration}

    second = split(2, first := names(split(1)))
    assert names(split(2)) != first == names(second)
    for digests in (second.tuning_digests, second.salted_digests):
        assert names(split(2, set(digests))) == first


def test_names_are_short_but_apart():
    models = ["/x/a/m.onnx", "/x/b/m.onnx", "/x/b/n.onnx", "/x/b/n.onnx", "hf:a/b", object()]
    assert short_names(models) == ["a/m.onnx", "b/m.onnx", "n.onnx", "n.onnx", "hf:a/b", "model 6"]
    assert short_names(["m.onnx", "v2/m.onnx"]) == ["m.onnx", "v2/m.onnx"]
    twins = [Finalist(f"{f.figures.name}/m.bundle", f.manifest, f.scored, f.figures) for f in FIELD]
    assert "--fallback" not in decided(twins).serve and "rename one" in decided(twins).sentences[-1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["m.onnx"], "Give --data"),
        (["--data=d.npz"], "give a --task"),
        (["m.onnx", "--data=d.npz", "--max-latency=20"], "not a duration"),
        (["m.onnx", "--data=d.npz", "--min-score=80"], "0.8 or 80%"),
        (["m.onnx", "absent.onnx", "--data=d.npz"], "absent.onnx: no such file"),
        (["m.onnx", "--data=d.npz", "-o", "m.onnx"], "is a file"),
        (["m.onnx", "--data=d.npz", "-o", "."], "not a recommendation's report"),
        (["m.onnx", "--data=d.npz"], "has no labels"),
    ],
)
@pytest.mark.cold
def test_mistakes(cli, tmp_path, flags, message):
    toys.save(toys.classifier(), tmp_path / "m.onnx")
    np.savez(tmp_path / "d.npz", x=toys.normal(20, toys.FEATURES))
    (tmp_path / "report.html").write_text("the user's own")
    running = set(psutil.Process().children())
    assert message in cli("recommend", *flags, status=2).err
    assert set(psutil.Process().children()) <= running
    assert not (tmp_path / "recommendation").exists()


@pytest.fixture
def brief_timing(monkeypatch):
    monkeypatch.setattr("onnxsmith.workflows.contest.Plan", lambda **_: Plan(starts=2, seconds=0.1))


def colour_model(depth, weights):
    """Deep ones are hundreds of times slower, which no noise can hide."""
    layers = "\n".join(f"h{n + 1} = Conv<pads=[1,1,1,1]>(h{n}, same)" for n in range(depth))
    same = np.zeros((48, 48, 3, 3))
    same[:, :, 1, 1] = np.eye(48)
    side = 96 if depth else 8
    return toys.model(
        f"""g (float[n, 3, {side}, {side}] pixels) => (float[n, 3] logits) {{
            h0 = Conv(pixels, wide)
            {layers}
            pooled = GlobalAveragePool(h{depth})
            flat = Flatten(pooled)
            logits = MatMul(flat, head)
        }}""",
        wide=np.eye(48, 3).reshape(48, 3, 1, 1),
        head=np.eye(48, 3) @ np.array(weights),
        **({"same": same} if depth else {}),
    )


@pytest.mark.full
@pytest.mark.usefixtures("brief_timing")
def test_from_a_teams_zoo_to_a_server_and_a_browser(cli, tmp_path, monkeypatch, browser):
    images = toys.colour_images(tmp_path / "photos", each=16)
    for number, name in enumerate(("red", "green", "[bold]blue")):
        (images / name).rename(images / str(number))
    models = {
        "heavy": colour_model(8, np.eye(3)),
        "light": colour_model(0, np.diag([1, 1, 0])),  # it knows no blue
        "guessing": colour_model(0, np.zeros((3, 3))),
        "broken": None,
    }
    contents = {name: m.SerializeToString() if m else b"no model" for name, m in models.items()}
    for name, content in contents.items():
        (tmp_path / f"{name}.onnx").write_bytes(content)
    manifest = [listed(content, path=f"{name}.onnx") for name, content in contents.items()]
    (tmp_path / "zoo.json").write_text(json.dumps(manifest))
    monkeypatch.setenv("ONNXSMITH_ZOO_MANIFEST", "zoo.json")
    monkeypatch.setattr("onnxsmith.zoo.listing.catalogue", list)
    flags = ("--data", images, "--engine=onnxruntime", "--precision=fp32", "-o", "my out")

    loose = json.loads(cli("recommend", "--task=classification", *flags, "--json").out)
    assert (loose["pick"], loose["fallback"], loose["samples"]) == ("zoo:heavy", "zoo:light", 36)
    light, heavy = loose["measured"]
    assert heavy["score"]["value"] == 1 and 0.5 < light["score"]["value"] < 0.85
    reasons = {each["name"]: each["reason"] for each in loose["left_out"]}
    assert "near chance" in reasons["zoo:guessing"] and "not an ONNX" in reasons["zoo:broken"]
    assert {each["name"] for each in loose["published"]} == set(models)

    with serving(tmp_path, *shlex.split(loose["serve"])[2:]) as server:
        image = next((images / "1").iterdir()).read_bytes()
        answer = server.http.post("/v1/models/heavy:predict", content=image).json()
        assert answer["answers"][0]["classes"][0]["index"] == 1
        assert server.status("heavy")["fallback"]["model"] == "light"

    for width in (1280, 360):
        page = visit(browser, tmp_path / loose["report"], width)
        assert page.locator("h1").inner_text() == "Deploy zoo:heavy"
        assert "zoo:guessing" not in page.locator("#measured").inner_text()
    assert str(zoo_folder()) not in page.content()
    page.get_by_role("link", name="zoo:light").click()
    assert page.locator("h1").inner_text() == "zoo:light"

    bundles = [each["bundle"] for each in loose["measured"]]
    between = (light["latency"]["value"] * heavy["latency"]["value"]) ** 0.5
    tight = onnxsmith.recommend(
        *bundles, data=images, max_latency=f"{between:.3f}ms", output="again"
    )
    assert (tight["pick"], tight["fallback"]) == ("light.bundle", None)
    assert tight["samples"] == 36
    out, _ = cli("recommend", *bundles, *flags, "--max-size=1B", status=1)
    assert "Relax --max-size from 1B to" in out and "to let in light.bundle" in out


@pytest.mark.full
@pytest.mark.usefixtures("brief_timing")
def test_ctrl_c_or_a_short_time_limit_still_ends_in_a_pick(tmp_path, transcript):
    models = [toys.save(toys.classifier(), tmp_path / name / "m.onnx") for name in "ab"]
    options = {
        "data": toys.classifier_data(40),
        "output": tmp_path / "out",
        "engines": "onnxruntime",
    }
    transcript.press_ctrl_c_at("Building")
    result = onnxsmith.recommend(*models, **options)
    [other] = result["left_out"]
    assert {result["pick"], other["name"]} == {"a/m.onnx", "b/m.onnx"}
    assert "interrupted" in other["reason"]

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("onnxsmith.workflows.contest._LEAST_SEARCH_SECONDS", 0.1)
        result = onnxsmith.recommend(*models, time_limit=1, **options)
    assert len(result["measured"]) == 2 and not result["left_out"]
    assert "stopped by the time limit, having verified nothing yet" in result["sentences"][-1]
    assert {path.name for path in (tmp_path / "out").glob("*.*")} == {
        "m.bundle",
        "m-2.bundle",
        "report.html",
    }
    assert not any(str(tmp_path) in page.read_text() for page in tmp_path.glob("out/*/report.html"))
