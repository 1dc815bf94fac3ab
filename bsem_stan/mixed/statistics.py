"""The sufficient statistics of a Gaussian outcome, for a chain of nested factors."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from bsem_stan._types import Array
from bsem_stan.data.design import square_root
from bsem_stan.mixed.structure import Factor, effects_matrix, sum_products_by


@dataclass(frozen=True)
class Statistics:
    """Cross-products of Y (a response, then predictors), Z and W.

    Z has the D effects of the chain's factors, within each of the J levels of the innermost one.
    W has a column for each effect of each level of the other factors.
    """

    chain: tuple[Factor, ...]
    others: tuple[Factor, ...]
    y_root: Array  # triangular, with Y'Y = y_root' y_root
    z_z: Array  # (J, D, D)
    z_y: Array  # (J * D, columns of Y)
    z_w: sparse.csr_array
    w_y: Array
    w_w: sparse.csr_array

    @classmethod
    def of(
        cls, chain: tuple[Factor, ...], others: tuple[Factor, ...], y: Array, weights: Array
    ) -> "Statistics":
        """Sum over the rows, each weighted by the inverse of its residual variance."""
        root = np.sqrt(weights)[:, None]
        y = y * root
        w = effects_matrix(others, root)
        z, z_z = sparse.csr_array((len(y), 0)), np.zeros((0, 0, 0))
        if chain:
            inner, columns = chain[0], np.hstack([factor.matrix for factor in chain]) * root
            z = inner.spread(columns)
            z_z = sum_products_by(inner.codes, columns, columns, len(inner.levels))
        y_root = square_root(y)
        return cls(
            chain, others, y_root, z_z, z.T @ y, (z.T @ w).tocsr(), w.T @ y, (w.T @ w).tocsr()
        )
