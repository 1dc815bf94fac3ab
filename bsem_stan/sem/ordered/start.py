"""Starting values, from the latent responses' correlations."""

from dataclasses import replace

import numpy as np

from bsem_stan._types import Array
from bsem_stan.sem.matrices import Layout, diagonal, row_values
from bsem_stan.sem.ordered.sample import OrderedSample, threshold_rows
from bsem_stan.sem.starts import starting_values


def rough_estimate(layout: Layout, sample: OrderedSample) -> Array:
    """Return free parameters that about reproduce the margins and correlations."""
    table, spreads = layout.table, np.ones(len(layout.items))
    for _ in range(2):
        # A residual variance of 1 fixes a response's SD once its explained share is known.
        free = starting_values(table, replace(sample, spreads=spreads))  # type: ignore[arg-type]
        matrices = layout.matrices(row_values(table, free, sample.covariate_moments))
        explained = (diagonal(matrices.marginal()[1]) - 1) / spreads**2
        spreads = (1 - explained.clip(0, 0.85)) ** -0.5
    values = row_values(table, free, sample.covariate_moments)
    thresholds = threshold_rows(table)
    intercepts = {(r.group, r.lhs): i for i, r in enumerate(table.rows) if r.family == "intercepts"}
    for index, group in enumerate(sample.groups):
        mean, covariance = layout.matrices(values, index).marginal()
        sd = np.sqrt(diagonal(covariance))
        cuts = [mean[j] + sd[j] * margin.thresholds for j, margin in group.margins.items()]
        values[thresholds[index]] = np.concatenate(cuts)
        for j in np.flatnonzero(group.sizes == 0):
            values[intercepts[index, layout.items[j]]] += np.nanmean(group.y[:, j]) - mean[j]
    rows = [index for index, row in enumerate(table.rows) if row.free is not None]
    owners = [table.rows[index].free or 0 for index in rows]
    weights = np.array([sample.groups[table.rows[index].group].n for index in rows])
    return np.bincount(owners, values[rows] * weights) / np.bincount(owners, weights)
