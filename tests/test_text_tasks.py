"""Reranking, retrieval, tagging and question answering, on models whose answers are known."""

import csv
import json
import random

import numpy as np
import pytest
from sklearn.metrics import ndcg_score
from tokenizers import Tokenizer

import onnxsmith
from onnxsmith import InputError
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.data.reading import open_samples
from onnxsmith.data.split import split_samples
from onnxsmith.data.windows import cut_into_windows
from onnxsmith.model.graph_files import declared_signature
from onnxsmith.tasks.question_answering.scores import word_f1
from onnxsmith.tasks.ranking import dcg
from onnxsmith.tasks.token_classification.entities import runs_of

import toy_tasks
from toy_tasks import judged_pairs, source_score, words

pytestmark = pytest.mark.usefixtures("transcript")


def table(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header.split(), *rows])
    return path


def lines(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


def sentences(count=40):
    """One in four has a wrong tag for Oslo. The data has no MISC."""
    for n in range(count):
        tags = ["B-PER", "I-PER", "O", "O", "B-LOC" if n % 4 else "B-PER", "O"]
        yield {"tokens": ["Ann", "Lee", f"w{n}", "acme", "Osloville", "w1"], "ner_tags": tags}


def questions(count=40):
    for n in range(count):
        context = f"{words(n // 2, 3 + n // 2)} Ann Lee {words(n // 2)}"
        answer = "Ann Lee" if n % 4 else "Lee"
        yield {"question": f"w{n}?", "context": context, "answers": {"text": [answer]}}


@pytest.mark.parametrize("seed", range(20))
def test_ndcg_is_scikit_learns_also_with_ties(seed):
    chance = np.random.default_rng(seed)
    grades, scores = chance.integers(0, 4, (2, chance.integers(2, 30))).astype(float)
    grades[0] += 1
    expected = ndcg_score([grades], [scores], k=10)
    assert dcg(grades, scores) / dcg(grades, grades) == pytest.approx(expected)


def test_a_reranker_ranks_and_is_scored_by_query(tmp_path, cli):
    session = onnxsmith.load(model := toy_tasks.reranker(tmp_path / "m"))
    ranked = session.rank("w1", ["w2", "good good", "good"], top_k=2, return_documents=True)
    assert [(each["corpus_id"], each["text"]) for each in ranked] == [(1, "good good"), (2, "good")]
    assert 0.9 < ranked[1]["score"] < ranked[0]["score"] < 1
    assert session.predict(("w1", "good")) == {"score": ranked[1]["score"]}
    (tmp_path / "more.txt").write_text("w2\ngood")
    answers = json.loads(cli("run", model, "w1", "good", tmp_path / "more.txt", "--json").out)
    assert [each["input"] for each in answers["answers"]] == ["w1 | good", "w1 | w2", "w1 | good"]
    assert "TCP/IP | a.json" in cli("run", model, "--text", "TCP/IP", "a.json").out
    with pytest.raises(InputError, match="takes pairs of a query and a passage"):
        session.predict(["w1", "good"])

    pairs = judged_pairs()
    scores = np.reshape(
        [each["score"] for each in session.predict([p[:2] for p in pairs])], (-1, 6)
    )
    expected = ndcg_score(np.reshape([p[2] for p in pairs], (-1, 6)), scores, k=10)
    random.Random(0).shuffle(pairs)
    assert expected < 1
    assert source_score(model, table(tmp_path / "a.csv", "query text label", pairs)) == (
        "nDCG@10",
        expected,
    )
    with pytest.raises(InputError, match="cannot tell whether the input is 'text' or its pair"):
        source_score(
            model, table(tmp_path / "c.csv", "query text label by", [(*p, "a") for p in pairs])
        )
    unlabelled = table(tmp_path / "b.csv", "query passage", [pair[:2] for pair in pairs])
    assert source_score(model, unlabelled) == ("nDCG@10 by the source's scores", 1)


def test_a_cross_encoder_of_similarities_is_scored_pair_by_pair(tmp_path):
    rows = [(words(n), " ".join(["w1", *["good"] * (n % 2)]), n % 2 + n / 100) for n in range(30)]
    data = table(tmp_path / "a.csv", "sentence1 sentence2 score", rows)
    assert source_score(toy_tasks.reranker(tmp_path / "m"), data)[0] == "Pearson"


def test_a_query_searches_all_the_passages_with_the_prompts(tmp_path):
    session = onnxsmith.load(model := toy_tasks.embedder(tmp_path / "m", {"query": "w1 w2 "}))
    pairs = judged_pairs()
    queries, passages = (list(dict.fromkeys(pair[at] for pair in pairs)) for at in (0, 1))
    grades = np.zeros((len(queries), len(passages)))
    for query, passage, grade in pairs:
        grades[queries.index(query), passages.index(passage)] = grade
    first, second = (
        session.encode(own, prompt=prompt, normalize_embeddings=True)
        for own, prompt in ((queries, "w1 w2 "), (passages, "w9 "))
    )
    data = table(tmp_path / "a.csv", "ask found grade", pairs)
    flags = {"query_column": "ask", "text_columns": "found", "label_column": "grade"}
    expected = ndcg_score(grades, first @ second.T, k=10)
    assert source_score(model, data, passage_prompt="w9 ", **flags) == ("nDCG@10", expected)


@pytest.mark.parametrize("size", [6, 150])
def test_a_querys_passages_stay_on_one_side_and_together(size, tmp_path, transcript):
    rows = [(f"w{query}", words([query, n], 5), n % 2) for n in range(size) for query in range(20)]
    steps = onnxsmith.load(model := toy_tasks.embedder(tmp_path / "m")).pipeline.steps
    data = table(tmp_path / "a.csv", "query passage label", rows)
    samples = open_samples(data, declared_signature(model), steps, tmp_path, 0)
    split = split_samples(samples, 0, 60, transcript)
    tuned, checked = ([each.group for each in side] for side in (split.calibration, split.held_out))
    assert len(set(tuned)) == 5 and set(tuned).isdisjoint(checked) and len(tuned) <= 100
    assert checked == [query for query in dict.fromkeys(checked) for _ in range(size)]


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-A I-A O I-A B-A I-B", [("A", 0, 1), ("A", 3, 3), ("A", 4, 4), ("B", 5, 5)]),
        ("S-A B-A E-A I-A U-A", [("A", 0, 0), ("A", 1, 2), ("A", 3, 3), ("A", 4, 4)]),
        ("NOUN NOUN O", [("NOUN", 0, 0), ("NOUN", 1, 1)]),
    ],
)
def test_tags_become_entities(tags, expected):
    assert list(runs_of(tags.split(), joins_plain=False)) == expected


def test_a_tagger_finds_whole_words_however_long_the_text(tmp_path):
    session = onnxsmith.load(toy_tasks.tagger(tmp_path / "m"))
    found = session.predict("w1 Ann  Lee, Osloville")["entities"]
    assert [(e["label"], e["text"], e["start"], e["end"]) for e in found] == [
        ("PER", "Ann  Lee", 3, 11),
        ("LOC", "Osloville", 13, 22),
    ]
    long = " ".join(f"{words(n, n % 5 + 1)} Ann Lee" for n in range(60))
    [many, none] = session.predict([long, ""])
    assert [each["text"] for each in many["entities"]] == ["Ann Lee"] * 60 and none == {
        "entities": []
    }


def test_entity_f1_is_the_same_from_each_form_of_file(tmp_path, transcript):
    model, records = toy_tasks.tagger(tmp_path / "m"), list(sentences())
    numbered = [r | {"ner_tags": list(map(toy_tasks.TAGS.index, r["ner_tags"]))} for r in records]
    blocks = (
        "".join(f"{w} NN B-NP {t}\n" for w, t in zip(*r.values(), strict=True)) for r in records
    )
    (conll := tmp_path / "valid.txt").write_text("\n".join(["-DOCSTART- -X- -X- O\n", *blocks]))
    for data in (
        lines(tmp_path / "a.jsonl", records),
        lines(tmp_path / "b.jsonl", numbered),
        conll,
    ):
        assert source_score(model, data) == ("entity F1", 7 / 8)
    assert any("no MISC" in line for line in transcript.said)
    with pytest.raises(InputError, match="holds a tag for each word"):
        source_score(toy_tasks.embedder(tmp_path / "e"), conll)


@pytest.mark.parametrize("seed", range(12))
def test_windows_cover_a_context_and_overlap(seed, tmp_path):
    tokenizer = Tokenizer.from_file(str(toy_tasks.answerer(tmp_path).with_name("tokenizer.json")))
    whole = tokenizer.encode(words(seed, 1 + seed % 4), words(seed, 5 + 7 * seed))
    windows = cut_into_windows(whole, 1, 20, 6)
    parts = [[window.offsets[at] for at in window.places_of(1)] for window in windows]
    assert all(len(each.ids) <= 20 and each.ids[:3] == whole.ids[:3] for each in windows)
    assert all(len(part) > 6 for part in parts[1:])
    joined = [*parts[0], *(offset for part in parts[1:] for offset in part[6:])]
    assert joined == [
        o for o, own in zip(whole.offsets, whole.sequence_ids, strict=True) if own == 1
    ]


def test_the_answer_comes_from_anywhere_in_the_context_and_never_from_the_question(tmp_path):
    session = onnxsmith.load(toy_tasks.answerer(tmp_path / "m"))
    context = f"{words(0, 200)} Ann Leeville {words(1, 30)}"
    answer = session.predict({"question": "monday?", "context": context})
    assert answer["text"] == context[answer["start"] : answer["end"]] == "Ann Leeville"
    assert session.predict(("ann lee?", "w1 Monday w2"))["text"] == "Monday"
    with pytest.raises(InputError, match="Give the question first"):
        session.predict((context, "monday?"))
    with pytest.raises(InputError, match="context is empty"):
        session.predict(("monday?", " "))


def test_squad_f1_is_the_same_from_each_form_of_file(tmp_path, transcript):
    assert word_f1("The Eiffel Tower!", "eiffel tower, Paris") == pytest.approx(0.8)
    model, records = toy_tasks.answerer(tmp_path / "m"), list(questions())
    paragraphs = [
        {"context": r["context"], "qas": [{"question": r["question"], "answers": [{"text": text}]}]}
        for r in records
        for text in r["answers"]["text"]
    ]
    paragraphs.append({"context": "w1", "qas": [{"question": "w2", "answers": []}]})
    (squad := tmp_path / "dev.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    rows = [(r["question"], r["context"], *r["answers"]["text"]) for r in records]
    flat = table(tmp_path / "a.csv", "question context answer", rows)
    for data in (squad, lines(tmp_path / "a.jsonl", records), flat):
        assert source_score(model, data) == ("SQuAD F1", 3 / 4 + 2 / 3 / 4)


@pytest.mark.reports
@pytest.mark.parametrize("is_labelled", [True, False])
@pytest.mark.parametrize("task", ["reranking", "token-classification", "question-answering"])
def test_a_search_infers_scores_and_reports_each(
    task, is_labelled, tmp_path, int8_is_fast, monkeypatch
):
    monkeypatch.setattr("onnxsmith.report.changes._ROUNDING", -1)
    pairs = (dict(zip(("query", "passage", "label"), p, strict=True)) for p in judged_pairs())
    make, records, shown = {
        "reranking": (toy_tasks.reranker, pairs, "score"),
        "token-classification": (toy_tasks.tagger, sentences(), "PER: Ann Lee"),
        "question-answering": (toy_tasks.answerer, questions(), "<bdi>Ann Lee</bdi>"),
    }[task]
    kept = (dict(list(record.items())[: None if is_labelled else -1]) for record in records)
    options = {"engines": "onnxruntime", "max_drop": "5%", "keep_samples": True}
    data = lines(tmp_path / "data.jsonl", kept)
    bundle = onnxsmith.optimize(make(tmp_path / "m"), data, output=tmp_path / "out", **options)
    manifest, page = read_manifest(bundle.path), bundle.report.read_text()
    assert (manifest.task.name(), bundle.precision) == (task, "int8")
    assert ("source" in manifest.variants[0].drop.score) != is_labelled
    assert shown in page and "From raw input to answer" in page
    example = manifest.task.example_texts()
    assert onnxsmith.load(bundle).predict(example if example[1:] else example[0])
