"""The difference between two policies that played the same seeds."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from policyrunner.evaluation.statistics.episodes import interval
from policyrunner.evaluation.statistics.intervals import Interval, as_sample, check_share, mean
from policyrunner.tensors.errors import UsageError

Verdict: TypeAlias = Literal["better", "worse", "identical", "too few episodes to tell"]


@dataclass(frozen=True)
class Difference:
    """The candidate's return less the baseline's, averaged over the seeds."""

    mean: float
    interval: Interval | None
    verdict: Verdict


def paired_difference(
    baseline: ArrayLike, candidate: ArrayLike, *, confidence: float = 0.95, comparisons: int = 1
) -> Difference:
    """Compare returns seed by seed, with a paired t interval.

    The interval is widened so that all of `comparisons` such intervals hold together (Bonferroni).

    >>> paired_difference([1, 5, 9, 2, 7, 4], [2, 7, 10, 4, 8, 6]).verdict
    'better'
    """
    check_share("confidence", confidence)
    before, after = as_sample(baseline, "baseline"), as_sample(candidate, "candidate")
    if before.size != after.size:
        raise UsageError(f"{before.size} and {after.size} returns cannot be paired; play the same seeds")
    if comparisons < 1:
        raise UsageError(f"comparisons is {comparisons}; it counts this one, so give at least 1")
    differences, risk = after - before, (1 - confidence) / comparisons
    found = interval(differences, confidence=1 - risk, unit="paired episodes")
    return Difference(mean(differences), found, _verdict(found, int(np.count_nonzero(differences)), risk))


def _verdict(found: Interval | None, differing: int, risk: float) -> Verdict:
    if not differing:
        return "identical"
    # Three wins of 1 have no spread, and so a t interval of no width; yet equal policies give three
    # differences of one sign a quarter of the time. No verdict rests on fewer than chance could explain.
    if found is None or math.ldexp(1, 1 - differing) > risk or found.low <= 0 <= found.high:
        return "too few episodes to tell"
    return "better" if found.low > 0 else "worse"
