"""What a row program gives, bit for bit, worked out slowly in numpy.

This states the order of every sum with no thought of tiles or vectors. It records the self-test of a C file
where nothing can compile, and the tests hold each target to it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from policyrunner.policies.compiler.instructions import Code, Instruction, Value
from policyrunner.policies.compiler.operations import (
    PARTS,
    BatchSize,
    Dense,
    Join,
    Lookup,
    Map,
    Operation,
    Reduce,
    RowConstant,
    RowInput,
    RowTensor,
    View,
    offsets_of,
)
from policyrunner.policies.compiler.schedule import Formula, reachable, uniform
from policyrunner.policies.errors import RunError
from policyrunner.tensors import Array


def fma(a: Array, b: Array, c: Array) -> Array:
    """`a * b + c`, rounded once."""
    if a.dtype == np.float64:
        return np.asarray(np.vectorize(_fma64, [np.float64])(a, b, c))
    product, addend = a.astype(np.float64) * b, c.astype(np.float64)  # exact, in twice the bits
    total = product + addend
    share = total - product
    lost = (product - (total - share)) + (addend - share)
    # An inexact sum goes to its odd neighbour, which the second rounding cannot take for a tie.
    moves = (abs(lost) > 0) & (total.view(np.int64) & 1 == 0)
    return np.where(moves, np.nextafter(total, np.copysign(np.inf, lost)), total).astype(np.float32)


def _fma64(a: float, b: float, c: float) -> float:
    if not (a and b and math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _divide(a: Array, b: Array) -> Array:
    quotient: Array = a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b
    return quotient


# fmt: off
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "+": np.add, "-": np.subtract, "*": np.multiply, "/": _divide, "%": np.fmod, "negate": np.negative,
    "&": np.bitwise_and, "|": np.bitwise_or, "^": np.bitwise_xor, "<<": np.left_shift, ">>": np.right_shift,
    "<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal, "==": np.equal,
    "!=": np.not_equal, "select": np.where, "fabs": np.abs, "sqrt": np.sqrt, "floor": np.floor,
    "ceil": np.ceil, "rint": np.rint, "copysign": np.copysign, "fmod": np.fmod, "fma": fma,
}
# fmt: on


def _apply(function: Callable[..., Value], *arrays: Array) -> Array:
    """Record a function's instructions, and carry each out on whole arrays."""
    code = Code()
    known: dict[Instruction, Array] = {code.number("x", array.dtype): array for array in arrays}
    result = function(*code.parameters)

    def array_of(value: Value) -> Array:
        return np.full(arrays[0].shape, value.detail) if value.op == "constant" else known[value]

    for value in code.body:
        assert isinstance(value, Value)
        operands = list(map(array_of, value.operands))
        if value.op in ("bitcast", "convert"):
            known[value] = (operands[0].view if value.op == "bitcast" else operands[0].astype)(value.dtype)
        else:
            known[value] = _FUNCTIONS[value.op](*operands)
    return array_of(result)


def _with_numbers(step: Map, *given: Value) -> Value:
    """A Map's function, with each single number as a constant, which is how a target sees it."""
    return Formula(step, [step]).evaluate(
        given[0].code,
        1,
        {leaf: value for leaf, value in zip(step.operands, given, strict=True) if uniform(leaf) is None},
    )


def _in_parts(terms: Array, fill: float) -> Array:
    """The last axis as (rounds, PARTS), with the rounds in front."""
    widths = [*[(0, 0)] * (terms.ndim - 1), (0, -terms.shape[-1] % PARTS)]
    filled = np.pad(terms, widths, constant_values=terms.dtype.type(fill))
    return np.moveaxis(filled.reshape(*terms.shape[:-1], -1, PARTS), -2, 0)


def _folded(combine: Callable[[Array, Array], Array], parts: Array) -> Array:
    while parts.shape[-1] > 1:
        parts = combine(*np.split(parts, 2, -1))
    return parts[..., 0]


def _reduce(reduction: Reduce, x: Array) -> Array:
    def combine(a: Array, b: Array) -> Array:
        return _apply(reduction.combine, a, b)

    parts = np.full((reduction.size, PARTS), reduction.neutral, x.dtype)
    for terms in _in_parts(x.reshape(reduction.size, -1), reduction.neutral):
        parts = combine(parts, terms)
    return _folded(combine, parts)


def _dense(layer: Dense, x: Array) -> Array:
    depth, width = layer.weights.shape
    sums = np.zeros(1, x.dtype)
    if layer.is_narrow:
        rounds = zip(_in_parts(x.reshape(-1, 1, depth), 0), _in_parts(layer.weights.T, 0), strict=True)
        for inputs, weights in rounds:
            sums = fma(inputs, weights, sums)
        sums = _folded(np.add, sums)
    elif window := layer.window:
        starts = window.starts[:, None, None] + np.arange(window.groups)[:, None] * window.group_stride
        for offset, line in zip(offsets_of(window.terms), layer.weights, strict=True):
            sums = fma(x[starts + offset], line.reshape(window.groups, -1), sums)
    else:
        for inputs, line in zip(x.reshape(-1, depth).T, layer.weights, strict=True):
            sums = fma(inputs[:, None], line, sums)
    total: Array = sums.reshape(-1, width) + layer.biases
    return total


def _compute(operation: Operation, *operands: Array) -> Array:
    match operation:
        case RowConstant():
            return operation.array
        case BatchSize():
            return np.ones(1, operation.dtype)
        case View():
            return operands[0][operation.positions]
        case Map():
            return _apply(functools.partial(_with_numbers, operation), *operands)
        case Reduce():
            return _reduce(operation, *operands)
        case Dense():
            return _dense(operation, *operands)
        case Join():
            joined = np.empty(operation.size, operation.dtype)
            joined[np.concatenate(operation.positions)] = np.concatenate(operands)
            return joined
    assert isinstance(operation, Lookup)
    table, indices = operands[0], operands[1].astype(np.int64)
    if ((indices < -operation.extent) | (indices >= operation.extent)).any():
        raise RunError(operation.complaint)
    firsts = operation.starts + indices % operation.extent * operation.stride
    return np.take(table, firsts[:, None] + np.arange(operation.size // firsts.size))


def evaluate(results: Sequence[RowTensor], inputs: Sequence[Array]) -> list[Array]:
    """The results for one row."""
    known: dict[Operation, Array] = {}
    operations = reachable([result.operation for result in results])
    with np.errstate(all="ignore"):
        for operation in sorted(operations, key=lambda operation: operation.created):
            if isinstance(operation, RowInput):
                known[operation] = inputs[operation.index].ravel()
            else:
                known[operation] = _compute(operation, *(known[x] for x in operation.operands)).ravel()
    return [known[result.operation].reshape(result.shape) for result in results]
