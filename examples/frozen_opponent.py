"""Learn to beat a frozen opponent at PettingZoo's rock, paper, scissors. Needs the `pettingzoo` extra."""

import numpy as np
import onnx.parser

from policyrunner.envs.wrappers import SingleAgentEnv

# Any exported policy would do. This one sees your last move, one-hot, and plays what beats it.
opponent = onnx.parser.parse_model("""
    <ir_version: 9, opset_import: ["": 18]>
    opponent (float[N, 4] last_move) => (float[N, 3] logits)
    <float[4, 3] answers = {0, 1, 0,  0, 0, 1,  1, 0, 0,  1, 0, 0}>
    { logits = MatMul(last_move, answers) }
""")

env = SingleAgentEnv("pettingzoo:classic/rps-v2", agent="player_0", policies={"player_1": opponent})

# From here on it is a plain gymnasium env. The learner is a table of mean rewards, by its own last move.
values, visits = np.ones((4, 3)), np.zeros((4, 3))
for episode in range(5):
    env.reset(seed=episode)
    last, score, done = 3, 0.0, False
    while not done:
        move = values[last].argmax()
        _, reward, terminated, truncated, _ = env.step(move)
        visits[last, move] += 1
        values[last, move] += (reward - values[last, move]) / visits[last, move]
        last, score, done = move, score + reward, terminated or truncated
    print(f"episode {episode}: {score:+.0f} in 15 rounds")
env.close()
