"""Exponentials, logarithms and their kin, on vectors of float32 or float64.

Each is within a few units in the last place over the whole range, infinities included, and passes NaN on.
They are made of exact instructions, and their constants are literals or come from exact arithmetic on those.
So neither the machine that compiles them nor the one that runs them has a say in any bit.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from policyrunner.policies.compiler.instructions import BOOL, INT32, Value, select

LN2 = 0.6931471805599453
# ln 2 in two parts per type; the first has so few bits that its product with any exponent is exact.
_LN2_PARTS = {4: (0.693359375, -2.1219444005469057e-4), 8: (0.6931471803691238, 1.9082149292705877e-10)}

# Polynomials through Chebyshev's points, with the constant term first.
# fmt: off
_EXP = (0.5, 0.16666573, 0.04166655, 0.008363767, 0.0013926919)  # (exp(r) - 1 - r) / r^2, for |r| < 0.35
_COTH = {  # (r coth(r) - 1) / r^2 by r^2, for |r| < 0.18; for float64 it is Taylor's series
    4: (0.3333331, -0.022158911),
    8: (1 / 3, -1 / 45, 2 / 945, -1 / 4725, 2 / 93555, -1382 / 638512875),
}
_ERF = (  # erf(x) / x by x^2, for x < 1
    1.1283791, -0.37612626, 0.11283594, -0.026854211, 0.0051890872, -0.00080168643, 7.875875e-05,
)
_LOG_ERFC = (  # log(erfc(x)) by x - 1, for 1 < x < 4
    -1.8496056, -2.6389678, -0.8431047, -0.04157574, 0.010077808, -0.0020543009, 0.00032023957,
    -3.296083e-05, 1.6371514e-06,
)
_SCALED_ERFC = (  # exp(x^2) erfc(x) by (x - 3) / (x + 3), for 1 < x < 6
    0.17900115118138996, -0.32623356004303716, 0.24560380171233195, -0.15011593650078744,
    0.07166583719774874, -0.024392499318273194, 0.004269136347508256, 0.0007077464443901538,
    -0.0005970623517093284, 4.525472635483354e-05, 6.406182073530546e-05, -1.284889451252353e-05,
    -8.008021319412685e-06, 2.023603179641757e-06, 1.2801900862962662e-06,
)
# fmt: on


def is_nan(x: Value) -> Value:
    return x.differs(x) if x.is_float else x.code.constant(False, BOOL, x.length)


def magnitude(x: Value) -> Value:
    return x.exact("fabs") if x.is_float else select(x < 0, -x, x) if x.dtype.kind == "i" else x


def _is_zero(x: Value, sign: int) -> bool:
    """Some compilers turn a choice against a constant into an instruction for which -0 is less than +0.

    So we choose that way too, and they change nothing.
    """
    return x.is_float and x.op == "constant" and x.detail == 0 and math.copysign(1, x.detail) == sign


def at_least(x: Value, bound: Value | float) -> Value:
    """The larger of the two, for a bound that is no NaN."""
    bound = x.like(bound)
    return select(x <= bound if _is_zero(bound, 1) else x < bound, bound, x)


def at_most(x: Value, bound: Value | float) -> Value:
    """The smaller of the two, for a bound that is no NaN."""
    bound = x.like(bound)
    return select(x >= bound if _is_zero(bound, -1) else x > bound, bound, x)


def _is_number(x: Value) -> bool:
    return not x.is_float or (x.op == "constant" and not math.isnan(x.detail))


def maximum(a: Value, b: Value) -> Value:
    return at_least(a, b) if _is_number(b) else select(is_nan(b), b, at_least(a, b))


def minimum(a: Value, b: Value) -> Value:
    return at_most(a, b) if _is_number(b) else select(is_nan(b), b, at_most(a, b))


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule, with the constant term first in the list."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def in_float64(function: Callable[..., Value]) -> Callable[..., Value]:
    """For a rare function: one formula serves both types."""

    @functools.wraps(function)
    def widely(*operands: Value) -> Value:
        return function(*(x.cast(np.dtype(np.float64)) for x in operands)).cast(operands[0].dtype)

    return widely


def bits(x: Value) -> Value:
    return x.bitcast(f"u{x.dtype.itemsize}")


def _power_of_two(biased_exponent: Value, like: Value) -> Value:
    return (biased_exponent << np.finfo(like.dtype).nmant).bitcast(like.dtype)


def _nearest_whole(x: Value, factor: float, more: int = 0) -> tuple[Value, Value]:
    """The whole number n nearest to `x * factor`; and bits whose lowest are the exponent of 2^(n + more)."""
    info = np.finfo(x.dtype)
    rounder = (3 << info.nmant - 1) + info.maxexp - 1 + more  # adding it leaves no bits for a fraction
    shifted = x.fma(factor, rounder)
    return shifted - rounder, bits(shifted)


def _split_exp(x: Value) -> tuple[Value, Value]:
    """n and p with exp(x) = 2^n (1 + p), where n is given as bits."""
    n, exponent = _nearest_whole(x, 1 / LN2)
    high, low = _LN2_PARTS[x.dtype.itemsize]
    r = n.fma(-low, n.fma(-high, x))
    series = _EXP if x.dtype.itemsize == 4 else [1 / math.factorial(k) for k in range(2, 14)]
    return exponent, (r * r).fma(polynomial(r, series), r)


def exp(x: Value) -> Value:
    info = np.finfo(x.dtype)
    vanishes = x < (info.minexp - info.nmant - 1) * LN2
    # Masked logits vanish all the time, and to get there by underflow is very slow.
    exponent, p = _split_exp(select(vanishes, x.like(0), at_most(x, (info.maxexp + 1) * LN2)))
    # 2^n is applied in two halves, since it may itself be out of range where the result is not.
    twice_biased = exponent + (info.maxexp - 1)
    half = twice_biased >> 1
    scale = _power_of_two(half, x)
    return select(vanishes, x.like(0), p.fma(scale, scale) * _power_of_two(twice_biased - half, x))


def expm1_below_zero(x: Value) -> Value:
    """exp(x) - 1 for x <= 0, without the cancellation near 0."""
    exponent, p = _split_exp(at_least(x, -40))
    scale = _power_of_two(exponent, x)
    return p.fma(scale, scale - 1)


def tanh(x: Value) -> Value:
    """Small networks spend much of their time here, so it takes as few instructions as we could find.

    With |x| = r - n ln(2) / 2 and b = r coth(r) - r, exp(-2 |x|) is 2^n b / (b + 2 r). That fraction and
    tanh's own need one division. One part of ln 2 will do: where its error grows, the exponential is tiny.
    """
    size = at_most(magnitude(x), 20)
    n, exponent = _nearest_whole(size, -2 / LN2, -1)
    r, half_power = n.fma(LN2 / 2, size), _power_of_two(exponent, x)
    square = r * r
    b = square.fma(polynomial(square, _COTH[x.dtype.itemsize]), 1 - r)
    result = (0.5 - half_power).fma(b, r) / (0.5 + half_power).fma(b, r)
    return (bits(result) | bits(x) & 1 << 8 * x.dtype.itemsize - 1).bitcast(x.dtype)


def sigmoid(x: Value) -> Value:
    """Gives 0 for a subnormal result, which would slow the next layer down many times."""
    negative = -magnitude(x)
    vanishes = negative < np.finfo(x.dtype).minexp * LN2
    exponent, p = _split_exp(select(vanishes, x.like(0), negative))
    scale = select(vanishes, x.like(0), _power_of_two(exponent, x))
    e = p.fma(scale, scale)
    return select(x < 0, e, 1) / (e + 1)


def _split_log(x: Value) -> tuple[Value, Value]:
    """n and f with x = 2^n (1 + f), where 1 + f lies between the roots of 1/2 and 2."""
    info, signed = np.finfo(x.dtype), f"i{x.dtype.itemsize}"
    subnormal = x < float(info.tiny)
    word = select(subnormal, x * (1 << info.nmant), x).bitcast(signed)
    exponent = (word - int(np.array(math.sqrt(0.5), x.dtype).view(signed))) >> info.nmant
    n = exponent.cast(INT32).cast(x.dtype) - select(subnormal, x.like(info.nmant), 0)
    return n, (word - (exponent << info.nmant)).bitcast(x.dtype) - 1


def _with_limits_of_log(x: Value, result: Value) -> Value:
    special = select(x < 0, x.like(math.nan), select(x.equals(0), x.like(-math.inf), x))
    return select((x > 0) & (x < math.inf), result, special)


def log(x: Value) -> Value:
    n, f = _split_log(x)
    # log(1 + f) = 2 atanh(s) = f - s (f - 2 s^2/3 - 2 s^4/5 - ...)
    s = f / (f + 2)
    z = s * s
    series = [2 / (2 * k + 3) for k in range(4 if x.dtype.itemsize == 4 else 10)]
    high, low = _LN2_PARTS[x.dtype.itemsize]
    return _with_limits_of_log(x, n.fma(high, n.fma(low, s.fma(z.fma(polynomial(z, series), -f), f))))


def log1p(x: Value) -> Value:
    """log(1 + x), for a finite x above -1."""
    rounded = x + 1
    return log(rounded) + (x - (rounded - 1)) / rounded


def softplus(x: Value) -> Value:
    return at_least(x, 0) + log1p(exp(-magnitude(x)))


def erf(x: Value) -> Value:
    if x.dtype.itemsize == 4:
        size = at_most(magnitude(x), 4)  # from there on it rounds to 1
        series: Sequence[float] = _ERF
        far = -expm1_below_zero(polynomial(size - 1, _LOG_ERFC))
    else:
        size = at_most(magnitude(x), 6)
        series = [(-1) ** k * 2 / math.sqrt(math.pi) / (math.factorial(k) * (2 * k + 1)) for k in range(18)]
        far = 1 - exp(-size * size) * polynomial((size - 3) / (size + 3), _SCALED_ERFC)
    return select(size < 1, size * polynomial(size * size, series), far).exact("copysign", x)


def _exact_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """The rounded sum, and what the rounding lost."""
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


def _exact_product(a: Value, b: Value) -> tuple[Value, Value]:
    """The same for a product of float64s. It needs no `fma`, so that it holds on any CPU."""
    a1, b1 = ((bits(x) >> 27 << 27).bitcast(x.dtype) for x in (a, b))
    a2, b2, product = a - a1, b - b1, a * b
    return product, a1 * b1 - product + a1 * b2 + a2 * b1 + a2 * b2


def _long_log(x: Value) -> tuple[Value, Value]:
    """A float64's logarithm as the sum of two, good to 64 bits: n ln 2 + 2 s + 2 s^3/3 + 2 s^5/5 + ..."""
    n, f = _split_log(x)
    divisor, divisor_low = _exact_sum(f, f.like(2))
    s = f / divisor
    back, back_low = _exact_product(s, divisor)
    s_low = (f - back - back_low - s * divisor_low) / divisor
    z, z_low = _exact_product(s, s)
    cube, cube_low = _exact_product(z, s)
    term, term_low = _exact_product(cube, s.like(2 / 3))
    term_low += (cube_low + z_low * s + 3 * z * s_low) * (2 / 3) + cube * 3.700743415417188e-17
    high, low = _LN2_PARTS[8]
    first, first_low = _exact_sum(n * high, 2 * s)
    second, second_low = _exact_sum(first, term)
    rest = cube * z * polynomial(z, [2 / (2 * k + 5) for k in range(11)])
    return _exact_sum(second, first_low + second_low + n * low + 2 * s_low + term_low + rest)


@in_float64
def power(x: Value, y: Value) -> Value:
    """With the special cases of C's `pow`."""
    size = magnitude(x)
    high, low = _long_log(size)
    product, lost = _exact_product(_with_limits_of_log(size, high), y)
    rough = exp(product)
    result = select((rough > 0) & (rough < math.inf), rough + rough * (lost + y * low), rough)
    result = select(y.equals(0) | x.equals(1) | (x.equals(-1) & ~is_nan(y)), x.like(1), result)
    whole, half = y.exact("floor").equals(y), y * 0.5
    result = select(whole & half.exact("floor").differs(half), result.exact("copysign", x), result)
    return select((x < 0) & (x > -math.inf) & ~whole, x.like(math.nan), result)
