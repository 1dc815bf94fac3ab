"""Local identification: the rank of the implied moments' Jacobian at a generic point."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from bsem_stan._types import Array
from bsem_stan.errors import ModelError, listed
from bsem_stan.sem.derivatives import Block, Directions, Weight, accumulate, flat_share, free_blocks
from bsem_stan.sem.matrices import layouts, row_values
from bsem_stan.sem.rows import MINOR, ParameterTable, Row


def count_moments(table: ParameterTable) -> int:
    """Return the number of means, slopes and covariances that a model of continuous items fits."""
    sizes = [(len(level.items), len(level.covariates)) for level in table.levels]
    return table.n_groups * (len(table.items) + sum(p * (p + 1) // 2 + p * q for p, q in sizes))


def unidentified(
    table: ParameterTable, known: Iterable[int] = (), *, approximate: bool = True
) -> list[Row]:
    """Return the free parameters that no data could determine.

    Args:
        known: Indices of free parameters to treat as known, as a small-variance prior does.
        approximate: Treat approximately equal parameters as equal.
    """
    known = set(known)
    blocks = [block for group in free_blocks(layouts(table), known) for block in group]
    same = np.arange(table.n_free)
    for members in table.approximate if approximate else ():
        tied = np.array([table.rows[index].free for index in members.rows])
        same[tied] = tied[0]
    open_ = [free for free in range(table.n_free) if free not in known]
    distinct, position = np.unique(same[open_], return_inverse=True)
    slot = np.zeros(table.n_free, dtype=int)
    slot[open_] = position
    involved = np.ones(len(distinct), dtype=bool)
    # A second point tells a flaw of the model from bad luck with the first.
    for seed in range(2):
        if involved.any():
            values = row_values(table, _generic_point(table, known, seed)[same])
            information = _information(table, blocks, values, slot, len(distinct), known)
            involved &= flat_share(information)[: len(distinct)] > 1e-7
    return [table.rows[table.free_rows[free]] for free in distinct[involved]]


def check_identified(
    table: ParameterTable, known: Iterable[int] = (), *, approximate: bool = True
) -> None:
    """Raise a `ModelError` that names the parameters that are not identified, and a remedy."""
    known = set(known)
    rows = unidentified(table, known, approximate=approximate)
    if rows:
        rows.sort(key=lambda row: row.origin not in MINOR)
        raise ModelError(
            "The model is not identified: no data can determine "
            f"{listed(row.name for row in rows)}.\n{_remedy(table, rows, known)}"
        )


def _generic_point(table: ParameterTable, known: set[int], seed: int) -> Array:
    """Return unrelated values of ordinary size, at which no effect vanishes by accident."""
    rows = [table.rows[index] for index in table.free_rows]
    links = Counter((row.lhs, row.op, row.group) for row in rows if row.origin not in MINOR)
    point = np.random.default_rng(seed).uniform(0.6, 1.3, len(rows))
    for free, row in enumerate(rows):
        if row.origin in MINOR:
            point[free] *= 0.0 if free in known else 0.1
        elif row.op in ("~", "~~") and not row.is_variance:
            point[free] *= 0.5 / np.sqrt(links[row.lhs, row.op, row.group])
    return point


def _information(
    table: ParameterTable,
    blocks: list[Block],
    values: Array,
    slot: Array,
    size: int,
    known: set[int],
) -> Array:
    """Return J'WJ, with two more parameters for each ordered item in each group.

    The categories do not show a latent response's origin and unit, so the model is identified
    only if no change of its parameters amounts to a change of those. Likewise the data show
    only the sum of an item's two means, so an item of both levels adds one that trades them.
    """
    ordered = {item: 2 * index for index, item in enumerate(table.categories)}
    split = [item for at in table.levels[1:] for item in at.items if item in table.levels[0].items]
    stride = 2 * len(ordered) + len(split)
    total = np.zeros((size + stride * table.n_groups,) * 2)
    for block in blocks:
        matrices = block.layout.matrices(values, block.group)
        try:
            implied = matrices.implied
        except np.linalg.LinAlgError as error:
            raise ModelError(
                "The fixed paths form a loop with a gain of 1, so the model has no solution."
            ) from error
        spectrum, vectors = np.linalg.eigh(implied.covariance)
        spectrum = np.where(np.abs(spectrum) > 1e-13 * spectrum[-1], np.abs(spectrum), 1.0)
        constant = np.eye(implied.coefficients.shape[1])
        weight = Weight(1, vectors / spectrum @ vectors.T, constant)
        columns, positions = [block.cells.directions(matrices)], list(slot[block.free])
        for index, item in enumerate(block.layout.items):
            if item in ordered:
                first = size + stride * block.group + ordered[item]
                positions += [first, first + 1]
                u = np.eye(len(spectrum))[:, [index, index]]
                v = np.outer(implied.covariance[index], [0, 1])
                w = np.column_stack([constant[0], implied.coefficients[index]])
                columns.append(Directions(u, v, w))
            if item in split:
                positions.append(size + stride * (block.group + 1) - 1 - split.index(item))
                u = np.eye(len(spectrum))[:, [index]]
                columns.append(Directions(u, 0 * u, (-1) ** block.layout.level * constant[:, :1]))
        moves = Directions(*map(np.hstack, zip(*columns, strict=True)))
        accumulate(total, np.array(positions, dtype=int), moves.information(weight))
    for row, value in zip(table.rows, values, strict=True):
        if row.op == "|":
            first = size + stride * row.group + ordered[row.lhs]
            moved = [] if row.free is None or row.free in known else [slot[row.free]]
            slopes = np.array([1.0, value, 1.0][: 2 + len(moved)])
            accumulate(total, np.array([first, first + 1, *moved]), np.outer(slopes, slopes))
    return total


def _remedy(table: ParameterTable, rows: list[Row], known: set[int]) -> str:
    if any(row.origin in MINOR for row in rows):
        return (
            "Only a prior with a small variance, such as Normal(0, var=0.01), identifies all "
            "cross-loadings or residual covariances; maximum likelihood cannot."
        )
    anchored = {
        row.lhs
        for row in table.rows
        if (row.op == "=~" or row.is_variance) and (row.value or row.free in known)
    }
    loose = [row.lhs for row in rows if row.lhs in table.factors and row.lhs not in anchored]
    if loose:
        return f"{loose[0]!r} has no scale. Fix one of its loadings, or its variance, to 1."
    if all(row.op in ("~1", "|") for row in rows):
        return "Fix a factor's mean or one of its items' intercepts, or hold intercepts equal."
    indicators = Counter(row.lhs for row in table.rows if row.op == "=~" and row.group == 0)
    few = [row.lhs for row in rows if 0 < indicators[row.lhs] < 3]
    if few:
        return (
            f"{few[0]!r} has fewer than three indicators. Add one, relate the factor to "
            "another variable, or hold its loadings equal."
        )
    return "Fix or drop one of them, hold two equal, or give one a prior with a small variance."
