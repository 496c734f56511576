"""One robot's physics: its servos, where it stands, what it senses, and whether it has fallen."""

import copy
import math
from collections import deque
from typing import Any

import numpy as np

from policyrunner.agents.robots.description import Servos
from policyrunner.agents.robots.mjcf import Mjcf
from policyrunner.agents.robots.scenes import import_mujoco, mujoco_warnings
from policyrunner.envs.errors import EnvError
from policyrunner.envs.robots.arguments import Conditions
from policyrunner.tensors import Array

_LONGEST_TIMESTEP = 0.005
_DROP = 0.1
_DROPS = np.arange(2.0, -3.0, -_DROP)  # the heights above the file's own at which the floor is looked for
_FOOT_HEIGHT = 0.02  # what comes this near the floor at the start is a foot
_CLEARANCE = 0.001
_FALLEN_TILT = math.cos(1.0)
_FALLEN_HEIGHT = 0.4  # of the base above the feet, as a share of that in the default pose
_AT_LIMIT = 0.999
_LEAST_FRICTION = 0.001  # with less, a contact's pyramid collapses and throws the robot


class Simulation:
    """A copy of an MJCF's model, under some conditions, with its data."""

    def __init__(self, mjcf: Mjcf, servos: Servos, conditions: Conditions) -> None:
        self.mjcf, self.pose = mjcf, np.array(servos.default_pose)
        self.model = model = copy.copy(mjcf.model)
        self.data = self.mujoco.MjData(model)
        joints, free = model.actuator_trnid[:, 0], model.body_jntadr[mjcf.base]
        self.places, self.dofs = model.jnt_qposadr[joints], model.jnt_dofadr[joints]
        self.base_place, self.base_dof = int(model.jnt_qposadr[free]), int(model.jnt_dofadr[free])
        self.is_own = model.body_rootid[model.geom_bodyid] == mjcf.base
        self.sensors = conditions.sensors
        self._set_servos(servos, conditions)
        self._set_world(conditions)
        timestep = conditions.timestep or min(model.opt.timestep, _LONGEST_TIMESTEP)
        substeps = max(1, math.ceil(1 / servos.rate / timestep - 1e-6))
        if substeps > 10_000:
            raise EnvError(f"a decision would take {substeps:,} steps of physics; give a longer timestep")
        model.opt.timestep = 1 / servos.rate / substeps
        self.delay = round(conditions.latency / model.opt.timestep)
        if conditions.latency and not self.delay:
            raise EnvError(
                f"a latency of {conditions.latency:g} s would be none, in steps of {model.opt.timestep:g} s; "
                f"also give timestep={conditions.latency:g}"
            )
        self.torques = np.zeros((substeps, model.nv))
        self.limits = np.full((2, len(joints)), [[-np.inf], [np.inf]])
        for is_limited, ranges in (
            (model.actuator_forcelimited, model.actuator_forcerange),
            (model.jnt_actfrclimited[joints], model.jnt_actfrcrange[joints]),
        ):
            self.limits = np.where(is_limited, np.clip(self.limits, *ranges.T), self.limits)
        self.place(0)

    # Neither a module nor a view of the data would survive a copy.

    @property
    def mujoco(self) -> Any:
        return import_mujoco()

    @property
    def base_qpos(self) -> Any:
        return self.data.qpos[self.base_place : self.base_place + 7]

    @property
    def base_qvel(self) -> Any:
        return self.data.qvel[self.base_dof : self.base_dof + 6]

    def _set_servos(self, servos: Servos, conditions: Conditions) -> None:
        model, kinds = self.model, self.mujoco.mjtIntegrator
        stiffness = np.multiply(servos.stiffness, conditions.stiffness_scale)
        damping = np.multiply(servos.damping, conditions.damping_scale)
        model.actuator_gainprm[:, 0], model.actuator_biasprm[:, 1] = stiffness, -stiffness
        if self.mjcf.damps_joints:
            model.dof_damping[self.dofs] = damping + (conditions.joint_damping or 0)
        else:
            model.actuator_biasprm[:, 2] = -damping
            if conditions.joint_damping is not None:
                model.dof_damping[self.dofs] = conditions.joint_damping
        # Integrated explicitly, a servo's damping blows up on a light link.
        is_as_written = self.mjcf.damps_joints and np.array_equal(damping, self.mjcf.body.damping or ())
        if not is_as_written and model.opt.integrator in (int(kinds.mjINT_EULER), int(kinds.mjINT_RK4)):
            model.opt.integrator = kinds.mjINT_IMPLICITFAST

    def _set_world(self, conditions: Conditions) -> None:
        model, base = self.model, self.mjcf.base
        if conditions.friction is not None:
            model.geom_friction[:, 0] = model.pair_friction[:, :2] = max(conditions.friction, _LEAST_FRICTION)
        if conditions.armature is not None:
            model.dof_armature[self.dofs] = conditions.armature
        if conditions.added_mass:
            welded = np.flatnonzero(model.body_weldid == base)
            heaviest = welded[model.body_mass[welded].argmax()]
            if (mass := model.body_mass[heaviest]) + conditions.added_mass <= 0:
                raise EnvError(f"added_mass leaves nothing of the base's {mass:g} kg; take less away")
            model.body_mass[heaviest] += conditions.added_mass
        if conditions.added_mass or conditions.armature is not None:
            self.mujoco.mj_setConst(model, self.data)

    def place(self, offsets: Array | float) -> None:
        """Stand the robot still, just above the floor, with its joints this far from the default pose."""
        model, data = self.model, self.data
        self.mujoco.mj_resetData(model, data)
        data.qpos[:] = self.mjcf.stance
        data.qpos[self.places], data.ctrl[:] = self.pose + offsets, self.pose
        self.pending = deque([self.pose] * self.delay)
        with mujoco_warnings():
            low = next((z for z in self.base_qpos[2] + _DROPS if len(self._touching(z))), None)
            if low is None:
                raise EnvError(
                    'the robot has no feet, or no floor lies under them; add a <geom type="plane">, or give '
                    "the feet spheres, capsules or boxes whose contype or conaffinity matches the floor's"
                )
            high = low + _DROP
            for _ in range(10):
                middle = (low + high) / 2
                low, high = (middle, high) if len(self._touching(middle)) else (low, middle)
            self.feet = np.union1d(self._touching(low), self._touching(low - _FOOT_HEIGHT))
            self.base_qpos[2] = high + _CLEARANCE
            self.mujoco.mj_forward(model, data)
        self.standing_height = self._height()

    def _touching(self, height: float) -> Array:
        """The robot's geoms that reach into anything else, with its base at a height."""
        self.base_qpos[2] = height
        self.mujoco.mj_kinematics(self.model, self.data)
        self.mujoco.mj_collision(self.model, self.data)
        if not self.data.ncon:
            return np.empty(0, int)
        pairs = self.data.contact.geom[self.data.contact.dist < 0]
        pairs = pairs[self.is_own[pairs].sum(axis=1) == 1]
        return np.unique(pairs[self.is_own[pairs]])

    def _height(self) -> float:
        return float(self.base_qpos[2] - self.data.geom_xpos[self.feet, 2].min())

    def has_fallen(self) -> bool:
        """Whether the base leans by over a radian, or has sunk towards its feet."""
        _, x, y, _ = self.base_qpos[3:]
        has_sunk = self.standing_height > 0 and self._height() < _FALLEN_HEIGHT * self.standing_height
        return bool(1 - 2 * (x * x + y * y) < _FALLEN_TILT or has_sunk)

    def place_on_floor(self) -> tuple[float, float, float]:
        """The base's x and y, and its heading."""
        forward, sideways, _, w, x, y, z = self.base_qpos.tolist()
        return forward, sideways, math.atan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z))

    def push(self, speed: float, direction: float) -> None:
        self.base_qvel[:2] += speed * math.cos(direction), speed * math.sin(direction)

    def advance(self, targets: Array) -> tuple[float, bool, bool]:
        """One control period. Returns the peak torque, whether any met its limit, and whether all held.

        MuJoCo answers a simulation that diverges by starting it again, which must not pass for standing.
        """
        model, data, step, pending = self.model, self.data, self.mujoco.mj_step, self.pending
        ctrl, applied, began, targets = data.ctrl, data.qfrc_actuator, data.time, targets.copy()
        with mujoco_warnings() as said:
            for row in self.torques:
                pending.append(targets)
                ctrl[:] = pending.popleft()
                step(model, data)
                row[:] = applied
            if self.sensors:
                self.mujoco.mj_forward(model, data)
        torques, (low, high) = self.torques[:, self.dofs], self.limits * _AT_LIMIT
        is_limited = bool(((torques <= low) | (torques >= high)).any())
        is_sound = data.time > began and not any("unstable" in text for text in said)
        return float(np.abs(torques).max()), is_limited, is_sound

    def readings(self) -> dict[str, Array]:
        """What the sensors give. Velocities are in the base's frame."""
        data, turn = self.data, np.empty(9)
        self.mujoco.mju_quat2Mat(turn, self.base_qpos[3:])
        return {name: data.sensor(name).data for name in self.sensors} | {
            "orientation": self.base_qpos[3:],
            "angular_velocity": self.base_qvel[3:],
            "linear_velocity": (turn.reshape(3, 3) * self.base_qvel[:3, None]).sum(axis=0),
            "joint_positions": data.qpos[self.places],
            "joint_velocities": data.qvel[self.dofs],
        }
