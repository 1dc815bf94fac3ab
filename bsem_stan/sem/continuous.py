"""A single-level model of continuous items, bound to data."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from bsem_stan._types import Array
from bsem_stan.errors import DataError
from bsem_stan.inference.draws import Draws
from bsem_stan.sem.casewise import Casewise
from bsem_stan.sem.centring import NormalProblem
from bsem_stan.sem.fit_indices import Discrepancies, independence_excess, index_table
from bsem_stan.sem.identification import count_moments
from bsem_stan.sem.likelihood import (
    chunks,
    complete,
    log_likelihood,
    replicate,
    replicated_discrepancy,
    saturated,
)
from bsem_stan.sem.matrices import (
    Implied,
    Layout,
    Matrices,
    correlation,
    row_values,
    times,
    transposed,
)
from bsem_stan.sem.patterns import Patterns
from bsem_stan.sem.program import ProgramWriter
from bsem_stan.sem.rows import block_suffix
from bsem_stan.sem.sample import Cases, Sample, select_cases
from bsem_stan.stan.program import Program


class ContinuousProblem(NormalProblem):
    """A single-level model of continuous items, whose likelihood is multivariate normal."""

    sample: Sample

    @cached_property
    def layout(self) -> Layout:
        """Where each row stands in the matrices."""
        return self.layouts[0]

    @cached_property
    def program(self) -> Program:
        return self._writer.program()

    @cached_property
    def _writer(self) -> ProgramWriter:
        x_centre, x_unit = self.scales.arrays(self.table.covariates)
        rescaling = (*self.scales.arrays(self.table.items), x_centre * self.centred, x_unit)
        return ProgramWriter(
            self.layout,
            self.coordinates,
            [group.rescaled(*rescaling) for group in self.sample.groups],
            start=self._shift_intercepts(self.start[None], to_means=True)[0],
            errors=self.errors,
            unscaled=self.unscaled,
            wishart_scales=self.wishart_scales,
            centred=self.centred,
        )

    def named_draws(
        self, stan: Mapping[str, Array], rng: np.random.Generator
    ) -> tuple[Array, Mapping[str, Array]]:
        free = self._shift_intercepts(self._writer.free_values(stan), to_means=False)
        return row_values(self.table, free, self.sample.covariate_moments), {}

    def implied(self, draws: Draws) -> list[Implied]:
        """Return each group's distribution of the items, for each draw."""
        return self.layout.implied(draws.matrix())

    @property
    def cases(self) -> Cases:
        """The rows used."""
        if self.sample.cases is None:
            raise DataError("This needs each case's values, but the model was fitted to Moments.")
        return self.sample.cases

    def outcomes(self) -> pd.DataFrame:
        if self.sample.cases is not None:
            return pd.DataFrame(self.cases.y, self.data.index[self.cases.kept], self.table.items)
        # A published table has no rows, so its moments stand for them.
        given = self.data.values() if isinstance(self.data, Mapping) else [self.data]
        items = sorted(self.table.items)
        tables = [
            np.vstack([m.cov.loc[items, items], m.means[items], np.full(len(items), m.n)])
            for m in given
        ]
        return pd.DataFrame(np.vstack(tables), columns=items)

    def log_likelihood(self, draws: Draws, units: slice) -> Array:
        return self.pointwise(draws)(units)

    def pointwise(self, draws: Draws) -> Callable[[slice], Array]:
        cases, values = self.cases, draws.matrix()
        groups = [
            Casewise(group, self.layout.matrices(values, index).implied)
            for index, group in enumerate(self.sample.groups)
        ]

        def of_cases(units: slice) -> Array:
            y, x, group = cases.y[units], cases.x[units], cases.group[units]
            result = np.empty((len(y), len(values)))
            for index in np.unique(group):
                rows = group == index
                result[rows] = groups[index](y[rows], x[rows])
            return result.T

        return of_cases

    def total_log_likelihood(self, draws: Draws) -> Array:
        return log_likelihood(self.sample, self.implied(draws))

    def simulate(self, draw: Draws, rng: np.random.Generator) -> pd.DataFrame:
        cases = self.cases
        y = np.empty_like(cases.y)
        for rows, implied in zip(
            cases.members(self.table.n_groups), self.implied(draw), strict=True
        ):
            noise = rng.standard_normal(y[rows].shape) @ np.linalg.cholesky(implied.covariance[0]).T
            y[rows] = implied.intercept + times(implied.slope, cases.x[rows]) + noise
        data = self.data.copy()
        data.loc[cases.kept, list(self.table.items)] = np.where(np.isnan(cases.y), np.nan, y)
        return data

    def _affordable(self, draws: Draws) -> Draws:
        """Return as many draws as a fixed amount of work on replicates allows."""
        groups = self.sample.groups
        work = sum(
            g.responses.size * g.responses.shape[1] * (1 if g.complete else 4) for g in groups
        )
        return draws.thinned(int(np.clip(3e7 / work, 500, 4000)))

    def fit_indices(self, draws: Draws, rng: np.random.Generator) -> pd.DataFrame:
        sample, chosen = self.sample, self._affordable(draws)
        best = sum(float(each.log_likelihood) for each in sample.saturated)
        worst = sum(float(each.log_likelihood) for each in sample.independence)
        counts = np.concatenate([np.diag(group.coverage) for group in sample.groups])
        pairs = zip(sample.groups, self.implied(chosen), strict=True)
        statistics = Discrepancies(
            observed=2 * (best - self.total_log_likelihood(chosen)),
            replicated=np.sum([replicated_discrepancy(*pair, rng) for pair in pairs], axis=0),
            at_mean=2 * (best - self.total_log_likelihood(draws.mean())[0]),
            baseline=2 * (best - worst) + independence_excess(counts, len(chosen), rng),
            baseline_parameters=2 * len(counts),
            moments=count_moments(self.table),
            n=sample.n,
            groups=len(sample.groups),
        )
        return index_table(statistics)

    def pair_correlations(
        self, draws: Draws, rng: np.random.Generator
    ) -> Iterator[tuple[str, tuple[str, ...], Array, Array, Array]]:
        table, sample = self.table, self.sample
        for index, implied in enumerate(self.implied(self._affordable(draws))):
            group = sample.groups[index]
            replicated = [
                saturated(replicate(group, model, rng), model, 1e-2).implied.covariance
                for _, model in chunks(group, implied)
            ]
            observed = sample.saturated[index].implied.covariance
            covariances = (observed, implied.covariance, np.concatenate(replicated))
            observed, expected, copies = map(correlation, covariances)
            yield block_suffix(table.groups, index), table.items, observed, expected, copies

    def factor_draws(
        self, draws: Draws, frame: pd.DataFrame, rng: np.random.Generator | None
    ) -> Iterator[Array]:
        table, factors = self.table, len(self.table.factors)
        cases = select_cases(table, frame, group=self.model.group, missing=self.model.missing)
        members = [(g, rows) for g, rows in enumerate(cases.members(table.n_groups)) if len(rows)]
        groups = [Patterns.of_cases(cases.y[rows], cases.x[rows]) for _, rows in members]
        kept = np.flatnonzero(cases.kept)
        for values in draws.matrix():
            result = np.full((len(frame), factors), np.nan)
            for (index, rows), data in zip(members, groups, strict=True):
                latents = case_latents(self.layout.matrices(values, index), data, rng)
                result[kept[rows]] = latents[:, :factors]
            yield result


def case_latents(matrices: Matrices, data: Patterns, rng: np.random.Generator | None) -> Array:
    """Return each case's latents given its observed items: their mean, or with `rng` a draw.

    A draw is one from the model, corrected by the regression on what its items got wrong.
    That needs no covariance matrix for each pattern of missing values.
    """
    latent = matrices.latent
    values = data.design @ transposed(latent.coefficients)
    if rng is not None:
        noise, errors = (
            rng.multivariate_normal(np.zeros(len(cov)), cov, len(values), check_valid="ignore")
            for cov in (latent.covariance, matrices.theta)
        )
        values += noise
        data = replace(data, responses=data.responses - noise @ matrices.lambda_.T - errors)
    filled = complete(data, matrices.implied)
    return values + filled.residuals @ (filled.precision @ matrices.lambda_ @ latent.covariance)
