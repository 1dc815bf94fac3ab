"""The normal likelihood of the items given the covariates, with or without missing values.

Everything works from one precision matrix P. A case's missing block m gives
log|Sigma_oo| = log|Sigma| + log|P_mm|, and filling its residuals with their conditional means
makes r' P r the quadratic form of the observed items.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from bsem_stan._types import Array
from bsem_stan.sem.matrices import Implied, diagonal, transposed
from bsem_stan.sem.patterns import Patterns

if TYPE_CHECKING:
    from bsem_stan.sem.sample import Sample

LOG_2PI = math.log(2 * math.pi)
WORKING_SIZE = 500_000  # numbers in a working array, few enough to stay in the cache
_MOST_EM_STEPS = 2000


def invert(covariance: Array) -> tuple[Array, Array]:
    """Return the inverses and log determinants; raise `LinAlgError` unless positive definite."""
    if covariance.shape[-1] == 1 and (covariance > 0).all():
        return 1 / covariance, np.log(covariance[..., 0, 0])
    log_det = 2 * np.log(diagonal(np.linalg.cholesky(covariance))).sum(axis=-1)
    # Pivoting depends on the units, so invert the correlations.
    sd = np.sqrt(diagonal(covariance))
    scale = sd[..., :, None] * sd[..., None, :]
    return np.linalg.inv(covariance / scale) / scale, log_det


@dataclass(frozen=True)
class Completed:
    """Residuals with each missing value replaced by its conditional mean.

    Attributes:
        residuals: (..., M, items).
        precision: (..., items, items).
        constants: (..., K) each pattern's log|2 pi Sigma_oo|.
        spreads: For each of the data's `gaps`, its patterns' conditional covariances.
    """

    data: Patterns
    residuals: Array
    precision: Array
    constants: Array
    spreads: tuple[Array, ...]

    def squares(self) -> Array:
        """Return each row's squared Mahalanobis distance."""
        return np.einsum("...i,...i->...", self.residuals @ self.precision, self.residuals)

    def log_likelihood(self) -> Array:
        """Return the log-likelihood of all the cases."""
        return -0.5 * (self.constants @ self.data.counts + self.squares().sum(axis=-1))

    def unseen(self) -> Array:
        """Return the sum over cases of the conditional covariance of their missing values."""
        *batch, _, p = self.residuals.shape
        size = math.prod(batch)
        total = np.zeros(size * p * p)
        for gaps, spread in zip(self.data.gaps, self.spreads, strict=True):
            cells = gaps.missing[:, :, None] * p + gaps.missing[:, None, :]
            cells = np.arange(size)[:, None] * p * p + cells.ravel()
            weights = spread * self.data.counts[gaps.patterns, None, None]
            weights = np.broadcast_to(weights, (*batch, *weights.shape[-3:]))
            total += np.bincount(cells.ravel(), weights.ravel(), minlength=len(total))
        return total.reshape(*batch, p, p)

    def scores(self) -> tuple[Array, Array]:
        """Return the log-likelihood's derivatives by the coefficients and by the covariance."""
        weighted = transposed(self.residuals @ self.precision)
        by_covariance = weighted @ transposed(weighted) - self.data.n * self.precision
        if not self.data.complete:
            by_covariance += self.precision @ self.unseen() @ self.precision
        return weighted @ self.data.design, by_covariance / 2


def complete(data: Patterns, implied: Implied) -> Completed:
    """Return the residuals of the data under a model, completed where values are missing."""
    precision, log_det = invert(implied.covariance)
    residuals = data.responses - data.design @ transposed(implied.coefficients)
    constants = log_det[..., None] + LOG_2PI * data.observed.sum(axis=1)
    spreads = []
    if not data.complete:
        residuals *= data.present
        pull = residuals @ precision
        for gaps in data.gaps:
            block = precision[..., gaps.missing[:, :, None], gaps.missing[:, None, :]]
            spread, block_log_det = invert(block)
            constants[..., gaps.patterns] += block_log_det
            cells = (..., gaps.rows[:, None], gaps.missing[gaps.owner])
            owned = spread[..., gaps.owner, :, :]
            residuals[cells] = -np.einsum("...ij,...j->...i", owned, pull[cells])
            spreads.append(spread)
    return Completed(data, residuals, precision, constants, tuple(spreads))


def chunks(data: Patterns, implied: Implied) -> Iterator[tuple[Patterns, Implied]]:
    """Yield the data and the model in pieces along the first leading axis, to bound memory."""
    batch = implied.intercept.shape[:-1]
    if not batch:
        yield data, implied
        return
    step = max(1, WORKING_SIZE // (data.present.size * math.prod(batch[1:])))
    for start in range(0, batch[0], step):
        draws = slice(start, start + step)
        paired = data.responses.ndim > 2
        yield replace(data, responses=data.responses[draws]) if paired else data, implied[draws]


def _joined(pieces: list[Array]) -> Array:
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def group_log_likelihood(data: Patterns, implied: Implied) -> Array:
    """Return one group's log-likelihood for each draw, or for each replicate at its draw."""
    return _joined([complete(*piece).log_likelihood() for piece in chunks(data, implied)])


def log_likelihood(sample: "Sample", implied: Sequence[Implied]) -> Array:
    """Return the log-likelihood of all groups for each draw."""
    pairs = zip(sample.groups, implied, strict=True)
    return np.sum([group_log_likelihood(data, model) for data, model in pairs], axis=0)


@dataclass(frozen=True)
class Unrestricted:
    """A reference model at its maximum. `converged` is False if EM found no maximum."""

    implied: Implied
    log_likelihood: Array
    converged: bool = True

    @property
    def levels(self) -> tuple[Implied]:
        """The moments by level, as a two-level model has them."""
        return (self.implied,)


def independence(data: Patterns) -> Unrestricted:
    """Fit the model in which the items are unrelated to each other and to the covariates."""
    mean, variance = data.y_mean, data.y_variance
    slope = np.zeros((*mean.shape, data.design.shape[1] - 1))
    implied = Implied(mean, slope, variance[..., None] * np.eye(mean.shape[-1]))
    return Unrestricted(implied, -0.5 * (LOG_2PI + np.log(variance) + 1) @ np.diag(data.coverage))


def saturated(
    data: Patterns, start: Implied | None = None, tolerance: float = 1e-8
) -> Unrestricted:
    """Fit free means, slopes and covariances; by EM, from `start`, if values are missing.

    Replicates in `data` are fitted together. EM stops when no log-likelihood gains more than
    `tolerance` in a step.
    """
    basis, triangle = np.linalg.qr(data.design)
    solver = np.linalg.solve(triangle, basis.T)

    def regress(responses: Array, unseen: Array | float) -> tuple[Array, Array]:
        coefficients = solver @ responses
        residuals = responses - data.design @ coefficients
        return transposed(coefficients), (transposed(residuals) @ residuals + unseen) / data.n

    if data.complete:
        coefficients, covariance = regress(data.responses, 0.0)
        p = covariance.shape[-1]
        value = -0.5 * data.n * (np.linalg.slogdet(covariance)[1] + p * (LOG_2PI + 1))
        return Unrestricted(Implied(coefficients[..., 0], coefficients[..., 1:], covariance), value)
    implied = start or independence(data).implied
    best = Unrestricted(implied, np.array(-np.inf), converged=False)
    for _ in range(_MOST_EM_STEPS):
        try:
            filled = complete(data, implied)
        except np.linalg.LinAlgError:  # too few cases: the likelihood rises without bound
            break
        value = filled.log_likelihood()
        gain = value - best.log_likelihood
        if (gain <= tolerance + 1e-14 * np.abs(value)).all():
            return Unrestricted(implied, value, converged=bool((gain > -1e-4).all()))
        best = Unrestricted(implied, value, converged=False)
        change, covariance = regress(filled.residuals, filled.unseen())
        implied = Implied(
            implied.intercept + change[..., 0], implied.slope + change[..., 1:], covariance
        )
    return best


def wishart_root(noise: Array, df: float, rng: np.random.Generator) -> Array:
    """Turn square standard normal noise into rows with the cross-products of `df` such rows."""
    root, steps = np.triu(noise), np.arange(noise.shape[-1])
    root[..., steps, steps] = np.sqrt(rng.chisquare(df - steps, noise.shape[:-1]))
    return root


def replicate(data: Patterns, implied: Implied, rng: np.random.Generator) -> Patterns:
    """Draw compressed data like these from each draw of a model: same patterns and covariates.

    The cost does not depend on n: a compressed pattern's scatter comes from Bartlett's
    decomposition of the Wishart distribution.
    """
    batch = implied.intercept.shape[:-1]
    p, width = data.observed.shape[1], data.design.shape[1]
    noise = rng.standard_normal((*batch, len(data.pattern), p))
    sizes = np.bincount(data.pattern, minlength=len(data.counts))
    large = data.counts > sizes
    for count, end in zip(data.counts[large], sizes.cumsum()[large], strict=True):
        last = noise[..., end - p : end, :]
        last[...] = wishart_root(last, count - width, rng)
    responses = noise @ transposed(np.linalg.cholesky(implied.covariance))
    responses += data.design @ transposed(implied.coefficients)
    return replace(data, responses=responses * data.present)


def replicated_discrepancy(data: Patterns, implied: Implied, rng: np.random.Generator) -> Array:
    """Return, for each draw, the likelihood-ratio statistic of a replicate drawn from it."""
    pieces = []
    for _, model in chunks(data, implied):
        copy = replicate(data, model, rng)
        best = saturated(copy, start=model, tolerance=1e-2).log_likelihood
        pieces.append(2 * (best - complete(copy, model).log_likelihood()))
    return _joined(pieces)
