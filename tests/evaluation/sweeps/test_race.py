import sqlite3

import pytest

import policyrunner as pr
from policyrunner.evaluation.report import write_report
from tests.evaluation.sweeps import toy
from tests.evaluation.sweeps.plans import checkpoint, returns, select, write_plan


def field(folder, **keys):
    """Twenty checkpoints, of which 19 is the best. 18 is level with it but for the luck of the seed."""
    for number in range(20):
        bias, weight = (18.55, 2) if number == 18 else (number, 1)
        checkpoint(folder / f"{number:02}.onnx", bias, weight)
    return write_plan(folder, **{"episodes": 100, "rescore": 10, "race": True} | keys)


def outcome(standings):
    return [score.to_dict() for score in standings.scores], [each.to_dict() for each in standings.winners]


@pytest.fixture(scope="module")
def raced(tmp_path_factory):
    plan = field(tmp_path_factory.mktemp("race"))
    return plan, pr.sweep(plan)


def test_the_race_finds_the_winner_with_under_half_the_episodes(raced):
    _, standings = raced
    (winner,) = standings.winners
    assert (winner.selection.entry.model, winner.selection.played) == ("19.onnx", 100)
    assert winner.to_dict()["rivals"] == ["18.onnx (numpy)"]
    assert "cannot be told from it: 18.onnx (numpy)\n" in str(standings)
    assert "dropped 18, with a 5% risk of losing the best if its first 10 episodes" in str(standings)
    assert standings.played == 10 + sum(score.played for score in standings.scores) < 1000
    assert [score.dropped for score in standings.scores] == [True] * 18 + [False] * 2
    assert standings.result("00.onnx").returns.tolist() == returns(range(10), bias=0)
    assert select(standings.database, "SELECT count(*) FROM results") == [(standings.played - 10,)]


def test_neither_workers_nor_stored_episodes_change_the_outcome(raced, tmp_path):
    plan, standings = raced
    assert outcome(pr.sweep(plan, database=tmp_path / "two.sqlite", workers=2)) == outcome(standings)
    with sqlite3.connect(tmp_path / "two.sqlite") as database:  # as if it had been cut off anywhere
        lost = database.execute("DELETE FROM episodes WHERE seed % 7 = 3").rowcount
    database.close()
    resumed = pr.sweep(plan, database=tmp_path / "two.sqlite")
    assert (outcome(resumed), resumed.played) == (outcome(standings), lost)


def test_a_full_sweep_has_the_same_winner_and_does_not_sway_a_later_race(raced, tmp_path):
    full = pr.sweep(field(tmp_path, race=False))
    assert full.winners[0].to_dict() == raced[1].winners[0].to_dict()
    again = pr.sweep(field(tmp_path))
    assert (outcome(again), again.played) == (outcome(raced[1]), 0)


def test_a_broken_entry_stops_no_race_and_each_env_has_its_own(tmp_path):
    for number in range(7):
        checkpoint(tmp_path / f"{number}.onnx", number)
    (tmp_path / "broken.onnx").touch()
    envs = [
        {"id": toy.ID, "name": "up"},
        {"id": toy.ID, "name": "down", "kwargs": {"gain": -1}, "episodes": 12},
    ]
    with pytest.warns(pr.PolicyRunnerWarning, match="cannot be played"):
        standings = pr.sweep(write_plan(tmp_path, envs=envs, episodes=40, race=True))
    assert [each.selection.entry.model for each in standings.winners] == ["6.onnx", "0.onnx"]
    assert {score.played for score in standings.scores if score.entry.env == "down"} == {0, 10, 12}
    assert "every other candidate is worse beyond chance" in str(standings)


def test_the_report_says_who_left_and_who_cannot_be_told_from_the_winner(raced, tmp_path):
    page = write_report([raced[1].database], tmp_path / "report.html").path.read_text(encoding="utf-8")
    assert page.count("dropped from the race") == 18
    assert 'Cannot be told from the winner: <span title="18.onnx (numpy)">' in page
    assert "unfinished, with" not in page


class Fragile(toy.Toy):
    def step(self, action):
        if action[0] > 50 and self.episode == 30:
            raise RuntimeError("too strong")
        return super().step(action)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_leader_that_fails_late_has_beaten_nobody(workers, tmp_path):
    def decided(standings):
        return [each.to_dict() for each in (*standings.scores[:7], *standings.winners)]

    for number in range(7):
        checkpoint(tmp_path / f"{number}.onnx", number)
    plan = write_plan(tmp_path, envs=f"{__name__}:Fragile", episodes=40, race=True)
    without = pr.sweep(plan, database=tmp_path / "without.sqlite")
    checkpoint(tmp_path / "strong.onnx", 60)
    for _ in ("begun", "resumed"):
        standings = pr.sweep(plan, workers=workers)
        assert [entry.model for entry in standings.failures] == ["strong.onnx"]
        assert decided(standings) == decided(without)
    assert standings.winners[0].selection.entry.model == "6.onnx"
