"""The terms that we can compute from a robot's sensors, under each of their names."""

import re

import numpy as np
from gymnasium import spaces
from msgspec import structs

from policyrunner.agents.contract import Contract, Joints
from policyrunner.agents.contract.robot import Term
from policyrunner.agents.robots.description import vector

# Our name for each, with the entry of the env's observation that it reads, and what it holds.
TERMS = {
    "base_lin_vel": ("linear_velocity", "the base's linear velocity"),
    "base_ang_vel": ("angular_velocity", "the base's angular velocity"),
    "projected_gravity": ("orientation", "the direction of gravity"),
    "command": ("command", "the command"),
    "joint_pos": ("joint_positions", "the joints' positions"),
    "joint_vel": ("joint_velocities", "the joints' velocities"),
    "last_action": (None, "the network's last action"),
    "phase": (None, "the gait's phase"),
}
PER_JOINT = ("joint_pos", "joint_vel", "last_action")

_SPELLINGS = {
    "base_lin_vel": ("linear_velocity", "lin_vel"),
    "base_ang_vel": ("angular_velocity", "ang_vel"),
    "projected_gravity": ("gravity",),
    "command": ("commands", "velocity_command", "velocity_commands", "keyboard_velocity_commands"),
    "joint_pos": ("joint_pos_rel", "joint_positions", "dof_pos"),
    "joint_vel": ("joint_vel_rel", "joint_velocities", "dof_vel"),
    "last_action": ("actions", "last_actions"),
    "phase": ("gait_phase",),
}
_OURS = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}
_MOTION = re.compile(r"(?<!loco)motion|mimic|^ref(erence)?_")
_TERRAIN = re.compile(r"height_?(scan|map|measure)|measured_heights|terrain|scan_?dots")


def our_name(term: str) -> str:
    """Our name for a term; its own if we do not know it."""
    return _OURS.get(term, term)


def tracks_motion(name: str) -> bool:
    """Whether a term or a command belongs to a reference motion."""
    return bool(_MOTION.search(name))


def scans_terrain(name: str) -> bool:
    return bool(_TERRAIN.search(name))


def terms_of(contract: Contract) -> dict[str, Term]:
    """The terms in the order in which the network sees them."""
    return {name: contract.terms.get(name) or Term() for name in contract.robot.terms or ()}


def frames(contract: Contract, term: Term) -> int:
    """How many frames of a term the network sees."""
    return term.history or contract.robot.history or 1


def observed_size(contract: Contract) -> int:
    """How many numbers the terms of a known size make."""
    return sum((term.size or 0) * frames(contract, term) for term in terms_of(contract).values())


def network_side(contract: Contract) -> Contract:
    """A settled contract with the network's own spaces, which under a robot's terms are not the env's."""
    if contract.robot.terms is None:
        return contract
    low, high = contract.robot.action_clip or (-np.inf, np.inf)
    least, most = (np.full(len(contract.joints.model or ()), end, np.float32) for end in (low, high))
    observed, acted = vector(observed_size(contract)), spaces.Box(least, most)
    return structs.replace(contract, observation_space=observed, action_space=acted, joints=Joints())
