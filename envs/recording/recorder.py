"""From steps, which come interleaved, to whole episodes as arrays."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from policyrunner.agents.acting.arguments import entry
from policyrunner.agents.spaces import Path, Space, leaves, mask_size, paths
from policyrunner.envs.batches import Flags
from policyrunner.envs.episodes import Step
from policyrunner.envs.source import EnvSource
from policyrunner.envs.wrappers.single_agent import one_agent_remedy
from policyrunner.tensors import Array
from policyrunner.tensors.errors import UsageError


@dataclass(frozen=True, eq=False)
class Trajectory:
    """One episode, with a row for each step. Observations have one more: the last, which nobody acted on."""

    seed: int
    observations: dict[Path, Array]  # by the place of each leaf; those that hold no numbers are objects
    actions: dict[Path, Array]
    rewards: Array
    terminated: Flags
    truncated: Flags
    masks: Flags | None
    outputs: dict[str, Array]


class Recorder:
    """An observer that keeps every step."""

    def __init__(self, source: EnvSource) -> None:
        if source.agent_spaces is not None:
            raise UsageError(
                f"{source.name}: a recording holds one agent's steps; "
                f"keep the steps that pr.rollout yields, or {one_agent_remedy(source)}"
            )
        self._observed, self._acted = source.observation_space, source.action_space
        self._unmasked = np.ones(mask_size(source.action_space), bool)
        self._masked = False
        self._playing: dict[int, list[tuple[Any, ...]]] = {}
        self._finished: dict[int, Trajectory] = {}

    def __call__(self, step: Step) -> None:
        self._masked |= step.mask is not None
        mask = self._unmasked if step.mask is None else step.mask
        row = step.obs, step.action, step.reward, step.terminated, step.truncated, mask, step.outputs
        self._playing.setdefault(step.seed, []).append(row)
        if not step.done:
            return
        seen, actions, rewards, terminated, truncated, masks, outputs = zip(
            *self._playing.pop(step.seed), strict=True
        )
        self._finished[step.seed] = Trajectory(
            seed=step.seed,
            observations=_columns(self._observed, [*seen, step.next_obs]),
            actions=_columns(self._acted, list(actions)),
            rewards=np.array(rewards),
            terminated=np.array(terminated),
            truncated=np.array(truncated),
            masks=np.array(masks),
            outputs={name: np.array([each[name] for each in outputs]) for name in step.outputs},
        )

    @property
    def episodes(self) -> list[Trajectory]:
        """Those that have finished, in the order of their seeds. If any has masks, all have."""
        found = [self._finished[seed] for seed in sorted(self._finished)]
        return found if self._masked else [replace(episode, masks=None) for episode in found]


def _columns(space: Space, members: list[Any]) -> dict[Path, Array]:
    numeric, columns = leaves(space), {}
    for key, path in paths(space).items():
        rows = [entry(member, path) for member in members]
        if key in numeric:  # a vector env may give its last observation in another type
            columns[path] = np.array(rows, np.asarray(rows[0]).dtype)
        else:
            columns[path] = np.fromiter(rows, object)
    return columns
