"""What a message offers is taken from its text and applied, and then it works."""

import ast
import importlib
import json
import re
import shlex
import sys
import types
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import policyrunner as pr
from policyrunner.envs import wrappers
from policyrunner.envs.options import RunOptions
from policyrunner.envs.source import EnvSource
from tests.envs.toys import DISABLED, NEXT, Countdown, Native, Shifts, in_mode, linear, steady
from tests.evaluation.sweeps import toy
from tests.evaluation.sweeps.plans import checkpoint, returns
from tests.evaluation.toys import CARTPOLE, PENDULUM, Echo, echo, saved
from tests.support.cli import run
from tests.support.models import judge, model, normal

pytestmark = pytest.mark.filterwarnings("ignore:.*(out of date|assumed|precision lowered)")

QUICK = "-n 2 --max-steps 3 --backend numpy"
ECHO = "--env tests.evaluation.toys:Echo"
RPS = "--env pettingzoo:classic/rps-v2"
SILENT = "inputs.obs.scale=0"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A working folder with small models, and a registry and import path that are put back."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for file in (CARTPOLE, PENDULUM):
        Path(file.name).write_bytes(file.read_bytes())
    saved(echo(), "echo.onnx")
    saved(linear(*[[0]] * 4), "four.onnx")
    for name in ("rock.onnx", "opponent.onnx"):
        saved(linear(*[[0, 0, 0]] * 4, bias=[1, 0, 0]), name)


def command(line):
    return run(*shlex.split(line))


def offered(pattern, text):
    found = re.search(pattern, str(text))
    assert found, text
    return found[1]


def refusal(function, *arguments, **options):
    with pytest.raises(pr.PolicyRunnerError) as caught:
        function(*arguments, **options)
    return str(caught.value)


# A command with a gap, what fills the gap wrongly, what to take from the message, and how that fills it.
COMMANDS = [
    ("eval cartpole.onnx --env {}", "Cartpol-v1", r"did you mean '(.*)'", "{}"),
    ("eval pendulum.onnx --env {}", "Pendulum-v0", r"the current one is (\S+)", "{}"),
    ("eval cartpole.onnx --env {}", "builtins:dict", r"an id such as '(.*?)'", "{}"),
    ("eval pendulum.onnx --env Pendulum-v1 --env-kwarg {}", "g", r"such as (\S+)", "{}"),
    (f"eval four.onnx {ECHO} --wrapper {{}}", "FrameStack", r"such as ('.*')", "{}"),
    (f"eval four.onnx {ECHO} --wrapper {{}}", "'a:B(f())'", r"such as ('.*')", "{}"),
    (f"eval echo.onnx {ECHO} --wrapper gymnasium.wrappers:{{}}", "Clipaction", r"mean '(.*)'", "{}"),
    (f"eval echo.onnx {ECHO} --record steps{{}}", ".csv", r"saved as (\S+);", "{}"),
    (f"eval echo.onnx {ECHO} --out result{{}}", ".txt", r"end the name in (\S+)", "{}"),
    (f"eval echo.onnx {ECHO} --out result{{}}", ".txt", r"end the name in \S+ or (\S+)", "{}"),
    (f"eval echo.onnx {ECHO} --record s.npz {{}}", "--workers 2", r"drop workers()", ""),
    (f"compare echo.onnx echo.onnx {ECHO} --confidence {{}}", "95", r"such as (\S+)", "{}"),
    (f"eval echo.onnx {ECHO} {{}}", "--ray nowhere", r"or use (\S+) for local", "{} 1"),
]
WITH_EXTRAS = [
    ("envpool", "eval cartpole.onnx --env envpool:{}", "Cartpol-v1", r"did you mean '(.*)'", "{}"),
    (
        "envpool",
        "eval cartpole.onnx --env envpool:CartPole-v1 {}",
        "--env-kwarg seed=3",
        r"from (\S+);",
        "{} 3",
    ),
    ("pettingzoo", f"eval rock.onnx {RPS} --agent {{}}", "rock.onnx", r"such as (\S+)", "{}"),
    ("pettingzoo", f"eval rock.onnx {RPS} --agent {{}}=rock.onnx", "player1", r"mean '(.*)'", "{}"),
    ("imageio_ffmpeg", "eval cartpole.onnx --env CartPole-v1 --video v{}", ".avi", r"saved as (\S+)", "{}"),
    (
        "imageio_ffmpeg",
        "eval cartpole.onnx --env CartPole-v1 --video-episode worst {}",
        "",
        r"it needs (\S+) FILE",
        "{} v.gif",
    ),
    (
        "imageio_ffmpeg",
        "eval cartpole.onnx --env CartPole-v1 --video v.gif --video-episode {}",
        "last",
        r"choose from (\w+)",
        "{}",
    ),
]


@pytest.mark.parametrize(
    ("extra", "line", "wrong", "pattern", "right"), [(None, *row) for row in COMMANDS] + WITH_EXTRAS
)
def test_a_command_runs_with_what_its_refusal_offers(extra, line, wrong, pattern, right):
    if extra:
        pytest.importorskip(extra)
    if "CartPole-v1 --video" in line:
        pytest.importorskip("pygame")
    refused = command(f"{line.format(wrong)} {QUICK}")
    assert refused.code == 2
    done = command(f"{line.format(right.format(offered(pattern, refused.err)))} {QUICK}")
    assert done.code == 0, done.err


@pytest.mark.skipif(sys.platform != "linux", reason="only there is a missing display noticed")
def test_a_video_in_place_of_a_window(monkeypatch):
    pytest.importorskip("imageio_ffmpeg")
    pytest.importorskip("pygame")
    line = f"eval cartpole.onnx --env CartPole-v1 {QUICK}"
    with monkeypatch.context() as patch:
        for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
            patch.delenv(name, raising=False)
        flag = offered(r"use (\S+) FILE instead", command(f"{line} --render").err)
    assert command(f"{line} {flag} v.gif").code == 0
    assert Path("v.gif").read_bytes().startswith(b"GIF")


def test_the_flags_for_one_episode_play_the_one_that_failed():
    line = f"eval echo.onnx {ECHO} --backend numpy --workers 1 -n 8 --env-kwarg trouble_seed=5"
    flags = offered("alone, use (.*)", command(f"{line} --env-kwarg trouble=raise").err)
    assert "seed 5, step 0" in command(f"{line} --env-kwarg trouble=raise {flags}").err
    assert json.loads(command(f"{line} {flags} --json").out)["seeds"] == [5]


@pytest.mark.parametrize(
    ("env", "module", "pattern"),
    [
        ("HalfCheetahBulletEnv-v0", "pybullet_envs_gymnasium", r"write it as (\S+)"),
        ("Maze-v0", "mazes", r"write (MODULE:ID)"),
    ],
)
def test_an_id_is_found_once_its_module_is_named(env, module, pattern, monkeypatch):
    text = offered(pattern, command(f"eval echo.onnx --env {env}").err)
    Path(f"{module}.py").write_text(
        f"import gymnasium\ngymnasium.register({env!r}, 'tests.evaluation.toys:Echo')"
    )
    importlib.invalidate_caches()
    try:
        assert (
            command(f"eval echo.onnx --env {text.replace('MODULE:ID', f'{module}:{env}')} {QUICK}").code == 0
        )
    finally:
        gym.registry.pop(env, None), sys.modules.pop(module, None)


def test_a_file_is_imported_as_the_message_spells_it():
    Path("sim").mkdir()
    Path("sim/my_envs.py").write_text("from tests.evaluation.toys import Echo")
    name = offered(r"sim/my_envs.py as (\S+)", command("eval echo.onnx --env sim/my_envs.py:Echo").err)
    assert command(f"eval echo.onnx --env {name}:Echo {QUICK}").code == 0


def test_the_current_version_of_an_env_that_cannot_be_made():
    pytest.importorskip("mujoco")
    current = offered(r"the current version is (\S+)", refusal(EnvSource, "Hopper-v3"))
    assert EnvSource(current).action_space.shape == (3,)


def test_the_id_that_is_offered_for_atari_takes_its_preprocessing():
    pytest.importorskip("ale_py")
    pytest.importorskip("cv2")
    game = offered(r"an id such as (\S+)", command("eval cartpole.onnx --env CartPole-v1 --atari").err)
    assert EnvSource(game, RunOptions(atari=True)).observation_space.shape == (4, 84, 84)


def test_the_examples_of_arguments_are_taken():
    text = refusal(pr.evaluate, PENDULUM, "Pendulum-v1", env_kwargs=["g=1"])
    source = EnvSource("Pendulum-v1", RunOptions(env_kwargs=ast.literal_eval(offered("such as (.*)", text))))
    assert source.make().unwrapped.g == 9.81
    keys = ast.literal_eval(offered("such as (.*)", refusal(pr.evaluate, steady(), Countdown, info_keys="x")))
    walker = type("Walker", (Countdown,), {"step": lambda self, _: (self.observe(), 0, True, False, info)})
    info = {"x_position": 2}
    assert pr.evaluate(steady(), walker, 1, info_keys=keys).info == {"x_position": [2]}


def test_a_ready_agent_is_built_as_the_refusals_say():
    assert "Agent(model, env)" in refusal(pr.evaluate, steady(), Echo)
    agent = pr.Agent(echo(), Echo, backend="numpy")
    name = offered(r"settled (\w+); pass that to Agent", refusal(pr.evaluate, agent, Echo, contract=SILENT))
    silenced = pr.Agent(echo(), Echo, backend="numpy", **{name: SILENT})
    assert pr.evaluate(agent, Echo, 1).mean == pytest.approx(0, abs=1e-6)
    assert {step.action[0] for step in pr.rollout(silenced, Echo)} == {0}


def test_a_vecnormalize_is_given_as_statistics():
    statistics = types.SimpleNamespace(mean=np.float64([50]), var=np.float64([4]))
    live = type("VecNormalize", (Echo,), {"env_method": None})()
    vars(live).update(obs_rms=statistics, norm_obs=True, norm_reward=True, epsilon=0.0, clip_obs=10.0)
    name = offered(r"any VecNormalize as (\w+)=", refusal(pr.evaluate, echo(), live))
    result = pr.evaluate(echo(), lambda: Echo(offset=50, scale=2), 2, backend="numpy", **{name: live})
    assert result.mean == pytest.approx(0, abs=1e-3)


def test_many_agents_are_played_and_recorded_as_the_refusals_say():
    pattern = offered("such as '(.*)'", refusal(pr.evaluate, {"blue": steady()}, Shifts))
    assert pr.evaluate({"blue": steady(), pattern: steady()}, Shifts, 1).mean == 6 + 4 + 3
    wrapper = offered(r"--wrapper '(.*)'", refusal(pr.evaluate, steady(), Shifts, record="s.npz"))
    pr.evaluate(steady(), Shifts, 1, wrappers=[wrapper], record="s.npz")
    assert np.load("s.npz")["reward"].tolist() == [1] * 6


def test_envs_whose_episodes_cannot_be_rerun_are_replaced_as_the_notes_say():
    def lengths(env, episodes=3, seed=0):
        result = pr.evaluate(linear(*[[0, 0]] * 4), env, episodes, seed=seed, backend="numpy")
        return result.lengths.tolist(), " ".join(result.notes)

    kind = offered(r"or a (\w+) or", lengths(gym.make_vec("CartPole-v1", 2))[1])
    played, _ = lengths(getattr(gym.vector, kind)([lambda: gym.make("CartPole-v1")] * 2))
    assert lengths("CartPole-v1", 1, seed=2) == (played[2:], "")
    pool = pytest.importorskip("envpool").make_gymnasium("CartPole-v1", num_envs=2)
    by_id = offered("its id as '(.*)'", lengths(pool)[1]).replace("ID", "CartPole-v1")
    assert lengths(by_id, 1, seed=2) == (lengths(by_id)[0][2:], "")


def test_envs_that_cannot_be_played_are_given_as_the_refusals_say():
    env = Countdown()
    assert "pass the env itself" in refusal(pr.evaluate, steady(), lambda: env, 2)
    assert "a function that makes one env" in refusal(pr.evaluate, steady(), env, 2, workers=2)
    for source, workers in ((env, 1), (Countdown, 2)):
        assert pr.evaluate(steady(), source, 2, workers=workers).returns.tolist() == [3, 3]

    def native(mode):
        return Native(SyncVectorEnv([lambda: Countdown((1, 5))] * 2, **in_mode(mode)))

    assert "another autoreset_mode" in refusal(pr.evaluate, steady(), native(DISABLED), 2)
    assert pr.evaluate(steady(), native(NEXT), 2).returns.tolist() == [1, 5]


@pytest.mark.filterwarnings("ignore:.*changes rewards")
def test_a_wrapper_makes_one_number_of_several_rewards():
    env = type("Objectives", (Countdown,), {"pay": lambda self, _: np.float64([1, 2])})
    assert "a wrapper must make one number" in refusal(pr.evaluate, steady(), env)
    assert (
        pr.evaluate(steady(), env, 1, wrappers=lambda env: gym.wrappers.TransformReward(env, sum)).mean == 9
    )


def test_an_env_is_made_in_the_render_mode_that_is_asked_for():
    pytest.importorskip("imageio_ffmpeg")
    pytest.importorskip("pygame")
    options = {"max_steps": 2, "backend": "numpy", "video": "v.gif"}
    text = refusal(pr.evaluate, CARTPOLE, gym.make("CartPole-v1"), 1, **options)
    pr.evaluate(CARTPOLE, gym.make("CartPole-v1", render_mode=offered("mode='(.*)'", text)), 1, **options)
    assert Path("v.gif").read_bytes().startswith(b"GIF")


HISTORY = {"length": 2, "order": "oldest_first", "layout": "last_axis", "fill": "zeros"}


def test_our_wrappers_are_used_as_their_refusals_say():
    text = refusal(wrappers.ObservationHistory, gym.make("FrozenLake-v1"), **HISTORY)
    flat = getattr(gym.wrappers, offered(r"gymnasium's (\w+) first", text))(gym.make("FrozenLake-v1"))
    assert wrappers.ObservationHistory(flat, **HISTORY).reset(seed=0)[0].nonzero()[0].tolist() == [16]
    for module, env in ((wrappers, SyncVectorEnv([Countdown])), (wrappers.vector, Countdown())):
        other = offered(r"take it from (\S+)", refusal(module.ObservationHistory, env, **HISTORY))
        obs, _ = importlib.import_module(other).ObservationHistory(env, **HISTORY).reset(seed=0)
        assert obs.ravel().tolist() == [0, 0, 0, 3]
    policy = linear(*[[0]] * 2, *[[1]] * 3)
    text = offered(r"such as Box(.*)", refusal(wrappers.CommandPolicy, Countdown(), policy, 3))
    commanded = wrappers.CommandPolicy(
        Countdown(), policy, spaces.Box(*ast.literal_eval(text)), backend="numpy"
    )
    commanded.reset()
    assert commanded.step(np.float32([0.25] * 3))[1] == 0.75


def test_a_vector_env_that_repeats_actions_is_made_as_the_refusal_says():
    in_mode(DISABLED)  # which skips where no vector env resets single lanes
    text = refusal(wrappers.vector.RepeatAction, gym.make_vec("CartPole-v1", 2), 3)
    made = gym.make_vec("CartPole-v1", 2, vectorization_mode=offered("vectorization_mode='(.*?)'", text))
    (env := wrappers.vector.RepeatAction(made, 3)).reset(seed=0)
    assert env.step(np.int64([0, 1]))[1].tolist() == [3, 3]


def test_verify_passes_with_the_flags_that_it_asks_for():
    obs = normal(12, 3)
    np.savez("r.npz", obs=obs, action=2 * judge(PENDULUM, {"obs": (obs - 1) / 2})["action"])
    Path("s.json").write_text('{"mean": [1, 1, 1], "var": [4, 4, 4], "epsilon": 0}')
    line = "verify pendulum.onnx --backend numpy --samples 4"
    failed = command(f"{line} --reference r.npz")
    env, statistics = (offered(text, failed.out) for text in (r"give (--\w+),", r"statistics with (--\w+)"))
    assert failed.code == 1
    assert command(f"{line} --reference r.npz {env} Pendulum-v1 {statistics} s.json").code == 0
    line += " --env-kwarg g=5"
    line += f" {offered(r'give (--[a-z]+)', command(line).err)} Pendulum-v1 --tolerance"
    assert command(f"{line} {offered(r'such as (.*)', command(f'{line} 2').err)}").code == 0


def test_a_file_that_the_judge_refuses_is_verified_against_the_trainer():
    text = "(double[N, 1, 4] x) => (double[N, 1, 4] y) { y = Conv(x, w) }"
    line = f"verify {saved(model(text, w=np.full((1, 1, 1), 0.5)), 'm.onnx')} --backend numpy --samples 4"
    np.savez("r.npz", obs=normal(9, 1, 4), action=normal(9, 1, 4) / 2)
    assert command(f"{line} {offered(r'trainer with (.*)', command(line).err)} r.npz").code == 0


def test_open_sizes_are_settled_as_verify_and_bench_say():
    text = "(float[N, T] x) => (float[N, 131] y) { y = Reshape(x, prime) }"
    line = f"verify {saved(model(text, prime=np.int64([0, 131])), 'm.onnx')} --backend numpy --samples 4"
    setting = offered(r"(--set \S+),\.\.\.", command(line).err)
    assert command(f"{line} {setting},131").code == 0

    saved(model("(float[N, T] x) => (float[N, T] y) { y = Tanh(x) }"), "open.onnx")
    timing = "--backend numpy --batch 1 --seconds 0.001"
    name = offered("`policyrunner (.*)`", command(f"bench open.onnx {timing}").err)
    assert command(f"{name} open.onnx {ECHO} --out packed.onnx").code == 0
    assert command(f"bench packed.onnx {timing}").code == 0


TOP = "episodes = 2\nrescore = 0\noptions.backend = 'numpy'\n"
TOY = f"envs = '{toy.ID}'\n"
MODEL = "[[models]]\npath = 'a.onnx'\n"


@pytest.mark.parametrize(
    ("plan", "wrong", "pattern", "right"),
    [
        ("[[models]]\npath = 'cartpole.onnx'\n{}", "", r"such as (envs = '.*?')", "{}"),
        (f"{TOY}{MODEL}set = '{{}}'", "clip", r"such as (\S+)", "{}"),
        (f"{TOY}{MODEL}{MODEL}set = 'action.decode=tanh'\n{{}}", "", r"its own `(\w+)`", "{} = 'other'"),
        (
            f"{MODEL}[[envs]]\nid = '{toy.ID}'\n[[envs]]\nid = '{toy.ID}'\n{{}}",
            "",
            r"own `(\w+)`",
            "{} = 'b'",
        ),
        (f"{TOY}{{}} = 3\n{MODEL}", "sead", r"did you mean '(\w+)'", "{}"),
        (f"{TOY}models = {{}}", '"runs\\model.onnx"', r"in (')single quotes'", "{0}runs\\model.onnx{0}"),
        (f"{TOY}[[models]]\npath = 'numbered/<step>.onnx'\nmethod = '<{{}}>'", "stp", r"mean '(\w+)'", "{}"),
        (
            f"{TOY}{{}}",
            f"set = 'action.decode=clip'\n{MODEL}",
            r"belongs under (\S+)",
            "{}\npath = 'a.onnx'\nset = 'action.decode=clip'",
        ),
    ],
)
def test_a_plan_is_swept_with_what_its_refusal_offers(plan, wrong, pattern, right):
    for name in ("a.onnx", "runs/model.onnx", "numbered/1.onnx"):
        checkpoint(Path(name), 1)
    plan = plan.replace("<", "{{").replace(">", "}}")  # a path's fields, as against the gap
    Path("plan.toml").write_text(TOP + plan.format(wrong))
    text = offered(pattern, refusal(pr.sweep, "plan.toml"))
    Path("plan.toml").write_text(TOP + plan.format(right.format(text)))
    standings = pr.sweep("plan.toml")
    assert (standings.played > 0, standings.failures) == (True, [])


def test_a_sweeps_warning_says_where_its_setting_goes_and_its_database_is_reported():
    checkpoint(Path("run/model.onnx"), 1)
    Path("run/vecnormalize.json").write_text('{"mean": [0], "var": [4], "epsilon": 0}')
    Path("plan.toml").write_text(plan := f"{TOP}{TOY}[[models]]\npath = 'run/model.onnx'\n")
    with pytest.warns(pr.PolicyRunnerWarning) as caught:
        pr.sweep("plan.toml")
    (text,) = (str(each.message) for each in caught if "--normalize" in str(each.message))
    key, file = offered(r"in a plan, `(\w+)` under", text), offered(r"--normalize (\S+json)", text)
    Path("plan.toml").write_text(f"{plan}{key} = '{file}'")
    assert pr.sweep("plan.toml").result("run/model.onnx").returns.tolist() == returns([0, 1], 1, weight=0.5)

    database = offered(r"by default (\S+)", command("report plan.toml").err).replace("PLAN", "plan")
    assert json.loads(command(f"report {database} --json").out)["entries"] == 1
