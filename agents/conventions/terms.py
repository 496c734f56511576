"""Where the joints lie in an observation whose terms the metadata lists, as mjlab's does."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from policyrunner.agents.contract.draft import Draft, Reading, setting
from policyrunner.agents.robots import metadata

_ACTIONS = ("actions", "last_action")
_PER_JOINT = ("joint_pos", "joint_vel", "joint_pos_rel", "joint_vel_rel", *_ACTIONS)
_WIDTHS = {
    "base_lin_vel": 3,
    "base_ang_vel": 3,
    "projected_gravity": 3,
    "velocity_commands": 3,
    "motion_anchor_pos_b": 3,
    "motion_anchor_ori_b": 6,
}
_JOINTLESS = ("command", "height_scan", "phase")  # their widths depend on the task
_LIKE_JOINTS = re.compile(r"joint|dof|action")
_COMMAND = 3  # the width of a velocity command, and of the narrowest term that is known
_FACTS = "the metadata lists the observation's terms"


def listed(draft: Draft, key: str) -> tuple[str, ...]:
    """The entries of a list in the model's metadata."""
    return metadata.listed(draft.policy.metadata, key)


@dataclass(frozen=True)
class _Layout:
    """`frames` frames of terms. Within a frame, each term holds its last `lengths` steps side by side."""

    terms: Sequence[str]
    widths: Mapping[str, int]
    by_joint: frozenset[str]
    lengths: Sequence[int]
    size: int
    frames: int = 1

    @property
    def unknown(self) -> list[int]:
        """The places of the terms whose width is not known."""
        return [place for place, term in enumerate(self.terms) if term not in self.widths]

    @property
    def rest(self) -> int:
        """How many numbers of a frame are left for those."""
        known = (
            self.widths.get(term, 0) * steps for term, steps in zip(self.terms, self.lengths, strict=True)
        )
        return self.size // self.frames - sum(known)

    def with_joints(self, widths: Mapping[str, int]) -> "_Layout":
        """The same, where these terms too consist of runs of joints."""
        return replace(self, widths={**self.widths, **widths}, by_joint=self.by_joint | widths.keys())

    def starts(self, count: int) -> tuple[int, ...] | None:
        """Where each run of joints starts; None if the widths do not add up, or leave that open."""
        unknown, rest = self.unknown, self.rest
        steps = sum(self.lengths[place] for place in unknown)
        if (
            self.size % self.frames
            or rest < steps
            or (rest and not unknown)
            or (len(unknown) == 1 and rest % steps)
        ):
            return None
        if unknown and not self.by_joint.isdisjoint(self.terms[unknown[0] : unknown[-1]]):
            return None
        starts, start = list[int](), 0
        for place, term in enumerate(self.terms):
            width = (
                self.widths[term] * self.lengths[place]
                if term in self.widths
                else rest * (place == unknown[0])
            )
            starts += range(start, start + width, count) if term in self.by_joint else ()
            start += width
        return tuple(frame * start + first for frame in range(self.frames) for first in starts)


def find_joints(draft: Draft, name: str, count: int) -> None:
    """Settle `joints_at` for an input, from the terms' names, their histories and the input's size."""
    plain, has_history = _declared(draft, draft.graph.inputs[name].size, count)
    starts, joints = plain.starts(count), draft.contract.joints
    if joints.env in (None, joints.model):
        # Nothing is reordered, so nothing is guessed. Stored fingerprints hash what is set here.
        if starts and len(plain.unknown) <= 1 and 2 * plain.rest < plain.size:
            draft.set_input(name, "known", _FACTS, joints_at=starts)
        return
    found: dict[tuple[int, ...], str] = {}
    for words, layout in _layouts(plain, count, has_history):
        if (places := layout.starts(count)) is not None:
            found.setdefault(places, words)
    readings = [Reading(words, {"joints_at": places}, True) for places, words in found.items()]
    unknown = [plain.terms[place] for place in plain.unknown]
    hides_joints = plain.rest >= count and not set(unknown) <= set(_JOINTLESS)
    hides_history = plain.rest > _COMMAND and not has_history
    lacking = f"what {', '.join(map(repr, unknown))} holds" if unknown else "their history"
    facts = f"{_FACTS}, but not {lacking}"
    if len(found) > 1:
        draft.choose_input(name, facts, readings)
    elif found and starts is not None and not hides_joints and not hides_history:
        draft.set_input(name, "known", _FACTS, joints_at=starts)
    elif found:
        same = setting(f"inputs.{name}", **readings[0].fields)
        why = f"{facts}, so {readings[0].words}; to confirm it, {same}"
        draft.set_input(name, "assumed", why, **readings[0].fields)


def _declared(draft: Draft, size: int, count: int) -> tuple[_Layout, bool]:
    """The layout that the metadata gives, and whether it says how much history each term has."""
    terms = listed(draft, "observation_names")
    runs = dict.fromkeys(_PER_JOINT, count)
    if "motion" in listed(draft, "command_names"):  # a reference motion's positions, then its velocities
        runs["command"] = 2 * count
    widths = _WIDTHS | runs
    if (head := draft.graph.outputs.get("actions")) is not None and head.size != count:  # passive joints
        widths |= dict.fromkeys(_ACTIONS, head.size)
    by_joint = frozenset(term for term in runs if widths[term] == runs[term])
    layout = _Layout(terms, widths, by_joint, [1] * len(terms), size)
    if (history := _numbers(draft, "observation_terms_history_length", len(terms))) is None:
        return layout, False
    flattened = _numbers(draft, "observation_terms_flatten_history_dim", len(terms))
    if flattened and not any(flattened) and len(set(history)) == 1:
        return replace(layout, frames=max(history[0], 1)), True
    return replace(layout, lengths=[max(steps, 1) for steps in history]), True


def _numbers(draft: Draft, key: str, count: int) -> list[int] | None:
    """A whole number for each term, which mjlab writes as "3.000"; None for anything else."""
    entries = [{"true": "1", "false": "0"}.get(entry.lower(), entry) for entry in listed(draft, key)]
    found = [int(match[1]) for entry in entries if (match := re.fullmatch(r"(\d{1,9})(\.0*)?", entry))]
    return found if len(found) == len(entries) == count > 0 else None


def _layouts(plain: _Layout, count: int, has_history: bool) -> Iterator[tuple[str, _Layout]]:
    """What the metadata leaves possible, the likeliest first."""
    unknown = [plain.terms[place] for place in plain.unknown]
    likely = [term for term in unknown if _LIKE_JOINTS.search(term)]
    guessed = plain.with_joints(dict.fromkeys(likely, count))
    # A history that is not declared shows only if the unknown terms are as narrow as commands.
    narrow = replace(guessed, widths={**dict.fromkeys(unknown, _COMMAND), **guessed.widths})
    steps, spare = divmod(plain.size, max(plain.size - narrow.rest, 1))
    if not has_history and plain.terms and steps > 1 and not spare:
        yield f"each term has {steps} steps", replace(narrow, lengths=[steps] * len(plain.terms))
        yield f"there are {steps} whole frames", replace(narrow, frames=steps)
    if likely:
        yield f"{', '.join(map(repr, likely))} has a number for each joint", guessed
    yield "each is taken as declared, with joints only in the usual terms", plain
    if len(unknown) == 1 and unknown[0] not in _JOINTLESS:
        width = plain.rest // plain.lengths[plain.unknown[0]]
        if width > 0 and width % count == 0:
            yield f"{unknown[0]!r} holds runs of joints", plain.with_joints({unknown[0]: width})
    for place, term in enumerate(() if has_history else plain.terms):
        more, spare = divmod(narrow.rest, max(narrow.widths[term], 1))
        if more > 0 and not spare and term in guessed.widths:
            lengths = [1 + more * (other == place) for other in range(len(plain.terms))]
            yield f"{term!r} has {1 + more} steps", replace(narrow, lengths=lengths)
