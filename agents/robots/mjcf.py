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
from policyrunner.policies.support.extras import require
from policyrunner.policies.support.files import PathLike, as_path, read_bytes
from policyrunner.tensors import Array
from policyrunner.tensors.errors import FileError, UsageError

_EVERY_BIT = 2**31 - 1
_UPRIGHT = 0.9  # the cosine of the most that a keyframe's base may lean
_FOOT_HEIGHT = 0.02  # bodies within this of the lowest are feet
_LEAST_FLOOR = 1.0  # half its width; anything smaller stands on the floor
_NO_BOUND = 1e38


def is_mjcf(env: object) -> bool:
    """Whether an `env=` argument is the path of an MJCF file."""
    return isinstance(env, str | os.PathLike) and str(env).lower().endswith((".xml", ".mjcf"))


def import_mujoco() -> Any:
    try:
        return require("mujoco", "robots", "a robot from an MJCF file")
    except (AttributeError, OSError, RuntimeError) as error:  # how it meets a renderer that is not there
        if not (chosen := os.environ.get("MUJOCO_GL")):
            raise
        raise UsageError(
            f"MuJoCo cannot start with MUJOCO_GL={chosen} ({error}); unset that, or install its library, "
            "as with `apt-get install libosmesa6` for osmesa or `apt-get install libegl1` for egl"
        ) from error


@contextlib.contextmanager
def mujoco_warnings() -> Iterator[list[str]]:
    """Gather what MuJoCo would print, and log in the working folder."""
    mujoco, said = import_mujoco(), list[str]()
    previous = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(said.append)
    try:
        yield said
    finally:
        mujoco.set_mju_user_warning(previous)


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
            return _Spec(self.path, self.body.name).spec.compile()


def read_mjcf(path: PathLike) -> Mjcf:
    """Read a robot's file, or say what it lacks."""
    file, name, mujoco = as_path(path), os.fspath(path), import_mujoco()
    read_bytes(file, "MJCF")
    with _reading(name):
        found = _Spec(file.absolute(), name)
        found.spec.compiler.discardvisual = True
        written = found.spec.compile()
        base = _base(written, name)
        joints = _servo_joints(written, base, name)
        upright = [key for key in range(written.nkey) if _is_upright(written, base, written.key_qpos[key])]
        upright.sort(key=lambda key: written.key(key).name != "home")
        stance = np.array(written.key_qpos[upright[0]] if upright else written.qpos0)
        found.check_feet(written, base, stance)
        servos = [_Servo(written, joint) for joint in joints]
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
        target_ranges=(low, high) if has_gains and min(high) < _NO_BOUND else None,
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


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


class _Spec:
    """A file's description, less the assets that are missing, and with a floor."""

    def __init__(self, file: Path, name: str) -> None:
        self.mujoco, self.file, self.name = import_mujoco(), file, name
        self.spec = spec = self.mujoco.MjSpec.from_file(str(file))
        self.notes: list[str] = []
        self.bare: set[str] = set()  # the bodies that have lost a mesh to collide with
        for kind, elements in (("body", spec.bodies), ("joint", spec.joints)):
            for index, element in enumerate(elements):
                element.name = element.name or f"{kind} {index}"
        self._drop_textures()
        self._drop_meshes()
        self._add_floor()

    def _is_missing(self, file: str, folder: str) -> bool:
        name = Path(file).name if self.spec.strippath else file
        return bool(file) and not (self.file.parent / folder / name).is_file()

    def _drop_textures(self) -> None:
        for texture in list(self.spec.textures):
            if any(
                self._is_missing(file, self.spec.texturedir) for file in (texture.file, *texture.cubefiles)
            ):
                name = texture.name or Path(texture.file).stem
                for material in self.spec.materials:
                    material.textures = ["" if each == name else each for each in material.textures]
                self.spec.delete(texture)

    def _drop_meshes(self) -> None:
        spec = self.spec
        meshes = [mesh for mesh in spec.meshes if self._is_missing(mesh.file, spec.meshdir)]
        if not meshes:
            return
        names, first = {mesh.name or Path(mesh.file).stem for mesh in meshes}, Path(meshes[0].file).name
        self.remedy = f"put {first} and the other mesh files where the MJCF names them"
        geoms = [geom for geom in spec.geoms if geom.meshname in names]
        if weightless := list(dict.fromkeys(geom.parent.name for geom in geoms if self._gives_mass(geom))):
            raise FileError(
                f"{self.name}: the inertia of {_listed(weightless)} comes from meshes that are missing; "
                f"{self.remedy}, or give each body an <inertial>"
            )
        gone = {geom.name for geom in geoms} - {""}
        pairs = [pair for pair in spec.pairs if {pair.geomname1, pair.geomname2} & gone]
        paired = {name for pair in pairs for name in (pair.geomname1, pair.geomname2)}
        solid = [geom for geom in geoms if geom.contype or geom.conaffinity or geom.name in paired]
        self.bare = {geom.parent.name for geom in solid}
        lost = f"; {len(solid)} of them would collide" if solid else ", which would not collide"
        self.notes.append(
            f"{len(meshes)} mesh files are missing, such as {first}, so {len(geoms)} geoms are dropped{lost}"
        )
        self._drop_sensors(self.mujoco.mjtObj.mjOBJ_GEOM, gone)
        for element in (*pairs, *geoms, *meshes):
            spec.delete(element)

    def _gives_mass(self, geom: Any) -> bool:
        compiler, body = self.spec.compiler, geom.parent
        is_derived = compiler.inertiafromgeom == 1 or not body.explicitinertial
        counts = compiler.inertiagrouprange[0] <= geom.group <= compiler.inertiagrouprange[1]
        weighs = geom.density > 0 if np.isnan(geom.mass) else geom.mass > 0
        return bool(is_derived and counts and weighs and self._moves(body))

    def _moves(self, body: Any) -> bool:
        return body.name != self.spec.worldbody.name and (bool(body.joints) or self._moves(body.parent))

    def _drop_sensors(self, kind: Any, names: set[str]) -> None:
        for sensor in list(self.spec.sensors):
            ends = (sensor.objtype, sensor.objname), (sensor.reftype, sensor.refname)
            if any(found == kind and name in names for found, name in ends):
                self.spec.delete(sensor)

    def _add_floor(self) -> None:
        spec, mujoco = self.spec, self.mujoco
        paired = {name for pair in spec.pairs for name in (pair.geomname1, pair.geomname2)}
        fixed = [geom for geom in spec.geoms if not self._moves(geom.parent)]
        kinds = mujoco.mjtGeom
        grounds = kinds.mjGEOM_PLANE, kinds.mjGEOM_HFIELD, kinds.mjGEOM_MESH
        wide = [geom for geom in fixed if geom.type in grounds or min(geom.size[:2]) >= _LEAST_FLOOR]
        if any(geom.contype or geom.conaffinity or geom.name in paired for geom in wide):
            return
        # A robot's own file may name, in pairs and sensors, the floor that its scene would add.
        name = "floor" if all(geom.name != "floor" for geom in spec.geoms) else ""
        tiles = {"builtin": mujoco.mjtBuiltin.mjBUILTIN_CHECKER, "rgb1": [0.3] * 3, "rgb2": [0.4] * 3}
        spec.add_texture(
            name="added floor", type=mujoco.mjtTexture.mjTEXTURE_2D, width=64, height=64, **tiles
        )
        material = spec.add_material(name="added floor", texuniform=True, texrepeat=[2, 2])
        material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = "added floor"
        floor = spec.worldbody.add_geom(name=name, type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 0.05])
        floor.contype = floor.conaffinity = _EVERY_BIT
        floor.material, floor.condim, floor.group, floor.rgba = "added floor", 3, 0, [0.5, 0.5, 0.5, 1]

    def check_feet(self, model: Any, base: int, stance: Array) -> None:
        """Refuse a robot whose lowest bodies have lost all that they could stand on."""
        data = self.mujoco.MjData(model)
        data.qpos[:] = stance
        self.mujoco.mj_kinematics(model, data)
        bodies = np.flatnonzero((model.body_rootid == base) & (model.body_mass > 0))
        heights = data.xipos[bodies, 2]
        solid = (model.geom_contype | model.geom_conaffinity).astype(bool)
        solid[[*model.pair_geom1, *model.pair_geom2]] = True
        standing = set(model.body_weldid[model.geom_bodyid[solid]])
        feet = bodies[heights < heights.min() + _FOOT_HEIGHT]
        names = [model.body(body).name for body in feet if model.body_weldid[body] not in standing]
        if lost := [name for name in names if name in self.bare]:
            raise FileError(
                f"{self.name}: the robot has no feet, as {_listed(lost)} could collide only through meshes "
                f"that are missing; {self.remedy}, or give the feet spheres, capsules or boxes"
            )
        up, boxes = data.geom_xmat[:, 6:], model.geom_aabb
        bottoms = data.geom_xpos[:, 2] + (up * boxes[:, :3] - np.abs(up) * boxes[:, 3:]).sum(axis=1)
        bottoms = bottoms[solid & (model.body_rootid[model.geom_bodyid] == base)]
        if len(names) == len(feet) and not (bottoms < heights.min()).any():
            raise FileError(
                f"{self.name}: the robot has no feet, as {_listed(names)} cannot collide; give them spheres, "
                "capsules or boxes with a contype or a conaffinity"
            )

    def fit_servos(self, servos: "list[_Servo]") -> None:
        """Put a plain position servo on each joint, in place of the file's actuators."""
        spec, mujoco = self.spec, self.mujoco
        gone = {actuator.name for actuator in spec.actuators} - {servo.name for servo in servos}
        self._drop_sensors(mujoco.mjtObj.mjOBJ_ACTUATOR, gone)
        for element in (*spec.keys, *spec.actuators):
            spec.delete(element)
        for servo in servos:
            added = spec.add_actuator(name=servo.name, trntype=mujoco.mjtTrn.mjTRN_JOINT, target=servo.joint)
            added.dyntype, added.gaintype = mujoco.mjtDyn.mjDYN_NONE, mujoco.mjtGain.mjGAIN_FIXED
            added.biastype, added.gear = mujoco.mjtBias.mjBIAS_AFFINE, [1, 0, 0, 0, 0, 0]
            added.gainprm[:] = added.biasprm[:] = added.ctrlrange[:] = 0
            added.ctrllimited, added.inheritrange = 0, 0
            added.forcelimited = int(np.isfinite(servo.torques).all())
            added.forcerange = servo.torques if added.forcelimited else [0, 0]


class _Servo:
    """What a joint's actuators amount to. A motor gives only a limit to the torque."""

    def __init__(self, model: Any, joint: int) -> None:
        self.joint, self.name = model.joint(joint).name, ""
        self.stiffness = self.damping = 0.0
        self.targets, self.torques = (-_NO_BOUND, _NO_BOUND), np.array([-np.inf, np.inf])
        actuators = [each for each, on in _joint_actuators(model) if on == joint]
        for actuator in reversed(actuators):
            found, torques = model.actuator(actuator), np.array([-np.inf, np.inf])
            gear, gain, (_, spring, damper) = found.gear[0], found.gainprm[0], found.biasprm[:3]
            is_affine = found.biastype[0] == import_mujoco().mjtBias.mjBIAS_AFFINE
            if is_affine:
                self.stiffness -= spring * gear**2
                self.damping -= damper * gear**2
            if found.ctrllimited[0] and is_affine and spring:
                self.targets = tuple(sorted(_floats(found.ctrlrange * gain / -spring / gear)))  # type: ignore[assignment]
            elif found.ctrllimited[0] and not is_affine:
                torques = np.sort(found.ctrlrange * gain)
            if found.forcelimited[0]:
                torques = np.clip(torques, *found.forcerange)
            self.name, self.torques = found.name, np.sort(torques * gear)


def _joint_actuators(model: Any) -> Iterator[tuple[int, int]]:
    """Each actuator that moves one joint, with that joint."""
    kinds = import_mujoco().mjtTrn
    for actuator, kind in enumerate(model.actuator_trntype):
        if kind in (int(kinds.mjTRN_JOINT), int(kinds.mjTRN_JOINTINPARENT)):
            yield actuator, int(model.actuator_trnid[actuator, 0])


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
    return list(dict.fromkeys(joint for _, joint in _joint_actuators(model) if joint in own)) or own


def _is_upright(model: Any, base: int, qpos: Array) -> bool:
    start = model.jnt_qposadr[model.body_jntadr[base]]
    w, x, y, z = qpos[start + 3 : start + 7]
    return bool(w * w - x * x - y * y + z * z > _UPRIGHT * (w * w + x * x + y * y + z * z))


def _depth(model: Any, joint: int) -> int:
    depth, dof = 0, model.jnt_dofadr[joint]
    while (dof := model.dof_parentid[dof]) >= 0:
        depth += 1
    return depth
