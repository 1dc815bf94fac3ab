"""Each case's probability and factors, given the parameters, by expectation propagation.

The latent responses are `root @ z` plus independent noise, with z standard normal. Each item's
term in z is replaced by the normal one that gives the posterior the same two moments. Unlike
quadrature it costs little more for five factors, or correlated residuals, than for one factor.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from bsem_stan._types import Array
from bsem_stan.sem.matrices import Matrices, times
from bsem_stan.sem.ordered.truncated import Truncated

_MOST_SWEEPS = 60
_GIBBS_SWEEPS = 5

Sites = tuple[Array, Array]
"""The precision, and the precision times the mean, of each cell's normal term."""


@dataclass(frozen=True)
class Box:
    """Cases whose centred latent responses are known to lie between bounds, (cases, items)."""

    root: Array
    noise: Array
    lower: Array
    upper: Array

    @classmethod
    def of(cls, matrices: Matrices, lower: Array, upper: Array) -> Self:
        """Return the box, with as few dimensions in z as the residuals allow."""
        theta, covariance = matrices.theta, matrices.implied.covariance
        noise = np.diag(theta)
        if np.count_nonzero(theta) == len(theta) and noise.all():
            return cls(
                matrices.lambda_ @ matrix_root(matrices.latent.covariance), noise, lower, upper
            )
        own = np.diag(np.linalg.inv(covariance)) ** -0.5
        noise = 0.95 * own**2 * np.linalg.eigvalsh(covariance / np.outer(own, own))[0]
        return cls(matrix_root(covariance - np.diag(noise)), noise, lower, upper)

    def propagate(self, start: Sites | None = None, tolerance: float = 1e-3) -> "Approximation":
        """Return the approximation. The error of a log probability is about `tolerance` squared."""
        precision, shift = start or np.zeros((2, *self.lower.shape))
        exact = self.lower == self.upper
        precision = np.where(exact, 1 / self.noise, precision)
        shift = np.where(exact, self.lower / self.noise, shift)
        for sweep in range(_MOST_SWEEPS):
            current = Approximation(self, precision, shift)
            if current.mismatch < tolerance:
                break
            # All sites move at once, which can overshoot when the items are much alike.
            rate = 1.0 if sweep < 3 else 0.6
            better = current.improved
            precision = precision + rate * (better[0] - precision)
            shift = shift + rate * (better[1] - shift)
        return current


def matrix_root(covariance: Array) -> Array:
    """Return R with R R' equal to a covariance matrix, which may be singular."""
    values, vectors = np.linalg.eigh(covariance)
    return vectors * np.sqrt(values.clip(0))


class Approximation:
    """The normal posterior of z under given sites.

    Attributes:
        pull: The slope of each case's log probability in its responses' means.
        improved: The sites that match the moments.
        mismatch: How far the means are from matching, in SDs, over all cells.
    """

    def __init__(self, box: Box, precision: Array, shift: Array) -> None:
        self.box, self.precision, self.shift = box, precision, shift
        root, (cases, items), size = box.root, precision.shape, box.root.shape[1]
        outer = (root[:, :, None] * root[:, None, :]).reshape(items, size * size)
        joint = (precision @ outer).reshape(cases, size, size) + np.eye(size)
        self.covariance, self._log_determinant = _inverted(joint)
        self.mean = np.einsum("nij,nj->ni", self.covariance, shift @ root)
        mean, variance = self.mean @ root.T, self.covariance.reshape(cases, size * size) @ outer.T
        # An item's cavity is what all other items say of its common part.
        self._share = 1 - precision * variance
        self._centre, self._spread = (mean - variance * shift) / self._share, variance / self._share
        total = self._spread + box.noise
        self._sd = np.sqrt(total)
        self._tilted = Truncated(
            (box.lower - self._centre) / self._sd, (box.upper - self._centre) / self._sd
        )
        first, second = self._tilted.moments()
        self.pull, curvature = first / self._sd, (1 - second) / total
        gain = 1 / (1 - curvature * self._spread)
        self.improved = curvature * gain, (self.pull + curvature * self._centre) * gain
        gaps = np.square(self._centre + self._spread * self.pull - mean) / (variance + 1e-12)
        self.mismatch = float(np.sqrt(gaps.sum() / cases))

    @cached_property
    def log_probability(self) -> Array:
        """Each case's log probability, or density where a value is known exactly."""
        shift, centre, tilted = self.shift, self._centre, self._tilted
        squares = shift * (shift * self._spread + 2 * centre) - self.precision * centre**2
        masses = tilted.mass / np.where(tilted.point, self._sd, 1) / np.sqrt(self._share)
        cells = np.log(masses) - self._share * squares / 2
        fitted = (self.mean * (shift @ self.box.root)).sum(axis=1)
        return cells.sum(axis=1) + (fitted - self._log_determinant) / 2

    def correction(self) -> Array:
        """Return the leading error of `log_probability`, from each pair of items' cumulants."""
        root, scale = self.box.root, 1 / (self._sd * self._share)
        third, fourth = self._tilted.cumulants()
        total = np.zeros(len(scale))
        for j in range(1, len(root)):
            link = (self.covariance @ root[j]) @ root[:j].T * scale[:, :j] * scale[:, [j]]
            terms = third[:, :j] * third[:, [j]] / 6 + fourth[:, :j] * fourth[:, [j]] * link / 24
            total += (terms * link**3).sum(axis=1)
        return total

    def responses(
        self, cases: Array, rng: np.random.Generator, sweeps: int = _GIBBS_SWEEPS
    ) -> Array:
        """Draw some cases' centred latent responses: from the approximation, then by Gibbs."""
        box, z = self.box, self.mean[cases]
        lower, upper = box.lower[cases], box.upper[cases]
        sd, weighted = np.sqrt(box.noise), box.root / box.noise[:, None]
        covariance = np.linalg.inv(np.eye(box.root.shape[1]) + box.root.T @ weighted)
        z += times(np.linalg.cholesky(self.covariance[cases]), rng.normal(size=z.shape))
        for _ in range(sweeps):
            common = z @ box.root.T
            errors = Truncated((lower - common) / sd, (upper - common) / sd).draw(rng)
            responses = common + sd * errors
            z = responses @ weighted @ covariance
            z += rng.normal(size=z.shape) @ np.linalg.cholesky(covariance).T
        return responses


def _inverted(matrices: Array) -> tuple[Array, Array]:
    """Return the inverses and log determinants of many small positive definite matrices.

    Sweeping all of them at once is several times faster than a LAPACK call for each.
    """
    if matrices.shape[1] > 6:
        return np.linalg.inv(matrices), np.linalg.slogdet(matrices)[1]
    work, log_determinant = matrices.transpose(1, 2, 0).copy(), np.zeros(len(matrices))
    for k in range(len(work)):
        pivot, row = work[k, k].copy(), work[k] / work[k, k]
        log_determinant += np.log(pivot)
        work -= work[:, k, None] * row
        work[k] = work[:, k] = row
        work[k, k] = -1 / pivot
    return -work.transpose(2, 0, 1).copy(), log_determinant
