"""Turn-based games, judged by a plain loop over `agent_iter`."""

import collections
import copy
import functools
import json
import shlex

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st

import policyrunner as pr
from policyrunner.envs.wrappers import SingleAgentEnv
from tests.envs.toys import LOGITS, PAIR, WIDE, counter, linear
from tests.support import cli
from tests.support.board_games import CONNECT_FOUR, TICTACTOE, plain_loop, search, win_or_block
from tests.support.declaring import saved
from tests.support.models import judge, mlp, model, normal

pettingzoo = pytest.importorskip("pettingzoo")
pytest.importorskip("pygame")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*(assumed for|symmetric)")


class Scramble(pettingzoo.AECEnv):
    """The seed draws who moves, joins and leaves. Each move pays everybody, the mover by its action."""

    metadata, render_mode = {}, None
    possible_agents = ("a", "b", "c")

    def __init__(self, moves=12):
        self.moves = moves

    def observation_space(self, agent):
        return PAIR

    def action_space(self, agent):
        return WIDE

    def observe(self, agent):
        return np.float32([self.time, self.possible_agents.index(agent)])

    def reset(self, seed=None, options=None):
        self.rng, self.time, self.agents, self.paid = np.random.default_rng(seed), 0, [], []
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations, self.infos = (
            {} for _ in range(5)
        )
        self.join("a"), self.join("b")
        self.agent_selection = "a"

    def join(self, name):
        self.agents.append(name)
        self.rewards[name], self._cumulative_rewards[name], self.infos[name] = 0, 0, {}
        self.terminations[name] = self.truncations[name] = False

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            return self._was_dead_step(action)
        self.time += 1
        if self.time == 3:
            self.join("c")
        self._cumulative_rewards[mover] = 0
        self.rewards = {name: self.rng.normal() for name in self.agents} | {mover: self.pay(action)}
        self.paid.append(dict(self.rewards))
        self._accumulate_rewards()
        leaving = self.agents[self.rng.integers(len(self.agents))]
        self.terminations[leaving] = self.rng.random() < 0.2
        if self.time == self.moves:
            self.truncations = dict.fromkeys(self.agents, True)
        staying = [name for name in self.agents if not self.terminations[name]] or self.agents
        self.agent_selection = staying[self.rng.integers(len(staying))]
        return self._deads_step_first()

    def pay(self, action):
        return float(action[0])


def counting():
    """What `counter` does, with a count for each agent."""
    counts = collections.Counter()
    return lambda agent, obs: counts.update([agent]) or [counts[agent]]


@settings(max_examples=15)
@given(seed=st.integers(0, 10**6), lanes=st.integers(1, 4))
def test_returns_and_memory_are_those_of_a_plain_loop(seed, lanes):
    result = pr.evaluate(counter(), Scramble, 6, seed=seed, lanes=lanes)
    for row in range(6):
        returns, moves = plain_loop(env := Scramble(), seed + row, counting())
        assert {name: column[row] for name, column in result.agent_returns.items()} == returns
        assert result.returns[row] == pytest.approx(sum(returns.values()), abs=1e-12)
        assert result.lengths[row] == len(moves)
        assert result.endings[row] == ("truncated" if env.time == 12 else "terminated")
    assert result.notes == []


@pytest.mark.parametrize("seed", range(4))
def test_each_move_pays_at_once_so_a_cap_loses_nothing(seed):
    _, moves = plain_loop(env := Scramble(), seed, counting())
    steps = list(pr.rollout(counter(), Scramble, seed=seed, max_steps=5))
    assert [step.action for step in steps] == moves[:5]
    assert [step.reward for step in steps] == pytest.approx([sum(paid.values()) for paid in env.paid[:5]])
    assert [step.done for step in steps] == [False] * (len(steps) - 1) + [True]
    result = pr.evaluate(counter(), Scramble, 1, seed=seed, max_steps=5)
    for name, column in result.agent_returns.items():
        assert column == pytest.approx([sum(paid.get(name, 0) for paid in env.paid[:5])])


def test_games_are_batched(monkeypatch):
    sizes, act_batch = [], pr.Agent.act_batch
    monkeypatch.setattr(
        pr.Agent, "act_batch", lambda self, obs, *rest: sizes.append(len(obs)) or act_batch(self, obs, *rest)
    )
    pr.evaluate(counter(), Scramble, 5, max_steps=2)
    assert sizes == [5, 5]


def test_a_step_has_the_outputs_of_the_mover():
    proto, feeds = board_model(takes_mask=True)
    team = {"player_1": "random", "player_2": proto}
    for step in pr.rollout(team, TICTACTOE, 4, lanes=3, backend="numpy", outputs=True):
        if obs := step.obs.get("player_2"):
            expected = {"player_2": {"out": pytest.approx(judge(proto, feeds(obs))["out"][0], abs=1e-5)}}
        else:
            expected = {"player_1": {}}
        assert step.outputs == expected


def test_a_mask_in_the_info_is_followed():
    class Fenced(Scramble):
        def action_space(self, agent):
            return Discrete(3)

        def last(self, observe=True):
            return *super().last()[:4], {"action_mask": np.arange(3) == self.time % 3}

        def pay(self, action):
            assert action == (self.time - 1) % 3
            return 0

    team = {
        "a": linear([0] * 3, [0] * 3, metadata=LOGITS),
        "b": "random",
        "c": lambda obs, mask: mask.argmax(),
    }
    assert pr.evaluate(team, Fenced, 4, backend="numpy").lengths.sum() > 12


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"pay": lambda self, action: np.nan}, "step 0: the reward of 'a' is nan"),
        ({"pay": lambda self, action: 1 / (2 - self.time)}, "step 1: the env's step failed with ZeroDiv"),
        ({"_was_dead_step": lambda self, action: None}, "has ended, yet it keeps the turn"),
        (
            {"_was_dead_step": lambda self, action: action[0]},
            r"step\(None\) for '.', which has ended, failed",
        ),
        ({"observe": lambda self, agent: np.zeros(3)}, "shape"),
    ],
)
def test_a_faulty_env_is_named(methods, message):
    with pytest.raises(pr.PolicyRunnerError, match=message):
        pr.evaluate(counter(), type("Faulty", (Scramble,), methods), 8)


def test_a_game_ends_though_its_env_keeps_ended_agents_on_its_list():
    class Forgetful(Scramble):
        def _was_dead_step(self, action):
            self.agent_selection = "ab"[self.agent_selection == "a"]

    result = pr.evaluate(counter(), lambda: Forgetful(moves=1), 3)
    expected = [plain_loop(Scramble(moves=1), seed, counting())[0]["b"] for seed in range(3)]
    assert result.agent_returns["b"] == expected


def test_an_env_that_ignores_its_seed_gets_a_note():
    class Deaf(Scramble):
        def reset(self, seed=None, options=None):
            super().reset()

    assert "ignores its seed" in pr.evaluate(counter(), Deaf, 2).notes[0]


def board_model(takes_mask):
    if not takes_mask:
        return mlp(18, 9), lambda obs: {"obs": np.float32(obs["observation"]).reshape(1, -1)}
    text = """(float[N, 3, 3, 2] board, bool[N, 9] legal) => (float[N, 9] out) {
        flat = Flatten(board)  scores = MatMul(flat, w)  out = Where(legal, scores, low) }"""
    return (
        model(text, w=normal(18, 9), low=np.float32(-1e9)),
        lambda obs: {"board": np.float32([obs["observation"]]), "legal": np.bool_([obs["action_mask"]])},
    )


@pytest.mark.parametrize("takes_mask", [False, True])
def test_a_model_plays_tictactoe_as_onnxruntime_would(takes_mask, tmp_path):
    proto, feeds = board_model(takes_mask)

    def by_hand(obs):
        return np.where(obs["action_mask"], judge(proto, feeds(obs))["out"][0], -np.inf).argmax()

    team = {"player_1": "random", "player_2": proto}
    steps = list(pr.rollout(team, TICTACTOE, 4, lanes=3, backend="numpy"))
    replies = [step for step in steps if "player_2" in step.obs]
    assert [step.action["player_2"] for step in replies] == [
        by_hand(step.obs["player_2"]) for step in replies
    ]
    assert [len(step.next_obs) for step in steps] == [2 if step.done else 1 for step in steps]
    arguments = [saved(tmp_path / "board.onnx", proto), "--env", TICTACTOE, "--backend", "numpy"]
    assert [cli.run(command, *arguments).code for command in ("check", "verify")] == [0, 0]
    assert pr.check(proto, TICTACTOE, backend="numpy").contract.mask.key == "action_mask"


def test_every_way_to_name_a_game():
    def first_free(obs):
        return obs["action_mask"].argmax()

    make = functools.partial(pettingzoo.make, "aec", "classic/tictactoe-v3")
    returns, moves = plain_loop(make(), 0, lambda _, obs: first_free(obs))
    named = ["pettingzoo.classic.tictactoe_v3:env", "pettingzoo.classic:tictactoe_v3"]
    for env in (TICTACTOE, *named, make, make(), make().unwrapped):
        result = pr.evaluate(first_free, env, 2)
        assert result.agent_returns == {name: [value] * 2 for name, value in returns.items()}
        assert result.lengths.tolist() == [len(moves)] * 2
        assert all("envs were reused" in note for note in result.notes)
    for function in (pr.evaluate, pr.check):
        with pytest.raises(pr.PolicyRunnerError, match="did you mean 'classic/tictactoe-v3'"):
            function(mlp(18, 9), "pettingzoo:tictactoe_v3")


class Uneven(Scramble):
    def action_space(self, agent):
        return Discrete(3) if agent == "b" else Discrete(5)


def test_check_finds_the_agents_that_a_model_fits(tmp_path):
    file = saved(tmp_path / "b.onnx", mlp(2, 3))
    found = json.loads(
        cli.run("check", file, "--env", f"{__name__}:Uneven", "--backend", "numpy", "--json").out
    )
    assert found["ok"]
    assert [note.partition(";")[0][-12:] for note in found["notes"]] == ["ort is for b", "not fit a, c"]
    with pytest.raises(pr.PolicyRunnerError, match=r"choose with action_space=env.action_space\(agent\)"):
        pr.Agent(file, Uneven)
    assert pr.Agent(file, Uneven, action_space=Uneven().action_space("b"), backend="numpy").act([0, 0]) < 3


def test_a_video_has_a_frame_for_each_move(tmp_path):
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    result = pr.evaluate(
        "random", TICTACTOE, 1, env_kwargs={"screen_height": 60}, video=tmp_path / "game.mp4"
    )
    assert ffmpeg.count_frames_and_secs(str(tmp_path / "game.mp4"))[0] == result.lengths[0]


@pytest.mark.parametrize("name", ["a", "b"])
def test_one_agent_earns_what_it_does_in_a_plain_loop(name):
    result = pr.evaluate(counter(), SingleAgentEnv(Scramble, name, counter()), 30)
    expected = [plain_loop(Scramble(), seed, counting()) for seed in range(30)]
    assert result.returns.tolist() == [returns[name] for returns, _ in expected]
    counts = [sum(name in move for move in moves) for _, moves in expected]
    assert result.lengths.tolist() == [max(count, 1) for count in counts]
    assert name == "a" or 0 in counts  # it left before it could move


def test_one_seat_of_a_board_game_is_a_proper_gymnasium_env():
    env = SingleAgentEnv(TICTACTOE, "player_2", "random")
    assert env.reset(seed=0)[0]["observation"].sum(axis=(0, 1)).tolist() == [0, 1]
    check_env(toy := SingleAgentEnv(Scramble, "a", "random"), skip_render_check=True)
    toy.reset(seed=0)
    assert repr(copy.deepcopy(toy).step([1])) == repr(toy.step([1]))
    assert set(pr.evaluate(search, env, 6).returns) - {0} == {1}
    assert env.step(env.reset(seed=0)[0]["action_mask"].argmin())[1:3] == (-1, True)  # an illegal move loses
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)


@pytest.mark.parametrize("command", [["diagnose", "--max-steps", 1], ["robustness", "--action-noise", 0.5]])
def test_the_remedy_for_a_command_of_one_agent_works(command, tmp_path):
    file = saved(tmp_path / "board.onnx", mlp(18, 9))
    arguments = [*command, file, "--env", TICTACTOE, "-n", 2, "--backend", "numpy", "--workers", 1]
    refused = cli.run(*arguments)
    assert refused.code == 2
    done = cli.run(*arguments, *shlex.split(refused.err[refused.err.index("--wrapper") :])[:2])
    assert done.code == 0, done.err


def untimed(fields):
    return {key: value for key, value in fields.items() if key not in ("seconds", "steps_per_second")}


@pytest.mark.parametrize(("game", "episodes"), [(TICTACTOE, 10), (CONNECT_FOUR, 4)])
def test_a_tournament_ranks_players_of_known_strength_on_any_workers(game, episodes):
    found = pr.tournament({"chance": "random", "search": search, "block": win_or_block}, game, episodes)
    assert found.ranking == ["search", "block", "chance"]
    module = "tests.support.board_games"
    players = ["chance=random", f"search={module}:search", f"block={module}:win_or_block"]
    done = cli.run("tournament", *players, "--env", game, "-n", episodes, "--workers", 2, "--json")
    assert json.loads(done.out, object_hook=untimed) == json.loads(
        json.dumps(found.to_dict()), object_hook=untimed
    )
