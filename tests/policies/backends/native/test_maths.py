"""The elementary functions against wider arithmetic, over the whole range of each type."""

import math

import numpy as np
import pytest

from tests.policies.backends.native.support import compiled, each_target, typed

EXACT = {
    "Exp": np.exp,
    "Log": np.log,
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(x))),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Erf": np.vectorize(math.erf),
    "Sin": np.sin,
}
MOST_ULPS = 4


def samples(dtype, count=8_000):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    edges = [0, np.inf, np.nan, 1, info.max, info.tiny, info.smallest_subnormal, math.log(info.max)]
    any_bits = np.frombuffer(rng.bytes(count * info.bits // 8), dtype)
    spread = [rng.uniform(0, limit, count) for limit in (1.5, 6, 25, -math.log(info.smallest_subnormal) + 3)]
    x = np.concatenate([np.array(part, dtype) for part in (edges, any_bits, *spread)])
    return np.concatenate([x, -x])


@each_target
@pytest.mark.parametrize(("kind", "dtype", "wide"), [("float", "f4", "f8"), ("double", "f8", np.longdouble)])
def test_within_a_few_ulps(target, kind, dtype, wide):
    if np.finfo(wide).bits == np.finfo(dtype).bits:
        pytest.skip("numpy has no type wider than float64 here")
    body = " ".join(f"y{name} = {name}(x)" for name in EXACT)
    program = compiled(typed(f"{kind}[batch, 16] x", body, ", ".join(f"y{name}" for name in EXACT)), target)
    x = samples(dtype).reshape(-1, 16)
    for (name, function), actual in zip(EXACT.items(), program.run([x]), strict=True):
        with np.errstate(all="ignore"):
            exact = function(x.astype(wide))
            if name == "Sigmoid":  # the one function that is documented to skip the subnormals
                exact[exact < np.finfo(dtype).tiny] = 0
            rounded = exact.astype(dtype)
            ulps = abs(actual - exact) / np.spacing(abs(rounded))
        special = ~np.isfinite(rounded) | np.isinf(x)
        np.testing.assert_array_equal(actual[special], rounded[special], err_msg=name)
        assert ulps[~special].max() <= MOST_ULPS, name
        if name in ("Tanh", "Sigmoid", "Erf"):
            assert np.nanmax(abs(actual)) == 1
