"""A model's own outputs beside its actions: from an agent, and in the steps of a rollout."""

import copy
import functools
import pickle

import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

import policyrunner as pr
from tests.agents.inference.support import settings_in
from tests.envs.toys import LOGITS, PAIR, WIDE, Countdown, Shifts, counter, steady
from tests.support.models import CLIPPED, declaring, model

RNG = np.random.default_rng(0)
OBS = RNG.normal(size=(5, 2)).astype(np.float32)
WEIGHTS = {
    name: RNG.normal(size=shape).astype(np.float32) for name, shape in {"w": (2, 3), "v": (2, 1)}.items()
}
SCORES = model(
    """(float[N, 2] obs) => (float[N, 3] logits, float[N, 1] value) {
    logits = MatMul(obs, w)  raw = MatMul(obs, v)  value = Tanh(raw) }""",
    metadata=LOGITS,
    **WEIGHTS,
)


class Choosing(Countdown):
    action_space = Discrete(3)

    def pay(self, action):
        return float(action)


def agent(proto=SCORES, actions=Choosing.action_space, backend="numpy", **options):
    return pr.Agent(proto, observation_space=PAIR, action_space=actions, backend=backend, **options)


@functools.cache
def session():
    return onnxruntime.InferenceSession(SCORES.SerializeToString())


def assert_outputs(found, obs):
    assert list(found) == ["logits", "value"]
    for each, expected in zip(found.values(), session().run(None, {"obs": np.atleast_2d(obs)}), strict=True):
        np.testing.assert_allclose(each, expected if obs.ndim > 1 else expected[0], atol=1e-5)
        assert each.ndim == obs.ndim


@pytest.mark.parametrize("backend", ["numpy", "onnxruntime", "native"])
def test_outputs_are_the_files_own_and_change_no_action(backend):
    if backend == "native":
        pytest.importorskip("llvmlite")
    plain = agent(backend=backend, deterministic=False)
    giving = plain.with_outputs()
    assert giving.outputs["value"].shape == (0, 1)
    for masks in (None, [[1, 0, 1]] * len(OBS)):
        assert np.array_equal(giving.act_batch(OBS, masks=masks), plain.act_batch(OBS, masks=masks))
        assert_outputs(held := giving.outputs, OBS)
    giving.act(OBS[3])
    assert_outputs(giving.outputs, OBS[3:4])
    assert_outputs(held, OBS)
    assert (plain.outputs, plain.fingerprint) == ({}, giving.fingerprint)


@pytest.mark.parametrize("backend", ["numpy", "onnxruntime", "auto"])
def test_an_output_between_nodes_that_a_backend_would_fuse_moves_no_bit(backend):
    text = """(float[N, 300] obs, float[N, 8] tally_in, float[N, 8] state_in)
        => (float[N, 8] action, float[N, 8] state_out, float[N, 8] tally_out, float[N, 8] raw) {
        raw = MatMul(obs, w)  y = Add(raw, b)  action = Add(y, state_in)  state_out = Tanh(action)
        tally_out = Add(tally_in, one) }"""
    memory = [
        f'inputs.{name}_in = {{ role = "memory", output = "{name}_out" }}' for name in ("tally", "state")
    ]
    rng = np.random.default_rng(0)
    w, b, obs = (rng.normal(size=shape).astype(np.float32) for shape in [(300, 8), 8, (7, 300)])
    metadata = declaring('action.decode = "clip"', 'action.output = "action"', *memory)
    proto = model(text, metadata=metadata, w=w, b=b, one=np.float32(1))
    plain = pr.Agent(proto, (Box(-9, 9, (300,)), Box(-999, 999, (8,))), backend=backend)
    giving = plain.with_outputs()
    for rows in (7, 2, 5):
        assert np.array_equal(giving.act_batch(obs[:rows]), plain.act_batch(obs[:rows]))
    assert giving.outputs["tally_out"][:, 0].tolist() == [3, 3, 2, 2, 2]
    np.testing.assert_allclose(giving.outputs["raw"], obs[:5] @ w, atol=1e-4)


def test_copies_pickles_and_the_other_mode_give_them_too():
    giving = agent().with_outputs()
    for twin in (copy.copy(giving), pickle.loads(pickle.dumps(giving))):
        twin.predict(OBS, deterministic=False)
        assert_outputs(twin.outputs, OBS)


@functools.cache
def sampling():
    return agent(deterministic=False)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(1, 3))
def test_each_step_has_the_outputs_of_its_own_observation(lengths, lanes):
    play = functools.partial(pr.rollout, sampling(), functools.partial(Choosing, lengths), 4, lanes=lanes)
    for plain, step in zip(list(play()), list(play(outputs=True)), strict=True):
        assert (plain.seed, plain.action, plain.outputs) == (step.seed, step.action, {})
        assert_outputs(step.outputs, step.obs)


def test_a_teams_outputs_go_by_agent():
    steps = list(pr.rollout({"red_*": counter(), "blue": steady()}, Shifts, 2, lanes=2, outputs=True))
    assert len(steps) == 12
    for step in steps:
        assert step.outputs.keys() == step.action.keys()
        for name, action in step.action.items():
            expected = {"action": action} | ({} if name == "blue" else {"state_out": action})
            assert step.outputs[name] == expected


def test_a_baseline_has_none():
    step = next(pr.rollout({"red_0": counter(), "*": "random"}, Shifts, outputs="state_out"))
    assert step.outputs == {"red_0": {"state_out": [1]}, "red_1": {}}
    assert next(pr.rollout("random", Choosing, outputs=True)).outputs == {}
    with pytest.raises(pr.PolicyRunnerError, match="only a model has outputs"):
        pr.rollout("random", Choosing, outputs="value")


def test_noise_that_only_another_output_reads_is_not_drawn():
    text = """(float[N, 2] obs) => (float[N, 3] logits, float[N, 1] guess) {
        raw = MatMul(obs, v)  noise = RandomNormalLike(raw)  guess = Add(raw, noise)
        logits = MatMul(obs, w) }"""
    plain = agent(model(text, metadata=LOGITS, **WEIGHTS), deterministic=False)
    giving, many = plain.with_outputs(), np.tile(OBS / 9, (8, 1))
    assert np.array_equal(giving.act_batch(many), plain.act_batch(many))
    np.testing.assert_allclose(giving.outputs["guess"], many @ WEIGHTS["v"], atol=1e-6)


def test_an_output_that_needs_an_unfed_input_is_never_made_up():
    text = """(float[N, 2] obs, float[N, 5] secret) => (float[N, 1] action, float[N, 5] value) {
        action = MatMul(obs, v)  value = Exp(secret) }"""
    proto = model(text, metadata=CLIPPED, v=WEIGHTS["v"])
    assert list(agent(proto, WIDE).with_outputs().outputs) == ["action"]
    with pytest.raises(pr.PolicyRunnerError, match="needs the input 'secret'") as refusal:
        agent(proto, WIDE).with_outputs("value")
    giving = agent(proto, WIDE, contract=settings_in(str(refusal.value))[0]).with_outputs("value")
    giving.act(OBS[0])
    assert giving.outputs["value"].tolist() == [[1] * 5]


def test_memory_that_only_the_critic_has_is_carried():
    text = """(float[N, 2] obs, float[N, 2] sum_in) => (float[N, 1] action, float[N, 2] sum_out) {
        action = MatMul(obs, v)  sum_out = Add(sum_in, obs) }"""
    metadata = declaring('action.decode = "clip"', 'inputs.sum_in = { role = "memory", output = "sum_out" }')
    steps = pr.rollout(model(text, metadata=metadata, v=WEIGHTS["v"]), Countdown, 2, outputs=["sum_out"])
    assert [step.outputs["sum_out"].tolist() for step in steps] == [[0, 3], [1, 5], [3, 6]] * 2


def test_an_output_keeps_its_shape_though_a_lone_row_is_squeezed():
    text = "(float[N, 2] obs) => (float[N, 3] logits) { raw = MatMul(obs, w)  logits = Squeeze(raw) }"
    giving = agent(model(text, metadata=LOGITS, w=WEIGHTS["w"])).with_outputs()
    giving.act_batch(OBS)
    np.testing.assert_allclose(giving.outputs["logits"], OBS @ WEIGHTS["w"], atol=1e-6)


@pytest.mark.parametrize(
    ("names", "message"),
    [("values", r"no output 'values'; choose from \['logits', 'value'\]"), (3, "names of outputs")],
)
def test_a_wrong_name_is_refused_at_the_call(names, message):
    with pytest.raises(pr.PolicyRunnerError, match=message):
        pr.rollout(SCORES, Choosing, outputs=names)
