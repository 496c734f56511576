"""A real sweep and its report, at 100,000 and at 1,000,000 stored episodes. Linux only, for its memory."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import onnx

from benchmarks import models
from benchmarks.timing import Row, Skip

EPISODES = int(os.environ.get("POLICYRUNNER_STORED_EPISODES", 1_000_000))
CHECKPOINTS = [(method, run, step) for method in "ab" for run in range(2) for step in range(5)]
PLAN = """
episodes = {episodes}
rescore = 0
models = [{{ path = "{{method}}_{{run}}_{{step}}.onnx" }}]
envs = "benchmarks.storage:OneStep"
"""
# The kernel's figure for a child includes what its parent held when it started, so the child reads its own.
MEASURED = """
import atexit, pathlib, re, sys
from policyrunner.cli.main import main
status = pathlib.Path("/proc/self/status")
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1], file=sys.stderr))
main()
"""


class OneStep(gym.Env[Any, Any]):
    """Costs next to nothing, so that what is timed is the sweep."""

    observation_space = gym.spaces.Box(0.0, 1.0, (4,))
    action_space = gym.spaces.Discrete(2)
    _obs = np.zeros(4, np.float32)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._reward = seed * 7919 % 1000 / 7
        return self._obs, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self._obs, self._reward, True, False, {}


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def _cost(*arguments: str | Path) -> Cost:
    began, root = time.perf_counter(), Path(__file__).parents[1]
    done = subprocess.run(
        [sys.executable, "-c", MEASURED, *arguments], cwd=root, capture_output=True, check=True
    )
    return Cost(time.perf_counter() - began, int(done.stderr.split()[-1]) / 1024)


def _sweep_and_report(folder: Path, episodes: int) -> tuple[Cost, Cost]:
    plan = folder / f"{episodes}.toml"
    plan.write_text(PLAN.format(episodes=episodes // len(CHECKPOINTS)))
    sweep = _cost("sweep", plan, "--workers", "1")
    return sweep, _cost("report", plan.with_suffix(".sqlite"), "-o", plan.with_suffix(".html"))


def rows() -> Iterator[Row]:
    if sys.platform != "linux":
        raise Skip("it reads peak memory from /proc")
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), models.dense("small")
        for method, run, step in CHECKPOINTS:
            model.doc_string = f"{method}_{run}_{step}"  # equal files would share their episodes
            onnx.save(model, folder / f"{model.doc_string}.onnx")
        small, small_report = _sweep_and_report(folder, EPISODES // 10)
        large, report = _sweep_and_report(folder, EPISODES)
        resumed = _cost("sweep", folder / f"{EPISODES}.toml")
        database, page = ((folder / f"{EPISODES}.{kind}").stat().st_size for kind in ("sqlite", "html"))

    many, fewer = f"{EPISODES:,} episodes", f"{EPISODES // 10:,} episodes"
    for what, ours, theirs, unit, target in [
        ("time of `sweep`", large.seconds, small.seconds, "s", 10),
        ("peak memory of `sweep`", large.megabytes, small.megabytes, "MB", 1.1),
        ("time of `report`", report.seconds, small_report.seconds, "s", 10),
    ]:
        detail = f"{ours:.1f} {unit} against {theirs:.1f} {unit}"
        yield Row(f"{what}, {many}", fewer, ours / theirs, target, at_most=True, detail=detail)
    yield Row(f"`report`, {many}", "", report.seconds, 30, True, "s", f"a page of {page / 1e3:.0f} kB")
    yield Row(f"`sweep` with all of {many} stored", "", resumed.seconds, unit="s")
    yield Row("database, for each episode", "", database / EPISODES, unit="bytes")
