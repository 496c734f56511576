"""How often 95% intervals hold the truth, by simulation: `python -m benchmarks.intervals [TABLE...]`.

It prints the tables of docs/statistics.md. The figures are seeded and do not depend on the machine.
"""

import sys
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from policyrunner.evaluation import statistics
from policyrunner.evaluation.statistics import Interval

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
    tables = {table.__name__: table for table in (episodes, false_verdicts, runs)}
    for name in sys.argv[1:] or tables:
        print(f"\n{name}:\n")
        for number, row in enumerate(tables[name]()):
            print(f"| {' | '.join(row)} |", flush=True)
            if not number:
                print("|---" * len(row) + "|")
