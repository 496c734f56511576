"""Taking an MJCF file as it comes: with or without a floor, actuators or its mesh files."""

import contextlib
import hashlib
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from policyrunner.agents.robots.description import Body, Numbers
from policyrunner.agents.robots.scenes import (
    NO_BOUND,
    FileServo,
    Scene,
    import_mujoco,
    joint_actuators,
    mujoco_warnings,
)
from policyrunner.policies.support.files import PathLike, as_path, read_bytes
from policyrunner.tensors import Array
from policyrunner.tensors.errors import FileError

_UPRIGHT = 0.9  # the cosine of the most that a keyframe's base may lean


def is_mjcf(env: object) -> bool:
    """Whether an `env=` argument is the path of an MJCF file."""
    return isinstance(env, str | os.PathLike) and str(env).lower().endswith((".xml", ".mjcf"))


@dataclass(frozen=True, eq=False)
class Mjcf:
    """A robot on a floor, with a servo that has no gains yet on each of `body.joints`, in that order.

    Attributes:
        model: Compiled, without what is only seen. It is never changed.
        base: The index of the body with the robot's free joint.
        stance: The `qpos` of the first keyframe in which it is upright, or else the file's own.
        damps_joints: Whether the file writes its servos' derivative gains as the joints' damping.
    """

    path: Path
    body: Body
    model: Any
    base: int
    stance: Array
    damps_joints: bool
    notes: tuple[str, ...]

    def scene(self) -> Any:
        """The same bodies and joints, with all that can be seen."""
        with _reading(self.body.name):
            return Scene(self.path, self.body.name).spec.compile()


def read_mjcf(path: PathLike) -> Mjcf:
    """Read a robot's file, or say what it lacks."""
    file, name, mujoco = as_path(path), os.fspath(path), import_mujoco()
    read_bytes(file, "MJCF")
    with _reading(name):
        found = Scene(file.absolute(), name)
        found.spec.compiler.discardvisual = True
        written = found.spec.compile()
        base = _base(written, name)
        joints = _servo_joints(written, base, name)
        upright = [key for key in range(written.nkey) if _is_upright(written, base, written.key_qpos[key])]
        upright.sort(key=lambda key: written.key(key).name != "home")
        stance = np.array(written.key_qpos[upright[0]] if upright else written.qpos0)
        found.check_feet(written, base, stance)
        servos = [FileServo(written, joint) for joint in joints]
        found.fit_servos(servos)
        model = found.spec.compile()
    has_gains = all(servo.stiffness > 0 for servo in servos)
    damps_joints = has_gains and not any(servo.damping for servo in servos)
    dampings = (
        written.dof_damping[written.jnt_dofadr[joints]] if damps_joints else [s.damping for s in servos]
    )
    low, high = zip(*(servo.targets for servo in servos), strict=True)
    places, saved = written.jnt_qposadr[joints], np.zeros(mujoco.mj_sizeModel(model), np.uint8)
    mujoco.mj_saveModel(model, None, saved)
    body = Body(
        name=name,
        joints=tuple(servo.joint for servo in servos),
        depths={written.joint(joint).name: _depth(written, joint) for joint in sorted(joints)},
        stiffness=_floats([servo.stiffness for servo in servos]) if has_gains else None,
        damping=_floats(dampings) if has_gains else None,
        target_ranges=(low, high) if has_gains and min(high) < NO_BOUND else None,
        rest=_floats(written.qpos0[places]),
        keyframes={written.key(k).name or str(k): _floats(written.key_qpos[k, places]) for k in upright},
        sprung=tuple(written.joint(joint).name for joint in joints if written.jnt_stiffness[joint]),
        sensors={s.name: int(s.dim[0]) for s in map(model.sensor, range(model.nsensor)) if s.name},
        sha256=hashlib.sha256(saved.tobytes() + stance.tobytes()).hexdigest(),
    )
    return Mjcf(file.absolute(), body, model, base, stance, damps_joints, tuple(found.notes))


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    with mujoco_warnings(), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # about the file's style
        try:
            yield
        except FileError:
            raise
        except (ValueError, import_mujoco().FatalError) as error:
            cause = " ".join(str(error).removeprefix("Error: ").split())[:400]
            raise FileError(f"{name}: MuJoCo cannot load this ({cause}); correct the MJCF") from None


def _floats(values: Any) -> Numbers:
    return tuple(map(float, values))


def _base(model: Any, name: str) -> int:
    """The free body with the most joints under it; any others are props."""
    free = model.jnt_bodyid[model.jnt_type == int(import_mujoco().mjtJoint.mjJNT_FREE)]
    if not len(free):
        raise FileError(f"{name}: no body can move freely; give the robot's base a <freejoint/>")
    return int(max(free, key=lambda body: np.sum(model.body_rootid[model.jnt_bodyid] == body)))


def _servo_joints(model: Any, base: int, name: str) -> list[int]:
    kinds = import_mujoco().mjtJoint
    is_scalar = np.isin(model.jnt_type, (int(kinds.mjJNT_HINGE), int(kinds.mjJNT_SLIDE)))
    own = np.flatnonzero(is_scalar & (model.body_rootid[model.jnt_bodyid] == base)).tolist()
    if not own:
        raise FileError(
            f"{name}: {model.body(base).name!r} has no hinge or slide joints; give a robot's file"
        )
    return list(dict.fromkeys(joint for _, joint in joint_actuators(model) if joint in own)) or own


def _is_upright(model: Any, base: int, qpos: Array) -> bool:
    start = model.jnt_qposadr[model.body_jntadr[base]]
    w, x, y, z = qpos[start + 3 : start + 7]
    return bool(w * w - x * x - y * y + z * z > _UPRIGHT * (w * w + x * x + y * y + z * z))


def _depth(model: Any, joint: int) -> int:
    depth, dof = 0, model.jnt_dofadr[joint]
    while (dof := model.dof_parentid[dof]) >= 0:
        depth += 1
    return depth
