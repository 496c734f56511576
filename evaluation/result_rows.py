"""Gathering episodes into the columns of a `Result`, at a few dozen bytes each."""

from array import array
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from policyrunner.evaluation.result_files import ENDINGS

if TYPE_CHECKING:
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

    def add(self, episode: "Episode") -> None:
        """Keep an episode's row."""
        self.note = self.note or episode.note
        self._returns.append(episode.total_reward)
        self._lengths.append(episode.length)
        self._endings.append(ENDINGS[episode.ending])
        self._successes.append(episode.success)
        _append(self._info, episode.info, len(self._seeds))
        _append(self._agent_returns, episode.agent_returns or {}, len(self._seeds))
        if episode.clipped is not None:
            self._dimensions = len(episode.clipped)
            self._clipped.extend(episode.clipped)
        self._seeds.append(episode.seed)  # last, because this makes the row count

    def columns(self) -> dict[str, Any]:
        """The fields of a `Result`, in the order of the seeds."""
        order = np.argsort(self._seeds, kind="stable")

        def take(column: list[Any]) -> list[Any]:
            return [column[row] for row in order]

        clipped = np.reshape(self._clipped, (-1, self._dimensions))[order] if self._clipped else None
        return {
            "seeds": np.asarray(self._seeds)[order],
            "returns": np.asarray(self._returns)[order],
            "lengths": np.asarray(self._lengths)[order],
            "endings": take(self._endings),
            "successes": take(self._successes),
            "info": {key: take(self._info[key]) for key in sorted(self._info)},
            "agent_returns": {key: take(self._agent_returns[key]) for key in sorted(self._agent_returns)},
            "clipped": clipped,
        }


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
