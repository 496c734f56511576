"""Convolution and pooling: operators that slide a window over an image."""

import functools
import math
from dataclasses import dataclass
from typing import Literal, TypedDict

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view
from typing_extensions import Unpack

from policyrunner.policies.graphs import attribute
from policyrunner.policies.ops.budget import reserve
from policyrunner.policies.ops.normalization import per_channel
from policyrunner.policies.ops.reductions import extremes, largest, mean, total
from policyrunner.policies.ops.registry import Ints, op
from policyrunner.policies.ops.shapes import cut
from policyrunner.tensors import Array

AutoPad = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]


class Sliding(TypedDict, total=False):
    """The attributes that say where an operator's windows lie."""

    auto_pad: AutoPad
    ceil_mode: int
    dilations: Ints
    kernel_shape: Ints
    pads: Ints
    strides: Ints


@dataclass(frozen=True)
class WindowAxis:
    """How a kernel slides along one spatial axis."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    ceil: bool

    @property
    def reach(self) -> int:
        """How many pixels a window spans."""
        return (self.kernel - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        """The number of windows. Rounding up never adds one that starts past the image."""
        room = self.before + self.size + self.after - self.reach
        count = (-(-room // self.stride) if self.ceil else room // self.stride) + 1
        return count - (self.ceil and (count - 1) * self.stride >= self.before + self.size)

    @property
    def widths(self) -> tuple[int, int]:
        """The padding that the windows touch."""
        return self.before, max((self.count - 1) * self.stride + self.reach - self.before - self.size, 0)

    def positions(self) -> Array:
        """Where in the unpadded image each window's elements lie, as (count, kernel)."""
        starts = np.arange(self.count) * self.stride - self.before
        return starts[:, None] + np.arange(self.kernel) * self.dilation


def _share(padding: int, auto_pad: AutoPad) -> tuple[int, int]:
    """Divide padding between the two ends of an axis."""
    before = padding // 2 if auto_pad == "SAME_UPPER" else padding - padding // 2
    return before, padding - before


def _settings(sliding: Sliding, rank: int) -> tuple[AutoPad, Ints, Ints, Ints]:
    """The rule for padding, the pads, the strides and the dilations, each with its default."""
    pads, strides, dilations = sliding.get("pads"), sliding.get("strides"), sliding.get("dilations")
    ones = (1,) * rank
    return sliding.get("auto_pad", "NOTSET"), pads or (0,) * 2 * rank, strides or ones, dilations or ones


def geometry(sizes: Ints, kernel_shape: Ints, sliding: Sliding) -> list[WindowAxis]:
    """The spatial axes, from an operator's attributes."""
    rank, ceil = len(sizes), bool(sliding.get("ceil_mode"))
    auto_pad, pads, strides, dilations = _settings(sliding, rank)
    pads = pads if auto_pad == "NOTSET" else (0,) * 2 * rank
    settings = (sizes, kernel_shape, strides, dilations, pads[:rank], pads[rank:])
    axes = []
    for size, kernel, stride, dilation, before, after in zip(*settings, strict=True):
        if min(kernel, stride, dilation) < 1 or min(before, after) < 0:
            raise ValueError("kernel sizes, strides and dilations must be positive, and pads not negative")
        if auto_pad.startswith("SAME"):
            needed = (-(-size // stride) - 1) * stride + (kernel - 1) * dilation + 1
            before, after = _share(max(needed - size, 0), auto_pad)
        axes.append(WindowAxis(size, kernel, stride, dilation, before, after, ceil))
    if any(axis.count < 1 for axis in axes):
        raise ValueError(f"a kernel of {list(kernel_shape)} does not fit an image of {list(sizes)}")
    return axes


def _padded(x: Array, axes: list[WindowAxis], fill: float) -> Array:
    """Images (n, channels, *sizes) with the padding that their windows touch."""
    if not any(sum(axis.widths) for axis in axes):
        return x
    reserve((*x.shape[:2], *(axis.size + sum(axis.widths) for axis in axes)), x.dtype)
    return np.pad(x, [(0, 0), (0, 0), *(axis.widths for axis in axes)], constant_values=x.dtype.type(fill))


def windows(images: Array, axes: list[WindowAxis]) -> Array:
    """A view (n, channels, *counts, *kernel) of padded images."""
    view = sliding_window_view(images, [axis.reach for axis in axes], tuple(range(2, images.ndim)))
    starts = [slice(0, axis.count * axis.stride, axis.stride) for axis in axes]
    return cut(view, [*starts, *(slice(None, None, axis.dilation) for axis in axes)])


@op("Conv", widens=True)
def conv(x: Array, w: Array, b: Array | None = None, *, group: int = 1, **sliding: Unpack[Sliding]) -> Array:
    """One product per image: the unfolded copy stays in cache, and the result is the same in any batch."""
    if x.shape[1] != w.shape[1] * group:
        raise ValueError(f"the image has {x.shape[1]} channels, but the weights take {w.shape[1] * group}")
    axes = geometry(x.shape[2:], w.shape[2:], sliding)
    counts, rank = [axis.count for axis in axes], len(axes)
    reserve((len(x), len(w), *counts), x.dtype)
    reserve((x.shape[1], *w.shape[2:], *counts), x.dtype)
    patches = np.moveaxis(windows(_padded(x, axes, 0), axes), range(2, 2 + rank), range(-rank, 0))
    filters = np.ascontiguousarray(w).reshape(group, len(w) // group, -1)
    y = np.empty((len(x), len(w), *counts), x.dtype)
    for image, result in zip(patches, y, strict=True):
        columns = np.ascontiguousarray(image).reshape(group, -1, math.prod(counts))
        np.matmul(filters, columns, out=result.reshape(group, -1, math.prod(counts)))
    return y if b is None else np.add(y, per_channel(b, y), out=y)


@op("ConvTranspose", widens=True)
def conv_transpose(
    x: Array,
    w: Array,
    b: Array | None = None,
    *,
    group: int = 1,
    output_padding: Ints = (),
    output_shape: Ints = (),
    **sliding: Unpack[Sliding],
) -> Array:
    """A convolution with the mirrored kernel, over the image spread out by the strides."""
    rank = x.ndim - 2
    auto_pad, pads, strides, dilations = _settings(sliding, rank)
    output_padding = output_padding or (0,) * rank
    shape, places, crops = [], [], []
    for i, size in enumerate(x.shape[2:]):
        margin = (w.shape[2 + i] - 1) * dilations[i]
        full = (size - 1) * strides[i] + 1 + margin + output_padding[i]
        before, after = pads[i], pads[rank + i]
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[i - rank] if output_shape else size * strides[i]
            before = _share(max(full - wanted, 0), auto_pad)[0]
            after = full - wanted - before
        shape.append(full + margin + max(-after, 0))
        places.append(slice(margin, margin + (size - 1) * strides[i] + 1, strides[i]))
        crops.append(slice(before, full + margin - after))
    reserve((*x.shape[:2], *shape), x.dtype)
    spread = np.zeros((*x.shape[:2], *shape), x.dtype)
    cut(spread, places)[...] = x
    filters = w.reshape(group, len(w) // group, *w.shape[1:]).swapaxes(1, 2)
    filters = np.flip(filters.reshape(-1, *filters.shape[2:]), tuple(range(2, x.ndim)))
    return conv(cut(spread, crops), filters, b, dilations=dilations, group=group)


def _pool(ufunc: np.ufunc, images: Array, axes: list[WindowAxis]) -> Array:
    """Combine each window of padded images, one axis after the other."""
    for index, axis in enumerate(axes, start=2):
        starts = range(0, axis.reach, axis.dilation)
        spans = (slice(start, start + (axis.count - 1) * axis.stride + 1, axis.stride) for start in starts)
        images = functools.reduce(ufunc, (images[(slice(None),) * index + (span,)] for span in spans))
    return images


@op("MaxPool")
def max_pool(
    x: Array, *, storage_order: int = 0, outputs: int, **sliding: Unpack[Sliding]
) -> tuple[Array, ...]:
    axes = geometry(x.shape[2:], sliding["kernel_shape"], sliding)
    images = _padded(x, axes, extremes(x.dtype)[0])
    y = _pool(np.maximum, images, axes)
    return (y,) if outputs == 1 else (y, _origins(images, y, axes, storage_order))


def _origins(images: Array, y: Array, axes: list[WindowAxis], storage_order: int) -> Array:
    """For each maximum, the flat index in the unpadded input of the first element that has it."""
    patches, sizes = windows(images, axes), [axis.size for axis in axes]
    reserve(patches.shape, np.dtype(np.int64))
    pixels = np.arange(math.prod(sizes)).reshape(sizes, order="F" if storage_order else "C")
    planes = np.arange(math.prod(y.shape[:2])).reshape(y.shape[:2] + (1,) * len(axes))
    origins = windows(_padded(planes * pixels.size + pixels, axes, -1), axes).reshape(*y.shape, -1)
    is_peak = ~(patches.reshape(origins.shape) < y[..., None]) & (origins >= 0)
    return np.take_along_axis(origins, is_peak.argmax(-1, keepdims=True), -1)[..., 0]


def refuses_average(node: ir.Node) -> str | None:
    """On windows that overhang the padding we side with onnxruntime and PyTorch, which has no dilations."""
    overhangs = attribute(node, "ceil_mode", 0) and attribute(node, "count_include_pad", 0)
    if overhangs and any(dilation > 1 for dilation in attribute(node, "dilations", ())):
        return "runtimes disagree on dilations with both ceil_mode and count_include_pad; pad explicitly"
    return None


def window_sizes(axes: list[WindowAxis], count_include_pad: int) -> Array:
    """How many pixels each window averages. What rounding up adds past the padding never counts."""
    sizes = np.ones((), np.int64)
    for axis in axes:
        start, stop = (-axis.before, axis.size + axis.after) if count_include_pad else (0, axis.size)
        positions = axis.positions()
        sizes = sizes[..., None] * ((start <= positions) & (positions < stop)).sum(1)
    return sizes


@op("AveragePool", widens=True, refuses=refuses_average)
def average_pool(x: Array, *, count_include_pad: int = 0, **sliding: Unpack[Sliding]) -> Array:
    axes = geometry(x.shape[2:], sliding["kernel_shape"], sliding)
    return _pool(np.add, _padded(x, axes, 0), axes) / window_sizes(axes, count_include_pad).astype(x.dtype)


@op("LpPool", widens=True)
def lp_pool(x: Array, *, p: int = 2, **sliding: Unpack[Sliding]) -> Array:
    axes = geometry(x.shape[2:], sliding["kernel_shape"], sliding)
    return _pool(np.add, _padded(np.abs(x) ** p, axes, 0), axes) ** (1 / p)


def _spatial(x: Array) -> Ints:
    return tuple(range(2, x.ndim))


@op("GlobalAveragePool", widens=True)
def global_average_pool(x: Array) -> Array:
    return mean(x, _spatial(x))


@op("GlobalMaxPool")
def global_max_pool(x: Array) -> Array:
    return largest(x, _spatial(x))


@op("GlobalLpPool", widens=True)
def global_lp_pool(x: Array, *, p: int = 2) -> Array:
    return total(np.abs(x) ** p, _spatial(x)) ** (1 / p)
