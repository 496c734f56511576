"""The several policies of a study: reading them, naming them, and the sides of a game that they take."""

import fnmatch
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from policyrunner.envs.options import RunOptions
from policyrunner.envs.players import Spaces, describe, load_each
from policyrunner.envs.source import EnvSource
from policyrunner.envs.team import Player
from policyrunner.tensors.errors import UsageError, did_you_mean

Side: TypeAlias = str | Sequence[str]  # agents' names, or patterns such as "red_*"


def listed(policies: Any) -> list[Any]:
    """One policy or several, as a list."""
    # A torch Sequential can be iterated too, but is called.
    is_one = isinstance(policies, str | bytes | bytearray | memoryview | Mapping) or callable(policies)
    return list(policies) if isinstance(policies, Iterable) and not is_one else [policies]


def read_each(policies: Sequence[Any], options: RunOptions) -> list[tuple[Any, RunOptions]]:
    """Each policy loaded, with its share of the contract. `normalize` may list a file, or None, for each."""
    read = load_each(policies, options.backend, options.contract)
    return [
        (policy, replace(options, normalize=statistics, contract=settings))
        for (policy, settings), statistics in zip(read, _for_each(options.normalize, len(read)), strict=True)
    ]


def _for_each(normalize: Any, count: int) -> list[Any]:
    files = isinstance(normalize, list | tuple) and all(
        isinstance(file, str | os.PathLike | None) for file in normalize
    )
    if not files:
        return [normalize] * count
    if len(normalize) not in (1, count):
        raise UsageError(f"{len(normalize)} statistics files for {count} policies; give one, or one for each")
    return list(normalize) * (count // len(normalize))


def names_of(players: Iterable[Player]) -> list[str]:
    """The policies' names, numbered if they do not tell them apart."""
    names = [describe(player)["model"] for player in players]
    if len(set(names)) == len(names):
        return names
    return [f"{name} #{number}" for number, name in enumerate(names, 1)]


def sides_of(source: EnvSource, side: Side | None) -> tuple[dict[Any, Spaces], dict[Any, Spaces]]:
    """The agents of a side and all the others, with their spaces. Of two agents, the first is a side."""
    if len(spaces := source.agent_spaces or {}) < 2:
        raise UsageError(f"{source.name} has one agent, so it has no sides; give a PettingZoo game")
    names = list(map(str, spaces))
    if side is None and len(names) > 2:
        raise UsageError(
            f"{source.name} has {len(names)} agents ({', '.join(names[:6])}{', ...' * (len(names) > 6)}); "
            f"name one side, with * for any text, as in --side {names[0]} (side= in Python)"
        )
    chosen: set[str] = set()
    for pattern in map(str, listed(names[0] if side is None else side)):
        if not (found := {pattern} & {*names} or {n for n in names if fnmatch.fnmatchcase(n, pattern)}):
            raise UsageError(f"side: no agent is called {pattern!r}; {did_you_mean(pattern, names)}")
        chosen |= found
    if len(chosen) in (0, len(names)):
        raise UsageError(
            f"side: name some of the agents ({', '.join(names)}), and leave some for the other side"
        )
    ours = {name: fit for name, fit in spaces.items() if str(name) in chosen}
    return ours, {name: fit for name, fit in spaces.items() if name not in ours}
