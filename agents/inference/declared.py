"""What the user and the file's metadata say, and whether it names things that exist."""

import json
from collections.abc import Mapping

from gymnasium import spaces

from policyrunner.agents.contract import METADATA_KEY, SPACES, Contract, Reason, action_key
from policyrunner.agents.contract.draft import BY_FILE, BY_USER, Draft
from policyrunner.agents.contract.settings import own_contract
from policyrunner.agents.errors import ContractError
from policyrunner.agents.inference.shapes import fix_open_shapes
from policyrunner.agents.spaces import Space, branches, brief, leaves, shape_of, space_from_text, unsupported
from policyrunner.policies.analysis import Analysis, Range
from policyrunner.policies.policy import Policy
from policyrunner.policies.readers.facts import Question
from policyrunner.policies.readers.validation import metadata_conflicts
from policyrunner.tensors.errors import did_you_mean


def first_draft(
    policy: Policy, observation: Space | None, action: Space | None, by_user: Contract, deterministic: bool
) -> Draft:
    """A draft of what the user and the file's metadata declare."""
    by_file = _from_metadata(policy)
    contract = _combine(by_file, by_user)
    replaced = _adopt_spaces(contract, {"observation_space": observation, "action_space": action})
    known = [spec.name for spec in policy.inputs]
    for name in contract.inputs:
        if name not in known:
            raise ContractError(f"{policy.name}: inputs.{name} names no input; {did_you_mean(name, known)}")
    graph = Analysis(policy.one_row(fix_open_shapes(policy, contract)))
    is_packed = METADATA_KEY in policy.metadata and len(by_file.spaces()) == 2
    draft = Draft(policy, graph, contract, deterministic, is_packed)
    for conflict in metadata_conflicts(policy.source.outline) if policy.metadata else ():
        draft.warn(conflict)
    for text in policy.facts.warnings if policy.facts else ():
        draft.warn(text)
    if policy.facts and policy.facts.sampling_doubt and not deterministic:
        draft.warn(policy.facts.sampling_doubt)
    for question in policy.source.questions:
        _answer(draft, question)
    for key, (space, who) in replaced.items():
        _compare_spaces(draft, key, space, who)
    if policy.facts and (joined := policy.facts.joined) and draft.observed.keys() >= set(joined):
        for name in draft.inputs_with("observation"):
            draft.set_input(name, "known", "the trainer joined these entries", keys=joined)
    check_names(draft)
    _check_spaces(draft)
    for name, fed in contract.inputs.items():
        if fed.output is not None or fed.keys is not None:
            role = "observation" if fed.output is None else "memory"
            draft.set_input(name, "known", "its other settings are those of that role", role=role)
    return draft


def _answer(draft: Draft, question: Question) -> None:
    """Take into the contract what a checkpoint's reader had to settle."""
    key, network = f"network.{question.field}", draft.contract.network
    others = {words: question.option(value) for words, value in question.others}
    if question.level == "ambiguous":
        draft.refuse_as_ambiguous(key, question.facts, others)
    elif question.level == "assumed":
        setattr(network, question.field, question.value)  # it spells out what the user's setting left open
        why = f"{question.facts}, so it is read as with {question.option(question.value)}"
        draft.contract.reasons[key] = Reason(
            "assumed", why + (f"; {draft.offer(key, others)}" if others else "")
        )
    else:
        draft.set_part("network", network, Reason("known", question.facts), {question.field: question.value})


def _from_metadata(policy: Policy) -> Contract:
    """The contract that a file carries: one of ours, or just the spaces that its exporter noted down."""
    if METADATA_KEY in policy.metadata:
        return own_contract(policy)
    observation, action = (_noted_space(policy.metadata.get(key, "")) for key in SPACES)
    return Contract(observation_space=observation, action_space=action)


def _noted_space(text: str) -> Space | None:
    """A space from JSON such as {"type": "Discrete", "n": 3}, or from its text. All else says nothing."""
    try:
        match json.loads(text) if text.lstrip().startswith("{") else text:
            case {"type": "Box", "low": low, "high": high, "shape": shape}:
                text = f"Box({low}, {high}, {shape})"
            case {"type": "Discrete" | "MultiBinary" as kind, "n": sizes}:
                text = f"{kind}({sizes})"
            case {"type": "MultiDiscrete", "nvec": sizes}:
                text = f"MultiDiscrete({sizes})"
        return space_from_text(text)
    except (ValueError, RecursionError):
        return None


def _combine(by_file: Contract, by_user: Contract) -> Contract:
    """The user's settings over the file's, each with its reason."""
    kept = Contract().overridden(by_file)
    # What the file says about one role or output does not hold for another.
    for name, fed in by_user.inputs.items():
        if name in kept.inputs and fed.role not in (None, kept.inputs[name].role):
            del kept.inputs[name]
    for key, action in by_user.action.items():
        if key in kept.action and action.output not in (None, kept.action[key].output):
            del kept.action[key]
    contract = kept.overridden(by_user)
    contract.reasons = dict.fromkeys(kept.settings(), Reason("known", BY_FILE))
    contract.reasons |= dict.fromkeys(by_user.settings(), Reason("known", BY_USER))
    return contract


def _adopt_spaces(contract: Contract, given: Mapping[str, Space | None]) -> dict[str, tuple[Space, str]]:
    """Put in the caller's spaces. Returns the declared ones that they replace, each with who declared it."""
    replaced = {}
    for key, space in given.items():
        if space is not None:
            if (declared := getattr(contract, key)) is not None:
                by_file = contract.reasons[key].text == BY_FILE
                replaced[key] = (declared, "the file's metadata" if by_file else "the contract")
            setattr(contract, key, space)
            contract.reasons[key] = Reason("known", "it was given")
    return replaced


def _compare_spaces(draft: Draft, key: str, declared: Space, who: str) -> None:
    """Refuse a space that is not the one declared, even if the shapes happen to fit."""
    ours, theirs = leaves(getattr(draft.contract, key)), leaves(declared)
    shared = [(ours[name], theirs[name]) for name in ours if name in theirs]
    text = f"{who} declares {key} {brief(declared)}, but the env's is {brief(getattr(draft.contract, key))}"
    if key == "observation_space":  # its shapes are checked against the inputs themselves
        if any(branches(a) and branches(b) and branches(a) != branches(b) for a, b in shared):
            draft.refuse(key, f"{text}; use the env that the model was trained in")
        elif draft.policy.facts and any({_top(a), _top(b)} == {1, 255} for a, b in shared):
            draft.warn(f"{text}; scale the env's pixels as in training")
    elif list(map(_outline, ours.values())) != list(map(_outline, theirs.values())):
        draft.refuse("action", f"{text}; use the env that the model was trained in")
    elif not all(_same_bounds(a, b) for a, b in zip(ours.values(), theirs.values(), strict=True)):
        if draft.is_packed and draft.policy.facts:
            draft.refuse("action", f"{text}; use the env that the model was trained in")
        elif draft.is_packed:
            draft.refuse("action", f"{text}; pack the original model again, for this env")
        else:
            draft.warn(f"{text}; check that this is the env that the model was trained in")


def _outline(leaf: Space) -> tuple[list[int], tuple[int, ...]]:
    return branches(leaf), () if branches(leaf) else shape_of(leaf)


def _top(leaf: Space) -> float | None:
    """The upper end of an image."""
    return float(leaf.high.max()) if isinstance(leaf, spaces.Box) and len(leaf.shape) == 3 else None


def _same_bounds(one: Space, other: Space) -> bool:
    if isinstance(one, spaces.Box) and isinstance(other, spaces.Box):
        return Range(one.low, one.high).equals(other.low, other.high)
    return True


def _check_spaces(draft: Draft) -> None:
    kinds = "Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them"
    observation, action = draft.contract.observation_space, draft.contract.action_space
    if observation is not None and not draft.observed:
        problem = f"no tensor can hold {observation}; wrap the env so that it observes a {kinds}"
        draft.refuse("observation_space", problem)
    if action is not None and (unsupported(action) or not draft.acted):
        draft.refuse("action", f"no tensor can hold {action}; wrap the env so that its action is a {kinds}")


def check_names(draft: Draft) -> None:
    """Refuse settings that name outputs that the model lacks, or leaves that the spaces lack."""
    contract = draft.contract
    for name, fed in contract.inputs.items():
        _require_outputs(draft, f"inputs.{name}.output", fed.output)
        known = draft.acted if fed.role == "previous_action" else draft.observed
        for key in fed.keys or () if known else ():
            _require_leaf(draft, f"inputs.{name}", f"inputs.{name}.keys", key, known)
    for key, action in contract.action.items():
        _require_outputs(draft, f"{action_key(key)}.output", action.output)
        _require_outputs(draft, f"{action_key(key)}.further_outputs", *action.further_outputs or ())
        for field in ("log_std", "std", "beta"):
            _require_outputs(draft, f"{action_key(key)}.{field}", getattr(action, field))
        if draft.acted and key not in draft.acted:
            parts = ", ".join(f"{action_key(leaf)}.FIELD" for leaf in draft.acted)
            problem = f"{action_key(key)} is no part of this action space; its settings are {parts}"
            draft.refuse("action", problem)
    if draft.observed and contract.mask.key is not None:
        _require_leaf(draft, "mask", "mask.key", contract.mask.key, draft.observed)


def _require_outputs(draft: Draft, key: str, *names: str | None) -> None:
    for name in names:
        if name is not None and name not in draft.graph.outputs:
            hint = did_you_mean(name, draft.graph.outputs)
            raise ContractError(f"{draft.policy.name}: {key}: no output is called {name!r}; {hint}")


def _require_leaf(draft: Draft, part: str, key: str, leaf: str, known: Mapping[str, Space]) -> None:
    if leaf not in known:
        plain = "it is no Dict or Tuple; use training's env and observation wrappers"
        hint = plain if "" in known else did_you_mean(leaf, known)
        draft.refuse(part, f"{key} names {leaf!r}, which the space lacks; {hint}")
