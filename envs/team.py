"""Several players as one, for envs of many agents."""

import copy
import zlib
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from policyrunner.agents.agent import Agent
from policyrunner.agents.errors import DecisionError
from policyrunner.envs.baselines.base import BaselinePlayer
from policyrunner.envs.batches import Batch, take

Member: TypeAlias = Agent | BaselinePlayer  # what plays for one name


class Team:
    """Acts for all the agents of many envs. To the loop it is one agent, whose rows are dicts by name.

    Memory and noise belong to a name in one env. They start afresh when it appears, and go when it leaves.

    Attributes:
        calls: For each member that acted in the last decision, whom it acted for, as (row, name).
        waiting: Gives the names that are in an env though they have no observation, as it is not their turn.
    """

    clipped = None
    waiting: Callable[[Any], Collection[Any]] | None = None

    def __init__(self, agents: Mapping[Any, Member]) -> None:
        self.agents = dict(agents)  # by name; names that share an agent are batched together
        self.calls: list[list[tuple[int, Any]]] = []
        self._seeds: dict[Hashable, int] = {}
        self._present: dict[Hashable, set[Any]] = {}
        self._steps: dict[Hashable, int] = {}

    def __copy__(self) -> "Team":
        return self.mapped(copy.copy)

    def mapped(self, change: Callable[[Member], Member]) -> "Team":
        """A new team with each member changed once, so that names which shared one still do."""
        twins = {member: change(member) for member in dict.fromkeys(self.agents.values())}
        return Team({name: twins[member] for name, member in self.agents.items()})

    def reset(self, ids: Sequence[Hashable], seeds: Sequence[int]) -> None:
        """Begin an episode in each of these envs."""
        for env, seed in zip(ids, seeds, strict=True):
            self._update_present(env, set())
            self._seeds[env], self._steps[env] = seed, 0

    def act_batch(self, obs: Batch, ids: Sequence[Hashable] | None, masks: Batch) -> Batch:
        """For each env, the actions by name, from its observations and masks by name."""
        envs = range(len(obs)) if ids is None else ids
        calls: dict[int, list[tuple[int, Any]]] = {}
        for row, env in enumerate(envs):
            waiting = self.agents.keys() & self.waiting(env) if self.waiting else ()
            self._update_present(env, {*obs[row], *waiting})
            self._steps[env] += 1
            for name in obs[row]:
                calls.setdefault(id(self.agents[name]), []).append((row, name))
        actions = np.array([dict.fromkeys(seen) for seen in obs], object)
        self.calls = list(calls.values())
        for members in self.calls:
            agent = self.agents[members[0][1]]
            try:
                chosen = agent.act_batch(
                    [obs[row][name] for row, name in members],
                    [(envs[row], name) for row, name in members],
                    _stack([masks[row][name] for row, name in members]) if follows_masks(agent) else None,
                )
            except DecisionError as error:
                env, name = error.ids[0]  # type: ignore[misc]
                raise DecisionError("the team", [env], f"agent {name!r}: {error.cause}") from error
            for index, (row, name) in enumerate(members):
                actions[row][name] = take(chosen, index)
        return actions

    def _update_present(self, env: Hashable, present: set[Any]) -> None:
        before, self._present[env] = self._present.get(env, set()), present
        for name in before - present:
            self.agents[name].reset([(env, name)])
        for name in present - before:
            if name not in self.agents:
                raise DecisionError(
                    "the team", [env], f"agent {name!r} is not one of the env's possible_agents"
                )
            entropy = [self._seeds[env], self._steps[env], zlib.crc32(ascii(name).encode())]
            seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
            self.agents[name].reset([(env, name)], [seed])


Player: TypeAlias = Member | Team


def follows_masks(player: Player) -> bool:
    """Whether an env's action masks go to it. A policy that was trained without them plays without them."""
    if isinstance(player, Team):
        return True
    if isinstance(player, BaselinePlayer):
        return player.takes_mask
    facts = player.policy.facts
    return player.takes_mask and bool(player.contract.mask.use or not (facts and facts.unmasked))


def _stack(masks: list[Any]) -> Any:
    given = next((mask for mask in masks if mask is not None), None)
    if given is None:
        return None
    return np.array([np.ones_like(given) if mask is None else mask for mask in masks])
