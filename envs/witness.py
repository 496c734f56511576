"""Noticing an env that ignores its seed, by playing the start of one episode again."""

from typing import Any

from policyrunner.envs.batches import Batch, same, snapshot
from policyrunner.envs.lanes.base import LaneError, Lanes

STEPS = 32


class Witness:
    """Watches the first steps of the episode in one lane, and later repeats them with the same actions."""

    def __init__(self, lanes: Lanes, lane: int, seed: int, *, to_the_end: bool) -> None:
        self.lane = lane
        self.watching = True
        self._lanes = lanes
        self._seed = seed
        self._to_the_end = to_the_end  # false for the caller's env, which may be counting its episodes
        self._start = snapshot(lanes.obs, lane)
        self._steps: list[tuple[Batch, Any]] = []

    def watch(self, action: Batch, reward: float, ended: bool) -> None:
        """Keep a step that was just taken; `action` is a batch of one."""
        if self._to_the_end or not ended:
            self._steps.append((action, (reward, ended, self._lanes.last_obs(self.lane))))
        self.watching = not ended and len(self._steps) < STEPS

    def verdict(self) -> str | None:
        """What went differently the second time, if anything. Every lane must be vacant."""
        try:
            if self._repeats():
                return None
        except LaneError:
            pass  # it did not raise the first time
        return (
            f"seed {self._seed} and the same actions gave a different episode the second time: the env "
            "ignores its seed or remembers earlier episodes, so returns will not repeat; it should draw from "
            "self.np_random after super().reset(seed=seed), and be new for each episode"
        )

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
