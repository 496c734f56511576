"""The `deploy.yaml` of Unitree's tasks for Isaac Lab and mjlab."""

from collections.abc import Sequence
from typing import Any

import msgspec

from policyrunner.agents.contract.robot import SERVO_LISTS
from policyrunner.agents.errors import ContractError
from policyrunner.agents.robots.declarations import Declaration, compact
from policyrunner.agents.robots.description import Body
from policyrunner.agents.robots.terms import our_name

_AXES = ("lin_vel_x", "lin_vel_y", "ang_vel_z")


class _DeployTerm(msgspec.Struct):
    params: dict[str, Any] | None = None
    clip: tuple[float, float] | None = None
    scale: float | list[float] | None = None
    history_length: int | None = None


class _DeployAction(msgspec.Struct):
    clip: list[Any] | None = None
    scale: float | list[float] | None = None
    offset: float | list[float] | None = None
    joint_ids: Any = None


class _Deploy(msgspec.Struct):
    joint_ids_map: list[int] | None = None
    step_dt: float | None = None
    stiffness: list[float] | None = None
    damping: list[float] | None = None
    default_joint_pos: list[float] | None = None
    commands: dict[str, Any] | None = None
    actions: dict[str, _DeployAction] | None = None
    observations: dict[str, Any] | None = None


def read_deploy(found: Declaration, data: Any, body: Body, named: Sequence[str]) -> None:
    """Add what a file says to `found`. One of another shape raises msgspec's error."""
    config, settings = msgspec.convert(data, _Deploy, strict=False), found.settings
    found.refuse_tracking([*(config.commands or ()), *(config.observations or ())])
    if config.step_dt:
        settings["robot.rate"] = round(1 / config.step_dt, 6)
    for command in (config.commands or {}).values():
        ranges = command.get("ranges") if isinstance(command, dict) else None
        if isinstance(ranges, dict) and any(ranges.get(axis) for axis in _AXES):
            settings["robot.command_ranges"] = [ranges.get(axis) or (0, 0) for axis in _AXES]
    if (joints := _read_joints(found, config, body, named)) is None:
        return
    driven = _read_action(found, config, joints, body)
    _read_observations(found, config.observations or {}, joints, driven)


def _read_joints(found: Declaration, config: _Deploy, body: Body, named: Sequence[str]) -> list[str] | None:
    """The policy's joints, as the map or the model names them."""
    places, count = config.joint_ids_map or list(range(len(named or body.joints))), len(body.joints)
    gains = {"stiffness": config.stiffness, "damping": config.damping}
    if config.stiffness and not any(config.stiffness):  # the gains lay in a model of the actuators
        gains = {}
    is_named = len(named) == len(places)
    # The map counts the motors of the hardware, some of which a robot may lack.
    ranks = [sorted(places).index(place) for place in places] if len(places) == count else places
    if len(set(places)) < len(places) or min(places) < 0 or (max(ranks) >= count and not is_named):
        found.problems.append(
            f"{found.source}: joint_ids_map must name each joint once, from 0 to {count - 1} for "
            f"{body.name}; correct it, or use the MJCF that the policy was trained for"
        )
        return None
    joints = list(named) if is_named else [body.joints[rank] for rank in ranks]
    if config.joint_ids_map and not is_named:
        _take_mapped(found, tuple(joints), body)
    # It has gains of 0 for the motors that the robot lacked in training.
    has_all = any(gain for place, gain in enumerate(config.stiffness or ()) if place not in places)
    for name, values in gains.items():
        if values is not None and len(values) == count and not is_named and (has_all or len(places) == count):
            found.settings.setdefault("robot.mjcf_order", []).append(name)
        elif values is not None and len(values) == len(places):
            values = [values[sorted(places).index(place)] for place in places]
        elif values is not None and len(values) > max(places):
            values = [values[place] for place in places]
        found.settings[f"robot.{name}"] = values
    found.settings["robot.default_pose"] = config.default_joint_pos
    return joints


def _take_mapped(found: Declaration, joints: tuple[str, ...], body: Body) -> None:
    """The map counts the hardware's motors, and an MJCF from elsewhere may have the legs in another order."""
    usual = [tuple(name for name in order if name in joints) for order in body.orders.values()]
    found.settings["joints.model"] = joints
    if joints not in usual:
        depths = [body.depths.get(name, 0) for name in joints]
        words = "of Isaac Lab" if depths == sorted(depths) else "of the bodies"
        likelier = tuple(name for name in body.orders[words] if name in joints)
        why = f"joint_ids_map in {found.source} counts in the MJCF's order, though no trainer's order results"
        found.assume("joints.model", joints, why, {f"the joint order is that {words}": likelier})


def _chosen(joints: list[str], ids: Any, found: Declaration) -> list[str]:
    """The joints that `joint_ids` picks. Anything but a list, such as a slice, stands for all."""
    places = msgspec.convert(ids, list[int]) if isinstance(ids, list) and ids else range(len(joints))
    if not all(0 <= place < len(joints) for place in places):
        raise ContractError(f"{found.source}: joint_ids must lie from 0 to {len(joints) - 1}; correct them")
    return [joints[place] for place in places]


def _read_action(found: Declaration, config: _Deploy, joints: list[str], body: Body) -> list[str]:
    """Returns the joints that are driven."""
    actions, settings = config.actions or {}, found.settings
    if len(actions) > 1 or any("vel" in name.lower() or "effort" in name.lower() for name in actions):
        found.problems.append(
            f"{found.source} has the actions {', '.join(map(repr, actions))}, but only one set of position "
            "targets is supported; drive it with pr.Agent in an env of your own"
        )
    action = next(iter(actions.values()), _DeployAction())
    settings["robot.action_scale"] = compact(action.scale)
    driven, pose = _chosen(joints, action.joint_ids, found), config.default_joint_pos or []
    if action.offset == 0 and any(pose) and len(pose) == len(joints):
        why = f"{found.source} has a bare offset of 0, which its exporter also writes for the default pose"
        offset = [pose[joints.index(joint)] for joint in driven]
        found.assume("robot.action_offset", offset, why, {"the offset is 0": 0})
    elif action.offset != pose:
        settings["robot.action_offset"] = compact(action.offset)
    if action.clip:
        is_one = not isinstance(action.clip[0], list | tuple)
        pairs = msgspec.convert([action.clip] if is_one else action.clip, list[tuple[float, float]])
        settings["robot.target_clip"] = [compact(ends) for ends in zip(*pairs, strict=True)]
    if driven != joints:
        settings["joints.model"] = driven
        found.doubts.pop("joints.model", None)  # its other reading is of all joints
        _relist(found, joints, body)
    return driven


def _relist(found: Declaration, joints: list[str], body: Body) -> None:
    """Put the lists that cover more than the driven joints into the MJCF's order."""
    for name in SERVO_LISTS:
        values, moved = found.settings.get(f"robot.{name}"), found.settings.setdefault("robot.mjcf_order", [])
        if values and name not in moved and len(values) == len(joints) and set(joints) >= set(body.joints):
            found.settings[f"robot.{name}"] = [values[joints.index(joint)] for joint in body.joints]
            moved.append(name)


def _read_observations(
    found: Declaration, terms: dict[str, Any], joints: list[str], driven: list[str]
) -> None:
    settings = found.settings
    groups = [name for name, term in terms.items() if isinstance(term, dict) and _is_group(term)]
    if len(groups) > 1:
        found.problems.append(
            f"{found.source} has the groups of observations {', '.join(map(repr, groups))}, but terms can "
            "feed only one input; export the policy with one"
        )
    terms = terms | terms[groups[0]] if groups else dict(terms)
    by_frame, scale_first = terms.pop("use_gym_history", None), terms.pop("scale_first", None)
    listed = msgspec.convert(
        {k: v or {} for k, v in terms.items() if k not in groups}, dict[str, _DeployTerm]
    )
    found.refuse_tracking(list(listed) if groups else [])
    settings |= {"robot.terms": list(listed) or None, "robot.scale_first": scale_first or None}
    lengths = {term.history_length or 1 for term in listed.values()}
    if max(lengths, default=1) > 1:
        settings["robot.history_layout"] = "frame" if by_frame else "term"
    if len(lengths) == 1:
        settings["robot.history"] = max(lengths)
    for spelling, term in listed.items():
        name, params = our_name(spelling), term.params or {}
        key = f"terms.{name}"
        settings[f"{key}.scale"] = compact(term.scale)
        settings[f"{key}.clip"] = term.clip and [compact(end) for end in term.clip]
        settings[f"{key}.history"] = (term.history_length or 1) if len(lengths) > 1 else None
        if name in ("joint_pos", "joint_vel"):
            asset = params.get("asset_cfg")
            read = _chosen(joints, asset.get("joint_ids") if isinstance(asset, dict) else None, found)
            settings[f"{key}.joints"] = read if read != driven else None
        if name == "phase":
            settings |= {f"{key}.period": params.get("period"), f"{key}.legs": [0.0]}
            why = f"{found.source} does not say if the phase stops while the robot stands, so it runs on"
            found.assume(f"{key}.standing", 0, why, {"it is zero then, as in Unitree's mjlab tasks": 0.1})
        if spelling == "joint_pos":
            why = f"{found.source} has joint_pos, not joint_pos_rel; the default pose is still subtracted"
            found.assume(f"{key}.absolute", False, why, {"it is not": True})


def _is_group(entry: dict[str, Any]) -> bool:
    is_term = not entry.keys().isdisjoint(_DeployTerm.__struct_fields__)
    return not is_term and any(isinstance(inner, dict) for inner in entry.values())
