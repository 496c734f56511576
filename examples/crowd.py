"""A hand-written simulator in which about 1,000 pendulums come and go, all driven by one call a step."""

from pathlib import Path

import numpy as np
from gymnasium.spaces import Box

import policyrunner as pr

agent = pr.Agent(
    Path(__file__).parent / "policies" / "pendulum.onnx",
    observation_space=Box(-8, 8, (3,)),  # the angle's cosine and sine, and the speed
    action_space=Box(-2, 2, (1,)),  # the torque
)

rng = np.random.default_rng(0)
ids, angle, speed, age = np.zeros(0, int), np.zeros(0), np.zeros(0), np.zeros(0, int)
born = 0

for _ in range(300):
    # Some leave, and are forgotten. Were the policy recurrent, the others would keep their memory.
    staying = rng.random(len(ids)) > 0.005
    agent.reset(ids[~staying])
    arrivals = max(0, rng.integers(990, 1011) - staying.sum())
    ids = np.append(ids[staying], born + np.arange(arrivals))
    angle = np.append(angle[staying], rng.uniform(-np.pi, np.pi, arrivals))
    speed = np.append(speed[staying], np.zeros(arrivals))
    age = np.append(age[staying] + 1, np.zeros(arrivals, int))
    born += arrivals

    torque = agent.act_batch(np.stack([np.cos(angle), np.sin(angle), speed], axis=1), ids=ids)[:, 0]

    speed = np.clip(speed + (15 * np.sin(angle) + 3 * torque) * 0.05, -8, 8)
    angle += speed * 0.05

upright = np.cos(angle[age > 100]) > 0.95
print(f"{born} agents came, and {len(ids)} are left; {upright.mean():.0%} of the settled ones stand upright")
