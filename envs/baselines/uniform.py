"""Random play: every legal choice, and every point of a bounded Box, is as likely as any other."""

import copy
import hashlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from policyrunner.agents.spaces import Space, assemble, branches, leaves, paths, shape_of, size_of, starts
from policyrunner.agents.spaces import unsupported as other_entries
from policyrunner.envs.baselines.base import BaselinePlayer, Seat
from policyrunner.envs.batches import Batch, Flags, allocate
from policyrunner.tensors import Array

# Envs often write the largest number of their type for "no bound".
_NO_BOUND = {"f": 1e30, "i": 2**31 - 1, "u": 2**32 - 1, "b": 2}


class RandomPlayer(BaselinePlayer):
    """Each id draws as many numbers in every step, whatever the masks, so seeds pair across envs too."""

    def __init__(self, name: str, address: str | None, seat: Seat) -> None:
        super().__init__(name, address, seat)
        actions = seat.actions
        self._leaves = leaves(actions)
        self._others = copy.deepcopy(other_entries(actions))  # sampling seeds them, and they are the env's
        self._keys = list(paths(actions))
        self._parts = {
            key: _Range(leaf) if isinstance(leaf, spaces.Box) else _Choices(leaf)
            for key, leaf in self._leaves.items()
        }
        self._width = sum(map(size_of, self._leaves.values()))

    def describe(self) -> dict[str, Any]:
        fingerprint = hashlib.sha256(repr((self.name, self.recipe)).encode()).hexdigest()
        return super().describe() | {"baseline": "random", "fingerprint": fingerprint}

    def _act(self, obs: Batch, ids: Sequence[Hashable], masks: Flags | None) -> Batch:
        streams = [self._noise.stream_of(id) for id in ids]
        drawn = np.empty((len(ids), self._width))
        for stream, row in zip(streams, drawn, strict=True):
            stream.random(out=row)
        return assemble(self.action_space, self._entries(streams, drawn, masks))

    def _entries(
        self, streams: list[np.random.Generator], drawn: Array, masks: Flags | None
    ) -> Iterator[Any]:
        for key in self._keys:
            if (part := self._parts.get(key)) is None:
                yield _sampled(self._others[key], streams)
                continue
            own, drawn = drawn[:, : part.size], drawn[:, part.size :]
            if isinstance(part, _Range):
                values = part.points(own, streams)
            else:
                values = part.choices(own, masks)
                masks = None if masks is None else masks[:, part.flags :]
            leaf = self._leaves[key]
            yield values.astype(leaf.dtype).reshape(len(streams), *shape_of(leaf))


class _Choices:
    """The branches of a discrete leaf."""

    def __init__(self, leaf: Space) -> None:
        self._counts, self._starts = np.array(branches(leaf)), starts(leaf)
        self._firsts = np.cumsum(self._counts) - self._counts
        self.size, self.flags = len(self._counts), int(self._counts.sum())

    def choices(self, drawn: Array, masks: Flags | None) -> Batch:
        """`masks` begin with this leaf's flags."""
        if masks is None:
            return (drawn * self._counts).astype(np.int64) + self._starts
        masks = masks[:, : self.flags]
        legal = np.add.reduceat(masks, self._firsts, axis=1, dtype=np.int64)
        before = np.cumsum(legal).reshape(legal.shape) - legal  # legal choices of earlier rows and branches
        places = np.flatnonzero(masks)[before + (drawn * legal).astype(np.int64)]
        return places % self.flags - self._firsts + self._starts


class _Range:
    """A Box. An entry without bounds is standard normal, and one with a single bound is half of that."""

    def __init__(self, box: spaces.Box) -> None:
        self.size, self._is_whole = size_of(box), box.dtype.kind != "f"
        self._low, self._high = (bound.astype(np.float64).ravel() for bound in (box.low, box.high))
        far = _NO_BOUND[box.dtype.kind]
        self._has_low, self._has_high = self._low > -far, self._high < far
        self._is_closed = self._has_low & self._has_high
        self._is_open = not self._is_closed.all()
        self._base = np.where(self._has_low, self._low, np.where(self._has_high, self._high, 0))
        self._span = np.where(self._is_closed, self._high, self._base) - self._base + self._is_whole

    def points(self, drawn: Array, streams: list[np.random.Generator]) -> Batch:
        offsets = drawn * self._span
        if self._is_whole:
            offsets = np.floor(offsets)
        if self._is_open:
            normal = np.array([stream.standard_normal(self.size) for stream in streams])
            normal = np.round(normal) if self._is_whole else normal
            away = np.where(self._has_low, abs(normal), np.where(self._has_high, -abs(normal), normal))
            offsets = np.where(self._is_closed, offsets, away)
        return np.minimum(self._base + offsets, self._high)


def _sampled(space: Space, streams: list[np.random.Generator]) -> Batch:
    """A space that no tensor can hold, such as Text, samples itself."""
    batch = allocate(space, len(streams))
    for row, stream in enumerate(streams):
        space.seed(int(stream.integers(2**31)))
        batch[row] = space.sample()
    return batch
