"""Databases and result files, read into a leaderboard for each env."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from policyrunner.evaluation.report.replay import replay_command
from policyrunner.evaluation.result import Result
from policyrunner.evaluation.statistics import Interval
from policyrunner.evaluation.statistics.intervals import Floats
from policyrunner.evaluation.sweeps.standings import Winner, score, winners
from policyrunner.evaluation.sweeps.store import Entry, Store, is_database
from policyrunner.policies.files import read_bytes


@dataclass(frozen=True, eq=False)
class Row:
    """What the page shows of one entry. Of its episodes, only the returns are kept."""

    entry: Entry
    returns: Floats
    mean: float
    interval: Interval | None
    iqm: float
    tail_mean: float
    success_rate: float | None
    length: float
    worst_seed: int
    command: str | None

    @property
    def episodes(self) -> int:
        return self.returns.size


@dataclass(eq=False)
class Board:
    """The rows that can be compared, because they played one env with the same settings. Best first."""

    name: str
    rows: list[Row] = field(default_factory=list)
    winners: list[Winner] = field(default_factory=list)

    @property
    def notes(self) -> Counter[str]:
        """Each note, with the number of rows that it is about."""
        return Counter(note for row in self.rows for note in row.entry.notes)


def read_boards(paths: Sequence[Path]) -> tuple[list[Board], list[Entry]]:
    """The boards, and the entries that failed or are unfinished."""
    boards: dict[tuple[str, str], Board] = {}
    problems = []

    def board_of(entry: Entry) -> Board:
        settings = [entry.provenance.get(key) for key in ("env_settings", "max_steps")]
        key = entry.env, json.dumps(settings, sort_keys=True)
        if key not in boards:
            namesakes = sum(name == entry.env for name, _ in boards)
            boards[key] = Board(f"{entry.env} (settings {namesakes + 1})" if namesakes else entry.env)
        return boards[key]

    seen = set()
    for path in dict.fromkeys(paths):
        for found in _read_database(path) if is_database(path) else _read_result(path):
            if isinstance(found, Winner):
                if found not in (known := board_of(found.selection.entry).winners):
                    known.append(found)
            elif isinstance(found, Entry):
                problems.append(found)
            elif (identity := _identity(found.entry)) not in seen:  # two plans may ask for the same
                seen.add(identity)
                board_of(found.entry).rows.append(found)
    for board in boards.values():
        board.rows.sort(key=lambda row: -row.mean)
    return list(boards.values()), problems


def _identity(entry: Entry) -> tuple[object, ...]:
    return entry.label, entry.env, entry.method, entry.fingerprint, entry.seeds


def _read_database(path: Path) -> Iterator[Row | Entry | Winner]:
    with Store(path) as store:
        entries = store.entries()
        for plan in dict.fromkeys(entry.plan for entry in entries):
            scores = [score(store, entry, entry.seeds) for entry in entries if entry.plan == plan]
            for found in scores:
                entry = found.entry
                if found.complete:  # short episodes finish first, so a part of them is no fair sample
                    yield _row(entry, store.brief_result(entry))
                elif not entry.failure:
                    entry.failure = (
                        f"unfinished, with {found.played:,} of {entry.episodes:,} episodes; "
                        "run the sweep again to resume"
                    )
                if entry.failure:
                    yield entry
            yield from winners(store, scores)


def _read_result(path: Path) -> Iterator[Row | Entry]:
    if not os.path.isfile(path):
        read_bytes(path, "database or result")  # which says why not
    result = Result.load(path)
    model = str(result.provenance.get("model", "unknown model"))
    entry = Entry(
        plan="",
        model=model,
        env=str(result.provenance.get("env", "unknown env")),
        options=path.name,
        method=path.stem,
        seed=0,
        episodes=len(result),
        fingerprint=str(path.absolute()),
        notes=result.notes,
        provenance=result.provenance,
    )
    if len(result) and np.isfinite(result.returns).all():
        yield _row(entry, result)
    else:
        entry.failure = "some returns are not finite" if len(result) else "the result has no episodes"
        yield entry


def _row(entry: Entry, result: Result) -> Row:
    return Row(
        entry,
        result.returns,
        result.mean,
        result.interval(),
        result.estimate("iqm"),
        result.estimate("tail_mean"),
        result.success_rate,
        float(result.lengths.mean()),
        int(result.seeds[result.returns.argmin()]),
        replay_command(result.provenance),
    )
