"""Convolution over scratch memory, a cache-sized group of images at a time.

The images are first turned channels-last. A row of a window is then one contiguous run, so unfolding is a
few long copies instead of many short ones, and costs less than the product that follows.
"""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from policyrunner.policies.backends.numpy.emitters.table import emits, is_wide_float, present
from policyrunner.policies.backends.numpy.writer import Writer, row_shape
from policyrunner.policies.graphs import attribute
from policyrunner.policies.ops.windows import Axis, geometry, windows
from policyrunner.tensors import Array
from policyrunner.tensors.spec import BATCH

GROUP_BYTES = 2**18  # of unfolded images: well within the second-level cache


def convolver(
    x: Array, filters: Array, y: Array, axes: list[Axis], staged: Array, unfolded: Array
) -> Callable[[], None]:
    """The function that convolves `x` into `y` (images, filters, pixels), with one product per image."""
    inside = staged[(slice(None), *(slice(axis.before, axis.before + axis.size) for axis in axes))]
    patches = np.moveaxis(windows(np.moveaxis(staged, -1, 1), axes), 1, -1)
    columns = unfolded.reshape(len(unfolded), y.shape[2], -1).swapaxes(1, 2)
    images, size = np.moveaxis(x, 1, -1), len(staged)
    groups = [
        [view[start : start + size] for view in (images, y)]
        + [view[: len(x) - start] for view in (inside, patches, unfolded, columns)]
        for start in range(0, len(x), size)
    ]
    is_padded = inside.shape != staged.shape

    def convolve() -> None:
        if is_padded:
            staged.fill(0)
        for images, results, inside, patches, unfolded, columns in groups:
            inside[...] = images
            unfolded[...] = patches
            np.matmul(filters, columns, results)

    return convolve


def _channels_last(filters: Array) -> Array:
    return np.moveaxis(filters, 1, -1).reshape(len(filters), -1)


@emits("Conv")
def conv(writer: Writer, node: ir.Node) -> bool:
    (x, w, *bias), y = present(node), node.outputs[0]
    weights, (images, *image) = writer.contents(w), writer.shape(x)
    if weights is None or attribute(node, "group", 1) != 1 or BATCH in image or not is_wide_float(x):
        return False
    channels, *sizes = row_shape(image)
    settings = {
        name: attribute(node, name) for name in node.attributes if name not in ("group", "kernel_shape")
    }
    axes = geometry(tuple(sizes), weights.shape[2:], **settings)
    counts = [axis.count for axis in axes]
    padded = [axis.size + sum(axis.widths) for axis in axes]
    group = max(1, GROUP_BYTES // (math.prod(counts) * weights[0].nbytes + channels * math.prod(padded)))
    group = min(group, images) if isinstance(images, int) else group
    out = writer.write(y, (images, len(weights), math.prod(counts)))
    arguments = (
        writer.read(x),
        writer.weights(_channels_last, w),
        out,
        writer.keep(axes, "axes"),
        writer.temporary((group, *padded, channels), weights.dtype),
        writer.temporary((group, *counts, *weights.shape[2:], channels), weights.dtype),
    )
    writer.products.add((weights.size * math.prod(counts), False))
    writer.emit(writer.setup(f"{writer.function(convolver)}({', '.join(arguments)})", "convolve") + "()")
    if bias:
        writer.call(np.add, out, writer.read(bias[0], (len(weights), 1)), out)
    return True
