import json
import sys
import warnings
from pathlib import Path

import gymnasium as gym
import onnx
import pytest
from gymnasium.spaces import Box, Discrete

import policyrunner as pr
from policyrunner.policies.compat import tomllib
from tests.agents.driving import free
from tests.support import cli, corpus
from tests.support.models import mlp

POLICIES = Path(__file__).parents[2] / "examples" / "policies"
CARTPOLE, PENDULUM = POLICIES / "cartpole.onnx", POLICIES / "pendulum.onnx"


@pytest.mark.parametrize(
    "env",
    [
        "CartPole-v1",
        "gymnasium.envs:CartPole-v1",
        "gymnasium.envs.classic_control:CartPoleEnv",
        lambda: gym.make("CartPole-v1"),
        gym.make("CartPole-v1"),
        (free(4), Discrete(2)),
    ],
)
def test_any_form_of_env(env):
    report = pr.check(CARTPOLE, env, backend="numpy")
    assert (report.ok, report.backend, report.contract.action[""].decode) == (True, "numpy", "argmax")


def test_an_id_that_only_envpool_has():
    pytest.importorskip("envpool")
    assert pr.check(mlp(50, 3), "envpool:Catch-v0", backend="numpy").ok


def test_mismatches_are_reported_not_raised():
    report = pr.check(PENDULUM, "CartPole-v1")
    assert (report.ok, bool(report), len(report.problems)) == (False, False, 2)


@pytest.mark.filterwarnings("error")
def test_assumptions_are_in_the_report_once_and_nowhere_else():
    report = pr.check(mlp(3, 1, last="Tanh"), "Pendulum-v1", backend="numpy")
    assert len(report.warnings) == str(report).count("so it is rescaled") == 1


def test_an_env_s_own_warnings_pass_through():
    def noisy():
        warnings.warn("from the env", RuntimeWarning, stacklevel=1)
        return gym.make("CartPole-v1")

    with pytest.warns(RuntimeWarning, match="from the env"):
        assert pr.check(CARTPOLE, noisy, backend="numpy").warnings == []


def test_long_lists_and_numbers_are_shown_briefly():
    settings = {"inputs.obs.scale": 1 / 3, "joints.model": list("abcdefghi")}
    shown = str(pr.check(CARTPOLE, "CartPole-v1", contract=settings, backend="numpy"))
    assert "scale=0.333333\n" in shown
    assert 'model=["a", "b", "c", ... 9 in all]' in shown


def test_what_an_agent_would_refuse_is_not_ok():
    assert (
        "no distribution" in pr.check(mlp(3, 1), (free(3), Box(-1, 1, (1,))), deterministic=False).problems[0]
    )


def test_the_command_exits_by_the_verdict():
    fits, misfits = (
        cli.run("check", CARTPOLE, "--env", env, "--json") for env in ("CartPole-v1", "Pendulum-v1")
    )
    assert (fits.code, json.loads(fits.out)["ok"], misfits.code, json.loads(misfits.out)["ok"]) == (
        0,
        True,
        1,
        False,
    )
    assert cli.run("check", CARTPOLE).code == 1
    assert cli.run("check", CARTPOLE, "--env", "CartPole-v1", "--set", "action.decod=clip").code == 2
    assert cli.run("check", CARTPOLE, "--wrapper", "a:B").code == 2


def test_the_suggested_wrapper_works(tmp_path):
    onnx.save(mlp(12, 2), path := tmp_path / "stacked.onnx")
    wrapper = cli.run("check", path, "--env", "CartPole-v1").out.split("--wrapper ")[1].split("'")[1]
    assert cli.run("check", path, "--env", "CartPole-v1", "--wrapper", wrapper).code == 0


def test_a_written_contract_stands_alone_and_assumes_nothing(tmp_path):
    file, network = tmp_path / "pendulum.toml", tmp_path / "pendulum.onnx"
    onnx.save(mlp(3, 1, last="Tanh"), network)
    assert cli.run("check", network, "--env", "Pendulum-v1", "--write-contract", file).code == 0
    assert tomllib.loads(file.read_text("utf-8"))["action"]["decode"] == "rescale"
    report = pr.check(network, contract=file, backend="numpy")
    assert (report.ok, report.warnings, report.contract.action_space) == (True, [], Box(-2, 2, (1,)))
    assert "one of the inputs" in cli.run("check", network, "--contract", file, "--write-contract", file).err


def test_a_continuous_policy_that_declares_so_is_not_taken_for_cartpole():
    report = pr.check(corpus.case("wild", "clankers-sb3-metadata")["path"], "CartPole-v1")
    assert "metadata declares" in report.problems[0]


def test_a_playground_policy_walks_in_envpool_with_no_contract():
    pytest.importorskip("envpool")
    path = corpus.case("wild", "playground-t1")["path"]
    result = pr.evaluate(path, "envpool:T1JoystickFlatTerrain-v1", episodes=1, max_steps=200, workers=1)
    assert list(result.lengths) == [200]  # it falls within 75 steps if it stands still


def test_an_agents_env_that_needs_an_extra_names_its_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", None)
    with pytest.raises(ImportError, match=r"pip install 'policyrunner\[envpool\]'"):
        pr.Agent(CARTPOLE, "envpool:CartPole-v1")
