"""Train the pup to trot, with evolution strategies: `python examples/robot/train.py [FILE]`.

It needs the extra `robots`, and takes a minute or two. `Glue` is what a trainer does around its network,
and what pup.toml declares. Another processor rounds differently, and finds other weights about as good.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import policyrunner as pr

HERE = Path(__file__).parent
ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the place in the MJCF of each of the network's joints: hips, then knees
POSE = np.repeat([0.6, -1.2], 4)
FRAMES, INPUTS, HIDDEN, ACTIONS = 3, 105, 16, 8
PAIRS, SIGMA, GENERATIONS = 12, 0.05, 100


class Glue:
    """Sensors to the network's input, and its output to joint targets, for one episode."""

    def __init__(self):
        self.steps, self.action, self.frames = 0, np.zeros(ACTIONS), []

    def observe(self, sensors):
        w, x, y, z = sensors["orientation"]
        angle = 2 * np.pi * self.steps * 0.02 / 0.4
        terms = [
            0.25 * sensors["angular_velocity"],
            [2 * (w * y - x * z), -2 * (w * x + y * z), 2 * (x * x + y * y) - 1],
            sensors["command"],
            sensors["joint_positions"][ORDER] - POSE,
            0.05 * sensors["joint_velocities"][ORDER],
            self.action,
            [np.sin(angle), np.cos(angle)],
        ]
        self.frames = [*self.frames[1:], terms] if self.frames else [terms] * FRAMES
        return np.concatenate([frame for history in zip(*self.frames, strict=True) for frame in history])

    def targets(self, action):
        self.steps, self.action, targets = self.steps + 1, action, np.empty(ACTIONS)
        targets[ORDER] = POSE + 0.25 * action
        return targets


def layers(parameters):
    first, second = np.split(parameters, [INPUTS * HIDDEN])
    return first.reshape(INPUTS, HIDDEN), second.reshape(HIDDEN, ACTIONS)


def play(env, parameters, seed):
    """The env's own reward is nearly flat for a robot that stands, so errors count directly too."""
    (first, second), glue, (sensors, _) = layers(parameters), Glue(), env.reset(seed=seed)
    score, is_over = 0.0, False
    while not is_over:
        action = np.tanh(glue.observe(sensors) @ first) @ second
        sensors, reward, fell, ended, info = env.step(glue.targets(action))
        score, is_over = score + reward, fell or ended
    return score - 2 * info["tracking_error"]


def train():
    env, rng = (
        pr.make_robot(HERE / "pup.xml", settings=HERE / "pup.toml", duration=2.4),
        np.random.default_rng(0),
    )
    parameters = np.concatenate([rng.normal(0, 0.05, INPUTS * HIDDEN), rng.normal(0, 0.3, HIDDEN * ACTIONS)])
    for generation in range(GENERATIONS):
        noise = rng.standard_normal((PAIRS, len(parameters)))
        scores = np.array(
            [[play(env, parameters + s * each, generation) for s in (SIGMA, -SIGMA)] for each in noise]
        )
        step = 0.03 * (1 - 0.8 * generation / GENERATIONS)
        parameters += step * (scores[:, 0] - scores[:, 1]) @ noise / (PAIRS * scores.std())
        if generation % 20 == 0:
            print(f"generation {generation}: {scores.mean():.2f}", flush=True)
    return parameters


def export(parameters, path):
    weights = [
        numpy_helper.from_array(w.astype(np.float32), f"w{i}") for i, w in enumerate(layers(parameters))
    ]
    nodes = [
        helper.make_node("MatMul", ["obs", "w0"], ["sums"]),
        helper.make_node("Tanh", ["sums"], ["hidden"]),
        helper.make_node("MatMul", ["hidden", "w1"], ["actions"]),
    ]
    obs = helper.make_tensor_value_info("obs", TensorProto.FLOAT, [1, INPUTS])
    actions = helper.make_tensor_value_info("actions", TensorProto.FLOAT, [1, ACTIONS])
    graph = helper.make_graph(nodes, "pup", [obs], [actions], weights)
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path)


if __name__ == "__main__":
    export(train(), sys.argv[1] if len(sys.argv) > 1 else HERE / "pup.onnx")
