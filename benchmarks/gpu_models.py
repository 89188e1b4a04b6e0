"""Two models with random weights, each written once for both ONNX and PyTorch."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def residual_network(ops, x, scale):
    x, width = ops.conv(x, 3, 8 * scale, stride=2), 8 * scale
    for _ in range(3):
        x, width = ops.relu(ops.conv(x, width, 2 * width, stride=2)), 2 * width
        for _ in range(2):
            inner = ops.conv(ops.relu(ops.conv(x, width, width)), width, width)
            x = ops.relu(ops.add(inner, x))
    return ops.linear(ops.mean(x, (2, 3)), width, 100)


def transformer(ops, x, scale):
    width = 64 * scale

    def heads(x, *order):
        split = ops.reshape(ops.linear(x, width, width), (-1, 16 * scale, scale, 64))
        return ops.transpose(split, order)

    for _ in range(scale):
        normed = ops.norm(x, width)
        scores = ops.matmul(heads(normed, 0, 2, 1, 3), heads(normed, 0, 2, 3, 1))
        mixed = ops.matmul(ops.softmax(ops.scale(scores, 1 / 8)), heads(normed, 0, 2, 1, 3))
        joined = ops.reshape(ops.transpose(mixed, (0, 2, 1, 3)), (-1, 16 * scale, width))
        x = ops.add(x, ops.linear(joined, width, width))
        hidden = ops.relu(ops.linear(ops.norm(x, width), width, 4 * width))
        x = ops.add(x, ops.linear(hidden, 4 * width, width))
    return ops.linear(ops.mean(x, (1,)), width, 100)


# Each with the shape of one sample.
MODELS = {
    "residual network": (residual_network, lambda scale: (3, 28 * scale, 28 * scale)),
    "transformer": (transformer, lambda scale: (16 * scale, 64 * scale)),
}


def _weights(number, shape, inputs):
    return (np.random.default_rng(number).normal(size=shape) / inputs**0.5).astype(np.float32)


class OnnxOps:
    def __init__(self):
        self._nodes, self._constants, self._layers = [], [], 0

    def model(self, forward, shape, scale):
        output = forward(self, "x", scale)
        specs = [
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *sizes])]
            for name, sizes in (("x", shape), (output, [100]))
        ]
        graph = helper.make_graph(self._nodes, "model", *specs, self._constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)

    def _node(self, operator, *inputs, **attributes):
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = f"{operator}{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, names, [output], output, **attributes))
        return output

    def _constant(self, array):
        self._constants.append(
            numpy_helper.from_array(np.asarray(array), f"c{len(self._constants)}")
        )
        return self._constants[-1].name

    def _next_weights(self, shape, inputs):
        self._layers += 1
        return _weights(self._layers, shape, inputs)

    def conv(self, x, inputs, outputs, stride=1):
        weights = self._next_weights((outputs, inputs, 3, 3), 9 * inputs)
        return self._node("Conv", x, weights, pads=[1] * 4, strides=[stride] * 2)

    def linear(self, x, inputs, outputs):
        return self.matmul(x, self._next_weights((inputs, outputs), inputs))

    def matmul(self, a, b):
        return self._node("MatMul", a, b)

    def add(self, a, b):
        return self._node("Add", a, b)

    def scale(self, x, factor):
        return self._node("Mul", x, np.float32(factor))

    def relu(self, x):
        return self._node("Relu", x)

    def softmax(self, x):
        return self._node("Softmax", x)

    def norm(self, x, width):
        return self._node(
            "LayerNormalization", x, np.ones(width, np.float32), np.zeros(width, np.float32)
        )

    def mean(self, x, axes):
        return self._node("ReduceMean", x, axes=axes, keepdims=0)

    def reshape(self, x, shape):
        return self._node("Reshape", x, np.array(shape, np.int64))

    def transpose(self, x, order):
        return self._node("Transpose", x, perm=order)


class TorchOps:
    """Eager, from NumPy to NumPy as the engines are timed."""

    def __init__(self, torch, device, dtype):
        self._torch, self._where, self._kept = torch, {"device": device, "dtype": dtype}, {}
        self.matmul, self.add, self.scale, self.relu = (
            torch.matmul,
            torch.add,
            torch.mul,
            torch.relu,
        )
        self.mean, self.reshape, self.transpose = torch.mean, torch.reshape, torch.permute

    def run(self, forward, x, scale):
        self._layers = 0
        with self._torch.inference_mode():
            x = self._torch.from_numpy(x).to(**self._where)
            return forward(self, x, scale).float().cpu().numpy()

    def _next_weights(self, shape, inputs):
        self._layers += 1
        if self._layers not in self._kept:
            weights = self._torch.from_numpy(_weights(self._layers, shape, inputs))
            self._kept[self._layers] = weights.to(**self._where)
        return self._kept[self._layers]

    def conv(self, x, inputs, outputs, stride=1):
        weights = self._next_weights((outputs, inputs, 3, 3), 9 * inputs)
        return self._torch.conv2d(x, weights, None, stride, 1)

    def linear(self, x, inputs, outputs):
        return x @ self._next_weights((inputs, outputs), inputs)

    def softmax(self, x):
        return x.softmax(-1)

    def norm(self, x, width):
        return self._torch.layer_norm(x, (width,))
