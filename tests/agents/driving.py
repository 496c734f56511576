"""Small models, and agents that are told how to drive them, so that a test shows what a setting does."""

import warnings

import numpy as np
import pytest
from gymnasium.spaces import Box

from policyrunner import Agent, PolicyRunnerWarning
from tests.support.models import BACKENDS, model, normal

every_backend = pytest.mark.parametrize("backend", BACKENDS)


def free(*shape, dtype=np.float32):
    return Box(-np.inf, np.inf, shape, dtype)


def echo(size, op="Identity"):
    """A model whose output is its observation, which lets a test choose the network's answer."""
    return model(f"(float[N, {size}] x) => (float[N, {size}] y) {{ y = {op}(x) }}")


def agent(network, observation_space, action_space, *settings, backend="numpy", **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PolicyRunnerWarning)
        spaces = {"observation_space": observation_space, "action_space": action_space}
        return Agent(network, **spaces, contract=list(settings), backend=backend, **options)


def reading(size, action_space, decode, *settings, **options):
    """An agent that decodes its own observation."""
    told = ["inputs.x.role=observation", "action.output=y", f"action.decode={decode}", *settings]
    return agent(echo(size), free(size), action_space, *told, **options)


def seeing(observation_space, shape, *settings, dtype="float", **options):
    """An agent whose action is what its model is fed."""
    size = int(np.prod(shape))
    signature = f"({dtype}[N, {', '.join(map(str, shape))}] x) => (float[N, {size}] y)"
    network = model(f"{signature} {{ flat = Flatten(x) y = Cast<to=1>(flat) }}")
    told = ["inputs.x.role=observation", "action.output=y", "action.decode=as_is", *settings]
    return agent(network, observation_space, free(size), *told, **options)


ADDER = model("""(float[N, 1] x, float[1, N, 1] h) => (float[N, 1] y, float[1, N, 1] next) {
    next = Add(h, x)
    y = Flatten<axis=2>(next)
}""")
ADDER_SETTINGS = {
    "inputs": {"x": {"role": "observation"}, "h": {"role": "memory", "output": "next"}},
    "action": {"output": "y", "decode": "as_is"},
}


def adder(**options):
    """An agent whose action is the sum of its observations so far. Its state has the batch on axis 1."""
    return agent(ADDER, free(1), free(1), ADDER_SETTINGS, **options)


# As a motion tracker does, it looks a reference pose up by a time that the action does not need.
TRACKER = model(
    """(float[1, 2] obs, float[1, 1] time_step)
    => (float[1, 2] actions, float[1, 3] pose, float[1, 1] status) {
    actions = MatMul(obs, w)
    frame = Cast<to=7>(time_step)
    flat = Squeeze(frame, last)
    pose = Gather(poses, flat)
    status = ReduceMax(obs, last)
}""",
    w=normal(2, 2),
    poses=normal(5, 3),
    last=np.int64([1]),
)
TRACKER_SETTINGS = [f"--set={side}_space=Box(-inf, inf, (2,))" for side in ("observation", "action")]


def floats(*rows):
    return np.array(rows, np.float32)
