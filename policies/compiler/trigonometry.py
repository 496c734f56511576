"""The circular and hyperbolic functions and their inverses, under the same terms as those of `maths`."""

import functools
import math

import numpy as np

from policyrunner.policies.compiler.instructions import INT64, Value, select
from policyrunner.policies.compiler.maths import (
    LN2,
    bits,
    exp,
    expm1_below_zero,
    in_float64,
    log,
    log1p,
    magnitude,
    polynomial,
)

_UINT64 = np.dtype(np.uint64)
_LIMB = 2**32 - 1
_HALF_PI_REST = 6.123233995736766e-17  # what float64 cannot hold of it
_HUGE = 1 << 28  # its square is so large that adding 1 changes nothing


@functools.cache
def _two_over_pi() -> list[int]:
    """2/pi in limbs of 32 bits, after two limbs of zeros. Machin's formula gives it in whole numbers."""
    one = 1 << 1400

    def inverse_tangent(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(310))

    digits = (one << 40 * 32) // (8 * inverse_tangent(5) - 2 * inverse_tangent(239))
    return [digits >> 32 * limb & _LIMB for limb in reversed(range(42))]


def _window_of_two_over_pi(first: Value, most: int, limbs: int) -> list[Value]:
    """That many limbs from the bit `first` on, which is at most `most`. The least significant comes first."""
    stages = (most >> 5).bit_length()
    words = [first.like(word) for word in [*_two_over_pi(), *[0] * 32][: (1 << stages) + limbs]]
    for stage in reversed(range(stages)):
        skips = (first & 32 << stage).differs(0)
        words = [select(skips, later, word) for word, later in zip(words, words[1 << stage :], strict=False)]
    shift = first & 31
    return [(words[i] << 32 | words[i + 1]) << shift >> 32 for i in reversed(range(limbs))]


def _quarter_turns(size: Value) -> tuple[Value, Value]:
    """q and r with size = q pi/2 + r and |r| <= pi/4; only the two lowest bits of q count.

    This is Payne and Hanek's way: the mantissa times just those bits of 2/pi that give no whole turns.
    """
    info, word = np.finfo(size.dtype), bits(size).cast(_UINT64)
    limbs, digits = 3 * size.dtype.itemsize // 4, info.nmant + 1
    mantissa = word & (1 << info.nmant) - 1 | 1 << info.nmant
    first = (word >> info.nmant) - (info.maxexp - 1 + info.nmant + 2 - 64)
    window = _window_of_two_over_pi(first, info.maxexp - info.nmant + 61, limbs)
    product = [word.like(0)] * limbs
    for start, factor in enumerate([mantissa & _LIMB, mantissa >> 32] if digits > 32 else [mantissa]):
        carry = word.like(0)
        for place in range(start, limbs):
            total = factor * window[place - start] + product[place] + carry
            product[place], carry = total & _LIMB, total >> 32
    *_, last, third, second, top = word.like(0), *product
    high, low = top << 32 | second, third << 32 | last
    # The fraction of a quarter turn, as a sign and 128 bits; from a half on, it counts back from the next.
    backwards = 0 - (high >> 61 & 1)
    upper, lower = (high << 2 | low >> 62) ^ backwards, low << 2 ^ backwards
    head, tail = (
        part.cast(INT64).cast(size.dtype) * math.ldexp(1, -exponent)
        for part, exponent in (
            (upper >> 64 - digits, digits),
            ((upper << digits | lower >> 64 - digits) >> 1, digits + 63),
        )
    )
    half_pi = float(size.dtype.type(math.pi / 2))
    r = head.fma(half_pi, head.fma(math.pi / 2 - half_pi + _HALF_PI_REST, tail * half_pi))
    # `size - size` is NaN for infinity and for NaN.
    r = select(backwards.differs(0), -r, r) + (size - size)
    small = size < math.pi / 4
    return select(small, word.like(0), (high >> 62) - backwards), select(small, size, r)


def _sine_and_cosine(r: Value) -> tuple[Value, Value]:
    """For |r| <= pi/4, by Taylor's series."""
    z, terms = r * r, range(1, 6 if r.dtype.itemsize == 4 else 9)
    sine = (r * z).fma(polynomial(z, [(-1) ** k / math.factorial(2 * k + 1) for k in terms]), r)
    return sine, z.fma(polynomial(z, [(-1) ** k / math.factorial(2 * k) for k in terms]), 1)


def _sine_after(turns: Value, r: Value) -> Value:
    sine, cosine = _sine_and_cosine(r)
    result = select((turns & 1).differs(0), cosine, sine)
    return select((turns & 2).differs(0), -result, result)


def _odd(result: Value, x: Value) -> Value:
    """An odd function of x, given its result for |x|."""
    return result * x.like(1).exact("copysign", x)


def sin(x: Value) -> Value:
    return _odd(_sine_after(*_quarter_turns(magnitude(x))), x)


def cos(x: Value) -> Value:
    turns, r = _quarter_turns(magnitude(x))
    return _sine_after(turns + 1, r)


@in_float64
def tan(x: Value) -> Value:
    turns, r = _quarter_turns(magnitude(x))
    (sine, cosine), swapped = _sine_and_cosine(r), (turns & 1).differs(0)
    return _odd(select(swapped, -cosine, sine) / select(swapped, sine, cosine), x)


def _angle(y: Value, x: Value) -> Value:
    """Of a point in the first quadrant: the nearest of three angles, plus Taylor's series for the rest."""
    flat, steep = y < x * 0.5, y * 0.5 > x
    t = select(flat, y, select(steep, -x, y - x)) / select(flat, x, select(steep, y, y + x))
    halves = select(flat, x.like(0), select(steep, x.like(1), 0.5))
    series = polynomial(z := t * t, [(-1) ** k / (2 * k + 1) for k in range(1, 26)])
    return halves * (math.pi / 2) + ((t * z).fma(series, halves * _HALF_PI_REST) + t)


@in_float64
def atan(x: Value) -> Value:
    return _odd(_angle(magnitude(x), x.like(1)), x)


def _other_side(x: Value) -> Value:
    return ((1 - x) * (1 + x)).exact("sqrt")


@in_float64
def asin(x: Value) -> Value:
    return _odd(_angle(magnitude(x), _other_side(x)), x)


@in_float64
def acos(x: Value) -> Value:
    angle = _angle(_other_side(x), magnitude(x))
    return select(x < 0, math.pi - (angle - 2 * _HALF_PI_REST), angle)


def _half_exp(size: Value) -> Value:
    """exp(size) / 2, which overflows a little later than exp does."""
    late = size > 700
    return exp(select(late, size - 16, size)) * select(late, size.like(4443055.260253936), 0.5)


@in_float64
def sinh(x: Value) -> Value:
    size = magnitude(x)
    return (expm1_below_zero(size * -2) * _half_exp(size)).exact("copysign", x)


@in_float64
def cosh(x: Value) -> Value:
    half = _half_exp(magnitude(x))
    return half + 0.25 / half


@in_float64
def asinh(x: Value) -> Value:
    size, square = magnitude(x), x * x
    return _odd(
        select(size > _HUGE, log(size) + LN2, log1p(size + square / ((square + 1).exact("sqrt") + 1))), x
    )


@in_float64
def acosh(x: Value) -> Value:
    beyond = x - 1
    near = log1p(beyond + beyond.fma(beyond, 2 * beyond).exact("sqrt"))
    return select(x < 1, x.like(math.nan), select(x > _HUGE, log(x) + LN2, near))


@in_float64
def atanh(x: Value) -> Value:
    size = magnitude(x)
    return _odd(select(size.equals(1), x.like(math.inf), 0.5 * log1p(2 * size / (1 - size))), x)
