"""Runs a rule on one env, as a batch of one."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from policyrunner.envs import masks
from policyrunner.envs.batches import Batch, allocate, misfit, put, snapshot, take
from policyrunner.envs.errors import EnvError
from policyrunner.envs.wrappers.rule import Info, Rule, Seen
from policyrunner.tensors.errors import UsageError

_LANES = np.arange(1)


def wrap_one(wrapper: Any, env: Any, arguments: dict[str, Any], remedy: str) -> None:
    """Begin a gymnasium wrapper whose spec records these arguments. Only a single env will do."""
    if not isinstance(env, gym.Env) or isinstance(env, gym.vector.VectorEnv):
        raise EnvError(
            f"{type(wrapper).__name__} wraps one gymnasium env, not {type(env).__name__}; {remedy}"
        )
    gym.utils.RecordConstructorArgs.__init__(wrapper, _disable_deepcopy=True, **arguments)
    gym.Wrapper.__init__(wrapper, env)


class SingleHost(Rule, gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """The gymnasium side of a wrapper for one env."""

    def _wrap(self, env: Any, arguments: dict[str, Any], steps: int = 1) -> None:
        wrap_one(self, env, arguments, "for a vector env, take it from policyrunner.envs.wrappers.vector")
        self._width, self._steps = 1, steps
        self._inner_observations, self._inner_actions = env.observation_space, env.action_space
        self._seen: Seen | None = None

    def _expose(
        self, *, observations: gym.Space[Any] | None = None, actions: gym.Space[Any] | None = None
    ) -> None:
        if observations is not None:
            self.observation_space = observations
        if actions is not None:
            self.action_space = actions

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        obs, info = self.env.reset(seed=seed, options=options)
        self._mask_method = masks.method_of(self.env)
        self._begin(_LANES, [seed])
        return self._answer(self._see(obs, info, ended=False), info)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        if (seen := self._seen) is None:
            raise gym.error.ResetNeeded("call reset before step")
        actions, total = _alone(self.action_space, action, "the action"), 0.0
        for _ in range(self._steps):
            obs, reward, terminated, truncated, info = self.env.step(take(self._act(seen, actions), 0))
            total += float(reward)
            seen = self._see(obs, info, ended=terminated or truncated)
            if terminated or truncated:
                break
        obs, info = self._answer(seen, info)
        return obs, total, terminated, truncated, info

    def _see(self, obs: Any, info: Info, *, ended: bool) -> Seen:
        mask = masks.find(obs, info, self._mask_method) if self._masked else None
        if ended and mask is not None:  # often no action is legal now, and none will be taken
            mask[:] = True
        batch = _alone(self._inner_observations, obs, "the observation")
        self._seen = Seen(_LANES, batch, None if mask is None else mask[None])
        return self._seen

    def _answer(self, seen: Seen, info: Info) -> tuple[Any, Info]:
        obs, entries = self._show(seen)
        return snapshot(obs, 0), {**info, **take(entries, 0)}


def _alone(space: gym.Space[Any], member: Any, what: str) -> Batch:
    batch = allocate(space, 1)
    if problem := misfit(batch, member, what):
        raise UsageError(f"{problem}; expected a member of {space}")
    put(batch, 0, member)
    return batch
