"""The rival of two classes: one skewed population, fitted by maximum likelihood.

Each marker is a shifted logarithm of a sinh-arcsinh variable, which covers normal, lognormal,
gamma-like, heavy-tailed and flat-topped shapes. A short scale or a binary result is logistic,
with a free threshold between each two values. Results are taken in turn and regressed on the
covariates and on earlier results, so that the rival explains their correlations as a continuum
of severity would, without any classes.
"""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logit, ndtri

from bsem_stan._types import Array
from bsem_stan.roc.concordance import share_below
from bsem_stan.roc.marker import Marker, log_normal_mass, mean_and_sd

# Of the skew, the log tail weight and the asymmetry.
_SHAPE_BOUNDS = [(-9.0, 9.0), (-2.0, 1.0), (-8.0, 8.0)]
_STARTING_SKEWS = (-1.0, 2.0)
_STEP = 1e-7


def one_class_score(
    markers: Sequence[Marker], outcomes: Array, count: Array, covariates: Array, links: Array
) -> float:
    """Return the rival's maximum log-likelihood less its number of parameters.

    `outcomes` has a column per marker and then one per binary result. Two of them may be related
    if `links` gives them the same label.
    """
    # A logistic prevalence bends a marker's mean, so the rival's mean may bend too.
    curved = np.c_[covariates, (covariates - mean_and_sd(covariates, count)[0]) ** 2]
    none = covariates[:, :0]
    # Each result uses the covariates only as far as they pay for their parameters.
    uses = [(none, none)]
    if np.ptp(covariates, axis=0).any():
        uses += [(covariates, none), (curved, covariates)]
    total = 0.0
    earlier = normal_scores(outcomes, count)
    # A fine scale stands in for severity better than a coarse one, so it comes first.
    order = sorted(range(len(markers)), key=lambda m: -len(markers[m].levels))
    order += range(len(markers), outcomes.shape[1])
    for place, column in enumerate(order):
        seen = ~np.isnan(outcomes[:, column])
        values, weights = outcomes[seen, column], count[seen]
        related = earlier[:, [k for k in order[:place] if links[k] == links[column]]]
        marker = markers[column] if column < len(markers) else None
        if marker and not (marker.short and marker.tied):
            scores = basis(related[seen], weights)[:, 1:]
            designs = ([basis(x[seen], weights) for x in use] for use in uses)
            total += max(_fit_marker(marker, values, weights, scores, *pair) for pair in designs)
        else:
            bases = (basis(np.c_[moving, related][seen], weights) for moving, _ in uses)
            total += max(ordered_logistic(values, weights, x[:, 1:])[0] for x in bases)
            total -= weights @ marker.log_width(values) if marker else 0
    return total


def normal_scores(outcomes: Array, count: Array) -> Array:
    """Return each column's centred normal scores. A missing result is 0, and predicts nothing."""
    scores = np.zeros_like(outcomes)
    for column, values in enumerate(outcomes.T):
        seen = ~np.isnan(values)
        normal = ndtri(share_below(values[seen], values[seen], count[seen]))
        scores[seen, column] = normal - np.average(normal, weights=count[seen])
    return scores


def basis(columns: Array, count: Array) -> Array:
    """Return uncorrelated columns of unit spread that span a constant and the given ones."""
    mean, sd = mean_and_sd(columns, count)
    varies = sd > 1e-12 * np.abs(mean)
    standard = (columns - mean)[:, varies] / sd[varies]
    variances, axes = np.linalg.eigh(standard.T * count @ standard / count.sum())
    kept = variances > 1e-9
    return np.c_[np.ones(len(count)), standard @ axes[:, kept] / np.sqrt(variances[kept])]


def ordered_logistic(values: Array, count: Array, predictors: Array) -> tuple[float, Array]:
    """Return a cumulative logistic regression's score, and its thresholds' steps and slopes."""
    level, share = np.unique(values, return_inverse=True)[1], count / count.sum()
    thresholds = logit(np.cumsum(np.bincount(level, share))[:-1])
    if not (size := len(thresholds)):  # a reference that has shown only one of its values
        return 0.0, np.empty(0)

    def loss(parameters: Array) -> tuple[float, Array]:
        steps, slopes = np.split(parameters, [size])
        ends = np.r_[-np.inf, np.cumsum(steps), np.inf]
        low, high = ends[np.array([level, level + 1])] - predictors @ slopes
        gap = -np.expm1(low - high)
        by_low, by_high = 1 - expit(low) - 1 / gap, 1 / gap - expit(high)
        by_end = np.bincount(np.r_[level, level + 1], np.r_[share * by_low, share * by_high])
        by_step = np.cumsum(by_end[-2:0:-1])[::-1]
        return (
            -share @ (log_expit(high) + log_expit(-low) + np.log(gap)),
            -np.r_[by_step, -(share * (by_low + by_high)) @ predictors],
        )

    start = np.r_[np.diff(thresholds, prepend=0), np.zeros(predictors.shape[1])]
    bounds = [(1e-9 if 0 < i < size else None, None) for i in range(len(start))]
    best = minimize(loss, start, jac=True, bounds=bounds, tol=1e-13)
    return float(-best.fun * count.sum() - len(start)), best.x


def _fit_marker(
    marker: Marker, values: Array, count: Array, earlier: Array, moving: Array, spreading: Array
) -> float:
    """Return the score of a marker whose normal score is regressed on the `earlier` ones."""
    share = count / count.sum()
    # In units of the marker's scale, the optimiser's tolerance means the same for any data.
    log_unit = np.log(marker.scale)
    designs = (moving, spreading, earlier)

    def log_densities(shape: Array, location: Array, log_scale: Array, expected: Array) -> Array:
        skew, tail, asymmetry, stretch = marker.skew_at(shape[0]), np.exp(shape[1]), *shape[2:]
        straight = marker.straighten(values, skew)
        mean = share @ straight
        sd = np.sqrt(share @ (straight - mean) ** 2)
        center, scale = mean + sd * location, sd * np.exp(np.clip(log_scale, -8, 8))

        def normal(standard: Array) -> Array:
            return np.sinh(tail * np.arcsinh(standard) - asymmetry)

        if marker.tied:
            ends = (normal((end - center) / scale) for end in marker.interval(values, skew))
            mass = log_normal_mass(*(stretch * end - expected for end in ends))
            return mass - marker.log_width(values) + log_unit
        z = normal(standard := (straight - center) / scale)
        slope = stretch * tail / scale * np.sqrt((1 + z**2) / (1 + standard**2) / (2 * np.pi))
        density = np.log(slope) - (stretch * z - expected) ** 2 / 2
        return density + marker.log_slope(values, skew) + log_unit

    def loss(parameters: Array) -> tuple[float, Array]:
        shape, *slopes = np.split(parameters, np.cumsum([3, moving.shape[1], spreading.shape[1]]))
        # The stretch keeps the normal score's variance at 1, whatever the earlier ones explain.
        stretch = np.sqrt(1 + slopes[2] @ slopes[2])
        shape, lines = np.r_[shape, stretch], [x @ b for x, b in zip(designs, slopes, strict=True)]
        here = log_densities(shape, *lines)
        by_shape = [share @ (log_densities(x, *lines) - here) for x in shape + _STEP * np.eye(4)]
        # Differences by row give the slopes of all of a design's coefficients in one evaluation.
        by_line = [
            share * (log_densities(shape, *(lines + step[:, None])) - here) @ design
            for step, design in zip(_STEP * np.eye(3), designs, strict=True)
        ]
        by_line[2] += by_shape.pop() * slopes[2] / stretch
        return -share @ here, -np.concatenate([by_shape, *by_line]) / _STEP

    bounds = _SHAPE_BOUNDS + [(-8.0, 8.0)] * sum(design.shape[1] for design in designs)
    starts = [np.r_[skew, np.zeros(len(bounds) - 1)] for skew in _STARTING_SKEWS]
    least = min(minimize(loss, start, jac=True, bounds=bounds).fun for start in starts)
    return float(-(least + log_unit) * count.sum() - len(bounds))
