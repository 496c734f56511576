"""From what the user gives as a policy to what plays: an agent, a baseline, or a team of them."""

import fnmatch
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from policyrunner.agents.acting.config import policies_for
from policyrunner.agents.agent import Agent
from policyrunner.agents.contract.settings import ContractLike
from policyrunner.agents.errors import MismatchError
from policyrunner.agents.normalization.files import statistics_for
from policyrunner.agents.spaces import Space, leaves
from policyrunner.envs.baselines import Baseline, as_baseline
from policyrunner.envs.baselines.base import BaselinePlayer
from policyrunner.envs.baselines.function import FunctionPlayer
from policyrunner.envs.baselines.stateless import is_stateless
from policyrunner.envs.options import AGENT_OPTIONS
from policyrunner.envs.source import EnvSource
from policyrunner.envs.team import Member, Player, Team
from policyrunner.policies.backends.registry import BackendLike
from policyrunner.policies.policy import ModelLike
from policyrunner.tensors.errors import UsageError, did_you_mean

Spaces: TypeAlias = tuple[Space, Space]

# Text may also be "random" or `module:function`.
PolicyLike: TypeAlias = ModelLike | Agent | Baseline | Callable[..., Any]

# For a PettingZoo env, a map gives the policy of each agent, by its name or a pattern such as "red_*".
Policies: TypeAlias = PolicyLike | Mapping[Any, PolicyLike]


def _assign(policies: Any, names: list[Any]) -> dict[Any, Any]:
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


def parse_policies(model: str, pairs: Iterable[str]) -> dict[str, str]:
    """The policies of a command line: `NAME=MODEL` for some agents, and `model` for all the others."""
    named: dict[str, str] = {}
    for pair in pairs:
        name, _, path = pair.partition("=")
        if not name or not path or name == "*":
            raise UsageError(f"agent {pair!r}: expected NAME=MODEL, such as player_1=opponent.onnx")
        named[name] = path
    return {**named, "*": model}


def player_for(policy: Policies, source: EnvSource, **options: Any) -> Player:
    """What plays in a source's envs. `options` are those of `Agent`, and None stands for the default."""
    if source.agent_spaces is not None:
        return team_for(policy, source.agent_spaces, **options)
    if isinstance(policy, Mapping):
        raise UsageError(f"{source.name} has one agent; give one policy, not a map from agents to policies")
    player = agent_for(policy, (source.observation_space, source.action_space), source, **options)
    if isinstance(player, FunctionPlayer):
        player.counts_clips = True
    return player


def describe(player: Player) -> dict[str, Any]:
    """All about a player that decides its actions, as plain data. A team's has an entry for each agent."""
    if isinstance(player, Team):
        agents = {str(name): describe(agent) for name, agent in player.agents.items()}
        together = {key: dict.fromkeys(each[key] for each in agents.values()) for key in ("model", "backend")}
        prints = {name: each["fingerprint"] for name, each in agents.items()}
        fingerprint = hashlib.sha256(json.dumps(prints, sort_keys=True).encode()).hexdigest()
        return {
            **{key: ", ".join(filter(None, values)) or None for key, values in together.items()},
            "fingerprint": fingerprint if all(prints.values()) else None,
            "deterministic": all(each["deterministic"] for each in agents.values()),
            "agents": agents,
        }
    if isinstance(player, BaselinePlayer):
        return player.describe()
    statistics, facts = player.normalization.path if player.normalization else None, player.policy.facts
    declared = player.normalization and facts and statistics_for(player.policy, None)
    is_own = declared and player.normalization and declared.sha256 == player.normalization.sha256
    address = player.policy.source.address
    return {
        "model": player.policy.name,
        "model_path": player.policy.path and str(player.policy.path.absolute()),
        "model_sha256": player.policy.sha256,
        **({"model_path": str(address), "model_revision": address.revision} if address else {}),
        "fingerprint": player.fingerprint,
        "contract": player.contract.to_dict(),
        "normalized": player.normalization is not None,
        "normalize_path": statistics and str(statistics.absolute()),
        **({"trainer": facts.trainer, "normalize_declared": bool(is_own)} if facts else {}),
        "deterministic": player.deterministic,
        "backend": player.backend,
    }


def members_of(player: Player) -> list[Member]:
    """The members of a team, each once, or the one that plays alone."""
    return list(dict.fromkeys(player.agents.values())) if isinstance(player, Team) else [player]


def may_keep_state(player: Player) -> bool:
    """Whether a function plays that might carry something from one episode into another beside it."""
    functions = (each.function for each in members_of(player) if isinstance(each, FunctionPlayer))
    return not all(map(is_stateless, functions))


def agents_of(player: Player) -> list[Agent]:
    """Those members that drive a model."""
    return [member for member in members_of(player) if isinstance(member, Agent)]


def files_of(player: Player) -> list[Path]:
    """The model files that a player was read from, which no output may replace."""
    return [file for agent in agents_of(player) for file in agent.policy.files]


def load_each(
    policies: Sequence[Any], backend: BackendLike | None, contract: ContractLike
) -> list[tuple[Any, ContractLike]]:
    """Each model as a `Policy` or `Baseline`, with its share of the contract. None is read twice."""
    keys = [os.fspath(each) if isinstance(each, str | os.PathLike) else id(each) for each in policies]
    given = {key: as_baseline(each) or each for key, each in zip(keys, policies, strict=True)}
    models = {key: each for key, each in given.items() if not isinstance(each, Agent | Baseline | Mapping)}
    found = dict(zip(models, policies_for(models.values(), backend, contract), strict=True))
    return [found.get(key, (given[key], contract)) for key in keys]


def team_for(policies: Policies, spaces: Mapping[Any, Spaces], **options: Any) -> Team:
    """A team for agents with these spaces, from one policy or a map from names or patterns to policies."""
    made: list[tuple[Any, Spaces, Member]] = []
    agents, assigned = {}, _assign(policies, list(spaces))
    read = load_each(list(assigned.values()), options.get("backend"), options.get("contract"))
    for name, (policy, contract) in zip(assigned, read, strict=True):
        agent = next((agent for of, fit, agent in made if of is policy and fit == spaces[name]), None)
        if agent is None:
            agent = agent_for(policy, spaces[name], **options | {"contract": contract})
            made.append((policy, spaces[name], agent))
        agents[name] = agent
    return Team(agents)


def agent_for(policy: Any, spaces: Spaces, source: EnvSource | None = None, /, **options: Any) -> Member:
    """A policy fitted to two spaces, and to the joints that a source names; or a ready agent as it is."""
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() - AGENT_OPTIONS:
        raise UsageError(f"there is no option {name!r}; {did_you_mean(name, AGENT_OPTIONS)}")
    if baseline := as_baseline(policy):
        return baseline.player(*spaces, given.get("contract"))
    if not isinstance(policy, Agent):
        return Agent(policy, source, observation_space=spaces[0], action_space=spaces[1], **given)
    if given.get("deterministic") == policy.deterministic:
        del given["deterministic"]
    if given:
        raise UsageError(f"a ready Agent has settled {' and '.join(given)}; pass that to Agent(...) instead")
    _check_fit(policy, *spaces)
    return policy


def _check_fit(agent: Agent, observations: Space, actions: Space) -> None:
    problems = []
    # The bounds of an observation change no decision, but those of an action do.
    if _shapes(agent.observation_space) != _shapes(observations):
        problems.append(f"the agent observes {agent.observation_space}, the env {observations}")
    if agent.action_space != actions:
        problems.append(f"the agent acts in {agent.action_space}, the env in {actions}")
    if problems:
        raise MismatchError(
            agent.policy.name, (f"{text}; build it with Agent(model, env)" for text in problems)
        )


def _shapes(space: Space) -> dict[str, object]:
    return {key: leaf.shape for key, leaf in leaves(space).items()}
