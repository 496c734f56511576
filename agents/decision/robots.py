"""From a robot's sensors to the network's observation, and from its action to the joints' targets.

It is all float32, for processors that have nothing wider, and every state starts at zero.
"""

import math
from fractions import Fraction

import numpy as np
import onnx_ir as ir

from policyrunner.agents.contract import Contract
from policyrunner.agents.contract.robot import Term
from policyrunner.agents.decision.actions import Decoded
from policyrunner.agents.decision.builder import size
from policyrunner.agents.decision.inputs import Observations
from policyrunner.agents.robots.description import by_joint
from policyrunner.agents.robots.terms import TERMS, frames, terms_of
from policyrunner.tensors import Array

_MOST_TICKS = 2**23  # twice as many are still whole numbers in float32


class Controller:
    """The nodes around a robot's network. `contract` is the whole one, with the env's spaces."""

    def __init__(self, sensors: Observations, contract: Contract) -> None:
        self.builder, self.states, self.contract = sensors.builder, sensors.states, contract
        self.sensors = sensors
        self.robot, self.terms = contract.robot, terms_of(contract)
        self.driven, self.joints = contract.joints.model or (), contract.joints.env or ()
        self.pose = by_joint(contract, "default_pose")

    def observation(self) -> ir.Value:
        """The terms with their histories."""
        frame = [self._scaled(name, term, self._term(name, term)) for name, term in self.terms.items()]
        if not self.sensors.inputs:  # a gait that senses nothing still has to be called with something
            self.sensors.leaf(next(iter(self.sensors.leaves)))
        return self._with_history(self.builder.join(frame, np.float32))

    def targets(self, decoded: Decoded) -> Decoded:
        """A target for each of the env's joints. Those that are not driven keep the default pose."""
        builder, robot, action = self.builder, self.robot, decoded.action
        if "robot.last_action" in self.states.inputs:
            self.states.follow("robot.last_action", action)
        offset = (
            [self.pose[name] for name in self.driven] if robot.action_offset is None else robot.action_offset
        )
        value = builder.affine(action, robot.action_scale or 0, offset)
        clips_last = "target_clip" in (robot.mjcf_order or ())
        if robot.target_clip is not None and not clips_last:
            value = builder.clip(value, *robot.target_clip)
        if held := [name for name in self.joints if name not in self.driven]:
            rest = builder.constant([self.pose[name] for name in held], np.float32)
            value = builder.join([value, rest], np.float32)
        value = builder.take(value, [[*self.driven, *held].index(name) for name in self.joints])
        if robot.target_clip is not None and clips_last:
            value = builder.clip(value, *robot.target_clip)
        assert self.contract.action_space is not None
        return Decoded(builder.cast(value, np.dtype(self.contract.action_space.dtype)), decoded.own)

    def _sensor(self, key: str) -> ir.Value:
        return self.builder.join([self.sensors.leaf(key)], np.float32)

    def _term(self, name: str, term: Term) -> ir.Value:
        builder = self.builder
        if term.sensor is not None:
            return self._sensor(term.sensor)
        if name == "last_action":
            return self.states.add("robot.last_action", np.float32, (len(self.driven),))
        if name == "phase":
            return self._phase(term)
        value = self._sensor(str(TERMS[name][0]))
        if name == "projected_gravity":
            return self._gravity(value)
        if name in ("joint_pos", "joint_vel"):
            joints = term.joints or self.driven
            value = builder.take(value, [self.joints.index(joint) for joint in joints])
            if name == "joint_pos" and not term.absolute:
                value = builder.affine(value, 1, [-self.pose[joint] for joint in joints])
        return value

    def _gravity(self, quaternion: ir.Value) -> ir.Value:
        """Down in the base's frame: (2wy - 2xz, -2wx - 2yz, 2xx + 2yy - 1)."""
        builder, (w, x, y, z) = self.builder, range(4)

        def products(left: list[int], right: list[int]) -> ir.Value:
            return builder.op("Mul", builder.take(quaternion, left), builder.take(quaternion, right))

        first = builder.affine(products([w, w, x], [y, x, x]), [2, -2, 2], 0)
        return builder.op(
            "Add", first, builder.affine(products([x, y, y], [z, z, y]), [-2, -2, 2], [0, 0, -1])
        )

    def _phase(self, term: Term) -> ir.Value:
        """The state counts whole ticks of a cycle, so no rounding adds up however long the robot walks."""
        builder, legs = self.builder, np.array(term.legs)
        assert self.robot.rate is not None
        assert term.period is not None
        step = (1 / (Fraction(self.robot.rate) * Fraction(term.period))).limit_denominator(_MOST_TICKS) % 1
        ticks, cycle = self.states.add("robot.phase", np.float32, ()), float(step.denominator)
        later = builder.op("Add", ticks, float(step.numerator))
        wrapped = builder.op(
            "Where", builder.op("Less", later, cycle), later, builder.op("Sub", later, cycle)
        )
        self.states.follow("robot.phase", wrapped)
        angles = builder.affine(
            builder.take(ticks, np.zeros(len(legs))), 2 * math.pi / cycle, 2 * math.pi * (legs % 1)
        )
        waves = [
            builder.op(wave, angles) for wave in (("Cos", "Sin") if term.cosine_first else ("Sin", "Cos"))
        ]
        value = builder.join(waves, np.float32)
        if not term.standing:
            return value
        command = self._sensor("command")
        squared = builder.op("ReduceSum", builder.op("Mul", command, command), keepdims=1)
        stands = builder.op("Less", squared, min(term.standing * abs(term.standing), 1e38))
        return builder.op("Where", stands, builder.numbers(term.standing_value or 0, value), value)

    def _scaled(self, name: str, term: Term, value: ir.Value) -> ir.Value:
        builder, scale = self.builder, np.array(1.0 if term.scale is None else term.scale)
        if term.zeroed:
            scale = scale * [joint not in term.zeroed for joint in term.joints or self.driven]
        if term.clip is None:
            return builder.affine(value, scale, 0)
        if self.robot.scale_first:
            return builder.clip(builder.affine(value, scale, 0), *term.clip)
        return builder.affine(builder.clip(value, *term.clip), scale, 0)

    def _with_history(self, frame: ir.Value) -> ir.Value:
        """One state holds the older frames. Tables pick the observation and the next state from both."""
        builder, older, start = self.builder, list[int](), 0
        tables: list[Array] = []  # for each term, the places of its frames, oldest first
        for term in self.terms.values():
            newest = np.arange(start, start := start + (term.size or 0))
            first = size(frame) + len(older)
            older += np.tile(newest, frames(self.contract, term) - 1).tolist()
            tables.append(
                np.concatenate([np.arange(first, size(frame) + len(older)), newest]).reshape(-1, len(newest))
            )
        if not older:
            return frame
        past = self.states.add("robot.history", np.float32, (len(older),))
        if self.robot.history_start != "zeros":
            begun = self.states.add("robot.history.begun", np.float32, ())
            self.states.follow("robot.history.begun", builder.op("Max", begun, 1.0))
            past = builder.op("Where", builder.op("Equal", begun, 0.0), builder.take(frame, older), past)
        both = builder.join([frame, past], np.float32)
        self.states.follow(
            "robot.history", builder.take(both, np.concatenate([table[1:].ravel() for table in tables]))
        )
        tables = [table[::-1] for table in tables] if self.robot.newest_first else tables
        by_frame = self.robot.history_layout == "frame"
        return builder.take(both, np.hstack(tables if by_frame else [t.ravel() for t in tables]).ravel())
