"""The arrays that a program works on, and how one step's function is handed them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from policyrunner.policies.compiler.instructions import BOOL, INT64, Code, DType, Index, Pointer, Value
from policyrunner.policies.compiler.operations import Operation, RowConstant
from policyrunner.policies.compiler.schedule import FusedStep
from policyrunner.tensors import Array


class Machine(NamedTuple):
    """The vector registers that loops are shaped for."""

    vector_bytes: int
    registers: int


PLAIN = Machine(0, 1)  # simple loops over a single row, which a later compiler shapes


@dataclass(eq=False)
class Buffer:
    dtype: DType
    size: int  # in elements, for one row

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(eq=False)
class Argument(Buffer):
    """One of the caller's arrays: its inputs, then its outputs."""

    index: int


@dataclass(eq=False)
class Constant(Buffer):
    """Weights or a table. They are written straight to their place, so large ones need no copy on the way."""

    name: str
    fill: Callable[[Array], object]  # given `size` zeros


@dataclass(eq=False)
class Temporary(Buffer):
    """Room for what passes between steps: for each row of a block, or with `single` for one at a time."""

    single: bool


class Address(NamedTuple):
    """The element `start` of the first row that a call works on."""

    buffer: Buffer
    start: int
    stride: int  # from row to row


class Fact(Enum):
    """What a function can be told besides its arrays."""

    ROWS = auto()  # how many it is to compute
    FIRST = auto()  # the first one's place in the batch
    BATCH = auto()  # how many the caller's arrays have
    BACKWARDS = auto()  # a bool that changes with every block
    FAULT = auto()  # the address of an int64, for the number of a failed check


class MemoryMap:
    """The home of each result: one of the caller's arrays, a temporary, or a constant.

    A temporary is used again after its last reader, to stay in the cache. Not so one for a block whose last
    reader takes single rows: the later rows are still to be read when the first has gone through.
    """

    def __init__(self, steps: Sequence[FusedStep], arguments: dict[Operation, Argument]) -> None:
        self.homes: dict[Operation, Buffer] = dict(arguments)
        self.temporaries: list[Temporary] = []
        self.constants: list[Constant] = []
        self._tables: dict[bytes, Constant] = {}
        last_reader = {source: step for step in steps for source in step.reads}
        free: list[Temporary] = []
        for step in steps:
            if (result := step.result) not in self.homes:
                single = step.single and last_reader.get(result, step).single
                self.homes[result] = self._temporary(result, single, free)
            for source in dict.fromkeys(step.reads):
                home = self.homes.get(source)
                if last_reader[source] is step and isinstance(home, Temporary) and home.single == step.single:
                    free.append(home)

    def _temporary(self, result: Operation, single: bool, free: list[Temporary]) -> Temporary:
        """The smallest free one that is large enough, or else the largest, grown."""
        if alike := [room for room in free if (room.dtype, room.single) == (result.dtype, single)]:
            free.remove(
                found := min(alike, key=lambda room: (room.size < result.size, abs(room.size - result.size)))
            )
            found.size = max(found.size, result.size)
            return found
        self.temporaries.append(Temporary(result.dtype, result.size, single))
        return self.temporaries[-1]

    def address(self, operation: Operation, start: int) -> Address:
        if isinstance(operation, RowConstant):
            if operation not in self.homes:
                self.homes[operation] = self.copy("constant", operation.array)
            return Address(self.homes[operation], start, 0)
        return Address(self.homes[operation], start, operation.size)

    def add(
        self, name: str, shape: tuple[int, ...], dtype: DType, fill: Callable[[Array], object]
    ) -> Constant:
        self.constants.append(Constant(dtype, math.prod(shape), name, lambda flat: fill(flat.reshape(shape))))
        return self.constants[-1]

    def copy(self, name: str, array: Array) -> Constant:
        return self.add(name, array.shape, array.dtype, lambda place: np.copyto(place, array))

    def table(self, positions: Array) -> Constant:
        """Positions in the narrowest type that holds them, and once for all steps."""
        key = positions.astype(np.int32).tobytes()
        if key not in self._tables:
            small = positions.min() >= 0 and positions.max() < 2**16
            self._tables[key] = self.copy("positions", positions.astype(np.uint16 if small else np.int32))
        return self._tables[key]


@dataclass(frozen=True)
class StoredRows:
    """A result in memory, from the call's first row on."""

    first: Pointer
    stride: int

    def __getitem__(self, row: Index) -> Pointer:
        return self.first + row * self.stride if self.stride else self.first


class Kernel:
    """A step's function, with what to call it with. It is handed each address, so like steps share code."""

    def __init__(self, name: str, step: FusedStep, memory: MemoryMap, machine: Machine) -> None:
        self.name, self.step, self.memory, self.machine = name, step, memory, machine
        self.code = Code()
        self.arguments: list[Address | Fact] = []
        self.count: Index = 1 if step.single or machine == PLAIN else self.told(Fact.ROWS)

    def told(self, fact: Fact) -> Value:
        self.arguments.append(fact)
        return self.code.number(fact.name.lower(), BOOL if fact is Fact.BACKWARDS else INT64)

    def fault(self) -> Pointer:
        self.arguments.append(Fact.FAULT)
        return self.code.pointer("fault", INT64)

    def take(self, name: str, address: Address) -> Pointer:
        self.arguments.append(address)
        return self.code.pointer(name, address.buffer.dtype)

    def constant(self, constant: Constant) -> Pointer:
        return self.take(constant.name, Address(constant, 0, 0))

    def table(self, positions: Array) -> Pointer:
        return self.constant(self.memory.table(positions))

    def rows(self, operation: Operation, start: int = 0) -> StoredRows:
        """A result, from that element of each row on."""
        address = self.memory.address(operation, start)
        return StoredRows(self.take("y" if operation is self.step.result else "x", address), address.stride)

    def sequence(self, numbers: Array) -> Callable[[Index], Index]:
        """The i-th of some numbers: computed if they are evenly spaced, else read from a table."""
        first, step = int(numbers[0]), int(numbers[1] - numbers[0]) if numbers.size > 1 else 0
        if (np.diff(numbers) == step).all():
            return lambda i: i * step + first if step else first
        table = self.table(numbers)
        return lambda i: (table + i).load().as_index()
