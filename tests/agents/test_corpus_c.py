"""Real policies as C, and on aarch64, give the very bytes of `Agent(backend="native")` on this CPU.

A few run by default, each on one target. `HYPOTHESIS_PROFILE=thorough` runs all of them on every target.
"""

import json

import numpy as np
import pytest
from gymnasium.spaces import Tuple
from hypothesis import settings

import policyrunner as pr
from policyrunner.agents.spaces import leaves, space_from_text
from tests.agents.test_corpus_crowds import CONTRACTS, observe, sizes_of, some_mask
from tests.agents.test_corpus_trained import arguments, golden, observation
from tests.support import c, corpus

pytestmark = [
    pytest.mark.filterwarnings("ignore::policyrunner.tensors.errors.PolicyRunnerWarning"),
    pytest.mark.skipif(not c.native_is_exact(), reason="it needs llvmlite and a CPU with FMA"),
]

THOROUGH = settings().max_examples > 100
NATIVE_ON_ARM = "native-aarch64"
TURNS = {
    "lstm_pendulum_novel": "wasm",
    "maskable_taxi": "clang",
    "ppo_minigrid_cnn": "aarch64",
    "trpo_hopper_f64_baked": "arm32",
    "ppo_halfcheetah": NATIVE_ON_ARM,
    "hybrid-lstm-v3": "gcc-O0",
}


def chosen(case):
    return THOROUGH or case["name"] in TURNS


def check(name, options, steps, folder):
    """`steps` are pairs of an observation and a mask, from one episode."""
    from tests.support import aarch64

    def episode():
        agent = pr.Agent(**options, backend="native")
        actions = [agent.act(*step) for step in steps]
        parts = zip(*actions, strict=True) if isinstance(agent.action_space, Tuple) else [actions]
        return agent, [np.array(part).tobytes() for part in parts]

    agent, evaluated = episode()
    if agent.backend != "native":
        assert not any(node.op_type == "Conv" for node in agent.policy.source.proto.graph.node)
        with pytest.raises(pr.PolicyRunnerError, match="C cannot express"):
            pr.pack(**options, output=folder / "policy.c")
        pytest.skip("native does not run it whole")
    packed = pr.pack(**options, output=folder / "policy.c")
    columns = [[obs[key] if key else obs for obs, _ in steps] for key in leaves(agent.observation_space)]
    columns += [[mask for _, mask in steps]] * (steps[0][1] is not None)
    obs = dict(zip(c.structure(packed.path, "obs").names, columns, strict=True))
    for target in [*c.TOOLCHAINS, NATIVE_ON_ARM] if THOROUGH else [TURNS[name]]:
        if target == NATIVE_ON_ARM:
            with aarch64.emulated(folder):
                assert episode()[1] == evaluated, target
            continue
        played = c.play(packed.path, target, obs)
        assert (played.self_test, set(played.statuses)) == (0, {c.OK}), target
        given = [played.actions[member].tobytes() for member in played.actions.dtype.names]
        assert given == evaluated, target


@pytest.mark.parametrize("case", corpus.cases("trained", chosen))
def test_trained_policies_on_their_golden_observations(case, tmp_path):
    feeds, actions = golden(case)
    options = {**arguments(case["name"]), "contract": "mask.use=true" if "mask" in feeds else None}
    check(case["name"], options, [observation(feeds, row) for row in range(len(actions))], tmp_path)


@pytest.mark.parametrize("case", corpus.cases("wild", lambda case: "action" in case and chosen(case)))
def test_published_policies_on_random_observations(case, tmp_path):
    parts, rng = [space_from_text(part["space"]) for part in case["action"]], np.random.default_rng(0)
    space = Tuple(parts) if len(parts) > 1 else parts[0]
    options = {"policy": case["path"], "action_space": space, "contract": CONTRACTS.get(case["name"])}
    masked = any(spec["name"] == "action_masks" for spec in case["inputs"])
    sizes = [n for part in parts for n in sizes_of(part)] if masked else None
    observed = pr.Agent(**options, backend="numpy").observation_space
    check(
        case["name"],
        options,
        [(observe(observed, rng), sizes and some_mask(sizes, rng)) for _ in range(16)],
        tmp_path,
    )


def checkpoints():
    """Trainers' own files, each with its golden observations and what it must be told."""
    if not (THOROUGH and corpus.ROOT.is_dir()):
        return [pytest.param(None, None, None, marks=pytest.mark.skip(reason="not thorough, or no corpus"))]
    zoo, torch = (corpus.ROOT / "checkpoints" / name for name in ("zoo", "torch"))
    runs, dicts = (json.loads((folder / "index.json").read_text("utf-8")) for folder in (zoo, torch))
    motion = corpus.ROOT / "robots" / "leggedgym-g1" / "motion.pt"
    spaces = ["observation_space=Box(-inf, inf, (47,))", "action_space=Box(-inf, inf, (12,))"]
    found = [(zoo / run["folder"], zoo / run["golden"], {}) for run in runs]
    found.append((motion, motion.with_suffix(".golden.npz"), {"contract": spaces}))
    for entry in dicts:
        told = [f"network.activation={entry['activation']}", f"action.decode={entry['decode']}"]
        path = torch / entry["file"]
        found.append((path, path.with_suffix(".golden.npz"), {"env": entry["env"], "contract": told}))
    return [pytest.param(*case, id="/".join(case[0].parts[-2:])) for case in found]


@pytest.mark.parametrize(("path", "recorded", "options"), checkpoints())
def test_checkpoints_on_their_golden_observations(path, recorded, options, tmp_path):
    feeds = {name.replace("/", "."): array for name, array in np.load(recorded).items() if "obs" in name}
    check(path.name, {"policy": path, **options}, [observation(feeds, row) for row in range(64)], tmp_path)
