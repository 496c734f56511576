"""Compute at load what does not depend on the inputs."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from policyrunner.policies import ops
from policyrunner.policies.errors import LimitError, ModelError, UnsupportedError
from policyrunner.policies.graphs import (
    ORDINARY_TYPES,
    attribute,
    constant,
    describe,
    dims,
    input_at,
    reads,
    schema_of,
    static_shape,
    subgraphs,
)
from policyrunner.policies.graphs.builder import Builder, detach, prune
from policyrunner.policies.graphs.shapes import check_bytes, infer_node
from policyrunner.policies.graphs.traits import EXACT, KEEPS_ORDER, NO_ARITHMETIC, SAMPLES, has
from policyrunner.policies.limits import Limits
from policyrunner.policies.ops.kernels import INPUT_FAULTS
from policyrunner.tensors import Array

_NO_LARGER_THAN_INPUT = ("NonZero", "Compress", "Unique")  # safe to run before their size is known
_SIZED_BY_FLOATS = ("Resize", "Upsample")
_NEUTRAL_OPERAND = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


def fold(model: ir.Model, limits: Limits, *, keep_compact: bool = False) -> None:
    """In one sweep: infer each node's shapes, fold constants and decided branches, and drop no-ops.

    With `keep_compact`, weights stay in the narrow type in which they are stored.
    Raises ModelError where a node does not take the shapes that reach it.
    """
    builder, computed = Builder(model), 0
    for node in model.graph:  # a branch that is spliced in is visited next
        if schema_of(node) is None or _splice_branch(node, model.graph):
            continue
        infer_node(node, model.opset_imports)
        for value in node.outputs:
            check_bytes(value, limits)
        if node.op_type == "Identity" and node.outputs[0].is_graph_output():
            continue
        if keep_compact and _widens_weights(node):
            continue
        if (same := _unchanged_input(node)) is not None:
            _replace(node, [same], builder)
        elif (arrays := _evaluate(node, limits)) is not None:
            computed += sum(array.nbytes for array in arrays)
            limits.check("tensor_bytes", computed, f"the constants up to {describe(node)}")
            _replace(node, [builder.constant(array, name=f"{node.name}.value") for array in arrays], builder)
    prune(model)
    common.IdentityEliminationPass()(model)  # those that only gave an output its name


def folded(model: ir.Model, limits: Limits, *, keep_compact: bool = False) -> ir.Model:
    """A folded copy. Where inference leaves an output's shape open, what was known of it before stays."""
    copy = model.clone()
    fold(copy, limits, keep_compact=keep_compact)
    for old, new in zip(model.graph.outputs, copy.graph.outputs, strict=True):
        if new.shape is None or (static_shape(new) is None and static_shape(old) is not None):
            new.shape = old.shape
    return copy


def _widens_weights(node: ir.Node) -> bool:
    stored = constant(node.inputs[0]) if node.op_type in ("Cast", "DequantizeLinear") else None
    return stored is not None and stored.size > 1 and stored.itemsize < 4


def _evaluate(node: ir.Node, limits: Limits) -> list[Array] | None:
    """The outputs of a node, if they are known now."""
    wanted = [value for value in node.outputs if value.name]
    if (
        node.op_type in ("Shape", "Size")
        and (source := input_at(node, 0))
        and (shape := dims(source)) is not None
    ):
        sizes = shape[attribute(node, "start", 0) : attribute(node, "end")]
        if not all(isinstance(size, int) for size in sizes):
            return None
        return [np.asarray(sizes if node.op_type == "Shape" else np.prod(np.array(sizes)), np.int64)]
    if has(node, SAMPLES) or any(subgraphs(node)) or any(value.const_value is None for value in reads(node)):
        return None
    if any(value.dtype not in ORDINARY_TYPES for value in (*wanted, *reads(node))):
        return None
    if node.op_type not in _NO_LARGER_THAN_INPUT and any(static_shape(value) is None for value in wanted):
        return None
    try:
        return _computed(node, limits)
    except UnsupportedError:
        return None
    except (LimitError, MemoryError):
        raise
    except INPUT_FAULTS as error:
        raise ModelError(f"{describe(node)} fails on its constant inputs: {error}") from None


def _computed(node: ir.Node, limits: Limits) -> list[Array]:
    """What rounds is worked out in float64: in float32, numpy's last bits depend on the CPU."""
    inputs = [constant(value) for value in node.inputs]
    ends = {value.dtype for value in (*node.inputs[:1], *node.outputs) if value is not None}
    if has(node, EXACT | NO_ARITHMETIC) or ends != {ir.DataType.FLOAT} or node.op_type in _SIZED_BY_FLOATS:
        return ops.compute(node, *inputs, limits=limits)
    wide = (x.astype(np.float64) if x is not None and x.dtype == np.float32 else x for x in inputs)
    with np.errstate(all="ignore"):
        return [array.astype(np.float32) for array in ops.compute(node, *wide, limits=limits)]


def _unchanged_input(node: ir.Node) -> ir.Value | None:
    """The input that a node merely passes on."""
    output, inputs = node.outputs[0], [value for value in node.inputs if value is not None]
    if any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        return None
    if node.op_type == "Identity":
        return inputs[0]
    candidates = []
    if has(node, KEEPS_ORDER) or node.op_type == "Dropout":
        training = node.op_type == "Dropout" and len(node.inputs) > 2 and not _is_all(node.inputs[2], 0)
        candidates = [] if training else inputs[:1]
    elif (neutral := _NEUTRAL_OPERAND.get(node.op_type)) is not None:
        orders = [inputs, inputs[::-1]] if node.op_type in ("Add", "Mul") else [inputs]
        candidates = [kept for kept, other in orders if _is_all(other, neutral)]
    shape = static_shape(output)
    alike = (value for value in candidates if value.type == output.type and static_shape(value) == shape)
    return next(alike, None) if shape is not None else None


def _is_all(value: ir.Value | None, number: int) -> bool:
    array = constant(value) if value is not None and value.dtype in ORDINARY_TYPES else None
    return array is not None and bool((array == number).all())


def _replace(node: ir.Node, values: Sequence[ir.Value], builder: Builder) -> None:
    """Let other values stand for a node's outputs. Outputs of a graph keep their names."""
    for old, new in zip(node.outputs, values, strict=False):
        if old.is_graph_output():
            builder.before = node
            new = builder.op("Identity", new)
            new.name, old.name = old.name, new.name
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    detach(node)
    builder.graph.remove(node)


def _splice_branch(node: ir.Node, graph: ir.Graph) -> bool:
    """Put the branch that an If always takes in its place."""
    condition = constant(input_at(node, 0)) if node.op_type == "If" else None
    if condition is None or condition.size != 1:
        return False
    branch = attribute(node, "then_branch" if condition.item() else "else_branch")
    results, nodes = list(branch.outputs), list(branch)
    branch.outputs.clear()
    branch.remove(nodes)
    for name in list(branch.initializers):
        graph.register_initializer(branch.initializers.pop(name))
    for old, result in zip(node.outputs, results, strict=True):
        copy = ir.node("Identity", [result], version=node.version, name=f"{old.name}.taken")
        copy.outputs[0].name = old.name
        old.replace_all_uses_with(copy.outputs[0], replace_graph_outputs=True)
        nodes.append(copy)
    graph.insert_after(node, nodes)
    detach(node)
    graph.remove(node)
    return True
