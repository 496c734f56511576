"""Pictures of a robot, from a camera that follows it."""

import ctypes.util
import importlib
import os
import sys
import warnings
from typing import Any

import numpy as np

from policyrunner.agents.robots.mjcf import Mjcf
from policyrunner.agents.robots.scenes import import_mujoco
from policyrunner.envs.errors import EnvError, explain
from policyrunner.tensors import Array

_WIDTH, _HEIGHT = 640, 480
_COLLISION_GROUP = 3  # by custom, and hidden by default
_LIBRARIES = {"egl": "EGL", "osmesa": "OSMesa"}


class Camera:
    """Draws a model of its own, so that the one that is played needs no meshes or textures."""

    def __init__(self, mjcf: Mjcf) -> None:
        self.mujoco = mujoco = import_mujoco()
        self.model = model = mjcf.scene()
        model.vis.global_.offwidth, model.vis.global_.offheight = _WIDTH, _HEIGHT
        model.vis.quality.shadowsize = min(model.vis.quality.shadowsize, 1024)  # most draw in software
        model.vis.quality.offsamples, model.mat_reflectance[:] = 0, 0
        self.data, self.base = mujoco.MjData(model), mjcf.base
        self.options, self.view = mujoco.MjvOption(), mujoco.MjvCamera()
        self.is_own = model.body_rootid[model.geom_bodyid] == mjcf.base
        if mjcf.notes or (model.geom_group[self.is_own] >= _COLLISION_GROUP).all():
            self.options.geomgroup[_COLLISION_GROUP] = 1
        self.view.azimuth, self.view.elevation, self.view.distance = 120, -15, 0
        self.scene = mujoco.MjvScene(model, maxgeom=model.ngeom + 1000)
        self.shows_skeleton = bool(mjcf.notes)
        self.gl, self.context = _open(model)

    def picture(self, qpos: Array) -> Array:
        mujoco, model, data, view = self.mujoco, self.model, self.data, self.view
        data.qpos[:] = qpos
        for compute in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight):
            compute(model, data)
        centre = data.subtree_com[self.base]
        if not view.distance:
            reach = np.linalg.norm(data.geom_xpos - centre, axis=1) + model.geom_rbound
            view.distance, view.lookat[2] = 3.5 * reach[self.is_own].max(), centre[2]
        view.lookat[:] = (
            *centre[:2],
            0.95 * view.lookat[2] + 0.05 * centre[2],
        )  # it does not bob with the gait
        self.gl.make_current()
        mujoco.mjv_updateScene(model, data, self.options, None, view, mujoco.mjtCatBit.mjCAT_ALL, self.scene)
        if self.shows_skeleton:
            self._add_skeleton()
        frame, pixels = mujoco.MjrRect(0, 0, _WIDTH, _HEIGHT), np.empty((_HEIGHT, _WIDTH, 3), np.uint8)
        mujoco.mjr_render(frame, self.scene, self.context)
        mujoco.mjr_readPixels(pixels, None, frame, self.context)
        return pixels[::-1].copy()

    def _add_skeleton(self) -> None:
        """A rod from each body to its parent, since without its meshes a robot may be little but feet."""
        mujoco, model, scene, places = self.mujoco, self.model, self.scene, self.data.xpos
        capsule, colour = mujoco.mjtGeom.mjGEOM_CAPSULE, np.array([0.9, 0.55, 0.2, 1], np.float32)
        for body in np.flatnonzero(model.body_rootid == self.base)[1 : scene.maxgeom - scene.ngeom]:
            rod = scene.geoms[scene.ngeom]
            mujoco.mjv_initGeom(rod, capsule, np.zeros(3), np.zeros(3), np.eye(3).ravel(), colour)
            mujoco.mjv_connector(
                rod, capsule, self.view.distance / 150, places[model.body_parentid[body]], places[body]
            )
            scene.ngeom += 1

    def close(self) -> None:
        self.gl.make_current()
        self.context.free()
        self.gl.free()


def _open(model: Any) -> tuple[Any, Any]:
    """An OpenGL context, and MuJoCo's within it. Without a display, it takes a library that needs none."""
    mujoco, chosen = import_mujoco(), os.environ.get("MUJOCO_GL", "")
    is_headless = sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
    try:
        maker = mujoco
        if is_headless and not chosen:
            found = (name for name, library in _LIBRARIES.items() if ctypes.util.find_library(library))
            if not (chosen := os.environ.get("PYOPENGL_PLATFORM") or next(found, "")):
                raise OSError("there is no display, and neither EGL nor OSMesa")
            maker = importlib.import_module(f"mujoco.{chosen}")
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # GLFW only warns that it has no display
            # MuJoCo's class cleans up after a context that it failed to make, and prints a traceback for it.
            gl = type("GLContext", (maker.GLContext,), {"_context": None})(_WIDTH, _HEIGHT)
        gl.make_current()
        context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_100)
    except Exception as error:  # each OpenGL binding has its own ways to fail
        raise EnvError(
            f"nothing here can render ({explain(error)}); install a software renderer, as with "
            "`apt-get install libosmesa6`, and set MUJOCO_GL=osmesa, or with a GPU's driver MUJOCO_GL=egl"
        ) from error
    mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, context)
    return gl, context
