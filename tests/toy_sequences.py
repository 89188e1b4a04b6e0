"""A CTC model that hears tones as letters, and an encoder-decoder that copies its input."""

import json
import wave

import av
import msgspec
import numpy as np
from onnx import helper
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from onnxsmith.model.generation import Generation

import toys

RATE, FRAME = 16_000, 320
TONES = {" ": 400, "B": 800, "D": 1200, "K": 1600, "O": 2000}
START, END, WIDTH, LONGEST = 0, 1, 64, 24
VOCABULARY = ["<pad>", "</s>", "<unk>", *toys.WORDS]


def spoken(text, rate=RATE):
    """Each letter takes 0.1 s, with as long a pause after it."""
    times = np.arange(rate // 10) / rate
    parts = [(0.5 * np.sin(2 * np.pi * TONES[each] * times), 0 * times) for each in text]
    return np.concatenate(parts, axis=None, dtype=np.float32)


def saying(seed, words=3):
    random = np.random.default_rng(seed)
    return " ".join("".join(random.choice(list("BDKO"), 3)) for _ in range(words))


def record(path, samples, rate=RATE, codec=None, layout="mono", **options):
    """`samples` go to each channel, unless they have a column for each."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if codec is None:
        with wave.open(str(path), "wb") as file:
            file.setparams((1, 2, rate, 0, "NONE", ""))
            file.writeframes((samples * 32767).astype("<i2").tobytes())
        return path
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        shape = len(samples), stream.layout.nb_channels
        channels = np.broadcast_to(samples.reshape(len(samples), -1), shape).flatten()[np.newaxis]
        frame = av.AudioFrame.from_ndarray(channels, "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def _listener(folder, ending, shape, **weights):
    phases = 2 * np.pi * np.outer(list(TONES.values()), np.arange(FRAME)) / RATE
    built = toys.model(
        f"""g (float[batch, samples] input_values) => (float[{shape}] logits) {{
            one = Constant<value_ints=[1]>()
            x = Unsqueeze(input_values, one)
            a = Conv<strides=[{FRAME}]>(x, filters)
            squares = Mul(a, a)
            frames = Transpose<perm=[0, 2, 1]>(squares)
            {ending}
        }}""",
        filters=np.concatenate([np.sin(phases), np.cos(phases)])[:, np.newaxis] * 4 / FRAME,
        **weights,
    )
    settings = {"sampling_rate": RATE, "do_normalize": False}
    path = toys.save(built, folder / "model.onnx")
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return path


def ctc(folder):
    path = _listener(
        folder,
        "powers = MatMul(frames, w)\n logits = Add(powers, blank)",
        "batch, frames, 6",
        w=np.tile(30 * np.eye(5, 6, 1), (2, 1)),
        blank=10 * np.eye(6)[0],
    )
    letters = ["<pad>", *(each.replace(" ", "|") for each in TONES)]
    (folder / "vocab.json").write_text(json.dumps({each: at for at, each in enumerate(letters)}))
    return path


def tone_classifier(folder):
    ending = "mean = ReduceMean<axes=[1], keepdims=0>(frames)\n logits = MatMul(mean, w)"
    path = _listener(folder, ending, "batch, 5", w=np.tile(30 * np.eye(5), (2, 1)))
    (folder / "config.json").write_text(json.dumps({"id2label": dict(enumerate(TONES))}))
    return path


def copier(folder, **settings):
    """At each step its decoder attends to that place of the input, and names the token there."""
    table = np.linalg.qr(toys.normal(WIDTH, WIDTH))[0][: len(VOCABULARY)]
    turn = np.linalg.qr(toys.normal(WIDTH, WIDTH, seed=1))[0]
    places, one = 5 * np.eye(LONGEST + 1, WIDTH), np.array([1])
    cross = (
        '''float[1, 1, sequence, 64] "cross.0.keys", float[1, 1, sequence, 64] "cross.0.values"'''
    )
    encoder = toys.model(
        f"""g (int64[1, sequence] input_ids) => ({cross}) {{
            ids = Unsqueeze(input_ids, one)
            rows = Gather(table, ids)
            "cross.0.values" = MatMul(rows, turn)
            yes = Greater(ids, none)
            ones = Cast<to=7>(yes)
            counts = CumSum<exclusive=1>(ones, two)
            "cross.0.keys" = Gather(places, counts)
        }}""",
        table=table,
        turn=turn,
        places=places,
        one=one,
        none=np.array(-1),
        two=np.array(2),
    )
    decoder = toys.model(
        f"""g (int64[beams, 1] token, float[beams, 1, past, 64] "past.0.keys", {cross})
            => (float[beams, {len(VOCABULARY)}] logits,
                float[beams, 1, now, 64] "present.0.keys") {{
            ids = Unsqueeze(token, one)
            row = Gather(table, ids)
            "present.0.keys" = Concat<axis=2>("past.0.keys", row)
            step = Shape<start=2, end=3>("past.0.keys")
            query = Gather(places, step)
            keys = Transpose<perm=[0, 1, 3, 2]>("cross.0.keys")
            scores = MatMul(query, keys)
            weights = Softmax(scores)
            seen = MatMul(weights, "cross.0.values")
            faint = Mul(row, tenth)
            sum = Add(seen, faint)
            flat = Flatten(sum)
            logits = MatMul(flat, head)
        }}""",
        table=table,
        places=places,
        one=one,
        tenth=np.array(0.1),
        head=10 * (table @ turn).T,
    )
    tokenizer = Tokenizer(models.WordLevel({w: at for at, w in enumerate(VOCABULARY)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(VOCABULARY[:2])
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", END)])
    generation = Generation(START, (END,), LONGEST + 1, LONGEST, **settings)
    files = {
        "generation.json": msgspec.json.encode(generation).decode(),
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": json.dumps({"model_max_length": LONGEST}),
    }
    helper.set_model_props(encoder, {f"onnxsmith/{name}": text for name, text in files.items()})
    toys.save(decoder, folder / "copier.decoder.onnx")
    return toys.save(encoder, folder / "copier.onnx")
