"""Infer types and shapes node by node, so that one unknown never stops the rest."""

import math
from collections.abc import Mapping

import numpy as np
import onnx
import onnx_ir as ir

from policyrunner.policies.diagnostics import Diagnostic, Level
from policyrunner.policies.errors import ModelError
from policyrunner.policies.graphs import (
    ORDINARY_TYPES,
    attribute,
    constant,
    describe,
    dims,
    dtype_of,
    reads,
    schema_of,
    static_shape,
    subgraphs,
)
from policyrunner.policies.limits import Limits
from policyrunner.tensors.spec import format_shape

_SMALL = 256  # constants up to this many entries may be shapes, axes or pads
_POSITIVE = ("strides", "dilations", "kernel_shape", "blocksize", "group", "num_outputs", "hidden_size")


def infer_shapes(model: ir.Model, limits: Limits) -> list[Diagnostic]:
    """Replace declared shapes, which may be false, with inferred ones. Stand-ins keep what is declared."""
    diagnostics = []
    declared = {value: dims(value) for value in model.graph.outputs}
    for value in model.graph.inputs:
        if (shape := dims(value)) is not None:  # some exporters write -1 or 0 for "any"
            value.shape = ir.Shape([None if isinstance(dim, int) and dim < 0 else dim for dim in shape])
        check_bytes(value, limits)
    for node in model.graph:
        try:
            infer_node(node, model.opset_imports)
        except ModelError as error:
            diagnostics.append(Diagnostic(Level.WARNING, str(error), node.name))
        for value in node.outputs:
            check_bytes(value, limits)
    for value, stated in declared.items():
        found, producer = dims(value), value.producer()
        if found is None and stated is not None:
            value.shape = ir.Shape([None] * len(stated))
        elif found is not None and stated is not None and _contradict(stated, found):
            message = f"output {value.name!r} is declared {format_shape(stated)} but is {format_shape(found)}"
            diagnostics.append(Diagnostic(Level.WARNING, message, producer.name if producer else None))
    return diagnostics


def _contradict(first: tuple[object, ...], second: tuple[object, ...]) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) != len(second) or any(
        isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs
    )


def check_bytes(value: ir.Value, limits: Limits) -> None:
    """Refuse a value whose known sizes alone pass the limit."""
    if value.shape is not None and value.dtype in ORDINARY_TYPES:
        size = math.prod(dim for dim in value.shape if isinstance(dim, int)) * dtype_of(value).itemsize
        limits.check("tensor_bytes", size, f"tensor {value.name!r}")


def infer_node(node: ir.Node, opsets: Mapping[str, int]) -> None:
    """Set the types and shapes of a node's outputs from its inputs; raise ModelError if they do not fit."""
    if (schema := schema_of(node)) is None:
        return
    for name in _POSITIVE:  # onnx divides by these without looking
        if name in node.attributes and np.any(np.asarray(attribute(node, name)) <= 0):
            raise ModelError(f"{describe(node)}: its {name} must be positive")
    for graph in subgraphs(node):
        for inner in graph:
            infer_node(inner, opsets)
    for value in node.outputs:
        value.shape = None
    needed = reads(node)
    if any(value.type is None for value in needed):
        return
    data = {
        value.name or "": onnx.numpy_helper.from_array(array)
        for value in needed
        if value.dtype in ORDINARY_TYPES and (array := constant(value)) is not None and array.size <= _SMALL
    }
    try:
        found = onnx.shape_inference.infer_node_outputs(
            schema,
            ir.serde.serialize_node(node),
            {value.name or "": ir.serde.serialize_value(value).type for value in needed},
            data,
            opset_imports=[onnx.helper.make_opsetid(*opset) for opset in opsets.items()],
        )
    except (
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
        ValueError,
        IndexError,
    ) as error:
        given = ", ".join(f"{value.dtype} {format_shape(dims(value))}" for value in needed)
        raise ModelError(f"{describe(node)} does not take {given}: {' '.join(str(error).split())}") from None
    for value in node.outputs:
        if (inferred := found.get(value.name or "")) is not None and inferred.WhichOneof("value"):
            value.type = ir.serde.deserialize_type_proto_for_type(inferred) or value.type
            value.shape = ir.serde.deserialize_type_proto_for_shape(inferred)
    _check_sizes(node)


def _check_sizes(node: ir.Node) -> None:
    """What onnx's inference lets through."""
    shapes = [static_shape(value) for value in node.outputs]
    if any(dim < 0 for shape in shapes for dim in shape or ()):
        raise ModelError(f"{describe(node)} would give the negative shape {shapes}")
    if node.op_type == "Reshape" and node.inputs[0] is not None:
        before, after = static_shape(node.inputs[0]), shapes[0]
        if before is not None and after is not None and math.prod(before) != math.prod(after):
            raise ModelError(f"{describe(node)} cannot reshape {before} to {after}")
