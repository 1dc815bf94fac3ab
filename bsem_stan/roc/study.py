"""A table as BROC's models see it: checked, coded, and with equal rows counted once."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bsem_stan._types import Array
from bsem_stan.data.design import INTERCEPT, Design, Predictors
from bsem_stan.data.tables import numeric, require_variation
from bsem_stan.errors import DataError, listed
from bsem_stan.roc import columns
from bsem_stan.roc.marker import Marker

if TYPE_CHECKING:
    from bsem_stan.roc.model import BROC

# With this many verified people in each class, the diagnosis and not a constraint names them.
_ANCHORING_ROWS = 10
_FEWEST_PEOPLE, _FEWEST_SAMPLED = 5, 50
_MOST_POPULATIONS = 1000
_MOST_SCORES = 5_000_000  # distinct rows times markers; each takes about 2 kB in Stan
MANY_ROWS = 20_000  # distinct ones, beyond which the work on each row is economised


@dataclass(frozen=True, eq=False)
class People:
    """Coded rows, each standing for `count` people. NaN marks what is unknown."""

    count: Array
    scores: Array  # a column per marker
    results: Array  # a column per test
    diagnosis: Array
    population: Array  # from 0
    risk_factors: Array  # the prevalence formula's design
    offset: Array
    covariates: Array  # the markers' design, without an intercept

    def take(self, rows: Array | slice) -> "People":
        """Return the chosen rows."""
        return People(*(getattr(self, field.name)[rows] for field in fields(self)))


@dataclass(frozen=True, eq=False)
class Study:
    """The distinct rows that a model is fitted to, and the coding that reads new ones."""

    model: "BROC"
    distinct: pd.DataFrame
    count: Array
    pattern: Array  # each input row's place in `distinct`, or -1 if it was dropped
    row_count: Array  # the people in each input row
    meanings: dict[str, dict[Any, float]]
    populations: pd.Index
    risk_design: Design
    marker_design: Design
    like: "Study | None"  # whose scales this one takes over

    @classmethod
    def of(cls, model: "BROC", table: pd.DataFrame, like: "Study | None" = None) -> "Study":
        """Check the table and drop the rows that have no result or lack a covariate."""
        row_count = columns.counts(table, model.count) if model.count else np.ones(len(table))
        used = table[[*model.outcomes, *model.conditions]]
        pattern, distinct = _distinct_rows(used)
        count = np.bincount(pattern, row_count)
        usable = (
            (count > 0)
            & distinct[list(model.conditions)].notna().all(axis=1).to_numpy()
            & distinct[list(model.outcomes)].notna().any(axis=1).to_numpy()
        )
        if count[usable].sum() < _FEWEST_PEOPLE:
            raise DataError(
                f"Only {count[usable].sum():.0f} people have a result and every covariate; "
                f"at least {_FEWEST_PEOPLE} are needed. Look for an empty column."
            )
        pattern = np.where(usable, np.cumsum(usable) - 1, -1)[pattern]
        distinct = distinct[usable]
        if len(distinct) * len(model.markers) > _MOST_SCORES:
            raise DataError(
                f"The data have {len(distinct):,} distinct rows of {len(model.markers)} markers, "
                f"and a model may have {_MOST_SCORES:,} such values. Fit a random sample of rows."
            )

        def design(predictors: Predictors) -> Design:
            # Transforms such as scale() learn from every row, not from the distinct ones.
            return predictors.design(used[pattern >= 0] if predictors.columns else distinct)

        levels = pd.Categorical(distinct[model.population] if model.population else [])
        if (found := levels.remove_unused_categories().categories).size > _MOST_POPULATIONS:
            raise DataError(
                f"{model.population!r} has {found.size} values, but a model may have "
                f"{_MOST_POPULATIONS} populations. If it is a number, put it in prevalence=."
            )
        study = cls(
            model,
            distinct,
            count[usable],
            pattern,
            row_count,
            {name: columns.coding(distinct, name, model.positive) for name in model.binary},
            found,
            design(model.risk_predictors),
            design(model.marker_predictors),
            like,
        )
        study._require_results()
        return study

    @cached_property
    def people(self) -> People:
        """The distinct rows."""
        return self.read(self.distinct, self.count)

    @cached_property
    def markers(self) -> tuple[Marker, ...]:
        """The scale of each marker."""
        markers = [
            Marker.observe(
                name,
                values,
                self.count,
                direction=-1 if name in self.model.lower else 1,
                skewed=self.model.shape == "skewed",
            )
            for name, values in zip(self.model.markers, self.people.scores.T, strict=True)
        ]
        for m, other in enumerate(self.like.markers if self.like else ()):
            markers[m] = replace(
                markers[m], center=other.center, scale=other.scale, skew=other.skew
            )
        return tuple(markers)

    @cached_property
    def rows(self) -> People:
        """The rows that are used, in the table's order."""
        used = self.pattern >= 0
        return replace(self.people.take(self.pattern[used]), count=self.row_count[used])

    @cached_property
    def stepped(self) -> Array:
        """Which markers the fit reads as intervals."""
        correlated = {m for block in self.model.marker_blocks for m in block}
        skewed = self.model.shape == "skewed"
        return np.array(
            [
                skewed and marker.tied and m not in correlated
                for m, marker in enumerate(self.markers)
            ],
            dtype=bool,
        )

    @property
    def covariate_names(self) -> tuple[str, ...]:
        """The terms that move the markers."""
        return tuple(name for name in self.marker_design.names if name != INTERCEPT)

    @property
    def average_covariates(self) -> Array:
        """The means of those terms, as one row."""
        return self.count[None] @ self.people.covariates / self.count.sum()

    @property
    def verified(self) -> Array:
        """The numbers of people known to be non-cases and cases."""
        return np.array([self.count[self.people.diagnosis == k].sum() for k in (0, 1)])

    @property
    def anchored(self) -> bool:
        """Whether known diagnoses settle which class is which."""
        if self.like:
            return self.like.anchored
        everyone = self.verified.sum() == self.count.sum()
        return bool(self.verified.min() >= (1 if everyone else _ANCHORING_ROWS))

    def thinned(self) -> "Study":
        """Return the study or, if it has many distinct rows, an even sample of its people."""
        if len(self.count) <= MANY_ROWS:
            return self
        count = np.diff(np.round(np.cumsum(self.count) * MANY_ROWS / self.count.sum()), prepend=0)
        for seen in ~np.isnan(self.outcomes(self.people).T):
            if count[seen].sum() < _FEWEST_SAMPLED:  # a result that few people have
                rows = np.flatnonzero(seen)
                count[rows[:: 1 + len(rows) // (2 * _FEWEST_SAMPLED)]] = 1
        return replace(self, distinct=self.distinct[count > 0], count=count[count > 0], like=self)

    def outcomes(self, people: People) -> Array:
        """Return a column for each of the model's outcomes."""
        return np.c_[people.scores, people.results, people.diagnosis][:, : len(self.model.outcomes)]

    def read_distinct(self, table: pd.DataFrame) -> tuple[People, Array]:
        """Return the distinct new rows, and each row's place among them or -1."""
        complete = table[list(self.model.conditions)].notna().all(axis=1).to_numpy()
        if not complete.any():
            raise DataError(f"No row has all of {listed(self.model.conditions)}.")
        pattern = np.full(len(table), -1)
        pattern[complete], distinct = _distinct_rows(table[complete])
        return self.read(distinct), pattern

    def read(self, table: pd.DataFrame, count: Array | None = None) -> People:
        """Code rows as the fitted ones were coded. An absent result column is missing."""
        model = self.model
        table = table.assign(**{name: np.nan for name in model.outcomes if name not in table})

        def stack(values: list[Array]) -> Array:
            return np.reshape(values, (len(values), len(table))).T

        binary = stack([columns.results(table, *item) for item in self.meanings.items()])
        return People(
            np.ones(len(table)) if count is None else count,
            stack([columns.numbers(table, name) for name in model.markers]),
            binary[:, : len(model.tests)],
            binary[:, -1] if model.reference else np.full(len(table), np.nan),
            self._population_of(table),
            *self.risk_design.encode(table),
            self.marker_design.encode(table)[0][:, 1:],
        )

    def _population_of(self, table: pd.DataFrame) -> Array:
        if self.model.population is None:
            return np.zeros(len(table), dtype=int)
        labels = table[self.model.population]
        population = self.populations.get_indexer(labels)
        if (population < 0).any():
            raise DataError(
                f"{self.model.population!r} has {listed(labels[population < 0].unique())}, but "
                f"the fitted populations are {listed(self.populations)}."
            )
        return population

    def _require_results(self) -> None:
        require_variation(scores := numeric(self.distinct, self.model.markers))
        for name in scores.columns[scores.nunique() == 2]:
            raise DataError(f"The marker {name!r} has only two values; list it under tests=.")
        for block in self.model.marker_blocks:
            if scores.iloc[:, block].notna().sum(axis=1).max() < 2:
                raise DataError(
                    f"No row has two of {listed(scores.columns[block])}, so their correlation "
                    "cannot be estimated; take them out of dependence=."
                )
        for name in self.meanings:
            if self.distinct[name].isna().all():
                raise DataError(f"{name!r} has no results in the rows that can be used.")
        for name in () if self.like or len(self.model.outcomes) == 1 else self.model.tests:
            if self.distinct[name].nunique() == 1:
                raise DataError(
                    f"The test {name!r} is constant, so it cannot tell the classes apart. "
                    "Check its coding, or leave it out of the model."
                )
        if self.verified.sum() == self.count.sum() and not self.anchored:
            raise DataError(
                f"Everyone has the same diagnosis in {self.model.reference!r}; an ROC analysis "
                "needs cases and non-cases. Leave the unverified rows empty."
            )


def _distinct_rows(table: pd.DataFrame) -> tuple[Array, pd.DataFrame]:
    """Return each row's place among the distinct rows, and those rows."""
    groups = table.reset_index(drop=True).groupby(list(table), dropna=False, observed=True)
    pattern = groups.ngroup().to_numpy()
    example = np.zeros(pattern.max() + 1, dtype=int)
    example[pattern] = np.arange(len(table))
    return pattern, table.iloc[example]
