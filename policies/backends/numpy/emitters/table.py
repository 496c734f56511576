"""The table of emitters, and what several of them share."""

from collections.abc import Callable
from typing import TypeAlias

import onnx_ir as ir

from policyrunner.policies.backends.numpy.writer import Writer

Emitter: TypeAlias = Callable[[Writer, ir.Node], bool]

EMITTERS: dict[str, Emitter] = {}


def emits(*operators: str) -> Callable[[Emitter], Emitter]:
    """Register an emitter for these operators."""

    def register(emitter: Emitter) -> Emitter:
        EMITTERS.update(dict.fromkeys(operators, emitter))
        return emitter

    return register


def present(node: ir.Node) -> list[ir.Value]:
    """The inputs that a node has."""
    return [value for value in node.inputs if value is not None]


def is_wide_float(value: ir.Value) -> bool:
    """Whether a value is float32 or float64. Float16 has no BLAS, and must not be rounded between steps."""
    return value.dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
