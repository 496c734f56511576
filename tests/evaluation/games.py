"""Games of simultaneous moves whose outcomes are known, with PettingZoo's interface but no need of it."""

import numpy as np
from gymnasium.spaces import Box, Discrete

from tests.support.models import CLIPPED, model

HANDS = ("rock", "paper", "scissors")
SEEN = Box(0, 1, (1,))


class Hands:
    """One round of rock, paper, scissors, between the first halves and the second halves of the agents."""

    metadata, render_mode = {}, None
    choices = Discrete(3)

    def __init__(self, agents=("left", "right")):
        self.possible_agents = list(agents)

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return self.choices

    def reset(self, seed=None, options=None):
        self.agents, self.rng = self.possible_agents[:], np.random.default_rng(seed)
        return self.each(np.ones(1, np.float32)), self.each({})

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def outcome(self, first, second):
        return (first - second + 1) % 3 - 1

    def step(self, actions):
        half = len(self.agents) // 2
        won = float(self.outcome(actions[self.agents[0]], actions[self.agents[half]]))
        rewards = {name: won if place < half else -won for place, name in enumerate(self.agents)}
        self.agents = []
        return self.each(np.ones(1, np.float32)), rewards, self.each(True), self.each(False), self.each({})

    def close(self):
        pass


class Duel(Hands):
    """Each names its strength, and wins with the chance that Bradley and Terry give it."""

    choices = Box(-9, 9, (1,))

    def outcome(self, first, second):
        return np.sign(first[0] - second[0] + self.rng.logistic())


def hand(name):
    """The policy that always shows one hand."""
    text = "(float[N, 1] obs) => (float[N, 3] logits) { logits = MatMul(obs, w) }"
    return model(text, w=np.eye(3, dtype=np.float32)[[HANDS.index(name)]])


def fighter(strength):
    text = "(float[N, 1] obs) => (float[N, 1] action) { action = MatMul(obs, w) }"
    return model(text, metadata=CLIPPED, w=np.float32([[strength]]))
