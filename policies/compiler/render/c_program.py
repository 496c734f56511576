"""A plan as the parts of a C file: its constants, its functions and their calls."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from policyrunner.policies.compiler.codegen.memory import Address, Argument, Buffer, Fact, Kernel
from policyrunner.policies.compiler.codegen.plan import Plan
from policyrunner.policies.compiler.render.c import initializer, render, type_name


class ProgramText:
    """The definitions and the calls of a plan for plain loops.

    `arguments` are expressions for the plan's arrays. The calls find the temporaries, and an array `fault` of
    one int64, as members of `*work`.
    """

    def __init__(self, plan: Plan, prefix: str, arguments: Sequence[str]) -> None:
        self._prefix, self._arguments = prefix, arguments
        self._counts: Counter[str] = Counter()
        self._names: dict[str, str] = {}  # of the functions, by their parameters and body
        self.functions: list[str] = []
        self.temporaries = {f"buffer{number}": room for number, room in enumerate(plan.temporaries, 1)}
        self._places: dict[Buffer, str] = {room: f"work->{name}" for name, room in self.temporaries.items()}
        self.constants = []
        for constant in plan.constants:
            name = self._places[constant] = self._numbered(constant.name)
            constant.fill(array := np.zeros(constant.size, constant.dtype))
            kind = type_name(constant.dtype)
            self.constants.append(f"static const {kind} {name}[{constant.size}] = {initializer(array)};")
        self.flash = sum(constant.nbytes for constant in plan.constants)
        self.stack = 0  # bytes, for the arrays of the hungriest function
        self.calls = [self._call(kernel) for kernel in plan.kernels]

    def _numbered(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{self._prefix}_{stem}{self._counts[stem]}"

    def _call(self, kernel: Kernel) -> str:
        text, stack = render(kernel.code, self._prefix)
        self.stack = max(self.stack, stack)
        step = kernel.step
        operations = [step.operation, *(each for formula in step.formulas for each in formula.maps)]
        in_order = sorted(operations, key=lambda operation: operation.created)
        origins = ", ".join(dict.fromkeys(operation.origin for operation in in_order if operation.origin))
        remark = f"/* {origins} */" if origins else ""
        if text not in self._names:
            name = self._names[text] = self._numbered(kernel.name)
            self.functions.append(f"{remark}\n{self._prefix.upper()}_STEP void {name}{text}".lstrip())
        return f"{self._names[text]}({', '.join(map(self._argument, kernel.arguments))}); {remark}".rstrip()

    def _argument(self, wanted: Address | Fact) -> str:
        if isinstance(wanted, Fact):
            assert wanted is Fact.FAULT, "plain loops are told nothing else"
            return "work->fault"
        buffer = wanted.buffer
        place = self._arguments[buffer.index] if isinstance(buffer, Argument) else self._places[buffer]
        return f"{place} + {wanted.start}" if wanted.start else place
