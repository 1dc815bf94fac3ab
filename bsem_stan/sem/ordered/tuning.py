"""The shape of a posterior with thousands of latent values, worked out before sampling.

Such a program can afford only a diagonal metric, and warm-up estimates even that slowly. But the
latent values are defined so that they hardly depend on the parameters. So the parameters'
curvature at typical latent values gives the metric, and a shear that removes their correlations.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bsem_stan._types import Array
from bsem_stan.inference.held import Held
from bsem_stan.inference.mode import Mode, find_mode, starting_points
from bsem_stan.sem.parameter_block import ParameterBlock
from bsem_stan.stan.density import Density

_MOST_SHEARED = 1000  # beyond, the shear's own matrix costs more than it saves
_MOST_SHARED = 0.8  # of the information on a parameter, with the latent values
_ROUNDS, _SWEEPS = 3, 2


@dataclass(frozen=True)
class Shear:
    """Unconstrained vectors as a triangular mix of innovations, plus a lean on the others.

    `ordered_shear.stan.j2` renders it.

    Attributes:
        names: The vectors that are sheared.
        leading, arrays: The vectors, and the arrays of Cholesky factors, on which they lean.
    """

    names: list[str]
    leading: list[str]
    arrays: list[str]
    data: dict[str, Any]


@dataclass(frozen=True)
class Tuned:
    """A start near the posterior's centre, and the variance of each sampled coordinate."""

    start: dict[str, Any]
    variances: Array
    shear: Shear | None


def tune(whole: Density, prior: Density, block: ParameterBlock, batches: Array) -> Tuned:
    """Return the tuning of a program that has no shear yet.

    Args:
        prior: The same parameters without the latent values, which come last.
        batches: A label for each latent value. No two with one label are of the same case.
    """
    mode, latent, spread = _approximate(whole, batches)
    start = whole.values(np.append(mode.point, latent))
    variances = np.square(mode.root).sum(axis=1)
    names = [
        vector.name
        for vector in block.coefficients
        if not vector.constraint and vector.name not in (*block.divisors, "threshold")
    ]
    names += ["cutpoint_raw"] * ("cutpoint_raw" in start)
    if not 0 < sum(start[name].size for name in names) <= _MOST_SHEARED:
        return Tuned(start, np.append(variances, spread**2), None)
    steps = np.diag(1e-4 * np.sqrt(variances))
    above, below = (prior.outputs(mode.point + sign * steps) for sign in (1, -1))
    slopes = {name: _flat(above[name] - below[name]) / (2 * np.diag(steps)) for name in above}
    shear, innovation, left = _shear(block, names, slopes, prior.outputs(mode.point[None]), mode)
    kept = ~np.vstack([slopes[name] for name in names]).any(axis=0)
    start = {name: values for name, values in start.items() if name not in names}
    variances = np.concatenate([variances[kept], left, spread**2])
    return Tuned(start | {"innovation": innovation}, variances, shear)


def _flat(draws: Array) -> Array:
    """Return a variable with a column for each draw, its matrices flattened as Stan does."""
    return (draws.swapaxes(-1, -2) if draws.ndim > 2 else draws).reshape(len(draws), -1).T


def _shear(
    block: ParameterBlock,
    names: list[str],
    slopes: Mapping[str, Array],
    values: Mapping[str, Array],
    mode: Mode,
) -> tuple[Shear, Array, Array]:
    """Return the shear, its innovations at the mode, and their variances."""
    leading = [n for n, each in block.vectors.items() if each and n not in (*names, "threshold")]
    arrays = [each.name for each in block.arrays]
    given = leading + [f"L_{name}" for name in arrays]

    def stacked(source: Mapping[str, Array], keys: list[str], width: int) -> Array:
        return np.vstack([np.zeros((0, width)), *(source[key] for key in keys)])

    y, x = (stacked(slopes, keys, len(mode.point)) @ mode.root for keys in (names, given))
    # The cells of a Cholesky factor are collinear, so take the shortest solution.
    lean = np.linalg.lstsq(x.T, y.T, rcond=1e-6)[0].T
    root = np.linalg.qr((y - lean @ x).T).R.T
    mix = root / np.diag(root)
    flat = {name: _flat(values[name]) for name in names + given}
    innovation = np.linalg.solve(mix, stacked(flat, names, 1) - lean @ stacked(flat, given, 1))
    data: dict[str, Any] = {"N_sheared": len(mix), "mix": mix}
    parts = np.hsplit(lean, np.cumsum([len(flat[name]) for name in given], dtype=int))
    for name, key, part in zip(leading + arrays, given, parts, strict=False):
        data[f"{name}_lean"] = part if name == key else np.hsplit(part, values[key].shape[1])
    return Shear(names, leading, arrays, data), innovation[:, 0], np.diag(root) ** 2


def _approximate(whole: Density, batches: Array) -> tuple[Mode, Array, Array]:
    """Return the parameters' normal approximation, and the latent values' means and SDs."""
    size = whole.size - len(batches)
    point, mean = np.split(starting_points(whole)[0], [size])
    # Simulated data may come from a small seed, and the noise must not repeat their factors.
    noise = np.random.default_rng([*b"latent values"]).standard_normal(len(mean))
    spread = np.ones(len(mean))
    for round_ in range(1, _ROUNDS + 1):
        for batch in np.tile(np.unique(batches), _SWEEPS):
            # A Newton step, with the curvature between one SD below and one above.
            own = batches == batch
            (low, rising), (high, falling) = (
                whole.gradient(np.append(point, mean + side * own * spread)) for side in (-1, 1)
            )
            if np.isfinite(low + high):
                rising, falling = rising[size:][own], falling[size:][own]
                precision = np.maximum((rising - falling) / (2 * spread[own]), 0.1)
                mean[own] += np.clip((rising + falling) / (2 * precision), -1.5, 1.5)
                spread[own] = precision**-0.5
        given = Held(whole, mean + spread * noise, size)
        if round_ < _ROUNDS:
            point = given.climb(point)
    mode = find_mode(given, [point])
    return replace(mode, root=_widened(given, mode, spread)), mean, spread


def _widened(given: Held, mode: Mode, spread: Array) -> Array:
    """Return the root of the parameters' covariance when the latent values may move too."""
    point, size, step = np.append(mode.point, given.latent), given.size, 1e-4
    base = given.whole.gradient(point)[1]

    def response(direction: Array) -> Array:
        return (given.whole.gradient(point + step * direction)[1] - base) / step

    pushes = (response(np.pad(axis, (0, len(spread))))[size:] for axis in mode.root.T)
    echoes = [response(np.pad(spread**2 * push, (size, 0)))[:size] for push in pushes]
    shares, axes = np.linalg.eigh(echoes @ mode.root)
    return mode.root @ axes / np.sqrt(1 - shares.clip(0, _MOST_SHARED))
