import re
import sys
from pathlib import Path

import pytest
import tomli_w

import policyrunner as pr
from policyrunner.evaluation.sweeps.plan import Env, Models, Plan, PlanOptions, read_plan
from tests.evaluation.sweeps import toy
from tests.evaluation.sweeps.plans import checkpoint, returns, write_plan

SAMPLE = Path(__file__).parents[2] / "samples" / "plan-v1.toml"


def refusal(plan):
    with pytest.raises(pr.PolicyRunnerError) as caught:
        pr.sweep(plan)
    assert caught.value.exit_code == 2
    assert not list(plan.parent.glob("*.sqlite*"))
    return str(caught.value)


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\r"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_the_version_1_sample_reads_however_an_editor_saved_it(tmp_path, encoding, ending):
    (tmp_path / "p.toml").write_text(SAMPLE.read_text(encoding="utf-8"), encoding, newline=ending)
    pattern = r"runs\{run}\model_{step}.onnx"
    assert read_plan(tmp_path / "p.toml") == Plan(
        [Models(pattern, "ppo", "{dir}/norm_{step}.npz", "ppo.toml", ["action.decode=clip"], ["légère"])],
        [
            Env(
                "Pendulum-v1",
                "légère",
                {"g": 5.0},
                ["my:Wrapper(k=2)"],
                False,
                20,
                100,
                True,
                ["x"],
                (-900, 0),
            )
        ],
        PlanOptions([True, False], ["numpy"]),
        episodes=50,
        seed=7,
        rescore=200,
        timeout=60,
        database="scores.sqlite",
        version=1,
    )


def test_the_version_2_sample_reads():
    assert read_plan(SAMPLE.with_name("plan-v2.toml")) == Plan([Models("runs/*.zip")], race=True)


def test_every_unknown_key_and_unfit_value_is_told_at_once(tmp_path):
    models = [{"path": "*.onnx", "normalise": "n.npz"}, {"method": "m"}, 3]
    envs = [{"id": toy.ID, "timeout": 5}]
    message = refusal(
        write_plan(tmp_path, Episodes=3, seed=-1, models=models, envs=envs, options={"backend": []})
    )
    assert "7 problems" in message
    assert "Episodes: unknown key; did you mean 'episodes'?" in message
    assert "seed: expected int >= 0, got -1" in message
    assert "models[0].normalise: unknown key; did you mean 'normalize'?" in message
    assert "models[1].path: this key is missing" in message
    assert "models[2]: expected a string or a table" in message
    assert "envs[0].timeout: unknown key; it belongs at the top of the file" in message


def test_every_name_that_leads_nowhere_is_told_before_anything_starts(tmp_path):
    checkpoint(tmp_path / "a.onnx", 1)
    models = [
        "lost/*.onnx",
        {
            "path": "{run}.onnx",
            "normalize": "lost.npz",
            "contract": "{rum}.toml",
            "set": ["action.decod=x", "y"],
        },
        {"path": "a.onnx", "envs": ["toi"]},
        {"path": "{env}.onnx", "envs": ["{env}"]},
    ]
    envs = [
        {"id": toy.ID, "name": "toy", "score_range": [1, 0]},
        {"id": toy.ID, "name": "toy"},
        {"id": toy.ID, "kwargs": {"gian": 2}},
        "CartPol-v1",
    ]
    message = refusal(write_plan(tmp_path, models=models, envs=envs, options={"backend": "numpi"}))
    for expected in [
        "models[0].path: no file matches 'lost/*.onnx'",
        "lost.npz: no such statistics file",
        "has no field {rum}; did you mean 'run'?",
        "did you mean 'decode'?",
        "'y' has no value",
        "no env 'toi'; did you mean 'toy'?",
        "models[3]: none of the files",
        "envs[0].score_range",
        "envs[1]: another env is called 'toy'",
        "'gian'",
        "did you mean 'CartPole-v1'?",
        "did you mean 'numpy'?",
        "12 problems",
    ]:
        assert expected in message


def test_checkpoints_that_nothing_tells_apart_are_refused(tmp_path):
    checkpoint(tmp_path / "a.onnx", 1), checkpoint(tmp_path / "b.onnx", 2)
    message = refusal(write_plan(tmp_path, models=[{"path": "*.onnx", "method": "ppo"}]))
    assert "a.onnx and b.onnx are the same method, run and step" in message


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = 3\nfuture = true", "plan format version 3 is newer"),
        ('models = "runs\\models\\*.onnx"', "single quotes"),
        ("", "models: this key is missing"),
        ('{"models": []}', "not valid TOML"),
    ],
)
def test_files_that_are_no_plan(tmp_path, text, message):
    (tmp_path / "p.toml").write_text(text)
    assert message in refusal(tmp_path / "p.toml")


def test_a_plan_is_a_file():
    with pytest.raises(pr.PolicyRunnerError, match="got a dict in place of a path"):
        pr.sweep({"models": "*.onnx"})


def test_the_database_is_never_the_plan_or_a_model(tmp_path):
    before = checkpoint(tmp_path / "a.onnx", 1).read_bytes()
    assert "one of the inputs" in refusal(write_plan(tmp_path, database="plan.toml"))
    assert "one of the inputs" in refusal(write_plan(tmp_path, database="a.onnx"))
    assert (tmp_path / "a.onnx").read_bytes() == before


def plan_without_envs(folder, *models):
    stated = {"models": list(models), "episodes": 2, "options": {"backend": "numpy"}}
    (folder / "plan.toml").write_text(tomli_w.dumps(stated))
    return folder / "plan.toml"


def test_the_envs_that_models_name_need_no_listing_and_share_episodes_with_listed_ones(tmp_path):
    checkpoint(tmp_path / "a.onnx", 1)
    standings = pr.sweep(plan_without_envs(tmp_path, {"path": "a.onnx", "envs": toy.ID}))
    assert standings.result("a.onnx", toy.ID).returns.tolist() == returns(range(2), 1)
    assert pr.sweep(write_plan(tmp_path, episodes=2)).played == 0


@pytest.mark.filterwarnings("ignore::policyrunner.PolicyRunnerWarning")
def test_unlisted_envs_may_be_read_from_paths(tmp_path):
    checkpoint(tmp_path / "Pendulum-v1.onnx", 0, inputs=3)
    checkpoint(tmp_path / "MountainCarContinuous-v0.onnx", 0, inputs=2)
    standings = pr.sweep(plan_without_envs(tmp_path, {"path": "{env}.onnx", "envs": "{env}"}))
    assert not standings.failures
    assert [(score.entry.model, score.entry.env) for score in standings.scores] == [
        ("MountainCarContinuous-v0.onnx", "MountainCarContinuous-v0"),
        ("Pendulum-v1.onnx", "Pendulum-v1"),
    ]


def test_without_listed_envs_each_model_must_name_one_that_exists(tmp_path):
    checkpoint(tmp_path / "a.onnx", 1)
    message = refusal(plan_without_envs(tmp_path, {"path": "a.onnx", "envs": "CartPol-v1"}, "a.onnx"))
    assert "2 problems" in message
    assert re.search(r"models\[0\].envs: CartPol-v1: .*did you mean 'CartPole-v1'", message)
    assert "models[1]: 'a.onnx' has no env to play" in message


@pytest.mark.skipif(sys.platform == "win32", reason="its file names hold no colon")
def test_a_files_name_imports_no_module(tmp_path):
    checkpoint(tmp_path / f"{toy.ID}.onnx", 1)
    message = refusal(plan_without_envs(tmp_path, {"path": "{env}.onnx", "envs": "{env}"}))
    assert f"names a module in {toy.ID!r}" in message
