"""A complete backend: it compiles dense networks into a list of numpy calls."""

import numpy as np

from policyrunner.policies.backends.base import Program
from policyrunner.policies.backends.converter import ConverterBackend, Emitter
from policyrunner.policies.graphs import attribute, dims, operator_name


class TinyProgram(Program):
    """The precompiled object. A run keeps its values to itself, so threads can share it."""

    def __init__(self, part, steps, results):
        super().__init__(part)
        self.steps, self.results = steps, results

    def run(self, inputs):
        values = list(inputs)
        for function, arguments in self.steps:
            values.append(function(*(values[index] for index in arguments)))
        return [np.array(values[index]) for index in self.results]


class TinyEmitter(Emitter):
    """Collects the steps. A tensor's handle is its position among the values of a run."""

    def __init__(self, part, precise):
        self.part, self.precise, self.steps = part, precise, []

    def call(self, function, *arguments):
        self.steps.append((function, arguments))
        return len(self.part.graph.inputs) + len(self.steps) - 1

    def input(self, index, value):
        return index

    def constant(self, array):
        return self.call(lambda: array)

    def finish(self, outputs):
        return TinyProgram(self.part, self.steps, outputs)


class TinyBackend(ConverterBackend):
    """With the option `precise`, dense layers add up in float64."""

    name = "tiny"

    def __init__(self, *, threads=1, precise=False):
        super().__init__(threads=threads)
        self.precise = precise

    def emitter(self, part):
        return TinyEmitter(part, self.precise)


ELEMENTWISE = {
    "Add": np.add,
    "Mul": np.multiply,
    "Tanh": np.tanh,
    "Relu": lambda x: np.maximum(x, 0),
    "example::Softsign": lambda x: x / (1 + np.abs(x)),  # no standard operator: this claims a stand-in
}


@TinyBackend.converter(*ELEMENTWISE)
def elementwise(emitter, node, *inputs):
    return emitter.call(ELEMENTWISE[operator_name(node)], *inputs)


def why_not_dense(node):
    if attribute(node, "transA", 0) or attribute(node, "alpha", 1) != 1 or attribute(node, "beta", 1) != 1:
        return "transA, alpha and beta must have their defaults"
    if any(len(dims(value) or ()) != 2 for value in node.inputs[:2]):
        return "both factors must be matrices"
    return None


@TinyBackend.converter("Gemm", "MatMul", check=why_not_dense)
def dense(emitter, node, x, weights, bias=None):
    transposed, dtype = attribute(node, "transB", 0), np.float64 if emitter.precise else None

    def multiply(x, w):
        # A product for each row: BLAS adds up a whole matrix in an order that depends on its height.
        return np.matmul(x[:, None], w.T if transposed else w, dtype=dtype)[:, 0].astype(x.dtype)

    product = emitter.call(multiply, x, weights)
    return product if bias is None else emitter.call(np.add, product, bias)
