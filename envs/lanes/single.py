"""Lanes of separate envs, stepped one after another."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from policyrunner.envs import masks
from policyrunner.envs.batches import Batch, allocate, members, put
from policyrunner.envs.errors import FAILURES, EnvError, close_env, env_code, explain
from policyrunner.envs.lanes.base import LaneError, Lanes, Outcome, in_lane

_STEP_RESULT = (
    "the env's step must return (observation, reward, terminated, truncated, info), as in gymnasium"
)


class LaneEnvs:
    """The env in each lane: the caller's own, or made by us and closed by us."""

    def __init__(self, envs: list[Any], make: Callable[[], Any] | None = None, *, reuse: bool = True) -> None:
        self.by_lane = envs  # None where one is yet to be made
        self._make = make
        self._reuse = reuse

    def get(self, lane: int) -> Any:
        """The env for a lane's next episode."""
        if self._make and self.by_lane[lane] is None:
            env = self._make()
            if any(other is not None and _core(other) is _core(env) for other in self.by_lane):
                raise EnvError(
                    "the factory returned an env that is already in play; "
                    "make a new one in each call, or pass the env itself"
                )
            self.by_lane[lane] = env
        return self.by_lane[lane]

    def release(self, lane: int) -> None:
        """A lane's episode is over."""
        if not self._reuse:
            env, self.by_lane[lane] = self.by_lane[lane], None
            close_env(env)

    def close(self) -> None:
        """Close every env that we made."""
        with contextlib.ExitStack() as closing:
            while self._make and self.by_lane:
                if (env := self.by_lane.pop()) is not None:
                    closing.callback(close_env, env)


def _core(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


class SeparateLanes(Lanes):
    """Lanes with an env each."""

    def __init__(self, envs: LaneEnvs, obs: Batch) -> None:
        super().__init__(len(envs.by_lane), obs)
        self._envs = envs
        self._infos: list[Any] = [{} for _ in envs.by_lane]

    def stop(self, lanes: list[int]) -> None:
        super().stop(lanes)
        for lane in lanes:
            self._envs.release(lane)

    def envs(self) -> list[Any]:
        return [env for env in self._envs.by_lane if env is not None]

    def info(self, lane: int) -> dict[Any, Any]:
        return dict(info) if isinstance(info := self._infos[lane], Mapping) else {}

    def render(self, lane: int) -> Any:
        return self._envs.by_lane[lane].render()

    def close(self) -> None:
        self._envs.close()

    def _reset(self, lanes: list[int], seeds: list[int]) -> None:
        for lane, seed in zip(lanes, seeds, strict=True):
            with in_lane(lane):
                self._begin(lane, self._envs.get(lane), seed)

    @abstractmethod
    def _begin(self, lane: int, env: Any, seed: int) -> None:
        """Reset a lane's env, and take in what it shows."""


def reset_env(env: Any, seed: int) -> tuple[Any, dict[Any, Any]]:
    """The observation and the info of a reset."""
    with env_code("the env's reset"):
        result = env.reset(seed=seed)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise EnvError("the env's reset must return (observation, info), as in gymnasium")
    return result


class SingleLanes(SeparateLanes):
    """Lanes of gymnasium envs."""

    def __init__(self, envs: LaneEnvs, observation_space: spaces.Space[Any], *, masked: bool) -> None:
        super().__init__(envs, allocate(observation_space, len(envs.by_lane)))
        self._masked = masked
        self._mask_methods: list[Callable[[], Any] | None] = [None] * self.width
        self._rewards = np.zeros(self.width)
        self._nobody = np.zeros(self.width, bool)  # never written to
        self._rows = self.obs if isinstance(self.obs, np.ndarray) else _NestedRows(self.obs)

    def step(self, actions: Batch) -> Outcome:
        # This runs once for every env step, so it looks nothing up twice and skips what is rarely needed.
        envs, infos, rewards, seen = self._envs.by_lane, self._infos, self._rewards, self._rows
        terminated = truncated = self._nobody
        masked, had_masks, mask_key = self._masked, self.masks is not None, masks.KEY
        lanes = self.active.tolist()
        for lane, action in zip(lanes, members(actions, len(lanes)), strict=False):
            try:
                result = envs[lane].step(action)
            except FAILURES as error:
                raise LaneError(lane, f"the env's step failed with {explain(error)}") from error
            try:
                obs, reward, ended, cut, info = result
                endings = (bool(ended), bool(cut)) if ended or cut else None
                has_mask = had_masks or (masked and info and mask_key in info)
            except (ValueError, TypeError):
                raise LaneError(lane, _STEP_RESULT) from None
            try:
                seen[lane] = obs
            except Exception:
                with in_lane(lane):
                    self._check_fit(obs)  # else the fault is ours
                raise
            try:
                rewards[lane] = reward
            except Exception:  # the reward converts itself
                rewards[lane] = _scalar(lane, reward)
            infos[lane] = info
            if endings:
                terminated, truncated = terminated.copy(), truncated.copy()
                terminated[lane], truncated[lane] = endings
            elif has_mask:
                with in_lane(lane):
                    self._set_masks(lane, masks.find(obs, info, self._mask_methods[lane]))
        if len(lanes) == self.width:
            return Outcome(rewards, terminated, truncated)
        return Outcome(rewards[self.rows], terminated[self.rows], truncated[self.rows])

    def _begin(self, lane: int, env: Any, seed: int) -> None:
        obs, info = reset_env(env, seed)
        self._check_fit(obs)
        self._rows[lane] = obs
        if self._masked:
            self._mask_methods[lane] = masks.method_of(env)
            self._set_masks(lane, masks.find(obs, info, self._mask_methods[lane]))


class _NestedRows:
    """A batch of dicts or tuples, whose rows are assigned as an array's are."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def __setitem__(self, row: int, value: Any) -> None:
        put(self._batch, row, value)


def _scalar(lane: int, reward: Any) -> float:
    """Many envs pay an array of one number."""
    with in_lane(lane), env_code("reading the reward"):
        array = np.asarray(reward)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise LaneError(lane, f"the reward is {reward!r}; a wrapper must make one number of it")
    return float(array.item())
