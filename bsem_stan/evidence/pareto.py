"""Pareto smoothing of importance weights (Vehtari et al. 2024), for many units at once."""

import math

import numpy as np

from bsem_stan._types import Array

_FACTORS = 64  # multiplied before a log is taken; each lies between 0.001 and 30


def tail_length(draws: int, efficiency: float = 1.0) -> int:
    """Return how many of the largest weights count as the tail."""
    return max(1, int(min(draws / 5, 3 * math.sqrt(draws / efficiency))))


def smoothed_tail(largest: Array) -> tuple[Array, Array]:
    """Return each column's tail replaced by the quantiles of its fit, and that fit's shape k.

    A column holds the weight just under the tail and then the tail, in rising order. One whose
    weights are too alike to have a tail stays as it is, with a k of 0.
    """
    cutoff, tail = largest[0], largest[1:]
    with np.errstate(all="ignore"):
        shape, scale = _generalised_pareto(tail - cutoff)
        log_survival = np.log1p(-(np.arange(len(tail)) + 0.5) / len(tail))
        quantiles = cutoff + scale / shape * np.expm1(-shape * log_survival[:, None])
    fitted, alike = np.isfinite(quantiles[-1]), cutoff > 0.5 * tail[-1]
    smoothed = np.where(fitted, np.minimum(quantiles, tail[-1]), tail)
    return smoothed, np.where(fitted, shape, np.where(alike, 0.0, np.inf))


def tail_shape(weights: Array) -> float:
    """Return the Pareto k of a set of weights: from 0.7, their mean is hard to estimate."""
    largest = np.sort(weights, axis=None)[-tail_length(weights.size) - 1 :, None]
    return float(smoothed_tail(largest)[1][0])


def _generalised_pareto(excess: Array) -> tuple[Array, Array]:
    """Return Zhang and Stephens's (2009) shape and scale for each sorted column."""
    length = len(excess)
    points = 30 + int(math.sqrt(length))
    steps = np.sqrt(points / (np.arange(points) + 0.5)) - 1
    highest, stride = 1 / excess[-1], 1 / (3 * excess[int(length / 4 + 0.5) - 1])
    rates = highest - steps[:, None] * stride
    shapes = _mean_logs(1 - excess / excess[-1], stride * excess, steps)
    profile = length * (np.log(-rates / shapes) - shapes - 1)
    weights = np.exp(profile - profile.max(axis=0))
    rate = (weights * rates).sum(axis=0) / weights.sum(axis=0)
    shape = np.log1p(-rate * excess).mean(axis=0)
    # A weak prior, worth ten draws, pulls the shape towards 0.5.
    return (length * shape + 5) / (length + 10), -shape / rate


def _mean_logs(base: Array, slope: Array, steps: Array) -> Array:
    """Return the column means of log(base + step * slope), for each step; none is negative.

    Logs would take most of LOO's time. Divided by base + slope, each term lies between the step
    and 1, so that many can share one log without overflow.
    """
    whole = base + slope
    share, total = slope / whole, np.tile(np.log(whole).sum(axis=0), (len(steps), 1))
    for part in np.array_split(share, -(-len(share) // _FACTORS)):
        total += np.log([(1 + (step - 1) * part).prod(axis=0) for step in steps])
    return total / len(base)
