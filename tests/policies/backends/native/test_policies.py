"""Whole policies and decision graphs compile into one function."""

import re
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import policyrunner as pr
from policyrunner.policies.backends.native import NativeBackend
from tests.support import corpus
from tests.support.models import mlp, normal

pytest.importorskip("llvmlite")
pytestmark = pytest.mark.filterwarnings("ignore::policyrunner.PolicyRunnerWarning")


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize(
    "actions", [spaces.Discrete(6), spaces.MultiDiscrete([2, 4]), spaces.Box(0, 3, (3,))]
)
def test_a_decision_graph_compiles_whole(actions, deterministic):
    options = {"observation_space": spaces.Box(-9, 9, (5,), np.float64), "action_space": actions}
    ours, theirs = (
        pr.Agent(mlp(5, 40, 6), backend=backend, deterministic=deterministic, **options)
        for backend in ("native", "onnxruntime")
    )
    obs = normal(20, 5).astype(np.float64)
    assert ours.backend == "native"
    np.testing.assert_allclose(ours.act_batch(obs), theirs.act_batch(obs), atol=1e-5)


@pytest.mark.parametrize(
    "case", corpus.cases("wild", lambda case: re.search("lstm|sorter|vis", case["name"]))
)
def test_real_recurrent_attention_and_visual_policies_compile_whole(case):
    assert pr.load(case["path"], "native").backend == "native"


def test_the_manual_lists_the_operators():
    page = (Path(__file__).parents[4] / "docs" / "native.md").read_text(encoding="utf-8")
    table = page.partition("| Family |")[2].partition("\n\n")[0]
    assert sorted(re.findall(r"`(\w+)`", table)) == NativeBackend.operators()
