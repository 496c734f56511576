"""The program for one row of the batch, which converters build from a few kinds of operation.

An operation yields a flat run of elements; shapes exist only in `RowTensor`. Whatever merely moves elements
(a transpose, a slice, a broadcast) is done by numpy at compile time, on their positions.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from policyrunner.policies.compiler.instructions import DType, Value
from policyrunner.policies.graphs import dims
from policyrunner.tensors import Array

LARGEST_ROW = 2**20  # elements of one tensor; each of them has a position to keep while compiling
PARTS = 16  # a reduction or a narrow layer gives its i-th term to the partial result i % PARTS

_clock = itertools.count()


@dataclass(eq=False, repr=False)
class Operation:
    dtype: DType
    size: int
    operands: tuple["Operation", ...]
    created: int = field(init=False, default_factory=_clock.__next__)  # always after its operands
    origin: str = field(init=False, default="")  # the operator that it comes from, for readers of the code


@dataclass(eq=False, repr=False)
class RowInput(Operation):
    index: int


@dataclass(eq=False, repr=False)
class BatchSize(Operation):
    """The number of rows, which `Shape` tells."""


@dataclass(eq=False, repr=False)
class RowConstant(Operation):
    array: Array


@dataclass(eq=False, repr=False)
class View(Operation):
    """The operand's elements at these positions."""

    positions: Array

    @functools.cached_property
    def inverse(self) -> Array | None:
        """If it only reorders the operand: where each of the operand's elements goes."""
        if self.size != self.operands[0].size:
            return None
        inverse = np.full(self.size, -1, np.int32)
        inverse[self.positions] = positions_in(self.size)
        return inverse if inverse.min() >= 0 else None


@dataclass(eq=False, repr=False)
class Map(Operation):
    """A function of the operands, element by element."""

    function: Callable[..., Value]
    sparse: bool = False  # whether many results are likely to be zero


@dataclass(eq=False, repr=False)
class Reduce(Operation):
    """The operand cut into `size` equal runs, each combined into one element."""

    combine: Callable[[Value, Value], Value]
    neutral: float


@dataclass(eq=False, repr=False)
class Join(Operation):
    """Each operand's elements, put at its positions."""

    positions: list[Array]


@dataclass(frozen=True, eq=False)
class Window:
    """Where a convolution finds the vectors that it multiplies."""

    starts: Array  # of each one, for the first group
    terms: tuple[tuple[int, int], ...]  # the count and the stride of each axis of a vector, outermost first
    groups: int  # each has an equal share of the weights' columns
    group_stride: int


def offsets_of(terms: Sequence[tuple[int, int]]) -> Array:
    """Each position that some axes reach, given their counts and strides."""
    steps = (np.arange(count) * stride for count, stride in terms)
    return np.ravel(functools.reduce(np.add.outer, steps, np.zeros((), np.int32)))


@dataclass(eq=False, repr=False)
class Dense(Operation):
    """The operand, as vectors of the weights' height, times the weights, plus the bias."""

    weights: Array
    bias: Array | None = None
    window: Window | None = None

    @property
    def is_narrow(self) -> bool:
        """Whether each sum is taken in `PARTS` parts, since the outputs are too few to fill a vector."""
        return not self.window and self.weights.shape[1] < PARTS and self.weights.shape[0] >= 2 * PARTS

    @functools.cached_property
    def may_skip_zeros(self) -> bool:
        """Whether many inputs are likely to be zero. They cannot be left out against an infinite weight."""
        (source,) = self.operands
        return isinstance(source, Map) and source.sparse and bool(np.isfinite(self.weights).all())

    @property
    def biases(self) -> Array:
        """Never -0. So adding them makes a sum of zero +0, whether or not zero terms were skipped."""
        return np.zeros(self.weights.shape[1], self.dtype) + (0 if self.bias is None else self.bias)

    @property
    def multiplications(self) -> int:
        return self.size * int(self.weights.shape[0])


@dataclass(eq=False, repr=False)
class Lookup(Operation):
    """For the i-th index (second operand), a run of the table (first) from `starts[i] + index * stride`."""

    starts: Array
    stride: int
    extent: int  # an index from -extent up to extent - 1 is valid
    complaint: str  # about any other


@dataclass(frozen=True)
class RowTensor:
    """What converters pass around: a value at batch size 1."""

    operation: Operation
    shape: tuple[int, ...]

    @property
    def dtype(self) -> DType:
        return self.operation.dtype

    @property
    def size(self) -> int:
        return self.operation.size

    @property
    def array(self) -> Array | None:
        """The contents, if they are constant."""
        return self.operation.array.reshape(self.shape) if isinstance(self.operation, RowConstant) else None

    def __add__(self, other: "RowTensor") -> "RowTensor":
        return apply(operator.add, self, other)

    def __sub__(self, other: "RowTensor") -> "RowTensor":
        return apply(operator.sub, self, other)

    def __mul__(self, other: "RowTensor") -> "RowTensor":
        return apply(operator.mul, self, other)

    def __rsub__(self, number: float) -> "RowTensor":
        return apply(lambda x: number - x, self)

    def reshape(self, *shape: int) -> "RowTensor":
        return RowTensor(self.operation, np.broadcast_to(0, self.size).reshape(shape).shape)

    def rearrange(self, move: Callable[[Array], Array]) -> "RowTensor":
        """Apply a numpy function that only picks, repeats or reorders elements."""
        if self.array is not None and (moved := move(self.array)).size <= self.size:
            return literal(moved)
        source, positions = source_of(self.operation)
        positions = np.asarray(move(positions.reshape(self.shape)))
        if np.array_equal(positions.ravel(), positions_in(source.size)):
            return RowTensor(source, positions.shape)
        return RowTensor(View(self.dtype, positions.size, (source,), positions.ravel()), positions.shape)

    def broadcast(self, shape: tuple[int, ...]) -> "RowTensor":
        if math.prod(shape) == self.size:
            return RowTensor(self.operation, shape)
        return self.rearrange(lambda array: np.broadcast_to(array, shape))

    def transpose(self, order: Sequence[int]) -> "RowTensor":
        return self.rearrange(lambda array: array.transpose(order))

    def take(self, indices: Array | Sequence[int] | int, axis: int) -> "RowTensor":
        return self.rearrange(lambda array: np.asarray(np.take(array, indices, axis)))

    def split(self, sizes: Sequence[int], axis: int) -> list["RowTensor"]:
        ends = itertools.accumulate(sizes)
        return [self.take(range(end - size, end), axis) for size, end in zip(sizes, ends, strict=True)]

    def cast(self, dtype: DType) -> "RowTensor":
        return self if dtype == self.dtype else apply(lambda x: x.cast(dtype), self, dtype=dtype)

    def packed(self) -> "RowTensor":
        """The same elements, side by side in memory."""
        return self.copied() if isinstance(self.operation, View) else self

    def copied(self) -> "RowTensor":
        return RowTensor(Map(self.dtype, self.size, (self.operation,), lambda x: x), self.shape)


def row_shape(value: ir.Value) -> tuple[int, ...]:
    """A value's shape at batch size 1."""
    return tuple(dim if isinstance(dim, int) else 1 for dim in dims(value) or ())


def positions_in(*shape: int) -> Array:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def source_of(operation: Operation) -> tuple[Operation, Array]:
    """The operation that holds these elements, and their positions in it."""
    if isinstance(operation, View):
        return operation.operands[0], operation.positions
    return operation, positions_in(operation.size)


def _reordering(operation: Operation) -> Array | None:
    return operation.inverse if isinstance(operation, View) else None


def literal(array: Array) -> RowTensor:
    return RowTensor(RowConstant(array.dtype, array.size, (), array), array.shape)


def apply(
    function: Callable[..., Value], *tensors: RowTensor, dtype: DType | None = None, sparse: bool = False
) -> RowTensor:
    """A function of broadcast tensors. Its result has the last one's type, unless `dtype` says otherwise.

    What is only reordered is worked on as it lies. So an image keeps its layout from layer to layer.
    """
    shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    operands = [tensor.broadcast(shape).operation for tensor in tensors]
    dtype, size = tensors[-1].dtype if dtype is None else dtype, math.prod(shape)
    reordered = [view for view in operands if isinstance(view, View) and view.inverse is not None]
    if not reordered or not all(isinstance(operand, View | RowConstant) for operand in operands):
        return RowTensor(Map(dtype, size, tuple(operands), function, sparse), shape)
    lying = (RowTensor(operand, (size,)).take(np.asarray(reordered[0].inverse), 0) for operand in operands)
    result = Map(dtype, size, tuple(tensor.operation for tensor in lying), function, sparse)
    return RowTensor(View(dtype, size, (result,), reordered[0].positions), shape)


def reduce(
    combine: Callable[[Value, Value], Value], neutral: float, x: RowTensor, axes: Sequence[int]
) -> RowTensor:
    """Combine the elements along some axes, which stay with size 1."""
    reduced = sorted({axis % len(x.shape) for axis in axes})
    shape = tuple(1 if axis in reduced else size for axis, size in enumerate(x.shape))
    if math.prod(shape) == x.size:
        return x
    runs = x.transpose([axis for axis in range(len(shape)) if axis not in reduced] + reduced)
    whole = math.prod(shape) == 1 and _reordering(runs.operation) is not None
    operands = runs.operation.operands if whole else (runs.operation,)
    return RowTensor(Reduce(x.dtype, math.prod(shape), operands, combine, neutral), shape)


def concatenate(tensors: Sequence[RowTensor], axis: int) -> RowTensor:
    """Side by side along an axis. If all were only reordered, as images are, in the layout of the first."""
    first, *others = pieces = [tensor for tensor in tensors if tensor.size]
    if not others:
        return first
    if any(_reordering(piece.operation) is None for piece in pieces):
        return _joined(pieces, axis)
    order = _layout(first)
    joined = _joined([piece.transpose(order) for piece in pieces], order.index(axis % len(order)))
    return joined.transpose(np.argsort(order).tolist())


def _joined(pieces: Sequence[RowTensor], axis: int) -> RowTensor:
    ends = np.cumsum([piece.shape[axis] for piece in pieces])
    shape = list(pieces[0].shape)
    shape[axis] = int(ends[-1])
    positions = [block.ravel() for block in np.split(positions_in(*shape), ends[:-1], axis)]
    operands = tuple(piece.operation for piece in pieces)
    return RowTensor(Join(pieces[0].dtype, math.prod(shape), operands, positions), tuple(shape))


def padded(x: RowTensor, widths: Sequence[Sequence[int]], fill: RowTensor) -> RowTensor:
    """With so many of one number before and after each axis, and in the layout that it had."""
    if not np.any(widths):
        return x
    x = x.transpose(order := _layout(x))
    inside = np.pad(np.ones(x.shape, bool), np.asarray(widths)[order])
    positions = [np.flatnonzero(inside), np.flatnonzero(~inside)]
    operands = x.operation, fill.reshape().broadcast(positions[1].shape).operation
    joined = RowTensor(Join(x.dtype, inside.size, operands, positions), inside.shape)
    return joined.transpose(np.argsort(order).tolist())


def _layout(x: RowTensor) -> list[int]:
    """The axes as they lie in memory, the outermost first."""
    strides = strides_of(x) or [0] * len(x.shape)
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def strides_of(x: RowTensor) -> list[int] | None:
    """How far apart neighbours lie along each axis, if that is the same everywhere."""
    positions = source_of(x.operation)[1].reshape(x.shape)
    steps = [np.diff(positions, axis=axis) for axis in range(positions.ndim)]
    if any(step.size and step.min() != step.max() for step in steps):
        return None
    return [int(step.flat[0]) if step.size else 0 for step in steps]


def dense(x: RowTensor, weights: Array, bias: Array | None = None) -> RowTensor:
    """`x @ weights + bias` along the last axis. A single vector is taken in the order in which it lies."""
    shape = (*x.shape[:-1], weights.shape[1])
    if x.size == len(weights) and (order := _reordering(x.operation)) is not None:
        x, weights = x.reshape(-1).take(order, 0), weights[order]
    x = x.packed() if x.array is None else x.copied()  # each row needs its own
    return RowTensor(Dense(x.dtype, math.prod(shape), (x.operation,), weights, bias), shape)
