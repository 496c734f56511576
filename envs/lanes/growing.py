"""Lanes that come into play one by one, as the episodes prove long enough to pay for them."""

import numpy as np
from gymnasium import spaces

from policyrunner.envs.batches import Batch
from policyrunner.envs.lanes.base import Outcome
from policyrunner.envs.lanes.single import LaneEnvs, SingleLanes

_DECISIONS_PER_LOAD = 80  # a load of an Atari game, over the part of a decision that no batch size changes


class GrowingLanes(SingleLanes):
    """For envs whose first episode side by side with others costs a load, and whose later ones do not.

    With n in play, s steps take s / n decisions and n loads, which is least at n = √(s / decisions per load).
    The steps to come are judged by those so far, never by the clock.
    """

    def __init__(self, envs: LaneEnvs, space: spaces.Space[object], episodes: int, *, masked: bool) -> None:
        super().__init__(envs, space, masked=masked)
        self._episodes = episodes
        self._turns = np.zeros(self.width, np.int64)  # the episodes that each lane has begun
        self._steps = self._begun = 0
        self._most = 1

    def ready(self, vacant: list[int]) -> list[int]:
        unfinished = max(self._episodes - self._begun + len(self.active), 0)
        to_come = unfinished * self._steps / max(self._begun, 1)
        self._most += (self._most + 1) * self._most * _DECISIONS_PER_LOAD < to_come
        room = self._most - len(self.active)
        return sorted(vacant, key=self._turns.__getitem__)[:room] if room else []

    def start(self, lanes: list[int], seeds: list[int]) -> None:
        super().start(lanes, seeds)
        self._turns[lanes] += 1
        self._begun += len(lanes)

    def step(self, actions: Batch) -> Outcome:
        self._steps += len(self.active)
        return super().step(actions)
