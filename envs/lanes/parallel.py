"""Lanes of PettingZoo parallel envs, for a `Team`: a row is a dict with an entry for each live agent."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from policyrunner.envs import masks
from policyrunner.envs.batches import Batch
from policyrunner.envs.errors import env_code
from policyrunner.envs.lanes.base import LaneError, Outcome, in_lane
from policyrunner.envs.lanes.single import LaneEnvs, SeparateLanes, reset_env


def is_parallel(env: Any) -> bool:
    """Whether this is a PettingZoo env, without importing that package: its spaces are by agent."""
    return callable(getattr(env, "action_space", None))


def views(
    env: Any, obs: Mapping[Any, Any], infos: Mapping[Any, Any]
) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Copies of what the live agents see, and their masks."""
    with env_code("reading the agents' observations and infos"):
        seen = {name: copy.deepcopy(obs[name]) for name in env.agents if name in obs}
        told = {name: infos.get(name) for name in seen}
    return seen, {name: masks.find(seen[name], told[name]) for name in seen}


class ParallelLanes(SeparateLanes):
    """An episode lasts while any agent lives, and its reward is the sum over the agents."""

    def __init__(self, envs: LaneEnvs) -> None:
        super().__init__(envs, np.empty(len(envs.by_lane), object))
        self._masks = self.masks = np.empty(self.width, object)
        self._returns: list[dict[str, float]] = [{} for _ in range(self.width)]
        self._last_obs: list[Any] = [None] * self.width

    def step(self, actions: Batch) -> Outcome:
        rewards, terminated, truncated = zip(*map(self._step, self.active.tolist(), actions), strict=True)
        return Outcome(np.array(rewards), np.array(terminated), np.array(truncated))

    def last_obs(self, lane: int) -> Any:
        return copy.deepcopy(self._last_obs[lane])

    def agent_returns(self, lane: int) -> dict[str, float]:
        return self._returns[lane]

    def _begin(self, lane: int, env: Any, seed: int) -> None:
        self.obs[lane], self._masks[lane] = views(env, *reset_env(env, seed))
        self._returns[lane] = dict.fromkeys(map(str, env.possible_agents), 0.0)

    def _step(self, lane: int, actions: dict[Any, Any]) -> tuple[float, bool, bool]:
        env, returns, total = self._envs.by_lane[lane], self._returns[lane], 0.0
        with in_lane(lane):
            with env_code("the env's step"):
                obs, rewards, terminations, truncations, infos = env.step(actions)
                paid = {str(name): float(np.asarray(reward).item()) for name, reward in rewards.items()}
                # Hand-written envs often forget to take agents that have ended off their list.
                over = all(terminations.get(name) or truncations.get(name) for name in env.agents)
                cut = any(truncations.values())
            self.obs[lane], self._masks[lane] = views(env, obs, infos)
        for name in sorted(paid):  # an env's own order may be that of a set, which differs between processes
            if not math.isfinite(paid[name]):
                raise LaneError(lane, f"the reward of {name!r} is {paid[name]}; correct the env")
            returns[name] = returns.get(name, 0.0) + paid[name]
            total += paid[name]
        self._last_obs[lane], self._infos[lane] = obs, infos
        return total, over and not cut, over and cut
