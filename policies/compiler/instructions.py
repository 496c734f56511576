"""The loop form: typed instructions that know no target, recorded by writing arithmetic in Python.

Every instruction has one exact result. Floats are rounded to nearest once for each instruction, `fma`
included, and integers wrap.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

DType: TypeAlias = np.dtype[Any]
Operand: TypeAlias = "Value | float"
Index: TypeAlias = "Value | int"
ExactFunction: TypeAlias = Literal["fabs", "sqrt", "floor", "ceil", "rint", "copysign", "fmod", "fma"]

BOOL, BYTE, INT32, INT64 = map(np.dtype, ("bool", "uint8", "int32", "int64"))
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")


@dataclass(eq=False, slots=True)
class Instruction:
    """`op` is one of C's binary operators, an `ExactFunction`, or a word that a method below explains."""

    code: Code
    op: str
    operands: tuple[Any, ...]  # each a Value or a Pointer
    detail: Any  # what is known ahead: a constant's number, a parameter's name, a shuffle's places


def _operator(symbol: str, *, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        operands = (self.like(other), self) if reflected else (self, self.like(other))
        return self.code.value(symbol, operands, BOOL if symbol in COMPARISONS else self.dtype, self.length)

    return method


@dataclass(eq=False, slots=True)
class Value(Instruction):
    """A scalar, or a vector of any length. Python numbers mix with it, and `/` on integers truncates.

    An integer is never divided by 0 or -1, nor shifted by its width or more.
    """

    dtype: DType
    length: int  # 1 for a scalar

    __add__ = __radd__ = _operator("+")
    __mul__ = __rmul__ = _operator("*")
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __mod__, __lshift__, __rshift__ = _operator("%"), _operator("<<"), _operator(">>")
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lt__, __le__, __gt__, __ge__ = _operator("<"), _operator("<="), _operator(">"), _operator(">=")
    equals, differs = _operator("=="), _operator("!=")

    def __neg__(self) -> Value:
        return self._unary("negate", self.dtype) if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ (int(np.iinfo(self.dtype).max) if self.dtype.kind == "u" else -1)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def _unary(self, op: str, dtype: DType) -> Value:
        return self.code.value(op, (self,), dtype, self.length)

    def like(self, other: Operand) -> Value:
        """A number as a constant of this value's type."""
        return other if isinstance(other, Value) else self.code.constant(other, self.dtype, self.length)

    def exact(self, function: ExactFunction, *others: Operand) -> Value:
        """One of the functions of C whose every bit the standard prescribes."""
        return self.code.value(function, (self, *map(self.like, others)), self.dtype, self.length)

    def fma(self, factor: Operand, addend: Operand) -> Value:
        """`self * factor + addend`, rounded once."""
        return self.exact("fma", factor, addend)

    def bitcast(self, dtype: DTypeLike) -> Value:
        """A float's bits as an integer of its size, or the reverse."""
        return self._unary("bitcast", np.dtype(dtype))

    def cast(self, dtype: DType) -> Value:
        """Convert as C does, but a float stops at the ends of an integer type's range, and NaN gives 0."""
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self.differs(0)
        if not self.is_float or dtype.kind == "f":
            return self._unary("convert", dtype)
        info = np.iinfo(dtype if dtype.itemsize >= 4 else INT32)  # narrower ones wrap, as in numpy on x86
        low, high = int(info.min), int(info.max)
        whole = select((self >= low) & (self < high + 1), self, 0)._unary("convert", info.dtype)
        whole = select(self < low, whole.like(low), select(self >= high + 1, whole.like(high), whole))
        return whole.cast(dtype)

    def as_index(self) -> Value:
        """This integer as a position in an array. Arithmetic on those never overflows."""
        return self._unary("index", INT64)

    def splat(self, length: int) -> Value:
        """This scalar in every place of a vector."""
        return self if length == 1 else self.code.value("splat", (self,), self.dtype, length)

    def shuffle(self, places: Sequence[int], other: Operand = 0) -> Value:
        """The elements at those places of this vector followed by the other, which is as long."""
        if len(places) == self.length and list(places) == list(range(self.length)):
            return self
        return self.code.value("shuffle", (self, self.like(other)), self.dtype, len(places), tuple(places))

    def filled(self, length: int, fill: float) -> Value:
        """These elements, and then as many of `fill` as make up that length."""
        return self.shuffle([min(place, self.length) for place in range(length)], fill)


def select(condition: Value, chosen: Value, otherwise: Operand) -> Value:
    operands = condition, chosen, chosen.like(otherwise)
    return chosen.code.value("select", operands, chosen.dtype, chosen.length)


@dataclass(eq=False, slots=True)
class Pointer(Instruction):
    """An address of elements. Loads and stores touch exactly the elements asked for; a bool is a byte."""

    dtype: DType

    @property
    def stored(self) -> DType:
        return BYTE if self.dtype == BOOL else self.dtype

    def __add__(self, elements: Index) -> Pointer:
        if isinstance(elements, int) and elements == 0:
            return self
        moved = Pointer(self.code, "offset", (self, self.code.index(elements)), None, self.dtype)
        self.code.body.append(moved)
        return moved

    def load(self, count: int = 1) -> Value:
        return self.code.value("load", (self,), self.stored, count).cast(self.dtype)

    def gather(self, positions: Pointer, count: int) -> Value:
        """The elements at the first `count` of these positions."""
        return self.code.value("gather", (self, positions), self.stored, count).cast(self.dtype)

    def prefetch(self) -> None:
        """A hint that this will be loaded before long. Any address will do."""
        self.code.body.append(Instruction(self.code, "prefetch", (self,), None))

    def store(self, value: Value) -> None:
        self.code.body.append(Instruction(self.code, "store", (self, value.cast(self.stored)), None))


@dataclass(eq=False)
class Loop:
    """What a loop's body sees. It reads `carried`, and replaces each by what follows from that one alone.

    After the loop, `carried` holds the last values.
    """

    index: Index
    carried: list[Value]


@dataclass(eq=False)
class Rounds:
    """The detail of a "loop", whose operands are its start, its stop and the first of what it carries."""

    step: int
    hot: bool
    nonzero: Pointer | None
    index: Value
    taken: list[Value]  # what a round is given
    body: list[Instruction] = field(default_factory=list)
    given: list[Value] = field(default_factory=list)  # what it leaves to the next
    results: list[Value] = field(default_factory=list)


class Code:
    """One function, which returns nothing."""

    def __init__(self) -> None:
        self.parameters: list[Value | Pointer] = []
        self.body: list[Instruction] = []  # while a loop is being written, that loop's

    def value(
        self, op: str, operands: tuple[Value | Pointer, ...], dtype: DType, length: int, detail: Any = None
    ) -> Value:
        self.body.append(value := Value(self, op, operands, detail, dtype, length))
        return value

    def constant(self, number: float, dtype: DType, length: int = 1) -> Value:
        return Value(self, "constant", (), dtype.type(number), dtype, length)

    def index(self, number: Index) -> Value:
        return number if isinstance(number, Value) else self.constant(number, INT64)

    def number(self, name: str, dtype: DType = INT64) -> Value:
        """Add a scalar parameter."""
        self.parameters.append(value := Value(self, "parameter", (), name, dtype, 1))
        return value

    def pointer(self, name: str, dtype: DType) -> Pointer:
        """Add a parameter that points to an array. What is stored through it, no other one reaches."""
        self.parameters.append(pointer := Pointer(self, "parameter", (), name, dtype))
        return pointer

    @contextmanager
    def _inside(self, body: list[Instruction]) -> Iterator[None]:
        outer, self.body = self.body, body
        yield
        self.body = outer

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        self.body.append(branch := Instruction(self, "when", (condition,), []))
        with self._inside(branch.detail):
            yield

    @contextmanager
    def loop(
        self,
        start: Index,
        stop: Index,
        step: int = 1,
        carried: Sequence[Value] = (),
        *,
        name: str = "n",
        hot: bool = False,
        nonzero: Pointer | None = None,
    ) -> Iterator[Loop]:
        """Like `range`. With fixed bounds there must be a round, and a single one is written as it is.

        A `hot` loop is worth a compiler's time. With `nonzero`, the loop goes from 0 to a fixed stop, and
        may leave out the indices at which that array holds a zero.
        """
        if isinstance(start, int) and isinstance(stop, int) and start + step >= stop:
            yield Loop(start, list(carried))
            return

        def stand_ins() -> list[Value]:
            return [Value(self, "carried", (), None, value.dtype, value.length) for value in carried]

        rounds = Rounds(step, hot, nonzero, Value(self, "counter", (), name, INT64, 1), stand_ins())
        self.body.append(Instruction(self, "loop", (self.index(start), self.index(stop), *carried), rounds))
        with self._inside(rounds.body):
            yield (loop := Loop(rounds.index, list(rounds.taken)))
        rounds.given, rounds.results = loop.carried, stand_ins()
        loop.carried = list(rounds.results)

    def chunks(self, size: int, *lengths: int, name: str = "j") -> Iterator[tuple[Index, int]]:
        """The start and length of a run's vectors: once for a loop over each length, once for the rest."""
        done = 0
        for length in lengths:
            if (whole := size - (size - done) % length) > done:
                with self.loop(done, whole, length, name=name) as loop:
                    yield loop.index, length
                done = whole
        if done < size:
            yield done, size - done


def length_for(count: int) -> int:
    """The least power of two that is no less."""
    return 1 << (count - 1).bit_length()
