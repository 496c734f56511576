"""The public `check` and `pack`: those of `agents`, in the env that `evaluate` would play."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from policyrunner.agents import checks
from policyrunner.agents.acting.config import policy_for
from policyrunner.agents.contract import SPACES
from policyrunner.agents.contract.settings import own_contract
from policyrunner.agents.export import packing
from policyrunner.envs.options import RunOptions
from policyrunner.envs.players import Spaces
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
    is_open = all(arguments.get(name) is None for name in SPACES)
    if is_open and isinstance(env, EnvSource) and env.agent_spaces:
        return _check_seats(loaded, env.agent_spaces, notes, arguments)
    return dataclasses.replace(checks.check(loaded, env, **arguments), notes=notes)


def _check_seats(
    policy: Policy, spaces: Mapping[Any, Spaces], notes: list[str], arguments: dict[str, Any]
) -> checks.CheckReport:
    """The report for the first agents of a game that the model fits, or else for the very first."""
    seats: list[tuple[Spaces, list[str]]] = []  # spaces cannot be hashed
    for name, pair in spaces.items():
        if (names := next((names for other, names in seats if other == pair), None)) is None:
            seats.append((pair, names := []))
        names.append(str(name))
    reports = {", ".join(names): checks.check(policy, pair, **arguments) for pair, names in seats}
    unfit = [names for names, report in reports.items() if not report.ok]
    shown = min(reports, key=unfit.__contains__)
    if len(reports) > 1:
        notes = [*notes, f"the agents differ in their spaces, and this report is for {shown}"]
    if unfit and shown not in unfit:
        notes = [*notes, f"it does not fit {', '.join(unfit)}; give them other policies with --agent"]
    return dataclasses.replace(reports[shown], notes=notes)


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
