"""Whatever the spaces, settings and metadata: an agent that acts within its space, or one of our errors."""

import contextlib
import json

import onnx
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import given
from hypothesis import strategies as st

import policyrunner as pr
from tests.agents.driving import free
from tests.agents.inference.support import drive, f32, head
from tests.support.models import model

STATEFUL = """(float[N, 4] x, float[N, 2] state) => (float[N, 4] y, float[N, 2] next, float[N, 1] v) {
    next = Add(state, one) v = ReduceSum(next, axes) y = Mul(x, v) }"""
POLICIES = [
    pr.load(network, backend="onnxruntime")
    for network in (
        head(4),
        head(4, "y = Tanh(z)"),
        head(4, "y = Softmax(z) v = ArgMax<axis=1>(z)", "float[N, 4] y, int64[N, 1] v"),
        model(STATEFUL, one=f32(1), axes=[1]),
    )
]
LEAVES = st.sampled_from(
    [
        Box(-2, 2, (4,)),
        Box(-1, 1, (2,)),
        free(2, 2),
        free(),
        Discrete(4),
        Discrete(2),
        MultiDiscrete([2, 2]),
        MultiBinary(4),
    ]
)
SPACES = (
    st.none()
    | LEAVES
    | st.builds(lambda a, b: Dict(x=a, b=b), LEAVES, LEAVES)
    | st.lists(LEAVES, max_size=2).map(Tuple)
)
CHOICES = {
    "inputs.x.role": ["observation", "mask", "memory", "previous_action", "step"],
    "inputs.x.keys": ["x", "0", "[]", "x,b"],
    "inputs.x.transpose": ["[0]", "[1,0]", "[3]", "[]"],
    "inputs.x.one_hot": ["true", "false"],
    "inputs.x.shape": ["[1,4]", "[4]"],
    "inputs.x.window": ["2"],
    "inputs.x.joints_at": ["[0]", "[3]"],
    "action.output": ["y", "v"],
    "action.decode": ["as_is", "clip", "rescale", "tanh", "argmax", "threshold"],
    "action.offset": ["0", "2", "9"],
    "action.quantile_axis": ["0", "1", "5"],
    "action.log_std": ["y", "v"],
    "action.0.offset": ["0", "2"],
    "mask.key": ["b", "x"],
    "joints.env": ["a,b"],
    "joints.model": ["b,a", "a"],
}
SETTINGS = st.lists(
    st.sampled_from([f"{k}={v}" for k, values in CHOICES.items() for v in values]), max_size=3
)


@given(st.sampled_from(POLICIES), SPACES, SPACES, SETTINGS, st.booleans())
def test_any_spaces_and_settings(policy, observation_space, action_space, settings, deterministic):
    with contextlib.suppress(pr.PolicyRunnerError):
        agent = drive(policy, observation_space, action_space, *settings, deterministic=deterministic)
        agent.observation_space.seed(0)
        action = agent.act(agent.observation_space.sample())
        assert action in agent.action_space or "action.decode=as_is" in settings


VALUES = st.recursive(
    st.integers(-1, 3) | st.floats() | st.text(max_size=4), lambda inner: st.lists(inner, max_size=2)
)
NOTED = st.fixed_dictionaries(
    {"type": st.sampled_from(["Box", "Discrete", "MultiDiscrete", "MultiBinary"])}
    | dict.fromkeys(["low", "high", "shape", "n", "nvec"], VALUES)
).map(json.dumps)
KEYS = st.sampled_from(["action_space", "observation_space", "joint_names", "observation_names"])


@given(st.dictionaries(KEYS, NOTED | st.text(max_size=12), min_size=1))
def test_any_metadata(metadata):
    network = head(2)
    onnx.helper.set_model_props(network, metadata)
    with contextlib.suppress(pr.PolicyRunnerError):
        assert drive(network, free(2), Discrete(2)).act(f32(0, 1)) == 1
