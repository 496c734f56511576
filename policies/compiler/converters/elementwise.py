"""Operators that work element by element. Each is a function of vectors, with attributes as keywords."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from policyrunner.policies.compiler import maths, trigonometry
from policyrunner.policies.compiler.converters.table import converter
from policyrunner.policies.compiler.instructions import Value, select
from policyrunner.policies.compiler.operations import Dense, RowTensor, apply
from policyrunner.policies.graphs import constant, dtype_of

Function = Callable[..., Value]


def _floats_only(node: ir.Node) -> str | None:
    return None if dtype_of(node.outputs[0]).kind == "f" else "it works on integers"


def elementwise(name: str, *, floats: bool = False) -> Callable[[Function], Function]:
    """Register a function of vectors as an operator's converter."""

    def register(function: Function) -> Function:
        @converter(name, check=_floats_only if floats else None)
        def convert(node: ir.Node, *inputs: RowTensor) -> RowTensor:
            given = {name: found.value for name, found in node.attributes.items() if name[:1] != "_"}
            bound = functools.partial(function, **given)  # the standard leaves names with `_` to tools
            return apply(bound, *inputs, dtype=dtype_of(node.outputs[0]), sparse=name == "Relu")

        return function

    return register


def _chained(combine: Function) -> Function:
    return lambda *operands: functools.reduce(combine, operands)


_PLAIN: dict[str, Function] = {
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Abs": maths.magnitude,
    "Sum": _chained(operator.add),
    "Max": _chained(maths.maximum),
    "Min": _chained(maths.minimum),
    "Mean": lambda *operands: functools.reduce(operator.add, operands) / len(operands),
    "Sign": lambda x: select(x > 0, x.like(1), x if x.dtype.kind == "u" else select(x < 0, x.like(-1), x)),
    "Equal": Value.equals,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "IsNaN": maths.is_nan,
    "Where": select,
    "Relu": lambda x: maths.at_least(x, 0),
    "PRelu": lambda x, slope: select(x < 0, x * slope, x),
    **dict.fromkeys(("And", "BitwiseAnd"), operator.and_),
    **dict.fromkeys(("Or", "BitwiseOr"), operator.or_),
    **dict.fromkeys(("Xor", "BitwiseXor"), operator.xor),
    **dict.fromkeys(("Not", "BitwiseNot"), operator.invert),
}
_OF_FLOATS: dict[str, Function] = {
    "Reciprocal": lambda x: 1 / x,
    "Sqrt": lambda x: x.exact("sqrt"),
    "Floor": lambda x: x.exact("floor"),
    "Ceil": lambda x: x.exact("ceil"),
    "Round": lambda x: x.exact("rint"),
    "Exp": maths.exp,
    "Log": maths.log,
    "Erf": maths.erf,
    "Tanh": maths.tanh,
    "Sigmoid": maths.sigmoid,
    "Softplus": maths.softplus,
    "Softsign": lambda x: x / (maths.magnitude(x) + 1),
    "Mish": lambda x: x * maths.tanh(maths.softplus(x)),
    **{
        name: getattr(trigonometry, name.lower())
        for name in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh")
    },
}
for _name, _function in (_PLAIN | _OF_FLOATS).items():
    elementwise(_name, floats=_name in _OF_FLOATS)(_function)


def add(a: RowTensor, b: RowTensor) -> RowTensor:
    """`a + b`. One constant per column after a bare matrix product becomes that layer's bias."""
    for product, other in ((a, b), (b, a)):
        layer, bias = product.operation, other.array
        if isinstance(layer, Dense) and layer.bias is None and bias is not None:
            columns = layer.weights.shape[1:]
            if product.shape[-1:] == columns == bias.shape[-1:] == (bias.size,):
                shape = np.broadcast_shapes(a.shape, b.shape)
                return RowTensor(replace(layer, bias=bias.ravel()), shape)
    return apply(operator.add, a, b)


@converter("Add")
def _add(node: ir.Node, a: RowTensor, b: RowTensor) -> RowTensor:
    return add(a, b)


def _traps(divisor: Value) -> Value:
    """Where the CPU could stop the process over an integer division."""
    return divisor.equals(0) | divisor.equals(-1) if divisor.dtype.kind == "i" else divisor.equals(0)


@elementwise("Div")
def divide(a: Value, b: Value) -> Value:
    if a.is_float:
        return a / b
    traps = _traps(b)
    return select(traps, a * b, a / select(traps, b.like(1), b))  # by zero it gives 0, as numpy does


@elementwise("Mod")
def modulo(a: Value, b: Value, *, fmod: int = 0) -> Value:
    rest = a.exact("fmod", b) if a.is_float else a % select(_traps(b), b.like(1), b)
    return rest if fmod else select(rest.differs(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def _small_exponent(node: ir.Node) -> int | None:
    exponent = constant(node.inputs[1])
    if exponent is None or exponent.size != 1:
        return None
    return int(exponent.item()) if exponent in (1, 2, 3, 4) else None


@converter("Pow", check=lambda node: None if _small_exponent(node) else _floats_only(node))
def power(node: ir.Node, base: RowTensor, exponent: RowTensor) -> RowTensor:
    if times := _small_exponent(node):
        return apply(lambda _, x: functools.reduce(operator.mul, [x] * times), exponent, base)
    return apply(maths.power, base, exponent.cast(base.dtype))


@converter("Clip")
def clip(
    node: ir.Node, x: RowTensor, low: RowTensor | None = None, high: RowTensor | None = None
) -> RowTensor:
    for limit, bound in ((maths.maximum, low), (maths.minimum, high)):
        if bound is not None:
            x = apply(limit, x, bound.reshape())
    return x


@converter("Cast", "CastLike")
def cast(node: ir.Node, x: RowTensor, like: RowTensor | None = None) -> RowTensor:
    return x.cast(dtype_of(node.outputs[0]))


@elementwise("IsInf")
def is_infinite(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    if detect_negative and detect_positive:
        return maths.magnitude(x).equals(math.inf)
    return x.equals(math.inf if detect_positive else -math.inf if detect_negative else math.nan)


@elementwise("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return select(x < 0, x * alpha, x)


@elementwise("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return select(x <= alpha, x.like(0), x)


@elementwise("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return select(x < 0, maths.expm1_below_zero(x) * alpha, x)


@elementwise("Selu")
def selu(x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return elu(x, alpha=alpha) * gamma


@elementwise("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return maths.at_most(maths.at_least(x * alpha + beta, 0), 1)


@elementwise("HardSwish")
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6)


@elementwise("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return x * maths.sigmoid(x * alpha)


@elementwise("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    if approximate == "tanh":  # (1 + tanh u) / 2 is sigmoid(2u)
        return x * maths.sigmoid((x * x).fma(0.044715, 1) * x * math.sqrt(8 / math.pi))
    return x * maths.erf(x * math.sqrt(0.5)).fma(0.5, 0.5)
