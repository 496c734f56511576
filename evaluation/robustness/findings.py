"""What a test of robustness has found."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from typing_extensions import Self

from policyrunner.envs.errors import is_finite_number
from policyrunner.evaluation.pages import Page
from policyrunner.evaluation.pages.charts import COLOURS, Chart, Series, bounds_of
from policyrunner.evaluation.result import Result
from policyrunner.evaluation.statistics import Interval, paired_difference
from policyrunner.evaluation.statistics.episodes import Verdict
from policyrunner.evaluation.statistics.intervals import figure, signed, signed_span
from policyrunner.evaluation.studies.roles import Perturbed
from policyrunner.evaluation.studies.store import Entry
from policyrunner.policies.support.tables import counted, one_line, short_names, table

_TITLES = {  # of each kind, and of its levels
    "noise": ("Observation noise", "share of each feature's own spread"),
    "action_noise": ("Action noise", "share of half the range, or chance of a random choice"),
    "delay": ("Delay", "steps"),
    "hold": ("One feature held at its mean", "feature"),
}


def label(role: Perturbed) -> str:
    """A change in words, which no other change has."""
    if role.is_argument:
        return f"{role.kind}={role.level!r}"
    return f"{role.kind.replace('_', ' ')} {role.level}" if role.kind else ""


@dataclass(frozen=True, eq=False)
class Condition:
    """One policy under one change.

    Attributes:
        kind: "noise", "action_noise", "delay" or "hold"; or if `is_argument`, the name of the env's argument.
        level: For "hold", the feature.
        difference: The mean of the return less the unchanged one, seed by seed.
        interval: For the difference, at 95% by itself; None for one episode.
        verdict: As in a comparison.
    """

    policy: str
    kind: str
    level: Any
    is_argument: bool
    result: Result
    difference: float
    interval: Interval | None
    verdict: Verdict

    @property
    def mean(self) -> float:
        """The mean return."""
        return self.result.mean

    @property
    def name(self) -> str:
        """The change in words."""
        return label(Perturbed(self.kind, self.level, self.is_argument))

    def to_dict(self) -> dict[str, Any]:
        """The condition as plain data."""
        names = ("policy", "kind", "level", "is_argument", "mean", "difference", "verdict")
        return {name: getattr(self, name) for name in names} | {
            "interval": self.interval and self.interval.to_dict(),
            "result": self.result.to_dict(),
        }

    def __repr__(self) -> str:
        return f"<Condition {one_line(self.name)}: {signed(self.difference)}, {self.verdict}>"


@dataclass(frozen=True)
class _Group:
    """The conditions of one kind, as the page shows them."""

    title: str
    axis: str
    conditions: list[Condition]
    chart: Chart | None


def _curves(conditions: Sequence[Condition]) -> list[Series]:
    """One for each policy, if the levels are amounts."""
    if not all(is_finite_number(each.level) and not _is_held(each) for each in conditions):
        return []
    series = []
    for policy in list(dict.fromkeys(each.policy for each in conditions))[:COLOURS]:
        own = sorted((each for each in conditions if each.policy == policy), key=lambda each: each.level)
        x, y = np.array([(each.level, each.mean) for each in own], np.float64).T
        series.append(Series(policy, x, y, bounds_of([each.result.interval() for each in own]), dotted=True))
    return series


def _is_held(condition: Condition) -> bool:
    return condition.kind == "hold" and not condition.is_argument


@dataclass(frozen=True, eq=False, repr=False)
class Robustness(Page):
    """What `robustness` returns.

    Attributes:
        unchanged: By policy, the result that `evaluate` gives.
        conditions: Policy by policy, in the order of the levels.
    """

    env: str
    unchanged: dict[str, Result]
    conditions: list[Condition]

    @classmethod
    def of(cls, played: Sequence[tuple[Entry, Result]]) -> Self:
        """From the entries of a study for each policy."""
        unchanged: dict[str, Result] = {}
        prints: dict[str, str | None] = {}
        conditions = []
        for entry, result in played:
            role = cast(Perturbed, entry.role)
            if role.kind is None:
                unchanged[entry.model], prints[entry.model] = result, entry.fingerprint
                continue
            paired = paired_difference(unchanged[entry.model].returns, result.returns)
            found = paired.interval
            if found and entry.fingerprint == prints[entry.model]:  # the very same job hides nothing
                found = Interval(*found, found.estimate, found.confidence, found.unit, found.method)
            change = entry.model, role.kind, role.level, role.is_argument
            conditions.append(Condition(*change, result, paired.mean, found, paired.verdict))
        return cls(played[0][0].env, unchanged, conditions)

    @property
    def notes(self) -> list[str]:
        """What a reader of the figures should know."""
        results = [*self.unchanged.values(), *(each.result for each in self.conditions)]
        return list(dict.fromkeys(note for result in results for note in result.notes))

    def to_dict(self) -> dict[str, Any]:
        """The findings as plain data."""
        return {
            "env": self.env,
            "unchanged": [
                {"policy": name, "mean": result.mean, "result": result.to_dict()}
                for name, result in self.unchanged.items()
            ],
            "conditions": [each.to_dict() for each in self.conditions],
            "notes": self.notes,
        }

    def __repr__(self) -> str:
        worse = sum(each.verdict == "worse" for each in self.conditions)
        return f"<Robustness under {counted(len(self.conditions), 'condition')}: {worse:,} worse>"

    def __str__(self) -> str:
        blocks = [
            "\n".join(self._lines(policy, name)) for policy, name in short_names(self.unchanged).items()
        ]
        ending = ["Each 95% interval is over paired episodes, and holds by itself."]
        return "\n\n".join([*blocks, "\n".join(ending + [f"note: {note}" for note in self.notes])])

    def _lines(self, policy: str, name: str) -> Iterator[str]:
        unchanged = self.unchanged[policy]
        yield f"{one_line(name)} in {self.env}, seeds {unchanged.seeds[0]} to {unchanged.seeds[-1]}"
        rows = [
            ("", "mean", "difference", "interval", "verdict"),
            ("unchanged", figure(unchanged.mean), "", "", ""),
        ]
        own = [each for each in self.conditions if each.policy == policy]
        for each in own:
            figures = figure(each.mean), signed(each.difference), signed_span(each.interval)
            rows.append((each.name, *figures, each.verdict))
        yield from ("", *table(rows, right=(1, 2, 3), indent=""))
        held = [each for each in own if _is_held(each) and each.verdict == "worse"]
        if features := [str(each.level) for each in sorted(held, key=lambda each: each.difference)]:
            yield from ("", f"The features that it relies on, most first: {', '.join(features)}")

    def _groups(self) -> Iterator[_Group]:
        by_kind: dict[tuple[str, bool], list[Condition]] = {}
        for each in self.conditions:
            by_kind.setdefault((each.kind, each.is_argument), []).append(each)
        curves = {key: _curves(conditions) for key, conditions in by_kind.items()}
        every = [series for found in curves.values() for series in found]
        for (kind, is_argument), conditions in by_kind.items():
            titles = (f"The env's {kind}", f"value of {kind}") if is_argument else _TITLES[kind]
            own = curves[kind, is_argument]
            yield _Group(*titles, conditions, replace(Chart.of(own), y=Chart.of(every).y) if own else None)

    def _page(self) -> tuple[str, str, dict[str, Any]]:
        parts = {"groups": list(self._groups()), "names": short_names(self.unchanged)}
        return "robustness", f"Robustness in {self.env}", parts
