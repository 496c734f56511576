"""Operators that combine elements along axes of a row: reductions, softmax, argmax and normalisation."""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from policyrunner.policies.compiler import maths
from policyrunner.policies.compiler.converters.table import batch_axis, constant_inputs, contents, converter
from policyrunner.policies.compiler.instructions import INT32, INT64, Value, select
from policyrunner.policies.compiler.operations import RowTensor, apply, literal, reduce, row_shape
from policyrunner.policies.graphs import attribute, dtype_of
from policyrunner.policies.ops.reductions import extremes

Axes = Sequence[int]


def total(x: RowTensor, axes: Axes) -> RowTensor:
    return reduce(operator.add, 0, x, axes)


def largest(x: RowTensor, axes: Axes) -> RowTensor:
    return reduce(maths.maximum, extremes(x.dtype)[0], x, axes)


def smallest(x: RowTensor, axes: Axes) -> RowTensor:
    return reduce(maths.minimum, extremes(x.dtype)[1], x, axes)


def mean(x: RowTensor, axes: Axes) -> RowTensor:
    sums = total(x, axes)
    return apply(lambda value: value / (x.size // sums.size), sums)


def log_sum_exp(x: RowTensor, axes: Axes) -> RowTensor:
    shift = apply(lambda top: select(maths.magnitude(top) < math.inf, top, 0), largest(x, axes))
    sums = total(apply(lambda value, shift: maths.exp(value - shift), x, shift), axes)
    return apply(lambda value, shift: maths.log(value) + shift, sums, shift)


_OF_ANY_TYPE: dict[str, Callable[[RowTensor, Axes], RowTensor]] = {
    "ReduceSum": total,
    "ReduceMean": mean,
    "ReduceMax": largest,
    "ReduceMin": smallest,
    "ReduceProd": lambda x, axes: reduce(operator.mul, 1, x, axes),
    "ReduceL1": lambda x, axes: total(apply(maths.magnitude, x), axes),
    "ReduceSumSquare": lambda x, axes: total(x * x, axes),
}
_REDUCTIONS = _OF_ANY_TYPE | {
    "ReduceL2": lambda x, axes: apply(lambda value: value.exact("sqrt"), total(x * x, axes)),
    "ReduceLogSum": lambda x, axes: apply(maths.log, total(x, axes)),
    "ReduceLogSumExp": log_sum_exp,
}


def _reducible(node: ir.Node) -> str | None:
    if node.op_type not in _OF_ANY_TYPE and dtype_of(node.outputs[0]).kind != "f":
        return "it works on integers"
    return constant_inputs(axes=1)(node)


@converter(*_REDUCTIONS, check=_reducible)
def reduction(node: ir.Node, x: RowTensor, axes: RowTensor | None = None) -> RowTensor:
    chosen = contents(axes).tolist() if axes else attribute(node, "axes", [])
    if not chosen and not attribute(node, "noop_with_empty_axes"):
        chosen = range(len(x.shape))
    return _REDUCTIONS[node.op_type](x, chosen).reshape(*row_shape(node.outputs[0]))


@converter("ArgMax", "ArgMin")
def arg_extreme(node: ir.Node, x: RowTensor) -> RowTensor:
    """The first (or last) place that holds the extreme. As in numpy, NaN counts as one."""
    axis = attribute(node, "axis", 0) % len(x.shape)
    extreme = (largest if node.op_type == "ArgMax" else smallest)(x, [axis])
    places = np.arange(x.shape[axis], dtype=INT32).reshape(-1, *[1] * (len(x.shape) - axis - 1))
    pick, never = (largest, 0) if attribute(node, "select_last_index") else (smallest, places.size - 1)

    def candidate(value: Value, extreme: Value, place: Value) -> Value:
        return select(value.equals(extreme) | maths.is_nan(value), place, never)

    found = pick(apply(candidate, x, extreme, literal(places)), [axis])
    return found.cast(INT64).reshape(*row_shape(node.outputs[0]))


def _axes_of(node: ir.Node) -> Axes:
    """The axes over which a softmax or a layer normalisation works."""
    rank = len(row_shape(node.outputs[0]))
    axis = attribute(node, "axis", -1) % rank
    return [axis] if node.op_type.endswith("Softmax") else range(axis, rank)


def _within_rows(node: ir.Node) -> str | None:
    return "it combines the rows of a batch" if batch_axis(node.inputs[0]) in _axes_of(node) else None


@converter("Softmax", check=_within_rows)
def softmax(node: ir.Node, x: RowTensor) -> RowTensor:
    weights = apply(lambda value, top: maths.exp(value - top), x, largest(x, _axes_of(node)))
    return apply(operator.truediv, weights, total(weights, _axes_of(node)))


@converter("LogSoftmax", check=_within_rows)
def log_softmax(node: ir.Node, x: RowTensor) -> RowTensor:
    shifted = apply(operator.sub, x, largest(x, _axes_of(node)))
    return apply(operator.sub, shifted, apply(maths.log, total(apply(maths.exp, shifted), _axes_of(node))))


def _inverse_root(node: ir.Node, variance: RowTensor) -> RowTensor:
    epsilon = attribute(node, "epsilon", 1e-5)
    return apply(lambda value: 1 / (value + epsilon).exact("sqrt"), variance)


def _rescale(x: RowTensor, factor: RowTensor, scale: RowTensor, bias: RowTensor | None) -> RowTensor:
    scaled = (x * factor).cast(scale.dtype) * scale
    return scaled + bias if bias else scaled


@converter("LayerNormalization", check=_within_rows)
def layer_normalization(
    node: ir.Node, x: RowTensor, scale: RowTensor, bias: RowTensor | None = None
) -> list[RowTensor]:
    centre = mean(x, _axes_of(node))
    centred = apply(operator.sub, x, centre)
    factor = _inverse_root(node, mean(centred * centred, _axes_of(node)))
    stash = ir.DataType(attribute(node, "stash_type", ir.DataType.FLOAT)).numpy()
    return [_rescale(centred, factor, scale, bias), centre.cast(stash), factor.cast(stash)]


@converter("RMSNormalization", check=_within_rows)
def rms_normalization(node: ir.Node, x: RowTensor, scale: RowTensor) -> RowTensor:
    return _rescale(x, _inverse_root(node, mean(x * x, _axes_of(node))), scale, None)


def _is_frozen(node: ir.Node) -> str | None:
    return "it is in training mode" if attribute(node, "training_mode") or len(node.outputs) > 1 else None


@converter("BatchNormalization", check=_is_frozen)
def batch_normalization(node: ir.Node, x: RowTensor, *channels: RowTensor) -> RowTensor:
    scale, bias, centre, variance = (c.cast(x.dtype).reshape(-1, *[1] * (len(x.shape) - 2)) for c in channels)
    return _rescale(apply(operator.sub, x, centre), _inverse_root(node, variance), scale, bias)
