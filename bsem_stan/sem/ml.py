"""Maximise the likelihood by Fisher scoring, finished by BFGS or, if that is slow, Newton steps.

Starts, steps and tolerances are all in units of the information's diagonal, so the columns'
scales do not matter.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.sparse import csc_array
from scipy.sparse.linalg import spsolve

from bsem_stan._types import Array
from bsem_stan.errors import ModelError
from bsem_stan.sem.derivatives import Block, Weight, accumulate, free_blocks, unit_diagonal
from bsem_stan.sem.matrices import CovariateMoments, Implied, fixed_values, free_positions, layouts
from bsem_stan.sem.rows import ParameterTable
from bsem_stan.sem.starts import starting_values

_SCORING_STEPS = 25
_MOST_STEPS = 150
_BATCH = 2_000_000  # numbers in a working array of the Hessian


class Statistics(Protocol):
    """What estimation needs of single-level or clustered data. `implied` is by level."""

    @property
    def covariate_moments(self) -> CovariateMoments:
        """The covariates' means and covariances."""

    def rough_moments(self, group: int, level: int) -> tuple[Array, Array]:
        """Return a quick mean and covariance of a level's [covariates, items]."""

    def size(self, group: int) -> int:
        """Return about how many numbers one evaluation of a group works on."""

    def scores(
        self, group: int, implied: Sequence[Implied]
    ) -> tuple[Array, list[tuple[Array, Array]]]:
        """Return the log-likelihood and, by level, its derivatives by the two moments."""

    def weights(self, group: int, implied: Sequence[Implied]) -> list[Weight]:
        """Return each level's weight in an approximation to the expected information."""


@dataclass(frozen=True)
class Estimate:
    """The free parameters at the maximum, and the information that scoring used there."""

    free: Array
    log_likelihood: float
    information: Array
    converged: bool

    @property
    def covariance(self) -> Array:
        """The inverse of the information, kept finite where that is singular."""
        return _solve(self.information, np.eye(len(self.free)), 1e-10)


def _solve(information: Array, right: Array, damping: float) -> Array:
    scaled, scale = unit_diagonal(information)
    scaled[np.diag_indices_from(scaled)] += damping
    right = (right.T * scale).T
    # Parameters of different groups are unrelated, so with many groups most cells are 0.
    sparse = len(scaled) > 500 and np.count_nonzero(scaled) < 0.2 * scaled.size
    solved = spsolve(csc_array(scaled), right) if sparse else np.linalg.solve(scaled, right)
    return (solved.T * scale).T


class Objective:
    """The log-likelihood of the free parameters, less an optional Gaussian penalty."""

    def __init__(
        self, table: ParameterTable, sample: Statistics, penalty: tuple[Array, Array] | None = None
    ) -> None:
        self.table, self.sample = table, sample
        self.groups = free_blocks(layouts(table))
        self.fixed = fixed_values(table, sample.covariate_moments)
        self.rows, self.positions = free_positions(table)
        size = table.n_free
        self.precision: Array = penalty[0] if penalty else np.zeros((size, size))
        self.centre: Array = penalty[1] if penalty else np.zeros(size)
        self.means = np.flatnonzero([table.rows[index].op == "~1" for index in table.free_rows])

    def values(self, free: Array) -> Array:
        """Return the rows' values, without the `:=` rows."""
        values = self.fixed.copy()
        values[self.rows] = free[self.positions]
        return values

    def _group(self, blocks: list[Block], values: Array) -> tuple[Array, Array]:
        """Return a group's log-likelihood and the scores of its free rows."""
        matrices = [block.layout.matrices(values, block.group) for block in blocks]
        value, scores = self.sample.scores(blocks[0].group, [m.implied for m in matrices])
        parts = zip(blocks, matrices, scores, strict=True)
        return value, np.concatenate([b.cells.directions(m).gradient(*s) for b, m, s in parts], -1)

    def evaluate(self, free: Array) -> tuple[float, Array]:
        """Return the value and the gradient; the value is -inf outside the model's domain."""
        values = self.values(free)
        gradient = self.precision @ (self.centre - free)
        total = gradient @ (free - self.centre) / 2
        for blocks in self.groups:
            try:
                value, scores = self._group(blocks, values)
            except np.linalg.LinAlgError:
                return -np.inf, gradient
            total += value
            np.add.at(gradient, np.concatenate([block.free for block in blocks]), scores)
        return float(total) if np.isfinite(total + gradient.sum()) else -np.inf, gradient

    def with_best_means(self, free: Array, gradient: Array, information: Array) -> Array:
        """Return the parameters after a scoring step on the intercepts and means alone."""
        means, moved = self.means, free.copy()
        moved[means] += _solve(information[np.ix_(means, means)], gradient[means], 1e-13)
        return moved

    def expected(self, free: Array) -> Array:
        """Return the expected information: exact for complete single-level data."""
        values, total = self.values(free), self.precision.copy()
        for group, blocks in enumerate(self.groups):
            matrices = [block.layout.matrices(values, group) for block in blocks]
            weights = self.sample.weights(group, [m.implied for m in matrices])
            for block, level, weight in zip(blocks, matrices, weights, strict=True):
                accumulate(total, block.free, block.cells.directions(level).information(weight))
        return total

    def observed(self, free: Array) -> Array:
        """Return minus the Hessian, by central differences of the analytic gradient."""
        values, total = self.values(free), self.precision.copy()
        steps = 2e-3 * unit_diagonal(self.expected(free))[1]
        for group, blocks in enumerate(self.groups):
            rows = np.concatenate([block.rows for block in blocks])
            own = np.concatenate([block.free for block in blocks])
            load = self.sample.size(group) + len(values) + 4 * len(rows) * len(self.table.items)
            hessian = np.empty((len(rows), len(rows)))
            batch = max(1, _BATCH // (2 * load))
            for start in range(0, len(rows), batch):
                part = slice(start, start + batch)
                step = steps[own[part]]
                shift = np.zeros((len(step), len(values)))
                shift[np.arange(len(step)), rows[part]] = step
                below, above = self._group(blocks, np.stack([values - shift, values + shift]))[1]
                hessian[part] = (below - above) / (2 * step[:, None])
            accumulate(total, own, (hessian + hessian.T) / 2)
        return total


def estimate(
    table: ParameterTable,
    sample: Statistics,
    penalty: tuple[Array, Array] | None = None,
    *,
    tolerance: float = 1e-10,
    attempts: int = 1,
) -> Estimate:
    """Return the maximum-likelihood estimate, or the mode under a Gaussian penalty.

    Variances are not bounded below, as in lavaan.

    Args:
        penalty: The precision matrix and the mean of a normal prior on the free parameters.
        tolerance: The squared distance to the maximum, in standard errors, at which to stop.
        attempts: How many starts to try until one converges.
    """
    objective = Objective(table, sample, penalty)
    rng = np.random.default_rng(0)
    results: list[Estimate] = []
    with np.errstate(all="ignore"):
        for attempt in range(attempts):
            start = starting_values(table, sample, instrumental=attempt == 1)
            # Even the first start is uneven: a symmetric one can sit on a saddle.
            uneven = start * np.exp(rng.normal(0, 0.5 if attempt > 1 else 0.02, len(start)))
            results.append(_climb(objective, _admissible(objective, uneven), tolerance))
            if results[-1].converged:
                break
    highest = max(results, key=lambda result: result.log_likelihood)
    return results[-1] if results[-1].converged else highest


def _admissible(objective: Objective, free: Array) -> Array:
    """Return the start with a positive definite covariance, and the best means for it."""
    rows = [objective.table.rows[index] for index in objective.table.free_rows]
    growth = np.array([2.0 if r.is_variance else 0.5 if r.op in ("~", "~~") else 1 for r in rows])
    for _ in range(40):
        value, gradient = objective.evaluate(free)
        if np.isfinite(value):
            break
        free = free * growth
    else:
        raise ModelError(
            "The model implies a covariance matrix that is not positive definite, whatever its "
            "free parameters. Look for variances fixed to 0 and covariances fixed too high."
        )
    return objective.with_best_means(free, gradient, objective.expected(free))


def _climb(objective: Objective, free: Array, tolerance: float) -> Estimate:
    value, gradient = objective.evaluate(free)
    curvature = objective.expected(free)
    converged, damping = False, 1e-3
    for iteration in range(_MOST_STEPS):
        distance = gradient @ _solve(curvature, gradient, 1e-13)
        converged = bool(abs(distance) < tolerance)
        if converged:
            break
        if iteration >= _SCORING_STEPS and (distance < 1 or iteration % 5 == 0):
            curvature = _newton(objective, free, curvature)
        # Damping turns the step toward the gradient; the length guards against overshoot.
        for retreat in range(30):
            step = _solve(curvature, gradient, damping) * 0.5 ** min(retreat, 3)
            trial, slope = objective.evaluate(free + step)
            wanted = value + 0.1 * (gradient @ step) - 1e-13 * abs(value)
            if -np.inf < trial < wanted:
                # A covariate far from 0 bends the ridge along which intercepts offset slopes.
                step = objective.with_best_means(free + step, slope, curvature) - free
                trial, slope = objective.evaluate(free + step)
            if trial >= wanted:
                break
            damping = max(10 * damping, 1e-6)
        else:
            converged = bool(abs(distance) < 1e-5)  # rounding hides what is left to gain
            break
        free, change = free + step, gradient - slope
        value, gradient, damping = trial, slope, max(damping / 30, 1e-13)
        if distance < 1 and iteration < _SCORING_STEPS and not retreat and change @ step > 0:
            # Scoring ends slowly when a model misfits; BFGS learns the curvature that it lacks.
            bend = curvature @ step
            curvature += np.outer(change, change / (change @ step))
            curvature -= np.outer(bend, bend / (bend @ step))
        else:
            curvature = objective.expected(free)
    information, offset = objective.expected(free), free - objective.centre
    if converged:
        # A covariate far from 0 magnifies what is left of these scores in the Hessian.
        free = objective.with_best_means(free, gradient, information)
    return Estimate(free, value + offset @ objective.precision @ offset / 2, information, converged)


def _newton(objective: Objective, free: Array, fallback: Array) -> Array:
    """Return the observed information if it is positive definite."""
    try:
        observed = objective.observed(free)
        np.linalg.cholesky(observed)
    except np.linalg.LinAlgError:
        return fallback
    return observed
