"""The parts of a contract that lie between a robot's sensors and a network, and from there to its servos."""

from typing import Literal, TypeAlias

from msgspec import Struct

from policyrunner.agents.contract.numbers import Bound, Number, Positive, Size

JointList: TypeAlias = Literal["stiffness", "damping", "default_pose", "target_clip"]
SERVO_LISTS: tuple[JointList, ...] = ("stiffness", "damping", "default_pose")


class Robot(Struct, kw_only=True, omit_defaults=True, repr_omit_defaults=True):
    """How a network drives a robot.

    The network sees the `terms`, joined. Its action is clipped to `action_clip`, and the joints' targets are
    `action_offset` (or else `default_pose`) plus `action_scale` times that, within `target_clip`. Without
    `terms`, the model reads the sensors and gives targets by itself, as a packed one does.

    A list has a number for each of `joints.model`. Those named in `mjcf_order` follow `joints.env` instead.
    """

    terms: tuple[str, ...] | None = None
    history: Size | None = None  # frames, for the terms that set none
    history_layout: Literal["term", "frame"] | None = None  # what lies together
    history_start: Literal["first_frame", "zeros"] | None = None  # what stands for the time before an episode
    newest_first: bool | None = None
    scale_first: bool | None = None  # terms are scaled and then clipped, not the reverse
    action_clip: tuple[Bound, Bound] | None = None
    action_scale: Bound | None = None
    action_offset: Bound | None = None
    target_clip: tuple[Bound, Bound] | None = None
    keyframe: str | None = None  # of the MJCF, to take the default pose from
    default_pose: Bound | None = None
    stiffness: Bound | None = None
    damping: Bound | None = None
    mjcf_order: tuple[JointList, ...] | None = None
    rate: Positive | None = None  # decisions a second
    command_ranges: tuple[tuple[Number, Number], ...] | None = None  # forward, sideways, turn


class Term(Struct, kw_only=True, omit_defaults=True, repr_omit_defaults=True):
    """One term of a robot's observation: `size` numbers, clipped, scaled, and kept for `history` frames.

    The gait phase is the sines of each of the `legs`, which are shares of a cycle, and then their cosines.
    While the command's length is below `standing`, it is `standing_value` (default 0) instead.
    """

    size: Size | None = None
    history: Size | None = None
    scale: Bound | None = None
    clip: tuple[Bound, Bound] | None = None
    sensor: str | None = None  # the entry of the env's observation to take as it is
    joints: tuple[str, ...] | None = None  # those that it reads, if they are not `joints.model`
    zeroed: tuple[str, ...] | None = None  # the joints that it reads as zero
    absolute: bool | None = None  # the default pose is not subtracted
    period: Positive | None = None  # in seconds
    legs: tuple[Number, ...] | None = None
    cosine_first: bool | None = None
    standing: Number | None = None
    standing_value: Bound | None = None
