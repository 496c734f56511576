"""Whatever batch axis a file has, any batch equals onnxruntime on the untouched file, row by row."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import policyrunner as pr
from policyrunner.policies.batching import rules
from policyrunner.policies.compat import assert_allclose
from tests.support.models import BACKENDS, judge, mlp, model, normal


def ints(*values):
    return np.array(values, np.int64)


def is_freed(policy):
    return any("became" in diagnostic.message for diagnostic in policy.diagnostics)


def assert_row_by_row(proto, policy, rows=5):
    shapes = {v.name: [d.dim_value or 1 for d in v.type.tensor_type.shape.dim] for v in proto.graph.input}
    singles = [{name: normal(*shape, seed=i) for name, shape in shapes.items()} for i in range(rows)]
    expected = [judge(proto, feeds) for feeds in singles]

    def together(spec, arrays):
        return np.concatenate([array.reshape(spec.at(1)) for array in arrays], spec.batch_axis)

    got = policy.run(
        {spec.name: together(spec, [row[spec.name] for row in singles]) for spec in policy.inputs}
    )
    alone = policy.run(singles[0])
    for spec in policy.outputs:
        wanted = together(spec, [row[spec.name] for row in expected])
        assert_allclose(got[spec.name], wanted, rtol=1e-4, atol=1e-4, strict=True)
        assert_allclose(alone[spec.name], expected[0][spec.name], rtol=1e-4, atol=1e-4, strict=True)


# Each graph takes x of shape (1, 4, 6).
RULES = {
    "y = Softmax<axis=1>(x)": {},
    "y = Softmax<axis=0>(x)": {},
    "t = Transpose(x) y = LogSoftmax<axis=0>(t)": {},
    "s = Squeeze(x) y = Transpose(s)": {},
    "y = ReduceSum<keepdims=0>(x)": {},
    "y = ReduceMean<keepdims=0>(x, a)": {"a": ints(0, -1)},
    "t = Transpose<perm=[1,0,2]>(x) y = ReduceMax<keepdims=0>(t, a)": {"a": ints(0)},
    "i = ArgMax<axis=-1, keepdims=0>(x) y = Gather<axis=1>(w, i)": {"w": normal(2, 6, 3)},
    "i = ArgMin<axis=2>(x) y = GatherElements<axis=2>(x, i)": {},
    "i = ArgMax<axis=1, keepdims=0>(x) y = Gather<axis=1>(x, i)": {},
    "i = ArgMax<axis=2>(x) y = OneHot<axis=1>(i, n, v)": {"n": np.int64(6), "v": np.float32([0, 1])},
    "y = Gather<axis=2>(x, i)": {"i": np.int64(-2)},
    "y = Gather(x, i)": {"i": ints(0, 0)},
    "y = Concat<axis=0>(x, w, x)": {"w": normal(2, 4, 6)},
    "y = Concat<axis=2>(w, x)": {"w": normal(1, 4, 2)},
    "y = Slice(x, s, e, a, d)": {"s": ints(-1), "e": ints(-99), "a": ints(2), "d": ints(-1)},
    "a, b = Split<axis=2, num_outputs=2>(x) y = Sub(a, b)": {},
    "y = Pad(x, p)": {"p": ints(1, 0, 2, 0, 1, 0)},
    "y = Expand(x, s)": {"s": ints(2, 3, 1, 1)},
    "y = Tile(x, s)": {"s": ints(2, 1, 3)},
    "y = Add(x, w)": {"w": normal(3, 2, 1, 6)},
    "m = ReduceMax<keepdims=0>(x) y = Mul(w, m)": {"w": normal(1, 3)},
    "y = MatMul(x, w)": {"w": normal(6)},
    "y = MatMul(x, w)  ": {"w": normal(3, 6, 2)},
    "y = MatMul(w, x)": {"w": normal(2, 4)},
    "t = Transpose<perm=[0,2,1]>(x) y = MatMul(x, t)": {},
    "v = Reshape(x, s) y = MatMul(v, v)": {"s": ints(24)},
    "m = Flatten<axis=2>(x) y = Gemm<transB=1, alpha=2.0, beta=3.0>(m, w, b)": {
        "w": normal(3, 6),
        "b": normal(3),
    },
    "m = Reshape(x, s) y = Gemm<transA=1>(m, w)": {"s": ints(24, 1), "w": normal(24, 2)},
    'y = Einsum<equation="bij,jk->bki">(x, w)': {"w": normal(6, 2)},
    "y = LayerNormalization<axis=1>(x, w)": {"w": normal(4, 6)},
    "y, i = TopK<axis=1>(x, k)": {"k": ints(2)},
    "y = CumSum(x, a)": {"a": np.int64(-1)},
    "y = Trilu(x)": {},
    "y = PRelu(x, w)": {"w": normal(4, 1)},
    "c = Conv(x, w) y = MaxPool<kernel_shape=[2]>(c)": {"w": normal(3, 4, 2)},
    "t = Transpose<perm=[1,0,2]>(x) y = GRU<hidden_size=2>(t, w, r, , , h)": {
        "w": normal(1, 6, 6),
        "r": normal(1, 6, 2),
        "h": normal(1, 1, 2),
    },
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("body", RULES)
def test_each_rule(body, backend):
    proto = model(f"(float[1, 4, 6] x) => (y) {{ {body} }}", **RULES[body])
    policy = pr.load(proto, backend)
    assert is_freed(policy), policy.diagnostics
    assert_row_by_row(proto, policy)


@st.composite
def chains(draw):
    """Reshapes, transposes, reductions and products in any order, which send the batch axis everywhere."""
    shape = start = draw(st.sampled_from([(1, 12), (12,), (1, 3, 4), (1, 1, 12)]))
    lines, weights = [], {}
    for i in range(draw(st.integers(1, 7))):
        x, y, size = f"v{i}", f"v{i + 1}", int(np.prod(shape))
        axis = draw(st.integers(0, len(shape) - 1))
        match draw(st.integers(0, 5)):
            case 0:
                factor = draw(st.sampled_from([d for d in range(1, size + 1) if size % d == 0]))
                shape = tuple(draw(st.permutations([factor, size // factor, 1])))
                weights[f"w{i}"], line = ints(*shape), f"Reshape({x}, w{i})"
            case 1:
                order = draw(st.permutations(range(len(shape))))
                shape, line = tuple(shape[a] for a in order), f"Transpose<perm={order}>({x})"
            case 2:
                line = f"Softmax<axis={axis}>({x})"
            case 3:
                shape = (*shape[:axis], 2 * shape[axis], *shape[axis + 1 :])
                line = f"Concat<axis={axis}>({x}, {x})"
            case 4:
                weights[f"w{i}"], line = normal(shape[-1], 2, seed=i), f"MatMul({x}, w{i})"
                shape = (*shape[:-1], 2)
            case _:
                weights[f"w{i}"], line = ints(axis), f"Sub({x}, m{i})"
                lines.append(f"m{i} = ReduceSum({x}, w{i})")
        lines.append(f"{y} = {line}")
    return model(f"(float{list(start)} v0) => ({y}) {{ {' '.join(lines)} }}", **weights)


@given(chains(), st.sampled_from(BACKENDS))
def test_random_chains(proto, backend):
    policy = pr.load(proto, backend)
    assert is_freed(policy), policy.diagnostics
    assert_row_by_row(proto, policy, rows=3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_reshape_that_would_silently_return_one_row(backend):
    body = "f = Reshape(x, s) y = ReduceMax(f, a)"
    for batch in (1, "N"):
        proto = model(
            f"(float[{batch}, 6] x) => (float[{batch}, 1] y) {{ {body} }}", s=ints(1, -1), a=ints(1)
        )
        policy, x = pr.load(proto, backend), normal(7, 6)
        # Declared free, the file's own answer for 7 rows is that one row; agents get each row's own.
        wanted = x.max(1, keepdims=True) if batch == 1 else judge(proto, {"x": x})["y"]
        np.testing.assert_array_equal(policy.run({"x": x})["y"], wanted)
        binding = policy.compile_rows(policy.one_row()).bind(7)
        binding.inputs["x"].data[:, 0] = x
        binding.run()
        np.testing.assert_array_equal(binding.outputs["y"].data.ravel(), x.max(1))


@pytest.mark.parametrize("batch", ["N", 50])
@pytest.mark.parametrize(
    "body",
    [
        "m = ReduceMean(x, a) c = Sub(x, m) s = Add(c, w) y = ArgMax<axis=1>(s)",
        "m = ReduceMax(x, a) c = Sub(m, five) r = Relu(c) y = Add(x, r)",
        "m = ReduceL2(x) r = Max(m, five) y = Div(x, r)",
        "s = Softmax<axis=0>(x) t = Mul(s, x) y = Greater(t, five)",
    ],
)
def test_mixing_of_rows_that_small_inputs_do_not_show(body, batch):
    constants = {"a": ints(0), "w": np.float32([0, 5]), "five": np.float32(5)}
    proto = model(f"(float[{batch}, 2] x) => (y) {{ {body} }}", **constants)
    policy, x = pr.load(proto, "numpy"), 20 * normal(50, 2) + 9
    wanted = judge(proto, {"x": x})["y"]
    assert_allclose(policy.run({"x": x})["y"], wanted, rtol=1e-5, strict=True)
    binding = policy.bind(50 if batch == "N" else 1)
    binding.inputs["x"].fill(x)
    binding.run()
    np.testing.assert_allclose(binding.outputs["y"].data.reshape(wanted.shape), wanted, rtol=1e-5)


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("y = Add(x, w)", {"w": normal(4, 2)}),
        ("s = Add(x, w) y = ReduceSum(s)", {"w": normal(4, 2)}),
        ("g = Greater(x, w) y = NonZero(g)", {"w": np.float32(0.5)}),
        ("y = ReverseSequence<batch_axis=0, time_axis=1>(x, n)", {"n": ints(1, 2, 2, 1)}),
        ("y = Pad(x, p, , a)", {"p": ints(1, 2), "a": np.int32([-1])}),
    ],
)
def test_a_free_file_gives_its_own_outputs_at_a_size_that_it_takes(body, constants):
    proto, x = model(f"(float[N, 2] x) => (y) {{ {body} }}", **constants), {"x": normal(4, 2)}
    wanted = np.pad(x["x"], [(0, 0), (1, 2)]) if "Pad" in body else judge(proto, x)["y"]
    assert_allclose(pr.load(proto, "numpy").run(x)["y"], wanted, atol=1e-6, strict=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_shapes_are_known_after_a_loop_that_keeps_them(backend):
    text = """(float[N, 2] x) => (y) {{ l = Loop(n, yes, x) <body = b (int64 i, bool c, float[N, K] v)
        => (bool go, float[N, L] next) {{ go = Identity(c) next = {} }}> {} }}"""
    constants, x = {"n": np.int64(3), "yes": np.array(True)}, normal(5, 2)
    sampling = model(text.format("Add(v, v)", "r = RandomNormalLike(l) y = Add(l, r)"), **constants)
    np.testing.assert_array_equal(pr.load(sampling, backend).run({"x": x}, deterministic=True)["y"], 8 * x)
    growing = model(text.format("Concat<axis=1>(v, x)", "y = Neg(l)"), **constants)
    np.testing.assert_array_equal(pr.load(growing, backend).run({"x": x})["y"], -np.tile(x, 4))


def test_sequences_inside_a_graph_run_on_onnxruntime():
    body = "s = SplitToSequence<axis=1>(x) y = SequenceAt(s, i)"
    proto, x = model(f"(float[N, 4] x) => (y) {{ {body} }}", i=np.int64(1)), normal(3, 4)
    np.testing.assert_array_equal(pr.load(proto).run({"x": x})["y"], x[:, 1:2])


@pytest.mark.parametrize(("name", "dtype"), [("float", "f4"), ("double", "f8")])
@pytest.mark.parametrize("op", ["Tanh", "Sigmoid", "Softmax"])
def test_onnxruntime_gives_a_row_the_same_bits_in_any_batch(op, name, dtype):
    policy = pr.load(model(f"({name}[N, 17] x) => (y) {{ y = {op}(x) }}"), "onnxruntime")
    binding, x = policy.compile_rows(policy.one_row()).bind(), normal(64, 1, 17).astype(dtype)

    def run(rows):
        binding.resize(len(rows))
        binding.inputs["x"].fill(rows)
        binding.run()
        return binding.outputs["y"].data.tobytes()

    assert run(x) == b"".join(run(row[None]) for row in x)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("declared", ["N", 2048])
@pytest.mark.parametrize("baked_in", ["shape", "state"])
def test_a_baked_in_batch_size(declared, baked_in, backend):
    size, w = 4 if declared == "N" else declared, normal(6, 2)
    body = "r = Reshape(x, s)" if baked_in == "shape" else "c = Concat<axis=1>(x, z) r = Slice(c, b, e, a)"
    constants = {
        "s": ints(size, 6),
        "z": np.zeros((size, 1), np.float32),
        "b": ints(0),
        "e": ints(6),
        "a": ints(1),
    }
    proto = model(
        f"(float[{declared}, 6] x) => (float[{declared}, 2] y) {{ {body} y = MatMul(r, w) }}",
        w=w,
        **constants,
    )
    policy = pr.load(proto, backend)
    assert is_freed(policy) == (baked_in == "shape")
    for batch in (0, 1, 3, size, size + 1):
        x = normal(batch, 6)
        assert_allclose(policy.run({"x": x})["y"], x @ w, atol=1e-5, strict=True)
    binding = policy.compile_rows(policy.one_row()).bind(2)
    binding.inputs["x"].data[:, 0] = x[:2]
    binding.run()
    np.testing.assert_allclose(binding.outputs["y"].data[:, 0], x[:2] @ w, atol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layers", [1, 2])
def test_state_has_its_batch_on_axis_1(layers, backend):
    body = """t = Unsqueeze(x, zero) first = Slice(h, zero, one, zero)
        s, last = RNN<hidden_size=3>(t, w, r, , , first) y = Squeeze(last, zero) g = Add(h, last)"""
    weights = {"zero": ints(0), "one": ints(1), "w": normal(1, 3, 4), "r": normal(1, 3, 3)}
    proto = model(f"(float[1, 4] x, float[{layers}, 1, 3] h) => (y, g) {{ {body} }}", **weights)
    policy = pr.load(proto, backend)
    assert [spec.batch_axis for spec in (*policy.inputs, *policy.outputs)] == [0, 1, 0, 1]
    assert_row_by_row(proto, policy)


BRANCH = """(float[1, 3] x) => (float[1, 3] y) { s = ReduceSum<keepdims=0>(x) c = Greater(s, zero)
    y = If(c) <then_branch = a () => (float[1, 3] p) { p = Neg(x) },
               else_branch = b () => (float[1, 3] q) { q = Mul(x, x) }> }"""


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_operator_without_a_rule_runs_in_chunks(backend):
    proto = model(BRANCH, zero=np.float32(0))
    policy = pr.load(proto, backend)
    assert any("padded chunks of 1" in diagnostic.message for diagnostic in policy.diagnostics)
    assert_row_by_row(proto, policy, rows=8)


def test_an_exported_graph_without_a_rule_scans_its_rows():
    x = normal(8, 1, 3)
    policy = pr.load(model(BRANCH, zero=np.float32(0)))
    exported = policy.many_rows(policy.one_row()).export()
    wanted = np.where(x.sum(2, keepdims=True) > 0, -x, x * x)
    assert_allclose(judge(exported, {"x": x})["y"], wanted, strict=True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("batch", [1, "N"])
def test_without_optimising(batch, backend):
    proto = mlp(4, 8, 2, batch=batch, opset=9)
    policy = pr.load(proto, backend, optimize=False)
    assert not is_freed(policy)
    assert_row_by_row(proto, policy)


@pytest.mark.parametrize("opset", [7, 9, 11, 12])
@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
def test_old_opsets_keep_their_meaning(op, opset):
    proto = model(f"(float[1, 3, 4] x) => (float[1, 3, 4] y) {{ y = {op}(x) }}", opset)
    policy = pr.load(proto, "numpy")
    assert is_freed(policy), policy.diagnostics
    assert_row_by_row(proto, policy)


@pytest.mark.parametrize("backend", BACKENDS)
def test_shapes_that_depend_on_values_or_stay_open(backend):
    found = pr.load(model("(float[1, 4] x) => (int64[2, K] y) { y = NonZero(x) }"), backend)
    assert found.run({"x": [[0, 3, 0, 1]]})["y"].tolist() == [[0, 0], [1, 3]]
    assert not found.outputs[0].is_sized
    window = pr.load(model("(float[N, T] x) => (float[N, 1] y) { y = ReduceSum(x, a) }", a=ints(1)), backend)
    for shape in [(1, 2), (3, 5)]:
        assert window.run({"x": np.ones(shape)})["y"].tolist() == [[shape[1]]] * shape[0]
    with pytest.raises(pr.PolicyRunnerError, match="open sizes"):
        window.one_row()
    assert window.one_row({"x": (1, 9)}).graph.inputs[0].shape == (1, 9)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_output_that_follows_only_the_shape_of_the_batch(backend):
    body = "s = Shape(x) y = Expand(log_std, s) version = Identity(three)"
    for batch in (1, "N"):
        proto = model(
            f"(float[{batch}, 2] x) => (y, version) {{ {body} }}", log_std=normal(2), three=np.float32([3])
        )
        got = pr.load(proto, backend).run({"x": normal(5, 2)})
        np.testing.assert_array_equal(got["y"], np.tile(normal(2), (5, 1)), strict=True)
        assert got["version"].tolist() == [3]


def test_a_file_for_one_row_that_takes_a_square_batch_by_chance():
    w, x = normal(2, 4), normal(7, 4)
    policy = pr.load(model("(float[N, 4] x) => (y) { s = Squeeze(x) y = MatMul(w, s) }", w=w), "numpy")
    for batch in (4, 7):
        np.testing.assert_allclose(policy.run({"x": x[:batch]})["y"], x[:batch] @ w.T, atol=1e-6)


def test_a_file_that_takes_any_batch_but_one():
    w, x = normal(3, 2), normal(5, 1, 3)
    policy = pr.load(model("(float[N, 1, 3] x) => (y) { s = Squeeze(x) y = Gemm(s, w) }", w=w), "numpy")
    for batch in (1, 5):
        np.testing.assert_allclose(policy.run({"x": x[:batch]})["y"], x[:batch, 0] @ w, atol=1e-6)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("operator", "shape"), [("Expand", [3, 4]), ("Reshape", [1, 3])])
def test_a_shape_that_is_fed_is_not_baked_in(backend, operator, shape):
    proto = model(f"(float[3, 1] x, int64[2] s) => (float{shape} y) {{ y = {operator}(x, s) }}")
    feeds = {"x": normal(3, 1), "s": np.int64(shape)}
    found = pr.load(proto, backend).run(feeds)["y"]
    np.testing.assert_array_equal(found, judge(proto, feeds)["y"], strict=True)


@pytest.mark.failing_backend
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_wrong_rule_is_caught_by_the_check_against_single_rows(backend, monkeypatch):
    monkeypatch.setitem(rules.RULES, "Softmax", rules.RULES["Neg"])  # which takes no care of the axis
    proto, x = model("(float[1, 3] x) => (y) { y = Softmax<axis=0>(x) }"), normal(4, 1, 3)
    told = "output 'y' is not what it is row by row.*please report"
    with pytest.warns(pr.PolicyRunnerWarning, match=told):
        policy = pr.load(proto, backend)
    np.testing.assert_array_equal(policy.run({"x": x[:, 0]})["y"], np.ones((4, 3)))
    with pytest.warns(pr.PolicyRunnerWarning, match=told):
        exported = policy.many_rows(policy.one_row()).export()
    np.testing.assert_array_equal(judge(exported, {"x": x})["y"], np.ones((4, 1, 3)))


def test_a_baked_batch_on_the_second_axis():
    proto, x = model("(float[4, 3] x) => (y) { y = Reshape(x, shape) }", shape=[1, 4, 3]), normal(7, 3)
    np.testing.assert_array_equal(pr.load(proto, "numpy").run({"x": x})["y"], x[None])
