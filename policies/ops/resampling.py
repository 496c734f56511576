"""Resizing, one axis at a time: each new element is a weighted sum of a few old ones."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from policyrunner.policies.ops.budget import reserve
from policyrunner.policies.ops.reductions import extremes, total
from policyrunner.policies.ops.registry import Ints, op
from policyrunner.tensors import Array

Transform = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _sources(transform: Transform, old: int, new: int, scale: float, start: float, end: float) -> Array:
    """Where along the old axis each new element lies."""
    index = np.arange(new, dtype=np.float64)
    match transform:
        case "half_pixel_symmetric":
            return old / 2 * (1 - new / (old * scale)) + (index + 0.5) / scale - 0.5
        case "pytorch_half_pixel" | "align_corners" if new == 1:
            return index
        case "align_corners":
            return index * (old - 1) / (new - 1)
        case "asymmetric":
            return index / scale
        case "tf_half_pixel_for_nn":
            return (index + 0.5) / scale
        case "tf_crop_and_resize":
            return (start + (end - start) * (index / (new - 1) if new > 1 else index + 0.5)) * (old - 1)
    return (index + 0.5) / scale - 0.5


def _taps(sources: Array, cubic_a: float | None, stretch: float) -> tuple[Array, Array]:
    """The neighbours of each source, and their weights under a linear or a cubic filter."""
    reach = math.ceil((1 if cubic_a is None else 2) * stretch)
    reserve((len(sources), 2 * reach), sources.dtype)
    neighbours = np.floor(sources)[:, None] + np.arange(1 - reach, reach + 1)
    d = np.abs(neighbours - sources[:, None]) / stretch
    if cubic_a is None:
        return neighbours, np.maximum(1 - d, 0)
    near, far = ((cubic_a + 2) * d - cubic_a - 3) * d * d + 1, cubic_a * (((d - 5) * d + 8) * d - 4)
    return neighbours, np.where(d <= 1, near, np.where(d < 2, far, 0))


def _take(x: Array, positions: Array) -> Array:
    """Elements of the last axis; past an end lies the element at that end."""
    reserve((*x.shape[:-1], positions.size), x.dtype)
    return x.take(positions.astype(np.intp), -1, mode="clip")


def _targets(
    old: list[int], scales: Array | None, sizes: Array | None, policy: str
) -> list[tuple[int, float]]:
    """The new size and the scale of each axis that is resized."""
    if sizes is None or not sizes.size:
        if scales is None or not (scales > 0).all():
            raise ValueError("it needs sizes, or positive scales")
        return [
            (int(np.float32(size) * scale), float(scale)) for size, scale in zip(old, scales, strict=True)
        ]
    ratios = [new / size for new, size in zip(sizes.tolist(), old, strict=True)]
    if policy == "stretch":
        return list(zip(sizes.tolist(), ratios, strict=True))
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(int(size * scale + 0.5), scale) for size in old]


@op("Resize", since=11, widens=True)
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: Transform = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Array:
    axes, dtype = axes or tuple(range(x.ndim)), x.dtype
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = roi.reshape(2, -1).T.tolist() if crops and roi is not None else [[0, 1]] * len(axes)
    targets = _targets([x.shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy)
    x = x if mode == "nearest" or dtype.kind == "f" else x.astype(np.float64)
    outside = np.zeros((1,) * x.ndim, np.bool_)
    for axis, (new, scale), region in zip(axes, targets, regions, strict=True):
        if scale == 1 and region == [0, 1]:
            continue
        old, x = x.shape[axis], x.swapaxes(axis, -1)
        reserve((*x.shape[:-1], new), np.dtype(np.float64))
        sources = _sources(coordinate_transformation_mode, old, new, scale, *region)
        if mode == "nearest":
            x = _take(x, ROUNDINGS[nearest_mode](sources))
        else:
            stretch = max(1, 1 / scale) if antialias else 1
            neighbours, weights = _taps(sources, cubic_coeff_a if mode == "cubic" else None, stretch)
            weights *= (neighbours >= 0) & (neighbours < old) if exclude_outside else True
            weights /= weights.sum(1, keepdims=True)
            x = total(_take(x, neighbours) * weights.astype(x.dtype), (-1,))[..., 0]
        x = x.swapaxes(axis, -1)
        if crops:
            outside = (outside.swapaxes(axis, -1) | (sources < 0) | (sources > old - 1)).swapaxes(axis, -1)
    x = np.where(outside, np.array(extrapolation_value).astype(x.dtype), x) if crops else x
    return x if x.dtype == dtype else np.clip(x, *extremes(dtype)).astype(dtype)


@op("Resize", since=10, widens=True)
@op("Upsample", since=9, widens=True)
def resize_10(x: Array, scales: Array, *, mode: Literal["nearest", "linear"] = "nearest") -> Array:
    """The standard leaves open how to round when shrinking; onnxruntime rounds up."""
    for axis, scale in enumerate(scales):
        x = resize(
            x,
            scales=np.array([scale]),
            axes=(axis,),
            mode=mode,
            coordinate_transformation_mode="asymmetric",
            nearest_mode="ceil" if scale < 1 else "floor",
        )
    return x


@op("Upsample", since=7, widens=True)
def upsample_7(
    x: Array, *, scales: tuple[float, ...], mode: Literal["nearest", "linear"] = "nearest"
) -> Array:
    return resize_10(x, np.array(scales, np.float32), mode=mode)
