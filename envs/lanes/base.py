"""What the rollout loop asks of envs."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from policyrunner.envs.batches import Batch, Flags, Indices, Rows, misfit, put, snapshot, take
from policyrunner.envs.errors import EnvError
from policyrunner.envs.masks import updated


class Outcome(NamedTuple):
    """What a step gave, with a row for each active lane."""

    rewards: NDArray[Any]
    terminated: Flags
    truncated: Flags


class LaneError(Exception):
    """An env failed. The loop, which knows the lane's episode and step, makes an `EpisodeError` of it."""

    def __init__(self, lane: int, cause: str) -> None:
        super().__init__(cause)
        self.lane = lane


class in_lane:
    """A block whose `EnvError` belongs to a lane. Any other exception is ours, and passes as it is."""

    def __init__(self, lane: int) -> None:
        self._lane = lane

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, EnvError):
            raise LaneError(self._lane, str(error)) from error.__cause__


class Lanes(ABC):
    """Envs side by side. A lane is vacant, or active with one episode that began at a reset of ours.

    `obs` and `masks` have a row for every lane. They are our own arrays, so envs may reuse theirs.
    """

    check_seeds = True  # whether to replay an episode's start, to learn if the env honours its seed

    def __init__(self, width: int, obs: Batch) -> None:
        self.width = width
        self.obs = obs
        self.masks: Flags | None = None
        self.busy: Flags = np.zeros(width, bool)
        self.active: Indices = np.flatnonzero(self.busy)
        self.rows: Rows = self.active  # the active lanes as an index: a slice, which is faster, if all are

    def ready(self, vacant: list[int]) -> list[int]:
        """Those of some vacant lanes in which an episode can start now: one at least, if none is active."""
        return vacant

    def start(self, lanes: list[int], seeds: list[int]) -> None:
        """Begin an episode in each of these vacant lanes."""
        with in_lane(lanes[0]):
            self._reset(lanes, seeds)
        self._mark(lanes, busy=True)

    def stop(self, lanes: list[int]) -> None:
        """Vacate lanes, whether their episodes ended or were cut off."""
        self._mark(lanes, busy=False)

    def observe(self) -> tuple[Batch, Flags | None]:
        """The observations and masks of the active lanes, good until the next step."""
        if len(self.active) == self.width:
            return self.obs, self.masks
        return take(self.obs, self.rows), None if self.masks is None else self.masks[self.rows]

    def last_obs(self, lane: int) -> Any:
        """A copy of the observation that a lane's last step gave."""
        return snapshot(self.obs, lane)

    def agent_returns(self, lane: int) -> dict[str, float] | None:
        """What each agent has earned in a lane's episode, where an env has several."""
        return None

    def waiting(self, lane: Any) -> Collection[Any]:
        """The agents that are in a lane's game even while they are shown nothing, where they take turns."""
        return ()

    @abstractmethod
    def envs(self) -> list[Any]:
        """The envs that are open, once episodes have started."""

    @abstractmethod
    def step(self, actions: Batch) -> Outcome:
        """Step the active lanes, with a row of `actions` for each."""

    @abstractmethod
    def info(self, lane: int) -> dict[Any, Any]:
        """The info that a lane's last step gave."""

    @abstractmethod
    def render(self, lane: int) -> Any:
        """What the env of a lane renders now."""

    @abstractmethod
    def close(self) -> None:
        """Close the envs that were made for these lanes."""

    @abstractmethod
    def _reset(self, lanes: list[int], seeds: list[int]) -> None:
        """Reset the envs of these lanes, and fill their rows of `obs` and `masks`."""

    def _mark(self, lanes: list[int], *, busy: bool) -> None:
        self.busy[lanes] = busy
        self.active = np.flatnonzero(self.busy)
        self.rows = slice(None) if len(self.active) == self.width else self.active

    def _check_fit(self, obs: Any, *rows: int) -> None:
        """Refuse an observation, or a batch of that many rows, which does not fit the env's space."""
        if problem := misfit(self.obs, obs, rows=rows):
            raise EnvError(f"{problem}; correct the env's observation_space")

    def _set_obs(self, rows: Rows, obs: Batch, count: int) -> None:
        try:
            put(self.obs, rows, obs)
        except Exception:
            self._check_fit(obs, count)  # else the fault is ours
            raise

    def _set_masks(self, rows: Rows, masks: Flags | None) -> None:
        self.masks = updated(self.masks, self.width, rows, masks)
