"""An id that a script or a notebook registered, made known in the processes that its envs are sent to."""

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

import cloudpickle
import gymnasium as gym


class Registration:
    """The registry's entry for an env that `gym.make` made. Unpickling it registers the id."""

    def __init__(self, env: Any = None) -> None:
        spec = getattr(getattr(env, "unwrapped", env), "spec", None)
        self._spec = gym.registry.get(getattr(spec, "id", ""))

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[bytes, ...]]:
        with contextlib.suppress(Exception):  # without it, a process may still know the id
            return _register, (cloudpickle.dumps(self._spec),)
        return Registration, ()


def _register(pickled: bytes) -> Registration:
    registration = Registration()
    with contextlib.suppress(ImportError):  # making the env will say what is missing
        if spec := cloudpickle.loads(pickled):
            if isinstance(spec.entry_point, str):  # first, since its package may register the id too
                importlib.import_module(spec.entry_point.partition(":")[0])
            registration._spec = gym.registry[spec.id] = spec
    return registration
