"""Handing a part's nodes to the compiler's converters. Nothing here needs LLVM."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from policyrunner.policies.backends import ConverterBackend, Emitter, Part, Program, Support
from policyrunner.policies.compiler import reference
from policyrunner.policies.compiler.converters import CONVERTERS, obstacle
from policyrunner.policies.compiler.operations import RowInput, RowTensor, literal, row_shape
from policyrunner.policies.errors import UnsupportedError
from policyrunner.policies.graphs import dtype_of, operator_name
from policyrunner.tensors import Array


class RowProgram(Program):
    """A part as operations on one row. It runs just one, slowly, with the bits that every target gives."""

    def __init__(self, part: Part, results: Sequence[RowTensor]) -> None:
        super().__init__(part)
        self.results = results

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return [np.array(result) for result in reference.evaluate(self.results, inputs)]


class RowBackend(ConverterBackend):
    """Takes the nodes that the compiler can express, and stops short of generating code."""

    name = "rows"

    def supports(self, node: ir.Node) -> Support:
        """Whether the node has a converter, and works on rows of a fixed size."""
        if operator_name(node) in self.operators() and (reason := obstacle(node)):
            return Support(reason)
        return super().supports(node)

    def emitter(self, part: Part) -> "RowEmitter":
        """Begin a program for one row."""
        return RowEmitter(part, self)

    def program(self, part: Part, results: Sequence[RowTensor]) -> Program:
        """What runs a converted part."""
        return RowProgram(part, results)


class RowEmitter(Emitter[RowTensor]):
    """Handles are tensors of one row, which refer to the operations that compute them."""

    def __init__(self, part: Part, backend: RowBackend) -> None:
        self.part, self.backend = part, backend

    def input(self, index: int, value: ir.Value) -> RowTensor:
        shape = row_shape(value)
        return RowTensor(RowInput(dtype_of(value), math.prod(shape), (), index), shape)

    def constant(self, array: Array) -> RowTensor:
        return literal(array)

    def finish(self, outputs: Sequence[RowTensor]) -> Program:
        for spec, result in zip(self.part.outputs, outputs, strict=True):
            if (result.dtype, result.shape) != (spec.dtype, spec.at(1)):
                raise UnsupportedError(f"a row of {spec} comes out as {result.dtype} {result.shape}")
        return self.backend.program(self.part, outputs)


def _convert(_: RowEmitter, node: ir.Node, *inputs: RowTensor | None) -> Any:
    results = CONVERTERS[node.op_type][0](node, *inputs)
    pending = [result.operation for result in (results if isinstance(results, list) else [results])]
    while pending:
        if not (operation := pending.pop()).origin:
            operation.origin = node.op_type
            pending += operation.operands
    return results


for _name, (_, _check) in CONVERTERS.items():
    RowBackend.converter(_name, check=_check)(_convert)
