"""Files of settings: our TOML, the `deploy.yaml` of Unitree's Isaac Lab tasks, and legged_gym's YAML."""

from collections.abc import Sequence
from typing import Any

import msgspec

from policyrunner.agents.contract.robot import SERVO_LISTS
from policyrunner.agents.contract.settings import read_overrides
from policyrunner.agents.errors import ContractError
from policyrunner.agents.robots.declarations import Declaration, compact
from policyrunner.agents.robots.description import Body, SettingsFile
from policyrunner.agents.robots.terms import our_name
from policyrunner.policies.limits import Limits
from policyrunner.policies.policy import Policy
from policyrunner.policies.support.files import PathLike, as_path

_AXES = ("lin_vel_x", "lin_vel_y", "ang_vel_z")


def read_settings(path: PathLike) -> SettingsFile:
    """The file that `settings=` names."""
    if (file := as_path(path)).suffix.lower() not in (".yaml", ".yml"):
        return SettingsFile(file, read_overrides(file))
    from policyrunner.policies.support.configs import read_yaml

    data = read_yaml(file, Limits.from_environment())
    if not isinstance(data, dict) or not {"observations", "joint_ids_map", "kps"} & data.keys():
        raise ContractError(
            f"{file}: this is neither a deploy.yaml (with `observations`) nor legged_gym's (with `kps`); "
            "give one of those, or the TOML that `policyrunner check --write-contract FILE` starts"
        )
    return SettingsFile(file, data)


def settings_beside(policy: Policy) -> SettingsFile | None:
    """The `params/deploy.yaml` of a model's run: beside its folder, as for `exported/`, or else in it."""
    folders = policy.path.absolute().parents if policy.path else ()
    files = (folder / "params" / "deploy.yaml" for folder in list(folders)[:2])
    return next((read_settings(file) for file in files if file.is_file()), None)


def from_yaml(file: SettingsFile, body: Body, named: Sequence[str]) -> Declaration:
    """What a trainer's YAML says. `named` are the network's joints, if the model itself names them."""
    found = Declaration(str(file.path))
    try:
        if "kps" in file.data:  # type: ignore[operator]
            _read_legged_gym(found, msgspec.convert(file.data, _LeggedGym, strict=False), body)
        else:
            _read_deploy(found, msgspec.convert(file.data, _Deploy, strict=False), body, named)
    except msgspec.ValidationError as error:
        raise ContractError(f"{file.path}: {error}; correct it, or copy it from the run again") from None
    return found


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


def _read_legged_gym(found: Declaration, config: _LeggedGym, body: Body) -> None:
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


def _imply_terms(found: Declaration, config: _LeggedGym, count: int) -> None:
    """The file lists no terms. Its own script has one set of them, and its quadrupeds' two others."""
    core = ["base_ang_vel", "projected_gravity", "command", "joint_pos", "joint_vel", "last_action"]
    sets = {11 + 3 * count: [*core, "phase"], 9 + 3 * count: core, 12 + 3 * count: ["base_lin_vel", *core]}
    total = config.num_obs or 11 + 3 * count
    if (size := next((size for size in sets if total % size == 0), None)) is None:
        size = 11 + 3 * count  # the model's input will say whether it fits
    terms = found.settings["robot.terms"] = sets[size]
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


def _read_deploy(found: Declaration, config: _Deploy, body: Body, named: Sequence[str]) -> None:
    settings = found.settings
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
        found.settings["joints.model"] = joints
    for name, values in gains.items():
        if values is not None and len(values) == count and not is_named:
            found.settings.setdefault("robot.mjcf_order", []).append(name)
        elif values is not None and len(values) > max(places):
            values = [values[place] for place in places]
        found.settings[f"robot.{name}"] = values
    found.settings["robot.default_pose"] = config.default_joint_pos
    return joints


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
    if action.offset != config.default_joint_pos:
        settings["robot.action_offset"] = compact(action.offset)
    if action.clip:
        is_one = not isinstance(action.clip[0], list | tuple)
        pairs = msgspec.convert([action.clip] if is_one else action.clip, list[tuple[float, float]])
        settings["robot.target_clip"] = [compact(ends) for ends in zip(*pairs, strict=True)]
    if (driven := _chosen(joints, action.joint_ids, found)) != joints:
        settings["joints.model"] = driven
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
        if spelling == "joint_pos":
            why = f"{found.source} has joint_pos, not joint_pos_rel; the default pose is still subtracted"
            found.assume(f"{key}.absolute", False, why, {"it is not": True})


def _is_group(entry: dict[str, Any]) -> bool:
    is_term = not entry.keys().isdisjoint(_DeployTerm.__struct_fields__)
    return not is_term and any(isinstance(inner, dict) for inner in entry.values())
