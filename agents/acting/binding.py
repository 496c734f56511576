"""Runs a compiled decision graph: a copy in, one call, one look at the status, and a copy out."""

import ctypes
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from numpy import ndarray

from policyrunner.agents.acting import arguments
from policyrunner.agents.acting.config import AgentConfig
from policyrunner.agents.acting.state import CarriedMemory, MemoryTable, NoiseStreams
from policyrunner.agents.errors import DecisionError
from policyrunner.agents.spaces import Space, assemble, branches, leaves, paths, size_of
from policyrunner.tensors import Array
from policyrunner.tensors.errors import ShapeError, warn

_Memory: TypeAlias = MemoryTable | CarriedMemory

_ALONE = (0,)  # the ids of a call without a batch
_NUMBER_TYPES = {np.dtype(code) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]}


class DecisionBinding:
    """One agent's buffers for one graph. Unless `batched`, observations and actions have no batch axis."""

    def __init__(self, config: AgentConfig, noise: NoiseStreams, *, masked: bool, batched: bool) -> None:
        self.config = config
        self.batched = batched
        self.decision, executable = config.compiled(masked)
        every_path = paths(config.observation_space)
        self._paths = [every_path[key] for key in self.decision.observations]
        self._leaves = leaves(config.action_space)
        self._ends = set(itertools.accumulate(n for leaf in self._leaves.values() for n in branches(leaf)))
        self._streams = noise
        self._takes_more = batched or masked or bool(self.decision.states or self.decision.noise)
        self._binding = executable.bind(1)
        self._fetch(1)

    def _fetch(self, rows: int) -> None:
        """Look every buffer up once, so that no call has to."""
        decision, states = self.decision, range(len(self.decision.states))
        inputs = {name: tensor.data for name, tensor in self._binding.inputs.items()}
        outputs = {name: tensor.data for name, tensor in self._binding.outputs.items()}
        part = ... if self.batched else (0, ...)
        self.rows = rows
        self.run = self._binding.run
        self._observations = [inputs[name][part] for name in decision.observations.values()]
        self._first = first = self._observations[0]
        # An observation that is one array of this shape goes straight in, if the buffer can hold its numbers.
        self._bare_shape = first.shape if self._paths == [()] else None
        self._bare_types = _NUMBER_TYPES if first.dtype.kind == "f" else {first.dtype}
        self.mask = inputs["mask"][part] if "mask" in inputs else None
        self._noise = [(kind, inputs[name]) for name, kind in decision.noise.items()]
        self.states_in = [inputs[f"state_in.{number}"] for number in states]
        self.states_out = [outputs[f"state_out.{number}"] for number in states]
        actions = {key: outputs[name][part] for key, name in decision.actions.items()}
        self.actions = [_copier(actions[key], leaf) for key, leaf in self._leaves.items()]
        nested = functools.partial(_assembled, self.config.action_space, self.actions)
        self._read = self.actions[0] if "" in actions else nested
        self.kept = [outputs[name] for name in decision.kept.values()]
        self._unclipped = {key: outputs[name] for key, name in decision.unclipped.items()}
        self.status = outputs["status"] if decision.watches else np.ones((rows, 0), np.bool_)
        # Comparing the status as bytes is far quicker than `all()`, and ctypes gives them soonest.
        self._status_bytes = (ctypes.c_char * self.status.size).from_buffer(self.status.data)
        self._all_true = b"\1" * self.status.size

    def decide(self, obs: Any, mask: Any, ids: Iterable[Hashable] | None, memory: _Memory) -> Any:
        """The actions, which the caller then owns; None for an empty batch. `ids` default to 0, 1, 2, ...

        Every step of every agent comes through here, so it calls nothing that this graph does not need.
        """
        if type(obs) is ndarray and obs.shape == self._bare_shape and obs.dtype in self._bare_types:
            self._first[...] = obs
        elif not self.write(obs):
            arguments.ids_for(0, ids)
            return None
        named = self._write_rest(mask, ids, memory) if self._takes_more else _ALONE
        run, read = self.run, self._read  # Python is slow to call an attribute that is no method
        run()
        if self._status_bytes.raw != self._all_true:
            self.report(named)
        if self.states_out:  # only now, so that a failed call changes nobody's memory
            memory.store(named, self.states_out)
        return read()

    def write(self, obs: Any) -> int:
        """Check an observation leaf by leaf and copy it in; return how many agents it is for."""
        space = self.config.observation_space
        if self.batched and isinstance(space, spaces.Tuple) and arguments.is_nesting_open(obs):
            obs = self._settle_observations(obs, space)
        try:
            given = [arguments.numbers(obs, path, self.batched) for path in self._paths]
            if self.batched and given[0].ndim and (rows := len(given[0])) != self.rows:
                if rows == 0:
                    return 0
                if given[0].ndim == self._first.ndim:  # else the copy is about to refuse it
                    self._binding.resize(rows)
                    self._fetch(rows)
            for target, array, path in zip(self._observations, given, self._paths, strict=True):
                arguments.copy_leaf(target, array, path, self.batched)
        except ShapeError:
            arguments.refuse_env_result(obs, space)
            raise
        return self.rows

    def _write_rest(self, mask: Any, ids: Iterable[Hashable] | None, memory: _Memory) -> Sequence[Hashable]:
        """Fill in the mask, the memory and the noise; return the agents' ids."""
        if self.mask is not None:
            if self.batched and arguments.is_nesting_open(mask) and arguments.is_split(mask):
                mask = self._settle("masks", "branch", mask, self._read_masks)
            arguments.copy_mask(self.mask, mask, self._ends)
        named = arguments.ids_for(self.rows, ids) if self.batched else _ALONE
        if self.states_in:
            memory.load(named, self.states_in)
        if self._noise:
            self._streams.fill(named, self._noise)
        return named

    def _settle_observations(self, obs: Any, space: "spaces.Tuple[Any]") -> Any:
        if isinstance(obs, tuple) and all(isinstance(part, spaces.Tuple) for part in space):
            return obs  # as a vector env gives them
        shapes = {path: held.shape[1:] for path, held in zip(self._paths, self._observations, strict=True)}
        return self._settle("obs", "entry", obs, lambda form: arguments.tuple_batch(form, len(space), shapes))

    def _read_masks(self, masks: Any) -> list[Array]:
        flags = np.empty((self.rows, max(self._ends)), np.bool_)
        arguments.copy_mask(flags, masks, self._ends)
        return [flags]

    def _settle(self, name: str, part: str, given: Any, read: Callable[[Any], list[Array]]) -> Any:
        """A batch in the one nesting that fits. If both do, it is read as its type says, with a warning."""
        settled, is_ambiguous = arguments.settle_nesting(given, read)
        if is_ambiguous and name not in self.config.warned:
            self.config.warned.add(name)
            taken, other = ("agent", part) if isinstance(given, list) else (part, "agent")
            warn(
                f"{self.config.policy.name}: {name} is read by {taken}, but would also fit by {other}; give "
                f"a list with a tuple for each agent, or a tuple with an array for each {part}"
            )
        return settled

    def is_batch(self, obs: Any) -> bool:
        """Whether this is anything but a single observation, going by the rank of its first leaf."""
        try:
            rank = arguments.numbers(obs, self._paths[0], batched=False).ndim
        except ShapeError:
            return isinstance(obs, list)
        return rank > self._first.ndim - self.batched

    def report(self, ids: Sequence[Hashable]) -> None:
        """Raise for the flags that are down, or warn once where that is all they call for."""
        name, down = self.config.policy.name, ~self.status
        faults = [watch for watch in self.decision.watches if down[:, watch.columns].any()]
        for watch in faults:
            if watch.fatal:
                rows = np.flatnonzero(down[:, watch.columns].any(1)).tolist()
                raise DecisionError(name, [ids[row] for row in rows], watch.explain(self.status[rows[0]]))
        for watch in faults:
            if watch.cause not in self.config.warned:
                self.config.warned.add(watch.cause)
                warn(f"{name}: {watch.explain(np.asarray(self.status.all(0)))}")

    def clipped(self, rows: int) -> Array | None:
        """For each row and each number of the action, whether the last run clipped it."""
        if not self._unclipped:
            return None
        columns = [
            ~self._unclipped[key][:rows] if key in self._unclipped else np.zeros((rows, size_of(leaf)), bool)
            for key, leaf in self._leaves.items()
        ]
        return np.concatenate(columns, axis=1) if len(columns) > 1 else columns[0]


def _copier(action: Array, leaf: Space) -> Callable[[], Any]:
    """What copies an action out. A single Discrete one is a numpy integer, as `sample` gives it."""
    if isinstance(leaf, spaces.Discrete) and not action.ndim:
        return functools.partial(operator.getitem, action, ())
    return action.copy


def _assembled(space: Space, copiers: Iterable[Callable[[], Any]]) -> Any:
    return assemble(space, (copy() for copy in copiers))
