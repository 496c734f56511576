"""What an `env=` argument says: its spaces, and the names of its joints."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np

from policyrunner.agents.contract import Contract, Joints
from policyrunner.agents.contract.unknown_ids import why_unknown
from policyrunner.agents.spaces import Space
from policyrunner.policies.errors import MissingExtraError
from policyrunner.policies.support.extras import require
from policyrunner.tensors.errors import UsageError, did_you_mean


@contextlib.contextmanager
def looked_at(env: Any) -> Iterator[Any]:
    """An `env=` argument as something with spaces, or None.

    It may be anything with spaces (a vector env too), the pair of spaces, or an id or a factory, whose env
    is closed again.
    """
    if isinstance(env, tuple | list) and len(env) == 2:
        yield SimpleNamespace(observation_space=env[0], action_space=env[1])
    elif isinstance(env, str | type) or (callable(env) and not hasattr(env, "action_space")):
        try:
            with contextlib.closing(_make(env)) as made:
                yield made
        except SystemExit as stop:
            raise UsageError(f"the env {env!r} called sys.exit(); take that call out of it") from stop
    else:
        yield env


def contract_of(env: Any, observation_space: Space | None, action_space: Space | None) -> Contract:
    """The spaces and the joints of what `looked_at` gives; a space that is given goes ahead of its own."""
    return Contract(
        observation_space=_space(env, "observation_space", observation_space),
        action_space=_space(env, "action_space", action_space),
        joints=Joints(env=joint_names_of(env)),
    )


def joint_names_of(env: Any) -> tuple[str, ...] | None:
    """An env's `joint_names`: an attribute under any wrappers, or else an entry of its `metadata`."""
    single: Any = next(iter(env.envs), env) if isinstance(env, gym.vector.SyncVectorEnv) else env
    try:
        names = single.get_wrapper_attr("joint_names")
    except AttributeError:
        names = getattr(getattr(single, "unwrapped", single), "joint_names", None)
    if names is None and isinstance(metadata := getattr(env, "metadata", None), Mapping):
        names = metadata.get("joint_names")
    is_listed = isinstance(names, list | tuple | np.ndarray) and all(isinstance(name, str) for name in names)
    return tuple(map(str, names)) or None if is_listed else None


def factory_of(module: str, name: str, importer: Callable[[str], ModuleType]) -> Callable[..., Any] | None:
    """What makes the env of `pettingzoo:ID` or `module:function`; None if the name is for `gym.make`."""
    if module == "pettingzoo":
        return functools.partial(_make_game, require("pettingzoo", "pettingzoo", "a pettingzoo: id"), name)
    factory = getattr(importer(module), name, None) if module else None
    if isinstance(factory, ModuleType):  # PettingZoo has a module for each game
        factory = getattr(factory, "parallel_env", getattr(factory, "env", None))
    return factory if callable(factory) and name not in gym.registry else None


def _make_game(pettingzoo: Any, name: str, /, **kwargs: Any) -> Any:
    """In its parallel form if it has one, which takes fewer decisions; otherwise by turns."""
    from pettingzoo.env_registry.exceptions import PettingZooRegistryError

    for form in ("parallel", "aec"):
        try:
            spec = pettingzoo.spec(form, name)
        except PettingZooRegistryError:
            continue
        return pettingzoo.make(form, spec, **kwargs)
    known = dict.fromkeys([*pettingzoo.aec_registry, *pettingzoo.parallel_registry])
    raise UsageError(f"PettingZoo has no game {name!r}; {did_you_mean(name, known)}")


def import_envpool() -> Any:
    """The package that `envpool:ID` needs."""
    return require("envpool", "envpool", "an envpool: id, on Python 3.11 or newer,")


def _make(env: Any) -> Any:
    try:
        made = _from_id(env) if isinstance(env, str) else env()
    except MissingExtraError:
        raise
    except UsageError as error:
        raise UsageError(f"cannot make the env {env!r}: {error}") from error
    except Exception as error:  # it runs the env's own code
        name = env.rpartition(":")[2] if isinstance(env, str) else None
        if name is not None and isinstance(error, gym.error.UnregisteredEnv) and name not in gym.registry:
            raise UsageError(f"cannot make the env {env!r}: {why_unknown(name)}") from None
        raise UsageError(f"cannot make the env {env!r}: {error}; make it yourself, and pass that") from error
    if not hasattr(made, "close"):
        raise UsageError(f"env: {env!r} gave a {type(made).__name__}; a factory has to return an env")
    return made


def _from_id(env_id: str) -> Any:
    module, _, name = env_id.rpartition(":")
    if module == "envpool":
        return import_envpool().make_gymnasium(name)
    factory = factory_of(module, name, importlib.import_module)
    return gym.make(name) if factory is None else factory()


def _space(env: Any, name: str, given: object) -> Space | None:
    if given is None and env is None:
        return None
    found = getattr(env, f"single_{name}", getattr(env, name, None)) if given is None else given
    if isinstance(found, gym.Space):
        return found
    if given is not None:
        raise UsageError(f"{name}: got a {type(given).__name__}; give a gymnasium space, such as Discrete(3)")
    if callable(found):
        each = [found(agent) for agent in getattr(env, "possible_agents", ())]
        if each and all(space == each[0] for space in each):
            return _space(None, name, each[0])
        raise UsageError(f"env: its agents differ in their spaces; choose with {name}=env.{name}(agent)")
    raise UsageError(f"env: a {type(env).__name__} has no gymnasium {name}; give an env, an id or the spaces")
