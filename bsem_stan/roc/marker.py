"""A marker's scale: the transform that removes its skew, and the intervals of tied scores."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import expit, ndtr

from bsem_stan._types import Array

# Stands in for the open end of the floor's and the ceiling's interval, in marker scales.
OPEN_END = 1e3
# A class could collapse onto a value that this many rows share, or this many at either end.
_TIED_SHARE, _PILED_SHARE = 0.04, 0.01
_TIES = (5, 30)
_FEWEST_LEVELS = 10


@dataclass(frozen=True, eq=False)
class Marker:
    """What the models need to know of a marker's observed values."""

    name: str
    direction: int  # 1 if cases score higher, -1 if lower
    levels: Array  # the distinct values, in order
    center: float
    scale: float
    tied: bool  # so many rows share a value that it is read as an interval
    skew: float = 0.0  # the one that best straightens the marker as a single class

    @classmethod
    def observe(
        cls, name: str, values: Array, count: Array, *, direction: int, skewed: bool
    ) -> "Marker":
        """Describe a marker that has at least two distinct values, and may have missing ones."""
        seen = ~np.isnan(values)
        levels, level = np.unique(values[seen], return_inverse=True)
        rows = np.bincount(level, count[seen])
        mean, sd = mean_and_sd(levels, rows)
        tied = bool(
            rows.max() >= np.clip(_TIED_SHARE * rows.sum(), *_TIES)
            or rows[[0, -1]].max() >= np.clip(_PILED_SHARE * rows.sum(), *_TIES)
        )
        if not skewed:
            return cls(name, direction, levels, mean, sd, tied)
        median = levels[np.searchsorted(np.cumsum(rows), rows.sum() / 2)]
        center = median if levels[0] < median < levels[-1] else mean
        marker = cls(name, direction, levels, float(center), sd, tied)
        # The raw SD of a long-tailed marker says little about its spread once straightened.
        skews = marker.skew_at(np.linspace(-6, 6, 24))
        spreads = np.array([mean_and_sd(marker.straighten(levels, s), rows)[1] for s in skews])
        slopes = np.array([np.average(marker.log_slope(levels, s), weights=rows) for s in skews])
        best = np.argmax(slopes - np.log(spreads))
        return replace(marker, scale=spreads[best], skew=skews[best] * spreads[best] / sd)

    @property
    def short(self) -> bool:
        """Whether the scale has so few values that a second hump can be a matter of wording."""
        return len(self.levels) < _FEWEST_LEVELS

    @property
    def limits(self) -> tuple[float, float]:
        """A range a little wider than the data's, on which every allowed transform is finite.

        Without the margin, a class could collapse onto the lowest or the highest value.
        """
        first, second, next_to_last, last = self.levels[[0, 1, -2, -1]]
        return first - (second - first) / 4, last + (last - next_to_last) / 4

    @property
    def skew_bounds(self) -> tuple[float, float]:
        """The least and the greatest skew that the data's range allows."""
        low, high = self.limits
        # The centre of another sample, as in calibration, can lie outside this one's range.
        above, below = np.maximum([high - self.center, self.center - low], 1e-6 * self.scale)
        return -self.scale / above, self.scale / below

    @property
    def edges(self) -> Array:
        """The points halfway between neighbouring values."""
        return (self.levels[1:] + self.levels[:-1]) / 2

    def skew_at(self, unconstrained: Array) -> Array:
        """Map the real line onto the allowed skews."""
        low, high = self.skew_bounds
        return low + (high - low) * expit(unconstrained)

    def straighten(self, values: Array, skew: Array | None) -> Array:
        """Apply a shifted logarithm that leaves the centre and the slope there unchanged."""
        if skew is None:
            return values
        return self.center + self.scale * np.log1p(skew * self._inside(values)) / skew

    def log_slope(self, values: Array, skew: Array | None) -> Array:
        """Return the log derivative of `straighten`."""
        return np.zeros(1) if skew is None else -np.log1p(skew * self._inside(values))

    def bend(self, straight: Array, skew: Array | None) -> Array:
        """Undo `straighten`."""
        if skew is None:
            return straight
        with np.errstate(over="ignore"):
            stretched = np.expm1(skew * (straight - self.center) / self.scale)
        return self.center + self.scale * stretched / skew

    def interval(self, values: Array, skew: Array | None = None) -> tuple[Array, Array]:
        """Return the straightened ends of each value's interval, open at floor and ceiling."""
        ends = np.r_[-np.inf, self.edges, np.inf]
        ends = np.where(np.isinf(ends), ends, self.straighten(ends, skew))
        level = np.searchsorted(self.edges, values)
        return ends[..., level], ends[..., level + 1]

    def log_width(self, values: Array) -> Array:
        """Return the log widths that turn the intervals' probabilities into densities."""
        return np.log(np.gradient(self.levels))[np.searchsorted(self.edges, values)]

    def standard(self, values: Array) -> Array:
        """Return values as Stan sees them."""
        return (values - self.center) / self.scale

    def _inside(self, values: Array) -> Array:
        return self.standard(np.clip(values, *self.limits))


def mean_and_sd(values: Array, count: Array) -> tuple[Any, Any]:
    """Return the mean and SD of each column, with rows repeated `count` times."""
    mean = np.average(values, weights=count, axis=0)
    return mean, np.sqrt(np.average((values - mean) ** 2, weights=count, axis=0))


def log_normal_mass(low: Array, high: Array) -> Array:
    """Return log P(low < Z < high), from the nearer tail so that nothing cancels."""
    flip = np.where(low > 0, -1, 1)
    return np.log(np.abs(ndtr(flip * high) - ndtr(flip * low)) + 1e-300)
