"""Statistics of episodes: of one policy's, and between two policies that played the same seeds.

Every interval is a closed form: it needs no seed, and costs at most a sort, even for a million episodes.
"""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from policyrunner.envs.errors import is_finite_number
from policyrunner.evaluation.statistics.intervals import (
    Floats,
    Interval,
    as_sample,
    check_share,
    mean,
    t_quantile,
    unseen_share,
)
from policyrunner.tensors.errors import UsageError, did_you_mean

STATISTICS = ("mean", "median", "iqm", "tail_mean", "success_rate")
TAIL = 0.1
Verdict: TypeAlias = Literal[
    "better", "worse", "identical", "equivalent", "too few episodes to tell", "stays up"
]


@dataclass(frozen=True)
class Difference:
    """The candidate's return less the baseline's, averaged over the seeds.

    `no_worse` says whether a loss of the margin or more is ruled out. It is None without a margin.
    """

    mean: float
    interval: Interval | None
    verdict: Verdict
    no_worse: bool | None = None


def interquartile_mean(values: ArrayLike) -> float:
    """The mean of the middle half. A quarter of the count, rounded down, is cut from each end."""
    ordered = np.sort(as_sample(values))
    cut = ordered.size // 4
    return mean(ordered[cut : ordered.size - cut])


def tail_mean(values: ArrayLike, tail: float = TAIL) -> float:
    """The mean of the lowest share `tail` of the values (CVaR); the value at the edge counts in part."""
    return mean(_tail_terms(as_sample(values), tail))


def estimate(values: ArrayLike, statistic: str = "mean", *, tail: float = TAIL) -> float:
    """One of `STATISTICS`. For "success_rate" the values are true or false."""
    sample = _checked(values, statistic)
    match statistic:
        case "median":
            return float(np.median(sample))
        case "iqm":
            return interquartile_mean(sample)
        case "tail_mean":
            return tail_mean(sample, tail)
    return mean(sample)


def interval(
    values: ArrayLike,
    statistic: str = "mean",
    *,
    confidence: float = 0.95,
    tail: float = TAIL,
    unit: str = "episodes",
) -> Interval | None:
    """One of `STATISTICS` with its interval, taking the values as independent draws of `unit`.

    There is no interval for a single value, nor for a tail that holds fewer than two.

    >>> print(interval([90.0, 100.0, 110.0]))
    75.16 to 124.8 (95%, over episodes)
    """
    check_share("confidence", confidence)
    sample = _checked(values, statistic)
    centre = estimate(sample, statistic, tail=tail)
    if sample.size * (tail if statistic == "tail_mean" else 1) < 2:
        return None
    match statistic:
        case "mean":
            method, bounds = "Student's t", _student(sample, centre, confidence)
        case "median":
            method, (bounds, confidence) = "order statistics", _order_statistics(sample, confidence)
        case "iqm":
            method, bounds = "Tukey-McLaughlin", _winsorized(sample, centre, confidence)
        case "tail_mean":
            method, bounds = "skew-corrected t", _skewed(_tail_terms(sample, tail), confidence, tail)
        case _:
            method, bounds = "Wilson", _wilson(centre, sample.size, confidence)
    is_blind = bounds[0] == bounds[1] and sample.min() == sample.max()
    unseen = unseen_share(sample.size, confidence) if is_blind else None
    return Interval(*bounds, centre, confidence, unit, method, unseen)


def paired_difference(
    baseline: ArrayLike,
    candidate: ArrayLike,
    *,
    confidence: float = 0.95,
    comparisons: int = 1,
    margin: float | None = None,
) -> Difference:
    """Compare returns seed by seed, with a paired t interval.

    The interval is widened so that all of `comparisons` such intervals hold together (Bonferroni).
    If all of it lies within `margin` of 0, the verdict is "equivalent".

    >>> paired_difference([1, 5, 9, 2, 7, 4], [2, 7, 10, 4, 8, 6]).verdict
    'better'
    """
    check_share("confidence", confidence)
    check_margin(margin)
    before, after = as_sample(baseline, "baseline"), as_sample(candidate, "candidate")
    if before.size != after.size:
        raise UsageError(f"{before.size} and {after.size} returns cannot be paired; play the same seeds")
    if comparisons < 1:
        raise UsageError(f"comparisons is {comparisons}; it counts this one, so give at least 1")
    differences, risk = after - before, (1 - confidence) / comparisons
    found = interval(differences, confidence=1 - risk, unit="paired episodes")
    verdict = _verdict(found, int(np.count_nonzero(differences)), risk)
    if margin is None:
        return Difference(mean(differences), found, verdict)
    low, high = found if found and _are_enough(differences.size, risk) else (-math.inf, math.inf)
    if -margin < low and high < margin and verdict != "identical":
        verdict = "equivalent"
    return Difference(mean(differences), found, verdict, -margin < low)


def check_margin(margin: object) -> None:
    """Refuse what is neither None nor a difference of returns."""
    if margin is not None and not (is_finite_number(margin) and margin > 0):
        raise UsageError(
            f"margin is {margin!r}; give the largest difference of mean returns that does not matter to you, "
            "as a number above 0"
        )


def _are_enough(count: int, risk: float) -> bool:
    """Three wins of 1 have no spread, and so a t interval of no width; yet equal policies give three
    differences of one sign a quarter of the time. No verdict rests on fewer than chance could explain.
    """
    return math.ldexp(1, 1 - count) <= risk


def _verdict(found: Interval | None, differing: int, risk: float) -> Verdict:
    if not differing:
        return "identical"
    if found is None or not _are_enough(differing, risk) or found.low <= 0 <= found.high:
        return "too few episodes to tell"
    return "better" if found.low > 0 else "worse"


def _checked(values: ArrayLike, statistic: str) -> Floats:
    if statistic not in STATISTICS:
        raise UsageError(f"there is no statistic {statistic!r}; {did_you_mean(str(statistic), STATISTICS)}")
    sample = as_sample(values)
    if statistic == "success_rate" and not np.isin(sample, (0, 1)).all():
        raise UsageError("a success rate needs values that are true or false")
    return sample


def _deviation(sample: Floats) -> float:
    offsets = sample - mean(sample)
    scale = float(np.abs(offsets).max()) or 1.0  # the returns of a simulation that blew up overflow a square
    return scale * math.sqrt(np.square(offsets / scale).sum() / (sample.size - 1))


def _student(sample: Floats, centre: float, confidence: float) -> tuple[float, float]:
    half = t_quantile(confidence, sample.size - 1) * _deviation(sample) / math.sqrt(sample.size)
    return centre - half, centre + half


def _order_statistics(sample: Floats, confidence: float) -> tuple[tuple[float, float], float]:
    """The narrowest pair of values that is sure enough to hold the median, whatever the distribution.

    Even the extremes of a few values may not be; then the confidence that they do have is returned.
    """
    from scipy.special import bdtr

    ordered, count = np.sort(sample), sample.size
    coverage = 1 - 2 * bdtr(np.arange(count // 2), count, 0.5)
    cut = max(int(np.count_nonzero(coverage >= confidence)) - 1, 0)
    return (ordered[cut], ordered[-1 - cut]), min(confidence, float(coverage[cut]))


def _winsorized(sample: Floats, centre: float, confidence: float) -> tuple[float, float]:
    """A t interval for a trimmed mean, from the spread of the values pulled in to the cuts."""
    ordered, count = np.sort(sample), sample.size
    cut = count // 4
    kept = count - 2 * cut
    spread = _deviation(ordered.clip(ordered[cut], ordered[-1 - cut]))
    half = t_quantile(confidence, kept - 1) * spread * math.sqrt((count - 1) / (kept * (kept - 1)))
    return centre - half, centre + half


def _tail_terms(sample: Floats, tail: float) -> Floats:
    """A term for each value, such that their plain mean is the tail mean (Rockafellar and Uryasev)."""
    check_share("tail", tail)
    rank = int(sample.size * tail)
    edge = np.partition(sample, rank)[rank]
    return np.asarray(edge - np.maximum(edge - sample, 0) / tail)


def _skewed(terms: Floats, confidence: float, tail: float) -> tuple[float, float]:
    """A t interval through Hall's transformation, because a few bad episodes decide a tail."""
    centre, spread, count = mean(terms), _deviation(terms), terms.size
    if not spread:
        return centre, centre
    skew = float(np.mean(((terms - centre) / spread) ** 3))
    quantiles = t_quantile(confidence, count * tail) * np.array([1, -1]) / math.sqrt(count)
    # The inverse of t + skew t² / 3 + skew² t³ / 27 + skew / 6n, in a form that holds at skew 0.
    shifted = quantiles - skew / (6 * count)
    root = np.cbrt(1 + skew * shifted)
    low, high = centre - spread * 3 * shifted / (root**2 + root + 1)
    return low, high


def _wilson(rate: float, count: int, confidence: float) -> tuple[float, float]:
    weight = t_quantile(confidence, math.inf) ** 2 / count
    half = math.sqrt(weight * rate * (1 - rate) + weight**2 / 4)
    low, high = ((rate + weight / 2 + side) / (1 + weight) for side in (-half, half))
    return (low if rate > 0 else 0.0), (high if rate < 1 else 1.0)
