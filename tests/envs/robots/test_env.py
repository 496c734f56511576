"""The env, and the MJCF files that it is made from."""

import os
import pickle
import re
import subprocess
import sys

import mujoco
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import policyrunner as pr
from policyrunner.envs.options import RunOptions
from policyrunner.envs.training.robots import robot_source
from tests.support.cli import run
from tests.support.robots import JOINTS, MJCF, POLICY, SERVOS, SETTINGS, mjcf

STAND = np.array(SERVOS["default_pose"])
TETRAHEDRON = "v 0 0 -.02\nv .02 0 .01\nv -.01 .02 .01\nv -.01 -.02 .01\nf 1 3 2\nf 1 4 3\nf 1 2 4\nf 2 3 4\n"
MESH = "<worldbody>", '<asset><mesh name="part" file="part.obj"/></asset><worldbody>'
MESH_FEET = '<geom class="foot"/>', '<geom type="mesh" mesh="part" pos="0 0 -0.12" mass="0"/>'
SERVO_FILE = (
    *("<motor ctrlrange=[^>]*>", '<position kp="15" forcerange="-6 6" ctrlrange="-1.3 0.7"/>'),
    *("<motor ", "<position ", "armature=", 'damping="0.4" armature='),
    *(
        "<sensor>",
        f'<keyframe><key name="home" qpos="0 0 0.2 1 0 0 0 {"0.6 -1.2 " * 4}"/></keyframe><sensor>',
    ),
)


@pytest.fixture(scope="module")
def agent():
    return pr.Agent(POLICY, MJCF, contract=SETTINGS, backend="numpy")


def make(file=MJCF, **arguments):
    return pr.make_robot(file, **SERVOS | arguments)


def hold(env, steps, targets=STAND):
    env.reset(seed=0)
    return [env.step(targets) for _ in range(steps)]


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_gymnasiums_checker_passes():
    check_env(make(push=0.2, push_interval=0.02, sensors="acceleration"))


def test_a_copy_goes_on_as_the_env_does():
    hold(env := make(latency=0.03, push=1, push_interval=0.1), 3)
    ends = [[each.step(STAND + 0.1) for _ in range(5)][-1] for each in (pickle.loads(pickle.dumps(env)), env)]
    np.testing.assert_equal(*ends)


def test_the_sensors_are_mujocos_own(tmp_path):
    sensors = '<gyro name="g" site="imu"/><velocimeter name="v" site="imu"/>'
    sensors += '<framequat name="q" objtype="site" objname="imu"/><jointvel name="j" joint="rear_left_knee"/>'
    env = make(mjcf(tmp_path, "</sensor>", f"{sensors}</sensor>"), sensors=list("gvqj"))
    obs = hold(env, 15, STAND + np.arange(8) / 10)[-1][0]
    assert env.joint_names == JOINTS
    assert np.abs(obs["g"]).min() > 1e-3
    for ours, theirs in {"angular_velocity": "g", "linear_velocity": "v", "orientation": "q"}.items():
        np.testing.assert_allclose(obs[ours], obs[theirs], atol=1e-6)
    assert obs["joint_velocities"][5] == obs["j"][0]


def test_an_episode_is_20_seconds_from_just_above_the_floor():
    env = make()
    starts = [env.reset(seed=seed)[0]["joint_positions"] for seed in (0, 0, 1)]
    assert (starts[0] == starts[1]).all()
    assert 0 < np.abs(starts[2] - STAND).max() <= 0.02
    assert env.data.geom_xpos[:, 2][env.model.geom_type == 2].min() == pytest.approx(0.021, abs=5e-4)
    *before, (_, _, fell, ended, info) = hold(env, 1000)
    assert (fell, ended, info["is_success"], any(step[3] for step in before)) == (False, True, True, False)
    assert env.data.time == pytest.approx(20)
    assert info["tracking_error"] == pytest.approx(0.5, abs=0.01)


def test_a_robot_that_sinks_has_failed():
    _, reward, fell, _, info = next(step for step in hold(make(stiffness_scale=0), 100) if step[2])
    assert (reward, fell, info["is_success"]) == (0, True, False)


def test_a_simulation_that_diverges_is_a_fall_and_leaves_no_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = make(mjcf(tmp_path, "<motor ctrlrange[^>]*>", ""))
    ((_, _, fell, _, info),) = hold(env, 1, np.full(8, 1e9))
    assert fell
    assert info["diverged"]
    assert os.listdir() == ["robot.xml"]


def test_commands_are_drawn_for_each_episode_unless_one_is_fixed():
    ranges = [[0.2, 0.6], [-0.1, 0.1], [1, 1]]
    drawing, fixed = make(command_ranges=ranges), make(command_ranges=ranges, command=np.array([0.25, 0, -1]))
    drawn = np.array([drawing.reset(seed=seed)[0]["command"] for seed in range(20)])
    assert len(set(drawn[:, 0])) == 20
    assert ((drawn >= np.min(ranges, 1)) & (drawn <= np.max(ranges, 1))).all()
    assert fixed.reset(seed=3)[0]["command"].tolist() == [0.25, 0, -1]
    assert fixed.reset(options={"command": (1, 2, 3)})[0]["command"].tolist() == [1, 2, 3]


def test_the_last_info_sums_up_the_episode(agent):
    env = pr.make_robot(MJCF, settings=SETTINGS, duration=2, command=(0.5, 0, 0))
    obs, _ = env.reset(seed=0)
    agent.reset()
    for _ in range(100):
        obs, _, _, _, info = env.step(agent.act(obs))
    assert info["forward_speed"] == pytest.approx(np.hypot(*env.data.qpos[:2]) / 2, abs=0.02)
    assert info["forward_speed"] > 0.35
    gentle, hard = (hold(make(), 2, STAND + offset)[-1][-1] for offset in (0.1, 3))
    assert (hard["peak_torque"], hard["torque_limit_share"], gentle["torque_limit_share"]) == (6, 1, 0)
    assert gentle["peak_torque"] == pytest.approx(15 * 0.1, abs=15 * 0.02)


def test_mass_and_gains_change_how_far_it_sags():
    def sag(**arguments):
        return np.abs(hold(make(noise=0, **arguments), 40)[-1][0]["joint_positions"] - STAND)[1::2].mean()

    plain = sag()
    assert make(added_mass=3).model.body_subtreemass[1] == pytest.approx(2.98 + 3)
    assert sag(added_mass=3) > 1.7 * plain
    assert sag(stiffness_scale=2) == sag(stiffness=30) < 0.6 * plain


def test_a_push_sends_it_further_on_ice():
    def speed(**arguments):
        steps = hold(make(push=0.5, push_interval=0.5, **arguments), 40)
        assert np.hypot(*steps[24][0]["linear_velocity"][:2]) < 0.1
        return np.hypot(*steps[-1][0]["linear_velocity"][:2])

    assert speed(friction=0.01) == pytest.approx(0.5, abs=0.1)
    assert speed(friction=0) == pytest.approx(0.5, abs=0.1)
    assert speed() < 0.3


def test_conditions_that_would_change_nothing_say_so():
    with pytest.raises(pr.PolicyRunnerError, match=r"also give timestep=0\.002"):
        make(latency=0.002)
    late, prompt = (hold(make(latency=x, timestep=0.002), 1, STAND + 0.2)[0][0] for x in (0.002, 0))
    assert (late["joint_positions"] != prompt["joint_positions"]).all()
    for interval, notes in ((4, ["an episode ends before the first push; shorten push_interval"]), (1, [])):
        arguments = SERVOS | {"command": (0, 0, 0), "duration": 2, "push": 1, "push_interval": interval}
        assert robot_source(None, MJCF, RunOptions(env_kwargs=arguments)).training.notes == notes


@pytest.mark.parametrize(
    "changes",
    [
        ("<option [^/]*/>", '<option timestep="0.005"><flag actuation="disable"/></option>'),
        (
            *("<option ", '<option actuatorgroupdisable="0" ', "<motor joint", '<motor group="1" joint'),
            *("<actuator>", '<actuator><position joint="rear_left_knee" forcerange="-1 1"/>'),
        ),
    ],
    ids=["all", "a group"],
)
def test_actuators_that_a_file_switches_off_leave_the_servos_alone(tmp_path, changes):
    np.testing.assert_equal(*(hold(make(file), 2, STAND + 1) for file in (MJCF, mjcf(tmp_path, *changes))))


def test_latency_holds_the_targets_back():
    late, idle = hold(make(latency=0.04), 3, STAND + 0.2), hold(make(), 3)
    assert [
        (a[0]["joint_positions"] == b[0]["joint_positions"]).all() for a, b in zip(late, idle, strict=True)
    ] == [True, True, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"comand": 1}, "no argument 'comand'; did you mean 'command'"),
        ({"command": 0.5}, "three numbers"),
        ({"command": (0, float("nan"), 0)}, "three numbers"),
        ({"friction": -1}, "friction cannot be -1"),
        ({"added_mass": -5}, "leaves nothing of the base's 2.1 kg"),
        ({"stiffness": [1, 2]}, "has 2 numbers, for 8 joints"),
        ({"stiffness": None}, "robot.stiffness is missing"),
        ({"damping": -1}, "below 0"),
        ({"rate": 0}, "above 0"),
        ({"rate": 0.02}, "give it in Hz"),
        ({"rate": 1, "timestep": 1e-5}, "give a longer timestep"),
        ({"command_ranges": [[1, 0]] * 3}, "lower end first"),
        ({"sensors": ["accel"]}, "has no sensor 'accel'"),
        ({"render_mode": "ansi"}, "choose 'rgb_array'"),
        ({"settings": "absent.yaml"}, "no such config file"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(pr.PolicyRunnerError, match=message):
        make(**arguments)


@pytest.mark.parametrize(
    "changes",
    [
        ("<worldbody>", '<worldbody><geom type="plane" size="0 0 1" pos="0 0 -0.4" contype="1"/>'),
        ("<worldbody>", '<worldbody><geom type="box" size="9 9 0.2" contype="1"/>'),
        (
            "<worldbody>",
            '<worldbody><body pos="0 2 1"><freejoint/><geom size=".1"/></body><geom size=".1" pos="0 3 0"/>',
        ),
        ("<actuator>.*</actuator>", ""),
        ("<motor ctrlrange=[^>]*>", '<motor ctrlrange="-1 1" gear="6"/>'),
        ("<motor ", '<general dyntype="filter" '),
        (
            "<worldbody>",
            '<asset><texture type="2d" file="t.png"/><material name="m" texture="t"/></asset><worldbody>',
        ),
        SERVO_FILE,
    ],
    ids=["a floor", "a slab", "props", "no actuators", "geared", "filtered", "no texture", "servos"],
)
def test_it_walks_whatever_the_file_has(tmp_path, agent, changes):
    result = pr.evaluate(
        agent, mjcf(tmp_path, *changes), 1, env_kwargs={"duration": 1, "command": (0.5, 0, 0)}
    )
    assert result.success_rate == 1
    assert result.info["forward_speed"][0] > 0.3
    assert result.info["peak_torque"][0] <= 6 or changes[1] == ""


def test_a_files_own_servos_run_as_in_plain_mujoco(tmp_path):
    floor = "<worldbody>", '<worldbody><geom type="plane" size="0 0 1" contype="1"/>'
    env = pr.make_robot(file := mjcf(tmp_path, *SERVO_FILE, *floor))
    env.reset(seed=0)
    data = mujoco.MjData(model := mujoco.MjModel.from_xml_path(str(file)))
    data.qpos[:], data.ctrl[:] = env.data.qpos, STAND + 0.05
    for _ in range(10):
        env.step(STAND + 0.05)
    mujoco.mj_step(model, data, 40)
    np.testing.assert_allclose(env.data.qpos, data.qpos, atol=1e-7)
    declared = pr.make_robot(file, damping=0.7).model
    assert (declared.dof_damping[6:] - declared.actuator_biasprm[:, 2]).tolist() == [0.7] * 8


def test_the_order_is_that_of_the_actuators(tmp_path):
    swapped = mjcf(tmp_path, '(<motor joint="front_left_hip"/>)(.*)</actuator>', r"\2\1</actuator>")
    env = pr.make_robot(swapped, POLICY, settings=SETTINGS, noise=0)
    assert env.joint_names == [*JOINTS[1:], JOINTS[0]]
    np.testing.assert_allclose(env.reset()[0]["joint_positions"], np.roll(STAND, -1))


@pytest.mark.parametrize("name", ["PUP.XML", "pup.mjcf"])
def test_a_scene_finds_its_robots_meshes_in_another_folder(tmp_path, name):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "part.obj").write_text(TETRAHEDRON)
    mjcf(tmp_path / "parts", *MESH, *MESH_FEET)
    (tmp_path / name).write_text('<mujoco><include file="parts/robot.xml"/></mujoco>')
    assert hold(make(tmp_path / name), 10)[-1][-1]["is_success"]


def test_missing_meshes_are_dropped_with_a_note(tmp_path, agent):
    seen = '<geom name="shell" type="mesh" mesh="part" mass="0"/><site'
    pair = "<actuator>", '<contact><pair geom1="shell" geom2="floor"/></contact><actuator>'
    file, arguments = mjcf(tmp_path, *MESH, "<site", seen, *pair), {"duration": 0.2}
    bare, plain = (pr.evaluate(agent, each, 1, env_kwargs=arguments) for each in (file, MJCF))
    assert "such as part.obj" in bare.notes[0]
    assert (bare.returns, plain.notes) == (plain.returns, [])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (MESH_FEET, "has no feet.*'front_left_shin'"),
        (("<site", '<geom type="mesh" mesh="part"/><site'), "inertia of 'trunk'"),
    ],
)
def test_meshes_that_a_robot_needs_must_be_there(tmp_path, changes, message):
    file = mjcf(tmp_path, *MESH, *changes)
    with pytest.raises(pr.PolicyRunnerError, match=f"{message}.*put part.obj"):
        make(file)
    (tmp_path / "part.obj").write_text(TETRAHEDRON)
    assert hold(make(file), 10)[-1][-1]["is_success"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (("<freejoint/>", ""), "give the robot's base a <freejoint/>"),
        (("<joint name[^>]*>", "", "<actuator>.*</actuator>", ""), "no hinge or slide joints"),
        (('<geom class="foot"/>', ""), "has no feet"),
        (("<worldbody>", '<worldbody><geom type="plane" size="0 0 1" contype="2"/>'), "matches the floor's"),
        (("<worldbody>", '<worldbody><geom type="box" size="1 1 1" pos="8 8 1"/>'), "no floor lies under"),
        (("</mujoco>", ""), "MuJoCo cannot load this"),
        (("<worldbody>", '<include file="absent.xml"/><worldbody>'), "MuJoCo cannot load this.*absent.xml"),
        (("^.*$", ""), "MuJoCo cannot load this"),
    ],
)
def test_files_that_hold_no_robot_are_refused(tmp_path, changes, message):
    with pytest.raises(pr.PolicyRunnerError, match=message):
        make(mjcf(tmp_path, *changes))


def test_without_mujoco_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco", None)
    done = run("eval", POLICY, "--env", MJCF)
    assert (done.code, "policyrunner[robots]" in done.err) == (2, True)


def test_where_nothing_can_render_the_video_says_what_to_install(tmp_path, monkeypatch):
    pytest.importorskip("imageio_ffmpeg")
    monkeypatch.setenv("MUJOCO_GL", "disable")
    monkeypatch.delattr(mujoco, "GLContext", raising=False)
    done = run(
        "eval", POLICY, "--env", MJCF, "--env-kwarg", f"settings={SETTINGS}", "--video", tmp_path / "a.mp4"
    )
    assert (done.code, os.listdir(tmp_path)) == (2, [])
    assert re.search("nothing here can render.*apt-get install libosmesa6", done.err)


def test_the_camera_follows_the_robot():
    script = f"""import policyrunner as pr
env = pr.make_robot({str(MJCF)!r}, settings={str(SETTINGS)!r}, render_mode="rgb_array")
env.reset(seed=0)
for x in (0, 50):
    env.data.qpos[0] = x
    red, _, blue = env.render()[160:400, 160:480].astype(int).T
    print((red - blue > 60).sum())
env.close()"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    if "nothing here can render" in done.stderr:
        pytest.skip("nothing here can render")
    near, far = map(int, done.stdout.split())  # pixels of the orange feet
    assert near > 200
    assert far == pytest.approx(near, rel=0.1)
