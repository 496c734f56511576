"""The backend for stand-in nodes that the user gave a Python function for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from policyrunner.policies.backends.base import Backend, Part, Program, Support
from policyrunner.policies.errors import RunError
from policyrunner.policies.graphs import attribute, constant, describe, operator_name, schema_of, spec_of
from policyrunner.tensors import Array
from policyrunner.tensors.spec import format_shape

Functions: TypeAlias = Mapping[str, Callable[..., Any]]


class FunctionBackend(Backend):
    """Calls `functions["Name"]` or `functions["domain::Name"]` with a node's inputs, then its attributes."""

    name = "python"

    def __init__(self, functions: Functions) -> None:
        super().__init__()
        self._functions = functions

    def supports(self, node: ir.Node) -> Support:
        if schema_of(node) is None and self._function(node):
            return Support()
        return Support(f"no function was given for {operator_name(node)}")

    def compile(self, part: Part) -> Program:
        return _Calls(part, {node: function for node in part.graph if (function := self._function(node))})

    def _function(self, node: ir.Node) -> Callable[..., Any] | None:
        return self._functions.get(operator_name(node), self._functions.get(node.op_type))


class _Calls(Program):
    def __init__(self, part: Part, functions: Mapping[ir.Node, Callable[..., Any]]) -> None:
        super().__init__(part)
        self._graph = part.graph
        self._functions = functions

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        # Copies, so that a function that works in place cannot change the caller's arrays.
        arrays = {value: array.copy() for value, array in zip(self._graph.inputs, inputs, strict=True)}
        for node, function in self._functions.items():
            arguments = [
                None if value is None else arrays.get(value, constant(value)) for value in node.inputs
            ]
            try:
                result = function(*arguments, **{name: attribute(node, name) for name in node.attributes})
            except Exception as error:
                raise RunError(f"the function for {describe(node)} raised {error!r}") from error
            results = result if isinstance(result, tuple | list) else [result]
            if len(results) != len(node.outputs):
                raise RunError(
                    f"the function for {describe(node)} gave {len(results)} arrays, not {len(node.outputs)}"
                )
            arrays |= {
                value: _conform(node, value, item) for value, item in zip(node.outputs, results, strict=True)
            }
        return [arrays[value] for value in self._graph.outputs]


def _conform(node: ir.Node, value: ir.Value, result: Any) -> Array:
    if value.type is None:
        return np.array(result, order="C")
    spec = spec_of(value)
    array = np.array(result, spec.dtype, order="C")
    if value.shape is not None and not spec.accepts(array.shape):
        raise RunError(
            f"the function for {describe(node)} gave shape {array.shape}, not {format_shape(spec.shape)}"
        )
    return array
