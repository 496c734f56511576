"""`evaluate`, against loops that only make, reset and step the same envs.

Some Xeons lower their clock for about a millisecond after any AVX-512 instruction. There, a decision also
slows the env steps that follow it, and that shows most on envs as cheap as CartPole. MuJoCo envs that step
side by side push each other out of the cache, so they are also set against a bare loop that does the same.

Policies that see images are set against stepping and the network alone, with no making and no resets.
"""

import collections
import contextlib
import functools
import importlib.util
import time
import timeit
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
from onnx.helper import set_model_props
from onnx.numpy_helper import from_array, to_array

import policyrunner as pr
from benchmarks import models
from benchmarks.timing import Row, Skip, seconds_per_call
from policyrunner.envs import emulators
from policyrunner.envs.options import RunOptions
from policyrunner.envs.rollout import RolloutLoop
from policyrunner.envs.source import EnvSource
from policyrunner.envs.training import source_for
from policyrunner.evaluation import running
from policyrunner.policies.backends.registry import installed
from policyrunner.policies.readers.facts import FACTS_KEY, EnvFacts, Facts, Step

CARTPOLE = Path(__file__).parents[1] / "examples" / "policies" / "cartpole.onnx"
POOL = 256
BARE = "bare stepping"
ALONE = "stepping and the network alone"
FULL_BATCH = 32
TURN = 128  # steps of an episode that the peer repeats in one go


def bare_envs(env_id: str, actions: dict[int, list[object]]) -> None:
    for seed, chosen in actions.items():
        env = gym.make(env_id)
        env.reset(seed=seed)
        for action in chosen:
            env.step(action)
        env.close()


def bare_side_by_side(env_id: str, actions: dict[int, list[object]]) -> None:
    envs = [gym.make(env_id) for _ in actions]
    for env, seed in zip(envs, actions, strict=True):
        env.reset(seed=seed)
    for chosen in zip(*actions.values(), strict=True):
        for env, action in zip(envs, chosen, strict=True):
            env.step(action)
    for env in envs:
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


def ratios(
    name: str, ours: Callable[[], "pr.Result"], peers: dict[str, Callable[[], None]], target: float
) -> Iterator[Row]:
    steps = int(ours().lengths.sum())
    mine, *others = seconds_per_call(ours, *peers.values(), budget=6)
    for against, theirs in zip(peers, others, strict=True):
        detail = f"{steps / mine:,.0f} against {steps / theirs:,.0f} steps per second"
        yield Row(name, against, theirs / mine, target, detail=detail)


def cartpole(backend: str) -> Iterator[Row]:
    """With every default, and so with the time that it takes to load and compile the model."""
    env = "CartPole-v1"
    ours = functools.partial(pr.evaluate, CARTPOLE, env, backend=backend, progress=False)
    actions = actions_of(pr.Agent(CARTPOLE, env, backend=backend), env, 100)
    return ratios(f"{backend} `evaluate`, {env}", ours, {BARE: lambda: bare_envs(env, actions)}, 0.7)


def cheetah() -> Iterator[Row]:
    env = "HalfCheetah-v5"
    agent = pr.Agent(models.dense("medium"), env)
    ours = functools.partial(pr.evaluate, agent, env, 32, progress=False)
    actions = actions_of(agent, env, 32)
    peers = {
        BARE: lambda: bare_envs(env, actions),
        f"{BARE}, 32 side by side": lambda: bare_side_by_side(env, actions),
    }
    return ratios(f"{agent.backend} `evaluate`, {env}", ours, peers, 0.9)


def pool() -> Iterator[Row]:
    env = "envpool:CartPole-v1"
    agent = pr.Agent(CARTPOLE, "CartPole-v1", backend="native")
    options = {"lanes": POOL, "env_kwargs": {"num_threads": 1}, "progress": False}
    ours = functools.partial(pr.evaluate, agent, env, POOL, **options)
    by_step = list(np.array(list(actions_of(agent, env, POOL).values()), np.int32).T.copy())
    name = f"native `evaluate`, EnvPool's CartPole, {POOL} envs"
    return ratios(name, ours, {BARE: lambda: bare_pool(by_step)}, 0.6)


class Alone:
    """Repeats an evaluation's steps in twins of its envs, and times only those and the network."""

    def __init__(self, source: EnvSource, policy: "pr.Policy") -> None:
        self.source, self.network = source, models.bound(policy, FULL_BATCH)
        self.twins: dict[int, Any] = {}  # by seed
        self.idle: list[Any] = []
        self.owed: dict[int, list[object]] = collections.defaultdict(list)
        self.stepping = self.deciding = 0.0

    def follow(self, seed: int, action: object, ended: bool) -> None:
        self.owed[seed].append(action)
        if not ended and len(self.owed[seed]) < TURN:
            return
        if seed not in self.twins:
            with mock.patch.object(emulators, "kept", contextlib.nullcontext):  # on ale-py's own emulator
                self.twins[seed] = self.idle.pop() if self.idle else self.source.make()
            self.twins[seed].reset(seed=seed)
        twin, actions, began = self.twins[seed], self.owed.pop(seed), time.process_time()
        for each in actions:
            twin.step(each)
        self.stepping += time.process_time() - began
        self.network()  # into the cache
        self.deciding += (
            timeit.timeit(self.network, number=1, timer=time.process_time) * len(actions) / FULL_BATCH
        )
        if ended:
            self.idle.append(self.twins.pop(seed))


def images(name: str, agent: "pr.Agent", env: Any, episodes: int, **options: Any) -> Row:
    """In CPU time. The peer takes its turns within the evaluation, so that a slow spell hits both alike."""
    peer, turns = Alone(source_for(agent.policy, env, RunOptions(**options)), agent.policy), []

    class TakingTurns(RolloutLoop):
        def _step(self, actions: Any) -> Any:
            outcome, began = super()._step(actions), time.process_time()
            for lane, action, *endings in zip(self.lanes.active, actions, *outcome[1:], strict=True):
                peer.follow(self._seeds[lane], action, any(endings))
            turns.append(time.process_time() - began)
            return outcome

    emulators.spares.clear()  # as in a new process
    with mock.patch.object(running, "RolloutLoop", TakingTurns):
        began = time.process_time()
        steps = pr.evaluate(agent, env, episodes, progress=False, **options).lengths.sum()
        mine = time.process_time() - began - sum(turns)
    times = (f"{seconds / steps * 1e6:,.0f}" for seconds in (mine, peer.stepping, peer.deciding))
    detail = "{} against {} + {} µs for each of {:,} steps".format(*times, steps)
    ratio = (peer.stepping + peer.deciding) / mine
    return Row(f"`evaluate`, {name}, {episodes} episodes", ALONE, ratio, 0.85, detail=detail)


def by_hand(env_id: str) -> Any:
    env = gym.wrappers.AtariPreprocessing(gym.make(env_id, frameskip=1))
    return gym.wrappers.FrameStackObservation(env, 4)


def atari(game: str, episodes: int, *, declared: bool) -> Row:
    """An untrained DQN network samples its actions: Breakout lasts some 160 steps, and Pong some 900."""
    model, env = models.network("nature"), functools.partial(by_hand, f"ale_py:ALE/{game}-v5")
    with env() as sample:
        choices = int(sample.action_space.n)
        spaces = {"observation_space": sample.observation_space, "action_space": sample.action_space}
    for weights in [each for each in model.graph.initializer if each.dims[0] == 6]:  # one row for each action
        weights.CopyFrom(from_array(to_array(weights)[:choices], weights.name))
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = choices
    if declared:
        wrappers = [Step("atari"), Step("frame_stack", {"size": 4})]
        facts = Facts(trainer="the RL Zoo", env=EnvFacts(id=f"{game}NoFrameskip-v4", wrappers=wrappers))
        set_model_props(model, {FACTS_KEY: facts.to_json()})
    contract = {"inputs": {"obs": {"scale": 1 / 255}}, "action": {"decode": "argmax", "scores": "logits"}}
    agent = pr.Agent(model, contract=contract, deterministic=False, **spaces)
    name = f"{game} {'as a Zoo run declares it' if declared else 'wrapped by hand'}"
    return images(name, agent, None if declared else env, episodes)


def image_rows() -> Iterator[Row]:
    if not all(map(importlib.util.find_spec, ("ale_py", "cv2", "Box2D", "minigrid"))):
        raise Skip("the rollouts with images need ale-py, opencv, Box2D and minigrid")
    from minigrid.wrappers import ImgObsWrapper

    for declared in (False, True):
        yield atari("Breakout", 100, declared=declared)
        yield atari("Pong", 32, declared=declared)
    files = {file.stem: file for file in models.corpus()}
    env = "CarRacing-v3"
    agent = pr.Agent(files["ppo_carracing_cnn"], env)
    yield images(env, agent, env, 8, env_kwargs={"max_episode_steps": 150})
    env = "minigrid:MiniGrid-Empty-Random-6x6-v0"
    agent = pr.Agent(files["ppo_minigrid_cnn"], ImgObsWrapper(gym.make(env)))
    yield images("MiniGrid", agent, env, 500, wrappers=[ImgObsWrapper])


def rows() -> Iterator[Row]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for backend in [name for name in ("native", "onnxruntime", "numpy") if name in installed()]:
            yield from cartpole(backend)
        if not all(map(importlib.util.find_spec, ("mujoco", "envpool", "llvmlite"))):
            raise Skip("the other rollouts need mujoco, envpool and llvmlite")
        yield from cheetah()
        yield from pool()
        yield from image_rows()
