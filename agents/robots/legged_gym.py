"""The YAML of legged_gym's scripts for MuJoCo and for the hardware."""

import re
from typing import Any

import msgspec

from policyrunner.agents.contract.robot import SERVO_LISTS
from policyrunner.agents.robots.declarations import Declaration, compact
from policyrunner.agents.robots.description import Body

_TELLING = re.compile("period|phase|cycle|gait|clip|hist|stack|scale")  # keys that its users add


class _LeggedGym(msgspec.Struct):
    kps: list[float]
    kds: list[float] | None = None
    default_angles: list[float] | None = None
    simulation_dt: float | None = None
    control_decimation: int | None = None
    control_dt: float | None = None
    lin_vel_scale: float | None = None
    ang_vel_scale: float | None = None
    dof_pos_scale: float | None = None
    dof_vel_scale: float | None = None
    cmd_scale: float | list[float] | None = None
    action_scale: float | list[float] | None = None
    num_obs: int | None = None
    cmd_init: tuple[float, float, float] | None = None
    max_cmd: tuple[float, float, float] | None = None
    arm_waist_kps: list[float] = []
    arm_waist_kds: list[float] = []
    arm_waist_target: list[float] = []


def read_legged_gym(found: Declaration, data: Any, body: Body) -> None:
    """Add what a file says to `found`. One of another shape raises msgspec's error."""
    config = msgspec.convert(data, _LeggedGym, strict=False)
    if unread := [key for key in data if key not in config.__struct_fields__ and _TELLING.search(str(key))]:
        found.warnings.append(
            f"{found.source} has {', '.join(map(repr, unread))}, which legged_gym's own YAML lacks, so that "
            "is not read; give it with --set, such as --set terms.phase.period=0.6"
        )
    count, settings = len(config.kps), found.settings
    lists = {"stiffness": config.kps, "damping": config.kds, "default_pose": config.default_angles}
    if count > len(body.joints):
        found.problems.append(
            f"{found.source} has gains for {count} joints, but {body.name} has {len(body.joints)}; "
            "use the MJCF that the policy was trained for"
        )
        return
    settings |= {f"robot.{name}": value for name, value in lists.items()}
    if count < len(body.joints):
        _hold_the_rest(found, config, body)
        why = f"{found.source} has {count} of the {len(body.joints)} joints, so the first are driven"
        found.assume("joints.model", body.tree[:count], why)
    elif body.tree != body.joints:
        why = "the MJCF's actuators are not in the order of its bodies, and legged_gym follows the bodies"
        found.assume("joints.model", body.tree, why, {"it follows the actuators": body.joints})
    else:
        settings["robot.mjcf_order"] = list(lists)
    if period := config.control_dt or (config.simulation_dt or 0) * (config.control_decimation or 0):
        settings["robot.rate"] = round(1 / period, 6)
    if config.max_cmd:
        settings["robot.command_ranges"] = [(-abs(most), abs(most)) for most in config.max_cmd]
    elif config.cmd_init:
        settings["robot.command_ranges"] = [(value, value) for value in config.cmd_init]
    settings["robot.action_scale"] = compact(config.action_scale)
    _imply_terms(found, config, count)


def _hold_the_rest(found: Declaration, config: _LeggedGym, body: Body) -> None:
    """The file for the hardware goes on from the legs to the waist and the arms."""
    further = config.arm_waist_kps, config.arm_waist_kds, config.arm_waist_target
    for name, rest in zip(SERVO_LISTS, further, strict=True):
        if rest and len(values := [*(found.settings[f"robot.{name}"] or ()), *rest]) == len(body.joints):
            found.settings[f"robot.{name}"] = [values[body.tree.index(joint)] for joint in body.joints]
            found.settings.setdefault("robot.mjcf_order", []).append(name)


def _imply_terms(found: Declaration, config: _LeggedGym, count: int) -> None:
    """The file lists no terms. Its own script has one set of them, and its quadrupeds' two others."""
    core = ["base_ang_vel", "projected_gravity", "command", "joint_pos", "joint_vel", "last_action"]
    sets = {11 + 3 * count: [*core, "phase"], 9 + 3 * count: core, 12 + 3 * count: ["base_lin_vel", *core]}
    total = config.num_obs or 11 + 3 * count
    if (size := next((size for size in sets if total % size == 0), None)) is None:
        size = 11 + 3 * count  # the model's input will say whether it fits
    terms = found.settings["robot.terms"] = sets[size]
    if terms == core:  # its own tasks have no such set, and their users' differ
        why = f"{found.source} lists no terms, so they are its usual ones less the phase"
        found.assume("robot.terms", core, why, {"the command leads": ("command", *core[:2], *core[3:])})
    if total > size and total % size == 0:
        found.settings["robot.history"] = total // size
        why = f"{found.source} has {total // size} frames, which legged_gym's users keep frame by frame"
        found.assume("robot.history_layout", "frame", why, {"each term's history lies together": "term"})
    scales = {
        "base_lin_vel": (config.lin_vel_scale, 2.0),
        "base_ang_vel": (config.ang_vel_scale, 0.25),
        "command": (config.cmd_scale, [2.0, 2.0, 0.25]),
        "joint_pos": (config.dof_pos_scale, 1.0),
        "joint_vel": (config.dof_vel_scale, 0.05),
    }
    for name in filter(scales.__contains__, terms):
        stated, usual = scales[name]
        found.settings[f"terms.{name}.scale"] = compact(stated)
        if stated is None:
            why = f"{found.source} has no scale for {name}, so it is legged_gym's usual one"
            found.assume(f"terms.{name}.scale", usual, why)
    if "phase" in terms:
        found.settings |= {"terms.phase.period": 0.8, "terms.phase.legs": [0.0]}
