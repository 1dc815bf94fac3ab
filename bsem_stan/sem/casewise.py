"""Each case's log-likelihood under many draws, which cross-validation needs."""

import numpy as np

from bsem_stan._types import Array
from bsem_stan.sem.likelihood import LOG_2PI, chunks, complete, invert
from bsem_stan.sem.matrices import Implied, times, transposed
from bsem_stan.sem.patterns import Patterns


class Casewise:
    """One group's log-likelihood for any cases, with the work for each draw done once.

    That of a complete case is a quadratic form in its [1, x, y]. So one matrix product, of the
    cases' pairwise products with the draws' weights, gives it for all cases and draws.
    """

    def __init__(self, group: Patterns, implied: Implied) -> None:
        self.centre = np.append(group.x_mean, group.y_mean)  # or large means would cancel
        self.pairs = np.triu_indices(1 + len(self.centre))
        self.weights = np.vstack([self._weights(group, part) for _, part in chunks(group, implied)])
        self.implied = None if group.complete else implied

    def _weights(self, group: Patterns, implied: Implied) -> Array:
        precision, log_det = invert(implied.covariance)
        offset = implied.intercept + times(implied.slope, group.x_mean) - group.y_mean
        identity = np.broadcast_to(np.eye(offset.shape[-1]), precision.shape)
        residual = np.concatenate([-offset[..., None], -implied.slope, identity], axis=-1)
        form = transposed(residual) @ precision @ residual
        form[:, 0, 0] += log_det + LOG_2PI * offset.shape[-1]
        first, second = self.pairs
        return form[:, first, second] * np.where(first == second, -0.5, -1.0)

    def __call__(self, y: Array, x: Array) -> Array:
        """Return the log-likelihood by case and draw; NaN in `y` is missing."""
        values = np.column_stack([np.ones(len(y)), np.hstack([x, y]) - self.centre])
        gapped = np.isnan(y).any(axis=1)
        result = np.empty((len(y), len(self.weights)))
        whole = values[~gapped]
        result[~gapped] = (whole[:, self.pairs[0]] * whole[:, self.pairs[1]]) @ self.weights.T
        if gapped.any():
            assert self.implied is not None
            data = Patterns.of_cases(y[gapped], x[gapped])
            filled = (complete(*piece) for piece in chunks(data, self.implied))
            deviances = np.vstack([f.constants[:, data.pattern] + f.squares() for f in filled])
            result[gapped] = -0.5 * deviances.T
        return result
