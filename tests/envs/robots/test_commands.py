"""An MJCF file as the env of each command."""

import json
import shlex
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import policyrunner as pr
from policyrunner.evaluation.compare import contrast
from policyrunner.evaluation.diagnose.robots import is_slip, judged, robot_hypotheses
from policyrunner.evaluation.report.replay import replay_command
from tests.envs.robots.test_controller import ROBOT, agent_for, assert_drives_as_trained
from tests.evaluation.sweeps.plans import write_plan
from tests.support.cli import run
from tests.support.robots import (
    JOINTS,
    MJCF,
    POLICY,
    PUBLISHED,
    SERVOS,
    SETTINGS,
    deploy,
    mjcf,
    published,
    run_folder,
)

pytestmark = pytest.mark.filterwarnings("ignore::policyrunner.PolicyRunnerWarning")

BRIEF = {"duration": 0.3, "settings": str(SETTINGS)}


def test_eval_reports_the_walk_and_its_command_repeats_it(tmp_path):
    arguments = [
        "--env-kwarg",
        "command=(0.5, 0, 0)",
        "--env-kwarg",
        "duration=2",
        "--set",
        "robot.damping=0.45",
    ]
    arguments += ["--info", "is_success", "-n", 1, "-o", tmp_path / "r.json"]
    assert "forward_speed: mean 0.4" in run("eval", run_folder(tmp_path), "--env", MJCF, *arguments).out
    result = pr.Result.load(tmp_path / "r.json")
    assert result.info["is_success"] == [True]
    again = run(*shlex.split(replay_command(result.provenance))[1:], "-n", 1, "--json")
    assert json.loads(again.out)["mean"] == result.mean


def test_episodes_repeat_on_any_lanes_and_workers_and_for_a_ready_agent():
    arguments = BRIEF | {"push": 0.3, "push_interval": 0.1, "latency": 0.01}
    plain = pr.evaluate(POLICY, MJCF, 4, env_kwargs=arguments).returns.tolist()
    assert len(set(plain)) == 4
    for options in ({"lanes": 1, "reuse_envs": True}, {"workers": 2}):
        assert pr.evaluate(POLICY, MJCF, 4, env_kwargs=arguments, **options).returns.tolist() == plain
    agent = pr.Agent(POLICY, MJCF, contract=arguments.pop("settings"))
    assert pr.evaluate(agent, MJCF, 4, env_kwargs=arguments).returns.tolist() == plain


def test_a_ready_agent_is_refused_by_a_robot_with_another_order(tmp_path):
    swapped = mjcf(tmp_path, '(<motor joint="front_left_hip"/>)(.*)</actuator>', r"\2\1</actuator>")
    with pytest.raises(pr.PolicyRunnerError, match="made for other joints"):
        pr.evaluate(pr.Agent(POLICY, MJCF, contract=SETTINGS, backend="numpy"), swapped)


def test_compared_policies_each_get_their_own_gains(tmp_path):
    firm, soft = run_folder(tmp_path / "firm"), run_folder(tmp_path / "soft", deploy(stiffness=[3] * 8))
    options = {"env_kwargs": {"duration": 0.5}, "backend": "numpy"}
    (found,) = pr.compare(firm, soft, MJCF, 2, **options).candidates
    assert found.result.mean == pr.evaluate(soft, MJCF, 2, **options).mean
    assert found.difference < 0


def test_verify_takes_the_robots_observations():
    found = pr.verify(POLICY, MJCF, samples=8, env_kwargs=BRIEF, backends=["numpy"])
    assert found.ok
    assert "observations of" in str(found)


def test_a_sweep_follows_what_the_files_hold(tmp_path):
    run_folder(tmp_path / "run")
    (tmp_path / "scene.xml").write_text('<mujoco><include file="robot.xml"/></mujoco>')
    (tmp_path / "more.toml").write_text("robot.damping = 0.4")
    env = {"id": "scene.xml", "kwargs": {"duration": 0.1, "settings": "more.toml"}}
    mjcf(tmp_path)

    def sweep(folder=tmp_path):
        plan = write_plan(folder, models="run/exported/*.onnx", envs=[env], episodes=1, rescore=0)
        standings = pr.sweep(plan, workers=1)
        assert not standings.failures
        return standings.played

    assert sweep() == 1
    assert sweep(shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-moved"))) == 0
    mjcf(tmp_path, 'mass="2.1"', 'mass="2.2"')
    assert sweep() == 1
    run_folder(tmp_path / "run", deploy(joint_ids_map=list(range(8))))
    assert sweep() == 1
    (tmp_path / "more.toml").write_text("robot.damping = 0.5")
    assert sweep() == 1


def test_diagnose_names_a_planted_joint_order(tmp_path):
    """`python -m benchmarks robots` plants this and a history layout in a humanoid."""
    options = {"env_kwargs": {"duration": 0.6}, "backend": "numpy"}
    planted = run_folder(tmp_path, deploy(joint_ids_map=list(range(8))))
    best = pr.diagnose(planted, MJCF, 4, **options).best
    assert (best.cause, best.name, best.verdict) == (
        "joint order",
        "use the joint order of Isaac Lab",
        "better",
    )
    assert best.result.mean == pr.evaluate(POLICY, MJCF, 4, contract=SETTINGS, **options).mean


@pytest.mark.parametrize(
    ("before", "after", "verdict", "is_named"),
    [
        ([0.5, 0.6, 0.4], [18, 18.1, 18.2], "better", True),
        ([0.5, 0.6], [12, 19], "stays up", True),
        ([0.5], [19], "stays up", True),
        ([0.5, 15], [12, 19], "too few episodes to tell", False),
        ([0.5, 0.6, 0.4], [2.5, 2.6, 2.41], "better", False),
        ([18, 18.1, 18.2], [18.3, 18.4, 18.51], "better", False),
        ([18, 18.1, 18.2], [0.5, 0.6, 0.4], "worse", False),
    ],
)
def test_a_cause_is_named_only_on_a_verdict(before, after, verdict, is_named):
    def played(returns, falls_below):
        stays = np.greater(returns, falls_below)
        lengths = np.where(stays, 1000, np.multiply(returns, 50))
        fields = {"seeds": range(len(returns)), "success_rate": stays.mean(), "mean": np.mean(returns)}
        return SimpleNamespace(returns=np.array(returns), lengths=lengths, **fields)

    baseline = played(before, 16)
    trial = judged(contrast(baseline, {"change": played(after, 10)}, 0.95)[0], baseline)
    assert (trial.verdict, is_slip(trial)) == (verdict, is_named)


def test_diagnose_has_the_way_back_from_each_slip():
    """Without playing: one of its trials is the agent as it was trained."""
    by_mjcf = {"joints.model": JOINTS, "robot.default_pose": SERVOS["default_pose"]}
    for slip, name in [
        (by_mjcf, "of Isaac Lab, same pose"),
        (
            {"joints.model": JOINTS, "robot.mjcf_order": "default_pose"},
            "of Isaac Lab, new pose",
        ),
        ({"robot.history_layout": "frame", "robot.newest_first": True}, "by term, oldest first"),
        ({"robot.action_scale": 1}, "scale the action by 0.25"),
        ({"terms.phase.cosine_first": True}, "swap the phase's sines and cosines"),
    ]:
        slips = robot_hypotheses(agent_for(POLICY, [SETTINGS, slip]).contract, ROBOT.body)
        (remedy,) = (each for each in slips if each.name.endswith(name))
        assert_drives_as_trained(agent_for(POLICY, [SETTINGS, slip, *remedy.settings]))


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_robots_set_off(name, tmp_path):
    """`python -m benchmarks robots` plays them in full."""
    policy, scene, arguments = published(name, tmp_path)
    result = pr.evaluate(
        policy, scene, 1, env_kwargs=arguments | {"command": (0.5, 0, 0), "duration": 2}, backend="numpy"
    )
    assert result.success_rate == 1
    assert 0.35 < result.info["forward_speed"][0] < 0.65
