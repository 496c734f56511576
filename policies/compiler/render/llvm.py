"""The loop form as LLVM IR. It writes text, which takes a fraction of the time of `llvmlite.ir`'s objects.

A vector is held in the next length that is a power of two. Its spare elements are defined, but never stored.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

from policyrunner.policies.compiler.instructions import (
    BOOL,
    INT64,
    Code,
    DType,
    Instruction,
    Pointer,
    Rounds,
    Value,
    length_for,
)

# For floats, for signed integers, and for unsigned ones and bools.
_OPERATORS = {
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", "sdiv", "udiv"),
    "%": ("", "srem", "urem"),
    "&": ("", "and", "and"),
    "|": ("", "or", "or"),
    "^": ("", "xor", "xor"),
    "<<": ("", "shl", "shl"),
    ">>": ("", "ashr", "lshr"),
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    ">": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    ">=": ("fcmp oge", "icmp sge", "icmp uge"),
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne"),
}
_INTRINSICS = ("fabs", "sqrt", "floor", "ceil", "rint", "copysign")
_WORD = 64  # elements whose zeros are found together


@dataclass(frozen=True)
class Target:
    """A CPU as LLVM names it, and the few facts about it that shape the code."""

    triple: str
    cpu: str
    features: str  # such as "+avx,+fma,-avx512f"

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def without_avx512(self) -> Target:
        """The same CPU, held to 256 bits. LLVM also drops all that builds on the feature named last."""
        if not self.has("avx512f"):
            return self
        return replace(self, features=self.features.replace("+avx512", "-avx512") + ",-avx512f")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def registers(self) -> int:
        """How many vector registers there are."""
        return 16 if self.is_x86 and not self.has("avx512f") else 32

    @functools.cached_property
    def has_fma(self) -> bool:
        return self.has("fma") or not self.is_x86


class Typed(NamedTuple):
    """An operand, as LLVM spells it."""

    type: str
    text: str

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


def integer(number: int) -> Typed:
    return Typed("i64", str(int(number)))


@functools.cache
def type_name(dtype: DType, length: int = 1) -> str:
    if dtype.kind == "f":
        element = "float" if dtype.itemsize == 4 else "double"
    else:
        element = "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"
    return element if length == 1 else f"<{length} x {element}>"


def _type_of(value: Value) -> str:
    return type_name(value.dtype, length_for(value.length))


class Function:
    """The text of one function's body, with what it calls."""

    def __init__(self, *parameters: str) -> None:
        self.parameters = ", ".join(parameters)
        self.lines = ["entry:"]
        self.declarations: dict[str, str] = {}  # by name
        self._block = "entry"

    def write(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def assign(self, kind: str, instruction: str) -> Typed:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"  {name} = {instruction}")
        return Typed(kind, name)

    def operate(self, instruction: str, left: Typed, right: Typed | int) -> Typed:
        """Arithmetic, or a comparison of scalars."""
        kind = "i1" if "cmp" in instruction else left.type
        return self.assign(kind, f"{instruction} {left}, {right.text if isinstance(right, Typed) else right}")

    def least(self, left: Typed, right: Typed) -> Typed:
        return self.assign(left.type, f"select {self.operate('icmp slt', left, right)}, {left}, {right}")

    def offset(self, address: Typed, element: str, count: Typed) -> Typed:
        return self.assign("ptr", f"getelementptr {element}, {address}, {count}")

    def load(self, kind: str, address: Typed) -> Typed:
        return self.assign(kind, f"load {kind}, {address}, align 1")

    def call(self, function: str, returns: str, *arguments: Typed) -> Typed:
        """Call a function; the result is of no use where it returns void."""
        types = ", ".join(argument.type for argument in arguments)
        self.declarations[function] = f"declare {returns} @{function}({types})"
        text = f"call {returns} @{function}({', '.join(map(str, arguments))})"
        if returns != "void":
            return self.assign(returns, text)
        self.write(text)
        return Typed(returns, "")

    def _begin(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self._block = block

    @contextmanager
    def when(self, condition: Typed) -> Iterator[None]:
        name = f"if{len(self.lines)}"
        self.write(f"br {condition}, label %{name}, label %{name}.end")
        self._begin(name)
        yield
        if not self.lines[-1].startswith("  ret "):
            self.write(f"br label %{name}.end")
        self._begin(f"{name}.end")

    @contextmanager
    def loop(
        self, start: Typed, stop: Typed, step: int, carried: list[Typed] | None = None, *, hot: bool = False
    ) -> Iterator[Typed]:
        """Gives the index. The body reads `carried` and overwrites it; afterwards it has the last values.

        Only a `hot` loop shows LLVM its step: strength reduction of them all would take a third of its time.
        """
        carried = [] if carried is None else carried
        name, before, initial = f"loop{len(self.lines)}", self._block, [start, *carried]
        fixed = "%" not in start.text + stop.text
        ways = f"label %{name}, label %{name}.end"
        self.write(f"br label %{name}" if fixed else f"br {self.operate('icmp slt', start, stop)}, {ways}")
        self._begin(name)
        top = len(self.lines)
        index, *carried[:] = (self.assign(value.type, "phi") for value in initial)
        yield index
        following = self.operate("add", index, step if hot else self.assign("i64", f"freeze i64 {step}"))
        self.write(f"br {self.operate('icmp slt', following, stop)}, {ways}")
        merges = [
            f" {first.type} [{first.text}, %{before}], [{last.text}, %{self._block}]"
            for first, last in zip(initial, (following, *carried), strict=True)
        ]
        for line, merge in enumerate(merges, top):
            self.lines[line] += merge
        self._begin(f"{name}.end")
        if not fixed:
            pairs = zip(carried, merges[1:], strict=True)
            carried[:] = [self.assign(value.type, f"phi{merge}") for value, merge in pairs]


def render(code: Code, target: Target) -> Function:
    """A function that does what the code says, but with two roundings for `fma` on a CPU that has none."""
    return _Renderer(code, target)


class _Renderer(Function):
    def __init__(self, code: Code, target: Target) -> None:
        self.target = target
        self.known: dict[Instruction, Typed] = {
            given: Typed("ptr" if isinstance(given, Pointer) else _type_of(given), f"%p{number}")
            for number, given in enumerate(code.parameters)
        }
        super().__init__(*(str(given).replace("ptr", "ptr noalias") for given in self.known.values()))
        self._render(code.body)
        self.write("ret void")

    def _typed(self, value: Value | Pointer) -> Typed:
        if value.op != "constant":
            return self.known[value]
        assert isinstance(value, Value)
        if value.is_float:
            text = "0x" + struct.pack(">d", value.detail).hex()
        else:
            text = str(bool(value.detail)).lower() if value.dtype == BOOL else str(int(value.detail))
        spread = text if value.length == 1 else f"splat ({type_name(value.dtype)} {text})"
        return Typed(_type_of(value), spread)

    def _render(self, body: Sequence[Instruction]) -> None:
        for instruction in body:
            operands = [self._typed(operand) for operand in instruction.operands]
            if isinstance(instruction, Value):
                self.known[instruction] = self._value(instruction, *operands)
            elif isinstance(instruction, Pointer):
                self.known[instruction] = self.offset(operands[0], type_name(instruction.stored), operands[1])
            elif instruction.op == "store":
                value = instruction.operands[1]
                exact = self._resized(operands[1], value.dtype, length_for(value.length), value.length)
                self.write(f"store {exact}, {operands[0]}, align 1")
            elif instruction.op == "prefetch":  # to read, into the second cache, as data
                self.call("llvm.prefetch.p0", "void", operands[0], *(Typed("i32", text) for text in "021"))
            elif instruction.op == "when":
                with self.when(operands[0]):
                    self._render(instruction.detail)
            else:
                self._loop(instruction.detail, *operands)

    def _value(self, value: Value, *operands: Typed) -> Typed:
        kind, first, held = _type_of(value), operands[0], length_for(value.length)
        source: DType = value.operands[0].dtype
        match value.op:
            case op if op in _OPERATORS:
                instruction = _OPERATORS[op][{"f": 0, "i": 1}.get(source.kind, 2)]
                return self.assign(kind, f"{instruction} {first}, {operands[1].text}")
            case "fma" if not self.target.has_fma:
                return self.operate("fadd", self.operate("fmul", first, operands[1]), operands[2])
            case op if op == "fma" or op in _INTRINSICS:
                suffix = f"{f'v{held}' if held > 1 else ''}f{8 * value.dtype.itemsize}"
                return self.call(f"llvm.{op}.{suffix}", kind, *operands)
            case "fmod":
                name, element = "fmodf" if source.itemsize == 4 else "fmod", type_name(source)
                pairs = ([self._element(x, value, i) for x in operands] for i in range(value.length))
                return self._vector(value, [self.call(name, element, *pair) for pair in pairs])
            case "negate":
                return self.assign(kind, f"fneg {first}")
            case "select":
                return self.assign(kind, f"select {', '.join(map(str, operands))}")
            case "bitcast":
                return self.assign(kind, f"bitcast {first} to {kind}")
            case "convert" | "index":
                return self._converted(first, source, value.dtype, held)
            case "load":
                return self._loaded(first, value.dtype, value.length, held)
            case "gather":
                return self._gathered(value, *operands)
            case "splat":
                one = self.assign(kind, f"insertelement {kind} poison, {first}, i32 0")
                return self.assign(
                    kind, f"shufflevector {one}, {kind} poison, <{held} x i32> zeroinitializer"
                )
        assert value.op == "shuffle"
        return self._shuffled(value, *operands)

    def _converted(self, operand: Typed, source: DType, dtype: DType, held: int = 1) -> Typed:
        kind, signed, wider = type_name(dtype, held), source.kind == "i", dtype.itemsize >= source.itemsize
        if kind == operand.type:
            return operand
        if source.kind == dtype.kind == "f":
            instruction = "fpext" if wider else "fptrunc"
        elif dtype.kind == "f":
            instruction = "sitofp" if signed else "uitofp"
        elif source.kind == "f":
            instruction = "fptosi" if dtype.kind == "i" else "fptoui"
        else:
            instruction = "trunc" if not wider else "sext" if signed else "zext"
        return self.assign(kind, f"{instruction} {operand} to {kind}")

    def _loaded(self, address: Typed, dtype: DType, count: int, held: int) -> Typed:
        return self._resized(self.load(type_name(dtype, count), address), dtype, count, held)

    def _gathered(self, value: Value, array: Typed, positions: Typed) -> Typed:
        element, position, found = type_name(value.dtype), value.operands[1].dtype, []
        for i in range(value.length):
            place = self.load(type_name(position), self.offset(positions, type_name(position), integer(i)))
            found.append(
                self.load(element, self.offset(array, element, self._converted(place, position, INT64)))
            )
        return self._vector(value, found)

    def _element(self, vector: Typed, value: Value, place: int) -> Typed:
        if value.length == 1:
            return vector
        return self.assign(type_name(value.dtype), f"extractelement {vector}, i32 {place}")

    def _vector(self, value: Value, elements: Sequence[Typed]) -> Typed:
        if value.length == 1:
            return elements[0]
        vector = Typed(_type_of(value), "zeroinitializer")
        for place, element in enumerate(elements):
            vector = self.assign(vector.type, f"insertelement {vector}, {element}, i32 {place}")
        return vector

    def _picked(self, first: Typed, second: Typed, dtype: DType, places: Sequence[int]) -> Typed:
        mask = f"<{len(places)} x i32> <{', '.join(f'i32 {place}' for place in places)}>"
        return self.assign(type_name(dtype, len(places)), f"shufflevector {first}, {second}, {mask}")

    def _resized(self, vector: Typed, dtype: DType, old: int, new: int) -> Typed:
        """Cut short, or filled up with zeros."""
        if old == new:
            return vector
        zeros = Typed(vector.type, "zeroinitializer")
        return self._picked(vector, zeros, dtype, [min(place, old) for place in range(new)])

    def _shuffled(self, value: Value, *pair: Typed) -> Typed:
        source = value.operands[0]
        sides = [divmod(place, source.length) for place in value.detail]
        if 1 in (source.length, value.length):
            return self._vector(value, [self._element(pair[side], source, place) for side, place in sides])
        held = length_for(source.length)
        places = [side * held + place for side, place in sides]
        # Spare elements that simply go on cost no instruction.
        places += [(places[-1] + 1 + i) % (2 * held) for i in range(length_for(len(places)) - len(places))]
        return self._picked(pair[0], pair[1], value.dtype, places)

    def _loop(self, rounds: Rounds, start: Typed, stop: Typed, *initial: Typed) -> None:
        carried = list(initial)
        if rounds.nonzero is None:
            indices = self.loop(start, stop, rounds.step, carried, hot=rounds.hot)
        else:
            indices = self._nonzero(rounds.nonzero, int(stop.text), carried)
        with indices as self.known[rounds.index]:
            self.known.update(zip(rounds.taken, carried, strict=True))
            self._render(rounds.body)
            carried[:] = map(self._typed, rounds.given)
        self.known.update(zip(rounds.results, carried, strict=True))

    @contextmanager
    def _nonzero(self, array: Pointer, size: int, carried: list[Typed]) -> Iterator[Typed]:
        """A loop over words with a bit for each element that is not zero, and in it one over those bits."""
        count, zero = min(size, _WORD), integer(0)
        with self.loop(zero, integer(size), _WORD, carried) if size > count else nullcontext(zero) as word:
            first = self.least(word, integer(size - count))  # the last word overlaps the one before it
            address = self.offset(self.known[array], type_name(array.dtype), first)
            elements = self._loaded(address, array.dtype, count, _WORD)
            flags = self.assign(type_name(BOOL, _WORD), f"fcmp une {elements}, zeroinitializer")
            bits = self.assign("i64", f"bitcast {flags} to i64")
            inner = [self.operate("lshr", bits, self.operate("sub", word, first)), *carried]
            with self.loop(integer(0), self.call("llvm.ctpop.i64", "i64", inner[0]), 1, inner):
                left, *carried[:] = inner
                yield self.operate("add", self.call("llvm.cttz.i64", "i64", left, Typed("i1", "true")), word)
                inner[:] = self.operate("and", left, self.operate("sub", left, 1)), *carried
            carried[:] = inner[1:]
