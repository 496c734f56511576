"""Lays out a plan's intermediate values in one block of scratch memory, reusing what is no longer read."""

from collections import defaultdict
from dataclasses import dataclass

from policyrunner.policies.backends.base import Scratch
from policyrunner.tensors import Array
from policyrunner.tensors.allocator import ALIGNMENT


@dataclass
class Slot:
    """A stretch of scratch memory that values take turns to live in."""

    index: int
    batched: bool  # whether `nbytes` is for each row of the batch
    nbytes: int

    def size(self, batch: int) -> int:
        return self.nbytes * batch if self.batched else self.nbytes


class Layout:
    """The slots of one plan. Their number does not depend on the batch size; only their sizes do."""

    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self._free: defaultdict[tuple[bool, int], list[Slot]] = defaultdict(list)

    def take(self, nbytes: int, batched: bool) -> Slot:
        """The last slot released of about this size (it is likeliest to be in cache), or a new one."""
        if free := self._free[batched, nbytes.bit_length()]:
            free[-1].nbytes = max(free[-1].nbytes, nbytes)
            return free.pop()
        self.slots.append(Slot(len(self.slots), batched, nbytes))
        return self.slots[-1]

    def release(self, slot: Slot) -> None:
        self._free[slot.batched, slot.nbytes.bit_length()].append(slot)

    def largest(self, batch: int) -> int:
        """The bytes of the largest slot."""
        return max((slot.size(batch) for slot in self.slots), default=0)

    def carve(self, batch: int, scratch: Scratch) -> list[Array]:
        """The bytes of each slot.

        Slots never touch: some numpy versions take adjacent arrays for overlapping ones, and then switch
        to a scalar loop that rounds differently.
        """
        starts = [0]
        for slot in self.slots:
            starts.append(starts[-1] + (slot.size(batch) // ALIGNMENT + 1) * ALIGNMENT)
        block = scratch(starts[-1])
        return [
            block[start : start + slot.size(batch)] for start, slot in zip(starts, self.slots, strict=False)
        ]
