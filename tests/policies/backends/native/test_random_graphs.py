"""Random graphs agree with onnxruntime, whatever gets fused, shared or put in reused memory."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.policies.backends.native.support import TARGETS, check, typed
from tests.support.models import normal

SIZES = st.sampled_from([1, 2, 3, 5, 8, 16, 17, 33, 70])


class Graph:
    """Values have the shape (batch, lines, width). Every operator is continuous, so errors stay small."""

    def __init__(self, draw):
        self.draw, self.lines, self.weights = draw, [], {}
        self.shapes = {"a": (draw(st.integers(1, 3)), draw(SIZES)), "b": (1, draw(SIZES))}
        self.inputs = ", ".join(f"float[batch, {n}, {w}] {name}" for name, (n, w) in self.shapes.items())

    def choose(self, *choices):
        return self.draw(st.sampled_from(choices))

    def pick(self, fits=lambda shape: True):
        return self.choose(*[name for name, shape in reversed(self.shapes.items()) if fits(shape)])

    def constant(self, array):
        self.weights[f"c{len(self.weights)}"] = array
        return f"c{len(self.weights) - 1}"

    def ints(self, *numbers):
        return self.constant(np.array(numbers, np.int64))

    def unary(self, x, shape):
        return (
            f"{self.choose('Relu', 'Tanh', 'Sigmoid', 'Elu', 'Neg', 'Abs', 'Softplus', 'Identity')}({x})",
            shape,
        )

    def binary(self, x, shape):
        other = self.pick(lambda found: all(n in (1, m) for n, m in zip(found, shape, strict=True)))
        other = self.choose(other, self.constant(normal(*self.choose((), shape[1:], (shape[0], 1), shape))))
        return f"{self.choose('Add', 'Sub', 'Mul', 'Max', 'Min')}({x}, {other})", shape

    def dense(self, x, shape):
        width = self.draw(SIZES)
        return f"MatMul({x}, {self.constant(normal(shape[1], width) / shape[1])})", (shape[0], width)

    def transpose(self, x, shape):
        return f"Transpose<perm=[0, 2, 1]>({x})", shape[::-1]

    def flatten(self, x, shape):
        return f"Reshape({x}, {self.ints(0, 1, shape[0] * shape[1])})", (1, shape[0] * shape[1])

    def concat(self, x, shape):
        other = self.pick(lambda found: found[0] == shape[0])
        return f"Concat<axis=2>({x}, {other})", (shape[0], shape[1] + self.shapes[other][1])

    def slice(self, x, shape):
        start, step = self.draw(st.integers(0, shape[1] - 1)), self.choose(1, 2)
        operands = ", ".join(map(self.ints, (start, shape[1], 2, step)))
        return f"Slice({x}, {operands})", (shape[0], len(range(start, shape[1], step)))

    def reduce(self, x, shape):
        name, axis = self.choose("Mean", "Max", "Min", "LogSumExp"), self.choose(1, 2)
        return f"Reduce{name}({x}, {self.ints(axis)})", (1, shape[1]) if axis == 1 else (shape[0], 1)

    def softmax(self, x, shape):
        return f"{self.choose('Softmax', 'LogSoftmax')}<axis={self.choose(1, 2)}>({x})", shape

    def grow(self):
        kinds = ("dense", "unary", "binary", "transpose", "flatten", "concat", "slice", "reduce", "softmax")
        x, name = self.pick(), f"v{len(self.lines)}"
        call, self.shapes[name] = getattr(self, self.choose(*kinds))(x, self.shapes[x])
        self.lines.append(f"{name} = {call}")


@st.composite
def graphs(draw):
    graph = Graph(draw)
    for _ in range(draw(st.integers(4, 16))):
        graph.grow()
    computed = list(graph.shapes)[2:]
    outputs = dict.fromkeys([computed[-1], *draw(st.lists(st.sampled_from(computed), max_size=4))])
    return typed(graph.inputs, " ".join(graph.lines), ", ".join(outputs), **graph.weights)


@given(graphs(), st.sampled_from(TARGETS), st.sampled_from([1, 7, 53]))
def test_random_graphs(proto, target, batch):
    check(proto, target, batch, tolerance=1e-4)


def test_a_long_chain_is_cut_into_formulas_and_functions():
    ops = ["Softmax" if i > 1100 and i % 20 == 0 else "Neg" for i in range(1200)]
    body = " ".join(f"v{i + 1} = {op}(v{i})" for i, op in enumerate(ops))
    check(typed("float[batch, 3] v0", body, "v1200"))
