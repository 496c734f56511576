"""Settling a robot's settings from all that declare some. It needs no graph, so an env can be made first."""

import statistics
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from msgspec import structs

from policyrunner.agents.contract import Contract, Joints, Level, Reason
from policyrunner.agents.contract.draft import BY_FILE, BY_USER
from policyrunner.agents.contract.robot import SERVO_LISTS
from policyrunner.agents.contract.settings import own_contract
from policyrunner.agents.robots.declarations import Declaration
from policyrunner.agents.robots.description import USUAL_RATE, RobotFacts, by_joint
from policyrunner.agents.robots.draft import RobotDraft
from policyrunner.agents.robots.files import from_yaml, settings_beside
from policyrunner.agents.robots.metadata import from_metadata
from policyrunner.agents.robots.terms import our_name
from policyrunner.policies.policy import Policy
from policyrunner.tensors.errors import did_you_mean

FILL_IN = "`check --write-contract FILE` writes a file to fill in, which --env-kwarg settings=FILE reads"

_ALIKE = {"rtol": 0.05, "atol": 0.02}  # exporters round to three digits, and people further
_HELD = 10  # a policy learnt with its other joints welded, and falls over a waist as soft as its legs
_GAINS = {
    "stiffness": "the servos' proportional gains, in N m/rad: one number, or one for each joint",
    "damping": "the servos' derivative gains, in N m s/rad: one number, or one for each joint",
}


def _is_controller(policy: Policy | None) -> bool:
    """Whether a model was packed for a robot. A file of settings is about the network inside it."""
    own = own_contract(policy) if policy else Contract()
    return isinstance(own.observation_space, spaces.Dict) and bool(own.robot.rate) and not own.robot.terms


def with_settings(policy: Policy | None, facts: RobotFacts | None, by_user: Contract) -> Contract:
    """A user's settings over those of the TOML that an env was given."""
    data = facts and facts.settings and not _is_controller(policy) and facts.settings.data
    return _in_our_names(data).overridden(_in_our_names(by_user)) if isinstance(data, Contract) else by_user


def settle_servos(policy: Policy | None, by_user: Contract, facts: RobotFacts) -> RobotDraft:
    """All that is declared, with the joints, the gains, the default pose and the rate made whole."""
    draft, body = RobotDraft(facts), facts.body
    own = own_contract(policy) if policy else Contract()
    draft.set("joints.env", body.joints, "they are the MJCF's")
    _take(draft, facts.given, "the env was given it")
    _take(draft, by_user, BY_USER)
    if _is_controller(policy) and facts.settings:
        draft.warnings.append(
            f"it is a packed controller with its own settings, so {facts.settings.path} is not used"
        )
        facts = replace(facts, settings=None)
    first, *others = _declarations(policy if own.robot.rate is None else None, facts)
    _take_declared(draft, first)
    _take(draft, own, BY_FILE)
    for declaration in others:
        _take_declared(draft, declaration)
    if not draft.is_refused:
        _settle_joints(draft)
        _settle_gains(draft)
        _settle_pose(draft)
        draft.assume("robot.rate", USUAL_RATE, "nothing declares the control rate, so it is the usual 50 Hz")
        if (rate := draft.get("robot.rate")) < 1:
            draft.refuse("robot.rate", f"{draft.origin('robot.rate')} is {rate:g}; give it in Hz, such as 50")
        ranges = draft.contract.robot.command_ranges
        if ranges is not None and (len(ranges) != 3 or any(low > high for low, high in ranges)):
            problem = "needs three pairs, for forward, sideways and turn, each with its lower end first"
            draft.refuse("robot.command_ranges", f"{draft.origin('robot.command_ranges')} {problem}")
    return draft


def _declarations(policy: Policy | None, facts: RobotFacts) -> Iterator[Declaration]:
    """The YAML that the user named, then the metadata, and then, in place of the first, the run's own."""
    metadata = from_metadata(policy.metadata if policy else {}, facts.body)
    named = metadata.settings["joints.model"] or ()
    given = facts.settings if facts.settings and not isinstance(facts.settings.data, Contract) else None
    yield from_yaml(given, facts.body, named) if given else Declaration("")
    yield metadata
    if policy and not given:
        beside = facts.beside[policy.sha256] if policy.sha256 in facts.beside else settings_beside(policy)
        yield from_yaml(beside, facts.body, named) if beside else Declaration("")


def _in_our_names(contract: Contract) -> Contract:
    terms = contract.robot.terms and tuple(map(our_name, contract.robot.terms))
    renamed = structs.replace(contract, robot=structs.replace(contract.robot, terms=terms), terms={})
    for name, term in contract.terms.items():
        renamed = renamed.overridden(Contract(terms={our_name(name): term}))
    return renamed


def _settings(contract: Contract) -> dict[str, Any]:
    ours = Contract(joints=Joints(model=contract.joints.model), robot=contract.robot, terms=contract.terms)
    return {key: value for key, value in _in_our_names(ours).settings().items() if key != "robot.mjcf_order"}


def _in_order(contract: Contract, joints: tuple[str, ...]) -> Contract:
    """A contract that was written for another MJCF of the robot has its `mjcf_order` lists in that one's."""
    if sorted(written := contract.joints.env or ()) != sorted(joints):
        return contract

    def moved(value: Any) -> Any:
        is_list = isinstance(value, tuple) and len(value) == len(joints)
        return tuple(value[written.index(joint)] for joint in joints) if is_list else value

    lists = {name: getattr(contract.robot, name) for name in contract.robot.mjcf_order or ()}
    changes = {
        name: value and tuple(map(moved, value)) if name == "target_clip" else moved(value)
        for name, value in lists.items()
    }
    return structs.replace(contract, robot=structs.replace(contract.robot, **changes))


def _take(draft: RobotDraft, contract: Contract, why: str, doubts: Mapping[str, Any] | None = None) -> None:
    """Take what is still open. A list keeps the order of the source that gave it."""
    for key, value in _settings(_in_order(contract, draft.facts.body.joints)).items():
        if key == "robot.default_pose" and draft.contract.robot.keyframe and not contract.robot.keyframe:
            continue
        taken = (
            draft.assume(key, value, *doubts[key]) if doubts and key in doubts else draft.set(key, value, why)
        )
        if taken and (name := key.removeprefix("robot.")) in (contract.robot.mjcf_order or ()):
            draft.mark_mjcf_order(name)
    for name in contract.robot.mjcf_order or () if why == BY_USER else ():
        draft.mark_mjcf_order(name)
        draft.contract.reasons["robot.mjcf_order"] = Reason("known", why)


def _take_declared(draft: RobotDraft, declaration: Declaration) -> None:
    contract = declaration.contract()
    draft.warnings += declaration.warnings
    for problem in declaration.problems[:1] if not draft.is_refused else ():
        draft.refuse("robot", problem)
        draft.is_refused = True
    for key, value in _settings(contract).items():
        by_metadata = draft.contract.reasons.get(key) == Reason("known", BY_FILE)
        if by_metadata and key not in declaration.doubts and not _agree(draft.get(key), value):
            draft.warnings.append(
                f"the file's metadata and {declaration.source} differ in {key}, and the metadata is used; "
                f"for the other, --env-kwarg settings={declaration.source}"
            )
    _take(draft, contract, f"{declaration.source} says so", declaration.doubts)


def _agree(one: Any, other: Any) -> bool:
    try:
        return bool(one == other or np.allclose(one, other, **_ALIKE))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # names, or lists of two lengths
        return False


def _settle_joints(draft: RobotDraft) -> None:
    body = draft.facts.body
    if body.tree == body.joints and draft.contract.reasons.get("robot.terms") == Reason("known", BY_FILE):
        draft.assume("joints.model", body.joints, "the metadata names no joints, so they are the MJCF's")
    elif body.tree == body.joints:
        draft.set("joints.model", body.joints, "settings that name no joints are in the MJCF's order")
    else:
        why = "the MJCF's actuators are not in the order of its bodies, and the network follows the actuators"
        draft.assume("joints.model", body.joints, why, {"the network follows the bodies": body.tree})
    draft.has_joints("joints.model", body.joints, f"the list of servos in {body.name}")
    for name in SERVO_LISTS:
        is_whole = name in (draft.contract.robot.mjcf_order or ())
        count = len(body.joints if is_whole else draft.get("joints.model"))
        draft.has_size(f"robot.{name}", count, f"{count} joints")


def _fill(draft: RobotDraft, name: str, values: tuple[float, ...], why: str, level: Level = "known") -> None:
    """Give a list whatever joints it lacks, from one in the MJCF's order."""
    key, joints, known = f"robot.{name}", draft.facts.body.joints, by_joint(draft.contract, name)
    if known.keys() >= set(joints) or key in draft.problems or "joints.model" in draft.problems:
        return
    if known:
        lacking = len(joints) - len(known)
        why = f"{draft.contract.reasons[key].text}; for the {lacking} joints that are not driven, {why}"
        why += f"; to choose, give all {len(joints)}, and name it in robot.mjcf_order" * (level == "assumed")
    whole = tuple(known.get(joint, value) for joint, value in zip(joints, values, strict=True))
    setattr(draft.contract.robot, name, whole)
    draft.contract.reasons[key] = Reason(level, why)
    draft.mark_mjcf_order(name)


def _settle_gains(draft: RobotDraft) -> None:
    body = draft.facts.body
    for name, what in _GAINS.items():
        key, known = f"robot.{name}", by_joint(draft.contract, name)
        if (own := getattr(body, name)) is not None:
            _fill(draft, name, own, "the gains are those of the MJCF's servos")
        elif known:
            firm = _HELD * statistics.median(known.values())
            held = tuple(0.0 if joint in body.sprung else firm for joint in body.joints)
            why = f"it is {_HELD} times the others' median, or 0 where there is a spring"
            _fill(
                draft, name, held, f"{why}, which stands for a weld and is too stiff for hardware", "assumed"
            )
        elif draft.get(key) is None:
            draft.ask(key, what)
        if min(known.values(), default=0) < 0:
            draft.refuse(key, f"{draft.origin(key)} has a number below 0; correct it")


def _settle_pose(draft: RobotDraft) -> None:
    body, robot = draft.facts.body, draft.contract.robot
    keys = list(body.keyframes)
    if robot.keyframe is not None and robot.keyframe not in keys:
        hint = did_you_mean(robot.keyframe, keys)
        draft.refuse("robot.keyframe", f"robot.keyframe: {body.name} has no such upright keyframe; {hint}")
        return
    _warn_of_idle_keyframe(draft)
    usual = "home" if "home" in keys else next(iter(keys), None)
    if robot.default_pose is None and len(keys) == 1:
        draft.set("robot.keyframe", usual, "it is the MJCF's only upright keyframe")
    elif robot.default_pose is None and keys:
        others = {f"the default pose is {key!r}": key for key in keys if key != usual}
        draft.assume("robot.keyframe", usual, f"the default pose is the MJCF's keyframe {usual!r}", others)
    if (key := robot.keyframe or usual) is not None:
        level: Level = "known" if robot.keyframe else "assumed"
        _fill(draft, "default_pose", body.keyframes[key], f"the pose is the MJCF's keyframe {key!r}", level)
    elif robot.default_pose is not None:
        rest_by_default(draft, "assumed")


def _warn_of_idle_keyframe(draft: RobotDraft) -> None:
    """A written contract has both, so a change of the keyframe alone would go unnoticed."""
    body, key, pose = (
        draft.facts.body,
        draft.contract.robot.keyframe,
        by_joint(draft.contract, "default_pose"),
    )
    is_whole = pose.keys() >= set(body.joints)
    if key and is_whole and not _agree([pose[joint] for joint in body.joints], body.keyframes[key]):
        draft.warnings.append(
            f"{draft.origin('robot.default_pose')} is used, not the keyframe {key!r}; leave one of them out"
        )


def rest_by_default(draft: RobotDraft, level: Level = "known") -> None:
    """The pose in which a file is written will do for an env to start in, but is seldom a network's."""
    if (rest := draft.facts.body.rest) is not None:
        _fill(draft, "default_pose", rest, "the pose is that in which the MJCF is written", level)
