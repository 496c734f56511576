"""What each agent keeps between steps: its memory, and the random numbers that it samples with."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from policyrunner.policies.graphs.model import NoiseKind
from policyrunner.policies.runtime.sampling import draw
from policyrunner.tensors import Array, TensorSpec
from policyrunner.tensors.errors import ShapeError, UsageError

_MIN_ROWS = 8


# It stays a seed until its first draw: making a generator takes longer than many decisions do.
Stream: TypeAlias = int | np.random.Generator

# An env given the same seed makes `default_rng(seed)`; these keys keep our numbers apart from its.
_SHARED, _OWN = 0x70720, 0x70721


class MemoryTable:
    """A table per state with a row per agent id. It grows and shrinks with the agents that have one.

    Row 0 stays zero, and is what an agent without a row reads.
    """

    def __init__(self, specs: Sequence[TensorSpec]) -> None:
        self.specs = tuple(specs)
        self._rows: dict[Hashable, int] = {}
        self._free: list[int] = []
        self._tables = [np.zeros((1, *spec.at(1)), spec.dtype) for spec in specs]

    def load(self, ids: Iterable[Hashable], targets: Sequence[Array]) -> None:
        """Copy these agents' states into the rows of `targets`."""
        rows = [self._rows.get(agent, 0) for agent in ids]
        for table, target in zip(self._tables, targets, strict=True):
            table.take(rows, 0, target, "clip")  # numpy's checking mode would copy twice

    def store(self, ids: Sequence[Hashable], sources: Sequence[Array]) -> None:
        """Make the rows of `sources` these agents' states."""
        if new := [agent for agent in ids if agent not in self._rows]:
            if len(new) > len(self._free):
                self._repack(len(self._rows) + len(new))
            self._rows.update((agent, self._free.pop()) for agent in new)
        rows = np.array([self._rows[agent] for agent in ids])
        for table, source in zip(self._tables, sources, strict=True):
            table[rows] = source

    def forget(self, ids: Iterable[Hashable] | None) -> None:
        """Drop these agents, or all."""
        leaving = list(self._rows) if ids is None else ids
        self._free += [self._rows.pop(agent) for agent in leaving if agent in self._rows]
        if len(self._free) > max(3 * len(self._rows), 2 * _MIN_ROWS):
            self._repack(len(self._rows))

    def get(self, agent: Hashable) -> dict[str, Array]:
        """A copy of one agent's states, by name."""
        row = self._rows.get(agent, 0)
        return {
            spec.name: table[row, ...].copy() for spec, table in zip(self.specs, self._tables, strict=True)
        }

    def set(self, agent: Hashable, states: Mapping[str, Array]) -> None:
        """Replace one agent's states by ones that `get` gave."""
        wanted = {spec.name: spec.shape for spec in self.specs}
        if (given := {name: np.shape(state) for name, state in states.items()}) != wanted:
            raise ShapeError(f"this policy's memory is {wanted}, not {given}; use a state of the same policy")
        if self.specs:
            self.store([agent], [np.asarray(states[spec.name], spec.dtype)[None] for spec in self.specs])

    def _repack(self, needed: int) -> None:
        """Move the rows in use to the front of tables with room for twice as many as are needed."""
        kept, capacity = [0, *self._rows.values()], 1 + max(2 * needed, _MIN_ROWS)
        tables = [np.zeros((capacity, *table.shape[1:]), table.dtype) for table in self._tables]
        for table, old in zip(tables, self._tables, strict=True):
            table[: len(kept)] = old[kept]
        self._tables = tables
        self._rows = {agent: row for row, agent in enumerate(self._rows, start=1)}
        self._free = list(range(capacity - 1, len(kept) - 1, -1))


@dataclass
class CarriedMemory:
    """Memory that the caller of `predict` keeps: the `state` that it gave, and then the next."""

    state: Sequence[Array] | None
    episode_start: Any
    following: tuple[Array, ...] | None = None

    def load(self, ids: Sequence[Hashable], targets: Sequence[Array]) -> None:
        """Copy the state into `targets`, with zeros for the agents whose episode starts."""
        state, rows, wanted = self.state, len(ids), [target.shape for target in targets]
        if state is not None and (not np.iterable(state) or [np.shape(part) for part in state] != wanted):
            raise ShapeError(
                f"state: expected arrays shaped {wanted}; pass what predict last returned, or None"
            )
        fresh = np.asarray(False if self.episode_start is None else self.episode_start, np.bool_).ravel()
        if len(fresh) not in (1, rows):
            raise ShapeError(
                f"episode_start: got {len(fresh)} flags for {rows} observations; give one for each"
            )
        for number, target in enumerate(targets):
            target[...] = 0 if state is None else state[number]
            target[np.broadcast_to(fresh, rows)] = 0

    def store(self, ids: Sequence[Hashable], sources: Sequence[Array]) -> None:
        """Keep a copy of the next state."""
        self.following = tuple(source.copy() for source in sources)


def _checked(seed: object) -> int:
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise UsageError(f"{seed!r} is no seed; give a whole number from 0 up")
    return int(seed)


def _generator(seed: int, key: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(key,)))


class NoiseStreams:
    """A stream for each agent that was given a seed, and one that all the others share."""

    def __init__(self, seed: int) -> None:
        self.shared = _generator(_checked(seed), _SHARED)
        self.own: dict[Hashable, Stream] = {}

    def start(self, ids: Sequence[Hashable] | None, seeds: Iterable[int | None]) -> None:
        """`forget`, then begin a stream for each seed that is not None. The ids default to 0, 1, 2, ..."""
        listed = list(seeds) if np.iterable(seeds) else None
        if listed is None or (ids is not None and len(ids) != len(listed)):
            raise UsageError(f"seeds: got {repr(seeds)[:80]}; give a list with a seed for each id")
        pairs = zip(range(len(listed)) if ids is None else ids, listed, strict=True)
        streams = {agent: _checked(seed) for agent, seed in pairs if seed is not None}
        self.forget(ids)
        self.own.update(streams)

    def forget(self, ids: Iterable[Hashable] | None) -> None:
        """Drop these agents' streams, or everyone's."""
        for agent in list(self.own) if ids is None else ids:
            self.own.pop(agent, None)

    def fill(self, ids: Sequence[Hashable], targets: Sequence[tuple[NoiseKind, Array]]) -> None:
        """Draw a row of each target for each agent."""
        streams = [self.stream_of(agent) for agent in ids] if self.own else []
        for kind, target in targets:
            if not streams:
                target[...] = draw(kind, self.shared, target.shape, target.dtype)
            for row, stream in enumerate(streams):
                target[row] = draw(kind, stream, target.shape[1:], target.dtype)

    def stream_of(self, agent: Hashable) -> np.random.Generator:
        """An agent's own generator, or else the shared one."""
        stream = self.own.get(agent, self.shared)
        if isinstance(stream, int):
            stream = self.own[agent] = _generator(stream, _OWN)
        return stream
