"""A rough Gaussian approximation of the posterior, which sets the sampler's coordinates.

The program samples coefficients and group effects as standardised departures from this guide.
The change of variables is exact whatever the guide says: a poor one costs time, not accuracy.
"""

from dataclasses import dataclass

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


def find_guide(structure: Structure, prior_rows: Array, prior_target: Array) -> Guide:
    """Alternate penalised least squares with EM updates of the variances.

    The coefficients' prior is taken as `prior_rows @ beta ~ N(prior_target, I)`. The factors'
    columns should be scaled so that their effects have SDs of order 1.
    """
    family, factors, y, trials = structure.family, structure.factors, structure.y, structure.trials
    gaussian, offset = family.name == "gaussian", structure.fixed.offset
    x, triangle = np.linalg.qr(structure.fixed.matrix)
    back = np.linalg.inv(triangle)
    prior_rows = prior_rows @ back
    z = effects_matrix(factors, np.ones((len(y), 1)))
    spans = dict(zip(factors, consecutive([factor.size for factor in factors]), strict=True))
    covariances = {factor: np.eye(len(factor.effects)) / 4 for factor in factors}
    eta = family.start(y, trials)
    dispersion = float(np.std(y - offset)) if structure.dispersion == "sigma" else 1.0

    for _ in range(6 if gaussian else 15):
        working, weights = family.linearise(y, trials, eta, dispersion * structure.row_scale)
        # Work from the least-squares residual, so that a large mean costs no digits.
        rough = x.T @ (working - offset)
        columns = np.column_stack([working - offset - x @ rough, x])
        weighted = columns * weights[:, None]
        scores, solved, doubts = z.T @ weighted, np.zeros((0, columns.shape[1])), {}
        if factors:
            priors = {factor: np.linalg.inv(covariances[factor]) for factor in factors}
            own = {factor: _information(factor, weights, factor.matrix) for factor in factors}
            doubts = {factor: np.linalg.inv(own[factor] + priors[factor]) for factor in factors}
            penalty = [block_diagonal(np.broadcast_to(priors[f], own[f].shape)) for f in factors]
            solved = _solve(
                z.T @ (z * weights[:, None]) + sparse.block_diag(penalty),
                sparse.block_diag([block_diagonal(doubts[f]) for f in factors], format="csr"),
                scores,
            )
        reduced = columns.T @ weighted - scores.T @ solved
        values, axes = np.linalg.eigh(reduced[1:, 1:])
        stacked = np.vstack([(axes * np.sqrt(np.maximum(values, 0))).T, prior_rows])
        root = np.linalg.inv(np.linalg.qr(stacked, mode="r"))
        step = root @ root.T @ (reduced[1:, 0] + prior_rows.T @ (prior_target - prior_rows @ rough))
        means = solved[:, 0] - solved[:, 1:] @ step
        fitted = offset + x @ (rough + step) + z @ means
        eta = fitted if gaussian else eta + np.clip(fitted - eta, -_LONGEST_STEP, _LONGEST_STEP)

        used, used_covariances = 0.0, dict(covariances)
        for factor, span in spans.items():
            effects = means[span].reshape(len(factor.levels), -1)
            second = effects.T @ effects + doubts[factor].sum(axis=0)
            second += np.diag(np.diag(second)) / len(effects)  # keeps correlations off +-1
            blocks = [second[block, block] / len(effects) for block in factor.blocks]
            covariances[factor] = linalg.block_diag(*blocks)
            used += np.vdot(own[factor], doubts[factor])
        free = max(len(y) - used - x.shape[1], 1)
        if structure.dispersion == "sigma":
            dispersion = max(float(np.sqrt(((y - eta) ** 2).sum() / free)), dispersion / 100)
        elif structure.dispersion == "shape":
            mean = family.mean(eta)
            pearson = ((y - mean) ** 2 / (mean + mean**2 / dispersion)).sum() / free
            dispersion = float(np.clip(dispersion / max(pearson, 0.2), 0.05, 200))

    table = np.column_stack([means, solved[:, 1:] @ triangle])
    by_factor = {
        f: table[span].reshape(len(f.levels), len(f.effects), -1) for f, span in spans.items()
    }
    return Guide(
        back @ (rough + step), back @ root, dispersion, used_covariances, by_factor, weights
    )
