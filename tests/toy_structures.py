"""Tiny models with work to spare: redundant channels and heads, queries, and easy images."""

import numpy as np

import toy_transformers as nets
import toys
from toy_transformers import WIDTH, Writer

QUERIES, PLACES = 80, 100


def twice(array, axis=0):
    return np.concatenate([array, array], axis)


def redundant_convolutions(seed):
    """A bottleneck, each of whose inner channels has a copy."""
    w, axes = Writer(seed), 1 + seed % 2

    def convolution(x, outputs, inputs, size, has_copies=True, **attributes):
        fan = (inputs * size**axes) ** -0.5
        weights, bias = w.normal(outputs, inputs, *[size] * axes, scale=fan), w.normal(outputs)
        if has_copies:
            weights, bias = twice(weights), twice(bias)
        return w.Conv(x, weights, bias, **attributes)

    steps = [
        w.Relu,
        lambda x: w.Mul(x, w.Sigmoid(x)),
        lambda x: w.Mul(w.Relu(x), twice(w.normal(16, *[1] * axes))),
        lambda x: convolution(w.HardSwish(x), 16, 1, 3, group=32, pads=[1] * 2 * axes),
        lambda x: w.MaxPool(x, kernel_shape=[3] * axes, pads=[1] * 2 * axes),
    ]
    by = w.chance.choice([1, 2])
    x = w.chance.choice(steps)(convolution("x", 16, 8, 1))
    x = convolution(x, 16, 32, 3, dilations=[by] * axes, pads=[by] * 2 * axes)
    x = convolution(w.chance.choice(steps)(w.Tanh(x)), 8, 32, 1, has_copies=False)
    shape = ", ".join(["n", "8", *"hw"[:axes]])
    return w.model(f"float[{shape}] x", w.Add(x, "x"), shape), (8, *[9] * axes)


def redundant_encoder(seed):
    """Each head and each feed-forward neuron has a copy."""
    w = Writer(seed)

    def doubled(x, outputs):
        weights, bias = w.normal(WIDTH, outputs, scale=WIDTH**-0.5), w.normal(outputs, scale=0.1)
        return w.Add(w.MatMul(x, twice(weights, 1)), twice(bias))

    def attend(x):
        sides = [doubled(x, 16) for _ in range(3)]
        if seed % 2:
            packed = np.hstack([twice(w.normal(WIDTH, 16, scale=0.25), 1) for _ in range(3)])
            sides = w.Split(w.MatMul(x, packed), [32] * 3, axis=2, outputs=3)
        query, key, value = (
            w.Transpose(w.Reshape(side, [0, 0, 4, 8]), perm=order)
            for side, order in zip(sides, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
        )
        mixed = w.MatMul(w.Softmax(w.Add(w.Mul(w.MatMul(query, key), 0.35), bias)), value)
        return w.linear(w.Reshape(w.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, 32]), 32, WIDTH)

    bias = w.Where(w.Unsqueeze(w.Cast("mask", to=9), [1, 2]), 0.0, -1e4)
    x = w.Gather(w.normal(200, WIDTH), "ids")
    for _ in range(2):
        x = w.Add(x, attend(nets.layer_norm(w, x)))
        normed = nets.layer_norm(w, x)
        hidden = nets.gelu(w, doubled(normed, 32))
        hidden = w.Mul(hidden, doubled(normed, 32)) if seed % 3 == 0 else hidden
        x = w.Add(x, w.linear(hidden, 64, WIDTH))
    return w.model("int64[batch, tokens] ids, int64[batch, tokens] mask", x, "batch, tokens, 16")


def query_decoder(ending, is_baked=False, quiet_layer=None):
    """A TopK picks the queries, and three layers refine them. Attention changes them little."""
    w = Writer(0)
    _, picked = w.TopK(w.Gather("x", 0, axis=2), [QUERIES], outputs=2)
    x = w.GatherND("x", w.Unsqueeze(picked, [2]), batch_dims=1)
    side = None
    for layer in range(3):
        side = w.linear(x, WIDTH, 1) if layer == 1 else side  # as a box head reads a layer's input
        if is_baked:
            x = w.Reshape(w.Relu(w.Reshape(x, [-1, QUERIES * WIDTH])), [-1, QUERIES, WIDTH])
        x = w.Add(x, w.Mul(nets.attention(w, x), 1e-4))
        inner = w.linear(x, WIDTH, WIDTH)
        x = w.Add(x, w.linear(inner if layer == quiet_layer else w.Relu(inner), WIDTH, WIDTH))
    logits = w.Sub(w.Add(w.linear(x, WIDTH, 1), side), 9.0)
    inputs = f"float[n, {PLACES}, {WIDTH}] x"
    if ending == "logits":
        return w.model(inputs, logits, f"n, {QUERIES}, 1")
    best, _ = w.TopK(w.Flatten(w.Sigmoid(logits)), [QUERIES], outputs=2)
    return w.model(inputs, best, f"n, {QUERIES}")


def peak_classifier(ending="logits"):
    """The class is the channel with the brightest pixel, which a smaller image may lose."""
    w = Writer(0)
    mixed = w.Conv("pixels", 12 * np.eye(3).reshape(3, 3, 1, 1))
    logits = w.Flatten(w.GlobalMaxPool(w.Relu(mixed)))
    if ending.startswith("one"):
        logits = w.MatMul(logits, np.array([[-1.0], [1], [0]]))
    endings = {"probabilities": w.Softmax, "one probability": w.Sigmoid}
    result = endings.get(ending, w.Identity)(logits)
    return w.model(
        "float[n, 3, 32, 32] pixels", result, "n, 1" if ending.startswith("one") else "n, 3"
    )


def peak_images(count=300, hard=0.2, seed=0):
    """Most have a whole channel bright. A hard one has one pixel over the others' glow."""
    random = np.random.default_rng(seed)
    pixels = random.uniform(0, 0.02, (count, 3, 32, 32)).astype(np.float32)
    labels, is_hard = random.integers(0, 3, count), random.random(count) < hard
    for image, label, is_small in zip(pixels, labels, is_hard, strict=True):
        if is_small:
            image[np.arange(3) != label] += 0.1
            image[(label, *random.integers(0, 32, 2))] = 0.15
        else:
            image[label] += random.uniform(0.7, 1)
    return {"pixels": pixels, "labels": labels}


def feeds_of(shape, count=12):
    return [{"x": toys.normal(1, *shape, seed=n)} for n in range(count)]
