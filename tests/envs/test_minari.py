"""`--minari`, judged by Minari's own loader and by playing each episode again in a plain loop."""

import functools
import socket
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import pytest
from gymnasium import spaces
from gymnasium.envs.classic_control import PendulumEnv

import policyrunner as pr
from policyrunner.envs.batches import same, take
from tests.envs.test_episodes import Forbidding, Spoilt
from tests.envs.toys import PAIR, Countdown, Shifts, linear, steady
from tests.support import cli
from tests.support.models import CLIPPED, model

minari = pytest.importorskip("minari")
pytestmark = pytest.mark.filterwarnings("ignore:.*it has no spec")
POLICIES = Path(__file__).parents[2] / "examples" / "policies"
ID = "toys/steady-v0"


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))
    return tmp_path


def assert_repeats(dataset, env):
    for episode, about in zip(
        dataset, dataset.storage.get_episode_metadata(range(len(dataset))), strict=True
    ):
        assert same(env.reset(seed=about["seed"])[0], take(episode.observations, 0))
        for n, action in enumerate(episode.actions):
            obs, *outcome, _ = env.step(action)
            assert same(obs, take(episode.observations, n + 1))
            assert outcome == [episode.rewards[n], episode.terminations[n], episode.truncations[n]]
        assert any(outcome[1:])
        assert about["rewards_sum"] == pytest.approx(episode.rewards.sum())


def test_minari_loads_lists_and_recovers_what_eval_writes():
    command = ["eval", POLICIES / "ppo_cartpole.zip", "--env", "CartPole-v1", "-n", 3, "--seed", 7]
    command += ["--env-kwarg", "max_episode_steps=9", "--minari", "a1/b1/ppo-v0", "--record-output", "all"]
    assert cli.run(*command).code == 0
    dataset = minari.load_dataset("a1/b1/ppo-v0")
    assert list(minari.list_local_datasets()) == ["a1/b1/ppo-v0"]
    assert minari.namespace.list_local_namespaces() == ["a1", "a1/b1"]
    assert (dataset.total_episodes, dataset.total_steps) == (3, 27)
    assert [about["seed"] for about in dataset.storage.get_episode_metadata(range(3))] == [7, 8, 9]
    env = dataset.recover_environment()
    assert env.spec == gym.make("CartPole-v1", max_episode_steps=9).spec
    assert (dataset.observation_space, dataset.action_space) == (env.observation_space, env.action_space)
    assert_repeats(dataset, env)
    outputs = dataset[1].infos["outputs"]
    assert outputs["logits"][:-1].argmax(1).tolist() == dataset[1].actions.tolist()
    assert np.isnan(outputs["value"][:, 0]).tolist() == [False] * 9 + [True]


def short(**kwargs):
    return gym.make("Pendulum-v1", g=5.0, max_episode_steps=4, **kwargs)


class Unrecorded(gym.Wrapper):
    """It does not tell gymnasium its arguments."""


@pytest.mark.parametrize(
    "env",
    [
        short,
        lambda: gym.wrappers.RescaleAction(short(), -1.0, 1.0),
        lambda: gym.make_vec("Pendulum-v1", 2, g=5.0, max_episode_steps=4),
    ],
    ids=["bare", "wrapped", "vector"],
)
def test_the_env_is_recovered_with_its_arguments_and_wrappers(env):
    pr.evaluate(POLICIES / "pendulum.onnx", env, 2, minari=ID, contract="action.decode=clip", backend="numpy")
    assert_repeats(dataset := minari.load_dataset(ID), dataset.recover_environment())


def test_an_envs_own_vector_form_is_recovered_as_one_env():
    pr.evaluate("random", gym.make_vec("CartPole-v1", 2, max_episode_steps=5), 2, minari=ID)
    spec = minari.load_dataset(ID).recover_environment().spec
    assert (spec.id, spec.max_episode_steps) == ("CartPole-v1", 5)


@pytest.mark.parametrize(
    "env",
    [
        lambda: Unrecorded(short()),
        lambda: gym.vector.VectorWrapper(gym.make_vec(short().spec, 2)),
        lambda: gym.wrappers.TimeLimit(PendulumEnv(), 4),
    ],
)
def test_a_spec_that_would_not_give_the_env_back_is_left_out(env):
    with pytest.warns(pr.PolicyRunnerWarning, match="not be able to recover"):
        pr.evaluate(POLICIES / "pendulum.onnx", env, 1, minari=ID, backend="numpy")
    assert minari.load_dataset(ID).env_spec is None


class Rich(Countdown):
    """Its images are noise, which any lossy encoding would change."""

    observation_space = spaces.Dict(
        time=PAIR,
        camera=spaces.Box(0, 255, (32, 40, 3), np.uint8),
        more=spaces.Tuple([spaces.Box(0, 255, (33, 33), np.uint8), spaces.MultiDiscrete([3, 4])]),
        word=spaces.Text(5),
    )

    def observe(self):
        self.observation_space.seed(100 * self.episode_seed + self.time)
        return self.observation_space.sample() | {"time": super().observe()}


def on_time():
    text = "(float[N, 2] time) => (float[N, 1] action) { action = MatMul(time, w) }"
    return model(text, metadata=CLIPPED, w=np.float32([[1], [2]]))


ON_TIME = {"contract": {"inputs": {"time": {"keys": ["time"]}}}, "backend": "numpy"}


def test_nested_spaces_text_and_images_come_back_whole():
    pr.evaluate(on_time(), functools.partial(Rich, (3, 1)), 2, minari=ID, **ON_TIME)
    dataset = minari.load_dataset(ID)
    assert dataset.observation_space == Rich.observation_space
    assert dataset.storage.metadata["jpeg_encoding"] is False
    assert_repeats(dataset, Rich((3, 1)))


def test_a_baseline_makes_a_dataset_too():
    pr.evaluate("random", "CartPole-v1", 3, minari="random-v0")
    assert_repeats(dataset := minari.load_dataset("random-v0"), dataset.recover_environment())


def test_an_entry_that_minari_has_no_form_for_is_left_out_or_refused():
    def having(key, space):
        observe = lambda self: {"time": Countdown.observe(self), key: space.sample()}  # noqa: E731
        return type(
            "Odd",
            (Countdown,),
            {"observation_space": spaces.Dict({"time": PAIR, key: space}), "observe": observe},
        )

    with pytest.raises(pr.PolicyRunnerError, match="the key 'arm/angle'"):
        pr.evaluate(on_time(), having("arm/angle", PAIR), 1, minari=ID, **ON_TIME)
    with pytest.warns(pr.PolicyRunnerWarning, match="'list'.* is left out of the dataset"):
        pr.evaluate(on_time(), having("list", spaces.Sequence(PAIR)), 1, minari=ID, **ON_TIME)
    assert list(minari.load_dataset(ID)[0].observations) == ["time"]


def test_masks_and_outputs_named_like_paths_are_in_the_infos():
    proto = linear([0, 0, 0], [0, 0, 0], bias=[1, 2, 3])
    proto.graph.output[0].name = proto.graph.node[-1].output[0] = "/head/Add"
    onnx.checker.check_model(proto)
    pr.evaluate(
        proto, functools.partial(Forbidding, "observation"), 1, minari=ID, outputs=True, backend="numpy"
    )
    infos = minari.load_dataset(ID)[0].infos
    assert infos["action_mask"].tolist() == [[1, 0, 0], [0, 1, 0], [0, 0, 0]]
    assert infos["outputs"]["%2Fhead%2FAdd"][:-1].tolist() == [[1, 2, 3]] * 2


class Impatient(Countdown):
    def pay(self, action):
        if self.episode_seed == 4:
            raise KeyboardInterrupt
        return 0.0


@pytest.mark.parametrize(
    ("env", "stop"),
    [(Impatient, KeyboardInterrupt), (functools.partial(Spoilt, "obs"), pr.PolicyRunnerError)],
)
def test_finished_episodes_are_kept_whatever_stops_the_run(env, stop):
    with pytest.raises(stop):
        pr.evaluate(steady(), env, 6, lanes=2, minari=ID)
    assert minari.load_dataset(ID).total_episodes == 4


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(OSError(28, "full"), pr.PolicyRunnerError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_write_leaves_no_dataset_and_spares_the_recording(root, monkeypatch, fault, raised):
    def fail(*_):
        raise fault

    monkeypatch.setattr(minari.EpisodeMetadataCallback, "__call__", fail)
    with pytest.raises(raised):
        pr.evaluate(steady(), Countdown, 2, minari=ID, record=root / "steps.npz")
    assert [file.name for file in root.iterdir()] == ["steps.npz"]


def test_a_dataset_is_never_replaced(root):
    class Racing(Countdown):
        def pay(self, action):
            if self.time == 1:
                pr.evaluate(steady(), Countdown, 2, minari=ID)
            return 0.0

    for env in (Racing, functools.partial(Spoilt, "obs")):  # the second would fail, were it played
        with pytest.raises(pr.PolicyRunnerError, match="exists already"):
            pr.evaluate(steady(), env, 1 if env is Racing else 6, minari=ID)
        assert minari.load_dataset(ID).total_episodes == 2
    with pytest.raises(pr.PolicyRunnerError, match="not a namespace"):
        pr.evaluate(steady(), Countdown, 1, minari=f"{ID}/inner-v0")
    assert [file.name for file in root.iterdir()] == ["toys"]


@pytest.mark.parametrize(
    "name", ["", "expert", "../up-v0", "/tmp/x-v0", "a/b-v0", "data/x-v0", "x-v01", Path("x-v0")]
)
def test_a_bad_id_is_refused(root, name):
    with pytest.raises(pr.PolicyRunnerError, match="such as cartpole/expert-v0"):
        pr.evaluate(steady(), Countdown, minari=name)
    assert not list(root.iterdir())


def test_what_cannot_work_is_refused_ahead_of_play(root, monkeypatch):
    def refused(env, message, **options):
        with pytest.raises(pr.PolicyRunnerError, match=message):
            pr.evaluate(steady(), env, minari=ID, **options)
        assert not list(root.iterdir())

    refused(Shifts, "one agent's steps")
    refused(Countdown, "in this process", workers=2)
    monkeypatch.setenv("MINARI_DATASETS_PATH", __file__)
    refused(Countdown, "choose another folder")
    monkeypatch.setattr(minari, "__version__", "0.5.3")
    refused(Countdown, "not 0.5.3")
    monkeypatch.setitem(sys.modules, "minari", None)
    refused(Countdown, r"policyrunner\[minari\]")
