import copy
import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.utils.env_checker import check_env, data_equivalence
from hypothesis import given
from hypothesis import strategies as st

import policyrunner as pr
from policyrunner.envs.wrappers import ActionNoise, HeldFeature, ObservationDelay, ObservationNoise
from tests.evaluation.toys import CARTPOLE, PENDULUM

WIDE = Box(-100, 100, (3,))
NESTED = Dict(
    arm=Tuple([WIDE, Discrete(3)]), image=Box(0, 255, (2, 2, 3), np.uint8), action_mask=Box(0, 1, (4,))
)


class Counter(gym.Env):
    """Shows the step's number in every Box, in arrays that it reuses, and keeps the actions that it gets."""

    def __init__(self, observations=WIDE, actions=WIDE, mask=None):
        self.observation_space, self.action_space, self.mask = observations, actions, mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.got, self.array = 0, [], np.zeros(3, np.float32)
        return self.show(), self.info()

    def show(self):
        self.array[:] = self.steps % 50
        if self.observation_space is WIDE:
            return self.array
        image = np.full((2, 2, 3), self.steps % 50, np.uint8)
        return {"arm": (self.array, 1), "image": image, "action_mask": np.float32(np.eye(4)[self.steps % 4])}

    def info(self):
        return {} if self.mask is None else {"action_mask": np.array(self.mask, np.int8)}

    def step(self, action):
        self.steps += 1
        self.got.append(action)
        return self.show(), 0.0, False, False, self.info()


def seen(env, steps, seed=0, action=None):
    first = copy.deepcopy(env.reset(seed=seed)[0])
    return [first, *(copy.deepcopy(env.step(action)[0]) for _ in range(steps))]


@pytest.mark.parametrize(("policy", "env"), [(CARTPOLE, "CartPole-v1"), (PENDULUM, "Pendulum-v1")])
def test_level_0_of_every_wrapper_repeats_evaluate_step_for_step(policy, env):
    def steps(*wrappers):
        played = pr.rollout(policy, env, 2, max_steps=50, wrappers=wrappers, backend="numpy")
        return [(step.obs.tobytes(), np.asarray(step.action).tobytes(), step.reward) for step in played]

    plain = steps()
    for name in ("ObservationNoise", "ActionNoise", "ObservationDelay"):
        assert steps(f"policyrunner.envs.wrappers:{name}(0)") == plain
        assert steps(f"policyrunner.envs.wrappers:{name}(1)") != plain


def test_observation_noise_has_each_features_spread_and_follows_the_seed():
    env = ObservationNoise(Counter(), 0.5, spread=[0, 2, 8])
    noise = np.array(seen(env, 2000)) - seen(Counter(), 2000)
    assert noise.std(axis=0) == pytest.approx([0, 1, 4], rel=0.06)
    assert abs(np.corrcoef(noise[:, 1], noise[:, 2])[0, 1]) < 0.06
    assert np.array_equal(seen(env, 5, seed=3), seen(env, 5, seed=3))
    assert not np.array_equal(seen(env, 5, seed=3), seen(env, 5, seed=4))
    doubled = np.array(seen(ObservationNoise(Counter(), 1, spread=[0, 2, 8]), 5)) - seen(Counter(), 5)
    assert doubled == pytest.approx(2 * noise[:6], abs=1e-5)


def test_noise_neither_draws_from_the_envs_stream_nor_repeats_it():
    env = ObservationNoise(Counter(), 1)
    own = np.random.default_rng(5).standard_normal(3)
    assert not np.allclose(env.reset(seed=5)[0], own)
    assert env.unwrapped.np_random.standard_normal(3).tolist() == own.tolist()


@given(st.floats(0.01, 1000), st.integers(0, 2**63 - 1))
def test_nested_observations_stay_in_their_space_with_a_true_mask(level, seed):
    for step, obs in enumerate(seen(ObservationNoise(Counter(NESTED), level), 3, seed)):
        assert obs in NESTED
        assert (obs["arm"][1], obs["action_mask"].argmax(), obs["action_mask"].sum()) == (1, step, 1)


def test_a_delay_starts_from_the_first_observation_and_leaves_the_mask_current():
    env = ObservationDelay(Counter(NESTED), 2)
    for _ in range(2):
        shown = seen(env, 5)
        assert [obs["arm"][0][0] for obs in shown] == [0, 0, 0, 1, 2, 3]
        assert [obs["action_mask"].argmax() for obs in shown] == [0, 1, 2, 3, 0, 1]


def test_a_feature_is_held_without_touching_the_envs_own_array():
    env = HeldFeature(Counter(NESTED), 7.5, index=1, key="arm.0")
    assert seen(env, 2)[2]["arm"][0].tolist() == [2, 7.5, 2]
    assert env.unwrapped.array.tolist() == [2, 2, 2]
    image = np.arange(12).reshape(2, 2, 3)
    assert data_equivalence(
        seen(HeldFeature(Counter(NESTED), image + 0.4, key="image"), 1)[1]["image"], np.uint8(image)
    )


def test_continuous_action_noise_is_a_share_of_half_the_range_and_stays_within_it():
    env = ActionNoise(Counter(actions=Box(np.float32([0, -10]), np.float32([2, 10]))), 0.1)
    seen(env, 2000, action=(action := np.float32([1, 10])))
    got = np.array(env.unwrapped.got)
    assert got[:, 0].std() == pytest.approx(0.1, rel=0.06)
    assert (got[:, 1].max(), np.mean(got[:, 1] < 10)) == (10, pytest.approx(0.5, abs=0.04))
    assert action.tolist() == [1, 10]


def test_a_choice_slips_as_often_as_asked_and_only_to_a_legal_one():
    space = Tuple([Discrete(4, start=10), MultiDiscrete([2, 3]), MultiBinary(1)])
    env = ActionNoise(Counter(actions=space, mask=[1, 0, 1, 0, 1, 0, 1, 1, 1, 1, 1]), 0.3)
    seen(env, 2000, action=(10, np.array([0, 0]), np.int8([0])))
    assert all(action in space for action in env.unwrapped.got[:50])
    got = np.array([np.hstack(action) for action in env.unwrapped.got])
    assert [set(column) for column in got.T] == [{10, 12}, {0}, {0, 1, 2}, {0, 1}]
    assert np.mean(got != [10, 0, 0, 0], axis=0) == pytest.approx([0.15, 0, 0.2, 0.15], abs=0.03)


WRAPPERS = [
    functools.partial(ObservationNoise, level=0.1),
    functools.partial(ActionNoise, level=0.1),
    functools.partial(ObservationDelay, steps=2),
    functools.partial(HeldFeature, value=0.5, index=0),
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("wrap", WRAPPERS)
def test_gymnasium_accepts_them_and_makes_them_again_from_their_spec(wrap):
    check_env(env := wrap(gym.make("Pendulum-v1")), skip_render_check=True)
    action = np.float32([1])
    assert np.array_equal(seen(gym.make(env.spec), 5, action=action), seen(env, 5, action=action))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ObservationNoise(Counter(), -1), "level is -1; expected a number from 0 up"),
        (lambda: ObservationNoise(Counter(), 1, [1, 2]), r"array of shape \(3,\)"),
        (lambda: ObservationNoise(Counter(NESTED), 1, {"imag": 1}), "did you mean 'image'"),
        (lambda: ObservationNoise(gym.make("FrozenLake-v1"), 1), "needs a Box"),
        (lambda: ActionNoise(gym.make("CartPole-v1"), 2), "a chance from 0 to 1"),
        (lambda: ActionNoise(Counter(actions=Box(-np.inf, np.inf, (1,))), 1), "give `spread`"),
        (lambda: ObservationDelay(Counter(), 0.5), "steps is 0.5"),
        (lambda: ObservationDelay(gym.make_vec("CartPole-v1"), 1), "wraps one gymnasium env"),
        (lambda: ObservationDelay(Counter(NESTED), 1, mask_key="imag"), "did you mean 'image'"),
        (lambda: HeldFeature(Counter(), 0, key="arm"), "leave the key out"),
        (lambda: HeldFeature(Counter(), 0, index=3), "from 0 to 2"),
        (lambda: HeldFeature(Counter(), np.nan), "finite number"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(pr.PolicyRunnerError, match=message):
        make()
