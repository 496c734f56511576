import contextlib
import shutil
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import pytest

from policyrunner import PolicyRunnerError, Result
from policyrunner.envs.episodes import Episode
from policyrunner.evaluation.studies import store as store_module
from policyrunner.evaluation.studies.store import Entry, Store
from policyrunner.policies import compat
from tests.evaluation.sweeps.plans import returns, select

SAMPLE = Path(__file__).parents[2] / "samples" / "sweep-v1.sqlite"


def entry(**fields):
    return Entry(**{"plan": "p", "model": "m", "env": "e", "method": "m", "seed": 0, "episodes": 2, **fields})


def test_episodes_and_awkward_names_come_back_whole(tmp_path):
    info = {"speed": np.float32(0.5), "path": [1, "x"], "far": float("inf")}
    episodes = [
        Episode(2**62, 0.1 + 0.2, 3, "capped", True, info, (1, 0), {"red": -0.5}),
        Episode(2**62 + 1, -1e-300, 1, "terminated", None, {}, (0, 0), None),
    ]
    stored = entry(
        model="'); DROP TABLE episodes; --", fingerprint="f", seed=2**62, score_range=(0, 1), notes=["é"]
    )
    name = "ab#c%20 é.sqlite" if sys.platform == "win32" else "a?b#c%20 é.sqlite"
    with Store(tmp_path / name, create=True) as store:
        store.replace_entries(["p"], [stored, entry(model="not utf-8: \udcff")])
        for episode in episodes:
            store.add("f", episode)
    assert [file.name for file in tmp_path.iterdir()] == [name]
    with Store(tmp_path / name) as store:
        assert store.entries() == [stored, entry(model=r"not utf-8: \udcff")]
        assert store.result(stored, stored.seeds) == Result.from_episodes(episodes)


def test_an_episode_is_kept_once_and_gaps_are_found(tmp_path):
    with Store(tmp_path / "s", create=True) as store:
        for fingerprint, seed, value in [("f", 1, 1.0), ("f", 1, 2.0), ("f", 3, 3.0), ("g", 2, 4.0)]:
            store.add(fingerprint, Episode(seed, value, 1, "truncated"))
        assert store.returns("f", range(9)).tolist() == [1, 3]
        assert (store.missing("f", range(1, 5)), store.count("f", range(3))) == ([2, 4], 1)


def test_a_plan_replaces_only_its_own_entries(tmp_path):
    with Store(tmp_path / "s", create=True) as store:
        for plan, model in [("p", "old"), ("q", "other"), ("p", "new")]:
            store.replace_entries([plan], [entry(plan=plan, model=model)])
        assert [found.model for found in store.entries()] == ["new", "other"]


@pytest.mark.parametrize("attempt", range(5))
def test_writers_may_create_and_fill_one_database_at_the_same_moment(tmp_path, attempt):
    together = threading.Barrier(4)

    def write(first):
        together.wait()
        with Store(tmp_path / "s", create=True) as store:
            for seed in range(first, first + 20):
                store.add("f", Episode(seed, seed, 1, "truncated"))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, [0, 10, 20, 30]))
    assert select(tmp_path / "s", "SELECT seed, return FROM episodes") == [(n, n) for n in range(50)]


def test_the_version_1_sample_reads(tmp_path):
    with Store(Path(shutil.copy(SAMPLE, tmp_path))) as store:
        a, b, broken = store.entries()
        assert store.result(a, a.seeds).returns.tolist() == returns(range(3), bias=1)
        assert store.result(b, b.fresh_seeds).returns.tolist() == returns(range(3, 6), bias=2)
        assert "empty file" in broken.failure


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("PRAGMA user_version = 3", "sweep database format version 3 is newer"),
        ("PRAGMA application_id = 0", "this is no sweep database"),
        ("UPDATE entries SET notes = '{'", "a row is not as a sweep writes it"),
        (None, "file is not a database"),
    ],
)
def test_other_files_are_refused_and_left_as_they_were(tmp_path, change, message):
    file = Path(shutil.copy(SAMPLE, tmp_path))
    if change:
        connection = sqlite3.connect(file, isolation_level=None)
        connection.execute(change)
        connection.close()
    else:
        file.write_text("somebody's notes\n" * 20)
    before = file.read_bytes()
    with pytest.raises(PolicyRunnerError, match=message), Store(file, create=True) as store:
        store.entries()
    assert file.read_bytes() == before


def read_whole(file):
    with Store(file) as store:
        first = store.entries()[0]
        store.returns(first.fingerprint, first.seeds)
        store.brief_result(first)
        store.result(first, first.seeds)


@pytest.mark.parametrize(
    "change",
    [
        "entries SET seed = 9223372036854775807",
        "entries SET episodes = 0",
        "entries SET notes = '[1]'",
        "entries SET provenance = x'ff'",
        "episodes SET return = 'high'",
        "episodes SET return = 9e999",
        """episodes SET agent_returns = '{"red": NaN}'""",
        "episodes SET length = 1.5",
        "episodes SET success = 'no'",
        "episodes SET info = '[1]'",
        "episodes SET info = '{'",
        "episodes SET clipped = '[100000000000000000000]'",
        "episodes SET clipped = '[1, 2, 3]' WHERE seed = 1",
        """episodes SET agent_returns = '{"red": "high"}'""",
    ],
)
def test_a_damaged_row_is_refused(tmp_path, change):
    file = Path(shutil.copy(SAMPLE, tmp_path))
    with contextlib.closing(sqlite3.connect(file, isolation_level=None)) as connection:
        connection.execute(f"UPDATE {change}")
    with pytest.raises(PolicyRunnerError, match="a row is not as a sweep writes it"):
        read_whole(file)


@pytest.mark.parametrize("kind", [ValueError, TypeError, KeyError, OverflowError, AttributeError])
@pytest.mark.parametrize(
    ("owner", "name"), [(store_module, "_parsed"), (Store, "_select"), (Result, "__init__")]
)
def test_a_bug_in_our_reading_is_not_blamed_on_a_row(tmp_path, monkeypatch, owner, name, kind):
    def planted(*_, **__):
        raise kind("planted")

    monkeypatch.setattr(owner, name, planted)
    with pytest.raises(kind, match="planted"):
        read_whole(Path(shutil.copy(SAMPLE, tmp_path)))


def test_opening_waits_for_a_writer_that_holds_the_database_before_it_has_a_log(tmp_path, monkeypatch):
    with Store(tmp_path / "db", create=True):
        pass
    with contextlib.closing(sqlite3.connect(tmp_path / "db", isolation_level=None)) as other:
        other.executescript("PRAGMA journal_mode = DELETE; BEGIN IMMEDIATE")
        monkeypatch.setattr(store_module.time, "sleep", lambda _: other.rollback())
        with Store(tmp_path / "db", create=True):
            assert not other.in_transaction
    assert select(tmp_path / "db", "PRAGMA journal_mode") == [("wal",)]


@pytest.mark.parametrize(
    ("path", "address", "shared"),
    [
        (PureWindowsPath(r"\\nas\runs\a b#.db"), "file:////nas/runs/a%20b%23.db", True),
        (PureWindowsPath(r"C:\runs\é.db"), "file:///C:/runs/%C3%A9.db", False),
        (PureWindowsPath(r"\\?\C:\a.db"), "file:////%3F/C:/a.db", False),
        (PureWindowsPath(r"\\?\UNC\nas\runs\a.db"), "file:////%3F/UNC/nas/runs/a.db", True),
        (PurePosixPath("//runs/a?.db"), "file:////runs/a%3F.db", False),
    ],
)
def test_the_address_of_a_path_names_no_host(path, address, shared):
    assert store_module._address(path, "mode=rw") == f"{address}?mode=rw"
    assert store_module._is_shared(path) == shared


@pytest.mark.skipif(sys.platform == "win32", reason="there, the path would name a real host")
def test_sqlite_opens_the_address_of_a_network_path(tmp_path):
    with Store(Path(f"/{tmp_path}/db"), create=True) as store:
        store.add("f", Episode(0, 1.0, 1, "truncated"))
    as_on_windows = PureWindowsPath(f"/{tmp_path}/db")
    with pytest.raises(sqlite3.OperationalError, match="invalid uri authority"):
        sqlite3.connect(f"file:{as_on_windows.as_posix()}", uri=True)
    with contextlib.closing(sqlite3.connect(store_module._address(as_on_windows, "mode=rw"), uri=True)) as db:
        assert db.execute("SELECT seed, return FROM episodes").fetchall() == [(0, 1.0)]


def test_a_database_on_a_network_path_keeps_no_log(tmp_path, monkeypatch):
    file = Path(shutil.copy(SAMPLE, tmp_path))
    monkeypatch.setattr(store_module, "_is_shared", lambda _: True)
    with Store(file, create=True) as store:
        store.add("f", Episode(0, 1.0, 1, "truncated"))
        assert list(tmp_path.iterdir()) == [file]
    assert select(file, "PRAGMA journal_mode") == [("delete",)]


@pytest.mark.parametrize(
    ("script", "code"),
    [
        ("PRAGMA max_page_count = 2; INSERT INTO t VALUES (zeroblob(99999))", compat.SQLITE_FULL),
        ("ATTACH '{file}' AS again; BEGIN EXCLUSIVE", compat.SQLITE_BUSY),
        ("ATTACH '{file}.txt' AS other", compat.SQLITE_NOTADB),
        ("SELECT nothing FROM nowhere", 0),
    ],
)
def test_sqlites_words_give_its_code(tmp_path, script, code):
    (tmp_path / "db.txt").write_text("somebody's notes\n" * 20)
    with contextlib.closing(sqlite3.connect(tmp_path / "db", timeout=0)) as db:
        db.execute("CREATE TABLE t (x)")
        with pytest.raises(sqlite3.Error) as caught:
            db.executescript(script.format(file=tmp_path / "db"))
    assert compat.sqlite_code(sqlite3.Error(str(caught.value))) == code
