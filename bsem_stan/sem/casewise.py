"""Each case's log-likelihood under many draws, which cross-validation needs."""

import numpy as np

from bsem_stan._types import Array
from bsem_stan.sem.likelihood import LOG_2PI, chunks, complete, invert
from bsem_stan.sem.matrices import Implied, times, transposed
from bsem_stan.sem.patterns import Patterns, find_patterns

_CASES_PER_WEIGHT = 20  # rarer patterns of gaps are not worth the memory of a `_Form`


class Casewise:
    """One group's log-likelihood for any cases, with the work for each draw done once."""

    def __init__(self, group: Patterns, implied: Implied) -> None:
        width = group.design.shape[1] + group.observed.sum(axis=1)
        common = group.counts >= _CASES_PER_WEIGHT * width * (width + 1) / 2
        common |= group.observed.all(axis=1)
        self.forms = {s.tobytes(): _Form(group, implied, s) for s in group.observed[common]}
        self.draws = len(implied.intercept)
        self.implied = None if common.all() else implied

    def __call__(self, y: Array, x: Array) -> Array:
        """Return the log-likelihood by case and draw; NaN in `y` is missing."""
        result, rare = np.empty((len(y), self.draws)), np.ones(len(y), dtype=bool)
        observed, pattern = find_patterns(np.isnan(y))
        for index, seen in enumerate(observed):
            if form := self.forms.get(seen.tobytes()):
                rows = pattern == index
                result[rows], rare[rows] = form(y[rows][:, seen], x[rows]), False
        if rare.any():
            assert self.implied is not None
            data = Patterns.of_cases(y[rare], x[rare])
            filled = (complete(*piece) for piece in chunks(data, self.implied))
            deviances = np.vstack([f.constants[:, data.pattern] + f.squares() for f in filled])
            result[rare] = -0.5 * deviances.T
        return result


class _Form:
    """The log-likelihood of the items `seen`, as a quadratic form in a case's [1, x, y].

    One matrix product, of the cases' pairwise products with the draws' weights, then gives it for
    all cases and draws.
    """

    def __init__(self, group: Patterns, implied: Implied, seen: Array) -> None:
        # Without centring, large means would cancel.
        self.x_centre, self.y_centre = group.x_mean, group.y_mean[seen]
        self.pairs = np.triu_indices(group.design.shape[1] + seen.sum())
        self.weights = np.vstack([self._weights(part, seen) for _, part in chunks(group, implied)])

    def _weights(self, implied: Implied, seen: Array) -> Array:
        precision, log_det = invert(implied.covariance[:, seen][:, :, seen])
        slope = implied.slope[:, seen]
        offset = implied.intercept[:, seen] + times(slope, self.x_centre) - self.y_centre
        identity = np.broadcast_to(np.eye(seen.sum()), precision.shape)
        residual = np.concatenate([-offset[..., None], -slope, identity], axis=-1)
        form = transposed(residual) @ precision @ residual
        form[:, 0, 0] += log_det + LOG_2PI * seen.sum()
        first, second = self.pairs
        return form[:, first, second] * np.where(first == second, -0.5, -1.0)

    def __call__(self, y: Array, x: Array) -> Array:
        values = np.column_stack([np.ones(len(y)), x - self.x_centre, y - self.y_centre])
        return (values[:, self.pairs[0]] * values[:, self.pairs[1]]) @ self.weights.T
