"""The wrappers of training that we know, other than those for images. A file gives them only numbers."""

import contextlib
import math
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

import gymnasium as gym
import msgspec
import numpy as np
from gymnasium.spaces import Box, Dict
from gymnasium.vector import VectorEnv
from msgspec import Meta

from policyrunner.agents.spaces import Space, leaves
from policyrunner.envs import wrappers
from policyrunner.envs.errors import EnvError
from policyrunner.envs.source import EnvSource
from policyrunner.envs.training.atari import NEW_LIFE, AtariFrames
from policyrunner.envs.wrappers.history import Layout
from policyrunner.envs.wrappers.rule import Info, Seen
from policyrunner.policies.readers.facts import Step
from policyrunner.tensors import Array

Count = Annotated[int, Meta(ge=1, le=1024)]
_MOST_ENTRIES = 2**24  # of a stacked observation
_VELOCITIES = {
    "CartPole": [1, 3],
    "MountainCar": [1],
    "MountainCarContinuous": [1],
    "Pendulum": [2],
    "LunarLander": [2, 3, 5],
    "LunarLanderContinuous": [2, 3, 5],
}


class Known(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A wrapper's arguments. Calling it with an env wraps that."""

    name: ClassVar[str]
    takes_vector_envs: ClassVar[bool] = False
    changes_play: ClassVar[bool] = False  # and not only the observations

    @property
    def reshapes(self) -> bool:
        """Whether the shape of an env's observations shows that it has been applied."""
        return False

    def wrap(self, env: Any) -> Any:
        raise NotImplementedError

    def __call__(self, env: Any) -> Any:
        with self._named_errors():
            if isinstance(env, VectorEnv) and not self.takes_vector_envs:
                raise EnvError("it wraps one env; give an id, or a function that makes one env")
            if not isinstance(env, gym.Env | VectorEnv):
                raise EnvError(f"it wraps a gymnasium env, not a {type(env).__name__}")
            return self.wrap(env)

    def __str__(self) -> str:
        return str(Step(self.name, msgspec.to_builtins(self)))

    @contextlib.contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except EnvError as error:
            raise EnvError(f"{self}, a wrapper of training: {error}") from None


class Reshaping(Known, frozen=True):
    """A wrapper that always changes the shape of observations."""

    @property
    def reshapes(self) -> bool:
        return True


class TimeFeature(Reshaping, frozen=True):
    """sb3-contrib's `TimeFeatureWrapper`, for which the env's own limit goes ahead of `max_steps`."""

    name = "time_feature"
    takes_vector_envs = True
    max_steps: Annotated[int, Meta(ge=1, le=2**62)] = 1000
    test_mode: bool = False

    def wrap(self, env: Any) -> Any:
        if isinstance(env, VectorEnv):
            kind: Any = wrappers.vector.TimeFeature
            limit = EnvSource(env).step_limit
        else:
            kind, limit = wrappers.TimeFeature, getattr(env.spec, "max_episode_steps", None)
        return kind(env, 2**62 if self.test_mode else limit or self.max_steps)  # so long that it stays at 1


class Atari(Reshaping, frozen=True):
    """Stable-Baselines3's `AtariWrapper`. `clip_reward` only served learning."""

    name = "atari"
    changes_play = True
    noop_max: Annotated[int, Meta(ge=0, le=10_000)] = 30
    frame_skip: Annotated[int, Meta(ge=0, le=1024)] = 4
    screen_size: Count = 84
    terminal_on_life_loss: bool = True
    clip_reward: bool = True
    action_repeat_probability: Annotated[float, Meta(ge=0, le=1)] = 0.0

    def wrap(self, env: Any) -> Any:
        return AtariFrames(
            env,
            noops=self.noop_max,
            skip=max(self.frame_skip, 1),
            size=self.screen_size,
            by_life=self.terminal_on_life_loss,
            sticky=self.action_repeat_probability,
        )


class FrameStack(Known, frozen=True):
    """Stable-Baselines3's `VecFrameStack`."""

    name = "frame_stack"
    takes_vector_envs = True
    size: Count

    @property
    def reshapes(self) -> bool:
        return self.size > 1

    def wrap(self, env: Any) -> Any:
        is_vector = isinstance(env, VectorEnv)
        space = env.single_observation_space if is_vector else env.observation_space
        _check_size(space, self.size)
        layouts = {_stacking(leaf) for leaf in leaves(space).values() if len(leaf.shape or ()) > 1}
        if len(layouts) > 1:
            raise EnvError(f"the entries of {space} stack on different axes; stack them in your own env")
        kind = wrappers.vector.ObservationHistory if is_vector else _StackByLife
        return kind(env, self.size, order="oldest_first", layout=max(layouts or ["last_axis"]), fill="zeros")


def _stacking(leaf: Space) -> Layout:
    """An image is stacked on its channels, which are taken to be its shortest axis."""
    is_image = isinstance(leaf, Box) and len(leaf.shape) == 3 and leaf.dtype == np.uint8
    if is_image and isinstance(leaf, Box) and not leaf.low.any() and (leaf.high == 255).all():
        return "last_axis" if np.argmin(leaf.shape) else "first_axis"
    return "last_axis"


def _check_size(space: Space, times: int) -> None:
    if times * sum(math.prod(leaf.shape or ()) for leaf in leaves(space).values()) > _MOST_ENTRIES:
        raise EnvError(f"an observation would have over {_MOST_ENTRIES:,} entries; check the checkpoint")


class _StackByLife(wrappers.ObservationHistory):
    """A stack that starts anew wherever training began an episode."""

    def _see(self, obs: Any, info: Info, *, ended: bool) -> Seen:
        seen = super()._see(obs, info, ended=ended)
        if info.get(NEW_LIFE):
            self._begin(seen.lanes, [None])
        return seen

    def _arranged(self, history: Array) -> Array:
        """Grey frames stay whole in memory, as a network that has its channels first will want them."""
        if self._layout == "last_axis" and history.ndim == 5 and history.shape[-1] == 1:
            return history[..., 0].transpose(0, 2, 3, 1)
        return super()._arranged(history)


class Flatten(Known, frozen=True):
    """gymnasium's `FlattenObservation`."""

    name = "flatten"
    takes_vector_envs = True

    def wrap(self, env: Any) -> Any:
        if isinstance(env, VectorEnv):
            return gym.wrappers.vector.FlattenObservation(env)
        return gym.wrappers.FlattenObservation(env)


class MaskVelocity(Known, frozen=True):
    """The RL Zoo's `MaskVelocityWrapper`."""

    name = "mask_velocity"

    def wrap(self, env: Any) -> Any:
        space, hidden = env.observation_space, _VELOCITIES.get(getattr(env.unwrapped.spec, "name", ""))
        if hidden is None or not isinstance(space, Box):
            raise EnvError(f"the velocities are known only in {', '.join(_VELOCITIES)}, made by their ids")
        shown = np.ones(space.shape, space.dtype)
        shown[hidden] = 0
        return gym.wrappers.TransformObservation(env, shown.__mul__, space)


class History(Reshaping, frozen=True):
    """The RL Zoo's `HistoryWrapper` and `HistoryWrapperObsDict`."""

    name = "history"
    horizon: Count = 2

    def wrap(self, env: Any) -> Any:
        _check_size(env.observation_space, self.horizon)
        return _PastSteps(env, self.horizon)


class _PastSteps(gym.Wrapper[Any, Any, Any, Any]):
    """The last observations and then the last actions, each oldest first, after zeros."""

    def __init__(self, env: Any, horizon: int) -> None:
        super().__init__(env)
        space, acted = env.observation_space, env.action_space
        self._is_dict = isinstance(space, Dict)
        seen = space.spaces.get("observation") if self._is_dict else space
        if not all(isinstance(box, Box) and len(box.shape) == 1 for box in (seen, acted)):
            raise EnvError(f"it needs vectors as observations and actions, not {space} and {acted}")
        self._past = [np.zeros((horizon, *box.shape), seen.dtype) for box in (seen, acted)]
        low, high = (
            np.concatenate([np.tile(getattr(box, side), horizon) for box in (seen, acted)], dtype=seen.dtype)
            for side in ("low", "high")
        )
        longer = Box(np.minimum(low, 0), np.maximum(high, 0), dtype=seen.dtype)
        self.observation_space = (
            Dict([*{**space, "observation": longer}.items()]) if self._is_dict else longer
        )

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        obs, info = self.env.reset(seed=seed, options=options)
        for past in self._past:
            past[...] = 0
        return self._after(obs, 0), info

    def step(self, action: Any) -> Any:
        obs, *outcome = self.env.step(action)
        return self._after(obs, action), *outcome

    def _after(self, obs: Any, action: Any) -> Any:
        for past, new in zip(self._past, (obs["observation"] if self._is_dict else obs, action), strict=True):
            past[:-1] = past[1:]
            past[-1] = new
        joined = np.concatenate(self._past, axis=None)
        return {**obs, "observation": joined} if self._is_dict else joined


class FrameSkip(Known, frozen=True):
    """The RL Zoo's `FrameSkip`."""

    name = "frame_skip"
    changes_play = True
    skip: Count = 4

    def wrap(self, env: Any) -> Any:
        return _HeldAction(env, self.skip)


class ActionRepeat(Known, frozen=True):
    """The same under another name."""

    name = "action_repeat"
    changes_play = True
    amount: Count = 1

    def wrap(self, env: Any) -> Any:
        return _HeldAction(env, self.amount)


class _HeldAction(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Any, steps: int) -> None:
        super().__init__(env)
        self._steps = steps

    def step(self, action: Any) -> Any:
        total = 0.0
        for _ in range(self._steps):
            obs, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return obs, total, terminated, truncated, info


class TimeLimit(Known, frozen=True):
    """gymnasium's `TimeLimit`."""

    name = "time_limit"
    changes_play = True
    max_episode_steps: Annotated[int, Meta(ge=1, le=2**62)]

    def wrap(self, env: Any) -> Any:
        return gym.wrappers.TimeLimit(env, self.max_episode_steps)
