import contextlib
import io
import itertools
import os
import sys
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest

import policyrunner as pr
from policyrunner.evaluation import running
from policyrunner.evaluation.running import open_executor
from policyrunner.evaluation.workers import cluster
from tests.evaluation.toys import PENDULUM, Echo, echo
from tests.support.models import BACKENDS, mlp, model, session

pytestmark = pytest.mark.filterwarnings("ignore::policyrunner.PolicyRunnerWarning")

WEAK = mlp(4, 16, 2, seed=3)  # drops the pole early, and at another step for each seed


def plain_loop(proto, seed):
    env, network = gym.make("CartPole-v1"), session(proto)
    (obs, _), total, done = env.reset(seed=seed), 0.0, False
    while not done:
        obs, reward, terminated, truncated, _ = env.step(network.run(None, {"obs": obs[None]})[0].argmax())
        total, done = total + reward, terminated or truncated
    return total


@pytest.mark.parametrize("backend", BACKENDS)
def test_returns_are_those_of_a_plain_loop(backend):
    result = pr.evaluate(WEAK, "CartPole-v1", 12, seed=40, lanes=5, backend=backend)
    assert result.seeds.tolist() == list(range(40, 52))
    assert result.returns.tolist() == result.lengths.tolist() == [plain_loop(WEAK, s) for s in range(40, 52)]
    assert len(set(result.returns)) > 1
    assert backend in result.backend


@pytest.mark.parametrize("backend", BACKENDS)
def test_returns_are_identical_for_any_lanes_and_alone(backend):
    agent = pr.Agent(PENDULUM, "Pendulum-v1", backend=backend)
    one, *others = (pr.evaluate(agent, "Pendulum-v1", 33, lanes=n, max_steps=25) for n in (1, 3, 32))
    assert others == [one, one]
    assert pr.evaluate(agent, "Pendulum-v1", 1, seed=20, max_steps=25).returns[0] == one.returns[20]
    assert set(one.endings) == {"capped"}


def test_workers_give_the_same_samples_from_a_lambda():
    options = {"deterministic": False, "episodes": 20, "backend": "numpy", "max_steps": 30}
    env = lambda: gym.make("CartPole-v1")  # noqa: E731
    alone = pr.evaluate(WEAK, env, **options)
    assert pr.evaluate(WEAK, env, workers=2, **options) == alone
    assert (alone.returns != pr.evaluate(WEAK, env, **options | {"deterministic": True}).returns).any()


@pytest.mark.parametrize(("worth", "expected"), [(1e-9, [3]), (1e9, [])])
def test_workers_are_started_only_where_they_are_worth_it(monkeypatch, worth, expected):
    started = []

    def serial(workers, options):
        started.append(workers)
        return open_executor(1, options)

    patches = {"open_executor": serial, "cores": lambda: 3, "_WORKER_SECONDS": worth, "_PROBE_SECONDS": 1e-3}
    for name, value in patches.items():
        monkeypatch.setattr(running, name, value)
    assert pr.evaluate(echo(0.5), Echo, 30, workers=None) == pr.evaluate(echo(0.5), Echo, 30)
    assert started == expected


def test_no_core_waits_for_a_long_first_episode(monkeypatch):
    driver = os.getpid()

    class EndlessInTheDriver(Echo):
        def step(self, action):
            obs, reward, terminated, truncated, info = super().step(action)
            return obs, reward, terminated and os.getpid() != driver, truncated, info

    for name, value in {"cores": lambda: 2, "_WORKER_SECONDS": 0.01}.items():
        monkeypatch.setattr(running, name, value)
    shared = pr.evaluate(echo(0.5), EndlessInTheDriver, 2, workers=None, max_steps=10**6)
    assert shared.returns.tolist() == pr.evaluate(echo(0.5), Echo, 2).returns.tolist()


def test_a_cluster_gets_a_task_for_each_of_its_cpus(monkeypatch):
    sent = []

    def run_tasks(tasks, timeout):
        for task in tasks:
            sent.append(list(task.seeds))
            yield from ((task, episode) for episode in task.job.play(task.seeds))

    monkeypatch.setattr(cluster, "connected", lambda address: contextlib.nullcontext(3))
    monkeypatch.setattr(cluster, "run", run_tasks)
    agent = pr.Agent(echo(0.5), Echo(), backend="numpy")
    assert pr.evaluate(agent, Echo, 3, ray="auto") == pr.evaluate(agent, Echo, 3)
    assert sent == [[0], [1], [2]]
    comparison = pr.compare(agent, agent, Echo, 3, ray="auto", info_keys=["steps"])
    assert comparison.candidates[0].result.info == {"steps": [10] * 3}
    assert sent[3:] == [[0, 1], [2], [0], [1], [2]]  # one queue for both, in ever smaller shares


def test_a_result_keeps_what_the_env_said_and_where_it_came_from():
    result = pr.evaluate(echo(1e6), Echo, 4, env_kwargs={"gain": 0.5}, info_keys=["steps"], backend="numpy")
    assert (result.successes, result.info) == ([True, False, True, False], {"steps": [10] * 4})
    assert result.clipped_share.tolist() == [1]
    provenance = result.provenance
    assert provenance["contract"]["action"]["decode"] == "clip"
    assert provenance["model_sha256"] == pr.load(echo(1e6), "numpy").sha256
    assert provenance["env_settings"]["kwargs"] == {"gain": 0.5}
    assert provenance["versions"]["gymnasium"] == gym.__version__


def test_an_info_key_that_never_appears_is_told():
    with pytest.warns(pr.PolicyRunnerWarning, match="last info has 'step'"):
        assert list(pr.evaluate(echo(), Echo, 1, info_keys=["step", "steps"], backend="numpy").info) == [
            "steps"
        ]


def test_an_env_that_ignores_its_seed_is_noted():
    counter = itertools.count()

    class Forgetful(Echo):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=next(counter))

    (note,) = pr.evaluate(echo(), Forgetful, 2).notes
    assert "ignores its seed" in note
    assert pr.evaluate(echo(), Echo, 2).notes == []


def test_a_ready_agent_keeps_its_memory_and_its_options():
    counter = model(
        "(float[N, 1] obs, float[N, 1] h) => (float[N, 1] action, float[N, 1] h_out)"
        "{ h_out = Add(h, one) action = Add(h, obs) }",
        one=np.float32([1]),
    )
    contract = {"inputs.h.role": "memory", "inputs.h.output": "h_out", "action.output": "action"}
    agent = pr.Agent(counter, env := Echo(bound=99), contract=contract)
    agent.act(np.float32([0]))
    assert pr.evaluate(agent, env, 2).returns == pytest.approx([-45, -45])
    assert agent.act(np.float32([0])) == 1
    with pytest.raises(pr.PolicyRunnerError, match="has settled backend and deterministic"):
        pr.evaluate(agent, env, backend="numpy", deterministic=False)
    with pytest.raises(pr.PolicyRunnerError, match="the agent acts in"):
        pr.evaluate(agent, Echo(bound=2))


@pytest.mark.parametrize(
    ("trouble", "options", "message"),
    [
        ("raise", {}, "seed 3, step 0: .*ZeroDivisionError"),
        ("raise", {"workers": 2}, "seed 3, step 0: .*ZeroDivisionError"),
        ("hang", {"timeout": 1, "seed": 3, "episodes": 1}, "seed 3 passed the timeout"),
    ],
)
def test_an_env_in_trouble_is_reported_with_its_seed(trouble, options, message):
    with pytest.raises(pr.PolicyRunnerError, match=message) as caught:
        pr.evaluate(echo(), Echo, env_kwargs={"trouble": trouble}, backend="numpy", **options)
    assert caught.value.seed == 3


def test_ctrl_c_hands_over_the_finished_episodes():
    with pytest.raises(KeyboardInterrupt) as caught:
        pr.evaluate(echo(), Echo, env_kwargs={"trouble": "interrupt"}, lanes=1)
    assert caught.value.result.seeds.tolist() == [0, 1, 2]
    assert "no fair sample" in caught.value.result.notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": 0}, "episodes is 0"),
        ({"episodes": 1e3}, "whole number"),
        ({"seed": -1}, "seed is -1"),
        ({"seed": 2**63}, "last seed"),
        ({"lanes": 0}, "lanes is 0"),
        ({"workers": "4"}, "workers is '4'"),
        ({"timeout": float("nan")}, "timeout is nan"),
        ({"info_keys": "steps"}, "list of names"),
        ({"workers": 2, "ray": "auto"}, "either workers or ray"),
        ({"workers": 2}, "other processes can make"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(pr.PolicyRunnerError, match=message):
        pr.evaluate(echo(), Echo(), backend="numpy", **options)


@pytest.mark.parametrize(("terminal", "progress"), [(True, True), (True, False), (False, True)])
def test_the_progress_bar_is_for_terminals(monkeypatch, terminal, progress):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    pr.evaluate(echo(), Echo, 7, progress=progress, backend="numpy")
    assert ("7/7" in stream.getvalue()) == (terminal and progress)


def test_ctrl_c_during_the_video_keeps_the_result(monkeypatch):
    video = Mock(**{"save.side_effect": KeyboardInterrupt})
    monkeypatch.setattr("policyrunner.evaluation.evaluate.Video", lambda *_: video)
    with pytest.raises(KeyboardInterrupt) as stop:
        pr.evaluate(echo(), Echo, 3, backend="numpy", video="unwritten.mp4")
    assert stop.value.result == pr.evaluate(echo(), Echo, 3, backend="numpy") != "a result"
