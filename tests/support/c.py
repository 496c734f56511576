"""Building a packed C file with each compiler that is installed, and playing observations through it."""

import ctypes
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

WARNINGS = ["-Wall", "-Wextra", "-Werror"]
OK, BAD_OBSERVATION, EMPTY_MASK, BAD_OUTPUT, BAD_INDEX = range(5)

_RUN_WASI = """const wasi = new (require("node:wasi").WASI)({version: "preview1", returnOnExit: true});
const module = new WebAssembly.Module(require("node:fs").readFileSync(process.argv[1]));
process.exitCode = wasi.start(new WebAssembly.Instance(module, {wasi_snapshot_preview1: wasi.wasiImport}));"""

# After the self-test, it answers each observation with a status and an action. A byte of 1 ahead of the
# observation starts an episode.
_DRIVER = """#include <stdio.h>
#include "policy.h"
static policy_state state;
static policy_obs obs;
static policy_action action;
int main(void) {
    int failed = policy_self_test(&state), starts;
    putchar(failed);
    while ((starts = getchar()) != EOF && fread(&obs, sizeof obs, 1, stdin)) {
        if (starts) policy_reset(&state);
        putchar(policy_act(&state, &obs, &action));
        fwrite(&action, sizeof action, 1, stdout);
    }
    return 0;
}
"""


def need(*programs):
    """Skip without these programs, except where `.ci/run` has installed them all."""
    if sys.platform != "linux":
        pytest.skip("these are the options and emulators of Linux")
    if missing := [program for program in programs if not shutil.which(program)]:
        absent = pytest.fail if os.environ.get("POLICYRUNNER_TOOLCHAINS") else pytest.skip
        absent(f"{missing[0]} is not installed")


def native_is_exact():
    """Whether the native backend is installed, and this CPU is within its promise."""
    from policyrunner.policies.backends.native import jit

    return bool(importlib.util.find_spec("llvmlite")) and jit.host().has_fma


def run(*command, **options):
    done = subprocess.run([str(part) for part in command], capture_output=True, timeout=600, **options)
    assert done.returncode == 0, (done.stdout[-3000:] + done.stderr[-3000:]).decode(errors="replace")
    return done.stdout


class Toolchain(NamedTuple):
    compiler: str  # with its options
    runner: tuple[str, ...] = ()
    also: tuple[str, ...] = ()  # programs that it needs
    start_up: tuple[Path, ...] = ()  # sources that every program needs

    def need(self):
        need(self.compiler.split()[0], *self.runner[:1], *self.also)

    def build(self, program, *sources, flags=()):
        self.need()
        run(*self.compiler.split(), *WARNINGS, *flags, *self.start_up, *sources, "-o", program, "-lm")
        return [*self.runner, program]


_HERE = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
TOOLCHAINS = {
    "gcc-O0": Toolchain("gcc -std=c99 -pedantic -O0"),
    "gcc-O2": Toolchain("gcc -O2"),
    "gcc-O3": Toolchain(f"gcc -O3 {_HERE}"),  # in its default mode, which fuses what it can
    "g++": Toolchain(f"g++ -x c++ -std=c++11 -pedantic -O2 {_HERE}"),
    "clang": Toolchain(f"clang -std=c99 -pedantic -O2 {_HERE}"),
    "aarch64": Toolchain("aarch64-linux-gnu-gcc -O2 -static", ("qemu-aarch64",)),
    "arm32": Toolchain("arm-linux-gnueabihf-gcc -O2 -static", ("qemu-arm",)),  # with no FMA instruction
    "wasm": Toolchain(
        "clang --target=wasm32-wasi -O2", ("node", "--no-warnings", "-e", _RUN_WASI), ("wasm-ld",)
    ),
}
# It has too little memory for every test. Its float64 arithmetic is all in software.
CORTEX_M4 = Toolchain(
    "arm-none-eabi-gcc -O2 -mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16 --specs=rdimon.specs "
    "-Wl,--section-start=.vectors=0",
    ("qemu-system-arm", "-machine", "mps2-an386", "-display", "none", "-semihosting", "-kernel"),
    start_up=(Path(__file__).parents[2] / "examples" / "c" / "cortex-m4.c",),
)


def structure(source, name):
    """The numpy type of one of the header's structures, such as "obs"."""
    header = Path(source).with_suffix(".h").read_text()
    body = re.search(rf"typedef struct {{\n((?:    .*\n)*)}} \w+_{name};", header)[1]
    kinds = {"float": "float32", "double": "float64"}
    members = re.findall(r"^    (\w+?)(?:_t)? (\w+)\[(\d+)\];", body, re.M)
    return np.dtype([(member, kinds.get(kind, kind), (int(n),)) for kind, member, n in members], align=True)


class Played(NamedTuple):
    self_test: int
    statuses: list[int]
    actions: np.ndarray  # with a field for each member


def play(source, toolchain, obs, starts=(0,), flags=()):
    """Build a `policy.c` and give it observations in turn, as arrays by member with a row for each step."""
    source, steps = Path(source), len(next(iter(obs.values())))
    (driver := source.with_name("driver.c")).write_text(_DRIVER)
    toolchain = TOOLCHAINS.get(toolchain, toolchain)
    command = toolchain.build(
        source.with_name("driver"), driver, source, flags=["-DPOLICY_SELF_TEST", *flags]
    )
    asked = np.zeros(steps, [("starts", "u1"), ("obs", structure(source, "obs"))])
    asked["starts"][list(starts)] = 1
    for member, array in obs.items():
        asked["obs"][member] = np.reshape(array, (steps, -1))
    source.with_name("asked").write_bytes(asked.tobytes())
    with source.with_name("asked").open("rb") as file, source.with_name("said").open("w+b") as said:
        subprocess.run(command, stdin=file, stdout=said, check=True, timeout=600)  # WASI loses bytes in pipes
    data = source.with_name("said").read_bytes()
    answers = np.frombuffer(data[1:], [("status", "u1"), ("action", structure(source, "action"))], steps)
    return Played(data[0], answers["status"].tolist(), answers["action"])


class Loaded:
    """A packed C file in this process, for an env to be played in a closed loop."""

    def __init__(self, source, toolchain="gcc-O2"):
        source = Path(source)
        TOOLCHAINS[toolchain].build(library := source.with_suffix(".so"), source, flags=["-shared", "-fPIC"])
        self._reset, self._act = (
            ctypes.CDLL(str(library))[f"{source.stem}_{name}"] for name in ("reset", "act")
        )
        self._obs, self._action = (np.zeros(1, structure(source, name)) for name in ("obs", "action"))
        self._state = np.full(2**20, np.nan).ctypes
        self.reset()

    def reset(self):
        self._reset(self._state)

    def act(self, **obs):
        """The status, and the action with a field for each member."""
        for member, array in obs.items():
            self._obs[member] = np.ravel(array)
        return self._act(self._state, self._obs.ctypes, self._action.ctypes), self._action[0].copy()
