"""Baselines wherever a policy is played."""

import json
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import scipy.stats

import policyrunner as pr
from policyrunner.evaluation.report.boards import read_boards
from policyrunner.evaluation.report.replay import replay_command
from tests.envs.test_baselines import lean
from tests.evaluation.games import hand
from tests.evaluation.sweeps import toy
from tests.evaluation.sweeps.plans import ENVIRONMENT, ROOT, checkpoint, returns, select, write_plan
from tests.support import cli
from tests.support.declaring import declaring, saved

CARTPOLE = ROOT / "examples" / "policies" / "cartpole.onnx"
HANDS = "tests.evaluation.games:Hands"


def plus_one(obs):
    return obs + 1


def paper(obs):
    return 1


def replayed(provenance, episodes):
    done = cli.run(*shlex.split(replay_command(provenance))[1:], "-n", episodes, "--json")
    assert done.code == 0, done.err
    return json.loads(done.out)


def test_the_options_of_a_model_leave_the_baselines_beside_it_alone(tmp_path):
    np.savez(tmp_path / "stats.npz", mean=np.zeros(4), var=np.ones(4))
    flags = ["--normalize", tmp_path / "stats.npz", "--set", "action.decode=argmax", "--backend", "numpy"]
    field = ["random", CARTPOLE, "tests.envs.test_baselines:lean"]
    done = cli.run("compare", *field, "--env", "CartPole-v1", "-n", 20, "--max-steps", 99, *flags, "--json")
    found = json.loads(done.out)
    assert [each["verdict"] for each in found["candidates"]] == ["better"] * 2
    assert found["baseline"]["result"]["returns"] == pr.evaluate("random", "CartPole-v1", 20).returns.tolist()
    assert found["candidates"][0]["result"]["provenance"]["normalized"]


def test_a_file_called_random_comes_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(CARTPOLE, "random")
    assert pr.evaluate("random", "CartPole-v1", 1, max_steps=99, backend="numpy").returns == [99]
    (tmp_path / "plans").mkdir()  # a plan's paths start at its own folder
    pr.sweep(write_plan(tmp_path / "plans", models="random", envs="CartPole-v1", rescore=0), workers=1)
    assert select(tmp_path / "plans" / "plan.sqlite", "SELECT max(return) < 99 FROM episodes") == [(1,)]


def test_a_folder_that_hides_random_play_is_said_to(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "random").mkdir()
    with pytest.raises(pr.PolicyRunnerError, match="To play the baseline random, rename this"):
        pr.evaluate("random", "CartPole-v1", 1)
    (tmp_path / "random").rename("logs")
    assert len(pr.evaluate("random", "CartPole-v1", 1)) == 1


def test_the_name_of_a_file_is_never_imported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trap.py").write_text("raise RuntimeError")
    shutil.copy(CARTPOLE, "trap:act")
    assert pr.evaluate("trap:act", "CartPole-v1", 1, max_steps=99, backend="numpy").returns == [99]
    plan = write_plan(tmp_path, models="*:act", envs="CartPole-v1", rescore=0, episodes=1)
    assert not pr.sweep(plan, workers=1).failures
    (tmp_path / "trap:act").unlink()
    ((row,),) = (board.rows for board in read_boards([tmp_path / "plan.sqlite"])[0])
    assert "no such model file" in cli.run(*shlex.split(replay_command(row.entry.provenance))[1:]).err


@pytest.mark.parametrize("command", ["check", "pack", "inspect", "verify", "bench", "diagnose"])
def test_a_command_that_needs_a_model_says_so(command, tmp_path):
    done = cli.run(command, "random", *(["-o", tmp_path / "out.onnx"] if command == "pack" else []))
    assert (done.code, "random play can only be played" in " ".join(done.err.split())) == (2, True)


@pytest.mark.parametrize("needs_model", [pr.Agent, pr.check, pr.diagnose])
def test_a_function_that_needs_a_model_says_so(needs_model):
    with pytest.raises(pr.PolicyRunnerError, match="lean: a function can only be played"):
        needs_model(lean, "CartPole-v1")


@pytest.mark.parametrize("policy", ["random", lean, lambda obs: 0])
def test_a_result_is_saved_reported_and_replayed(policy, tmp_path):
    result = pr.evaluate(policy, "CartPole-v1", 3, contract="mask.use=false", max_steps=50)
    for name in ("result.json", "result.csv"):
        result.save(tmp_path / name)
        assert pr.Result.load(tmp_path / name) == result
    assert cli.run("report", tmp_path / "result.csv", "-o", tmp_path / "page.html").code == 0
    assert "None" not in f"{result}{result._repr_html_()}"
    if policy in ("random", lean):
        assert replayed(result.provenance, 3)["provenance"] == result.provenance
    else:
        assert replay_command(result.provenance) is None


def test_a_mixed_team_from_the_command_line_and_its_replay(tmp_path):
    rock = saved(tmp_path / "rock.onnx", hand("rock"))
    flags = ["--env", HANDS, "-n", 9, "--backend", "numpy", "--json"]
    found = json.loads(cli.run("eval", rock, "--agent", "left=random", *flags).out)
    assert set(found["agent_returns"]["left"]) == {-1, 0, 1}
    assert replayed(found["provenance"], 9)["agent_returns"] == found["agent_returns"]
    found = json.loads(cli.run("compare", "random", f"{__name__}:paper", "--opponent", rock, *flags).out)
    assert found["candidates"][0]["result"]["returns"] == [1] * 9


def test_robustness_and_a_recording_of_baselines(tmp_path):
    found = pr.robustness([lean, "random"], "CartPole-v1", 4, action_noise=[1], noise=[1], max_steps=99)
    assert [each.difference < -30 for each in found.conditions if each.kind == "action_noise"] == [
        True,
        False,
    ]
    pr.evaluate(lean, "CartPole-v1", 1, max_steps=9, record=tmp_path / "steps.npz")
    with np.load(tmp_path / "steps.npz") as steps:
        assert steps["action"].tolist() == list(map(lean, steps["obs"]))


@pytest.mark.parametrize("wrapper", ["time_feature", ("frame_skip", {"skip": 8})])
def test_random_play_gets_the_task_of_a_checkpoint(wrapper, tmp_path):
    skips = wrapper != "time_feature"
    model = saved(tmp_path / "a.onnx", declaring("Pendulum-v1", 4 - skips, wrapper, g=2.0))
    found = pr.compare("random", [model, lambda obs: obs[:-2]], episodes=2, backend="numpy")
    assert found.baseline.lengths.tolist() == [25 if skips else 200] * 2
    assert found.baseline.provenance["env_settings"]["kwargs"] == {"g": 2.0}
    if skips:
        assert replay_command(found.baseline.provenance) is None
    else:
        assert replayed(found.baseline.provenance, 2)["returns"] == found.baseline.returns.tolist()
    (plan := tmp_path / "plan.toml").write_text('models = ["random", "*.onnx"]\nepisodes = 2\nrescore = 0')
    assert not pr.sweep(plan, workers=1).failures
    query = "SELECT return FROM episodes JOIN entries USING (fingerprint) WHERE model = 'random' ORDER BY 1"
    assert select(tmp_path / "plan.sqlite", query) == [(each,) for each in sorted(found.baseline.returns)]


def test_a_robot_needs_gains_from_somewhere(tmp_path):
    pytest.importorskip("mujoco")
    robot = ROOT / "examples" / "robot"
    options = {"episodes": 2, "max_steps": 20, "backend": "numpy"}
    with pytest.raises(pr.PolicyRunnerError, match="random on "):
        pr.evaluate("random", robot / "pup.xml", **options)
    alone = pr.evaluate("random", robot / "pup.xml", env_kwargs={"settings": robot / "pup.toml"}, **options)
    pr.pack(robot / "pup.onnx", robot / "pup.xml", tmp_path / "pup.onnx", contract=robot / "pup.toml")
    found = pr.compare("random", tmp_path / "pup.onnx", robot / "pup.xml", **options)
    assert found.baseline.returns.tolist() == alone.returns.tolist()


def test_baselines_in_a_sweep_are_ranked_resumed_and_replayed(tmp_path):
    checkpoint(tmp_path / "a.onnx", 2)
    options = {"backend": ["numpy", "onnxruntime"], "deterministic": [True]}
    plan = write_plan(
        tmp_path, models=["random", f"{__name__}:plus_one", "*.onnx"], options=options, rescore=0
    )
    assert not pr.sweep(plan, workers=2).failures
    (board,) = read_boards([tmp_path / "plan.sqlite"])[0]
    rows = {row.entry.label: row for row in board.rows}
    assert len(rows) == 4
    assert replayed(rows[f"{__name__}:plus_one"].entry.provenance, 6)["returns"] == returns(range(6), 1)
    expected = pr.evaluate("random", toy.ID, 6).returns.tolist()
    assert replayed(rows["random"].entry.provenance, 6)["returns"] == expected
    before = select(tmp_path / "plan.sqlite", "SELECT * FROM episodes")
    command = [sys.executable, "-m", "policyrunner", "sweep", plan, "--workers", "1"]
    subprocess.run(command, env=ENVIRONMENT, check=True, capture_output=True)
    assert select(tmp_path / "plan.sqlite", "SELECT * FROM episodes") == before


def test_a_database_tells_functions_apart_by_what_they_hold(tmp_path):
    def play(choice):
        found = pr.compare("random", lambda obs: choice, HANDS, 2, opponent=paper, database=tmp_path / "db")
        return found.candidates[0].result.mean, len(select(tmp_path / "db", "SELECT * FROM episodes"))

    assert [play(0), play(2), play(0)] == [(-1, 4), (1, 6), (-1, 6)]


def test_the_sum_of_a_zero_sum_game_passes_for_no_score(tmp_path):
    done = cli.run("eval", "random", "--env", HANDS, "-n", 30, "--min-return", 0)
    assert "--min-return tests the sum over the agents" in done.err
    left = pr.evaluate("random", HANDS, 30).agent_returns["left"]
    low, high = scipy.stats.ttest_1samp(left, 0).confidence_interval()
    assert f"left: mean {np.mean(left):.4g}, interval {low:.4g} to {high:.4g}" in done.out
    plan = write_plan(tmp_path, models=["random", f"{__name__}:paper"], envs=HANDS, rescore=0)
    assert "says nothing in a zero-sum game" in str(pr.sweep(plan, workers=1))
