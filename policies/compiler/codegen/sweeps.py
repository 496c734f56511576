"""The loops of every step but the layers. Each takes one row at a time, in vectors along the row."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from policyrunner.policies.compiler.codegen.memory import Address, Argument, Fact, Kernel
from policyrunner.policies.compiler.instructions import INT64, Index, Pointer, Value, length_for, select
from policyrunner.policies.compiler.operations import (
    PARTS,
    Lookup,
    Operation,
    Reduce,
    RowInput,
    View,
    source_of,
)
from policyrunner.policies.compiler.schedule import Formula
from policyrunner.tensors import Array, TensorSpec

SHORTEST_RUN = 4  # rather than cut a row into shorter runs, fetch the awkward operand one by one
LONG_CHAINS = range(12, 25)  # instructions, as of an activation: worth the code of four vectors at a time


def _longest_run(positions: Array, step: int) -> int:
    """The greatest length that cuts positions into equal runs, in each of which they advance by `step`."""
    breaks = np.flatnonzero(np.diff(positions) != step) + 1
    return int(np.gcd.reduce(breaks, initial=positions.size))


def _reader(kernel: Kernel, leaf: Operation, run: int) -> Callable[[Index, Index, Index, int], Value]:
    """A function that loads `count` elements of a leaf, given the row, the run and the offset in that."""
    source, positions = source_of(leaf)
    rows, positions = kernel.rows(source, int(first := positions.min())), positions - first
    if _longest_run(positions, 1) % run == 0:
        start = kernel.sequence(positions[::run])
        return lambda row, i, offset, count: (rows[row] + start(i) + offset).load(count)
    if _longest_run(positions, 0) % run == 0:
        start = kernel.sequence(positions[::run])
        return lambda row, i, offset, count: (rows[row] + start(i)).load().splat(count)
    table = kernel.table(positions)
    return lambda row, i, offset, count: rows[row].gather(table + i * run + offset, count)


class _Evaluator:
    """Evaluates a formula on part of a run."""

    def __init__(self, kernel: Kernel, formula: Formula, run: int) -> None:
        self.code, self.formula = kernel.code, formula
        self.readers = {leaf: _reader(kernel, leaf, run) for leaf in formula.leaves}

    def __call__(self, row: Index, i: Index, offset: Index, count: int) -> Value:
        leaves = {leaf: read(row, i, offset, count) for leaf, read in self.readers.items()}
        return self.formula.evaluate(self.code, count, leaves)


def _vector_length(kernel: Kernel, itemsize: int) -> int:
    return max(kernel.machine.vector_bytes // itemsize, 1)


def write_formula(kernel: Kernel, formula: Formula, positions: Array) -> None:
    """Put a formula's elements at these positions of the step's result."""
    code, run = kernel.code, _longest_run(positions, 1)
    for leaf in formula.leaves:
        shared = max(math.gcd(run, _longest_run(source_of(leaf)[1], step)) for step in (0, 1))
        run = shared if shared >= SHORTEST_RUN else run
    evaluate, start = _Evaluator(kernel, formula, run), kernel.sequence(positions[::run] - positions[0])
    target = kernel.rows(kernel.step.result, int(positions[0]))
    widest = max(operation.dtype.itemsize for operation in (formula.result, *formula.maps, *formula.leaves))
    length = _vector_length(kernel, max(widest, 4))
    if length > 1 and run % (4 * length) == 0 and formula.instructions in LONG_CHAINS:
        length *= 4
    with code.loop(0, kernel.count) as row, code.loop(0, positions.size // run, name="run") as runs:
        destination = target[row.index] + start(runs.index)
        for offset, count in code.chunks(run, length):
            (destination + offset).store(evaluate(row.index, runs.index, offset, count))


def fold(combine: Callable[[Value, Value], Value], vectors: Sequence[Value]) -> Value:
    """For each vector one element: its first half combined with its second, and so on until one is left."""
    count, parts = len(vectors), vectors[0].length
    while parts := parts // 2:
        length = vectors[0].length * min(len(vectors), 2)
        halves = [[i for i in range(length) if i // parts % 2 == side] for side in (0, 1)]
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[0].like(0)], strict=False)
        vectors = [combine(*(a.shuffle(half, b) for half in halves)) for a, b in pairs]
    return vectors[0].shuffle(range(count))


def write_reduction(kernel: Kernel, reduction: Reduce, formula: Formula) -> None:
    """Combine each run of a formula in `PARTS` interleaved parts, and then fold those."""
    if isinstance(view := formula.result, View) and _longest_run(view.positions, 1) < SHORTEST_RUN:
        by_term = view.positions.reshape(reduction.size, -1).T.ravel()
        if (abreast := math.gcd(reduction.size, _longest_run(by_term, 1))) >= SHORTEST_RUN:
            return _reduce_abreast(kernel, reduction, replace(view, positions=by_term), abreast)
    return _reduce_along(kernel, reduction, formula)


def _reduce_abreast(kernel: Kernel, reduction: Reduce, terms: View, abreast: int) -> None:
    """Where so many runs lie side by side, as an image's channels do, each part is a vector across them."""
    code, run, groups = kernel.code, terms.size // reduction.size, reduction.size // abreast
    evaluate, target = _Evaluator(kernel, Formula(terms), abreast), kernel.rows(reduction)
    whole = run - run % PARTS

    def taking(parts: list[Value], first: Index) -> list[Value]:
        """Each part with one more term, from the first on."""
        places = ((first + i) * groups + group.index for i in range(len(parts)))
        return list(map(reduction.combine, parts, (evaluate(row.index, i, offset, count) for i in places)))

    with code.loop(0, kernel.count) as row, code.loop(0, groups, name="run") as group:
        for offset, count in code.chunks(abreast, _vector_length(kernel, max(terms.dtype.itemsize, 4))):
            parts = [code.constant(reduction.neutral, reduction.dtype, count)] * min(PARTS, length_for(run))
            if whole:
                with code.loop(0, whole, PARTS, parts, name="k") as chunk:
                    chunk.carried = taking(chunk.carried, chunk.index)
                parts = chunk.carried
            parts[: run - whole] = taking(parts[: run - whole], whole)
            while half := len(parts) // 2:
                parts = list(map(reduction.combine, parts[:half], parts[half:]))
            (target[row.index] + group.index * abreast + offset).store(parts[0])


def _reduce_along(kernel: Kernel, reduction: Reduce, formula: Formula) -> None:
    """The parts of one run are the places of one vector."""
    code, run = kernel.code, formula.result.size // reduction.size
    evaluate, target = _Evaluator(kernel, formula, run), kernel.rows(reduction)
    length = min(PARTS, length_for(run))  # further parts would stay neutral
    whole = run - run % length
    with code.loop(0, kernel.count) as row, code.loop(0, reduction.size, name="run") as runs:
        total = code.constant(reduction.neutral, reduction.dtype, length)
        if whole:
            with code.loop(0, whole, length, [total], name="k") as chunk:
                vector = evaluate(row.index, runs.index, chunk.index, length)
                chunk.carried = [reduction.combine(chunk.carried[0], vector)]
            (total,) = chunk.carried
        if run > whole:
            rest = evaluate(row.index, runs.index, whole, run - whole)
            total = reduction.combine(total, rest.filled(length, reduction.neutral))
        (target[row.index] + runs.index).store(fold(reduction.combine, [total]))


def _copy(kernel: Kernel, source: Pointer, destination: Pointer, size: int) -> None:
    for offset, count in kernel.code.chunks(size, _vector_length(kernel, source.dtype.itemsize)):
        (destination + offset).store((source + offset).load(count))


def write_lookup(kernel: Kernel, lookup: Lookup, fault: int) -> None:
    """Copy the runs that the indices pick. One out of range reports the fault, and reads the first run."""
    code, run = kernel.code, lookup.size // lookup.starts.size
    table, indices = map(kernel.rows, lookup.operands)
    start, target, report = kernel.sequence(lookup.starts), kernel.rows(lookup), kernel.fault()
    with code.loop(0, kernel.count) as row, code.loop(0, lookup.starts.size, name="run") as runs:
        index = (indices[row.index] + runs.index).load().cast(INT64)
        index = select(index < 0, index + lookup.extent, index)
        valid = (index >= 0) & (index < lookup.extent)
        with code.when(~valid):
            report.store(code.index(fault))
        source = table[row.index] + start(runs.index) + select(valid, index, 0).as_index() * lookup.stride
        _copy(kernel, source, target[row.index] + runs.index * run, run)


def write_transfer(kernel: Kernel, argument: Argument, spec: TensorSpec) -> None:
    """Copy between the step's result and a caller's array whose batch axis is not in front, or absent."""
    code, shape, rows = kernel.code, spec.at(1), kernel.rows(kernel.step.result)
    planes = math.prod(shape[: spec.batch_axis or 0])
    run = math.prod(shape) // planes
    array = kernel.take("array", Address(argument, 0, 0))
    first, batch = kernel.told(Fact.FIRST), kernel.told(Fact.BATCH)
    with code.loop(0, kernel.count) as row, code.loop(0, planes) as plane:
        ours, theirs = rows[row.index] + plane.index * run, array
        if spec.batch_axis is not None:
            theirs += (batch * plane.index + first + row.index) * run
        _copy(kernel, *((theirs, ours) if isinstance(kernel.step.result, RowInput) else (ours, theirs)), run)
