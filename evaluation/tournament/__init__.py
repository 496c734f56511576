"""Who wins? Every pair of players meets on shared seeds, from both seats. `table` reads the results."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from policyrunner.agents.contract.settings import ContractLike
from policyrunner.envs.options import RunOptions, Wrapper
from policyrunner.envs.players import Policies, team_for
from policyrunner.envs.source import EnvLike, EnvSource
from policyrunner.envs.team import Team
from policyrunner.evaluation.running import Job
from policyrunner.evaluation.studies.cases import Case, play_cases, study_name
from policyrunner.evaluation.studies.entrants import Side, listed, names_of, read_each, sides_of
from policyrunner.evaluation.studies.roles import Seated
from policyrunner.evaluation.tournament.table import Tournament
from policyrunner.policies.errors import naming
from policyrunner.policies.support.files import PathLike
from policyrunner.tensors.errors import UsageError


def tournament(
    players: Mapping[str, Policies] | Iterable[Policies],
    env: EnvLike,
    episodes: int = 100,
    *,
    side: Side | None = None,
    seed: int = 0,
    backend: Any = None,
    normalize: Any = None,
    contract: ContractLike = None,
    deterministic: bool | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Iterable[Wrapper] | None = (),
    lanes: int | None = None,
    max_steps: int | None = None,
    reuse_envs: bool = False,
    info_keys: Sequence[str] = (),
    workers: int | None = 1,
    ray: str | None = None,
    timeout: float | None = None,
    progress: bool = True,
    database: PathLike | None = None,
) -> Tournament:
    """Play every pair in a PettingZoo game, on `episodes` seeds from each seat, and rate the players.

    >>> players = {"new": "new.onnx", "old": "old.onnx", "chance": "random"}
    >>> tournament(players, "pettingzoo:classic/connect_four_v3").ranking  # doctest: +SKIP

    The side that earns more wins a game. The other options are those of `compare`.

    Args:
        players: Policies by name, or a list of them. A player may be a map from agents to models.
        side: In a game of more than two agents, those of one side, such as "red_*". The rest are the other.
    """
    options = RunOptions.among(locals())
    policies = list(players.values()) if isinstance(players, Mapping) else listed(players)
    if len(policies) < 2:
        raise UsageError("a tournament needs two players or more; one of them may be 'random'")
    if isinstance(players, Mapping) and not all(isinstance(name, str) and name for name in players):
        raise UsageError(f"the players are called {list(players)}; give each some text as its name")
    source = EnvSource(env, options)
    ours, theirs = sides_of(source, side)
    teams, labels = [], players if isinstance(players, Mapping) else range(1, len(policies) + 1)
    for label, (policy, own) in zip(labels, read_each(policies, options), strict=True):
        with naming(f"player {label!r}"):
            teams.append(team_for(policy, source.agent_spaces or {}, **own.for_agent))
    named = dict(zip(players if isinstance(players, Mapping) else names_of(teams), teams, strict=True))
    sides = list(map(str, ours)), list(map(str, theirs))
    cases = []
    for pair in itertools.combinations(named, 2):
        for first, second in (pair, pair[::-1]):
            seated = named[second].agents | {name: named[first].agents[name] for name in ours}
            job = Job.of(Team(seated), source, options, sides[0])
            study, role = study_name("tournament", job, sides), Seated((first, second), sides)
            cases.append(Case.of(job, study, f"{first!r} against {second!r}", role))
    return Tournament.of(play_cases(cases, options, database))
