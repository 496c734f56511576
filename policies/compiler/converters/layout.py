"""Operators that move elements. With constant positions they cost nothing until something reads them."""

import math

import numpy as np
import onnx_ir as ir

from policyrunner.policies.compiler.converters.table import batch_axis, constant_inputs, contents, converter
from policyrunner.policies.compiler.instructions import INT64, Value, select
from policyrunner.policies.compiler.operations import (
    BatchSize,
    Lookup,
    RowTensor,
    apply,
    concatenate,
    literal,
    padded,
    positions_in,
    row_shape,
)
from policyrunner.policies.graphs import attribute, constant, describe, input_at
from policyrunner.policies.graphs.traits import RESHAPES, having
from policyrunner.policies.limits import Limits
from policyrunner.policies.ops import compute
from policyrunner.tensors import Array


def _has_settled_shape(node: ir.Node) -> str | None:
    """Converters take the output's shape from its type, so only the batch size may come from an input."""
    target = input_at(node, 0 if node.op_type == "ConstantOfShape" else 1)
    fed = target is not None and constant(target) is None and batch_axis(node.outputs[0]) is None
    return "its shape is not constant" if fed else None


def _keeps_rows(node: ir.Node) -> str | None:
    ends = [value for value in (node.inputs[0], node.outputs[0]) if value is not None]
    ahead = {math.prod(row_shape(value)[: batch_axis(value) or 0]) for value in ends}
    return _has_settled_shape(node) if len(ahead) == 1 else "it mixes the rows of a batch"


@converter(*having(RESHAPES), check=_keeps_rows)
def reshape(node: ir.Node, x: RowTensor, target: RowTensor | None = None) -> RowTensor:
    return x.reshape(*row_shape(node.outputs[0]))


@converter("Expand", check=_has_settled_shape)
def expand(node: ir.Node, x: RowTensor, target: RowTensor) -> RowTensor:
    return x.broadcast(row_shape(node.outputs[0]))


@converter("ConstantOfShape", check=_has_settled_shape)
def constant_of_shape(node: ir.Node, target: RowTensor) -> RowTensor:
    value = attribute(node, "value", np.zeros((), np.float32))
    return literal(value.reshape(())).broadcast(row_shape(node.outputs[0]))


@converter("Shape")
def shape(node: ir.Node, x: RowTensor) -> RowTensor:
    sizes = [literal(np.array([size], INT64)) for size in x.shape]
    if (axis := batch_axis(node.inputs[0])) is not None:
        sizes[axis] = RowTensor(BatchSize(INT64, 1, ()), (1,))
    return concatenate(sizes[attribute(node, "start") : attribute(node, "end")], 0)


@converter("Concat")
def concat(node: ir.Node, *pieces: RowTensor) -> RowTensor:
    return concatenate(pieces, attribute(node, "axis"))


@converter("Slice", check=constant_inputs(starts=1, ends=2, axes=3, steps=4))
@converter("Split", check=constant_inputs(split=1))
@converter("Tile", check=constant_inputs(repeats=1))
@converter("Transpose")
def rearrange(node: ir.Node, x: RowTensor, *settings: RowTensor | None) -> list[RowTensor]:
    """The plain operator moves the elements' positions as it would move the elements."""
    given = [None if item is None else contents(item) for item in settings]
    moved = compute(node, positions_in(*x.shape), *given, limits=Limits())
    return [x.reshape(-1).take(places, 0) for places in moved]


def _paddable(node: ir.Node) -> str | None:
    pads = constant(node.inputs[1])
    return "it crops" if pads is not None and (pads < 0).any() else constant_inputs(pads=1, axes=3)(node)


@converter("Pad", check=_paddable)
def pad(
    node: ir.Node, x: RowTensor, pads: RowTensor, fill: RowTensor | None = None, axes: RowTensor | None = None
) -> RowTensor:
    if attribute(node, "mode", "constant") != "constant":
        return rearrange(node, x, pads, None, axes)[0]
    widths = np.zeros((len(x.shape), 2), int)
    widths[contents(axes) if axes else slice(None)] = contents(pads).reshape(2, -1).T
    return padded(x, widths.tolist(), fill or literal(np.zeros((), x.dtype)))


def _look_up(node: ir.Node, table: RowTensor, axis: int, indices: RowTensor, starts: Array) -> RowTensor:
    """For each start, the run of the table that lies as many steps along the axis as its index says."""
    shape, extent = row_shape(node.outputs[0]), table.shape[axis]
    complaint = f"{describe(node)}: an index is outside -{extent} to {extent - 1}; check the model's inputs"
    operands = (table.packed().operation, indices.packed().operation)
    stride = math.prod(table.shape[axis + 1 :])
    lookup = Lookup(table.dtype, math.prod(shape), operands, starts.ravel(), stride, extent, complaint)
    return RowTensor(lookup, shape)


def _along_a_row(node: ir.Node) -> str | None:
    table = node.inputs[0]
    assert table is not None
    across = attribute(node, "axis", 0) % max(len(row_shape(table)), 1) == batch_axis(table)
    return "it picks among the rows of a batch" if across else None


@converter("Gather", check=_along_a_row)
def gather(node: ir.Node, table: RowTensor, indices: RowTensor) -> RowTensor:
    axis = attribute(node, "axis", 0) % len(table.shape)
    if indices.array is not None:
        return table.take(indices.array, axis)
    planes = math.prod(table.shape[:axis])
    starts = np.repeat(positions_in(planes) * (table.size // planes), indices.size)
    return _look_up(node, table, axis, indices.reshape(-1).broadcast((planes, indices.size)), starts)


@converter("GatherElements", check=_along_a_row)
def gather_elements(node: ir.Node, table: RowTensor, indices: RowTensor) -> RowTensor:
    axis = attribute(node, "axis", 0) % len(table.shape)
    coordinates = np.indices(indices.shape)
    coordinates[axis] = 0
    starts = np.asarray(np.ravel_multi_index(tuple(coordinates), table.shape))
    return _look_up(node, table, axis, indices, starts)


@converter("OneHot", check=constant_inputs(depth=1))
def one_hot(node: ir.Node, indices: RowTensor, depth: RowTensor, values: RowTensor) -> RowTensor:
    classes, axis = int(contents(depth).item()), attribute(node, "axis", -1) % (len(indices.shape) + 1)
    chosen = apply(lambda index: select(index < 0, index + classes, index), indices.cast(INT64))
    chosen = chosen.reshape(*indices.shape[:axis], 1, *indices.shape[axis:])
    labels = literal(np.arange(classes, dtype=INT64).reshape(-1, *[1] * (len(indices.shape) - axis)))

    def mark(index: Value, label: Value, off: Value, on: Value) -> Value:
        return select(index.equals(label), on, off)

    return apply(mark, chosen, labels, values.take(0, 0), values.take(1, 0), sparse=True)
