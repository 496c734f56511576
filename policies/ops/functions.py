"""Expands an operator that the standard defines as a function of other operators."""

from typing import Any

import onnx
import onnx_ir as ir

from policyrunner.policies.errors import UnsupportedError
from policyrunner.policies.graphs import schema_of


def is_function(schema: Any) -> bool:  # onnx's type stubs leave out what a schema knows of functions
    """Whether the standard defines an operator in terms of others."""
    return bool(schema.has_function or schema.has_context_dependent_function)


def expand(node: ir.Node) -> ir.Graph | None:
    """The node's definition as a typed graph over its present inputs and outputs, or None if it has none."""
    schema = schema_of(node)
    if node.domain or schema is None or not is_function(schema):
        return None
    call = ir.serde.serialize_node(node)
    types = [_type_of(value) for value in node.inputs]
    function = _definition(schema, node.version or 0, call, types)
    defaults = {name: found.default_value for name, found in schema.attributes.items()}
    attributes = {name: found for name, found in defaults.items() if found.name}
    attributes |= {found.name: found for found in call.attribute}
    given = {name: kind for name, kind, used in zip(function.input, types, node.inputs, strict=False) if used}
    wanted = [name for name, value in zip(function.output, node.outputs, strict=False) if value.name]
    graph = onnx.helper.make_graph(
        function.node,
        node.op_type,
        [onnx.helper.make_value_info(name, kind) for name, kind in given.items()],
        [onnx.ValueInfoProto(name=name) for name in wanted],
    )
    _specialise(graph, attributes, absent=set(function.input) - set(given))
    model = onnx.helper.make_model(graph, opset_imports=function.opset_import)
    body = ir.serde.deserialize_model(onnx.shape_inference.infer_shapes(model))
    for index, inner in enumerate(ir.traversal.RecursiveGraphIterator(body.graph)):
        inner.version = body.opset_imports.get(inner.domain)
        inner.name = f"{node.op_type} step {index}"
    return body.graph


def _type_of(value: ir.Value | None) -> onnx.TypeProto:
    if value is None or value.type is None:
        return onnx.TypeProto()
    return ir.serde.serialize_value(value).type


def _definition(
    schema: Any, opset: int, call: onnx.NodeProto, types: list[onnx.TypeProto]
) -> onnx.FunctionProto:
    """The body written for this opset. An older node takes the first one, which means the same."""
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    version = max((version for version in versions if version <= opset), default=min(versions))
    if schema.has_function:
        body = schema.get_function_with_opset_version(version)
    else:
        inputs = [kind.SerializeToString() for kind in types]
        try:
            body = schema.get_context_dependent_function_with_opset_version(
                version, call.SerializeToString(), inputs
            )
        except (RuntimeError, ValueError, IndexError, onnx.shape_inference.InferenceError) as error:
            raise UnsupportedError(f"the standard cannot expand it: {error}") from None
    function = onnx.FunctionProto.FromString(body)
    if not function.node:
        raise UnsupportedError("the standard has no definition for these input types and attributes")
    return function


def _specialise(graph: onnx.GraphProto, attributes: dict[str, onnx.AttributeProto], absent: set[str]) -> None:
    """Put in the caller's attributes, and take out the optional inputs that it leaves out."""
    for node in graph.node:
        node.input[:] = ["" if name in absent else name for name in node.input]
        for found in list(node.attribute):
            if found.ref_attr_name in attributes:
                name = found.name
                found.CopyFrom(attributes[found.ref_attr_name])
                found.name = name
            elif found.ref_attr_name:
                node.attribute.remove(found)
            elif found.HasField("g"):
                _specialise(found.g, attributes, absent)
