"""From PyTorch. The models here have seeded weights; test_trained_models.py has trained ones."""

import json
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxsmith
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.model.graph_files import declared_signature

import toys

torch = pytest.importorskip("torch", reason="`make test-full` installs the torch extra")
transformers = pytest.importorskip("transformers")
pytestmark = [
    pytest.mark.full,
    pytest.mark.exports,
    pytest.mark.usefixtures("transcript", "one_core"),
]


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = torch.nn.Embedding(50, 16)
        self.dropout = torch.nn.Dropout(0.5)
        self.head = torch.nn.Linear(16, 4)

    def forward(self, ids, scale):
        tokens = self.dropout(self.table(ids)) * scale
        return {"tags": self.head(tokens), "mean": tokens.mean(1)}


EXAMPLE = (torch.arange(5)[None], torch.tensor(2.0))


def shapes(path):
    return {port.name: port.shape for port in declared_signature(path).inputs}


def assert_tags(path, ids):
    tags, _ = toys.reference(path, {"ids": ids, "scale": np.array(3, np.float32)})
    expected = Tagger().eval()(torch.tensor(ids), 3)["tags"].detach()
    np.testing.assert_allclose(tags, expected, atol=1e-5)


def test_a_module_gets_free_axes_and_keeps_its_mode(tmp_path, transcript):
    path = onnxsmith.export(module := Tagger(), tmp_path / "tagger.onnx", EXAMPLE)
    assert module.training
    assert shapes(path) == {"ids": ["batch", "sequence"], "scale": []}
    assert "matches PyTorch at 1x5, 1x4, 3x10" in transcript.said[0]
    assert_tags(path, np.arange(42).reshape(6, 7))
    assert __file__.encode() not in path.read_bytes()
    assert onnxsmith.compare(module, path)["passed"]
    module.head.bias.data += 1
    result = onnxsmith.compare(module, path, layers=True)["comparisons"][0]
    assert (result["passed"], result["first_divergence"]["tensor"]) == (False, "tags")


def test_an_export_that_differs_from_pytorch_writes_nothing(tmp_path):
    class TwoFaced(torch.nn.Module):
        def forward(self, x):
            return x * 2 if torch.compiler.is_exporting() or len(x) < 3 else x * 3

    (path := tmp_path / "model.onnx").write_bytes(b"earlier")
    with pytest.raises(onnxsmith.OnnxsmithError, match="3x4, its export differs from PyTorch"):
        onnxsmith.export(TwoFaced(), path, torch.ones(2, 4))
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]


def test_len_of_a_tensor_stays_free_and_a_size_that_cannot_is_declared(tmp_path):
    class Flatten(torch.nn.Module):
        def forward(self, x):
            return x.reshape(len(x), -1)

    class Pairs(torch.nn.Module):
        def forward(self, x):
            return x.flatten(1) * torch.ones(int(x.shape[0]), 1)

    for module, batch in ((Flatten(), "batch"), (Pairs(), 2)):
        path = onnxsmith.export(module, tmp_path / "model.onnx", torch.ones(2, 3, 4, 4))
        assert shapes(path) == {"x": [batch, 3, 4, 4]}


def test_a_batch_size_in_the_code_is_said(tmp_path, transcript):
    class OneRow(torch.nn.Module):
        def forward(self, x):
            return x.view(1, 4).relu()

    path = onnxsmith.export(OneRow(), tmp_path / "model.onnx", torch.ones(1, 4))
    assert shapes(path) == {"x": [1, 4]}
    assert "fixes the axis 'batch' of 'x' at 1" in transcript.warnings[0]


@pytest.mark.parametrize(
    ("example", "cause"),
    [
        (None, "needs example inputs"),
        ((EXAMPLE[0], EXAMPLE[1].bfloat16()), r"Call \.float"),
        (EXAMPLE[0], "not run"),
        ({"factor": EXAMPLE[1], "ids": EXAMPLE[0]}, "has 'factor', but forward.. takes ids, scale"),
    ],
)
def test_an_unfit_example(tmp_path, example, cause):
    with pytest.raises(onnxsmith.InputError, match=cause):
        onnxsmith.export(Tagger(), tmp_path / "model.onnx", example)


def test_nested_states_constants_keywords_and_an_input_that_is_returned(tmp_path, transcript):
    class Step(torch.nn.Module):
        def forward(self, x, state, mask=None, gain=1, **more):
            return x * gain + state[0][0] - more["shift"], state[1]

    x, state = torch.ones(2, 4), (torch.ones(1, 2, 4), torch.zeros(1, 2, 4))
    example = {"shift": x + 1, "state": state, "mask": None, "gain": 3, "x": x}
    axes = dict.fromkeys(("state_0", "state_1"), {1: "batch"})  # noqa: RUF024
    path = onnxsmith.export(Step(), tmp_path / "step.onnx", example, axes=axes)
    assert not transcript.warnings
    rows = toys.normal(4, 5, 4)
    feed = {"x": rows[0], "shift": rows[1], "state_0": rows[2:3], "state_1": rows[3:]}
    y, kept = toys.reference(path, feed)
    np.testing.assert_allclose(y, 3 * rows[0] + rows[2] - rows[1], atol=1e-5)
    np.testing.assert_array_equal(kept, rows[3:])


def test_an_export_refuses_the_lengths_at_which_the_code_takes_another_branch(tmp_path, transcript):
    class Windowed(torch.nn.Module):
        def forward(self, x):
            return x * 2 if x.shape[1] > 64 else x * 3

    path = onnxsmith.export(Windowed(), tmp_path / "model.onnx", torch.ones(2, 10, 4))
    assert "refuses sizes of 65 and more" in transcript.warnings[0]
    for engine in ("onnxruntime", "openvino"):
        session = onnxsmith.load(path, engine=engine)
        assert (session.run(None, {"x": np.ones((3, 64, 4), "f4")})[0] == 3).all()
        with pytest.raises(onnxsmith.InputError, match="cannot run this feed"):
            session.run(None, {"x": np.ones((1, 65, 4), "f4")})


def test_a_hidden_state_is_refused_and_left_as_it_was(tmp_path):
    class Smoother(torch.nn.Module):
        def forward(self, x):
            return x + self.level.add_(1)

    (module := Smoother()).register_buffer("level", torch.zeros(4))
    with pytest.raises(onnxsmith.InputError, match="changes its buffer 'level'"):
        onnxsmith.export(module, tmp_path / "model.onnx", torch.ones(2, 4))
    assert not module.level.any()


def test_optimize_takes_a_module(tmp_path):
    torch.manual_seed(0)
    module, x = torch.nn.Sequential(torch.nn.Linear(64, 4)), toys.normal(40, 64)
    options = {"output": tmp_path / "out", "engines": "onnxruntime", "precisions": "fp32"}
    bundle = onnxsmith.optimize(module, {"input": x}, example_inputs=x[:1], **options)
    [y] = onnxsmith.load(bundle).run(None, {"input": x})
    np.testing.assert_allclose(y, module(torch.tensor(x)).detach(), atol=1e-5)


@pytest.fixture
def program(tmp_path):
    free = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    example = (torch.arange(10).reshape(2, 5), EXAMPLE[1])
    traced = torch.export.export(Tagger().eval(), example, dynamic_shapes=(free, None))
    torch.export.save(traced, tmp_path / "tagger.pt2")
    return tmp_path / "tagger.pt2"


def test_a_pt2_file(cli, program, tmp_path):
    checks = json.loads(cli("export", program, "-o", "out.onnx", "--json").out)["checks"]
    assert [check["shapes"]["ids"] for check in checks] == [[2, 5], [1, 4], [3, 10]]
    assert_tags(tmp_path / "out.onnx", np.arange(42).reshape(6, 7))


class LeavesAMark:
    def __reduce__(self):
        return open, ("mark", "w")


def test_nothing_pickled_runs_without_the_flag(cli, program, tmp_path):
    torch.save(LeavesAMark(), "model.pt")
    with zipfile.ZipFile(program) as clean, zipfile.ZipFile("model.pt2", "w") as changed:
        for name in clean.namelist():
            is_example = "sample_inputs" in name
            content = (tmp_path / "model.pt").read_bytes() if is_example else clean.read(name)
            changed.writestr(name, content)
    (tmp_path / "folder").mkdir()
    transformers.BertConfig().save_pretrained("folder")
    torch.save(LeavesAMark(), "folder/pytorch_model.bin")
    for source in ("model.pt", "model.pt2", "folder"):
        assert "--allow-pickle" in cli("export", source, "-o", "out.onnx", status=2).err
    assert not (tmp_path / "mark").exists()


def test_a_pickled_module_with_the_flag(cli):
    torch.save({"model": (linear := torch.nn.Linear(3, 2))}, "whole.pth")
    torch.save(linear.state_dict(), "weights.pth")
    np.savez("example.npz", np.ones((1, 3)))
    flags = ("-o", "out.onnx", "--allow-pickle", "--example", "example.npz")
    assert "weights but no model" in cli("export", "weights.pth", *flags, status=2).err
    torch.save({"model": linear, "ema": linear}, "two.pth")
    assert "several models (model, ema)" in cli("export", "two.pth", *flags, status=2).err
    torch.jit.trace(linear, torch.ones(1, 3)).save("script.pt")
    assert "is TorchScript" in cli("export", "script.pt", "-o", "out.onnx", status=2).err
    cli("export", "whole.pth", *flags, "--axes", "input=rows,_")
    assert shapes(Path("out.onnx")) == {"input": ["rows", 3]}
    assert cli("compare", "whole.pth", "out.onnx", "--allow-pickle").out.count("Passed") == 1


def test_remote_code_runs_only_with_the_flag(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    small_bert(transformers.BertModel).save_pretrained("own")
    (tmp_path / "own/code.py").write_text(
        "from transformers import BertConfig, BertModel\nopen('mark', 'w').close()\n"
        "class OwnConfig(BertConfig):\n    model_type = 'own'\n"
        "class OwnModel(BertModel):\n    config_class = OwnConfig\n"
    )
    config = json.loads((tmp_path / "own/config.json").read_text())
    code = {"AutoConfig": "code.OwnConfig", "AutoModel": "code.OwnModel"}
    config |= {"model_type": "own", "architectures": ["OwnModel"], "auto_map": code}
    (tmp_path / "own/config.json").write_text(json.dumps(config))
    assert "--trust-remote-code" in cli("export", "own", "-o", "out.onnx", status=2).err
    assert not (tmp_path / "mark").exists()
    cli("export", "own", "-o", "out.onnx", "--trust-remote-code")
    assert (tmp_path / "mark").exists()


def small_bert(architecture):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
    return architecture(transformers.BertConfig(vocab_size=60, num_hidden_layers=1, **sizes))


def test_the_tokenizer_and_the_pooling_travel_inside_the_file(cli, tmp_path):
    (model := small_bert(transformers.BertModel).eval()).save_pretrained("encoder")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *toys.WORDS]
    tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(words)})
    tokenizer.save_pretrained("encoder")
    (tmp_path / "encoder/1_Pooling").mkdir()
    (tmp_path / "encoder/1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    cli("export", "encoder", "-o", "elsewhere/alone.onnx")
    cli("optimize", "elsewhere/alone.onnx", "--engine", "onnxruntime")
    assert read_manifest(tmp_path / "alone.bundle").task.pooling == "cls"
    [answer] = json.loads(cli("run", "alone.bundle", "w3 w1 w4", "--json").out)["answers"]
    expected = model(**tokenizer("w3 w1 w4", return_tensors="pt")).last_hidden_state[0, 0]
    np.testing.assert_allclose(answer["embedding"], expected.detach(), atol=1e-4)


def test_transformers_exporter_takes_over_where_pytorchs_fails(tmp_path, monkeypatch):
    from onnxsmith.pytorch import tracing

    monkeypatch.setattr(tracing, "_by_pytorch", lambda *_: 1 / 0)
    model = small_bert(transformers.BertForSequenceClassification)
    path = onnxsmith.export(model, tmp_path / "model.onnx")
    assert shapes(path)["input_ids"] == ["batch", "sequence"]
    assert [port.name for port in declared_signature(path).outputs] == ["logits"]


def test_d_fine_with_seeded_weights_matches_pytorch_at_batch_1_and_3(tmp_path):
    torch.manual_seed(0)
    model = transformers.DFineForObjectDetection(transformers.DFineConfig(num_labels=80))
    pictures = torch.rand(3, 3, 256, 256)
    # Fresh heads are zero and fresh statistics let the signal die: every box would be alike.
    for weights in model.parameters():
        if weights.dim() > 1 and not weights.any():
            torch.nn.init.normal_(weights, std=0.02)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
    with torch.no_grad():
        model.train()(pixel_values=pictures)
    path = onnxsmith.export(model.eval(), tmp_path / "d-fine.onnx", image_size=256)
    assert shapes(path) == {"images": ["batch", 3, 256, 256], "orig_target_sizes": ["batch", 2]}
    sizes = np.array([[640, 480], [200, 900], [333, 333]])
    for batch in (1, 3):
        feed = {"images": pictures[:batch].numpy(), "orig_target_sizes": sizes[:batch]}
        with torch.no_grad():
            expected = transformers.RTDetrImageProcessor().post_process_object_detection(
                model(pixel_values=pictures[:batch]), 0, sizes[:batch, ::-1].tolist()
            )
        for wanted, *found in zip(expected, *toys.reference(path, feed), strict=True):
            assert wanted["scores"].std() > 1e-3
            np.testing.assert_allclose(found[2], wanted["scores"], atol=1e-4)
            for label, box in zip(wanted["labels"][:100], wanted["boxes"].numpy(), strict=False):
                assert np.abs(found[1][found[0] == int(label)] - box).max(axis=1).min() < 0.1
    own, feeds = toys.reference(path, feed), [{name: each[:1] for name, each in feed.items()}]
    knobs = ("pointwise", "queries-50%", "layers-1")
    lighter = toys.applied(tmp_path, onnx.load(path), "clean", "rewritten", *knobs, feeds=feeds)
    assert list(map(np.shape, toys.reference(lighter, feed))) == list(map(np.shape, own))
