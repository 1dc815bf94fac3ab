"""Analytic derivatives of the implied moments, and the scores and information they give."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bsem_stan._types import Array
from bsem_stan.errors import ModelError
from bsem_stan.sem.matrices import Layout, Matrices, transposed

MOST_FREE = 10_000


class Weight(NamedTuple):
    """Cases that share a precision matrix, with the cross-products of their [1, x]."""

    cases: float
    precision: Array
    design: Array


class Directions(NamedTuple):
    """How each of some cells moves the moments, one column for each cell.

    The covariance moves by u v' + v u' and the coefficients by u w'. With so low a rank, the
    information needs no Kronecker product and no Jacobian.
    """

    u: Array
    v: Array
    w: Array

    def gradient(self, by_coefficients: Array, by_covariance: Array) -> Array:
        """Return the cells' scores from the scores of the moments."""
        return (self.u * (2 * by_covariance @ self.v + by_coefficients @ self.w)).sum(axis=-2)

    def information(self, weight: Weight) -> Array:
        """Return the expected information among these cells."""
        u, v, w = self
        pulled = u.T @ weight.precision
        across, own = pulled @ v, weight.cases * v.T @ weight.precision @ v
        return (pulled @ u) * (own + w.T @ weight.design @ w) + weight.cases * across * across.T


class Cells:
    """Parameters as links among the items, the latents and [1, x], numbered in that order."""

    def __init__(
        self, keys: Sequence[tuple[str, str, str]], position: Mapping[str, int], constant: int
    ) -> None:
        links = [
            (position[lhs], constant if op == "~1" else position[rhs])[:: -1 if op == "=~" else 1]
            for lhs, op, rhs in keys
        ]
        self.target, self.source = np.array(links, dtype=int).reshape(-1, 2).T
        self.covariance = np.array([op == "~~" for _, op, _ in keys], dtype=bool)
        self.intercept = self.source == constant
        self.share = self.covariance * np.where(self.target == self.source, 0.5, 1.0)
        self.partner = np.where(self.covariance, self.source, 0)

    def directions(self, matrices: Matrices) -> Directions:
        """Return the derivatives of the implied moments by these cells."""
        implied, latent = matrices.implied, matrices.latent
        *batch, p, width = implied.coefficients.shape

        def identity(size: int) -> Array:
            return np.broadcast_to(np.eye(size), (*batch, size, size))

        effects = np.concatenate([identity(p), matrices.lambda_ @ matrices.total], axis=-1)
        shared = [implied.covariance, matrices.lambda_ @ latent.covariance]
        covariances = np.concatenate([*shared, np.zeros((*batch, p, width))], axis=-1)
        means = np.concatenate([implied.coefficients, latent.coefficients, identity(width)], -2)
        path = ~self.covariance
        return Directions(
            effects[..., self.target],
            covariances[..., self.source] * path + effects[..., self.partner] * self.share,
            transposed(means)[..., self.source] * path,
        )


class Block:
    """The free rows of one group and level: their indices, parameters and cells."""

    def __init__(self, layout: Layout, group: int, rows: Sequence[int]) -> None:
        self.layout, self.group = layout, group
        self.rows = np.array(rows, dtype=int)
        own = [layout.table.rows[index] for index in rows]
        self.free = np.array([row.free for row in own], dtype=int)
        self.keys = [(row.lhs, row.op, row.rhs) for row in own]
        names = (*layout.items, *layout.latents, "", *layout.covariates)
        position = {name: index for index, name in enumerate(names)}
        self.cells = Cells(self.keys, position, position[""])


def free_blocks(layouts: Sequence[Layout], skipped: Iterable[int] = ()) -> list[list[Block]]:
    """Return the blocks of each group, by level, without the free parameters in `skipped`."""
    table = layouts[0].table
    left_out = set(skipped)
    if table.n_free - len(left_out) > MOST_FREE:
        raise ModelError(
            f"The model has {table.n_free - len(left_out):,} free parameters; the limit is "
            f"{MOST_FREE:,}. Hold some equal across groups, or fit fewer groups at once."
        )
    rows: list[list[list[int]]] = [[[] for _ in layouts] for _ in range(table.n_groups)]
    for index, row in enumerate(table.rows):
        if row.free is not None and row.free not in left_out and row.op != "|":
            rows[row.group][row.level - 1].append(index)
    return [
        [Block(layout, group, found) for layout, found in zip(layouts, levels, strict=True)]
        for group, levels in enumerate(rows)
    ]


def accumulate(total: Array, positions: Array, block: Array) -> None:
    """Add a square block to these rows and columns; repeated positions add up."""
    cells = positions[:, None] * len(total) + positions
    np.add.at(total.reshape(-1), cells.ravel(), block.ravel())


def unit_diagonal(information: Array) -> tuple[Array, Array]:
    """Return the matrix scaled to a unit diagonal, which removes the units, and the scale."""
    size = np.sqrt(np.abs(np.diag(information)))
    scale = 1 / np.where(size > 0, size, 1.0)
    return information * np.outer(scale, scale), scale


def inverse(information: Array) -> Array:
    """Return the inverse of a positive definite matrix, whatever the parameters' units."""
    scaled, scale = unit_diagonal(information)
    return np.linalg.inv(scaled) * np.outer(scale, scale)


def flat_share(information: Array, tolerance: float = 1e-12) -> Array:
    """Return each parameter's share in the directions where the information is not positive."""
    scaled = unit_diagonal(information)[0]
    try:
        np.linalg.cholesky(scaled - tolerance * np.eye(len(scaled)))
    except np.linalg.LinAlgError:
        values, vectors = np.linalg.eigh(scaled)
        return (vectors[:, values <= tolerance] ** 2).sum(axis=1)
    return np.zeros(len(scaled))
