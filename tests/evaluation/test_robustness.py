import json

import gymnasium as gym
import numpy as np
import pytest
import scipy.stats
from gymnasium.spaces import Box, Dict, Discrete

import policyrunner as pr
from tests.evaluation.games import Hands, hand
from tests.evaluation.toys import PENDULUM, POLICIES, Echo, echo, saved
from tests.support.cli import run
from tests.support.models import CLIPPED, model

pytestmark = pytest.mark.filterwarnings("ignore::policyrunner.PolicyRunnerWarning")
ECHO = "tests.evaluation.toys:Echo"


class Distracted(Echo):
    """Shows the target among two numbers that mean nothing, and takes any action."""

    observation_space = Dict(junk=Box(-9, 9, (1,)), state=Box(-9, 9, (2,)))

    def __init__(self):
        super().__init__(bound=np.inf)

    def show(self):
        junk = self.np_random.normal(size=2).astype(np.float32)
        return {"junk": junk[:1], "state": np.r_[junk[1:], super().show()]}


def attentive():
    text = "(float[N, 1] junk, float[N, 2] state) => (float[N, 1] action) { action = MatMul(state, w) }"
    return model(text, metadata=CLIPPED, w=np.float32([[0], [1]]))


@pytest.fixture(scope="module")
def pendulum():
    changes = {
        "noise": [0, 0.5],
        "action_noise": [0, 0.5],
        "delay": [0, 4],
        "vary": {"g": [8, 10]},
        "hold": [2],
    }
    options = {"episodes": 8, "seed": 3, "max_steps": 60, "backend": "numpy"}
    return changes, options, pr.robustness(PENDULUM, "Pendulum-v1", **changes, **options)


def test_each_condition_is_what_evaluate_gives_for_its_provenance(pendulum):
    _, options, found = pendulum
    plain = pr.evaluate(PENDULUM, "Pendulum-v1", **options)
    assert list(found.unchanged.values()) == [plain]
    listed = found.to_dict()["conditions"]
    assert [(each["kind"], each["level"], each["verdict"] == "identical") for each in listed] == [
        *((kind, level, not level) for kind in ("noise", "action_noise") for level in (0, 0.5)),
        *[("delay", 0, True), ("delay", 4, False), ("hold", 2, False), ("g", 8, False), ("g", 10, True)],
    ]
    for condition, data in zip(found.conditions, listed, strict=True):
        made = condition.result.provenance["env_settings"]
        again = pr.evaluate(
            PENDULUM, "Pendulum-v1", env_kwargs=made["kwargs"], wrappers=made["wrappers"], **options
        )
        assert again == condition.result
        assert (data["mean"], data["difference"]) == pytest.approx((again.mean, again.mean - plain.mean))
        if condition.verdict != "identical":
            expected = scipy.stats.ttest_rel(again.returns, plain.returns).confidence_interval()
            assert (data["interval"]["low"], data["interval"]["high"]) == pytest.approx(tuple(expected))


def test_lanes_and_workers_change_no_bit(pendulum):
    changes, options, found = pendulum
    shared = pr.robustness(PENDULUM, "Pendulum-v1", workers=2, lanes=3, **changes, **options)
    assert [each.result for each in shared.conditions] == [each.result for each in found.conditions]


def test_an_episode_is_the_same_when_it_is_played_alone(pendulum):
    changes, options, found = pendulum
    alone = pr.robustness(PENDULUM, "Pendulum-v1", **changes, **options | {"episodes": 1, "seed": 7})
    among = [each.result.returns[each.result.seeds == 7].item() for each in found.conditions]
    assert [each.mean for each in alone.conditions] == among


@pytest.mark.parametrize("scale", [0.01, 100])
def test_noise_is_in_the_features_own_spread_whatever_its_unit(scale):
    kwargs = {"scale": scale, "offset": 3 * scale}
    statistics = {"mean": [3 * scale], "var": [scale**2]}
    options = {
        "env_kwargs": kwargs,
        "normalize": statistics,
        "contract": "action.decode=clip",
        "backend": "numpy",
    }
    (found,) = pr.robustness(echo(), Echo, 100, noise=0.1, **options).conditions
    missed = (
        0.1 / np.sqrt(3) * np.sqrt(2 / np.pi)
    )  # the mean size of normal noise, at a tenth of the target's spread
    assert found.mean == pytest.approx(-10 * missed, rel=0.15)


def test_holding_features_shows_the_one_that_the_policy_reads():
    found = pr.robustness(attentive(), Distracted, 10, hold=True, action_noise=0.5, backend="numpy")
    verdicts = {each.level: each.verdict for each in found.conditions}
    assert verdicts == {0.5: "worse", "junk[0]": "identical", "state[0]": "identical", "state[1]": "worse"}
    assert "relies on, most first: state[1]\n" in str(found)
    whole = pr.robustness(attentive(), Distracted, 10, hold=["junk", "state"], backend="numpy")
    assert [each.verdict for each in whole.conditions] == ["identical", "worse"]


class Strict(Echo):
    """Allows one choice of three in each step, says which under a name of its own, and takes no other."""

    observation_space = Dict(legal=Box(0, 1, (3,)), state=Box(-9, 9, (1,)))

    def __init__(self):
        super().__init__()
        self.action_space = Discrete(3)

    def show(self):
        return {"legal": np.eye(3, dtype=np.float32)[self.steps % 3], "state": super().show()}

    def step(self, action):
        assert action == self.steps % 3
        return super().step([action])


@pytest.mark.parametrize("is_model", [True, False])
def test_a_mask_under_any_name_stays_true(is_model):
    text = "(float[N, 1] state) => (float[N, 3] logits) { logits = MatMul(state, w) }"
    policy = model(text, w=np.float32([[1, 2, 3]])) if is_model else "random"
    changes = {"noise": 5, "action_noise": 1, "delay": 1, "hold": True}
    found = pr.robustness(policy, Strict, 3, contract="mask.key=legal", backend="numpy", **changes)
    assert [(each.level, each.verdict) for each in found.conditions] == [
        (level, "identical") for level in (5, 1, 1, "state[0]")
    ]


def test_the_usual_levels_leave_out_what_an_env_cannot_take():
    def kinds(policy, env):
        found = pr.robustness(policy, env, 2, max_steps=3, backend="numpy")
        return list(dict.fromkeys(each.kind for each in found.conditions))

    assert kinds(POLICIES / "ppo_cartpole.zip", "CartPole-v1") == ["noise", "action_noise", "delay", "hold"]
    table = model("(float[N, 16] obs) => (float[N, 4] q) { q = MatMul(obs, w) }", w=np.eye(16, 4, dtype="f"))
    assert kinds(table, "FrozenLake-v1") == ["action_noise", "delay"]


def test_a_ready_made_env_and_a_ready_agent_will_do():
    agent = pr.Agent(echo(), env := Echo(), backend="numpy")
    ready, made = (pr.robustness(agent, each, 6, delay=1).conditions[0] for each in (env, Echo))
    assert (ready.verdict, ready.result.returns.tolist()) == ("worse", made.result.returns.tolist())


def test_an_argument_may_share_its_name_with_a_kind():
    found = pr.robustness(
        echo(), lambda delay=1: Echo(gain=delay), 6, delay=1, vary={"delay": [1]}, backend="numpy"
    )
    assert [(each.name, each.verdict) for each in found.conditions] == [
        ("delay 1", "worse"),
        ("delay=1", "identical"),
    ]


def test_a_failure_names_its_condition():
    with pytest.raises(pr.PolicyRunnerError, match=r"\(trouble='raise'\): .* seed 3, step 0"):
        pr.robustness(echo(), Echo, 4, vary={"trouble": [None, "raise"]}, backend="numpy")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": [0.1, -1]}, "a level of noise is -1"),
        ({"delay": [0.5]}, "a delay is 0.5"),
        ({"noise": []}, "nothing to change"),
        ({"vary": ["gain"]}, "expected values by argument"),
        ({"vary": {"gian": [1]}}, "vary gian=1: .*gian"),
        ({"hold": [1]}, "no feature '1'"),
        ({"policy": []}, "give at least one"),
        ({"policy": hand("rock"), "env": Hands}, "use only vary, or .*SingleAgentEnv"),
        ({"env": lambda: gym.vector.SyncVectorEnv([Echo])}, "need a plain gymnasium env"),
    ],
)
def test_bad_options_are_refused_before_any_episode(options, message):
    env = lambda **more: Echo(trouble="raise", trouble_seed=0, **more)  # noqa: E731
    with pytest.raises(pr.PolicyRunnerError, match=message):
        pr.robustness(**{"policy": echo(), "env": env, "backend": "numpy", **options})


def test_the_command_takes_several_policies_and_lists_of_levels(tmp_path):
    models = [saved(echo(gain), tmp_path / f"{gain}.onnx") for gain in (1, 0.5)]
    command = ["robustness", *models, "--env", ECHO, "-n", 3, "--backend", "numpy", "--workers", 1]
    done = run(*command, "--noise", "0, .5", "--noise", 1, "--vary", "gain=1,0.5", "--hold", "each", "--json")
    found = [(each["policy"], each["kind"], each["level"]) for each in json.loads(done.out)["conditions"]]
    levels = [("noise", 0), ("noise", 0.5), ("noise", 1), ("hold", 0), ("gain", 1), ("gain", 0.5)]
    assert found == [(str(policy), *level) for policy in models for level in levels]
    for flags, message in (
        (["--vary", "gain"], "K=A,B"),
        (["--noise", "much"], "a level of noise is 'much'"),
        (["--html", models[0]], "one of the inputs"),
        (["--html", tmp_path / "x", "--database", tmp_path / "x"], "the same file"),
    ):
        refused = run(*command, *flags)
        assert (refused.code, message in refused.err) == (2, True), refused.err
