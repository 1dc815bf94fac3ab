"""A rough Gaussian approximation of the posterior, which sets the sampler's coordinates.

The program samples coefficients and group effects as standardised departures from this guide.
The change of variables is exact whatever the guide says: a poor one costs time, not accuracy.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import linalg, sparse

from bsem_stan._types import Array
from bsem_stan.mixed.structure import (
    Factor,
    Structure,
    block_diagonal,
    consecutive,
    effects_matrix,
    sum_products_by,
)

_LONGEST_STEP = 2.0  # of a row's linear predictor in one round, lest the linearisation overshoot
_MOST_ROUNDS = 60
# The rounds end when no variance changes by more than this share, or for an outcome that is not
# Gaussian, when no linear predictor moves by more than this many residual SDs.
_SETTLED_VARIANCE, _SETTLED_MOVE = 0.05, 0.003
_LEAST_SIGMA = 1e-12  # in outcome SDs; an exact fit would leave none
_SIMULATIONS = 8
_NODES = np.sqrt(3) * np.array([[-1], [0], [1]])  # of Gauss-Hermite quadrature
_MASSES = np.array([1, 4, 1]) / 6


@dataclass(frozen=True)
class Guide:
    """beta is near `beta + root @ z` for standard normal z."""

    beta: Array
    root: Array  # upper triangular
    dispersion: float
    covariances: dict[Factor, Array]
    effects: dict[Factor, Array]  # (levels, effects, 1 + P): the mean, and its fall by each beta
    weights: Array

    def sensitivity(self, factor: Factor) -> Array:
        """Return Z' V^-1 X by level and effect: how the effects' variance reaches beta's."""
        return np.linalg.inv(self.covariances[factor]) @ self.effects[factor][..., 1:]

    def support(self, factor: Factor) -> Array:
        """Return about how far the log-likelihood falls when each effect's SD is set to 0."""
        information, _ = self.pseudo_data(factor, ())
        signal = np.einsum("jaa,aa->ja", information, self.covariances[factor]).clip(0)
        return (signal - np.log1p(signal)).sum(axis=0) / 2

    def pseudo_data(self, factor: Factor, around: tuple[Factor, ...]) -> tuple[Array, Array]:
        """Return each level's information, and the scores that would put it at `effects`.

        The information has a row for each effect of the level. Its columns are those effects,
        then the effects of the levels `around` it, in which it is nested.
        """
        columns, width = np.hstack([f.matrix for f in (factor, *around)]), len(factor.effects)
        own = _information(factor, self.weights, columns)
        # Rows that share a level of a finer factor say less than independent rows would.
        finer = [other for other in self.effects if len(other.levels) > len(factor.levels)]
        options = [own, *(own - self._absorbed(other, factor, columns) for other in finer)]
        information = min(options, key=lambda option: option[:, 0, 0].sum())[:, :width]
        outer = (self.effects[f][np.asarray(factor.parents_in(f))] for f in around)
        score = information @ np.hstack([self.effects[factor], *outer])
        return information, score + np.linalg.inv(self.covariances[factor]) @ self.effects[factor]

    def _absorbed(self, finer: Factor, factor: Factor, columns: Array) -> Array:
        own = _information(finer, self.weights, finer.matrix)
        shared = finer.spread(finer.matrix * self.weights[:, None]).T @ factor.spread(columns)
        solved = (
            block_diagonal(np.linalg.inv(own + np.linalg.inv(self.covariances[finer]))) @ shared
        )
        width = columns.shape[1]
        entries = [
            (shared[:, a::width] * solved[:, b::width]).sum(axis=0)
            for a, b in np.ndindex(width, width)
        ]
        return np.column_stack(entries).reshape(-1, width, width)


def _information(factor: Factor, weights: Array, columns: Array) -> Array:
    return sum_products_by(factor.codes, columns * weights[:, None], columns, len(factor.levels))


def _solve(matrix: sparse.sparray, inverse_blocks: sparse.sparray, right: Array) -> Array:
    """Solve for all columns at once by conjugate gradients: crossed factors fill a factor in."""
    solution, residual = np.zeros_like(right), right.copy()
    direction = inverse_blocks @ residual
    size = first = (residual * direction).sum(axis=0) + 1e-300
    for _ in range(300):
        moved = matrix @ direction
        step = size / ((direction * moved).sum(axis=0) + 1e-300)
        solution += step * direction
        residual -= step * moved
        eased = inverse_blocks @ residual
        size, before = (residual * eased).sum(axis=0) + 1e-300, size
        if (size <= 1e-20 * first + 1e-299).all():
            break
        direction = eased + size / before * direction
    return solution


def _linearised(
    structure: Structure, eta: Array, doubt: Array, dispersion: float
) -> tuple[Array, Array]:
    """Return the working response and weights, averaged over a variance `doubt` around `eta`.

    Taken at `eta` alone, they would understate the group variances of binary outcomes severalfold.
    """
    linearise = partial(structure.family.linearise, structure.y, structure.trials)
    if not (structure.factors and structure.family.name != "gaussian"):
        return linearise(eta, dispersion * structure.row_scale)
    points = eta + _NODES * np.sqrt(doubt)
    working, weights = linearise(points, dispersion)
    average = _MASSES @ weights + 1e-100  # a row may have no trials
    return eta + _MASSES @ (weights * (working - points)) / average, average


def _matched(factor: Factor, covariance: Array, effects: Array) -> Array:
    """Return the covariance moved until simulated data give estimates as spread as the real ones.

    `effects` is by level and effect, and then the estimate from the real and each simulated set.
    """
    real, simulated = effects[..., 0], np.vstack(list(effects[..., 1:].mT))
    # The added terms are the pull of a prior like the default, which keeps variances off 0.
    found = real.T @ real + covariance
    expected = simulated.T @ simulated / _SIMULATIONS
    blocks = []
    for at in ((block, block) for block in factor.blocks):
        own = covariance[at]
        pull = 4 * own @ np.linalg.solve(own + 3 * np.eye(len(own)), own)
        wanted, got = np.linalg.cholesky([found[at], expected[at] + pull])
        change = wanted @ np.linalg.inv(got)
        moved = change @ own @ change.T
        ridge = np.diag(np.diag(moved)) / (10 * len(real))  # keeps correlations off +-1
        blocks.append(moved + ridge)
    return linalg.block_diag(*blocks)


def _simulator(structure: Structure) -> Callable[[Mapping[Factor, Array], Array], Array]:
    """Return a function that draws data sets at any covariances and weights, from fixed noise."""
    rng, count = np.random.default_rng(0), _SIMULATIONS * bool(structure.factors)
    noise = rng.standard_normal((structure.n, count))
    spherical = {
        factor: rng.standard_normal((len(factor.levels), len(factor.effects), count))
        for factor in structure.factors
    }
    spread = {factor: factor.spread(factor.matrix) for factor in spherical}

    def simulate(covariances: Mapping[Factor, Array], weights: Array) -> Array:
        total = noise / np.sqrt(weights)[:, None]
        for factor, values in spherical.items():
            effects = np.linalg.cholesky(covariances[factor]) @ values
            total += spread[factor] @ effects.reshape(-1, count)
        return total

    return simulate


def _dispersion(structure: Structure, eta: Array, dispersion: float, free: float) -> float:
    """Return the next estimate of sigma or the shape, from residuals with `free` degrees."""
    free = max(free, 1)
    if structure.dispersion == "sigma":
        return max(
            float(np.sqrt(((structure.y - eta) ** 2).sum() / free)),
            _LEAST_SIGMA * float(np.std(structure.y)),
        )
    if structure.dispersion == "shape":
        mean = structure.family.mean(eta)
        pearson = ((structure.y - mean) ** 2 / (mean + mean**2 / dispersion)).sum() / free
        return float(np.clip(dispersion / max(pearson, 0.2), 0.05, 200))
    return dispersion


def find_guide(structure: Structure, prior_rows: Array, prior_target: Array) -> Guide:
    """Alternate penalised least squares with updates of the variances.

    The coefficients' prior is taken as `prior_rows @ beta ~ N(prior_target, I)`. The factors'
    columns should be scaled so that their effects have SDs of order 1.
    """
    family, factors, y = structure.family, structure.factors, structure.y
    gaussian, offset = family.name == "gaussian", structure.fixed.offset
    x, triangle = np.linalg.qr(structure.fixed.matrix)
    back, fixed, simulate = np.linalg.inv(triangle), x.shape[1], _simulator(structure)
    prior_rows = prior_rows @ back
    z = effects_matrix(factors, np.ones((len(y), 1)))
    spans = dict(zip(factors, consecutive([factor.size for factor in factors]), strict=True))
    updated = {factor: np.eye(len(factor.effects)) / 4 for factor in factors}
    eta, doubt = family.start(y, structure.trials), np.zeros(len(y))
    dispersion = float(np.std(y - offset)) if structure.dispersion == "sigma" else 1.0

    def by_factor(table: Array) -> dict[Factor, Array]:
        return {f: table[at].reshape(len(f.levels), len(f.effects), -1) for f, at in spans.items()}

    for _ in range(_MOST_ROUNDS):
        covariances, (working, weights) = updated, _linearised(structure, eta, doubt, dispersion)
        # Work from the least-squares residual, so that a large mean costs no digits.
        rough = x.T @ (working - offset)
        columns = np.column_stack([x, working - offset - x @ rough, simulate(covariances, weights)])
        weighted = columns * weights[:, None]
        scores, solved = z.T @ weighted, np.zeros((0, columns.shape[1]))
        priors = {factor: np.linalg.inv(covariances[factor]) for factor in factors}
        own = {factor: _information(factor, weights, factor.matrix) for factor in factors}
        doubts = {factor: np.linalg.inv(own[factor] + priors[factor]) for factor in factors}
        if factors:
            penalty = [block_diagonal(np.broadcast_to(priors[f], own[f].shape)) for f in factors]
            solved = _solve(
                z.T @ (z * weights[:, None]) + sparse.block_diag(penalty),
                sparse.block_diag([block_diagonal(doubts[f]) for f in factors], format="csr"),
                scores,
            )
        reduced = x.T @ weighted - scores[:, :fixed].T @ solved
        values, axes = np.linalg.eigh(reduced[:, :fixed])
        stacked = np.vstack([(axes * np.sqrt(np.maximum(values, 0))).T, prior_rows])
        root = np.linalg.inv(np.linalg.qr(stacked, mode="r"))
        reduced[:, fixed] += prior_rows.T @ (prior_target - prior_rows @ rough)
        steps = root @ (root.T @ reduced[:, fixed:])
        beta, means = rough + steps[:, 0], solved[:, fixed:] - solved[:, :fixed] @ steps
        move = offset + x @ beta + z @ means[:, 0] - eta
        eta = eta + (move if gaussian else np.clip(move, -_LONGEST_STEP, _LONGEST_STEP))

        updated = {f: _matched(f, covariances[f], each) for f, each in by_factor(means).items()}
        used = fixed + sum(float(np.vdot(own[factor], doubts[factor])) for factor in factors)
        before, dispersion = dispersion, _dispersion(structure, eta, dispersion, len(y) - used)
        if gaussian:
            ratios = (np.diag(updated[f]) / np.diag(covariances[f]) for f in factors)
            if (
                np.abs(np.hstack([(dispersion / before) ** 2, *ratios]) - 1).max()
                < _SETTLED_VARIANCE
            ):
                break
        elif (move**2 * weights).max() < _SETTLED_MOVE**2:
            break
        else:
            parts = (
                np.einsum("na,nab,nb->n", f.matrix, doubts[f][f.codes], f.matrix) for f in factors
            )
            doubt = (doubt + sum(parts)) / 2  # a whole step can oscillate

    effects = by_factor(np.column_stack([means[:, 0], solved[:, :fixed] @ triangle]))
    return Guide(back @ beta, back @ root, dispersion, covariances, effects, weights)
