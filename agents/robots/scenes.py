"""Making an MJCF file whole: its missing assets dropped, a floor added, and a servo on each joint."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from policyrunner.policies.support.extras import require
from policyrunner.policies.support.files import read_bytes
from policyrunner.tensors import Array
from policyrunner.tensors.errors import FileError, UsageError

_EVERY_BIT = 2**31 - 1
_FOOT_HEIGHT = 0.02  # bodies within this of the lowest are feet
_LEAST_FLOOR = 1.0  # half its width; anything smaller stands on the floor
NO_BOUND = 1e38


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


class FileServo:
    """What a joint's actuators amount to. A motor gives only a limit to the torque."""

    def __init__(self, model: Any, joint: int) -> None:
        self.joint, self.name = model.joint(joint).name, ""
        self.stiffness = self.damping = 0.0
        self.targets, self.torques = (-NO_BOUND, NO_BOUND), np.array([-np.inf, np.inf])
        actuators = [each for each, on in joint_actuators(model) if on == joint]
        for actuator in reversed(actuators):
            found, torques = model.actuator(actuator), np.array([-np.inf, np.inf])
            gear, gain, (_, spring, damper) = found.gear[0], found.gainprm[0], found.biasprm[:3]
            is_affine = found.biastype[0] == import_mujoco().mjtBias.mjBIAS_AFFINE
            if is_affine:
                self.stiffness -= spring * gear**2
                self.damping -= damper * gear**2
            if found.ctrllimited[0] and is_affine and spring:
                self.targets = tuple(sorted((found.ctrlrange * gain / -spring / gear).tolist()))
            elif found.ctrllimited[0] and not is_affine:
                torques = np.sort(found.ctrlrange * gain)
            if found.forcelimited[0]:
                torques = np.clip(torques, *found.forcerange)
            self.name, self.torques = found.name, np.sort(torques * gear)


def joint_actuators(model: Any) -> Iterator[tuple[int, int]]:
    """Each actuator that moves one joint and is not switched off, with that joint."""
    kinds = import_mujoco().mjtTrn
    for actuator, kind in enumerate(model.actuator_trntype):
        group = int(model.actuator_group[actuator])
        is_off = group >= 0 and model.opt.disableactuator >> group & 1
        if kind in (int(kinds.mjTRN_JOINT), int(kinds.mjTRN_JOINTINPARENT)) and not is_off:
            yield actuator, int(model.actuator_trnid[actuator, 0])


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


class Scene:
    """A file's description, less the assets that are missing, and with a floor."""

    def __init__(self, file: Path, name: str) -> None:
        self.mujoco, self.file, self.name = import_mujoco(), file, name
        alias = file.with_suffix(".xml")  # MuJoCo goes by the suffix
        held = {} if alias.name == file.name else {"include": {alias.name: read_bytes(file, "MJCF")}}
        self.spec = spec = self.mujoco.MjSpec.from_file(str(alias), **held)
        self.notes: list[str] = []
        self.bare: set[str] = set()  # the bodies that have lost a mesh to collide with
        for kind, elements in (("body", spec.bodies), ("joint", spec.joints)):
            for index, element in enumerate(elements):
                element.name = element.name or f"{kind} {index}"
        self._add_floor()
        if self._lacks_files():
            self._drop_textures()
            self._drop_meshes()
            self._add_floor()

    def _lacks_files(self) -> bool:
        """MuJoCo has the last word, since it also finds the files of models that are attached."""
        meshes = (self._is_missing(mesh.file, self.spec.meshdir) for mesh in self.spec.meshes)
        if not any(meshes) and not self._missing_textures():
            return False
        with contextlib.suppress(ValueError):
            self.spec.copy().compile()  # a failure would leave its marks
            return False
        return True

    def _is_missing(self, file: str, folder: str) -> bool:
        name = Path(file).name if self.spec.strippath else file
        return bool(file) and not (self.file.parent / folder / name).is_file()

    def _missing_textures(self) -> list[Any]:
        def is_missing(texture: Any) -> bool:
            return any(
                self._is_missing(file, self.spec.texturedir) for file in (texture.file, *texture.cubefiles)
            )

        return list(filter(is_missing, self.spec.textures))

    def _drop_textures(self) -> None:
        for texture in self._missing_textures():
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

    def fit_servos(self, servos: list[FileServo]) -> None:
        """Put a plain position servo on each joint, in place of the file's actuators."""
        spec, mujoco = self.spec, self.mujoco
        gone = {actuator.name for actuator in spec.actuators} - {servo.name for servo in servos}
        self._drop_sensors(mujoco.mjtObj.mjOBJ_ACTUATOR, gone)
        for element in (*spec.keys, *spec.actuators):
            spec.delete(element)
        spec.option.disableactuator = 0
        spec.option.disableflags &= ~int(mujoco.mjtDisableBit.mjDSBL_ACTUATION)
        for servo in servos:
            added = spec.add_actuator(name=servo.name, trntype=mujoco.mjtTrn.mjTRN_JOINT, target=servo.joint)
            added.dyntype, added.gaintype = mujoco.mjtDyn.mjDYN_NONE, mujoco.mjtGain.mjGAIN_FIXED
            added.biastype, added.gear = mujoco.mjtBias.mjBIAS_AFFINE, [1, 0, 0, 0, 0, 0]
            added.gainprm[:] = added.biasprm[:] = added.ctrlrange[:] = 0
            added.ctrllimited, added.inheritrange = 0, 0
            added.forcelimited = int(np.isfinite(servo.torques).all())
            added.forcerange = servo.torques if added.forcelimited else [0, 0]
