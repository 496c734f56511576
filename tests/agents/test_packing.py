import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

import policyrunner as pr
from policyrunner.agents.errors import MismatchError
from policyrunner.policies.batching.many_rows import ManyRows
from policyrunner.tensors.errors import FileError
from tests.agents.driving import ADDER, ADDER_SETTINGS, TRACKER, TRACKER_SETTINGS, echo, floats, free
from tests.support import cli
from tests.support.models import judge, mlp, model, normal

pytestmark = pytest.mark.filterwarnings("error::policyrunner.tensors.errors.PolicyRunnerWarning")

NETWORK = mlp(3, 8, 1, last="Tanh", batch=1, opset=11)
PENDULUM = {"env": "Pendulum-v1", "normalize": ([0, 0, 1], [1, 1, 4]), "contract": "action.decode=rescale"}


def names(packed):
    return [spec.name for spec in packed.inputs], [spec.name for spec in packed.outputs]


def test_raw_observations_in_and_final_actions_out(tmp_path):
    packed, obs = pr.pack(NETWORK, output=tmp_path / "out.onnx", **PENDULUM), normal(9, 3)
    expected = [
        2 * judge(NETWORK, {"obs": (row[None] - floats(0, 0, 1)) / floats(1, 1, 2)})["out"][0] for row in obs
    ]
    assert names(packed) == (["obs"], ["action"])
    onnx.checker.check_model(packed.path, full_check=True)
    assert judge(packed.path, {"obs": obs})["action"] == pytest.approx(np.array(expected), abs=1e-5)
    for again in (
        pr.Agent(packed.path, backend="numpy"),
        pr.Agent(packed.path, "Pendulum-v1", backend="numpy"),
    ):
        assert again.act_batch(obs) == pytest.approx(np.array(expected), abs=1e-5)


def test_packing_twice_changes_nothing():
    once = pr.pack(NETWORK, **PENDULUM).model
    with pytest.warns(pr.PolicyRunnerWarning, match="its own inside"):
        repeats = [pr.pack(once, "Pendulum-v1", normalize=PENDULUM["normalize"])]
    repeats += [pr.pack(NETWORK, **PENDULUM), pr.pack(once)]
    assert [packed.model.SerializeToString() for packed in repeats] == [once.SerializeToString()] * 3


def test_memory_travels_through_state_tensors_with_the_batch_first():
    packed = pr.pack(ADDER, observation_space=free(1), action_space=free(1), contract=ADDER_SETTINGS)
    assert names(packed) == (["obs", "state_in.0"], ["action", "state_out.0"])
    assert "Start each state_in.N at zero" in str(packed)
    feeds = {"obs": floats([1], [2]), "state_in.0": floats([10], [20])}
    assert judge(packed.model, feeds)["state_out.0"].ravel().tolist() == [11, 22]
    again = pr.Agent(packed.model, backend="numpy")
    assert [again.act(floats(1)).item() for _ in range(3)] == [1, 2, 3]
    assert pr.pack(packed.model).model == packed.model


def test_nested_spaces_a_mask_and_a_start():
    spaces = {
        "observation_space": Dict(a=free(4), b=Tuple([free(1)])),
        "action_space": Dict(pick=MultiDiscrete([2, 2], start=[5, 0]), push=Box(-1, 1, (1,))),
    }
    action = {
        "pick": {"output": "y", "offset": 0, "decode": "argmax"},
        "push": {"output": "y", "offset": 4, "decode": "clip"},
    }
    packed = pr.pack(echo(5), **spaces, contract=[{"action": action}, "inputs.x.keys=a,b.0", "mask.use=true"])
    assert names(packed) == (["obs.a", "obs.b.0", "mask"], ["action.pick", "action.push"])
    obs, mask = floats([0, 1, 0, 1]), np.array([[1, 1, 1, 0]], bool)
    plain = judge(packed.model, {"obs.a": obs, "obs.b.0": floats([7]), "mask": mask})
    again = pr.Agent(packed.model, backend="numpy").act_batch({"a": obs, "b": ([[7]],)}, masks=mask)
    assert [plain["action.pick"].tolist(), plain["action.push"].tolist()] == [[[6, 0]], [[1]]]
    assert [again["pick"].tolist(), again["push"].tolist()] == [[[6, 0]], [[1]]]
    assert pr.pack(packed.model).model == packed.model


def test_local_paths_are_dropped():
    source = mlp(4, 2)
    source.graph.node[0].doc_string = source.doc_string = 'File "/home/secret/train.py", line 3'
    source.graph.node[0].metadata_props.add(key="stack_trace", value="/home/secret/train.py")
    source.graph.initializer[0].name = source.graph.node[0].input[1] = source.domain = "/home/secret/w.npy"
    notes = {
        "run_path": r"C:\secret\run",
        "note": "from ~/secret",
        "loaded": "checkpoint:/home/secret/a.pt",
        "/home/secret/key": "1",
        "log_dir": "logs/secret",
        "site": "https://example.org/a/b",
        "hz": "50",
    }
    onnx.helper.set_model_props(source, notes)
    packed = pr.pack(source, "CartPole-v1", contract="action.decode=argmax").model
    assert b"secret" not in packed.SerializeToString()
    assert [entry.key for entry in packed.metadata_props] == ["site", "hz", "policyrunner.contract"]


def test_a_file_that_differs_from_its_source_is_not_written(tmp_path, monkeypatch):
    wrong = model(
        "(float[batch, 3] obs) => (float[batch, 1] action) { action = ReduceMax(obs, axes) }", axes=[1]
    )
    monkeypatch.setattr(ManyRows, "export", lambda *_: wrong)
    with pytest.raises(MismatchError, match="differs from the source"):
        pr.pack(NETWORK, output=tmp_path / "out.onnx", **PENDULUM)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("victim", ["model.onnx", "statistics.json", "contract.toml"])
def test_no_input_is_overwritten(tmp_path, monkeypatch, victim):
    monkeypatch.chdir(tmp_path)
    onnx.save(echo(2), "model.onnx")
    (tmp_path / "statistics.json").write_text('{"mean": [0, 0], "var": [1, 1]}')
    (tmp_path / "contract.toml").write_text('action.decode = "argmax"\naction_space = "Discrete(2)"')
    with pytest.raises(FileError, match="one of the inputs"):
        pr.pack(
            "model.onnx",
            None,
            victim,
            observation_space=free(2),
            normalize="statistics.json",
            contract="contract.toml",
        )


def test_the_command(tmp_path):
    onnx.save(mlp(4, 2), source := tmp_path / "a.onnx")
    done = cli.run("pack", source, "--env", "CartPole-v1", "-o", tmp_path / "b.onnx", "--json")
    assert done.code == 0
    assert json.loads(done.out)["outputs"] == [{"name": "action", "dtype": "int64", "shape": ["batch"]}]
    assert pr.Agent(tmp_path / "b.onnx", backend="numpy").action_space == Discrete(2)
    assert "action: int64 (batch,)" in cli.run("pack", tmp_path / "b.onnx", "-o", tmp_path / "c.onnx").out
    assert cli.run("pack", source, "--env", "Pendulum-v1", "-o", tmp_path / "d.onnx").code == 1
    assert not (tmp_path / "d.onnx").exists()


def test_a_packed_choice_with_a_start_can_still_be_masked():
    packed = pr.pack(echo(3), observation_space=free(3), action_space=Discrete(3, start=5))
    assert "mask.use=true" in str(packed)
    assert pr.Agent(packed.model, backend="numpy").act(floats(0, 9, 1), mask=[1, 0, 1]) == 7


def test_version_1_is_driven_as_it_was_and_a_newer_one_refused():
    """The sample is `ADDER`, packed with a mean of 1, a deviation of 2 and actions clipped to ±2."""
    sample = onnx.load(Path(__file__).parents[1] / "samples" / "packed-v1.onnx")
    agent = pr.Agent(sample, backend="numpy")
    assert [agent.act(floats(3)).item() for _ in range(3)] == [1, 2, 2]
    assert agent.action_space == Box(-2, 2, (1,))
    (entry,) = sample.metadata_props
    entry.value = entry.value.replace("version = 1", "version = 99")
    with pytest.raises(pr.PolicyRunnerError, match="version 99"):
        pr.Agent(sample)


def test_a_mask_in_the_observation_is_packed():
    space = Dict(scores=free(3), action_mask=Box(0, 1, (3,), np.int8))
    packed = pr.pack(echo(3), observation_space=space, action_space=Discrete(3))
    feeds = {"obs.scores": floats([0, 9, 1]), "obs.action_mask": np.int8([[1, 0, 1]])}
    assert judge(packed.model, feeds)["action"].tolist() == [2]


def test_a_model_that_gives_only_nan_is_not_packed():
    network = model("(float[N, 1] x) => (float[N, 1] y) { zero = Sub(x, x) y = Div(zero, zero) }")
    with pytest.raises(pr.PolicyRunnerError, match="NaN"):
        pr.pack(network, observation_space=free(1), action_space=free(1))


def test_a_model_that_onnxruntime_cannot_run_is_not_packed():
    network = model("(double[N, 1] x) => (double[N, 1] y) { y = Atan(x) }")
    with pytest.raises(MismatchError, match="plain onnxruntime refuses"):
        pr.pack(network, observation_space=free(1), action_space=free(1), backend="numpy")


@pytest.mark.parametrize(
    ("opset", "call", "version"),
    [
        (11, "Sigmoid(x)", (8, 18)),
        (21, "Cast<to=11, saturate=1>(x)", (8, 18)),
        (21, "Pad(x, pads)", (8, 18)),
        (19, 'Pad<mode="wrap">(x, pads)', (9, 19)),
        (20, "Gelu(x)", (9, 20)),
    ],
)
def test_it_has_the_lowest_ir_version_that_holds(opset, call, version):
    """ONNX's table of releases gives IR 8 for opset 18, and 9 for 19 and 20."""
    body = f"h = {call} t = Tanh(h) two = Gather<axis=1>(t, first) y = Cast<to=1>(two)"
    numbers = {"pads": np.int64([0, 1, 0, 0]), "first": np.int64([1, 0])}
    source = model(f"(float[N, 2] x) => (float[N, 2] y) {{ {body} }}", opset, **numbers)
    packed = pr.pack(source, observation_space=free(2), action_space=Box(-1, 1, (2,))).model
    assert (packed.ir_version, packed.opset_import[0].version) == version
    onnx.checker.check_model(packed, full_check=True)


def test_a_file_that_was_packed_as_ir_10_is_packed_anew():
    old = Path(__file__).parents[1] / "samples" / "packed-v1.onnx"
    new = pr.pack(old).model
    assert (onnx.load(old).ir_version, new.ir_version) == (10, 8)
    obs = pr.Agent(old).observation_space.sample()
    assert np.array_equal(pr.Agent(new, backend="numpy").act(obs), pr.Agent(old, backend="numpy").act(obs))


def test_dropped_outputs_are_named_and_can_be_kept(tmp_path):
    onnx.save(TRACKER, source := tmp_path / "tracker.onnx")
    command = ["pack", source, *TRACKER_SETTINGS, "-o", packed := tmp_path / "packed.onnx"]
    assert "'pose', 'status'. To keep one, add --keep OUTPUT" in cli.run(*command).out
    told = json.loads(cli.run(*command, "--keep", "pose", "--json").out)
    assert told["dropped"] == ["status"]
    assert [(x["name"], x["shape"][1:]) for x in told["inputs"] + told["outputs"]] == [
        *(("obs", [2]), ("time_step", [1])),
        *(("action", [2]), ("pose", [3])),
    ]
    obs, steps = normal(4, 2), floats([3], [0], [4], [1])
    rows = [judge(TRACKER, {"obs": obs[i : i + 1], "time_step": steps[i : i + 1]}) for i in range(4)]
    ours = judge(packed, {"obs": obs, "time_step": steps})
    assert np.array_equal(ours["pose"], np.concatenate([row["pose"] for row in rows]))
    assert pr.Agent(packed, backend="numpy").act_batch(obs) == pytest.approx(ours["action"])
    assert pr.pack(packed, keep="pose").model == onnx.load(packed)
    assert [spec.name for spec in pr.pack(packed).outputs] == ["action"]

    # It can count the steps itself, and a name like one of ours is set apart.
    assert cli.run(*command, "--keep=pose", "--keep=status", "--set=inputs.time_step.role=step").code == 0
    counter = pr.load(packed).inputs[1]
    feeds = {"obs": obs[:1], "state_in.0": np.zeros(counter.at(1), counter.dtype)}
    feeds["state_in.0"] = judge(packed, feeds)["state_out.0"]
    assert np.array_equal(judge(packed, feeds)["pose"], rows[3]["pose"])
    assert "model.status" in judge(packed, feeds)

    done = cli.run(*command, "--keep", "poses")
    assert (done.code, "no output 'poses' to keep; did you mean 'pose'?" in done.err) == (2, True)


@pytest.mark.parametrize(
    ("keep", "problem"),
    [
        (None, "must be the names"),
        ([0], "must be the names"),
        (["status", "model.status"], "keep one of the"),
    ],
)
def test_what_cannot_be_kept_is_refused(keep, problem):
    network = model(
        "(float[N, 1] x) => (float[N, 1] y, float[N, 1] status, float[N, 1] z) "
        "{ y = Tanh(x) status = Neg(x) z = Abs(x) }"
    )
    network.graph.output[2].name = network.graph.node[2].output[0] = "model.status"
    arguments = {"observation_space": free(1), "action_space": free(1), "contract": "action.output=y"}
    with pytest.raises(pr.PolicyRunnerError, match=problem):
        pr.pack(network, keep=keep, **arguments)
    assert pr.pack(network, keep=["status"], **arguments).dropped == ("model.status",)
