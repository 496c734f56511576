"""Convolution and pooling. Their results lie pixel by pixel, with the channels of each side by side."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast, get_args

import numpy as np
import onnx_ir as ir

from policyrunner.policies.compiler import maths
from policyrunner.policies.compiler.converters.reductions import largest, mean, total
from policyrunner.policies.compiler.converters.table import batch_axis, constant_inputs, contents, converter
from policyrunner.policies.compiler.instructions import Value
from policyrunner.policies.compiler.operations import (
    LARGEST_ROW,
    Dense,
    RowTensor,
    Window,
    apply,
    concatenate,
    dense,
    literal,
    padded,
    row_shape,
    source_of,
    strides_of,
)
from policyrunner.policies.graphs import attribute, input_at
from policyrunner.policies.ops.windows import (
    AutoPad,
    Sliding,
    WindowAxis,
    geometry,
    refuses_average,
    window_sizes,
    windows,
)
from policyrunner.tensors import Array

MOST_TAPS = 32  # of a window that is written out as one formula
MOST_POOLED = 8 * LARGEST_ROW  # places in all the windows along one axis; each has a position to keep


def _shape(node: ir.Node, index: int) -> tuple[int, ...]:
    value = input_at(node, index)
    assert value is not None
    return row_shape(value)


def _axes(node: ir.Node) -> list[WindowAxis]:
    sliding = cast(Sliding, {name: found.value for name, found in node.attributes.items()})
    kernel = _shape(node, 1)[2:] if node.op_type == "Conv" else sliding["kernel_shape"]
    return geometry(_shape(node, 0)[2:], kernel, sliding)


def _real(axis: WindowAxis) -> Array:
    """For each place of each window, whether it is a pixel and no padding."""
    return (axis.positions() >= 0) & (axis.positions() < axis.size)


def _is_within_images(node: ir.Node) -> str | None:
    return "it combines the rows of a batch" if batch_axis(node.inputs[0]) else None


def _slides(node: ir.Node) -> str | None:
    if any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        return "it gives indices"
    auto_pad = attribute(node, "auto_pad", "NOTSET")
    if auto_pad not in get_args(AutoPad):
        return f"the standard has no auto_pad {auto_pad!r}"
    if auto_pad != "NOTSET" and any(attribute(node, "pads", ())):
        return "it has both auto_pad and pads"
    try:
        axes = _axes(node)
    except ValueError as error:
        return str(error)
    if tuple(axis.count for axis in axes) != row_shape(node.outputs[0])[2:]:
        return "runtimes disagree on how many windows it has"
    sizes = [axis.size + sum(axis.widths) for axis in axes]
    elements = math.prod(_shape(node, 0)[:2]) * math.prod(sizes)
    if elements > 2 * LARGEST_ROW:
        return "its padded input is too large"
    if node.op_type != "Conv":
        overlap = max(axis.count * axis.kernel / size for axis, size in zip(axes, sizes, strict=True))
        if elements * overlap > MOST_POOLED:
            return "its windows are too many and too long"
        if not all(_real(axis).any(1).all() for axis in axes):
            return "a window holds nothing but padding"
    return _is_within_images(node)


def _convolves(node: ir.Node) -> str | None:
    """Shape inference checks none of these sizes, and the loops trust them."""
    if reason := constant_inputs(W=1, B=2)(node) or _slides(node):
        return reason
    (filters, depth, *kernel), groups = _shape(node, 1), attribute(node, "group", 1)
    if _shape(node, 0)[1] != depth * groups or filters % groups:
        return f"its weights do not fit an image of {_shape(node, 0)[1]} channels with group={groups}"
    if list(attribute(node, "kernel_shape", kernel)) != kernel:
        return "its kernel_shape is not that of its weights"
    if input_at(node, 2) is not None and _shape(node, 2) != (filters,):
        return "its bias is not one number for each filter"
    return None


def _channels_last(x: RowTensor) -> RowTensor:
    return x.transpose([0, *range(2, len(x.shape)), 1])


def _channels_first(x: RowTensor) -> RowTensor:
    return x.transpose([0, len(x.shape) - 1, *range(1, len(x.shape) - 1)])


def _zero_padded(x: RowTensor, axes: Sequence[WindowAxis]) -> RowTensor:
    return padded(x, [(0, 0), (0, 0), *(axis.widths for axis in axes)], literal(np.zeros((), x.dtype)))


@converter("Conv", check=_convolves)
def conv(node: ir.Node, x: RowTensor, w: RowTensor, b: RowTensor | None = None) -> RowTensor:
    axes, groups, filters = _axes(node), attribute(node, "group", 1), contents(w)
    if groups == len(filters) == x.shape[1]:  # each channel by itself: vectors will run along the channels
        x = _channels_first(_channels_last(x).packed())
    x, bias = _zero_padded(x, axes), contents(b) if b else None
    if x.shape[1:] == filters.shape[1:]:  # one window holds it all, so a batch can share the weights
        flat = dense(x.reshape(x.shape[0], -1), filters.reshape(len(filters), -1).T, bias)
        return flat.reshape(*flat.shape, *[1] * len(axes))
    if groups == 1 and _pays_in_pairs(axes, filters):
        return _channels_first(_in_pairs(x, axes, filters, bias))
    return _channels_first(_direct(x, axes, filters, bias, groups))


def _direct(
    x: RowTensor, axes: list[WindowAxis], filters: Array, bias: Array | None, groups: int = 1
) -> RowTensor:
    """A dense layer on each window of a padded image, which it reads as that lies. The channels come last."""
    if (strides := strides_of(x)) is None or x.array is not None:
        x = _channels_first(_channels_last(x).copied())
        strides = strides_of(x) or []
    source, positions = source_of(x.operation)
    corners: tuple[Any, ...] = (slice(None), 0, ..., *[0] * len(axes))  # in the first channel
    starts = windows(positions.reshape(x.shape), axes)[corners]
    terms = [(axis.kernel, axis.dilation * step) for axis, step in zip(axes, strides[2:], strict=True)]
    channels = filters.shape[1]
    window = Window(starts.ravel(), _merged([*terms, (channels, strides[1])]), groups, channels * strides[1])
    weights = np.moveaxis(filters, (0, 1), (-1, -2)).reshape(-1, len(filters))
    layer = Dense(x.dtype, starts.size * len(filters), (source,), weights, bias, window)
    return RowTensor(layer, (*starts.shape, len(filters)))


def _pays_in_pairs(axes: list[WindowAxis], filters: Array) -> bool:
    """Whether the products that it saves outweigh its passes. Only shapes decide, and never the machine."""
    lines = axes[0]
    fits = (lines.kernel, lines.stride, lines.dilation, lines.count % 2) == (3, 1, 1, 0)
    deep = min(filters.shape[:2]) >= 16 and filters[0, 0].size >= 9
    return fits and deep and lines.count >= 8 and bool(np.isfinite(filters).all())


def _in_pairs(x: RowTensor, axes: list[WindowAxis], filters: Array, bias: Array | None) -> RowTensor:
    """Winograd's F(2, 3) down the image: two lines of the result from four products, and not from six."""
    pairs, image = axes[0].count // 2, _channels_last(x)
    a, b, c, d = (image.take(np.arange(pairs) * 2 + line, 1) for line in range(4))
    top, middle, bottom = np.split(filters, 3, 2)
    flat = [WindowAxis(pairs, 1, 1, 1, 0, 0, False), *axes[1:]]

    def product(lines: RowTensor, weights: Array, plus: Array | None = None) -> RowTensor:
        sums = _direct(_channels_first(lines), flat, weights, plus)
        return sums.reshape(*sums.shape[:2], 1, *sums.shape[2:])

    even, odd = product(b + c, (top + bottom + middle) / 2, bias), product(c - b, (top + bottom - middle) / 2)
    upper, lower = even + odd + product(a - c, top), even - odd + product(d - b, bottom)
    joined = concatenate([upper, lower], 2)
    return joined.reshape(x.shape[0], 2 * pairs, *joined.shape[3:])


def _merged(terms: Sequence[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    """The same positions in as few axes as can give them."""
    merged = [(1, 0)]
    for count, stride in terms:
        if count > 1:
            outer, step = merged[-1]
            merged[-1:] = (
                [(outer * count, stride)]
                if outer == 1 or step == count * stride
                else [merged[-1], (count, stride)]
            )
    return tuple(merged)


def _pooled(
    x: RowTensor,
    places: Sequence[Array],
    combine: Callable[[Value, Value], Value],
    reduction: Callable[[RowTensor, Sequence[int]], RowTensor],
) -> RowTensor:
    """Pool one axis after the other, given the places in it of each window. The channels come last."""
    x = _channels_last(x)
    for axis, spans in enumerate(places, 1):
        if spans.shape[1] <= MOST_TAPS:
            x = apply(lambda *taps: functools.reduce(combine, taps), *(x.take(tap, axis) for tap in spans.T))
        else:
            x = reduction(x.take(spans, axis), [axis + 1]).take(0, axis + 1)
    return x


@converter("MaxPool", check=_slides)
def max_pool(node: ir.Node, x: RowTensor) -> RowTensor:
    def inside(axis: WindowAxis) -> Array:
        """In place of padding, a window takes one of its own pixels again."""
        places, real = axis.positions(), _real(axis)
        return np.where(real, places, np.take_along_axis(places, real.argmax(1)[:, None], 1))

    return _channels_first(_pooled(x, [inside(axis) for axis in _axes(node)], maths.maximum, largest))


@converter("AveragePool", check=lambda node: refuses_average(node) or _slides(node))
def average_pool(node: ir.Node, x: RowTensor) -> RowTensor:
    axes = _axes(node)
    sums = _pooled(
        _zero_padded(x, axes), [axis.positions() + axis.before for axis in axes], operator.add, total
    )
    sizes = window_sizes(axes, attribute(node, "count_include_pad", 0)).astype(x.dtype)
    divisor = sizes[..., None] if sizes.min() < sizes.max() else np.asarray(sizes.max())
    return _channels_first(apply(operator.truediv, sums, literal(divisor)))


@converter("GlobalAveragePool", "GlobalMaxPool", check=_is_within_images)
def global_pool(node: ir.Node, x: RowTensor) -> RowTensor:
    return (largest if node.op_type == "GlobalMaxPool" else mean)(x, range(2, len(x.shape)))
