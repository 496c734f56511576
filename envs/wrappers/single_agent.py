"""A PettingZoo env, as one of its agents meets it."""

import copy
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from policyrunner.envs.errors import EnvError
from policyrunner.envs.lanes.parallel import views
from policyrunner.envs.players import team_for
from policyrunner.envs.source import EnvLike, EnvSource
from policyrunner.envs.wrappers.rule import Info
from policyrunner.tensors.errors import did_you_mean


class SingleAgentEnv(gym.Env[Any, Any]):
    """A gymnasium env from a PettingZoo parallel env, in which frozen policies play all agents but one.

    The episode lasts from that agent's arrival to its leaving.

    >>> env = SingleAgentEnv("pettingzoo:classic/rps-v2", "player_0", "opponent.onnx")  # doctest: +SKIP

    Args:
        env: The parallel env, which closes with this one, or an id or factory for it.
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
            raise EnvError(f"{source.name}: this env has one agent; expected a PettingZoo parallel env")
        others = dict(source.agent_spaces)
        if agent not in others:
            raise EnvError(
                f"{source.name} has no agent {agent!r}; {did_you_mean(str(agent), map(str, others))}"
            )
        self.observation_space, self.action_space = others.pop(agent)
        self.agent = agent
        self._team = copy.copy(team_for(policies, others, **options))
        if source.owned:
            self.env = source.make(render_mode=render_mode) if render_mode else source.make()
        elif render_mode in (None, source.render_mode):
            self.env = env
        else:
            raise EnvError(
                f"{source.name}: this env is already made; make it with render_mode={render_mode!r}"
            )
        self.render_mode = getattr(self.env, "render_mode", None)
        modes = source.metadata.get("render_modes", []) if source.owned else filter(None, [self.render_mode])
        self.metadata = {**source.metadata, "render_modes": list(modes)}  # type: ignore[misc]
        arguments = {"env": env, "agent": agent, "policies": policies, "render_mode": render_mode, **options}
        self.spec = EnvSpec("SingleAgentEnv", f"{__name__}:{type(self).__name__}", kwargs=arguments)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        super().reset(seed=seed)
        # Many PettingZoo envs forget their seed at an unseeded reset, where gymnasium's carry on from it.
        seed = int(self.np_random.integers(2**31)) if seed is None else seed
        self._obs, self._infos = self.env.reset(seed=seed, options=options)
        self._team.reset([0], [seed])
        while self.agent not in self.env.agents:
            if not self.env.agents:
                raise EnvError(
                    f"the episode with seed {seed} ended before {self.agent!r} appeared; choose another agent"
                )
            self._advance({})
        return self._answer()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        rewards, terminations, truncations = self._advance({self.agent: action})
        truncated = bool(truncations.get(self.agent))
        terminated = bool(terminations.get(self.agent)) or not (truncated or self.agent in self.env.agents)
        obs, info = self._answer()
        return obs, float(rewards.get(self.agent, 0.0)), terminated, truncated, info

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _advance(self, own: dict[Any, Any]) -> list[dict[Any, Any]]:
        seen, masks = views(self.env, self._obs, self._infos)
        seen.pop(self.agent, None)
        actions = self._team.act_batch([seen], None, [masks])[0] | own
        in_order = {name: actions[name] for name in self.env.agents if name in actions}
        self._obs, *outcome, self._infos = self.env.step(in_order)
        return list(outcome)

    def _answer(self) -> tuple[Any, Info]:
        if self.agent in self._obs:  # some envs show nothing to an agent that has just left
            self._last = self._obs[self.agent]
        obs = np.int64(self._last) if isinstance(self.observation_space, gym.spaces.Discrete) else self._last
        return copy.deepcopy((obs, dict(self._infos.get(self.agent, {}))))
