"""Each converter against onnxruntime, or against ONNX's reference where that lacks the case."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from policyrunner.policies.backends.native import NativeBackend
from policyrunner.policies.compat import assert_allclose, older
from policyrunner.policies.compiler.converters import CONVERTERS
from policyrunner.policies.errors import RunError, UnsupportedError
from policyrunner.policies.graphs.model import Model
from policyrunner.policies.limits import Limits
from policyrunner.policies.runtime.executable import Executable, Toolchain
from tests.policies.backends.native.support import check, compiled, guarded_run, part_of, typed
from tests.support.models import model, normal
from tests.support.versions import need_opset, newest_opset, skip_before


def by_reference(proto, feeds):
    running = ReferenceEvaluator(proto)
    return dict(zip(running.output_names, running.run(None, feeds), strict=True))


def several(inputs, *calls, **options):
    """One model with an output for each call, which saves compilations."""
    names = [f"y{index}" for index in range(len(calls))]
    body = " ".join(f"{name} = {call}" for name, call in zip(names, calls, strict=True))
    return typed(inputs, options.pop("first", "") + " " + body, ", ".join(names), **options)


def ints(**lists):
    return {name: np.array(values, np.int64) for name, values in lists.items()}


UNARY = """Neg Abs Sign Relu Reciprocal Sqrt Floor Ceil Round Exp Log Erf Tanh Sigmoid Softplus Softsign Mish
Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Elu Elu<alpha=0.3> Selu Selu<alpha=2.0,gamma=3.0> Gelu
Gelu<approximate="tanh"> LeakyRelu LeakyRelu<alpha=0.2> HardSigmoid HardSwish ThresholdedRelu<alpha=0.5>"""


def test_unary_operators():
    check(several("float[batch, 19] x", *(f"{name}(x)" for name in UNARY.split())))


def test_nan_goes_through_everything():
    calls = [f"{name}(x)" for name in UNARY.split()]
    calls += [
        "Max(x, c)",
        "Max(c, x)",
        "Min(x, c)",
        "Min(c, x)",
        "Clip(x, c, c)",
        "Softmax(x)",
        "LogSoftmax(x)",
    ]
    calls += [f"Reduce{name}(x, last)" for name in ("Max", "Min", "Sum", "LogSumExp")]
    program = compiled(several("float[batch, 3] x", *calls, c=np.float32(0), **ints(last=[1])))
    for call, y in zip(calls, guarded_run(program, [np.float32([[1, np.nan, 1], [1, 1, 1]])]), strict=True):
        assert np.isnan(y[0, y.shape[1] // 2]), call
        assert not np.isnan(y[1]).any(), call


def test_swish():
    need_opset(24)
    check(typed("float[batch, 5] x", "y = Swish<alpha=1.5>(x)", opset=24), reference=by_reference)


@pytest.mark.parametrize("kind", ["float", "double", "int64", "int32"])
def test_binary_operators_broadcast_within_rows(kind):
    names = ["Add", "Sub", "Mul", "Min", "Max", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"]
    calls = [f"{name}(a, {other})" for name, other in zip(names, "bcdbcdbcdb", strict=True)]
    inputs = f"{kind}[batch, 3, 21] a, {kind}[batch, 1, 21] b, {kind}[batch, 3, 1] c, {kind}[21] d"
    check(several(inputs, *calls, "Where(y6, a, c)", "Max(a, b, c)", "Abs(a)", "Neg(a)", "Sign(a)"))


def test_floating_point_arithmetic():
    calls = ["Div(a, b)", "Sum(a, b, a)", "Mean(a, b, b)", "PRelu(a, b)", "Mod<fmod=1>(a, b)", "Pow(a, two)"]
    calls += [
        "Pow(a, three)",
        "Pow(a, b)",
        "Clip(a, , two)",
        "Clip(a, two)",
        "Clip(a, two, half)",
        "Pow(a, half)",
    ]
    numbers = {"two": np.float32(2), "three": np.int64(3), "half": np.float32(0.5)}
    check(several("float[batch, 7] a, float[batch, 7] b", *calls, **numbers), tolerance=1e-4)


def test_logic():
    calls = ["And(a, b)", "Or(a, b)", "Xor(a, b)", "Not(a)", "Equal(a, b)", "ReduceMax(a, last)"]
    calls += [
        "ReduceMin(b, last)",
        "BitwiseAnd(i, j)",
        "BitwiseOr(i, j)",
        "BitwiseXor(i, j)",
        "BitwiseNot(i)",
    ]
    inputs = "bool[batch, 19] a, bool[batch, 1] b, int32[batch, 2] i, int32[batch, 2] j"
    check(several(inputs, *calls, **ints(last=[1])), reference=by_reference)


def test_tests_for_special_values():
    calls = ["IsNaN(x)", "IsInf(x)", "IsInf<detect_negative=0>(x)", "IsInf<detect_positive=0>(x)"]
    x = np.float64([[0, np.nan, np.inf, -np.inf, 1e308]])
    check(several("double[batch, 5] x", *calls), inputs=[x])


def test_integer_division_never_traps():
    program = compiled(several("int64[5] a, int64[5] b", "Div(a, b)", "Mod(a, b)", "Mod<fmod=1>(a, b)"))
    lowest = np.iinfo(np.int64).min
    results = guarded_run(program, [np.int64([-7, 7, 5, lowest, 6]), np.int64([2, -2, 0, -1, -1])])
    assert [y.tolist() for y in results] == [[-3, -3, 0, lowest, -6], [1, -1, 0, 0, 0], [-1, 1, 0, 0, 0]]


CODES = {"float": 1, "uint8": 2, "int8": 3, "int16": 5, "int32": 6, "int64": 7, "bool": 9, "double": 11}


@pytest.mark.parametrize("kind", CODES)
def test_casts(kind):
    proto = several(f"{kind}[batch, 23] x", *(f"Cast<to={code}>(x)" for code in CODES.values()))
    dtype = part_of(proto).inputs[0].dtype
    low = 0 if dtype.kind in "fu" else -100  # a negative float has no unsigned counterpart
    check(proto, inputs=[np.linspace(low, 100, 46).reshape(2, 23).round(1).astype(dtype)])


REDUCTIONS = ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"]


@pytest.mark.parametrize(
    ("shape", "axes"), [("37", [1]), ("3, 16", [-1]), ("5, 3", [1]), ("2, 1, 3", [1, 3])]
)
def test_reductions(shape, axes):
    calls = [f"Reduce{name}<keepdims={i % 2}>(x, axes)" for i, name in enumerate(REDUCTIONS)]
    calls += [f"{name}<axis={axes[0]}>(x)" for name in ("Softmax", "LogSoftmax", "ArgMax", "ArgMin")]
    calls += ["ReduceLogSum(size, axes)"]
    check(several(f"float[batch, {shape}] x", *calls, first="size = Abs(x)", **ints(axes=axes)))


def test_ties_and_masked_logits():
    calls = ["ArgMax<axis=1>(x)", "ArgMax<axis=1, select_last_index=1, keepdims=0>(x)", "Softmax(x)"]
    x = np.float32([[1, 5, 5, 0, -np.inf], [-np.inf, -1e9, -np.inf, -1e9, -2e9], [0, -0.0, 0, 0, 0]])
    proto = several("float[batch, 5] x", *calls, "ReduceLogSumExp(x, last)", **ints(last=[1]))
    check(proto, inputs=[x], reference=by_reference)


def test_reductions_of_integers_and_of_whole_tensors():
    calls = [f"Reduce{name}(x)" for name in ("Sum", "Mean", "Max", "Min")]
    check(several("int64[3, 7] x", *calls, "ArgMax(x)"))
    skip_before("onnxruntime", "1.23", "fails on noop_with_empty_axes")
    check(several("int64[3, 7] x", "ReduceSum<noop_with_empty_axes=1>(x)"))


def test_normalisations():
    calls = ["LayerNormalization(x, s, b)", "LayerNormalization<axis=1, epsilon=0.1>(x, whole)"]
    opset = min(23, newest_opset())
    calls += ["BatchNormalization(x, c, c, c, v)", *["RMSNormalization(x, s)"] * (opset == 23)]
    weights = {"s": normal(35), "b": normal(35, seed=1), "whole": normal(3, 35), "c": normal(3)}
    check(several("float[batch, 3, 35] x", *calls, opset=opset, v=normal(3) ** 2, **weights))


def test_moving_elements():
    calls = [
        "Transpose<perm=[0, 2, 1]>(x)",
        "Transpose<perm=[1, 0, 2]>(x)",
        "Transpose(x)",
        "Flatten(x)",
        "Unsqueeze(x, zero)",
        "Slice(x, one, far, two, two)",
        "Slice(x, far, never, two, back)",
        "Slice(x, never, never, one, back)",
        "Gather<axis=2>(x, picks)",
        "Concat<axis=2>(x, y5, x)",
        "Concat<axis=1>(x, y7)",
        "Tile(x, twice)",
        "Pad(x, pads)",
        'Pad<mode="edge">(x, pads)',
        "Identity(x)",
        "Identity(y9)",
        "Identity(picks)",
    ]
    numbers = ints(zero=[0], one=[1], two=[2], back=[-1], far=[2**62], never=[-(2**62)], twice=[1, 2, 2])
    numbers |= ints(picks=[[20, 0], [-1, 3]], pads=[0, 1, 2, 0, 0, 3])
    check(several("float[batch, 3, 21] x", *calls, **numbers))


def test_split():
    body = "a, b = Split<axis=1>(x, sizes) c, d, e = Split<axis=1, num_outputs=3>(b)"
    check(typed("float[batch, 20] x", body, "a, c, d, e", **ints(sizes=[3, 17])))


@pytest.mark.parametrize("shape", ["2, batch, 17", "3, 2, batch", "batch", "1, batch, 4"])
def test_the_batch_may_be_any_axis(shape):
    check(typed(f"float[{shape}] x", "y = Tanh(x)"), batch=53)


def test_a_constant_is_expanded_to_the_batch():
    body = """n = Shape<end=1>(x) shape = Concat<axis=0>(n, width) wide = Expand(c, shape)
              ones = ConstantOfShape<value=float[1] {1}>(shape) y = Concat<axis=1>(x, wide, ones)"""
    check(typed("float[batch, 2] x", body, c=normal(1, 3), **ints(width=[3])))


@pytest.mark.parametrize("call", ["Expand(x, s)", "Reshape(x, s)", "ConstantOfShape(s)"])
def test_a_shape_that_is_fed_is_not_taken_from_the_declaration(call):
    (node,) = part_of(model(f"(float[3, 1] x, int64[2] s) => (float[3, 1] y) {{ y = {call} }}")).graph
    assert NativeBackend().supports(node).reason == "its shape is not constant"


def test_shape_tells_the_true_batch_size():
    program = compiled(typed("float[2, batch, 3] x", "y = Shape(x)"))
    for batch in (0, 1, 100):
        assert guarded_run(program, [np.zeros((2, batch, 3), np.float32)])[0].tolist() == [2, batch, 3]


def test_indices_known_only_at_run_time():
    calls = ["Gather(table, i)", "GatherElements<axis=1>(x, i)", "OneHot(i, depth, values)"]
    calls += ["OneHot<axis=1>(i, two, values)"]
    if older("onnx", "1.17"):  # `several` asks it for the shapes, and it does not know OneHot's
        del calls[2:]
    weights = {"table": normal(3, 19), "values": np.float32([-1, 2]), **ints(depth=3, two=2)}
    check(several("float[batch, 3] x, int64[batch, 2] i", *calls, **weights))
    check(several("float[2, 3, 5] x, int32[4] i", "Gather<axis=1>(x, i)", "Gather<axis=-1>(x, i)"))


@pytest.mark.parametrize("index", [3, -4, 2**62, -(2**63)])
def test_an_index_out_of_range_is_an_error(index):
    program = compiled(typed("int64[batch] i", "y = Gather(table, i)", table=normal(3, 2)))
    with pytest.raises(RunError, match=r"node 'n0' \(Gather\): an index is outside -3 to 2"):
        program.run([np.int64([0, index, 1])])
    assert program.run([np.int64([-3])])[0].tolist() == normal(3, 2)[:1].tolist()


def test_matrix_products():
    calls = [
        "Gemm<alpha=0.5, beta=2.0>(x, w, b)",
        "Gemm<transA=1, transB=1>(t, v, one)",
        "Gemm(x, w, y0)",
        "MatMul(q, w)",
        "Add(b, y3)",
        "MatMul(x, column)",
        "MatMul(q, k)",
        "MatMul(v, k)",
        "MatMul(q, stack)",
    ]
    weights = {"w": normal(7, 5), "v": normal(5, 7), "b": normal(5), "one": normal(1), "column": normal(7)}
    inputs = "float[batch, 7] x, float[7, batch] t, float[batch, 2, 3, 7] q, float[batch, 2, 7, 4] k"
    check(several(inputs, *calls, stack=normal(2, 7, 3), **weights))


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="Gemm takes only matrices before opset 29")
def test_gemm_of_other_ranks():
    calls = ["Gemm<transA=1>(v, w, b)", "Gemm<transA=1>(q, w, b)"]
    proto = several("float[7] v, float[batch, 7, 2] q", *calls, opset=29, w=normal(7, 5), b=normal(5))
    v, q = normal(7), normal(3, 7, 2)
    for actual, x in zip(guarded_run(compiled(proto), [v, q]), (v, q.swapaxes(1, 2)), strict=True):
        assert_allclose(actual, x @ normal(7, 5) + normal(5), atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("call", "gates", "outputs"),
    [
        ("LSTM<hidden_size=19>(x, w, r, b, , h, c)", 4, "y, yh, yc"),
        ("LSTM<hidden_size=19>(x, w, r)", 4, "y, yh"),
        ("GRU<hidden_size=19>(x, w, r, b, , h)", 3, "y, yh"),
        ("GRU<hidden_size=19, linear_before_reset=1>(x, w, r, b, , h)", 3, "y, yh"),
        ("RNN<hidden_size=19>(x, w, r, b, , h)", 1, "y"),
        ('RNN<hidden_size=19, direction="reverse", activations=["Relu"]>(x, w, r, b, , h)', 1, "y"),
    ],
)
def test_recurrent_cells(call, gates, outputs):
    weights = {"w": normal(1, gates * 19, 5), "r": normal(1, gates * 19, 19) / 4, "b": normal(1, gates * 38)}
    inputs = "float[1, batch, 5] x, float[1, batch, 19] h, float[1, batch, 19] c"
    check(typed(inputs, f"{outputs} = {call}", outputs, **weights))


@pytest.mark.parametrize(
    ("inputs", "call", "reason"),
    [
        ("float[batch, 1, 4, 4] x", "LpPool<kernel_shape=[2, 2]>(x)", "no converter for LpPool"),
        ("float16[batch, 4] x", "Relu(x)", "tensor 'x' has the type"),
        ("float[batch, n] x", "Relu(x)", "open sizes besides the batch"),
        ("float[batch, 0] x", "Relu(x)", "a row must have 1 to"),
        ("float[batch, 4] x", "ReduceSum(x)", "combines the rows"),
        ("float[batch, 4] x", "Softmax<axis=0>(x)", "combines the rows"),
        ("float[2, batch, 3] x", "Reshape(x, flat)", "mixes the rows"),
        ("float[batch, 3] x, int64[batch] i", "Gather(x, i)", "picks among the rows"),
        ("float[batch, 3] x", "Acos<axis=1>(x)", "no attribute 'axis'"),
        ("int64[batch, 3] x", "Pow(x, x)", "integers"),
        ("float[2, batch, 1] x", "RNN<hidden_size=1>(x, w, w)", "over a sequence"),
        ("float[1, batch, 1] x", "RNN<hidden_size=1, clip=1.0>(x, w, w)", "a clip"),
        ("float[1, batch, 1] x, int32[batch] n", "RNN<hidden_size=1>(x, w, w, , n)", "sequence lengths"),
        ("float[1, batch, 1] x", 'RNN<hidden_size=1, direction="bidirectional">(x, w, w)', "bidirectional"),
        ("float[1, batch, 1] x", 'RNN<hidden_size=1, activations=["Elu"]>(x, w, w)', "unusual activations"),
        ("float[1, batch, 1] x, float[1, 1, 1] r", "RNN<hidden_size=1>(x, w, r)", "'R' is not constant"),
        ("float[1, batch, 2] x", "RNN<hidden_size=1>(x, w, w)", "'W' has the shape"),
        ("float[1, batch, 1] x", "RNN<hidden_size=1>(x, w, w, w)", "'B' has the shape"),
        (
            "float[1, batch, 1] x, float[2, batch, 1] h",
            "RNN<hidden_size=1>(x, w, w, , , h)",
            "'initial_h' has",
        ),
    ],
)
def test_refusals_give_the_reason(inputs, call, reason):
    (node,) = part_of(typed(inputs, f"y = {call}", w=normal(1, 1, 1), **ints(flat=[-1, 6]))).graph
    assert reason in NativeBackend().supports(node).reason


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("Gather<axis=1>(x, far)", "index 9"),
        ('Pad<mode="text">(x, pads)', "mode='text'"),
        ('Pad<mode="empty">(x, pads)', "mode='empty'"),  # which numpy has
        ("Clip(x, w)", "cannot reshape"),
        ("LayerNormalization(x, w)", "broadcast"),
    ],
)
def test_a_node_that_fits_no_engine_is_the_models_fault(call, cause):
    proto = typed("float[batch, 4] x", f"y = {call}", w=normal(3), **ints(far=[9], pads=[0, 1, 0, 1]))
    with pytest.raises(UnsupportedError, match=f"node 'n0' .*{cause}"):
        Executable(Model(part_of(proto).model), Toolchain([NativeBackend()], False, Limits())).program()


def test_a_converter_that_fails_on_a_sound_node_has_a_bug(monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Relu", (lambda node, x: x.reshape(7), None))
    with pytest.raises(RuntimeError, match="ValueError: cannot reshape"):
        compiled(typed("float[batch, 4] x", "y = Relu(x)"))


@pytest.mark.parametrize(("opset", "reason"), [(0, "no such operator"), (12, "older than 13")])
def test_an_old_opset_is_declined(opset, reason):
    (node,) = part_of(typed("float[batch, 4] x", "y = Relu(x)")).graph
    node.version = opset
    assert reason in NativeBackend().supports(node).reason


def test_a_tools_own_attribute_is_ignored():
    program = compiled(typed("float[2] x", "y = Relu<_note=1>(x)"))
    assert program.run([np.float32([-1, 2])])[0].tolist() == [0, 2]
