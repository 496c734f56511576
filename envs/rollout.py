"""Playing episodes: whole, for scores, or step by step, for people's own loops."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from policyrunner.envs.episodes import Episode, Step
from policyrunner.envs.loop import Loop
from policyrunner.envs.source import EnvSource

if TYPE_CHECKING:
    from policyrunner.envs.team import Player

__all__ = ["Episode", "Step", "play"]


def play(
    agent: "Player",
    source: EnvSource,
    seeds: Sequence[int],
    *,
    lanes: int | None = None,
    max_steps: int | None = None,
    reuse_envs: bool = False,
    info_keys: Sequence[str] = (),
    observers: Sequence[Callable[[Step], object]] = (),
) -> Iterator[Episode]:
    """Play one episode for each seed, and yield them in the order in which they finish.

    Each observer is called with every `Step`, which costs time. The envs that were made are closed when the
    iterator ends or is closed. The agent is left as it was: a copy of it plays.
    """
    with Loop(
        agent, source, seeds, lanes=lanes, max_steps=max_steps, reuse_envs=reuse_envs, info_keys=info_keys
    ) as loop:
        for event in loop.run(steps=bool(observers)):
            if isinstance(event, Episode):
                yield event
            else:
                for observer in observers:
                    observer(event)
