"""The cases of a model with ordered items, and the model of one group under one draw."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from bsem_stan._types import Array
from bsem_stan.sem.matrices import CovariateMoments, Layout, Matrices
from bsem_stan.sem.ordered.polychoric import Margin, latent_correlations
from bsem_stan.sem.ordered.propagation import Approximation, Box
from bsem_stan.sem.rows import ParameterTable
from bsem_stan.sem.sample import Cases
from bsem_stan.sem.scales import Scales

_LARGEST_UNIT = 3.0


def category_counts(table: ParameterTable) -> Array:
    """Return each item's number of categories; 0 for a continuous item."""
    return np.array([table.categories.get(item, 0) for item in table.items])


def threshold_rows(table: ParameterTable) -> Array:
    """Return the thresholds' rows of the table, (groups, thresholds), by item and then rising."""
    found = {(r.group, r.lhs, r.rhs): index for index, r in enumerate(table.rows) if r.op == "|"}
    names = [
        (item, f"t{k}") for item in table.items for k in range(1, table.categories.get(item, 0))
    ]
    return np.array([[found[group, *name] for name in names] for group in range(table.n_groups)])


@dataclass(frozen=True, eq=False)
class Group:
    """One group's cases. An ordered item holds the number of its category, from 0."""

    y: Array
    x: Array
    sizes: Array

    @property
    def n(self) -> int:
        """The number of cases."""
        return len(self.y)

    @cached_property
    def x_moments(self) -> tuple[Array, Array]:
        """The covariates' means and covariances."""
        centred = self.x - self.x.mean(axis=0)
        return self.x.mean(axis=0), centred.T @ centred / self.n

    @cached_property
    def margins(self) -> dict[int, Margin]:
        """The margin of each ordered item, by its position."""
        return {j: Margin.of(self.y[:, j], size) for j, size in enumerate(self.sizes) if size}

    @cached_property
    def correlations(self) -> Array:
        """The correlations of the covariates and then the items' latent responses."""
        sizes = np.append(np.zeros(self.x.shape[1], dtype=int), self.sizes)
        return latent_correlations(np.hstack([self.x, self.y]), sizes)

    @cached_property
    def distinct(self) -> tuple["Group", Array]:
        """The distinct cases, and which of them each case is."""
        rows = np.nan_to_num(np.hstack([self.y, self.x]), nan=np.inf)
        _, first, which = np.unique(rows, axis=0, return_index=True, return_inverse=True)
        return self[first], which.ravel()

    def __getitem__(self, cases: Array) -> "Group":
        return replace(self, y=self.y[cases], x=self.x[cases])


def split(table: ParameterTable, cases: Cases) -> Iterator[tuple[int, Array, Group]]:
    """Yield each group that has cases: its index, their positions, and the cases."""
    sizes = category_counts(table)
    for index, rows in enumerate(cases.members(table.n_groups)):
        if len(rows):
            yield index, rows, Group(cases.y[rows], cases.x[rows], sizes)


@dataclass(frozen=True, eq=False)
class OrderedSample:
    """The cases used.

    Attributes:
        spreads: The SD that `rough_moments` gives each ordered item's latent response.
    """

    table: ParameterTable = field(repr=False)
    cases: Cases = field(repr=False)
    groups: tuple[Group, ...] = field(repr=False)
    spreads: Array | float = 1.0

    @property
    def n(self) -> int:
        """The number of cases used."""
        return len(self.cases.y)

    @property
    def dropped(self) -> dict[str, int]:
        """The number of rows left out, by reason."""
        return self.cases.dropped

    @property
    def covariate_moments(self) -> CovariateMoments:
        """The covariates' means and covariances, as `row_values` takes them."""
        return {(index, 1): group.x_moments for index, group in enumerate(self.groups)}

    def rough_moments(self, group: int, level: int = 1) -> tuple[Array, Array]:
        """Return a mean and covariance of [covariates, items], for starting values."""
        own = self.groups[group]
        mean, sd = _centres_and_units(own, self.spreads)
        order = np.roll(np.arange(len(sd)), own.x.shape[1])
        return mean[order], own.correlations * np.outer(sd[order], sd[order])

    def scales(self) -> Scales:
        """Return the variables' units, which depend on the data but not on the model's paths.

        A latent response has a residual SD of 1. Its unit is the SD that it would have if the
        residual were what the other variables leave unexplained.
        """
        pooled = Group(self.cases.y, self.cases.x, category_counts(self.table))
        values, vectors = np.linalg.eigh(pooled.correlations)
        inflation = (vectors**2 / values.clip(0.1)).sum(axis=1)[pooled.x.shape[1] :]
        units = np.sqrt(inflation).clip(1, _LARGEST_UNIT)
        return Scales.of(self.table, *_centres_and_units(pooled, units))


def _centres_and_units(group: Group, spreads: Array | float) -> tuple[Array, Array]:
    """Return the means and SDs of the items and then the covariates."""
    values = np.hstack([group.y, group.x])
    ordered = np.flatnonzero(group.sizes)
    values[:, ordered] = 0
    centres, units = np.nanmean(values, axis=0), np.nanstd(values, axis=0, ddof=1)
    units[ordered] = np.broadcast_to(spreads, group.sizes.shape)[ordered]
    return centres, units


@dataclass(frozen=True)
class Probit:
    """One group's model under one draw.

    Attributes:
        cuts: Each item's thresholds between minus infinity and (as padding too) infinity.
    """

    matrices: Matrices
    cuts: Array

    @classmethod
    def each(cls, layout: Layout, values: Array, group: int) -> Iterator["Probit"]:
        """Yield a group's model under each draw, given the values of the table's rows."""
        sizes, rows = category_counts(layout.table), threshold_rows(layout.table)[group]
        steps = np.arange(sizes.max() + 1)
        inner = (steps > 0) & (steps < sizes[:, None])
        for draw in values:
            cuts = np.tile(np.where(steps > 0, np.inf, -np.inf), (len(sizes), 1))
            cuts[inner] = draw[rows]
            yield cls(layout.matrices(draw, group), cuts)

    def means(self, group: Group) -> Array:
        """Return each case's expected latent responses."""
        implied = self.matrices.implied
        return implied.intercept + group.x @ implied.slope.T

    def box(self, group: Group) -> Box:
        """Return what the cases' values say of their latent responses."""
        missing, ordered = np.isnan(group.y), group.sizes > 0
        codes = np.where(missing | ~ordered, 0, group.y).astype(int)
        at = codes + self.cuts.shape[1] * np.arange(len(ordered))
        lower, upper = (
            np.where(missing, far, np.where(ordered, self.cuts.take(at + step), group.y))
            for step, far in enumerate((-np.inf, np.inf))
        )
        means = self.means(group)
        return Box.of(self.matrices, lower - means, upper - means)

    def observed(self, group: Group, centred: Array) -> Array:
        """Return the values that centred latent responses show as."""
        responses = self.means(group) + centred
        codes = sum(responses > cut for cut in self.cuts.T[1:-1])
        return np.where(group.sizes > 0, codes, responses)

    def simulate(self, group: Group, rng: np.random.Generator) -> Array:
        """Return new values of every item, for the cases' covariates."""
        root = np.linalg.cholesky(self.matrices.implied.covariance)
        return self.observed(group, rng.standard_normal(group.y.shape) @ root.T)


class Conditioned:
    """A group's distinct cases under many draws. Each starts from the approximation at their mean.

    Attributes:
        which: The distinct case that each of the group's is.
        counts: How often each occurs.
    """

    def __init__(self, layout: Layout, values: Array, index: int, group: Group) -> None:
        self.layout, self.values, self.index = layout, values, index
        self.distinct, self.which = group.distinct
        self.counts = np.bincount(self.which)
        (centre,) = Probit.each(layout, values.mean(axis=0)[None], index)
        self.at_mean = centre.box(self.distinct).propagate()

    def __iter__(self) -> Iterator[tuple[Probit, Approximation]]:
        sites = self.at_mean.precision, self.at_mean.shift
        for probit in Probit.each(self.layout, self.values, self.index):
            yield probit, probit.box(self.distinct).propagate(sites, tolerance=0.02)

    def log_likelihoods(self) -> Iterator[Array]:
        """Yield the distinct cases' log-likelihoods under each draw."""
        correction = self.at_mean.correction()  # is small, and hardly changes from draw to draw
        return (each.log_probability + correction for _, each in self)
