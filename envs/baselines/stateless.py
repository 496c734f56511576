"""Telling from a function's code that it keeps nothing between calls, so that episodes may be interleaved.

In doubt the answer is no, which costs only speed.
"""

import builtins
import dis
import functools
import math
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import numpy as np

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, range)
_OF_BUILTINS = (
    "abs all any bool dict divmod enumerate filter float int isinstance len list map max min next pow range "
    "reversed round set sorted sum tuple zip"
)
_TOOLS = [np, math, *(getattr(builtins, name) for name in _OF_BUILTINS.split())]
_REACHING_OUT = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "IMPORT_NAME", "LOAD_BUILD_CLASS"}
_SETTING_A_CELL = {"STORE_DEREF", "DELETE_DEREF"}


def is_stateless(value: Any, seen: set[int] | None = None) -> bool:
    """Whether it is a constant, numpy, math, a plain builtin, or a function that reaches only such things."""
    seen = set() if seen is None else seen
    if id(value) in seen or _is_fixed(value):
        return True
    seen.add(id(value))
    if type(value) in (tuple, frozenset):
        parts: list[Any] | None = list(value)
    elif type(value) is functools.partial:
        parts = [value.func, *value.args, *value.keywords.values()]
    else:
        parts = _reached_by(value) if isinstance(value, FunctionType) else None
    return parts is not None and all(is_stateless(part, seen) for part in parts)


def _is_fixed(value: Any) -> bool:
    if type(value) in _CONSTANTS or isinstance(value, np.number) or any(value is tool for tool in _TOOLS):
        return True
    if not isinstance(value, np.ufunc | FunctionType | type(len) | type(np.sum)):
        return False
    return any(vars(module).get(value.__name__) is value for module in (np, math))


def _reached_by(function: FunctionType) -> list[Any] | None:
    """What it reads besides its arguments; None if it may write beyond its own variables."""
    if vars(function):
        return None
    names, cells = vars(builtins) | function.__globals__, function.__code__.co_freevars
    try:
        found = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # a variable that is yet to be set
        return None
    before = ""
    for step in _instructions(function.__code__):
        if step.opname in _REACHING_OUT or (step.opname in _SETTING_A_CELL and step.argval in cells):
            return None
        if step.opcode in dis.hasname and step.argval.startswith("__"):  # such as __dict__
            return None
        if step.argval == "random" and before == "LOAD_GLOBAL":  # np.random
            return None
        if step.opname == "LOAD_GLOBAL":
            found.append(names.get(step.argval))
        before = step.opname
    return [*found, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)
