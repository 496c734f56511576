"""Matrix products, and one step of a recurrent cell."""

import math
import operator

import numpy as np
import onnx_ir as ir

from policyrunner.policies.compiler import maths
from policyrunner.policies.compiler.converters.elementwise import add
from policyrunner.policies.compiler.converters.reductions import total
from policyrunner.policies.compiler.converters.table import constant_inputs, contents, converter
from policyrunner.policies.compiler.operations import (
    LARGEST_ROW,
    RowTensor,
    apply,
    concatenate,
    dense,
    literal,
    row_shape,
)
from policyrunner.policies.graphs import attribute, constant, input_at
from policyrunner.policies.ops.recurrent import RECURRENCES, Cell, step_of
from policyrunner.tensors import Array


def _transposed(x: RowTensor) -> RowTensor:
    return x.rearrange(lambda array: array.swapaxes(-1, -2)) if len(x.shape) > 1 else x


def _is_weights(array: Array | None) -> bool:
    """Whether an operand is one constant matrix of floats."""
    return array is not None and array.dtype.kind == "f" and math.prod(array.shape[:-2]) == 1


def product(a: RowTensor, b: RowTensor) -> RowTensor:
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
def matmul(node: ir.Node, a: RowTensor, b: RowTensor) -> RowTensor:
    return product(a, b).reshape(*row_shape(node.outputs[0]))


def _scaled(x: RowTensor, factor: float) -> RowTensor:
    if factor == 1:
        return x
    return apply(lambda value: (value.cast(np.result_type(x.dtype, 1.0)) * factor).cast(x.dtype), x)


@converter("Gemm", check=_is_manageable)
def gemm(node: ir.Node, a: RowTensor, b: RowTensor, c: RowTensor | None = None) -> RowTensor:
    a = _transposed(a) if attribute(node, "transA") else a
    b = _transposed(b) if attribute(node, "transB") else b
    y = _scaled(product(a, b), attribute(node, "alpha", 1)).reshape(*row_shape(node.outputs[0]))
    beta = attribute(node, "beta", 1)
    return add(y, _scaled(c, beta)) if c and beta else y


def _activations(node: ir.Node) -> list[str]:
    return [name.lower() for name in attribute(node, "activations", RECURRENCES[node.op_type].activations)]


def _is_one_plain_step(node: ir.Node) -> str | None:
    x, lengths = node.inputs[0], input_at(node, 4)
    assert x is not None
    if x.shape is None or x.shape[attribute(node, "layout", 0)] != 1:
        return "it runs over a sequence, not one step"
    if lengths is not None and not np.all(constant(lengths) == 1):
        return "it has sequence lengths"
    if attribute(node, "direction") == "bidirectional":
        return "it is bidirectional"
    usual = [name.lower() for name in RECURRENCES[node.op_type].activations]
    if _activations(node) != usual and (node.op_type, _activations(node)) != ("RNN", ["relu"]):
        return "it has unusual activations"
    if attribute(node, "clip") is not None or attribute(node, "input_forget") or input_at(node, 7):
        return "it has a clip, coupled gates or peepholes"
    return constant_inputs(W=1, R=2, B=3)(node) or _has_matching_sizes(node)


def _has_matching_sizes(node: ir.Node) -> str | None:
    """Shape inference checks none of them, and the loops trust them."""
    shapes = [None if value is None else row_shape(value) for value in node.inputs]
    x, _, r, *_ = shapes
    if x is None or r is None or (len(x), len(r)) != (3, 3):
        return "its inputs X and R do not have three axes"
    columns, state = RECURRENCES[node.op_type].gates * r[2], (*x[:2], r[2])
    wanted = [x, (1, columns, x[2]), (1, columns, r[2]), (1, 2 * columns), None, state, state]
    for role, shape, fitting in zip(
        ("X", "W", "R", "B", "", "initial_h", "initial_c"), shapes, wanted, strict=False
    ):
        if role and shape not in (None, fitting):
            return f"its input {role!r} has the shape {shape} in place of {fitting}"
    return None


class _RowCell(Cell[RowTensor]):
    """A recurrent node's operands as matrices: (sequences, features), and (features, gates) for weights."""

    def __init__(
        self, node: ir.Node, x: RowTensor, w: RowTensor, r: RowTensor, b: RowTensor | None = None
    ) -> None:
        self.x, self.is_relu = x.reshape(-1, x.shape[-1]), _activations(node) == ["relu"]
        self.w, self.r = contents(w)[0].T, contents(r)[0].T
        self.size, self.columns = self.r.shape
        self.biases = contents(b).reshape(2, -1) if b else np.zeros((2, self.columns), x.dtype)

    def sums(self, h: RowTensor, first: int, count: int) -> list[RowTensor]:
        gates = slice(first * self.size, (first + count) * self.size)
        weights: Array = np.concatenate([self.w[:, gates], self.r[:, gates]])
        sums = dense(concatenate([self.x, h], 1), weights, self.biases.sum(0)[gates])
        return sums.split([self.size] * count, 1)

    def halves(self, h: RowTensor, index: int) -> tuple[RowTensor, RowTensor]:
        gate = slice(index * self.size, (index + 1) * self.size)
        w_bias, r_bias = self.biases[:, gate]
        return dense(self.x, self.w[:, gate], w_bias), dense(h, self.r[:, gate], r_bias)

    def gate(self, index: int, total: RowTensor, c: RowTensor | None = None) -> RowTensor:
        return self.squash(total) if (index + 1) * self.size == self.columns else apply(maths.sigmoid, total)

    def squash(self, value: RowTensor) -> RowTensor:
        return apply((lambda x: maths.at_least(x, 0)) if self.is_relu else maths.tanh, value)


@converter(*RECURRENCES, check=_is_one_plain_step)
def recurrent(
    node: ir.Node, x: RowTensor, w: RowTensor, r: RowTensor, *rest: RowTensor | None
) -> list[RowTensor]:
    cell = _RowCell(node, x, w, r, *rest[:1])
    zeros = literal(np.zeros((), x.dtype)).broadcast((cell.x.shape[0], cell.size))
    given = (*rest[2:], None, None)[: RECURRENCES[node.op_type].states]  # after the bias and the lengths
    states = step_of(node)(cell, *(state.reshape(-1, cell.size) if state else zeros for state in given))
    # Y, Y_h and Y_c in the node's layout; an unused one may have no known shape.
    pairs = zip(node.outputs, (states[0], *states), strict=False)
    return [result.reshape(*row_shape(value) or [-1]) for value, result in pairs]
