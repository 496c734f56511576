"""A race: a sweep in rounds, after each of which the entries that are shown not to be the best leave.

A round is played to its end, and judged on the plan's first seeds alone. So neither the order in which
episodes finish, nor those that an earlier sweep has stored, can change the outcome.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from policyrunner.evaluation.statistics.race import looks, survivors
from policyrunner.evaluation.studies.roles import Dropped
from policyrunner.evaluation.studies.store import Entry, Store

Play: TypeAlias = Callable[[list[tuple[Entry, range]]], object]


def race(store: Store, entries: Sequence[Entry], play: Play) -> None:
    """Play the race in every env. An entry that leaves is marked, and keeps the episodes that it played.

    One that fails cannot win, and so may not beat others. The stored rounds are then judged anew without it.
    """
    asked = [entry.episodes for entry in entries]
    while sound := [entry for entry in entries if not entry.failure]:
        _play_rounds(store, sound, play)
        play([(entry, entry.seeds) for entry in sound])
        if not any(entry.failure for entry in sound):
            return
        for entry, episodes in zip(entries, asked, strict=True):
            if entry.role:
                entry.episodes, entry.role = episodes, None
                store.update(entry)


def _play_rounds(store: Store, entries: Sequence[Entry], play: Play) -> None:
    by_env: dict[str, list[Entry]] = {}
    for entry in entries:
        by_env.setdefault(entry.env, []).append(entry)
    for count in looks(max(entry.episodes for entry in entries)):
        fields = [[each for each in field if _is_racing(each, count)] for field in by_env.values()]
        fields = [field for field in fields if len(field) > 1]
        play([(entry, entry.seeds[:count]) for entry in itertools.chain(*fields)])
        for field in fields:
            _judge(store, [entry for entry in field if not entry.failure], count)


def _is_racing(entry: Entry, count: int) -> bool:
    return not entry.failure and count < entry.episodes


def _judge(store: Store, field: list[Entry], count: int) -> None:
    if not field:
        return
    returns = np.array([store.returns(entry.fingerprint, entry.seeds[:count]) for entry in field])
    low, high = field[0].score_range or (0, 0)
    for row in np.setdiff1d(np.arange(len(field)), survivors(returns, high - low)):
        field[row].episodes, field[row].role = count, Dropped()
        store.update(field[row])
