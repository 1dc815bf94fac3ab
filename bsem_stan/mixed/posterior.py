"""Group effects and marginal densities, for many posterior draws at once.

This is the Stan program's algebra again, with the draws as a further axis. The small axes come
first, so that each step is one operation on arrays of draws by levels.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

import numpy as np

from bsem_stan._types import Array
from bsem_stan.data.design import square_root
from bsem_stan.inference.draws import Draws
from bsem_stan.mixed.plan import parents_along
from bsem_stan.mixed.statistics import Statistics
from bsem_stan.mixed.structure import Factor, Structure, consecutive, sum_by

_BATCH = 200_000  # numbers in one working array: few enough to stay in the processor's cache


@dataclass(frozen=True)
class Sample:
    """Draws of a mixed model's parameters as arrays, the draw being the first axis."""

    beta: Array
    dispersion: Array  # 1 if the model has none
    roots: dict[Factor, Array]  # of the covariance matrix of each factor's effects
    effects: dict[Factor, Array] = field(default_factory=dict)  # by draw, level and effect

    @classmethod
    def of(cls, draws: Draws, structure: Structure) -> "Sample":
        """Arrange named draws."""
        roots = {}
        for factor in structure.factors:
            correlation = np.tile(np.eye(len(factor.effects)), (len(draws), 1, 1))
            for (a, b), name in factor.correlation_names.items():
                correlation[:, a, b] = correlation[:, b, a] = draws[name]
            # Unlike Cholesky's, this root survives a correlation that rounds to 1.
            values, axes = np.linalg.eigh(correlation)
            root = axes * np.sqrt(np.maximum(values, 0))[:, None]
            roots[factor] = draws.matrix(factor.sd_names)[:, :, None] * root
        return cls(
            draws.matrix(structure.fixed.names),
            draws[structure.dispersion] if structure.dispersion else np.ones(len(draws)),
            roots,
            {f: draws[f.latent_name] for f in structure.factors if f.latent_name in draws},
        )

    def __len__(self) -> int:
        return len(self.dispersion)

    def batches(self, width: int) -> Iterator["Sample"]:
        """Yield the draws in batches that can each hold `width` numbers a draw."""
        size = max(1, _BATCH // max(width, 1))
        for start in range(0, len(self), size):
            at = slice(start, start + size)
            roots = {factor: root[at] for factor, root in self.roots.items()}
            effects = {factor: values[at] for factor, values in self.effects.items()}
            yield Sample(self.beta[at], self.dispersion[at], roots, effects)

    @cached_property
    def average(self) -> "Sample":
        """A single draw in the middle of these."""
        roots = {
            factor: square_root(np.vstack(list(root.mT))).T[None] / np.sqrt(len(self))
            for factor, root in self.roots.items()
        }
        effects = {f: values.mean(axis=0, keepdims=True) for f, values in self.effects.items()}
        dispersion = np.median(self.dispersion, keepdims=True)
        return Sample(self.beta.mean(axis=0, keepdims=True), dispersion, roots, effects)

    def without(self, factors: tuple[Factor, ...]) -> "Sample":
        """Return the sample with the effects of `factors` unknown."""
        return replace(self, effects={f: u for f, u in self.effects.items() if f not in factors})

    def new_effects(self, factor: Factor, levels: int, rng: np.random.Generator) -> Array:
        """Draw the effects of new levels."""
        noise = rng.standard_normal((len(self), levels, len(factor.effects)))
        return noise @ self.roots[factor].mT

    def predictor(self, structure: Structure, rows: Array | slice) -> Array:
        """Return the linear predictor by draw and row, with the effects that are known."""
        eta = structure.fixed.offset[rows] + self.beta @ structure.fixed.matrix[rows].T
        for factor, effects in self.effects.items():
            eta += contribution(effects, factor.codes[rows], factor.matrix[rows])
        return eta

    def relative_root(self, factors: list[Factor], scale: Array) -> Array:
        """Return the block-diagonal Lambda of `factors`, over a scale for each draw."""
        spans = consecutive([len(factor.effects) for factor in factors])
        root = np.zeros((len(self), spans[-1].stop, spans[-1].stop))
        for factor, span in zip(factors, spans, strict=True):
            root[:, span, span] = self.roots[factor]
        return root / scale[:, None, None]


def contribution(effects: Array, codes: Array, matrix: Array) -> Array:
    """Return what one factor's effects add to each row, by draw and row."""
    values = effects.take(codes, axis=1)
    return reduce(np.add, (values[..., k] * column for k, column in enumerate(matrix.T)))


@dataclass(frozen=True)
class Absorbed:
    """The Cholesky factor of each level's precision, innermost factor first.

    `triangles[f][a, b]` is an array of draws by levels. Its columns are the effects of factor f
    and of those around it, then the solved scores.
    """

    triangles: list[Array]
    parents: list[Array]  # the next factor's level of each level

    @classmethod
    def of(
        cls, root: Array, z_z: Array, scores: Array, sizes: list[int], parents: list[Array]
    ) -> "Absorbed":
        """Absorb nested factors with `sizes` effects; `scores` is (D, columns, draws, levels)."""
        count, depth, _ = root.shape
        pairs = np.einsum("sia,sjb->absij", root, root).reshape(depth, depth, count, -1)
        cross = np.empty((depth, depth + scores.shape[1], count, len(z_z)))
        np.matmul(pairs, z_z.reshape(len(z_z), -1).T, out=cross[:, :depth])
        np.matmul(root.mT, np.moveaxis(scores, 0, 2), out=np.moveaxis(cross[:, depth:], 0, 2))
        triangles = []
        for size, parent in zip(sizes, [*parents, None], strict=True):
            for a in range(size):
                cross[a, a] = np.sqrt(1 + np.abs(cross[a, a]))  # rounding can make it negative
                cross[a, a + 1 :] /= cross[a, a]
                for b in range(a + 1, len(cross)):
                    cross[b, b:] -= cross[a, b] * cross[a, b:]
            triangles.append(cross[:size])
            if parent is not None:
                cross = sum_by(parent, cross[size:, size:].T, parent.max() + 1).T
        return cls(triangles, parents)

    def log_gain(self) -> Array:
        """Return what integrating the effects adds to each outermost level's log density."""
        total: Array = np.zeros(())
        for triangle, parent in zip(self.triangles, [*self.parents, None], strict=True):
            total = total + (triangle[:, -1] ** 2).sum(axis=0) / 2 - log_pivots(triangle)
            if parent is not None:
                total = sum_by(parent, total.T, parent.max() + 1).T
        return total

    def spherical(self, noise: list[Array]) -> list[Array]:
        """Return the effects before Lambda, as (K, draws, levels), `noise` SDs from their mean."""
        found: list[Array] = []
        known: list[Array] = []
        for f in reversed(range(len(self.triangles))):
            triangle = self.triangles[f]
            known = [values[:, self.parents[f]] for values in known]
            for a in reversed(range(len(triangle))):
                rest = sum(triangle[a, b] * values for b, values in enumerate(known, a + 1))
                known.insert(0, (triangle[a, -1] + noise[f][a] - rest) / triangle[a, a])
            found.insert(0, np.array(known[: len(triangle)]))
        return found


def log_pivots(triangle: Array) -> Array:
    """Return the log determinant of each draw's and level's Cholesky factor."""
    return reduce(np.add, (np.log(triangle[a, a]) for a in range(len(triangle))))


class Conditional:
    """The Gaussian distribution of the unknown effects, given the data and a draw."""

    def __init__(self, structure: Structure, chain: tuple[Factor, ...]) -> None:
        x, y = structure.fixed.matrix, structure.y - structure.fixed.offset
        # Residuals of any rough fit will do; they keep a large mean out of the sums.
        self.rough = np.linalg.lstsq(x, y)[0]
        self.structure, self.chain, self.parents = structure, chain, parents_along(chain)
        self.others = tuple(factor for factor in structure.factors if factor not in chain)
        columns = np.column_stack([y - x @ self.rough, x])
        self.sums = Statistics.of(chain, self.others, columns, structure.row_scale**-2.0)

    def complete(self, sample: Sample, rng: np.random.Generator) -> Sample:
        """Return the sample with the effects of every factor, drawn exactly where missing."""
        batches = [self._complete(batch, rng) for batch in self._batches(sample)]
        drawn = (factor for factor in self.structure.factors if factor not in sample.effects)
        effects = {f: np.concatenate([batch[f] for batch in batches]) for f in drawn}
        return replace(sample, effects=sample.effects | effects)

    def log_likelihood(self, sample: Sample) -> Array:
        """Return each draw's log density of the data, the unknown effects integrated out."""
        return np.concatenate([self._log_likelihood(batch) for batch in self._batches(sample)])

    def within(self, levels: Array) -> "Conditional":
        """Return this for some levels of a lone nested factor, which is enough for `absorb`."""
        sums, part = self.sums, copy.copy(self)
        rows = np.arange(len(sums.z_y)).reshape(len(sums.z_z), -1)[levels].ravel()
        part.sums = replace(sums, z_z=sums.z_z[levels], z_y=sums.z_y[rows], z_w=sums.z_w[rows])
        return part

    def absorb(self, sample: Sample) -> Absorbed:
        """Absorb the chain. The residual is the last of the scores."""
        sums, sigma = self.sums, sample.dispersion
        levels, depth, _ = sums.z_z.shape
        to_residual, known = self._residual(sample)
        scores = (to_residual / sigma).T @ sums.z_y.reshape(levels, depth, -1).transpose(1, 2, 0)
        scores = scores[:, None]
        if self._unknown(sample):
            border = sums.z_w.toarray().reshape(levels, depth, -1, 1).transpose(1, 2, 3, 0)
            scores = np.hstack([border.repeat(len(sigma), axis=2), scores])
        elif self.others:
            scores[:, 0] -= (
                (sums.z_w @ (known / sigma)).reshape(levels, depth, -1).transpose(1, 2, 0)
            )
        root = sample.relative_root(list(self.chain), sigma)
        sizes = [len(factor.effects) for factor in self.chain]
        return Absorbed.of(root, sums.z_z, scores, sizes, self.parents)

    def _unknown(self, sample: Sample) -> bool:
        """Return whether the other factors are integrated out; they are all known or none is."""
        return any(factor not in sample.effects for factor in self.others)

    def _batches(self, sample: Sample) -> Iterator[Sample]:
        size = len(self.sums.w_y)
        border = size * self._unknown(sample)
        return sample.batches(self.sums.z_z.size + len(self.sums.z_y) * border + border**2 + size)

    def _residual(self, sample: Sample) -> tuple[Array, Array]:
        """Return the weights of Y and of W in the residual, a column a draw."""
        to_residual = np.column_stack([np.ones(len(sample)), self.rough - sample.beta]).T
        if self._unknown(sample) or not self.others:
            return to_residual, np.zeros((len(self.sums.w_y), len(sample)))
        known = [sample.effects[factor].reshape(len(sample), -1) for factor in self.others]
        return to_residual, np.hstack(known).T

    def _crossed(self, sample: Sample, absorbed: Absorbed) -> tuple[Array, Array, Array]:
        """Return the other factors' Lambda, their precision's root, and their solved score."""
        sums, sigma = self.sums, sample.dispersion
        border = absorbed.triangles[0][:, sums.z_z.shape[1] :].transpose(2, 1, 0, 3)
        border = border.reshape(*border.shape[:2], -1)
        taken = border @ border.mT
        root = sample.relative_root([f for f in self.others for _ in f.levels], sigma)
        precision = root.mT @ (sums.w_w.toarray() - taken[:, :-1, :-1]) @ root
        lower = np.linalg.cholesky(precision + np.eye(len(sums.w_y)))
        score = (sums.w_y @ self._residual(sample)[0] / sigma).T - taken[:, :-1, -1]
        return root, lower, np.linalg.solve(lower, root.mT @ score[:, :, None])

    def _complete(self, sample: Sample, rng: np.random.Generator) -> dict[Factor, Array]:
        effects = dict(sample.effects)
        if self._unknown(sample):
            root, lower, solved = self._crossed(sample, self.absorb(sample))
            drawn = root @ np.linalg.solve(lower.mT, solved + rng.standard_normal(solved.shape))
            drawn *= sample.dispersion[:, None, None]
            for f, at in zip(self.others, consecutive([f.size for f in self.others]), strict=True):
                effects[f] = drawn[:, at].reshape(len(sample), len(f.levels), -1)
        if self.chain:
            absorbed = self.absorb(replace(sample, effects=effects))
            noise = [rng.standard_normal(triangle[:, 0].shape) for triangle in absorbed.triangles]
            for factor, values in zip(self.chain, absorbed.spherical(noise), strict=True):
                effects[factor] = values.transpose(1, 2, 0) @ sample.roots[factor].mT
        return effects

    def _log_likelihood(self, sample: Sample) -> Array:
        sums, sigma, structure = self.sums, sample.dispersion, self.structure
        to_residual, known = self._residual(sample)
        squares = ((sums.y_root @ to_residual) ** 2).sum(axis=0)
        squares += (known * (sums.w_w @ known - 2 * sums.w_y @ to_residual)).sum(axis=0)
        total = -squares / sigma**2 / 2 - structure.n * np.log(sigma * np.sqrt(2 * np.pi))
        if self.chain:
            absorbed = self.absorb(sample)
            total += absorbed.log_gain().sum(axis=1)
            if self._unknown(sample):
                _, lower, solved = self._crossed(sample, absorbed)
                total += (solved**2).sum(axis=(1, 2)) / 2 - log_pivots(lower.T)
        return total - np.log(structure.row_scale).sum()
