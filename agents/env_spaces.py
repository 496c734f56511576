"""The spaces that an `env=` argument stands for."""

import contextlib
from types import SimpleNamespace
from typing import Any

import gymnasium as gym

from policyrunner.agents.spaces import Space
from policyrunner.tensors.errors import UsageError


def spaces_of(
    env: Any, observation_space: Space | None = None, action_space: Space | None = None
) -> tuple[Space | None, Space | None]:
    """The observation and action space of one env, each unless it is given.

    `env` is None, anything with spaces (a vector env too), the pair of spaces, or an id or a factory, whose
    env is closed again.
    """
    if isinstance(env, tuple | list) and len(env) == 2:
        env = SimpleNamespace(observation_space=env[0], action_space=env[1])
    if isinstance(env, str | type) or (callable(env) and not hasattr(env, "action_space")):
        with contextlib.closing(_make(env)) as made:
            return spaces_of(made, observation_space, action_space)
    return _space(env, "observation_space", observation_space), _space(env, "action_space", action_space)


def _make(env: Any) -> Any:
    try:
        made = gym.make(env) if isinstance(env, str) else env()
    except Exception as error:  # it runs the env's own code
        raise UsageError(f"cannot make the env {env!r}: {error}; make it yourself, and pass that") from error
    if not hasattr(made, "close"):
        raise UsageError(f"env: {env!r} gave a {type(made).__name__}; a factory has to return an env")
    return made


def _space(env: Any, name: str, given: object) -> Space | None:
    if given is None and env is None:
        return None
    found = getattr(env, f"single_{name}", getattr(env, name, None)) if given is None else given
    if isinstance(found, gym.Space):
        return found
    if given is not None:
        raise UsageError(f"{name}: got a {type(given).__name__}; give a gymnasium space, such as Discrete(3)")
    if callable(found):
        raise UsageError(f"env: it has spaces for each of its agents; pass {name}=env.{name}(agent) instead")
    raise UsageError(f"env: a {type(env).__name__} has no gymnasium {name}; give an env, an id or the spaces")
