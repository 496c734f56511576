"""A contract in the making, which conventions and the general rules fill in by turns."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from policyrunner.agents.contract import Action, Contract, Input, Level, Part, Reason, action_key
from policyrunner.agents.spaces import Space, leaves
from policyrunner.policies.analysis import Analysis, Head
from policyrunner.policies.policy import Policy

BY_FILE, BY_USER = "the file's metadata says so", "it was set"


@dataclass(frozen=True)
class Reading:
    """One way to settle a part of a contract. A field that is None must stay unset."""

    words: str  # a clause, such as "it is clipped to the bounds"
    fields: Mapping[str, Any]
    is_usual: bool = False
    is_remote: bool = False  # too rare to warn of by itself, so it is only offered along with others


@dataclass(frozen=True)
class Offer:
    """A reading that was not taken, with the `options` that choose it on the command line."""

    part: str
    words: str
    options: str

    @property
    def settings(self) -> tuple[str, ...]:
        """The options as `contract=` takes them."""
        return tuple(word for word in shlex.split(self.options) if word != "--set")


@dataclass
class Draft:
    """What is settled so far, and the evidence to settle the rest by.

    Whoever sets a field first keeps it. That is all there is to precedence: the user goes first, then the
    file's metadata, then conventions, then the general rules.
    """

    policy: Policy
    graph: Analysis
    contract: Contract
    deterministic: bool = True
    is_packed: bool = False  # the file holds a whole contract, so nothing about it is to be assumed
    problems: dict[str, str] = field(default_factory=dict)  # by the part at fault
    warnings: list[str] = field(default_factory=list)
    ruled_out: dict[str, str] = field(default_factory=dict)
    offers: list[Offer] = field(default_factory=list)

    @property
    def observed(self) -> dict[str, Space]:
        """The leaves of the observation space; none while that is unknown."""
        space = self.contract.observation_space
        return {} if space is None else leaves(space)

    @property
    def acted(self) -> dict[str, Space]:
        """The leaves of the action space; none while that is unknown."""
        space = self.contract.action_space
        return {} if space is None else leaves(space)

    def input(self, name: str) -> Input:
        """What is settled about an input."""
        return self.contract.inputs.get(name) or Input()

    def action(self, key: str) -> Action:
        """What is settled about a leaf of the action space."""
        return self.contract.action.get(key) or Action()

    def inputs_with(self, *roles: str | None) -> list[str]:
        """The inputs that have one of these roles; None stands for those that have none yet."""
        return [name for name in self.graph.inputs if self.input(name).role in roles]

    def open_outputs(self) -> list[Head]:
        """The outputs that are neither constant, nor memory, nor a placeholder handed back."""
        taken = {self.input(name).output for name in self.inputs_with("memory")}
        heads = self.graph.outputs.values()
        passable = (None, *self.inputs_with("observation"))
        return [h for h in heads if h.name not in taken and h.passes in passable and (h.inputs or h.noise)]

    def set_input(self, name: str, level: Level, why: str, **fields: Any) -> None:
        """Set fields of an `Input`, unless it already has another role than the one given here."""
        part = self.contract.inputs.setdefault(name, Input())
        if part.role is None or fields.get("role", part.role) == part.role:
            self.set_part(f"inputs.{name}", part, Reason(level, why), fields)

    def set_action(self, key: str, level: Level, why: str, **fields: Any) -> None:
        """Set fields of a leaf's `Action`, unless it already reads another output than the one given here."""
        part = self.contract.action.setdefault(key, Action())
        if part.output is None or fields.get("output", part.output) == part.output:
            self.set_part(action_key(key), part, Reason(level, why), fields)

    def set_part(self, key: str, part: Part, reason: Reason, fields: Mapping[str, Any]) -> None:
        """Set those of the fields that are still open. The reason counts only if the first of them is."""
        fresh = [name for name, value in fields.items() if value is not None and getattr(part, name) is None]
        for name in fresh:
            setattr(part, name, fields[name])
        if fresh and fresh[0] == next(iter(fields)):
            self.contract.reasons[key if fresh[0] in ("role", "output") else f"{key}.{fresh[0]}"] = reason
        elif fresh and reason.level == "known":
            self.contract.reasons[f"{key}.{fresh[0]}"] = reason

    def choose_input(self, name: str, facts: str, readings: Sequence[Reading]) -> Reading | None:
        """Settle fields of an `Input` from the readings that the `facts` leave; see `choose_action`."""
        return self._choose(f"inputs.{name}", self.contract.inputs.setdefault(name, Input()), facts, readings)

    def choose_action(self, key: str, facts: str, readings: Sequence[Reading]) -> Reading | None:
        """Settle fields of a leaf's `Action` from the readings that the `facts` leave; returns the one taken.

        Those at odds with what is set are struck out. One left is known. Of several, the first usual one is
        assumed, and the others are offered. Without a usual one, the part is refused as ambiguous.
        """
        return self._choose(action_key(key), self.contract.action.setdefault(key, Action()), facts, readings)

    def _choose(self, key: str, part: Part, facts: str, readings: Sequence[Reading]) -> Reading | None:
        def unset(reading: Reading) -> dict[str, Any]:
            return {name: v for name, v in reading.fields.items() if v != getattr(part, name)}

        left = [r for r in readings if all(getattr(part, name) is None for name in unset(r))]
        if declared := next((r for r in left if not unset(r)), None):
            return declared
        if sum(not r.is_remote for r in left) == 1:
            left = [r for r in left if not r.is_remote]
        taken = left[0] if len(left) == 1 else next((r for r in left if r.is_usual), None)
        others = {r.words: setting(key, **unset(r)) for r in left if r is not taken}
        if taken is not None:
            why = f"{facts}, so {taken.words}" + (f"; {self.offer(key, others)}" if others else "")
            self.set_part(key, part, Reason("assumed" if others else "known", why), unset(taken))
        elif others:
            self.refuse_as_ambiguous(key, facts, others)
        return taken

    def offer(self, key: str, readings: Mapping[str, str]) -> str:
        """The end of an assumption's reason: the settings of each other reading. `diagnose` tries them."""
        self.offers += [Offer(key, words, chosen) for words, chosen in readings.items()]
        return offered(readings)

    def set_space(self, key: str, level: Level, why: str, space: Space) -> None:
        """Set "observation_space" or "action_space", unless it is set."""
        if getattr(self.contract, key) is None:
            setattr(self.contract, key, space)
            self.contract.reasons[key] = Reason(level, why)

    def rule_out(self, output: str, why: str) -> None:
        """Say that an output is not the action, and what it is instead."""
        self.ruled_out.setdefault(output, why)

    def refuse(self, key: str, problem: str) -> None:
        """Report a mismatch, with its remedy. Each part, such as "action", is refused only once."""
        self.problems.setdefault(key, problem)

    def refuse_as_ambiguous(self, key: str, question: str, readings: Mapping[str, str]) -> None:
        """Report several readings, each given in words with the settings that choose it."""
        if key not in self.problems:
            self.contract.reasons[key] = Reason("ambiguous", question)
            self.offer(key, readings)
            self.refuse(key, f"ambiguous: {question}; choose one{_listed(readings)}")

    def warn(self, text: str) -> None:
        """Tell the user of something that looks wrong but does not stop the model from running."""
        self.warnings.append(text)


def setting(part: str, **fields: Any) -> str:
    """Fields of a part as command-line options, quoted for a shell.

    >>> setting("inputs.obs", transpose=(2, 0, 1))
    "--set 'inputs.obs.transpose=[2,0,1]'"
    """
    return " ".join(f"--set {shlex.quote(f'{part}.{name}={_text(value)}')}" for name, value in fields.items())


def offered(readings: Mapping[str, str]) -> str:
    """Other readings, each given in words with the settings that choose it, as the end of a reason."""
    if len(readings) > 1:
        return f"otherwise choose one{_listed(readings)}"
    return "otherwise " + "".join(f"{chosen} ({words})" for words, chosen in readings.items())


def _listed(readings: Mapping[str, str]) -> str:
    return "".join(f"\n      {words}: {chosen}" for words, chosen in readings.items())


def _text(value: Any) -> str:
    if isinstance(value, str) and value[:1].isalnum() and value == value.strip():
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
