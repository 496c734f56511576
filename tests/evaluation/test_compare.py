import json

import numpy as np
import pytest
import scipy.stats

import policyrunner as pr
from tests.evaluation.games import HANDS, Hands, hand
from tests.evaluation.toys import Echo, echo, saved
from tests.support.cli import run

pytestmark = pytest.mark.filterwarnings("ignore::policyrunner.PolicyRunnerWarning")


def test_a_policy_differs_from_itself_by_exactly_nothing():
    comparison = pr.compare(echo(0.5), echo(0.5), Echo, 10)
    (found,) = comparison.candidates
    assert (found.difference, found.interval, found.verdict, found.widest_seeds) == (
        0,
        (0, 0),
        "identical",
        [],
    )
    assert found.name != comparison.baseline_name


def test_candidates_get_corrected_paired_intervals_and_their_widest_seeds():
    comparison = pr.compare(echo(0.5), map(echo, [0.51, 0.0]), env=Echo, episodes=12, seed=5, backend="numpy")
    better, worse = comparison.candidates
    assert (better.verdict, worse.verdict) == ("better", "worse")
    ours, theirs = worse.result.returns, comparison.baseline.returns
    assert worse.interval == pytest.approx(
        tuple(scipy.stats.ttest_rel(ours, theirs).confidence_interval(0.975))
    )
    assert worse.widest_seeds == (5 + np.argsort(ours - theirs)[:3]).tolist()
    assert "corrected for 2 comparisons" in str(comparison)
    assert f"seed {worse.widest_seeds[0]}: {ours.min():.4g} against" in str(comparison)


@pytest.mark.parametrize("episodes", [1, 4])
def test_a_few_episodes_give_no_verdict(episodes):
    assert "too few episodes to tell" in str(pr.compare(echo(0.5), echo(), Echo, episodes, backend="numpy"))


def test_each_policy_may_have_its_own_statistics_and_is_named_by_its_folder(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
    old, new = (saved(echo(), tmp_path / folder / "model.onnx") for folder in "ab")
    (statistics := tmp_path / "moments.json").write_text(json.dumps({"mean": [5], "var": [1]}))
    comparison = pr.compare(old, new, Echo, 8, env_kwargs={"offset": 5}, normalize=[None, statistics])
    (found,) = comparison.candidates
    assert (found.name, found.verdict) == (str(new), "better")
    assert found.result.mean == pytest.approx(0, abs=1e-4)
    text = str(comparison)
    assert f"\n{old.relative_to(tmp_path)} (baseline) " in text
    assert f"\n{new.relative_to(tmp_path)} is better" in text
    assert comparison.to_dict()["baseline"]["name"] == str(old)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"candidates": []}, "no candidate"),
        ({"normalize": ["a", "b", "c"]}, "3 statistics files for 2 policies"),
        ({"confidence": 95}, "between 0 and 1"),
        ({"candidates": [echo(), "absent.onnx"]}, "absent.onnx"),
    ],
)
def test_bad_options_are_refused_before_any_episode(options, message):
    env = lambda: Echo(trouble="raise", trouble_seed=0)  # noqa: E731
    with pytest.raises(pr.PolicyRunnerError, match=message):
        pr.compare(**{"baseline": echo(), "candidates": echo(), "env": env, "backend": "numpy", **options})


def test_the_gate_passes_only_once_a_loss_of_the_margin_is_ruled_out(tmp_path):
    old, new = (saved(echo(gain), tmp_path / f"{gain}.onnx") for gain in (0.5, 0.49))  # it loses about 0.05
    command = [
        "compare",
        old,
        new,
        "--env",
        "tests.evaluation.toys:Echo",
        "--backend",
        "numpy",
        "--workers",
        1,
    ]
    gate = [*command, "--require-no-worse"]
    passed = run(*gate, "-n", 20, "--margin", 0.1, "--fail-if-worse", "--json")
    (found,) = json.loads(passed.out)["candidates"]
    assert (passed.code, found["verdict"], found["no_worse"]) == (0, "equivalent", True)
    assert (
        "within 0.1, though 20 episodes can miss an outcome as common as 14%"
        in run(*gate, "-n", 20, "--margin", 0.1).out
    )
    assert [run(*gate, "-n", 20, "--margin", 0.05).code, run(*gate, "-n", 3, "--margin", 0.1).code] == [1, 1]
    assert (run(*gate).code, "needs --margin" in run(*gate).err) == (2, True)


def test_the_sum_of_a_zero_sum_game_gets_a_warning_whose_remedy_works():
    rock, paper, scissors = map(hand, HANDS)
    with pytest.warns(pr.PolicyRunnerWarning, match="their sum says nothing; score one side with --opponent"):
        assert "sum says nothing" in str(pr.compare(rock, paper, Hands, 10, backend="numpy"))
    for side in (None, "right"):
        found = pr.compare(rock, [paper, scissors], Hands, 10, opponent=rock, side=side, backend="numpy")
        assert [(each.difference, each.verdict) for each in found.candidates] == [
            (1, "better"),
            (-1, "worse"),
        ]
        assert ["one game played over and over" in note for note in found.notes] == [True]
        assert f", for {side or 'left'}," in str(found)


def test_a_side_can_be_scored_of_teams_that_are_given_whole():
    teams = [{"left": hand(name), "right": hand("rock")} for name in ("rock", "paper")]
    assert pr.compare(*teams, Hands, 3, side="right", backend="numpy").candidates[0].difference == -1


@pytest.mark.parametrize(("seed", "finished"), [(0, [0, 1, 2]), (3, [])])
def test_ctrl_c_carries_the_episodes_of_the_policy_in_play(seed, finished):
    with pytest.raises(KeyboardInterrupt) as caught:
        pr.compare(echo(), "random", Echo, seed=seed, env_kwargs={"trouble": "interrupt"}, lanes=1)
    assert caught.value.result.seeds.tolist() == finished
    assert "no fair sample" in caught.value.result.notes[-1]
