"""A quick part of the corpus's returns. `python -m benchmarks returns` plays all, on every backend."""

import pytest

import policyrunner as pr
from tests.support import corpus, returns
from tests.support.models import BACKENDS

pytestmark = pytest.mark.filterwarnings("ignore::policyrunner.PolicyRunnerWarning")


@pytest.mark.parametrize("case", corpus.cases("trained", lambda case: not case["chaotic"]))
def test_returns_are_the_trainers(case):
    corpus.make_env(case).close()
    assert returns.miss(case, returns.evaluate(case, 2).returns) <= 1


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["ppo_bipedalwalker", "ppo_halfcheetah"])
def test_lanes_change_no_bit_of_a_chaotic_return(name, backend):
    corpus.make_env(case := corpus.case("trained", name)).close()
    one, three = (returns.evaluate(case, 4, lanes=lanes, max_steps=60, backend=backend) for lanes in (1, 3))
    assert one == three


def test_diagnose_names_withheld_statistics():
    corpus.make_env(case := corpus.case("trained", "ppo_halfcheetah")).close()
    best = pr.diagnose(case["path"].read_bytes(), case["env"], 10, max_steps=200).best
    assert best.cause == "normalization"
