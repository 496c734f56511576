import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import given
from hypothesis import strategies as st

from policyrunner.agents.errors import DecisionError, MismatchError
from tests.agents.driving import agent, echo, every_backend, floats, free, reading
from tests.support.models import model

DRAWS = 20_000


@every_backend
def test_rescaling_in_every_kind_of_call(backend):
    driver = reading(1, Box(300, 500, (1,)), "rescale", backend=backend)
    obs, expected = floats([-1], [0], [1]), [[300], [400], [500]]
    assert [driver.act(row).tolist() for row in obs] == expected
    assert driver.act_batch(obs).tolist() == driver.predict(obs)[0].tolist() == expected


def test_other_ways_onto_the_bounds():
    space = Box(floats(0, -10), floats(4, 10))
    assert reading(2, space, "rescale", "action.range=0,1").act(floats(0.25, 2)).tolist() == [1, 10]
    assert reading(2, space, "tanh").act(floats(0, 0.5)) == pytest.approx([2, 10 * np.tanh(0.5)])
    assert reading(2, Box(0, 5, (2,), np.int32), "clip").act(floats(2.7, 9)).tolist() == [3, 5]


@every_backend
def test_clipping_says_which_dimensions(backend):
    driver = reading(3, Box(floats(-1, 0, -np.inf), floats(1, 2, np.inf)), "clip", backend=backend)
    assert driver.clipped.shape == (0, 3)
    assert driver.act_batch(floats([-5, 2, 99], [0.5, 3, -99])).tolist() == [[-1, 2, 99], [0.5, 2, -99]]
    assert driver.clipped.tolist() == [[True, False, False], [False, True, False]]
    driver.act(floats(0, -1, 0))
    assert driver.clipped.tolist() == [[False, True, False]]
    assert reading(1, free(1), "clip").clipped is None


@given(
    st.floats(-1e3, 1e3),
    st.floats(0.01, 1e3),
    st.sampled_from([np.float16, np.float32, np.float64]),
    st.sampled_from(["clip", "rescale", "tanh"]),
)
def test_actions_are_members_of_the_space(low, width, dtype, decode):
    space = Box(np.array([low, -width], dtype), np.array([low + width, width], dtype), dtype=dtype)
    actions = reading(2, space, decode).act_batch(floats([-1, 1], [1, -1], [1e30, -1e30], [0.3, 50]))
    assert actions.dtype == dtype
    assert all(action in space for action in actions)


@every_backend
def test_an_argmax_per_branch_from_the_start_of_the_space(backend):
    uneven = reading(5, MultiDiscrete([2, 3], start=[10, -1]), "argmax", backend=backend)
    assert uneven.act(floats(-9, -8, 0, 1, 7)).tolist() == [11, 1]
    even = reading(4, MultiDiscrete([2, 2]), "argmax", backend=backend)
    assert even.act_batch(floats([0, 1, 9, 2], [3, 3, 0, 1])).tolist() == [[1, 0], [0, 1]]


def test_a_discrete_action_is_a_numpy_integer():
    action = reading(3, Discrete(3, start=5), "argmax").act(floats(0, 2, 1))
    assert (type(action), action) == (np.int64, 6)


def test_quantiles_are_averaged_first():
    network = model("(float[N, 3, 2] x) => (float[N, 3, 2] y) { y = Identity(x) }")
    driver = agent(network, free(3, 2), Discrete(2), "action.decode=argmax", "action.quantile_axis=1")
    assert driver.act(floats([1, 0], [1, 0], [1, 9])) == 1


@pytest.mark.parametrize(("scores", "expected"), [("logits", [0, 1, 1]), ("probabilities", [0, 0, 1])])
def test_thresholds(scores, expected):
    action = reading(3, MultiBinary(3), "threshold", f"action.scores={scores}").act(floats(0, 0.2, 0.7))
    assert (action.dtype, action.tolist()) == (np.int8, expected)


@every_backend
def test_a_hybrid_action_from_slices_of_one_output(backend):
    space = Dict(move=Box(-1, 1, (2,)), tool=Tuple([Discrete(3)]))
    parts = {
        "move": {"output": "y", "offset": 3, "decode": "clip"},
        "tool.0": {"output": "y", "offset": 0, "decode": "argmax"},
    }
    driver = agent(echo(5), free(5), space, {"action": parts}, backend=backend)
    action = driver.act(floats(0, 0, 1, 0.5, 7))
    assert (action["move"].tolist(), action["tool"]) == ([0.5, 1], (2,))
    assert action in space
    assert driver.clipped.tolist() == [[False, True, False]]
    assert driver.act_batch(floats([0, 0, 1, 0, 0], [1, 0, 0, 0, 0]))["tool"][0].tolist() == [2, 0]


@pytest.mark.parametrize("index", [3, -1, 0.5])
def test_what_is_no_index_is_no_action(index):
    driver = reading(1, Discrete(3), "as_is")
    assert driver.act(floats(2)) == 2
    with pytest.raises(DecisionError, match=r"no index of Discrete\(3\)"):
        driver.act(floats(index))


def test_joints_are_permuted_by_name_on_both_sides():
    network = model(
        "(float[N, 4] x) => (float[N, 3] y) { y = MatMul(x, w) }", w=np.diag(floats(0, 1, 10, 100))[:, 1:]
    )
    told = ["joints.model=hip,knee,toe", "inputs.x.joints_at=1", "action.joints_at=0", "action.decode=as_is"]
    driver = agent(network, free(4), free(3), *told, "joints.env=toe,hip,knee")
    assert driver.act(floats(0, 3, 1, 2)).tolist() == [300, 1, 20]
    for names in ("toe,hip,ankle", "toe,hip,knee,knee"):
        with pytest.raises(MismatchError, match=names.split(",")[-1]):
            agent(network, free(4), free(3), *told, f"joints.env={names}")


@pytest.mark.parametrize("scores", ["logits", "probabilities"])
def test_choices_are_sampled_by_their_probabilities(scores):
    chances = floats(0.1, 0.6, 0.3, 0.25, 0.75)
    driver = reading(5, MultiDiscrete([3, 2]), "argmax", f"action.scores={scores}", deterministic=False)
    actions = driver.act_batch(np.tile(np.log(chances) + 3 if scores == "logits" else chances, (DRAWS, 1)))
    shares = np.concatenate([np.bincount(branch) for branch in actions.T]) / DRAWS
    assert shares == pytest.approx(chances, abs=0.015)


def test_switches_are_sampled_by_their_probabilities():
    driver = reading(2, MultiBinary(2), "threshold", "action.scores=logits", deterministic=False)
    assert driver.act_batch(np.tile(np.log([0.25, 9]), (DRAWS, 1))).mean(0) == pytest.approx(
        [0.2, 0.9], abs=0.015
    )


def test_means_then_log_stds():
    obs, told = floats(1, -2, np.log(0.5), np.log(3)), (4, free(2), "as_is", "action.log_std=y")
    assert reading(*told).act(obs).tolist() == [1, -2]
    actions = reading(*told, deterministic=False).act_batch(np.tile(obs, (DRAWS, 1)))
    assert [*actions.mean(0), *actions.std(0)] == pytest.approx([1, -2, 0.5, 3], abs=0.06)


@pytest.mark.parametrize(
    "text",
    [
        "(float[N, 1] x) => (float[N, 1] y) { e = RandomNormalLike<scale=2.0>(x) y = Add(x, e) }",
        "(float[N, 1] x, float[N, 1] epsilon) => (float[N, 1] y) { y = Sum(x, epsilon, epsilon) }",
    ],
)
def test_the_model_s_own_noise_is_neutral_or_drawn(text):
    told = (model(text), free(1), free(1), *(["inputs.epsilon.role=noise"] if "epsilon" in text else []))
    assert agent(*told).act(floats(5)).tolist() == [5]
    actions = agent(*told, deterministic=False).act_batch(np.full((DRAWS, 1), 5.0))
    assert (actions.mean(), actions.std()) == pytest.approx((5, 2), abs=0.06)


@pytest.mark.parametrize(
    ("space", "settings"), [(free(2), ["as_is"]), (Discrete(2), ["argmax", "action.scores=values"])]
)
def test_what_cannot_be_sampled_says_so(space, settings):
    with pytest.raises(MismatchError, match="sampl"):
        reading(2, space, *settings, deterministic=False)


@pytest.mark.parametrize(
    ("space", "settings", "message"),
    [
        (free(2), ["rescale"], "bounds"),
        (free(2), ["argmax"], "decode"),
        (Discrete(2), ["argmax", "action.offset=1"], "offset"),
        (Discrete(2), ["argmax", "action.quantile_axis=4"], "quantile_axis"),
        (Box(0, 1, (2,)), ["rescale", "action.range=1,0"], "lower end first"),
    ],
)
def test_settings_that_cannot_work(space, settings, message):
    with pytest.raises(MismatchError, match=message):
        reading(2, space, *settings)
