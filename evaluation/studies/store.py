"""The SQLite database of a sweep, or of any other study.

An episode's key is its seed and a fingerprint of all else that decides it. So it is stored once, whoever
plays it how often, and nothing that has changed can be taken for done. Names are only labels on top.
"""

import contextlib
import json
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import Annotated, Any
from urllib.parse import quote

import msgspec
import numpy as np
from typing_extensions import Self

from policyrunner.envs.episodes import Ending, Episode, plain
from policyrunner.evaluation.result import Result
from policyrunner.evaluation.result_files import Return
from policyrunner.evaluation.statistics.intervals import Floats
from policyrunner.evaluation.studies.roles import Role
from policyrunner.policies import compat
from policyrunner.policies.support.files import check_version
from policyrunner.tensors.errors import FileError

VERSION = 2
APPLICATION_ID = int.from_bytes(b"PRsw", "big")
PATIENCE = 60.0  # seconds to wait for another writer
LAST_FIRST_SEED = 2**63 - 2**31  # leaves room for the episodes, and a winner's

Count = Annotated[int, msgspec.Meta(ge=1, le=10**9)]
CountOrZero = Annotated[int, msgspec.Meta(ge=0, le=10**9)]

_JSON_COLUMNS = ("score_range", "notes", "provenance", "role")
_TO_VERSION_2 = "ALTER TABLE entries ADD COLUMN role TEXT NOT NULL DEFAULT 'null'"
_IN_RANGE = "FROM episodes WHERE fingerprint = ? AND seed >= ? AND seed < ?"
_BRIEF_COLUMNS = "seed, return, length, ending, success"
_REMEDIES = {
    compat.SQLITE_NOTADB: "give a database that `policyrunner sweep` wrote, or a new name",
    compat.SQLITE_CORRUPT: "restore it from a copy, or sweep into a new one",
    compat.SQLITE_BUSY: "another program keeps it locked; close that and run again",
    compat.SQLITE_FULL: "every stored episode is safe; free some space and run again to resume",
    compat.SQLITE_IOERR: "every stored episode is safe; see if the disk is full, and run again to resume",
}
_OTHERWISE = "check that the file and its folder can be written"


class Entry(msgspec.Struct, kw_only=True):
    """One model in one env under one set of options. See `schema.sql` for the fields."""

    plan: str
    model: str
    env: str
    options: str = ""
    method: str
    run: str | None = None
    step: int | None = None
    seed: Annotated[int, msgspec.Meta(ge=0, le=LAST_FIRST_SEED)]
    episodes: Count
    rescore: CountOrZero = 0
    fingerprint: str | None = None
    failure: str | None = None
    score_range: tuple[float, float] | None = None
    notes: list[str] = []
    provenance: dict[str, Any] = {}
    role: Role | None = None

    def __repr__(self) -> str:
        return f"<Entry {self.label} in {self.env}{', failed' if self.failure else ''}>"

    @property
    def label(self) -> str:
        """The model, with its options if it has any."""
        return f"{self.model} ({self.options})" if self.options else self.model

    @property
    def seeds(self) -> range:
        """The seeds on which all candidates are ranked."""
        return range(self.seed, self.seed + self.episodes)

    @property
    def fresh_seeds(self) -> range:
        """The seeds on which this entry is scored again if it wins."""
        return range(self.seeds.stop, self.seeds.stop + self.rescore)


class _Row(msgspec.Struct, array_like=True):
    """An episode's cells, with their JSON parsed."""

    seed: int
    total: Return
    length: int
    ending: Ending
    success: int | None
    info: dict[str, Any] | None
    clipped: tuple[Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)], ...] | None
    agent_returns: dict[str, Return] | None


def is_database(path: Path) -> bool:
    """Whether a file starts as every SQLite database does."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(16) == b"SQLite format 3\0"
    return False


class Store:
    """An open database, for a `with` block. Only with `create` is it made, or prepared for writing.

    Without a path it lies in memory. One of an earlier version is upgraded when entries are written.
    """

    def __init__(self, path: Path | None, *, create: bool = False) -> None:
        self.path = path
        with self._explained(), contextlib.ExitStack() as on_failure:
            address = (
                _address(path.absolute(), "mode=rwc" if create else _read_mode(path)) if path else ":memory:"
            )
            self._db = sqlite3.connect(address, timeout=PATIENCE, isolation_level=None, uri=True)
            on_failure.callback(self._db.close)
            self._db.execute("PRAGMA trusted_schema = OFF")
            if create and self._is_blank():
                self._create()
            self._check_format()
            if create and path:
                self._choose_journal(path)
            on_failure.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    def replace_entries(self, plans: Iterable[str], entries: Iterable[Entry]) -> None:
        """Record what a plan now asks for, in place of what it asked for before, under any of its names."""
        with self._explained(), self._transaction():
            if self._version() < VERSION:
                self._db.execute(_TO_VERSION_2)
                self._db.execute(f"PRAGMA user_version = {VERSION}")
            self._db.executemany("DELETE FROM entries WHERE plan = ?", [(_text(plan),) for plan in plans])
            for entry in entries:
                self._db.execute(f"INSERT INTO {_ENTRY_ROW}", _cells(entry))

    def update(self, entry: Entry) -> None:
        """Record what playing has changed of an entry."""
        with self._explained():
            self._db.execute(
                "UPDATE entries SET failure = :failure, notes = :notes, episodes = :episodes, role = :role "
                "WHERE (plan, model, env, options, fingerprint) "
                "= (:plan, :model, :env, :options, :fingerprint)",
                _cells(entry),
            )

    def add(self, fingerprint: str, episode: Episode) -> None:
        """Commit an episode, unless it is there already."""
        cells = episode.seed, episode.total_reward, episode.length, episode.ending, episode.success
        extras = episode.info, episode.clipped, episode.agent_returns
        row = fingerprint, *cells, *(_json(extra) if extra else None for extra in extras)
        with self._explained():
            self._db.execute("INSERT INTO episodes VALUES (?,?,?,?,?,?,?,?,?) ON CONFLICT DO NOTHING", row)

    def entries(self) -> list[Entry]:
        """The entries of every plan, in the plans' own order."""
        names = Entry.__struct_fields__
        with self._explained():
            columns = ["'null'" if name == "role" and self._version() < 2 else name for name in names]
            rows = self._db.execute(f"SELECT {', '.join(columns)} FROM entries ORDER BY plan, rowid")
            cells = [dict(zip(names, row, strict=True)) for row in rows]
            parsed = [row | {name: _parsed(row[name]) for name in _JSON_COLUMNS} for row in cells]
            return msgspec.convert(parsed, list[Entry])

    def count(self, fingerprint: str | None, seeds: range) -> int:
        """How many of these episodes are stored."""
        with self._explained():
            return int(next(self._select("count(*)", fingerprint, seeds))[0])

    def missing(self, fingerprint: str, seeds: range) -> list[int]:
        """The seeds that have no episode yet."""
        with self._explained():
            stored = {seed for (seed,) in self._select("seed", fingerprint, seeds)}
        return [seed for seed in seeds if seed not in stored]

    def returns(self, fingerprint: str | None, seeds: range) -> Floats:
        """The stored returns, in the order of their seeds."""
        with self._explained():
            cells = [cell for (cell,) in self._select("return", fingerprint, seeds)]
            return np.array(msgspec.convert(cells, list[Return]), np.float64)

    def result(self, entry: Entry, seeds: range) -> Result:
        """The stored episodes of an entry, with its provenance."""
        with self._explained():
            rows = self._select(f"{_BRIEF_COLUMNS}, info, clipped, agent_returns", entry.fingerprint, seeds)
            return Result.from_episodes(_episodes(rows), entry.provenance, entry.notes)

    def brief_result(self, entry: Entry) -> Result:
        """An entry's episodes without info, clipping or agents' returns, which is many times quicker."""
        with self._explained():
            cells = self._select(_BRIEF_COLUMNS, entry.fingerprint, entry.seeds).fetchall()
            rows = msgspec.convert(cells, list[tuple[int, Return, int, Ending, int | None]])
        seeds, returns, lengths, endings, successes = zip(*rows, strict=True)
        return Result(
            np.array(seeds, np.int64),
            np.array(returns, np.float64),
            np.array(lengths, np.int64),
            list(endings),
            [None if success is None else bool(success) for success in successes],
            provenance=entry.provenance,
        )

    def _select(self, columns: str, fingerprint: str | None, seeds: range) -> sqlite3.Cursor:
        query = f"SELECT {columns} {_IN_RANGE} ORDER BY seed"
        return self._db.execute(query, (fingerprint, seeds.start, seeds.stop))

    def _value(self, query: str) -> Any:
        return self._db.execute(query).fetchone()[0]

    def _is_blank(self) -> bool:
        tables = self._value("SELECT count(*) FROM sqlite_master")
        return not tables and not self._value("PRAGMA application_id")

    def _create(self) -> None:
        schema = Path(__file__).with_name("schema.sql").read_text(encoding="utf-8")
        with self._transaction():
            if self._is_blank():  # still, now that no other sweep can be creating it
                for statement in schema.split(";\n"):
                    self._db.execute(statement)
                self._db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                self._db.execute(f"PRAGMA user_version = {VERSION}")

    def _check_format(self) -> None:
        if self._value("PRAGMA application_id") != APPLICATION_ID:
            raise FileError(f"{self.path}: this is no sweep database; {_REMEDIES[compat.SQLITE_NOTADB]}")
        check_version(str(self.path), "sweep database", self._version(), VERSION)

    def _version(self) -> int:
        return int(self._value("PRAGMA user_version"))

    def _choose_journal(self, path: Path) -> None:
        """With a write-ahead log, a commit for each episode is cheap and readers never hold up a writer.

        Its index is shared memory, which two machines cannot share, so a network path gets a plain journal.
        """
        journal, flushing = ("DELETE", "FULL") if _is_shared(path.resolve()) else ("WAL", "NORMAL")
        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                self._value(f"PRAGMA journal_mode = {journal}")
                break
            except sqlite3.OperationalError as error:  # for this one lock, SQLite does not wait by itself
                if compat.sqlite_code(error) != compat.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.02)
        self._db.execute(f"PRAGMA synchronous = {flushing}")

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            remedy = _REMEDIES.get(compat.sqlite_code(error), _OTHERWISE)
            raise FileError(f"{self.path}: {error}; {remedy}") from None
        except (msgspec.ValidationError, UnicodeDecodeError) as error:  # sqlite3 decodes a damaged schema
            remedy = _REMEDIES[compat.SQLITE_CORRUPT]
            raise FileError(f"{self.path}: a row is not as a sweep writes it ({error}); {remedy}") from None


_ENTRY_ROW = f"entries ({', '.join(Entry.__struct_fields__)}) VALUES (:{', :'.join(Entry.__struct_fields__)})"


def _read_mode(path: Path) -> str:
    """A reader too keeps files beside the database. Where it cannot, it reads the file as it lies."""
    at_rest = not os.access(path.absolute().parent, os.W_OK) and not os.path.exists(f"{path}-wal")
    return "immutable=1" if at_rest else "mode=rw"


def _address(path: PurePath, query: str) -> str:
    """SQLite's URI of an absolute path. A network path's host goes in the path, since it takes no other."""
    text = path.as_posix()
    rooted = text if text.startswith("/") else f"/{text}"
    return f"file://{quote(os.fsencode(rooted), safe='/:')}?{query}"


def _is_shared(path: PurePath) -> bool:
    r"""Whether a resolved path is on another machine, as \\host\share is. Only Windows paths say so."""
    return path.drive.startswith("\\\\") and not path.drive.endswith(":")


def _text(text: str) -> str:
    """File names need not be valid Unicode, but SQLite's text must."""
    return text.encode(errors="backslashreplace").decode()


def _json(value: object) -> str:
    return json.dumps(plain(value), separators=(",", ":"))


def _cells(entry: Entry) -> dict[str, Any]:
    fields = msgspec.structs.asdict(entry) | {"role": msgspec.to_builtins(entry.role)}
    return {
        name: _json(value) if name in _JSON_COLUMNS else _text(value) if isinstance(value, str) else value
        for name, value in fields.items()
    }


def _parsed(cell: Any) -> Any:
    try:
        return json.loads(cell)  # msgspec's parser refuses the infinities that an info may hold
    except (ValueError, TypeError, RecursionError) as error:
        raise msgspec.ValidationError(str(error)) from None


def _episodes(rows: Iterable[tuple[Any, ...]]) -> Iterator[Episode]:
    dimensions = set()
    for cells in rows:
        row = msgspec.convert([*cells[:-3], *(cell and _parsed(cell) for cell in cells[-3:])], _Row)
        dimensions.add(len(row.clipped or ()))
        if len(dimensions) > 1:
            raise msgspec.ValidationError("the episodes' actions differ in size")
        succeeded = None if row.success is None else bool(row.success)
        extras = row.info or {}, row.clipped or None, row.agent_returns
        yield Episode(row.seed, row.total, row.length, row.ending, succeeded, *extras)
