"""What a sweep has found: each entry's score, and each env's winner."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from policyrunner.evaluation import statistics
from policyrunner.evaluation.pages import Shown
from policyrunner.evaluation.result import Result
from policyrunner.evaluation.statistics import Interval
from policyrunner.evaluation.statistics.intervals import figure
from policyrunner.evaluation.statistics.race import RISK
from policyrunner.evaluation.studies.roles import Dropped
from policyrunner.evaluation.studies.store import Entry, Store
from policyrunner.policies.support.tables import one_line, short_names, table
from policyrunner.tensors.errors import UsageError, did_you_mean

_MOST_LINES = 10  # of a leaderboard, and of failures


@dataclass(frozen=True)
class Score:
    """The mean return of an entry over the stored episodes among some seeds."""

    entry: Entry
    seeds: range
    played: int
    mean: float | None
    interval: Interval | None

    @property
    def complete(self) -> bool:
        """Whether every seed has its episode."""
        return self.played == len(self.seeds)

    @property
    def dropped(self) -> bool:
        """Whether the entry left a race, after these episodes."""
        return isinstance(self.entry.role, Dropped)

    def to_dict(self) -> dict[str, Any]:
        """The score and its labels as plain data."""
        labels = ("model", "env", "options", "method", "run", "step", "fingerprint", "failure", "notes")
        return {
            **{name: getattr(self.entry, name) for name in labels},
            "seed": self.seeds.start,
            "episodes": self.played,
            "dropped": self.dropped,
            "mean": self.mean,
            "interval": self.interval and self.interval.to_dict(),
        }

    def __repr__(self) -> str:
        return f"<Score of {self.entry.label} in {self.entry.env}: {self}>"

    def __str__(self) -> str:
        if self.mean is None:
            return "no episodes"
        if self.dropped:  # an interval does not hold at a time that the returns have chosen
            return f"mean {figure(self.mean)}, dropped after {self.played:,} episodes"
        return f"mean {figure(self.mean)}, interval {self.interval or 'unknown'}"


@dataclass(frozen=True)
class Winner:
    """The best of an env's candidates. Luck helped to choose it, so `fresh` is the score to quote.

    `tied` counts the other candidates with exactly its mean, among which it is just the plan's first.
    `rivals` are the candidates that cannot be told from it, best first.
    """

    selection: Score
    fresh: Score | None
    candidates: int
    tied: int
    rivals: list[Score]

    def to_dict(self) -> dict[str, Any]:
        """The winner as plain data."""
        return {
            "env": self.selection.entry.env,
            "model": self.selection.entry.model,
            "candidates": self.candidates,
            "tied": self.tied,
            "rivals": [rival.entry.label for rival in self.rivals],
            "selection": self.selection.to_dict(),
            "fresh": self.fresh and self.fresh.to_dict(),
        }

    def __repr__(self) -> str:
        entry, fresh = self.selection.entry, self.fresh or "not scored"
        return f"<Winner of {self.candidates:,} in {entry.env}: {entry.label}; on fresh seeds, {fresh}>"


def score(store: Store, entry: Entry, seeds: range) -> Score:
    """Read an entry's score from the database."""
    returns = store.returns(entry.fingerprint, seeds)
    if not returns.size:
        return Score(entry, seeds, 0, None, None)
    return Score(entry, seeds, returns.size, statistics.estimate(returns), statistics.interval(returns))


def ranked(scores: Iterable[Score]) -> dict[str, list[Score]]:
    """The complete scores of one plan by env, best first, and those that left a race last.

    Equals stay in the plan's order.
    """
    by_env: dict[str, list[Score]] = {}
    for found in scores:
        if found.complete:
            by_env.setdefault(found.entry.env, []).append(found)
    return {
        env: sorted(field, key=lambda found: (found.dropped, -(found.mean or 0.0)))
        for env, field in by_env.items()
    }


def contests(scores: Iterable[Score]) -> list[list[Score]]:
    """The ranked scores of each env in which one plan has several candidates, and a winner."""
    # A race that was cut off may have no complete entries but those that left it.
    return [field for field in ranked(scores).values() if len(field) > 1 and not field[0].dropped]


def winners(store: Store, scores: Iterable[Score]) -> list[Winner]:
    """The winner of each contest."""
    found = []
    for best, *others in contests(scores):
        fresh = score(store, best.entry, best.entry.fresh_seeds)
        rescored = fresh if fresh.played and fresh.complete else None
        tied = sum(other.mean == best.mean and not other.dropped for other in others)
        found.append(Winner(best, rescored, 1 + len(others), tied, list(_rivals(store, best, others))))
    return found


def _rivals(store: Store, best: Score, others: list[Score]) -> Iterator[Score]:
    """The winner could have been any, so each test is corrected for all that an entry might lose to."""
    top = store.returns(best.entry.fingerprint, best.seeds)
    for other in others:
        if not other.dropped and other.seeds == best.seeds:
            returns = store.returns(other.entry.fingerprint, other.seeds)
            if statistics.paired_difference(top, returns, comparisons=len(others)).verdict != "worse":
                yield other


@dataclass(frozen=True, repr=False)
class Standings(Shown):
    """What `sweep` returns. The episodes stay in the database until `result` asks for them.

    Attributes:
        scores: One for each model, env and set of options, in the plan's order.
        winners: One for each env with several candidates.
        played: How many episodes this call played; the others were stored already.
    """

    database: Path
    scores: list[Score]
    winners: list[Winner]
    played: int

    @property
    def failures(self) -> list[Entry]:
        """The entries that could not be played to the end. Each says why in `failure`."""
        return [found.entry for found in self.scores if found.entry.failure]

    def result(self, model: str, env: str | None = None, options: str | None = None) -> Result:
        """The episodes of one entry. `env` and `options` are needed only to tell entries apart.

        `model` is an entry's whole path, or its name as the leaderboard prints it.
        """
        entries, names = [found.entry for found in self.scores], self._names()
        if labelled := {names[entry.label]: entry for entry in entries if entry.options}.get(model):
            model, options = labelled.model, options or labelled.options
        model = {names[entry.model]: entry.model for entry in entries}.get(model, model)
        for name, wanted in (("model", model), ("env", env), ("options", options)):
            choices = dict.fromkeys(getattr(entry, name) for entry in entries)
            if wanted is None and len(choices) == 1:
                continue
            if wanted not in choices:
                raise UsageError(
                    f"{name}={wanted!r} picks no one entry; {did_you_mean(str(wanted), choices)}"
                )
            entries = [entry for entry in entries if getattr(entry, name) == wanted]
        with Store(self.database) as store:
            return store.result(entries[0], entries[0].seeds)

    def to_dict(self) -> dict[str, Any]:
        """The standings as plain data."""
        return {
            "database": str(self.database),
            "played": self.played,
            "failed": len(self.failures),
            "scores": [found.to_dict() for found in self.scores],
            "winners": [winner.to_dict() for winner in self.winners],
        }

    def __repr__(self) -> str:
        return f"<Standings of {len(self.scores):,} entries, {len(self.failures):,} failed>"

    def __str__(self) -> str:
        lines, names = [], self._names()
        for env, field, verdict in self._boards(names):
            lines += [env, *_leaderboard(field, names), *verdict, ""]
        failed = [f"failed: {names[entry.label]} in {entry.env}: {entry.failure}" for entry in self.failures]
        lines += [*failed[:_MOST_LINES], *_rest(len(failed))]
        return "\n".join([*lines, f"played {self.played:,} new episodes; all are in {self.database}"])

    def _page(self) -> tuple[str, str, dict[str, Any]]:
        names = self._names()
        return "standings", f"Sweep in {self.database.name}", {"boards": self._boards(names), "names": names}

    def _boards(self, names: dict[str, str]) -> list[tuple[str, list[Score], list[str]]]:
        """Each env, its scores from the best down, and what there is to say of its winner."""
        verdicts = {winner.selection.entry.env: list(_verdict(winner, names)) for winner in self.winners}
        return [
            (env, field, [*verdicts.get(env, []), *_risk(field)])
            for env, field in ranked(self.scores).items()
        ]

    def _names(self) -> dict[str, str]:
        """How each model and each label is printed."""
        whole = (name for found in self.scores for name in (found.entry.model, found.entry.label))
        return {name: one_line(short) for name, short in short_names(whole).items()}


def _leaderboard(field: list[Score], names: dict[str, str]) -> list[str]:
    shown = enumerate(field[:_MOST_LINES], 1)
    rows = [[f"{rank:>2}", names[found.entry.label], str(found)] for rank, found in shown]
    return [*table(rows), *_rest(len(field))]


def _rest(count: int) -> Iterator[str]:
    if count > _MOST_LINES:
        yield f"      and {count - _MOST_LINES:,} more, which --json and `policyrunner report` list"


def _risk(field: list[Score]) -> Iterator[str]:
    if dropped := [found for found in field if found.dropped]:
        fewest = min(found.played for found in dropped)
        proviso = "returns stay within score_range"
        if not dropped[0].entry.score_range:
            proviso = (
                f"its first {fewest:,} episodes missed no rare failure, which a score_range would allow for"
            )
        yield f"  the race dropped {len(dropped):,}, with a {RISK:.0%} risk of losing the best if {proviso}"


def _verdict(winner: Winner, names: dict[str, str]) -> Iterator[str]:
    tie = f", the first of {winner.tied + 1:,} with this mean" if winner.tied else ""
    yield f"  winner of {winner.candidates:,}: {names[winner.selection.entry.label]}{tie}"
    if winner.tied + 1 == winner.candidates and len(winner.selection.entry.provenance.get("agents", ())) > 1:
        yield "  a score is the sum over the agents, which says nothing in a zero-sum game; play a tournament"
    if fresh := winner.fresh:
        yield f"  on {fresh.played:,} fresh seeds: {fresh}"
    else:
        yield "  not scored on fresh seeds, so its mean is likely too high"
    if rivals := [names[rival.entry.label] for rival in winner.rivals]:
        more = f" and {len(rivals) - _MOST_LINES:,} more" if rivals[_MOST_LINES:] else ""
        yield f"  cannot be told from it: {', '.join(rivals[:_MOST_LINES])}{more}"
    else:
        yield "  every other candidate is worse beyond chance"
