import numpy as np
import pytest
import scipy.stats

from benchmarks.intervals import DIFFERENCES
from policyrunner import PolicyRunnerError
from policyrunner.evaluation.statistics import interval, paired_difference

RNG = np.random.default_rng(0)
BASELINE = RNG.normal(0, 100, 30)
CANDIDATE = BASELINE + RNG.normal(1, 1, 30)  # a gain that only pairing can see


@pytest.mark.parametrize(("comparisons", "level"), [(1, 0.95), (5, 0.99)])
def test_the_interval_is_the_paired_t_with_bonferronis_correction(comparisons, level):
    found = paired_difference(BASELINE, CANDIDATE, comparisons=comparisons)
    expected = scipy.stats.ttest_rel(CANDIDATE, BASELINE).confidence_interval(level)
    assert found.interval == pytest.approx(tuple(expected))
    assert found.interval.unit == "paired episodes"


def test_verdicts():
    assert paired_difference(BASELINE, CANDIDATE).verdict == "better"
    assert paired_difference(CANDIDATE, BASELINE).verdict == "worse"
    assert paired_difference(BASELINE, CANDIDATE[::-1]).verdict == "too few episodes to tell"
    assert paired_difference([1], [9]).verdict == "too few episodes to tell"
    same = paired_difference(BASELINE, BASELINE)
    assert (same.mean, same.interval, same.verdict) == (0, (0, 0), "identical")


def test_a_streak_that_chance_explains_gives_no_verdict():
    assert paired_difference([0] * 5, [1] * 5).verdict == "too few episodes to tell"
    assert paired_difference([0] * 6, [1] * 6).verdict == "better"


@pytest.mark.parametrize("episodes", [3, 8, 40])
def test_equal_policies_are_seldom_told_apart(episodes):
    wins = np.random.default_rng(1).integers(2, size=(500, 2, episodes))
    assert np.mean([paired_difference(*pair).verdict in ("better", "worse") for pair in wins]) < 0.07


def test_unequal_counts_are_refused():
    with pytest.raises(PolicyRunnerError, match="same seeds"):
        paired_difference([1, 2], [1, 2, 3])


def test_a_comparison_counts_itself():
    with pytest.raises(PolicyRunnerError, match="give at least 1"):
        paired_difference(BASELINE, CANDIDATE, comparisons=0)


@pytest.mark.parametrize(
    ("shift", "margin", "verdict", "no_worse"),
    [
        (0, 1, "equivalent", True),
        (-0.5, 1, "equivalent", True),  # though it is worse beyond chance
        (0.5, 1, "equivalent", True),
        (-0.95, 1, "worse", False),
        (0.95, 1, "better", True),
        (0, 0.05, "too few episodes to tell", False),
    ],
)
def test_equivalence_needs_the_whole_interval_inside_the_margin(shift, margin, verdict, no_worse):
    differences = shift + np.tile([-0.2, 0.2], 10)  # the interval reaches 0.096 to either side
    found = paired_difference(np.zeros(20), differences, margin=margin)
    assert (found.verdict, found.no_worse) == (verdict, no_worse)


def test_equal_returns_pass_the_gate_but_claim_no_more_than_they_show():
    found = paired_difference([500] * 20, [500] * 20, margin=1)
    assert (found.verdict, found.no_worse) == ("identical", True)
    assert found.interval.unseen == pytest.approx(scipy.stats.beta.ppf(0.95, 1, 20))
    assert str(found.interval).endswith("all were alike, but up to 14% of others may differ)")
    assert interval([500] * 19 + [499]).unseen is None


@pytest.mark.parametrize("count", [1, 3, 5])
def test_a_few_episodes_show_no_equivalence(count):
    found = paired_difference(np.zeros(count), np.full(count, 0.1), margin=100)
    assert (found.verdict, found.no_worse) == ("too few episodes to tell", False)


@pytest.mark.parametrize("margin", [0, -1, float("nan"), float("inf"), "5", True])
def test_a_margin_is_a_number_above_0(margin):
    with pytest.raises(PolicyRunnerError, match="number above 0"):
        paired_difference([1], [2], margin=margin)


@pytest.mark.parametrize("name", list(DIFFERENCES)[:4])
@pytest.mark.parametrize("count", [10, 100])
def test_a_loss_of_just_the_margin_seldom_passes(name, count):
    rng = np.random.default_rng(1)
    samples = (DIFFERENCES[name](rng, count) for _ in range(500))
    found = [paired_difference(np.zeros(count), each, margin=1) for each in samples]
    assert np.mean([each.no_worse or each.verdict == "equivalent" for each in found]) <= 0.05
