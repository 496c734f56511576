"""A legged robot in MuJoCo, as a gymnasium env: sensors out, joint targets in. It knows no policy."""

import math
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from policyrunner.agents.robots.description import RobotFacts, Servos, robot_spaces
from policyrunner.agents.robots.mjcf import Mjcf
from policyrunner.envs.errors import EnvError
from policyrunner.envs.robots.arguments import Conditions, read_command
from policyrunner.envs.robots.camera import Camera
from policyrunner.envs.robots.simulation import Simulation
from policyrunner.tensors import Array

SUMMARY = ("forward_speed", "tracking_error", "turn_error", "peak_torque", "torque_limit_share")

_TOLERANCE = 0.25  # the squared error of a velocity at which its reward has dropped to 1/e


class RobotEnv(gym.Env[Any, Array]):
    """A robot that is to follow a velocity command and stay up. `make_robot` makes one.

    Attributes:
        model, data: MuJoCo's, which belong to this env alone.
        command: Forward and sideways in m/s, and the turn in rad/s. It can be changed between steps.
    """

    metadata = {"render_modes": ["human", "rgb_array"]}  # noqa: RUF012

    def __init__(
        self, mjcf: Mjcf, servos: Servos, conditions: Conditions, render_mode: str | None = None
    ) -> None:
        self.robot_facts = RobotFacts(body=mjcf.body, servos=servos)
        self.joint_names, self.render_mode = list(servos.joints), render_mode
        self.metadata = {
            **self.metadata,
            "render_fps": servos.rate,
            "joint_names": self.joint_names,
            "info_keys": SUMMARY,
        }
        self.observation_space, self.action_space = robot_spaces(mjcf.body, conditions.sensors)
        self._mjcf, self._conditions, self._rate = mjcf, conditions, servos.rate
        self._simulation = Simulation(mjcf, servos, conditions)
        self.model, self.data = self._simulation.model, self._simulation.data
        self.command = np.zeros(3)
        self._last_step, self._push_steps = conditions.steps(servos.rate), conditions.push_steps(servos.rate)
        self._camera: Camera | None = None
        self._steps: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_camera": None}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Array], dict[str, Any]]:
        """Stand in the default pose, with a little noise. `options` may hold this episode's `command`."""
        super().reset(seed=seed)
        conditions, rng = self._conditions, self.np_random
        # All is drawn whatever is used, so that a seed means the same start under any conditions.
        noise, drawn = (
            rng.uniform(-1, 1, len(self.joint_names)),
            rng.uniform(*np.transpose(conditions.command_ranges)),
        )
        chosen = (options or {}).get("command", conditions.command)
        self.command = drawn if chosen is None else np.array(read_command(chosen))
        self._simulation.place(conditions.noise * noise)
        self._steps, self._sums, self._peak = 0, np.zeros(4), 0.0
        return self._observation(), {}

    def step(
        self, action: Array | Sequence[float]
    ) -> tuple[dict[str, Array], float, bool, bool, dict[str, Any]]:
        """Hold the joints' targets for one control period. `info` sums up the episode so far."""
        simulation, targets = self._simulation, np.asarray(action, np.float64)
        if self._steps is None:
            raise EnvError("the robot has not been placed; call reset before step")
        if targets.shape != (len(self.joint_names),) or not np.isfinite(targets).all():
            raise EnvError(
                f"expected a finite target for each of {len(self.joint_names)} joints, got {action!r}"
            )
        if self._conditions.push and self._steps and self._steps % self._push_steps == 0:
            simulation.push(self._conditions.push, self.np_random.uniform(0, 2 * math.pi))
        x, y, heading = simulation.place_on_floor()
        peak, is_limited, is_sound = simulation.advance(targets)
        x_now, y_now, heading_now = simulation.place_on_floor() if is_sound else (x, y, heading)
        turn = math.remainder(heading_now - heading, 2 * math.pi)
        cos, sin = math.cos(heading + turn / 2), math.sin(heading + turn / 2)
        forward = ((x_now - x) * cos + (y_now - y) * sin) * self._rate
        sideways = ((y_now - y) * cos - (x_now - x) * sin) * self._rate
        error = math.hypot(forward - self.command[0], sideways - self.command[1])
        turn_error = abs(turn * self._rate - self.command[2])
        self._steps += 1
        self._sums += forward, error, turn_error, is_limited
        self._peak = max(self._peak, peak)
        fell = not is_sound or simulation.has_fallen()
        following = (2 * math.exp(-(error**2) / _TOLERANCE) + math.exp(-(turn_error**2) / _TOLERANCE)) / 3
        *means, limited = (self._sums / self._steps).tolist()
        info: dict[str, Any] = dict(zip(SUMMARY, (*means, self._peak, limited), strict=True))
        info |= {"is_success": not fell} | ({} if is_sound else {"diverged": True})
        is_over = not fell and self._steps >= self._last_step
        return self._observation(), 0.0 if fell else following / self._rate, fell, is_over, info

    def render(self) -> Any:
        """A picture from a camera that follows the robot."""
        if self.render_mode is None:
            return None
        self._camera = self._camera or Camera(self._mjcf)
        return self._camera.picture(self.data.qpos)

    def close(self) -> None:
        if self._camera:
            self._camera.close()
            self._camera = None

    def _observation(self) -> dict[str, Array]:
        readings = self._simulation.readings() | {"command": self.command}
        return {name: readings[name].astype(np.float32) for name in self.observation_space.spaces}  # type: ignore[attr-defined]
