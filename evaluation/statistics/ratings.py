"""Bradley-Terry ratings of players who have all met on shared seeds, and cycles in who beats whom."""

import itertools
import math

import numpy as np
from numpy.typing import NDArray

from policyrunner.evaluation.statistics.intervals import Floats, Interval, t_quantile

ELO = 400 / math.log(10)  # a lead of 400 stands for odds of ten to one
_GAMES = 2  # of a pair on each seed
_TURNS = 100


def bradley_terry(
    points: Floats, players: int, confidence: float = 0.95
) -> list[tuple[float, Interval | None]]:
    """Each player's rating on Elo's scale, around a mean of 0, with its interval.

    `points` has a row for each pair, in the order of `itertools.combinations`, and a column for each seed:
    the share that the pair's first took of their two games there. Each pair gets one more game, a draw, so
    that a player who never lost has a finite rating.

    The intervals are a sandwich estimate over seeds. So they hold where games on one seed depend on each
    other, where many are draws, and where no ratings could explain the results.
    """
    pairs = np.array(list(itertools.combinations(range(players), 2)))
    design = np.eye(players)[pairs[:, 0]] - np.eye(players)[pairs[:, 1]]
    seeds = points.shape[1]
    games, won = _GAMES * seeds + 1, _GAMES * points.sum(axis=1) + 0.5
    strengths = np.zeros(players)
    for _ in range(_TURNS):  # Newton's method, with steps short enough for the likelihood to keep its shape
        chances = 1 / (1 + np.exp(-design @ strengths))
        # Adding to every entry settles the mean, which the results leave open.
        inverse = np.linalg.inv((design.T * games * chances * (1 - chances)) @ design + 1)
        step = inverse @ design.T @ (won - games * chances)
        strengths += step / max(1.0, float(np.abs(step).max()))
        if np.abs(step).max() < 1e-12:
            break
    ratings = (ELO * strengths).round(9).tolist()  # so that equals tie
    if seeds < 2:
        return [(rating, None) for rating in ratings]
    by_seed = design.T @ (_GAMES * (points - points.mean(axis=1, keepdims=True)))
    # The added game is in doubt too.
    spread = by_seed @ by_seed.T * seeds / (seeds - 1) + design.T @ design / 2
    halves = ELO * t_quantile(confidence, seeds - 1) * np.sqrt(np.diag(inverse @ spread @ inverse))
    return [
        (
            rating,
            Interval(rating - half, rating + half, rating, confidence, "seeds", "Bradley-Terry, sandwich"),
        )
        for rating, half in zip(ratings, halves.tolist(), strict=True)
    ]


def cycles(beats: NDArray[np.bool_]) -> list[list[int]]:
    """A shortest cycle through each player who is in any. Each beats the next, and the last the first.

    >>> cycles(np.array([[0, 0, 1], [1, 0, 0], [0, 1, 0]], bool))
    [[0, 2, 1]]
    """
    from scipy.sparse.csgraph import shortest_path

    distances, before = shortest_path(beats.astype(np.float64), return_predecessors=True, unweighted=True)
    found: list[list[int]] = []
    for first in range(len(beats)):
        back = np.where(beats[:, first], distances[first], np.inf)
        if np.isfinite(back.min()) and not any(first in cycle for cycle in found):
            path = [int(back.argmin())]
            while path[0] != first:
                path.insert(0, int(before[first, path[0]]))
            found.append(path)
    return found
