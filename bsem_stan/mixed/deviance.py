"""The Gaussian likelihood and its derivatives, from cross-products alone.

Var(y) = sigma^2 V with V = I + Z Psi Z' and Psi = Lambda Lambda'. The largest grouping factor is
absorbed level by level. What it leaves of the others falls into independent blocks: small ones
for nested factors, one dense one for crossed factors. No matrix has a side of n.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components

from bsem_stan._types import Array
from bsem_stan.errors import DataError
from bsem_stan.mixed.structure import Factor, Structure, block_diagonal, consecutive, effects_matrix

MOST_CROSSED_EFFECTS = 8000
_DENSE_UP_TO = 120  # effects; below this, sparse bookkeeping costs more than it saves


def _whitener(factor: Factor, row_scale: Array) -> Array:
    """Return the basis in which each bar term's columns are orthogonal and of unit size."""
    weighted = factor.matrix / row_scale[:, None] / np.sqrt(len(row_scale))
    roots = [np.linalg.qr(weighted[:, block], mode="r") for block in factor.blocks]
    return linalg.block_diag(*map(np.linalg.inv, roots))


class CrossProducts:
    """All that the likelihood needs of the data, in bases that keep it well conditioned.

    X is made orthonormal and y replaced by its scaled least-squares residual.
    """

    def __init__(self, structure: Structure) -> None:
        self.n, self.p = structure.fixed.matrix.shape
        self.known_scale = structure.known_se is not None
        row_scale = structure.row_scale
        self.factors = sorted(structure.factors, key=lambda factor: -factor.size)
        self.bases = [_whitener(factor, row_scale) for factor in self.factors]
        self.spans = consecutive([factor.size for factor in self.factors])

        x, triangle = np.linalg.qr(structure.fixed.matrix / row_scale[:, None])
        y = (structure.y - structure.fixed.offset) / row_scale
        self.to_coefficients = np.linalg.inv(triangle)
        self.least_squares = x.T @ y
        residual = y - x @ self.least_squares
        self.unit = 1.0 if self.known_scale else float(np.sqrt(np.mean(residual**2)))
        if not self.known_scale and self.unit <= 1e-14 * np.abs(y).max():
            raise DataError("The fixed effects fit the outcome exactly; no variance is left.")
        self.log_row_scale = float(np.log(row_scale * self.unit).sum())
        self.log_det_x = 2 * float(np.log(np.abs(np.diag(triangle)) / self.unit).sum())

        xy = np.column_stack([x, residual / self.unit])
        z = effects_matrix(map(Factor.in_basis, self.factors, self.bases), 1 / row_scale[:, None])
        self.q = z.shape[1]
        self.dense = self.q <= _DENSE_UP_TO
        self.xy_xy, self.z_xy, self.z_z = xy.T @ xy, z.T @ xy, self.stored(z.T @ z)
        # Each parameter is one entry of one factor's Cholesky factor.
        self.entries = [
            (f, a, b)
            for f, factor in enumerate(self.factors)
            for block in factor.blocks
            for a in range(block.start, block.stop)
            for b in range(block.start, a + 1)
        ]
        self.stages = self._stages()

    def stored(self, matrix: sparse.sparray) -> Any:
        """Return a sparse matrix in the form that suits the model's size."""
        return matrix.toarray() if self.dense else matrix.tocsr()

    def _stages(self) -> list[tuple[slice, list[Array]]]:
        """Return the spans of effects to absorb in turn, with the blocks that each falls into."""
        if self.dense:
            return [(slice(0, self.q), [np.arange(self.q)[None]])] if self.q else []
        first, rest = self.spans[0], slice(self.spans[0].stop, self.q)
        stages = [(first, [np.arange(first.stop).reshape(len(self.factors[0].levels), -1)])]
        if rest.start < rest.stop:
            within = self.repeat([np.ones_like(basis) for basis in self.bases])
            _, labels = connected_components(abs(self.z_z) + within, directed=False)
            labels = np.unique(labels[rest], return_inverse=True)[1]
            sizes = np.bincount(labels)[labels]
            if sizes.max() > MOST_CROSSED_EFFECTS:
                raise DataError(
                    f"The factors crossed with {self.factors[0].name!r} have {sizes.max():,} "
                    f"effects, and fit_ml takes {MOST_CROSSED_EFFECTS:,}. Use fit()."
                )
            order = np.argsort(labels, kind="stable")
            blocks = [order[sizes[order] == size].reshape(-1, size) for size in np.unique(sizes)]
            stages.append((rest, blocks))
        return stages

    def repeat(self, matrices: list[Array]) -> Any:
        """Return the block-diagonal matrix that repeats each factor's matrix for its levels."""
        stacks = [
            np.broadcast_to(matrix, (len(factor.levels), *matrix.shape))
            for factor, matrix in zip(self.factors, matrices, strict=True)
        ]
        if not self.dense:
            return sparse.block_diag([block_diagonal(stack) for stack in stacks], format="csr")
        whole = np.zeros((self.q, self.q))
        for span, stack in zip(self.spans, stacks, strict=True):
            index = np.arange(span.start, span.stop).reshape(len(stack), -1)
            whole[index[:, :, None], index[:, None, :]] = stack
        return whole

    def roots(self, theta: Array) -> list[Array]:
        """Return each factor's Lambda."""
        roots = [np.zeros_like(basis) for basis in self.bases]
        for value, (f, a, b) in zip(theta, self.entries, strict=True):
            roots[f][a, b] = value
        return roots

    def rows(self, f: int, effect: int) -> slice:
        """Return where one effect of one factor lies among all effects."""
        span = self.spans[f]
        return slice(span.start + effect, span.stop, len(self.bases[f]))

    @cached_property
    def level_blocks(self) -> Array:
        """Each level's Z'Z, for a model with one factor."""
        width = len(self.bases[0])
        picker = np.tile(np.eye(width), (self.q // width, 1))
        return (self.z_z @ picker).reshape(-1, width, width)

    @cached_property
    def directions(self) -> list[Any]:
        """The derivative of Psi by each of its free entries."""
        found = []
        for f, a, b in self.entries:
            matrices = [np.zeros_like(basis) for basis in self.bases]
            matrices[f][a, b] = matrices[f][b, a] = 1
            found.append(self.repeat(matrices))
        return found


def _inverse_root(matrix: Any, blocks: list[Array]) -> tuple[Any, float]:
    """Return R with R R' = (I + matrix)^-1, and log|I + matrix|."""
    size = matrix.shape[0]
    if blocks[-1].shape[1] > size / 2:
        whole = matrix.toarray() if sparse.issparse(matrix) else matrix
        root = np.linalg.cholesky(whole + np.eye(size))
        return linalg.lapack.dtrtri(root, lower=True)[0].T, 2 * np.log(np.diag(root)).sum()
    pieces, log_det = [], 0.0
    for index in blocks:
        rows, columns = np.broadcast_arrays(index[:, :, None], index[:, None, :])
        values = matrix[rows.ravel(), columns.ravel()].reshape(rows.shape)
        root = np.linalg.cholesky(values + np.eye(index.shape[1]))
        log_det += 2 * np.log(np.diagonal(root, axis1=1, axis2=2)).sum()
        pieces.append((np.linalg.inv(root).ravel(), columns.ravel(), rows.ravel()))
    values, rows, columns = map(np.concatenate, zip(*pieces, strict=True))
    return sparse.csr_array((values, (rows, columns)), shape=matrix.shape), log_det


@dataclass(frozen=True)
class Solution:
    """Generalised least squares at one value of the variance parameters."""

    products: CrossProducts
    theta: Array
    log_det: float  # of V
    xy_xy: Array  # [X y]' V^-1 [X y]
    z_xy: Array  # Z' V^-1 [X y]
    z_z: Any  # Z' V^-1 Z = z_z - tail tail', which is dense for crossed factors and never formed
    tail: Any

    @classmethod
    def at(cls, products: CrossProducts, theta: Array) -> "Solution":
        """Absorb the random effects, one stage after the other."""
        if len(products.factors) == 1 and not products.dense:
            return cls._by_level(products, theta)
        root = products.repeat(products.roots(theta))
        z_z, z_xy, xy_xy, log_det = products.z_z, products.z_xy, products.xy_xy, 0.0
        tail = np.zeros((products.q, 0))
        for span, blocks in products.stages:
            if tail.shape[1]:
                z_z = z_z - tail @ tail.T
            own = root[span, span]
            loaded = z_z[:, span] @ own
            inverse, part = _inverse_root(own.T @ loaded[span], blocks)
            tail, solved = loaded @ inverse, inverse.T @ (own.T @ z_xy[span])
            z_xy, xy_xy, log_det = z_xy - tail @ solved, xy_xy - solved.T @ solved, log_det + part
        return cls(products, theta, log_det, xy_xy, z_xy, z_z, tail)

    @classmethod
    def _by_level(cls, products: CrossProducts, theta: Array) -> "Solution":
        """Absorb a lone factor as a stack of small matrices, which is several times faster."""
        (root,), z_z = products.roots(theta), products.level_blocks
        z_xy = products.z_xy.reshape(len(z_z), len(root), -1)
        loaded = z_z @ root
        precision = root.T @ loaded + np.eye(len(root))
        log_det = 2 * np.log(np.linalg.cholesky(precision).diagonal(axis1=1, axis2=2)).sum()
        gain = root @ np.linalg.solve(precision, root.T)
        solved = gain @ z_xy
        xy_xy = products.xy_xy - products.z_xy.T @ solved.reshape(products.z_xy.shape)
        z_xy = (z_xy - z_z @ solved).reshape(products.z_xy.shape)
        whole = block_diagonal(z_z - z_z @ gain @ z_z)
        return cls(products, theta, log_det, xy_xy, z_xy, whole, np.zeros((products.q, 0)))

    @cached_property
    def covariance(self) -> Array:
        """(X' V^-1 X)^-1."""
        return np.linalg.inv(self.xy_xy[:-1, :-1])

    @cached_property
    def beta(self) -> Array:
        """The coefficients of the orthonormal X."""
        return self.covariance @ self.xy_xy[:-1, -1]

    @cached_property
    def squares(self) -> float:
        """The residuals' r' V^-1 r."""
        return float(self.xy_xy[-1, -1] - self.xy_xy[-1, :-1] @ self.beta)

    @cached_property
    def scores(self) -> Array:
        """Z' V^-1 r."""
        return self.z_xy[:, -1] - self.z_xy[:, :-1] @ self.beta

    def trace(self, f: int, a: int, b: int) -> float:
        """Return the sum over a factor's levels of entry (a, b) of Z' V^-1 Z."""
        one, other = self.products.rows(f, a), self.products.rows(f, b)
        whole = self.z_z.diagonal(b - a)[one if a <= b else other].sum()
        return float(whole - (self.tail[one] * self.tail[other]).sum())

    def variance(self, reml: bool) -> float:
        """Return the best sigma^2 for these parameters."""
        products = self.products
        return 1.0 if products.known_scale else self.squares / (products.n - reml * products.p)

    def deviance(self, reml: bool) -> float:
        """Return -2 log-likelihood of the rescaled data, at the best sigma."""
        variance, count = self.variance(reml), self.products.n - reml * self.products.p
        value = self.log_det + count * np.log(2 * np.pi * variance) + self.squares / variance
        return float(value + reml * np.linalg.slogdet(self.xy_xy[:-1, :-1])[1])

    def gradient(self, reml: bool, variance: float) -> Array:
        """Return the deviance's derivative by theta, at a given sigma^2."""
        products, z_x = self.products, self.z_xy[:, :-1]
        by_psi = [np.zeros_like(basis) for basis in products.bases]
        for f, a, b in products.entries:
            one, other = products.rows(f, a), products.rows(f, b)
            value = self.trace(f, a, b) - self.scores[one] @ self.scores[other] / variance
            if reml:
                value -= np.vdot(z_x[one] @ self.covariance, z_x[other])
            by_psi[f][a, b] = by_psi[f][b, a] = value
        roots = products.roots(self.theta)
        return np.array([2 * by_psi[f][a] @ roots[f][:, b] for f, a, b in products.entries])


def minimise(products: CrossProducts, reml: bool) -> Solution:
    """Find the variance parameters of least deviance.

    The signs of theta are left free. A variance of zero is then an ordinary minimum, not a bound
    at which the search can stick.
    """
    from scipy.optimize import minimize

    def objective(theta: Array) -> tuple[float, Array]:
        try:
            solution = Solution.at(products, theta)
            if solution.variance(reml) > 0:
                return solution.deviance(reml), solution.gradient(reml, solution.variance(reml))
        except np.linalg.LinAlgError:
            pass
        return np.inf, np.zeros_like(theta)  # a step so long that rounding broke it

    if not products.entries:
        return Solution.at(products, np.zeros(0))
    diagonal = np.array([a == b for _, a, b in products.entries], dtype=float)
    levels = np.array([len(products.factors[f].levels) for f, _, _ in products.entries])
    # With few groups the likelihood can have a second peak near zero.
    starts = (0.8, 0.1) if products.dense else (0.8,)
    options = {"gtol": 1e-6 * np.sqrt(products.n), "hess_inv0": np.diag(0.25 / levels)}
    runs = [
        minimize(objective, start * diagonal, jac=True, method="BFGS", options=options)
        for start in starts
    ]
    best = min(runs, key=lambda run: run.fun)
    theta, slope = best.x, best.jac

    # The deviance is too flat near its minimum to guide the last digits; its gradient is not.
    steps = np.diag(1e-5 * (1 + np.abs(theta)))
    hessian = np.array([(objective(theta + step)[1] - slope) / step.sum() for step in steps])
    newton = np.linalg.pinv((hessian + hessian.T) / 2, rcond=1e-10, hermitian=True)
    for _ in range(4):
        value, next_slope = objective(moved := theta - newton @ slope)
        if value > best.fun + 1e-7 or np.abs(next_slope).max() >= np.abs(slope).max():
            break
        theta, slope = moved, next_slope

    solution = Solution.at(products, np.where(np.abs(theta) < 1e-4, 0, theta))
    if solution.deviance(reml) > best.fun + 1e-7:
        solution = Solution.at(products, theta)
    if not products.known_scale and solution.variance(reml) < 1e-11:
        raise DataError("The random effects fit the outcome exactly; no residual variance is left.")
    return solution
