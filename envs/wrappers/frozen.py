"""The rules that consult a frozen policy."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Space, spaces

from policyrunner.agents.spaces import mask_size
from policyrunner.envs import masks
from policyrunner.envs.baselines.base import BaselinePlayer
from policyrunner.envs.batches import Batch, Flags, Indices, allocate, put, take
from policyrunner.envs.errors import check_count
from policyrunner.envs.layers import layers
from policyrunner.envs.players import agent_for, may_keep_state
from policyrunner.envs.team import follows_masks
from policyrunner.envs.wrappers.rule import Info, Rule, Seen
from policyrunner.tensors.errors import UsageError, did_you_mean

# What the policy sees: the whole observation (None), one entry of it, or what a function makes of it.
Observe: TypeAlias = Callable[..., Any] | str | int | None


class _Frozen(Rule):
    """A rule with a policy, whose memory and noise follow the episodes of each lane."""

    def _hire(
        self,
        policy: Any,
        options: dict[str, Any],
        observe: Observe,
        actions: Space[Any],
        *more: Space[Any],
    ) -> None:
        """`more` are the spaces of what `observe` takes after the observation."""
        self._observe = observe
        if callable(observe):
            self._view = _space_of(observe(*(_sample(space) for space in (self._inner_observations, *more))))
        elif observe is None:
            self._view = self._inner_observations
        else:
            self._view = _entries(self._inner_observations, [observe], "observe")[observe]
        self.agent = copy.copy(agent_for(policy, (self._view, actions), **options))
        if may_keep_state(self.agent):  # unset, it leaves the answer to the wrappers within
            self._needs_one_lane = True
        self._masked = follows_masks(self.agent)
        self._seed_streams = [np.random.default_rng() for _ in range(self._width)]

    def _begin(self, lanes: Indices, seeds: list[int | None]) -> None:
        drawn = []
        for lane, seed in zip(lanes, seeds, strict=True):
            if seed is not None:  # like an env's, the noise of later episodes follows from the last seed
                self._seed_streams[lane] = np.random.default_rng(seed)
            drawn.append(int(self._seed_streams[lane].integers(2**63)) if seed is None else seed)
        if isinstance(self.agent, BaselinePlayer):  # or two random players of one episode would move as one
            depth = sum(isinstance(layer.wrapper, _Frozen) for layer in layers(self))
            drawn = [seed + (depth << 64) for seed in drawn]
        self.agent.reset(lanes.tolist(), drawn)

    def _decide(self, seen: Seen, *more: Batch) -> Batch:
        allowed = seen.masks if follows_masks(self.agent) else None
        return self.agent.act_batch(self._views(seen, *more), seen.lanes.tolist(), allowed)

    def _views(self, seen: Seen, *more: Batch) -> Batch:
        if not callable(self._observe):
            return seen.obs if self._observe is None else seen.obs[self._observe]
        views = allocate(self._view, len(seen.lanes))
        for row in range(len(seen.lanes)):
            put(views, row, self._observe(*take((seen.obs, *more), row)))
        return views


class Partner(_Frozen):
    """The policy fills some entries of the action."""

    def __init__(
        self,
        env: Any,
        policy: Any,
        keys: str | int | Sequence[str | int],
        *,
        observe: Observe = None,
        **options: Any,
    ) -> None:
        """`keys` are the policy's entries. A side with just one entry takes it bare, not in a Dict or Tuple.

        `observe` gives the policy one entry of the observation, by its key, or a function of the observation.
        """
        self._wrap(env, {"policy": policy, "keys": keys, "observe": observe, **options})
        wanted = [keys] if isinstance(keys, str | int) else list(keys)
        self._entries = _entries(self._inner_actions, wanted, "keys")
        self._theirs = [key for key in self._entries if key in wanted]
        self._mine = [key for key in self._entries if key not in wanted]
        if not self._theirs or not self._mine:
            raise UsageError(
                f"keys is {keys!r}; choose some of {list(self._entries)}, and leave the caller some"
            )
        self._hire(policy, options, observe, self._space(self._theirs))
        self._expose(actions=self._space(self._mine))
        # An env's mask covers the whole action, and each side gets its own columns.
        self._masked = mask_size(self._inner_actions) > 0
        sizes = [mask_size(space) for space in self._entries.values()]
        self._their_columns: Flags = np.repeat([key in wanted for key in self._entries], sizes)

    def _show(self, seen: Seen) -> tuple[Batch, Info]:
        mine = self._columns(seen, ~self._their_columns)
        return seen.obs, {} if mine is None else {masks.KEY: mine.astype(np.int8)}

    def _act(self, seen: Seen, actions: Batch) -> Batch:
        theirs = self._decide(seen._replace(masks=self._columns(seen, self._their_columns)))
        parts = self._by_key(self._mine, actions) | self._by_key(self._theirs, theirs)
        whole = {key: parts[key] for key in self._entries}
        return whole if isinstance(self._inner_actions, spaces.Dict) else tuple(whole.values())

    def _columns(self, seen: Seen, columns: Flags) -> Flags | None:
        if seen.masks is None or not columns.any():
            return None
        if seen.masks.shape[1] != len(columns):
            raise UsageError(
                f"the env's action mask has {seen.masks.shape[1]} entries; expected {len(columns)}, "
                f"one for each choice in {self._inner_actions}"
            )
        return seen.masks[:, columns]

    def _space(self, keys: list[Any]) -> Space[Any]:
        if len(keys) == 1:
            return self._entries[keys[0]]
        if isinstance(self._inner_actions, spaces.Dict):
            return spaces.Dict([(key, self._entries[key]) for key in keys])
        return spaces.Tuple([self._entries[key] for key in keys])

    def _by_key(self, keys: list[Any], actions: Batch) -> dict[Any, Batch]:
        if len(keys) == 1:
            return {keys[0]: actions}
        return dict(actions) if isinstance(actions, dict) else dict(zip(keys, actions, strict=True))


class Command(_Frozen):
    """The policy sees the caller's action, and acts in its place."""

    def __init__(
        self,
        env: Any,
        policy: Any,
        command_space: Space[Any],
        steps: int = 1,
        *,
        observe: Callable[[Any, Any], Any] | None = None,
        **options: Any,
    ) -> None:
        """A command holds for `steps`, or to the episode's end, and earns the sum of their rewards.

        The policy sees `observe(observation, command)`. By default that is one vector: the observation, then
        the command, each as gymnasium flattens it (so a Discrete is one-hot).
        """
        check_count("steps", steps)
        if not isinstance(command_space, Space):
            raise UsageError(
                f"command_space is {command_space!r}; expected a space, such as Box(-1, 1, (3,))"
            )
        arguments = {"policy": policy, "command_space": command_space, "steps": steps, "observe": observe}
        self._wrap(env, arguments | options, steps)
        self._commands = command_space
        both = self._inner_observations, command_space
        self._joins_boxes = observe is None and all(isinstance(space, spaces.Box) for space in both)
        self._hire(policy, options, observe or self._joined, self._inner_actions, command_space)
        self._expose(actions=command_space)

    def _joined(self, obs: Any, command: Any) -> Any:
        parts: Any = spaces.flatten(self._inner_observations, obs), spaces.flatten(self._commands, command)
        return np.concatenate(parts, dtype=np.float64)

    def _views(self, seen: Seen, *more: Batch) -> Batch:
        if not self._joins_boxes:
            return super()._views(seen, *more)
        return np.concatenate([part.reshape(len(part), -1) for part in (seen.obs, *more)], axis=1)

    def _show(self, seen: Seen) -> tuple[Batch, Info]:
        # The env's mask is on the policy's actions, and must not pass for one on the commands.
        if seen.masks is None or not (size := mask_size(self._commands)):
            return seen.obs, {}
        return seen.obs, {masks.KEY: np.ones((len(seen.lanes), size), np.int8)}

    def _act(self, seen: Seen, actions: Batch) -> Batch:
        return self._decide(seen, actions)


class Residual(_Frozen):
    """The caller corrects the policy."""

    def __init__(self, env: Any, policy: Any, scale: Any, *, observe: Observe = None, **options: Any) -> None:
        """The env gets `policy's action + scale * caller's action`, clipped to its space.

        `scale` is in the units of the env's actions: a number, or one for each dimension.
        `observe` gives the policy one entry of the observation, by its key, or a function of the observation.
        """
        self._wrap(env, {"policy": policy, "scale": scale, "observe": observe, **options})
        box = self._inner_actions
        if not isinstance(box, spaces.Box) or not np.issubdtype(box.dtype, np.floating):
            raise UsageError(f"a residual needs continuous actions, but the action space is {box}")
        try:
            self._scale = np.broadcast_to(np.asarray_chkfinite(scale, np.float64), box.shape)
        except (TypeError, ValueError):
            raise UsageError(
                f"scale is {scale!r}; expected a finite number, or {box.shape} of them"
            ) from None
        self._box = box
        self._hire(policy, options, observe, box)
        self._expose(actions=spaces.Box(-1.0, 1.0, box.shape, box.dtype.type))

    def _act(self, seen: Seen, actions: Batch) -> Batch:
        corrected = self._decide(seen) + self._scale * np.clip(actions, -1.0, 1.0)
        return np.clip(corrected, self._box.low, self._box.high).astype(self._box.dtype)


class Advice(_Frozen):
    """The policy only comments."""

    def __init__(
        self, env: Any, policy: Any, *, key: str = "policy_action", observe: Observe = None, **options: Any
    ) -> None:
        """`info[key]` is the policy's action for the observation that comes with that info.

        `observe` gives the policy one entry of the observation, by its key, or a function of the observation.
        """
        self._wrap(env, {"policy": policy, "key": key, "observe": observe, **options})
        self._key = key
        self._hire(policy, options, observe, self._inner_actions)

    def _show(self, seen: Seen) -> tuple[Batch, Info]:
        return seen.obs, {self._key: self._decide(seen)}


def _entries(space: Space[Any], keys: list[Any], argument: str) -> dict[Hashable, Space[Any]]:
    """The entries of a Dict or Tuple space, which must include `keys`."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        raise UsageError(f"{argument} names entries of a Dict or Tuple space, but the space is {space}")
    entries: dict[Hashable, Space[Any]] = dict(
        space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    )
    for key in keys:
        if key not in entries:
            raise UsageError(
                f"{argument}: the space has no {key!r}; {did_you_mean(str(key), map(str, entries))}"
            )
    return entries


def _sample(space: Space[Any]) -> Any:
    space = copy.deepcopy(space)  # sampling advances a space's generator, which is the caller's
    space.seed(0)
    return space.sample()


def _space_of(value: Any) -> Space[Any]:
    """The widest space for values like this one."""
    if isinstance(value, Mapping):
        return spaces.Dict([(key, _space_of(item)) for key, item in value.items()])
    if isinstance(value, tuple):
        return spaces.Tuple(map(_space_of, value))
    array = np.asarray(value)
    if array.dtype == np.uint8:
        return spaces.Box(0, 255, array.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, array.shape, np.float32 if array.dtype == np.float32 else np.float64)
