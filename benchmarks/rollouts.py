"""`evaluate`, against loops that only make, reset and step the same envs.

Some Xeons lower their clock for about a millisecond after any AVX-512 instruction. There, a decision also
slows the env steps that follow it, whatever the backend, and that shows most on envs as cheap as CartPole.
"""

import functools
import importlib.util
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import gymnasium as gym
import numpy as np

import policyrunner as pr
from benchmarks import models
from benchmarks.timing import Row, Skip, seconds_per_call
from policyrunner.policies.backends.registry import installed

CARTPOLE = Path(__file__).parents[1] / "examples" / "policies" / "cartpole.onnx"
POOL = 256


def bare_envs(env_id: str, actions: dict[int, list[object]]) -> None:
    for seed, chosen in actions.items():
        env = gym.make(env_id)
        env.reset(seed=seed)
        for action in chosen:
            env.step(action)
        env.close()


def bare_pool(actions: list[np.ndarray]) -> None:
    import envpool

    pool = envpool.make_gymnasium("CartPole-v1", num_envs=POOL, seed=0, num_threads=1)
    pool.reset()
    for batch in actions:
        pool.step(batch)
    pool.close()


def actions_of(agent: "pr.Agent", env: str, episodes: int) -> dict[int, list[object]]:
    """The bare loops repeat the agent's actions, so that both sides simulate the very same steps."""
    actions: dict[int, list[object]] = {}
    for step in pr.rollout(agent, env, episodes, lanes=episodes):
        actions.setdefault(step.seed, []).append(step.action)
    return actions


def ratio(name: str, ours: Callable[[], "pr.Result"], bare: Callable[[], None], target: float | None) -> Row:
    steps = int(ours().lengths.sum())
    mine, theirs = seconds_per_call(ours, bare, budget=4)
    detail = f"{steps / mine:,.0f} against {steps / theirs:,.0f} steps per second"
    return Row(name, "bare stepping", theirs / mine, target, detail=detail)


def single_envs(model: object, env_id: str, episodes: int, backend: str, target: float) -> Row:
    agent = pr.Agent(model, env_id, backend=backend)
    ours = functools.partial(pr.evaluate, agent, env_id, episodes, progress=False)
    bare = functools.partial(bare_envs, env_id, actions_of(agent, env_id, episodes))
    return ratio(f"{agent.backend} `evaluate`, {env_id}", ours, bare, target)


def pool() -> Row:
    env = "envpool:CartPole-v1"
    agent = pr.Agent(CARTPOLE, "CartPole-v1", backend="native")
    options = {"lanes": POOL, "env_kwargs": {"num_threads": 1}, "progress": False}
    ours = functools.partial(pr.evaluate, agent, env, POOL, **options)
    by_step = list(np.array(list(actions_of(agent, env, POOL).values()), np.int32).T.copy())
    return ratio(f"native `evaluate`, EnvPool's CartPole, {POOL} envs", ours, lambda: bare_pool(by_step), 0.6)


def rows() -> Iterator[Row]:
    with warnings.catch_warnings(action="ignore"):
        for backend in [name for name in ("native", "onnxruntime", "numpy") if name in installed()]:
            yield single_envs(CARTPOLE, "CartPole-v1", 64, backend, 0.7)
        if not all(map(importlib.util.find_spec, ("mujoco", "envpool", "llvmlite"))):
            raise Skip("the other rollouts need mujoco, envpool and llvmlite")
        yield single_envs(models.dense("medium"), "HalfCheetah-v5", 32, "auto", 0.9)
        yield pool()
