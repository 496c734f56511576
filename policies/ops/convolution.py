"""Convolution, as matrix products over the unfolded image."""

import math

import numpy as np

from policyrunner.policies.ops.budget import reserve
from policyrunner.policies.ops.normalization import per_channel
from policyrunner.policies.ops.registry import Ints, op
from policyrunner.policies.ops.shapes import cut
from policyrunner.policies.ops.windows import AutoPad, geometry, padded, share, windows
from policyrunner.tensors import Array


@op("Conv", widens=True)
def conv(
    x: Array,
    w: Array,
    b: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    """One product per image: the unfolded copy stays in cache, and the result is the same in any batch."""
    if x.shape[1] != w.shape[1] * group:
        raise ValueError(f"the image has {x.shape[1]} channels, but the weights take {w.shape[1] * group}")
    axes = geometry(x.shape[2:], w.shape[2:], auto_pad, pads, strides, dilations)
    counts, rank = [axis.count for axis in axes], len(axes)
    reserve((len(x), len(w), *counts), x.dtype)
    reserve((x.shape[1], *w.shape[2:], *counts), x.dtype)
    patches = np.moveaxis(windows(padded(x, axes, 0), axes), range(2, 2 + rank), range(-rank, 0))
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
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    """A convolution with the mirrored kernel, over the image spread out by the strides."""
    rank = x.ndim - 2
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    pads, output_padding = pads or (0,) * 2 * rank, output_padding or (0,) * rank
    shape, places, crops = [], [], []
    for i, size in enumerate(x.shape[2:]):
        margin = (w.shape[2 + i] - 1) * dilations[i]
        full = (size - 1) * strides[i] + 1 + margin + output_padding[i]
        before, after = pads[i], pads[rank + i]
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[i - rank] if output_shape else size * strides[i]
            before = share(max(full - wanted, 0), auto_pad)[0]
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
