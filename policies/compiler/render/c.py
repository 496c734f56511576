"""The loop form as C99 that is also C++.

A vector is a loop over its elements, which is written where one is stored or carried. What is short and used
once stays an expression, and positions in arrays are gathered into sums. That takes plain loops, which never
load what they store, and whose positions are sums of multiples. Operations that some compiler or library
gets wrong are calls to the helpers of `c_prelude`.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from policyrunner.policies.compiler.instructions import (
    BOOL,
    COMPARISONS,
    Code,
    DType,
    Instruction,
    Pointer,
    Rounds,
    Value,
)
from policyrunner.tensors import Array

LONGEST_EXPRESSION = 64  # in characters; a longer one gets a name

# How loosely an expression binds. C has more levels, which we bracket as compilers advise.
_ATOM, _PREFIXED, _PRODUCT, _SUM, _COMPARISON, _LOOSE = range(6)
_LEVELS = {"*": _PRODUCT, "/": _PRODUCT, "%": _PRODUCT, "+": _SUM, "-": _SUM}
_LEVELS |= dict.fromkeys(COMPARISONS, _COMPARISON) | dict.fromkeys(("&", "|", "^", "<<", ">>"), _LOOSE)

_Position: TypeAlias = dict[str, int]  # a sum of variables, each with its factor; "" stands for 1


def type_name(dtype: DType) -> str:
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return f"{'int' if dtype.kind == 'i' else 'uint'}{8 * dtype.itemsize}_t"


def literal(number: Any, dtype: DType) -> str:
    """The shortest text that a compiler reads as exactly this number."""
    if dtype.kind == "f":
        if not math.isfinite(number):
            return "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"
        digits = repr(float(np.format_float_scientific(dtype.type(number))))
        return digits + "f" * (dtype.itemsize == 4)
    if dtype.kind == "i" and dtype.itemsize >= 4 and number == np.iinfo(dtype).min:
        return f"INT{8 * dtype.itemsize}_MIN"
    if dtype.kind == "u" and dtype.itemsize >= 4:
        return f"{number}u" if dtype.itemsize == 4 else f"UINT64_C({number})"
    return str(int(number))


def initializer(array: Array, indent: str = "") -> str:
    """The numbers in braces, on as many lines as they need."""
    numbers, dtype = array.ravel().tolist(), array.dtype
    if dtype == np.float32 and array.size > 64 and np.isfinite(array).all():
        texts = [f"{number: .8e}f" for number in numbers]  # far sooner than the shortest, and in columns
    else:
        texts = [literal(number, dtype) for number in numbers]
    count = max(1, 104 // (max(map(len, texts)) + 2))
    lines = [", ".join(texts[start : start + count]) for start in range(0, len(texts), count)]
    if len(lines) == 1:
        return f"{{{lines[0]}}}"
    return "".join(["{\n", *(f"{indent}    {line},\n" for line in lines), indent, "}"])


def render(code: Code, prefix: str) -> tuple[str, int]:
    """A function's parameters and body, which need that prefix's prelude; and the bytes of its arrays."""
    renderer = _Renderer(code, prefix)
    return renderer.text(), renderer.stack


class _Expression(NamedTuple):
    text: str
    level: int = _ATOM

    def within(self, level: int) -> str:
        return self.text if self.level <= level else f"({self.text})"


def _cast(kind: str, operand: _Expression) -> _Expression:
    return _Expression(f"({kind}){operand.within(_PREFIXED)}", _PREFIXED)


def _negated(operand: _Expression) -> _Expression:
    return _Expression(f"-{operand.within(_ATOM)}", _PREFIXED)


def _call(function: str, dtype: DType, operands: Iterable[_Expression]) -> _Expression:
    """Of a function on floats, whose name ends in f for float32."""
    return _Expression(f"{function}{'f' * (dtype.itemsize == 4)}({', '.join(x.text for x in operands)})")


def _added(*positions: _Position) -> _Position:
    total: Counter[str] = Counter()
    for position in positions:
        total.update(position)
    return total


def _spelled(position: _Position) -> str:
    terms = [
        (name, factor) for name, factor in sorted(position.items(), key=lambda term: not term[0]) if factor
    ]
    texts = (
        name if name and factor == 1 else f"{factor} * {name}" if name else str(factor)
        for name, factor in terms
    )
    return " + ".join(texts).replace("+ -", "- ") or "0"


def _count_uses(body: Sequence[Instruction], uses: Counter[Instruction]) -> None:
    """Of each instruction, by those that have an effect or are used themselves."""
    for instruction in reversed(body):
        if isinstance(rounds := instruction.detail, Rounds):
            uses.update(rounds.given)
            _count_uses(rounds.body, uses)
        elif instruction.op == "when":
            _count_uses(instruction.detail, uses)
        if uses[instruction] or not isinstance(instruction, Value | Pointer):
            uses.update(instruction.operands)


class _Renderer:
    def __init__(self, code: Code, prefix: str) -> None:
        self.code, self.prefix = code, prefix
        self.lines: list[str] = []
        self.depth, self.stack = 1, 0
        self.names: Counter[str] = Counter()
        self.uses: Counter[Instruction] = Counter()
        self.written: set[str] = set()
        self.scalars: dict[Instruction, _Expression] = {}
        self.positions: dict[Instruction, _Position] = {}  # of the scalars that are indices
        self.arrays: dict[Instruction, tuple[str, _Position]] = {}  # of pointers, and of vectors in memory
        self.pending: dict[Instruction, int] = {}  # the other vectors, numbered in order
        _count_uses(code.body, self.uses)

    def text(self) -> str:
        names = {given: self._name(given.detail) for given in self.code.parameters}
        for given, name in names.items():
            assert isinstance(given, Pointer), "plain loops are told nothing else"
            self.arrays[given] = name, {}
            if not self.uses[given]:
                self._write(f"(void){name};")
        self._render(self.code.body)
        only = f"{self.prefix.upper()}_RESTRICT"
        parameters = ",\n".join(
            f"    {'const ' * (name not in self.written)}{type_name(given.dtype)} *{only} {name}"
            for given, name in names.items()
        )
        return "\n".join(["(", f"{parameters})", "{", *self.lines, "}"])

    def _name(self, stem: str) -> str:
        self.names[stem] += 1
        return stem if self.names[stem] == 1 and stem != "t" else f"{stem}{self.names[stem]}"

    def _write(self, line: str) -> None:
        self.lines.append("    " * self.depth + line)

    @contextmanager
    def _block(self, head: str) -> Iterator[None]:
        self._write(f"{head} {{")
        self.depth += 1
        yield
        self.depth -= 1
        self._write("}")

    def _render(self, body: Iterable[Instruction]) -> None:
        for instruction in body:
            operands = instruction.operands
            if isinstance(instruction, Pointer):
                name, position = self.arrays[operands[0]]
                self.arrays[instruction] = name, _added(position, self._position(operands[1]) or {})
            elif isinstance(instruction, Value):
                if self.uses[instruction]:
                    self._define(instruction)
            elif instruction.op == "store":
                self.written.add(self.arrays[operands[0]][0])
                self._assign(operands[0], operands[1])
            elif instruction.op == "when":
                with self._block(f"if ({self._known(operands[0], {}).text})"):
                    self._render(instruction.detail)
            elif instruction.op == "loop":
                self._loop(instruction.detail, *operands)

    def _position(self, value: Value) -> _Position | None:
        return {"": int(value.detail)} if value.op == "constant" else self.positions.get(value)

    def _element(self, array: Instruction, *moves: _Position) -> str:
        name, position = self.arrays[array]
        return f"{name}[{_spelled(_added(position, *moves))}]"

    def _define(self, value: Value) -> None:
        if value.op == "shuffle":
            self._shuffle(value)
        elif value.length > 1:
            self.pending[value] = len(self.pending)
        elif value.op == "index":
            name, number = self._name("at"), _cast("int", self._known(value.operands[0], {}))
            self._write(f"const int {name} = {number.text};")
            self.positions[value] = {name: 1}
        elif value.op == "+" and any(operand in self.positions for operand in value.operands):
            self.positions[value] = _added(*(self._position(operand) or {} for operand in value.operands))
        elif value.op == "*" and value.operands[0] in self.positions:
            index, factor = value.operands
            assert factor.op == "constant", "positions in plain loops are sums"
            self.positions[value] = {
                name: n * int(factor.detail) for name, n in self.positions[index].items()
            }
        else:
            self.scalars[value] = self._computed(value, {})

    def _known(self, value: Value, elements: dict[Instruction, _Expression]) -> _Expression:
        """A scalar, or the element i of a vector."""
        if value.op == "constant":
            text = literal(value.detail, value.dtype)
            return _Expression(text, _PREFIXED if text[0] == "-" else _ATOM)
        if value in self.arrays:
            return _Expression(self._element(value, {"i": 1}))
        return elements[value] if value in elements else self.scalars[value]

    def _computed(self, value: Value, elements: dict[Instruction, _Expression]) -> _Expression:
        lane: _Position = {"i": 1} if value.length > 1 else {}
        if value.op == "load":
            found = _Expression(self._element(value.operands[0], lane))
        elif value.op == "gather":
            found = _Expression(self._element(value.operands[0], {self._element(value.operands[1], lane): 1}))
        else:
            found = self._expression(value, *(self._known(operand, elements) for operand in value.operands))
        if value.op == "splat" or (self.uses[value] == 1 and len(found.text) <= LONGEST_EXPRESSION):
            return found
        kind = "int" if value.dtype == BOOL else type_name(value.dtype)
        self._write(f"const {kind} {(name := self._name('t'))} = {found.text};")
        return _Expression(name)

    def _expression(self, value: Value, *operands: _Expression) -> _Expression:
        kind, first = type_name(value.dtype), operands[0]
        match value.op:
            case "*" if value.is_float:
                return _call(f"{self.prefix}_mul", value.dtype, operands)
            case "+" | "-" if kind == "double":
                addend = operands[1] if value.op == "+" else _negated(operands[1])
                return _call(f"{self.prefix}_add", value.dtype, (first, addend))
            case op if op in _LEVELS:
                return self._binary(value, *operands)
            case "splat":
                return first
            case "negate":
                return _negated(first)
            case "select":
                return _Expression("{} ? {} : {}".format(*(x.within(_COMPARISON) for x in operands)), _LOOSE)
            case "convert" if kind == "double" and value.operands[0].is_float:
                return _Expression(f"{self.prefix}_widen({first.text})")
            case "convert":
                return _cast(kind, first)
            case "bitcast" if value.is_float:
                word = value.operands[0].dtype
                unsigned = first if word.kind == "u" else _cast(f"u{type_name(word)}", first)
                return _Expression(f"{self.prefix}_{kind}_from({unsigned.text})")
            case "bitcast":
                bits = _Expression(f"{self.prefix}_{type_name(value.operands[0].dtype)}_bits({first.text})")
                return bits if value.dtype.kind == "u" else _cast(kind, bits)
        return _call(f"{self.prefix}_fma" if value.op == "fma" else value.op, value.dtype, operands)

    def _binary(self, value: Value, left: _Expression, right: _Expression) -> _Expression:
        op, dtype, level = value.op, value.operands[0].dtype, _LEVELS[value.op]
        if dtype == BOOL and level == _LOOSE:
            if op == "^" and right.text == "1":
                return _Expression(f"!{left.within(_ATOM)}", _COMPARISON)
            op, most = {"&": ("&&", _COMPARISON), "|": ("||", _COMPARISON), "^": ("!=", _SUM)}[op]
            return _Expression(f"{left.within(most)} {op} {right.within(most)}", _LOOSE)
        # Only the widest unsigned types wrap by themselves.
        wraps = (
            op in ("+", "-", "*", "<<") and dtype.kind != "f" and (dtype.kind == "i" or dtype.itemsize < 4)
        )
        if wraps:
            left, right = (_cast(f"uint{max(32, 8 * dtype.itemsize)}_t", x) for x in (left, right))
        limits = {_LOOSE: (_PREFIXED, _PREFIXED), _COMPARISON: (_SUM, _SUM)}.get(level, (level, level - 1))
        found = _Expression(f"{left.within(limits[0])} {op} {right.within(limits[1])}", level)
        return _cast(type_name(dtype), found) if wraps else found

    def _assign(self, target: Instruction, value: Value) -> None:
        """Put a value in an array or a variable. For a vector, compute all that it needs in one loop."""
        if value.length == 1:
            place = self._element(target) if target in self.arrays else self.scalars[target].text
            self._write(f"{place} = {self._known(value, {}).text};")
            return
        needed, unseen = set(), [value]
        while unseen:
            if (found := unseen.pop()) not in needed and found in self.pending and found not in self.arrays:
                needed.add(found)
                unseen += found.operands
        elements: dict[Instruction, _Expression] = {}
        with self._block(f"for (int i = 0; i < {value.length}; i++)"):
            for found in sorted(needed, key=self.pending.__getitem__):
                elements[found] = self._computed(found, elements)
            self._write(f"{self._element(target, {'i': 1})} = {self._known(value, elements).text};")

    def _variable(self, owner: Value, initial: Value, stem: str) -> None:
        """Declare a variable for one value, which starts as another."""
        name, kind = self._name(stem), type_name(initial.dtype)
        if initial.length == 1:
            self._write(f"{kind} {name} = {self._known(initial, {}).text};")
            self.scalars[owner] = _Expression(name)
            return
        self._write(f"{kind} {name}[{initial.length}];")
        self.stack += initial.length * initial.dtype.itemsize
        self.arrays[place := Instruction(self.code, "variable", (), None)] = name, {}
        self._assign(place, initial)
        self.arrays[owner] = name, {}

    def _share(self, value: Value, other: Value) -> None:
        if other.length == 1:
            self.scalars[value] = self.scalars[other]
        else:
            self.arrays[value] = self.arrays[other]

    def _shuffle(self, value: Value) -> None:
        length, places = value.operands[0].length, value.detail
        picks = [(value.operands[place // length], place % length) for place in places]
        for source in dict.fromkeys(source for source, _ in picks):
            if source in self.pending and source not in self.arrays:
                self._variable(source, source, "t")
        texts = [
            _Expression(self._element(source, {"": place}))
            if source in self.arrays
            else self._known(source, {})
            for source, place in picks
        ]
        source, first = picks[0]
        if value.length == 1:
            self.scalars[value] = texts[0]
        elif source in self.arrays and picks == list(
            zip(itertools.repeat(source), range(first, first + len(picks)))
        ):
            self.arrays[value] = self.arrays[source][0], _added(self.arrays[source][1], {"": first})
        else:
            self.arrays[value] = (name := self._name("t")), {}
            self._write(f"const {type_name(value.dtype)} {name}[] = {{{', '.join(x.text for x in texts)}}};")

    def _loop(self, rounds: Rounds, start: Value, stop: Value, *initial: Value) -> None:
        for taken, first, result in zip(rounds.taken, initial, rounds.results, strict=True):
            if first.op == "carried" and self.uses[first] == 1:  # it goes on where another loop left off
                self._share(taken, first)
            else:
                self._variable(taken, first, "sum")
            self._share(result, taken)
        index, bounds = (
            self._name(rounds.index.detail),
            [_spelled(self._position(x) or {}) for x in (start, stop)],
        )
        self.positions[rounds.index] = {index: 1}
        step = "++" if rounds.step == 1 else f" += {rounds.step}"
        with self._block(f"for (int {index} = {bounds[0]}; {index} < {bounds[1]}; {index}{step})"):
            if rounds.nonzero:
                self._write(f"if ({self._element(rounds.nonzero, {index: 1})} == 0) continue;")
            self._render(rounds.body)
            for taken, given in zip(rounds.taken, rounds.given, strict=True):
                held = self.scalars if taken.length == 1 else self.arrays
                if held.get(given) != held[taken]:
                    self._assign(taken, given)
