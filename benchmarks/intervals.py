"""How often 95% intervals hold the truth, by simulation: `python -m benchmarks.intervals [TABLE...]`.

It prints the tables of docs/statistics.md. The figures are seeded and do not depend on the machine.
"""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from policyrunner.evaluation import statistics
from policyrunner.evaluation.statistics import Interval, race, ratings

Draw = Callable[[np.random.Generator, int], np.ndarray]

RETURNS: dict[str, Draw] = {
    "normal": lambda rng, n: rng.normal(200, 50, n),
    "skewed (lognormal)": lambda rng, n: -rng.lognormal(size=n),
    "crashes 1 in 10": lambda rng, n: np.where(rng.random(n) < 0.1, -100, 250) + rng.normal(0, 25, n),
    "perfect but 1 in 50": lambda rng, n: np.where(rng.random(n) < 0.02, rng.uniform(10, 400, n), 500.0),
}
EPISODES = (10, 20, 100, 1000)
RUNS = (3, 5, 10)
SIMULATIONS = 4000
VERDICT_SIMULATIONS = 1000
BOOTSTRAP_SIMULATIONS = 400
POPULATION = 2_000_000  # draws that stand for the truth


def _covered(intervals: Iterable[Interval | None], truth: float) -> str:
    found = [interval.low <= truth <= interval.high for interval in intervals if interval]
    return f"{100 * np.mean(found):.0f}" if found else "none"


def _single(draw: Draw, statistic: str) -> Iterator[str]:
    rng = np.random.default_rng(0)
    truth = statistics.estimate(draw(rng, POPULATION), statistic)
    for count in EPISODES:
        yield _covered((statistics.interval(draw(rng, count), statistic) for _ in range(SIMULATIONS)), truth)


def episodes() -> Iterator[list[str]]:
    yield ["Statistic", "Returns", *(f"{count} episodes" for count in EPISODES)]
    for statistic in ("mean", "median", "iqm", "tail_mean"):
        for name, draw in RETURNS.items():
            yield [f"`{statistic}`", name, *_single(draw, statistic)]
    for rate in (0.5, 0.98):
        flags = _single(lambda rng, n, rate=rate: rng.random(n) < rate, "success_rate")
        yield ["`success_rate`", f"{rate:.0%} succeed", *flags]


def false_verdicts() -> Iterator[list[str]]:
    """Four candidates that are all as good as the baseline, and owe nothing to the shared seeds."""
    yield ["Returns", *(f"{count} episodes" for count in EPISODES)]
    rng = np.random.default_rng(0)

    def misled(draw: Draw, count: int) -> bool:
        baseline = draw(rng, count)
        found = (statistics.paired_difference(baseline, draw(rng, count), comparisons=4) for _ in range(4))
        return any(each.verdict in ("better", "worse") for each in found)

    for name, draw in RETURNS.items():
        rates = (np.mean([misled(draw, count) for _ in range(VERDICT_SIMULATIONS)]) for count in EPISODES)
        yield [name, *(f"{100 * rate:.1f}" for rate in rates)]


DIFFERENCES: dict[str, Draw] = {  # each with a mean of -1
    "normal, with a deviation of 1 margin": lambda rng, n: rng.normal(-1, 1, n),
    "normal, with a deviation of 5 margins": lambda rng, n: rng.normal(-1, 5, n),
    "skewed returns that owe nothing to the seed": lambda rng, n: (
        np.subtract(*rng.lognormal(size=(2, n))) - 1
    ),
    "success or failure, with a margin of 10 points": lambda rng, n: (
        10.0 * np.subtract(*(rng.random((2, n)) < [[0.7], [0.8]]), dtype=float)
    ),
    "none but for a crash in 1 of 10": lambda rng, n: -10.0 * (rng.random(n) < 0.1),
    "slight, and a crash in 1 of 10": lambda rng, n: rng.normal(0, 0.05, n) - 10 * (rng.random(n) < 0.1),
    "losses with a long tail (exponential)": lambda rng, n: -rng.exponential(size=n),
}


def false_equivalence() -> Iterator[list[str]]:
    """The candidate is worse by just the margin, so "equivalent" is wrong, as is a pass of the gate."""
    yield ["Differences", *(f"{count} episodes" for count in EPISODES)]
    rng = np.random.default_rng(0)
    for name, draw in DIFFERENCES.items():
        cells = []
        for count in EPISODES:
            found = [
                statistics.paired_difference(np.zeros(count), draw(rng, count), margin=1)
                for _ in range(SIMULATIONS)
            ]
            wrong = np.mean([(each.verdict == "equivalent", each.no_worse) for each in found], axis=0)
            cells.append("{:.1f} / {:.1f}".format(*100 * wrong))
        yield [name, *cells]


def _spaced(entries: int, best: float, worst: float) -> np.ndarray:
    return np.linspace(best, worst, entries)[:, None]


def _steady_among_crashers(rng: np.random.Generator, entries: int) -> np.ndarray:
    """All have a mean of 90, but the others get 100 until they crash."""
    return np.r_[rng.normal(90, 1, (1, 100)), 100 * (rng.random((entries - 1, 100)) > 0.1)]


def _steady_on_hard_seeds(rng: np.random.Generator) -> np.ndarray:
    """The same, but the others crash together, so that many of them show no more than one does."""
    return np.r_[rng.normal(90, 1, (1, 100)), rng.normal(100 * (rng.random(100) > 0.1), 1, (19, 100))]


# Returns by entry and seed. No entry is better than the first.
FIELDS: dict[str, Callable[[np.random.Generator], np.ndarray]] = {
    "2 equals, normal": lambda rng: rng.normal(size=(2, 100)),
    "20 equals, normal": lambda rng: rng.normal(size=(20, 100)),
    "20 equals, skewed (lognormal)": lambda rng: -rng.lognormal(size=(20, 100)),
    "20 equals that succeed half the time": lambda rng: 1.0 * (rng.random((20, 100)) < 0.5),
    "A steady entry, and 19 equals that crash in 1 of 10": lambda rng: _steady_among_crashers(rng, 20),
    "A steady entry, and 1 equal that crashes in 1 of 10": lambda rng: _steady_among_crashers(rng, 2),
    "20 over 1 deviation": lambda rng: rng.normal(_spaced(20, 0, -1), size=(20, 100)),
    "20 over 3 deviations": lambda rng: rng.normal(_spaced(20, 0, -3), size=(20, 100)),
    "20 over 10 deviations": lambda rng: rng.normal(_spaced(20, 0, -10), size=(20, 100)),
    "20 that succeed from 95% to 10%": lambda rng: 1.0 * (rng.random((20, 100)) < _spaced(20, 0.95, 0.1)),
    "A steady entry, and 19 that all crash on the same 1 seed in 10": _steady_on_hard_seeds,
}


def raced(returns: np.ndarray, least_gap: float = 0.0) -> np.ndarray:
    """How many episodes each entry plays."""
    played = np.full(len(returns), total := returns.shape[1])
    for count in race.looks(total):
        racing = np.flatnonzero(played == total)
        played[np.delete(racing, race.survivors(returns[racing, :count], least_gap))] = count
    return played


def races() -> Iterator[list[str]]:
    yield ["Entries", "The best is dropped", "Episodes played"]
    rng = np.random.default_rng(0)
    for name, draw in FIELDS.items():
        played = np.array([raced(draw(rng)) for _ in range(VERDICT_SIMULATIONS)])
        yield [name, f"{100 * np.mean(played[:, 0] < 100):.1f}", f"{played.mean():.0f}"]


def tournaments(simulations: int = VERDICT_SIMULATIONS) -> Iterator[list[str]]:
    yield ["Players", *(f"{count} seeds" for count in EPISODES)]
    rng = np.random.default_rng(0)
    for name, elo, drawn in (
        ("3, 100 apart", [100, 0, -100], 0),
        ("3, 100 apart, 40% of games drawn", [100, 0, -100], 0.4),
        ("3, 400 apart", [400, 0, -400], 0),
        ("8, 50 apart", np.linspace(175, -175, 8), 0),
        ("3, 800 apart", [800, 0, -800], 0),
    ):
        leads = np.array([a - b for a, b in itertools.combinations(elo, 2)])[:, None, None]
        wins, cells = 1 / (1 + 10 ** (-leads / 400)) - drawn / 2, []
        for count in EPISODES:
            held = []
            for _ in range(simulations):
                luck = rng.random((len(leads), count, 2))
                points = np.where(luck < wins, 1, (luck < wins + drawn) / 2).mean(axis=2)
                found = ratings.bradley_terry(points, len(elo))
                held += [low <= truth <= high for (_, (low, high)), truth in zip(found, elo, strict=True)]
            cells.append(f"{100 * np.mean(held):.0f}")
        yield [name, *cells]


def runs() -> Iterator[list[str]]:
    yield ["Statistic", "Tasks", *(f"{count} runs" for count in RUNS)]
    rng = np.random.default_rng(0)

    def scores(count: int, tasks: int) -> np.ndarray:
        """Tasks differ in difficulty, and one run in ten fails to learn."""
        learnt = rng.random((count, tasks)) > 0.1
        return (learnt + rng.normal(0, 0.2, (count, tasks))) * np.linspace(1, 0.5, tasks)

    measures = {
        "mean": lambda new, old, **how: statistics.aggregate(new, "mean", **how),
        "median": lambda new, old, **how: statistics.aggregate(new, "median", **how),
        "IQM": lambda new, old, **how: statistics.aggregate(new, "iqm", **how),
        "profile at 0.7": lambda new, old, **how: statistics.performance_profile(new, [0.7], **how)[0],
        "probability of improvement": lambda new, old, **how: statistics.probability_of_improvement(
            new + 0.1, old, **how
        ),
    }
    for name, measure in measures.items():
        for tasks in (1, 10):
            truth = measure(scores(50_000, tasks), scores(50_000, tasks), resamples=2).estimate
            cells = []
            for count in RUNS:
                pairs = ((scores(count, tasks), scores(count, tasks)) for _ in range(BOOTSTRAP_SIMULATIONS))
                cells.append(_covered((measure(*pair).interval for pair in pairs), truth))
            yield [name, str(tasks), *cells]


if __name__ == "__main__":
    tables = {
        table.__name__: table
        for table in (episodes, false_verdicts, false_equivalence, races, tournaments, runs)
    }
    for name in sys.argv[1:] or tables:
        print(f"\n{name}:\n")
        for number, row in enumerate(tables[name]()):
            print(f"| {' | '.join(row)} |", flush=True)
            if not number:
                print("|---" * len(row) + "|")
