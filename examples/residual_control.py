"""Repair a frozen policy on a robot whose motor has a bias, by searching for a residual that cancels it."""

from pathlib import Path

import gymnasium as gym
import numpy as np

from policyrunner.envs.wrappers import vector

POLICY = Path(__file__).parent / "policies" / "pendulum.onnx"
RESIDUALS = np.linspace(-1, 1, 9, dtype=np.float32)[:, None]


def worn_pendulum() -> gym.Env:
    return gym.wrappers.TransformAction(gym.make("Pendulum-v1"), lambda torque: torque + 0.8, None)


# Each lane tries one residual, and the frozen policy decides for all of them in one call.
envs = vector.ResidualPolicy(gym.vector.SyncVectorEnv([worn_pendulum] * len(RESIDUALS)), POLICY, scale=1.0)

returns, episodes = np.zeros(len(RESIDUALS)), 4
for seed in range(episodes):
    envs.reset(seed=[seed] * len(RESIDUALS))
    for _ in range(200):
        returns += envs.step(RESIDUALS)[1] / episodes
envs.close()

print(f"the policy alone scores {returns[len(RESIDUALS) // 2]:.0f}")
print(f"with the residual {RESIDUALS[returns.argmax(), 0]:+.2f} it scores {returns.max():.0f}")
