"""What the report says about methods: over their training steps, over their runs, and across envs.

A run's score is that of its last checkpoint. Its best one would be an overestimate.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from policyrunner.evaluation import statistics
from policyrunner.evaluation.pages.charts import COLOURS, Chart, Series, bounds_of
from policyrunner.evaluation.report.boards import Board, Row
from policyrunner.evaluation.statistics import Aggregate
from policyrunner.evaluation.statistics.intervals import Floats
from policyrunner.evaluation.studies.store import Entry
from policyrunner.policies.support.tables import short_names

_POINTS = 121  # of a line that is worked out and not measured
_PROFILED_ROWS = 5
_Value = TypeVar("_Value")
_Runs = dict[str | None, list[Row]]  # each run's checkpoints, by rising step


@dataclass(frozen=True)
class Method:
    """A method's score over its runs."""

    name: str
    runs: int
    score: Aggregate


@dataclass(frozen=True)
class Overall:
    """The methods that played every env, on normalised scores, best first.

    `means` and `beaten` are in the order of `methods`; `beaten` is the chance that the first beats each.
    """

    methods: list[Method]
    means: list[Aggregate]
    beaten: list[Aggregate]
    profile: Chart
    ranges: list[tuple[str, tuple[float, float], bool]]  # by env: what is 0 and 1, and if the plan says so


def _name(entry: Entry) -> str:
    return f"{entry.method} ({entry.options})" if entry.options else entry.method


def short_method_names(entries: Sequence[Entry]) -> dict[str, str]:
    """What the page calls each method: one that is named by its models' path is shortened, and no other."""

    def is_path(entry: Entry) -> bool:
        name = entry.method.partition(" [")[0]
        return "{" in name or entry.model.startswith(name) or name == entry.provenance.get("model_path")

    paths = short_names(_name(entry) for entry in entries if is_path(entry))
    return {name: paths.get(name, name) for name in map(_name, entries)}


def _by_method(board: Board) -> dict[str, _Runs]:
    """The board's methods, best first."""
    found: dict[str, _Runs] = {}
    for row in sorted(board.rows, key=lambda row: row.entry.step or 0):
        found.setdefault(_name(row.entry), {}).setdefault(row.entry.run, []).append(row)
    return dict(sorted(found.items(), key=lambda item: -_finals(item[1]).mean()))


def _finals(runs: _Runs) -> Floats:
    return np.array([rows[-1].mean for rows in runs.values()])


def _coloured(best_first: dict[str, _Value]) -> dict[str, _Value]:
    """As many as there are colours, by name, so that a method keeps its colour from chart to chart."""
    return {name: best_first[name] for name in sorted(list(best_first)[:COLOURS])}


def over_runs(board: Board) -> list[Method]:
    """Each method's mean return, if any has several runs."""
    finals = {name: _finals(runs) for name, runs in _by_method(board).items()}
    if all(scores.size == 1 for scores in finals.values()):
        return []
    return [
        Method(name, runs.size, Aggregate(statistics.estimate(runs), statistics.interval(runs, unit="runs")))
        for name, runs in finals.items()
    ]


def learning_curves(board: Board) -> Chart | None:
    """Return against training step, for the best methods whose paths give steps."""
    stepped = {
        name: runs
        for name, runs in _by_method(board).items()
        if all(row.entry.step is not None for rows in runs.values() for row in rows)
    }
    series = [_curve(name, runs) for name, runs in _coloured(stepped).items()]
    return Chart.of(series) if series else None


def _curve(name: str, runs: _Runs) -> Series:
    lines = [
        (np.array([row.entry.step for row in rows], np.float64), np.array([row.mean for row in rows]))
        for rows in runs.values()
    ]
    if len(lines) == 1:
        (rows,) = runs.values()
        return Series(name, *lines[0], bounds_of([row.interval for row in rows]), note="over episodes")
    # Runs need not save at the same steps, so they are interpolated, but never past their own ends.
    steps = np.unique(np.concatenate([x for x, _ in lines]))
    steps = steps[(steps >= max(x[0] for x, _ in lines)) & (steps <= min(x[-1] for x, _ in lines))]
    if not steps.size:
        return Series(name, *lines[0], None, lines[1:], f"{len(lines)} runs with no steps in common")
    steps = steps[np.unique(np.linspace(0, steps.size - 1, _POINTS).round().astype(np.intp))]
    scores = np.array([np.interp(steps, x, y) for x, y in lines])
    bounds = bounds_of([statistics.interval(column, unit="runs") for column in scores.T])
    return Series(name, steps, scores.mean(0), bounds, lines, f"over {len(lines)} runs")


def episode_profiles(board: Board) -> Chart:
    """For the best rows, the share of episodes that reach each return."""
    rows = board.rows[:_PROFILED_ROWS]
    levels = _levels([row.returns for row in rows])
    series = [
        Series(row.entry.label, levels, 1 - np.searchsorted(np.sort(row.returns), levels) / row.episodes)
        for row in rows
    ]
    return Chart.of(series, (0, 1))


def _levels(samples: Sequence[Floats]) -> Floats:
    """Thresholds from just under all the values to just over them."""
    low, high = min(map(np.min, samples)), max(map(np.max, samples))
    margin = (high - low) * 0.02 or max(abs(high) * 0.02, 0.5)
    return np.linspace(low - margin, high + margin, _POINTS)


def overall(boards: Sequence[Board]) -> Overall | None:
    """Compare methods across envs. There is nothing to say of one env with one run of each."""
    ranges = [found for board in boards if (found := _score_range(board))]
    boards = [board for board in boards if _score_range(board)]
    if not (names := _pooled(boards)):
        return None
    by_env = [_by_method(board) for board in boards]
    scores = {
        name: statistics.normalize_scores(
            dict(enumerate(_finals(found[name]) for found in by_env)),
            dict(enumerate(span for _, span, _ in ranges)),
        )
        for name in names
    }
    ranking = [
        Method(name, min(map(len, runs.values())), statistics.aggregate(runs))
        for name, runs in scores.items()
    ]
    ranking.sort(key=lambda method: -method.score.estimate)
    ordered = {method.name: scores[method.name] for method in ranking}
    leader = ordered[ranking[0].name]
    return Overall(
        ranking,
        [statistics.aggregate(runs, "mean") for runs in ordered.values()],
        [statistics.probability_of_improvement(leader, runs) for runs in ordered.values()],
        _run_profiles(_coloured(ordered)),
        ranges,
    )


def unscaled(boards: Sequence[Board]) -> list[str]:
    """The envs that `overall` leaves out for want of a low and a high score."""
    return [board.name for board in boards if not _score_range(board)] if _pooled(boards) else []


def _pooled(boards: Sequence[Board]) -> list[str]:
    """The methods that played every env, unless that is one env with one run of each."""
    if not boards or not (len(boards) > 1 or over_runs(boards[0])):
        return []
    first, *others = map(_by_method, boards)
    return [name for name in first if all(name in found for found in others)]


def _score_range(board: Board) -> tuple[str, tuple[float, float], bool] | None:
    if stated := next((row.entry.score_range for row in board.rows if row.entry.score_range), None):
        return board.name, stated, True
    means = [row.mean for row in board.rows]
    return (board.name, (min(means), max(means)), False) if min(means) < max(means) else None


def _run_profiles(scores: dict[str, dict[int, Floats]]) -> Chart:
    levels = _levels([runs for envs in scores.values() for runs in envs.values()])
    series = []
    for name, envs in scores.items():
        shares = statistics.performance_profile(envs, levels)
        line = np.array([share.estimate for share in shares])
        series.append(Series(name, levels, line, bounds_of([share.interval for share in shares])))
    return Chart.of(series, (0, 1))
