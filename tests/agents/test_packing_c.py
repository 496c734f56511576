"""A policy as C: its interface, its checks, its switches, and the very bytes of the native backend."""

import json
import platform
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import policyrunner as pr
from tests.agents.driving import ADDER, ADDER_SETTINGS, TRACKER, TRACKER_SETTINGS, echo, floats, free
from tests.support import c, cli
from tests.support.models import judge, mlp, model, normal

pytestmark = pytest.mark.filterwarnings("ignore::policyrunner.tensors.errors.PolicyRunnerWarning")
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it is about x86")

NETWORK = mlp(3, 300, 40, 1, activation="Relu", last="Tanh")
PENDULUM = {"env": "Pendulum-v1", "normalize": ([0, 0, 1], [1, 1, 4]), "contract": "action.decode=rescale"}
OBS = normal(30, 3)


@pytest.fixture(scope="module")
def pendulum(tmp_path_factory):
    return pr.pack(NETWORK, output=tmp_path_factory.mktemp("pendulum") / "policy.c", **PENDULUM)


@pytest.fixture(scope="module")
def evaluated():
    if not c.native_is_exact():
        pytest.skip("it needs llvmlite and a CPU with FMA")
    return pr.Agent(NETWORK, backend="native", **PENDULUM).act_batch(OBS).tobytes()


@pytest.mark.parametrize("toolchain", c.TOOLCHAINS)
def test_every_compiler_gives_the_evaluated_bytes(pendulum, evaluated, toolchain):
    played = c.play(pendulum.path, toolchain, {"value": OBS})
    assert (played.self_test, set(played.statuses), played.actions.tobytes()) == (0, {c.OK}, evaluated)


@on_x86
def test_a_build_for_any_x86_is_exact_on_one_without_fma(pendulum, evaluated):
    old = c.Toolchain("gcc -O2", ("qemu-x86_64", "-cpu", "Nehalem"))
    assert c.play(pendulum.path, old, {"value": OBS}).actions.tobytes() == evaluated


def test_the_switch_trades_the_last_bit_and_the_self_test_notices(pendulum, evaluated):
    played = c.play(pendulum.path, "gcc-O2", {"value": OBS}, flags=["-DPOLICY_UNFUSED"])
    assert played.self_test > 0
    assert played.actions.tobytes() != evaluated
    assert played.actions["value"].ravel() == pytest.approx(np.frombuffer(evaluated, np.float32), abs=1e-5)


def test_the_self_test_sees_past_an_argmax(tmp_path):
    packed = pr.pack(mlp(4, 64, 2), "CartPole-v1", tmp_path / "policy.c")
    assert c.play(packed.path, "gcc-O0", {"value": normal(1, 4)}, flags=["-DPOLICY_UNFUSED"]).self_test > 0


@pytest.mark.parametrize(
    ("compiler", "remedy"),
    [
        *((f"gcc {flag}", "-fno-fast-math") for flag in ("-ffast-math", "-Ofast", "-ffinite-math-only")),
        ("gcc -funsafe-math-optimizations", "-fno-fast-math"),
        ("clang -ffast-math", "-fno-fast-math"),
        pytest.param("gcc -mfpmath=387", "-msse2 -mfpmath=sse", marks=on_x86),
    ],
)
def test_inexact_arithmetic_is_a_compile_error(pendulum, compiler, remedy):
    c.need(compiler.split()[0])
    command = [*compiler.split(), "-fsyntax-only", pendulum.path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, remedy in done.stderr) == (1, True)
    c.run(*command, *remedy.split())


def test_float64_constants_cannot_be_cut_short(pendulum, tmp_path):
    c.need("gcc")
    command = ["gcc", "-fsyntax-only", "-fsingle-precision-constant"]
    done = subprocess.run([*command, pendulum.path], capture_output=True, text=True)  # it normalises in those
    assert (done.returncode, "-fno-single-precision-constant" in done.stderr) == (1, True)
    c.run(*command, "-fno-single-precision-constant", pendulum.path)
    c.run(*command, pr.pack(mlp(4, 2), "CartPole-v1", tmp_path / "policy.c").path)


def test_it_is_clean_under_stricter_warnings(pendulum):
    c.need("gcc")
    more = "-Wshadow -Wconversion -Wdouble-promotion -Wcast-qual -Wundef -Wfloat-equal -Wmissing-prototypes"
    c.run("gcc", "-fsyntax-only", "-DPOLICY_SELF_TEST", *c.WARNINGS, *more.split(), pendulum.path)


def test_the_self_test_does_not_ask_which_nan_a_kept_output_holds(tmp_path):
    network = model(
        "(float[N, 1] x) => (float[N, 1] y, float[N, 1] z) { y = Neg(x) o = Sub(x, x) z = Div(o, o) }"
    )
    spaces = {"observation_space": free(1), "action_space": free(1)}
    packed = pr.pack(network, output=tmp_path / "policy.c", contract="action.output=y", keep="z", **spaces)
    played = c.play(packed.path, "gcc-O0", {"value": floats(1)})
    assert (played.self_test, np.isnan(played.actions["z"]).all()) == (0, True)


def test_it_has_no_mutable_global_and_calls_next_to_nothing(pendulum, tmp_path):
    c.need("aarch64-linux-gnu-gcc")
    c.run("aarch64-linux-gnu-gcc", "-O0", "-c", pendulum.path, "-o", tmp_path / "policy.o")
    listed = c.run("aarch64-linux-gnu-nm", tmp_path / "policy.o").decode()
    symbols = {name: kind for kind, name in re.findall(r" (\w) (\w+)$", listed, re.M)}
    assert set(symbols.values()) <= set("TtrU")
    assert {name for name, kind in symbols.items() if kind == "T"} == {"policy_act", "policy_reset"}
    assert {name for name, kind in symbols.items() if kind == "U"} <= {"memcpy", "memset", "copysignf"}


def test_what_it_needs_is_told(pendulum, tmp_path):
    weights, biases = 3 * 300 + 300 * 40 + 40, 300 + 40 + 1
    told = pendulum.to_dict()
    assert told["multiplications"] == weights
    assert 4 * (weights + biases) <= told["flash_bytes"] <= 4 * (weights + biases) + 200
    c.need("gcc")
    c.run("gcc", "-O0", "-DPOLICY_UNFUSED", "-fstack-usage", "-c", pendulum.path, cwd=tmp_path)
    frames = sorted(map(int, re.findall(r"\t(\d+)\t", (tmp_path / "policy.su").read_text())))
    assert told["stack_bytes"] == pytest.approx(sum(frames[-2:]), rel=0.1)
    assert all(f"{told[key]:,}" in str(pendulum) for key in ("flash_bytes", "stack_bytes", "multiplications"))


def test_a_fault_is_a_status_and_changes_nothing(tmp_path):
    network = model(
        """(float[N, 1] x, float[N, 1] h) => (float[N, 2] y, float[N, 1] next) {
        root = Sqrt(x) next = Add(h, root) y = Concat<axis=1>(next, h) }"""
    )
    contract = [
        {"inputs": ADDER_SETTINGS["inputs"]},
        "action.output=y",
        "action.decode=argmax",
        "mask.use=true",
    ]
    packed = pr.pack(
        network,
        output=tmp_path / "p.c",
        observation_space=free(1),
        action_space=Discrete(2),
        contract=contract,
        keep="next",
    )
    policy = c.Loaded(packed.path)
    steps = [(4, [0, 1]), (np.inf, [1, 1]), (np.nan, [1, 1]), (4, [0, 0]), (-1, [1, 1]), (9, [7, 1])]
    played = [policy.act(value=x, mask=mask) for x, mask in steps]
    assert [(status, action["value"].item(), action["next"].item()) for status, action in played] == [
        *(
            (status, 1, 2)
            for status in (c.OK, c.BAD_OBSERVATION, c.BAD_OBSERVATION, c.EMPTY_MASK, c.BAD_OUTPUT)
        ),
        (c.OK, 0, 5),
    ]


def test_memory_lasts_until_a_reset(tmp_path):
    spaces = {"observation_space": free(1), "action_space": free(1)}
    packed = pr.pack(ADDER, output=tmp_path / "policy.c", contract=ADDER_SETTINGS, **spaces)
    played = c.play(packed.path, "gcc-O0", {"value": floats(1, 2, 3, 4, 5)}, starts=[0, 3])
    assert (played.self_test, played.actions["value"].ravel().tolist()) == (0, [1, 3, 6, 4, 9])


def test_each_leaf_is_an_array_of_its_own_type_under_a_safe_name(tmp_path):
    hostile = "*/ #error ??/\n/* é\\"
    observed = {
        "class": free(2, dtype=np.float64),
        "NAN": Discrete(3, start=1),
        "mask": Tuple([MultiBinary(2)]),
    }
    observed |= {hostile: Box(0, 255, (1, 2), np.uint8), "a b": free(1), "a-b": free(1)}
    spaces = {
        "observation_space": Dict(list(observed.items())),
        "action_space": Tuple([MultiDiscrete([2, 3], start=[5, 0]), Box(-1, 1, (2,)), MultiBinary(2)]),
    }
    parts = {"0": (0, "argmax"), "1": (5, "clip"), "2": (7, "threshold")}
    action = {key: {"output": "y", "offset": at, "decode": how} for key, (at, how) in parts.items()}
    keys = {
        "inputs": {"x": {"role": "observation", "keys": ["class", "NAN", "mask.0", hostile], "one_hot": True}}
    }
    arguments = {"policy": echo(9), "contract": [{"action": action}, keys], **spaces}
    packed = pr.pack(output=tmp_path / "policy.c", **arguments)
    members = {
        name: (kind.base.name, kind.shape[0])
        for name, (kind, _) in c.structure(packed.path, "obs").fields.items()
    }
    assert members == {
        "class_": ("float64", 2),
        "NAN_": ("int64", 1),
        "mask_0": ("int8", 2),
        "error": ("uint8", 2),
        "a_b": ("float32", 1),
        "a_b_": ("float32", 1),
    }
    obs = {"class_": [[0.5, 0.25]] * 2, "NAN_": [3, 4], "mask_0": [[0, 1]] * 2, "error": [[9, 0]] * 2}
    played = c.play(packed.path, "g++", obs)
    assert (played.self_test, played.statuses) == (0, [c.OK, c.BAD_OBSERVATION])
    assert [played.actions[0][f"value_{i}"].tolist() for i in range(3)] == [[5, 2], [0, 1], [1, 0]]
    assert played.actions.dtype["value_0"].base == np.int64


def test_a_large_work_area_is_part_of_the_state(tmp_path):
    network = model(
        """(float[N, 3, 40, 40] x) => (float[N, 2] y) {
        seen = Conv<pads=[1, 1, 1, 1]>(x, w) top = GlobalMaxPool(seen) y = Flatten(top) }""",
        w=normal(2, 3, 3, 3),
    )
    spaces = {"observation_space": Box(0, 1, (3, 40, 40)), "action_space": free(2)}
    packed, obs = pr.pack(network, output=tmp_path / "policy.c", **spaces), abs(normal(2, 3, 40, 40))
    assert packed.state > 20_000 > 1000 > packed.stack
    played = c.play(packed.path, "wasm", {"value": obs})
    assert played.self_test == 0
    assert played.actions["value"] == pytest.approx(judge(network, {"x": obs})["y"], rel=1e-5)


def test_kept_outputs_join_the_action(tmp_path):
    onnx.save(TRACKER, source := tmp_path / "tracker.onnx")
    done = cli.run("pack", source, *TRACKER_SETTINGS, "-o", tmp_path / "policy.c", "--keep=pose", "--json")
    assert json.loads(done.out)["dropped"] == ["status"]
    played = c.play(tmp_path / "policy.c", "gcc-O2", {"value": normal(2, 2), "time_step": [3, 5]})
    assert (played.self_test, played.statuses) == (0, [c.OK, c.BAD_INDEX])
    wanted = judge(TRACKER, {"obs": normal(1, 2), "time_step": floats([3])})["pose"]
    assert np.array_equal(played.actions["pose"][:1], wanted)


def test_names_take_the_stem_so_that_policies_can_share_a_program(tmp_path):
    for name in ("left-arm.c", "2nd.c"):
        pr.pack(mlp(4, 2), "CartPole-v1", tmp_path / name)
    (both := tmp_path / "both.c").write_text(
        """#include "left-arm.c"
        #include "2nd.c"
        int main(void) {
            left_arm_state one; policy_2nd_state other;
            return left_arm_self_test(&one) != LEFT_ARM_OK || policy_2nd_self_test(&other) != POLICY_2ND_OK;
        }
        """
    )
    flags = ["-DLEFT_ARM_SELF_TEST", "-DPOLICY_2ND_SELF_TEST"]
    c.run(*c.TOOLCHAINS["gcc-O2"].build(tmp_path / "both", both, flags=flags))


def test_what_c_cannot_express_is_refused_by_name(tmp_path):
    network = model(
        "(float[N, 4] x) => (float[N, 4] y) { sums = CumSum(x, axis) y = Tanh(sums) }", axis=np.int64(1)
    )
    network.graph.node[0].name = "running_total"
    onnx.save(network, source := tmp_path / "model.onnx")
    command = [
        "pack",
        source,
        "--set=observation_space=Box(-1, 1, (4,))",
        "--set=action_space=Box(-1, 1, (4,))",
    ]
    done = cli.run(*command, "-o", tmp_path / "policy.c")
    assert (done.code, list(tmp_path.iterdir())) == (1, [source])
    assert re.search("C cannot express .*running_total.*pack it as ONNX", done.out + done.err)
    assert cli.run(*command, "-o", tmp_path / "policy.onnx").code == 0


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("mine.c", "mine.h: policyrunner did not write this"),
        ("main.c", "main.c: policyrunner did not write this"),
        ("a.cpp", "name it a.c"),
        ("a.hpp", "name it a.c"),
        ('a"b.c', "choose a plain one"),
        ("math.c", "choose a plain one"),
    ],
)
def test_a_bad_name_is_refused_and_nothing_is_lost(tmp_path, name, problem):
    files = dict.fromkeys(["mine.h", "main.c"], "int precious;\n")
    for file, text in files.items():
        (tmp_path / file).write_text(text)
    with pytest.raises(pr.PolicyRunnerError, match=problem):
        pr.pack(mlp(4, 2), "CartPole-v1", tmp_path / name)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == files


def test_without_llvmlite_it_writes_the_same_files_over_its_own(tmp_path):
    onnx.save(NETWORK, source := tmp_path / "model.onnx")
    packed = pr.pack(source, output=tmp_path / "policy.c", **PENDULUM)
    texts = [packed.path.read_text(), packed.header.read_text()]
    packed.path.unlink()
    script = f"""import sys; sys.modules["llvmlite"] = None
import policyrunner as pr
pr.pack("model.onnx", output="policy.c", **{PENDULUM})"""
    c.run(sys.executable, "-c", script, cwd=tmp_path)
    assert [packed.path.read_text(), packed.header.read_text()] == texts
    assert str(tmp_path) not in "".join(texts)
