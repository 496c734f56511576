"""Noticing an env whose seed does not fix its episodes."""

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from policyrunner.envs.batches import Batch, same, snapshot
from policyrunner.envs.lanes.base import LaneError, Lanes

STEPS = 32
_LOOKS = 16  # at the global generators, which take as long to read as several steps of a cheap env
_SHARED_GENERATOR = (
    "numbers were drawn from np.random or random while the envs stepped: if they steer the env, returns "
    "depend on the lanes; it should draw from self.np_random after super().reset(seed=seed)"
)


class SeedCheck:
    """Watches the first steps of the episode in one lane, and later repeats them with the same actions.

    An env that strays only later, as at a rare event, shows if its steps draw from a global generator.
    """

    def __init__(self, lanes: Lanes, lane: int, seed: int, *, to_the_end: bool) -> None:
        self.lane = lane
        self.watching = True
        self._lanes = lanes
        self._seed = seed
        self._to_the_end = to_the_end  # false for the caller's env, which may be counting its episodes
        self._start = snapshot(lanes.obs, lane)
        self._steps: list[tuple[Batch, Any]] = []
        self._globals: object = global_generators()
        self._looks, self._drew = 0, False

    @contextlib.contextmanager
    def resetting(self) -> Iterator[None]:
        """A reset may seed a global generator and draw from it, since no other env steps in between."""
        self._look()
        yield
        if self._looks < _LOOKS:
            self._globals = global_generators()

    def watch(self, action: Batch, reward: float, ended: bool) -> None:
        """Keep a step that was just taken; `action` is a batch of one."""
        if self._to_the_end or not ended:
            self._steps.append((action, (reward, ended, self._lanes.last_obs(self.lane))))
        self.watching = not ended and len(self._steps) < STEPS

    def verdict(self, *, alone: bool) -> str | None:
        """Why returns may not repeat, if there is a sign of that. Every lane must be vacant.

        `alone` says that none of the caller's code, which may draw numbers too, ran between the steps.
        """
        self._look()
        try:
            if self._repeats():
                return _SHARED_GENERATOR if alone and self._drew else None
        except LaneError:
            pass  # it did not raise the first time
        return (
            f"seed {self._seed} and the same actions gave a different episode the second time: the env "
            "ignores its seed or remembers earlier episodes, so returns will not repeat; it should draw from "
            "self.np_random after super().reset(seed=seed), and be new for each episode"
        )

    def _look(self) -> None:
        if self._looks < _LOOKS:
            self._looks += 1
            self._drew |= self._globals != global_generators()

    def _repeats(self) -> bool:
        lanes = self._lanes
        lanes.start(lanes.ready([self.lane]), [self._seed])
        if not same(self._start, snapshot(lanes.obs, self.lane)):
            return False
        for action, seen in self._steps:
            rewards, terminated, truncated = lanes.step(action)
            if not same(seen, (rewards[0], terminated[0] or truncated[0], lanes.last_obs(self.lane))):
                return False
        return True


def global_generators() -> tuple[Any, ...]:
    """The states of `np.random` and `random`, to be compared."""
    legacy: Any = np.random.get_state(legacy=False)  # noqa: NPY002
    return pickle.dumps(legacy), random.getstate()
