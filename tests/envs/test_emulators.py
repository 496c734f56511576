"""Atari envs share emulators, and play as if they did not. The judge is a plain loop over new envs."""

import copy
import threading

import gymnasium as gym
import numpy as np
import pytest

import policyrunner as pr
from policyrunner.envs import emulators
from policyrunner.envs.lanes.growing import GrowingLanes
from policyrunner.envs.options import RunOptions
from policyrunner.envs.rollout import RolloutLoop
from policyrunner.envs.source import EnvSource
from tests.support import models
from tests.support.declaring import declaring

ale_py = pytest.importorskip("ale_py", minversion="0.12")
pytest.importorskip("cv2")
STICKY = {"repeat_action_probability": 0.5}


@pytest.fixture
def loads(monkeypatch):
    """A list that grows with each true load of a game, which no earlier test has left an emulator for."""
    found = []

    class Counting(ale_py.ALEInterface):
        def loadROM(self, path):
            found.append(path)
            super().loadROM(path)

    monkeypatch.setattr(ale_py, "ALEInterface", Counting)
    emulators.spares.clear()
    yield found
    emulators.spares.clear()


class Remembering(gym.Wrapper):
    """It keeps the emulator, and a count that no reset clears."""

    def __init__(self, env):
        super().__init__(env)
        self.ale, self.steps = env.unwrapped.ale, 0

    def step(self, action):
        *outcome, info = self.env.step(action)
        self.steps += 1
        return *outcome, {**info, "steps": self.steps, "state": whole_state(self.ale)}


def whole_state(ale):
    return ale.cloneState(include_rng=True).serialize(), ale.getRAM().tobytes(), ale.getScreen().tobytes()


def by_hand(env_id, **kwargs):
    env = gym.wrappers.AtariPreprocessing(gym.make(env_id, frameskip=1, **kwargs))
    return gym.wrappers.FrameStackObservation(env, 4)


def sampling(shape, actions):
    """It looks at no picture, and draws each action at random."""
    model = models.model(
        f"(float[N, {', '.join(map(str, shape))}] obs) => (float[N, {actions}] out)"
        "{ flat = Flatten(obs) out = MatMul(flat, w) }",
        w=np.zeros((np.prod(shape), actions), np.float32),
    )
    contract = {"inputs": {"obs": {"scale": 1}}, "action": {"decode": "argmax", "scores": "logits"}}
    spaces = gym.spaces.Box(0, 255, shape, np.uint8), gym.spaces.Discrete(actions)
    return pr.Agent(
        model,
        observation_space=spaces[0],
        action_space=spaces[1],
        contract=contract,
        deterministic=False,
        backend="numpy",
    )


def assert_as_in_a_new_env(steps, make, seed):
    env, ours = make(), [step for step in steps if step.seed == seed]
    np.testing.assert_array_equal(ours[0].obs, env.reset(seed=seed)[0])
    for step in ours:
        obs, *rest = env.step(step.action)
        assert step.next_obs.tobytes() == obs.tobytes()
        assert [step.reward, step.terminated, step.truncated, step.info] == rest


def test_whole_games_with_sticky_actions_are_those_of_new_envs(loads):
    env, agent = "ALE/Breakout-v5", sampling((4, 84, 84), 4)
    steps = list(pr.rollout(agent, env, 2, atari=True, env_kwargs=STICKY, wrappers=[Remembering]))
    assert len(loads) == 1
    assert [step.terminated for step in steps if step.done] == [True, True]
    assert_as_in_a_new_env(steps, lambda: Remembering(by_hand(env, **STICKY)), 1)


def test_so_are_those_of_a_factory_in_several_lanes_and_another_mode(loads):
    def make():
        kwargs = {"mode": 3, "difficulty": 1, "frameskip": (2, 5), "max_episode_steps": 15, **STICKY}
        return Remembering(gym.make("ALE/SpaceInvaders-v5", obs_type="ram", **kwargs))

    steps = list(pr.rollout(sampling((128,), 6), make, 4, lanes=2))
    assert len(loads) == 2
    assert_as_in_a_new_env(steps, make, 3)


def test_a_declared_game_is_loaded_once(loads):
    stack = ("frame_stack", {"size": 4})
    model = declaring("PongNoFrameskip-v4", (4, 84, 84), "atari", stack, actions="Discrete(6)", outputs=6)
    assert len(pr.evaluate(model, episodes=5, max_steps=3, backend="numpy")) == 5
    assert len(loads) == 1


def made(game="pong", **kwargs):
    with emulators.kept():
        return ale_py.AtariEnv(game, **kwargs)


def played(env):
    env.reset(seed=1)
    for action in range(40):
        env.step(action % 4)
    return whole_state(env.ale)


def test_a_game_whose_start_draws_numbers_is_not_kept(loads):
    made("berzerk")
    made("berzerk")
    assert len(loads) == 2


def test_a_game_that_was_left_in_the_middle_of_a_frame_starts_as_new(loads):
    env = made("tic_tac_toe_3d", frameskip=1)
    first = played(env)  # the emulator has only been loaded
    env.reset(seed=1)
    for _ in range(26):  # the machine now thinks about its move, for longer than a frame may take
        env.step(1)
    del env
    assert played(made("tic_tac_toe_3d", frameskip=1)) == first
    assert len(loads) == 1


def test_a_look_ahead_of_the_reset_and_a_late_setting_get_true_loads(loads):
    def looks(env):
        env.seed_game(7)
        env.load_game()
        env.ale.setMode(1)
        env.seed_game(8)
        early = whole_state(env.ale), env.ale.getInt("random_seed")
        env.ale.setFloat("repeat_action_probability", 0.9)
        return early, played(env)

    played(made())
    assert looks(made()) == looks(ale_py.AtariEnv("pong"))


def test_an_emulator_is_spare_only_when_nothing_refers_to_it_and_only_for_its_own_game(loads):
    env = made()
    played(env)
    frames = env.ale.getFrameNumber
    env.close()
    del env
    made().reset(seed=0)
    assert (frames(), len(loads)) == (160, 2)
    assert made("breakout").action_space.n == 4
    assert made(repeat_action_probability=0).ale.getFloat("repeat_action_probability") == 0
    assert len(loads) == 4


def test_only_ale_pys_own_env_is_touched_and_only_in_the_block(monkeypatch):
    class Derived(ale_py.AtariEnv):
        pass

    def emulator(kind=ale_py.AtariEnv):
        env = kind.__new__(kind)
        env.ale = ale_py.ALEInterface()
        return env.ale

    with emulators.kept():
        ours, others = emulator(), [emulator(Derived)]
        thread = threading.Thread(target=lambda: others.append(emulator()))
        thread.start()
        thread.join()
    monkeypatch.setattr(ale_py, "__version__", "9.0.0")
    with emulators.kept():
        others.append(emulator())
    assert [type(each) for each in others] == [ale_py.ALEInterface] * 3
    assert "ale" not in vars(ale_py.AtariEnv)
    assert isinstance(ours, ale_py.ALEInterface)
    assert type(ours) is not ale_py.ALEInterface
    with pytest.raises(TypeError, match="cannot pickle"):
        copy.copy(ours)


def test_lanes_come_into_play_as_episodes_prove_long_and_change_no_return(monkeypatch):
    policy, env = "examples/policies/pendulum.onnx", "Pendulum-v1"
    agent = pr.Agent(policy, env, backend="numpy")
    expected = pr.evaluate(agent, env, 40, max_steps=50).returns.tolist()
    monkeypatch.setattr(emulators, "is_emulated", lambda env: True)

    def play(**options):
        with RolloutLoop(agent, EnvSource(env), range(40), RunOptions(**options)) as loop:
            events = [
                (each.seed, each.total_reward, len(loop.lanes.active)) for each in loop.run(steps=False)
            ]
        return [paid for _, paid, _ in sorted(events)], 1 + max(active for *_, active in events)

    returns, most = play(max_steps=50)
    assert returns == expected
    assert (play(max_steps=2)[1], most) == (
        1,
        4,
    )  # 2,000 steps are worth √25 lanes, and fewer are left by then
    assert not isinstance(EnvSource(env).open(40, RunOptions(lanes=8), masked=False), GrowingLanes)
