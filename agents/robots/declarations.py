"""What trainers declare of a robot's policy, as settings of a contract. Any file can say anything here."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from policyrunner.agents.contract import Contract
from policyrunner.agents.contract.settings import contract_from
from policyrunner.agents.robots.terms import tracks_motion

_LARGEST = 1e38  # stands for no bound
_NO_TRACKING = "motion tracking is not supported, only following a velocity command; drive it with pr.Agent"
_NO_TRACKING += " in an env of your own"


@dataclass
class Declaration:
    """What one source says. `doubts` holds why a setting is only assumed, and each other reading's value."""

    source: str
    settings: dict[str, Any] = field(default_factory=dict)
    doubts: dict[str, tuple[str, Mapping[str, Any]]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def contract(self) -> Contract:
        """The settings, checked as a user's are."""
        return contract_from(self.settings, self.source)

    def assume(self, key: str, value: Any, why: str, others: Mapping[str, Any] | None = None) -> None:
        self.settings[key], self.doubts[key] = value, (why, others or {})

    def refuse_tracking(self, names: Sequence[str]) -> None:
        if found := [name for name in names if tracks_motion(name)]:
            self.problems.append(f"{self.source} names {', '.join(map(repr, found))}, but {_NO_TRACKING}")


def compact(numbers: float | Sequence[float] | None) -> Any:
    """One number for a list of equal ones, with our largest in place of infinity."""
    if isinstance(numbers, Sequence):
        each = [compact(number) for number in numbers]
        return each[0] if len(set(each)) == 1 else tuple(each)
    return numbers if numbers is None or not math.isinf(numbers) else math.copysign(_LARGEST, numbers)
