"""The two-level normal likelihood, through the posterior of each cluster's between part."""

from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from bsem_stan._types import Array
from bsem_stan.sem.clustered.statistics import Clusters, run_starts
from bsem_stan.sem.derivatives import Weight
from bsem_stan.sem.likelihood import LOG_2PI, WORKING_SIZE, complete, invert
from bsem_stan.sem.matrices import Implied, times, transposed
from bsem_stan.sem.patterns import Patterns, find_patterns


def draw_slices(draws: int, size: int) -> list[slice]:
    """Return runs of draws that are short enough to bound memory, at `size` numbers a draw."""
    step = max(1, WORKING_SIZE // size)
    return [slice(start, start + step) for start in range(0, draws, step)]


def log_likelihood(data: Clusters, within: Implied, between: Implied) -> Array:
    """Return one group's log-likelihood for each draw."""
    if within.intercept.ndim == 1:
        return Posterior(data, within, between).log_likelihood()
    parts = draw_slices(len(within.intercept), data.size * within.intercept[0, ..., 0].size)
    return np.concatenate([Posterior(data, within[p], between[p]).log_likelihood() for p in parts])


def by_cluster(
    data: Clusters, cases: Patterns, cluster: Array, within: Implied, between: Implied
) -> Array:
    """Return (draws, clusters) the log-likelihood of the cell means plus that of the contrasts."""
    cell = np.unique(cluster * len(cases.counts) + cases.pattern, return_inverse=True)[1]
    several = np.flatnonzero(data.cell_size[:, 0] > 1)
    rows = np.flatnonzero(data.cell_size[cell, 0] > 1)
    centred = np.hstack([cases.design[:, 1:], cases.responses])[rows]
    centred -= np.hstack([data.cell_design[:, 1:], data.cell_values])[cell[rows]]
    # The contrasts enter through each cell's scatter, so a draw costs no more for more cases.
    width, owner = centred.shape[1], np.searchsorted(several, cell[rows])
    shape = len(several), len(rows)
    summing = csr_array((np.ones(len(rows)), (owner, np.arange(len(rows)))), shape)
    scatter = np.hstack([summing @ (centred * centred[:, [j]]) for j in range(width)])
    pattern = data.slot_pattern[data.cell_slot[several]]
    members = {k: np.flatnonzero(pattern == k) for k in np.unique(pattern)}
    pieces = []
    for part in draw_slices(len(within.intercept), data.size):
        posterior = Posterior(data, within[part], between[part])
        total = posterior.constants[:, data.unit_kind] + posterior.squares
        slope = within[part].slope
        items = np.broadcast_to(np.eye(slope.shape[1]), (*slope.shape[:2], slope.shape[1]))
        residual = np.concatenate([-slope, items], axis=2)
        for k, own in members.items():
            metric = transposed(residual) @ posterior.precisions[:, k] @ residual
            constants = posterior.contrasts.constants[:, [k]] * (
                data.cell_size[several[own], 0] - 1
            )
            squares = metric.reshape(len(slope), -1) @ scatter[own].T
            total[:, data.cell_unit[several[own]]] += constants + squares
        pieces.append(-total / 2)
    return np.concatenate(pieces)


def _masked_inverse(covariance: Array, observed: Array) -> tuple[Array, Array]:
    """Return, for each mask, the inverse of the observed block padded with 0, and log|2 pi it|."""
    both = observed[:, :, None] & observed[:, None, :]
    padded = np.where(both, covariance[..., None, :, :], np.eye(observed.shape[1]))
    inverse, log_det = invert(padded)
    return inverse * both, log_det + LOG_2PI * observed.sum(axis=1)


class Posterior:
    """The clusters' between parts given their data, and the likelihood that follows.

    Nothing inverts the between covariance, so it may be singular or slightly indefinite.

    Attributes:
        mean: (..., units, between items) the expected between residuals.
        covariance: (..., kinds, between items, between items) their covariance.
    """

    def __init__(self, data: Clusters, within: Implied, between: Implied) -> None:
        self.data, link = data, data.link
        self.contrasts = complete(data.contrasts, within)
        self.precisions, constants = _masked_inverse(within.covariance, data.contrasts.observed)
        own_patterns, own_pattern = find_patterns(~data.observed)
        own_precisions, own_constants = _masked_inverse(between.covariance, own_patterns)
        self.own_precision = own_precisions[..., own_pattern, :, :]
        self.between = between.covariance[..., None, :, :]
        slots, self.leading = run_starts(data.slot_kind), run_starts(data.cell_unit)
        shared = (link.T @ self.precisions @ link)[..., data.slot_pattern, :, :]
        self.evidence = np.add.reduceat(shared * data.slot_size[:, None, None], slots, axis=-3)
        prior = (self.between - self.between @ own_precisions @ self.between)[
            ..., own_pattern, :, :
        ]
        update = np.eye(link.shape[1]) + prior @ self.evidence
        self.covariance = np.linalg.solve(update, prior)
        # The cases' joint covariance is positive definite exactly when this matrix is.
        left = self.evidence - self.evidence @ self.covariance @ self.evidence
        unseen = np.diagonal(self.evidence, axis1=-2, axis2=-1) == 0
        np.linalg.cholesky(left + unseen[..., None] * np.eye(link.shape[1]))
        self.left = left
        self.constants = own_constants[..., own_pattern] + np.linalg.slogdet(update)[1]
        self.constants += np.add.reduceat(constants[..., data.slot_pattern], slots, axis=-1)

        expected = data.unit_design @ transposed(between.coefficients)
        self.own = data.unit_values - expected
        own_pull = self._weigh_own(self.own)
        guess = own_pull @ between.covariance
        residuals = data.cell_values - data.cell_design @ transposed(within.coefficients)
        residuals = residuals - (expected + guess)[..., data.cell_unit, :] @ link.T
        pull = self._by_unit(self._weigh(residuals) @ link)
        correction = times(self.covariance[..., data.unit_kind, :, :], pull)
        self.mean = guess + correction
        self.pull = self._weigh(residuals - correction[..., data.cell_unit, :] @ link.T)
        self.squares = (own_pull * self.own).sum(-1) + self._by_unit(self.pull * residuals).sum(-1)

    def _weigh(self, residuals: Array) -> Array:
        if len(self.data.contrasts.counts) == 1:
            return self.data.cell_size * (residuals @ self.precisions[..., 0, :, :])
        pattern = self.data.slot_pattern[self.data.cell_slot]
        return self.data.cell_size * times(self.precisions[..., pattern, :, :], residuals)

    def _weigh_own(self, residuals: Array) -> Array:
        if (self.data.observed == self.data.observed[0]).all():
            return residuals @ self.own_precision[..., 0, :, :]
        return times(self.own_precision[..., self.data.unit_kind, :, :], residuals)

    def _by_unit(self, cells: Array) -> Array:
        return np.add.reduceat(cells, self.leading, axis=-2)

    def log_likelihood(self) -> Array:
        """Return the log-likelihood of all the cases."""
        means = self.constants @ self.data.counts + self.squares.sum(axis=-1)
        return self.contrasts.log_likelihood() - means / 2

    @cached_property
    def between_precision(self) -> Array:
        """Return the sum over clusters of the information about their between part's mean."""
        rest = np.eye(self.data.link.shape[1]) - self.own_precision @ self.between
        each = self.own_precision + rest @ self.left @ transposed(rest)
        return (each * self.data.counts[:, None, None]).sum(axis=-3)

    def between_pull(self) -> Array:
        """Return each unit's derivative of the log-likelihood by its between part's mean."""
        pull = self._by_unit(self.pull @ self.data.link)
        unexplained = self.own - pull @ self.between[..., 0, :, :]
        return pull + self._weigh_own(unexplained)

    def scores(self) -> list[tuple[Array, Array]]:
        """Return each level's derivatives by the coefficients and by the covariance."""
        data = self.data
        by_coefficients, by_covariance = self.contrasts.scores()
        precision = self.precisions[..., data.slot_pattern, :, :]
        spread = (data.link @ self.covariance @ data.link.T)[..., data.slot_kind, :, :]
        expected = precision - data.slot_size[:, None, None] * precision @ spread @ precision
        expected = (expected * data.counts[data.slot_kind, None, None]).sum(axis=-3)
        within = (
            by_coefficients + transposed(self.pull) @ data.cell_design,
            by_covariance + (transposed(self.pull) @ (self.pull / data.cell_size) - expected) / 2,
        )
        pull = transposed(self.between_pull())
        between = pull @ data.unit_design, (pull @ transposed(pull) - self.between_precision) / 2
        return [within, between]

    def weights(self) -> list[Weight]:
        """Return the weights that the expected information has if the clusters are alike."""
        data = self.data
        within, between = data.design_products
        return [
            Weight(data.contrasts.n, self.contrasts.precision, within),
            Weight(data.n_clusters, self.between_precision / data.n_clusters, between),
        ]
