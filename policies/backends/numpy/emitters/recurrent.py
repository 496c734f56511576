"""LSTM and GRU layers with the usual activations, unrolled over the few steps that a decision takes.

A sigmoid is `tanh(x / 2) / 2 + 1 / 2`, with the inner half folded into the weights. That takes one call
fewer than the usual formula, and lets one `tanh` serve all of an LSTM's gates.
"""

import numpy as np
import onnx_ir as ir

from policyrunner.policies.backends.numpy.emitters.dense import add_bias, product
from policyrunner.policies.backends.numpy.emitters.elementwise import apply, number
from policyrunner.policies.backends.numpy.emitters.table import emits, is_wide_float, present
from policyrunner.policies.backends.numpy.writer import Writer
from policyrunner.policies.graphs import attribute, input_at
from policyrunner.tensors import Array

UNROLLED_STEPS = 32  # longer sequences take the plain function, which projects all inputs in one product


def _halved(columns: Array, hidden: int) -> Array:
    """Halve the columns of every gate but the last, which is the one that has no sigmoid."""
    return np.concatenate([columns[:, :-hidden] / 2, columns[:, -hidden:]], 1)


def _stacked(w: Array, r: Array) -> Array:
    """An LSTM's weights for one product with its input and its state side by side."""
    return _halved(np.concatenate([w[0].T, r[0].T]), r.shape[2])


def _gru_matrix(weights: Array) -> Array:
    return _halved(weights[0].T, weights.shape[1] // 3)


class Layer:
    """The arrays of a one-way recurrent node with constant weights."""

    def __init__(self, writer: Writer, node: ir.Node, w: Array, r: Array, b: Array) -> None:
        self.writer, self.node, self.x = writer, node, present(node)[0]
        self.b, self.width, self.hidden = b.reshape(2, -1), w.shape[2], r.shape[2]
        steps, self.batch, _ = writer.shape(self.x)
        self.steps = int(steps)

    @classmethod
    def of(cls, writer: Writer, node: ir.Node, activations: list[str]) -> "Layer | None":
        """The layer, if the node uses none of the rarer options."""
        usual = {"direction": "forward", "layout": 0, "input_forget": 0, "clip": None}
        x, w, r = present(node)[0], writer.contents(node.inputs[1]), writer.contents(node.inputs[2])
        if w is None or r is None or not is_wide_float(x) or input_at(node, 4) or input_at(node, 7):
            return None
        b = writer.contents(input_at(node, 3)) if input_at(node, 3) else np.zeros(2 * w.shape[1], w.dtype)
        is_usual = all(attribute(node, name, value) == value for name, value in usual.items())
        is_usual &= list(attribute(node, "activations", activations)) == activations
        is_short = writer.shape(x)[0] in range(UNROLLED_STEPS + 1)
        return cls(writer, node, w, r, b) if b is not None and is_usual and is_short else None

    def temporary(self, width: int) -> str:
        return self.writer.temporary((self.batch, width), self.b.dtype)

    def columns(self, matrix: str, start: int, stop: int) -> str:
        """A view of some of a matrix's gates."""
        return self.writer.setup(f"{matrix}[:, {start * self.hidden}:{stop * self.hidden}]")

    def input(self, step: int) -> str:
        return self.writer.setup(f"{self.writer.read(self.x)}[{step}]")

    def initial(self, index: int) -> str:
        value = input_at(self.node, index)
        return self.writer.read(value, (self.batch, self.hidden)) if value else number(self.writer, 0, self.x)

    def final(self, index: int) -> str:
        """Where a state is kept: in its output, if that is wanted."""
        if index < len(self.node.outputs) and self.writer.reads[self.node.outputs[index]]:
            return self.writer.write(self.node.outputs[index], (self.batch, self.hidden))
        return self.temporary(self.hidden)

    def record(self, step: int, h: str) -> None:
        if self.writer.reads[y := self.node.outputs[0]]:
            sequence = self.writer.write(y, (self.steps, self.batch, self.hidden))
            self.writer.emit(f"{self.writer.setup(f'{sequence}[{step}]')}[...] = {h}")

    def affine(self, x: str, weights: str, bias: str, y: str) -> None:
        product(self.writer, x, weights, y, (self.batch,))
        add_bias(self.writer, y, bias)

    def tanh_to_sigmoid(self, gates: str) -> None:
        half = number(self.writer, 0.5, self.x)
        apply(self.writer, np.multiply, gates, half, out=gates)
        apply(self.writer, np.add, gates, half, out=gates)


@emits("LSTM")
def lstm(writer: Writer, node: ir.Node) -> bool:
    if (layer := Layer.of(writer, node, ["Sigmoid", "Tanh", "Tanh"])) is None:
        return False
    weights = writer.weights(_stacked, *present(node)[1:3])
    bias = writer.keep(_halved(layer.b.sum(0, keepdims=True), layer.hidden))
    joined, gates = layer.temporary(layer.width + layer.hidden), layer.temporary(4 * layer.hidden)
    enter, show, keep, candidate = (layer.columns(gates, i, i + 1) for i in range(4))
    h, c, new_h, new_c = layer.initial(5), layer.initial(6), layer.final(1), layer.final(2)
    for step in range(layer.steps):
        writer.emit(f"{writer.setup(f'{joined}[:, :{layer.width}]')}[...] = {layer.input(step)}")
        writer.emit(f"{writer.setup(f'{joined}[:, {layer.width}:]')}[...] = {h}")
        layer.affine(joined, weights, bias, gates)
        apply(writer, np.tanh, gates, out=gates)
        layer.tanh_to_sigmoid(layer.columns(gates, 0, 3))
        apply(writer, np.multiply, enter, candidate, out=new_h)
        apply(writer, np.multiply, keep, c, out=new_c)
        apply(writer, np.add, new_c, new_h, out=new_c)
        apply(writer, np.tanh, new_c, out=new_h)
        apply(writer, np.multiply, show, new_h, out=new_h)
        layer.record(step, new_h)
        h, c = new_h, new_c
    return True


@emits("GRU")
def gru(writer: Writer, node: ir.Node) -> bool:
    """Only the form that PyTorch exports, which resets after the product."""
    layer = Layer.of(writer, node, ["Sigmoid", "Tanh"])
    if layer is None or not attribute(node, "linear_before_reset", 0) or not input_at(node, 5):
        return False
    w, r = (writer.weights(_gru_matrix, weights) for weights in present(node)[1:3])
    w_bias, r_bias = (writer.keep(_halved(bias[None], layer.hidden)) for bias in layer.b)
    seen, recalled = layer.temporary(3 * layer.hidden), layer.temporary(3 * layer.hidden)
    gates, candidate = layer.temporary(2 * layer.hidden), layer.temporary(layer.hidden)
    h, new_h = layer.initial(5), layer.final(1)
    for step in range(layer.steps):
        layer.affine(layer.input(step), w, w_bias, seen)
        layer.affine(h, r, r_bias, recalled)
        apply(writer, np.add, layer.columns(seen, 0, 2), layer.columns(recalled, 0, 2), out=gates)
        apply(writer, np.tanh, gates, out=gates)
        layer.tanh_to_sigmoid(gates)
        apply(writer, np.multiply, layer.columns(gates, 1, 2), layer.columns(recalled, 2, 3), out=candidate)
        apply(writer, np.add, candidate, layer.columns(seen, 2, 3), out=candidate)
        apply(writer, np.tanh, candidate, out=candidate)
        apply(writer, np.subtract, h, candidate, out=new_h)
        apply(writer, np.multiply, new_h, layer.columns(gates, 0, 1), out=new_h)
        apply(writer, np.add, new_h, candidate, out=new_h)
        layer.record(step, new_h)
        h = new_h
    return True
