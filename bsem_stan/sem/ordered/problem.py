"""A model with ordered items, bound to data."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bsem_stan._types import Array
from bsem_stan.inference.draws import Draws
from bsem_stan.inference.summary import Section
from bsem_stan.sem.fit_indices import index_table
from bsem_stan.sem.matrices import Layout, Matrices, row_values
from bsem_stan.sem.ordered.categories import Levels, coded, labelled, refuse_missing_codes
from bsem_stan.sem.ordered.discrepancy import discrepancies, joint_correlations
from bsem_stan.sem.ordered.polychoric import tally
from bsem_stan.sem.ordered.program import ProgramWriter
from bsem_stan.sem.ordered.propagation import Approximation, matrix_root
from bsem_stan.sem.ordered.sample import Conditioned, Group, OrderedSample, Probit, split
from bsem_stan.sem.ordered.start import rough_estimate
from bsem_stan.sem.ordered.thresholds import Thresholds
from bsem_stan.sem.problem import StructuralProblem
from bsem_stan.sem.rows import block_suffix
from bsem_stan.sem.sample import select_cases, where
from bsem_stan.stan.program import Program

if TYPE_CHECKING:
    from bsem_stan.sem.model import SEM

# The error left, over the size of the correction; benchmarks/sem_ordered.py measures it.
_UNCORRECTED, _UNCORRECTED_BINARY = 0.2, 0.06
_MOST_ERROR = 0.25
_MOST_KEPT = 20_000_000  # log-likelihoods of distinct cases


class OrderedProblem(StructuralProblem):
    """A single-level model in which some items show only a category of a normal response."""

    sample: OrderedSample
    row_cost = 200

    def __init__(
        self,
        model: "SEM",
        data: pd.DataFrame,
        levels: Levels,
        sample: OrderedSample,
        like: "OrderedProblem | None",
    ) -> None:
        self.levels, self.layout = levels, Layout(sample.table)
        super().__init__(model, data, sample.table, sample, sample.scales(), like)

    @cached_property
    def _estimate(self) -> tuple[Array, Array]:
        units = np.array([self.scales.unit(choice.row) for choice in self.choices])
        return rough_estimate(self.layout, self.sample), 2 * units / np.sqrt(self.n)

    @cached_property
    def writer(self) -> ProgramWriter:
        """What chooses the form of the likelihood."""
        thresholds = Thresholds(self.coordinates)
        return ProgramWriter(
            self.layout,
            thresholds,
            self.sample,
            start=thresholds.in_order(self.start),
            errors=self.errors,
            wishart_scales=self.wishart_scales,
        )

    @cached_property
    def program(self) -> Program:
        return self.writer.program()

    @cached_property
    def prior_alone(self) -> Program | None:
        return self.writer.prior if self.writer.form.sampled else None

    def check(self) -> None:
        for name, levels in self.levels.items():
            refuse_missing_codes(self.data[name], levels)

    def prior_values(self, stan: Mapping[str, Array]) -> list[dict[str, Any]]:
        names = self.coordinates.stan_values(self.start)
        return [
            self.writer.sampled({name: stan[name][draw] for name in names}, free)
            for draw, free in enumerate(self.coordinates.free_values(stan))
        ]

    @cached_property
    def likelihood_error(self) -> float:
        values = row_values(self.table, self.writer.start[None])
        share = _UNCORRECTED if max(self.table.categories.values()) > 2 else _UNCORRECTED_BINARY
        groups = self._conditioned(values)
        return share * sum(float(abs(each.at_mean.correction()) @ each.counts) for each in groups)

    def _conditioned(self, values: Array) -> Iterator[Conditioned]:
        return (Conditioned(self.layout, values, *each) for each in enumerate(self.sample.groups))

    def evidence_refusal(self) -> str | None:
        if self.prior_alone is not None and self.likelihood_error > _MOST_ERROR:
            return (
                "The latent responses of this model can only be integrated out approximately, "
                f"which leaves an error of about {self.likelihood_error:.2g} in the log marginal "
                f"likelihood; the limit is {_MOST_ERROR}. Compare models by loo(), whose standard "
                "error is far larger than that."
            )
        return super().evidence_refusal()

    def named_draws(
        self, stan: Mapping[str, Array], rng: np.random.Generator
    ) -> tuple[Array, Mapping[str, Array]]:
        free = self.coordinates.free_values(stan)
        return row_values(self.table, free, self.sample.covariate_moments), {}

    def legend(self) -> list[str]:
        lines = [f"Categories of {item}: {_rising(each)}." for item, each in self.levels.items()]
        return [*lines, "An ordered item stands for its latent response.", *super().legend()]

    def sections(self) -> Iterable[Section]:
        items: dict[str, list[str]] = {}
        for item, levels in self.levels.items():
            items.setdefault(_rising(levels), []).append(item)
        notes = [f"{', '.join(names)}: {levels}." for levels, names in items.items()]
        for index, group in enumerate(self.sample.groups):
            for j in group.margins:
                item = self.table.items[j]
                if empty := _shown(self.levels[item][tally(group.y[:, j], group.sizes[j]) == 0]):
                    notes.append(
                        f"Nobody{where(self.table, index)} has {item} = {', '.join(empty)}."
                    )
        notes.append(
            "Estimates describe each item's normal latent response, with a residual variance of 1 "
            "(the theta parameterisation). Threshold t1 lies between the first two categories."
        )
        return [Section("Ordered items", notes=tuple(notes))]

    def outcomes(self) -> pd.DataFrame:
        cases = self.sample.cases
        frame = pd.DataFrame(cases.y, self.data.index[cases.kept], self.table.items)
        for item in self.levels:
            column = self.data.loc[cases.kept, item]
            frame[item] = (column.astype("Int64") if column.dtype.kind == "f" else column).array
        return frame

    def log_likelihood(self, draws: Draws, units: slice) -> Array:
        cases, values = self.sample.cases, draws.matrix()
        part = replace(cases, y=cases.y[units], x=cases.x[units], group=cases.group[units])
        result = np.empty((len(values), len(part.y)))
        for index, rows, group in split(self.table, part):
            each = Conditioned(self.layout, values, index, group)
            result[:, rows] = np.array([*each.log_likelihoods()])[:, each.which]
        return result

    def pointwise(self, draws: Draws) -> Callable[[slice], Array]:
        sizes = [group.distinct[0].n for group in self.sample.groups]
        if len(draws) * sum(sizes) > _MOST_KEPT:
            return super().pointwise(draws)
        groups = list(self._conditioned(draws.matrix()))
        logs = np.hstack([[*each.log_likelihoods()] for each in groups])
        column = np.empty(self.n, dtype=int)
        for index, rows in enumerate(self.sample.cases.members(len(groups))):
            column[rows] = sum(sizes[:index]) + groups[index].which
        return lambda units: logs[:, column[units]]

    def total_log_likelihood(self, draws: Draws) -> Array:
        groups = self._conditioned(draws.matrix())
        return np.sum([[logs @ g.counts for logs in g.log_likelihoods()] for g in groups], axis=0)

    def simulate(self, draw: Draws, rng: np.random.Generator) -> pd.DataFrame:
        cases, data = self.sample.cases, self.data.copy()
        y = np.empty_like(cases.y)
        for index, rows, group in split(self.table, cases):
            (probit,) = Probit.each(self.layout, draw.matrix(), index)
            if (probit.cuts[:, 1:] < probit.cuts[:, :-1]).any():
                raise ValueError("each item's thresholds must rise")
            y[rows] = probit.simulate(group, rng)
        for item, values in zip(
            self.table.items, np.where(np.isnan(cases.y), np.nan, y).T, strict=True
        ):
            old = data.loc[cases.kept, item]
            new = labelled(values, self.levels[item], old).array if item in self.levels else values
            data.loc[cases.kept, item] = new
        return data

    def _affordable(self, draws: Draws) -> Array:
        """Return the values of as many draws as a fixed amount of work on replicates allows."""
        return draws.thinned(int(np.clip(3e6 / self.sample.cases.y.size, 250, 600))).matrix()

    def fit_indices(self, draws: Draws, rng: np.random.Generator) -> pd.DataFrame:
        return index_table(discrepancies(self.layout, self.sample, self._affordable(draws), rng))

    def pair_correlations(
        self, draws: Draws, rng: np.random.Generator
    ) -> Iterator[tuple[str, tuple[str, ...], Array, Array, Array]]:
        table, values = self.table, self._affordable(draws)
        own = np.s_[..., len(table.covariates) :, len(table.covariates) :]
        for index, group in enumerate(self.sample.groups):
            implied, copies = [], []
            for probit in Probit.each(self.layout, values, index):
                y = np.where(np.isnan(group.y), np.nan, probit.simulate(group, rng))
                implied.append(joint_correlations(probit.matrices))
                copies.append(replace(group, y=y).correlations)
            suffix, observed = block_suffix(table.groups, index), group.correlations[own]
            yield suffix, table.items, observed, np.array(implied)[own], np.array(copies)[own]

    def factor_draws(
        self, draws: Draws, frame: pd.DataFrame, rng: np.random.Generator | None
    ) -> Iterator[Array]:
        table, factors = self.table, len(self.table.factors)
        options = {"group": self.model.group, "missing": self.model.missing}
        cases = select_cases(table, coded(frame, self.levels), **options)  # type: ignore[arg-type]
        kept, parts = np.flatnonzero(cases.kept), list(split(table, cases))
        values = draws.matrix()
        walks = [iter(Conditioned(self.layout, values, index, group)) for index, _, group in parts]
        for _ in values:
            result = np.full((len(frame), factors), np.nan)
            for (_, rows, group), walk in zip(parts, walks, strict=True):
                probit, fitted = next(walk)
                latents = _latents(probit.matrices, group, fitted, rng)
                result[kept[rows]] = latents[:, :factors]
            yield result


def _shown(levels: pd.Index) -> list[str]:
    return [f"{level:g}" if isinstance(level, float) else str(level) for level in levels]


def _rising(levels: pd.Index) -> str:
    return " < ".join(_shown(levels))


def _latents(
    matrices: Matrices, group: Group, fitted: Approximation, rng: np.random.Generator | None
) -> Array:
    """Return each case's latents given its items: their mean, or with `rng` a draw."""
    latent, which = matrices.latent, group.distinct[1]
    prior = latent.intercept + group.x @ latent.slope.T
    cross = matrices.lambda_ @ latent.covariance
    if rng is None:
        return prior + (fitted.pull @ cross)[which]
    slopes = np.linalg.solve(matrices.implied.covariance, cross)
    noise = rng.standard_normal(prior.shape) @ matrix_root(latent.covariance - cross.T @ slopes).T
    return prior + fitted.responses(which, rng) @ slopes + noise
