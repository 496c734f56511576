import itertools

import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from benchmarks.intervals import tournaments
from policyrunner.evaluation.statistics.ratings import bradley_terry, cycles


@given(arrays(float, (6, 5), elements=st.sampled_from([0, 0.25, 0.5, 0.75, 1])))
def test_ratings_are_those_that_a_general_optimiser_finds(points):
    def cost(ratings):
        total = ratings.sum() ** 2
        for (a, b), row in zip(itertools.combinations(range(4), 2), points, strict=True):
            won, lead = 2 * row.sum() + 0.5, (ratings[a] - ratings[b]) * np.log(10)
            total += won * np.logaddexp(0, -lead) + (11 - won) * np.logaddexp(0, lead)
        return total

    expected = 400 * scipy.optimize.minimize(cost, np.zeros(4)).x
    assert [rating for rating, _ in bradley_terry(points, 4)] == pytest.approx(expected, abs=0.1)


def test_a_long_ladder_of_clean_wins_is_rated_in_order():
    found = bradley_terry(np.ones((66, 10_000)), 12)
    ratings = np.array([rating for rating, _ in found])
    assert (np.diff(ratings) < 0).all()
    assert ratings == pytest.approx(-ratings[::-1])
    assert all(low < rating < high for rating, (low, high) in found)


def test_the_intervals_hold_the_true_ratings():
    _, *rows = tournaments(simulations=60)
    assert 93 <= np.mean([float(cell) for row in rows for cell in row[1:]]) <= 98


@given(arrays(int, (6, 6), elements=st.integers(-1, 1)))
def test_cycles_are_real_and_cover_all_who_are_in_one(signs):
    beats = np.triu(signs, 1) - np.triu(signs, 1).T > 0
    reach = sum(np.linalg.matrix_power(beats.astype(int), steps) for steps in range(1, 7))
    found = cycles(beats)
    assert {player for cycle in found for player in cycle} == {*np.flatnonzero(reach.diagonal())}
    assert all(beats[cycle, np.roll(cycle, -1)].all() for cycle in found)
