"""Fusing a row program into steps."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from policyrunner.policies.compiler.instructions import Code, Value
from policyrunner.policies.compiler.operations import Dense, Join, Map, Operation, Reduce, RowConstant, View

LONGEST_FORMULA = 48  # in operations: LLVM's time grows faster than the length of a loop body
LONGEST_EPILOGUE = 8  # in instructions: a tile repeats it for each accumulator, with few registers to spare


@dataclass(eq=False)
class Formula:
    """Elementwise operations that are evaluated together, in registers."""

    result: Operation
    maps: list[Map] = field(default_factory=list)  # in dependency order

    @property
    def leaves(self) -> list[Operation]:
        """What it has to load."""
        needed = [*(operand for step in self.maps for operand in step.operands), self.result]
        return [leaf for leaf in dict.fromkeys(needed) if leaf not in self.maps and uniform(leaf) is None]

    def evaluate(self, code: Code, length: int, leaves: dict[Operation, Value]) -> Value:
        values = dict(leaves)

        def value(operation: Operation) -> Value:
            if operation not in values:
                number = uniform(operation)
                assert number is not None
                values[operation] = code.constant(number, operation.dtype, length)
            return values[operation]

        for step in self.maps:
            values[step] = step.function(*map(value, step.operands))
        return value(self.result)

    @property
    def instructions(self) -> int:
        """How many it takes, where a call to the C library counts as many."""
        trial = Code()
        self.evaluate(trial, 1, {leaf: trial.number("x", leaf.dtype) for leaf in self.leaves})
        return sum(100 if instruction.op == "fmod" else 1 for instruction in trial.body)


@dataclass(eq=False)
class FusedStep:
    """One pass over a block of rows, which computes `operation` and leaves `result` in memory.

    A Map is its one formula. A Reduce or a Join has one per operand. A Dense may have an epilogue.
    """

    operation: Operation
    result: Operation
    formulas: list[Formula]
    single: bool = False  # whether it takes one row at a time

    @property
    def reads(self) -> list[Operation]:
        """The results in memory that it needs."""
        needed = [leaf for formula in self.formulas for leaf in formula.leaves if leaf is not self.operation]
        needed += () if isinstance(self.operation, Map | Reduce | Join) else self.operation.operands
        return [leaf.operands[0] if isinstance(leaf, View) else leaf for leaf in needed]


def uniform(operation: Operation) -> float | None:
    """The number that a constant repeats, if it is one; that goes into the code."""
    source = operation.operands[0] if isinstance(operation, View) else operation
    if not isinstance(source, RowConstant) or source.size != 1:
        return None
    number: float = source.array.item()
    return number


def schedule(outputs: Sequence[Operation]) -> list[FusedStep]:
    """The steps that the outputs need, in order. A Map joins the formula of its users if they share one."""
    steps: list[FusedStep] = []
    # For each operation, the formulas that use it; None stands for a user that needs it in memory.
    users: dict[Operation, set[Formula | None]] = defaultdict(set, {output: {None} for output in outputs})
    map_steps: dict[Formula | None, FusedStep] = {}
    for operation in sorted(reachable(outputs), key=lambda operation: -operation.created):
        user = next(iter(users[operation])) if len(users[operation]) == 1 else None
        formulas: Sequence[Formula | None] = [None] * len(operation.operands)
        if isinstance(operation, Map):
            if user is None or len(user.maps) == LONGEST_FORMULA:
                user = Formula(operation)
                steps.append(map_steps.setdefault(user, FusedStep(operation, operation, [user])))
            user.maps.insert(0, operation)
            formulas = [user] * len(formulas)
        elif isinstance(operation, Reduce | Join):
            formulas = own = [Formula(operand) for operand in operation.operands]
            steps.append(FusedStep(operation, operation, own))
        elif not isinstance(operation, View | RowConstant):
            steps.append(FusedStep(operation, operation, []))
        for operand, formula in zip(operation.operands, formulas, strict=True):
            users[operand].add(formula)
    # Only now are the formulas whole: one may take in a Map that is older than the layer that it follows.
    for step in list(steps):
        user, *others = users[step.operation]
        if user is not None and not others and user in map_steps and _is_epilogue(user, step.operation):
            map_steps.pop(user).operation = step.operation
            steps.remove(step)
    return _in_stages(steps[::-1])


def _in_stages(steps: Sequence[FusedStep]) -> list[FusedStep]:
    """Convolutions and what leads to them take single rows, since one image fills the cache.

    A dense layer on a plain vector goes ahead of them if it can, so that a block of rows shares its weights.
    """
    convolved: set[Operation] = set()
    layers = []
    for step in steps:
        layer = step.operation
        if (isinstance(layer, Dense) and layer.window) or not convolved.isdisjoint(step.reads):
            convolved.add(step.result)
        elif isinstance(layer, Dense) and layer.size == layer.weights.shape[1]:
            layers.append(step)
    needed = _leading_to([s for s in steps if isinstance(s.operation, Dense) and s.operation.window], steps)
    early = _leading_to([step for step in layers if step in needed], steps)
    for step in needed - early:
        step.single = True
    return sorted(steps, key=lambda step: (step not in early, not step.single))


def _leading_to(ends: Sequence[FusedStep], steps: Sequence[FusedStep]) -> set[FusedStep]:
    """Those steps, and all that they need."""
    found, wanted = set(), {step.result for step in ends}
    for step in reversed(steps):
        if step.result in wanted:
            found.add(step)
            wanted.update(step.reads)
    return found


def reachable(outputs: Sequence[Operation]) -> set[Operation]:
    """The outputs and all that they are computed from."""
    found, pending = set(), list(outputs)
    while pending:
        if (operation := pending.pop()) not in found:
            found.add(operation)
            pending += operation.operands
    return found


def multiplications(outputs: Sequence[Operation]) -> int:
    """Those of the layers, for one row."""
    return sum(layer.multiplications for layer in reachable(outputs) if isinstance(layer, Dense))


def _is_epilogue(formula: Formula, layer: Operation) -> bool:
    """Whether a formula is short, and needs only a layer and other results that lie as the layer's does."""
    if not isinstance(layer, Dense) or formula.result.dtype != layer.dtype:
        return False
    alike = not any(isinstance(leaf, View | RowConstant) for leaf in formula.leaves)
    return alike and formula.instructions <= LONGEST_EPILOGUE
