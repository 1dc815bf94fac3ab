"""A two-level model bound to data."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np
import pandas as pd

from bsem_stan._types import Array
from bsem_stan.errors import DataError, ModelError
from bsem_stan.inference.draws import Draws
from bsem_stan.sem.centring import NormalProblem
from bsem_stan.sem.clustered import indices, scores
from bsem_stan.sem.clustered.posterior import by_cluster, log_likelihood
from bsem_stan.sem.clustered.program import TwoLevelWriter
from bsem_stan.sem.clustered.sample import TwoLevelSample, icc, level_columns
from bsem_stan.sem.clustered.statistics import Clusters, normal_rows
from bsem_stan.sem.matrices import Implied, correlation, row_values
from bsem_stan.sem.rows import LEVELS, block_suffix
from bsem_stan.stan.program import Program

MOST_CELLS = 3_000_000  # the program then takes about 4 GB


class TwoLevelProblem(NormalProblem):
    """Continuous items in clusters, with the clusters' random intercepts integrated out."""

    sample: TwoLevelSample

    @cached_property
    def writer(self) -> TwoLevelWriter:
        """What writes the program, and reads its draws."""
        return TwoLevelWriter(self, self._shift_intercepts(self.start[None], to_means=True)[0])

    @cached_property
    def program(self) -> Program:
        return self.writer.program()

    def check(self) -> None:
        """Refuse data whose statistics, padded to the largest group's, are too many."""
        sample = self.sample
        items = len(sample.table.items)
        each = (items * (items * len(data.counts) + len(data.cell_unit)) for data in sample.groups)
        if (cells := len(sample.groups) * max(each)) > MOST_CELLS:
            remedy = "" if sample.complete else ", use missing='listwise'"
            raise DataError(
                f"These {sample.n_clusters:,} clusters need {cells:,} statistics for {items} "
                f"items, and the limit is {MOST_CELLS:,}. Fit a random sample of the clusters or "
                f"fewer items{remedy}, or use fit_ml."
            )

    def named_draws(
        self, stan: Mapping[str, Array], rng: np.random.Generator
    ) -> tuple[Array, Mapping[str, Array]]:
        free = self._shift_intercepts(self.writer.free_values(stan), to_means=False)
        return row_values(self.table, free, self.sample.covariate_moments), {}

    def implied(self, draws: Draws) -> list[tuple[Implied, Implied]]:
        """Return each group's within and between distribution, for each draw."""
        within, between = (layout.implied(draws.matrix()) for layout in self.layouts)
        return list(zip(within, between, strict=True))

    def outcomes(self) -> pd.DataFrame:
        cases, within = self.sample.cases, self.table.levels[0].items
        # An item of the cluster counts once, so no single-level fit is of the same data.
        names = [
            name if name in within else f"{name} (by {self.model.cluster})"
            for name in self.table.items
        ]
        return pd.DataFrame(cases.y, self.data.index[cases.kept], names)

    def units(self) -> tuple[str, Array]:
        return str(self.model.cluster), np.ones(self.sample.n_clusters)

    def leaving_out(self, unit: str) -> "TwoLevelProblem":
        if unit != "cluster":
            super().leaving_out(unit)
        return self

    @cached_property
    def _unit(self) -> Array:
        """Each case's cluster, in order of appearance over all groups."""
        return pd.factorize(self.sample.cluster * self.table.n_groups + self.sample.cases.group)[0]

    def log_likelihood(self, draws: Draws, units: slice) -> Array:
        cases, chosen = self.sample.cases, np.arange(self.sample.n_clusters)[units]
        wanted = np.isin(self._unit, chosen)
        result = np.empty((len(draws), len(chosen)))
        for group, (within, between) in enumerate(self.implied(draws)):
            rows = np.flatnonzero(wanted & (cases.group == group))
            if len(rows):
                members, cluster = np.unique(self._unit[rows], return_inverse=True)
                own, *rest = level_columns(self.table, cases.y[rows], cases.x[rows], cluster)
                data = Clusters.of_cases(own, cluster, *rest)
                found = by_cluster(data, own, cluster, within, between)
                result[:, np.searchsorted(chosen, members)] = found
        return result

    def total_log_likelihood(self, draws: Draws) -> Array:
        pairs = zip(self.sample.groups, self.implied(draws), strict=True)
        return np.sum([log_likelihood(data, *levels) for data, levels in pairs], axis=0)

    def simulate(self, draw: Draws, rng: np.random.Generator) -> pd.DataFrame:
        table, cases = self.table, self.sample.cases
        y = np.zeros_like(cases.y)
        inner, outer = (np.array([*map(table.items.index, at.items)]) for at in table.levels)
        x = cases.x[:, : len(table.levels[0].covariates)]
        pairs = zip(cases.members(table.n_groups), self.implied(draw), strict=True)
        for clusters, (rows, (within, between)) in zip(self.sample.clusters, pairs, strict=True):
            design = np.column_stack([np.ones(len(rows)), x[rows]])
            noise = rng.standard_normal((len(rows), len(inner)))
            y[np.ix_(rows, inner)] = normal_rows(within[0], design, noise)
            noise = rng.standard_normal((clusters.n_clusters, len(outer)))
            parts = normal_rows(between[0], clusters.unit_design, noise)
            y[np.ix_(rows, outer)] += parts[self.sample.cluster[rows]]
        data = self.data.copy()
        data.loc[cases.kept, list(table.items)] = np.where(np.isnan(cases.y), np.nan, y)
        return data

    def _affordable(self, draws: Draws) -> Draws:
        """Return as many draws as a fixed amount of work on replicates allows."""
        work = sum(data.size for data in self.sample.groups)
        return draws.thinned(int(np.clip(2e6 / work, 200, 500)))

    def fit_indices(self, draws: Draws, rng: np.random.Generator) -> pd.DataFrame:
        chosen, mean = self.implied(self._affordable(draws)), self.implied(draws.mean())
        return indices.fit_indices(self.sample, chosen, mean, rng)

    def pair_correlations(
        self, draws: Draws, rng: np.random.Generator
    ) -> Iterator[tuple[str, tuple[str, ...], Array, Array, Array]]:
        for group, implied in enumerate(self.implied(self._affordable(draws))):
            copies = [best for *_, best in indices.replicates(self.sample, group, implied, rng)]
            for level, variables in enumerate(self.table.levels):
                covariances = (
                    self.sample.saturated[group].levels[level].covariance,
                    implied[level].covariance,
                    np.concatenate([copy.levels[level].covariance for copy in copies]),
                )
                with np.errstate(all="ignore"):  # an item may have no between variance
                    observed, expected, replicated = map(correlation, covariances)
                suffix = block_suffix(self.table.groups, group, level + 1)
                yield suffix, variables.items, observed, expected, replicated

    def intraclass_correlations(self, draws: Draws) -> Mapping[str, Array]:
        within, between = self.table.levels
        shared = [item for item in within.items if item in between.items]
        if not shared:
            raise ModelError("No item is in both 'level:' blocks, so none has an ICC.")
        return {
            item + block_suffix(self.table.groups, group): shares
            for group, implied in enumerate(self.implied(draws))
            for item, shares in zip(shared, icc(self.sample, group, implied).T, strict=True)
        }

    @property
    def factor_names(self) -> tuple[str, ...]:
        within, between = (level.factors for level in self.table.levels)
        return tuple(
            f"{name} [{level}]" if name in within and name in between else name
            for level, names in zip(LEVELS, (within, between), strict=True)
            for name in names
        )

    def factor_draws(
        self, draws: Draws, frame: pd.DataFrame, rng: np.random.Generator | None
    ) -> Iterator[Array]:
        return scores.factor_draws(self, draws, frame, rng)
