import json

import gymnasium as gym
import numpy as np
import onnx
import pytest
from gymnasium.utils.env_checker import check_env

import policyrunner as pr
from policyrunner.envs.wrappers import SingleAgentEnv
from tests.envs.toys import LOGITS, Countdown, Parallel, Shifts, counter, linear, steady
from tests.support import cli

RPS = "pettingzoo:classic/rps-v2"
ROCK, PAPER = (linear(*[[0, 0, 0]] * 4, bias=bias, metadata=LOGITS) for bias in ([1, 0, 0], [0, 1, 0]))


@pytest.mark.parametrize("lanes", [1, 3])
def test_memory_is_kept_for_each_agent_as_they_come_and_go(lanes):
    result = pr.evaluate(counter(), Shifts, 4, lanes=lanes)
    # red_1 leaves after two steps, and counts from 1 again on its return.
    assert result.agent_returns == {"red_0": [21] * 4, "red_1": [3 + 3] * 4, "blue": [6] * 4}
    assert (result.returns.tolist(), result.lengths.tolist(), result.notes) == ([33] * 4, [6] * 4, [])


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_an_episode_ends_though_its_env_keeps_ended_agents_on_its_list(ending):
    class Forgetful(Parallel):
        agents = property(lambda self: ["solo"], lambda self, _: None)

    result = pr.evaluate(steady(), lambda: Forgetful(Countdown(ending=ending)), 2, max_steps=9)
    assert (result.returns.tolist(), result.endings) == ([3, 3], [ending] * 2)


def test_a_name_comes_before_a_pattern():
    result = pr.evaluate({"red_*": counter(), "*": linear([0], [0], bias=[-1]), "red_1": steady()}, Shifts, 1)
    assert result.agent_returns == {"red_0": [21], "red_1": [4], "blue": [-3]}
    assert list(result.provenance["agents"]) == ["red_0", "red_1", "blue"]


def test_each_policy_decides_once_in_a_step(monkeypatch):
    sizes, act_batch = [], pr.Agent.act_batch
    monkeypatch.setattr(
        pr.Agent, "act_batch", lambda self, obs, *rest: sizes.append(len(obs)) or act_batch(self, obs, *rest)
    )
    pr.evaluate({"red_*": linear([0], [0]), "blue": steady()}, Shifts, 5)
    assert sizes == [10, 10, 5, 5, 5, 5, 10, 5, 10]


@pytest.mark.parametrize(
    ("env", "policies", "message"),
    [
        (Shifts, {"red_*": steady}, "'blue' has no policy"),
        (Shifts, {"*": steady, "bleu": steady}, "did you mean 'blue'"),
        (Countdown, {"*": steady}, "has one agent"),
    ],
)
def test_a_map_that_does_not_fit_is_refused(env, policies, message):
    with pytest.raises(pr.PolicyRunnerError, match=message):
        pr.evaluate({name: make() for name, make in policies.items()}, env)


def test_paper_beats_rock_from_the_command_line(tmp_path):
    pytest.importorskip("pettingzoo")
    onnx.save(ROCK, tmp_path / "rock.onnx")
    onnx.save(PAPER, tmp_path / "paper.onnx")
    arguments = [
        "--env",
        RPS,
        "--env-kwarg",
        "max_cycles=7",
        "--agent",
        f"player_1={tmp_path / 'paper.onnx'}",
    ]
    answer = json.loads(cli.run("eval", tmp_path / "rock.onnx", *arguments, "-n", 2, "--json").out)
    assert answer["agent_returns"] == {"player_0": [-7, -7], "player_1": [7, 7]}
    assert answer["endings"] == ["truncated"] * 2


def test_sampling_agents_draw_apart_and_repeat_for_any_lanes():
    pytest.importorskip("pettingzoo")
    options = {"deterministic": False}
    one, many = (pr.evaluate(ROCK, RPS, 6, lanes=lanes, **options) for lanes in (1, 4))
    assert one.agent_returns == many.agent_returns
    assert len(set(one.agent_returns["player_0"])) > 1  # with one stream for both, every round is a draw


def test_a_game_scores_alike_by_turns_and_in_parallel():
    pettingzoo = pytest.importorskip("pettingzoo")
    team = {"player_0": ROCK, "player_1": "random"}
    turns, parallel = (pr.evaluate(team, env, 3) for env in (pettingzoo.make("aec", "classic/rps-v2"), RPS))
    assert (turns.agent_returns, turns.endings) == (parallel.agent_returns, ["truncated"] * 3)
    assert (turns.lengths.tolist(), turns.provenance["env"]) == ([30] * 3, "rps_v2")


def test_one_agents_episode_lasts_from_its_arrival_to_its_leaving():
    env = SingleAgentEnv(Shifts(), "blue", counter())
    for _ in range(2):
        assert env.reset()[0][0] == 2
        steps = [env.step(np.float32([7])) for _ in range(3)]
        assert [(obs[0], reward, ended) for obs, reward, ended, *_ in steps] == [
            (3, 7, 0),
            (4, 7, 0),
            (5, 7, 1),
        ]
    with pytest.raises(pr.PolicyRunnerError, match="did you mean 'blue'"):
        SingleAgentEnv(Shifts, "bleu", counter())


@pytest.mark.parametrize("ready", [False, True], ids=["id", "env"])
def test_a_frozen_opponent_makes_a_proper_gymnasium_env(ready):
    pettingzoo = pytest.importorskip("pettingzoo")
    env = SingleAgentEnv(pettingzoo.make("parallel", "classic/rps-v2") if ready else RPS, "player_0", ROCK)
    check_env(env, skip_render_check=True)
    for each in (env, gym.make(env.spec)):
        each.reset(seed=0)
        assert [each.step(action)[:2] for action in range(3)] == [(0, 0), (0, 1), (0, -1)]
    assert pr.evaluate(PAPER, env, 2).returns.tolist() == [15, 15]


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Countdown, {}, "has one agent"),
        (Shifts(), {"render_mode": "rgb_array"}, "already made"),
        (type("Brief", (Shifts,), {"SHIFTS": (("red_0", (0,)),)}), {}, "ended before 'blue' appeared"),
    ],
)
def test_an_env_that_cannot_serve_one_agent_is_refused(env, options, message):
    with pytest.raises(pr.PolicyRunnerError, match=message):
        SingleAgentEnv(env, "blue", counter(), **options).reset()


def test_one_agents_env_draws_the_whole_env():
    env = SingleAgentEnv(
        type("Drawn", (Shifts,), {"render": lambda self: f"time {self.time}"}), "blue", counter()
    )
    env.reset()
    assert env.render() == "time 2"
