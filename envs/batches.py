"""Batches of observations and actions: arrays, or dicts and tuples of them, with one row for each lane."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array
from numpy.typing import NDArray

Batch: TypeAlias = Any
Indices: TypeAlias = NDArray[np.intp]
Flags: TypeAlias = NDArray[np.bool_]
Rows: TypeAlias = int | slice | list[int] | Indices | Flags


def allocate(space: spaces.Space[Any], size: int) -> Batch:
    """Room for `size` members of a space. Those of no fixed shape, such as text, are held as objects."""
    if isinstance(space, spaces.Dict):
        return {key: allocate(part, size) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(allocate(part, size) for part in space)
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return create_empty_array(space, size)
    return np.empty(size, object)


def put(batch: Batch, rows: Rows, value: Any) -> None:
    """Copy a value into some rows."""
    if isinstance(batch, dict):
        for key, part in batch.items():
            put(part, rows, value[key])
    elif isinstance(batch, tuple):
        for part, item in zip(batch, value, strict=True):
            put(part, rows, item)
    else:
        batch[rows] = value


def take(batch: Batch, rows: Rows) -> Batch:
    """Some rows of a batch, which may share its memory."""
    if isinstance(batch, Mapping):
        return {key: take(part, rows) for key, part in batch.items()}
    if isinstance(batch, tuple):
        return tuple(take(part, rows) for part in batch)
    return batch[rows]


def snapshot(batch: Batch, rows: Rows) -> Batch:
    """Some rows of a batch, safe from later steps."""
    return copy.deepcopy(take(batch, rows))


def own_copy(value: Any) -> Any:
    """As `deepcopy`, which is slow for the usual array or dict of arrays."""
    if type(value) is dict:
        return {key: own_copy(part) for key, part in value.items()}
    return value.copy() if type(value) is np.ndarray and value.dtype != object else copy.deepcopy(value)


def members(batch: Batch, size: int) -> Iterable[Any]:
    """The rows of a batch, one by one."""
    return batch if isinstance(batch, np.ndarray) else [take(batch, row) for row in range(size)]


def same(a: Any, b: Any) -> bool:
    """Whether two batches, or two members of a space, are equal in every value."""
    if isinstance(a, Mapping):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, tuple | list) or (isinstance(a, np.ndarray) and a.dtype == object):
        return len(a) == len(b) and all(map(same, a, b))
    return np.array_equal(a, b, equal_nan=np.asarray(a).dtype.kind == "f")


def misfit(
    batch: Batch, value: Any, where: str = "the observation", rows: tuple[int, ...] = ()
) -> str | None:
    """Why `put` would change a value, by broadcasting or rounding it, or fail; None if it fits a row.

    With `rows=(n,)`, the value stands for n rows.
    """
    if isinstance(batch, dict | tuple):
        keys = list(batch) if isinstance(batch, dict) else range(len(batch))
        try:
            parts = [value[key] for key in keys]
        except (LookupError, TypeError):
            return f"{where} lacks some of the entries {list(keys)} that its space declares"
        if isinstance(batch, tuple) and len(value) > len(batch):
            return f"{where} has {len(value)} entries, but its space declares {len(batch)}"
        found = (
            misfit(batch[key], part, f"{where}[{key!r}]", rows) for key, part in zip(keys, parts, strict=True)
        )
        return next(filter(None, found), None)
    if batch.dtype == object:
        return None
    try:
        array = np.asarray(value)
        if array.dtype.kind != "f":
            np.asarray(value, batch.dtype)
    except Exception as error:  # the value converts itself, as a tensor on a GPU refuses to
        return f"{where} is no array of {batch.dtype} ({error})"
    if array.shape != rows + batch.shape[1:]:
        return f"{where} has shape {array.shape}, but its space declares {rows + batch.shape[1:]}"
    if array.dtype.kind == "f" and batch.dtype.kind != "f" and (array != np.round(array)).any():
        return f"{where} holds fractions, but its space declares {batch.dtype}"
    return None
