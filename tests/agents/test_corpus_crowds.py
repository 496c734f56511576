"""Published files drive a changing set of agents, each as onnxruntime drives it alone on the file itself."""

import itertools

import numpy as np
import onnx
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple

import policyrunner as pr
from policyrunner.agents.errors import MismatchError
from policyrunner.agents.inference import infer
from policyrunner.agents.spaces import branches, leaves, space_from_text
from policyrunner.policies.policy import as_policy
from tests.support import corpus
from tests.support.models import BACKENDS, session

pytestmark = pytest.mark.filterwarnings("ignore::policyrunner.tensors.errors.PolicyRunnerWarning")

STEPS, NAMES = 50, "abcde"
PAST, MEMORIES = "default_policy/prev_actions:0", "default_policy/state_in_0:0"
NEWEST = "default_policy/Reshape_5:0"

# What the files' authors feed them, for the judge.
FOLLOWS = {
    "recurrent_in": "recurrent_out",
    "h_in": "h_out",
    "c_in": "c_out",
    "state_in_0": "state_out_0",
    "state_in_1": "state_out_1",
}
MISNAMED = {"state_ins": "state_outs", "seq_lens": "170"}
OPEN_SHAPES = {PAST: [1, 10], MEMORIES: [1, 10, 32]}

CONTRACTS = {"tf-attention": [f"inputs.{PAST}.window=10", f"inputs.{MEMORIES}.window=10"]}

# The backends take turns, as every file on every one would take minutes.
WORKING = corpus.cases("wild", lambda case: "action" in case)
CASES = [
    pytest.param(*case.values, backend, id=case.id, marks=case.marks)
    for case, backend in zip(WORKING, itertools.cycle(BACKENDS))
]


def without_noise(path):
    proto = onnx.load(path)
    for node in proto.graph.node:
        if node.op_type == "RandomNormalLike":
            node.CopyFrom(onnx.helper.make_node("Sub", [node.input[0]] * 2, node.output))
        elif node.op_type == "Multinomial":
            node.CopyFrom(onnx.helper.make_node("ArgMax", node.input, node.output, axis=1))
    return proto


class Judge:
    def __init__(self, case):
        self.parts = [(space_from_text(part["space"]), part["output"]) for part in case["action"]]
        self.session = session(without_noise(case["path"]))
        misnamed = case["name"] == "overcooked-lstm-misnamed"
        self.follows, self.batch = (MISNAMED, 4) if misnamed else (FOLLOWS, 1)
        self.start = {}
        for spec in case["inputs"]:
            shape = OPEN_SHAPES.get(spec["name"], [1, *spec["shape"][1:]])
            is_length = "seq_lens" in spec["name"] and not misnamed
            self.start[spec["name"]] = np.full(shape, is_length, spec["dtype"])
        self.observed = [name for name in self.start if "obs" in name or name == "state"]

    def act(self, feeds, obs, mask):
        """One agent's action; `feeds` moves on to its next step."""
        for name in self.observed:
            feeds[name] = (obs[name] if len(self.observed) > 1 else obs)[None]
        if "action_masks" in feeds:
            feeds["action_masks"] = np.float32(mask[None])
        names = [output.name for output in self.session.get_outputs()]
        padded = {name: np.repeat(array, self.batch, 0) for name, array in feeds.items()}
        outputs = {
            name: array[:1] for name, array in zip(names, self.session.run(names, padded), strict=True)
        }
        action = [decode(space, outputs[name].ravel()) for space, name in self.parts]
        feeds |= {name: outputs[self.follows[name]] for name in feeds if name in self.follows}
        if "time_step" in feeds:
            feeds["time_step"] = feeds["time_step"] + 1
        if PAST in feeds:
            feeds[PAST] = np.hstack([feeds[PAST][:, 1:], action])
            feeds[MEMORIES] = np.hstack([feeds[MEMORIES][:, 1:], outputs[NEWEST][None]])
        return np.concatenate(action)


def sizes_of(space):
    return (
        [] if isinstance(space, Box) else np.ravel(getattr(space, "nvec", getattr(space, "n", None))).tolist()
    )


def decode(space, output):
    if isinstance(space, Box):
        return np.clip(output[: space.shape[0]], space.low, space.high)
    if output.dtype == np.int64:
        return output
    return np.array([scores.argmax() for scores in np.split(output, np.cumsum(sizes_of(space))[:-1])])


def observe(space, rng):
    if isinstance(space, Dict):
        return {name: observe(part, rng) for name, part in space.items()}
    return rng.random(space.shape, np.float32) - (len(space.shape) < 3) / 2


def some_mask(sizes, rng):
    return np.concatenate(
        [rng.permutation(n) != 0 if rng.random() < 0.5 else np.ones(n, bool) for n in sizes]
    )


@pytest.mark.parametrize(("case", "backend"), CASES)
def test_a_changing_crowd_acts_as_the_judge_does(case, backend):
    judge, rng, alive = Judge(case), np.random.default_rng(0), {}
    parts = [space for space, _ in judge.parts]
    space = Tuple(parts) if len(parts) > 1 else parts[0]
    agent = pr.Agent(case["path"], action_space=space, contract=CONTRACTS.get(case["name"]), backend=backend)
    sizes = [n for part in parts for n in sizes_of(part)] if "action_masks" in judge.start else None
    for _ in range(STEPS):
        ids = rng.permutation(list(NAMES))[: rng.integers(1, len(NAMES))].tolist()
        obs = [observe(agent.observation_space, rng) for _ in ids]
        masks = [sizes and some_mask(sizes, rng) for _ in ids]
        actions = agent.act_batch(obs, ids, sizes and masks)
        expected = [
            judge.act(alive.setdefault(name, dict(judge.start)), *seen)
            for name, *seen in zip(ids, obs, masks, strict=True)
        ]
        joined = np.column_stack(actions if len(parts) > 1 else [actions])
        np.testing.assert_allclose(joined, expected, rtol=1e-4, atol=1e-4)
        if rng.random() < 0.2:
            agent.reset(ids[:1])
            del alive[ids[0]]


def test_the_one_file_that_needs_a_contract_names_the_setting():
    with pytest.raises(MismatchError, match=r"--set '?inputs\..*\.window"):
        pr.Agent(corpus.case("wild", "tf-attention")["path"], action_space=Discrete(2), backend="numpy")


@pytest.mark.parametrize("case", WORKING)
def test_without_a_space_a_file_is_read_rightly_or_refused(case):
    try:
        derived = infer(as_policy(case["path"], "numpy")).action_space
    except MismatchError:
        return
    outlines = [
        [branches(leaf) or leaf.shape for leaf in spaces]
        for spaces in (leaves(derived).values(), [space_from_text(part["space"]) for part in case["action"]])
    ]
    assert outlines[0] == outlines[1]
