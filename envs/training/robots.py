"""A robot's env, with the gains, the rate and the default pose that its policy declares."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym
from msgspec import structs

from policyrunner.agents.acting.config import policy_for
from policyrunner.agents.agent import Agent
from policyrunner.agents.contract import Contract
from policyrunner.agents.contract.robot import SERVO_LISTS
from policyrunner.agents.contract.settings import ContractLike, contract_from, own_contract, read_overrides
from policyrunner.agents.errors import MismatchError
from policyrunner.agents.robots.description import USUAL_RATE, RobotFacts, Servos, servos_of
from policyrunner.agents.robots.files import read_settings, settings_beside
from policyrunner.agents.robots.mjcf import Mjcf, is_mjcf, read_mjcf
from policyrunner.agents.robots.sensing import extra_sensors
from policyrunner.agents.robots.settling import rest_by_default, settle_servos, with_settings
from policyrunner.agents.spaces import leaves
from policyrunner.envs import calls
from policyrunner.envs.baselines import Baseline
from policyrunner.envs.errors import EnvError
from policyrunner.envs.options import RunOptions
from policyrunner.envs.robots import RobotEnv
from policyrunner.envs.robots.arguments import Conditions, plain, read_conditions
from policyrunner.envs.source import EnvSource, Training
from policyrunner.policies.policy import ModelLike, Policy
from policyrunner.policies.support.files import PathLike
from policyrunner.tensors.errors import did_you_mean, warn

_SHARED = (*SERVO_LISTS, "rate", "command_ranges")  # arguments of the env, and settings of a contract
_OURS = (*_SHARED, "settings", "render_mode")


def make_robot(
    mjcf: PathLike,
    policy: ModelLike | Agent | None = None,
    *,
    contract: ContractLike = None,
    **arguments: Any,
) -> gym.Env[Any, Any]:
    """The gymnasium env that `evaluate` makes of an MJCF file: sensors out, joint targets in.

    `policy` and `contract` give it the gains, the rate, the default pose and the commands' ranges. The other
    arguments are those of `env_kwargs`, such as `settings`, `command`, `friction` and `render_mode`.

        env = pr.make_robot("g1.xml", "exported/policy.onnx", command=(0.5, 0, 0))
        agent = pr.Agent("exported/policy.onnx", env)
    """
    player = policy if policy is None or isinstance(policy, Agent) else policy_for(policy, None, contract)
    factory = _factory(read_mjcf(mjcf), player, contract, arguments)
    if factory.problems:
        raise MismatchError(os.fspath(mjcf), factory.problems)
    for note in factory.mjcf.notes:
        warn(f"{os.fspath(mjcf)}: {note}")
    return factory(**arguments)


def is_robot(env: object) -> bool:
    """Whether an `env=` argument is an MJCF file, read or not."""
    return isinstance(env, Mjcf) or is_mjcf(env)


def read_once(env: Any) -> Any:
    """An `env=` argument, for making several sources."""
    return read_mjcf(env) if is_mjcf(env) else env


def robot_source(player: Any, env: PathLike | Mjcf, options: RunOptions) -> EnvSource:
    """Where a `loaded` policy plays. What it fails to declare is left for its agent to report."""
    factory = _factory(read_once(env), player, options.contract, options.env_kwargs)
    if factory.problems and isinstance(player, Baseline):
        raise MismatchError(f"{player.name} on {factory.env_name}", factory.problems)
    source, labels = EnvSource(factory, options), [calls.label(wrapper) for wrapper in options.wrappers]
    source.training = Training(
        id=source.name,
        is_replaced=True,
        given_kwargs=dict(options.env_kwargs),
        given_wrappers=labels,
        wrappers=labels,
        notes=[*factory.mjcf.notes, *factory.notes],
    )
    return source


@dataclass(frozen=True, eq=False)
class _Factory:
    """Makes envs from what was read once, so that a worker needs no file."""

    mjcf: Mjcf
    facts: RobotFacts
    servos: Servos
    conditions: Conditions
    problems: list[str]
    notes: list[str]

    @property
    def env_name(self) -> str:
        return self.mjcf.body.name

    def __call__(self, render_mode: str | None = None, **_settled: Any) -> gym.Env[Any, Any]:
        if render_mode not in (None, *RobotEnv.metadata["render_modes"]):
            raise EnvError(f"render_mode cannot be {render_mode!r}; choose 'rgb_array' or 'human'")
        env = RobotEnv(self.mjcf, self.servos, self.conditions, render_mode and "rgb_array")
        env.robot_facts = self.facts
        return gym.wrappers.HumanRendering(env) if render_mode == "human" else env


def _factory(mjcf: Mjcf, player: Any, contract: ContractLike, arguments: Mapping[str, Any]) -> _Factory:
    body = mjcf.body
    conditions = read_conditions({k: v for k, v in arguments.items() if k not in _OURS}, _OURS)
    policy = player if isinstance(player, Policy) else None
    path = arguments.get("settings")
    settings = None if path is None else read_settings(path)
    facts = RobotFacts(body=body, given=_given(arguments), settings=settings)
    has_yaml = settings and not isinstance(settings.data, Contract)
    if policy and not has_yaml and own_contract(policy).robot.rate is None:
        facts = replace(facts, beside={policy.sha256: settings_beside(policy)})
    stated = player.contract if isinstance(player, Agent) else read_overrides(contract)
    draft = settle_servos(policy, with_settings(policy, facts, stated), facts)
    rest_by_default(draft)
    servos = None if draft.problems else servos_of(draft.contract)
    zeros = (0.0,) * len(body.joints)
    limp = Servos(body.joints, USUAL_RATE, zeros, zeros, body.rest or zeros)
    sensors = [*conditions.sensors, *extra_sensors(policy, draft)]
    if isinstance(player, Agent):
        if stated.joints.env not in (None, body.joints):
            draft.refuse(
                "joints", f"it was made for other joints than {body.name} has; give the model instead"
            )
        if draft.problems:
            raise MismatchError(player.policy.name, draft.problems.values())
        if (rate := stated.robot.rate) not in (None, draft.contract.robot.rate):
            warn(f"{player.policy.name}: the agent was made for {rate:g} Hz, and runs at another rate")
        sensors = [name for name in leaves(player.observation_space) if name in body.sensors]
    for name in conditions.sensors:
        if name not in body.sensors:
            raise EnvError(f"sensors: {body.name} has no sensor {name!r}; {did_you_mean(name, body.sensors)}")
    ranges, notes = servos and draft.contract.robot.command_ranges, []
    if ranges is None and conditions.command is None and servos:
        notes.append("nothing declares the commands' ranges, so it is to walk at 0.5 m/s; command= chooses")
    if conditions.push and servos and conditions.push_steps(servos.rate) >= conditions.steps(servos.rate):
        notes.append("an episode ends before the first push; shorten push_interval")
    conditions = structs.replace(
        conditions, sensors=tuple(dict.fromkeys(sensors)), command_ranges=ranges or conditions.command_ranges
    )
    problems = list(draft.problems.values())
    return _Factory(mjcf, replace(facts, servos=servos), servos or limp, conditions, problems, notes)


def _given(arguments: Mapping[str, Any]) -> Contract:
    """The arguments that are settings too. An env's lists are in its own order."""
    settings = {f"robot.{name}": plain(arguments.get(name)) for name in _SHARED}
    lists = [name for name in SERVO_LISTS if arguments.get(name) is not None]
    return contract_from(settings | {"robot.mjcf_order": lists or None}, "the env's arguments")
