"""Files of observations with the actions that a trainer chose for them."""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from policyrunner.agents.acting.arguments import numbers
from policyrunner.agents.agent import Agent
from policyrunner.agents.contract.settings import ContractLike, read_overrides
from policyrunner.agents.errors import MismatchError
from policyrunner.agents.spaces import Space, assemble, leaves, paths, size_of
from policyrunner.envs.recording.npz import VERSION
from policyrunner.evaluation.verify.inputs import Moment, replay
from policyrunner.evaluation.verify.judge import distance
from policyrunner.policies.policy import Policy
from policyrunner.policies.support.files import PathLike, check_version, read_bytes, unpack_npz
from policyrunner.tensors import Array, TensorSpec
from policyrunner.tensors.errors import FileError, PolicyRunnerError, warn

_MAX_BYTES = 2**30
_REMEDY = "save it with np.savez(path, obs=observations, action=actions), a row for each step"


@dataclass(frozen=True)
class Reference:
    """Arrays with a row for each step; observations and actions by leaf, where "" is the whole."""

    name: str
    observations: dict[str, Array]
    actions: dict[str, Array]
    masks: Array | None
    starts: Array

    def observation_spaces(self, policy: Policy) -> list[Space]:
        """The usual spaces that hold these observations. Lone integers may be indices to one-hot encode."""
        boxes: dict[str, Space] = {key: _box(x) for key, x in self.observations.items()}
        if (whole := self.observations.get("")) is None:
            return [spaces.Dict(boxes)]
        if whole.ndim > 1 or whole.dtype.kind == "f":
            return [boxes[""]]
        return [spaces.Discrete(n) for n in _widths(policy.inputs) if n > max(whole.max(), 1)]

    def action_spaces(self, policy: Policy) -> list[Space]:
        """The usual spaces that hold these actions, the likeliest first."""
        if (actions := self.actions.get("")) is None or not (np.abs(actions) < 2**16).all():
            return []
        if actions.dtype.kind == "f" and not np.isin(actions, (0, 1)).all():
            return [_likely_box(actions.reshape(len(actions), *actions.shape[1:] or (1,)).astype(np.float32))]
        counts = np.maximum(actions.astype(np.int64).max(0) + 1, 2)
        if counts.size > 1:
            return [spaces.MultiDiscrete(counts), spaces.MultiBinary(counts.shape)]
        least = counts.item()
        return [spaces.Discrete(n) for n in sorted({*_widths(policy.outputs), least}) if n >= least]

    def moments(self, space: Space) -> list[Moment]:
        """The steps, with observations as members of the space."""
        columns = self._by_leaf("obs", self.observations, space)
        shaped = [
            x.reshape(len(x), *leaf.shape or ())
            for x, leaf in zip(columns, leaves(space).values(), strict=True)
        ]
        masks = [None] * len(self.starts) if self.masks is None else self.masks
        return [
            Moment(assemble(space, (x[i] for x in shaped)), masks[i], bool(start))
            for i, start in enumerate(self.starts)
        ]

    def checked_moments(self, agent: Agent) -> list[Moment]:
        """The steps, once it is sure that an agent can decide at each: a bad row is no backend's fault."""
        moments, done = self.moments(agent.observation_space), 0
        try:
            for _ in replay(agent, moments):
                done += 1
        except PolicyRunnerError as error:
            raise FileError(f"{self.name}, step {done}: {getattr(error, 'cause', error)}") from None
        return moments

    def errors(self, actions: Sequence[Any], space: Space) -> list[float]:
        """How far each of these actions is from the trainer's."""
        columns = self._by_leaf("action", self.actions, space)
        return [
            action_error(split(action, space), [x[i] for x in columns]) for i, action in enumerate(actions)
        ]

    def _by_leaf(self, stem: str, arrays: Mapping[str, Array], space: Space) -> list[Array]:
        wanted = leaves(space)
        if len(wanted) == len(arrays) == 1:
            arrays = dict(zip(wanted, arrays.values(), strict=True))
        for key, leaf in wanted.items():
            name = f"{stem}/{key}" if key else stem
            if key not in arrays:
                raise FileError(f"{self.name}: there is no array {name!r}, which {space} needs; add it")
            if arrays[key][0].size != size_of(leaf) or (stem == "obs" and _is_permuted(arrays[key], leaf)):
                raise FileError(
                    f"{self.name}: a row of {name!r} is {arrays[key].shape[1:]}, which does not fit {leaf}; "
                    "record what the env gives and takes, and pass that env"
                )
        return [arrays[key] for key in wanted]


def _likely_box(actions: Array) -> Space:
    """An entry that rests at a round extreme, as a pedal does at 0, was clipped there.

    All other bounds are the usual ones, the same on both sides.
    """
    least, most, size = actions.min(0), actions.max(0), np.abs(actions).max()

    def rests_at(extreme: Array, among: Array = actions) -> Array:
        resting: Array = ((among == extreme).sum(0) > 1) & (extreme == np.round(extreme, 2))
        return resting

    bound = size if rests_at(size, np.abs(actions).ravel()) else np.ceil(size)
    low = np.where(rests_at(least) & (least < bound), least, -bound)
    return spaces.Box(low, np.where(rests_at(most) & (most > low), most, bound))


def _widths(specs: Sequence[TensorSpec]) -> list[int]:
    return [n for spec in specs for n in spec.shape[-1:] if isinstance(n, int)]


def _is_permuted(array: Array, leaf: Space) -> bool:
    """Axes of length 1 may come and go, but an image in another layout must not be reshaped."""
    return [n for n in array.shape[1:] if n != 1] != [n for n in leaf.shape or () if n != 1]


def _box(array: Array) -> Space:
    if array.dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, array.shape[1:], array.dtype.type)
    bounds = np.iinfo(np.uint8 if array.dtype.kind == "b" else array.dtype)
    return spaces.Box(bounds.min, bounds.max, array.shape[1:], bounds.dtype.type)


def split(action: Any, space: Space) -> list[Array]:
    """An action's leaves."""
    places = paths(space)
    return [numbers(action, places[key], False) for key in leaves(space)]


def action_error(found: Sequence[Array], expected: Sequence[Array]) -> float:
    """The distance between two actions. Any other discrete choice is at least 1 away."""
    return max(map(distance, found, expected))


def read_reference(path: PathLike) -> Reference:
    """Read `obs` or `obs/KEY`, `action` or `action/KEY`, and if present `mask` and `episode_start`."""
    name = os.fspath(path)
    try:
        arrays = unpack_npz(read_bytes(path, "reference", _MAX_BYTES), _MAX_BYTES)
    except ValueError as error:
        raise FileError(f"{name}: this is no .npz archive of numbers ({error}); {_REMEDY}") from None
    if (version := arrays.get("format_version")) is not None:
        check_version(name, "recording", version.item() if version.size == 1 else version.tolist(), VERSION)
    observations, actions = (
        {key.partition("/")[2]: x for key, x in arrays.items() if key.partition("/")[0] == stem}
        for stem in ("obs", "action")
    )
    if not observations or not actions:
        missing = "action" if observations else "obs"
        raise FileError(f"{name}: there is no array {missing!r} among {sorted(arrays)[:12]}; {_REMEDY}")
    used = {
        k: x for k, x in arrays.items() if k.partition("/")[0] in ("obs", "action", "mask", "episode_start")
    }
    for key, array in used.items():
        if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
            raise FileError(f"{name}: {key!r} is {array.dtype} {array.shape}, not rows of numbers; {_REMEDY}")
    if len({len(array) for array in used.values()}) > 1:
        lengths = ", ".join(f"{key!r} has {len(array)}" for key, array in used.items())
        raise FileError(f"{name}: the arrays differ in length ({lengths}); {_REMEDY}")
    count = len(next(iter(used.values())))
    starts = used.get("episode_start", np.zeros(count)).reshape(count, -1).any(1) | (np.arange(count) == 0)
    return Reference(name, observations, actions, used.get("mask"), starts)


def agent_for(policy: Policy, reference: Reference, normalize: object, contract: ContractLike) -> Agent:
    """An agent where there is no env: its spaces are the contract's or the file's, or else the arrays'."""
    given, refusals = read_overrides(contract), []
    observed = reference.observation_spaces(policy) if given.observation_space is None else []
    guesses = reference.action_spaces(policy) if given.action_space is None else []
    for action_space, observation_space in itertools.product([None, *guesses], [*observed, None]):
        try:
            agent = Agent(
                policy,
                observation_space=observation_space,
                action_space=action_space,
                normalize=normalize,
                contract=given,
            )
        except MismatchError as error:
            refusals.append(error)
            continue
        if action_space is not None:
            warn(f"{reference.name}: assumed the action space {action_space}; --env gives the true one")
        return agent
    raise refusals[0]
