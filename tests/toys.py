"""Tiny models and data, built in the tests and run on the real engines."""

import json
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper, parser
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from onnxsmith.data.samples import Samples
from onnxsmith.passes.base import Context
from onnxsmith.passes.catalogue import apply_passes

FEATURES, CLASSES = 64, 4
WORDS = [f"w{index}" for index in range(50)]


def model(text, opset=17, ir_version=8, **weights):
    """From ONNX's text syntax. Floating-point weights become float32."""
    built = parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": {opset}]>{text}')
    for name, value in weights.items():
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        built.graph.initializer.append(numpy_helper.from_array(array, name))
    return built


def save(built, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(built, path, **options)
    return path


def reference(built, feed):
    """What the model means: ONNX Runtime with none of its rewrites."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    source = built.SerializeToString() if isinstance(built, onnx.ModelProto) else built
    return onnxruntime.InferenceSession(source, options).run(None, feed)


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng([seed, *shape]).normal(size=shape) * scale).astype(np.float32)


def classifier(opset=17, seed=0):
    return model(
        f"""g (float[batch, {FEATURES}] x) => (float[batch, {CLASSES}] logits) {{
            a = MatMul(x, w1)
            b = Add(a, b1)
            c = Relu(b)
            logits = MatMul(c, w2)
        }}""",
        opset,
        w1=normal(FEATURES, 128, seed=seed, scale=0.2),
        b1=normal(128, scale=0.1),
        w2=normal(128, CLASSES, seed=seed),
    )


def classifier_data(count=200, seed=1):
    """Labelled with the model's answers, on rows that are not near a tie."""
    x = normal(4 * count, FEATURES, seed=seed)
    [logits] = reference(classifier(), {"x": x})
    ranked = np.sort(logits, axis=1)
    clear = np.flatnonzero(ranked[:, -1] - ranked[:, -2] > 6)[:count]
    return {"x": x[clear], "labels": logits.argmax(axis=1)[clear]}


def outlier_classifier():
    """One huge feature that means nothing: 8 bits for a whole row leave none for the others."""
    built = classifier()
    weights = numpy_helper.to_array(built.graph.initializer[0]).copy()
    weights[0] = 0
    built.graph.initializer[0].CopyFrom(numpy_helper.from_array(weights, "w1"))
    return built


def outlier_data(count=200):
    x = normal(count, FEATURES, seed=2)
    x[:, 0] = 2000
    return {"x": x, "labels": reference(outlier_classifier(), {"x": x})[0].argmax(axis=1)}


def convolutions(layers=5, side=16):
    """An image classifier. Its inner layers all share one weight and one bias."""
    inner = "\n".join(
        f"c{n} = Conv<pads=[1,1,1,1]>(r{n - 1}, w, b)\nr{n} = Relu(c{n})" for n in range(1, layers)
    )
    return model(
        f"""g (float[batch, 3, {side}, {side}] pixels) => (float[batch, 3] logits) {{
            c0 = Conv<pads=[1,1,1,1]>(pixels, first, b)
            r0 = Relu(c0)
            {inner}
            pooled = GlobalAveragePool(r{layers - 1})
            flat = Flatten(pooled)
            logits = Gemm(flat, head)
        }}""",
        first=normal(16, 3, 3, 3, scale=0.3),
        w=normal(16, 16, 3, 3, scale=0.12),
        b=normal(16, scale=0.05),
        head=normal(16, 3),
    )


def colour_classifier():
    """Class 0, 1 or 2 for an image that is mostly red, green or blue."""
    return model(
        """g (float[batch, 3, height, width] pixels) => (float[batch, 3] logits) {
            mixed = Conv(pixels, w)
            pooled = GlobalAveragePool(mixed)
            logits = Flatten(pooled)
        }""",
        w=8 * np.eye(3).reshape(3, 3, 1, 1),
    )


def colour_folder(folder):
    save(colour_classifier(), folder / "model.onnx")
    settings = {"size": {"height": 8, "width": 8}, "image_mean": 0.5, "image_std": 0.5}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    names = {"id2label": {"0": "red", "1": "green", "2": "[bold]blue"}}
    (folder / "config.json").write_text(json.dumps(names))
    return folder


def colour_images(folder, each=8):
    for channel, name in enumerate(("red", "green", "[bold]blue")):
        (folder / name).mkdir(parents=True)
        for index in range(each):
            pixels = np.random.default_rng([channel, index]).integers(0, 90, (12, 20, 3), np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(folder / name / f"{index}.png")
    return folder


def text_encoder(opset=17):
    """One attention block, with a layer normalisation spelled out as old exporters do."""
    return model(
        """g (int64[batch, tokens] input_ids, int64[batch, tokens] attention_mask)
            => (float[batch, tokens, 64] last_hidden_state) {
            embedded = Gather(table, input_ids)
            mean = ReduceMean<axes=[-1]>(embedded)
            centred = Sub(embedded, mean)
            squared = Pow(centred, two)
            variance = ReduceMean<axes=[-1]>(squared)
            safe = Add(variance, epsilon)
            deviation = Sqrt(safe)
            x = Div(centred, deviation)
            q = MatMul(x, wq)
            k = Transpose<perm=[0, 2, 1]>(x)
            scores = MatMul(q, k)
            mask = Cast<to=1>(attention_mask)
            row = Reshape(mask, row_shape)
            log_mask = Log(row)
            masked = Add(scores, log_mask)
            weights = Softmax<axis=2>(masked)
            mixed = MatMul(weights, x)
            last_hidden_state = MatMul(mixed, wo)
        }""",
        opset,
        table=normal(len(WORDS) + 1, 64),
        two=2.0,
        epsilon=1e-12,
        wq=normal(64, 64, scale=0.02),
        wo=normal(64, 64, seed=1, scale=0.1),
        row_shape=np.array([0, 1, -1]),
    )


def text_folder(folder, encoder=None):
    save(encoder or text_encoder(), folder / "onnx" / "model.onnx")
    vocabulary = {word: index for index, word in enumerate(["[UNK]", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def sentences(count=80):
    random = np.random.default_rng(0)
    return [" ".join(random.choice(WORDS, random.choice([5, 9]))) for _ in range(count)]


def boxes_and_scores():
    """Four coordinates in 0..640 and a score in 0..1, side by side in one tensor."""
    return model(
        f"""g (float[batch, {FEATURES}] x) => (float[batch, 5] detections) {{
            raw = MatMul(x, w)
            unit = Sigmoid(raw)
            mixed = Mul(unit, scales)
            detections = MatMul(mixed, identity)
        }}""",
        w=normal(FEATURES, 5, scale=0.1),
        scales=[640.0, 640, 640, 640, 1],
        identity=np.eye(5),
    )


def fragile_chain():
    """Six layers. One takes small differences of large, equal values, which 8 bits lose."""
    layers = "\n".join(f"h{n} = MatMul(h{n - 1}, w{n})" for n in (1, 2))
    turns = {f"w{n}": np.linalg.qr(normal(32, 32, seed=n))[0] for n in range(5)}
    return model(
        f"""g (float[n, 32] x) => (float[n, 32] y) {{
            h0 = MatMul(x, w0)
            {layers}
            level = ReduceMean<axes=[1]>(h2)
            large = Mul(level, many)
            raised = Add(h2, large)
            fragile = MatMul(raised, differences)
            h3 = MatMul(fragile, w3)
            y = MatMul(h3, w4)
        }}""",
        many=400.0,
        differences=np.eye(32) - np.roll(np.eye(32), 1, axis=0),
        **turns,
    )


def baked_in_batch(shape):
    return model(
        """g (float[batch, 8] x) => (float[rows, columns] y) {
            flat = Reshape(x, shape)
            y = Relu(flat)
        }""",
        shape=np.array(shape),
    )


def samples_of(feeds):
    items = tuple(SimpleNamespace(name="", feeds=lambda feed=feed: [feed]) for feed in feeds)
    return Samples("", items, "arrays")


def applied(folder, built, *passes, feeds=(), **options):
    """The path of the model after the passes; None if one found nothing to change."""
    path = save(built, folder / "source" / "model.onnx")
    for name in passes:
        target = Path(tempfile.mkdtemp(dir=folder)) / "model.onnx"
        if not apply_passes([name], path, path := target, Context(samples_of(feeds), **options)):
            return None
    return path


def operators(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


def pow_layer_norm():
    """Between two layers. On inputs with deviations near 300, its squares overflow FP16."""
    return model(
        """g (float[n, 64] x) => (float[n, 64] y) {
            h = MatMul(x, turn)
            mean = ReduceMean<axes=[-1]>(h)
            centred = Sub(h, mean)
            squared = Pow(centred, two)
            variance = ReduceMean<axes=[-1]>(squared)
            safe = Add(variance, epsilon)
            deviation = Sqrt(safe)
            normed = Div(centred, deviation)
            y = MatMul(normed, turn)
        }""",
        turn=np.linalg.qr(normal(64, 64))[0],
        two=2.0,
        epsilon=1e-12,
    )
