import json
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from scipy import stats

from onnxsmith.bundle.answering import ANSWER_ENCODER
from onnxsmith.cli.flags import TASK_HELP
from onnxsmith.data.inputs import Prepared
from onnxsmith.data.samples import Samples
from onnxsmith.errors import InputError
from onnxsmith.measure.budget import Budget
from onnxsmith.measure.drop import Part, measure_drop
from onnxsmith.model.generation import control_feed
from onnxsmith.model.locate import ModelFiles
from onnxsmith.model.signature import Signature, TensorSpec
from onnxsmith.tasks.catalogue import TASKS, AnyTask, choose_task
from onnxsmith.tasks.class_labels import match_labels
from onnxsmith.tasks.classification.scores import SourceProbability, Top1
from onnxsmith.tasks.classification.task import Classification
from onnxsmith.tasks.clues import Clues, TaskFlags
from onnxsmith.tasks.detection.task import Detection
from onnxsmith.tasks.embedding.scores import Spearman
from onnxsmith.tasks.embedding.task import Embedding
from onnxsmith.tasks.image_to_image import ImageToImage
from onnxsmith.tasks.language.task import LanguageModel
from onnxsmith.tasks.multi_label import MultiLabel
from onnxsmith.tasks.outputs import AnyOutputs
from onnxsmith.tasks.question_answering.task import QuestionAnswering
from onnxsmith.tasks.regression import Regression
from onnxsmith.tasks.relative_error import answer_error
from onnxsmith.tasks.reranking import Reranking
from onnxsmith.tasks.segmentation.task import Segmentation
from onnxsmith.tasks.speech.ctc import Alphabet
from onnxsmith.tasks.speech.task import SpeechRecognition
from onnxsmith.tasks.text_to_text.task import TextToText
from onnxsmith.tasks.token_classification.task import TokenClassification
from onnxsmith.tasks.user_metric import UserMetric, load_metric

import toys
from conftest import ROOT


def labelled(labels, **fields):
    items = tuple(SimpleNamespace(name=f"line {n}", label=label) for n, label in enumerate(labels))
    return Samples("data", items, "arrays", **fields)


def predictions(rows):
    return [[[np.array([row], np.float32)]] for row in rows]


@pytest.mark.parametrize(
    ("name", "output", "labels", "expected"),
    [
        ("logits", toys.normal(1, 5), [None], Classification(0, 5, logits=True)),
        ("y", np.float32([[0.2, 0.8]]), [None], Classification(0, 2, logits=False)),
        ("y", toys.normal(1, 3, 1, 1), ["0", "2"], Classification(0, 3, logits=True)),
        ("y", np.float32([[-2]]), ["0", "1"], Classification(0, 2, logits=True)),
        ("last_hidden_state", toys.normal(1, 7, 8), [None], Embedding(0, "mean", "mask")),
        ("sentence_embedding", toys.normal(1, 8), [None], Embedding(0, None)),
        ("logits", toys.normal(1, 7, 8), [None], AnyOutputs()),
        ("y", toys.normal(1, 5), [None], AnyOutputs()),
        ("y", toys.normal(1, 1), ["0.25", "1.5"], AnyOutputs()),
    ],
)
def test_the_task_is_inferred(tmp_path, name, output, labels, expected):
    signature = Signature(
        (TensorSpec("mask", "tensor(int64)", []),), (TensorSpec(name, "tensor(float)", []),)
    )
    clues = Clues(ModelFiles("m", "m", tmp_path), signature, labelled(labels), [[output]])
    assert choose_task(clues, None) == expected
    assert choose_task(clues, "outputs") == AnyOutputs()


def test_a_vocabularys_logits_are_not_pooled_unasked(tmp_path):
    signature = Signature((), (TensorSpec("logits", "tensor(float)", []),))
    subject = (
        ModelFiles("m", "m", tmp_path),
        signature,
        labelled([None]),
        [[toys.normal(1, 7, 8)]],
    )
    with pytest.raises(InputError, match="without its head"):
        choose_task(Clues(*subject), "embedding")
    assert choose_task(Clues(*subject, TaskFlags("max")), "embedding") == Embedding(0, "max")


@pytest.mark.parametrize(
    ("name", "rows", "expected"),
    [
        ("logits", [0, 3, 0], Classification(0, 5, logits=True)),
        ("embeddings", [0, 3, 0], Embedding(0, None)),
        ("y", [3, 0], AnyOutputs()),
        ("logits", [0, 0], AnyOutputs()),
        ("embeddings", [0, 0], AnyOutputs()),
    ],
)
def test_the_task_is_inferred_from_the_answers_that_have_rows(tmp_path, name, rows, expected):
    signature = Signature(
        (TensorSpec("x", "tensor(float)", []),), (TensorSpec(name, "tensor(float)", []),)
    )
    answers = [[toys.normal(count, 5)] for count in rows]
    clues = Clues(ModelFiles("m", "m", tmp_path), signature, labelled([None]), answers)
    assert choose_task(clues, None) == expected


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("task", "row"),
    [
        (Classification(0, 5, logits=True), (5,)),
        (Classification(0, 2, logits=True), ()),
        (Embedding(0, None), (5,)),
        (Embedding(0, "mean"), (4, 5)),
        (AnyOutputs(), (5,)),
    ],
)
def test_no_rows_agree_with_no_rows_and_with_nothing_else(task, row):
    signature = Signature((), (TensorSpec("y", "tensor(float)", []),))
    outputs = [toys.normal(3, *row or (1,)) * 5]
    some, none = (task.read({}, [outputs[0][:count]]) for count in (3, 0))
    assert task.answer(none, signature)
    assert (task.likeness(none, none), task.likeness(none, some)) == (1, 0)
    assert task.disagreement({}, [outputs[0][:0]], [outputs[0][:0]]) == 0

    def losses(source, candidate):
        source, candidate = ([[each] for each in side] for side in (source, candidate))
        evidence = task.label_free_score().evidence(source, candidate, labelled([None] * 2))
        drop = measure_drop([Part("score", evidence)], Budget.parse("1%"))
        assert np.isfinite([drop.high, *task.remarks(source, candidate).values()]).all()
        return [drop.value, task.sensitivity(source, candidate), task.forecast(source, candidate)]

    for same in ([none, none], [none, some]):
        assert losses(same, same) == pytest.approx([0, 0, 0], abs=1e-9)
    assert min(losses([some, some], [none, some]) + losses([none, some], [some, some])) > 0.1


def boxes(seed):
    corners = np.sort(np.random.default_rng(seed).random((1, 5, 2, 2)), axis=2).reshape(1, 5, 4)
    return [np.arange(5)[None], corners.astype(np.float32), np.float32([[0.9, 0.8, 0.7, 0.6, 0.5]])]


def numbers(*shape):
    return lambda seed: [toys.normal(*shape, seed=seed, scale=3)]


# A task of each kind, and its outputs for a seed. The suite below fails for a task that has none.
def written(seed):
    random = np.random.default_rng(seed)
    tokens = random.integers(2, 50, (1, 6))
    text = np.array([" ".join(f"w{each}" for each in tokens[0])], object)
    return [text, tokens, random.random((1, 6)), *numbers(1, 50)(seed)]


EXAMPLES = {
    "classification": (Classification(0, 5, logits=True), numbers(1, 5)),
    "multi-label": (MultiLabel(0, 5, logits=True), numbers(1, 5)),
    "regression": (Regression(0), numbers(1, 1)),
    "embedding": (Embedding(0, "mean"), numbers(1, 4, 8)),
    "detection": (Detection("listed", (0, 1, 2), "x", "shares"), boxes),
    "reranking": (Reranking(0, has_sigmoid=True), numbers(1, 1)),
    "token-classification": (
        TokenClassification(0, ("O", "B-X", "I-X"), "first"),
        numbers(1, 6, 3),
    ),
    "question-answering": (
        QuestionAnswering((0, 1)),
        lambda seed: [*numbers(1, 6)(seed), *numbers(1, 6)(seed + 1000)],
    ),
    "segmentation": (Segmentation(0, "NCHW", 3, logits=True), numbers(1, 3, 4, 4)),
    "image-to-image": (ImageToImage(0, "NCHW"), numbers(1, 3, 4, 4)),
    "language": (LanguageModel(64, None, {}), numbers(1, 6, 40)),
    "speech-recognition": (
        SpeechRecognition(None, Alphabet(0, ("", " ", *"abc"))),
        numbers(1, 30, 5),
    ),
    "text-to-text": (TextToText(0, (1,)), written),
    "outputs": (AnyOutputs(), numbers(1, 5)),
}
FEED = {"input_ids": np.arange(6)[None], **control_feed([0], 1, 20)}
each_task = pytest.mark.parametrize("name", TASKS)


@each_task
def test_a_task_comes_back_from_a_manifest_as_it_was(name):
    task, _ = EXAMPLES[name]
    assert type(task) is TASKS[name]
    assert msgspec.json.decode(msgspec.json.encode(task), type=AnyTask) == task


@each_task
def test_a_task_is_in_the_docs_and_the_help(name):
    assert f"`{name}`" in (ROOT / "docs/reference.md").read_text()
    assert name in TASK_HELP


@each_task
def test_a_tasks_measures_are_zero_for_equal_answers_and_grow_for_others(name):
    task, outputs = EXAMPLES[name]
    own, other = ([[task.read(FEED, outputs(s + n))] for n in range(40)] for s in (0, 100))

    def measures(candidate):
        evidence = task.label_free_score().evidence(own, candidate, labelled([None] * 40))
        drop = measure_drop([Part("score", evidence)], Budget.parse("1%"))
        each = (task.distance, task.sensitivity, task.forecast)
        return [abs(drop.value), *(measure(own, candidate) for measure in each)]

    assert measures(own) == pytest.approx([0] * 4, abs=1e-5)
    assert min(measures(other)) > 0.01
    assert task.likeness(own[0][0], own[0][0]) == pytest.approx(1, abs=1e-5)
    assert task.disagreement(FEED, outputs(0), outputs(0)) < 1e-5
    assert task.disagreement(FEED, outputs(0), outputs(1)) > 0.1


@each_task
def test_a_tasks_answer_is_json_and_has_lines_for_the_terminal(name):
    task, outputs = EXAMPLES[name]
    ports = tuple(TensorSpec(f"y{n}", "tensor(float)", []) for n in range(len(outputs(0))))
    prediction = task.postprocess([task.read(FEED, outputs(0))], Prepared([FEED]), None)
    prediction = [np.array(["Hello"])] if task.generates else prediction
    answer = task.answer(prediction, signature := Signature((), ports))
    assert json.loads(ANSWER_ENCODER.encode(answer)).keys() == answer.keys()
    assert task.lines(answer) and task.describe(signature).startswith(name)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["2", "0.0"], {"2": 2, "0.0": 0}),
        (["Sea_Lion", "puma"], {"Sea_Lion": 0, "puma": 2}),
        (["1", "2", "3"], {"1": 0, "2": 1, "3": 2}),
        (["b", "a", "c"], {"a": 0, "b": 1, "c": 2}),
    ],
)
def test_labels_are_matched_to_classes(transcript, labels, expected):
    names = ("sea lion", "dog", "cougar, puma")
    assert match_labels(labelled(labels), 3, names, transcript) == expected


def test_a_stray_label_is_named_but_a_stray_folder_is_no_label(transcript):
    with pytest.raises(InputError, match="line 1: the label '7'"):
        match_labels(labelled(["0", "7"]), 3, (), transcript)
    folders = labelled(["monday", "tuesday"], labels_from_folders=True)
    assert match_labels(folders, 3, (), transcript) is None
    assert "count as unlabelled" in transcript.warnings[0]


def test_without_labels_a_changed_answer_costs_the_sources_probability():
    source = predictions([[0.9, 0.1], [0.55, 0.45]])
    candidate = predictions([[0.6, 0.4], [0.4, 0.6]])
    losses = SourceProbability().evidence(source, candidate, labelled([None] * 2))
    np.testing.assert_allclose([losses.earned, losses.lost], [[0.9, 0.55], [0, 0.1]], atol=1e-6)


def test_a_source_near_chance_is_warned_of_and_not_judged_by_its_labels(transcript):
    task, score = Classification(0, 2, logits=False), Top1({"0": 0, "1": 1}, 2)
    source = predictions([[1, 0]] * 20)
    assert task.settle_score(score, source, labelled("0" * 20), transcript) == score
    assert not transcript.warnings
    chosen = task.settle_score(score, source, labelled("01" * 10), transcript)
    assert chosen == SourceProbability()
    assert "near chance" in transcript.warnings[0]


@pytest.mark.parametrize(
    ("pooling", "expected"), [("mean", [2, 3]), ("cls", [1, 4]), ("last", [3, 2]), ("max", [3, 4])]
)
def test_pooling_leaves_out_the_padding(pooling, expected):
    tokens = np.float32([[[1, 4], [3, 2], [99, 99]]])
    [pooled] = Embedding(0, pooling, "mask").read({"mask": np.array([[1, 1, 0]])}, [tokens])
    assert pooled.tolist() == [expected]


def test_spearman_agrees_with_scipy():
    first, second = toys.normal(2, 30, 8)
    truth = np.arange(30) % 6
    pairs = [[[a[None]], [b[None]]] for a, b in zip(first, second, strict=True)]
    cosines = (
        (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)
    )
    evidence = Spearman().evidence(pairs, pairs, labelled(map(str, truth)))
    assert evidence.scores(np.arange(30))[0] == pytest.approx(stats.spearmanr(truth, cosines)[0])


def test_large_boxes_do_not_hide_the_loss_of_the_scores_beside_them():
    rows = np.random.default_rng(0).random((20, 5)) * [640, 640, 640, 640, 1]
    without_scores = rows * [1, 1, 1, 1, 0]
    assert np.linalg.norm(rows - without_scores) / np.linalg.norm(rows) < 0.001
    assert AnyOutputs().distance(predictions(rows), predictions(without_scores)) == pytest.approx(1)


@pytest.mark.parametrize(
    ("expected", "actual", "error"),
    [
        ([3.0, 4.0], [3.0, 4.5], 0.1),
        ([1, 2, 3, 4], [1, 2, 3, 9], 0.25),
        (["a", "b"], ["a", "c"], 0.5),
        ([np.nan, -np.inf, 1], [np.nan, -np.inf, 1], 0),
        ([3.0, 4.0], [3.0, np.nan], 1),
        ([3.0, 4.0], [3.0], 1),
    ],
)
def test_the_error_of_an_output(expected, actual, error):
    assert answer_error([np.array(expected)], [np.array(actual)]) == pytest.approx(error)


def test_a_metric_gets_all_samples_at_once(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def dot(outputs, labels): return outputs['y'][:, 0] @ labels"
    )
    metric = UserMetric(load_metric(f"{tmp_path / 'mine.py'}:dot"), ("y",))
    evidence = metric.evidence(
        predictions([[1], [2]]), predictions([[1], [1]]), labelled(["10", "100"])
    )
    assert evidence.scores(np.arange(2)) == (210, 110)


@pytest.mark.parametrize(
    ("code", "reference", "message"),
    [
        ("", "mine.py", "FILE.py:FUNCTION"),
        ("", "mine.py:f", "defines no function 'f'"),
        ("1 +", "mine.py:f", "SyntaxError"),
        ("", "other.py:f", "no such file"),
    ],
)
def test_a_metric_that_cannot_be_loaded(tmp_path, code, reference, message):
    (tmp_path / "mine.py").write_text(code)
    with pytest.raises(InputError, match=message):
        load_metric(str(tmp_path / reference))
