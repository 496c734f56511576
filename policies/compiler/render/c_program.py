"""A plan as the parts of a C file, and the prelude that makes every compiler do the same arithmetic."""

from collections import Counter
from collections.abc import Sequence
from string import Template

import numpy as np

from policyrunner.policies.compiler.codegen.memory import Address, Argument, Buffer, Fact, Kernel
from policyrunner.policies.compiler.codegen.plan import Plan
from policyrunner.policies.compiler.render.c import initializer, render, type_name

_COMPILERS = """\
#include <float.h>
#include <math.h>
#include <string.h>

/* Every operation must be rounded as it is written. */
#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__) || \\
    defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__) || defined(__NO_SIGNED_ZEROS__) || \\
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
/* A graph may well compare what cannot differ. */
#pragma GCC diagnostic ignored "-Wtype-limits"
#pragma GCC diagnostic ignored "-Wtautological-compare"
#define ${P}_INLINE static inline __attribute__((always_inline))
#define ${P}_RESTRICT __restrict
#else
#define ${P}_INLINE static inline
#define ${P}_RESTRICT
#endif

/* Built for any x86, the steps are compiled twice, and the CPU is asked whether it has FMA. */
#if defined(__GNUC__) && (defined(__x86_64__) || defined(__i386__)) && !defined(__FMA__) && \\
    !defined(${P}_UNFUSED)
#define ${P}_ASKS_CPU
#define ${P}_STEP ${P}_INLINE
#else
#define ${P}_STEP static
#endif
"""

_HELPERS = {
    "fmaf": """\
/* a * b + c, rounded once. */
${P}_INLINE float ${p}_fmaf(float a, float b, float c)
{
#if defined(${P}_UNFUSED)
    return a * b + c;
#elif defined(__GNUC__) && (defined(${P}_ASKS_CPU) || defined(__FMA__) || defined(__FP_FAST_FMAF) || \\
    defined(__ARM_FEATURE_FMA) || defined(__riscv_flen))
    return __builtin_fmaf(a, b, c);
#elif defined(_MSC_VER) && (defined(__AVX2__) || defined(_M_ARM64))
    return fmaf(a, b, c);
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
""",
    "fma": """\
${P}_INLINE double ${p}_fma(double a, double b, double c)
{
#if defined(${P}_UNFUSED)
    return a * b + c;
#elif defined(__GNUC__)
    return __builtin_fma(a, b, c);
#else
    return fma(a, b, c);
#endif
}
""",
}
_HELPERS |= {
    name: f"${{P}}_INLINE {to} ${{p}}_{name}({source} x)\n"
    f"{{\n    {to} same;\n    memcpy(&same, &x, sizeof same);\n    return same;\n}}\n"
    for kind, word in (("float", "uint32_t"), ("double", "uint64_t"))
    for name, source, to in ((f"{kind}_bits", kind, word), (f"{kind}_from", word, kind))
}


def prelude(prefix: str, code: str) -> str:
    """The settings, and those helpers that the code calls."""
    parts = [_COMPILERS, *(text for name, text in _HELPERS.items() if f"{prefix}_{name}(" in code)]
    return Template("\n".join(parts)).substitute(p=prefix, P=prefix.upper())


class ProgramText:
    """The definitions and the calls of a plan for plain loops.

    `arguments` are expressions for the plan's arrays. The calls find the temporaries, and an array `fault` of
    one int64, as members of `*work`.
    """

    def __init__(self, plan: Plan, prefix: str, arguments: Sequence[str]) -> None:
        self._prefix, self._arguments = prefix, arguments
        self._counts: Counter[str] = Counter()
        self._functions: dict[str, str] = {}  # names by parameters and body
        self.temporaries = {f"buffer{number}": room for number, room in enumerate(plan.temporaries, 1)}
        self._places: dict[Buffer, str] = {room: f"work->{name}" for name, room in self.temporaries.items()}
        self.constants = []
        for constant in plan.constants:
            name = self._places[constant] = self._numbered(constant.name)
            constant.fill(array := np.zeros(constant.size, constant.dtype))
            kind = type_name(constant.dtype)
            self.constants.append(f"static const {kind} {name}[{constant.size}] = {initializer(array)};")
        self.flash = sum(constant.nbytes for constant in plan.constants)
        self.stack = 0  # bytes, for the arrays of the hungriest function
        self.calls = [self._call(kernel) for kernel in plan.kernels]

    @property
    def functions(self) -> list[str]:
        return [f"{self._prefix.upper()}_STEP void {name}{text}" for text, name in self._functions.items()]

    def _numbered(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{self._prefix}_{stem}{self._counts[stem]}"

    def _call(self, kernel: Kernel) -> str:
        text, stack = render(kernel.code, self._prefix)
        self.stack = max(self.stack, stack)
        if text not in self._functions:
            self._functions[text] = self._numbered(kernel.name)
        step = kernel.step
        operations = [step.operation, *(each for formula in step.formulas for each in formula.maps)]
        in_order = sorted(operations, key=lambda operation: operation.created)
        origins = ", ".join(dict.fromkeys(operation.origin for operation in in_order if operation.origin))
        arguments = ", ".join(map(self._argument, kernel.arguments))
        return f"{self._functions[text]}({arguments});" + (f" /* {origins} */" if origins else "")

    def _argument(self, wanted: Address | Fact) -> str:
        if isinstance(wanted, Fact):
            assert wanted is Fact.FAULT, "plain loops are told nothing else"
            return "work->fault"
        buffer = wanted.buffer
        place = self._arguments[buffer.index] if isinstance(buffer, Argument) else self._places[buffer]
        return f"{place} + {wanted.start}" if wanted.start else place
