"""`predict`, `encode` and `rank`: every form of input, in any number, gives what `run` gives."""

import io
import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageSequence

import onnxsmith
from onnxsmith import InputError
from onnxsmith.bundle.batch_trial import BatchTrial

import toy_tasks
import toys
from serving import STORED


@pytest.fixture
def colours(tmp_path):
    return onnxsmith.load(toys.colour_folder(tmp_path / "colours") / "model.onnx")


@pytest.fixture
def embedder(tmp_path):
    return onnxsmith.load(toy_tasks.embedder(tmp_path / "m", {"query": "w1 ", "passage": "w2 "}))


def texts(count):
    return [toy_tasks.words(seed, 1 + seed % 17) for seed in range(count)]


def test_every_form_of_an_image_gives_the_answer_of_run(colours, tmp_path, cli):
    frame = np.random.default_rng(0).integers(0, (250, 100, 40), (12, 20, 3), np.uint8)
    (image := Image.fromarray(frame)).save(path := tmp_path / "red.png")
    [expected] = json.loads(cli("run", "colours/model.onnx", path, "--json").out)["answers"]
    assert expected.pop("input") and expected["classes"][0]["label"] == "red"
    content, with_alpha = path.read_bytes(), np.dstack([frame, frame[..., 0]])
    forms = [
        path,
        str(path),
        content,
        io.BytesIO(content),
        image,
        Image.open(path),
        frame,
        with_alpha,
    ]
    assert colours.predict(forms) == [expected] * len(forms)
    assert (
        colours.predict(frame[..., ::-1], bgr=True) == colours.predict(path, bgr=True) == expected
    )
    assert colours.predict(np.stack([frame] * 2)) == [expected] * 2
    assert colours.predict(frame[..., 0]) == colours.predict(image.getchannel(0))
    assert colours.predict([]) == []


def test_a_camera_may_reuse_its_array(colours):
    def camera():
        frame = np.zeros((8, 8, 3), np.uint8)
        for number in range(30):
            frame[:] = 255 * np.eye(3)[number % 3]
            yield frame

    assert [each["classes"][0]["index"] for each in colours.predict(camera())] == [0, 1, 2] * 10


def test_each_page_of_a_pillow_image_gets_its_own_answer(colours, tmp_path):
    first, *pages = (Image.new("RGB", (8, 8), name) for name in ("red", "green", "blue") * 4)
    first.save(tmp_path / "a.tiff", append_images=pages, save_all=True)
    answers = colours.predict(ImageSequence.Iterator(Image.open(tmp_path / "a.tiff")))
    assert [each["classes"][0]["index"] for each in answers] == [0, 1, 2] * 4


def test_no_text_of_a_dict_is_lost(embedder, tmp_path):
    assert embedder.predict({"id": "a", "text": "w1", "label": "b"}) == embedder.predict("w1")
    with pytest.raises(InputError, match="'title', 'text'"):
        embedder.predict({"title": "w2", "text": "w1"})
    reranker = onnxsmith.load(toy_tasks.reranker(tmp_path / "r"))
    assert reranker.predict({"text": "good", "query": "w1"}) == reranker.predict(("w1", "good"))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (io.BytesIO(), "Rewind it"),
        (io.StringIO("a"), "open as text"),
        (Image.new("F", (8, 8), 0.5), "not in 0..255"),
        ("no such.jpg", "'no such.jpg' is no file"),
        (b"not an image", "Input 0: is not a readable image"),
        (np.zeros((3, 8, 8), np.float32), "float32 of shape .3, 8, 8.*`run`"),
        ([np.zeros((8, 8, 3), np.uint8), None], "Input 1: is a NoneType"),
    ],
)
def test_what_is_no_image_is_named(colours, given, message):
    with pytest.raises(InputError, match=message):
        colours.predict(given)


@pytest.mark.parametrize("given", [b"bytes", [3], ["a", float("nan")], "\ud800", [("a", "b")]])
def test_a_text_models_errors_speak_of_text(embedder, given):
    with pytest.raises(InputError, match=r"Input \d.*(text|Unicode)") as caught:
        embedder.encode(given)
    assert "image" not in str(caught.value)


def test_each_method_says_what_it_is_for(colours, int8_bundle):
    with pytest.raises(InputError, match="`encode` is for the task embedding"):
        colours.encode([])
    with pytest.raises(InputError, match="`rank` is for the task reranking"):
        colours.rank("a", ["b"])
    with pytest.raises(InputError, match=r"no preprocessing.*`run`"):
        onnxsmith.load(int8_bundle).predict("a")


@pytest.mark.parametrize("model", ["plain", "kernels"])
def test_many_texts_run_in_sorted_batches_and_keep_their_order(
    model, embedder, request, monkeypatch
):
    monkeypatch.setattr(BatchTrial, "_paying_size", lambda _, sizes: sizes[-1])
    session = (
        embedder if model == "plain" else onnxsmith.load(request.getfixturevalue("kernel_bundle"))
    )
    alone = np.array([session.encode(text) for text in texts(700)])
    masks, run = [], session.run
    session.run = lambda names, feed: masks.append(feed["attention_mask"]) or run(names, feed)
    np.testing.assert_allclose(session.encode(iter(texts(700))), alone, atol=1e-4)
    assert len(masks) < 70
    assert sum(mask.sum() for mask in masks) > 0.85 * sum(mask.size for mask in masks)


def test_a_model_whose_rows_meet_is_never_batched(tmp_path):
    body = "all = ReduceMean<axes=[0]>(rows)\nlast_hidden_state = Add(rows, all)"
    table = toys.normal(len(toy_tasks.VOCABULARY), 8)
    outputs = "float[batch, tokens, 8] last_hidden_state"
    session = onnxsmith.load(toy_tasks.text_model(tmp_path, outputs, body, table))
    np.testing.assert_array_equal(session.encode(texts(200)), list(map(session.encode, texts(200))))


def test_encode_takes_the_options_of_sentence_transformers(embedder):
    plain = embedder.encode(["w1 w5", "w2 w5", "w5"])
    assert plain.dtype == np.float32 and plain.shape == (3, 32)
    np.testing.assert_array_equal(embedder.encode("w5", prompt_name="query"), plain[0])
    np.testing.assert_array_equal(embedder.encode(("w5", "w5"), prompt="w2 ")[1], plain[1])
    short = embedder.encode("w5", truncate_dim=4, normalize_embeddings=True, batch_size=8)
    np.testing.assert_allclose(short, plain[2, :4] / np.linalg.norm(plain[2, :4]), atol=1e-6)
    assert embedder.predict("w5") == {"embedding": plain[2].tolist()}
    with pytest.raises(InputError, match="no prompt named 'other'"):
        embedder.encode("w5", prompt_name="other")


def test_an_embedding_model_ranks_by_cosine_with_its_prompts(embedder):
    query, *passages = embedder.encode(["w1 w5", "w2 w6", "w2 w5"], normalize_embeddings=True)
    ranked = embedder.rank("w5", ["w6", "w5"])
    assert [each["corpus_id"] for each in ranked] == [1, 0]
    assert [each["score"] for each in ranked] == pytest.approx(passages[::-1] @ query)


def test_memory_does_not_grow_with_the_number_of_texts(embedder):
    def peak(count):
        given = texts(100) * (count // 100)
        tracemalloc.start()
        size = embedder.encode(given).nbytes
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most - size

    peak(200)
    assert peak(15_000) < 1.3 * peak(5000)


def test_threads_share_a_session(embedder):
    expected = embedder.encode(texts(40))
    with ThreadPoolExecutor(4) as threads:
        for found in threads.map(embedder.encode, [texts(40)] * 12):
            np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore::onnxsmith.OnnxsmithWarning")
def test_stored_bundles_predict():
    assert onnxsmith.load(STORED / "text").encode(["w1", "w2 w3"]).shape == (2, 64)
    assert "detections" in onnxsmith.load(STORED / "boxes").predict(Image.new("RGB", (50, 40)))


def test_a_plain_file_answers_tensors_with_tensors(colours, tmp_path, cli):
    np.save(tmp_path / "x.npy", toys.normal(2, 3, 8, 8))
    answers = json.loads(cli("run", "colours/model.onnx", "x.npy", "--json").out)["answers"]
    assert [list(each["outputs"]) for each in answers] == [["logits"]] * 2


def test_a_long_run_shows_progress_and_leaves_its_answers_so_far(
    embedder, tmp_path, cli, monkeypatch
):
    monkeypatch.setattr("onnxsmith.cli.run._FIRST_NOTE", 0)
    (tmp_path / "texts.txt").write_text("\n".join(texts(300)))
    printed = cli("run", "m/model.onnx", "texts.txt", "--json")
    timing = json.loads(printed.out)["timing"]
    assert timing["milliseconds"] > timing["model_milliseconds"] > 0
    assert "Answered 1 in" in printed.err and "from raw input to answer" in printed.err

    def run(session, names, feed):
        if (feed["input_ids"] == toy_tasks.VOCABULARY.index("oslo")).any():
            raise onnxsmith.OnnxsmithError("The device is gone.")
        return own_run(session, names, feed)

    own_run = onnxsmith.Session.run
    monkeypatch.setattr(onnxsmith.Session, "run", run)
    inputs = ("m/model.onnx", "w1", "w2", "oslo")
    document = json.loads(cli("run", *inputs, "--json", status=1).out)
    assert len(document["answers"]) == 2 and "gone" in document["error"]
    (tmp_path / "out.jsonl").write_text("earlier")
    cli("run", *inputs, "-o", "out.jsonl", status=1)
    assert (tmp_path / "out.jsonl").read_text() == "earlier"
    assert len((tmp_path / "out.partial.jsonl").read_text().splitlines()) == 2


@pytest.mark.reports
def test_both_towers_are_in_one_bundle(tmp_path, speeds, transcript, cli):
    images = sorted(toys.colour_images(tmp_path / "images", 12).rglob("*.png"))
    word_of = {"red": "ann", "green": "lee", "[bold]blue": "oslo"}
    rows = [f"{p.relative_to(tmp_path)},{word_of[p.parent.name]}" for p in images]
    (tmp_path / "captions.csv").write_text("\n".join(["file,caption", *rows]))
    speeds["onnxruntime fp32 1x3x16x16"] = 2
    model, options = toy_tasks.towers(tmp_path / "clip").parent, {"engines": "onnxruntime"}
    bundle = onnxsmith.optimize(model, tmp_path / "captions.csv", output="out", **options)
    assert any("image-to-text top-1; the source has 1" in line for line in transcript.said)
    assert bundle.summary()["text_tower"] and "The text tower runs as" in bundle.report.read_text()
    for session in map(onnxsmith.load, (bundle, model / "vision_model.onnx")):
        assert session.encode(["lee", images[-1], str(images[0])]).argmax(axis=1).tolist() == [
            1,
            0,
            2,
        ]
        assert session.rank(images[-1], ["oslo", "ann", "lee"])[0]["corpus_id"] == 1
    answers = json.loads(cli("run", "out", "lee", images[-1], "--json").out)["answers"]
    assert [np.argmax(each["embedding"]) for each in answers] == [1, 0]
