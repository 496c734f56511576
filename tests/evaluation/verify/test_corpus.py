"""`verify --reference` on trainers' own files, one for each way of storing observations."""

import pytest

import policyrunner as pr
from tests.support import corpus

KINDS = ("ppo_cartpole_dict", "maskable_taxi", "lstm_pendulum_novel", "ppo_acrobot", "ppo_minigrid_cnn")


@pytest.mark.filterwarnings("ignore::policyrunner.tensors.errors.PolicyRunnerWarning")
@pytest.mark.parametrize("case", corpus.cases("trained", lambda case: case["name"] in KINDS))
def test_golden_actions_are_matched(case):
    reference, env = case["path"].with_suffix(".golden.npz"), corpus.make_env(case)
    found = pr.verify(
        case["path"], env, reference=reference, normalize=case["statistics"], backends=["auto"], samples=8
    )
    assert found.ok, found
    assert len(found.backends) == len(found.reference) == 1
