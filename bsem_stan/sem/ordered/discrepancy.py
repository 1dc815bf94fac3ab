"""How far data are from a model with ordered items, for the predictive check and fit indices.

The full table of response patterns is nearly empty, so the statistic uses its margins: the
normal-theory chi-square of the latent responses' correlations, plus each item's own likelihood
ratio. Noise in those correlations inflates it. The replicates measure by how much, and that is
taken off, which leaves the misfit that continuous responses would have shown.
"""

from dataclasses import replace

import numpy as np
from scipy.special import ndtr, xlogy

from bsem_stan._types import Array
from bsem_stan.sem.fit_indices import Discrepancies
from bsem_stan.sem.identification import count_moments
from bsem_stan.sem.matrices import Layout, Matrices, correlation
from bsem_stan.sem.ordered.polychoric import tally
from bsem_stan.sem.ordered.sample import Conditioned, Group, OrderedSample, Probit
from bsem_stan.sem.rows import MINOR

_SMALL_RATIO = 0.1


def joint_correlations(matrices: Matrices) -> Array:
    """Return the implied correlations of the covariates and then the latent responses."""
    cross = matrices.implied.slope @ matrices.x_cov
    return correlation(np.block([[matrices.x_cov, cross.T], [cross, matrices.marginal()[1]]]))


def _correlation_misfit(group: Group, implied: Array) -> float:
    """Return the chi-square, continued as a parabola where pairwise estimates near singularity."""
    inverse = np.linalg.inv(np.linalg.cholesky(implied))
    ratios = np.linalg.eigvalsh(inverse @ group.correlations @ inverse.T)
    safe = np.maximum(ratios, _SMALL_RATIO)
    beyond = 1 - ratios / safe
    return group.n * float((ratios - 1 - np.log(safe) + beyond + beyond**2 / 2).sum())


def _margin_misfit(probit: Probit, groups: tuple[Group, ...]) -> Array:
    """Return the sum of the items' own likelihood ratios, for complete copies of a group."""
    first = groups[0]
    means = probit.means(first)[: first.n if first.x.size else 1]
    variances, totals = np.diag(probit.matrices.implied.covariance), np.zeros(len(groups))
    for j, size in enumerate(first.sizes):
        if size:
            below = ndtr((probit.cuts[j, : size + 1] - means[:, [j]]) / np.sqrt(variances[j]))
            expected = first.n * np.diff(below.mean(axis=0)).clip(1e-12)
            counts = np.array([tally(group.y[:, j], size) for group in groups])
            totals += 2 * xlogy(counts, counts / expected).sum(axis=1)
        else:
            errors = (
                np.array([group.y[:, j] - means[:, j] for group in groups]) / variances[j] ** 0.5
            )
            totals += first.n * (np.square(errors).mean(axis=1) - 1 - np.log(errors.var(axis=1)))
    return totals


def discrepancies(
    layout: Layout, sample: OrderedSample, values: Array, rng: np.random.Generator
) -> Discrepancies:
    """Return the statistics under each draw of the table's rows.

    Missing values are drawn from the model first, so that they need be missing only at random.
    """
    table, covariates = layout.table, len(layout.covariates)
    pairs, margins = np.zeros((2, len(values), 2))
    baseline, deviance = np.zeros((2, len(values)))
    for index, group in enumerate(sample.groups):
        missing, unrelated = np.isnan(group.y), np.eye(covariates + len(group.sizes))
        unrelated[:covariates, :covariates] = group.correlations[:covariates, :covariates]
        conditioned = Conditioned(layout, values, index, group)
        gaps = np.flatnonzero(missing.any(axis=1))
        deviance += 2 * conditioned.at_mean.log_probability @ conditioned.counts
        for draw, (probit, fitted) in enumerate(conditioned):
            deviance[draw] -= 2 * fitted.log_probability @ conditioned.counts
            data = group
            if len(gaps):
                responses = fitted.responses(conditioned.which[gaps], rng, sweeps=1)
                data = replace(group, y=group.y.copy())
                data.y[missing] = probit.observed(group[gaps], responses)[missing[gaps]]
            both = data, replace(group, y=probit.simulate(group, rng))
            implied = joint_correlations(probit.matrices)
            pairs[draw] += [_correlation_misfit(each, implied) for each in both]
            margins[draw] += _margin_misfit(probit, both)
            baseline[draw] += _correlation_misfit(data, unrelated)
    # An ordered item shows its thresholds in place of a mean and a variance.
    own = table.n_groups * sum(table.categories.get(item, 3) - 1 for item in table.items)
    moments = count_moments(table) - 2 * table.n_groups * len(table.items) + own
    major = sum(table.rows[index].origin not in MINOR for index in table.free_rows)
    effective = min(deviance.mean(), table.n_free)
    if major >= moments and not table.approximate:
        effective = moments
    totals = pairs + margins
    observed, replicated = (totals - totals[:, 1].mean() + moments).T
    return Discrepancies(
        observed=observed,
        replicated=replicated,
        at_mean=observed.mean() - effective,
        baseline=baseline - pairs[:, 1].mean() + moments,
        baseline_parameters=own,
        moments=moments,
        n=sample.n,
        groups=table.n_groups,
    )
