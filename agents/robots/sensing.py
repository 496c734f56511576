"""What `env=` says of a robot, be it an MJCF's path or an env, and which sensors a policy needs of it."""

from types import SimpleNamespace
from typing import Any

from policyrunner.agents.contract import Contract
from policyrunner.agents.contract.settings import own_contract
from policyrunner.agents.robots.description import RobotFacts, robot_spaces, sensor_sizes
from policyrunner.agents.robots.draft import RobotDraft
from policyrunner.agents.robots.mjcf import read_mjcf
from policyrunner.agents.robots.settling import settle_servos
from policyrunner.agents.robots.terms import TERMS, terms_of
from policyrunner.agents.spaces import leaves
from policyrunner.policies.policy import Policy
from policyrunner.policies.support.files import PathLike


def extra_sensors(policy: Policy | None, draft: RobotDraft) -> list[str]:
    """Those of the MJCF's own sensors that a term reads, or that a packed controller was made for."""
    wanted = [
        term.sensor or name
        for name, term in terms_of(draft.contract).items()
        if term.sensor or name not in TERMS
    ]
    if policy and (space := own_contract(policy).observation_space) is not None:
        wanted += leaves(space)
    return [
        name for name in dict.fromkeys(wanted) if name in draft.facts.body.sensors.keys() - sensor_sizes(0)
    ]


def outline_of(path: PathLike, policy: Policy, by_user: Contract) -> Any:
    """All that an agent asks of an env, for the one that would be made from an MJCF file for this policy."""
    facts = RobotFacts(body=read_mjcf(path).body)
    sensors = extra_sensors(policy, settle_servos(policy, by_user, facts))
    observations, actions = robot_spaces(facts.body, sensors)
    return SimpleNamespace(
        observation_space=observations, action_space=actions, joint_names=facts.body.joints, robot_facts=facts
    )
