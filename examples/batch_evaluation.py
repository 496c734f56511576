"""Score several policies under several conditions, and save every episode in the current folder.

For many checkpoints, or runs that must survive an interruption, see `policyrunner sweep`.
"""

from pathlib import Path

import policyrunner as pr

POLICIES = Path(__file__).parent / "policies"
RUNS = {
    "cartpole": ("cartpole.onnx", "CartPole-v1", {}),
    "pendulum": ("pendulum.onnx", "Pendulum-v1", {}),
    "pendulum-heavy": ("pendulum.onnx", "Pendulum-v1", {"g": 15.0}),
}

for name, (file, env, env_kwargs) in RUNS.items():
    result = pr.evaluate(POLICIES / file, env, episodes=20, env_kwargs=env_kwargs)
    result.save(f"{name}.csv")
    low, high = result.interval()
    print(f"{name:<15} mean return {result.mean:7.1f}, 95% interval {low:.1f} to {high:.1f}")
