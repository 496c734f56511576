import json

import numpy as np
import pytest

import policyrunner as pr
from tests.evaluation.games import HANDS, Duel, Hands, fighter, hand
from tests.evaluation.toys import Echo, saved
from tests.support.cli import run

pytestmark = pytest.mark.filterwarnings("ignore::policyrunner.PolicyRunnerWarning")
STRENGTHS = {"weak": -1.0, "strong": 1.0, "middling": 0.0}


def duels(**options):
    players = {name: fighter(strength) for name, strength in STRENGTHS.items()}
    return pr.tournament(players, Duel, 200, backend="numpy", **options)


def test_counts_are_those_of_a_plain_loop_and_ratings_hold_the_truth():
    found = duels(seed=7)
    luck = np.array([np.random.default_rng(seed).logistic() for seed in range(7, 207)])
    for match in found.matches:
        lead = STRENGTHS[match.first] - STRENGTHS[match.second]
        wins = (lead + luck > 0).sum() + (-lead + luck < 0).sum()
        assert (match.wins, match.draws, match.losses, match.score) == (wins, 0, 400 - wins, wins / 400)
        assert match.verdict == ("better" if lead > 0 else "worse")
    assert (found.ranking, found.cycles, found.notes) == (["strong", "middling", "weak"], [], [])
    for each in found.ratings:
        assert each.interval.low < STRENGTHS[each.name] * 400 / np.log(10) < each.interval.high
        assert each.wins + each.losses == 800
    assert "strong leads. It beats middling, weak." in str(found)


def test_two_workers_give_the_same_bits():
    one, two = duels(), duels(workers=2, lanes=5)
    assert [match.results for match in one.matches] == [match.results for match in two.matches]
    assert one.ratings == two.ratings


def test_a_cycle_is_pointed_out():
    found = pr.tournament({name: hand(name) for name in HANDS}, Hands, 10, backend="numpy")
    assert found.cycles == [["rock", "scissors", "paper"]]
    assert [each.rating for each in found.ratings] == [0, 0, 0]
    assert "rock beats scissors, which beats paper, which beats rock" in str(found)
    assert "one game played over and over" in found.notes[0]


def test_players_that_cannot_be_told_apart_or_never_lose_get_a_note():
    def notes(*hands):
        return pr.tournament(map(hand, hands), Hands, 3, backend="numpy").notes

    assert notes("rock", "rock") == [
        "every match was even on every seed, so these games do not tell the players apart"
    ]
    assert notes("rock", "paper")[1].endswith(
        "#2 won every game, so its true rating may be any amount higher"
    )


def test_games_that_were_cut_off_get_a_note():
    pytest.importorskip("pettingzoo")
    found = pr.tournament(["random", "random"], "pettingzoo:classic/tictactoe_v3", 3, max_steps=4)
    assert found.matches[0].draws == 6
    assert found.notes[1].startswith("6 of 6 games were cut off")


def test_a_player_may_have_a_model_for_each_seat():
    players = {"rock": hand("rock"), "split": {"left": hand("paper"), "right": hand("rock")}}
    found = pr.tournament(players, Hands, 4, backend="numpy")
    assert (found.matches[0].draws, found.matches[0].losses, found.first_side_score) == (4, 4, 0.75)


def test_teams_need_their_sides_named():
    options = {
        "env": Hands,
        "env_kwargs": {"agents": ["red_0", "red_1", "blue_0", "blue_1"]},
        "backend": "numpy",
    }
    players = {"rock": hand("rock"), "paper": hand("paper")}
    with pytest.raises(pr.PolicyRunnerError, match=r"has 4 agents .* --side red_0"):
        pr.tournament(players, **options)
    found = pr.tournament(players, episodes=2, side="blue_*", **options)
    assert (found.sides, found.ranking) == ((["blue_0", "blue_1"], ["red_0", "red_1"]), ["paper", "rock"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"players": {"alone": hand("rock")}}, "two players or more"),
        ({"players": {1: hand("rock"), 2: hand("rock")}}, "some text as its name"),
        ({"players": {"a": hand("rock"), "b": fighter(1)}}, "player 'b': "),
        ({"env": Echo}, "has one agent"),
        ({"side": "lefty"}, "did you mean 'left'"),
        ({"side": "*"}, "leave some for the other side"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(pr.PolicyRunnerError, match=message):
        pr.tournament(
            **{"players": [hand("rock"), hand("paper")], "env": Hands, "backend": "numpy", **options}
        )


def test_the_command_names_players_by_their_files_or_as_told(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(hand("rock"), tmp_path / "lr=0.1.onnx"), saved(hand("paper"), tmp_path / "paper.onnx")
    options = ["--env", "tests.evaluation.games:Hands", "-n", 2, "--backend", "numpy", "--workers", 1]
    done = run("tournament", "lr=0.1.onnx", "new=paper.onnx", *options, "--json")
    assert json.loads(done.out)["ranking"] == ["new", "lr=0.1.onnx"]
    twice = run("tournament", "paper.onnx", "paper.onnx", *options)
    assert (twice.code, "other=paper.onnx" in twice.err) == (2, True)
    assert run("tournament", "paper.onnx", "other=paper.onnx", *options).code == 0
