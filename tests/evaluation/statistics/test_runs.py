import numpy as np
import pytest
import scipy.stats

from policyrunner import PolicyRunnerError
from policyrunner.evaluation.statistics import (
    aggregate,
    interval,
    normalize_scores,
    performance_profile,
    probability_of_improvement,
)

SCORES = np.random.default_rng(0).gamma(2, size=(6, 5))  # runs by tasks
OTHER = np.random.default_rng(1).gamma(2, size=(4, 5)).round()


def test_aggregates_follow_rliables_definitions():
    assert aggregate(SCORES, "mean").estimate == pytest.approx(SCORES.mean(0).mean())
    assert aggregate(SCORES, "median").estimate == pytest.approx(np.median(SCORES.mean(0)))
    assert aggregate(SCORES, "iqm").estimate == pytest.approx(np.sort(SCORES, None)[7:-7].mean())


def test_the_profile_is_the_share_of_runs_strictly_above():
    found = performance_profile(OTHER, [-1, 1, 2, 99])
    assert [point.estimate for point in found] == pytest.approx(
        [1, (OTHER > 1).mean(), (OTHER > 2).mean(), 0]
    )
    assert found[0].interval == (1, 1)
    assert found[1].interval.low < found[1].estimate < found[1].interval.high


def test_the_probability_of_improvement_is_mann_whitneys_u():
    ours = SCORES.round()
    expected = np.mean(scipy.stats.mannwhitneyu(ours, OTHER).statistic / (6 * 4))
    assert probability_of_improvement(ours, OTHER).estimate == pytest.approx(expected)
    assert probability_of_improvement(ours, ours).estimate == 0.5


def test_tasks_are_matched_by_name_and_may_differ_in_runs():
    found = probability_of_improvement({"a": [2, 3, 4], "b": [20, 30]}, {"b": [10, 11], "a": [0, 1]})
    assert (found.estimate, found.interval) == (1, (1, 1))
    assert aggregate({"a": [1, 1, 1, 1], "b": [3, 3]}, "mean").estimate == 2


def test_runs_are_resampled_within_their_task():
    assert aggregate([[0, 100]] * 4, "mean").interval == (50, 50)


def test_five_runs_that_differ_widely_give_a_wide_interval_over_runs():
    episodes = np.random.default_rng(0).normal([[100], [200], [300], [400], [500]], 1, size=(5, 200))
    found, pooled = aggregate(episodes.mean(1), "mean").interval, interval(episodes.ravel())
    assert "over runs" in str(found)
    assert found.high - found.low > 10 * (pooled.high - pooled.low)


def test_the_bootstrap_of_a_mean_agrees_with_the_closed_form():
    scores = np.random.default_rng(2).normal(size=(5, 8))
    half = scipy.stats.t.ppf(0.975, 32) * np.sqrt(scores.var(0, ddof=1).sum() / 5) / 8
    low, high = aggregate(scores, "mean", resamples=20_000).interval
    assert (high - low) / 2 == pytest.approx(half, rel=0.04)  # plain percentiles are 14% short


def test_the_seed_fixes_the_interval():
    assert aggregate(SCORES).interval == aggregate(SCORES).interval != aggregate(SCORES, seed=1).interval


def test_a_task_with_one_run_leaves_no_interval():
    assert aggregate({"a": [1, 2], "b": [3]}).interval is None


def test_scores_are_normalised_between_their_references():
    found = normalize_scores([[-200, 5], [-700, 30]], {0: (-1200, -200), 1: (0, 10)})
    assert {task: runs.tolist() for task, runs in found.items()} == {0: [1, 0.5], 1: [0.5, 3]}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: aggregate([[1, 2], [3]]), "matrix of runs by tasks"),
        (lambda: aggregate({}), "no task"),
        (lambda: aggregate({"a": [1, np.inf]}), "task 'a': entry 1"),
        (lambda: aggregate(SCORES, "IQM "), "did you mean 'iqm'"),
        (lambda: aggregate(SCORES, resamples=0), "at least 2"),
        (lambda: probability_of_improvement({"a": [1]}, {"b": [1]}), "match them"),
        (lambda: normalize_scores({"a": [1]}, {}), "no reference"),
        (lambda: normalize_scores({"a": [1]}, {"a": (1, 1)}), "rising"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(PolicyRunnerError, match=message):
        call()
