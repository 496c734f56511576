"""Lanes of PettingZoo's turn-based (AEC) envs, for a `Team`: a row is a dict of the one agent to move."""

import copy
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from policyrunner.envs import masks
from policyrunner.envs.batches import Batch, Flags, own_copy
from policyrunner.envs.errors import EnvError, env_code
from policyrunner.envs.lanes.base import Outcome, in_lane
from policyrunner.envs.lanes.single import LaneEnvs, SeparateLanes


def takes_turns(env: Any) -> bool:
    """Whether this is a turn-based env, without importing PettingZoo."""
    return hasattr(type(env), "agent_iter")


class Turn(NamedTuple):
    """What `last` tells an agent. The reward is all that it has earned since its previous turn."""

    obs: Any
    reward: float
    terminated: bool
    truncated: bool
    info: Any


class Game:
    """One episode of a turn-based env, from move to move. It takes the dead steps in between.

    Attributes:
        turns: What agents were told since the last move: those that left, and then the next to move.
        to_move: The agent to move and its observation; empty once the game is over.
        masks: Likewise, its mask.
        agents: Those that are still in the game.
    """

    def __init__(self, env: Any, seed: int, **arguments: Any) -> None:
        self._env = env
        with env_code("the env's reset"):
            env.reset(seed=seed, **arguments)
        self._settle()

    def move(self, action: Any) -> None:
        """Take the turn of the agent to move."""
        with env_code("the env's step"):
            self._env.step(action)
        self._settle()

    def untold(self) -> dict[Any, float]:
        """What each waiting agent has earned since its last turn, and will be told at its next."""
        with env_code("reading the rewards"):
            held = getattr(self._env, "_cumulative_rewards", {})
            found = {name: held.get(name, 0) for name in self.agents if name not in self.to_move}
        return {name: _number(name, reward) for name, reward in found.items()}

    def _settle(self) -> None:
        """Take the steps of agents that have ended, until one is to move or the game is over."""
        self.turns: dict[Any, Turn] = {}
        self.to_move: dict[Any, Any] = {}
        self.masks: dict[Any, Flags | None] = {}
        self.agents: list[Any] = []
        while self._goes_on():
            with env_code("reading the agent's turn"):
                name, agents = self._env.agent_selection, list(self._env.agents)
                obs, reward, terminated, truncated, info = self._env.last()
                obs, endings = own_copy(obs), (bool(terminated), bool(truncated))
            if name in self.turns and any(endings):
                raise EnvError(
                    f"{name!r} has ended, yet it keeps the turn; for such an agent, the env's step must "
                    "call self._was_dead_step(action)"
                )
            earlier = self.turns[name].reward if name in self.turns else 0.0  # of a life that has just ended
            self.turns[name] = Turn(obs, earlier + _number(name, reward), *endings, copy.copy(info))
            if not any(endings):
                self.to_move, self.masks, self.agents = {name: obs}, {name: masks.find(obs, info)}, agents
                return
            with env_code(f"the env's step(None) for {name!r}, which has ended,"):
                self._env.step(None)

    def _goes_on(self) -> bool:
        """Whether an agent has a turn to come. Hand-written envs often leave ended ones on their list."""
        env = self._env
        with env_code("reading the agent's turn"):
            if env.agents and env.agent_selection in self.turns:
                return not all(env.terminations[name] or env.truncations[name] for name in env.agents)
            return bool(env.agents)


def _number(name: Any, reward: Any) -> float:
    with env_code(f"reading the reward of {name!r}"):
        number = float(reward if isinstance(reward, int | float) else np.asarray(reward).item())
    if not math.isfinite(number):
        raise EnvError(f"the reward of {name!r} is {number}; correct the env")
    return number


class _Ledger:
    """Each agent's return, summed as a loop over `agent_iter` sums it, and what it has yet to be told."""

    def __init__(self, names: Collection[Any]) -> None:
        self._told = dict.fromkeys(names, 0.0)
        self._untold: dict[Any, float] = {}
        self._fresh: dict[Any, float] = {}

    def enter(self, game: Game) -> None:
        """Take in what the last move, or the reset, paid."""
        for name, turn in game.turns.items():
            self._told[name] = self._told.get(name, 0.0) + turn.reward
            self._fresh[name] = self._fresh.get(name, 0.0) + (turn.reward - self._untold.pop(name, 0.0))
        for name, reward in game.untold().items():
            self._fresh[name] = self._fresh.get(name, 0.0) + (reward - self._untold.get(name, 0.0))
            self._untold[name] = reward

    def collect(self) -> float:
        """What all agents have been paid since this was last asked."""
        fresh, self._fresh = self._fresh, {}
        return sum(sorted(fresh.values()), 0.0)  # an env's own order may differ between processes

    @property
    def returns(self) -> dict[str, float]:
        names = self._told | self._untold
        return {str(name): self._told.get(name, 0.0) + self._untold.get(name, 0.0) for name in names}


class TurnLanes(SeparateLanes):
    """A step is one move, and its reward is what that paid to all agents together."""

    def __init__(self, envs: LaneEnvs) -> None:
        super().__init__(envs, np.empty(len(envs.by_lane), object))
        self._masks = self.masks = np.empty(self.width, object)
        self._games: dict[int, Game] = {}
        self._ledgers: dict[int, _Ledger] = {}

    def step(self, actions: Batch) -> Outcome:
        rewards, terminated, truncated = zip(*map(self._step, self.active.tolist(), actions), strict=True)
        return Outcome(np.array(rewards), np.array(terminated), np.array(truncated))

    def stop(self, lanes: list[int]) -> None:
        for lane in lanes:
            del self._games[lane]
        super().stop(lanes)

    def last_obs(self, lane: int) -> Any:
        return {name: own_copy(turn.obs) for name, turn in self._games[lane].turns.items()}

    def info(self, lane: int) -> dict[Any, Any]:
        return {name: turn.info for name, turn in self._games[lane].turns.items()}

    def agent_returns(self, lane: int) -> dict[str, float]:
        return self._ledgers[lane].returns

    def waiting(self, lane: Any) -> Collection[Any]:
        return self._games[lane].agents

    def _begin(self, lane: int, env: Any, seed: int) -> None:
        self._games[lane], self._ledgers[lane] = Game(env, seed), _Ledger(env.possible_agents)
        self._look(lane)

    def _step(self, lane: int, actions: dict[Any, Any]) -> tuple[float, bool, bool]:
        game = self._games[lane]
        with in_lane(lane):
            for action in actions.values():  # none, if the game was over at its reset
                game.move(action)
                self._look(lane)
        over, cut = not game.to_move, any(turn.truncated for turn in game.turns.values())
        return self._ledgers[lane].collect(), over and not cut, over and cut

    def _look(self, lane: int) -> None:
        game = self._games[lane]
        self._ledgers[lane].enter(game)
        self.obs[lane], self._masks[lane] = game.to_move, game.masks
