"""What a public function returns, and all that it holds, shows in a prompt as a few lines at most."""

import dataclasses

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box

import policyrunner as pr
from tests.evaluation.games import HANDS, Hands, hand
from tests.evaluation.sweeps.plans import checkpoint, write_plan
from tests.support import models

LONGEST = 300  # characters, besides those of the folder that the files are in
WIDTH = 200  # of an observation, so that an array in a repr shows


class Wide(gym.Env):
    observation_space, action_space = Box(-9, 9, (WIDTH,)), Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(0, 9, WIDTH).astype(np.float32), {}

    def step(self, action):
        obs, _ = self.reset()
        return obs, float(action[0]), False, False, {"state": obs}


def ours(value):
    """Our objects in a value, through its public fields and any containers."""
    if type(value).__module__.startswith("policyrunner") and not isinstance(value, str):
        yield value
        names = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        names += [*getattr(value, "__struct_fields__", ()), *getattr(value, "__dict__", ())]
        value = [getattr(value, name) for name in set(names) if not name.startswith("_")]
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from ours(item)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("reprs")


@pytest.fixture(scope="module")
def standings(folder):
    checkpoint(folder / "a.onnx", 0, weight=0), checkpoint(folder / "b.onnx", 0, weight=0)
    return pr.sweep(write_plan(folder, models="?.onnx"))


@pytest.mark.filterwarnings("ignore::policyrunner.PolicyRunnerWarning")
def test_every_answer_has_a_short_repr_of_its_own(folder, standings):
    (file := folder / "wide.onnx").write_bytes(
        models.mlp(WIDTH, *[4] * 20, 2, last="Tanh").SerializeToString()
    )
    policy, short = pr.load(file, "numpy"), {"episodes": 2, "max_steps": 3}
    agent = pr.Agent(policy, Wide(), normalize=(np.arange(WIDTH) / 7, np.ones(WIDTH)))
    answers = [
        standings,
        pr.evaluate(policy, Wide, **short),
        pr.compare(policy, policy, Wide, **short),
        pr.robustness(policy, Wide, noise=0.1, hold=[0], **short),
        pr.tournament({name: hand(name) for name in HANDS}, Hands, 2, backend="numpy"),
        pr.diagnose(policy, Wide, **short),
        list(pr.rollout(policy, Wide, **short)),
        pr.verify(policy, backends=["numpy"], samples=2),
        pr.check(policy, Wide()),
        pr.pack(policy, Wide()),
        pr.inspect(policy),
        [policy, policy.bind(), policy.inputs, policy.diagnostics],
        [agent, agent.contract, agent.normalization, agent.get_state()],
    ]
    shown = {repr(each).replace(str(folder), "") for each in ours(answers)}
    assert len(shown) > 50
    assert [text for text in shown if len(text) > LONGEST or "\n" in text or " object at 0x" in text] == []


def test_a_winners_repr_says_who_won_and_the_score_to_quote(standings):
    (winner,) = standings.winners
    assert repr(winner).startswith("<Winner of 2 in ")
    assert repr(winner).endswith(
        ": a.onnx (numpy); on fresh seeds, mean 0, interval 0 to 0 "
        "(95%, over episodes; all were alike, but up to 39% of others may differ)>"
    )
