"""What a tensor looks like, apart from its contents."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from policyrunner.tensors.errors import ShapeError

Array: TypeAlias = NDArray[Any]
Dim: TypeAlias = int | str | None  # a size, a symbol, or unknown

BATCH = "batch"


def format_shape(shape: Iterable[Dim] | None) -> str:
    """`(batch, 4)`, with `*` for an unknown size or rank."""
    if shape is None:
        return "*"
    dims = ["*" if dim is None else str(dim) for dim in shape]
    return f"({', '.join(dims)}{',' if len(dims) == 1 else ''})"


@dataclass(frozen=True, init=False)
class TensorSpec:
    """A tensor's name, type and shape. A dimension is a size, a symbol, or None for unknown.

    The batch axis is the dimension called "batch", unless `batch_axis` names another.

    >>> TensorSpec("h", "float32", (1, "batch", 64)).at(8)
    (1, 8, 64)
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[Dim, ...]
    batch_axis: int | None

    def __init__(self, name: str, dtype: DTypeLike, shape: Iterable[Dim], batch_axis: int | None = None):
        try:
            kind = np.dtype(dtype)
        except TypeError:
            raise ShapeError(f"tensor {name!r}: {dtype!r} is not a type; use one such as float32") from None
        if kind.kind not in "biuf" or kind.type.__module__ != "numpy":
            raise ShapeError(f"tensor {name!r}: type {kind} is unsupported; use an integer, float or bool")
        dims = tuple(int(dim) if isinstance(dim, np.integer) else dim for dim in shape)
        if not all(dim is None or isinstance(dim, str) or (type(dim) is int and dim >= 0) for dim in dims):
            raise ShapeError(f"tensor {name!r}: bad shape {dims}; use sizes from 0 up, symbols or None")
        if batch_axis is None:
            batch_axis = dims.index(BATCH) if BATCH in dims else None
        elif -len(dims) <= batch_axis < len(dims):
            batch_axis %= len(dims)
        else:
            raise ShapeError(f"tensor {name!r}: shape {format_shape(dims)} has no axis {batch_axis}")
        self.__dict__.update(name=name, dtype=kind, shape=dims, batch_axis=batch_axis)

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype} {format_shape(self.shape)}"

    @property
    def is_sized(self) -> bool:
        """Whether a batch size is all that it takes to know the shape."""
        return all(isinstance(dim, int) or axis == self.batch_axis for axis, dim in enumerate(self.shape))

    def at(self, batch: int) -> tuple[int, ...]:
        """The shape for a batch size."""
        dims = [batch if axis == self.batch_axis else dim for axis, dim in enumerate(self.shape)]
        sizes = tuple(dim for dim in dims if isinstance(dim, int))
        if len(sizes) < len(dims):
            raise ShapeError(
                f"tensor {self.name!r}: shape {format_shape(self.shape)} has open sizes besides the batch; "
                "give a shape with those sizes filled in"
            )
        return sizes

    def accepts(self, shape: tuple[int, ...]) -> bool:
        """Whether an array of this shape fits."""
        return len(shape) == len(self.shape) and all(
            not isinstance(dim, int) or dim == size or axis == self.batch_axis
            for axis, (dim, size) in enumerate(zip(self.shape, shape, strict=True))
        )
