"""The elementary functions against wider arithmetic, over the whole range of each type."""

import math

import numpy as np
import pytest

from tests.policies.backends.native.support import TARGETS, compiled, typed

EXACT = {
    "Exp": np.exp,
    "Log": np.log,
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(x))),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Erf": np.vectorize(math.erf),
    **{name: getattr(np, name.lower()) for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh")},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh")},
}
MOST_ULPS = 4

# Widths change no bit, so one target with FMA and one without stand for all.
fused_or_not = pytest.mark.parametrize(
    "target",
    {target.has_fma: target for target in reversed(TARGETS)}.values(),
    ids=lambda target: target.has_fma,
)
each_type = pytest.mark.parametrize(
    ("kind", "dtype", "wide"), [("float", "f4", "f8"), ("double", "f8", np.longdouble)]
)


def samples(dtype, count=8_000):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    edges = [0, np.inf, np.nan, 1, info.max, info.tiny, info.smallest_subnormal, math.log(info.max)]
    any_bits = np.frombuffer(rng.bytes(count * info.bits // 8), dtype)
    spread = [rng.uniform(0, limit, count) for limit in (1.5, 6, 25, -math.log(info.smallest_subnormal) + 3)]
    # Next to multiples of pi/2, with the worst of each type; and next to 1.
    worst = 16367173 * 2.0**72 if info.bits == 32 else 6381956970095103 * 2.0**797
    awkward = [worst, *np.arange(1, 256) * (math.pi / 2), *(1 + np.arange(-128, 128) * float(info.eps))]
    x = np.concatenate([np.array(part, dtype) for part in (edges, any_bits, awkward, *spread)])
    return np.concatenate([x, -x])


def assert_close(name, actual, exact, *arguments):
    with np.errstate(all="ignore"):
        rounded = exact.astype(actual.dtype)
        ulps = abs(actual - exact) / np.spacing(abs(rounded))
    special = ~np.isfinite(rounded) | np.isinf(arguments).any(0)
    np.testing.assert_array_equal(actual[special], rounded[special], err_msg=name)
    assert ulps[~special].max() <= MOST_ULPS, name
    assert (np.signbit(actual) == np.signbit(rounded))[~np.isnan(rounded)].all(), name


def need_wider(dtype, wide):
    if np.finfo(wide).bits == np.finfo(dtype).bits:
        pytest.skip("numpy has no type wider than float64 here")


@fused_or_not
@each_type
def test_within_a_few_ulps(target, kind, dtype, wide):
    need_wider(dtype, wide)
    body = " ".join(f"y{name} = {name}(x)" for name in EXACT)
    program = compiled(typed(f"{kind}[batch, 16] x", body, ", ".join(f"y{name}" for name in EXACT)), target)
    x = samples(dtype).reshape(-1, 16)
    for (name, function), actual in zip(EXACT.items(), program.run([x]), strict=True):
        with np.errstate(all="ignore"):
            exact = function(x.astype(wide))
        if name == "Sigmoid":  # the one function that is documented to skip the subnormals
            exact[exact < np.finfo(dtype).tiny] = 0
        assert_close(name, actual, exact, x)
        if name in ("Tanh", "Sigmoid", "Erf", "Sin", "Cos"):
            assert np.nanmax(abs(actual)) == 1


@fused_or_not
@each_type
def test_powers(target, kind, dtype, wide):
    need_wider(dtype, wide)
    rng, base = np.random.default_rng(1), samples(dtype)
    with np.errstate(all="ignore"):  # exponents that spread the results over the whole range
        reach = math.log(np.finfo(dtype).max) * rng.uniform(-1.05, 1.05, base.size)
        exponent = (reach / np.log(abs(base))).astype(dtype)
    exponent[::2] = exponent[::2].round()
    edges = np.array([0, 0.5, 1, 2, 3, 1e30, np.finfo(dtype).max, np.inf, np.nan], dtype)
    pairs = np.meshgrid(*[np.concatenate([edges, -edges])] * 2)
    x, y = (np.concatenate([many, few.ravel()]) for many, few in zip((base, exponent), pairs, strict=True))
    (actual,) = compiled(typed(f"{kind}[batch] x, {kind}[batch] e", "y = Pow(x, e)"), target).run([x, y])
    with np.errstate(all="ignore"):
        assert_close("Pow", actual, np.power(x.astype(wide), y.astype(wide)), x, y)
