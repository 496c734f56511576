"""Lanes of separate envs, stepped one after another."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from policyrunner.envs import masks
from policyrunner.envs.batches import Batch, allocate, members, misfit, put
from policyrunner.envs.errors import EnvError, close_env
from policyrunner.envs.lanes.base import LaneError, Lanes, Outcome

_STEP_RESULT = (
    "the env's step must return (observation, reward, terminated, truncated, info), as in gymnasium"
)


class Stock:
    """The env in each lane: the caller's own, or made by us and closed by us."""

    def __init__(self, envs: list[Any], make: Callable[[], Any] | None = None, *, reuse: bool = True) -> None:
        self.envs = envs  # None where one is yet to be made
        self._make = make
        self._reuse = reuse

    def get(self, lane: int) -> Any:
        """The env for a lane's next episode."""
        if self._make and self.envs[lane] is None:
            env = self._make()
            if any(other is not None and _core(other) is _core(env) for other in self.envs):
                raise EnvError(
                    "the factory returned an env that is already in play; "
                    "make a new one in each call, or pass the env itself"
                )
            self.envs[lane] = env
        return self.envs[lane]

    def release(self, lane: int) -> None:
        """A lane's episode is over."""
        if not self._reuse:
            env, self.envs[lane] = self.envs[lane], None
            close_env(env)

    def close(self) -> None:
        """Close every env that we made."""
        while self._make and self.envs:
            if (env := self.envs.pop()) is not None:
                close_env(env)


def _core(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


class StockLanes(Lanes):
    """Lanes with an env each."""

    def __init__(self, stock: Stock, obs: Batch) -> None:
        super().__init__(len(stock.envs), obs)
        self._stock = stock
        self._infos: list[Any] = [{} for _ in stock.envs]

    def stop(self, lanes: list[int]) -> None:
        super().stop(lanes)
        for lane in lanes:
            self._stock.release(lane)

    def info(self, lane: int) -> dict[Any, Any]:
        return dict(info) if isinstance(info := self._infos[lane], Mapping) else {}

    def render(self, lane: int) -> Any:
        return self._stock.envs[lane].render()

    def close(self) -> None:
        self._stock.close()

    def _reset(self, lanes: list[int], seeds: list[int]) -> None:
        for lane, seed in zip(lanes, seeds, strict=True):
            try:
                env = self._stock.get(lane)
                result = env.reset(seed=seed)
                if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
                    raise LaneError(lane, "the env's reset must return (observation, info), as in gymnasium")
                self._begin(lane, env, *result)
            except LaneError:
                raise
            except Exception as error:
                raise LaneError.raised(lane, "the env's reset", error) from error

    @abstractmethod
    def _begin(self, lane: int, env: Any, obs: Any, info: dict[Any, Any]) -> None:
        """Take in what a reset gave."""


class SingleLanes(StockLanes):
    """Lanes of gymnasium envs."""

    def __init__(self, stock: Stock, observation_space: spaces.Space[Any], *, masked: bool) -> None:
        super().__init__(stock, allocate(observation_space, len(stock.envs)))
        self._masked = masked
        self._mask_methods: list[Callable[[], Any] | None] = [None] * self.width
        self._rewards = np.zeros(self.width)
        self._nobody = np.zeros(self.width, bool)  # never written to
        self._rows = self.obs if isinstance(self.obs, np.ndarray) else _NestedRows(self.obs)

    def step(self, actions: Batch) -> Outcome:
        # This runs once for every env step, so it looks nothing up twice and skips what is rarely needed.
        envs, infos, rewards, seen = self._stock.envs, self._infos, self._rewards, self._rows
        terminated = truncated = self._nobody
        masked, had_masks, mask_key = self._masked, self.masks is not None, masks.KEY
        lanes = self.active.tolist()
        lane = lanes[0]
        try:
            for lane, action in zip(lanes, members(actions, len(lanes)), strict=False):
                result = envs[lane].step(action)
                try:
                    obs, reward, ended, cut, info = result
                except (ValueError, TypeError):
                    raise LaneError(lane, _STEP_RESULT) from None
                seen[lane] = obs
                try:
                    rewards[lane] = reward
                except (ValueError, TypeError):
                    rewards[lane] = _scalar(lane, reward)
                infos[lane] = info
                if ended or cut:
                    terminated, truncated = terminated.copy(), truncated.copy()
                    terminated[lane], truncated[lane] = bool(ended), bool(cut)
                elif had_masks or (masked and info and mask_key in info):
                    self._set_masks(lane, masks.find(obs, info, self._mask_methods[lane]))
        except LaneError:
            raise
        except Exception as error:
            raise LaneError.raised(lane, "the env's step", error) from error
        if len(lanes) == self.width:
            return Outcome(rewards, terminated, truncated)
        return Outcome(rewards[self.rows], terminated[self.rows], truncated[self.rows])

    def _begin(self, lane: int, env: Any, obs: Any, info: dict[Any, Any]) -> None:
        if problem := misfit(self.obs, obs):
            raise LaneError(lane, f"{problem}; correct the env's observation_space")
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
    if np.size(reward) != 1 or np.asarray(reward).dtype.kind not in "biuf":
        raise LaneError(lane, f"the reward is {reward!r}; a wrapper must make one number of it")
    return float(np.asarray(reward).item())
