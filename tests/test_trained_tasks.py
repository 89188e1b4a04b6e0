"""Trained models of each task answer as their own libraries do, and are scored as others do."""

import csv
import importlib.util
import json
import os
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from sklearn.metrics import jaccard_score, ndcg_score

import onnxsmith

from toy_tasks import FP32, source_score

pytestmark = [
    pytest.mark.full,
    pytest.mark.exports,
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.usefixtures("transcript", "one_core"),
]
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
EVERY = 1 if os.environ.get("ONNXSMITH_TEST_ALL_SAMPLES") else 20  # of so many samples, one is used


@pytest.fixture
def exported(tmp_path):
    def exported(name):
        path = onnxsmith.export(f"hf:{name}", tmp_path / "model.onnx")
        return path, onnxsmith.load(path)

    return exported


@pytest.fixture
def queries(shared, tmp_path):
    """A file of some, and each one's rows."""
    header, *lines = (shared / "data/rerank/dev.tsv").read_text().splitlines()
    groups = [list(own) for _, own in groupby(lines, lambda line: line.partition("\t")[0])][::EVERY]
    groups = [list(dict.fromkeys(own)) for own in groups]
    (path := tmp_path / "dev.tsv").write_text("\n".join([header, *(x for g in groups for x in g)]))
    return path, [list(csv.reader(own, delimiter="\t", quoting=csv.QUOTE_NONE)) for own in groups]


def test_a_reranker_is_sentence_transformers(exported, queries):
    from sentence_transformers import CrossEncoder

    path, session = exported(name := "cross-encoder/ms-marco-MiniLM-L6-v2")
    theirs, scores = CrossEncoder(name, device="cpu"), []
    for rows in queries[1]:
        query, passages = rows[0][0], [row[1] for row in rows]
        expected, found = (each.rank(query, passages) for each in (theirs, session))
        assert found == [pytest.approx(each, abs=1e-3) for each in expected]
        grades = [int(rows[each["corpus_id"]][2]) for each in expected]
        scores.append(ndcg_score([grades], [[each["score"] for each in expected]], k=10))
    assert source_score(path, queries[0]) == ("nDCG@10", np.mean(scores))


def test_retrieval_is_scored_as_sentence_transformers_does(exported, queries):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    path, session = exported(name := "intfloat/e5-small-v2")
    theirs = SentenceTransformer(name, device="cpu")
    passages = {row[1]: row[1] for rows in queries[1] for row in rows}
    texts = [*passages, " Crème BRÛLÉE in 東京 ", " ".join(passages)[:9000]]
    np.testing.assert_allclose(session.encode(texts), theirs.encode(texts), atol=1e-4)
    relevant = {rows[0][0]: {row[1] for row in rows if row[2] == "1"} for rows in queries[1]}
    prompts = {"query_prompt": "query: ", "corpus_prompt": "passage: "}
    evaluator = InformationRetrievalEvaluator(
        {q: q for q in relevant}, passages, relevant, **prompts
    )
    score = source_score(path, queries[0], query_prompt="query: ", passage_prompt="passage: ")
    assert score == ("nDCG@10", evaluator(theirs)["cosine_ndcg@10"])


def test_a_tagger_is_transformers_pipeline_and_is_scored_as_seqeval_does(
    exported, shared, tmp_path
):
    from seqeval.metrics import f1_score

    path, session = exported(name := "dslim/bert-base-NER")
    lines = (shared / "data/ner/dev.jsonl").read_text().splitlines()[::EVERY]
    records = list({tuple(r["tokens"]): r for r in map(json.loads, lines)}.values())
    texts = [" ".join(each["tokens"]) for each in records]
    texts.append(" ".join(texts[:90]))  # three windows or more
    theirs = transformers.pipeline(
        "ner", name, aggregation_strategy="first", stride=128, device="cpu"
    )
    for found, expected in zip(session.predict(texts), theirs(texts), strict=True):
        assert [(e["label"], e["start"], e["end"], e["score"]) for e in found["entities"]] == [
            (e["entity_group"], e["start"], e["end"], pytest.approx(e["score"], abs=1e-3))
            for e in expected
        ]

    def tags_of(words):
        encoded = theirs.tokenizer(words, is_split_into_words=True, return_tensors="pt")
        with torch.no_grad():
            classes = theirs.model(**encoded).logits[0].argmax(-1).tolist()
        tags = dict(reversed(list(zip(encoded.word_ids(), classes, strict=True))))
        names = (theirs.model.config.id2label[tags.get(at, 0)] for at in range(len(words)))
        return ["O" if "MISC" in each else each for each in names]

    expected = f1_score([r["ner_tags"] for r in records], [tags_of(r["tokens"]) for r in records])
    (data := tmp_path / "dev.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert source_score(path, data) == ("entity F1", expected)


IN_TRANSFORMERS_4 = """
import json, sys, transformers
from transformers.data.metrics.squad_metrics import compute_f1

ask = transformers.pipeline("question-answering", sys.argv[1], device="cpu")
asked = json.load(sys.stdin)
found = [ask(question=each["question"], context=each["context"]) for each in asked]
scores = [compute_f1(a["answers"][0]["text"], b["answer"]) for a, b in zip(asked, found)]
print(json.dumps([found, sum(scores) / len(scores)]))
"""


def test_answers_are_those_of_the_last_transformers_that_had_the_pipeline(
    exported, shared, tmp_path
):
    from huggingface_hub import snapshot_download

    path, session = exported(name := "distilbert/distilbert-base-cased-distilled-squad")
    articles = json.loads((shared / "data/qa/dev.json").read_text())["data"]
    paragraphs = [each for article in articles for each in article["paragraphs"]]
    asked = [{"context": each["context"], **own} for each in paragraphs for own in each["qas"]]
    asked = asked[:: 2 * EVERY - 1]
    asked.append(asked[0] | {"context": " ".join(each["context"] for each in paragraphs[4::-1])})
    older = ("transformers==4.57.6", "huggingface-hub==0.36.*", "tokenizers==0.22.*")
    install = ("-m", "pip", "install", "--quiet", "--no-compile", "--no-deps", "--target")
    subprocess.run([sys.executable, *install, tmp_path / "older", *older], check=True)
    folder = snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    printed = subprocess.check_output(
        [sys.executable, "-c", IN_TRANSFORMERS_4, folder],
        input=json.dumps(asked).encode(),
        env=os.environ | {"PYTHONPATH": str(tmp_path / "older")},
    )
    expected, score = json.loads(printed)
    for found, own in zip(session.predict(asked), expected, strict=True):
        assert found == pytest.approx({"text": own.pop("answer"), **own}, abs=1e-3)
    (data := tmp_path / "dev.json").write_text(json.dumps(asked))
    assert source_score(path, data) == ("SQuAD F1", score)


def test_both_towers_of_clip_give_its_vectors(tmp_path, speeds):
    letters = [chr(code) + end for code in range(97, 123) for end in ("", "</w>")]
    vocabulary = {w: n for n, w in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=32)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
    }
    words = {
        "vocab_size": 54,
        "bos_token_id": 52,
        "eos_token_id": 53,
        "max_position_embeddings": 32,
    }
    config = transformers.CLIPConfig(
        text_config=sizes | words, vision_config=sizes | {"patch_size": 56}, projection_dim=8
    )
    torch.manual_seed(0)
    model, processor = transformers.CLIPModel(config).eval(), transformers.CLIPImageProcessor()
    for part in (model, processor, tokenizer):
        part.save_pretrained(tmp_path / "clip")
    coarse = np.random.default_rng(0).integers(0, 256, (9, 9, 3), np.uint8)
    image, texts = Image.fromarray(coarse).resize((300, 240)), ["a cat", "two sleepy dogs " * 9]
    encoded = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    with torch.no_grad():
        expected = model(**encoded, **processor(image, return_tensors="pt"))
    graph = onnxsmith.export(tmp_path / "clip", tmp_path / "clip.onnx")
    bundle = onnxsmith.optimize(graph, output=tmp_path / "out", **FP32)
    for session in map(onnxsmith.load, (graph, bundle)):
        np.testing.assert_allclose(session.encode(texts), expected.text_embeds, atol=1e-4)
        np.testing.assert_allclose(session.encode([image]), expected.image_embeds, atol=5e-3)


def test_a_segmenter_of_transformers_gives_its_mask(tmp_path):
    sizes = {"hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4, "depths": [1] * 4}
    config = transformers.SegformerConfig(
        **sizes, decoder_hidden_size=16, num_labels=20, initializer_range=0.3
    )
    torch.manual_seed(0)
    model = transformers.SegformerForSemanticSegmentation(config).eval()
    processor = transformers.SegformerImageProcessor(size={"height": 64, "width": 64})
    for part in (model, processor):
        part.save_pretrained(tmp_path / "m")
    coarse = np.random.default_rng(0).integers(0, 256, (5, 5, 3), np.uint8)
    image = Image.fromarray(coarse).resize((150, 100))
    with torch.no_grad():
        outputs = model(**processor(image, return_tensors="pt"))
    [expected] = processor.post_process_semantic_segmentation(outputs, [(100, 150)])
    session = onnxsmith.load(onnxsmith.export(tmp_path / "m", tmp_path / "model.onnx"))
    assert len(expected.unique()) > 3
    assert (session.predict(image)["mask"] == expected.numpy()).mean() > 0.98


@pytest.fixture
def public():
    if not (folder := os.environ.get("ONNXSMITH_TEST_MODELS")):
        pytest.skip("ONNXSMITH_TEST_MODELS names no folder of the public models")
    return Path(folder)


def project_code(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def their_yolox(public, frame):
    detector = project_code(public / "yolox_onnx.py").YoloxONNX
    return detector(str(public / "yolox_nano.onnx"), providers=None).inference(frame)


def their_nanodet(public, frame):
    import cv2

    module, suppress = project_code(public / "nanodet_onnx.py"), cv2.dnn.NMSBoxes
    with pytest.MonkeyPatch.context() as patch:  # it was written for an older OpenCV
        patch.setattr(cv2.dnn, "NMSBoxes", lambda *own: np.reshape(suppress(*own), (-1, 1)))
        return module.NanoDetONNX(str(public / "nanodet_m_320.onnx")).inference(frame)


def their_yolov5(public, frame):
    from ultralytics.data.augment import LetterBox
    from ultralytics.utils import nms, ops

    pixels = LetterBox(640)(image=frame)[..., ::-1].transpose(2, 0, 1)[None] / 255
    session = onnxruntime.InferenceSession(public / "yolov5n.onnx")
    rows = torch.tensor(session.run(None, {"images": pixels.astype(np.float16)})[0]).float()
    scored = torch.cat([rows[..., :4], rows[..., 5:] * rows[..., 4:5]], -1).transpose(1, 2)
    [found] = nms.non_max_suppression(scored, 0.25, 0.45)
    return ops.scale_boxes((640, 640), found[:, :4], frame.shape), found[:, 4], found[:, 5]


@pytest.mark.parametrize(
    ("name", "theirs"),
    [("yolox_nano", their_yolox), ("nanodet_m_320", their_nanodet), ("yolov5n", their_yolov5)],
)
def test_a_trained_detector_gives_its_projects_boxes(
    name, theirs, public, shared, tmp_path, monkeypatch
):
    import cv2

    from onnxsmith.search.search import source_alone

    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    monkeypatch.setattr("onnxsmith.workflows.optimize.search", lambda job, _: source_alone(job))
    images = shared / "data/coco/images"
    session = onnxsmith.load(
        onnxsmith.optimize(public / f"{name}.onnx", images, output=tmp_path / "out")
    )
    gaps = []
    for path in sorted(images.iterdir())[:: EVERY // 5 + 1]:
        found = session.predict(frame := cv2.imread(str(path)), bgr=True, min_score=0.3)
        ours = np.reshape(
            [[*e["box"], e["score"], e["index"]] for e in found["detections"]], (-1, 6)
        )
        expected = np.column_stack(
            [np.reshape((own := theirs(public, frame))[0], (-1, 4)), *own[1:]]
        )
        for box in expected[expected[:, 4] > 0.45]:
            alike = ours[ours[:, 5] == box[5]]
            gaps.append(np.abs(alike[:, :4] - box[:4]).max(axis=1, initial=0).min(initial=np.inf))
    # NanoDet's sample cuts each box to whole pixels of the model's input, and then of the image.
    rounding = 2.5 * name.startswith("nanodet")
    is_near = np.array(gaps) < 5 + rounding
    print(len(gaps), np.median(gaps), is_near.mean())
    assert len(gaps) > 50 and np.median(gaps) < 1 + rounding and is_near.mean() > 0.9


@pytest.mark.parametrize("name", ["mediapipe", "selfie_segmentation"])
def test_a_trained_segmenter_is_scored_as_scikit_learn_does(name, public, shared):
    data, session = (
        shared / "data/segmentation",
        onnxruntime.InferenceSession(public / f"{name}.onnx"),
    )
    [spec], true, found = session.get_inputs(), [], []
    for path in sorted((data / "images").iterdir()):
        image = Image.open(path).convert("RGB")
        pixels = np.float32(image.resize(spec.shape[2:0:-1], Image.Resampling.BILINEAR))[None] / 255
        scores = torch.tensor(session.run(None, {spec.name: pixels})[0]).permute(0, 3, 1, 2)
        [planes] = torch.nn.functional.interpolate(scores, image.size[::-1], mode="bilinear")
        found.append(np.ravel(planes[1] > planes[0] if len(planes) > 1 else planes[0] > 0.5))
        true.append(np.ravel(Image.open(data / f"masks/{path.stem}.png")) > 0)
    expected = jaccard_score(np.concatenate(true), np.concatenate(found), average="macro")
    [result] = onnxsmith.compare(*[public / f"{name}.onnx"] * 2, data)["comparisons"]
    print(result["drop"]["source"], expected)
    assert (result["drop"]["score"], result["drop"]["source"]) == (
        "mIoU",
        pytest.approx(expected, abs=0.002),
    )
