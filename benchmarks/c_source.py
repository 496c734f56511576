"""A policy packed as C, against emx-onnx-cgen's C and against onnxruntime. It needs gcc and that program."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from gymnasium import spaces

import policyrunner as pr
from benchmarks import models
from benchmarks.timing import Call, Row, Skip, speedup
from policyrunner.tensors import Array

PEER = "emx-onnx-cgen"
ROWS = 256  # observations that differ, so that the CPU cannot learn which inputs are zero

_OURS = """#include "policy.c"
void many(const policy_obs *obs, policy_action *actions, int rows) {
    static policy_state state;
    for (int i = 0; i < rows; i++) policy_act(&state, obs + i, actions + i);
}"""
_THEIRS = """#include "peer.c"
void many(const float (*obs)[1][%d], float (*actions)[1][%d], int rows) {
    for (int i = 0; i < rows; i++) peer(obs[i], actions[i]);
}"""

_LOOP = """#include "policy.c"
policy_state state; policy_obs obs; policy_action action;
__attribute__((export_name("loop"))) void loop(void) {
    for (int i = 0; i < 100; i++) {
        obs.value[i % 48] = action.value[i % 12] + 1;
        policy_act(&state, &obs, &action);
    }
}"""
_NODE = """const module = new WebAssembly.Module(require("node:fs").readFileSync(process.argv[1]));
const {loop} = new WebAssembly.Instance(module).exports;
for (let i = 0; i < 200; i++) loop();"""


def _built(folder: Path, source: str, flags: str, obs: Array, expected: Array) -> Call:
    library, actions = folder / f"{len(list(folder.iterdir()))}.so", np.zeros_like(expected)
    command = ["gcc", *flags.split(), "-shared", "-fPIC", "-fno-semantic-interposition", "-xc", "-"]
    subprocess.run([*command, "-o", library, "-lm"], input=source.encode(), cwd=folder, check=True)
    call = functools.partial(ctypes.CDLL(str(library)).many, obs.ctypes, actions.ctypes, len(obs))
    call()
    np.testing.assert_allclose(actions, expected, atol=1e-4, err_msg="a wrong answer has no speed")
    return call


def _races(size: str, folder: Path) -> Iterator[Row]:
    (inputs, *_, outputs), _ = models.DENSE[size]
    model, obs = models.dense(size), models.normal(ROWS, inputs)
    session = models.session_of(model)
    (expected,) = session.run(None, {"obs": obs})
    singles = [models.session_run(session, {"obs": row[None]}) for row in obs]
    observations, actions = (spaces.Box(-np.inf, np.inf, (n,)) for n in (inputs, outputs))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pr.PolicyRunnerWarning)
        pr.pack(model, output=folder / "policy.c", observation_space=observations, action_space=actions)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 1
    onnx.save(model, folder / "peer.onnx")
    subprocess.run(
        [PEER, "compile", "--large-weight-threshold=0", "--model-name=peer", "peer.onnx"],
        cwd=folder,
        check=True,
        capture_output=True,
    )
    judged = size != "small"
    for flags, target in (("-O3 -march=native", 5), ("-O2", 1)):
        ours, theirs = (
            _built(folder, text, flags, obs, expected) for text in (_OURS, _THEIRS % (inputs, outputs))
        )
        name = f"C, `gcc {flags}`, {size}, {ROWS} decisions"
        yield speedup(name, ours, f"{PEER}, built alike", theirs, target=target if judged else None)
        if "native" in flags:
            calls = "`InferenceSession.run`", lambda: [single() for single in singles]
            yield speedup(name, ours, *calls, target=2 if judged else None)


def _in_webassembly(folder: Path) -> Row:
    """The cost of exact multiply-adds in software. Each call starts Node.js, which takes a small share."""
    (folder / "loop.c").write_text(_LOOP)
    calls = []
    for name, flags in (("unfused", ["-DPOLICY_UNFUSED"]), ("exact", [])):
        build = [
            "clang",
            "--target=wasm32-wasi",
            "-O2",
            "-msimd128",
            "-nostartfiles",
            "-Wl,--no-entry",
            *flags,
        ]
        subprocess.run([*build, "loop.c", "-o", name], cwd=folder, check=True)
        calls.append(functools.partial(subprocess.run, ["node", "-e", _NODE, name], cwd=folder, check=True))
    return speedup("C in WebAssembly with `-DPOLICY_UNFUSED`, large", calls[0], "the exact default", calls[1])


def rows() -> Iterator[Row]:
    if not (shutil.which("gcc") and shutil.which(PEER)):
        raise Skip(f"it needs gcc, and {PEER} from pip, on PATH")
    for size in models.DENSE:
        with tempfile.TemporaryDirectory() as folder:
            yield from _races(size, Path(folder))
            if size == "large" and all(map(shutil.which, ("clang", "wasm-ld", "node"))):
                yield _in_webassembly(Path(folder))
