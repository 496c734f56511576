import itertools

import pytest

from benchmarks.__main__ import table
from benchmarks.timing import Row, seconds_per_call


def test_each_call_gets_its_best_time_whatever_the_slow_spells():
    now = [0.0]

    def costing(*costs):
        stream = itertools.cycle(costs)
        return lambda: now.append(now.pop() + next(stream))

    times = seconds_per_call(costing(0.5, 0.01), costing(1e-4), budget=0, clock=lambda: now[0])
    assert times == pytest.approx([0.01, 1e-4])


def test_a_slow_first_call_does_not_shorten_the_turns():
    now, last, costs = [0.0], [None], [0.5]

    def contestant(name):
        def call():  # slow on a cold cache
            now[0] += costs.pop() if costs else 1e-5 if last[0] == name else 3e-5
            last[0] = name

        return call

    times = seconds_per_call(contestant("a"), contestant("b"), budget=0, clock=lambda: now[0])
    assert times == pytest.approx([1e-5, 1e-5], rel=0.02)


@pytest.mark.parametrize(
    ("value", "at_most", "verdict"),
    [(2.1, False, "yes"), (1.9, False, "NO"), (2.1, True, "NO"), (float("nan"), True, "NO")],
)
def test_the_table_says_whether_a_target_is_met(value, at_most, verdict):
    line = table([Row("ours", "peer", value, 2, at_most)]).splitlines()[-1]
    assert line.split("|")[5].strip() == verdict
