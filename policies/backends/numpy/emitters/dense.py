"""Matrix products.

BLAS adds in an order that depends on how many rows it is given. So a batch-invariant plan hands it one
sample at a time, as a stack of products that numpy loops over in C.
"""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from policyrunner.policies.backends.numpy.emitters.elementwise import apply, operand
from policyrunner.policies.backends.numpy.emitters.table import emits, is_wide_float, present
from policyrunner.policies.backends.numpy.writer import Shape, Writer, flat, row_shape
from policyrunner.policies.graphs import attribute
from policyrunner.tensors import Array
from policyrunner.tensors.spec import BATCH


def stack(matrix: Array, rows: int) -> Array:
    """The matrix as a stack of samples of that many rows, or as it is if it holds one sample."""
    return matrix if len(matrix) == rows else matrix.reshape(-1, rows, matrix.shape[1])


def multiplier(samples: Array) -> Callable[..., Array]:
    """For one sample, `dot` makes the same BLAS call as `matmul` does for each of a stack, and sooner."""
    return np.ndarray.dot if samples.ndim == 2 else np.matmul


def product(writer: Writer, x: str, w: str, y: str, leading: Shape) -> None:
    """Write `y = x @ w` for matrices whose rows are the flattened `leading` axes."""
    rows, weights = math.prod(row_shape(leading)), writer.namespace[w]
    if not writer.invariant or BATCH not in leading:
        writer.products.add((rows * weights.size, BATCH in leading))
        writer.emit(f"{x}.dot({w}, {y})")
        return
    rows = math.prod(row_shape(leading[leading.index(BATCH) :]))
    rows = rows if flat(leading[: leading.index(BATCH)]) == 1 else 1
    writer.products.add((rows * weights.size, False))
    x, y = (writer.setup(f"{writer.function(stack)}({matrix}, {rows})") for matrix in (x, y))
    if min(weights.shape) == 1:  # `dot` has shortcuts of its own for these
        writer.call(np.matmul, x, w, y)
    else:
        writer.emit(f"{writer.setup(f'{writer.function(multiplier)}({x})', 'product')}({x}, {w}, {y})")


def _as_matrix(weights: Array) -> Array:
    return weights.reshape(len(weights), -1)


def _dense(writer: Writer, x: ir.Value, w: str, y: ir.Value) -> None:
    leading, (depth, width) = writer.shape(x)[:-1], writer.namespace[w].shape
    product(
        writer, writer.read(x, (flat(leading), depth)), w, writer.write(y, (flat(leading), width)), leading
    )


@emits("Gemm")
def gemm(writer: Writer, node: ir.Node) -> bool:
    (x, b, *bias), y = present(node), node.outputs[0]
    usual = attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1 and not attribute(
        node, "transA", 0
    )
    if writer.contents(b) is None or not usual or not is_wide_float(x):
        return False
    _dense(writer, x, writer.weights(np.transpose if attribute(node, "transB", 0) else _as_matrix, b), y)
    if bias:
        apply(writer, np.add, writer.read(y), operand(writer, bias[0], y), out=writer.read(y))
    return True


@emits("MatMul")
def matmul(writer: Writer, node: ir.Node) -> bool:
    (a, b), y = present(node), node.outputs[0]
    if not is_wide_float(a):
        return False
    if (weights := writer.contents(b)) is not None and weights.ndim <= 2:
        _dense(writer, a, writer.weights(_as_matrix, b), y)
        return True
    matrices = (*writer.shape(a)[-2:], *writer.shape(b)[-2:])
    if BATCH in matrices:
        return False
    writer.products.add((math.prod(row_shape(matrices[:2] + matrices[-1:])), False))
    writer.call(np.matmul, writer.read(a), writer.read(b), writer.write(y))
    return True
