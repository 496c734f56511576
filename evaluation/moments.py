"""The mean and the variance of what a policy sees or does."""

from typing import Any, Literal

import numpy as np

from policyrunner.agents.acting.arguments import entry
from policyrunner.agents.spaces import Path
from policyrunner.envs.episodes import Step


class Moments:
    """An observer of steps, which follows one leaf of their observations or actions by Welford's method."""

    def __init__(self, path: Path, of: Literal["obs", "action"] = "obs") -> None:
        self._path, self._of = path, of
        self._count = 0
        self._squares: Any = 0.0
        self.mean: Any = 0.0

    def __call__(self, step: Step) -> None:
        value = np.asarray(entry(getattr(step, self._of), self._path), np.float64)
        self._count += 1
        shift = value - self.mean
        self.mean = self.mean + shift / self._count
        self._squares = self._squares + shift * (value - self.mean)

    @property
    def variance(self) -> Any:
        """Of each entry."""
        return self._squares / self._count

    @property
    def deviation(self) -> Any:
        """Of each entry."""
        return np.sqrt(self.variance)
