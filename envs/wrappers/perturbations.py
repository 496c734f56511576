"""Wrappers that disturb what a policy sees or does, and leave the spaces and the rewards as they are.

Their noise follows from the seed of `reset`, apart from the env's own, and is the same at every level but for
its size. At level 0 they change no bit. An action mask in the observation stays true: the entry
"action_mask", and where a wrapper takes `mask_key`, the one that it names.
"""

import math
import numbers
import zlib
from collections import deque
from collections.abc import Mapping
from typing import Any, SupportsFloat, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box
from numpy.typing import ArrayLike

from policyrunner.agents.acting.arguments import entry
from policyrunner.agents.spaces import (
    Path,
    Space,
    branches,
    brief,
    has_bounds,
    leaves,
    mask_size,
    paths,
    starts,
)
from policyrunner.envs import masks
from policyrunner.envs.batches import own_copy
from policyrunner.envs.errors import EnvError, check_count, is_finite_number
from policyrunner.envs.wrappers.rule import Info
from policyrunner.envs.wrappers.single_host import wrap_one
from policyrunner.tensors import Array
from policyrunner.tensors.errors import UsageError, did_you_mean

Spread: TypeAlias = ArrayLike | Mapping[str, ArrayLike]  # for all boxes of a space, or for some by key


class _Perturbation(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    def __init__(self, env: gym.Env[Any, Any], **arguments: Any) -> None:
        wrap_one(self, env, arguments, "wrap each env of a vector, or a PettingZoo env's SingleAgentEnv")
        self._noise = np.random.default_rng()

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        obs, info = self.env.reset(seed=seed, options=options)
        if seed is not None:
            self._noise = np.random.default_rng([seed, zlib.crc32(type(self).__name__.encode())])
        self._begin()
        return self._show(obs, info), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        obs, reward, terminated, truncated, info = self.env.step(self._act(action))
        return self._show(obs, info), reward, terminated, truncated, info

    def _begin(self) -> None:
        """An episode starts. Its first observation follows."""

    def _show(self, obs: Any, info: Info) -> Any:
        return obs

    def _act(self, action: Any) -> Any:
        return action

    def _shaken(self, value: Any, box: Box, deviation: Array) -> Array:
        noise = deviation * self._noise.standard_normal(box.shape)
        value = np.reshape(value, box.shape)
        # What the env itself gave outside its bounds is not pulled in.
        return _cast((value + noise).clip(np.minimum(box.low, value), np.maximum(box.high, value)), box)


class ObservationNoise(_Perturbation):
    """Adds normal noise to every Box of the observation, with a deviation of `level` times `spread`.

    `spread` is a number, an array with one for each feature, or a map from the keys of some boxes to those.
    The result is kept within the space, and rounded if that holds integers.

    >>> ObservationNoise(gym.make("Pendulum-v1"), 0.1, spread=[0.7, 0.7, 3.0])  # doctest: +SKIP
    """

    def __init__(self, env: gym.Env[Any, Any], level: float, spread: Spread = 1.0) -> None:
        super().__init__(env, level=level, spread=spread)
        check_level("level", level)
        if not (boxes := boxes_of(space := env.observation_space)):
            raise UsageError(f"noise needs a Box in the observation, which is {brief(space)}; try a delay")
        spreads = _spreads(spread, boxes).items() if level else ()
        self._leaves = [(paths(space)[key], boxes[key], level * each) for key, each in spreads]

    def _show(self, obs: Any, info: Info) -> Any:
        for path, box, deviation in self._leaves:
            obs = _replaced(obs, path, self._shaken(entry(obs, path), box, deviation))
        return obs


class ActionNoise(_Perturbation):
    """Disturbs the action on its way to the env.

    A Box gets normal noise with a deviation of `level` times `spread`, by default half its range, and is
    kept within its bounds. Each discrete choice is replaced, with chance `level`, by a random legal one.

    >>> ActionNoise(gym.make("CartPole-v1"), 0.1)  # doctest: +SKIP
    """

    def __init__(
        self, env: gym.Env[Any, Any], level: float, spread: Spread | None = None, mask_key: str | None = None
    ) -> None:
        super().__init__(env, level=level, spread=spread, mask_key=mask_key)
        self._mask_path = _mask_path(env, mask_key)
        space, boxes = env.action_space, boxes_of(env.action_space)
        check_level("level", level, most=1 if mask_size(space) else math.inf)
        if spread is None and not all(map(has_bounds, boxes.values())):
            raise UsageError(f"the action {brief(space)} has no range to scale noise by; give `spread`")
        spreads = _spreads(
            {key: half_range(box) for key, box in boxes.items()} if spread is None else spread, boxes
        )
        self._level, self._choices = level, mask_size(space) if level else 0
        self._boxes = [
            (paths(space)[key], boxes[key], level * each) for key, each in spreads.items() if level
        ]
        self._discrete = [(paths(space)[key], leaf) for key, leaf in leaves(space).items() if branches(leaf)]
        self._mask: Array | None = None

    def _begin(self) -> None:
        self._mask_method = masks.method_of(self.env)

    def _show(self, obs: Any, info: Info) -> Any:
        if self._choices:
            self._mask = masks.find(obs, info, self._mask_method)
            if self._mask is None and self._mask_path is not None:
                self._mask = np.ravel(entry(obs, self._mask_path)) != 0
        return obs

    def _act(self, action: Any) -> Any:
        for path, box, deviation in self._boxes:
            action = _replaced(action, path, self._shaken(entry(action, path), box, deviation))
        return self._slipped(action) if self._choices else action

    def _slipped(self, action: Any) -> Any:
        legal = np.ones(self._choices, bool) if self._mask is None else self._mask
        if legal.size != self._choices:
            raise EnvError(f"the action mask has {legal.size} entries, but there are {self._choices} choices")
        for path, leaf in self._discrete:
            chosen = np.array(entry(action, path), leaf.dtype)
            for branch, (count, start) in enumerate(zip(branches(leaf), starts(leaf), strict=True)):
                allowed, legal = np.flatnonzero(legal[:count]), legal[count:]
                whether, which = self._noise.random(2)
                if whether < self._level and allowed.size:
                    chosen.flat[branch] = start + allowed[int(which * allowed.size)]
            action = _replaced(action, path, chosen[()])
        return action


class ObservationDelay(_Perturbation):
    """Shows the observation of `steps` steps ago, and until there is one, the episode's first.

    >>> ObservationDelay(gym.make("CartPole-v1"), 2)  # doctest: +SKIP
    """

    def __init__(self, env: gym.Env[Any, Any], steps: int, mask_key: str | None = None) -> None:
        super().__init__(env, steps=steps, mask_key=mask_key)
        self._mask_path = _mask_path(env, mask_key)
        check_count("steps", steps, least=0)
        self._past: deque[Any] = deque(maxlen=int(steps) + 1)

    def _begin(self) -> None:
        self._past.clear()

    def _show(self, obs: Any, info: Info) -> Any:
        self._past.append(own_copy(obs))  # an env may write into its arrays again
        old = own_copy(self._past[0])
        if self._mask_path is not None:
            old = _replaced(old, self._mask_path, entry(obs, self._mask_path))
        return {**old, masks.KEY: obs[masks.KEY]} if isinstance(obs, Mapping) and masks.KEY in obs else old


class HeldFeature(_Perturbation):
    """Holds one feature of the observation at a value, as a stuck sensor would.

    `index` counts through a Box as if it were flat, and None holds all of it. `key` names the Box in a Dict
    or a Tuple, as in "arm.angles".

    >>> HeldFeature(gym.make("CartPole-v1"), 0.0, index=3)  # doctest: +SKIP
    """

    def __init__(
        self, env: gym.Env[Any, Any], value: ArrayLike, index: int | None = None, key: str = ""
    ) -> None:
        super().__init__(env, value=value, index=index, key=key)
        self._box = _box(key, boxes_of(env.observation_space))
        size = math.prod(self._box.shape)
        if index is not None and not (isinstance(index, numbers.Integral) and 0 <= index < size):
            raise UsageError(f"index is {index!r}; expected a whole number from 0 to {size - 1}, or None")
        self._path, self._where = paths(env.observation_space)[key], slice(None) if index is None else index
        self._value = _cast(_numbers("value", value, self._box.shape if index is None else ()), self._box)

    def _show(self, obs: Any, info: Info) -> Any:
        held = np.array(entry(obs, self._path), self._box.dtype)
        held.flat[self._where] = self._value
        return _replaced(obs, self._path, held)


def boxes_of(space: Space, mask_key: str | None = None) -> dict[str, Box]:
    """The leaves that can take noise, by key. An action mask is none of them."""
    boxes = {key: leaf for key, leaf in leaves(space).items() if isinstance(leaf, Box) and key != mask_key}
    return {key: box for key, box in boxes.items() if key.partition(".")[0] != masks.KEY}


def half_range(box: Box) -> Array:
    """From the middle of each entry's bounds to either."""
    return (box.high.astype(np.float64) - box.low) / 2


def check_level(name: str, level: Any, most: float = math.inf) -> None:
    """Refuse what is no finite number from 0 to `most`."""
    if not (is_finite_number(level) and 0 <= level <= most):
        wanted = "a number from 0 up" if most == math.inf else f"a chance from 0 to {most:g}"
        raise UsageError(f"{name} is {level!r}; expected {wanted}, such as 0.1")


def _box(key: str, boxes: Mapping[str, Box]) -> Box:
    if not boxes:
        raise UsageError("the space has no Box; only those take noise or can be held")
    if key not in boxes:
        remedy = "it is one Box, so leave the key out" if "" in boxes else did_you_mean(str(key), boxes)
        raise UsageError(f"the space has no Box with the key {key!r}; {remedy}")
    return boxes[key]


def _mask_path(env: gym.Env[Any, Any], key: str | None) -> Path | None:
    if key is None:
        return None
    if key not in (found := paths(env.observation_space)):
        raise UsageError(f"mask_key: the observation has no entry {key!r}; {did_you_mean(str(key), found)}")
    return found[key]


def _spreads(spread: Spread, boxes: Mapping[str, Box]) -> dict[str, Array]:
    by_key = spread if isinstance(spread, Mapping) else dict.fromkeys(boxes, spread)
    return {key: _numbers("spread", each, _box(key, boxes).shape) for key, each in by_key.items()}


def _numbers(name: str, given: ArrayLike, shape: tuple[int, ...]) -> Array:
    try:
        array = np.broadcast_to(np.asarray(given, np.float64), shape)
    except (TypeError, ValueError):
        array = np.array(math.nan)
    if not np.isfinite(array).all():
        raise UsageError(f"{name} must be a finite number{f', or an array of shape {shape}' * bool(shape)}")
    return array


def _cast(value: Array, box: Box) -> Array:
    return np.asarray(value if np.issubdtype(box.dtype, np.floating) else np.rint(value), box.dtype)


def _replaced(member: Any, path: Path, value: Any) -> Any:
    """A member of a space with another value for one leaf. The original stays as it is."""
    if not path:
        return value
    inner = _replaced(member[path[0]], path[1:], value)
    if isinstance(member, Mapping):
        return {**member, path[0]: inner}
    return tuple(inner if place == path[0] else each for place, each in enumerate(member))
