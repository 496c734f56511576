"""How much arithmetic a node does. A multiply-add counts as two, and moving data as nothing."""

import math

import onnx_ir as ir

from policyrunner.policies.graphs import attribute, schema_of, static_shape, subgraphs

_MOVES = frozenset(
    """Cast CastLike Concat Constant ConstantOfShape DepthToSpace Dropout Expand Flatten Gather GatherElements
    GatherND Identity OneHot Pad Range Reshape ScatterElements ScatterND Shape Size Slice SpaceToDepth Split
    Squeeze Tile Transpose Unsqueeze""".split()  # noqa: SIM905
)


class _Unknown(Exception):
    """A size that the count depends on is open."""


def operations(node: ir.Node) -> int | None:
    """The count at the node's fixed shapes; None for a stand-in, a loop or an open size."""
    try:
        return _count(node)
    except (_Unknown, IndexError):  # a malformed node may lack an input or an axis
        return None


def _shape(value: ir.Value | None) -> tuple[int, ...]:
    if value is None or (shape := static_shape(value)) is None:
        raise _Unknown
    return shape


def _size(value: ir.Value | None) -> int:
    return math.prod(_shape(value))


def _count(node: ir.Node) -> int:
    inputs, result = node.inputs, node.outputs[0]
    if schema_of(node) is None or node.op_type in ("Loop", "Scan"):
        raise _Unknown
    match node.op_type:
        case name if name in _MOVES:
            return 0
        case "If":
            return max(sum(map(_count, branch)) for branch in subgraphs(node))
        case "Gemm":
            return 2 * _size(result) * _shape(inputs[0])[0 if attribute(node, "transA") else 1]
        case "MatMul" | "MatMulInteger" | "QLinearMatMul":
            return 2 * _size(result) * _shape(inputs[0])[-1]
        case "Conv" | "ConvInteger" | "QLinearConv":
            kernels = inputs[3 if node.op_type == "QLinearConv" else 1]
            return 2 * _size(result) * math.prod(_shape(kernels)[1:])
        case "ConvTranspose":
            return 2 * _size(inputs[0]) * math.prod(_shape(inputs[1])[1:])
        case "LSTM" | "GRU" | "RNN":
            return 2 * math.prod(_shape(inputs[0])[:2]) * (_size(inputs[1]) + _size(inputs[2]))
        case "Attention":
            return 2 * (_size(inputs[0]) + _size(result)) * _shape(inputs[1])[-2]
        case "Einsum":
            return _einsum(node)
        case "MaxPool" | "AveragePool" | "LpPool":
            return _size(result) * int(math.prod(attribute(node, "kernel_shape")))
    return max(_size(value) for value in (*inputs[:1], result))


def _einsum(node: ir.Node) -> int:
    """One step for each combination of the indices."""
    terms = attribute(node, "equation").replace(" ", "").partition("->")[0].split(",")
    sizes: dict[str, int] = {}
    for term, shape in zip(terms, map(_shape, node.inputs), strict=False):
        head, _, tail = term.partition("...")
        end = len(shape) - len(tail)
        sizes |= zip(head + tail, shape[: len(head)] + shape[end:], strict=False)
        sizes["..."] = max(sizes.get("...", 1), math.prod(shape[len(head) : end]))
    return len(terms) * math.prod(sizes.values())
