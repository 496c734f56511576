"""The options that functions and commands share."""

import dataclasses
import inspect
import json
import re
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest
import typer

import policyrunner as pr
from policyrunner.cli.main import build_app
from policyrunner.envs.options import RunOptions
from tests.evaluation.toys import Echo, echo, saved
from tests.support.cli import run

FIELDS = {field.name for field in dataclasses.fields(RunOptions)}


@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("evaluate", {"policy", "env", "render", "video", "video_episodes", "record", "minari", "outputs"}),
        (
            "compare",
            {"baseline", "candidates", "env", "confidence", "margin", "opponent", "side", "database"},
        ),
        ("robustness", {"policy", "env", "noise", "action_noise", "delay", "vary", "hold", "database"}),
        ("tournament", {"players", "env", "side", "database"}),
        ("diagnose", {"policy", "env"}),
        ("rollout", {"policy", "env", "outputs"}),
        ("verify", {"policy", "env", "reference", "backends", "samples", "tolerance"}),
    ],
)
def test_no_parameter_is_lost_for_want_of_a_field(name, own):
    assert inspect.signature(getattr(pr, name)).parameters.keys() - FIELDS == own


@pytest.mark.parametrize("name", ["evaluate", "compare", "robustness"])
def test_the_functions_that_score_take_every_option(name):
    assert inspect.signature(getattr(pr, name)).parameters.keys() >= FIELDS


def test_what_an_agent_was_built_from_need_not_reach_the_workers():
    class Statistics(dict):
        def __reduce__(self):
            return Statistics, (threading.Lock(),)

    options = {"normalize": Statistics(mean=[5], var=[1]), "env_kwargs": {"offset": 5}, "backend": "numpy"}
    result = pr.evaluate(echo(), Echo, 2, workers=2, contract="action.decode=clip", **options)
    assert result.returns == pytest.approx([0, 0], abs=1e-4)


def test_the_compare_command_keeps_info_and_hands_on_the_cluster(tmp_path):
    model = saved(echo(), tmp_path / "echo.onnx")
    command = ["compare", model, model, "--env", "tests.evaluation.toys:Echo", "--backend", "numpy", "-n", 2]
    answer = json.loads(run(*command, "--workers", 1, "--info", "steps", "--json").out)
    for side in (answer["baseline"], *answer["candidates"]):
        assert side["result"]["info"] == {"steps": [10, 10]}
    refused = run(*command, "--ray", "auto", "--workers", 2)
    assert (refused.code, "either workers or ray" in refused.err) == (2, True)


@pytest.mark.parametrize("command", [[], *([name] for name in typer.main.get_command(build_app()).commands)])
def test_help_shows_no_type_beside_a_switch(command):
    done = run(*command, "--help")
    assert "--help" in done.out
    assert "bool" not in done.out.lower()


def test_help_lists_the_commands_in_the_order_of_the_readme():
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    table = "\n".join(line for line in readme.splitlines() if line.startswith("| `"))
    listed = re.findall(r"^\W (\w+)  ", run("--help").out, re.MULTILINE)
    assert listed == re.findall(r"`([a-z]+) [A-Z]", table)
    assert len(listed) == 12


def test_the_version_switch_prints_the_version():
    assert run("--version").out == f"policyrunner {pr.__version__}\n"


@pytest.mark.parametrize("command", [["check"], ["pack", "-o", "unwritten.onnx"]])
def test_an_envs_flags_need_an_env(command, tmp_path):
    done = run(*command, saved(echo(), tmp_path / "echo.onnx"), "--env-kwarg", "g=1")
    assert (done.code, "need it" in done.err) == (2, True)


def test_inspect_does_not_write_its_page_and_the_model_to_one_file(tmp_path):
    done = run(
        "inspect", saved(echo(), tmp_path / "m.onnx"), "--html", tmp_path / "x", "--save", tmp_path / "x"
    )
    assert (done.code, "name the same file" in done.err, (tmp_path / "x").exists()) == (2, True, False)


def test_a_bug_of_ours_surfaces_as_it_is(monkeypatch, tmp_path):
    monkeypatch.setattr(pr, "pack", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run("pack", saved(echo(), tmp_path / "m.onnx"), "-o", tmp_path / "packed.onnx")


def test_ctrl_c_ahead_of_the_command_exits_with_130(monkeypatch):
    monkeypatch.setattr(typer.main, "get_command", Mock(side_effect=KeyboardInterrupt))
    assert run("--version").code == 130


def test_a_prompt_can_complete_the_public_names():
    assert {"evaluate", "Agent", "Limits", "__version__"} <= set(dir(pr))
