"""Comparisons, tests of robustness and tournaments in a database."""

import functools
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import policyrunner as pr
from policyrunner.evaluation.report import write_report
from policyrunner.evaluation.report.studies import read_studies
from tests.evaluation.games import Duel, fighter
from tests.evaluation.sweeps.plans import ENVIRONMENT, ROOT, checkpoint, select, write_plan
from tests.evaluation.sweeps.toy import PayAction
from tests.evaluation.toys import Echo, echo

pytestmark = pytest.mark.filterwarnings("ignore::policyrunner.PolicyRunnerWarning")
SAMPLES = Path(__file__).parents[2] / "samples"

QUESTIONS = {
    "compare": functools.partial(pr.compare, echo(), echo(0.5), Echo, margin=5),
    "robustness": functools.partial(pr.robustness, echo(), Echo, noise=[0, 0.1], vary={"gain": [0.5]}),
    "tournament": functools.partial(pr.tournament, {"a": fighter(1), "b": fighter(0)}, Duel),
}


def stored(database):
    return select(database, "SELECT count(*) FROM episodes")[0][0]


def change(database, statement):
    with sqlite3.connect(database) as connection:
        connection.execute(statement)
    connection.close()


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_study_plays_only_what_is_missing_and_a_report_gives_its_answer(name, tmp_path):
    ask, database = functools.partial(QUESTIONS[name], backend="numpy"), tmp_path / "db"
    ask(episodes=10, database=database)
    first = stored(database)
    change(database, "DELETE FROM episodes WHERE seed = 4")
    assert read_studies({database: "db"}) == []
    assert "unfinished, with 9 of 10" in write_report([database], tmp_path / "page").path.read_text("utf-8")
    resumed = ask(episodes=20, database=database)
    assert (stored(database), str(resumed)) == (2 * first, str(ask(episodes=20)))
    ((reported, _),) = read_studies({database: "db"})
    assert str(reported) == str(resumed)
    change(
        database, "UPDATE episodes SET return = return + seed"
    )  # which shows that they are not played again
    assert str(ask(episodes=20, database=database)) != str(resumed)


def test_a_new_player_plays_only_its_own_games(tmp_path):
    players = {name: fighter(strength) for strength, name in enumerate("abc")}
    pr.tournament(dict(list(players.items())[:2]), Duel, 5, backend="numpy", database=tmp_path / "db")
    found = pr.tournament(players, Duel, 5, backend="numpy", database=tmp_path / "db")
    assert [match.results[0].seconds is None for match in found.matches] == [True, False, False]
    assert (stored(tmp_path / "db"), len(read_studies({tmp_path / "db": "db"}))) == (30, 1)


def test_what_a_factory_holds_is_part_of_its_fingerprint(tmp_path):
    def mean(gain):
        found = pr.compare(
            echo(), echo(), lambda: Echo(gain=gain), 2, backend="numpy", database=tmp_path / "db"
        )
        return found.baseline.mean

    assert mean(1) == pytest.approx(0, abs=1e-5)
    assert mean(0) == pr.evaluate(echo(), Echo, 2, env_kwargs={"gain": 0}, backend="numpy").mean
    mean(1)
    assert stored(tmp_path / "db") == 4


@pytest.mark.parametrize("way", ["held", "varied"])
def test_so_is_a_file_that_is_named(way, tmp_path):
    file = tmp_path / "gain.txt"

    def make(path=None):
        return Echo(gain=float(Path(path or file).read_text()))

    (tmp_path / "other.txt").write_text("1")
    changes = {"delay": 0} if way == "held" else {"vary": {"path": [str(tmp_path / "other.txt")]}}
    ask = functools.partial(pr.robustness, echo(), make, 2, backend="numpy", **changes)
    file.write_text("1")
    before = ask(database=tmp_path / "db").conditions[0].mean
    (file if way == "held" else tmp_path / "other.txt").write_text("0")
    assert ask(database=tmp_path / "db").conditions[0].mean == ask().conditions[0].mean != before


def test_each_value_of_a_robots_argument_has_its_own_episodes(tmp_path):
    pytest.importorskip("mujoco")
    policy, mjcf, settings = (ROOT / f"examples/robot/pup.{kind}" for kind in ("onnx", "xml", "toml"))
    kwargs = {"settings": settings, "duration": 0.4}
    options = {"episodes": 1, "backend": "numpy"}
    found = pr.robustness(
        policy, mjcf, vary={"friction": [0.01, 0.3]}, env_kwargs=kwargs, database=tmp_path / "db", **options
    )
    alone = [pr.evaluate(policy, mjcf, env_kwargs=kwargs | {"friction": x}, **options) for x in (0.01, 0.3)]
    assert [each.mean for each in found.conditions] == [each.mean for each in alone]
    assert alone[0].mean != alone[1].mean


def test_an_env_that_ignores_seeds_is_not_made_anew_midway():
    class Unseeded(Echo):
        def __init__(self):
            super().__init__()
            self.np_random = np.random.default_rng(0)

        def reset(self, *, seed=None, options=None):
            self.episode, self.steps = 0, 9
            return self.show(), {}

    options = {"episodes": 600, "reuse_envs": True, "lanes": 1, "backend": "numpy"}
    found = pr.compare(echo(0), echo(), Unseeded, **options).baseline
    assert found == pr.evaluate(echo(0), Unseeded, **options)
    assert len(set(found.returns)) == 600


def test_a_wrapper_that_is_seen_to_change_rewards_is_warned_of_with_its_env():
    with pytest.warns(pr.PolicyRunnerWarning, match="toys:Echo: the wrapper PayAction changes rewards"):
        pr.compare(echo(), echo(0), Echo, 2, wrappers=[PayAction], backend="numpy")


def test_a_seed_that_a_database_cannot_hold_is_refused_before_it_is_made(tmp_path):
    with pytest.raises(pr.PolicyRunnerError, match="use a smaller one"):
        QUESTIONS["compare"](episodes=2, seed=2**63 - 9, backend="numpy", database=tmp_path / "db")
    assert not (tmp_path / "db").exists()


def test_what_cannot_be_told_apart_is_played_again_or_refused(tmp_path):
    lock, options = threading.Lock(), {"episodes": 2, "backend": "numpy", "database": tmp_path / "db"}
    for count in (4, 8):
        with pytest.warns(pr.PolicyRunnerWarning, match="never reused"):
            pr.compare(echo(), echo(0), lambda: lock and Echo(), **options)
        assert stored(tmp_path / "db") == count
    with pytest.raises(pr.PolicyRunnerError, match="ready-made env cannot be resumed"):
        pr.compare(echo(), echo(0), Echo(), **options)


SCRIPT = """
import os, policyrunner as pr
from tests.evaluation.toys import Echo, echo

GAIN = float(os.environ["GAIN"])

class Mine(Echo):
    def __init__(self):
        super().__init__(gain=GAIN)

pr.compare(echo(), echo(0), lambda: Mine(), 2, backend="numpy", database="db")
"""


def test_a_scripts_own_classes_resume_in_another_process_unless_they_changed(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    for gain, count in (("1", 4), ("1", 4), ("0.5", 8)):
        environment = ENVIRONMENT | {"GAIN": gain, "PYTHONHASHSEED": str(os.getpid() + count)}
        subprocess.run(
            [sys.executable, "script.py"], cwd=tmp_path, env=environment, check=True, capture_output=True
        )
        assert stored(tmp_path / "db") == count


def test_a_version_1_database_is_reported_as_it_lies_and_upgraded_by_a_sweep(tmp_path):
    database = Path(shutil.copy(SAMPLES / "sweep-v1.sqlite", tmp_path))
    before, rows = database.read_bytes(), select(database, "SELECT * FROM results")
    assert write_report([database], tmp_path / "page.html").entries == 2
    assert database.read_bytes() == before
    checkpoint(tmp_path / "new.onnx", 1)
    pr.sweep(write_plan(tmp_path, "other.toml"), database=database)
    assert select(database, "PRAGMA user_version") == [(2,)]
    assert select(database, "SELECT * FROM results WHERE plan != 'other.toml'") == rows


def test_the_version_2_sample_reads(tmp_path):
    database = Path(shutil.copy(SAMPLES / "sweep-v2.sqlite", tmp_path))
    comparison, robustness, tournament = (answer for answer, _ in read_studies({database: "db"}))
    assert (comparison.margin, comparison.candidates[0].verdict) == (0.5, "worse")
    assert [(each.kind, each.level) for each in robustness.conditions] == [("delay", 1), ("gain", 0.5)]
    assert (tournament.ranking, tournament.sides) == (["paper", "rock"], (["left"], ["right"]))
    page = write_report([database], tmp_path / "page.html").path.read_text(encoding="utf-8")
    assert page.count("dropped from the race") == 1


@pytest.mark.parametrize("plan", ["tournament", "robustness"])
def test_a_study_that_was_edited_is_refused(plan, tmp_path):
    database = Path(shutil.copy(SAMPLES / "sweep-v2.sqlite", tmp_path))
    change(
        database,
        f"DELETE FROM entries WHERE rowid = (SELECT min(rowid) FROM entries WHERE plan LIKE '{plan}%')",
    )
    with pytest.raises(pr.PolicyRunnerError, match="changed or deleted; run it again"):
        write_report([database], tmp_path / "page.html")
