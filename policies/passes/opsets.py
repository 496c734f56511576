"""Up to the opset that our rewrites are written for, and down to the oldest that means the same."""

import onnx
import onnx_ir as ir

from policyrunner.policies.compat import input_types
from policyrunner.policies.errors import UnsupportedError
from policyrunner.policies.graphs import ORDINARY_TYPES, attribute, schema_of
from policyrunner.policies.graphs.builder import Names
from policyrunner.policies.graphs.traits import CASTS, has
from policyrunner.policies.graphs.weights import outline
from policyrunner.policies.passes.noise import refuse_training
from policyrunner.policies.passes.tidy import tidy

OPSET = 18
# The IR versions that brought element types, by the first number of each: 8-bit floats, 4-bit integers, ...
_IR_OF_TYPES = {0: 8, 17: 9, 21: 10, 23: 11, 24: 12, 25: 13}
# The standard's text for these has changed since 18, but their meaning only for wrapping and rounding up.
_REWORDED = ("AveragePool", "Cast", "CastLike", "Gemm", "MaxPool", "Pad", "ReduceMax", "ReduceMin")
_SHELTER = "policyrunner.stand_in"  # the converter refuses unknown operators in the standard's domain


def lift(model: ir.Model) -> ir.Model:
    """A copy at opset 18 or newer."""
    if (opset := model.opset_imports.get("", OPSET)) >= OPSET:
        model = model.clone()
        model.opset_imports[""] = opset
        return model
    model, weights = outline(model)
    names = Names(model)
    for node in list(model.graph.all_nodes()):
        if schema_of(node) is None:
            node.domain = node.domain or _SHELTER
            model.opset_imports.setdefault(node.domain, 1)
        else:
            if opset < 7 or (opset < 14 and node.op_type == "BatchNormalization"):
                refuse_training(node)  # the converter would blame the opset
            _spell_out(node, opset)
            if opset < 13 and node.op_type == "Hardmax":
                _flatten_around(node, names)
    try:
        proto = onnx.version_converter.convert_version(ir.serde.serialize_model(model), OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        detail = " ".join(str(error).split()).rpartition("failed: ")[2]
        raise UnsupportedError(
            f"onnx cannot lift the graph from opset {opset} ({detail}); export it at {OPSET} or newer"
        ) from None
    lifted = ir.serde.deserialize_model(proto)
    for graph in lifted.graphs():  # by name, since the converter may lose a mark
        for name in graph.initializers.keys() & weights.keys():
            graph.initializers[name].const_value = ir.Tensor(weights[name], name=name)
    lifted.ir_version = max(lifted.ir_version, 8)
    lifted.opset_imports.pop(_SHELTER, None)
    declared = {value.name: value for node in model.graph.all_nodes() for value in node.outputs}
    for node in lifted.graph.all_nodes():
        node.domain = "" if node.domain == _SHELTER else node.domain
        for value in node.outputs:
            if value.type is None and value.name in declared:
                value.type, value.shape = declared[value.name].type, declared[value.name].shape
        if node.op_type == "Split" and len(node.inputs) == 1:  # the converter forgets this
            node.attributes["num_outputs"] = ir.AttrInt64("num_outputs", len(node.outputs))
    tidy(lifted)
    return lifted


def portable(model: ir.Model) -> onnx.ModelProto:
    """The model under the oldest opset and IR version that hold it, since onnx runs ahead of the runtimes."""
    model = model.clone()
    for node in (nodes := list(model.graph.all_nodes())):
        if has(node, CASTS) and node.outputs[0].dtype in ORDINARY_TYPES:
            for name in ("saturate", "round_mode"):  # they are about 8-bit floats
                node.attributes.pop(name, None)
    proto = ir.serde.serialize_model(model)
    opset = min(model.opset_imports.get("", OPSET), max([OPSET, *map(_opset_needed, nodes)]))
    used = {"", *(node.domain for node in nodes)}
    opsets = {
        domain: version for domain, version in {**model.opset_imports, "": opset}.items() if domain in used
    }
    del proto.opset_import[:]
    proto.opset_import.extend(onnx.helper.make_opsetid(*item) for item in opsets.items())
    values = [value for graph in model.graphs() for value in (*graph.inputs, *graph.initializers.values())]
    newest = max(int(value.dtype or 0) for value in [*values, *(x for node in nodes for x in node.outputs)])
    proto.ir_version = max(
        onnx.helper.find_min_ir_version_for(list(proto.opset_import), ignore_unknown=True),
        *(version for first, version in _IR_OF_TYPES.items() if newest >= first),
    )
    return proto


def _opset_needed(node: ir.Node) -> int:
    """Most new versions of an operator only add types, and then 18 will do for a node that uses none."""
    if node.domain or (schema := schema_of(node)) is None or schema.since_version <= OPSET:
        return OPSET
    if not onnx.defs.has(node.op_type, OPSET):
        return schema.since_version
    old = onnx.defs.get_schema(node.op_type, OPSET)
    reworded = (
        node.op_type in _REWORDED and attribute(node, "mode") != "wrap" and not attribute(node, "ceil_mode")
    )
    same = (
        reworded or (bool(old.doc) and str(old.doc).split() == str(schema.doc).split())
    ) and node.attributes.keys() <= old.attributes.keys()
    for values, formals in ((node.inputs, list(old.inputs)), (node.outputs, list(old.outputs))):
        for value, formal in zip(values, formals + formals[-1:] * len(values), strict=False):
            if value is not None and value.name:
                same &= value.dtype is not None and f"tensor({value.dtype.name.lower()})" in input_types(
                    old, formal
                )
    return OPSET if same else schema.since_version


def _spell_out(node: ir.Node, opset: int) -> None:
    """A default that changed, which the converter takes for the new one."""
    if opset < 13 and node.op_type in ("Softmax", "LogSoftmax", "Hardmax") and "axis" not in node.attributes:
        node.attributes["axis"] = ir.AttrInt64("axis", 1)


def _flatten_around(node: ir.Node, names: Names) -> None:
    """Give an old Hardmax the matrix that it means. An older onnx converts it as if it had not changed."""
    x, y = node.inputs[0], node.outputs[0]
    flat, shape, marked = (
        ir.Value(name=names.fresh(f"{y.name}.{part}")) for part in ("flat", "shape", "rows")
    )
    node.prepend(
        [
            ir.node("Flatten", [x], {"axis": node.attributes.pop("axis")}, outputs=[flat]),
            ir.node("Shape", [x], outputs=[shape]),
            ir.node("Hardmax", [flat], {"axis": 1}, outputs=[marked]),
        ]
    )
    node.op_type = "Reshape"
    node.resize_inputs(2)
    node.replace_input_with(0, marked)
    node.replace_input_with(1, shape)
