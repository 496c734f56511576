"""A robot as plain data: what its MJCF says, how its servos are set, and what its sensors give."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from policyrunner.agents.contract import Contract
from policyrunner.agents.contract.robot import SERVO_LISTS

Numbers: TypeAlias = tuple[float, ...]

USUAL_RATE = 50.0


@dataclass(frozen=True, kw_only=True)
class Body:
    """What an MJCF file says of its robot. Lists follow `joints`.

    Attributes:
        joints: In the MJCF's order: that of its actuators, or that of its bodies if it has none.
        depths: For the same joints in the order of the bodies, how many joints lie above each.
        stiffness, damping: Those of its position servos, if it has one on every joint.
        target_ranges: The lower and the upper ends to which those servos clip their targets.
        rest: The pose in which the file is written.
        keyframes: The poses of those in which the robot is upright.
        sprung: The joints that have a spring of their own.
        sensors: The size of each sensor that has a name.
    """

    name: str
    joints: tuple[str, ...]
    depths: Mapping[str, int] = field(default_factory=dict)
    stiffness: Numbers | None = None
    damping: Numbers | None = None
    target_ranges: tuple[Numbers, Numbers] | None = None
    rest: Numbers | None = None
    keyframes: Mapping[str, Numbers] = field(default_factory=dict)
    sprung: tuple[str, ...] = ()
    sensors: Mapping[str, int] = field(default_factory=dict)
    sha256: str = ""

    @property
    def tree(self) -> tuple[str, ...]:
        """The joints in the order of the bodies, limb after limb."""
        return tuple(self.depths) or self.joints

    @property
    def orders(self) -> dict[str, Sequence[str]]:
        """The orders in which simulators count the joints, under the words that follow "the joint order"."""

        def depth(name: str) -> int:
            return self.depths.get(name, 0)

        limbs: list[list[str]] = []
        for before, name in zip((None, *self.tree), self.tree, strict=False):
            if before is None or depth(name) <= depth(before):
                limbs.append([])
            limbs[-1].append(name)
        return {
            "of the MJCF": self.joints,
            "of the bodies": self.tree,
            "of Isaac Lab": sorted(self.tree, key=depth),
            "by depth and name": sorted(sorted(self.tree), key=depth),
            "of Isaac Gym": [name for limb in sorted(limbs) for name in limb],
            "by name": sorted(self.tree),
        }


@dataclass(frozen=True)
class Servos:
    """How a robot is run. Lists follow `joints`."""

    joints: tuple[str, ...]
    rate: float
    stiffness: Numbers
    damping: Numbers
    default_pose: Numbers


@dataclass(frozen=True)
class SettingsFile:
    """The contents of a file of settings: a contract if it is our TOML, and otherwise a trainer's YAML."""

    path: Path
    data: Contract | Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class RobotFacts:
    """What a robot's env tells an agent, as its attribute `robot_facts`.

    Attributes:
        servos: As the env runs them.
        given: Those of its arguments that are settings of a contract too, as the user gave them.
        settings: The file that the user named.
        beside: The file that lay beside each model, by that model's hash, when the env was made for it.
    """

    body: Body
    servos: Servos | None = None
    given: Contract = field(default_factory=Contract)
    settings: SettingsFile | None = None
    beside: Mapping[str, SettingsFile | None] = field(default_factory=dict)

    @property
    def files(self) -> list[SettingsFile]:
        """The files of settings that were read."""
        return [file for file in (self.settings, *self.beside.values()) if file]

    @property
    def paths(self) -> list[Path]:
        """Those and the MJCF, which no output may replace."""
        return [Path(self.body.name), *(file.path for file in self.files)]


def facts_of(env: Any) -> RobotFacts | None:
    """The facts of a robot's env, under any wrappers, or of the first in a `SyncVectorEnv`."""
    bare = getattr(env, "unwrapped", env)
    if isinstance(inner := getattr(bare, "__dict__", {}).get("envs"), list) and inner:
        bare = getattr(inner[0], "unwrapped", inner[0])
    return facts if isinstance(facts := getattr(bare, "robot_facts", None), RobotFacts) else None


def sensor_sizes(joints: int) -> dict[str, int]:
    """The entries of every robot's observation."""
    base = {"orientation": 4, "angular_velocity": 3, "linear_velocity": 3}
    return base | {"joint_positions": joints, "joint_velocities": joints, "command": 3}


def vector(size: int) -> spaces.Box:
    return spaces.Box(-math.inf, math.inf, (size,), np.float32)


def robot_spaces(body: Body, sensors: Sequence[str] = ()) -> tuple[spaces.Dict, spaces.Box]:
    """The observation space, with some of the MJCF's own sensors at its end, and the action space."""
    sizes = sensor_sizes(len(body.joints)) | {name: body.sensors[name] for name in sensors}
    return spaces.Dict([(name, vector(size)) for name, size in sizes.items()]), vector(len(body.joints))


def by_joint(contract: Contract, name: str) -> dict[str, float]:
    """One of a contract's servo lists by the joints' names. A single number stands for every joint."""
    value, (model, env) = getattr(contract.robot, name), (contract.joints.model, contract.joints.env)
    if not isinstance(value, tuple):
        return {} if value is None else dict.fromkeys(env or model or (), value)
    order = env or model if name in (contract.robot.mjcf_order or ()) else model
    return dict(zip(order or (), value, strict=False))


def servos_of(contract: Contract) -> Servos | None:
    """The servos of a settled contract, in the env's order; None if it is no robot's, or lacks some."""
    joints, lists = contract.joints.env or contract.joints.model, [by_joint(contract, n) for n in SERVO_LISTS]
    if not joints or contract.robot.rate is None or not all(each.keys() >= set(joints) for each in lists):
        return None
    return Servos(joints, contract.robot.rate, *(tuple(each[name] for name in joints) for each in lists))
