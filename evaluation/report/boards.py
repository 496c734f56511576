"""Databases and result files, read into a leaderboard for each env."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from policyrunner.evaluation.report.replay import replay_command
from policyrunner.evaluation.result import Result
from policyrunner.evaluation.statistics import Interval
from policyrunner.evaluation.statistics.intervals import Floats
from policyrunner.evaluation.studies.roles import Dropped, is_swept
from policyrunner.evaluation.studies.store import Entry, Store, is_database
from policyrunner.evaluation.sweeps.standings import Winner, score, winners
from policyrunner.policies.support.files import read_bytes
from policyrunner.policies.support.tables import short_names
from policyrunner.tensors.errors import FileError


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
    def dropped(self) -> bool:
        return isinstance(self.entry.role, Dropped)

    @property
    def episodes(self) -> int:
        return self.returns.size


@dataclass(eq=False)
class Board:
    """The rows that can be compared, because they played one env with the same settings. Best first."""

    name: str
    settings: str = ""  # in words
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
        settings = [entry.provenance.get(key) for key in ("env_settings", "max_steps", "side")]
        key = entry.env, json.dumps(settings, sort_keys=True)
        if key not in boards:
            namesakes = sum(name == entry.env for name, _ in boards)
            name = f"{entry.env} (settings {namesakes + 1})" if namesakes else entry.env
            boards[key] = Board(name, _in_words(entry.provenance))
        return boards[key]

    seen = set()
    for path, name in file_names(paths).items():
        for found in _read_database(path, name) if is_database(path) else _read_result(path, name):
            if isinstance(found, Entry):
                problems.append(found)
            elif (identity := _identity(found)) not in seen:  # two plans may ask for the same
                seen.add(identity)
                if isinstance(found, Winner):
                    board_of(found.selection.entry).winners.append(found)
                else:
                    board_of(found.entry).rows.append(found)
    _tell_apart(list(boards.values()))
    for board in boards.values():
        board.rows.sort(key=lambda row: (row.dropped, -row.mean))
    return list(boards.values()), problems


def _in_words(provenance: Mapping[str, Any]) -> str:
    """The settings that set a board apart from others of its env. A file may hold anything there."""
    made = provenance.get("env_settings")
    stated = dict(made) if isinstance(made, dict) else {}
    stated |= {key: provenance.get(key) for key in ("max_steps", "side")}
    return "; ".join(f"{key}: {value}" for key, value in stated.items() if value and key != "name")[:500]


def file_names(paths: Sequence[Path]) -> dict[Path, str]:
    """Each file once, with its short name."""
    files = {Path(os.path.abspath(path)).as_posix(): path for path in paths}
    return {files[file]: name for file, name in short_names(files).items()}


def _identity(found: Row | Winner) -> tuple[object, ...]:
    if isinstance(found, Winner):
        entry, more = found.selection.entry, (found.candidates, found.selection.entry.rescore)
    else:
        entry, more = found.entry, None
    return entry.label, entry.env, entry.method, entry.fingerprint, entry.seeds, more


def _tell_apart(boards: Sequence[Board]) -> None:
    """Where plans use one name for different things, add the plan to it, or their runs would be pooled."""
    rows = [(board, row.entry) for board in boards for row in board.rows]
    labels = Counter((board, entry.label) for board, entry in rows)
    places = Counter((board, entry.method, entry.options, entry.run, entry.step) for board, entry in rows)
    mixed = {method for (_, method, *_), count in places.items() if count > 1}
    for board, entry in rows:
        if labels[board, entry.label] > 1:
            entry.model += f" [{entry.plan}]"
        if entry.method in mixed:
            entry.method += f" [{entry.plan}]"


def _read_database(path: Path, name: str) -> Iterator[Row | Entry | Winner]:
    with Store(path) as store:
        entries = store.entries()
        several = len({entry.plan for entry in entries}) > 1
        for entry in entries:
            entry.plan = f"{name}: {entry.plan}" if several else name
        for plan in dict.fromkeys(entry.plan for entry in entries):
            scores = [score(store, entry, entry.seeds) for entry in entries if entry.plan == plan]
            for found in scores:
                entry = found.entry
                # Short episodes finish first, so a part of them is no fair sample.
                if found.complete and is_swept(entry.role):
                    yield _row(entry, store.brief_result(entry))
                elif not (found.complete or entry.failure):
                    entry.failure = (
                        f"unfinished, with {found.played:,} of {entry.episodes:,} episodes; "
                        f"run {'the sweep' if is_swept(entry.role) else 'it'} again to resume"
                    )
                if entry.failure:
                    yield entry
            yield from winners(store, [found for found in scores if is_swept(found.entry.role)])


def _read_result(path: Path, name: str) -> Iterator[Row | Entry]:
    if not os.path.isfile(path):
        read_bytes(path, "database or result")  # which says why not
    if path.suffix.lower() == ".toml":
        raise FileError(f"{path}: this is a plan; sweep it, and give its database, by default PLAN.sqlite")
    result = Result.load(path)
    model = str(result.provenance.get("model", "unknown model"))
    entry = Entry(
        plan=name,
        model=f"{model} [{name}]",
        env=str(result.provenance.get("env", "unknown env")),
        options="stochastic" if result.provenance.get("deterministic") is False else "",
        method=str(result.provenance.get("model_path") or name),
        seed=0,
        episodes=len(result),
        notes=result.notes,
        provenance=result.provenance,
    )
    if len(result):
        yield _row(entry, result)
    else:
        entry.failure = "the result has no episodes"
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
