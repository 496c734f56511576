"""The terms of a robot's observation: their sizes, the phase and the history."""

import math

from policyrunner.agents.contract import Contract, Reason
from policyrunner.agents.contract.draft import BY_FILE, setting
from policyrunner.agents.inference.names import suggests
from policyrunner.agents.robots.description import sensor_sizes
from policyrunner.agents.robots.draft import RobotDraft
from policyrunner.agents.robots.metadata import named_joints
from policyrunner.agents.robots.terms import (
    PER_JOINT,
    TERMS,
    frames,
    observed_size,
    our_name,
    scans_terrain,
    terms_of,
    tracks_motion,
)
from policyrunner.agents.spaces import leaves, size_of
from policyrunner.policies.policy import Policy
from policyrunner.tensors.errors import did_you_mean

_OF_JOINTS = ("joints", "zeroed")
_OF_PHASE = ("period", "legs", "cosine_first", "standing", "standing_value")
_MOST_FRAMES = 1000
_PERIODS = {"legged_gym": 0.8, "mjlab's Unitree tasks": 0.6}


def settle_terms(draft: RobotDraft, policy: Policy, stated: Contract) -> None:
    """Size each term, settle the phase and the history, and compare the sum with the model's input."""
    contract, size = draft.contract, _input_size(policy, stated)
    if not (names := contract.robot.terms):
        takes = f"{size} numbers" if size else "input"
        draft.ask(
            "robot.terms", f"the terms of the model's {takes}: a list, in order, from {', '.join(TERMS)}"
        )
        return
    before = len(draft.problems)
    if len(set(names)) < len(names):
        draft.refuse("robot.terms", f"{draft.origin('robot.terms')} repeats a term; name each once")
    for name in sorted(set(map(our_name, stated.terms)) - set(names)):
        draft.refuse(f"terms.{name}", f"terms.{name} is not among robot.terms; {did_you_mean(name, names)}")
    _observe_passive_joints(draft, policy, size)
    for name in names:
        _size_term(draft, name)
    if len(draft.problems) > before:
        return
    if "phase" in names and draft.get("terms.phase.sensor") is None:
        _settle_phase(draft, size)
    _settle_history(draft, size)
    for name, term in terms_of(contract).items():
        for field in ("scale", "clip", "standing_value"):
            draft.has_size(f"terms.{name}.{field}", term.size or 0, f"a term of {term.size}")
    _describe_terms(draft)
    if contract.reasons["robot.terms"].text == BY_FILE and not stated.robot.terms:
        _assume_unscaled(draft)
    if size is not None and size != observed_size(contract):
        listed = ", ".join(
            f"{name} {t.size}" + f" × {frames(contract, t)}" * (frames(contract, t) > 1)
            for name, t in terms_of(contract).items()
        )
        draft.refuse(
            "robot.terms",
            f"the model takes {size} numbers, but the terms make {observed_size(contract)} ({listed}); "
            "correct robot.terms or robot.history, or use the MJCF that it was trained for",
        )


def _input_size(policy: Policy, stated: Contract) -> int | None:
    """How many numbers the likeliest input for the terms takes; None if the file leaves that open."""
    roles = {name: fed.role for name, fed in stated.inputs.items()}
    specs = [spec for spec in policy.inputs if roles.get(spec.name) in (None, "observation")]

    def rank(name: str) -> tuple[bool, ...]:
        return roles.get(name) == "observation", suggests(name, "observation"), not suggests(name, "memory")

    sizes = [(rank(spec.name), math.prod(spec.at(1)) if spec.is_sized else 0) for spec in specs]
    return max(sizes, default=((), 0))[1] or None


def _observe_passive_joints(draft: RobotDraft, policy: Policy, size: int | None) -> None:
    """A network may see joints that it does not drive, which only its input's size can show."""
    named, driven = named_joints(policy.metadata, draft.facts.body), draft.get("joints.model")
    names = draft.contract.robot.terms or ()
    if len(named) > len(driven) and size and set(names) <= TERMS.keys():
        widths = {"joint_pos": len(named), "joint_vel": len(named), "last_action": len(driven), "phase": 2}
        if size % sum(widths.get(name, 3) for name in names) == 0:
            for name in {"joint_pos", "joint_vel"}.intersection(names):
                draft.set(f"terms.{name}.joints", named, "the model's input has room for the passive joints")


def _size_term(draft: RobotDraft, name: str) -> None:
    contract, body, key = draft.contract, draft.facts.body, f"terms.{name}"
    assert contract.observation_space is not None
    entries, sensor = leaves(contract.observation_space), draft.get(f"{key}.sensor")
    term = contract.terms[name]
    if sensor is not None or name not in TERMS:
        if (sensor or name) not in entries:
            draft.refuse(key, _unknown(name, sensor, [*entries, *body.sensors]))
            return
        draft.set(f"{key}.sensor", name, "the env has a sensor of that name")
        size, applying = size_of(entries[sensor or name]), list[str]()
    else:
        read = TERMS[name][0] or ("command" if term.standing else None)
        if read and (read not in entries or size_of(entries[read]) != sensor_sizes(len(body.joints))[read]):
            draft.refuse(
                key, f"the term {name!r} needs the env's {read!r} as a robot's env gives it; keep that entry"
            )
        joints = term.joints or contract.joints.model or ()
        size = len(joints) if name in PER_JOINT else 3
        applying = {
            "joint_pos": [*_OF_JOINTS, "absolute"],
            "joint_vel": [*_OF_JOINTS],
            "last_action": ["zeroed"],
            "phase": [*_OF_PHASE],
        }.get(name, [])
        draft.has_joints(f"{key}.joints", body.joints, body.name)
        draft.has_joints(f"{key}.zeroed", joints, "the term")
    for field in (*_OF_JOINTS, "absolute", *_OF_PHASE):
        if getattr(term, field) is not None and field not in applying:
            draft.refuse(f"{key}.{field}", f"{key}.{field} means nothing for this term; leave it out")
    if name != "phase" or term.sensor:
        _set_size(draft, name, size)


def _set_size(draft: RobotDraft, name: str, size: int) -> None:
    term = draft.contract.terms[name]
    if term.size not in (None, size):
        draft.refuse(
            f"terms.{name}", f"terms.{name}.size is {term.size}, but it has {size} numbers; leave it out"
        )
    term.size = size


def _unknown(name: str, sensor: str | None, sensors: list[str]) -> str:
    if sensor is not None:
        return f"terms.{name}.sensor: the env has no sensor {sensor!r}; {did_you_mean(sensor, sensors)}"
    if tracks_motion(name) or scans_terrain(name):
        what = "motion tracking is" if tracks_motion(name) else "terrain scans are"
        remedy = "use a policy that follows a velocity command on flat ground"
        return f"the policy observes {name!r}, but {what} not supported; {remedy}"
    hint = close if (close := did_you_mean(name, TERMS)).endswith("?") else f"we know {', '.join(TERMS)}."
    return (
        f"the term {name!r} is unknown; {hint} To supply it as an extra sensor, give the MJCF a <sensor> of "
        "that name, or add that entry to the observation with a --wrapper, or name another sensor: "
        + setting(f"terms.{name}", sensor="NAME")
    )


def _settle_phase(draft: RobotDraft, size: int | None) -> None:
    """Where nothing says how many legs it has, the numbers that the other terms leave do."""
    contract, term = draft.contract, draft.contract.terms["phase"]
    if term.legs is None:
        term.size = None
        rest, steps = observed_size(contract), frames(contract, term)
        if size and size % (rest + 4 * steps) == 0 and size % (rest + 2 * steps):
            why = "four numbers are left for the phase, as in MuJoCo Playground"
            draft.assume("terms.phase.legs", (0.0, 0.5), f"{why}, whose two legs are half a cycle apart")
            draft.assume(
                "terms.phase.cosine_first", True, f"{why}, whose cosines lead", {"the sines lead": False}
            )
            draft.assume("terms.phase.period", 1 / 1.5, f"{why}, whose gait has 1.5 cycles a second")
        draft.set("terms.phase.legs", (0.0,), "the phase is one sine and its cosine")
    usual = "mjlab's Unitree tasks" if contract.reasons["robot.terms"].text == BY_FILE else "legged_gym"
    others = {f"the gait's period is {period} s": period for who, period in _PERIODS.items() if who != usual}
    why = f"nothing declares the gait's period, so it is {_PERIODS[usual]} s, as in {usual}"
    draft.assume("terms.phase.period", _PERIODS[usual], why, others)
    if not term.legs:
        draft.refuse(
            "terms.phase.legs", "terms.phase.legs is empty; give each leg's share of a cycle, as in [0, 0.5]"
        )
    _set_size(draft, "phase", 2 * len(term.legs or ()))


def _settle_history(draft: RobotDraft, size: int | None) -> None:
    contract, terms = draft.contract, terms_of(draft.contract).values()
    steps, spare = divmod(size or 0, observed_size(contract) or 1)
    if steps > 1 and not spare and all(term.history is None for term in terms):
        draft.set("robot.history", steps, f"the model takes {steps} times what the terms make")
    lengths = {frames(contract, term) for term in terms}
    if max(lengths) > _MOST_FRAMES:
        draft.refuse("robot.history", f"a history has over {_MOST_FRAMES:,} frames; correct it")
    if max(lengths) == 1:
        return
    why = "nothing declares the history's layout, so each term's frames lie together, as in Isaac Lab"
    others = {"the history lies frame by frame": "frame"} if len(lengths) == 1 else {}
    draft.assume("robot.history_layout", "term", why, others)
    if contract.robot.history_layout == "frame" and len(lengths) > 1:
        draft.refuse(
            "robot.history_layout",
            "a history by frame needs one length for all terms; set robot.history alone",
        )


def _describe_terms(draft: RobotDraft) -> None:
    """Give each term's place in the network's input as its reason."""
    contract, start = draft.contract, 0
    by_frame = contract.robot.history_layout == "frame"
    for name, term in terms_of(contract).items():
        steps = frames(contract, term)
        end = start + (term.size or 0) * (1 if by_frame else steps)
        what = f"the sensor {term.sensor!r}" if term.sensor else TERMS[name][1]
        what += " less the default pose" * (name == "joint_pos" and not term.sensor and not term.absolute)
        order = "newest" if contract.robot.newest_first else "oldest"
        history = f"{' of each of' if by_frame else ', for'} {steps} frames, {order} first" * (steps > 1)
        contract.reasons[f"terms.{name}"] = Reason("known", f"{what}, at {start} to {end - 1}{history}")
        start = end


def _assume_unscaled(draft: RobotDraft) -> None:
    if all(term.scale is None for term in draft.contract.terms.values()):
        name = next(iter(terms_of(draft.contract)))
        why = "the metadata lists the terms without scales, so none is scaled, as is usual in mjlab"
        draft.assume(f"terms.{name}.scale", 1.0, why)
