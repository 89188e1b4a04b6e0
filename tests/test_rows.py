"""`run` gives one answer for each row, in order and with its id, or names what is ambiguous."""

import csv
import io
import json
import random
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from onnxsmith import InputError
from onnxsmith.data.delimited import RowRules
from onnxsmith.data.features import feature_rows
from onnxsmith.data.images import masks_among
from onnxsmith.data.tables import read_rows
from onnxsmith.model.signature import Signature, TensorSpec

import toys
from serving import STORED

EVERY_ROW = RowRules(every_row=True)
pytestmark = pytest.mark.filterwarnings("ignore::onnxsmith.OnnxsmithWarning")


def written(folder, name, content):
    (folder / name).write_bytes(content.encode())
    return folder / name


def features(path, width, rules=EVERY_ROW):
    signature = Signature((TensorSpec("x", "tensor(float)", ["n", width]),), ())
    return [row.feeds()[0]["x"][0].tolist() for row in feature_rows(path, signature, rules)]


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.txt", "\none\n\n \ntwo\n\n\n", ["", "one", "", "", "two"]),
        ("a.csv", 'text\none\n""\n\ntwo\n""\n\n', ["one", "", "", "two", ""]),
        ("a.csv", "text,label\none,1\n\n,\n,0\ntwo,1\n,\n", ["one", "", "", "two"]),
        ("a.txt", "text\tlabel\r\none\t1\r\ntwo\t0\r\n", ["one", "two"]),
        ("a.txt", "a text\twith a tab\nanother\n", ["a text\twith a tab", "another"]),
        ("a.csv", "sep=,\n# Exported today\ntext\nIt was dull\n", ["It was dull"]),
        ("a.jsonl", '{"text": "one"}\n\n{"text": null}\n{"text": ""}\n', ["one", "", ""]),
    ],
)
def test_every_row_of_text_is_kept(tmp_path, name, content, texts):
    assert [
        row.values[0] for row in read_rows(written(tmp_path, name, content), EVERY_ROW)
    ] == texts


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("7,,\n1,2,3\n", [[7, np.nan, np.nan], [1, 2, 3]]),
        ("True,False\nFalse,False\n", [[1, 0], [0, 0]]),
        ('a\n1\n""\n3\n', [[1], [np.nan], [3]]),
        ("NA,NA\n1,2\n", [[np.nan] * 2, [1, 2]]),
        (",0,1\n0,4,5\n", [[4, 5]]),
        ("0,1,2\n1.5,2,3\n", [[1.5, 2, 3]]),
        ("id,2021,2022\n9,1,2\n", [[1, 2]]),
        ("customer_id,a,b\n9,1,2\n", [[1, 2]]),
        ("customer_id,a\n9,?\n", [[9, np.nan]]),
        ("1,2,3\n4.5,5,6\n", [[1, 2, 3], [4.5, 5, 6]]),
        ("2021,2022\n1999,2005\n", [[2021, 2022], [1999, 2005]]),
    ],
)
def test_every_row_of_features_is_kept(tmp_path, content, rows):
    np.testing.assert_array_equal(features(written(tmp_path, "a.csv", content), len(rows[0])), rows)


@pytest.mark.parametrize("content", ["2021,2022\n1.5,2\n", "0,1\n1.5,2\n", "0,1,2\n3,4,5\n"])
def test_numbers_that_may_be_a_header_are_not_guessed_at(tmp_path, content):
    path, width = written(tmp_path, "a.csv", content), content.count(",") // 2 + 1
    with pytest.raises(InputError, match=r"line 1: .* may be a header or a row"):
        features(path, width)
    assert [len(features(path, width, RowRules(True, has))) for has in (True, False)] == [1, 2]


def test_a_text_that_is_a_column_s_name_loses_no_row_above_it(tmp_path):
    path = written(tmp_path, "a.csv", "I liked it\n\nreview\nIt was dull\n")
    with pytest.raises(InputError, match="line 3: 'review' may be a header or a row"):
        list(read_rows(path, EVERY_ROW))
    assert [len(list(read_rows(path, RowRules(True, has)))) for has in (True, False)] == [3, 4]


def test_words_that_may_be_a_header_are_not_guessed_at(tmp_path):
    signature = Signature((TensorSpec("x", "tensor(string)", ["n", 2]),), ())
    with pytest.raises(InputError, match="may be a header or a row"):
        list(
            feature_rows(
                written(tmp_path, "a.csv", "red,small\nblue,large\n"), signature, EVERY_ROW
            )
        )


@pytest.mark.parametrize("seed", range(30))
def test_what_a_csv_writer_wrote_comes_back_row_for_row(tmp_path, seed):
    chance = random.Random(seed)
    pieces = ["", "text", "a, b", 'say "so"', "two\nlines", "x;y", "7", "é"]
    rows = [(f"r{n}", chance.choice(pieces)) for n in range(chance.randrange(1, 70))]
    has_ids, file = chance.random() < 0.6, io.StringIO()
    table = [(chance.choice(["id", "doc_id"]), "text"), *rows]
    delimiter = chance.choice(",;\t") if has_ids else ","
    csv.writer(file, delimiter=delimiter).writerows(row[not has_ids :] for row in table)
    found = read_rows(written(tmp_path, "a.csv", file.getvalue()), EVERY_ROW)
    expected = [(own if has_ids else None, text) for own, text in rows]
    assert [(row.id, row.values[0]) for row in found] == expected


@pytest.mark.parametrize("name", ["a.csv", "a.txt", "a.jsonl"])
def test_an_endless_line_is_refused_before_it_is_read_whole(tmp_path, name, monkeypatch):
    monkeypatch.setattr("onnxsmith.data.delimited.MAX_LINE_CHARACTERS", 100_000)
    path = written(tmp_path, name, "w1 " * 2_000_000)
    tracemalloc.start()
    with pytest.raises(InputError, match="line 1: is far past the limit"):
        list(read_rows(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000


def test_answers_carry_the_ids(cli, tmp_path):
    written(tmp_path, "a.jsonl", '{"id": 7, "text": "w1"}\n{"id": 3, "text": "w2 w3"}\n')
    answers = json.loads(cli("run", STORED / "text", "a.jsonl", "--json").out)["answers"]
    assert [(each["id"], each["input"]) for each in answers] == [(7, "w1"), (3, "w2 w3")]
    cli("run", STORED / "text", "a.jsonl", "-o", "a.npz")
    assert np.load("a.npz")["input_id"].tolist() == [7, 3]
    written(tmp_path, "a.csv", "Description\nw1 w2\nw3 w4\n")
    assert "--header or --no-header" in cli("run", STORED / "text", "a.csv", status=2).err
    assert (
        len(json.loads(cli("run", STORED / "text", "a.csv", "--header", "--json").out)["answers"])
        == 2
    )


def test_a_bad_file_costs_only_its_own_answer(cli, tmp_path):
    scene = Image.open(STORED / "scene.png")
    scene.save("b.png")
    written(tmp_path, "a.jpg", "cut short")
    scene.save("c.gif", save_all=True, append_images=[scene.rotate(90)])
    written(tmp_path, "list.csv", "id,file\n1,a.jpg\n2,b.png\n3,c.gif\n4,gone.png\n5,\n6,b.png\n")
    err = cli("run", STORED / "boxes", "list.csv", "-o", "out.jsonl", status=2).err
    answers = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert [each["id"] for each in answers if each.get("detections")] == ["2", "6"]
    assert "has 2 frames" in answers[2]["error"] and "No answer for 4 of the inputs" in err
    cli("run", STORED / "boxes", "list.csv", "-o", "out.npz", status=2)
    arrays = np.load("out.npz")
    assert {len(array) for array in arrays.values()} == {6}
    assert list(map(bool, arrays["input_error"])) == [True, False, True, True, True, False]


def test_a_missing_value_gets_no_confident_class(cli, tmp_path):
    written(tmp_path, "a.csv", "0.5," * 63 + "0.5\n" + "0.5," * 62 + ",0.5\n")
    whole, holed = json.loads(cli("run", STORED / "arrays", "a.csv", "--json", status=2).out)[
        "answers"
    ]
    assert whole["classes"] and "NaN" in holed["error"]


def test_a_fixed_batch_still_gives_an_answer_a_row(cli, tmp_path):
    toys.save(
        toys.model("g (float[4, 1] x) => (float[4, 1] y) { y = Neg(x) }"), tmp_path / "m.onnx"
    )
    np.savez("x.npz", x=np.arange(6.0)[:, None])
    answers = json.loads(cli("run", "m.onnx", "x.npz", "--json").out)["answers"]
    assert [each["outputs"]["y"] for each in answers] == [[[-n]] for n in range(6)]
    assert answers[5]["input"] == "x.npz, sample 5"


@pytest.mark.parametrize(
    ("other", "is_flat", "is_left_out"),
    [
        ("masks/1.png", True, True),
        ("SegmentationClass/1.png", True, True),
        ("images/1_mask.png", True, True),
        ("images/1.png", True, True),
        ("masks/2.png", True, False),
        ("with_mask/1.png", False, False),  # a class of images
    ],
)
def test_masks_beside_images_are_no_samples(tmp_path, other, is_flat, is_left_out):
    noise = np.random.default_rng(0).integers(0, 256, (30, 30, 3), np.uint8)
    paths = [tmp_path / "images/1.jpg", tmp_path / other]
    for path, pixels in zip(
        paths, (noise, np.tri(30, dtype="u1") if is_flat else noise), strict=True
    ):
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(path)
    assert masks_among(tmp_path, paths) == set(paths[2 - is_left_out :])
