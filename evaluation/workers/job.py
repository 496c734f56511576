"""What to play: everything about an evaluation but its seeds."""

import contextlib
import functools
import importlib.metadata
import platform
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from policyrunner import __version__
from policyrunner.envs.loop import check_stepping
from policyrunner.envs.players import Policies, describe, player_for
from policyrunner.envs.rollout import Episode, Step, play
from policyrunner.envs.source import EnvSource
from policyrunner.envs.team import Player
from policyrunner.tensors.errors import UsageError

# Those whose release can change a return.
_PACKAGES = (
    "numpy",
    "onnxruntime",
    "llvmlite",
    "gymnasium",
    "mujoco",
    "box2d",
    "ale-py",
    "envpool",
    "pettingzoo",
)


@dataclass(frozen=True, eq=False)
class Job:
    """An agent, a source of envs, and how to step them.

    Under cloudpickle it carries the model, the contract and the statistics, and so needs no file where it
    lands. An episode depends only on the job and its seed, never on which others are played beside it.
    """

    agent: Player
    source: EnvSource
    lanes: int | None = None
    max_steps: int | None = None
    reuse_envs: bool = False
    info_keys: Sequence[str] = ()
    observers: Sequence[Callable[[Step], object]] = ()  # called in the process that plays

    def __post_init__(self) -> None:
        check_stepping(self.lanes, self.max_steps)
        keys = self.info_keys
        if not isinstance(keys, list | tuple) or not all(isinstance(key, str) for key in keys):
            raise UsageError(f"info_keys is {keys!r}; expected a list of names, such as ['x_position']")

    @classmethod
    def build(
        cls,
        policy: Policies,
        source: EnvSource,
        *,
        backend: Any = None,
        normalize: Any = None,
        contract: Any = None,
        deterministic: bool | None = None,
        **stepping: Any,
    ) -> Self:
        """Fit a policy to the source's spaces, or take an agent that is ready. `stepping` sets the fields."""
        agent = player_for(
            policy,
            source,
            backend=backend,
            normalize=normalize,
            contract=contract,
            deterministic=deterministic,
        )
        return cls(agent, source, **stepping)

    def play(self, seeds: Sequence[int]) -> Iterator[Episode]:
        """Play an episode for each seed in this process, and yield each as it finishes."""
        return play(
            self.agent,
            self.source,
            seeds,
            lanes=self.lanes,
            max_steps=self.max_steps,
            reuse_envs=self.reuse_envs,
            info_keys=self.info_keys,
            observers=self.observers,
        )

    def provenance(self) -> dict[str, Any]:
        """All that decides the returns, as plain data. Lanes and workers do not."""
        return {
            **describe(self.agent),
            "env": self.source.name,
            "env_settings": self.source.describe(),
            "env_ready_made": not self.source.owned,  # then its settings may not say all
            "max_steps": self.max_steps,
            "reuse_envs": self.reuse_envs,
            "versions": versions(),
        }

    def notes(self) -> list[str]:
        """Why the episodes might not repeat."""
        reused = "envs were reused: if they remember earlier episodes, returns depend on lanes and workers"
        return [*self.source.notes, *([reused] if self.reuse_envs else [])]


def versions() -> dict[str, str]:
    """The installed releases of the packages that can change a return."""
    found = {"policyrunner": __version__, "python": platform.python_version()}
    return found | {package: release for package in _PACKAGES if (release := _release(package))}


@functools.cache  # reading a package's metadata takes as long as several short episodes
def _release(package: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None
