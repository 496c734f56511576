import json

import numpy as np
import onnx
import pytest

import policyrunner as pr
from tests.support import cli, corpus, models
from tests.support.models import normal

MLP = models.mlp(4, 8, 2, last="Tanh", batch=1)
STAND_IN = models.model(
    """(float[N, 4] x) => (float[N, 2] y, float[N, 3] z) {
        [odd] a, b = custom.Odd<knob=3>(x) [after] y = Relu(a) [dense] z = MatMul(x, w) }""",
    w=normal(4, 3),
)


@pytest.fixture
def saved(tmp_path):
    def save(model):
        onnx.save(model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return save


def test_it_tells_the_files_header_tensors_weights_and_work():
    model = models.mlp(4, 8, 2, last="Tanh", batch=1, opset=13)
    model.producer_name, model.producer_version = "trainer", "2.1"
    onnx.helper.set_model_props(model, {"run": "seven"})
    found = pr.inspect(model, backend="numpy")
    assert (found.producer, found.ir_version, found.opsets["ai.onnx"]) == ("trainer 2.1", 9, 13)
    assert found.metadata == {"run": "seven"}
    assert [(each.name, each.dtype, each.shape) for each in found.inputs] == [
        ("obs", "float32", ("batch", 4))
    ]
    assert [layer.weights for layer in found.layers] == [4 * 8 + 8, 0, 8 * 2 + 2, 0]
    assert (found.weights, found.weight_bytes) == (58, 4 * 58)
    assert found.operations == 2 * 4 * 8 + 8 + 2 * 8 * 2 + 2
    assert (found.normalises, found.samples, found.bounds) == ([], [], ["out"])
    assert {layer.backend for layer in found.layers} == {found.backend} == {"numpy"}


def test_a_dense_layer_over_a_tanh_is_not_called_bounded():
    assert pr.inspect(models.mlp(4, 8, 2)).bounds == []


def test_it_sees_a_normaliser_sampling_and_a_published_constant():
    model = models.model(
        """(float[N, 3] obs) => (float[N, 3] action, float[N, 3] mean, float[1] version) {
            a = Sub(obs, m) b = Div(a, s) mean = MatMul(b, w) noise = RandomNormalLike(mean)
            action = Add(mean, noise) version = Identity(three) }""",
        m=normal(3),
        s=np.float32([1, 2, 3]),
        w=normal(3, 3),
        three=np.float32([3]),
    )
    found = pr.inspect(model)
    assert (found.normalises, found.samples, found.bounds) == (["obs"], ["action"], [])
    assert found.outputs[2].meaning == "a constant: 3"
    assert found.weights == 3 + 3 + 9


@pytest.mark.parametrize(
    ("signature", "body", "weights", "count"),
    [
        ("float[N, 3, 9, 9]", "y = Conv<strides=[2, 2]>(x, w)", (5, 3, 3, 3), 2 * 5 * 4 * 4 * 27),
        ("float[N, 4, 5]", "y = Conv<group=2>(x, w)", (6, 2, 3), 2 * 6 * 3 * 6),
        ("float[N, 7, 4]", "y = MatMul(x, w)", (4, 3), 2 * 7 * 4 * 3),
        ("float[16, 4]", "y = MatMul(x, w)", (4, 3), 2 * 4 * 3),
        ("float[N, 7, 4]", 'y = Einsum<equation="...i,ij->...j">(x, w)', (4, 3), 2 * 7 * 4 * 3),
        ("float[1, N, 2]", "y = GRU<hidden_size=2>(x, w, w)", (1, 6, 2), 2 * (12 + 12)),
        ("float[N, 1, 4, 4]", "y = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)", (1,), 16),
        ("float[N, 2, 3]", "y = ConvTranspose(x, w)", (2, 5, 4), 2 * 2 * 3 * 5 * 4),
        ("float[N, 2, 3]", "y = Transpose<perm=[0, 2, 1]>(x)", (1,), 0),
    ],
)
def test_operations_are_counted_for_one_decision(signature, body, weights, count):
    model = models.model(f"({signature} x) => (float[] y) {{ {body} }}", w=normal(*weights))
    assert pr.inspect(model).operations == count


def test_a_choice_counts_as_its_heavier_branch():
    model = models.model(
        """(float[1, 3] x, bool deep) => (float[1, 3] y) { y = If(deep) <
            then_branch = a () => (float[1, 3] p) { p = MatMul(x, w) },
            else_branch = b () => (float[1, 3] q) { q = Tanh(x) }> }""",
        w=normal(3, 3),
    )
    assert pr.inspect(model).operations == 2 * 3 * 3


def test_the_text_lists_the_first_layers_and_the_small_constants():
    chain = " ".join(f"[n{i}] v{i + 1} = Tanh(v{i})" for i in range(250))
    model = models.model(
        f"(float[N, 2] v0) => (float[N, 2] y) {{ {chain} y = Pow(v250, k) }}", k=np.float32(3)
    )
    lines = [" ".join(line.split()) for line in str(pr.inspect(model, backend="numpy")).splitlines()]
    cut = lines.index("... and 52 more, which --json and --html list")
    assert lines[cut - 1] == "n198 Tanh (1, 2) 2 numpy"
    assert lines[cut + 2 : cut + 4] == ["Constants besides the weights", "k float32 () 4 B 3"]


def test_shared_weights_count_once():
    model = models.model(
        "(float[N, 3] x) => (float[N, 3] y) { h = MatMul(x, w) y = MatMul(h, w) }", w=normal(3, 3)
    )
    assert [layer.weights for layer in pr.inspect(model).layers] == [9, 0]


def test_memories_are_paired_by_the_graph_whatever_their_names():
    model = models.model(
        """(float[1, N, 2] x, float[1, N, 3] h, float[1, N, 3] c)
            => (float[1, N, 3] h_out, float[1, N, 3] c_out) {
            y, c_out, h_out = LSTM<hidden_size=3>(x, w, r, "", "", h, c) }""",
        w=normal(1, 12, 2),
        r=normal(1, 12, 3),
    )
    pairs = {(each.input, each.output, each.proven) for each in pr.inspect(model).memories}
    assert pairs == {("h", "c_out", True), ("c", "h_out", True)}


def test_an_unrolled_state_is_likely_and_a_placeholder_or_noise_is_no_memory():
    model = models.model(
        """(float[N, 4] obs, float[N, 3] s, float[N, 2] epsilon, float[N] dummy)
            => (float[N, 2] action, float[N, 3] t, float[N] same) {
            a = MatMul(obs, w) b = MatMul(s, r) c = Add(a, b) t = Tanh(c) mean = MatMul(t, v)
            action = Add(mean, epsilon) same = Identity(dummy) }""",
        w=normal(4, 3),
        r=normal(3, 3),
        v=normal(3, 2),
    )
    assert [(each.input, each.output, each.proven) for each in pr.inspect(model).memories] == [
        ("s", "t", False)
    ]


def test_a_stand_in_stops_nothing_else_and_is_saved_intact(saved, tmp_path):
    done = cli.run("inspect", saved(STAND_IN), "--json", "--save", tmp_path / "out.onnx")
    answer = json.loads(done.out)
    assert (done.code, answer["backend"], answer["operations"], answer["weights"]) == (0, None, None, 12)
    layers = {layer["name"]: layer for layer in answer["layers"]}
    assert (layers["odd"]["operator"], layers["odd"]["outputs"][0]["shape"]) == ("custom::Odd", None)
    assert layers["dense"]["operations"] == 24
    assert {(each["level"], each["node"]) for each in answer["diagnostics"]} >= {
        ("error", "odd"),
        ("warning", "odd"),
    }
    (node,) = [node for node in onnx.load(tmp_path / "out.onnx").graph.node if node.domain]
    assert node == STAND_IN.graph.node[0]
    assert "at least 24 operations" in cli.run("inspect", saved(STAND_IN)).out


def test_open_shapes_are_shown_as_far_as_they_are_known():
    model = models.model("(float[N, ?, 4] x) => (float[] y) { y = MatMul(x, w) }", w=normal(4, 3))
    found = pr.inspect(model)
    assert (found.operations, found.weights, found.samples) == (None, 12, None)
    assert "(N, *, 3)" in str(found)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (
            models.model("(float[N, 2] x) => (float[N, 2] y) { y = Mul(x, w) }", w=np.float32([1, np.nan])),
            "NaN",
        ),
        (models.model("(float[N, 2] x) => (float[N, 2] y) { a = Add(x, y) y = Relu(a) }"), "cycle"),
        (models.model("(float[N, 2] x) => (float[N, 2] y) { y = Relu(x) }", opset=999), "opset 999"),
    ],
)
def test_a_broken_file_is_described_and_then_refused(saved, model, words):
    first = pr.inspect(model).diagnostics[0]
    assert first.level == "error"
    assert words in first.message
    done = cli.run("inspect", saved(model))
    assert done.code == 2
    assert "Layers" in done.out
    assert words in done.err


def test_an_unsupported_type_is_named():
    found = pr.inspect(models.model("(string[N] x) => (string[N] y) { y = Identity(x) }"))
    assert (found.inputs[0].dtype, found.backend) == ("string", None)
    assert "'x'" in found.diagnostics[0].message


def test_the_importers_options_are_flags(saved, tmp_path):
    def answer(model, *flags):
        return json.loads(cli.run("inspect", saved(model), "--json", *flags).out)

    foldable = models.model(
        "(float[N, 3] x) => (float[N, 2] y) { t = Transpose(w) y = MatMul(x, t) }",
        metadata={"a": "b"},
        w=normal(2, 3),
    )
    assert [len(answer(foldable, flag)["layers"]) for flag in ("--optimize", "--no-optimize")] == [1, 2]
    assert answer(foldable, "--no-metadata")["metadata"] == {}
    assert answer(MLP, "--weights", "float16")["weight_bytes"] == 2 * 58
    assert "float16" in {
        layer["outputs"][0]["dtype"] for layer in answer(MLP, "--activations", "float16")["layers"]
    }
    assert answer(STAND_IN, "--output", "z", "--backend", "numpy")["backend"] == "numpy"
    assert [cli.run("inspect", saved(model), "--strict").code for model in (MLP, STAND_IN)] == [0, 2]


def test_the_saved_model_computes_the_same(saved, tmp_path):
    assert cli.run("inspect", saved(MLP), "--save", tmp_path / "out.onnx").code == 0
    feeds = {"obs": normal(1, 4)}
    np.testing.assert_allclose(
        models.judge(tmp_path / "out.onnx", feeds)["out"], models.judge(MLP, feeds)["out"]
    )


@pytest.mark.parametrize("flag", ["--html", "--save"])
def test_the_model_is_never_overwritten(saved, flag):
    file = saved(MLP)
    assert cli.run("inspect", file, flag, file).code == 2
    assert onnx.load(file) == MLP


def test_text_from_the_model_cannot_steer_the_terminal_or_fake_a_line(saved):
    model = models.model(
        "(float[N, 2] x) => (float[N, 2] y) { y = Relu(x) }", metadata={"\x1b[2J": "a\nRuns on  magic"}
    )
    out = cli.run("inspect", saved(model)).out
    assert "\x1b" not in out
    assert r"\x1b[2J  a\nRuns on  magic" in out


@pytest.mark.parametrize("case", corpus.cases("wild", lambda case: case["inputs"]))
def test_published_files_open_with_their_tensors_and_their_sampling(case):
    found = pr.inspect(case["path"])
    assert [tensor.name for tensor in found.outputs] == [tensor["name"] for tensor in case["outputs"]]
    assert found.weights > 0
    assert found.samples is None or set(found.samples) == set(case["sampled_outputs"])
    assert bool(found.memories) == ("lstm" in case["name"])


@pytest.mark.failing_backend
@pytest.mark.filterwarnings("ignore:native fails to compile")
def test_a_part_that_fails_to_compile_is_shown_with_the_backend_that_runs_it(monkeypatch):
    pytest.importorskip("llvmlite")
    monkeypatch.setattr("policyrunner.policies.backends.native.entry.MOST_LINES", 1)
    for backend, level in [("native", "error"), ("auto", "warning")]:
        found = pr.inspect(models.mlp(4, 2), backend=backend)
        assert (found.diagnostics[0].level, "too large" in found.diagnostics[0].message) == (level, True)
    assert found.backend == found.layers[0].backend == "onnxruntime"


def test_memory_is_shown_with_its_reason():
    text = """(float[1, N, 2] obs, float[1, N, 2] h) => (y, following) {
        y, following = RNN<hidden_size=2>(obs, w, w, "", "", h) }"""
    shown = " ".join(str(pr.inspect(models.model(text, w=normal(1, 2, 2)))).split())
    assert "h <- following proven by a recurrent node" in shown


def test_a_graph_without_nodes_is_refused_rather_than_described():
    empty = models.mlp(4, 2)
    del empty.graph.node[:]
    with pytest.raises(pr.PolicyRunnerError, match="no nodes"):
        pr.inspect(empty)
