"""What a rollout yields."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from policyrunner.envs.batches import Flags

Ending: TypeAlias = Literal["terminated", "truncated", "capped"]


@dataclass(frozen=True, slots=True)
class Episode:
    """One finished episode.

    Attributes:
        total_reward: The rewards, summed in float64 in the order of their steps.
        ending: "terminated" or "truncated" by the env, or "capped" by our limit on steps.
        success: `is_success` or `success` in the last step's info, if it has either.
        info: The chosen keys of the last step's info, as plain data, which can go to any process.
        clipped: For each action dimension, the number of steps at which it was clipped to the space.
        agent_returns: In an env of several agents, what each earned. `total_reward` is for them all.
        note: Set on an episode that did not repeat when it was started again with its seed.
        changes: A note for each wrapper that had been seen to change the returns when this one ended.
    """

    seed: int
    total_reward: float
    length: int
    ending: Ending
    success: bool | None = None
    info: dict[str, Any] = field(default_factory=dict)
    clipped: tuple[int, ...] | None = None
    agent_returns: dict[str, float] | None = None
    note: str | None = None
    changes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, eq=False)
class Step:
    """One step of one episode. Its arrays are copies, which the caller may keep.

    In an env of several agents, observations, masks, actions, info and outputs are dicts by agent. Where they
    take turns, a step is one move: `obs`, `mask` and `action` hold the mover, and `next_obs` and `info` hold
    the next mover and any agents that the move ended.

    Attributes:
        seed: Names the episode.
        index: The step's place in the episode, from 0.
        obs, mask: What the action was chosen from. The mask is None if the env gives none.
        next_obs: What the step led to: at an episode's end, its last observation and never a reset's.
        truncated: Also true where our limit on steps cut the episode off.
        outputs: The model's outputs at `obs`, by name. It is empty unless they were asked for.
    """

    seed: int
    index: int
    obs: Any = field(repr=False)
    mask: Flags | None = field(repr=False)
    action: Any
    reward: float
    next_obs: Any = field(repr=False)
    terminated: bool
    truncated: bool
    info: dict[Any, Any] = field(repr=False)
    outputs: dict[Any, Any] = field(default_factory=dict, repr=False)

    @property
    def done(self) -> bool:
        """Whether this is the episode's last step."""
        return self.terminated or self.truncated


def plain(value: Any) -> Any:
    """A value as JSON can hold it, so that a saved result equals the one in memory."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if value is None or isinstance(value, str | int | float) else repr(value)
