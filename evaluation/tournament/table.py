"""What a tournament has found: each match, each player's rating, and cycles."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

import numpy as np
from typing_extensions import Self

from policyrunner.evaluation.pages import Page
from policyrunner.evaluation.result import ONE_GAME, Result, is_one_game
from policyrunner.evaluation.statistics import Interval, paired_difference
from policyrunner.evaluation.statistics.intervals import Floats, signed, signed_span
from policyrunner.evaluation.statistics.ratings import bradley_terry, cycles
from policyrunner.evaluation.studies.roles import Seated
from policyrunner.evaluation.studies.store import Entry
from policyrunner.policies.support.tables import one_line, short_names, table

_MOST_COLUMNS = 12  # of the cross table, as text
_OF_THE_LEADER = {
    "better": "beats",
    "worse": "loses to",
    "even": "is even with",
    "too few episodes to tell": "cannot yet be told from",
}


@dataclass(frozen=True, eq=False)
class Match:
    """All games between two players, as `first` sees them.

    Attributes:
        score: Its share of the points, with a draw as half.
        interval: For the score, over seeds. All matches' intervals hold together at 95%.
        verdict: "better", "worse", "even" on every seed, or "too few episodes to tell".
        results: With `first` on the first side, and on the second. Their returns are those of the first side.
    """

    first: str
    second: str
    wins: int
    draws: int
    losses: int
    score: float
    interval: Interval | None
    verdict: Literal["better", "worse", "even", "too few episodes to tell"]
    results: tuple[Result, Result]

    def to_dict(self) -> dict[str, Any]:
        """The match as plain data."""
        return vars(self) | {
            "interval": self.interval and self.interval.to_dict(),
            "results": [result.to_dict() for result in self.results],
        }

    def __repr__(self) -> str:
        return f"<Match of {self.first!r} against {self.second!r}: +{self.wins} ={self.draws} -{self.losses}>"


@dataclass(frozen=True)
class Rating:
    """A player's Bradley-Terry rating on Elo's scale, where the field's mean is 0, and all its games."""

    name: str
    rating: float
    interval: Interval | None
    wins: int
    draws: int
    losses: int

    def to_dict(self) -> dict[str, Any]:
        """The rating as plain data."""
        return vars(self) | {"interval": self.interval and self.interval.to_dict()}

    def __repr__(self) -> str:
        return f"<Rating of {self.name!r}: {self.rating:+.0f}>"


@dataclass(frozen=True, eq=False, repr=False)
class Tournament(Page):
    """What `tournament` returns.

    Attributes:
        sides: The agents of the two sides.
        ratings: From the best player to the worst. Equals stay in the order in which they were given.
        cycles: Lists of players who each beat the next beyond chance, as the last does the first.
        first_side_score: The share of all points that went to the first side, whoever took it.
    """

    env: str
    sides: tuple[list[str], list[str]]
    ratings: list[Rating]
    matches: list[Match]
    cycles: list[list[str]]
    first_side_score: float

    @classmethod
    def of(cls, played: Sequence[tuple[Entry, Result]]) -> Self:
        """From a study's entries, one for each pair in each order."""
        roles = [cast(Seated, entry.role) for entry, _ in played]
        results = {role.players: result for role, (_, result) in zip(roles, played, strict=True)}
        points = {players: _points(result, roles[0].sides[1]) for players, result in results.items()}
        names = list(dict.fromkeys(name for players in results for name in players))
        pairs = list(itertools.combinations(names, 2))
        games = [np.array([points[a, b], 1 - points[b, a]]) for a, b in pairs]
        matches = [
            _match(a, b, each, (results[a, b], results[b, a]), len(pairs))
            for (a, b), each in zip(pairs, games, strict=True)
        ]
        rated = zip(names, bradley_terry(np.mean(games, axis=1), len(names)), strict=True)
        both_ways = _both_ways(matches)
        ratings = [Rating(name, *rating, *_totals(name, both_ways)) for name, rating in rated]
        ratings.sort(key=lambda each: -each.rating)
        loops = _cycles([each.name for each in ratings], both_ways)
        first_side_score = float(np.mean(list(points.values())))
        return cls(played[0][0].env, roles[0].sides, ratings, matches, loops, first_side_score)

    @property
    def ranking(self) -> list[str]:
        """The players' names, from the best to the worst."""
        return [each.name for each in self.ratings]

    @property
    def notes(self) -> list[str]:
        """What a reader of the figures should know."""
        played = (note for match in self.matches for result in match.results for note in result.notes)
        return [*self._doubts(), *dict.fromkeys(played)]

    def to_dict(self) -> dict[str, Any]:
        """The tournament as plain data."""
        return {
            "env": self.env,
            "sides": list(self.sides),
            "ranking": self.ranking,
            "ratings": [each.to_dict() for each in self.ratings],
            "matches": [each.to_dict() for each in self.matches],
            "cycles": self.cycles,
            "first_side_score": self.first_side_score,
            "notes": self.notes,
        }

    def __repr__(self) -> str:
        return f"<Tournament of {len(self.ratings):,} players, led by {one_line(self.ranking[0])!r}>"

    def __str__(self) -> str:
        names, seeds = short_names(self.ranking), self.matches[0].results[0].seeds
        rows = [("", "", "rating", "95% interval", "won", "drawn", "lost")]
        for rank, each in enumerate(self.ratings, 1):
            span = signed_span(each.interval and [round(bound) for bound in each.interval])
            won, drawn, lost = (f"{count:,}" for count in (each.wins, each.draws, each.losses))
            rows.append((str(rank), names[each.name], signed(round(each.rating)), span, won, drawn, lost))
        lines = [f"{self.env}, seeds {seeds[0]} to {seeds[-1]} from both seats", ""]
        lines += table(rows, right=(0, 2, 3, 4, 5, 6), indent="")
        if len(names) <= _MOST_COLUMNS:
            cross = [["", "won-drawn-lost against", *map(str, range(1, len(names) + 1))]]
            for rank, (name, cells) in enumerate(self._cross().items(), 1):
                counts = (f"{cell.wins}-{cell.draws}-{cell.losses}" if cell else "" for cell in cells)
                cross.append([str(rank), names[name], *counts])
            lines += ["", *table(cross, right=(0, *range(2, len(names) + 2)), indent="")]
        return "\n".join(
            [*lines, "", *map(_whole_line, self._remarks()), *(f"note: {n}" for n in self.notes)]
        )

    def _cross(self) -> dict[str, list[Match | None]]:
        """Each player's matches, as it sees them, in the order of the ranking."""
        seen = {(match.first, match.second): match for match in _both_ways(self.matches)}
        return {a: [seen.get((a, b)) for b in self.ranking] for a in self.ranking}

    def _remarks(self) -> Iterator[str]:
        names = short_names(self.ranking)
        leader, verdicts = self.ranking[0], dict[str, list[str]]()
        for match in filter(None, self._cross()[leader]):
            verdicts.setdefault(_OF_THE_LEADER[match.verdict], []).append(names[match.second])
        lead = "shares the lead" if self.ratings[0].rating == self.ratings[1].rating else "leads"
        said = (f"{how} {', '.join(others)}" for how, others in sorted(verdicts.items()))
        yield f"{names[leader]} {lead}. It {'; '.join(said)}."
        for cycle in self.cycles:
            first, *rest = (names[name] for name in (*cycle, cycle[0]))
            yield f"A cycle, which no ranking can show: {first} beats {', which beats '.join(rest)}."
        yield f"The first side ({', '.join(self.sides[0])}) took {self.first_side_score:.0%} of the points."

    def _doubts(self) -> Iterator[str]:
        names = short_names(self.ranking)
        if all(match.verdict == "even" for match in self.matches):
            yield "every match was even on every seed, so these games do not tell the players apart"
        elif alike := [match for match in self.matches if all(map(is_one_game, match.results))]:
            more = f" (and {len(alike) - 1:,} more pairs)" * (len(alike) > 1)
            yield f"{names[alike[0].first]} and {names[alike[0].second]}{more} {ONE_GAME}"
        endings = [ending for match in self.matches for result in match.results for ending in result.endings]
        if capped := endings.count("capped"):
            yield (
                f"{capped:,} of {len(endings):,} games were cut off and scored as they stood, which may be "
                "as draws; --max-steps (max_steps=) lets them run longer"
            )
        for each in self.ratings:
            if not each.draws and not (each.wins and each.losses):
                did, way = ("won", "higher") if each.wins else ("lost", "lower")
                yield f"{names[each.name]} {did} every game, so its true rating may be any amount {way}"

    def _page(self) -> tuple[str, str, dict[str, Any]]:
        parts = {"names": short_names(self.ranking), "cross": self._cross(), "remarks": list(self._remarks())}
        return "tournament", f"Tournament in {self.env}", parts


def _whole_line(text: str) -> str:
    return one_line(text, limit=len(text) * 10)


def _points(result: Result, others: Sequence[str]) -> Floats:
    """1 for each game that the first side won, and a half for a draw."""
    theirs = [
        math.fsum(cast(list[float], row))
        for row in zip(*(result.agent_returns[n] for n in others), strict=True)
    ]
    return np.asarray((np.sign(result.returns - theirs) + 1) / 2)


def _match(first: str, second: str, games: Floats, results: tuple[Result, Result], matches: int) -> Match:
    wins, draws, losses = (int((games == points).sum()) for points in (1, 0.5, 0))
    by_seed = games.mean(axis=0)
    lead = paired_difference(np.full_like(by_seed, 0.5), by_seed, comparisons=matches)
    score, found = float(by_seed.mean()), lead.interval
    if found:
        low, high = np.clip(np.add(found, 0.5), 0, 1)
        found = Interval(low, high, score, found.confidence, "seeds", found.method, found.unseen)
    verdict: Any = "even" if lead.verdict == "identical" else lead.verdict
    return Match(first, second, wins, draws, losses, score, found, verdict, results)


def _turned(match: Match) -> Match:
    """As the second player sees it."""
    if found := match.interval:
        bounds = 1 - found.high, 1 - found.low, 1 - found.estimate
        found = Interval(*bounds, found.confidence, found.unit, found.method, found.unseen)
    verdict: Any = {"better": "worse", "worse": "better"}.get(match.verdict, match.verdict)
    counts = match.losses, match.draws, match.wins
    return Match(match.second, match.first, *counts, 1 - match.score, found, verdict, match.results[::-1])


def _both_ways(matches: Sequence[Match]) -> list[Match]:
    return [*matches, *map(_turned, matches)]


def _cycles(ranking: Sequence[str], both_ways: Sequence[Match]) -> list[list[str]]:
    won = {(match.first, match.second) for match in both_ways if match.verdict == "better"}
    beats = np.array([[(a, b) in won for b in ranking] for a in ranking])
    return [[ranking[place] for place in cycle] for cycle in cycles(beats)]


def _totals(name: str, both_ways: Sequence[Match]) -> tuple[int, int, int]:
    own = [m for m in both_ways if m.first == name]
    return sum(m.wins for m in own), sum(m.draws for m in own), sum(m.losses for m in own)
