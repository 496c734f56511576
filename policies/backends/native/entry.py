"""A plan as one LLVM module: its kernels, the loop over blocks of rows, and the entry that Python calls.

Every stage gets a table of addresses: the slots below, then the part's inputs, then its outputs. The batch is
worked off in blocks of rows. The scratch holds the temporaries for single rows, and then a block of the rest.
"""

import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from enum import IntEnum

from policyrunner.policies.compiler.codegen.dense import TILE_HEIGHTS
from policyrunner.policies.compiler.codegen.memory import Address, Argument, Buffer, Fact, Kernel, Temporary
from policyrunner.policies.compiler.codegen.plan import Plan
from policyrunner.policies.compiler.render.llvm import Function, Target, Typed, integer, render
from policyrunner.policies.errors import UnsupportedError
from policyrunner.tensors import Array
from policyrunner.tensors.allocator import ALIGNMENT, aligned

ENTRY = "policyrunner_entry"
MOST_LINES = 60_000  # of IR: a few seconds of compiling, and ten times what a large policy needs
MOST_POOL_BYTES = 2**30  # weights that many layers share are packed for each of them
STEPS_PER_STAGE = 16  # keeps LLVM's time linear in the length of the program
BLOCK_ROWS = 48
BLOCK_BYTES = 2**19  # of scratch; wide rows get a shorter block

_TABLE = Typed("ptr", "%table")


class TableSlot(IntEnum):
    FAULT = 0  # no address: the number of a failed check, or 0
    FRAME = 1
    POOL = 2
    SCRATCH = 3
    ARRAYS = 4


class Frame(IntEnum):
    """The int64 numbers that describe one bound call."""

    START = 0  # the first row to compute
    STOP = 1
    BATCH = 2  # the rows that the arrays have
    CAPACITY = 3  # the rows that the scratch has
    BLOCKS = 4  # how many it has worked off, in all calls so far


@dataclass(frozen=True)
class Module:
    """The IR of a program, and what is needed to run it."""

    source: str
    imports: frozenset[str]  # functions of Python and of the C library
    pool: Array  # the constants
    complaints: list[str]  # for faults 1 and up
    block_rows: int
    scratch_for_single: int  # in bytes
    scratch_per_row: int
    work_per_row: int  # roughly in multiplications


def write_module(plan: Plan, arrays: int, target: Target) -> Module:
    """The module for a plan with that many inputs and outputs."""
    return _ModuleWriter(plan, target).write(arrays)


def _side_by_side(buffers: Sequence[Buffer]) -> tuple[dict[Buffer, int], int]:
    """An offset for each, on a cache line of its own, and the bytes that all take."""
    *offsets, total = 0, *itertools.accumulate(each.nbytes + -each.nbytes % ALIGNMENT for each in buffers)
    return dict(zip(buffers, offsets, strict=True)), total


def _slot(function: Function, slot: int) -> Typed:
    return function.offset(_TABLE, "ptr", integer(slot))


def _frame(function: Function, entry: Frame) -> Typed:
    return function.offset(function.load("ptr", _slot(function, TableSlot.FRAME)), "i64", integer(entry))


class _ModuleWriter:
    def __init__(self, plan: Plan, target: Target) -> None:
        self.plan, self.target = plan, target
        self.functions: dict[tuple[str, str], str] = {}  # names by parameters and body
        self.declarations: dict[str, str] = {}
        self.lines = 0
        self.pooled, self.pool_bytes = _side_by_side(plan.constants)
        self.singles, self.single_bytes = _side_by_side([room for room in plan.temporaries if room.single])
        self.blocked, self.row_bytes = _side_by_side([room for room in plan.temporaries if not room.single])

    def write(self, arrays: int) -> Module:
        plan, block_rows = self.plan, _block_rows(self.row_bytes, self.pool_bytes)
        runs = itertools.groupby(plan.kernels, lambda kernel: kernel.step.single)
        stages = [(single, self._stages(list(kernels))) for single, kernels in runs]
        source = self._source(_entry(stages, arrays, block_rows))
        imports = frozenset(name for name in self.declarations if not name.startswith("llvm."))
        pool = aligned(self.pool_bytes)
        for constant in plan.constants:
            constant.fill(pool[self.pooled[constant] :][: constant.nbytes].view(constant.dtype))
        scratch = self.single_bytes, self.row_bytes
        return Module(source, imports, pool, plan.complaints, block_rows, *scratch, plan.work_per_row)

    def _define(self, function: Function) -> str:
        """Add a function and give its name. Like steps come out the same, and share theirs."""
        self.declarations |= function.declarations
        key = function.parameters, "\n".join(function.lines)
        if key not in self.functions:
            self.functions[key] = f"step{len(self.functions)}"
            self.lines += len(function.lines)
        if self.lines > MOST_LINES or self.pool_bytes > MOST_POOL_BYTES:
            raise UnsupportedError("it is too large to compile in reasonable time and memory")
        return self.functions[key]

    def _source(self, entry: Function) -> str:
        self.declarations |= entry.declarations
        definitions = [f"define ptr @{ENTRY}({entry.parameters}) {{", *entry.lines, "}"]
        for (parameters, body), name in self.functions.items():
            definitions += [f"define internal void @{name}({parameters}) nounwind {{", body, "}"]
            del self.declarations[name]
        return "\n".join([*self.declarations.values(), *definitions])

    def _stages(self, kernels: Sequence[Kernel]) -> list[str]:
        """Functions that do nothing but call kernels, for `count` rows from the block's row `row` on."""
        names = []
        for start in range(0, len(kernels), STEPS_PER_STAGE):
            stage = _Stage(self)
            for kernel in kernels[start : start + STEPS_PER_STAGE]:
                name = self._define(render(kernel.code, self.target))
                stage.call(name, "void", *map(stage.argument, kernel.arguments))
            stage.write("ret void")
            names.append(self._define(stage))
        return names


class _Stage(Function):
    def __init__(self, module: _ModuleWriter) -> None:
        self.first, self.row, self.count = (Typed("i64", f"%{name}") for name in ("first", "row", "count"))
        super().__init__(*map(str, (_TABLE, self.first, self.row, self.count)))
        self.module = module
        self.scratch = self.load("ptr", _slot(self, TableSlot.SCRATCH))
        self.capacity = self.load("i64", _frame(self, Frame.CAPACITY))

    def argument(self, wanted: Address | Fact) -> Typed:
        match wanted:
            case Fact.ROWS:
                return self.count
            case Fact.FIRST:
                return self.first
            case Fact.BATCH:
                return self.load("i64", _frame(self, Frame.BATCH))
            case Fact.BACKWARDS:
                return self.assign("i1", f"trunc {self.load('i64', _frame(self, Frame.BLOCKS))} to i1")
            case Fact.FAULT:
                return _slot(self, TableSlot.FAULT)
        return self._address(*wanted)

    def _address(self, buffer: Buffer, start: int, stride: int) -> Typed:
        module, itemsize = self.module, buffer.dtype.itemsize
        moves: list[tuple[Typed, int]] = []  # so many times so many bytes
        if isinstance(buffer, Argument):
            address, fixed = self.load("ptr", _slot(self, TableSlot.ARRAYS + buffer.index)), 0
            moves = [(self.first, stride * itemsize)]
        elif not isinstance(buffer, Temporary):
            address, fixed = self.load("ptr", _slot(self, TableSlot.POOL)), module.pooled[buffer]
        elif buffer.single:
            address, fixed = self.scratch, module.singles[buffer]
        else:
            address, fixed = self.scratch, module.single_bytes
            moves = [(self.capacity, module.blocked[buffer]), (self.row, stride * itemsize)]
        for count, size in moves:
            address = self.offset(address, "i8", self.operate("mul", count, size)) if size else address
        return self.offset(address, "i8", integer(fixed + start * itemsize))


def _entry(stages: Sequence[tuple[bool, list[str]]], arrays: int, block_rows: int) -> Function:
    """A C function for Python, bound to a tuple that has an array for each slot of the table.

    It calls each list of stages for single rows if it is marked so, and else for the whole block.
    In the place of the fault it has a tuple: None to return, then for each fault a function that raises.
    """
    bound, slots = Typed("ptr", "%bound"), TableSlot.ARRAYS + arrays
    entry = Function(str(bound), "ptr %unused")
    entry.write(f"{_TABLE.text} = alloca ptr, i32 {slots}")
    fault = _slot(entry, TableSlot.FAULT)
    entry.write(f"store i64 0, {fault}")
    for slot in range(TableSlot.FRAME, slots):
        # As numpy's own PyArray_DATA does: the address of the data comes right after the object's head.
        array = entry.call("PyTuple_GetItem", "ptr", bound, integer(slot))
        data = entry.load("ptr", entry.offset(array, "i8", integer(object.__basicsize__)))
        entry.write(f"store {data}, {_slot(entry, slot)}")

    thread = entry.call("PyEval_SaveThread", "ptr")
    start, stop = (entry.load("i64", _frame(entry, end)) for end in (Frame.START, Frame.STOP))
    with entry.loop(start, stop, block_rows) as first:
        count = entry.least(entry.operate("sub", stop, first), integer(block_rows))
        for single, names in stages:
            with entry.loop(integer(0), count, 1) if single else nullcontext(integer(0)) as row:
                rows = entry.operate("add", first, row), row, integer(1) if single else count
                for name in names:
                    entry.call(name, "void", _TABLE, *rows)
        blocks = _frame(entry, Frame.BLOCKS)
        entry.write(f"store {entry.operate('add', entry.load('i64', blocks), 1)}, {blocks}")
    entry.call("PyEval_RestoreThread", "void", thread)

    faults, number = (
        entry.call("PyTuple_GetItem", "ptr", bound, integer(TableSlot.FAULT)),
        entry.load("i64", fault),
    )
    outcome = entry.call("PyTuple_GetItem", "ptr", faults, number)
    with entry.when(entry.operate("icmp eq", number, 0)):
        entry.call("Py_IncRef", "void", outcome)
        entry.write(f"ret {outcome}")
    entry.write(f"ret {entry.call('PyObject_CallNoArgs', 'ptr', outcome)}")
    return entry


def _block_rows(row_bytes: int, pool_bytes: int) -> int:
    """As many rows as may share the cache, in whole tiles if possible. Each block fetches all weights."""
    rows = max(1, min(BLOCK_ROWS, max(BLOCK_BYTES, pool_bytes // 4) // max(row_bytes, 1)))
    return rows - rows % TILE_HEIGHTS[0] or rows
