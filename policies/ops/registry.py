"""The table of operators: which function defines which operator, from which opset on.

A function's positional parameters are the operator's inputs, and its keyword-only ones the attributes, with
the standard's names and defaults. Its annotations say what it accepts: `Literal` lists an attribute's legal
values, and `DType` turns a type code into a numpy type. A parameter called `outputs` gets the number of the
node's outputs.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx_ir as ir

DType: TypeAlias = np.dtype[Any]
Ints: TypeAlias = tuple[int, ...]
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operator:
    """One definition of an operator."""

    name: str
    since: int
    function: Callable[..., Any]
    widens: bool  # float16 is computed in float32 and rounded once
    refuses: Callable[[ir.Node], str | None] | None  # gives the reason why a node cannot run, if there is one

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)


OPERATORS: dict[str, list[Operator]] = {}


def op(
    name: str, since: int = 1, *, widens: bool = False, refuses: Callable[[ir.Node], str | None] | None = None
) -> Callable[[Function], Function]:
    """Register a function as the operator's definition from opset `since` until the next one registered."""

    def register(function: Function) -> Function:
        definitions = OPERATORS.setdefault(name, [])
        definitions.append(Operator(name, since, function, widens, refuses))
        definitions.sort(key=lambda definition: -definition.since)
        return function

    return register


def operator_of(node: ir.Node) -> Operator | None:
    """The newest definition that the node's opset allows."""
    if node.domain or node.version is None:
        return None
    return next((found for found in OPERATORS.get(node.op_type, ()) if found.since <= node.version), None)
