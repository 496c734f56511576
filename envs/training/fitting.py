"""The public `check` and `pack`: those of `agents`, in the env that `evaluate` would play."""

import dataclasses
import functools
from typing import Any

import gymnasium as gym

from policyrunner.agents import checks
from policyrunner.agents.acting.config import policy_for
from policyrunner.agents.contract.settings import own_contract
from policyrunner.agents.export import packing
from policyrunner.envs.options import RunOptions
from policyrunner.envs.source import EnvSource
from policyrunner.envs.training import source_if_any
from policyrunner.envs.training.declared import declared_by
from policyrunner.envs.training.robots import is_robot
from policyrunner.policies.policy import ModelLike, Policy
from policyrunner.policies.support.files import PathLike


@functools.wraps(checks.check)
def check(policy: ModelLike, env: Any = None, **arguments: Any) -> checks.CheckReport:
    loaded = policy_for(policy, arguments.get("backend"), arguments.get("contract"))
    notes: list[str] = []
    if _follows_checkpoint(loaded, env, arguments):
        env = source_if_any(loaded, env, RunOptions(contract=arguments.get("contract")), notes.append)
    notes += env.training_notes if isinstance(env, EnvSource) else []
    return dataclasses.replace(checks.check(loaded, env, **arguments), notes=notes)


@functools.wraps(packing.pack)
def pack(
    policy: ModelLike, env: Any = None, output: PathLike | None = None, **arguments: Any
) -> packing.Packed | packing.PackedC:
    loaded = policy_for(policy, arguments.get("backend", "onnxruntime"), arguments.get("contract"))
    needs_env = env is not None or len(own_contract(loaded).spaces()) < 2
    if needs_env and _follows_checkpoint(loaded, env, arguments):
        env = source_if_any(loaded, env, RunOptions(contract=arguments.get("contract")))
    return packing.pack(loaded, env, output, **arguments)


def _follows_checkpoint(policy: Policy, env: Any, arguments: dict[str, Any]) -> bool:
    """Spaces that the caller gives are final, and so is a source."""
    if is_robot(env):
        return True
    is_env = env is None or callable(env) or isinstance(env, str | gym.Env | gym.vector.VectorEnv)
    return is_env and arguments.get("observation_space") is None and declared_by(policy) is not None
