"""How the numbers that an output holds for a leaf become a member of it."""

import numpy as np
from gymnasium import spaces

from policyrunner.agents.draft import Draft, action_key, setting
from policyrunner.agents.inference.declared import brief
from policyrunner.agents.inference.layouts import Piece
from policyrunner.agents.inference.names import suggests, words
from policyrunner.agents.spaces import Space, branches, starts
from policyrunner.policies.analysis import Head


def decode(draft: Draft, key: str, head: Head, piece: Piece) -> None:
    """Settle the decoding of one leaf."""
    leaf = draft.acted[key]
    if isinstance(leaf, spaces.Box):
        _decode_numbers(draft, key, head, piece, leaf)
        _find_log_std(draft, key, head, piece)
        _check_numbers(draft, key, head, piece, leaf)
    elif piece.form == "indices":
        _decode_indices(draft, key, head, piece, leaf)
    else:
        _decode_scores(draft, key, head, piece, leaf)


def _decode_numbers(draft: Draft, key: str, head: Head, piece: Piece, leaf: spaces.Box) -> None:
    part, bounds = action_key(key), head.bounds(piece.offset, piece.width)
    low, high = leaf.low.ravel().astype(np.float64), leaf.high.ravel().astype(np.float64)
    kinds = head.kinds(piece.offset, piece.width)
    what = (
        f"ends in {'Tanh' if kinds == {'tanh'} else 'Sigmoid'}"
        if kinds <= {"tanh", "sigmoid"}
        else f"keeps to {bounds}"
    )
    if draft.action(key).range is not None:
        draft.set_action(key, "known", "a range is set", decode="rescale")
    elif np.isinf(low).all() and np.isinf(high).all():
        draft.set_action(key, "known", "the space is unbounded", decode="as_is")
    elif bounds.equals(low, high):
        draft.set_action(key, "known", "the graph already keeps to exactly the space's bounds", decode="clip")
    elif not bounds.is_bounded or not leaf.is_bounded() or kinds == {"probabilities"}:
        draft.set_action(key, "known", "the numbers can leave the space's bounds", decode="clip")
    elif bounds.equals(-1, 1) or bounds.equals(0, 1):
        why = f"the graph {what} and the space is {brief(leaf)}, so it is rescaled; otherwise {setting(part, decode='clip')}"
        draft.set_action(
            key, "assumed", why, decode="rescale", range=(0.0, 1.0) if bounds.equals(0, 1) else None
        )
    elif bounds.within(low, high) and kinds != {"rescaled"}:
        draft.set_action(key, "known", f"the graph {what}, within the space's bounds", decode="clip")
    else:
        span = (round(float(bounds.low.min()), 6), round(float(bounds.high.max()), 6))
        other = setting(part, decode="rescale", range=span)
        why = f"the graph {what}, which are not the bounds of {brief(leaf)}, and is only clipped; otherwise {other}"
        draft.set_action(key, "assumed", why, decode="clip")


def _find_log_std(draft: Draft, key: str, head: Head, piece: Piece) -> None:
    if piece.log_std_offset is not None:
        if draft.action(key).log_std is None:
            draft.set_action(
                key, "known", "they follow the means", log_std=head.name, log_std_offset=piece.log_std_offset
            )
    elif not draft.deterministic and not head.noise and head.kinds() <= {"raw", "clipped"}:
        sized = [
            other.name
            for other in draft.graph.outputs.values()
            if other.size == head.size and other is not head
        ]
        named = [name for name in sized if suggests(name, "spread") and "log" in "".join(words(name))]
        if len(named) == 1 and "var" not in "".join(words(named[0])):
            why = f"output {named[0]!r} is named as log-stds; to confirm it, {setting(action_key(key), log_std=named[0])}"
            draft.set_action(key, "assumed", why, log_std=named[0], log_std_offset=piece.offset or None)


def _check_numbers(draft: Draft, key: str, head: Head, piece: Piece, leaf: spaces.Box) -> None:
    action, part = draft.action(key), action_key(key)
    if action.decode in ("rescale", "tanh") and not leaf.is_bounded():
        remedy = f"give it finite bounds, or {setting(part, decode='clip')}"
        draft.refuse(
            part,
            f"{part}.decode={action.decode} maps onto the bounds, but the space is {brief(leaf)}; {remedy}",
        )
    if action.range is not None and action.range[0] >= action.range[1]:
        draft.refuse(part, f"{part}.range is {list(action.range)}; give the lower end first")
    spread = draft.graph.outputs.get(action.log_std or "")
    if spread and (action.log_std_offset or 0) + piece.width > spread.size:
        draft.refuse(
            part,
            f"{part}.log_std needs {piece.width} numbers from place {action.log_std_offset or 0}, but output "
            f"{spread.name!r} has shape {spread.shape}; name another output or offset",
        )


def _decode_indices(draft: Draft, key: str, head: Head, piece: Piece, leaf: Space) -> None:
    part, bounds = action_key(key), head.bounds(piece.offset, piece.width)
    first, last = starts(leaf), np.array(branches(leaf)) - 1
    if first.any() and bounds.equals(first, first + last):
        why = "the graph has already chosen, and added the space's start"
        draft.set_action(key, "known", why, decode="as_is", includes_start=True)
    elif bounds.within(0, last):
        draft.set_action(key, "known", "the graph has already chosen", decode="as_is")
    elif bounds.is_bounded and draft.action(key).decode is None:
        draft.refuse(
            part,
            f"output {head.name!r} holds whole numbers in {bounds}, but {brief(leaf)} has indices from 0 to "
            f"{max(branches(leaf)) - 1}; use the env that the model was trained in",
        )
    else:
        why = f"whole numbers are taken as indices from 0; to confirm it, {setting(part, decode='as_is')}"
        draft.set_action(key, "assumed", why, decode="as_is")


def _decode_scores(draft: Draft, key: str, head: Head, piece: Piece, leaf: Space) -> None:
    part, kinds = action_key(key), head.kinds(piece.offset, piece.width)
    name = "threshold" if piece.form == "thresholds" else "argmax"
    counts = head.branches(piece.offset, piece.width)
    if piece.quantile_axis is not None:
        _decode_quantiles(draft, key, head, piece.quantile_axis)
    elif kinds & {"tanh", "rescaled", "clipped"} or counts not in (None, branches(leaf)):
        why = (
            f"output {head.name!r} holds {head}, which is unusual for {brief(leaf)}; if this is the right env"
        )
        draft.set_action(key, "assumed", f"{why}, {setting(part, decode=name)}", decode=name)
    else:
        each = "entry" if piece.form == "thresholds" else "choice"
        draft.set_action(key, "known", f"there is a score for each {each}", decode=name)
    bounds = head.bounds(piece.offset, piece.width)
    if kinds == {"probabilities"} or (piece.form == "thresholds" and bounds.within(0, 1)):
        draft.set_action(key, "known", f"the graph keeps them to {bounds}", scores="probabilities")
    elif kinds == {"log-probabilities"}:
        draft.set_action(key, "known", "they are log-probabilities", scores="logits")
    elif not draft.deterministic and not head.noise:
        _assume_scores(draft, key, head)


def _decode_quantiles(draft: Draft, key: str, head: Head, axis: int) -> None:
    draft.set_action(key, "known", "there are scores for each choice", decode="argmax", scores="values")
    why = f"output {head.name!r} holds {head.shape[axis]} quantiles of each action's value"
    if head.shape[axis] ** 2 == head.size:
        other = setting(action_key(key), quantile_axis=len(head.shape) - 1)
        draft.set_action(key, "assumed", f"{why}, quantiles first; otherwise {other}", quantile_axis=axis)
    else:
        draft.set_action(key, "known", why, quantile_axis=axis)


def _assume_scores(draft: Draft, key: str, head: Head) -> None:
    part = action_key(key)
    if {"q", "qvalues", "qvals", "values"} & set(words(head.name)):
        why = f"output {head.name!r} is named as Q-values; otherwise {setting(part, scores='logits')}"
        draft.set_action(key, "assumed", why, scores="values")
    else:
        why = f"the scores are sampled as logits, which Q-values must not be; to confirm it, {setting(part, scores='logits')}"
        draft.set_action(key, "assumed", why, scores="logits")
