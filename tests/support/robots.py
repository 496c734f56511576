"""The bundled robot in each trainer's dress, and the corpus's four."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import tomli_w
import yaml

import policyrunner as pr
from tests.support import c, corpus
from tests.support.cli import run
from tests.support.models import model

FOLDER = Path(__file__).parents[2] / "examples" / "robot"
MJCF, POLICY, SETTINGS = (FOLDER / f"pup.{suffix}" for suffix in ("xml", "onnx", "toml"))
LEGS = ("front_left", "front_right", "rear_left", "rear_right")
JOINTS = [f"{leg}_{joint}" for leg in LEGS for joint in ("hip", "knee")]
ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
POSE = [0.6] * 4 + [-1.2] * 4  # in the network's order
SERVOS = {"stiffness": 15, "damping": 0.4, "default_pose": [0.6, -1.2] * 4, "rate": 50}


def mjcf(folder, *changes, name="robot.xml"):
    """The pup's file, with each pattern replaced by the text that follows it."""
    text = MJCF.read_text("utf-8")
    for pattern, new in zip(changes[::2], changes[1::2], strict=True):
        text, count = re.subn(pattern, new, text, flags=re.S)
        assert count, pattern
    (folder / name).write_text(text, "utf-8")
    return folder / name


def deploy(**changes):
    """The pup's settings as a deploy.yaml."""
    sizes = {"base_ang_vel": 3, "projected_gravity": 3, "velocity_commands": 3, "joint_pos_rel": 8}
    sizes |= {"joint_vel_rel": 8, "last_action": 8, "gait_phase": 2}
    scales = {"base_ang_vel": 0.25, "joint_vel_rel": 0.05}
    terms = {
        name: {"params": {}, "clip": None, "scale": [scales.get(name, 1.0)] * size, "history_length": 3}
        for name, size in sizes.items()
    }
    terms["gait_phase"]["params"] = {"period": 0.4}
    ranges = {"lin_vel_x": [0.4, 0.6], "lin_vel_y": [0, 0], "ang_vel_z": [0, 0], "heading": None}
    action = {"clip": None, "joint_names": [".*"], "scale": [0.25] * 8, "offset": POSE, "joint_ids": None}
    return {
        "joint_ids_map": ORDER,
        "step_dt": 0.02,
        "stiffness": [15.0] * 8,
        "damping": [0.4] * 8,
        "default_joint_pos": POSE,
        "commands": {"base_velocity": {"ranges": ranges}},
        "actions": {"JointPositionAction": action},
        "observations": terms,
    } | changes


def write_yaml(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(data, sort_keys=False), "utf-8")
    return path


def run_folder(folder, config=None, policy=None):
    """A run with `exported/policy.onnx` and `params/deploy.yaml`; returns the first."""
    write_yaml(folder / "params" / "deploy.yaml", config or deploy())
    (folder / "exported").mkdir(exist_ok=True)
    onnx.save(policy or onnx.load(POLICY), folder / "exported" / "policy.onnx")
    return folder / "exported" / "policy.onnx"


def metadata(**changes):
    """What mjlab's exporter would write of a pup."""
    lists = {
        "joint_names": [JOINTS[place] for place in ORDER],
        "joint_stiffness": [15.0] * 8,
        "joint_damping": [0.4] * 8,
        "default_joint_pos": POSE,
        "action_scale": [0.25],
        "command_names": ["twist"],
        "observation_names": [
            "base_lin_vel",
            "projected_gravity",
            "joint_pos",
            "joint_vel",
            "actions",
            "command",
        ],
    }
    return {key: ",".join(map(str, values)) for key, values in (lists | changes).items() if values}


def linear(inputs, outputs=8, metadata=None):
    """A network of one layer, with its weights."""
    weights = np.random.default_rng(inputs).normal(0, inputs**-0.5, (inputs, outputs)).astype(np.float32)
    text = f"(float[1, {inputs}] obs) => (float[1, {outputs}] actions) {{ actions = MatMul(obs, w) }}"
    return model(text, metadata=metadata, w=weights), weights


_JOINT_TERMS = ["joint_pos", "joint_vel", "last_action"]
_BASE_TERMS = ["base_lin_vel", "base_ang_vel", "projected_gravity"]
_HEAD = {"zeroed": ["AAHead_yaw", "Head_pitch"]}
_PLAYGROUND = {
    "playground-go1": {"robot": {"terms": [*_BASE_TERMS, *_JOINT_TERMS, "command"], "action_scale": 0.5}},
    "playground-t1": {
        "robot": {"terms": [*_BASE_TERMS, "command", *_JOINT_TERMS, "phase"], "action_scale": 1},
        "terms": {"joint_pos": _HEAD, "joint_vel": _HEAD},
    },
}
PUBLISHED = ("isaaclab-g1", "leggedgym-g1", *_PLAYGROUND)


def published(name, scratch):
    """A robot of the corpus: its policy, its MJCF and the env's arguments."""
    if not (folder := corpus.ROOT / "robots" / name).is_dir():
        pytest.skip("the corpus is absent")
    if name == "isaaclab-g1":
        return folder / "exported" / "policy.onnx", folder / "g1.xml", {}
    if name == "leggedgym-g1":
        return folder / "motion.pt", folder / "scene.xml", {"settings": folder / "g1.yaml"}
    (settings := scratch / f"{name}.toml").write_text(tomli_w.dumps(_PLAYGROUND[name]), "utf-8")
    scene = folder / "scene_mjx_feetonly_flat_terrain.xml"
    return corpus.ROOT / "wild" / f"{name}.onnx", scene, {"settings": settings}


def assert_c_repeats(policy, mjcf, arguments, scratch):
    """Pack as C, let that drive the env, and compare each step with the episode that Python plays."""
    if not c.native_is_exact():
        pytest.skip("the native backend cannot give the same bits here")
    flags = [f"--env-kwarg={key}={value}" for key, value in arguments.items()]
    done = run("pack", policy, "--env", mjcf, *flags, "-o", scratch / "controller.c")
    assert done.code == 0, done.err
    controller, env = c.Loaded(scratch / "controller.c"), pr.make_robot(mjcf, policy, **arguments)
    (sensors, _), steps = env.reset(seed=7), 0
    for step in pr.rollout(policy, mjcf, seed=7, env_kwargs=arguments, backend="native"):
        status, action = controller.act(**sensors)
        sensors, reward, _, _, info = env.step(action["value"])
        assert (status, action["value"].tobytes()) == (c.OK, step.action.tobytes())
        assert (reward, info) == (step.reward, step.info)
        steps += 1
    assert info["is_success"]
    return steps
