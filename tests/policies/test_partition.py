import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import policyrunner as pr
from policyrunner.policies.backends import Backend, Support
from policyrunner.policies.backends.numpy import NumpyBackend
from tests.support.models import judge, mlp, model, normal


class Picky(Backend):
    """Takes only some operators."""

    name = "picky"

    def __init__(self, *op_types, broken=False):
        super().__init__()
        self.op_types, self.broken = op_types, broken

    def supports(self, node):
        return Support(None if node.op_type in self.op_types else "not to its taste")

    def compile(self, part):
        assert all(map(self.supports, part.graph))
        if self.broken:
            raise RuntimeError("out of order")
        return NumpyBackend().compile(part)


@st.composite
def graphs(draw):
    lines, count = [], draw(st.integers(1, 14))
    for i in range(1, count + 1):
        op = draw(st.sampled_from(["Add", "Sub", "Max", "Tanh", "Neg"]))
        sources = [f"v{draw(st.integers(0, i - 1))}" for _ in range(1 if op in ("Tanh", "Neg") else 2)]
        lines.append(f"[n{i}] v{i} = {op}({', '.join(sources)})")
    outputs = sorted({count, *draw(st.lists(st.integers(1, count), max_size=3))})
    return model(f"(float[N, 3] v0) => ({', '.join(f'v{i}' for i in outputs)}) {{ {' '.join(lines)} }}")


@given(
    graphs(),
    st.sets(st.sampled_from(["Add", "Sub", "Max", "Tanh", "Neg"])),
    st.sampled_from(["numpy", "onnxruntime"]),
)
def test_any_cut_of_any_graph_gives_the_same_answer(proto, op_types, rest):
    policy, x = pr.load(proto, [Picky(*op_types), rest]), {"v0": normal(4, 3)}
    binding = policy.bind(4)
    binding.inputs["v0"].copy_from(x["v0"])
    binding.run()
    for name, wanted in judge(proto, x).items():
        np.testing.assert_allclose(policy.run(x)[name], wanted, atol=1e-4)
        np.testing.assert_allclose(binding.outputs[name].data, wanted, atol=1e-4)
    parts = policy.placement()
    nodes = {node.name: node for node in proto.graph.node}
    for index, part in enumerate(parts):
        assert all((nodes[name].op_type in op_types) == (part.backend == "picky") for name in part.nodes)
        for name in part.nodes if index > 1 else ():  # it could not have gone into the owner's previous part
            recent = {f"v{other[1:]}" for other in parts[index - 1].nodes + part.nodes}
            assert recent & set(nodes[name].input)


def test_a_diamond_is_not_merged_into_a_cycle():
    body = "[a] p = Neg(x) [b] q = Tanh(p) [c] r = Abs(p) [d] s = Add(q, r)"
    parts = pr.load(model(f"(float[N, 3] x) => (s) {{ {body} }}"), Picky("Neg", "Abs", "Add")).placement()
    assert [(part.backend, part.nodes) for part in parts] == [
        ("picky", ["a", "c"]), ("onnxruntime", ["b"]), ("picky", ["d"]),
    ]  # fmt: skip


def test_debug_names_are_stable():
    first, second = (pr.load(mlp(4, 8, 2), Picky("Gemm")).placement() for _ in range(2))
    assert first == second
    assert len({part.part for part in first}) == 3


@pytest.mark.failing_backend
def test_a_failed_compilation_is_an_error_and_under_auto_a_warning():
    proto, x = mlp(4, 8, 2), {"obs": normal(2, 4)}
    with pytest.raises(pr.PolicyRunnerError, match=r"picky fails .*\(Tanh\).*out of order"):
        pr.load(proto, Picky("Tanh", broken=True)).run(x)
    policy = pr.load(proto, [Picky("Tanh", broken=True), "auto"])
    with pytest.warns(pr.PolicyRunnerWarning, match="picky fails .*out of order; it is left to the next"):
        np.testing.assert_allclose(policy.run(x)["out"], judge(proto, x)["out"], atol=1e-5)
    assert "picky" not in policy.backend
    assert any("out of order" in diagnostic.message for diagnostic in policy.diagnostics)


def test_auto_falls_back_on_numpy_for_what_onnxruntime_refuses():
    w, x = normal(1, 1, 2).astype(float), normal(2, 1, 3).astype(float)
    proto = model("(double[N, 1, 3] x) => (y) { y = ConvTranspose<pads=[1, 1]>(x, w) }", w=w)
    with pytest.raises(pr.PolicyRunnerError, match="Conv"):
        pr.load(proto, "onnxruntime")
    policy = pr.load(proto)
    assert policy.backend == "numpy"
    np.testing.assert_allclose(policy.run({"x": x})["y"], x[..., :2] * w[0, 0, 1] + x[..., 1:] * w[0, 0, 0])
