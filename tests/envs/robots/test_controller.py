"""Settings from each source, and the graph that they become, against plain loops."""

import runpy
import shlex
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import policyrunner as pr
from policyrunner.agents.robots.mjcf import read_mjcf
from policyrunner.envs.options import RunOptions
from policyrunner.envs.training import source_for
from tests.support.cli import run
from tests.support.models import BACKENDS, declaring, model, session
from tests.support.robots import (
    FOLDER,
    JOINTS,
    MJCF,
    ORDER,
    POLICY,
    POSE,
    SERVOS,
    SETTINGS,
    deploy,
    linear,
    metadata,
    mjcf,
    run_folder,
    write_yaml,
)

pytestmark = pytest.mark.filterwarnings("ignore::policyrunner.PolicyRunnerWarning")

SIZES = {"orientation": 4, "angular_velocity": 3, "linear_velocity": 3, "command": 3}
SIZES |= {"joint_positions": 8, "joint_velocities": 8}
PLAIN = {"robot": SERVOS | {"action_scale": 1}}
ROBOT = read_mjcf(MJCF)


def readings(steps):
    rng = np.random.default_rng(0)
    for step in range(steps):
        found = {name: rng.normal(size=size) for name, size in SIZES.items()}
        found["orientation"] /= np.linalg.norm(found["orientation"])
        found["command"] *= 0.01 if step == 3 else 1
        yield {name: value.astype(np.float32) for name, value in found.items()}


def gravity(sensors):
    return Rotation.from_quat(np.roll(sensors["orientation"], -1)).inv().apply([0, 0, -1])


def agent_for(policy, contract=None, file=ROBOT, backend="numpy", **arguments):
    loaded = pr.load(policy, backend=backend)
    source = source_for(loaded, file, RunOptions(contract=contract, env_kwargs=arguments))
    return pr.Agent(loaded, source, contract=contract)


def problems(*arguments, **options):
    with pytest.raises(pr.PolicyRunnerError) as refusal:
        agent_for(*arguments, **options)
    return str(refusal.value)


def assumed(agent):
    return {key for key, reason in agent.contract.reasons.items() if reason.level == "assumed"}


def offer(agent, key):
    """The other reading that an assumption offers, as a user would paste it."""
    return shlex.split(agent.contract.reasons[key].text.partition("--set")[2])[0]


def assert_drives_as_trained(agent):
    glue, network = runpy.run_path(str(FOLDER / "train.py"))["Glue"](), session(str(POLICY))
    for sensors in readings(25):
        (action,) = network.run(None, {"obs": glue.observe(sensors)[None].astype(np.float32)})
        np.testing.assert_allclose(agent.act(sensors), glue.targets(action[0]), atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_our_toml_gives_the_trainers_targets(backend):
    agent = pr.Agent(POLICY, str(MJCF), contract=SETTINGS, backend=backend)
    assert (agent.backend, assumed(agent)) == (backend, set())
    assert_drives_as_trained(agent)
    agent.reset()
    assert_drives_as_trained(agent)


def test_a_deploy_yaml_is_found_beside_the_models_folder(tmp_path):
    gains = [10.0, 11, 12, 13, 14, 15, 16, 17]
    policy = run_folder(tmp_path, deploy(stiffness=gains))
    assert_drives_as_trained(agent_for(policy))
    assert_drives_as_trained(agent_for(POLICY, settings=tmp_path / "params" / "deploy.yaml"))
    env = pr.make_robot(MJCF, policy, noise=0)
    assert env.model.actuator_gainprm[:, 0].tolist() == gains  # they are in the MJCF's order already
    np.testing.assert_allclose(env.reset()[0]["joint_positions"][ORDER], POSE)
    assert (
        pr.make_robot(MJCF, policy, contract=f"robot.stiffness={gains}")
        .model.actuator_gainprm[ORDER, 0]
        .tolist()
        == gains
    )


def test_a_map_may_count_motors_that_the_robot_lacks(tmp_path):
    config = deploy(
        joint_ids_map=[place + (place > 3) for place in ORDER], stiffness=[1, 2, 3, 4, 0, 5, 6, 7, 8]
    )
    assert_drives_as_trained(agent_for(policy := run_folder(tmp_path, config)))
    assert pr.make_robot(MJCF, policy).model.actuator_gainprm[:, 0].tolist() == [1, 2, 3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize("stiffness", [[1, 2, 3, 4, 5, 6], [1, 2, 0, 0, 3, 4, 5, 6]])
def test_joints_that_training_lacked_are_held_firmly(tmp_path, stiffness):
    """Unitree's files list the gains by motor, with or without zeros for those that are absent."""
    config = deploy(joint_ids_map=[0, 4, 6, 1, 5, 7], stiffness=stiffness, default_joint_pos=[0.1] * 6)
    env = pr.make_robot(MJCF, settings=write_yaml(tmp_path / "a.yaml", config))
    assert env.model.actuator_gainprm[:, 0].tolist() == [1, 2, 35, 35, 3, 4, 5, 6]


def test_legged_gyms_yaml_for_the_hardware_holds_the_other_joints(tmp_path):
    config = {"kps": [15] * 6, "kds": [0.4] * 6, "default_angles": [0.1] * 6, "action_scale": 0.25}
    network, file = linear(29, 6)[0], write_yaml(tmp_path / "a.yaml", config)
    held = {"robot.stiffness", "robot.damping", "robot.default_pose"}
    assert held <= assumed(agent_for(network, settings=file))
    write_yaml(file, config | {"arm_waist_kps": [7, 8], "arm_waist_kds": [1, 2], "arm_waist_target": [1, -1]})
    agent = agent_for(network, settings=file)
    assert not held & assumed(agent)
    assert agent.contract.robot.stiffness == (*[15] * 6, 7, 8)
    assert agent.act(next(readings(1)))[6:].tolist() == [1, -1]


def test_a_map_for_other_motors_than_the_mjcfs_is_doubted(tmp_path):
    """Here the hardware counts the right legs first."""
    assert assumed(agent_for(run_folder(tmp_path))) == {"terms.phase.standing"}
    policy = run_folder(tmp_path, deploy(joint_ids_map=[2, 0, 6, 4, 3, 1, 7, 5]))
    assert_drives_as_trained(agent_for(policy, offer(agent_for(policy), "joints.model")))


def test_an_offset_that_the_exporter_left_at_zero_is_the_default_pose(tmp_path):
    agent = agent_for(run_folder(tmp_path, deploy(actions={"joint_pos": {"scale": 0.25, "offset": 0.0}})))
    assert "robot.action_offset" in assumed(agent)
    assert_drives_as_trained(agent)


def test_keys_that_legged_gyms_users_add_are_reported(tmp_path):
    config = {"kps": [15] * 8, "kds": [0.4] * 8, "default_angles": POSE, "action_scale": 0.25}
    file = write_yaml(tmp_path / "a.yaml", config | {"gait_period": 0.6, "xml_path": "a.xml"})
    with pytest.warns(pr.PolicyRunnerWarning, match="has 'gait_period', which"):
        agent = agent_for(linear(35)[0], "terms.phase.period=0.6", settings=file)
    assert agent.contract.terms["phase"].period == 0.6


def test_gains_that_an_exporter_reads_from_motors_are_none(tmp_path):
    assert "robot.stiffness is missing" in problems(run_folder(tmp_path, deploy(stiffness=[0] * 8)))
    network, _ = linear(33, metadata=metadata(joint_stiffness=["1.000"] * 8, joint_damping=["-0.000"] * 8))
    assert "robot.stiffness is missing" in problems(network)


def test_mjlabs_scales_and_clips_are_read_and_the_last_of_a_key_counts():
    lists = {
        "command_names": ["locomotion"],
        "observation_names": ["command", "joint_vel"],
        "observation_terms_scale": ["0.500;1.200;0.300", "2.000"],
        "observation_terms_clip": ["-inf;inf", "-1.000;1.000"],
        "observation_terms_history_length": ["0.000", "0.000"],
        "observation_terms_flatten_history_dim": ["1.000", "1.000"],
    }
    network, weights = linear(11, metadata=metadata(observation_names=["joint_vel", "command"]))
    for key, value in metadata(**lists).items():
        network.metadata_props.add(key=key, value=value)
    (s,) = readings(1)
    obs = np.hstack([s["command"] * [0.5, 1.2, 0.3], 2 * np.clip(s["joint_velocities"][ORDER], -1, 1)])
    np.testing.assert_allclose(agent_for(network).act(s)[ORDER], POSE + 0.25 * obs @ weights, atol=1e-5)


def test_the_metadatas_names_go_ahead_of_a_map_for_other_hardware(tmp_path):
    policy, names = onnx.load(POLICY), metadata()["joint_names"]
    onnx.helper.set_model_props(policy, {"joint_names": names, "action_scale": "0.25"})
    config = deploy(joint_ids_map=list(range(8))[::-1], stiffness=[8, 7, 6, 5, 4, 3, 2, 1])
    config["actions"]["JointPositionAction"]["scale"] = 0.5
    with pytest.warns(pr.PolicyRunnerWarning, match=r"differ in robot\.action_scale"):
        assert_drives_as_trained(agent_for(file := run_folder(tmp_path, config, policy)))
    assert pr.make_robot(MJCF, file).model.actuator_gainprm[ORDER, 0].tolist() == [1, 2, 3, 4, 5, 6, 7, 8]


def test_a_deploy_yaml_may_drive_some_joints_and_clip(tmp_path):
    action = {"scale": [2, 3], "offset": [0.5, -1], "joint_ids": [1, 4], "clip": [[0, 9], [-9, -1]]}
    terms = {"scale_first": True, "joint_pos_rel": {"params": {}, "scale": 2, "clip": [-1, 1]}}
    terms["joint_vel_rel"] = {"params": {"asset_cfg": {"joint_ids": [7]}}}
    network, weights = linear(9, 2)
    agent = agent_for(
        run_folder(tmp_path, deploy(actions={"joints": action}, observations={"obs": terms}), network)
    )
    for sensors in readings(5):
        obs = [
            *np.clip(2 * (sensors["joint_positions"][ORDER] - POSE), -1, 1),
            sensors["joint_velocities"][7],
        ]
        wanted = np.array(SERVOS["default_pose"])
        wanted[[2, 1]] = np.clip(obs @ weights * [2, 3] + [0.5, -1], [0, -9], [9, -1])
        np.testing.assert_allclose(agent.act(sensors), wanted, atol=1e-5)


@pytest.mark.parametrize("steps", [1, 2])
def test_metadata_is_enough(steps):
    history = {
        "observation_terms_history_length": ["0.000", "0.000", f"{steps}.000", "0.000", "0.000", "0.000"]
    }
    network, weights = linear(25 + 8 * steps, metadata=metadata(**history))
    agent, action, past = agent_for(network), np.zeros(8), []
    assert assumed(agent) == {"robot.rate", "terms.base_lin_vel.scale"}
    for s in readings(4):
        past = (
            [*past[1:], s["joint_positions"][ORDER] - POSE]
            if past
            else [s["joint_positions"][ORDER] - POSE] * steps
        )
        action = (
            np.hstack(
                [s["linear_velocity"], gravity(s), *past, s["joint_velocities"][ORDER], action, s["command"]]
            )
            @ weights
        )
        np.testing.assert_allclose(agent.act(s)[ORDER], POSE + 0.25 * action, atol=1e-5)


def test_metadata_may_name_passive_joints(tmp_path):
    file = mjcf(tmp_path, "<actuator>.*</actuator>", "", '(name="rear_right_knee")', r'\1 stiffness="9"')
    network, _ = linear(32, 7, metadata(joint_stiffness=[15] * 7, joint_damping=[0.4] * 7))
    assert agent_for(network, file=file).contract.terms["joint_pos"].size == 8
    assert pr.make_robot(file, network).model.actuator_gainprm[:, 0].tolist() == [15] * 7 + [0]


@pytest.mark.parametrize("size", [35, 33, 36])
def test_legged_gyms_yaml_implies_the_terms(tmp_path, size):
    config = {
        "simulation_dt": 0.005,
        "control_decimation": 2,
        "kps": [15] * 8,
        "kds": [0.4] * 8,
        "num_obs": size,
    }
    config |= {
        "default_angles": SERVOS["default_pose"],
        "ang_vel_scale": 0.25,
        "dof_pos_scale": 1.0,
        "dof_vel_scale": 0.05,
    }
    config |= {"action_scale": 0.25, "cmd_scale": [2.0, 2.0, 0.25], "cmd_init": [0.5, 0, 0]}
    (network, weights), action, pose = linear(size), np.zeros(8), config["default_angles"]
    agent = agent_for(network, settings=write_yaml(tmp_path / "pup.yaml", config))
    assert assumed(agent) == {35: set(), 33: {"robot.terms"}, 36: {"terms.base_lin_vel.scale"}}[size]
    if size == 33:
        other = offer(agent, "robot.terms")
        assert agent_for(network, other, settings=tmp_path / "pup.yaml").contract.robot.terms[0] == "command"
    for step, s in enumerate(readings(4)):
        obs = [
            0.25 * s["angular_velocity"],
            gravity(s),
            s["command"] * [2, 2, 0.25],
            s["joint_positions"] - pose,
        ]
        obs += [0.05 * s["joint_velocities"], action]
        angle = 2 * np.pi * step * 0.01 / 0.8
        obs = {35: [*obs, np.sin(angle), np.cos(angle)], 33: obs, 36: [2 * s["linear_velocity"], *obs]}[size]
        action = np.hstack(obs) @ weights
        np.testing.assert_allclose(agent.act(s), pose + 0.25 * action, atol=1e-5)


@settings(max_examples=settings().max_examples // 5)
@given(
    order=st.permutations(range(8)),
    terms=st.permutations(["joint_vel", "last_action", "phase", "projected_gravity"]),
    steps=st.integers(1, 3),
    flags=st.tuples(*[st.booleans()] * 4),
)
def test_any_layout_matches_a_plain_loop(order, terms, steps, flags):
    by_frame, newest_first, from_zeros, cosine_first = flags
    robot = {"terms": terms, "history": steps, "history_layout": "frame" if by_frame else "term"}
    robot |= {"newest_first": newest_first, "history_start": "zeros" if from_zeros else "first_frame"}
    robot |= {"action_clip": [-0.5, 1], "action_scale": list(range(8)), "default_pose": 0.5}
    phase = {
        "period": 0.33,
        "legs": [0, 0.25],
        "cosine_first": cosine_first,
        "standing": 0.1,
        "standing_value": [1, 2, 3, 4],
    }
    velocities = {"clip": [-1, 0.5], "scale": 3, "zeroed": [JOINTS[2]]}
    stated = {
        "robot": robot,
        "joints.model": [JOINTS[i] for i in order],
        "terms": {"phase": phase, "joint_vel": velocities},
    }
    (network, weights), action, frames = linear(23 * steps), np.zeros(8), []
    agent = agent_for(network, [PLAIN, stated])
    for step, sensors in enumerate(readings(6)):
        angles = 2 * np.pi * (step * 0.02 / 0.33 + np.array([0, 0.25]))
        waves = np.hstack([np.sin(angles), np.cos(angles)][:: -1 if cosine_first else 1])
        values = {
            "last_action": action,
            "projected_gravity": gravity(sensors),
            "phase": [1, 2, 3, 4] if step == 3 else waves,
        }
        values["joint_vel"] = (3 * np.clip(sensors["joint_velocities"], -1, 0.5) * (np.arange(8) != 2))[order]
        frame = [np.array(values[name]) for name in terms]
        frames = [*(frames or [[part * (not from_zeros) for part in frame]] * steps)[1:], frame]
        shown = frames[::-1] if newest_first else frames
        obs = np.hstack(
            [part for group in (shown if by_frame else zip(*shown, strict=True)) for part in group]
        )
        action = np.clip(obs @ weights, -0.5, 1)
        np.testing.assert_allclose(agent.act(sensors)[order], 0.5 + np.arange(8) * action, atol=1e-4)


def test_the_phase_is_the_same_to_the_bit_after_many_cycles():
    stated = {"robot.terms": ["phase"], "terms.phase.period": "1/1.5"}
    agent, (sensors,) = agent_for(linear(2)[0], [PLAIN, stated], backend=BACKENDS[-1]), readings(1)
    targets = np.array([agent.act(sensors) for _ in range(3_100)])
    assert len(np.unique(targets[:100], axis=0)) == 100
    assert targets[:100].tobytes() == targets[-100:].tobytes()
    assert {state.dtype for state in agent.get_state().memory.values()} == {np.dtype(np.float32)}


def test_statistics_and_memory_apply_to_what_the_network_sees():
    text = "(float[1, 8] obs, float[1, 8] h_in) => (float[1, 8] y, float[1, 8] h_out)"
    text += "{ y = Add(obs, h_in) h_out = Neg(obs) }"
    network = model(text, metadata=declaring('inputs.h_in.output = "h_out"'))
    statistics = {"mean": [1.0] * 8, "var": [4.0] * 8, "epsilon": 0, "clip_obs": 10}
    agent = pr.Agent(
        network, MJCF, contract=[PLAIN, "robot.terms=joint_vel"], normalize=statistics, backend="numpy"
    )
    first, second = ((s["joint_velocities"] - 1) / 2 for s in readings(2))
    np.testing.assert_allclose(
        [agent.act(s) for s in readings(2)][1], SERVOS["default_pose"] + second - first, atol=1e-6
    )


def test_sizes_show_a_history_and_a_phase_of_two_legs():
    agent = agent_for(linear(36)[0], [PLAIN, "robot.terms=joint_pos_rel,gait_phase"])
    assert (agent.contract.robot.history, agent.contract.terms["phase"].size) == (3, 4)
    assert assumed(agent) == {
        "robot.history_layout",
        *(f"terms.phase.{f}" for f in ("legs", "cosine_first", "period")),
    }


def test_an_unknown_term_is_refused_by_name_until_it_is_a_sensor(tmp_path):
    (network, _), stated = linear(11), [PLAIN, "robot.terms=joint_vel,jolt"]
    assert "'jolt' is unknown" in problems(network, stated)

    def add_jolt(env):
        space = gym.spaces.Dict(
            {**env.observation_space.spaces, "jolt": env.observation_space["acceleration"]}
        )
        return gym.wrappers.TransformObservation(env, lambda obs: obs | {"jolt": obs["acceleration"]}, space)

    def play(file, *more, wrappers=(), **arguments):
        options = {
            "contract": [*stated, *more],
            "env_kwargs": arguments,
            "wrappers": wrappers,
            "backend": "numpy",
        }
        return pr.evaluate(network, file, 1, max_steps=4, **options).mean

    renamed = play(mjcf(tmp_path, '"acceleration"', '"jolt"'))
    assert (
        renamed
        == play(MJCF, "terms.jolt.sensor=acceleration")
        == play(MJCF, wrappers=[add_jolt], sensors="acceleration")
    )
    assert renamed != play(MJCF, "terms.jolt.sensor=linear_velocity")


@pytest.mark.parametrize(
    ("changes", "stated", "message"),
    [
        ({"command_names": ["motion"]}, {}, "'motion', but motion tracking is not supported"),
        ({"observation_names": ["joint_pos", "height_scan"]}, {}, "'height_scan', but terrain scans are not"),
        ({"observation_names": ["joint_pos", "joint_pos_rel"]}, {}, "repeats a term"),
        ({"observation_names": ["joint_pos"]}, {}, r"takes 33 numbers, but the terms make 8 \(joint_pos 8\)"),
        ({"joint_names": ["tail", *JOINTS[1:]]}, {}, "names 'tail', which"),
        ({"joint_names": JOINTS[:1] * 8}, {}, "repeats 'front_left_hip'"),
        ({"joint_damping": [1, 2, 3]}, {}, r"robot.damping \(the file's metadata says so\) has 3 numbers"),
        ({"joint_damping": ["soft"]}, {}, "no numbers in joint_damping"),
        ({"default_joint_pos": ["nan"] * 8}, {}, "robot.default_pose cannot be"),
        ({"observation_terms_history_length": [1]}, {}, "1 entries in observation_terms_history_length"),
        ({}, {"terms.jiont_pos.scale": 2}, "did you mean 'joint_pos'"),
        ({}, {"terms.dof_vel.scale": [1, 2]}, "has 2 numbers, for a term of 8"),
        ({}, {"terms.command.clip": [1, -1]}, "upper end first"),
        ({}, {"terms.command.period": 1}, "means nothing for this term"),
        ({}, {"terms.joint_pos.zeroed": "tail"}, "names 'tail'"),
        ({}, {"terms.command.history": 2, "robot.history_layout": "frame"}, "one length for all terms"),
        ({}, {"robot.keyframe": "home"}, "no such upright keyframe"),
        ({}, {"joints.model": JOINTS[:5]}, "gives 8 numbers, for 5 joints"),
        ({}, {"rate": 50}, "did you mean 'robot.rate'"),
    ],
)
def test_settings_that_cannot_work_are_refused(changes, stated, message):
    with pytest.raises(pr.PolicyRunnerError, match=message):
        agent_for(linear(33, metadata=metadata(**changes))[0], stated)


def test_files_that_cannot_work_are_refused(tmp_path):
    wheels = {"JointPositionAction": {}, "JointVelocityAction": {}}
    for config, message in [
        ({"lr": 0.1}, "neither a deploy.yaml"),
        ({"kps": [1] * 12}, "gains for 12 joints"),
        (deploy(joint_ids_map=[0] * 8), "each joint once"),
        (deploy(step_dt="fast"), "step_dt"),
        (deploy(actions=wheels), "only one set of position targets"),
        (deploy(observations={"motion_command": {}}), "motion tracking is not supported"),
    ]:
        assert message in problems(POLICY, settings=write_yaml(tmp_path / "a.yaml", config))


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | st.sampled_from(["", "joint_pos", "x"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["scale", "x", 1]), inner, max_size=2)
    ),
    max_leaves=4,
)


def _places(value):
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield value, key
        yield from _places(inner)


@settings(max_examples=settings().max_examples // 3)
@given(st.data())
def test_a_damaged_deploy_yaml_gives_an_agent_or_one_of_our_errors(tmp_path, data):
    holder, key = data.draw(st.sampled_from(list(_places(config := deploy()))))
    holder[key] = data.draw(_VALUES)
    try:
        agent = agent_for(POLICY, settings=write_yaml(tmp_path / "a.yaml", config))
        targets = agent.act(next(readings(1)))
    except pr.PolicyRunnerError:
        return
    assert targets.shape == (8,)


def test_an_env_of_ones_own_needs_only_the_sensors_and_the_joints_names():
    made = pr.make_robot(MJCF, settings=SETTINGS)
    own = SimpleNamespace(observation_space=made.observation_space, action_space=made.action_space)
    assert assumed(pr.Agent(POLICY, own, contract=SETTINGS, backend="numpy")) == {"joints.env"}
    own.metadata = made.metadata
    assert_drives_as_trained(pr.Agent(POLICY, own, contract=SETTINGS, backend="numpy"))


def test_an_env_without_the_policys_gains_is_refused():
    with pytest.raises(
        pr.PolicyRunnerError, match=r"not have the policy's stiffness; make it with pr\.make_robot"
    ):
        pr.Agent(POLICY, pr.make_robot(MJCF, contract=[SETTINGS, "robot.stiffness=9"]), contract=SETTINGS)
    assert_drives_as_trained(
        pr.Agent(POLICY, pr.make_robot(MJCF, POLICY, contract=SETTINGS), contract=SETTINGS)
    )


def test_check_says_what_is_missing_and_writes_a_file_to_fill_in(tmp_path):
    start, file = ["check", POLICY, "--env", MJCF, "--backend", "numpy"], tmp_path / "pup.toml"
    done = run(*start, "--write-contract", file)
    answers = {key: value for key, value in SERVOS.items() if key != "rate"} | {"action_scale": 0.25}
    answers["terms"] = [
        "base_ang_vel",
        "projected_gravity",
        "command",
        "joint_pos",
        "joint_vel",
        "actions",
        "phase",
    ]
    text = file.read_text("utf-8")
    for key, value in answers.items():
        assert f"robot.{key} is missing" in done.out
        text = text.replace(f"# {key} =", f"{key} = {value}")
    file.write_text(text, "utf-8")
    filled = run(*start, "--env-kwarg", f"settings={file}")
    assert (done.code, filled.code) == (1, 0)
    assert "the direction of gravity, at 9 to 17, for 3 frames, oldest first" in filled.out
    assert "one of the inputs" in run(*start, "--env-kwarg", f"settings={file}", "--write-contract", file).err


def test_a_written_contract_is_the_same_agent(tmp_path):
    agent = agent_for(run_folder(tmp_path))
    (file := tmp_path / "all.toml").write_text(agent.contract.to_toml(), "utf-8")
    assert agent_for(POLICY, settings=file).fingerprint == agent.fingerprint


def test_a_written_contract_keeps_its_lists_on_their_joints_in_another_mjcf(tmp_path):
    agent = agent_for(run_folder(tmp_path, deploy(stiffness=[1, 2, 3, 4, 5, 6, 7, 8])))
    (file := tmp_path / "all.toml").write_text(agent.contract.to_toml(), "utf-8")
    swapped = mjcf(tmp_path, '(<motor joint="front_left_hip"/>)(.*)</actuator>', r"\2\1</actuator>")
    gains = pr.make_robot(swapped, settings=file).model.actuator_gainprm[:, 0]
    assert gains.tolist() == [2, 3, 4, 5, 6, 7, 8, 1]


def test_a_keyframe_that_a_pose_overrules_is_reported(tmp_path):
    key = f'<keyframe><key name="low" qpos="0 0 0.2 1 0 0 0 {"1 -2 " * 4}"/></keyframe><sensor>'
    with pytest.warns(pr.PolicyRunnerWarning, match="is used, not the keyframe 'low'"):
        agent_for(POLICY, [SETTINGS, "robot.keyframe=low"], mjcf(tmp_path, "<sensor>", key))
