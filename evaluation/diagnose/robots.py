"""The usual slips in driving a robot: its joints' order, its history, its scales and its gait's phase."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from policyrunner.agents.contract import Contract
from policyrunner.agents.contract.robot import SERVO_LISTS
from policyrunner.agents.robots.description import Body
from policyrunner.agents.robots.terms import frames, terms_of
from policyrunner.evaluation.compare import Contrast
from policyrunner.evaluation.diagnose.hypotheses import Cause, Hypothesis, setting_hypothesis
from policyrunner.evaluation.result import Result

_LEAST_SLIP = 0.05  # of the return
_SCALES: dict[str, Mapping[str, Any]] = {
    "no scales": {},
    "legged_gym's scales": {
        "base_lin_vel": 2,
        "base_ang_vel": 0.25,
        "command": (2, 2, 0.25),
        "joint_vel": 0.05,
    },
    "Unitree's scales for Isaac Lab": {"base_ang_vel": 0.2, "joint_vel": 0.05},
}
_SCALED = (
    "base_lin_vel",
    "base_ang_vel",
    "projected_gravity",
    "command",
    "joint_pos",
    "joint_vel",
    "last_action",
)
_ACTION_SCALES = (0.25, 0.5, 1.0)
_PERIODS = (0.6, 2 / 3, 0.8, 1.0)
_OPPOSITES = {"left": "right", "Left": "Right", "LEFT": "RIGHT", "l": "r", "L": "R"}
_OPPOSITES |= {
    f"{end}{left}": f"{end}{right}"
    for ends, (left, right) in (("FRHB", "LR"), ("frhb", "lr"))
    for end in ends
}
_OPPOSITES |= {"LF": "RF", "LH": "RH"}
_OPPOSITES |= {right: left for left, right in _OPPOSITES.items()}


def robot_hypotheses(contract: Contract, body: Body) -> Iterator[Hypothesis]:
    """Changes to a settled contract that has terms."""
    yield from _joint_orders(contract, body)
    yield from _histories(contract)
    yield from _scales(contract)
    yield from _phases(contract)


def in_pairs(slips: list[Hypothesis]) -> Iterator[Hypothesis]:
    """Each joint order with each history layout, either of which fells a robot by itself."""
    orders, layouts = ([s for s in slips if s.cause == cause] for cause in ("joint order", "history layout"))
    return itertools.starmap(Hypothesis.followed_by, itertools.product(orders, layouts))


def judged(found: Contrast, baseline: Result) -> Contrast:
    """A robot's episodes are so alike that a few show a slip, so the interval alone gives the verdict.

    Where that is too wide, as for two seeds, a robot that fell early on each and now on none still tells.
    """
    if found.verdict != "too few episodes to tell":
        return found
    if found.interval and not found.interval.low <= 0 <= found.interval.high:
        return replace(found, verdict="better" if found.difference > 0 else "worse")
    fell_early = baseline.success_rate == 0 and (2 * baseline.lengths <= found.result.lengths).all()
    return replace(found, verdict="stays up") if fell_early and found.result.success_rate == 1 else found


def is_slip(trial: Contrast) -> bool:
    """Whether a change does more than tune a robot that walks, or put off its fall."""
    gains = trial.difference > _LEAST_SLIP * trial.result.mean
    return trial.verdict in ("better", "stays up") and gains and trial.result.success_rate != 0


def _change(cause: Cause, name: str, settings: Mapping[str, Any]) -> Hypothesis:
    def text(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))

    return setting_hypothesis(cause, name, *(f"{key}={text(value)}" for key, value in settings.items()))


def _mirrored(name: str) -> str:
    return re.sub("[A-Za-z]+", lambda word: _OPPOSITES.get(word[0], word[0]), name)


def _orders(body: Body, now: tuple[str, ...]) -> dict[tuple[str, ...], str]:
    """The other orders that the driven joints could have, each with its words."""
    named = body.orders | {"mirrored": list(map(_mirrored, now))}
    orders: dict[tuple[str, ...], str] = {}
    for words, joints in named.items():
        order = tuple(name for name in joints if name in now)
        if order != now and len(order) == len(now):
            orders.setdefault(order, words)
    return orders


def _joint_orders(contract: Contract, body: Body) -> Iterator[Hypothesis]:
    """Where the network seems to have the MJCF's order, the lists could have been written in either."""
    now, robot = contract.joints.model or (), contract.robot
    lists = {name: value for name in SERVO_LISTS if isinstance(value := getattr(robot, name), tuple)}
    lists = {name: value for name, value in lists.items() if len(set(value)) > 1}
    fixed = [name for name in lists if name in (robot.mjcf_order or ())]
    for order, words in _orders(body, now).items():
        name, chosen = f"use the joint order {words}", {"joints.model": order}
        yield _change("joint order", name, chosen)
        if now == body.joints and len(fixed) < len(lists):
            kept = {"robot.mjcf_order": list(dict.fromkeys([*(robot.mjcf_order or ()), *lists]))}
            yield _change("joint order", f"{name}, same pose", chosen | kept)
        if now == body.joints and "default_pose" in fixed and robot.keyframe is None:
            moved: dict[str, Any] = {f"robot.{each}": lists[each] for each in fixed}
            moved["robot.mjcf_order"] = tuple(each for each in robot.mjcf_order or () if each not in fixed)
            yield _change("joint order", f"{name}, new pose", chosen | moved)


def _histories(contract: Contract) -> Iterator[Hypothesis]:
    robot = contract.robot
    lengths = {frames(contract, term) for term in terms_of(contract).values()}
    if max(lengths) == 1:
        return
    now = {"robot.history_layout": robot.history_layout, "robot.newest_first": bool(robot.newest_first)}
    for layout, newest in itertools.product(("term", "frame")[: 1 + (len(lengths) == 1)], (False, True)):
        if changed := {
            key: value for key, value in zip(now, (layout, newest), strict=True) if value != now[key]
        }:
            name = f"use the history layout by {layout}, {'newest' if newest else 'oldest'} first"
            yield _change("history layout", name, changed)


def _differs(value: Any, other: Any) -> bool:
    """Whether two scales are so far apart that the wrong one would do harm."""
    return not np.allclose(1 if value is None else value, other, rtol=0.3, atol=0)


def _scales(contract: Contract) -> Iterator[Hypothesis]:
    terms = {
        name: term
        for name, term in terms_of(contract).items()
        if name in _SCALED and (term.size == 3 or name != "command")
    }
    tried: list[dict[str, Any]] = []
    for words, scales in _SCALES.items():
        wanted = {name: scales.get(name, 1) for name in terms}
        changed = {name: scale for name, scale in wanted.items() if _differs(terms[name].scale, scale)}
        if changed and changed not in tried:
            tried.append(changed)
            named = ", ".join(f"{name} by {scale}" for name, scale in changed.items())
            name = f"scale {named}" if len(changed) == 1 else f"use {words}"
            yield _change("scales", name, {f"terms.{name}.scale": scale for name, scale in changed.items()})
    for scale in _ACTION_SCALES:
        if _differs(contract.robot.action_scale, scale):
            yield _change("scales", f"scale the action by {scale}", {"robot.action_scale": scale})


def _phases(contract: Contract) -> Iterator[Hypothesis]:
    if (term := terms_of(contract).get("phase")) is None or term.period is None:
        return
    for period in _PERIODS:
        if abs(period - term.period) > 0.1 * period:
            yield _change(
                "phase", f"give the phase a period of {period:.3g} s", {"terms.phase.period": period}
            )
    swapped = {"terms.phase.cosine_first": not term.cosine_first}
    yield _change("phase", "swap the phase's sines and cosines", swapped)
