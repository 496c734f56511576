"""A function as a player: it is called for one observation at a time, and every action is checked."""

import copy
import functools
import inspect
import reprlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from policyrunner.agents.acting.arguments import entry
from policyrunner.agents.errors import DecisionError
from policyrunner.agents.spaces import Space, assemble, branches, brief, leaves, paths, shape_of, starts
from policyrunner.envs.baselines.base import IGNORE_MASKS, BaselinePlayer, Seat
from policyrunner.envs.baselines.repeats import Call, RepeatCheck
from policyrunner.envs.batches import Batch, Flags, allocate, members, own_copy
from policyrunner.envs.errors import FAILURES, explain
from policyrunner.tensors import Array
from policyrunner.tensors.errors import UsageError, warn

_ON_REQUEST = ("mask", "rng")


class _Unfit(Exception):
    """Why a value is no action. It follows the value in a sentence."""


class FunctionPlayer(BaselinePlayer):
    """Copies share the function, which is the caller's.

    Attributes:
        counts_clips: Whether a reader of `clipped` will tell of them. Otherwise the first is warned of.
    """

    counts_clips = False
    _check: RepeatCheck | None = None

    def __init__(self, function: Callable[..., Any], name: str, address: str | None, seat: Seat) -> None:
        super().__init__(name, address, seat)
        self.function = function
        self._wanted = _wanted_by(function, self.name)
        self.deterministic = "rng" not in self._wanted
        self._is_nested = isinstance(self.action_space, spaces.Dict | spaces.Tuple)
        self._entries: list[_Entry] = []
        for key, path in paths(self.action_space).items():
            first = sum(each.flags for each in self._entries)
            self._entries.append(_Entry(entry(self.action_space, path), key, path, first))

    @property
    def recipe(self) -> tuple[Any, ...]:
        return *super().recipe, self.function

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"baseline": "function"}

    def watched(self) -> RepeatCheck:
        """A check that hears of the calls from now on."""
        self._check = RepeatCheck(self.function, self.name)
        return self._check

    def reset(self, ids: Sequence[Hashable], seeds: Any = None) -> None:
        super().reset(ids, seeds)
        if self._check:
            self._check.end(ids)

    def _act(self, obs: Batch, ids: Sequence[Hashable], masks: Flags | None) -> Batch:
        columns = [each.allocate(len(ids)) for each in self._entries]
        clipped = []
        rows = obs if isinstance(obs, list) else members(obs, len(ids))
        for row, (id, seen) in enumerate(zip(ids, rows, strict=True)):
            mask = None if masks is None else masks[row]
            action = self._call(id, seen, mask)
            try:
                if self._is_nested:
                    _check_nesting(self.action_space, action)
                for each, column in zip(self._entries, columns, strict=True):
                    column[row], beyond = each.checked(
                        entry(action, each.path) if each.path else action, mask
                    )
                    if beyond is not None:
                        clipped.append(beyond)
            except _Unfit as unfit:
                cause = f"the function {self.name} returned {_shown(action)}, {unfit}"
                raise DecisionError(self.name, [id], cause) from None
        if clipped:
            self._note_clips(np.concatenate(clipped).reshape(len(ids), -1))
        return assemble(self.action_space, iter(columns))

    def _call(self, id: Hashable, obs: Any, mask: Flags | None) -> Any:
        named: dict[str, Any] = {}
        if "mask" in self._wanted:
            named["mask"] = None if mask is None else mask.copy()
        if "rng" in self._wanted:
            named["rng"] = self._noise.stream_of(id)
        before = copy.deepcopy((obs, named)) if self._check and self._check.wants_more else None
        try:
            action = self.function(own_copy(obs), **named)
        except FAILURES as error:
            raise DecisionError(
                self.name, [id], f"the function {self.name} failed with {explain(error)}"
            ) from error
        if before and self._check:
            self._check.keep(id, Call(*before, action))
        return action

    def _note_clips(self, clipped: Flags) -> None:
        self.clipped = clipped
        if not self.counts_clips and clipped.any():
            self.counts_clips = True
            warn(
                f"the function {self.name} gives actions beyond the bounds of {brief(self.action_space)}, "
                "which are clipped; if that is meant, clip them in the function"
            )


class _Entry:
    """A part of the action that has no parts. Its flags begin at `first` in a mask."""

    def __init__(self, space: Space, key: str, path: tuple[Any, ...], first: int) -> None:
        self.space, self.path = space, path
        self._which = f"whose entry {key!r}" if key else "which"
        self.holds_numbers = bool(leaves(space))
        self.shape = shape_of(space)
        self._counts = np.array(branches(space), np.int64)
        self.flags = int(self._counts.sum())
        if self.flags:
            self._starts, self._firsts = starts(space), first + np.cumsum(self._counts) - self._counts
        self._usual = range(0)  # the members of a Discrete, which take the quick way
        if isinstance(space, spaces.Discrete):
            self._usual = range(int(space.start), int(space.start) + int(space.n))
        elif isinstance(space, spaces.Box):
            self._limits = np.nan_to_num(space.low), np.nan_to_num(space.high)
        self._first = first

    def allocate(self, rows: int) -> Batch:
        return (
            np.empty((rows, *self.shape), self.space.dtype)
            if self.holds_numbers
            else allocate(self.space, rows)
        )

    def checked(self, value: Any, mask: Flags | None) -> tuple[Any, Flags | None]:
        """The value as the env gets it, and for a Box, which of its numbers were clipped."""
        is_choice = isinstance(value, int | np.integer) and int(value) in self._usual
        if is_choice and (mask is None or mask[self._first + int(value) - self._usual.start]):
            return value, None
        if not self.holds_numbers:
            if value not in self.space:
                raise self._outside()
            return value, None
        array = self._numbers(value)
        if isinstance(box := self.space, spaces.Box):
            return self._clipped(box, array)
        choices = array.ravel().astype(np.float64) - self._starts
        if ((choices < 0) | (choices >= self._counts)).any():
            raise self._outside()
        if mask is not None and not mask[self._firsts + choices.astype(np.int64)].all():
            raise _Unfit(
                f"{self._which} the mask forbids; give the function a parameter `mask` and choose where "
                f"that is true, or ignore masks with {IGNORE_MASKS}"
            )
        return array, None

    def _clipped(self, box: spaces.Box, array: Array) -> tuple[Array, Flags]:
        low, high = self._limits
        if 1 not in (beyond := np.ravel((array < low) | (array > high))).tobytes():  # far quicker than `any`
            return array, beyond
        inside = np.minimum(np.maximum(array, box.low), box.high)
        if ((inside < low) | (inside > high)).any():
            raise _Unfit(f"{self._which} is too large for {box.dtype}; return a smaller number")
        return inside, np.ravel(abs(array - inside) > 1e-7 * abs(inside))  # 0.7 is no more than a float32 0.7

    def _numbers(self, value: Any) -> Array:
        try:
            array = np.asarray(value)
        except Exception as error:  # the value converts itself, as a tensor on a GPU refuses to
            raise _Unfit(f"{self._which} is no array ({explain(error)}); {self._remedy}") from error
        if array.dtype.kind not in "biuf":
            raise self._outside()
        if array.shape != self.shape:
            if array.size != 1 or np.prod(self.shape) != 1:
                raise _Unfit(f"{self._which} has shape {array.shape}, not {self.shape}; {self._remedy}")
            array = array.reshape(self.shape)
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise _Unfit(f"{self._which} is not finite; {self._remedy}")
        needs_whole = np.dtype(self.space.dtype).kind != "f"
        if array.dtype.kind == "f" and needs_whole and (array != np.round(array)).any():
            raise _Unfit(f"{self._which} is not whole; {self._remedy}")
        return array.astype(np.int64) if array.dtype.kind == "b" else array

    def _outside(self) -> _Unfit:
        return _Unfit(f"{self._which} is outside the action space; {self._remedy}")

    @property
    def _remedy(self) -> str:
        return f"return one member of {brief(self.space) if self.holds_numbers else self.space}"


def _check_nesting(space: Space, value: Any) -> None:
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping) or value.keys() != space.spaces.keys():
            raise _Unfit(
                f"where a dict with the keys {list(space.spaces)} is needed; return one of {brief(space)}"
            )
        for key, part in space.items():
            _check_nesting(part, value[key])
    elif isinstance(space, spaces.Tuple):
        is_listed = isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim)
        if not is_listed or len(value) != len(space):
            raise _Unfit(f"where a tuple of {len(space)} is needed; return one of {brief(space)}")
        for part, item in zip(space, value, strict=True):
            _check_nesting(part, item)


def _wanted_by(function: Callable[..., Any], name: str) -> tuple[str, ...]:
    """Which of `mask` and `rng` a function declares. One that a `partial` has bound stays the caller's."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # as of many that are built in
        return ()
    bound = function.keywords if isinstance(function, functools.partial) else {}
    wanted = tuple(
        each for each in _ON_REQUEST if each in list(signature.parameters)[1:] and each not in bound
    )
    try:
        signature.bind(None, **dict.fromkeys(wanted))
    except TypeError as error:
        raise UsageError(
            f"the function {name} cannot be a policy ({error}); it must take the observation first, "
            "and need nothing else but `mask` and `rng`, by those names"
        ) from None
    return wanted


def _shown(value: Any) -> str:
    return " ".join(
        reprlib.repr(value.tolist() if isinstance(value, np.ndarray | np.generic) else value).split()
    )
