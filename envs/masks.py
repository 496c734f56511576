"""Action masks, wherever an env keeps them: in `info`, behind `action_masks()`, or in the observation."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from policyrunner.envs.batches import Flags

KEY = "action_mask"
_METHOD = "action_masks"

# From an observation and its info to the mask, or None. Of a vector env, all three are batches.
MaskReader: TypeAlias = Callable[[Any, Mapping[str, Any]], Flags | None]


def find(obs: Any, info: Mapping[str, Any], method: Callable[[], Any] | None = None) -> Flags | None:
    """The legal actions of one env, as a new array in which the branches lie side by side."""
    mask = info.get(KEY)
    if mask is None:
        mask = method() if method else obs.get(KEY) if isinstance(obs, Mapping) else None
    return None if mask is None else _flat(mask)


def method_of(env: Any) -> Callable[[], Any] | None:
    """The `action_masks` method of a single env, under any wrappers."""
    try:
        method = env.get_wrapper_attr(_METHOD)
    except AttributeError:
        method = getattr(env, _METHOD, None)
    return method if callable(method) else None


def vector_reader(env: VectorEnv[Any, Any, Any]) -> MaskReader:
    """Reads the masks of all lanes. A lane whose info has none, beside lanes that do, is unrestricted."""
    method = _vector_method(env)

    def read(obs: Any, info: Mapping[str, Any]) -> Flags | None:
        if (masks := info.get(KEY)) is not None:
            return _stack(masks, info.get(f"_{KEY}"))
        masks = method() if method else obs.get(KEY) if isinstance(obs, Mapping) else None
        if isinstance(masks, tuple):  # a Tuple space is batched branch by branch
            masks = np.concatenate(masks, axis=1)
        return None if masks is None else _stack(masks, None)

    return read


def _vector_method(env: VectorEnv[Any, Any, Any]) -> Callable[[], Any] | None:
    base = env.unwrapped
    if method := method_of(env) or method_of(base):
        return method
    # Ask first: a call that fails ends the worker of an AsyncVectorEnv.
    if isinstance(base, SyncVectorEnv | AsyncVectorEnv) and all(base.call("has_wrapper_attr", _METHOD)):
        return lambda: list(base.call(_METHOD))
    return None


def _flat(mask: Any) -> Flags:
    if isinstance(mask, tuple | list) and len(mask) and np.ndim(mask[0]):
        mask = np.concatenate(mask)  # gymnasium's form for MultiDiscrete: an array for each branch
    return np.asarray(mask).ravel() != 0


def _stack(masks: Any, present: Flags | None) -> Flags:
    stacked: Flags
    if isinstance(masks, np.ndarray) and masks.dtype != object:
        stacked = masks.reshape(len(masks), -1) != 0
    else:
        rows = {lane: _flat(mask) for lane, mask in enumerate(masks) if mask is not None}
        stacked = np.ones((len(masks), max(map(len, rows.values()), default=0)), bool)
        stacked[list(rows)] = list(rows.values())
    if present is not None:
        stacked[~present] = True
    return stacked
