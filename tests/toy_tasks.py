"""Tiny models of each task, as folders with their settings, whose right answers are known."""

import json

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

import onnxsmith

import toys

FP32 = {"engines": "onnxruntime", "precisions": "fp32"}
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
VOCABULARY = [*SPECIAL, "ann", "lee", "oslo", "acme", "##ville", "monday", "good", *toys.WORDS]
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "B-MISC"]
_INPUTS = "int64[batch, tokens] input_ids, int64[batch, tokens] attention_mask"


def by_word(width, default=0, **rows):
    table = np.zeros((len(VOCABULARY), width)) + default
    for word, row in rows.items():
        table[VOCABULARY.index(word.replace("_", "##"))] = row
    return table + toys.normal(*table.shape, scale=0.1)


def text_model(folder, outputs, body, table, most_tokens=24, **config):
    """The body starts from `rows`, each token's row of the table, after a layer to quantize."""
    turn = np.linalg.qr(toys.normal(64, 64))[0][: table.shape[1]]
    built = toys.model(
        f"""g ({_INPUTS}) => ({outputs}) {{
            wide = Gather(table, input_ids)
            rows = MatMul(wide, back)
            mask = Cast<to=1>(attention_mask)
            column = Unsqueeze(mask, last)
            masked = Mul(rows, column)
            {body}
        }}""",
        table=table @ turn,
        back=turn.T,
        last=[2],
        along=[1],
        zero=0,
        one=1,
    )
    toys.save(built, folder / "model.onnx")
    vocabulary = {word: index for index, word in enumerate(VOCABULARY)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(
        json.dumps({"max_position_embeddings": most_tokens, **config})
    )
    return folder / "model.onnx"


def tagger(folder):
    """Ann Lee is a person and Oslo a place. Alone, the piece "ville" would begin a person."""
    tag = dict(zip(TAGS, 6 * np.eye(len(TAGS)), strict=True))
    own = {"ann": "B-PER", "lee": "I-PER", "oslo": "B-LOC", "_ville": "B-PER", "acme": "B-MISC"}
    table = by_word(len(TAGS), tag["O"], **{word: tag[name] for word, name in own.items()})
    outputs = f"float[batch, tokens, {len(TAGS)}] logits"
    return text_model(
        folder, outputs, "logits = Identity(masked)", table, id2label=dict(enumerate(TAGS))
    )


def answerer(folder):
    """An answer starts at Ann and ends at Lee, or else is Monday."""
    outputs = "float[batch, tokens] start_logits, float[batch, tokens] end_logits"
    body = "start_logits = Gather<axis=2>(masked, zero)\nend_logits = Gather<axis=2>(masked, one)"
    table = by_word(2, ann=[9, 0], lee=[0, 9], monday=[5, 5])
    table[VOCABULARY.index("[CLS]")] = 3
    return text_model(folder, outputs, body, table)


def reranker(folder, **config):
    """Each "good" adds 3 to the logit."""
    body = "logits = ReduceSum<keepdims=0>(masked, along)"
    return text_model(folder, "float[batch, 1] logits", body, by_word(1, good=3), **config)


def embedder(folder, prompts=None):
    table = toys.normal(len(VOCABULARY), 32)
    table[: -len(toys.WORDS)] /= 10  # so that a text's own words decide its vector
    outputs = "float[batch, tokens, 32] last_hidden_state"
    path = text_model(folder, outputs, "last_hidden_state = Identity(rows)", table)
    (folder / "config_sentence_transformers.json").write_text(
        json.dumps({"prompts": prompts or {}})
    )
    return path


def words(seed, count=3):
    return " ".join(np.random.default_rng(seed).choice(toys.WORDS, count))


def judged_pairs(queries=30):
    """Query, passage and grade. The better passages repeat the query, and mostly say "good"."""
    random = np.random.default_rng(0)
    return [
        (
            words(query),
            " ".join([words(query)] * (grade > 0) + ["good"] * random.integers(grade, grade + 2))
            + f" {words([query, place])}",
            grade,
        )
        for query in range(queries)
        for place, grade in enumerate([0, 2, 0, 1, 0, 0])
    ]


def image_model(folder, text, side=16, names=(), **weights):
    toys.save(toys.model(text, **weights), folder / "model.onnx")
    settings = {"size": {"height": side, "width": side}, "do_normalize": False}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"id2label": dict(enumerate(names))}))
    return folder / "model.onnx"


def segmenter(folder):
    """Each pixel's class is its brightest channel, at half the size."""
    text = """g (float[n, 3, 16, 16] pixels) => (float[n, 3, 8, 8] logits) {
        small = AveragePool<kernel_shape=[2, 2], strides=[2, 2]>(pixels)
        logits = Conv(small, w)
    }"""
    names = ("background", "grass", "sky")
    return image_model(folder, text, names=names, w=8 * np.eye(3).reshape(3, 3, 1, 1))


def darkener(folder):
    text = "g (float[n, 3, h, w] pixels) => (float[n, 3, h, w] y) { y = Conv(pixels, half) }"
    return image_model(folder, text, half=np.eye(3).reshape(3, 3, 1, 1) / 2)


def landscapes(folder, kind="masks", count=24, offset=0):
    """Red, green and blue rectangles; with their classes, or with themselves at half the light."""
    for name in ("images", kind):
        (folder / name).mkdir(parents=True)
    for index in range(count):
        random = np.random.default_rng(index)
        classes = np.kron(random.integers(0, 3, (2, 2)), np.ones((16, 24), int))
        pixels = (np.eye(3)[classes] * 180 + random.integers(0, 60)).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"images/{index}.png")
        other = (classes + offset).astype(np.uint8) if kind == "masks" else pixels // 2 + 2
        Image.fromarray(other).save(folder / f"{kind}/{index}.png")
    return folder


def towers(folder):
    """An image's vector is its colour, and the words ann, lee and oslo are red, green and blue."""
    table = by_word(3, ann=[9, 0, 0], lee=[0, 9, 0], oslo=[0, 0, 9])
    body = "text_embeds = ReduceSum<keepdims=0>(masked, along)"
    text_model(folder, "float[batch, 3] text_embeds", body, table).rename(
        folder / "text_model.onnx"
    )
    text = """g (float[n, 3, 16, 16] pixel_values) => (float[n, 3] image_embeds) {
        mixed = Conv(pixel_values, w)
        pooled = GlobalAveragePool(mixed)
        image_embeds = Flatten(pooled)
    }"""
    path = image_model(folder, text, w=np.eye(3).reshape(3, 3, 1, 1))
    return path.rename(folder / "vision_model.onnx")


def constant_detector(folder, *outputs):
    """It takes 64x64 pixels, which make grids of 8x8, 4x4 and 2x2 cells."""
    declared = ", ".join(f"float{list(o.shape)} y{n}" for n, o in enumerate(outputs))
    body = "\n".join(f"y{n} = Add(c{n}, nothing)" for n in range(len(outputs)))
    built = toys.model(
        f"""g (float[1, 3, 64, 64] images) => ({declared}) {{
            mean = ReduceMean<keepdims=0>(images)
            nothing = Mul(mean, zero)
            {body}
        }}""",
        zero=0.0,
        **{f"c{n}": output for n, output in enumerate(outputs)},
    )
    return toys.save(built, folder / "model.onnx")


def source_score(model, data, **flags):
    [result] = onnxsmith.compare(model, model, data, **flags)["comparisons"]
    return result["drop"]["score"], pytest.approx(result["drop"]["source"], abs=1e-5)
