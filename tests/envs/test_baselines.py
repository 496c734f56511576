import collections
import functools
import random

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from hypothesis import given, settings
from hypothesis import strategies as st

import policyrunner as pr
from policyrunner.envs.wrappers import AdvicePolicy, PartnerPolicy, ResidualPolicy, SingleAgentEnv, vector
from tests.envs.toys import Countdown, Shifts, steady
from tests.evaluation.games import Hands

pytestmark = pytest.mark.filterwarnings("error::policyrunner.PolicyRunnerWarning", "ignore:.*Casting input")


class Stage(gym.Env):
    """Takes any member of its action space for some steps, and shows one mask throughout."""

    def __init__(self, actions, mask=None, where="info", steps=4):
        self.action_space, self.mask, self.where, self.steps = actions, mask, where, steps
        self.observation_space = Box(0, 1, (1,))
        if where == "method":
            self.action_masks = lambda: mask
        elif where != "info":
            self.observation_space = Dict({"x": Box(0, 1, (1,)), where: MultiBinary(len(mask))})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show()

    def step(self, action):
        assert action in self.action_space
        self.time += 1
        obs, info = self.show()
        return obs, 0.0, self.time == self.steps, False, info

    def show(self):
        obs = np.float32([self.np_random.random()])
        if self.where not in ("info", "method"):
            return {"x": obs, self.where: np.int8(self.mask)}, {}
        return obs, {"action_mask": self.mask} if self.where == "info" and self.mask is not None else {}


def actions(policy, *stage, episodes=1, lanes=1, contract=None, **more):
    steps = pr.rollout(policy, lambda: Stage(*stage, **more), episodes, lanes=lanes, contract=contract)
    return [step.action for step in sorted(steps, key=lambda step: (step.seed, step.index))]


def lean(obs):
    return obs[2] + obs[3] > 0


def wobbly(obs, rng):
    return rng.integers(2) if rng.random() < 0.8 else lean(obs)


LEAVES = st.sampled_from(
    [
        Discrete(3, start=-1),
        MultiDiscrete([[2, 3], [1, 4]], start=[[5, 0], [-2, 1]]),
        MultiBinary([2, 2]),
        Box(-1, 2, ()),
        Box(np.float32([-np.inf, 3, -np.inf, 1]), np.float32([np.inf, np.inf, -3, 1])),
        Box(-np.finfo(float).max, np.finfo(float).max, (1,), float),
        Box(0, 255, (2, 1), np.uint8),
        Box(-np.inf, np.inf, (2,), np.int64),
        Text(3),
    ]
)
SPACES = st.recursive(
    LEAVES,
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3).map(Tuple)
        | st.dictionaries(st.sampled_from("abc"), parts, min_size=1).map(Dict)
    ),
    max_leaves=4,
)


@settings(max_examples=30)
@given(SPACES)
def test_random_play_fits_any_space_in_any_lanes_and_a_function_can_repeat_it(space):
    played = actions("random", space, episodes=3)
    assert repr(actions("random", space, episodes=3, lanes=2)) == repr(played)
    script = iter(played[:4] * 2)
    assert repr(actions(lambda obs: next(script), space)) == repr(played[:4])


@pytest.mark.parametrize("where", ["info", "method", "action_mask", "legal_actions"])
def test_random_play_is_uniform_over_what_is_legal(where):
    space = Tuple([Discrete(4, start=1), Box(0, 1, (1,)), MultiDiscrete([2, 3]), MultiBinary(1)])
    mask = [1, 0, 1, 1, 0, 1, 1, 0, 1, 0, 1]
    played = actions("random", space, mask, where, episodes=30, lanes=7, steps=20)
    counts = collections.Counter((one, *many, *flag) for one, _, many, flag in played)
    assert counts.keys() == {(one, 1, last, 1) for one in (1, 3, 4) for last in (0, 2)}
    assert sum((count - 100) ** 2 / 100 for count in counts.values()) < 20.5  # chi-squared, at 0.1%


def test_random_play_fills_a_box():
    box = Box(np.float32([2, -np.inf]), np.float32([6, np.inf]))
    played, whole = zip(*actions("random", Tuple([box, Box(-1, 1, (), int)]), steps=900), strict=True)
    assert np.mean(played, 0) == pytest.approx([4, 0], abs=0.12)
    assert np.std(played, 0) == pytest.approx([4 / 12**0.5, 1], abs=0.08)
    assert np.bincount(np.add(whole, 1)) == pytest.approx([300] * 3, abs=45)


@pytest.mark.parametrize("policy", ["random", lambda obs, rng: [rng.random()]])
def test_the_numbers_are_not_the_envs(policy):
    steps = list(pr.rollout(policy, lambda: Stage(Box(0, 1, (1,)), steps=1), 200, lanes=20))
    assert abs(np.corrcoef([(step.obs[0], step.action[0]) for step in steps], rowvar=False)[0, 1]) < 0.25


@pytest.mark.parametrize("policy", ["random", lambda obs: 0])
@pytest.mark.parametrize(("mask", "message"), [([0, 0], "allows no action"), ([1, 1, 1], "has 3 entries")])
def test_a_mask_that_cannot_be_followed(policy, mask, message):
    with pytest.raises(pr.PolicyRunnerError, match=f"seed 0, step 0: the mask {message}"):
        actions(policy, Discrete(2), mask)
    assert len(actions(policy, Discrete(2), mask, contract="mask.use=false")) == 4


def test_an_entry_that_only_may_be_the_mask_is_said_to_be_assumed():
    with pytest.warns(pr.PolicyRunnerWarning, match="--set mask.key=mask"):
        assert actions("random", Discrete(9), [0] * 8 + [1], "mask") == [8] * 4
    assert actions("random", Discrete(9), [0] * 8 + [1], "mask", contract="mask.key=mask") == [8] * 4
    with pytest.raises(pr.PolicyRunnerError, match="did you mean 'mask'"):
        actions("random", Discrete(9), [1] * 9, "mask", contract="mask.key=mast")


def test_a_function_scores_what_a_plain_loop_does():
    expected = []
    for seed in range(3):
        env = gym.make("CartPole-v1")
        (obs, _), total, done = env.reset(seed=seed), 0, False
        while not done:
            obs, reward, terminated, truncated, _ = env.step(int(lean(obs)))
            total, done = total + reward, terminated or truncated
        expected.append(total)
    for policy in (lean, f"{__name__}:lean"):
        result = pr.evaluate(policy, "CartPole-v1", 3)
        assert (result.returns.tolist(), result.notes) == (expected, [])
        assert str(result).startswith("policy   lean in CartPole-v1\n")


@pytest.mark.parametrize("policy", ["random", wobbly])
def test_the_same_bits_in_any_lanes_workers_and_envs(policy):
    play = functools.partial(pr.evaluate, policy, episodes=6, max_steps=60)
    alone = play("CartPole-v1", lanes=1)
    assert len(set(alone.returns)) > 2
    assert alone.notes == []
    assert play("CartPole-v1", lanes=4) == alone == play("CartPole-v1", workers=2)
    assert (play(gym.make_vec("CartPole-v1", 3, "sync")).returns == alone.returns).all()
    assert play("CartPole-v1", episodes=1, seed=4).returns[0] == alone.returns[4]


def test_a_function_gets_copies_and_only_what_it_declares():
    seen = []

    def spoiling(obs, *, mask):
        seen.append((obs["x"].copy(), mask.tolist()))
        obs["x"][:], mask[:] = 9, False
        return 2

    steps = list(pr.rollout(spoiling, lambda: Stage(Discrete(3), [0, 1, 1], "action_mask")))
    assert seen == [(step.obs["x"], [False, True, True]) for step in steps]
    assert actions(lambda obs, mask=0, **more: int(mask is None and not more), Discrete(2)) == [1] * 4
    assert actions(functools.partial(lambda obs, rng: rng, rng=1), Discrete(2)) == [1] * 4


@pytest.mark.parametrize(
    ("space", "given", "expected"),
    [
        (Discrete(3), 2.0, np.int64(2)),
        (Discrete(3), [True], np.int64(1)),
        (Box(-1, 1, (1,)), 0.5, np.float32([0.5])),
        (Box(-0.7, 0.7, (2,)), (0.7, 0), np.float32([0.7, 0])),
        (MultiBinary(2), [True, False], np.int8([1, 0])),
        (Tuple([Discrete(2), Box(0, 1, (2,))]), [1, [0, 1]], (np.int64(1), np.float32([0, 1]))),
    ],
)
def test_plain_values_become_members_of_the_space(space, given, expected):
    assert repr(actions(lambda obs: given, space)[0]) == repr(expected)


@pytest.mark.parametrize(
    ("space", "given", "message"),
    [
        (Discrete(4), 4, "4, which is outside the action space"),
        (Discrete(4), -1, "-1, which is outside"),
        (Discrete(4), 2**70, r"\d+, which is outside"),
        (Discrete(4), None, "None, which is outside"),
        (Discrete(4), 0.5, "0.5, which is not whole"),
        (Discrete(4), 1, "1, which the mask forbids"),
        (Discrete(4), (np.zeros(2), None), ".* which is no array"),
        (MultiBinary(2), [1, 0], r"\[1, 0\], which the mask forbids"),
        (Box(-1, 1, (2,)), 0.5, r"0.5, which has shape \(\), not \(2,\)"),
        (Box(-1, 1, (1,)), [np.nan], r"\[nan\], which is not finite"),
        (Box(-np.inf, np.inf, (1,)), 1e300, "1e.300, which is too large for float32"),
        (Dict(a=Discrete(4)), {"b": 0}, r"{'b': 0}, where a dict with the keys \['a'\]"),
        (Dict(a=Discrete(4)), {"a": 7}, "{'a': 7}, whose entry 'a' is outside"),
        (Tuple([Discrete(4)]), (0, 0), r"\(0, 0\), where a tuple of 1"),
        (Text(2), "long", "'long', which is outside"),
    ],
)
def test_what_is_no_action_is_refused(space, given, message):
    with pytest.raises(
        pr.PolicyRunnerError, match=f"seed 0, step 0: the function <lambda> returned {message}"
    ):
        actions(lambda obs: given, space, [1, 0, 1, 1])


@pytest.mark.parametrize("error", [KeyError("lost"), SystemExit(0)])
def test_a_failure_names_the_function_the_agent_the_episode_and_the_step(error):
    def shaky(obs):
        if obs[0] == 2:
            raise error
        return 0

    with pytest.raises(pr.PolicyRunnerError, match="seed 5, step 2: agent 'blue': the function shaky failed"):
        pr.evaluate({"blue": shaky, "*": "random"}, Shifts, seed=5)


def test_an_action_beyond_a_box_is_clipped_and_told_of():
    result = pr.evaluate(lambda obs: 2e6 * obs[0], Countdown, 2)
    assert (result.returns.tolist(), result.clipped.tolist()) == ([2e6] * 2, [[2]] * 2)
    with pytest.warns(pr.PolicyRunnerWarning, match="<lambda> gives actions beyond the bounds") as told:
        assert pr.evaluate(lambda obs: -2e6, Shifts, 1).agent_returns["blue"] == [-3e6]
    assert len(told) == 1


class Tally:
    """It counts its calls, from the start of each episode if it `restarts`."""

    def __init__(self, restarts):
        self.count, self.restarts = 0, restarts

    def __call__(self, obs):
        self.count = 1 if self.restarts and obs[0] == 0 else self.count + 1
        return self.count


def test_a_function_with_memory_meets_one_episode_at_a_time():
    result = pr.evaluate(tally := Tally(restarts=True), Countdown, 5)
    assert (result.returns.tolist(), result.notes, tally.count) == ([6] * 5, [], 3)
    assert pr.evaluate(Tally(restarts=False), Countdown, 2).returns.tolist() == [6, 15]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda function: AdvicePolicy(ResidualPolicy(Countdown(), function, 0), "random"),
        lambda function: SingleAgentEnv(Shifts, "blue", function),
    ],
)
def test_a_function_with_memory_in_a_wrapper_meets_one_episode_at_a_time(wrap):
    def times(**options):
        seen = []
        pr.evaluate("random", lambda: wrap(lambda obs: seen.append(obs[0]) or 0), 4, **options)
        return seen

    assert times() == times(lanes=1) != times(lanes=4)


KEEPING = {
    "a global": "n = 0\ndef act(obs):\n global n; n = obs[0] and n; n += 1; return n",
    "a list": "n = [0]\ndef act(obs): n[0] = (obs[0] and n[0]) + 1; return n[0]",
    "an array": "n = (np.zeros(1),)\ndef act(obs): return np.add(n[0] * (obs[0] > 0), 1, out=n[0]).copy()",
    "a default": "def act(obs, n=[0]): n[0] = (obs[0] and n[0]) + 1; return n[0]",
    "a keyword": "def act(obs, *, n=[0]): n[0] = (obs[0] and n[0]) + 1; return n[0]",
    "a partial": "def f(obs, n): n[0] = (obs[0] and n[0]) + 1; return n[0]\nact = partial(f, n=[0])",
    "an attribute": "def act(obs): act.n = (obs[0] and act.n) + 1; return act.n",
    "setattr": "def act(obs): setattr(act, 'n', (obs[0] and act.n) + 1); return act.n",
    "__dict__": "def act(obs): act.__dict__['n'] = (obs[0] and act.n) + 1; return act.n",
    "a helper": "n = {}\ndef f(t): n[0] = (t and n[0]) + 1; return n[0]\nact = lambda o: f(o[0])",
    "a cell": "def f(n):\n def g(o): nonlocal n; n = (o[0] and n) + 1; return n\n return g\nact = f(0)",
}


@pytest.mark.parametrize("place", KEEPING)
def test_a_count_is_kept_apart_wherever_a_function_holds_it(place):
    exec(KEEPING[place], names := {"np": np, "partial": functools.partial})
    result = pr.evaluate(names["act"], Countdown, 5)
    assert (result.returns.tolist(), result.notes) == ([6] * 5, [])


def test_a_function_that_seeds_np_random_plays_as_in_a_plain_loop():
    def act(obs):
        if obs[0] == 0:
            np.random.seed(0)  # noqa: NPY002
        return np.random.randint(100)  # noqa: NPY002

    expected = np.random.RandomState(0).randint(100, size=3).sum()
    assert pr.evaluate(act, Countdown, 4).returns.tolist() == [expected] * 4


def scaled(obs, gain, tanh=np.tanh):
    return max(gain * tanh(part) for part in np.ravel(obs)) if gain < 2 else scaled(obs, 1)


@pytest.mark.parametrize("function", [lambda obs, rng: rng.random(), functools.partial(scaled, gain=3.0)])
def test_a_model_is_batched_beside_a_function_without_state(function, monkeypatch):
    sizes, act_batch = [], pr.Agent.act_batch
    monkeypatch.setattr(
        pr.Agent, "act_batch", lambda self, obs, *rest: sizes.append(len(obs)) or act_batch(self, obs, *rest)
    )
    play = functools.partial(pr.evaluate, {"blue": steady(), "*": function}, Shifts, 5)
    together = play()
    assert set(sizes) == {5}
    assert play(lanes=1) == together


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (Tally(restarts=False), {}, "Tally gave other actions"),
        (Tally(restarts=True), {"lanes": 2}, "Tally gave other actions"),
        (Tally(restarts=False), {"workers": 2}, "Tally gave other actions"),
        (lambda obs, space=Box(0, 1): space.sample(), {}, "<lambda> gave other actions"),  # noqa: B008
        (lambda obs: random.random() < 1e-9, {}, "<lambda> draws from np.random or random"),
    ],
)
def test_a_function_that_does_not_repeat_gets_a_note(function, options, message):
    (note,) = pr.evaluate(function, Countdown, 4, **options).notes
    assert message in note


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda: 0, "must take the observation first"),
        (lambda obs, info: 0, "argument: 'info'"),
        (Tally, "give an instance of Tally"),
        (f"{__name__}:Tally", "is a class; make an instance"),
        (f"{__name__}:laen", "did you mean 'lean'"),
        ("best:v2", "best:v2: no file has this name, and .* there is no module 'best'"),
        ("bots/mine.py:act", "write the file sim/my_envs.py as sim.my_envs"),
        (r"C:\models\best", "no such model file"),
    ],
)
def test_what_cannot_be_called_as_a_policy(policy, message):
    with pytest.raises(pr.PolicyRunnerError, match=message):
        pr.evaluate(policy, Countdown)


def test_statistics_for_a_lone_function_are_not_dropped_in_silence():
    with pytest.warns(pr.PolicyRunnerWarning, match="only to models"):
        pr.evaluate(lambda obs: 0, Countdown, 1, normalize="statistics.npz")


@pytest.mark.parametrize("policy", ["random", lambda obs, rng: rng.integers(3)])
def test_the_agents_of_a_game_draw_apart(policy):
    one, many = (pr.evaluate(policy, Hands, 30, lanes=lanes) for lanes in (1, 8))
    assert one == many
    assert set(one.agent_returns["left"]) == {-1, 0, 1}
    assert set(pr.evaluate(policy, lambda: SingleAgentEnv(Hands, "left", policy), 12).returns) == {-1, 0, 1}


def test_random_players_within_wrappers_draw_apart():
    class Telling(Stage):
        def step(self, action):
            *outcome, _ = super().step(action)
            return *outcome, {"all": action}

    env = PartnerPolicy(PartnerPolicy(Telling(Tuple([Discrete(10**6)] * 3)), "random", 2), "random", 1)
    assert len({choice for step in pr.rollout("random", env) for choice in step.info["all"]}) == 12


@pytest.mark.parametrize("policy", ["random", wobbly])
def test_a_vector_wrapper_advises_as_single_ones_do(policy):
    envs = vector.AdvicePolicy(gym.make_vec("CartPole-v1", 8, "sync"), policy)
    single = AdvicePolicy(gym.make("CartPole-v1"), policy)
    expected = [single.reset(seed=seed)[1]["policy_action"] for seed in range(8)]
    assert envs.reset(seed=0)[1]["policy_action"].tolist() == expected
