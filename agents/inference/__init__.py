"""Working out how a model must be driven.

`_complete` is the order of the work. A step takes the results that it needs as arguments, so it cannot stand
ahead of them. Its phase names what it may settle, so it cannot stand behind the steps that rely on that.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from msgspec import structs

from policyrunner.agents.contract import SPACES, Contract
from policyrunner.agents.contract.draft import Draft
from policyrunner.agents.contract.settings import ContractLike, read_overrides
from policyrunner.agents.conventions import apply_conventions
from policyrunner.agents.errors import MismatchError
from policyrunner.agents.inference import joints, memory, observations, robots, signals
from policyrunner.agents.inference.actions import decoding, derived, outputs
from policyrunner.agents.inference.declared import check_names, first_draft
from policyrunner.agents.inference.statistics import check_statistics
from policyrunner.agents.normalization import Normalization
from policyrunner.agents.robots.description import RobotFacts
from policyrunner.agents.robots.settling import with_settings
from policyrunner.agents.robots.terms import network_side
from policyrunner.agents.spaces import Space
from policyrunner.policies.policy import Policy, as_policy
from policyrunner.tensors.errors import warn

_SIGNALS = ("mask", "noise", "constant", "previous_action", "first_step")


class UnsettledError(MismatchError):
    """Mismatches and ambiguities, with the `contract` as far as it could be settled, and the ways on."""

    def __init__(self, draft: Draft) -> None:
        super().__init__(draft.policy.name, draft.problems.values())
        self.contract = draft.contract
        self.offers = [offer for offer in draft.offers if offer.part in draft.problems]


def infer(
    policy: Policy,
    observation_space: Space | None = None,
    action_space: Space | None = None,
    *,
    overrides: ContractLike = None,
    normalize: Normalization | None = None,
    deterministic: bool = True,
    robot: RobotFacts | None = None,
) -> Contract:
    """The complete contract, with its reasons and both spaces. Warns once of each assumption.

    Raises a MismatchError that lists every mismatch and ambiguity.
    """
    draft = settle(policy, observation_space, action_space, overrides, normalize, deterministic, robot)
    if draft.problems:
        raise UnsettledError(draft)
    for text in [*_assumptions(draft.contract), *draft.warnings]:
        warn(f"{policy.name}: {text}")
    return draft.contract


def settle(
    policy: Policy,
    observation_space: Space | None,
    action_space: Space | None,
    overrides: ContractLike,
    normalize: Normalization | None,
    deterministic: bool,
    robot: RobotFacts | None = None,
) -> Draft:
    """As much of the contract as can be settled, with the problems and the readings that were not taken."""
    by_user = with_settings(policy, robot, read_overrides(overrides))
    policy = as_policy(policy, network=by_user.network)
    # A robot's terms and targets come first, since they make the spaces that the network is fitted to.
    outer = robots.settle_robot(policy, by_user, robot, observation_space, action_space)
    if outer and outer.problems:
        observation_space, action_space, by_user = None, None, robots.for_network(by_user)
    elif outer and outer.contract.robot.terms is not None:
        inner, by_user = network_side(outer.contract), robots.for_network(by_user)
        observation_space, action_space = inner.observation_space, inner.action_space
    draft = first_draft(policy, observation_space, action_space, by_user, deterministic)
    can_observe = draft.observed or draft.contract.observation_space is None  # else no tensor can hold it
    if can_observe and not (outer and outer.problems):
        _complete(draft, normalize)
    if outer:
        robots.finish(outer, draft)
    return draft


def _assumptions(contract: Contract) -> list[str]:
    """One text for each part that rests on assumptions. One that several parts share is told once."""
    parts = [".".join(path) for path, _ in contract.parts()]
    lines: dict[str, list[str]] = {}
    told: set[str] = set()
    for key, reason in contract.reasons.items():
        if reason.level == "assumed" and reason.text not in told:
            told.add(reason.text)
            part = key if key in parts else key.rpartition(".")[0] or key
            lines.setdefault(part, []).append(f"assumed for {key}: {reason.text}")
    return ["\n    ".join(found) for found in lines.values()]


def _complete(draft: Draft, statistics: Normalization | None) -> None:
    # Proofs go ahead of conventions, which rest on names; they cannot differ unless the names lie.
    with _phase(draft, settles=["memory", "mask"]):
        memory.pair_proven(draft)
        signals.find_masks(draft)
    if not draft.is_packed:
        apply_conventions(draft)  # which may settle anything

    # The observation chooses among the inputs first, so that it is never mistaken for memory.
    with _phase(draft, settles=["observation", "mask.key"]):
        mask_key = signals.find_mask_entry(draft)
        observing = observations.bind_observations(draft, mask_key, statistics)
        signals.find_spare_mask_entry(draft, observing)

    # Memory takes its outputs, and the action lies in those that remain.
    with _phase(draft, settles=["memory"]):
        remaining = memory.pair_assumed(draft, observing)

    with _phase(draft, settles=["action_space", "action", "mask.key"]):
        heads = outputs.candidates(draft, remaining)
        if draft.contract.action_space is None:
            derived.derive_action_space(draft, heads)
            signals.find_mask_entry(draft)  # only now is the size of a mask known
        chosen = outputs.choose_outputs(draft, heads)
        needed = decoding.decode_outputs(draft, heads, chosen)

    # Of the other inputs, only those that the action needs have to be explained.
    with _phase(draft, settles=[*_SIGNALS, "observation_space", "observation"]):
        unexplained = signals.find_signals(draft, needed)
        if draft.contract.observation_space is None:
            observing = observations.derive_observation_space(draft, unexplained, needed)
        check_names(draft)  # against derived spaces, this time
        signals.settle_rest(draft, [name for name in unexplained if name not in observing], needed)

    # Every role and both spaces are final, so sizes can be compared.
    with _phase(draft, settles=["joints"]):
        memory.check_memory(draft)
        memory.check_tracing(draft, observing)
        signals.check_signals(draft)
        joints.match_joints(draft, observing)
    with _phase(draft, settles=["observation"]):
        check_statistics(draft, observing, statistics)

    inputs = draft.contract.inputs
    draft.contract.inputs = {name: inputs[name] for name in draft.graph.inputs if name in inputs}


@contextlib.contextmanager
def _phase(draft: Draft, settles: list[str]) -> Iterator[None]:
    """Hold some steps to what they may settle: inputs by their role, the rest by the start of its key."""
    before = _values(draft.contract)
    yield
    for path, value in _values(draft.contract).items():
        if value is not before.get(path) and (topic := _topic(draft.contract, path)) not in settles:
            raise AssertionError(f"{'.'.join(path)} was set in a phase that settles {settles}, not {topic!r}")


def _values(contract: Contract) -> dict[tuple[str, ...], Any]:
    values: dict[tuple[str, ...], Any] = {(key,): getattr(contract, key) for key in SPACES}
    for path, part in contract.parts():
        values |= {(*path, name): value for name, value in structs.asdict(part).items()}
    return values


def _topic(contract: Contract, path: tuple[str, ...]) -> str | None:
    if path[-1] == "joints_at":
        return "joints"
    if path[0] == "inputs":
        return contract.inputs[path[1]].role
    return ".".join(path) if path[0] == "mask" else path[0]
