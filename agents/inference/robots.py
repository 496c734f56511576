"""A robot's terms and targets, which stand between the env's spaces and those that the network is given."""

import math

import numpy as np
from gymnasium import spaces

from policyrunner.agents.contract import SPACES, Contract, Joints, Reason
from policyrunner.agents.contract.draft import Draft
from policyrunner.agents.contract.settings import own_contract
from policyrunner.agents.inference.robot_terms import settle_terms
from policyrunner.agents.robots.declarations import compact
from policyrunner.agents.robots.description import Body, RobotFacts, by_joint, robot_spaces, servos_of
from policyrunner.agents.robots.draft import RobotDraft
from policyrunner.agents.robots.settling import FILL_IN, rest_by_default, settle_servos
from policyrunner.agents.robots.terms import terms_of
from policyrunner.agents.spaces import Space, brief, has_bounds, leaves
from policyrunner.policies.policy import Policy


def settle_robot(
    policy: Policy, by_user: Contract, facts: RobotFacts | None, observed: Space | None, acted: Space | None
) -> RobotDraft | None:
    """The sections about a robot, with the env's spaces; None if there is no robot."""
    own = own_contract(policy)
    stated = own.overridden(by_user)
    if facts is None and stated.robot.terms is None:
        return None
    if facts is None:
        joints = stated.joints.env or stated.joints.model or ()
        facts = RobotFacts(body=Body(name="the env", joints=joints))
    draft = settle_servos(policy, by_user, facts)
    if not facts.body.sha256:  # it is no MJCF's, but the env's own, or there is none
        del draft.contract.reasons["joints.env"]
        if stated.joints.env is None:
            why = "the env names no joints, so they are in the network's order; otherwise set joints.env"
            draft.contract.reasons["joints.env"] = Reason("assumed", why)
    contract, usual = draft.contract, robot_spaces(facts.body)
    for key, given, plain in zip(SPACES, (observed, acted), usual, strict=True):
        setattr(contract, key, next(s for s in (given, getattr(by_user, key), plain) if s is not None))
        contract.reasons[key] = Reason("known", "it is the robot's")
    if not facts.body.joints:
        draft.problems = {
            "robot": "robot.terms needs a robot; give its MJCF file with --env (env= in Python)"
        }
        draft.is_refused = True
    if draft.is_refused:
        return draft
    _compare_servos(draft, own)
    if contract.robot.terms is None and _reads_sensors(policy, stated, contract):
        rest_by_default(draft)
        return draft
    if contract.robot.default_pose is None:
        draft.ask(
            "robot.default_pose", "the joints' positions at an action of 0: one number, or one for each"
        )
    _settle_action(draft, policy, own)
    settle_terms(draft, policy, stated)
    return draft


def finish(robot: RobotDraft, draft: Draft) -> None:
    """Join the two. What was inferred for the network's own spaces stays as it is."""
    ours, contract = robot.contract, draft.contract
    has_network_spaces = ours.robot.terms is not None or bool(robot.problems)
    contract.robot, contract.terms = ours.robot, terms_of(ours)
    reasons = {key: why for key, why in ours.reasons.items() if key.startswith(("robot", "terms"))}
    if has_network_spaces:
        contract.observation_space, contract.action_space = ours.observation_space, ours.action_space
        for fed in contract.inputs.values():
            fed.joints_at = None
        reasons = ours.reasons
    if has_network_spaces or contract.joints.env is None:
        contract.joints = ours.joints
    dropped = tuple(f"terms.{name}." for name in ours.terms.keys() - contract.terms.keys())
    contract.reasons = {
        k: why for k, why in (contract.reasons | reasons).items() if not k.startswith(dropped)
    }
    if missing := [
        key for key in robot.problems if ours.reasons.get(key, Reason("known", "")).level == "ambiguous"
    ]:
        robot.problems[missing[-1]] += f"; {FILL_IN}"
    draft.problems = robot.problems | draft.problems
    draft.warnings += robot.warnings
    draft.offers += robot.offers


def for_network(by_user: Contract) -> Contract:
    """A user's settings, less those about the env's side."""
    return Contract(
        inputs=by_user.inputs,
        action=by_user.action,
        mask=by_user.mask,
        network=by_user.network,
        joints=Joints(),
    )


def _compare_servos(draft: RobotDraft, own: Contract) -> None:
    """An env that was made without the policy has the MJCF's servos, or those that it was given."""
    running, wanted, rate = draft.facts.servos, servos_of(draft.contract), draft.contract.robot.rate
    if running and wanted:
        names = [
            n
            for n in ("rate", "stiffness", "damping")
            if not np.allclose(getattr(running, n), getattr(wanted, n))
        ]
        if names:
            remedy = "make it with pr.make_robot(MJCF, policy), or give the MJCF's path as the env"
            draft.refuse("robot", f"the env does not have the policy's {' and '.join(names)}; {remedy}")
    if own.robot.terms is None and own.robot.rate not in (None, rate):
        draft.warnings.append(f"it was packed for {own.robot.rate:g} Hz, and runs at {rate:g}")


def _reads_sensors(policy: Policy, stated: Contract, contract: Contract) -> bool:
    """Whether the model was made for the env's own observation, as a packed controller is."""
    assert contract.observation_space is not None
    entries = leaves(contract.observation_space)
    is_declared = isinstance(own_contract(policy).observation_space, spaces.Dict)
    is_bound = any(fed.keys for fed in stated.inputs.values())
    is_named = any(spec.name.rpartition(".")[2] in entries.keys() - {"command"} for spec in policy.inputs)
    return is_declared or is_bound or is_named or "joint_positions" not in entries


def _settle_action(draft: RobotDraft, policy: Policy, own: Contract) -> None:
    contract, body = draft.contract, draft.facts.body
    count = len(draft.get("joints.model"))
    if not isinstance(space := contract.action_space, spaces.Box) or space.shape != (len(body.joints),):
        assert space is not None
        draft.refuse(
            "action",
            f"the env takes {brief(space)}, not a target for each joint; leave its actions as they are",
        )
    sizes = sorted(
        {math.prod(spec.at(1)) for spec in policy.outputs if spec.is_sized and not _is_state(spec.name, own)}
    )
    if sizes and not {count, 2 * count} & set(sizes):
        draft.refuse(
            "joints.model",
            f"the model gives {' or '.join(map(str, sizes))} numbers, for {count} joints; use the MJCF that "
            "it was trained for, or name the joints that it drives, in its order, with joints.model",
        )
    if isinstance(trained := own.action_space, spaces.Box) and has_bounds(trained):
        ends = compact(trained.low.ravel().tolist()), compact(trained.high.ravel().tolist())
        draft.set("robot.action_clip", ends, "those are the bounds of the file's action space")
    if contract.robot.action_scale is None:
        draft.ask(
            "robot.action_scale", "the factor from the network's action to a joint's offset, such as 0.25"
        )
    robot, gains = contract.robot, by_joint(contract, "stiffness")
    ranges = body.target_ranges if tuple(map(gains.get, body.joints)) == body.stiffness else None
    if draft.set("robot.target_clip", ranges, "the MJCF's servos clip their targets"):
        draft.mark_mjcf_order("target_clip")
    for name in ("action_clip", "action_scale", "action_offset", "target_clip"):
        wanted = len(body.joints) if name in (robot.mjcf_order or ()) else count
        draft.has_size(f"robot.{name}", wanted, f"{wanted} joints")


def _is_state(name: str, stated: Contract) -> bool:
    return any(fed.role == "memory" and name in (key, fed.output) for key, fed in stated.inputs.items())
