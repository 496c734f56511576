"""A graph's layers and constants, with where the weights and the work lie."""

import math
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from policyrunner.policies.backends.compiler import Placement
from policyrunner.policies.graphs import ORDINARY_TYPES, constant, dims, operator_name, reads, subgraphs
from policyrunner.policies.inspection.facts import Constant, Layer, Tensor
from policyrunner.policies.inspection.work import operations

_SHOWN = 8  # the most entries of a constant whose values are given


def tensor(value: ir.Value) -> Tensor:
    """A value's type and shape. The symbols that inference makes up say nothing, so they read as unknown."""
    shape = dims(value)
    if shape is not None:
        shape = tuple(None if str(dim).startswith("unk__") else dim for dim in shape)
    return Tensor(value.name or "", _type_name(value), shape)


def _type_name(value: ir.Value) -> str:
    if not isinstance(value.type, ir.TensorType):
        return "*" if value.type is None else str(value.type)
    return str(value.type.dtype.numpy()) if value.dtype in ORDINARY_TYPES else value.type.dtype.name.lower()


def _is_weight(value: ir.Value) -> bool:
    """An array of floats or of quantised bytes, which a node computes with. Scalars and shapes are not."""
    stored = value.const_value
    if (
        stored is None
        or not len(stored.shape)
        or all(user.op_type == "Identity" for user in value.consumers())
    ):
        return False
    return stored.dtype.is_floating_point() or stored.dtype in (ir.DataType.INT8, ir.DataType.UINT8)


def constants(model: ir.Model, *, with_values: bool) -> Iterator[Constant]:
    """Every stored tensor, those of subgraphs too."""
    for graph in model.graphs():
        for name, value in graph.initializers.items():
            if (stored := value.const_value) is not None:
                small = with_values and stored.size <= _SHOWN and stored.dtype in ORDINARY_TYPES
                array = constant(value) if small else None
                values = None if array is None else array.ravel().tolist()
                yield Constant(
                    name,
                    _type_name(value),
                    tuple(stored.shape.numpy()),
                    stored.nbytes,
                    _is_weight(value),
                    values,
                )


def layers(graph: ir.Graph, one_row: ir.Graph | None, parts: Sequence[Placement]) -> Iterator[Layer]:
    """The nodes of `graph`, with their work and shapes as they are for one row, where that is known."""
    backends = {name: part.backend for part in parts for name in part.nodes}
    work = {node.name: operations(node) for node in one_row or ()}
    single = {value.name: value for node in one_row or () for value in node.outputs}
    counted: set[ir.Value] = set()
    for node in graph:
        inner = (value for body in subgraphs(node) for each in body.all_nodes() for value in reads(each))
        own = {value for value in (*reads(node), *inner) if value not in counted and _is_weight(value)}
        counted |= own
        stored = [value.const_value for value in own if value.const_value is not None]
        yield Layer(
            name=node.name or "",
            operator=operator_name(node),
            inputs=tuple(value.name or "" for value in node.inputs if value is not None),
            outputs=tuple(tensor(single.get(value.name, value)) for value in node.outputs if value.name),
            weights=sum(math.prod(array.shape.numpy()) for array in stored),
            weight_bytes=sum(array.nbytes for array in stored),
            operations=operations(node) if one_row is None else work.get(node.name, 0),
            backend=backends.get(node.name or ""),
        )
