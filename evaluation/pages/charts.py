"""The geometry of plots: numbers in, coordinates out. The templates hold all markup."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import Self

from policyrunner.evaluation.statistics import Interval
from policyrunner.evaluation.statistics.intervals import Floats

LEFT, RIGHT, TOP, BOTTOM = 58, 540, 12, 232  # the frame of a line chart
STRIP_WIDTH, STRIP_HEIGHT = 150, 20  # a plot in a table cell
COLOURS = 8
_BINS = 30


@dataclass(frozen=True)
class Scale:
    """A linear scale from values to coordinates."""

    low: float
    high: float
    start: float
    end: float

    @classmethod
    def spanning(cls, parts: Iterable[ArrayLike], start: float, end: float) -> Self:
        """The scale that just holds all the values, and has some width even if they are equal."""
        ends = [(np.min(part), np.max(part)) for part in parts]
        low, high = float(np.min(ends)), float(np.max(ends))
        size = max(abs(low), abs(high))
        margin = 0.0 if high - low > max(size * 1e-9, 1e-300) else max(size * 0.05, 0.5)
        return cls(low - margin, high + margin, start, end)

    def at(self, values: ArrayLike) -> Any:
        """The coordinates of values, to a tenth of a pixel."""
        share = (np.asarray(values) - self.low) / (self.high - self.low)
        return np.round(self.start + share * (self.end - self.start), 1).tolist()

    def ticks(self) -> list[tuple[float, str]]:
        """About five round values, as coordinates and labels."""
        rough = (self.high - self.low) / 6
        if not math.isfinite(rough):
            return []
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        counts = range(math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9) + 1)
        scale, suffix = (1e6, "M") if step >= 2e5 else (1e3, "k") if step >= 5e3 else (1, "")
        return [(self.at(n * step), f"{n * step / scale:,.10g}{suffix if n else ''}") for n in counts]


@dataclass(frozen=True)
class Series:
    """A line, with a band if `bounds` holds a low and a high for each point, and thin lines behind it."""

    name: str
    x: Floats
    y: Floats
    bounds: Floats | None = None
    faint: Sequence[tuple[Floats, Floats]] = ()
    note: str = ""  # follows the name in the legend
    dotted: bool = False  # whether each point is marked


@dataclass(frozen=True)
class Chart:
    """Lines in one frame."""

    series: Sequence[Series]
    x: Scale
    y: Scale

    @classmethod
    def of(cls, series: Sequence[Series], y_range: tuple[float, float] | None = None) -> Self:
        """Fit the frame to the series."""
        lines = [line for one in series for line in [(one.x, one.y), *one.faint]]
        bands = [one.bounds for one in series if one.bounds is not None]
        heights: list[ArrayLike] = [y_range] if y_range else [*(y for _, y in lines), *bands]
        across = Scale.spanning((x for x, _ in lines), LEFT, RIGHT)
        return cls(series, across, Scale.spanning(heights, BOTTOM, TOP))

    def line(self, x: Floats, y: Floats) -> str:
        """An SVG path through points. It starts on its first point twice, so that a lone one shows."""
        points = [f"{a:g},{b:g}" for a, b in zip(self.x.at(x), self.y.at(y), strict=True)]
        return "M" + " ".join([points[0], *points])

    def dots(self, series: Series) -> str:
        """An SVG path that only touches each point."""
        return "".join(
            f"M{a:g},{b:g}h0" for a, b in zip(self.x.at(series.x), self.y.at(series.y), strict=True)
        )

    def band(self, series: Series) -> str:
        """The outline of a series' band."""
        assert series.bounds is not None
        low, high = series.bounds.T
        return self.line(np.r_[series.x, series.x[::-1]], np.r_[low, high[::-1]]) + "Z"


def bounds_of(intervals: Sequence[Interval | None]) -> Floats | None:
    """Intervals as the band of a series, if every point has one."""
    return np.array(intervals, np.float64) if all(intervals) else None


def strip(parts: Iterable[ArrayLike]) -> Scale:
    """The scale that the plots in one column of a table share."""
    return Scale.spanning(parts, 4, STRIP_WIDTH - 4)


def around_zero(contrasts: Sequence[Any]) -> Scale:
    """The scale of a column of paired differences, each with its `difference` and its `interval`."""
    return strip([0, *(each.interval or each.difference for each in contrasts)])


def histogram(returns: Floats, axis: Scale) -> str:
    """The SVG path of a histogram in a table cell. Even one episode in a million gets a visible bar."""
    places = np.nan_to_num((returns - axis.low) / (axis.high - axis.low) * _BINS)
    counts = np.bincount(places.astype(np.intp).clip(0, _BINS - 1), minlength=_BINS)
    heights = np.ceil(counts / counts.max() * STRIP_HEIGHT).astype(int).tolist()
    width = STRIP_WIDTH // _BINS
    return "".join(f"M{i * width + 2} {STRIP_HEIGHT}v-{height}" for i, height in enumerate(heights) if height)
