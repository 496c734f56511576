"""Convolution and pooling agree with onnxruntime, in whatever layout they find and leave an image."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import policyrunner as pr
from policyrunner.policies.backends.native import NativeBackend
from policyrunner.policies.backends.native.rows import RowBackend
from policyrunner.policies.compiler.codegen.memory import Machine
from policyrunner.policies.compiler.codegen.plan import write_plan
from policyrunner.policies.compiler.schedule import multiplications
from tests.policies.backends.native.support import (
    TARGETS,
    check,
    compiled,
    each_target,
    guarded_run,
    part_of,
    typed,
)
from tests.policies.backends.native.test_program import before_a_wall
from tests.support.models import normal


class Network:
    """Layers on one image, whose shape is (channels, *sizes). Every operator is continuous."""

    def __init__(self, draw):
        self.draw, self.lines, self.weights = draw, [], {}
        sizes = draw(st.lists(st.integers(3, 13), min_size=1, max_size=2))
        self.shape, self.x = (self.choose(1, 3, 4, 6, 17), *sizes), "x"
        kind, channels_last = self.choose("float", "uint8"), draw(st.booleans())
        given = (*sizes, self.shape[0]) if channels_last else self.shape
        self.inputs = f"{kind}[batch, {', '.join(map(str, given))}] x"
        if channels_last:
            self.add(f"Transpose<perm={[0, len(given), *range(1, len(given))]}>({self.x})")
        if kind == "uint8":
            self.add(f"Cast<to=1>({self.x})")
            self.add(f"Div({self.x}, {self.constant(np.float32(255))})")

    def choose(self, *choices):
        return self.draw(st.sampled_from(choices))

    def constant(self, array):
        self.weights[f"c{len(self.weights)}"] = array
        return f"c{len(self.weights) - 1}"

    def add(self, call, shape=None):
        self.x, self.shape = f"v{len(self.lines)}", shape or self.shape
        self.lines.append(f"{self.x} = {call}")

    def sliding(self, dilates=True):
        """The attributes, the kernel's sizes and the result's."""
        kernel, strides, dilations, before, after, sizes = [], [], [], [], [], []
        for size in self.shape[1:]:
            kernel.append(width := self.draw(st.integers(1, min(size, 4))))
            dilations.append(self.choose(1, 1, 2) if dilates and 2 * width - 1 <= size else 1)
            strides.append(self.choose(1, 1, 2, 3))
            for side in (before, after):
                side.append(self.draw(st.integers(0, width - 1)))
            sizes.append((size + before[-1] + after[-1] - (width - 1) * dilations[-1] - 1) // strides[-1] + 1)
        text = f"kernel_shape={kernel}, strides={strides}, pads={before + after}"
        return text + f", dilations={dilations}" * dilates, kernel, sizes

    def filters(self, *shape):
        return self.constant(normal(*shape) / math.sqrt(math.prod(shape[1:])))

    def conv(self):
        attributes, kernel, sizes = self.sliding()
        groups = self.choose(1, *(n for n in (1, 2, 3, self.shape[0]) if self.shape[0] % n == 0))
        outputs = groups * self.choose(*([1, 2, 5] if groups > 1 else [2, 8, 16, 20, 33, 70]))
        weights = self.filters(outputs, self.shape[0] // groups, *kernel)
        bias = self.choose("", f", {self.constant(normal(outputs))}")
        self.add(f"Conv<{attributes}, group={groups}>({self.x}, {weights}{bias})", (outputs, *sizes))

    def max_pool(self):
        attributes, _, sizes = self.sliding()
        self.add(f"MaxPool<{attributes}>({self.x})", (self.shape[0], *sizes))

    def average_pool(self):
        attributes, _, sizes = self.sliding(dilates=False)
        counting = f"count_include_pad={self.choose(0, 1)}"
        self.add(f"AveragePool<{attributes}, {counting}>({self.x})", (self.shape[0], *sizes))

    def residual(self):
        skipped, channels, rank = self.x, self.shape[0], len(self.shape) - 1
        self.add(f"Relu({self.x})")
        self.add(f"Conv<pads={[1] * 2 * rank}>({self.x}, {self.filters(channels, channels, *[3] * rank)})")
        self.add(f"Add({self.x}, {skipped})")

    def activation(self):
        self.add(f"{self.choose('Relu', 'LeakyRelu', 'Tanh', 'Elu')}({self.x})")

    def normalize(self):
        channels = [self.constant(abs(normal(self.shape[0], seed=seed)) + 0.5) for seed in range(4)]
        self.add(f"BatchNormalization({self.x}, {', '.join(channels)})")

    def pad(self):
        pads = [self.draw(st.integers(0, 2)) for _ in self.shape[1:]]
        widths = self.constant(np.int64([0, 0, *pads, 0, 0, *[1] * len(pads)]))
        sizes = (size + before + 1 for size, before in zip(self.shape[1:], pads, strict=True))
        self.add(f"Pad({self.x}, {widths}, {self.constant(np.float32(0.5))})", (self.shape[0], *sizes))

    def twice(self):
        self.add(f"Concat<axis=1>({self.x}, {self.x})", (2 * self.shape[0], *self.shape[1:]))

    def head(self):
        if pool := self.choose("", "", "GlobalAveragePool", "GlobalMaxPool"):
            self.add(f"{pool}({self.x})", self.shape[:1])
        self.add(f"Flatten({self.x})")
        self.add(f"Gemm<transB=1>({self.x}, {self.filters(self.choose(3, 24), math.prod(self.shape))})")


@st.composite
def convolutional_graphs(draw):
    network, outputs = Network(draw), []
    kinds = ["conv"] * 3 + ["max_pool", "average_pool", "residual", "activation", "normalize", "pad", "twice"]
    for kind in ["conv", *draw(st.lists(st.sampled_from(kinds), max_size=4))][
        :: draw(st.sampled_from([1, -1]))
    ]:
        getattr(network, kind)()
        outputs += [network.x] * draw(st.sampled_from([0, 0, 0, 1]))
    if draw(st.booleans()):
        network.head()
    names = ", ".join(dict.fromkeys([network.x, *outputs]))
    return typed(network.inputs, " ".join(network.lines), names, opset=18, **network.weights)


@settings(max_examples=2 * settings().max_examples)
@given(convolutional_graphs(), st.sampled_from(TARGETS), st.sampled_from([1, 3, 50]))
def test_random_convolutional_graphs(proto, target, batch):
    check(proto, target, batch, tolerance=1e-4)


@pytest.mark.parametrize(
    "call",
    [
        'Conv<auto_pad="SAME_UPPER", strides=[2, 2]>(x, w)',
        'Conv<auto_pad="SAME_LOWER">(x, w)',
        'MaxPool<kernel_shape=[2, 3], auto_pad="SAME_UPPER">(x)',
        "MaxPool<kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1>(x)",
        "AveragePool<kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1>(x)",
        "MaxPool<kernel_shape=[1, 35], strides=[1, 2]>(x)",
        "AveragePool<kernel_shape=[2, 33], pads=[1, 1, 0, 2]>(x)",
        "Conv<group=3>(x, wide)",
    ],
)
def test_unusual_windows(call):
    weights = {"w": normal(5, 3, 2, 4), "wide": normal(3, 1, 6, 7)}
    check(typed("float[batch, 3, 8, 40] x", f"y = {call}", opset=18, **weights), batch=2, tolerance=1e-4)


@pytest.mark.parametrize(
    ("call", "saves"),
    [
        ("Conv<pads=[1, 1, 1, 1]>(on, w, b)", True),
        ("Conv<strides=[1, 2], dilations=[1, 2], pads=[0, 2, 0, 1]>(x, w)", True),
        ("Conv<pads=[1, 0, 0, 0]>(on, w, b)", False),  # an odd number of lines
    ],
)
def test_deep_filters_of_three_lines_take_fewer_products(call, saves):
    weights = {"w": normal(70, 17, 3, 3) / 12, "b": normal(70)}
    proto = typed("float[batch, 17, 10, 9] x", f"on = Relu(x) y = {call}", **weights)
    program = check(proto, batch=2)
    (result,) = RowBackend().compile(part_of(proto)).results
    assert multiplications([result.operation]) == result.size * 17 * (6 if saves else 9)
    x = normal(1, 17, 10, 9)
    x[0, 3, 4, 5] = np.nan
    by_loop = pr.load(proto, "numpy").run({"x": x})["y"]
    assert np.array_equal(np.isnan(program.run([x])[0]), np.isnan(by_loop))


def kernels_of(proto):
    part = part_of(proto)
    arrays = [*part.inputs, *part.outputs]
    return write_plan(arrays, RowBackend().compile(part).results, Machine(32, 16)).kernels


def operations_in(body):
    for step in body:
        yield step.op
        yield from operations_in(step.detail.body) if step.op == "loop" else ()


@each_target
def test_channels_side_by_side_are_taken_in_vectors(target):
    """By a depthwise filter of any size, a concatenation, and reductions over 5, 35 and 48 pixels."""
    body = """a = Conv(x, w) b = Conv<group=21, pads=[3, 3, 3, 3]>(a, each) sum = Add(a, b)
              both = Concat<axis=1>(sum, a) y = GlobalAveragePool(both)
              c = Conv<pads=[1, 1, 0, 0]>(x, w) most = GlobalMaxPool(c)
              d = Conv<strides=[1, 7]>(x, w) least = ReduceMin(d, axes)"""
    weights = {"w": normal(21, 2, 1, 1), "each": normal(21, 1, 7, 7) / 7, "axes": np.int64([2, 3])}
    proto = typed("float[batch, 2, 5, 7] x", body, "y, most, least", opset=18, **weights)
    check(proto, target, batch=2)
    assert not any("gather" in operations_in(kernel.code.body) for kernel in kernels_of(proto))


def test_a_filter_as_large_as_the_image_is_a_dense_layer():
    body = "a = Conv(x, w) on = Relu(a) b = Conv<pads=[1, 0, 0, 0]>(on, whole, bias) y = Conv(b, last)"
    weights = {"w": normal(5, 2, 1, 2), "whole": normal(40, 5, 4, 3) / 8, "last": normal(3, 40, 1, 1)}
    proto = typed("float[batch, 2, 3, 4] x", body, bias=normal(40), **weights)
    check(proto, batch=7)
    assert [kernel.name for kernel in kernels_of(proto) if kernel.step.single] == ["convolve"]


def test_dense_layers_ahead_of_a_convolution_take_whole_blocks():
    """The wider image must not take the room of their result, whose later rows are still to be read."""
    body = """a = MatMul(x, v) b = MatMul(a, u) line = Reshape(b, shape) c = Conv(line, w) d = Conv(c, z)
              flat = Flatten(d) y = MatMul(flat, head)"""
    weights = {"v": normal(3, 5), "u": normal(5, 12), "w": normal(4, 2, 2), "z": normal(9, 4, 1) / 4}
    proto = typed("float[batch, 3] x", body, shape=np.int64([0, 2, 6]), head=normal(45, 2) / 7, **weights)
    check(proto, batch=50, tolerance=1e-4)
    assert [kernel.step.single for kernel in kernels_of(proto)] == [False, False, True, True, False]


def test_volumes_bytes_and_several_images_in_a_row():
    body = """flat = Reshape(x, shape) a = Conv<pads=[1, 0, 1, 1, 0, 1]>(v, w)
              b = MaxPool<kernel_shape=[2, 2]>(u) c = Conv(flat, line)"""
    weights = {"w": normal(4, 2, 3, 2, 3), "line": normal(9, 2, 3), "shape": np.int64([3, 2, 5])}
    inputs = "float[30] x, float[batch, 2, 4, 3, 5] v, uint8[batch, 3, 4, 4] u"
    check(typed(inputs, body, "a, b, c", opset=18, **weights), batch=3)


def residual_network():
    body = """turned = Transpose<perm=[0, 3, 1, 2]>(x) wide = Cast<to=1>(turned) scaled = Div(wide, top)
              first = Conv<strides=[2, 2]>(scaled, w)
              pooled = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(first)
              on = Relu(pooled) second = Conv<pads=[1, 1, 1, 1]>(on, v) sum = Add(second, pooled)
              flat = Flatten(sum) last = Relu(flat) y = MatMul(last, head)"""
    weights = {"w": normal(20, 3, 3, 3), "v": normal(20, 20, 3, 3) / 13, "head": normal(500, 17) / 22}
    return typed("uint8[batch, 11, 11, 3] x", body, top=np.float32(255), opset=18, **weights)


def test_the_layout_is_chosen_once():
    """Bytes become floats in one pass, no image is reordered, and the add and the Relu cost no pass."""
    names = [kernel.name for kernel in kernels_of(residual_network())]
    assert names == ["map", "convolve", "map", "map", "place", "place", "convolve", "dense"]


@each_target
def test_nothing_is_touched_past_an_image(target):
    program = check(residual_network(), target, batch=2, tolerance=1e-4)
    x = np.full((2, 11, 11, 3), 7, np.uint8)
    y = before_a_wall(np.zeros((2, 17), np.float32))
    program.bind([before_a_wall(x)], [y], lambda n: before_a_wall(np.zeros(n, np.uint8)))()
    assert y.tobytes() == program.run([x])[0].tobytes()


def test_nan_reaches_exactly_the_windows_that_hold_it():
    calls = ["Conv<pads=[1, 1, 1, 1]>(x, w)", "Conv<pads=[1, 1, 1, 1], group=2>(x, each)"]
    calls += [f"{name}<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(x)" for name in ("MaxPool", "AveragePool")]
    body = " ".join(f"y{i} = {call}" for i, call in enumerate([*calls, "GlobalMaxPool(x)"]))
    weights = {"w": normal(2, 2, 3, 3), "each": normal(2, 1, 3, 3)}
    x, near = normal(2, 2, 6, 6), np.zeros((2, 6, 6), bool)
    x[0, 0, 0, 3], near[0, :2, 2:5] = np.nan, True
    *windowed, whole = guarded_run(
        compiled(typed("float[batch, 2, 6, 6] x", body, "y0, y1, y2, y3, y4", **weights)), [x]
    )
    assert all(np.array_equal(np.isnan(y[:, 0]), near) for y in windowed)
    assert np.isnan(whole).ravel().tolist() == [True, False, False, False]


DISPUTED = "kernel_shape=[2], dilations=[2], ceil_mode=1, count_include_pad=1"


@pytest.mark.parametrize(
    ("inputs", "body", "reason"),
    [
        ("float[batch, 1, 4] x, float[1, 1, 2] w", "y = Conv(x, w)", "'W' is not constant"),
        ("float[batch, 1, 4] x", "m, y = MaxPool<kernel_shape=[2]>(x)", "gives indices"),
        ("float[1, batch, 4] x", "y = GlobalMaxPool(x)", "combines the rows"),
        ("float[batch, 1, 4] x", "y = AveragePool<kernel_shape=[2], pads=[2, 0]>(x)", "nothing but padding"),
        ("float[batch, 1, 900000] x", "y = MaxPool<kernel_shape=[450000]>(x)", "too many and too long"),
        ("float[batch, 1, 9] x", f"y = AveragePool<{DISPUTED}>(x)", "runtimes disagree on dilations"),
        ("float[batch, 1, 4] x", 'y = MaxPool<kernel_shape=[2], auto_pad="odd">(x)', "no auto_pad 'odd'"),
        ("float[batch, 2, 4] x", 'y = Conv<auto_pad="VALID", pads=[1, 1]>(x, v)', "both auto_pad and pads"),
        ("float[batch, 1, 4] x", "y = Conv(x, v)", "do not fit an image of 1 channels"),
        ("float[batch, 3, 4] x", "y = Conv(x, v)", "do not fit an image of 3 channels"),
        ("float[batch, 4, 4] x", "y = Conv<group=2>(x, v)", "with group=2"),
        ("float[batch, 2, 4] x", "y = Conv<kernel_shape=[1], strides=[4]>(x, v)", "kernel_shape is not"),
        ("float[batch, 2, 4] x", "y = Conv(x, v, one)", "one number for each filter"),
    ],
)
def test_refusals_give_the_reason(inputs, body, reason):
    (node,) = part_of(typed(inputs, body, v=normal(3, 2, 2), one=normal(1))).graph
    assert reason in NativeBackend().supports(node).reason
