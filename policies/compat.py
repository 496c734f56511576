"""What differs among the versions of Python and of the packages that we allow. Nothing else asks."""

import enum
import functools
import importlib
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from contextvars import Context
from typing import Any

import numpy as np

__all__ = [
    "StrEnum",
    "assert_allclose",
    "has_reset_masks",
    "infer_outputs",
    "input_types",
    "keeping_scalar_types",
    "llvm_source",
    "normalize_axis_index",
    "normalize_axis_tuple",
    "older",
    "scipy_seed",
    "silently",
    "sqlite_code",
    "start_llvm",
    "tomllib",
]


def older(module: str, release: str) -> bool:
    """Whether a module, which this imports, is from before a release such as "1.15"."""
    return _numbers(importlib.import_module(module).__version__) < _numbers(release)


@functools.cache
def _numbers(release: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", release)[:3]]


if sys.version_info >= (3, 11):
    from enum import StrEnum

    import tomllib
else:
    import tomli as tomllib

    class StrEnum(str, enum.Enum):
        """Members are their values, in text too."""

        __str__ = str.__str__


if not older("numpy", "2"):
    from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
else:
    from numpy.core.numeric import normalize_axis_index, normalize_axis_tuple  # type: ignore[no-redef]


def assert_allclose(found: Any, expected: Any, *tolerances: Any, strict: bool = False, **more: Any) -> None:
    """numpy's, which has `strict` only from 2.0: the shapes and the types must be the same too."""
    ours, theirs = (f"{x.dtype} of shape {x.shape}" for x in map(np.asarray, (found, expected)))
    if strict and ours != theirs:
        raise AssertionError(f"got {ours}, not {theirs} {more.get('err_msg', '')}")
    np.testing.assert_allclose(found, expected, *tolerances, **more)


def silently(context: Context) -> Callable[..., Any]:
    """`context.run`, with infinities and NaN arising in silence. numpy 1 sets that for the thread."""
    if older("numpy", "2"):

        def run(*arguments: Any) -> Any:
            with np.errstate(all="ignore"):
                return context.run(*arguments)

        return run
    context.run(np.seterr, all="ignore")  # entering it costs a twentieth of what `np.errstate` does
    return context.run


def keeping_scalar_types(step: Callable[..., list[Any]], dtypes: Iterable[Any]) -> Callable[..., list[Any]]:
    """A step whose results of rank 0 have these types. numpy 1 widens a scalar that meets a Python number."""
    if not older("numpy", "2"):
        return step
    dtypes = list(dtypes)

    def narrowed(*inputs: Any) -> list[Any]:
        pairs = zip(step(*inputs), dtypes, strict=False)
        return [y if dtype is None or y.ndim else y.astype(dtype, copy=False) for y, dtype in pairs]

    return narrowed


def has_reset_masks() -> bool:
    """Whether gymnasium's vector envs heed a `reset_mask`. Those of 1.0 reset every lane, with no word."""
    return not older("gymnasium", "1.1")


def infer_outputs(
    schema: Any, node: Any, types: dict[str, Any], known: dict[str, Any], opsets: Mapping[str, int]
) -> dict[str, Any]:
    """onnx's `infer_node_outputs`, with what it gets wrong before 1.21 put right."""
    import onnx

    imports = [onnx.helper.make_opsetid(*opset) for opset in opsets.items()]
    if not older("onnx", "1.21"):
        return onnx.shape_inference.infer_node_outputs(schema, node, types, known, opset_imports=imports)
    if _holds_unknown(node, opsets):  # outside a model, such a node crashes it
        inputs = [onnx.helper.make_value_info(*item) for item in types.items()]
        graph = onnx.helper.make_graph([node], "node", inputs, [])
        model = onnx.shape_inference.infer_shapes(onnx.helper.make_model(graph, opset_imports=imports))
        return {value.name: value.type for value in model.graph.value_info}
    if schema.name in ("GreaterOrEqual", "LessOrEqual"):  # these have no inference of their own
        schema = onnx.defs.get_schema(schema.name.removesuffix("OrEqual"), 13)
    # The public function gives no types where there is no inference, and in 1.16 trips on an omitted input.
    given = [{name: x.SerializeToString() for name, x in protos.items()} for protos in (types, known)]
    answers = schema._infer_node_outputs(node.SerializeToString(), *given, {}, dict(opsets), onnx.IR_VERSION)
    found = {name: onnx.TypeProto.FromString(kind) for name, kind in answers.items()}
    if node.output[0] in found:
        _fill_sizes(node, found[node.output[0]].tensor_type.shape.dim, types, known)
    return found


def _fill_sizes(node: Any, sizes: Any, types: dict[str, Any], known: dict[str, Any]) -> None:
    """The sizes of a OneHot or an Einsum, which onnx 1.16 leaves open."""
    import onnx

    settings = {attribute.name: attribute for attribute in node.attribute}
    if node.op_type == "OneHot" and sizes and node.input[1] in known:
        depth = onnx.numpy_helper.to_array(known[node.input[1]]).item()
        if 0 <= depth < 2**63:
            sizes[settings["axis"].i if "axis" in settings else -1].dim_value = int(depth)
    if node.op_type == "Einsum" and all(node.input) and b"." not in settings["equation"].s:
        terms, _, result = settings["equation"].s.replace(b" ", b"").partition(b"->")
        for label, size in zip(result, sizes, strict=False):
            alike = [
                dim
                for term, name in zip(terms.split(b","), node.input, strict=False)
                for letter, dim in zip(term, types[name].tensor_type.shape.dim, strict=False)
                if letter == label
            ]
            if alike:
                size.CopyFrom(next((dim for dim in alike if dim.dim_value != 1), alike[0]))


def input_types(schema: Any, formal: Any) -> list[str]:
    """`formal.types`, which onnx 1.20 cannot hand over."""
    named = (each for each in schema.type_constraints if each.type_param_str == formal.type_str)
    return next((each.allowed_type_strs for each in named), [formal.type_str])


def _holds_unknown(node: Any, opsets: Mapping[str, int]) -> bool:
    import onnx

    return any(
        not onnx.defs.has(inner.op_type, opsets.get(inner.domain, 0), inner.domain)
        or _holds_unknown(inner, opsets)
        for attribute in node.attribute
        for inner in attribute.g.node
    )


def start_llvm(llvm: Any) -> None:
    """Before llvmlite 0.45 this is required; from then on it is an error."""
    if older("llvmlite", "0.45"):
        llvm.initialize()


def llvm_source(source: str) -> str:
    """Our IR as the installed LLVM reads it. Before llvmlite 0.45, it has neither `splat` nor `ptr`."""
    if not older("llvmlite", "0.45"):
        return source

    def spell_out(splat: re.Match[str]) -> str:
        # A splat has the length of the last vector type before it on its line.
        line = source[source.rfind("\n", 0, splat.start()) + 1 : splat.start()]
        return f"<{', '.join([splat[1]] * int(re.findall(r'<([0-9]+) x ', line)[-1]))}>"

    def cast_around(access: re.Match[str]) -> str:
        name, verb, kind, stored, address, rest = access.groups("")
        typed = f"%typed{access.start()}"
        text = f"{verb} {kind}{stored}, {kind}* {typed}{rest}"
        if verb == "getelementptr":
            text = f"{typed}.at = {text}\n  {name}bitcast {kind}* {typed}.at to ptr"
        return f"  {typed} = bitcast ptr {address} to {kind}*\n  {name * (verb == 'load')}{text}"

    source = re.sub(r"splat \((.*?)\)", spell_out, source)
    source = re.sub(_LLVM_ACCESS, cast_around, source, flags=re.M)
    source = re.sub(r"(%\w+) = (alloca ptr.*)", r"\1.at = \2\n  \1 = bitcast ptr* \1.at to ptr", source)
    return re.sub(r"\bptr\b", "i8*", source).replace("@llvm.prefetch.p0(", "@llvm.prefetch.p0i8(")


_LLVM_ACCESS = r"^  (%\w+ = )?(load|store|getelementptr) (<.*?>|\w+)(.*?), ptr (%\w+)(.*)$"


def scipy_seed(seed: int) -> dict[str, Any]:
    """The argument that seeds scipy's resampling. Given a generator, both names draw the same numbers."""
    return {"random_state" if older("scipy", "1.15") else "rng": np.random.default_rng(seed)}


def sqlite_code(error: Exception) -> int:
    """The primary result code of an error from sqlite3, or 0. Python 3.10 gives only SQLite's words."""
    if code := getattr(error, "sqlite_errorcode", 0):
        return code & 0xFF
    return next((code for words, code in _SQLITE_WORDS.items() if str(error).startswith(words)), 0)


SQLITE_BUSY, SQLITE_IOERR, SQLITE_CORRUPT, SQLITE_FULL, SQLITE_NOTADB = 5, 10, 11, 13, 26
_SQLITE_WORDS = {
    "database is locked": SQLITE_BUSY,
    "disk I/O error": SQLITE_IOERR,
    "database disk image is malformed": SQLITE_CORRUPT,
    "malformed database schema": SQLITE_CORRUPT,
    "database or disk is full": SQLITE_FULL,
    "file is not a database": SQLITE_NOTADB,
}
