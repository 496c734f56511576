"""One arithmetic: the documented rule, on this CPU, on aarch64, and in C from every compiler."""

import hashlib
import math
import operator
import subprocess
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import policyrunner as pr
from policyrunner.policies.backends.native import jit
from policyrunner.policies.backends.native.rows import RowBackend
from policyrunner.policies.compiler import reference
from policyrunner.policies.compiler.codegen.memory import PLAIN
from policyrunner.policies.compiler.codegen.plan import write_plan
from policyrunner.policies.compiler.render.c import type_name
from policyrunner.policies.compiler.render.c_prelude import prelude
from policyrunner.policies.compiler.render.c_program import ProgramText
from tests.policies.backends.native.support import (
    TARGETS,
    bits,
    compiled,
    part_of,
    random_inputs,
    rows_of,
    typed,
)
from tests.policies.backends.native.test_operators import CODES, UNARY, ints, several
from tests.policies.backends.native.test_program import EVERYTHING
from tests.policies.backends.native.test_random_graphs import graphs
from tests.policies.backends.native.test_windows import convolutional_graphs, residual_network
from tests.support import aarch64
from tests.support.c import CORTEX_M4, TOOLCHAINS
from tests.support.models import normal

pytestmark = pytest.mark.skipif(not jit.host().has_fma, reason="a CPU without FMA is outside the promise")
COMPILERS = TOOLCHAINS | {"cortex-m4": CORTEX_M4}
fused = pytest.mark.parametrize("target", [t for t in TARGETS if t.has_fma], ids=lambda t: 8 * t.vector_bytes)


def rounded(exact):
    """The nearest float32 of a fraction, the even one if there are two."""
    near = np.float32(float(exact))
    around = [np.nextafter(near, np.float32(way)) for way in (-np.inf, np.inf)]
    return min([near, *around], key=lambda x: (abs(Fraction(float(x)) - exact), x.view(np.int32) & 1))


def chain(inputs, weights):
    total = np.float32(0)
    for x, w in zip(inputs.tolist(), weights.tolist(), strict=True):
        total = rounded(Fraction(x) * Fraction(w) + Fraction(float(total)))
    return total


def halved(parts):
    while len(parts) > 1:
        parts = list(map(operator.add, parts[: len(parts) // 2], parts[len(parts) // 2 :]))
    return parts[0]


@fused
def test_sums_follow_the_rule_in_the_manual(target):
    x, w, b, image, filters = (
        normal(1, 75),
        normal(75, 19),
        normal(19),
        normal(1, 3, 2, 4),
        normal(2, 3, 2, 3),
    )
    body = "wide = Gemm(x, w, b) narrow = Gemm(x, v, c) sum = ReduceSum(x, last) seen = Conv(image, filters)"
    weights = {"w": w, "b": b, "v": w[:, :6].copy(), "c": b[:6], "filters": filters, **ints(last=[1])}
    proto = typed(
        "float[batch, 75] x, float[batch, 3, 2, 4] image", body, "wide, narrow, sum, seen", **weights
    )
    by_pixel = image[0].transpose(1, 2, 0)
    expected = [
        [chain(x[0], w[:, j]) + b[j] for j in range(19)],
        [halved([chain(x[0, i::16], w[i::16, j]) for i in range(16)]) + b[j] for j in range(6)],
        [halved([chain(x[0, i::16], np.ones(75)[i::16]) for i in range(16)])],
        [
            chain(by_pixel[:, i : i + 3].ravel(), f.transpose(1, 2, 0).ravel())
            for f in filters
            for i in (0, 1)
        ],
    ]
    assert bits(compiled(proto, target).run([x, image])) == bits(map(np.float32, expected))


def awkward_products():
    """Triples whose exact sum lies next to a tie between two floats, normal or subnormal; then any."""
    near = np.float32([[1 + 2**-23, 2**-24 * (1 - 2**-23), 1 + k * 2**-23] for k in (0, 1, 2, 3)])
    tiny = np.float32([[2**-75 * (1 + 2**-23), 2**-75 * (1 - 2**-23), 2**-128 + k * 2**-149] for k in (0, 1)])
    signs = np.float32([[1, 1, 1], [-1, 1, 1], [1, -1, -1], [1, 1, -1]])
    return np.concatenate([(np.concatenate([near, tiny])[:, None] * signs).reshape(-1, 3), normal(40, 3)])


def test_fma_in_numpy_rounds_once():
    triples = awkward_products()
    exact = [rounded(Fraction(a) * Fraction(b) + Fraction(c)) for a, b, c in triples.tolist()]
    twice = (triples[:, 0].astype(float) * triples[:, 1] + triples[:, 2]).astype(np.float32)
    assert reference.fma(*triples.T).tolist() == exact != twice.tolist()


def in_c(proto, toolchain, inputs, folder):
    """The outputs of plain loops, row by row."""
    part = part_of(proto)
    specs, rows = [*part.inputs, *part.outputs], len(inputs[0])
    plan = write_plan(specs, RowBackend().compile(part).results, PLAIN)
    text = ProgramText(plan, "p", names := [f"array{i}" for i in range(len(specs))])
    rooms = "".join(
        f"{type_name(room.dtype)} {name}[{room.size}]; " for name, room in text.temporaries.items()
    )
    sizes = [int(np.prod(spec.at(1))) for spec in specs]
    arrays = [
        f"static {type_name(s.dtype)} {name}[{n}];" for s, name, n in zip(specs, names, sizes, strict=True)
    ]
    reads = " && ".join(f"fread({name}, sizeof {name}, 1, stdin)" for name in names[: len(inputs)])
    writes = [f"fwrite({name}, sizeof {name}, 1, stdout);" for name in names[len(inputs) :]]
    main = [f"struct room {{ {rooms}int64_t fault[1]; }} work[1];", f"int main(void) {{ while ({reads}) {{"]
    code = "\n".join(
        [*text.constants, *text.functions, *arrays, *main, *text.calls, *writes, "} return 0; }"]
    )
    (folder / "plain.c").write_text(
        f"#include <stdint.h>\n#include <stdio.h>\n{prelude('p', code)}\n{code}\n"
    )
    command = COMPILERS[toolchain].build(folder / "plain", folder / "plain.c")
    (folder / "in").write_bytes(
        b"".join(x.tobytes() for i in range(rows) for x in rows_of(part.inputs, inputs, [i]))
    )
    with (folder / "in").open("rb") as given, (folder / "out").open("wb") as answered:
        subprocess.run(command, stdin=given, stdout=answered, check=True, timeout=60)
    answers = np.fromfile(folder / "out", [(spec.name, spec.dtype, spec.at(1)) for spec in part.outputs])
    return [np.concatenate(answers[spec.name], spec.batch_axis or 0) for spec in part.outputs]


def every_function(kind):
    calls = [f"{name}(x)" for name in UNARY.split()] + [
        f"Cast<to={code}>(x)" for code in (*CODES.values(), 12, 13)
    ]
    calls += [f"{name}(x, e)" for name in ("Pow", "Mod<fmod=1>", "Max", "Div", "Less")] + ["Add(product, x)"]
    calls += [f"{name}(x, {zero})" for name in ("Max", "Min") for zero in ("plus", "minus")]
    rng, dtype = np.random.default_rng(0), np.dtype(kind if kind == "double" else "float32")
    any_bits = np.frombuffer(rng.bytes(200 * dtype.itemsize), dtype)
    edges = np.array([0, -0.0, 1, -1, 0.5, 2.5, np.inf, -np.inf, 2**31, -(2**31), 2**63, 2**64], dtype)
    x = np.concatenate([any_bits, edges, 3 * rng.standard_normal(388, dtype)]).reshape(-1, 3)
    return several(
        f"{kind}[batch, 3] x, {kind}[batch, 3] e",
        *calls,
        first="product = Mul(x, e)",
        plus=edges[0],
        minus=edges[1],
    ), [
        x,
        x[::-1].copy(),
    ]


def integers():
    kinds = ("int8", "uint16", "int32", "uint32", "int64")
    names = ("Add", "Sub", "Mul", "Div", "Mod", "Max", "BitwiseXor", "Less")
    calls = [f"{name}(a{kind}, b{kind})" for kind in kinds for name in names]
    calls += [f"{name}(a{kind})" for kind in kinds for name in ("Abs", "Sign", "BitwiseNot", "Cast<to=1>")]
    calls += ["ArgMax<axis=1>(aint32)", "Equal(aint32, aint32)", "ReduceProd(aint64, last)"]
    inputs = ", ".join(f"{kind}[batch, 5] {side}{kind}" for kind in kinds for side in "ab")
    ends = {kind: np.array([np.iinfo(kind).min, np.iinfo(kind).max, 0, 1, 7], kind) for kind in kinds}
    arrays = [x for kind in kinds for x in np.meshgrid(ends[kind], ends[kind] - ends[kind][3] * 2)]
    return several(inputs, *calls, **ints(last=[1])), arrays


def products():
    """In a chain of two, the first term is the addend."""
    a, b, c = awkward_products().T
    weights = np.stack([np.ones_like(b), b])
    return typed("float[batch, 2] x", "y = MatMul(x, w)", w=weights), [np.stack([c, a], 1)]


def wide_products():
    """The same in float64: sums that cancel, ties, and results at both ends of the range."""
    rng = np.random.default_rng(0)
    powers = np.ldexp(1.0, rng.choice([-1070, -1022, -537, -53, 0, 0, 53, 511, 1023], (2, 64)))
    short = 1 + np.ldexp(1.0, -rng.choice([1, 26, 27, 52], (2, 64)))
    a, b = np.where(rng.random((2, 64)) < 0.5, short, rng.uniform(1, 2, (2, 64))) * powers
    a[:4], b[::2] = [0, -0.0, np.inf, np.nan], -b[::2]
    with np.errstate(all="ignore"):
        addends = [-a * b, *(np.ldexp(a * b, n) for n in (-200, -106, -53, -1, 53, 54)), a, 0 * a, 1 / a]
    x = np.stack([np.concatenate(addends), np.tile(a, len(addends))], 1)
    return typed("double[batch, 2] x", "y = MatMul(x, w)", w=np.stack([np.ones_like(b), b])), [x]


def wide_sums():
    """Of 1 and terms of every size, which software has to align."""
    terms = np.ldexp(np.random.default_rng(0).uniform(-2, 2, (60, 60)), -np.arange(60))
    return several("double[batch, 60] x", "Sub(one, x)", "Add(x, one)", one=np.float64(1)), [terms]


def bait():
    """gcc 12 turns the first into one fused instruction, and drops both casts of the second."""
    body = "product = Mul(x, y) signed = Mul(z, signs) sum = Add(product, signed)"
    body += " narrow = Cast<to=1>(x) wide = Cast<to=11>(narrow)"
    inputs = ", ".join(f"double[batch, 2] {name}" for name in "xyz")
    arrays = np.random.default_rng(0).standard_normal((3, 20, 2))
    return typed(inputs, body, "sum, wide", signs=np.float64([-1, 1])), list(arrays)


def with_random_inputs(proto, batch=7):
    return proto, random_inputs(part_of(proto), batch)


FAMILIES = {
    "float": lambda: every_function("float"),
    "double": lambda: every_function("double"),
    "integers": integers,
    "products": products,
    "wide products": wide_products,
    "wide sums": wide_sums,
    "bait": bait,
    "mixed": lambda: with_random_inputs(EVERYTHING),
    "images": lambda: with_random_inputs(residual_network()),
}
# Each toolchain and each family has a turn or two; `HYPOTHESIS_PROFILE=thorough` crosses them all.
TURNS = [
    *(("float", name) for name in ("gcc-O3", "wasm")),
    *(("double", name) for name in ("aarch64", "g++")),
    *(("integers", name) for name in ("gcc-O2", "clang", "arm32")),
    *(("products", name) for name in ("arm32", "wasm")),
    *((family, "cortex-m4") for family in ("wide products", "wide sums")),
    *(("bait", "gcc-O3"), ("mixed", "gcc-O0"), ("images", "gcc-O3")),
]
if settings().max_examples > 100:
    TURNS = [(family, name) for family in FAMILIES for name in COMPILERS]


@pytest.mark.parametrize(("family", "toolchain"), TURNS)
def test_c_gives_the_same_bits(family, toolchain, tmp_path):
    proto, inputs = FAMILIES[family]()
    assert bits(in_c(proto, toolchain, inputs, tmp_path)) == bits(compiled(proto).run(inputs))


@pytest.mark.parametrize("family", FAMILIES)
def test_aarch64_gives_the_same_bits(family, tmp_path):
    proto, inputs = FAMILIES[family]()
    here = compiled(proto).run(inputs)
    with aarch64.emulated(tmp_path):
        assert bits(compiled(proto).run(inputs)) == bits(here)


@settings(max_examples=settings().max_examples // 2)
@given(graphs() | convolutional_graphs(), st.sampled_from(list(TOOLCHAINS)))
def test_random_graphs_in_c(tmp_path_factory, proto, toolchain):
    proto, inputs = with_random_inputs(proto)
    assert bits(in_c(proto, toolchain, inputs, tmp_path_factory.mktemp("c"))) == bits(
        compiled(proto).run(inputs)
    )


def test_a_float_beyond_an_integer_type_stops_at_its_end():
    x = np.float32([[np.nan, np.inf, -np.inf, 3e9, -3e9, -1.9]])
    signed, unsigned = compiled(several("float[batch, 6] x", "Cast<to=6>(x)", "Cast<to=12>(x)")).run([x])
    assert signed.tolist() == [[0, 2**31 - 1, -(2**31), 2**31 - 1, -(2**31), -1]]
    assert unsigned.tolist() == [[0, 2**32 - 1, 0, 3_000_000_000, 0, 0]]


def test_constants_are_folded_alike_on_every_cpu():
    """numpy's own float32 functions and BLAS miss the nearest float, and each CPU's code in its own way."""
    c, w = normal(1, 400), normal(400, 400) / 20
    body = "e = Exp(c) t = Tanh(c) m = MatMul(c, w) a = Mul(x, e) b = Mul(x, t) d = Mul(x, m)"
    policy = pr.load(typed("float[batch, 1] x", body, "a, b, d", c=c, w=w), "native")
    numbers = c[0].tolist()
    products = [math.fsum(map(operator.mul, numbers, column)) for column in w.T.tolist()]
    expected = np.float32([list(map(math.exp, numbers)), list(map(math.tanh, numbers)), products])
    assert bits(policy.run({"x": np.float32([[1]])}).values()) == bits(expected)


def spread(*shape):
    """Numbers within ±2 from exact arithmetic, which no random generator's version can change."""
    return (
        (np.arange(1, np.prod(shape) + 1) ** 2 * 7919 % 65521 / 16384 - 2).astype(np.float32).reshape(shape)
    )


def digest(arrays):
    return hashlib.sha256(b"".join(bits(arrays))).hexdigest()[:16]


# The tests above hold these bits to the rule. Here they are held to every other machine and release: a change
# that moves one changes what users have shipped, and needs a new version number.
@pytest.mark.parametrize(
    ("name", "env", "expected"),
    [
        ("pendulum.onnx", "Pendulum-v1", "bba436524ae2c0d2"),
        ("cartpole.onnx", "CartPole-v1", "6ae48b8f6b745901"),
        ("ppo_cartpole.zip", "CartPole-v1", "b55263fe3d309a75"),
    ],
)
def test_the_bundled_policies_have_their_stored_bits(name, env, expected):
    policy = pr.load(Path(__file__).parents[4] / "examples" / "policies" / name, "native")
    agent = pr.Agent(policy, env)
    obs = spread(500, *agent.observation_space.shape)
    outputs = policy.run({policy.inputs[0].name: obs}, deterministic=True)  # an argmax would hide most
    assert digest([agent.act_batch(obs), *outputs.values()]) == expected


@pytest.mark.parametrize(
    ("kind", "expected"), [("float", "7b434338d7b169b5"), ("double", "06f6876a6a78d9da")]
)
def test_the_functions_have_their_stored_bits(kind, expected):
    program = compiled(several(f"{kind}[batch, 8] x", *(f"{name}(x)" for name in UNARY.split()), "Pow(x, x)"))
    x = np.concatenate([spread(100, 8) * scale for scale in (0.5, 4, 2**40)])
    assert digest(program.run([x.astype(program.inputs[0].dtype)])) == expected
