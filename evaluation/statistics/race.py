"""The rule of a race: when paired episodes have shown that an entry is not the best.

Against each entry, a gambler bets on every seed that the leader so far will score higher. If the entry is the
best, no such bet is favourable, and the chance that the stake ever grows twentyfold is at most 5%, however
often one looks (Ville's inequality). A bet must know the worst that can happen. That is taken to be the
widest gap on one seed among the entries still racing, so a field in which some fail rarely is judged slowly.
A t test has no such caution: it drops a steady best for any rival whose failures have yet to show.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from policyrunner.evaluation.statistics.intervals import Floats

RISK = 0.05  # of ever dropping the best entry
_FIRST_LOOK = 10
_GROWTH = 1.5  # from look to look, each of which compiles the models again
_FEWEST_EPISODES = 60  # of all the racers together, from which to judge the widest gap
_STAKES = {0.98: 0.6, 0.5: 0.3, 0.15: 0.1}  # the share that the widest gap would cost, and who bets so


def looks(episodes: int) -> Iterator[int]:
    """After how many episodes the rule is applied. They are the same for any total.

    >>> list(looks(100))
    [10, 15, 23, 35, 53, 80]
    """
    count = _FIRST_LOOK
    while count < episodes:
        yield count
        count = math.ceil(count * _GROWTH)


def survivors(returns: Floats, least_gap: float = 0.0) -> NDArray[np.intp]:
    """The rows that stay in the race, of returns by entry and seed. Gaps of `least_gap` are allowed for."""
    racing = np.arange(len(returns))
    while racing.size > 1 and (field := returns[racing]).size >= _FEWEST_EPISODES:
        if not (beaten := _beaten(field, least_gap)).any():
            break
        racing = racing[~beaten]  # without them, the widest gap may be narrower
    return racing


def _beaten(field: Floats, least_gap: float) -> NDArray[np.bool_]:
    widest = max(float(np.ptp(field, axis=0).max()), least_gap) or 1.0
    totals = field.cumsum(axis=1)
    # A seed's leader is chosen without a look at that seed. On the first, the bet is on the whole field.
    leaders = np.r_[field[:, 0].mean(), field[totals[:, :-1].argmax(axis=0), np.arange(1, field.shape[1])]]
    gains = (leaders - field) / widest
    by_stake = [math.log(share) + np.log1p(stake * gains).sum(axis=1) for stake, share in _STAKES.items()]
    wealth = np.logaddexp.reduce(by_stake, axis=0)
    return np.asarray((wealth >= -math.log(RISK)) & (totals[:, -1] < totals[:, -1].max()))
