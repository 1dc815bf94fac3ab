"""Modification indices: the score test of each parameter that the model fixes or leaves out."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, permutations, product

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from bsem_stan._types import Array
from bsem_stan.sem.assignment import means_are_free
from bsem_stan.sem.derivatives import Cells, Directions, accumulate, free_blocks, inverse
from bsem_stan.sem.likelihood import Completed, complete
from bsem_stan.sem.matrices import Layout, Matrices
from bsem_stan.sem.patterns import Patterns
from bsem_stan.sem.rows import ParameterTable, Row, unique
from bsem_stan.sem.sample import Sample
from bsem_stan.sem.syntax import parameter_key


def modification_indices(table: ParameterTable, sample: Sample, values: Array) -> pd.DataFrame:
    """Return each candidate's index and expected change, the largest index first.

    As in lavaan, the expected information is used, and paths into covariates are candidates.
    """
    layout = Layout(table)
    names = layout.items + layout.covariates + layout.latents + layout.covariates
    position = {name: index for index, name in enumerate(names)}
    by_group: list[list[Row]] = [[] for _ in sample.groups]
    for row in table.rows:
        by_group[row.group].append(row)
    information = np.zeros((table.n_free, table.n_free))
    parts, free_means = [], means_are_free(table)
    for (block,), data, rows in zip(free_blocks([layout]), sample.groups, by_group, strict=True):
        matrices = _joint_matrices(layout.matrices(values, block.group))
        filled = complete(_joint_data(data), matrices.implied)
        candidates = list(_candidates(rows, layout))
        moments = [(row.lhs, row.op, row.rhs) for row in rows if row.family == "covariates"]
        old, new, given = (
            _directions(Cells(keys, position, len(names)), matrices, free_means)
            for keys in (block.keys, candidates, moments)
        )
        expected = _Information(filled)
        accumulate(information, block.free, expected.between(old, old))
        cross, own = expected.between(new, old), expected.diagonal(new)
        floor = 1e-10 * own
        if moments:
            # A covariate that a path points at gets a free intercept and residual variance.
            shared = expected.between(new, given)
            own -= (shared @ inverse(expected.between(given, given)) * shared).sum(axis=1)
        parts.append((block, candidates, new.gradient(*filled.scores()), cross, own, floor))
    covariance = inverse(information)
    frames = []
    for block, candidates, score, cross, own, floor in parts:
        left = own - (cross @ covariance[np.ix_(block.free, block.free)] * cross).sum(axis=1)
        frame = pd.DataFrame(candidates, columns=["lhs", "op", "rhs"])
        frame["group"] = table.groups[block.group] if table.groups else None
        # Freeing any other would leave the model unidentified.
        identified = left > 1e-8 * own + floor
        change = score[identified] / left[identified]
        frames.append(frame[identified].assign(mi=score[identified] * change, epc=change))
    return pd.concat(frames).sort_values("mi", ascending=False, kind="stable", ignore_index=True)


def _directions(cells: Cells, matrices: Matrices, free_means: bool) -> Directions:
    """Return how the cells move the moments, less what free intercepts would take back.

    That changes no index, but keeps a predictor's large mean from costing their digits.
    """
    moves = cells.directions(matrices)
    return moves._replace(w=moves.w * cells.intercept) if free_means else moves


def _candidates(rows: list[Row], layout: Layout) -> Iterator[tuple[str, str, str]]:
    factors = layout.table.factors
    indicators = unique(row.rhs for row in rows if row.op == "=~" and row.rhs not in factors)
    structural = unique(name for row in rows if row.op == "~" for name in (row.lhs, row.rhs))
    present = {parameter_key(row.lhs, row.op, row.rhs) for row in rows}
    for row in rows:
        if row.value is not None and row.family != "covariates":
            yield row.lhs, row.op, row.rhs
    for op, pairs in (
        ("=~", product(factors, indicators)),
        ("~~", combinations(layout.items, 2)),
        ("~~", combinations(factors, 2)),
        ("~", permutations(structural, 2)),
    ):
        yield from ((a, op, b) for a, b in pairs if parameter_key(a, op, b) not in present)


def _joint_matrices(m: Matrices) -> Matrices:
    """Return the same model with the covariates among both the items and the latents."""
    (p, k), q = m.lambda_.shape, len(m.x_mean)
    return Matrices(
        nu=np.pad(m.nu, (0, q)),
        lambda_=np.block([[m.lambda_, m.kappa], [np.zeros((q, k)), np.eye(q)]]),
        kappa=np.zeros((p + q, 0)),
        theta=np.pad(m.theta, (0, q)),
        alpha=np.append(m.alpha, m.x_mean),
        beta=np.vstack([np.hstack([m.beta, m.gamma]), np.zeros((q, k + q))]),
        gamma=np.zeros((k + q, 0)),
        psi=np.pad(m.psi, (0, q)) + np.pad(m.x_cov, (k, 0)),
        x_mean=np.zeros(0),
        x_cov=np.zeros((0, 0)),
    )


def _joint_data(data: Patterns) -> Patterns:
    covariates = data.design[:, 1:]
    return replace(
        data,
        observed=np.pad(data.observed, ((0, 0), (0, covariates.shape[1])), constant_values=True),
        design=data.design[:, :1],
        responses=np.hstack([data.responses, covariates]),
    )


class _Information:
    """The expected information of one group without covariates, summed over its patterns.

    With P the precision of all items, that of a pattern takes a vector to P times the vector
    filled in as residuals are. So no pattern's precision is ever formed. Thousands of candidates
    share a few hundred distinct vectors, on which the work is done.
    """

    def __init__(self, filled: Completed) -> None:
        data, self.precision = filled.data, filled.precision
        self.counts, size = data.counts.astype(float), len(filled.precision)
        self.spreads = csr_array((len(data.counts) * size, size))
        for gaps, spread in zip(data.gaps, filled.spreads, strict=True):
            rows = size * gaps.patterns[:, None] + gaps.missing
            cells = np.broadcast_arrays(rows[:, :, None], gaps.missing[:, None, :])
            self.spreads += csr_array((spread.ravel(), [*map(np.ravel, cells)]), self.spreads.shape)

    def _filled(self, vector: Array) -> Array:
        return vector - (self.spreads @ (self.precision @ vector)).reshape(len(self.counts), -1)

    def between(self, many: Directions, few: Directions) -> Array:
        """Return the information between two sets of cells."""
        (us, u_at), (vs, v_at) = (_distinct(each) for each in (many.u, many.v))
        us, vs = us @ self.precision, self.precision @ vs.T
        total = np.empty((len(u_at), few.u.shape[1]))
        for column, (u, v, w) in enumerate(zip(few.u.T, few.v.T, few.w[0], strict=True)):
            weighted = self._filled(u).T * self.counts
            moved = weighted @ self._filled(v)
            means = (us @ weighted.sum(axis=1))[u_at] * many.w[0] * w
            total[:, column] = (us @ (moved + moved.T) @ vs)[u_at, v_at] + means
        return total

    def diagonal(self, cells: Directions) -> Array:
        """Return each cell's own information."""
        (us, u_at), (vs, v_at) = (_distinct(each) for each in (cells.u, cells.v))
        vv = np.array([self._filled(v) @ (self.precision @ v) for v in vs])
        total = np.empty(len(u_at))
        for index, u in enumerate(us):
            own, pulled = u_at == index, self._filled(u) @ self.precision
            squares = (pulled @ u) * (vv[v_at[own]] + cells.w[0, own, None] ** 2)
            total[own] = (squares + np.square(vs[v_at[own]] @ pulled.T)) @ self.counts
        return total


def _distinct(columns: Array) -> tuple[Array, Array]:
    """Return the distinct columns as rows, and which of them each column is."""
    which = pd.factorize(np.array([column.tobytes() for column in columns.T], dtype=object))[0]
    return columns.T[np.unique(which, return_index=True)[1]], which
