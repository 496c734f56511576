"""A PettingZoo env, as one of its agents meets it."""

import copy
import json
import shlex
from collections.abc import Collection
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from policyrunner.envs import masks
from policyrunner.envs.errors import EnvError
from policyrunner.envs.lanes.parallel import views
from policyrunner.envs.lanes.turns import Game, Turn, takes_turns
from policyrunner.envs.players import may_keep_state, team_for
from policyrunner.envs.source import EnvLike, EnvSource
from policyrunner.envs.team import Team
from policyrunner.envs.wrappers.rule import Info
from policyrunner.tensors.errors import did_you_mean


class SingleAgentEnv(gym.Env[Any, Any]):
    """A gymnasium env from a PettingZoo env, in which frozen policies play all agents but one.

    The episode lasts from that agent's arrival to its leaving. In a turn-based env, a step is the agent's
    move and all that follow before its next.

    >>> env = SingleAgentEnv("pettingzoo:classic/rps-v2", "player_0", "opponent.onnx")  # doctest: +SKIP

    Args:
        env: The env, parallel or turn-based, which closes with this one, or an id or factory for it.
        agent: The name of the caller's agent.
        policies: One policy for all the others, or a map from their names, or patterns, to policies.
        render_mode: Passed to the id or factory.
        options: Those of `Agent`: `backend`, `normalize`, `contract` and `deterministic`.
    """

    metadata: ClassVar[Info] = {"render_modes": ["human", "rgb_array", "ansi"]}  # type: ignore[misc]

    def __init__(
        self, env: EnvLike, agent: Any, policies: Any, *, render_mode: str | None = None, **options: Any
    ) -> None:
        source = EnvSource(env)
        if source.agent_spaces is None:
            raise EnvError(f"{source.name}: this env has one agent; expected a PettingZoo env")
        others = dict(source.agent_spaces)
        if agent not in others:
            raise EnvError(
                f"{source.name} has no agent {agent!r}; {did_you_mean(str(agent), map(str, others))}"
            )
        self.observation_space, self.action_space = others.pop(agent)
        self.agent = agent
        team = copy.copy(team_for(policies, others, **options))
        self._needs_one_lane = may_keep_state(team)
        if source.owned:
            self.env = source.make(render_mode=render_mode) if render_mode else source.make()
        elif render_mode in (None, source.render_mode):
            self.env = env
        else:
            raise EnvError(
                f"{source.name}: this env is already made; make it with render_mode={render_mode!r}"
            )
        self._seat = (_TurnSeat if takes_turns(self.env) else _ParallelSeat)(self.env, agent, team)
        self.render_mode = getattr(self.env, "render_mode", None)
        modes = source.metadata.get("render_modes", []) if source.owned else filter(None, [self.render_mode])
        self.metadata = {**source.metadata, "render_modes": list(modes)}  # type: ignore[misc]
        arguments = {"env": env, "agent": agent, "policies": policies, "render_mode": render_mode, **options}
        self.spec = EnvSpec("SingleAgentEnv", f"{__name__}:{type(self).__name__}", kwargs=arguments)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        super().reset(seed=seed)
        # Many PettingZoo envs forget their seed at an unseeded reset, where gymnasium's carry on from it.
        seed = int(self.np_random.integers(2**31)) if seed is None else seed
        if (turn := self._seat.reset(seed, options)) is None:
            raise EnvError(
                f"the episode with seed {seed} ended before {self.agent!r} appeared; choose another agent"
            )
        return self._answer(turn)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        obs, info = self._answer(turn := self._seat.step(action))
        return obs, turn.reward, turn.terminated, turn.truncated, info

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _answer(self, turn: Turn) -> tuple[Any, Info]:
        if turn.obs is not None:  # some envs show nothing to an agent that has just left
            self._last = turn.obs
        obs = np.int64(self._last) if isinstance(self.observation_space, gym.spaces.Discrete) else self._last
        return copy.deepcopy((obs, dict(turn.info or {})))


class _ParallelSeat:
    """The others act as the agent does."""

    def __init__(self, env: Any, agent: Any, team: Team) -> None:
        self._env, self._agent, self._team = env, agent, team

    def reset(self, seed: int, options: Info | None) -> Turn | None:
        """The agent's first turn; None if it gets none."""
        self._obs, self._infos = self._env.reset(seed=seed, options=options)
        self._team.reset([0], [seed])
        while self._agent not in self._env.agents:
            if not self._env.agents:
                return None
            self._advance({})
        return Turn(self._obs.get(self._agent), 0.0, False, False, self._infos.get(self._agent))

    def step(self, action: Any) -> Turn:
        agent = self._agent
        rewards, terminations, truncations = self._advance({agent: action})
        truncated = bool(truncations.get(agent))
        terminated = bool(terminations.get(agent)) or not (truncated or agent in self._env.agents)
        reward = float(rewards.get(agent, 0.0))
        return Turn(self._obs.get(agent), reward, terminated, truncated, self._infos.get(agent))

    def _advance(self, own: dict[Any, Any]) -> list[dict[Any, Any]]:
        seen, legal = views(self._env, self._obs, self._infos)
        seen.pop(self._agent, None)
        actions = self._team.act_batch([seen], None, [legal])[0] | own
        in_order = {name: actions[name] for name in self._env.agents if name in actions}
        self._obs, *outcome, self._infos = self._env.step(in_order)
        return list(outcome)


class _TurnSeat:
    """The others move between the agent's turns. What it earned before its first move is paid for that."""

    def __init__(self, env: Any, agent: Any, team: Team) -> None:
        self._env, self._agent, self._team = env, agent, team
        self._game: Game | None = None
        self._ending: Turn | None = None  # of a game that ended for the agent before it could move
        self._owed = 0.0
        team.waiting = self._waiting

    def reset(self, seed: int, options: Info | None) -> Turn | None:
        """The agent's first turn; None if it gets none."""
        self._game = game = Game(self._env, seed, options=options)
        self._team.reset([0], [seed])
        turn = self._next_turn(game)
        self._owed, self._ending = turn.reward, None
        if self._agent not in game.turns:
            return None
        if self._agent in game.to_move:
            return turn
        # As when the other side folds at once. Skipping such games would bias the returns.
        self._ending, mask = turn, masks.find(turn.obs, turn.info)
        any_choice = {} if mask is None else {masks.KEY: np.ones(len(mask), np.int8)}
        return turn._replace(info={**(turn.info or {}), **any_choice})

    def step(self, action: Any) -> Turn:
        if (ending := self._ending) is not None:
            self._ending = None
            return ending
        if (game := self._game) is None:
            raise gym.error.ResetNeeded("call reset before step")
        self._team.act_batch([{}], None, [{}])  # it counts the moves, and sees who has left
        game.move(action)
        turn, owed, self._owed = self._next_turn(game), self._owed, 0.0
        return turn._replace(reward=owed + turn.reward)

    def _next_turn(self, game: Game) -> Turn:
        while self._agent not in game.turns and game.to_move:
            (action,) = self._team.act_batch([game.to_move], None, [game.masks])[0].values()
            game.move(action)
        if self._agent not in game.to_move:
            self._game = None
        return game.turns.get(self._agent) or Turn(None, 0.0, True, False, {})

    def _waiting(self, _: object) -> Collection[Any]:
        return self._game.agents if self._game else ()


def one_agent_remedy(source: EnvSource) -> str:
    """How to make an env of one agent from a game, on the command line too."""
    name = json.dumps(next(iter(source.agent_spaces or ())), default=str)
    wrapper = f'policyrunner.envs.wrappers:SingleAgentEnv(agent={name}, policies="random")'
    return f"seat one agent against others with --wrapper {shlex.quote(wrapper)} (wrappers= in Python)"
