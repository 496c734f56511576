"""Runs a graph one node at a time, keeping every value."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import onnx_ir as ir

from policyrunner.policies.errors import RunError
from policyrunner.policies.limits import Limits
from policyrunner.policies.ops.budget import run_context
from policyrunner.policies.ops.kernels import Override, Routine
from policyrunner.tensors import Array

Tracer: TypeAlias = Callable[[Mapping[str, Array]], dict[str, Array]]


def tracer(graph: ir.Graph, *, limits: Limits, override: Override | None = None) -> Tracer:
    """A function from feeds to every value of a sorted graph by name: constants, inputs, then results.

    Declared shapes are ignored. Values may be views of the feeds, the constants and each other, so copy one
    before changing it. `override` may supply the kernel of any node, in subgraphs too.
    """
    routine = Routine(graph, override)
    needed = [value for value in graph.inputs if value.uses() or value.is_graph_output()]

    def trace(feeds: Mapping[str, Array]) -> dict[str, Array]:
        given = {value: feeds[value.name] for value in graph.inputs if value.name and value.name in feeds}
        for value in needed:
            if value not in given and value not in routine.constants:
                raise RunError(f"input {value.name!r} was not fed")
        values = run_context(limits).run(routine.values, given)
        return {value.name: array for value, array in values.items() if value.name}

    return trace
