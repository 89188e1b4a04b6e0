import csv
import json
import random

import pytest

from onnxsmith.data.delimited import MAX_FIELD_CHARACTERS
from onnxsmith.data.tables import read_rows
from onnxsmith.errors import InputError

LABELLED = [(("good, really",), "1"), (("bad",), "0")]


def rows(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(row.values, row.label) for row in read_rows(path)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"good, really",1\nbad,0\n'),
        ("a.CSV", '\ufeffText,Label\r\n"good, really",1\r\n\r\nbad,0'),
        ("a.csv", "text;label\ngood, really;1\nbad;0\n;\n"),
        ("a.csv", 'My reviews\n\ntext,label\n"good, really",1\nbad,0\n'),
        ("a.csv", ',label,text\n0,1,"good, really"\n1,0,bad\n'),
        ("a.csv", 'text, label,\n"good, really", 1,\nbad, 0,\n'),
        ("a.tsv", "good, really\t1\nbad\t0\n"),
        ("a.tsv", 'sentence\tlabel\n"good, really"\t1\nbad\t0\n'),
        ("a.jsonl", '{"text": "good, really", "label": 1}\n\n{"label": 0, "text": "bad"}\n'),
    ],
)
def test_a_table_as_people_save_it(tmp_path, name, content):
    assert rows(tmp_path, name, content) == LABELLED


def test_quotes_in_a_corpus_tsv_are_text(tmp_path):
    content = 'sentence1\tsentence2\tscore\n"Go," he said.\tHe said "go\t4.5\n'
    assert rows(tmp_path, "a.tsv", content) == [(('"Go," he said.', 'He said "go'), "4.5")]


def test_plain_text_has_one_sample_a_line(tmp_path):
    assert rows(tmp_path, "a.txt", "one, two\n\n text \n") == [
        (("one, two",), None),
        (("text",), None),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\ngood, really,1\nbad,0\n", "line 2: has 3 columns"),
        ("a.csv", "text,label\n,1\n", "line 2: its input is empty"),
        ("a.csv", "text,colour,mood\na,b,c\n", "cannot tell what the columns"),
        ("a.txt", "café".encode("latin-1"), "Save it as UTF-8"),
        ("a.txt", "café".encode("utf-16"), "UTF-8"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2: is not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"other": "b"}\n', "line 2: needs text under 'text'"),
        pytest.param("a.txt", "x" * (MAX_FIELD_CHARACTERS + 1), "at most 1,000,000", id="long"),
    ],
)
def test_an_unclear_table_names_its_fault(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        rows(tmp_path, name, content)


@pytest.mark.parametrize("seed", range(40))
def test_whatever_a_library_writes_is_read_back(tmp_path, seed):
    chance = random.Random(seed)

    def text():
        return "a" + "".join(chance.choices("ab ,;|\"'\\é漢\n", k=chance.randrange(12))) + "z"

    def trimmed(value):  # spaces before a line break inside a field are not kept
        return "\n".join(line.rstrip(" ") for line in value.split("\n"))

    written = [(trimmed(text()), trimmed(text()), str(chance.randrange(5))) for _ in range(8)]
    header = ("sentence1", "sentence2", "score")
    suffix, delimiter = chance.choice([("csv", ","), ("csv", ";"), ("tsv", "\t"), ("jsonl", None)])
    path = tmp_path / f"pairs.{suffix}"
    with path.open("w", newline="", encoding=chance.choice(["utf-8", "utf-8-sig"])) as file:
        if delimiter:
            csv.writer(file, delimiter=delimiter).writerows([header, *written])
        else:
            file.writelines(
                json.dumps(dict(zip(header, row, strict=True))) + "\n" for row in written
            )
    assert [(*row.values, row.label) for row in read_rows(path)] == written
