"""What an interval is, and what all ways of making one share."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import Self

from policyrunner.tensors.errors import UsageError

Floats: TypeAlias = NDArray[np.float64]


class Interval(tuple[float, float]):
    """The pair `(low, high)`, which also says what it estimates and how.

    `unit` names what is taken as drawn at random, and so what the interval speaks about: one over
    "episodes" says how this policy would score on other seeds, and nothing about training it again.

    Values that are all equal give an interval of no width. `unseen` is then the share of other draws that
    may still differ, at this confidence; otherwise it is None.

    >>> low, high = found = Interval(1.0, 3.0, 2.0, 0.95, "episodes", "Student's t")
    >>> print(found)
    1 to 3 (95%, over episodes)
    """

    estimate: float
    confidence: float
    unit: str
    method: str
    unseen: float | None

    def __new__(
        cls,
        low: float,
        high: float,
        estimate: float,
        confidence: float,
        unit: str,
        method: str,
        unseen: float | None = None,
    ) -> Self:
        self = super().__new__(cls, (float(low), float(high)))
        self.estimate, self.confidence = float(estimate), float(confidence)
        self.unit, self.method, self.unseen = unit, method, unseen
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (*self, self.estimate, self.confidence, self.unit, self.method, self.unseen)

    @property
    def low(self) -> float:
        """The lower bound."""
        return self[0]

    @property
    def high(self) -> float:
        """The upper bound."""
        return self[1]

    def to_dict(self) -> dict[str, Any]:
        """The interval as plain data."""
        return {"low": self.low, "high": self.high, **vars(self)}

    def __str__(self) -> str:
        about = f"{self.confidence * 100:.4g}%, over {self.unit}"
        if self.unseen is not None:
            about += f"; all were alike, but up to {percent(self.unseen)} of others may differ"
        return f"{figure(self.low)} to {figure(self.high)} ({about})"

    def __repr__(self) -> str:
        return f"Interval({', '.join(f'{key}={value!r}' for key, value in self.to_dict().items())})"


def figure(value: float) -> str:
    """A score as people read it: four significant digits, and no exponent for thousands."""
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value + 0.0:.4g}"


def signed(value: float) -> str:
    """A difference, as `figure` gives it, with its sign."""
    return f"+{figure(value)}" if value > 0 else figure(value)


def signed_span(bounds: Sequence[float] | None) -> str:
    """The interval of a difference."""
    return " to ".join(map(signed, bounds)) if bounds else "unknown"


def percent(share: float) -> str:
    """A share, to two significant digits."""
    return f"{float(f'{share * 100:.2g}'):g}%"


def unseen_share(count: int, confidence: float) -> float:
    """How common an outcome may be which none of so many draws showed (Clopper and Pearson's bound)."""
    return -math.expm1(math.log1p(-confidence) / count)


def as_sample(values: ArrayLike, what: str = "values") -> Floats:
    """A non-empty list of finite numbers."""
    try:
        sample = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{what}: expected a list of numbers ({error})") from None
    if sample.ndim != 1 or not sample.size:
        raise UsageError(f"{what}: expected a non-empty list of numbers, got shape {sample.shape}")
    if (bad := np.flatnonzero(~np.isfinite(sample))).size:
        raise UsageError(f"{what}: entry {bad[0]} is {sample[bad[0]]}; statistics need finite numbers")
    return sample


def check_share(name: str, value: float) -> None:
    """Refuse a share that is not strictly between 0 and 1."""
    if not isinstance(value, float | np.floating) or not 0 < value < 1:
        raise UsageError(f"{name} is {value!r}; give a share between 0 and 1, such as 0.95 for 95%")


def mean(sample: Floats) -> float:
    """The mean, kept within the sample, so that equal values give exactly that value."""
    return float(np.clip(sample.mean(), sample.min(), sample.max()))


def t_quantile(confidence: float, freedom: float) -> float:
    """The half-width of a two-sided Student's t interval, in standard errors."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, (1 + confidence) / 2))
