"""Policies for the agents of a PettingZoo env, with one batched call for each policy and step."""

import copy
import fnmatch
import os
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Space

from policyrunner.agents.agent import Agent
from policyrunner.agents.errors import DecisionError
from policyrunner.envs.batches import Batch, take
from policyrunner.tensors.errors import UsageError, did_you_mean

Spaces: TypeAlias = tuple[Space[Any], Space[Any]]


class Team:
    """Acts for all the agents of many envs. To the loop it is one agent, whose rows are dicts by name.

    Memory and noise belong to a name in one env. They start afresh when it appears, and go when it leaves.
    """

    takes_mask = True
    clipped = None

    def __init__(self, agents: Mapping[Any, Agent]) -> None:
        self.agents = dict(agents)  # by name; names that share an agent are batched together
        self._seeds: dict[Hashable, int] = {}
        self._present: dict[Hashable, set[Any]] = {}
        self._steps: dict[Hashable, int] = {}

    @classmethod
    def assemble(
        cls, policies: Any, spaces: Mapping[Any, Spaces], make_agent: Callable[[Any, Spaces], Agent]
    ) -> "Team":
        """A team from one policy for all, or a map of names, or patterns like `red_*`, to policies."""
        made: list[tuple[Hashable, Spaces, Agent]] = []
        agents = {}
        for name, policy in assign(policies, list(spaces)).items():
            key = os.fspath(policy) if isinstance(policy, str | os.PathLike) else id(policy)
            agent = next((agent for *recipe, agent in made if recipe == [key, spaces[name]]), None)
            if agent is None:
                made.append((key, spaces[name], agent := make_agent(policy, spaces[name])))
            agents[name] = agent
        return cls(agents)

    def __copy__(self) -> "Team":
        twins = {id(agent): agent for agent in self.agents.values()}
        twins = {key: copy.copy(agent) for key, agent in twins.items()}
        return Team({name: twins[id(agent)] for name, agent in self.agents.items()})

    def reset(self, ids: Sequence[Hashable], seeds: Sequence[int]) -> None:
        """Begin an episode in each of these envs."""
        for env, seed in zip(ids, seeds, strict=True):
            self._take_attendance(env, set())
            self._seeds[env], self._steps[env] = seed, 0

    def act_batch(self, obs: Batch, ids: Sequence[Hashable] | None, masks: Batch) -> Batch:
        """For each env, the actions by name, from its observations and masks by name."""
        envs = range(len(obs)) if ids is None else ids
        calls: dict[int, list[tuple[int, Any]]] = {}
        for row, env in enumerate(envs):
            self._take_attendance(env, set(obs[row]))
            self._steps[env] += 1
            for name in obs[row]:
                calls.setdefault(id(self.agents[name]), []).append((row, name))
        actions = np.array([dict.fromkeys(seen) for seen in obs], object)
        for members in calls.values():
            agent = self.agents[members[0][1]]
            try:
                chosen = agent.act_batch(
                    [obs[row][name] for row, name in members],
                    [(envs[row], name) for row, name in members],
                    _stack([masks[row][name] for row, name in members]) if agent.takes_mask else None,
                )
            except DecisionError as error:
                env, name = error.ids[0]  # type: ignore[misc]
                raise DecisionError("the team", [env], f"agent {name!r}: {error.cause}") from error
            for index, (row, name) in enumerate(members):
                actions[row][name] = take(chosen, index)
        return actions

    def _take_attendance(self, env: Hashable, present: set[Any]) -> None:
        before, self._present[env] = self._present.get(env, set()), present
        for name in before - present:
            self.agents[name].reset([(env, name)])
        for name in present - before:
            if name not in self.agents:
                raise DecisionError(
                    "the team", [env], f"agent {name!r} is not one of the env's possible_agents"
                )
            entropy = [self._seeds[env], self._steps[env], zlib.crc32(ascii(name).encode())]
            self.agents[name].reset(
                [(env, name)], [int(np.random.SeedSequence(entropy).generate_state(1)[0])]
            )


Player: TypeAlias = Agent | Team


def assign(policies: Any, names: list[Any]) -> dict[Any, Any]:
    """The policy of each name. An exact name comes before patterns, and an earlier pattern before a later."""
    if not isinstance(policies, Mapping):
        return dict.fromkeys(names, policies)
    by_text = {str(key): policy for key, policy in policies.items()}
    texts = [str(name) for name in names]
    for key in by_text:
        if key not in texts and not any(fnmatch.fnmatchcase(text, key) for text in texts):
            raise UsageError(f"no agent that needs a policy is called {key!r}; {did_you_mean(key, texts)}")
    assigned = {}
    for name, text in zip(names, texts, strict=True):
        keys = [text] if text in by_text else [key for key in by_text if fnmatch.fnmatchcase(text, key)]
        if not keys:
            raise UsageError(
                f"agent {name!r} has no policy; add its name, or a pattern such as '*', to the map"
            )
        assigned[name] = by_text[keys[0]]
    return assigned


def _stack(masks: list[Any]) -> Any:
    given = next((mask for mask in masks if mask is not None), None)
    return (
        None if given is None else np.array([np.ones_like(given) if mask is None else mask for mask in masks])
    )
