"""The log density of each unit that cross-validation leaves out: a row, or a whole group.

The effects that the unit informs most are integrated out, which keeps importance ratios tame.
Any other effects are conditioned on, at their draws.
"""

import numpy as np
from scipy import special

from bsem_stan._types import Array
from bsem_stan.mixed.plan import largest_chain, parents_along
from bsem_stan.mixed.posterior import (
    Absorbed,
    Conditional,
    Sample,
    contribution,
    log_pivots,
)
from bsem_stan.mixed.structure import Factor, Structure, sum_by, sum_products_by

# Gauss-Hermite nodes for each effect, by the number of effects; more are conditioned on.
_NODES = {1: 15, 2: 7, 3: 5, 4: 3, 5: 3}
_SMALL_LEVEL = 50  # rows; in a larger level, one row has little hold on the effects


def rows_given_effects(structure: Structure, sample: Sample, rows: Array | slice) -> Array:
    """Return each row's log density, given the sample's effects."""
    batches = sample.batches(4 * len(structure.y[rows]))
    return np.vstack(
        [_log_density(structure, b, rows, b.predictor(structure, rows)) for b in batches]
    )


def rows_given_the_rest(conditional: Conditional, sample: Sample, rows: slice) -> Array:
    """Return each Gaussian row's log density given the other rows of its level."""
    structure, (factor,) = conditional.structure, conditional.chain
    sample, scale = sample.without((factor,)), structure.row_scale[rows]
    levels, codes = np.unique(factor.codes[rows], return_inverse=True)
    z, width = factor.matrix[rows] / scale[:, None], len(factor.effects)
    conditional, parts = conditional.within(levels), []
    for batch in sample.batches(len(codes) * width * (width + 1)):
        sigma = batch.dispersion[:, None]
        (triangle,) = conditional.absorb(batch).triangles
        residual = (structure.y[rows] - batch.predictor(structure, rows)) / (scale * sigma)
        precision = np.ones_like(residual)  # it ends as one minus the row's leverage
        solved: list[Array] = []
        for a in range(width):
            value = (batch.roots[factor][..., a] / sigma) @ z.T
            for b, earlier in enumerate(solved):
                value -= triangle[b, a].take(codes, axis=1) * earlier
            value /= triangle[a, a].take(codes, axis=1)
            residual -= value * triangle[a, -1].take(codes, axis=1)
            precision -= value**2
            solved.append(value)
        parts.append((np.log(precision / sigma**2) - residual**2 / precision) / 2)
    return np.concatenate(parts) - np.log(scale * np.sqrt(2 * np.pi))


def counts_given_the_rest(
    structure: Structure, sample: Sample, factor: Factor, rows: Array
) -> Array:
    """Return each binary or count row's log density given the other rows of its level.

    It is the level's density over that of its other rows, and costs two quadratures for each row.
    Rows of large levels, or of levels with many effects, are taken given the effects instead.
    """
    values, sizes = rows_given_effects(structure, sample, rows), np.bincount(factor.codes)
    small = np.flatnonzero(sizes[factor.codes[rows]] <= _SMALL_LEVEL)
    if len(factor.effects) not in _NODES or not len(small):
        return values
    rows, levels = rows[small], factor.codes[rows[small]]
    values[:, small] = groups(structure, sample, factor, levels)
    places, members = factor.spread(np.ones((structure.n, 1))).T[levels].nonzero()
    if (others := members != rows[places]).any():
        shared, codes = np.unique(places[others], return_inverse=True)
        values[:, small[shared]] -= _by_quadrature(
            structure, sample, factor, members[others], codes
        )
    return values


def groups(structure: Structure, sample: Sample, factor: Factor, levels: Array) -> Array:
    """Return the log density of all the rows of each of a factor's `levels`."""
    rows = np.flatnonzero(np.isin(factor.codes, levels))
    chosen, codes = np.unique(factor.codes[rows], return_inverse=True)
    if structure.family.name == "gaussian":
        values = _gaussian_groups(structure, sample, factor, rows, codes)
    elif len(factor.effects) in _NODES:
        values = _by_quadrature(structure, sample, factor, rows, codes)
    else:
        batches = sample.batches(len(rows))
        values = np.vstack(
            [_totals(rows_given_effects(structure, b, rows), codes) for b in batches]
        )
    return values[:, np.searchsorted(chosen, levels)]


def _log_density(structure: Structure, sample: Sample, rows: Array | slice, eta: Array) -> Array:
    dispersion = sample.dispersion[:, None]
    if structure.known_se is not None:
        dispersion = structure.known_se[rows]
    return structure.family.log_density(structure.y[rows], structure.trials[rows], eta, dispersion)


def _totals(values: Array, codes: Array) -> Array:
    return sum_by(codes, values.T, codes.max() + 1).T


def _scores(z: Array, weighted_residual: Array, codes: Array) -> Array:
    return np.array([_totals(weighted_residual * column, codes) for column in z.T])[:, None]


def _gaussian_groups(
    structure: Structure, sample: Sample, factor: Factor, rows: Array, codes: Array
) -> Array:
    chain = largest_chain([f for f in structure.factors if f.parents_in(factor) is not None])
    chain = chain if chain[-1] is factor else (factor,)
    present = [np.unique(f.codes[rows], return_inverse=True) for f in chain]
    parents = [
        np.searchsorted(present[f + 1][0], parent[present[f][0]])
        for f, parent in enumerate(parents_along(chain))
    ]
    inner, weights = present[0][1], structure.row_scale[rows] ** -2.0
    z = np.hstack([f.matrix[rows] for f in chain])
    z_z = sum_products_by(inner, z * weights[:, None], z, inner.max() + 1)
    parts = []
    for batch in sample.without(chain).batches(len(rows) + z_z.size):
        eta, sigma = batch.predictor(structure, rows), batch.dispersion
        scores = _scores(z, (structure.y[rows] - eta) * weights / sigma[:, None], inner)
        root = batch.relative_root(list(chain), sigma)
        absorbed = Absorbed.of(root, z_z, scores, [len(f.effects) for f in chain], parents)
        parts.append(
            _totals(_log_density(structure, batch, rows, eta), codes) + absorbed.log_gain()
        )
    return np.concatenate(parts)


def _linearised(
    structure: Structure, sample: Sample, factor: Factor, rows: Array, codes: Array
) -> tuple[Array, Array, Array]:
    """Return the working response, weights and Z'WZ at the effects' mode, for an average draw."""
    z, family, typical = factor.matrix[rows], structure.family, sample.average
    eta, rest = (each.predictor(structure, rows) for each in (typical, typical.without((factor,))))
    root, width = typical.roots[factor], len(factor.effects)
    for _ in range(20):
        working, weights = family.linearise(
            structure.y[rows], structure.trials[rows], eta[0], typical.dispersion[0]
        )
        z_z = sum_products_by(codes, z * weights[:, None], z, codes.max() + 1)
        absorbed = Absorbed.of(
            root, z_z, _scores(z, (working - rest) * weights, codes), [width], []
        )
        (spherical,) = absorbed.spherical([np.zeros(width)])
        step = rest + contribution(spherical.transpose(1, 2, 0) @ root.mT, codes, z) - eta
        if np.abs(step).max() < 0.01:
            break
        eta += np.clip(step, -1, 1)
    return working, weights, z_z


def _by_quadrature(
    structure: Structure, sample: Sample, factor: Factor, rows: Array, codes: Array
) -> Array:
    """Integrate each level's effects by Gauss-Hermite, around their mode given these rows."""
    z, width = factor.matrix[rows], len(factor.effects)
    working, weights, z_z = _linearised(structure, sample, factor, rows, codes)
    points, masses = special.roots_hermitenorm(_NODES[width])
    log_masses = np.log(masses / masses.sum()) + points**2 / 2
    parts = []
    for batch in sample.without((factor,)).batches(len(rows) + z_z.size):
        eta, root = batch.predictor(structure, rows), batch.roots[factor]
        absorbed = Absorbed.of(root, z_z, _scores(z, (working - eta) * weights, codes), [width], [])
        total = np.full((len(batch), len(z_z)), -np.inf)
        for node in map(list, np.ndindex((len(points),) * width)):
            (spherical,) = absorbed.spherical([points[node]])
            moved = eta + contribution(spherical.transpose(1, 2, 0) @ root.mT, codes, z)
            value = _totals(_log_density(structure, batch, rows, moved), codes)
            value += log_masses[node].sum() - (spherical**2).sum(axis=0) / 2
            total = np.logaddexp(total, value)
        parts.append(total - log_pivots(absorbed.triangles[0]))
    return np.concatenate(parts)
