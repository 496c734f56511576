"""A robot's settings while they are being settled, each with its reason or its problem."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

import numpy as np

from policyrunner.agents.contract import Contract, Level, Reason
from policyrunner.agents.contract.draft import Offer, offered, setting
from policyrunner.agents.contract.robot import JointList, Term
from policyrunner.agents.robots.description import RobotFacts
from policyrunner.tensors.errors import did_you_mean


@dataclass
class RobotDraft:
    """The sections `joints`, `robot` and `terms` of a contract. Whoever sets a field first keeps it."""

    facts: RobotFacts
    contract: Contract = field(default_factory=Contract)
    problems: dict[str, str] = field(default_factory=dict)  # by the setting at fault
    warnings: list[str] = field(default_factory=list)
    offers: list[Offer] = field(default_factory=list)
    is_refused: bool = False  # no setting can make it fit, so nothing more is worth saying

    def get(self, key: str) -> Any:
        """The value of a setting such as "robot.rate"."""
        part, name = self._place(key)
        return getattr(part, name)

    def set(self, key: str, value: Any, why: str, level: Level = "known") -> bool:
        """Give a setting its value, unless it has one. Returns whether it was given."""
        if value is None or self.get(key) is not None:
            return False
        setattr(*self._place(key), value)
        self.contract.reasons[key] = Reason(level, why)
        return True

    def assume(self, key: str, value: Any, why: str, others: Mapping[str, Any] | None = None) -> bool:
        """The same for the usual value, given each other reading's."""
        if self.get(key) is not None:
            return False
        part, _, name = key.rpartition(".")
        readings = {words: setting(part, **{name: other}) for words, other in (others or {}).items()}
        self.offers += [Offer(part, words, chosen) for words, chosen in readings.items()]
        ending = offered(readings) if readings else f"to confirm it, {setting(part, **{name: value})}"
        return self.set(key, value, f"{why}; {ending}", "assumed")

    def ask(self, key: str, what: str) -> None:
        """Report a setting that only the user can give."""
        self.contract.reasons[key] = Reason("ambiguous", f"nothing declares {what}")
        self.problems.setdefault(key, f"{key} is missing: nothing declares {what}")

    def refuse(self, key: str, problem: str) -> None:
        self.problems.setdefault(key, problem)

    def origin(self, key: str) -> str:
        """A setting with its reason, for a message."""
        return f"{key} ({self.contract.reasons[key].text.partition(';')[0]})"

    def has_size(self, key: str, size: int, what: str) -> bool:
        """Refuse a list, or an end of a range, that has not `size` numbers."""
        value = self.get(key)
        for each in value if key.endswith("clip") and value else [value]:
            if isinstance(each, tuple) and len(each) != size:
                self.refuse(key, f"{self.origin(key)} has {len(each)} numbers, for {what}; correct it")
        if key.endswith("clip") and value and key not in self.problems and np.greater(*value).any():
            self.refuse(key, f"{self.origin(key)} has its upper end first; swap them")
        return key not in self.problems

    def has_joints(self, key: str, known: tuple[str, ...], owner: str) -> bool:
        """Refuse a list of joints with one that is repeated or unknown."""
        names = self.get(key) or ()
        if unknown := [name for name in names if name not in known]:
            listed = ", ".join(map(repr, unknown[:6])) + ", ..." * (len(unknown) > 6)
            hint = did_you_mean(unknown[0], known)
            self.refuse(key, f"{self.origin(key)} names {listed}, which {owner} lacks; {hint}")
        elif repeated := [name for name, count in Counter(names).items() if count > 1]:
            self.refuse(key, f"{self.origin(key)} repeats {repeated[0]!r}; name each joint once")
        return key not in self.problems

    def mark_mjcf_order(self, name: str) -> None:
        marked = {name, *(self.contract.robot.mjcf_order or ())}
        self.contract.robot.mjcf_order = tuple(each for each in get_args(JointList) if each in marked)

    def _place(self, key: str) -> tuple[Any, str]:
        section, _, rest = key.partition(".")
        term, _, name = rest.rpartition(".")
        return self.contract.terms.setdefault(term, Term()) if term else getattr(self.contract, section), name
