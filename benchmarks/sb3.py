"""Stable-Baselines3's `predict` and `evaluate_policy` against ours, on the bundled CartPole policy."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import onnx

import policyrunner as pr
from benchmarks.timing import Row, Skip, speedup

MODEL = Path(__file__).parents[1] / "examples" / "policies" / "cartpole.onnx"
ENV = "CartPole-v1"
EPISODES = 32


def _as_ppo() -> Any:
    """A PPO model with the bundled policy's weights."""
    import torch
    from stable_baselines3 import PPO

    torch.set_num_threads(1)
    model = PPO("MlpPolicy", ENV, policy_kwargs={"net_arch": [16, 16]}, device="cpu")
    actor = [*model.policy.mlp_extractor.policy_net.parameters(), *model.policy.action_net.parameters()]
    for parameter, tensor in zip(actor, onnx.load(MODEL).graph.initializer, strict=True):
        parameter.data.copy_(torch.tensor(onnx.numpy_helper.to_array(tensor).T))
    return model


def rows() -> Iterator[Row]:
    try:
        from stable_baselines3.common.env_util import make_vec_env
        from stable_baselines3.common.evaluation import evaluate_policy
    except ImportError:
        raise Skip("stable-baselines3 is not installed") from None
    model, policy = _as_ppo(), pr.load(MODEL)
    obs, _ = gym.make(ENV).reset(seed=0)
    act = functools.partial(pr.Agent(policy, ENV).act, obs)
    yield speedup(
        "`Agent.act`, CartPole", act, "SB3 `predict`", lambda: model.predict(obs, deterministic=True)
    )

    def ours() -> float:
        return pr.evaluate(policy, ENV, episodes=EPISODES, workers=1).mean

    def theirs(envs: int) -> float:
        return evaluate_policy(model, make_vec_env(ENV, envs, seed=0), EPISODES)[0]

    if not ours() == theirs(EPISODES) == 500:
        raise RuntimeError("both sides must play full episodes for their times to compare")
    for envs, against in [(1, "one env"), (EPISODES, f"{EPISODES} envs")]:
        peer = functools.partial(theirs, envs)
        yield speedup(
            f"`evaluate`, {EPISODES} CartPole episodes", ours, f"SB3 `evaluate_policy`, {against}", peer
        )
