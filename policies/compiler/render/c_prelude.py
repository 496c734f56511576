"""The top of a C file: settings and helpers that make every compiler do the same arithmetic."""

import re
from string import Template

_SETTINGS = r"""#include <float.h>
#include <math.h>
#include <string.h>

/* Every operation must be rounded as it is written. */
#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__) || \
    defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__) || defined(__NO_SIGNED_ZEROS__) || \
    defined(_M_FP_FAST)
#error "-ffast-math and its parts change actions and hide NaN: build this file with -fno-fast-math"
#endif
#if defined(FLT_EVAL_METHOD) && (FLT_EVAL_METHOD == 1 || FLT_EVAL_METHOD == 2 || FLT_EVAL_METHOD < 0)
#error "floats are computed in a wider type, which changes actions: on x86, add -msse2 -mfpmath=sse"
#endif
#if defined(__clang__)
#pragma STDC FP_CONTRACT OFF
#elif defined(__GNUC__)
#pragma GCC optimize("fp-contract=off")
#elif defined(_MSC_VER)
#pragma fp_contract(off)
#else
#pragma STDC FP_CONTRACT OFF
#endif

#if defined(__GNUC__)
/* A graph may well compare floats exactly, or compare what cannot differ. */
#pragma GCC diagnostic ignored "-Wfloat-equal"
#pragma GCC diagnostic ignored "-Wtype-limits"
#pragma GCC diagnostic ignored "-Wtautological-compare"
#define ${P}_INLINE static inline __attribute__((always_inline))
#define ${P}_RESTRICT __restrict
#else
#define ${P}_INLINE static inline
#define ${P}_RESTRICT
#endif

/* Built for any x86, the steps are compiled twice, and the CPU is asked whether it has FMA. */
#if defined(__GNUC__) && (defined(__x86_64__) || defined(__i386__)) && !defined(__FMA__) && \
    !defined(${P}_UNFUSED)
#define ${P}_ASKS_CPU
#define ${P}_STEP ${P}_INLINE
#else
#define ${P}_STEP static
#endif

/* The instructions for a fused multiply-add, where there are any. */
#if defined(__GNUC__)
#if defined(${P}_ASKS_CPU) || defined(__FMA__) || defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA) || \
    defined(__riscv_flen)
#define ${P}_FMAF __builtin_fmaf
#endif
#if defined(${P}_ASKS_CPU) || defined(__FMA__) || defined(__FP_FAST_FMA) || \
    (defined(__ARM_FEATURE_FMA) && defined(__ARM_FP) && (__ARM_FP & 8)) || \
    (defined(__riscv_flen) && __riscv_flen >= 64)
#define ${P}_FMA __builtin_fma
#endif
#elif defined(_MSC_VER) && (defined(__AVX2__) || defined(_M_ARM64))
#define ${P}_FMAF fmaf
#define ${P}_FMA fma
#endif
"""

_WIDE_CONSTANTS = """\
/* If this fails, a constant such as 0.1 has too few bits: build with -fno-single-precision-constant. */
typedef char ${p}_needs_double_constants[sizeof 0.1 == 8 ? 1 : -1]; /* -fno-single-precision-constant */
"""

_FMAF = """\
/* a * b + c, rounded once. */
${P}_INLINE float ${p}_fmaf(float a, float b, float c)
{
#if defined(${P}_UNFUSED)
    return a * b + c;
#elif defined(${P}_FMAF)
    return ${P}_FMAF(a, b, c);
#else
    /* Some C libraries round twice. Here the product is exact, and a sum that could pass for a tie
       between two floats is moved towards what its own rounding lost. */
    const double product = (double)a * (double)b, addend = (double)c;
    double sum = product + addend;
    uint64_t bits;
    (void)sizeof(char[sizeof sum == sizeof bits ? 1 : -1]); /* needs a double of 64 bits */
    memcpy(&bits, &sum, sizeof bits);
    if ((bits & 0xfffffff) == 0) {
        const double share = sum - product, lost = (product - (sum - share)) + (addend - share);
        if (lost > 0 || lost < 0) {
            bits = (lost > 0) == (sum > 0) ? bits + 1 : bits - 1;
            memcpy(&sum, &bits, sizeof sum);
        }
    }
    return (float)sum;
#endif
}
"""

_FMA = """\
/* a * b + c, rounded once. */
#if defined(${P}_UNFUSED)
${P}_INLINE double ${p}_fma(double a, double b, double c) { return a * b + c; }
#elif defined(${P}_FMA)
${P}_INLINE double ${p}_fma(double a, double b, double c) { return ${P}_FMA(a, b, c); }
#else
/* Some C libraries round twice, so it is worked out in integers. This is (high + low / 2^64) 2^exponent. */
typedef struct { uint64_t high, low; int exponent; } ${p}_long;

/* The size of a finite number other than 0, with its first bit at 2^60. */
static ${p}_long ${p}_unpack(double x)
{
    ${p}_long n = {0, 0, 0};
    memcpy(&n.high, &x, sizeof x);
    const int biased = (int)(n.high >> 52 & 0x7ff);
    n.high = (n.high << 12 >> 4) | (uint64_t)(biased != 0) << 60;
    n.exponent = (biased ? biased : 1) - 1083;
    for (; !(n.high >> 60); n.exponent--) n.high <<= 1;
    return n;
}

/* Raise the exponent to at least this one. Any bit that drops out sets the last bit. */
static void ${p}_align(${p}_long *n, int exponent)
{
    while (n->exponent < exponent) {
        const int by = exponent - n->exponent < 63 ? exponent - n->exponent : 63;
        n->low = n->high << (64 - by) | n->low >> by | (uint64_t)(n->low << (64 - by) != 0);
        n->high >>= by;
        n->exponent += by;
    }
}

static void ${p}_negate(${p}_long *n)
{
    n->low = 0 - n->low;
    n->high = ~n->high + (uint64_t)(n->low == 0);
}

static double ${p}_fma(double a, double b, double c)
{
    if (a == 0 || b == 0 || !(fabs(a) <= DBL_MAX && fabs(b) <= DBL_MAX)) return a * b + c;
    if (!(fabs(c) <= DBL_MAX)) return c;
    if (c == 0) return a * b;

    const ${p}_long x = ${p}_unpack(a), y = ${p}_unpack(b);
    const uint64_t x1 = x.high >> 30, x0 = (x.high << 2) & 0xffffffff;
    const uint64_t y1 = y.high >> 30, y0 = (y.high << 2) & 0xffffffff;
    const uint64_t middle = x1 * y0 + x0 * y1 + (x0 * y0 >> 32);
    ${p}_long sum = {
        x1 * y1 + (middle >> 32), middle << 32 | (x0 * y0 & 0xffffffff), x.exponent + y.exponent + 60};
    ${p}_long addend = ${p}_unpack(c);
    ${p}_align(&sum, addend.exponent);
    ${p}_align(&addend, sum.exponent);

    int negative = (a < 0) != (b < 0);
    if (negative != (c < 0)) ${p}_negate(&addend);
    sum.low += addend.low;
    sum.high += addend.high + (uint64_t)(sum.low < addend.low);
    if (sum.high >> 63) {
        ${p}_negate(&sum);
        negative = !negative;
    }
    if (!sum.high && !sum.low) return 0;

    for (; !(sum.high >> 62); sum.exponent--) {
        sum.high = sum.high << 1 | sum.low >> 63;
        sum.low <<= 1;
    }
    ${p}_align(&sum, -1084); /* for a subnormal result */
    const uint64_t kept = sum.high >> 10, rest = (sum.high & 0x3ff) | (uint64_t)(sum.low != 0);
    uint64_t bits = UINT64_C(0x7ff) << 52;
    if (sum.exponent + 1084 < 0x7fe)
        bits = ((uint64_t)(sum.exponent + 1084) << 52) + kept + (uint64_t)(rest + (kept & 1) > 0x200);
    memcpy(&c, &bits, sizeof c);
    return negative ? -c : c;
}
#endif
"""

_ADD = """\
${P}_INLINE double ${p}_add(double a, double b)
{
#if defined(__arm__) && !(defined(__ARM_FP) && (__ARM_FP & 8))
    /* libgcc's routine can round the wrong way where the exponents are 33 apart. Then add in two parts,
       of which the first is exact. */
    uint64_t a_bits, b_bits;
    memcpy(&a_bits, &a, sizeof a);
    memcpy(&b_bits, &b, sizeof b);
    const int apart = (int)(a_bits >> 52 & 0x7ff) - (int)(b_bits >> 52 & 0x7ff);
    if (apart == 33 || apart == -33) {
        const uint64_t bits = (apart > 0 ? b_bits : a_bits) >> 36 << 36;
        double head;
        memcpy(&head, &bits, sizeof head);
        return apart > 0 ? (a + head) + (b - head) : (b + head) + (a - head);
    }
#endif
    return a + b;
}
"""

_WIDEN = """\
/* Where a float has just come from a double, gcc's vectoriser may skip both casts, and so the rounding. */
${P}_INLINE double ${p}_widen(float x)
{
    const volatile float rounded = x;
    return (double)rounded;
}
"""

_PRODUCT = """\
/* a * b, rounded before anything is added. Whatever it is told, an older gcc's vectoriser fuses products
   with alternating sums and differences; but it cannot fuse what is fused already. */
${P}_INLINE $kind ${p}_mul$f($kind a, $kind b)
{
#if defined(${P}_FMA$F) && defined(__GNUC__) && !defined(__clang__) && __GNUC__ < 13
    return ${P}_FMA$F(a, b, -0.0$f);
#else
    return a * b;
#endif
}
"""

_BITCAST = """\
${P}_INLINE $to ${p}_$name($source x)
{
    $to same;
    memcpy(&same, &x, sizeof same);
    return same;
}
"""

_HELPERS = {"fmaf": _FMAF, "fma": _FMA, "add": _ADD, "widen": _WIDEN}
_HELPERS |= {
    f"mul{f}": Template(_PRODUCT).safe_substitute(kind=kind, f=f, F=f.upper())
    for kind, f in (("float", "f"), ("double", ""))
}
_HELPERS |= {
    name: Template(_BITCAST).safe_substitute(name=name, source=source, to=to)
    for kind, word in (("float", "uint32_t"), ("double", "uint64_t"))
    for name, source, to in ((f"{kind}_bits", kind, word), (f"{kind}_from", word, kind))
}


def prelude(prefix: str, code: str) -> str:
    """The settings, and those helpers that the code calls."""
    parts = [_SETTINGS]
    if re.search(rf"\b(double|{prefix}_widen)\b", code):
        parts.append(_WIDE_CONSTANTS)
    parts += [text for name, text in _HELPERS.items() if f"{prefix}_{name}(" in code]
    return Template("\n".join(parts)).substitute(p=prefix, P=prefix.upper())
