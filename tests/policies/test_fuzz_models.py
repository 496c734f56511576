"""A damaged model gives a result or one of our errors."""

import contextlib

import numpy as np
import onnx
from hypothesis import given
from hypothesis import strategies as st

import policyrunner as pr
from tests.policies.test_batching import BRANCH, RULES
from tests.support.models import BACKENDS, mlp, model

SEEDS = [
    mlp(2, 3, 2, batch=1, opset=9),
    model(BRANCH, zero=np.float32(0)),
    model("(float[N, 2] x) => (y) { n = RandomNormalLike(x) s = Add(x, n) y = Multinomial(s) }", 11),
    *(model(f"(float[1, 4, 6] x) => (y) {{ {body} }}", **weights) for body, weights in RULES.items()),
]
OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})
NUMBERS = st.sampled_from([-(2**63), -7, -2, -1, 0, 1, 2, 3, 7, 64, 2**31, 2**40, 2**63 - 1])
LIMITS = pr.Limits(tensor_bytes=2**22, loop_iterations=100)


def use(data, backend):
    with contextlib.suppress(pr.PolicyRunnerError):
        policy = pr.load(data, backend, limits=LIMITS)
        if all(spec.is_sized for spec in policy.inputs):
            outputs = policy.run({spec.name: np.ones(spec.at(2), spec.dtype) for spec in policy.inputs})
            assert set(outputs) == {spec.name for spec in policy.outputs}


@given(st.sampled_from(SEEDS), st.sampled_from(BACKENDS), st.data())
def test_damaged_bytes(seed, backend, data):
    content = bytearray(seed.SerializeToString())
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(content) - 1))
        content[start : start + 1] = data.draw(st.binary(min_size=1, max_size=1) | st.binary(max_size=4))
    use(bytes(content), backend)


@given(st.sampled_from(SEEDS), st.sampled_from(BACKENDS), st.data())
def test_damaged_graphs(seed, backend, data):
    proto = onnx.ModelProto.FromString(seed.SerializeToString())
    graph = proto.graph
    for _ in range(data.draw(st.integers(1, 2))):
        node, number = data.draw(st.sampled_from(list(graph.node))), data.draw(NUMBERS)
        match data.draw(st.integers(0, 6)):
            case 0:
                node.op_type = data.draw(st.sampled_from(OPERATORS))
            case 1:
                names = ["", *(v.name for v in (*graph.input, *graph.initializer)), *graph.node[0].output]
                node.input[:] = data.draw(st.lists(st.sampled_from(names), max_size=4))
            case 2 if onnx.defs.has(node.op_type) and (
                formal := onnx.defs.get_schema(node.op_type).attributes
            ):
                value = data.draw(st.sampled_from([number, [number], [number, 1], 0.5, "text"]))
                node.attribute.append(
                    onnx.helper.make_attribute(data.draw(st.sampled_from(sorted(formal))), value)
                )
            case 3:
                data.draw(st.sampled_from(list(graph.input[0].type.tensor_type.shape.dim))).dim_value = number
            case 4:
                graph.input[0].type.tensor_type.elem_type = data.draw(st.integers(0, 30))
            case 5 if graph.initializer:
                tensor = data.draw(st.sampled_from(list(graph.initializer)))
                array = np.full(data.draw(st.sampled_from([(), (0,), (1,), (2,), (3,), (2, 2)])), number)
                tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
            case _:
                proto.opset_import[0].version = data.draw(st.integers(0, 31))
    use(proto.SerializeToString(), backend)
