"""Gathering episodes into the columns of a `Result`, at a few dozen bytes each."""

import sys
from array import array
from collections.abc import Mapping
from typing import Any

import numpy as np

from policyrunner.envs.episodes import Episode


class Rows:
    """Takes episodes in any order. Ctrl-C in the middle of `add` leaves the earlier rows whole."""

    def __init__(self) -> None:
        self.note: str | None = None  # one example of an episode that did not repeat is enough
        self._seeds, self._returns, self._lengths = array("q"), array("d"), array("q")
        self._clipped, self._dimensions = array("q"), 0
        self._endings: list[str] = []
        self._successes: list[bool | None] = []
        self._info: dict[str, list[Any]] = {}
        self._agent_returns: dict[str, list[Any]] = {}

    def add(self, episode: Episode) -> None:
        """Keep an episode's row."""
        self.note = self.note or episode.note
        self._returns.append(episode.total_reward)
        self._lengths.append(episode.length)
        self._endings.append(sys.intern(episode.ending))  # a worker's are new strings each time
        self._successes.append(episode.success)
        _append(self._info, episode.info, len(self._seeds))
        _append(self._agent_returns, episode.agent_returns or {}, len(self._seeds))
        if episode.clipped is not None:
            self._dimensions = len(episode.clipped)
            self._clipped.extend(episode.clipped)
        self._seeds.append(episode.seed)  # last, because this makes the row count

    def columns(self) -> dict[str, Any]:
        """The fields of a `Result`, in the order of the seeds."""
        return by_seed(
            {
                "seeds": np.asarray(self._seeds),
                "returns": np.asarray(self._returns),
                "lengths": np.asarray(self._lengths),
                "endings": self._endings,
                "successes": self._successes,
                "info": self._info,
                "agent_returns": self._agent_returns,
                "clipped": np.reshape(self._clipped, (-1, self._dimensions)) if self._clipped else None,
            }
        )


def by_seed(columns: dict[str, Any]) -> dict[str, Any]:
    """Copies of a `Result`'s columns, with a row for each seed, in order."""
    order = np.argsort(columns["seeds"], kind="stable")

    def take(column: Any) -> Any:
        if isinstance(column, dict):
            return {key: take(column[key]) for key in sorted(column)}
        if isinstance(column, list):
            return [column[row] for row in order]
        return None if column is None else column[order]

    return {name: take(column) for name, column in columns.items()}


def _append(columns: dict[str, list[Any]], cells: Mapping[Any, Any], row: int) -> None:
    """Add a row to columns that come and go; what a row lacks is None."""
    for key, value in cells.items():
        if str(key) not in columns:
            columns[str(key)] = [None] * row
        columns[str(key)].append(plain(value))
    for column in columns.values():
        if len(column) == row:
            column.append(None)


def plain(value: Any) -> Any:
    """A value as JSON can hold it, so that a saved result equals the one in memory."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if value is None or isinstance(value, str | int | float) else repr(value)
