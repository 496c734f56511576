"""Matrix products, and one step of a recurrent cell."""

import math
import operator

import numpy as np
import onnx_ir as ir

from policyrunner.policies.backends.native.backend import NativeBackend, RowEmitter
from policyrunner.policies.backends.native.codegen import maths
from policyrunner.policies.backends.native.codegen.code import Value
from policyrunner.policies.backends.native.converters.elementwise import add
from policyrunner.policies.backends.native.converters.layout import constant_inputs, contents
from policyrunner.policies.backends.native.converters.reductions import total
from policyrunner.policies.backends.native.rows import (
    LARGEST_ROW,
    Tensor,
    apply,
    concatenate,
    dense,
    literal,
    row_shape,
)
from policyrunner.policies.graphs import attribute, constant, input_at
from policyrunner.tensors import Array

converter = NativeBackend.converter

_USUAL_ACTIVATIONS = {
    "LSTM": [["sigmoid", "tanh", "tanh"]],
    "GRU": [["sigmoid", "tanh"]],
    "RNN": [["tanh"], ["relu"]],
}


def _transposed(x: Tensor) -> Tensor:
    return x.rearrange(lambda array: array.swapaxes(-1, -2)) if len(x.shape) > 1 else x


def _is_weights(array: Array | None) -> bool:
    """Whether an operand is one constant matrix of floats."""
    return array is not None and array.dtype.kind == "f" and math.prod(array.shape[:-2]) == 1


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, but with size 1 for an axis that a vector operand would drop."""
    a = a.reshape(1, -1) if len(a.shape) == 1 else a
    b = b.reshape(-1, 1) if len(b.shape) == 1 else b
    if _is_weights(b.array):
        return dense(a, contents(b).reshape(b.shape[-2:]))
    if _is_weights(a.array):  # `weights @ x`, as JAX writes a layer
        return _transposed(dense(_transposed(b), contents(a).reshape(a.shape[-2:]).T))
    # Without fixed weights to pack, as in attention: the dot product of each line with each column.
    columns = _transposed(b).packed()
    columns = columns.reshape(*columns.shape[:-2], 1, *columns.shape[-2:])
    sums = total(apply(operator.mul, a.packed().reshape(*a.shape[:-1], 1, -1), columns), [-1])
    return sums.reshape(*sums.shape[:-1])


def _is_manageable(node: ir.Node) -> str | None:
    left = node.inputs[0]
    assert left is not None
    if any(_is_weights(constant(value)) for value in node.inputs[:2]):
        return None
    depth = row_shape(left)[-2:][0 if attribute(node, "transA") else -1]
    terms = math.prod(row_shape(node.outputs[0])) * depth
    return f"it has {terms:,} terms a row, and no constant matrix" if terms > LARGEST_ROW else None


@converter("MatMul", check=_is_manageable)
def matmul(_: RowEmitter, node: ir.Node, a: Tensor, b: Tensor) -> Tensor:
    return product(a, b).reshape(*row_shape(node.outputs[0]))


def _scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    return apply(lambda value: (value.cast(np.result_type(x.dtype, 1.0)) * factor).cast(x.dtype), x)


@converter("Gemm", check=_is_manageable)
def gemm(_: RowEmitter, node: ir.Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    a = _transposed(a) if attribute(node, "transA") else a
    b = _transposed(b) if attribute(node, "transB") else b
    y = _scaled(product(a, b), attribute(node, "alpha", 1)).reshape(*row_shape(node.outputs[0]))
    beta = attribute(node, "beta", 1)
    return add(y, _scaled(c, beta)) if c and beta else y


def _activations(node: ir.Node) -> list[str]:
    return [name.lower() for name in attribute(node, "activations", _USUAL_ACTIVATIONS[node.op_type][0])]


def _is_one_plain_step(node: ir.Node) -> str | None:
    x, lengths = node.inputs[0], input_at(node, 4)
    assert x is not None
    if x.shape is None or x.shape[attribute(node, "layout", 0)] != 1:
        return "it runs over a sequence, not one step"
    if lengths is not None and not np.all(constant(lengths) == 1):
        return "it has sequence lengths"
    if attribute(node, "direction") == "bidirectional":
        return "it is bidirectional"
    if _activations(node) not in _USUAL_ACTIVATIONS[node.op_type]:
        return "it has unusual activations"
    if (
        attribute(node, "clip") is not None
        or attribute(node, "input_forget")
        or input_at(node, 7) is not None
    ):
        return "it has a clip, coupled gates or peepholes"
    return constant_inputs(W=1, R=2, B=3)(node)


class _Cell:
    """A recurrent node's operands as matrices: (sequences, features), and (features, gates) for weights."""

    def __init__(
        self, x: Tensor, w: Tensor, r: Tensor, b: Tensor | None = None, *rest: Tensor | None
    ) -> None:
        self.x = x.reshape(-1, x.shape[-1])
        self.w, self.r = contents(w)[0].T, contents(r)[0].T
        self.size, gates = self.r.shape
        biases = contents(b)[0] if b else np.zeros(2 * gates, x.dtype)
        self.w_bias, self.r_bias = biases[:gates], biases[gates:]
        zeros = literal(np.zeros((), x.dtype)).broadcast((self.x.shape[0], self.size))
        states = (*rest[1:], None, None)[:2]  # the sequence lengths come first
        self.h, self.c = (state.reshape(-1, self.size) if state else zeros for state in states)

    def gates(self, h: Tensor, first: int, count: int) -> list[Tensor]:
        """Some neighbouring gates before their activation, from one product with the input and a state."""
        columns = slice(first * self.size, (first + count) * self.size)
        weights: Array = np.concatenate([self.w[:, columns], self.r[:, columns]])
        sums = dense(concatenate([self.x, h], 1), weights, (self.w_bias + self.r_bias)[columns])
        return sums.split([self.size] * count, 1)


def _cell_outputs(node: ir.Node, *results: Tensor) -> list[Tensor]:
    """Y, Y_h and Y_c in the node's layout; an unused one may have no known shape."""
    pairs = zip(node.outputs, results, strict=False)
    return [result.reshape(*row_shape(value) or [-1]) for value, result in pairs]


@converter("LSTM", check=_is_one_plain_step)
def lstm(_: RowEmitter, node: ir.Node, x: Tensor, w: Tensor, r: Tensor, *rest: Tensor | None) -> list[Tensor]:
    def remember(admit: Value, forget: Value, new: Value, old: Value) -> Value:
        return maths.sigmoid(forget) * old + maths.sigmoid(admit) * maths.tanh(new)

    cell = _Cell(x, w, r, *rest)
    admit, emit, forget, new = cell.gates(cell.h, 0, 4)
    c = apply(remember, admit, forget, new, cell.c)
    h = apply(lambda emit, c: maths.sigmoid(emit) * maths.tanh(c), emit, c)
    return _cell_outputs(node, h, h, c)


@converter("GRU", check=_is_one_plain_step)
def gru(_: RowEmitter, node: ir.Node, x: Tensor, w: Tensor, r: Tensor, *rest: Tensor | None) -> list[Tensor]:
    cell = _Cell(x, w, r, *rest)
    keep, reset = (apply(maths.sigmoid, gate) for gate in cell.gates(cell.h, 0, 2))
    if attribute(node, "linear_before_reset"):
        last = slice(2 * cell.size, None)
        recalled = apply(operator.mul, reset, dense(cell.h, cell.r[:, last], cell.r_bias[last]))
        new = add(dense(cell.x, cell.w[:, last], cell.w_bias[last]), recalled)
    else:
        (new,) = cell.gates(apply(operator.mul, reset, cell.h), 2, 1)
    h = apply(lambda keep, new, old: (1 - keep) * maths.tanh(new) + keep * old, keep, new, cell.h)
    return _cell_outputs(node, h, h)


@converter("RNN", check=_is_one_plain_step)
def rnn(_: RowEmitter, node: ir.Node, x: Tensor, w: Tensor, r: Tensor, *rest: Tensor | None) -> list[Tensor]:
    cell = _Cell(x, w, r, *rest)
    (new,) = cell.gates(cell.h, 0, 1)
    h = apply(maths.tanh if _activations(node) == ["tanh"] else lambda value: maths.at_least(value, 0), new)
    return _cell_outputs(node, h, h)
