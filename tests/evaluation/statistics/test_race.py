import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from benchmarks.intervals import FIELDS, raced
from policyrunner.evaluation.statistics.race import survivors


def simulated(name, count, least_gap=0.0):
    rng = np.random.default_rng(1)
    return np.array([raced(FIELDS[name](rng), least_gap) for _ in range(count)])


@pytest.mark.parametrize("name", [name for name in FIELDS if "equal" in name])
def test_the_best_is_dropped_no_more_often_than_stated(name):
    assert np.mean(simulated(name, 300)[:, 0] < 100) <= 0.05


@pytest.mark.parametrize("name", ["20 over 3 deviations", "20 that succeed from 95% to 10%"])
def test_a_mixed_field_plays_under_half_its_episodes(name):
    assert simulated(name, 20).mean() < 50


def test_with_a_stated_range_that_holds_even_if_all_rivals_crash_on_the_same_seeds():
    played = simulated("A steady entry, and 19 that all crash on the same 1 seed in 10", 300, least_gap=110)
    assert np.mean(played[:, 0] < 100) <= 0.05


def test_what_a_seed_gives_to_all_changes_nothing():
    rng = np.random.default_rng(0)
    returns = rng.normal(np.linspace(0, -5, 10)[:, None], size=(10, 15))
    assert 1 < len(kept := survivors(returns).tolist()) < 10
    assert survivors(1000 * (returns + rng.normal(0, 100, 15))).tolist() == kept


def test_a_stated_range_allows_for_failures_that_have_not_shown():
    returns = np.tile([[100.0], [90.0]], 35)
    assert survivors(returns).tolist() == [0]
    assert survivors(returns, least_gap=500).tolist() == [0, 1]


@given(arrays(float, st.tuples(st.integers(1, 8), st.integers(1, 35)), elements=st.integers(-1000, 1000)))
def test_those_with_the_highest_mean_always_stay(returns):
    totals = returns.sum(axis=1)
    assert {*np.flatnonzero(totals == totals.max())} <= {*survivors(returns)}
