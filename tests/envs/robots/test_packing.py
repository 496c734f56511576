"""A packed file is the whole controller."""

import pytest

import policyrunner as pr
from tests.envs.robots.test_controller import PLAIN
from tests.support import c
from tests.support.robots import (
    JOINTS,
    MJCF,
    POLICY,
    SERVOS,
    SETTINGS,
    assert_c_repeats,
    deploy,
    linear,
    metadata,
    mjcf,
    run_folder,
)

pytestmark = pytest.mark.filterwarnings("ignore::policyrunner.PolicyRunnerWarning")

BRIEF = {"env_kwargs": {"duration": 0.3, "noise": 0}, "backend": "onnxruntime"}


def test_a_packed_onnx_file_needs_no_other(tmp_path):
    source = run_folder(tmp_path, deploy(stiffness=list(range(11, 19))))
    pr.pack(source, MJCF, file := source.with_name("packed.onnx"))
    wanted = pr.evaluate(source, MJCF, 1, **BRIEF).mean
    run_folder(tmp_path, deploy(stiffness=[1] * 8, step_dt=0.1))  # which it must no longer heed
    packed = pr.load(file, backend="onnxruntime")
    swapped = mjcf(tmp_path, '(<motor joint="front_left_hip"/>)(.*)</actuator>', r"\2\1</actuator>")
    for robot in (MJCF, swapped):
        assert pr.evaluate(packed, robot, 1, **BRIEF).mean == pytest.approx(wanted, rel=1e-5)
    assert pr.pack(packed, MJCF).model.SerializeToString() == file.read_bytes()
    assert pr.check(packed, pr.make_robot(MJCF, packed, rate=25)).warnings == [
        "it was packed for 50 Hz, and runs at 25"
    ]
    for settings in (SETTINGS, tmp_path / "params" / "deploy.yaml"):  # as when it is compared with its source
        env = pr.make_robot(MJCF, packed, settings=settings)
        assert env.model.actuator_gainprm[:, 0].tolist() == list(range(11, 19))
        assert pr.check(packed, env).warnings[0].endswith(f"{settings.name} is not used")


def test_its_metadata_is_in_the_envs_order_and_lists_no_terms():
    source, _ = linear(33, metadata=metadata(joint_stiffness=range(8)))
    found = {entry.key: entry.value for entry in pr.pack(source, MJCF).model.metadata_props}
    assert found["joint_names"].split(",") == JOINTS
    assert found["joint_stiffness"] == "0.0,4.0,1.0,5.0,2.0,6.0,3.0,7.0"
    assert found["control_rate"] == "50.0"
    assert not {"observation_names", "action_scale"} & found.keys()


def test_an_extra_sensor_is_one_more_input():
    packed = pr.pack(linear(3)[0], MJCF, contract=[PLAIN, "robot.terms=acceleration"])
    assert [spec.name for spec in packed.inputs] == ["obs.acceleration"]
    assert pr.evaluate(packed.model, MJCF, 1, max_steps=2, backend="numpy").lengths[0] == 2


def test_the_c_controller_repeats_the_python_episode_to_the_bit(tmp_path):
    assert_c_repeats(
        POLICY, MJCF, {"settings": SETTINGS, "duration": 2, "push": 0.3, "push_interval": 1}, tmp_path
    )
    assert "double" not in (tmp_path / "controller.h").read_text()


@pytest.mark.parametrize("toolchain", ["gcc-O0", "g++"])
def test_the_header_has_the_servos(tmp_path, toolchain):
    odd = 'kné "e" */ ??/ \\'
    file = mjcf(tmp_path, '"rear_right_knee"', f"'{odd}'".replace("\\", "\\\\"))
    pr.pack(
        linear(8)[0],
        file,
        tmp_path / "pup.c",
        contract=[PLAIN, "robot.terms=joint_vel", "robot.damping=1e-5"],
    )
    (tmp_path / "main.c").write_text(r"""#include <stdio.h>
#include "pup.h"
int main(void) {
    for (int i = 0; i < PUP_JOINTS; i++)
        printf("%s|%g|%g|%g|%g\n", pup_joint_names[i], pup_stiffness[i],
               pup_damping[i], pup_default_pose[i], PUP_RATE_HZ);
    return 0;
}
""")
    said = c.run(*c.TOOLCHAINS[toolchain].build(tmp_path / "main", tmp_path / "main.c"))
    rows = zip([*JOINTS[:-1], odd], SERVOS["default_pose"], strict=True)
    assert said.decode().splitlines() == [f"{name}|15|1e-05|{pose}|50" for name, pose in rows]
