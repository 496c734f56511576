"""The outcome of an evaluation: a row for each episode, and where the rows came from."""

import json
import sys
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from policyrunner.envs.episodes import Episode, plain
from policyrunner.evaluation import result_files, statistics
from policyrunner.evaluation.pages import Shown
from policyrunner.evaluation.statistics.episodes import TAIL
from policyrunner.evaluation.statistics.intervals import Floats, Interval, figure, mean
from policyrunner.policies.support.files import PathLike, read_text, write_file
from policyrunner.tensors.errors import UsageError

ONE_GAME = (
    "got the same returns and length on every seed; if nothing is random, that is one game played over and "
    "over, which --stochastic (deterministic=False) would vary"
)


@dataclass(frozen=True, eq=False, repr=False)
class Result(Shown):
    """Episodes in the order of their seeds, as columns of equal length.

    >>> result = pr.evaluate("cartpole.onnx", "CartPole-v1")  # doctest: +SKIP
    >>> low, high = result.interval()  # doctest: +SKIP
    >>> result.save("cartpole.json")  # doctest: +SKIP
    """

    seeds: NDArray[np.int64]
    returns: Floats
    lengths: NDArray[np.int64]
    endings: list[str]  # "terminated", "truncated", or "capped" by `max_steps`
    successes: list[bool | None]  # None where the env did not say
    info: dict[str, list[Any]] = field(default_factory=dict)  # the chosen keys, at the last step
    agent_returns: dict[str, list[float | None]] = field(default_factory=dict)  # of a multi-agent env
    clipped: NDArray[np.int64] | None = None  # clipped steps, as episodes by action dimensions
    provenance: dict[str, Any] = field(default_factory=dict)  # model, contract, backend, env, versions
    notes: list[str] = field(default_factory=list)  # what a reader of the figures should know
    seconds: float | None = None  # how long the episodes took to play

    @classmethod
    def from_episodes(
        cls,
        episodes: Iterable[Episode],
        provenance: Mapping[str, Any] | None = None,
        notes: Iterable[str] = (),
    ) -> "Result":
        """Gather episodes, given in any order. They are read one by one and not kept."""
        builder = ResultBuilder()
        for episode in episodes:
            builder.add(episode)
        return builder.build(provenance or {}, notes)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read what `save` wrote, or what `policyrunner eval --json` printed."""
        columns, about = result_files.parse(read_text(path, "result"), str(path))
        return cls(**_by_seed(columns), **about)  # a spreadsheet may have sorted the rows

    def save(self, path: PathLike) -> None:
        """Write a `.json` or a `.csv` file. Either loads back whole."""
        file = result_files.check_destination(path)
        if not np.isfinite(self.returns).all():
            raise UsageError(f"{file}: some returns are not finite, so the result could not be loaded again")
        if file.suffix.lower() == ".csv":
            result_files.write_table(file, self.columns(), self._header() | {"episodes": len(self)})
        else:
            write_file(file, json.dumps(self.to_dict()) + "\n")

    def __len__(self) -> int:
        return len(self.seeds)

    def __eq__(self, other: object) -> bool:
        """The same rows and provenance, however long they took."""
        if not isinstance(other, Result):
            return NotImplemented
        ours, theirs = (self.provenance, self.columns()), (other.provenance, other.columns())
        return ours == theirs or repr(ours) == repr(theirs)  # an info's NaN equals nothing, but reads alike

    @property
    def mean(self) -> float:
        """The mean return."""
        return mean(self.returns) if len(self) else float("nan")

    @property
    def backend(self) -> str | None:
        """Who ran the policy; None for a baseline."""
        return self.provenance.get("backend")

    @property
    def success_rate(self) -> float | None:
        """The share of episodes that succeeded, or None if the env never said."""
        return self.successes.count(True) / len(self) if self._tells_success else None

    @property
    def clipped_share(self) -> Floats | None:
        """For each action dimension, the share of steps on which it was clipped to the space."""
        return None if self.clipped is None else self.clipped.sum(0) / max(int(self.lengths.sum()), 1)

    @property
    def steps_per_second(self) -> float | None:
        """The speed of the whole evaluation, envs included."""
        return int(self.lengths.sum()) / self.seconds if self.seconds else None

    def estimate(self, statistic: str = "mean", *, tail: float = TAIL) -> float:
        """The "mean", "median", "iqm", "tail_mean" (of the worst share `tail`) or "success_rate"."""
        return statistics.estimate(self._values(statistic), statistic, tail=tail)

    def interval(
        self, statistic: str = "mean", *, confidence: float = 0.95, tail: float = TAIL
    ) -> Interval | None:
        """`(low, high)` for a statistic that `estimate` knows, over episodes. One episode gives None."""
        return statistics.interval(self._values(statistic), statistic, confidence=confidence, tail=tail)

    def columns(self) -> dict[str, list[Any]]:
        """The rows as one flat table, by column."""
        clipped = [] if self.clipped is None else self.clipped.T.tolist()
        return {
            "seed": self.seeds.tolist(),
            "return": self.returns.tolist(),
            "length": self.lengths.tolist(),
            "ending": self.endings,
            "success": self.successes,
            **{f"info.{key}": column for key, column in self.info.items()},
            **{f"return.{agent}": column for agent, column in self.agent_returns.items()},
            **{f"clipped.{dimension}": column for dimension, column in enumerate(clipped)},
        }

    def to_pandas(self) -> Any:
        """`columns` as a DataFrame, with the provenance in its `attrs`."""
        try:
            import pandas
        except ImportError:
            raise UsageError("pandas is not installed; pip install pandas, or use columns()") from None
        frame = pandas.DataFrame(self.columns())
        frame.attrs["provenance"] = self.provenance
        return frame

    def to_dict(self) -> dict[str, Any]:
        """The summary, the rows and the provenance as plain data: what a `.json` file holds."""
        found, share = self._mean_interval(), self.clipped_share
        return {
            **self._header(),
            "backend": self.backend,
            "episodes": len(self),
            "mean": self.mean,
            "interval": found and found.to_dict(),
            "success_rate": self.success_rate,
            "clipped_share": None if share is None else share.tolist(),
            "steps_per_second": self.steps_per_second,
            "seeds": self.seeds.tolist(),
            "returns": self.returns.tolist(),
            "lengths": self.lengths.tolist(),
            "endings": self.endings,
            "successes": self.successes,
            "info": self.info,
            "agent_returns": self.agent_returns,
            "clipped": None if self.clipped is None else self.clipped.tolist(),
        }

    def __repr__(self) -> str:
        return f"<Result of {len(self):,} episodes, mean return {figure(self.mean)}>"

    def __str__(self) -> str:
        lines = [*self._summary(), *(("note", note) for note in self.notes)]
        return "\n".join(f"{label:<9}{text}" for label, text in lines)

    def _page(self) -> tuple[str, str, dict[str, Any]]:
        return "result", f"Mean return {figure(self.mean)}", {"lines": list(self._summary())}

    def _header(self) -> dict[str, Any]:
        """All of a file that is no row."""
        about = {name: getattr(self, name) for name in result_files.ABOUT}
        return {"format": result_files.FORMAT, "version": result_files.VERSION, **about}

    @property
    def _tells_success(self) -> bool:
        return self.successes.count(None) < len(self)

    def _values(self, statistic: str) -> Floats:
        if statistic != "success_rate":
            return self.returns
        if not self._tells_success:
            raise UsageError("no episode says whether it succeeded; the env must set info['is_success']")
        return np.array([success is True for success in self.successes], dtype=np.float64)

    def _mean_interval(self) -> Interval | None:
        return self.interval() if len(self) and np.isfinite(self.returns).all() else None

    def _summary(self) -> Iterable[tuple[str, str]]:
        if {"model", "env", "backend"} <= self.provenance.keys():
            where = "{model} in {env}, on {backend}" if self.backend else "{model} in {env}"
            yield "policy", where.format_map(self.provenance)
        if not len(self):
            yield "episodes", "none"
            return
        endings = ", ".join(f"{count:,} {ending}" for ending, count in Counter(self.endings).most_common())
        yield "episodes", f"{len(self):,} (seeds {self.seeds[0]} to {self.seeds[-1]}): {endings}"
        yield "return", f"mean {figure(self.mean)}, interval {self._mean_interval() or 'unknown'}"
        yield "", f"median {figure(float(np.median(self.returns)))}, {_span(self.returns)}"
        yield "length", f"mean {figure(self.lengths.mean())}, {_span(self.lengths)}"
        if self.success_rate is not None:
            bounds = self.interval("success_rate") or "unknown"
            yield "success", f"{figure(self.success_rate)}, interval {bounds}"
        for agent, column in self.agent_returns.items():
            if played := [value for value in column if value is not None]:
                bounds = statistics.interval(played) or "unknown"
                yield "agent", f"{agent}: mean {figure(float(np.mean(played)))}, interval {bounds}"
        for key, values in self.info.items():
            if all(isinstance(value, float) and np.isfinite(value) for value in values):
                yield "info", f"{key}: mean {figure(float(np.mean(values)))}, {_span(np.array(values))}"
        if (share := self.clipped_share) is not None and share.any():
            yield "clipped", " ".join(f"{part:.0%}" for part in share) + " of steps, by action dimension"
        if speed := self.steps_per_second:
            yield "speed", f"{speed:,.0f} steps per second ({self.seconds:.2f} s)"


def is_constant_sum(results: Sequence[Result]) -> bool:
    """Whether several agents' returns were summed, and the sums differ by no more than rounding."""
    if len(results[0].agent_returns) < 2 or "side" in results[0].provenance:
        return False
    parts = [
        abs(part or 0) for result in results for column in result.agent_returns.values() for part in column
    ]
    return bool(np.ptp(np.concatenate([result.returns for result in results])) <= 1e-6 * max(parts))


def is_one_game(result: Result) -> bool:
    """Whether its episodes may all be the same one, as between deterministic players of a board game."""
    return len(result) > 1 and not np.ptp(result.returns) and not np.ptp(result.lengths)


def _span(values: NDArray[Any]) -> str:
    return f"from {figure(values.min())} to {figure(values.max())}"


class ResultBuilder:
    """Gathers episodes in any order, at a few dozen bytes each.

    Ctrl-C in the middle of `add` leaves the earlier rows whole.
    """

    def __init__(self) -> None:
        self._note: str | None = None  # one example of an episode that did not repeat is enough
        self._changes: set[str] = set()
        self._seeds, self._returns, self._lengths = array("q"), array("d"), array("q")
        self._clipped, self._dimensions = array("q"), 0
        self._endings: list[str] = []
        self._successes: list[bool | None] = []
        self._info: dict[str, list[Any]] = {}
        self._agent_returns: dict[str, list[Any]] = {}

    def add(self, episode: Episode) -> None:
        """Keep an episode's row."""
        self._note = self._note or episode.note
        self._changes.update(episode.changes)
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

    def build(
        self, provenance: Mapping[str, Any], notes: Iterable[str], seconds: float | None = None
    ) -> Result:
        """The result of the episodes so far."""
        columns = {
            "seeds": np.asarray(self._seeds),
            "returns": np.asarray(self._returns),
            "lengths": np.asarray(self._lengths),
            "endings": self._endings,
            "successes": self._successes,
            "info": self._info,
            "agent_returns": self._agent_returns,
            "clipped": np.reshape(self._clipped, (-1, self._dimensions)) if self._clipped else None,
        }
        told = [*notes, *sorted(self._changes), *filter(None, [self._note])]
        return Result(**_by_seed(columns), provenance=plain(provenance), notes=told, seconds=seconds)


def _by_seed(columns: dict[str, Any]) -> dict[str, Any]:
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
