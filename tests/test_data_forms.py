"""Each form in which people keep their data gives the rows that a clean CSV gives."""

import json

import av
import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

import onnxsmith
from onnxsmith import InputError
from onnxsmith.data.delimited import ColumnNames, RowRules
from onnxsmith.data.reading import open_samples
from onnxsmith.data.tables import read_rows
from onnxsmith.data.video import every_frame
from onnxsmith.model.graph_files import declared_signature

import toy_tasks
import toys
from toy_tasks import FP32, constant_detector

pytestmark = pytest.mark.usefixtures("transcript")
COLUMNS = {"note": ["=1+1, é", "two\nlines"], "stars": [4.0, 1.0], "author": ["a", "b"]}
NAMED = RowRules(columns=ColumnNames(("Note",), label="stars", id="author"))


def save(path, columns):
    records = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if path.suffix == ".parquet":
        parquet.write_table(pa.table(columns), path)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in (["A title"], [], list(columns), *(list(each.values()) for each in records)):
            book.active.append(row)
            for cell in book.active[book.active.max_row]:
                cell.data_type = "s" if cell.data_type == "f" else cell.data_type
        book.save(path)
    elif path.stem == "list":
        path.write_text(json.dumps(records))
    else:
        path.write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.mark.parametrize("name", ["a.parquet", "a.xlsx", "list.json", "lines.json", "a.jsonl"])
def test_columns_are_named_by_flags(name, tmp_path):
    path = save(tmp_path / name, COLUMNS)
    rows = [(*row.values, row.label, row.id) for row in read_rows(path, NAMED)]
    assert rows == [("=1+1, é", "4", "a"), ("two\nlines", "1", "b")]
    with pytest.raises(InputError, match="--text-column"):
        list(read_rows(path))
    with pytest.raises(InputError, match=r"no column 'x'.*stars"):
        list(read_rows(path, RowRules(columns=ColumnNames(("note",), label="x"))))


@pytest.mark.parametrize("name", ["a.parquet", "a.xlsx", "a.npy", "folder"])
def test_features_come_from_typed_files(name, tmp_path):
    x, path = toys.normal(12, toys.FEATURES), tmp_path / name
    if name == "folder":
        path.mkdir()
        np.save(path / "x.npy", x), np.save(path / "labels.npy", np.arange(12))
    elif name == "a.npy":
        np.save(path, x)
    else:
        save(path, {**{f"f{n}": own for n, own in enumerate(x.T.tolist())}, "label": [*range(12)]})
    signature = declared_signature(toys.save(toys.classifier(), tmp_path / "m.onnx"))
    samples = open_samples(path, signature, None, tmp_path, 0)
    np.testing.assert_allclose(np.concatenate([feed["x"] for feed in samples.feeds()]), x, 1e-6)
    assert name == "a.npy" or int(np.ravel(samples.labels)[-1]) == 11


@pytest.mark.parametrize("name", ["a.parquet", "a.xlsx", "a.npy", "a.json", "a.mp4", "a.yaml"])
def test_a_damaged_file_is_named(name, tmp_path, cli):
    (tmp_path / name).write_bytes(b"PK\x03\x04 [ damaged")
    model = toys.colour_folder(tmp_path / "m") / "model.onnx"
    assert f"error: {name}: " in cli("run", model, name, status=2).err


def test_parquet_from_hugging_face_keeps_its_tags_names_and_its_images(tmp_path, cli):
    features = {"info": {"features": {"ner_tags": {"feature": {"names": ["O", "B-LOC"]}}}}}
    tagged = pa.table({"tokens": [["in", "Oslo"]], "pos_tags": [[7, 8]], "ner_tags": [[0, 1]]})
    tagged = tagged.replace_schema_metadata({"huggingface": json.dumps(features)})
    parquet.write_table(tagged, tmp_path / "tags.parquet")
    [row] = read_rows(tmp_path / "tags.parquet")
    assert (row.values, row.label.spans, row.label.tags) == (
        ("in Oslo",),
        ((0, 2), (3, 7)),
        ("O", "B-LOC"),
    )

    files = sorted(toys.colour_images(tmp_path / "images").rglob("*.png"))
    images = [{"bytes": path.read_bytes(), "path": None} for path in files]
    data = save(tmp_path / "a.parquet", {"image": images, "label": [p.parent.name for p in files]})
    model = toys.colour_folder(tmp_path / "m") / "model.onnx"
    assert onnxsmith.compare(model, model, data)["comparisons"][0]["drop"]["source"] == 1
    assert "a.parquet, row 24" in cli("run", model, data).out


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.conll", "Ann B-PER\n# O\n\n\nOslo B-LOC"),
        ("a.tsv", "Ann\tB-PER\r\n#\tO\r\n\t\r\nOslo\tB-LOC\r\n"),
        ("a.iob2", "# id = 1\n1\tAnn\tB-PER\t-\t-\n2\t#\tO\t-\t-\n\n1\tOslo\tB-LOC\t-\t-\n"),
    ],
)
def test_conll_columns(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode("utf-8-sig"))
    rows = [(*row.values, str(row.label)) for row in read_rows(tmp_path / name)]
    assert rows == [("Ann #", "B-PER O"), ("Oslo", "B-LOC")]


def test_beir_gives_each_query_its_judged_passages_and_the_likest_others(tmp_path):
    texts = [f"topic{n % 3} word{n}" for n in range(40)]
    save(
        tmp_path / "corpus.jsonl",
        {"_id": [*map(str, range(40))], "title": ["T"] * 40, "text": texts},
    )
    save(tmp_path / "queries.jsonl", {"_id": ["q", "unused"], "text": ["topic1", "other"]})
    (tmp_path / "qrels").mkdir()
    (tmp_path / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\nq\t0\t2\n")
    judged, *others = read_rows(tmp_path)
    assert (judged.values, judged.label, judged.group) == (
        ("topic1", "T topic0 word0"),
        "2",
        "topic1",
    )
    assert len(others) == 9 and all("topic1" in r.values[1] and r.label == "0" for r in others)
    assert next(read_rows(tmp_path / "corpus.jsonl")).values == ("T topic0 word0",)
    (tmp_path / "qrels/test.tsv").write_text('"score";"query-id";"corpus-id";"by"\n2;"q";"0";"me"')
    assert [row.values for row in read_rows(tmp_path)] == [r.values for r in (judged, *others)]
    (tmp_path / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\nq\t0\tn/a\nq\t1\t1")
    with pytest.raises(InputError, match="line 2: is not a query's id"):
        list(read_rows(tmp_path))
    (tmp_path / "qrels/test.tsv").write_text("q 0 41 1\n")
    with pytest.raises(InputError, match=r"'41', which corpus\.jsonl lacks"):
        list(read_rows(tmp_path))


def test_a_query_with_lists_of_passages(tmp_path):
    path = save(
        tmp_path / "a.jsonl", {"query": ["q"], "positive": [["a"]], "negative": [["b", "c"]]}
    )
    assert [(row.values[1], row.label) for row in read_rows(path)] == [
        ("b", "0"),
        ("c", "0"),
        ("a", "1"),
    ]


@pytest.mark.parametrize(
    "where", ["path: /elsewhere\nval: valid/images", "val: ../valid/images", "val: [list.txt]"]
)
def test_ultralytics_yaml_gives_images_labels_and_names(where, tmp_path, speeds):
    for name in ("images", "labels"):
        (tmp_path / "set/valid" / name).mkdir(parents=True)
    for n in range(12):
        Image.new("RGB", (64, 64), (n, 0, 0)).save(tmp_path / f"set/valid/images/{n}.png")
        (tmp_path / f"set/valid/labels/{n}.txt").write_text("1 0.5 0.5 0.5 0.5")
    (tmp_path / "set/list.txt").write_text("".join(f"./valid/images/{n}.png\n" for n in range(12)))
    (data := tmp_path / "set/data.yaml").write_text(
        f"{where}\nnames: [cat, dog]\ndownload: exit 1\n"
    )
    model = constant_detector(tmp_path, np.array([[[16, 16, 48, 48, 0.9, 1]]]))
    bundle = onnxsmith.optimize(
        model, data, output=tmp_path / "out", output_form="yolo-listed", **FP32
    )
    assert (
        onnxsmith.load(bundle).predict(Image.new("RGB", (9, 9)))["detections"][0]["label"] == "dog"
    )


def video(path, frames=30, **options):
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream("libx264", 10, width=48, height=32)
        for number in range(frames):
            colour = (np.eye(3)[number // 10 % 3] * (150 + number)).astype(int)
            image = Image.new("RGB", (48, 32), tuple(colour))
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return path


def test_a_video_is_answered_and_drawn_frame_by_frame(tmp_path, cli):
    model, clip = toy_tasks.segmenter(tmp_path / "m"), video(tmp_path / "clip.mp4")
    answers = json.loads(cli("run", model, clip, "--json", "--draw", "drawn").out)["answers"]
    found = [(each["frame"], each["seconds"], each["segments"][0]["index"]) for each in answers]
    assert found == [(n, pytest.approx(n / 10), n // 10) for n in range(30)]
    with av.open(tmp_path / "drawn/clip.mp4") as drawn:
        frames = list(drawn.decode(video=0))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(30) / 10)
    assert frames[-1].to_ndarray(format="rgb24")[..., 0].mean() > 40  # the class's colour, on blue


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {})])
def test_a_video_that_is_cut_short_is_an_error(name, options, tmp_path):
    with av.open(path := video(tmp_path / name, 90, **options)) as container:
        ends = [packet.pos + packet.size for packet in container.demux() if packet.size]
    assert len(list(every_frame(path, None))) == 90
    path.write_bytes(path.read_bytes()[: ends[45]])
    with pytest.raises(InputError, match=r"ends after 4\.\d of its 9\.0 s"):
        list(every_frame(path, None))


def test_videos_beside_images_are_not_left_out_in_silence(tmp_path, cli, transcript):
    video((folder := toy_tasks.landscapes(tmp_path / "data") / "images") / "a.mp4")
    cli("run", toy_tasks.segmenter(tmp_path / "m"), folder)
    assert "videos are left out" in transcript.warnings[0]


def test_a_video_gives_samples_in_stretches(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxsmith.data.video._MOST_SAMPLES", 45)
    monkeypatch.setattr("onnxsmith.data.video._STRETCHES", 9)
    steps = onnxsmith.load(model := toy_tasks.segmenter(tmp_path / "m")).pipeline.steps
    samples = open_samples(
        video(tmp_path / "a.mkv", 90), declared_signature(model), steps, tmp_path, 0
    )
    assert len(list(samples.feeds())) == 45 and samples.items[1].name.endswith("a.mkv, frame 2")
    assert len({each.group for each in samples}) == 9


def test_a_playlist_under_a_videos_name_opens_nothing(tmp_path, cli):
    video(tmp_path / "private.mp4")
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile private.mp4\n")
    assert (
        "cannot be read as video"
        in cli("run", toy_tasks.segmenter(tmp_path / "m"), "a.mp4", status=2).err
    )


def test_frames_go_in_natural_order(tmp_path, cli):
    (tmp_path / "frames").mkdir()
    for number in (10, 2, 1):
        Image.new("RGB", (8, 8)).save(tmp_path / f"frames/f{number}.png")
    printed = cli("run", toys.colour_folder(tmp_path / "m") / "model.onnx", "frames", "--json")
    assert [each["input"][7:-4] for each in json.loads(printed.out)["answers"]] == [
        "f1",
        "f2",
        "f10",
    ]


@pytest.mark.parametrize("name", ["missing.csv", "notes.docx", "folder", "photo.png"])
def test_a_text_models_errors_do_not_speak_of_images(name, tmp_path, cli):
    (
        (tmp_path / "folder").mkdir(),
        (tmp_path / "notes.docx").touch(),
        (tmp_path / "photo.png").touch(),
    )
    model = toy_tasks.embedder(tmp_path / "m")
    for command in (("run", model, name), ("optimize", model, "--data", name)):
        error = cli(*command, status=2).err.replace(name, "")
        assert not {"image", "images", "photo", "photos", "COCO"} & set(
            error.replace(",", "").split()
        )
