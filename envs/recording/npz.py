"""Episodes as an `.npz` file, which `verify --reference` reads."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from policyrunner.agents.spaces import Path, Space, leaves, paths
from policyrunner.envs.recording.recorder import Trajectory
from policyrunner.envs.source import EnvSource
from policyrunner.policies.support.files import PathLike, check_output, replacing
from policyrunner.tensors import Array
from policyrunner.tensors.errors import UsageError

# Version 2 only added arrays: `terminated`, `truncated`, `last_obs` and `output/NAME`. So a file of version 1
# is read as one that lacks them.
VERSION = 2


class NpzFile:
    """Where a recording is to go, checked ahead of any play.

    `last_obs` has a row for each episode, and the other arrays a row for each step.
    """

    def __init__(self, path: PathLike, source: EnvSource, inputs: Iterable[PathLike] = ()) -> None:
        self._inputs = list(inputs)
        self._path = check_output(path, self._inputs)
        if self._path.suffix.lower() != ".npz":
            raise UsageError(f"{self._path}: trajectories are saved as .npz; give a name that ends so")
        self._observed, self._acted = _suffixes(source.observation_space), _suffixes(source.action_space)

    def save(self, episodes: Sequence[Trajectory]) -> None:
        """Write the file, which holds these episodes end to end."""
        parts = list(map(self._arrays, episodes))
        arrays: dict[str, Any] = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        with replacing(self._path, self._inputs) as scratch, scratch.open("wb") as file:
            np.savez_compressed(file, format_version=VERSION, **arrays)

    def _arrays(self, episode: Trajectory) -> dict[str, Array]:
        seen, length = episode.observations, len(episode.rewards)
        return {
            **{f"obs{suffix}": seen[path][:-1] for suffix, path in self._observed.items()},
            **{f"action{suffix}": episode.actions[path] for suffix, path in self._acted.items()},
            **({} if episode.masks is None else {"mask": episode.masks}),
            "reward": episode.rewards,
            "seed": np.full(length, episode.seed, np.int64),
            "episode_start": np.arange(length) == 0,
            "terminated": episode.terminated,
            "truncated": episode.truncated,
            **{f"last_obs{suffix}": seen[path][-1:] for suffix, path in self._observed.items()},
            **{f"output/{name}": rows for name, rows in episode.outputs.items()},
        }


def _suffixes(space: Space) -> dict[str, Path]:
    return {f"/{key}" if key else "": paths(space)[key] for key in leaves(space)}
