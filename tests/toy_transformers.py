"""Seeded transformers, spelled in the ways that exporters and model libraries spell them."""

import math
import random

import numpy as np

import toys

HEADS, DEPTH = 2, 8
WIDTH = HEADS * DEPTH


class Writer:
    """`w.Add(x, 1.0)` writes a node and returns its output's name. Numbers become weights."""

    def __init__(self, seed, opset=17):
        self.chance, self.seed, self.opset = random.Random(seed), seed, opset
        self.lines, self.weights = [], {}

    def __getattr__(self, op_type):
        def write(*inputs, outputs=1, **attributes):
            names = [f"t{len(self.lines)}_{n}" for n in range(outputs)]
            settings = ", ".join(f"{key}={value}" for key, value in attributes.items())
            operands = ", ".join(map(self.operand, inputs))
            call = f"{op_type}<{settings}>" if settings else op_type
            self.lines.append(f"{', '.join(names)} = {call}({operands})")
            return names if outputs > 1 else names[0]

        return write

    def operand(self, value):
        if isinstance(value, str):
            return value
        self.weights[name := f"w{len(self.weights)}"] = value
        return name

    def normal(self, *shape, scale=1.0):
        return toys.normal(*shape, seed=1000 * self.seed + self.chance.randrange(1000), scale=scale)

    def linear(self, x, inputs, outputs):
        product = self.MatMul(x, self.normal(inputs, outputs, scale=inputs**-0.5))
        return self.Add(product, self.normal(outputs, scale=0.1))

    def model(self, inputs, result, shape):
        body = "\n".join([*self.lines, f"y = Identity({result})"])
        text = f"g ({inputs}) => (float[{shape}] y) {{ {body} }}"
        return toys.model(text, self.opset, 9, **self.weights)


def layer_norm(w, x):
    scale, bias = 1 + w.normal(WIDTH, scale=0.1), w.normal(WIDTH, scale=0.1)
    if w.chance.random() < 0.3:
        return w.LayerNormalization(x, scale, bias)

    def mean(value):
        return w.ReduceMean(value, [-1]) if w.opset >= 18 else w.ReduceMean(value, axes=[2])

    centred = w.Sub(x, mean(x))
    square = w.Pow(centred, 2.0) if w.chance.random() < 0.5 else w.Mul(centred, centred)
    scaled = w.Mul(w.Div(centred, w.Sqrt(w.Add(mean(square), 1e-5))), scale)
    return w.Add(scaled, bias) if w.chance.random() < 0.7 else scaled


def gelu(w, x):
    if w.chance.random() < 0.6:
        curve = w.Erf(w.Div(x, math.sqrt(2)))
    else:
        cubic = w.Mul(0.044715, w.Pow(x, 3.0))
        curve = w.Tanh(w.Mul(w.Add(x, cubic), math.sqrt(2 / math.pi)))
    raised = w.Add(curve, 1.0)
    return w.chance.choice(
        [
            lambda: w.Mul(w.Mul(x, raised), 0.5),
            lambda: w.Mul(w.Mul(x, 0.5), raised),
            lambda: w.Mul(x, w.Mul(0.5, raised)),
        ]
    )()


def _reshaped(w, x, *rest):
    """The first two axes stay, written by constants or computed from the shape."""
    if w.chance.random() < 0.5:
        return w.Reshape(x, [0, 0, *rest])
    return w.Reshape(x, w.Concat(w.Shape(x, end=2), list(rest), axis=0))


def _heads(w, x):
    if w.chance.random() < 0.6:
        sides = (_reshaped(w, w.linear(x, WIDTH, WIDTH), HEADS, DEPTH) for _ in range(3))
        return [w.Transpose(side, perm=[0, 2, 1, 3]) for side in sides]
    packed = _reshaped(w, w.linear(x, WIDTH, 3 * WIDTH), 3, HEADS, DEPTH)
    packed = w.Transpose(packed, perm=[2, 0, 3, 1, 4])
    if w.chance.random() < 0.5:
        return [w.Gather(packed, index) for index in range(3)]
    return [w.Squeeze(part, [0]) for part in w.Split(packed, [1, 1, 1], outputs=3)]


def attention(w, x, mask=None):
    """`mask` is true for real tokens, as [batch, 1, 1, tokens]."""
    query, key, value = _heads(w, x)
    key = w.Transpose(key, perm=[0, 1, 3, 2])
    scores = w.chance.choice(
        [
            lambda: w.Div(w.MatMul(query, key), DEPTH**0.5),
            lambda: w.MatMul(w.Mul(query, DEPTH**-0.5), key),
            lambda: w.MatMul(w.Mul(query, DEPTH**-0.25), w.Mul(key, DEPTH**-0.25)),
        ]
    )()
    is_guarded = w.chance.random() < 0.4
    if mask and w.chance.random() < 0.5:
        scores = w.Where(mask, scores, -np.inf if is_guarded else -3e38)
    elif mask:
        scores = w.Add(scores, w.Where(mask, 0.0, -np.inf if is_guarded else -3e38))
    elif w.chance.random() < 0.5:  # a mask that hides nothing
        tokens = w.Range(0, w.Gather(w.Shape(x), 1), 1)
        scores = w.Add(scores, w.Where(w.GreaterOrEqual(tokens, 0), 0.0, -3e38))
    weights = w.Softmax(scores, axis=-1)
    if is_guarded:
        weights = w.Where(w.IsNaN(weights), 0.0, weights)
    mixed = w.Transpose(w.MatMul(weights, value), perm=[0, 2, 1, 3])
    return w.linear(_reshaped(w, mixed, WIDTH), WIDTH, WIDTH)


def tokens_first_attention(w, x):
    """As torch.nn.MultiheadAttention: tokens lead, and the heads are joined with the batch."""
    turned = w.Transpose(x, perm=[1, 0, 2])
    query, key, value = (
        w.Transpose(w.Reshape(w.linear(turned, WIDTH, WIDTH), [0, -1, DEPTH]), perm=order)
        for order in ([1, 0, 2], [1, 2, 0], [1, 0, 2])
    )
    weights = w.Softmax(w.MatMul(w.Mul(query, DEPTH**-0.5), key), axis=-1)
    mixed = w.Reshape(w.Transpose(w.MatMul(weights, value), perm=[1, 0, 2]), [0, -1, WIDTH])
    return w.Transpose(w.linear(mixed, WIDTH, WIDTH), perm=[1, 0, 2])


def block(w, x, attend):
    x = w.Add(x, attend(layer_norm(w, x)))
    hidden = gelu(w, w.linear(layer_norm(w, x), WIDTH, 2 * WIDTH))
    return w.Add(x, w.linear(hidden, 2 * WIDTH, WIDTH))


def text_model(seed, reads=None):
    """Two blocks. It returns every token, or classifies by the one at `reads`."""
    w = Writer(seed, opset=random.Random(seed).choice([17, 20]))
    mask = w.Unsqueeze(w.Cast("mask", to=9), [1, 2])
    x = w.Gather(w.normal(200, WIDTH), "ids")
    for _ in range(2):
        x = block(w, x, lambda normed: attention(w, normed, mask))
    inputs = "int64[batch, tokens] ids, int64[batch, tokens] mask"
    if reads is None:
        return w.model(inputs, x, f"batch, tokens, {WIDTH}")
    if reads >= 0 and w.chance.random() < 0.5:
        token = w.Squeeze(w.Slice(x, [reads], [reads + 1], [1]), [1])
    else:
        token = w.Gather(x, reads, axis=1)
    return w.model(inputs, w.linear(token, WIDTH, 3), "batch, 3")


def sentence_encoder():
    """With the names of a Hugging Face export."""
    w = Writer(0)
    mask = w.Unsqueeze(w.Cast("attention_mask", to=9), [1, 2])
    x = w.Gather(w.normal(200, WIDTH), "input_ids")
    x = block(w, x, lambda normed: attention(w, normed, mask))
    inputs = "int64[batch, tokens] input_ids, int64[batch, tokens] attention_mask"
    built = w.model(inputs, x, f"batch, tokens, {WIDTH}")
    built.graph.output[0].name = built.graph.node[-1].output[0] = "last_hidden_state"
    return built


def norm(w, x, width):
    """LayerNorm, or RMSNorm as one of several model libraries spells it."""
    gain = 1 + w.normal(width, scale=0.1)
    if w.chance.random() < 0.4:
        return w.LayerNormalization(x, gain, w.normal(width, scale=0.1))
    root = w.Sqrt(w.Add(w.ReduceMean(w.Pow(x, 2.0), axes=[-1]), 1e-6))
    forms = [w.Div, lambda a, b: w.Mul(a, w.Reciprocal(b)), lambda a, b: w.Mul(w.Div(1.0, b), a)]
    return w.Mul(gain, w.chance.choice(forms)(x, root))


def feed_forward(w, x, width, inner):
    forms = [
        lambda h: gelu(w, h),
        w.Relu,
        lambda h: w.Mul(h, w.Sigmoid(h)),
        lambda h: w.Mul(w.Sigmoid(w.Mul(h, 1.702)), h),
    ]
    hidden = w.chance.choice(forms)(w.linear(x, width, inner))
    if w.chance.random() < 0.4:
        hidden = w.Mul(w.MatMul(x, w.normal(width, inner, scale=width**-0.5)), hidden)
    return w.linear(hidden, inner, width)


def odd_encoder(seed, ending=lambda w, x: x, shape="batch, tokens, width", is_causal=False):
    """Two layers of any width, norm and activation, with a mask and maybe a position bias."""
    w = Writer(100 + seed)
    heads, depth, inner = (
        w.chance.choice([2, 3]),
        w.chance.choice([7, 11, 32]),
        50 + 111 * (seed % 4),
    )
    width, is_norm_first = 17 + seed, w.chance.random() < 0.5
    places = w.Range(0, w.Gather(w.Shape("ids"), 1), 1)
    ahead = w.Sub(places, w.Unsqueeze(places, [1]))
    bias = w.Mul(w.Sub(1.0, w.Cast(w.Unsqueeze("mask", [1, 2]), to=1)), -10000.0)
    if is_causal:  # the mask then only adds a little to some scores
        bias = w.Where(w.Greater(ahead, 0), -3e38, w.Mul(bias, 1e-4))
    elif w.chance.random() < 0.5:
        bias = w.Add(bias, w.Mul(w.Cast(w.Abs(ahead), to=1), w.normal(heads, 1, 1, scale=0.05)))

    def attend(x):
        query, key, value = (
            w.Transpose(_reshaped(w, w.linear(x, width, heads * depth), heads, depth), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        weights = w.Softmax(w.Add(w.Div(w.MatMul(query, key), depth**0.5), bias), axis=-1)
        mixed = w.Transpose(w.MatMul(weights, value), perm=[0, 2, 1, 3])
        return w.linear(_reshaped(w, mixed, heads * depth), heads * depth, width)

    x = w.Gather(w.normal(200, width), "ids")
    for step in (attend, lambda x: feed_forward(w, x, width, inner)) * 2:
        if is_norm_first:
            x = w.Add(step(norm(w, x, width)), x)
        else:
            x = norm(w, w.Add(x, step(x)), width)
    return w.model("int64[batch, tokens] ids, int64[batch, tokens] mask", ending(w, x), shape)


def text_feed(seed, rows=1, tokens=7):
    """In a batch, the rows after the first have holes anywhere, and the third is masked whole."""
    chance = np.random.default_rng([seed, rows, tokens])
    mask = (chance.random((rows, tokens)) < 0.7).astype(np.int64)
    mask[0], mask[1:2, -1], mask[2:3] = 1, 1, 0
    return {"ids": chance.integers(0, 200, (rows, tokens)), "mask": mask}


def vision_model(seed, ending="class token", positions=0.0, any_size=False, blocks=3):
    """Blocks on 64 patches and a class token."""
    w = Writer(seed)
    patches = w.Conv("pixels", w.normal(WIDTH, 3, 2, 2, scale=0.3), strides=[2, 2])
    patches = w.Transpose(w.Reshape(patches, [0, WIDTH, -1]), perm=[0, 2, 1])
    first = w.Expand(w.normal(1, 1, WIDTH), w.Concat(w.Shape("pixels", end=1), [1, 1], axis=0))
    x = w.Concat(first, patches, axis=1)
    x = x if any_size else w.Add(x, w.normal(1, 65, WIDTH, scale=positions))
    for _ in range(blocks):
        x = block(w, x, lambda normed: attention(w, normed))
    inputs = f"float[batch, 3, {'height, width' if any_size else '16, 16'}] pixels"
    if ending == "every token":
        return w.model(inputs, x, f"batch, 65, {WIDTH}")
    if ending == "mean":
        read = w.ReduceMean(x, axes=[1], keepdims=0)
    else:
        read = w.Gather(x, 0 if ending == "class token" else 1, axis=1)
    return w.model(inputs, w.linear(read, WIDTH, 3), "batch, 3")


def striped_pixels(seed, rows=1):
    """Four bands of colour, so that most patches have exact copies."""
    return toys.normal(rows, 3, 4, 1, seed=seed).repeat(4, axis=2).repeat(16, axis=3)
