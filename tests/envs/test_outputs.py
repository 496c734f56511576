"""`--record`, `--video` and `--render`."""

import functools
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import policyrunner as pr
from policyrunner.evaluation.verify.reference import read_reference
from tests.envs.test_episodes import Forbidding, Spoilt, Unseeded
from tests.envs.toys import SOURCES, Countdown, Shifts, counter, linear, steady
from tests.support import cli

CARTPOLE = Path(__file__).parents[2] / "examples" / "policies" / "cartpole.onnx"


def test_a_recording_holds_whole_episodes_in_the_order_of_their_seeds(tmp_path):
    pr.evaluate(counter(), functools.partial(Countdown, (3, 1, 2)), 3, record=tmp_path / "steps.npz")
    assert {name: array.tolist() for name, array in np.load(tmp_path / "steps.npz").items()} == {
        "format_version": 2,
        "obs": [[0, 3], [1, 2], [2, 1], [0, 1], [0, 2], [1, 1]],
        "action": [[1], [2], [3], [1], [1], [2]],
        "reward": [1, 2, 3, 1, 1, 2],
        "seed": [0, 0, 0, 1, 2, 2],
        "episode_start": [True, False, False, True, True, False],
        "terminated": [False, False, True, True, False, True],
        "truncated": [False] * 6,
        "last_obs": [[3, 0], [1, 0], [2, 0]],
    }


def test_a_recording_has_entries_by_key_and_masks(tmp_path):
    env = functools.partial(Forbidding, "observation")
    pr.evaluate(linear([0, 0, 0], [0, 0, 0]), env, 1, record=tmp_path / "steps.npz")
    saved = np.load(tmp_path / "steps.npz")
    assert saved["obs/observation"].tolist() == [[0, 2], [1, 1]]
    assert saved["mask"].tolist() == [[True, False, False], [False, True, False]]
    assert saved["action"].tolist() == [5, 6]
    assert saved["last_obs/observation"].tolist() == [[2, 0]]


@pytest.mark.parametrize("source", ["factory", "sync", "wrapped SameStep", "native NextStep"])
def test_a_recording_tells_how_each_episode_ended_and_where(tmp_path, source):
    env = SOURCES[source](functools.partial(Countdown, (2, 9, 1)))
    pr.evaluate(counter(), env, 3, max_steps=3, record=tmp_path / "steps.npz", outputs="state_out")
    saved = np.load(tmp_path / "steps.npz")
    lengths = np.bincount(saved["seed"])
    whole = saved["obs"][saved["episode_start"], 1]
    assert saved["last_obs"].tolist() == np.transpose([lengths, whole - lengths]).tolist()
    assert saved["last_obs"].dtype == saved["obs"].dtype == np.float32
    ends = np.roll(saved["episode_start"], -1)
    assert saved["terminated"].tolist() == (ends & (whole <= 3)[saved["seed"]]).tolist()
    assert saved["truncated"].tolist() == (ends & (whole > 3)[saved["seed"]]).tolist()
    assert saved["output/state_out"].tolist() == (saved["obs"][:, :1] + 1).tolist()


def test_the_command_line_records_outputs(tmp_path):
    command = [
        "eval",
        CARTPOLE.with_name("ppo_cartpole.zip"),
        "--env",
        "CartPole-v1",
        "--max-steps",
        5,
        "-n",
        1,
    ]
    for asked, names in {"value": ["output/value"], "all": ["output/logits", "output/value"]}.items():
        assert cli.run(*command, "--record", tmp_path / "a.npz", "--record-output", asked).code == 0
        assert [name for name in np.load(tmp_path / "a.npz") if name.startswith("output")] == names
    refused = cli.run(*command, "--record-output", "value")
    assert (refused.code, "--record FILE" in refused.err) == (2, True)


def test_finished_episodes_are_recorded_though_a_later_one_fails(tmp_path):
    with pytest.raises(pr.PolicyRunnerError, match="seed 4"):
        pr.evaluate(steady(), functools.partial(Spoilt, "obs"), 6, lanes=2, record=tmp_path / "steps.npz")
    assert set(np.load(tmp_path / "steps.npz")["seed"]) == {0, 1, 2, 3}


def test_verify_reads_what_eval_records(tmp_path):
    file = tmp_path / "steps.npz"
    assert (
        cli.run("eval", CARTPOLE, "--env", "CartPole-v1", "-n", 2, "--max-steps", 20, "--record", file).code
        == 0
    )
    arguments = ["verify", CARTPOLE, "--env", "CartPole-v1", "--reference", file]
    assert cli.run(*arguments).code == 0
    saved = dict(np.load(file))
    np.savez(file, **{**saved, "action": 1 - saved["action"]})
    assert cli.run(*arguments).code == 1


@pytest.mark.parametrize("version", [1, 2])
def test_a_recording_of_each_version_is_read_whole(version):
    sample = Path(__file__).parents[1] / "samples" / f"recording-v{version}.npz"
    saved, read = np.load(sample), read_reference(sample)
    assert saved["format_version"] == version
    assert np.array_equal(read.observations[""], saved["obs"])
    assert np.array_equal(read.starts, saved["episode_start"])
    assert cli.run("verify", CARTPOLE, "--env", "CartPole-v1", "--reference", sample).code == 0


class Painted(Countdown):
    """Its frames, of an odd size, have a grey that tells the episode's length."""

    metadata = {"render_modes": ["rgb_array", "human"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None):
        super().__init__((4, 2, 6, 3, 5))
        self.render_mode = render_mode

    def render(self):
        return np.full((15, 21, 3), 40 * self.length, np.uint8)


class Growing(Painted):
    def render(self):
        return np.zeros((16 + self.time, 16, 3), np.uint8)


def greys(file):
    reader = pytest.importorskip("imageio_ffmpeg").read_frames(str(file))
    next(reader)
    return [round(np.median(np.frombuffer(frame, np.uint8)) / 40) for frame in reader]


@pytest.mark.parametrize(
    ("name", "chosen", "lengths"),
    [
        ("a b é.mp4", "worst", [2]),
        ("%d.GIF", ["best", 3, "median", "first"], [6, 3, 4]),
        ("a.mp4", "all", [4, 2, 6, 3, 5]),
    ],
)
def test_a_video_shows_the_chosen_episodes(tmp_path, name, chosen, lengths):
    pytest.importorskip("imageio_ffmpeg")
    pr.evaluate(steady(), Painted, 5, video=tmp_path / name, video_episodes=chosen)
    assert greys(tmp_path / name) == [length for length in lengths for _ in range(length)]
    assert [file.name for file in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("wrap", [lambda env: env, gym.vector.VectorWrapper], ids=["bare", "wrapped"])
def test_a_vector_env_that_was_made_to_draw_is_filmed_as_it_is(tmp_path, wrap):
    pytest.importorskip("imageio_ffmpeg")
    envs = wrap(gym.vector.SyncVectorEnv([functools.partial(Painted, "rgb_array")] * 2))
    pr.evaluate(steady(), envs, 2, video=tmp_path / "a.mp4", video_episodes="worst")
    assert greys(tmp_path / "a.mp4") == [2, 2]


def test_a_video_of_an_env_that_does_not_repeat_says_so(tmp_path):
    pytest.importorskip("imageio_ffmpeg")
    with pytest.warns(pr.PolicyRunnerWarning, match="does not repeat"):
        pr.evaluate(steady(), type("Odd", (Painted,), {"pay": Unseeded.pay}), 2, video=tmp_path / "a.mp4")


def test_the_command_line_films_the_worst_episode(tmp_path):
    pytest.importorskip("imageio_ffmpeg")
    pytest.importorskip("pygame")
    file, pendulum = tmp_path / "worst.mp4", CARTPOLE.with_name("pendulum.onnx")
    arguments = ["-n", 4, "--max-steps", 5, "--video", file, "--video-episode", "worst", "--json"]
    answer = json.loads(cli.run("eval", pendulum, "--env", "Pendulum-v1", *arguments).out)
    assert answer["notes"] == [f"{file} shows seed {np.argmin(answer['returns'])}"]
    assert len(greys(file)) == 5


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Painted, {"video": "a.avi"}, r"\.mp4 or \.gif"),
        (Painted, {"video": "absent/a.mp4"}, "does not exist"),
        (Painted, {"video": "a.mp4", "video_episodes": 100}, "a seed from 0 to 99"),
        (Painted(), {"video": "a.mp4"}, "render_mode='rgb_array'"),
        (lambda: Painted(), {"video": "a.mp4"}, "render_mode='rgb_array'"),
        (Countdown, {"video": "a.mp4"}, "draws no pictures"),
        (type("Blank", (Painted,), {"render": lambda self: None}), {"video": "a.mp4"}, "render gave"),
        (type("Broken", (Painted,), {"render": lambda self: 1 / 0}), {"video": "a.mp4"}, "rendering failed"),
        (Growing, {"video": "a.mp4"}, "frames change size"),
        (
            type("Backward", (Painted,), {"metadata": Painted.metadata | {"render_fps": -1}}),
            {"video": "a.mp4"},
            "ffmpeg failed: .+",
        ),
        (Countdown, {"record": "a.csv"}, r"\.npz"),
        (Countdown, {"record": "a.npz", "workers": 2}, "in this process"),
        (
            Countdown,
            {"record": "a.npz", "outputs": ["value"]},
            r"no output 'value'; choose from \['action'\]",
        ),
        (Countdown, {"outputs": True}, "add record= or minari="),
        (Shifts, {"record": "a.npz"}, "one agent's steps"),
    ],
)
def test_an_output_that_cannot_be_made_is_refused_and_leaves_nothing(
    tmp_path, monkeypatch, env, options, message
):
    pytest.importorskip("imageio_ffmpeg")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(pr.PolicyRunnerError, match=message):
        pr.evaluate(steady(), env, **options)
    assert not list(tmp_path.iterdir())


def test_a_recording_never_replaces_the_statistics(tmp_path):
    np.savez(file := tmp_path / "norm.npz", mean=np.zeros(2), var=np.ones(2))
    with pytest.raises(pr.PolicyRunnerError, match="one of the inputs"):
        pr.evaluate(linear([0], [0]), Countdown, normalize=file, record=file)


def test_render_shows_one_episode_after_another(monkeypatch):
    shown = []
    env = type(
        "Shown", (Painted,), {"pay": lambda self, _: shown.append((self.render_mode, self.episode_seed)) or 0}
    )
    pr.evaluate(steady(), env, 2, render=True)
    assert shown == [("human", 0)] * 4 + [("human", 1)] * 2
    monkeypatch.setattr("sys.platform", "linux")
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(pr.PolicyRunnerError, match="use --video"):
        pr.evaluate(steady(), env, 2, render=True)
