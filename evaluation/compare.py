"""Is a candidate really better than the baseline? Results are set against its result on the same seeds."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
from typing_extensions import Self

from policyrunner.agents.contract.settings import ContractLike
from policyrunner.envs.options import RunOptions, Wrapper
from policyrunner.envs.players import Policies, describe, player_for, team_for
from policyrunner.envs.source import EnvLike, EnvSource
from policyrunner.envs.team import Player, Team
from policyrunner.envs.training import sources_for
from policyrunner.evaluation.pages import Page
from policyrunner.evaluation.result import ONE_GAME, Result, is_constant_sum, is_one_game
from policyrunner.evaluation.running import Job
from policyrunner.evaluation.statistics import Interval, paired_difference
from policyrunner.evaluation.statistics.episodes import Verdict, check_margin
from policyrunner.evaluation.statistics.intervals import (
    check_share,
    figure,
    percent,
    signed,
    signed_span,
    unseen_share,
)
from policyrunner.evaluation.studies.cases import Case, play_cases, study_name
from policyrunner.evaluation.studies.entrants import Side, listed, names_of, read_each, sides_of
from policyrunner.evaluation.studies.roles import Compared
from policyrunner.evaluation.studies.store import Entry
from policyrunner.policies.support.files import PathLike
from policyrunner.policies.support.tables import counted, short_names, table
from policyrunner.tensors.errors import UsageError, warn

_WIDEST = 3
_VERDICTS = {
    "better": "is better than the baseline",
    "worse": "is worse than the baseline",
    "identical": "has the baseline's return on every seed",
    "equivalent": "is equivalent to the baseline, within {margin}",
    "too few episodes to tell": "may be better or worse: too few episodes to tell",
}
_SUM_SAYS_NOTHING = (
    "the agents' returns add up to the same in every episode, as in a zero-sum game, so their sum says "
    "nothing; score one side with --opponent MODEL (opponent= in Python), or play a tournament"
)


@dataclass(frozen=True, eq=False)
class Contrast:
    """One result against the baseline's.

    Attributes:
        difference: The mean of its return less the baseline's, seed by seed.
        interval: For the difference, corrected for the number of contrasts; None for one episode.
        verdict: "better", "worse", "identical", "equivalent" or "too few episodes to tell".
        widest_seeds: Where the two differ most, in either direction.
        no_worse: Whether a loss of the margin or more is ruled out; None without a margin.
    """

    name: str
    result: Result
    difference: float
    interval: Interval | None
    verdict: Verdict
    widest_seeds: list[int]
    no_worse: bool | None = field(default=None, kw_only=True)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}: {figure(self.difference)}, {self.verdict}>"

    def to_dict(self) -> dict[str, Any]:
        """The contrast as plain data."""
        return {
            "name": self.name,
            "verdict": self.verdict,
            "difference": self.difference,
            "interval": self.interval and self.interval.to_dict(),
            "no_worse": self.no_worse,
            "widest_seeds": self.widest_seeds,
            "result": self.result.to_dict(),
        }


def contrast(
    baseline: Result, others: Mapping[str, Result], confidence: float, margin: float | None = None
) -> list[Contrast]:
    """Set each named result against the baseline's, so that all intervals hold together."""
    found = []
    for name, result in others.items():
        paired = paired_difference(
            baseline.returns, result.returns, confidence=confidence, comparisons=len(others), margin=margin
        )
        gaps = np.abs(result.returns - baseline.returns)
        widest = [int(result.seeds[row]) for row in np.argsort(-gaps, kind="stable")[:_WIDEST] if gaps[row]]
        found.append(
            Contrast(
                name, result, paired.mean, paired.interval, paired.verdict, widest, no_worse=paired.no_worse
            )
        )
    return found


def contrast_table(
    baseline: Result, contrasts: Sequence[Contrast], names: Sequence[str], confidence: float
) -> str:
    """The baseline and its contrasts in columns, under a line that says what was played.

    `names` label the rows, the baseline's first.
    """
    rows = [("", "mean", "difference", "interval", "verdict"), (names[0], figure(baseline.mean), "", "", "")]
    for name, each in zip(names[1:], contrasts, strict=True):
        figures = figure(each.result.mean), signed(each.difference), signed_span(each.interval)
        rows.append((name, *figures, each.verdict))
    return "\n".join(
        [_heading(baseline, len(contrasts), confidence), "", *table(rows, right=(1, 2, 3), indent="")]
    )


def _heading(baseline: Result, contrasts: int, confidence: float) -> str:
    side, agents = baseline.provenance.get("side"), len(baseline.agent_returns)
    scored = f", for {', '.join(side)}" if side else f", summed over {agents} agents" if agents > 1 else ""
    corrected = f", corrected for {contrasts} comparisons" if contrasts > 1 else ""
    return (
        f"{baseline.provenance['env']}{scored}, seeds {baseline.seeds[0]} to {baseline.seeds[-1]}; "
        f"{confidence * 100:.4g}% intervals over paired episodes{corrected}"
    )


@dataclass(frozen=True, eq=False)
class Comparison(Page):
    """Candidates against one baseline, on shared seeds. All intervals hold together at `confidence`."""

    baseline_name: str
    baseline: Result
    candidates: list[Contrast]
    confidence: float
    margin: float | None = None

    @classmethod
    def of(cls, played: Sequence[tuple[Entry, Result]]) -> Self:
        """From a study's entries, the baseline's first."""
        (entry, baseline), *others = played
        role, named = cast(Compared, entry.role), {each.model: result for each, result in others}
        candidates = contrast(baseline, named, role.confidence, role.margin)
        return cls(entry.model, baseline, candidates, role.confidence, role.margin)

    @property
    def notes(self) -> list[str]:
        """What a reader of the figures should know."""
        results = [self.baseline, *(candidate.result for candidate in self.candidates)]
        played = dict.fromkeys(note for result in results for note in result.notes)
        if "side" in self.baseline.provenance and all(map(is_one_game, results)):
            return [f"each policy {ONE_GAME}", *played]
        return [*([_SUM_SAYS_NOTHING] if is_constant_sum(results) else []), *played]

    def to_dict(self) -> dict[str, Any]:
        """The comparison as plain data."""
        return {
            "confidence": self.confidence,
            "margin": self.margin,
            "baseline": {"name": self.baseline_name, "result": self.baseline.to_dict()},
            "candidates": [candidate.to_dict() for candidate in self.candidates],
            "notes": self.notes,
        }

    def __repr__(self) -> str:
        verdicts = ", ".join(candidate.verdict for candidate in self.candidates)
        return f"<Comparison with {self.baseline_name}: {verdicts}>"

    def __str__(self) -> str:
        first, *names = self._names().values()
        lines = [
            contrast_table(self.baseline, self.candidates, [f"{first} (baseline)", *names], self.confidence)
        ]
        for name, candidate in zip(names, self.candidates, strict=True):
            lines += ["", f"{name} {self._verdict(candidate)}", *self._widest(candidate)]
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])

    def _page(self) -> tuple[str, str, dict[str, Any]]:
        names, heading = self._names(), _heading(self.baseline, len(self.candidates), self.confidence)
        remarks = [f"{names[each.name]} {self._verdict(each)}" for each in self.candidates]
        parts = {"names": names, "heading": heading, "remarks": remarks}
        return "comparison", f"Comparison with {names[self.baseline_name]}", parts

    def _names(self) -> dict[str, str]:
        return short_names([self.baseline_name, *(each.name for each in self.candidates)])

    def _verdict(self, candidate: Contrast) -> str:
        margin, count = figure(self.margin or 0), len(self.baseline)
        text = _VERDICTS[candidate.verdict].format(margin=margin)
        if candidate.verdict in ("identical", "equivalent"):
            share = percent(unseen_share(count, self.confidence))
            return f"{text}, though {counted(count, 'episode')} can miss an outcome as common as {share}."
        if self.margin and candidate.verdict != "better":
            return f"{text}. A loss of {margin} or more is {'' if candidate.no_worse else 'not '}ruled out."
        return f"{text}."

    def _widest(self, candidate: Contrast) -> Iterator[str]:
        for seed in candidate.widest_seeds:
            row = np.searchsorted(self.baseline.seeds, seed)
            ours, theirs = candidate.result.returns[row], self.baseline.returns[row]
            yield f"  seed {seed}: {figure(ours)} against the baseline's {figure(theirs)}"


def compare(
    baseline: Policies,
    candidates: Policies | Iterable[Policies],
    env: EnvLike = None,
    episodes: int = 100,
    *,
    seed: int = 0,
    confidence: float = 0.95,
    margin: float | None = None,
    opponent: Policies | None = None,
    side: Side | None = None,
    backend: Any = None,
    normalize: Any = None,
    contract: ContractLike = None,
    deterministic: bool | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Iterable[Wrapper] | None = (),
    atari: bool = False,
    lanes: int | None = None,
    max_steps: int | None = None,
    reuse_envs: bool = False,
    info_keys: Sequence[str] = (),
    workers: int | None = 1,
    ray: str | None = None,
    timeout: float | None = None,
    progress: bool = True,
    database: PathLike | None = None,
) -> Comparison:
    """Play one candidate, or a list of them, on the same seeds as a baseline.

    The options are those of `evaluate`, and apply to every policy. `normalize` may also be a list with a
    file (or None) for each: the baseline's first, and an opponent's last. Policies that differ in more go in
    as ready agents. Each checkpoint plays inside its own wrappers. Without `env`, all that declare one must
    declare the same.

    >>> found = compare("old.onnx", "new.onnx", "LunarLander-v3").candidates[0]  # doctest: +SKIP
    >>> found.verdict, found.difference, found.interval  # doctest: +SKIP

    Args:
        margin: The largest difference of mean returns that does not matter. A candidate whose whole interval
            lies within it is "equivalent".
        opponent: In a PettingZoo game, who plays all agents but those of `side`.
        side: The agents that are scored, by names or patterns; by default the first of two.
        database: An SQLite file that keeps the episodes, so that only the missing ones are played.
    """
    options = RunOptions.among(locals())
    check_share("confidence", confidence)
    check_margin(margin)
    policies = [baseline, *listed(candidates)]
    if len(policies) < 2:
        raise UsageError("there is no candidate to compare with the baseline; give at least one")
    read = read_each(policies if opponent is None else [*policies, opponent], options)
    rival = None if opponent is None else read.pop()
    sources = sources_for([policy for policy, _ in read], env, options)
    seated = [_seated(*each, source, rival, side) for each, source in zip(read, sources, strict=True)]
    entrants, jobs = zip(*seated, strict=True)  # all are checked before any is played
    names, role = names_of(entrants), Compared(float(confidence), margin and float(margin))
    against = rival and describe(jobs[0].agent)["model"]
    study = study_name("comparison", jobs[0], names[0], jobs[0].side, against)
    cases = [Case.of(job, study, name, role) for name, job in zip(names, jobs, strict=True)]
    played = play_cases(cases, options, database)
    if is_constant_sum([result for _, result in played]):
        warn(f"{sources[0].name}: {_SUM_SAYS_NOTHING}")
    return Comparison.of(played)


def _seated(
    policy: Any,
    options: RunOptions,
    source: EnvSource,
    rival: tuple[Any, RunOptions] | None,
    side: Side | None,
) -> tuple[Player, Job]:
    """A policy as it plays, and its job, in which a rival may take the other side."""
    ours, theirs = ({}, {}) if rival is None and side is None else sides_of(source, side)
    if rival is None:
        player = player_for(policy, source, **options.for_agent)
        return player, Job.of(player, source, options, list(map(str, ours)))
    team = team_for(policy, ours, **options.for_agent)
    others = team_for(rival[0], theirs, **rival[1].for_agent)
    return team, Job.of(Team(team.agents | others.agents), source, options, list(map(str, ours)))
