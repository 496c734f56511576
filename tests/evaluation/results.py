"""Results to test with."""

import numpy as np

from policyrunner import Result
from policyrunner.envs.episodes import Episode

PROVENANCE = {"model": 'a, "b".onnx', "env": "Maze-v0", "backend": "numpy", "versions": {"numpy": "2.0"}}


def sample():
    """A result with every kind of column. tests/samples holds it as version 1 saved it."""
    episodes = [
        Episode(2, 0.1 + 0.2, 10, "capped", None, {"room": "=A1"}, (0, 10), {"red": 0.3}),
        Episode(
            0, -1e-300, 30, "terminated", True, {"at": np.array([1.5, 2])}, (3, 0), {"red": 1.0, "blue": -1.0}
        ),
        Episode(1, 500.0, 60, "truncated", False, {"room": "größe", "at": None}, (2, 15), {"blue": 500.0}),
    ]
    return Result.from_episodes(episodes, PROVENANCE, ["a note\non two lines"])


def of_returns(*returns):
    return Result.from_episodes(Episode(seed, value, 1, "terminated") for seed, value in enumerate(returns))
