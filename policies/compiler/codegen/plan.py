"""A whole program: the function of each step, in order, and the memory between them."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from policyrunner.policies.compiler.codegen import dense, sweeps
from policyrunner.policies.compiler.codegen.memory import (
    PLAIN,
    Argument,
    Constant,
    Fact,
    Kernel,
    Machine,
    MemoryMap,
    Temporary,
)
from policyrunner.policies.compiler.operations import (
    BatchSize,
    Dense,
    Join,
    Lookup,
    Map,
    Operation,
    Reduce,
    RowInput,
    RowTensor,
    positions_in,
)
from policyrunner.policies.compiler.schedule import FusedStep, schedule
from policyrunner.tensors import TensorSpec


@dataclass(frozen=True)
class Plan:
    """To run it, call each kernel in turn. Those of `single` steps lie together, and take one row a call."""

    kernels: list[Kernel]
    constants: list[Constant]
    temporaries: list[Temporary]
    complaints: list[str]  # for faults 1 and up
    work_per_row: int  # roughly in multiplications


def write_plan(arrays: Sequence[TensorSpec], results: Sequence[RowTensor], machine: Machine) -> Plan:
    """Write the program that computes these results. The arrays are its inputs, then its outputs."""
    writers = _distinct(results)
    steps = schedule(writers)
    indices = {step.result: step.result.index for step in steps if isinstance(step.result, RowInput)}
    arguments = {
        operation: Argument(operation.dtype, operation.size, index)
        for operation, index in (
            *indices.items(),
            *zip(writers, range(len(arrays))[-len(writers) :], strict=True),
        )
    }
    in_place = {
        operation: argument
        for operation, argument in arguments.items()
        if machine == PLAIN or _is_in_rows(arrays[argument.index], arrays)
    }
    memory, kernels = MemoryMap(steps, in_place), list[Kernel]()
    complaints: list[str] = []
    for step in steps:
        kernels += _write_step(step, memory, machine, complaints)
        if step.result in arguments and step.result not in in_place:
            kernels.append(kernel := Kernel("transfer", step, memory, machine))
            sweeps.write_transfer(kernel, arguments[step.result], arrays[arguments[step.result].index])
    return Plan(kernels, memory.constants, memory.temporaries, complaints, sum(map(_work, steps)))


def _distinct(results: Sequence[RowTensor]) -> list[Operation]:
    """For each result an operation of its own that writes it, which may have to be a copy."""
    found: list[Operation] = []
    for result in results:
        computed = isinstance(result.operation, Map | Reduce | Join | Dense | Lookup)
        found.append((result if computed and result.operation not in found else result.copied()).operation)
    return found


def _is_in_rows(spec: TensorSpec, arrays: Sequence[TensorSpec]) -> bool:
    """Whether one of the caller's arrays lies row after row, as the steps need it."""
    if spec.batch_axis is None:
        return all(other.batch_axis is None for other in arrays)
    return math.prod(spec.at(1)[: spec.batch_axis]) == 1


def _write_step(
    step: FusedStep, memory: MemoryMap, machine: Machine, complaints: list[str]
) -> Iterator[Kernel]:
    begin = functools.partial(Kernel, step=step, memory=memory, machine=machine)
    match operation := step.operation:
        case Map():
            sweeps.write_formula(kernel := begin("map"), step.formulas[0], positions_in(operation.size))
            yield kernel
        case Join():
            for formula, positions in zip(step.formulas, operation.positions, strict=True):
                sweeps.write_formula(kernel := begin("place"), formula, positions)
                yield kernel
        case Reduce():
            sweeps.write_reduction(kernel := begin("reduce"), operation, step.formulas[0])
            yield kernel
        case Lookup():
            complaints.append(operation.complaint)
            sweeps.write_lookup(kernel := begin("look_up"), operation, fault=len(complaints))
            yield kernel
        case Dense():
            dense.write_layer(kernel := begin("convolve" if operation.window else "dense"), operation)
            yield kernel
        case BatchSize():
            kernel = begin("count")
            batch = kernel.code.index(1) if machine == PLAIN else kernel.told(Fact.BATCH)
            target = kernel.rows(operation)
            with kernel.code.loop(0, kernel.count) as row:
                target[row.index].store(batch)
            yield kernel


def _work(step: FusedStep) -> int:
    if isinstance(step.operation, Dense):
        return step.operation.multiplications
    return sum(8 * formula.result.size * (1 + len(formula.maps)) for formula in step.formulas)
