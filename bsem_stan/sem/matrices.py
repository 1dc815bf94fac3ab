"""From parameters to matrices to implied moments, for any number of draws at once.

With x the covariates, each group (and level) follows

    y   = nu    + lambda eta + kappa x + eps,   eps  ~ N(0, theta)
    eta = alpha + beta eta   + gamma x + zeta,  zeta ~ N(0, psi)

Arrays may have leading axes, which every function keeps.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from bsem_stan._types import Array
from bsem_stan.sem.rows import ParameterTable, Row

CovariateMoments: TypeAlias = Mapping[tuple[int, int], tuple[Array, Array]]
"""The covariates' means and covariance matrix, by (group, level)."""

SYMMETRIC = ("theta", "psi", "x_cov")


def transposed(matrices: Array) -> Array:
    """Return each matrix of a stack transposed."""
    return matrices.swapaxes(-1, -2)


def diagonal(matrices: Array) -> Array:
    """Return the diagonal of each matrix of a stack."""
    return np.diagonal(matrices, axis1=-2, axis2=-1)


def correlation(covariance: Array) -> Array:
    """Return each covariance matrix of a stack as correlations."""
    sd = np.sqrt(diagonal(covariance))
    return covariance / (sd[..., :, None] * sd[..., None, :])


def times(matrices: Array, vectors: Array) -> Array:
    """Return each matrix of a stack times its vector."""
    return (matrices @ vectors[..., None])[..., 0]


class Place(NamedTuple):
    """A cell of a field of `Matrices`, from 0. A vector has `column` 0."""

    matrix: str
    row: int
    column: int


@dataclass(frozen=True)
class Implied:
    """The distribution y | x ~ N(intercept + slope x, covariance)."""

    intercept: Array
    slope: Array
    covariance: Array

    @property
    def coefficients(self) -> Array:
        """The intercept and the slopes side by side: (..., items, 1 + covariates)."""
        return np.concatenate([self.intercept[..., None], self.slope], axis=-1)

    def __getitem__(self, draws: slice | int | Array) -> "Implied":
        return Implied(self.intercept[draws], self.slope[draws], self.covariance[draws])

    def marginal(self, x_mean: Array, x_cov: Array) -> tuple[Array, Array]:
        """Return the mean and covariance of y over the covariates."""
        spread = self.slope @ x_cov @ transposed(self.slope)
        return self.intercept + times(self.slope, x_mean), self.covariance + spread


@dataclass(frozen=True)
class Matrices:
    """The matrices of one group and level, with the covariates' own moments."""

    nu: Array
    lambda_: Array
    kappa: Array
    theta: Array
    alpha: Array
    beta: Array
    gamma: Array
    psi: Array
    x_mean: Array
    x_cov: Array

    @cached_property
    def total(self) -> Array:
        """(I - beta)^-1: the total effect of each latent's disturbance on each latent."""
        identity = np.eye(self.beta.shape[-1])
        return np.linalg.inv(identity - self.beta) if self.beta.any() else identity + self.beta

    @cached_property
    def latent(self) -> Implied:
        """The distribution of the latents given the covariates."""
        covariance = self.total @ self.psi @ transposed(self.total)
        return Implied(times(self.total, self.alpha), self.total @ self.gamma, covariance)

    @cached_property
    def implied(self) -> Implied:
        """The distribution of the items given the covariates."""
        return Implied(
            self.nu + times(self.lambda_, self.latent.intercept),
            self.kappa + self.lambda_ @ self.latent.slope,
            self.theta + self.lambda_ @ self.latent.covariance @ transposed(self.lambda_),
        )

    def marginal(self) -> tuple[Array, Array]:
        """Return the mean and covariance of the items over the covariates."""
        return self.implied.marginal(self.x_mean, self.x_cov)

    def variances(self) -> Array:
        """Return the marginal variances of the items, then the latents, then the covariates."""
        # Diagonals alone, to keep thousands of draws of many items cheap.
        latent = self.latent.marginal(self.x_mean, self.x_cov)[1]
        slope = self.kappa + self.lambda_ @ self.latent.slope
        common = ((self.lambda_ @ self.latent.covariance) * self.lambda_).sum(-1)
        items = diagonal(self.theta) + common + ((slope @ self.x_cov) * slope).sum(-1)
        return np.concatenate([items, diagonal(latent), diagonal(self.x_cov)], axis=-1)


class Layout:
    """Where each row of one level stands in the matrices. Every group has the same shapes.

    Attributes:
        phantoms: Items that also stand among the latents, with a loading of 1 and no error,
            because they predict something or covary with a latent.
        latents: The factors, then the phantoms.
        places: The place of each row, by its index in the table. Thresholds, `:=` rows and
            the rows of another level have none.
    """

    def __init__(self, table: ParameterTable, level: int = 1) -> None:
        variables = table.levels[level - 1]
        self.table, self.level = table, level
        self.items, self.covariates = variables.items, variables.covariates
        rows = {
            index: row
            for index, row in enumerate(table.rows)
            if row.level == level and row.op not in ("|", ":=")
        }
        self.phantoms = _phantoms(list(rows.values()), self.items, variables.factors)
        self.latents = variables.factors + self.phantoms
        self._item = {name: index for index, name in enumerate(self.items)}
        self._latent = {name: index for index, name in enumerate(self.latents)}
        self._covariate = {name: index for index, name in enumerate(self.covariates)}
        p, m, q = len(self.items), len(self.latents), len(self.covariates)
        self.shapes: dict[str, tuple[int, ...]] = {
            "nu": (p,),
            "lambda_": (p, m),
            "kappa": (p, q),
            "theta": (p, p),
            "alpha": (m,),
            "beta": (m, m),
            "gamma": (m, q),
            "psi": (m, m),
            "x_mean": (q,),
            "x_cov": (q, q),
        }
        self.places = {index: self.place(row.lhs, row.op, row.rhs) for index, row in rows.items()}
        cells: dict[tuple[int, str], list[tuple[int, int, int]]] = defaultdict(list)
        for index, place in self.places.items():
            cells[rows[index].group, place.matrix].append((index, place.row, place.column))
        self._cells = {key: np.array(found).T for key, found in cells.items()}

    def place(self, lhs: str, op: str, rhs: str) -> Place:
        """Return the cell of a parameter. A covariance also fills the mirrored cell."""
        if op == "=~":
            lhs, op, rhs = rhs, "~", lhs
        if lhs in self._covariate:
            index, names = self._covariate, ("x_mean", "x_cov", "", "")
        elif lhs in self._latent:
            index, names = self._latent, ("alpha", "psi", "beta", "gamma")
        else:
            index, names = self._item, ("nu", "theta", "lambda_", "kappa")
        if op == "~1":
            return Place(names[0], index[lhs], 0)
        if op == "~~":
            return Place(names[1], index[lhs], index[rhs])
        if rhs in self._covariate:
            return Place(names[3], index[lhs], self._covariate[rhs])
        return Place(names[2], index[lhs], self._latent[rhs])

    def cells(self, matrix: str, group: int = 0) -> Array:
        """Return three arrays for a matrix: the table's row indices, their rows and columns."""
        return self._cells.get((group, matrix), np.zeros((3, 0), dtype=int))

    def matrices(self, values: Array, group: int = 0) -> Matrices:
        """Return a group's matrices from the values of all rows, (..., rows)."""
        filled = {}
        for name, shape in self.shapes.items():
            matrix = filled[name] = np.zeros(values.shape[:-1] + shape, dtype=values.dtype)
            if (group, name) not in self._cells:
                continue
            index, row, column = self._cells[group, name]
            matrix[(..., row, column)[: 1 + len(shape)]] = values[..., index]
            if name in SYMMETRIC:
                matrix[..., column, row] = values[..., index]
        for name in self.phantoms:
            filled["lambda_"][..., self._item[name], self._latent[name]] = 1
        return Matrices(**filled)

    def implied(self, values: Array) -> list[Implied]:
        """Return each group's distribution of the items given the covariates."""
        return [self.matrices(values, group).implied for group in range(self.table.n_groups)]


def _phantoms(rows: list[Row], items: tuple[str, ...], factors: tuple[str, ...]) -> tuple[str, ...]:
    partners = defaultdict(set)
    for row in rows:
        if row.op == "~~":
            partners[row.lhs].add(row.rhs)
            partners[row.rhs].add(row.lhs)
    latent = set(factors) | ({row.rhs for row in rows if row.op == "~"} & set(items))
    waiting = list(latent)
    while waiting:
        reached = partners[waiting.pop()] - latent
        latent |= reached
        waiting += reached
    return tuple(item for item in items if item in latent)


def layouts(table: ParameterTable) -> list[Layout]:
    """Return the layout of each level."""
    return [Layout(table, level + 1) for level in range(len(table.levels))]


def fixed_values(table: ParameterTable, covariates: CovariateMoments | None = None) -> Array:
    """Return each row's fixed value, and 0 for the others.

    Without `covariates`, each covariate has mean 0 and variance 1. Only marginal moments and
    standardised values depend on them.
    """
    values = np.array([row.value or 0.0 for row in table.rows])
    for index in np.flatnonzero(np.isnan(values)):
        row = table.rows[index]
        if covariates is None:
            values[index] = row.is_variance
            continue
        mean, cov = covariates[row.group, row.level]
        position = table.levels[row.level - 1].covariates.index
        first = position(row.lhs)
        values[index] = mean[first] if row.op == "~1" else cov[first, position(row.rhs)]
    return values


def free_positions(table: ParameterTable) -> tuple[Array, Array]:
    """Return the indices of the free rows, and the free parameter that each one takes."""
    pairs = [(index, row.free) for index, row in enumerate(table.rows) if row.free is not None]
    rows, free = np.array(pairs, dtype=int).reshape(-1, 2).T
    return rows, free


def row_values(
    table: ParameterTable, free: Array, covariates: CovariateMoments | None = None
) -> Array:
    """Return every row's value, `:=` rows included, from the free parameters (..., n_free)."""
    free = np.asarray(free, dtype=float)
    values = np.tile(fixed_values(table, covariates), (*free.shape[:-1], 1))
    rows, positions = free_positions(table)
    values[..., rows] = free[..., positions]
    return define(table, values)


def define(table: ParameterTable, values: Array) -> Array:
    """Compute the `:=` rows of `values` in place from the other rows, and return it."""
    labelled = {label: values[..., index] for label, index in table.labels.items()}
    for index in range(len(table.rows) - len(table.syntax.definitions), len(table.rows)):
        expression = table.rows[index].expression
        assert expression is not None
        values[..., index] = expression.evaluate(labelled)
    return values


def std_all(table: ParameterTable, values: Array) -> Array:
    """Return every row with all variables scaled to variance 1, as lavaan's `std.all`.

    A covariance becomes the correlation of the two residuals, and a `:=` row is computed from
    the standardised parameters.
    """
    blocks = defaultdict(list)
    for index, row in enumerate(table.rows):
        if row.op != ":=":
            blocks[row.level, row.group].append(index)
    result = np.zeros_like(values)
    for layout in layouts(table):
        names = layout.items + layout.latents + layout.covariates
        position = {name: index for index, name in enumerate(names)}
        for group in range(table.n_groups):
            indices = blocks[layout.level, group]
            matrices = layout.matrices(values, group)
            own = [diagonal(matrix) for matrix in (matrices.theta, matrices.psi, matrices.x_cov)]
            one = np.ones((*values.shape[:-1], 1))
            picks = np.array([_scaling(table.rows[i], position, len(names)) for i in indices]).T
            with np.errstate(all="ignore"):
                residual = np.abs(np.concatenate(own, axis=-1))
                sd = np.sqrt(np.concatenate([matrices.variances(), residual, one], axis=-1))
                scale = sd[..., picks[0]] / (sd[..., picks[1]] * sd[..., picks[2]])
                block = values[..., indices]
                result[..., indices] = np.where(block == 0, 0.0, block * scale)
    return define(table, result)


def _scaling(row: Row, position: dict[str, int], count: int) -> tuple[int, int, int]:
    """Return the SD that multiplies a row and the two that divide it; -1 stands for none."""
    lhs = position[row.lhs]
    if row.op in ("~1", "|"):
        return -1, lhs, -1
    rhs = position[row.rhs]
    if row.op == "~~":
        return (-1, lhs, lhs) if lhs == rhs else (-1, count + lhs, count + rhs)
    return (lhs, rhs, -1) if row.op == "=~" else (rhs, lhs, -1)
