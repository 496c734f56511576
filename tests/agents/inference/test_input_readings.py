"""Inputs with several readings. Each option that a message offers is taken from its text, and followed."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import policyrunner as pr
from tests.agents.driving import free
from tests.agents.inference.following import choices_in, offered, wrapped_as
from tests.agents.inference.support import drive, f32, head, refusal, settings_in
from tests.agents.inference.test_observations import camera, joining
from tests.support.models import judge, model, normal

BYTES = np.uint8([0, 51, 102, 255])
NUMBERS = {"half": f32(0.5), "two": f32(2), "one": f32(1), "full": f32(255), "mid": f32(128)}
NUMBERS |= {"mean": f32(0.485, 0.456, 0.406, 0.5), "std": f32(0.229, 0.224, 0.225, 0.25)}


def seen_through(front, shape=(4,)):
    """Its action is what its layer sees."""
    signature = f"(float[N, {', '.join(map(str, shape))}] x) => (float[N, M] y)"
    eye = np.eye(np.prod(shape), dtype=np.float32)
    return model(f"{signature} {{ g = Flatten(x) {front} y = MatMul(f, eye) }}", eye=eye, **NUMBERS)


def each_reading(*arguments, observation, steps=None, **options):
    """The action as it is assumed, then under each reading that the one warning offers."""
    (told,) = (agent := drive(*arguments, **options)).told
    agents = [agent, *(drive(*arguments, *chosen, **options) for chosen in offered(told))]
    if steps:
        return [[each.act(observation).tolist() for _ in range(steps)] for each in agents]
    return [each.act(observation).tolist() for each in agents]


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@pytest.mark.parametrize(
    ("front", "by_hand"),
    [
        ("c = Sub(g, half) f = Div(c, half)", lambda x: 2 * x - 1),
        ("c = Mul(g, two) f = Sub(c, one)", lambda x: 2 * x - 1),
        ("f = Sub(g, half)", lambda x: x - 0.5),
        ("c = Sub(g, mean) f = Div(c, std)", lambda x: (x - NUMBERS["mean"]) / NUMBERS["std"]),
    ],
)
def test_bytes_are_divided_for_first_steps_that_suit_fractions(front, by_hand, shape):
    arguments = seen_through(front, shape), Box(0, 255, shape, np.uint8), free(4)
    seen = each_reading(*arguments, observation=BYTES.reshape(shape))
    np.testing.assert_allclose(seen, [by_hand(BYTES / 255), by_hand(BYTES * 1.0)], atol=1e-4, rtol=1e-5)


def test_a_vector_of_bytes_is_assumed_to_be_fed_as_it_is():
    arguments = head(4), Box(0, 255, (4,), np.uint8), free(4)
    np.testing.assert_allclose(each_reading(*arguments, observation=BYTES), [BYTES, BYTES, BYTES / 255], 1e-6)
    assert not drive(*arguments, "inputs.x.scale=1").told
    report = pr.check(arguments[0], arguments[1:], backend="numpy")
    assert "assumed: the env's numbers end at 255" in str(report)
    assert "inputs.x.scale" not in report.contract.settings()  # which the fingerprint covers


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@pytest.mark.parametrize(
    ("front", "wanted"),
    [
        ("f = Div(g, full)", BYTES / 255),
        ("c = Sub(g, mid) f = Div(c, mid)", BYTES / 128 - 1),
        ("f = Sub(g, mid)", BYTES - 128.0),
    ],
)
def test_first_steps_that_suit_bytes_are_quiet(front, wanted, shape):
    agent = drive(seen_through(front, shape), Box(0, 255, shape, np.uint8), free(4))
    np.testing.assert_allclose(agent.act(BYTES.reshape(shape)), wanted, atol=1e-6)
    assert not agent.told


def test_the_other_scale_of_an_image_and_of_fractions_is_offered():
    image = np.full((2, 3, 4), 51, np.uint8)
    seen = each_reading(camera((2, 3, 4)), Box(0, 255, (2, 3, 4), np.uint8), free(24), observation=image)
    np.testing.assert_allclose(seen, [[0.2] * 24, [51] * 24], 1e-6)
    seen = each_reading(seen_through("f = Div(g, full)"), Box(0, 1, (4,)), free(4), observation=np.ones(4))
    np.testing.assert_allclose(seen, [[1] * 4, [1 / 255] * 4], 1e-6)


@pytest.mark.parametrize(
    ("network", "shape", "orders"),
    [
        (head(12), (2, 2, 3), [(0, 1, 2), (2, 0, 1)]),
        (camera((6, 4, 5)), (2, 4, 5, 3), [(0, 3, 1, 2), (3, 0, 1, 2)]),
        (seen_through("f = Identity(g)", (3, 3, 2, 4)), (3, 2, 4, 3), [(0, 3, 1, 2), (3, 0, 1, 2)]),
    ],
)
def test_each_layout_that_fits_is_offered(network, shape, orders):
    array = np.arange(np.prod(shape)).reshape(shape)
    seen = each_reading(network, free(*shape), free(array.size), observation=array)
    assert seen == [array.transpose(order).ravel().tolist() for order in orders]


def test_indices_that_do_not_start_at_zero_may_be_counted_from_it():
    assert each_reading(head(1), Discrete(3, start=5), free(1), observation=6) == [[6], [6], [1]]


def masking(order, rule="b = Cast<to=9>(m) y = Where(b, z, never)"):
    """One input of three scores, a mask and perhaps a bias, in this order."""
    body = f"{', '.join(order)} = Split<axis=1, num_outputs={len(order)}>(x) z = MatMul(s, eye) {rule}"
    weights = {"eye": np.eye(3, dtype=np.float32), "never": f32(-1e9), "one": f32(1)}
    return model(f"(float[N, {3 * len(order)}] x) => (float[N, 3] y) {{ {body} }}", **weights)


BOARD = Dict(observation=free(3), action_mask=Box(0, 1, (3,), np.int8))
POSITION = {"observation": f32(1, 9, 5), "action_mask": np.int8([1, 0, 1]), "extra": f32(9, 0, 0)}


@pytest.mark.parametrize("order", ["sm", "ms"])
@pytest.mark.parametrize(
    "rule",
    [
        "b = Cast<to=9>(m) y = Where(b, z, never)",
        "c = Sub(one, m) p = Mul(c, never) y = Add(z, p)",
        "p = Log(m) y = Add(z, p)",
        "p = Softmax(z) y = Mul(p, m)",
    ],
)
def test_where_the_graph_masks_proves_where_the_mask_is_joined(order, rule):
    agent = drive(masking(order, rule), BOARD, Discrete(3))
    assert (agent.act(POSITION), agent.told) == (2, [])


def test_a_mask_s_place_leaves_the_order_of_the_other_entries_open():
    arguments = masking("esm"), Dict({**BOARD.spaces, "extra": free(3)}), Discrete(3)
    assert each_reading(*arguments, observation=POSITION) == [2, 0]


def test_every_order_of_a_few_joined_entries_is_offered():
    space = Dict(a=free(1), b=free(1), c=free(1))
    seen = each_reading(head(3), space, free(3), observation={"a": f32(1), "b": f32(2), "c": f32(3)})
    assert (seen[0], sorted(seen)) == ([1, 2, 3], sorted(map(list, itertools.permutations([1, 2, 3]))))


def test_an_input_with_room_for_a_mask_asks_for_a_dict():
    assert "takes 3 of those values for the action mask" in refusal(masking("sm"), free(3), Discrete(3))


def test_part_of_a_name_is_only_a_hint():
    space, observation = Dict(goal=free(1), target=free(1)), {"goal": f32(1), "target": f32(2)}
    assert each_reading(joining(final_goal=1), space, free(1), observation=observation) == [[1], [2]]


def test_a_shape_that_outranks_a_name_can_be_confirmed():
    arguments = joining(obs_goal=2, v=3), Dict(goal=free(1), pos=free(2), w=free(3)), free(5)
    agent = drive(*arguments, *settings_in(drive(*arguments).told[0]))
    assert (agent.act({"goal": f32(0), "pos": f32(1, 2), "w": f32(3, 4, 5)})[0], agent.told) == (1, [])


def test_entries_that_are_bound_by_position_can_be_swapped():
    arguments = joining(u=1, v=1), Tuple([free(1), free(1)]), free(2)
    for told in drive(*arguments).told:
        assert drive(*arguments, *settings_in(told)).act((f32(1), f32(2))).tolist() == [2, 1]


def test_the_other_input_that_the_observation_fits_is_offered():
    network = model("(float[N, 2] x, float[N, 2] noise) => (float[N, 2] y) { y = Sub(x, noise) }")
    (chosen,) = offered(drive(network, free(2), free(2)).told[0])
    agent = drive(network, free(2), free(2), *chosen, "inputs.x.role=constant")
    assert agent.act(f32(1, 2)).tolist() == [-1, -2]
    told = refusal(joining(u=1, v=1), free(1), free(2))
    for chosen, other, wanted in zip(offered(told), "vu", ([7, 0], [0, 7]), strict=True):
        agent = drive(joining(u=1, v=1), free(1), free(2), *chosen, f"inputs.{other}.role=constant")
        assert agent.act(f32(7)).tolist() == wanted


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("is_first", [[1, 0], [0, 1], [0, 0]]),
        ("seq_len", [[1, 1], [1, 2], [0, 0]]),
        ("deterministic", [[1, 1], [0, 0]]),
        ("prev_action", [[5, 10], [5, 5]]),
        ("noise", [[5, 5], [5, 5]]),
    ],
)
def test_the_other_readings_of_a_named_signal(name, wanted):
    network = model(f"(float[N, 1] obs, float[N, 1] {name}) => (float[N, 1] y) {{ y = Add(obs, {name}) }}")
    seen = each_reading(network, free(1), free(1), observation=f32(5 * (wanted[0][0] == 5)), steps=2)
    assert np.squeeze(seen).tolist() == wanted


def test_a_mask_that_only_its_name_shows_may_be_inverted():
    text = "(float[N, 3] obs, float[N, 3] mask) => (float[N, 3] y) { y = Mul(obs, mask) }"
    seen = each_reading(model(text), free(3), Discrete(3), observation=f32(1, 3, 2))
    assert seen == [1, 0, 0]  # all are allowed, so the others multiply by 0


@pytest.mark.parametrize("key", ["mask", "allowed"])
def test_an_entry_that_is_assumed_to_be_the_mask_can_be_left_out(key):
    text = "(float[N, 3] x, bool[N, 3] m) => (float[N, 3] y) { y = Where(m, x, never) }"
    network = head(3) if key == "mask" else model(text, never=f32(-1e9))
    space, observation = Dict({"x": free(3), key: Box(0, 1, (3,))}), {"x": f32(0, 9, 1), key: f32(1, 0, 1)}
    assert each_reading(network, space, Discrete(3), observation=observation) == [2, 1]


def test_every_reading_of_an_unexplained_input_works():
    network = model("(float[N, 3] obs, float[N, 3] k) => (float[N, 3] y) { y = Sub(obs, k) }")
    arguments = network, free(3), Discrete(3)
    agents = [drive(*arguments, *chosen) for chosen in offered(refusal(*arguments))]
    seen = [[agent.act(f32(0.5, 0.2, 0)) for _ in range(2)] for agent in agents]
    assert seen == [[0, 0], [0, 1], [0, 0], [0, 0], [0, 0]]
    assert [agent.contract.inputs["k"].invert for agent in agents[2:4]] == [None, True]


def test_the_other_pairings_of_memory_are_offered():
    text = """(float[1, 1] obs, float[1, 2] a_in, float[1, 2] b_in)
        => (float[1, 1] y, float[1, 2] a_out, float[1, 2] b_out) {
        s = Add(a_in, obs) a_out = Add(s, b_in) b_out = Sub(b_in, s) y = MatMul(a_in, w) }"""
    arguments = model(text, w=f32([1], [0])), free(1), free(1)
    agents = [drive(*arguments, *chosen) for chosen in offered(drive(*arguments).told[0])]
    seen = [[agent.act(f32(1)).item() for _ in range(2)] for agent in agents]
    assert seen == [[0, 1], [0, -1]]  # confirmed, then swapped


WINDOW = model("(float[N, T, 1] x) => (float[N, 1] y) { y = ReduceSum<keepdims=0>(x, axes) }", axes=[1])
PAST = model(
    """(float[N, 1] obs, float[N, T, 1] prev_actions) => (float[N, 1] y) {
        s = ReduceSum<keepdims=0>(prev_actions, axes) y = Add(obs, s) }""",
    axes=[1],
)
TABLE = model("(int64[N] x) => (float[N, 1] y) { y = Gather(rows, x) }", rows=f32([1], [2], [3]))
OPEN = model("(float[N, T] x) => (float[N, 1] y) { y = ReduceSum(x, axes) }", axes=[1])
CARRY = model("(float[N, 2] h, float[N, 1] x) => (float[N, 2] k, float[N, 1] y) { k = Add(h, x) y = Neg(x) }")
GRID = np.arange(6).reshape(2, 3)


@pytest.mark.parametrize(
    ("network", "space", "given", "observation", "wanted"),
    [
        (TABLE, Discrete(2), [], 1, [[2]]),
        (TABLE, free(1), [], f32(1.5), [[2]]),
        (OPEN, None, [], np.ones(10), [[10]]),
        (PAST, free(1), [], f32(3), [[3]]),
        (CARRY, free(1), ["inputs.h.output=y"], f32(3), [[-3]]),
        (head(2), MultiDiscrete([2, 3]), ["inputs.x.one_hot=true"], [1, 2], [[1, 2]]),
        (seen_through("f = Identity(g)", (3, 2)), free(2, 3), [], GRID, [GRID.T.ravel(), GRID.ravel()]),
    ],
)
def test_the_settings_in_a_refusal_work(network, space, given, observation, wanted):
    arguments = network, space, free(len(wanted[0])), *given
    seen = [drive(*arguments, *chosen).act(observation) for chosen in offered(refusal(*arguments))]
    np.testing.assert_array_equal(seen, wanted)


def test_a_longer_open_axis_is_offered():
    agent = drive(WINDOW, None, free(1), *settings_in(drive(WINDOW, None, free(1)).told[0]))
    assert agent.act(np.ones((10, 1))).tolist() == [10]


def test_rows_that_affect_each_other_are_not_left_out_of_a_refusal():
    text = "(float[10, 3] x) => (float[1, 3] y) { y = ReduceSum(x, axes) }"
    assert "takes shape (10, 3), but" in refusal(model(text, axes=[0]), free(3), free(3))
    assert drive(model(text, axes=[0]), None, free(3)).act(np.ones((10, 3))).tolist() == [10] * 3


class Frames(gym.Env):
    """Shows the members of a list, one after the other."""

    action_space = Discrete(1)
    spec = gym.envs.registration.EnvSpec("Frames-v0", max_episode_steps=4)

    def __init__(self, space, frames):
        self.observation_space, self.frames = space, frames

    def reset(self, *, seed=None, options=None):
        self.left = iter(self.frames)
        return next(self.left), {}

    def step(self, action):
        return next(self.left), 0.0, False, False, {}


def second_steps(network, space, frames, size):
    """What the model sees at the second step, for each choice of wrappers that its refusal offers."""
    seen = []
    for text in choices_in(refusal(network, space, free(size))):
        env = wrapped_as(text, Frames(space, frames))
        env.reset()
        agent = drive(network, env.observation_space, free(size), *settings_in(text))
        seen.append(agent.act(env.step(0)[0]))
    return seen


@pytest.mark.parametrize(
    ("shape", "taken", "stack"),
    [
        ((2,), (8,), np.concatenate),
        ((3,), (4, 3), np.stack),
        ((3,), (3, 4), lambda frames: np.stack(frames, -1)),
        ((5, 6), (4, 5, 6), np.stack),
        ((5, 6, 1), (4, 5, 6), np.stack),
        ((5, 6, 3), (5, 6, 12), lambda frames: np.concatenate(frames, -1)),
        ((5, 6, 3), (12, 5, 6), lambda frames: np.concatenate(frames, -1).transpose(2, 0, 1)),
        ((3, 5, 6), (12, 5, 6), np.concatenate),
    ],
)
def test_the_offered_stacks_start_with_zeros_or_with_the_first_frame(shape, taken, stack):
    first, second = normal(2, *shape)
    seen = second_steps(seen_through("f = Identity(g)", taken), free(*shape), [first, second], np.prod(taken))
    wanted = [stack([fill, fill, first, second]).ravel() for fill in (0 * first, first)]
    np.testing.assert_array_equal(seen, wanted)


@pytest.mark.parametrize(("shape", "taken"), [((5, 6, 3), (10, 12, 3)), ((27,), (6, 7, 2))])
def test_no_stack_is_offered_that_would_have_the_size_but_not_the_shape(shape, taken):
    assert "--wrapper" not in refusal(
        seen_through("f = Identity(g)", taken), free(*shape), free(np.prod(taken))
    )


@pytest.mark.parametrize(
    ("network", "space", "frame", "wanted"),
    [
        (head(3), free(2), f32(1, 2), [[1, 2, 0.75]]),
        (head(3), MultiBinary(2), np.int8([1, 0]), [[1, 0, 0.75]]),
        (head(4), Dict(a=free(1), b=free(2)), {"a": f32(1), "b": f32(2, 3)}, [[1, 2, 3, 0.75]]),
        (joining(observation=3), Dict(observation=free(2)), {"observation": f32(1, 2)}, [[1, 2, 0.75]]),
        (head(9), free(2), f32(1, 2), [[*fill, 1, 2, 1, 1, 2, 0.75] for fill in ([0, 0, 0], [1, 2, 1])]),
    ],
)
def test_the_offered_time_feature_counts_down(network, space, frame, wanted):
    np.testing.assert_array_equal(second_steps(network, space, [frame, frame], len(wanted[0])), wanted)


def test_an_open_axis_of_a_model_without_memory_may_want_a_window():
    stacking, confirming = choices_in(drive(WINDOW, free(1), free(1)).told[0])
    env = wrapped_as(stacking, Frames(free(1), [f32(1), f32(2)]))
    env.reset()
    agents = (
        drive(WINDOW, env.observation_space, free(1)),
        drive(WINDOW, free(1), free(1), *settings_in(confirming)),
    )
    assert [agents[0].act(env.step(0)[0]), agents[1].act(f32(2))] == [3, 2]
    assert not any(agent.told for agent in agents)


def test_a_packed_file_gets_the_mask_that_its_summary_offers():
    spaces = free(3), Discrete(3)
    (chosen,) = settings_in(str(pr.pack(head(3), spaces)).removesuffix("."))
    feeds = {"obs": f32([0, 9, 1]), "mask": np.array([[True, False, True]])}
    assert judge(pr.pack(head(3), spaces, contract=chosen).model, feeds)["action"].tolist() == [2]
