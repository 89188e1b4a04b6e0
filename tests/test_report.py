"""A bundle's report: what it says, what it keeps out, and how a real browser shows it."""

import base64
import html
import json
import re
import shlex
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

import onnxsmith
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.cli.main import _parser
from onnxsmith.data.samples import Samples
from onnxsmith.data.texts import Text
from onnxsmith.engines.base import Kernel
from onnxsmith.model.graph_files import signature_of
from onnxsmith.model.layer_weights import layer_weights
from onnxsmith.progress import reporting_to
from onnxsmith.quantities import format_figure
from onnxsmith.registry.registry import Registry
from onnxsmith.report import snippets
from onnxsmith.report.bundle_page import Material, bundle_page
from onnxsmith.report.changes import Changes
from onnxsmith.report.operators import families
from onnxsmith.tasks.classification.scores import Top1
from onnxsmith.tasks.classification.task import Classification
from onnxsmith.tasks.embedding.task import Embedding
from onnxsmith.tasks.outputs import AnyOutputs
from onnxsmith.tasks.predictions import Predictions
from onnxsmith.workflows import reporting

import toys
from conftest import Transcript, fix_speeds
from serving import STORED, published
from toy_detectors import detector, scenes

pytestmark = pytest.mark.reports
HOSTILE = '<img src=x onerror="document.title=1">{{7*7}}$x$&amp;'
INT8 = {"engines": "openvino", "precisions": "int8", "max_drop": "30%"}


class AnyInt8Wins(dict):
    def get(self, recipe, otherwise):
        return 3 if re.match(r"openvino int8-static[ x\d]*$", recipe) else otherwise


def optimized(model, data, output, **options):
    with pytest.MonkeyPatch.context() as monkeypatch, reporting_to(transcript := Transcript()):
        fix_speeds(monkeypatch, AnyInt8Wins())
        monkeypatch.setenv("ONNXSMITH_CACHE", str(output.parent / "cache"))
        bundle = onnxsmith.optimize(model, data, output=output, **INT8 | options)
    assert bundle.precision == "int8" and bundle.report, transcript.warnings
    return bundle


@pytest.fixture(scope="module")
def images_bundle(tmp_path_factory):
    """A classifier of images, with markup in every name that a user can choose."""
    folder = tmp_path_factory.mktemp("report")
    model = toys.save(toys.convolutions(2), folder / "model" / f"{HOSTILE}.onnx")
    names = {"id2label": {str(index): f"{index}</p>{HOSTILE}" for index in range(3)}}
    (model.parent / "config.json").write_text(json.dumps(names))
    for index in range(20):
        pixels = np.random.default_rng(index).integers(0, 256, (20, 30, 3), np.uint8)
        (folder / "my images").mkdir(exist_ok=True)
        Image.fromarray(pixels).save(
            folder / "my images" / f"{index}{HOSTILE}.jpg", comment="private"
        )
    return optimized(
        model, folder / "my images", folder / "it's.bundle", mean=[-0.5], seed=3, keep_samples=True
    )


def section(page, name):
    [markup] = re.findall(f'id="{name}".*?</(?:section|header)>', page, re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def code(page, name):
    return html.unescape(re.search(f'id="{name}".*?<code>(.*?)</code>', page, re.DOTALL)[1])


def test_the_report_says_what_the_manifest_holds(images_bundle):
    page, manifest = images_bundle.report.read_text(), read_manifest(images_bundle.path)
    drop, budget = manifest.variants[0].drop, manifest.search.budget
    verdict = section(page, "verdict")
    for fact in ("3.00 times as fast", images_bundle.verdict, manifest.variants[0].host.cpu):
        assert fact in verdict
    assert f"{budget.format(drop.low)} to {budget.format(drop.high)}" in verdict
    assert all(str(trial.recipe) in section(page, "trials") for trial in manifest.trials)
    assert "Share of INT8's loss" in section(page, "modules") and "in INT8" in section(
        page, "modules"
    )
    assert re.search(r"convolution [\d.]+ \w*Conv .* Convolution", section(page, "operators"))
    assert section(page, "samples").count(f"{HOSTILE}.jpg") == 6


def test_the_page_holds_no_markup_path_or_metadata_of_the_users(images_bundle):
    page = images_bundle.report.read_text()
    assert "<img src=x" not in page and "</p><img" not in page
    assert str(images_bundle.path.parent) not in page
    assert all(url.startswith("data:") for url in re.findall(r'(?:src|srcset|href)="(.*?)"', page))
    images = re.findall(r'jpeg;base64,(.*?)"', page)
    assert len(images) == 6 and not any(b"private" in base64.b64decode(each) for each in images)


def test_its_command_and_its_code_work(images_bundle, monkeypatch):
    page = images_bundle.report.read_text()
    _, *words = shlex.split(code(page, "reproduce"))
    given = vars(_parser().parse_args(words))
    assert given == {
        "keep_samples": True,
        "command": "optimize",
        "json": False,
        "model": f"{HOSTILE}.onnx",
        "data": "my images",
        "max_drop": "30%",
        "engines": ["openvino"],
        "precisions": ["int8"],
        "mean": [-0.5],
        "seed": 3,
        "output": "it's.bundle",
    }
    monkeypatch.chdir(images_bundle.path.parent)
    frame = np.zeros((16, 16, 3), np.uint8)
    exec(code(page, "python").replace("'image.jpg'", "x"), found := {"x": frame})
    assert len(found["answer"]["classes"]) == 3


def test_the_registry_keeps_the_report(images_bundle, tmp_path):
    registry = published(Registry(tmp_path), "m", images_bundle.path)
    stored = onnxsmith.Bundle(registry.shelf.path(registry.model("m").live.digest))
    assert stored.report.read_bytes() == images_bundle.report.read_bytes()


def test_a_report_that_fails_costs_no_bundle_and_leaves_no_stale_one(
    images_bundle, tmp_path, monkeypatch, transcript
):
    monkeypatch.setattr("onnxsmith.workflows.optimize.report_of", reporting.report_of)
    monkeypatch.setattr("onnxsmith.workflows.reporting.bundle_page", lambda *_: 1 / 0)
    output = shutil.copytree(images_bundle.path, tmp_path / "b")
    sequence = toys.model("g () => (float[1] y) { y = Identity(w) }", w=[1.0])
    assert onnxsmith.optimize(sequence, output=output).report is None
    assert "no report: ZeroDivisionError" in transcript.warnings[-1]


@pytest.mark.full
def test_samples_stay_out_of_the_report_unless_asked_for(tmp_path):
    texts = [f"{sentence} zebra" for sentence in toys.sentences(40)]
    (data := tmp_path / "texts.txt").write_text("\n".join(texts))
    model = toys.text_folder(tmp_path / "model")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("onnxsmith.report.changes._ROUNDING", 0)  # with VNNI, INT8 is that near
        monkeypatch.setattr(
            AnyInt8Wins, "get", lambda _, recipe, slow: 3 if "int8" in recipe else slow
        )
        kept, left_out = (
            optimized(model, data, tmp_path / "b", keep_samples=keep).report.read_text()
            for keep in (True, False)
        )
    assert "zebra" in kept and "texts.txt, line" in kept
    assert "zebra" not in left_out and "texts.txt, line" not in left_out
    assert "--keep-samples" in code(kept, "reproduce")


@pytest.mark.parametrize("name", ["arrays", "text", "boxes"])
def test_a_page_of_any_stored_manifest_with_nothing_else_to_show(name):
    missing = Material("b", "onnxsmith", [], "No regions.", "No profile.", "No profile.", "None.")
    manifest = read_manifest(STORED / name)
    page = bundle_page(manifest, missing)
    assert section(page, "operators").count("No profile.") == 1
    rows = section(page, "trials")
    assert all(f"{number}. " in rows for number in range(1, len(manifest.trials) + 1))


def changes_of(tmp_path, task, source, bundle, texts=None):
    def stored(name, rows):
        return Predictions.write(tmp_path / name, ([[np.array([row])]] for row in rows))

    texts = texts or [f"text {number}" for number in range(len(source))]
    items = tuple(Text(f"/data/t.txt, line {n}", (t,), "1", None) for n, t in enumerate(texts))
    samples, signature = Samples("/data/t.txt", items, "texts"), signature_of(toys.classifier())
    return Changes(
        task,
        Top1({"1": 0, "2": 1}, 3),
        signature,
        samples,
        stored("a", source),
        stored("b", bundle),
    )


def test_an_overturned_answer_comes_first_and_an_unchanged_one_not_at_all(tmp_path):
    task = Classification(0, 2, False, ("no", "yes"))
    source, bundle = [[1, 0], [0.51, 0.49], [0.9, 0.1]], [[1, 0], [0.49, 0.51], [0.6, 0.4]]
    changes = changes_of(tmp_path, task, source, bundle)
    first, second = changes.largest()
    assert (first.name, first.label, second.texts) == ("t.txt, line 1", "no", ("text 2",))
    assert (first.source.lines[0], first.bundle.lines[0]) == (("no", "51.0%"), ("yes", "51.0%"))
    assert changes.overturned() == 1


def test_a_vector_is_shown_by_its_neighbours_and_an_array_by_its_worst_value(tmp_path):
    source, bundle = [[1.0, 0.1], [1, 0], [0, 1]], [[0.1, 1.0], [1, 0], [0, 1]]
    [change] = changes_of(tmp_path, Embedding(0, None), source, bundle).largest()
    assert (change.source.lines[0][0], change.bundle.lines[0][0]) == ("text 1", "text 2")
    [change] = changes_of(tmp_path, AnyOutputs(), [[1.0, 5]], [[1.1, 7]]).largest()
    assert (change.source.lines, change.bundle.lines) == (
        [("logits[0, 1]", "5")],
        [("logits[0, 1]", "7")],
    )


def test_both_engines_operators_meet_in_families():
    before = [Kernel("", name, 0.001) for name in ("FusedConv", "Conv", "Conv", "BiasGelu", "Odd")]
    after = [Kernel("", name, 0.001) for name in ("Convolution", "Convert", "FullyConnected")]
    found = {each.name: each.milliseconds for each in families(before, after)}
    assert found == {
        "convolution": (3, 1),
        "matrix product": (0, 1),
        "quantizing, casts": (0, 1),
        "element by element": (1, 0),
        "other": (1, 0),
    }


def test_precisions_are_read_from_the_graph(tmp_path):
    from onnxsmith.passes.naming import KeptFloat

    feeds = [{"x": toys.normal(4, toys.FEATURES)}]
    options = {"feeds": feeds, "kept": KeptFloat(names=("logits",))}
    for name, lowered in (("int8-dynamic", "int8"), ("int8-weights", "int8")):
        graph = toys.applied(tmp_path, toys.classifier(), "clean", name, **options)
        found = [(layer.precision, layer.count) for layer in layer_weights(graph)]
        assert (found[0][0], found[1]) == (lowered, ("fp32", 128 * toys.CLASSES))


@pytest.mark.parametrize(
    ("value", "written"), [(0, "0"), (0.01234, "0.0123"), (9.996, "10.0"), (123456, "123,000")]
)
def test_figures(value, written):
    assert format_figure(value) == written


def visit(browser, path, width):
    page, complaints = browser.new_page(viewport={"width": width, "height": 800}, offline=True), []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda request: complaints.append(request.url))
    page.goto(path.as_uri())
    assert complaints == [path.as_uri()]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    # Charts are shown at about their own size, so that their letters can be read.
    scales = "[...document.querySelectorAll('picture img')].map(i => i.width / i.naturalWidth)"
    assert all(0.75 < scale < 1.3 for scale in page.evaluate(scales))
    return page


@pytest.mark.full
@pytest.mark.parametrize("width", [1280, 360])
def test_in_a_browser(images_bundle, browser, width):
    page = visit(browser, images_bundle.report, width)
    assert page.title().startswith(HOSTILE) and page.locator("h1").inner_text() == f"{HOSTILE}.onnx"
    assert page.locator("img").count() == 2 + 6
    assert f"</p>{HOSTILE}" in page.locator(".sample").first.inner_text()
    assert page.locator("#trials tr.chosen").count() == 1


@pytest.mark.full
def test_boxes_lie_on_their_objects_in_a_browser(tmp_path, browser, monkeypatch):
    monkeypatch.setattr("onnxsmith.report.changes._ROUNDING", -1)  # this toy loses next to nothing
    coco = scenes(tmp_path / "set")
    bundle = optimized(detector("yolo"), coco, tmp_path / "b", max_drop="90%", keep_samples=True)
    page = visit(browser, bundle.report, 1280)
    labels = json.loads(coco.read_text())
    sample = page.locator(".sample").first
    [image] = (each for each in labels["images"] if f"/{each['file_name']};" in sample.inner_text())
    objects = [box["bbox"] for box in labels["annotations"] if box["image_id"] == image["id"]]
    frame = sample.locator(".boxed img").first.bounding_box()
    boxes = [each.bounding_box() for each in sample.locator(".boxed").first.locator("div").all()]
    scale = image["width"] / frame["width"]
    found = [
        [
            scale * each
            for each in (b["x"] - frame["x"], b["y"] - frame["y"], b["width"], b["height"])
        ]
        for b in boxes
    ]
    assert objects and len(found) == len(objects)
    for wanted in objects:
        assert np.abs(np.array(found) - wanted).max(axis=1).min() < 0.05 * image["width"]


@pytest.mark.full
@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_the_cpp_lines_compile_and_load_the_winner(images_bundle, build_cpp, tmp_path, engine):
    from onnxsmith.engines.loading import get_engine

    variant = read_manifest(images_bundle.path).variants[0]
    recipe = replace(variant.recipe, engine=engine, threads=1, frugal=True)
    variant = replace(variant, recipe=recipe, settings=get_engine(engine).settings(recipe))
    include, *lines = snippets.cpp_lines(variant, str(images_bundle.path))
    (source := tmp_path / "load.cpp").write_text("\n".join([include, "int main() {", *lines, "}"]))
    wheel = Path(find_spec(engine).origin).parent
    library = next(wheel.glob(f"*/lib{engine}.so.*"))
    (tmp_path / "libonnxruntime.so.1").symlink_to(library)
    paths = (f"-Wl,-rpath,{each}" for each in (tmp_path, library.parent))
    subprocess.run([build_cpp(source, "-isystem", wheel / "include", library, *paths)], check=True)
