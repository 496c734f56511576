"""Env arguments and wrappers, given as text. Values are literals: nothing in them is evaluated."""

import ast
import functools
import importlib
import math
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

from policyrunner.envs.errors import FAILURES, EnvError, explain
from policyrunner.tensors.errors import UsageError, did_you_mean

# Left as text, "false" would be true.
_WORDS = {"true": True, "false": False, "none": None, "null": None, "inf": math.inf}
_NOT_A_LITERAL = (SyntaxError, ValueError, TypeError, OverflowError, MemoryError, RecursionError)
_CALL = re.compile(r"\s*(\w+(?:\.\w+)*):(\w+(?:\.\w+)*)\s*(\(.*\))?\s*", re.DOTALL)


def parse_kwargs(pairs: Iterable[str] | None) -> dict[str, Any]:
    """Read `key=value` pairs. A value is a Python literal, or else plain text.

    >>> parse_kwargs(["g=9.81", "is_slippery=false", "map_name=8x8"])
    {'g': 9.81, 'is_slippery': False, 'map_name': '8x8'}
    """
    kwargs = {}
    for pair in pairs or ():
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not equals or not key.isidentifier():
            raise UsageError(f"env argument {pair!r}: expected KEY=VALUE, such as g=9.81")
        try:
            kwargs[key] = _literal(_expression(text))
        except _NOT_A_LITERAL:
            if text.startswith(("[", "(", "{", "'", '"')):
                raise UsageError(
                    f"env argument {pair!r}: the value is no Python literal; check its brackets and quotes"
                ) from None
            kwargs[key] = text
    return kwargs


def parse_values(text: str) -> list[Any]:
    """Read values between commas, each as `parse_kwargs` would.

    >>> parse_values("0, 0.5"), parse_values("4x4,8x8"), parse_values("(1, 0), (0, 1)")
    ([0, 0.5], ['4x4', '8x8'], [(1, 0), (0, 1)])
    """
    try:
        return list(_literal(_expression(f"[{text}]")))
    except _NOT_A_LITERAL:
        return [parse_kwargs([f"value={part}"])["value"] for part in text.split(",")]


@dataclass(frozen=True)
class WrapperCall:
    """A wrapper named in text. Calling it with an env imports the wrapper and applies it."""

    module: str
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, env: Any) -> Any:
        return find(self.module, self.name)(env, *self.args, **self.kwargs)

    def __str__(self) -> str:
        return _spell(f"{self.module}:{self.name}", self.args, self.kwargs)


def parse_wrapper(text: str) -> WrapperCall:
    """Read `module:Class` or `module:Class(k=v)`."""
    example = "such as 'gymnasium.wrappers:FrameStackObservation(stack_size=4)'"
    if not (match := _CALL.fullmatch(text)):
        raise UsageError(f"wrapper {text!r}: expected MODULE:CLASS or MODULE:CLASS(K=V), {example}")
    try:
        call = _expression(f"wrapper{match[3] or '()'}")
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
            raise ValueError("more than one call")
        kwargs = {keyword.arg: _literal(keyword.value) for keyword in call.keywords if keyword.arg}
        if len(kwargs) != len(call.keywords):
            raise ValueError("unpacked or repeated keywords")
        return WrapperCall(match[1], match[2], tuple(map(_literal, call.args)), kwargs)
    except _NOT_A_LITERAL:
        raise UsageError(
            f"wrapper {text!r}: arguments must be literals (numbers, quoted text, lists), {example}"
        ) from None


def import_module(name: str) -> ModuleType:
    """Import a module that the user named: an installed one, or else one in the working folder."""
    if name.endswith(".py") or not all(part.isidentifier() for part in name.replace("-", "_").split(".")):
        raise EnvError(f"{name!r} is no module's name; write the file sim/my_envs.py as sim.my_envs")
    # Only now, and last, so that no stray file there is ever imported in place of a package.
    if (here := os.getcwd()) not in sys.path and PathFinder.find_spec(name.partition(".")[0], [here]):
        sys.path.append(here)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise EnvError(
            f"cannot import {name!r}: there is no module {error.name!r}; install its package, "
            "or, if it is a file of yours, run from its folder or add that to PYTHONPATH"
        ) from error
    except FAILURES as error:
        raise EnvError(f"importing {name!r} raised {explain(error)}") from error


def find(module: str, name: str) -> Callable[..., Any]:
    """The function or class `module:name`."""
    found: Any = import_module(module)
    for part in name.split("."):
        if not hasattr(found, part):
            public = [other for other in getattr(found, "__all__", dir(found)) if not other.startswith("_")]
            raise EnvError(f"{module} has no {name!r}; {did_you_mean(part, public)}")
        found = getattr(found, part)
    if not callable(found):
        raise EnvError(f"{module}:{name} is a {type(found).__name__}; name a class or a function")
    return found  # type: ignore[no-any-return]


def label(function: Callable[..., Any]) -> str:
    """A name for a callable that is the same in every process."""
    if isinstance(function, WrapperCall):
        return str(function)
    if isinstance(function, functools.partial):
        return _spell(label(function.func), function.args, function.keywords)
    if isinstance(name := getattr(function, "env_name", None), str) and not isinstance(function, type):
        return name
    named: Any = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}:{named.__qualname__}"


def shown(value: Any) -> str:
    """A value's `repr`, without the addresses that differ from run to run."""
    text = repr(value)
    return text if isinstance(value, str) else re.sub(r" at 0x[0-9A-Fa-f]+(?=>)", "", text)


def _spell(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    arguments = [*map(shown, args), *(f"{key}={shown(value)}" for key, value in kwargs.items())]
    return f"{name}({', '.join(arguments)})" if arguments else name


def _expression(text: str) -> ast.expr:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the parser's remarks on odd escapes and numbers
        return ast.parse(text, mode="eval").body


class _Words(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_WORDS[node.id.lower()]) if node.id.lower() in _WORDS else node


def _literal(node: ast.expr) -> Any:
    return ast.literal_eval(_Words().visit(node))
