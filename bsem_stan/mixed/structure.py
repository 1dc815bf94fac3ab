"""A formula applied to a table: the arrays that both the likelihood and Bayes fits start from."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bsem_stan._types import Array
from bsem_stan.data.design import Design
from bsem_stan.data.expressions import Categories, Expression
from bsem_stan.data.tables import as_table, numeric, select
from bsem_stan.errors import DataError, ModelError, listed
from bsem_stan.mixed.families import Binomial, Family
from bsem_stan.mixed.formula import BarTerm, MixedFormula

MOST_EFFECTS_PER_LEVEL = 24


def sum_by(codes: Array, values: Array, size: int) -> Array:
    """Add up the rows of `values` that share a code."""
    rows = len(codes)
    adder = sparse.csc_array((np.ones(rows), codes, np.arange(rows + 1)), shape=(size, rows))
    return (adder @ values.reshape(rows, -1)).reshape(size, *values.shape[1:])


def sum_products_by(codes: Array, left: Array, right: Array, size: int) -> Array:
    """Return left' right within each code, with shape (size, left's columns, right's)."""
    return np.stack([sum_by(codes, column[:, None] * right, size) for column in left.T], axis=1)


def block_diagonal(blocks: Array) -> sparse.csr_array:
    """Return the sparse matrix that has a stack of square blocks along its diagonal."""
    steps = np.arange(len(blocks) + 1)
    return sparse.bsr_array((np.ascontiguousarray(blocks), steps[:-1], steps)).tocsr()


@dataclass(frozen=True, eq=False)
class Factor:
    """A grouping factor with every effect that varies over it."""

    bars: tuple[BarTerm, ...]
    designs: tuple[Design, ...]  # one a bar term; effects of different terms are independent
    levels: pd.Index
    codes: Array

    @property
    def name(self) -> str:
        """The name in the formula."""
        return self.bars[0].group

    @property
    def latent_name(self) -> str:
        """The name of its sampled effects among the draws; netCDF allows no slash."""
        return f"effects[{self.name.replace('/', '_')}]"

    @cached_property
    def labels(self) -> list[str]:
        """The levels as text."""
        return [level_label(level) for level in self.levels]

    @cached_property
    def effects(self) -> tuple[str, ...]:
        """The names of the effects that each level has."""
        return tuple(name for design in self.designs for name in design.names)

    @cached_property
    def blocks(self) -> tuple[slice, ...]:
        """Where each bar term lies among `effects`."""
        return consecutive([len(design.names) for design in self.designs])

    @cached_property
    def matrix(self) -> Array:
        """The value that multiplies each effect, in each row."""
        return np.hstack([design.matrix for design in self.designs])

    @property
    def size(self) -> int:
        """The number of effects over all levels."""
        return len(self.levels) * len(self.effects)

    @property
    def sd_names(self) -> list[str]:
        """The names of the effects' standard deviations."""
        return [f"sd({effect} | {self.name})" for effect in self.effects]

    @property
    def correlation_names(self) -> dict[tuple[int, int], str]:
        """The name of each free correlation, by the positions of its two effects."""
        return {
            (a, b): f"cor({self.effects[a]}, {self.effects[b]} | {self.name})"
            for block in self.blocks
            for b in range(block.start, block.stop)
            for a in range(block.start, b)
        }

    def in_basis(self, basis: Array) -> "Factor":
        """Return the factor whose columns are `matrix @ basis`; the basis keeps terms apart."""
        columns, pairs = self.matrix @ basis, zip(self.designs, self.blocks, strict=True)
        return replace(self, designs=tuple(replace(d, matrix=columns[:, at]) for d, at in pairs))

    def spread(self, matrix: Array) -> sparse.csr_array:
        """Return Z: each row of `matrix` moved to the columns of its level."""
        rows, width = matrix.shape
        columns = self.codes[:, None] * width + np.arange(width)
        parts = (matrix.ravel(), columns.ravel(), np.arange(rows + 1) * width)
        return sparse.csr_array(parts, shape=(rows, len(self.levels) * width))

    def parents_in(self, outer: "Factor") -> Array | None:
        """Return the level of `outer` that holds each of these levels, or None if they cross."""
        parents = np.zeros(len(self.levels), dtype=int)
        parents[self.codes] = outer.codes
        return parents if np.array_equal(parents[self.codes], outer.codes) else None


def effects_matrix(factors: Iterable[Factor], scale: Array) -> sparse.csr_array:
    """Return the Z of several factors, each row multiplied by its entry of the column `scale`."""
    parts = [factor.spread(factor.matrix * scale) for factor in factors]
    return sparse.hstack([sparse.csr_array((len(scale), 0)), *parts], format="csr")


def consecutive(sizes: list[int]) -> tuple[slice, ...]:
    """Return slices of the given sizes, laid end to end."""
    ends = np.cumsum(sizes, dtype=int).tolist()
    return tuple(slice(end - size, end) for size, end in zip(sizes, ends, strict=True))


def level_label(level: Any) -> str:
    """Return a level as text; a missing cell elsewhere in the column does not make 7 "7.0"."""
    parts = level if isinstance(level, tuple) else (level,)
    return ":".join(str(p).removesuffix(".0") if isinstance(p, float) else str(p) for p in parts)


def group_labels(grouping: tuple[Expression, ...], table: pd.DataFrame) -> pd.Index:
    """Return each row's level of a grouping factor."""
    parts = []
    for part in grouping:
        if part.columns == (part.name,):  # as it stands: dates and long integers are labels too
            parts.append(select(table, part.columns)[part.name].array)
        else:
            value = part.evaluate(table)
            parts.append(value.values if isinstance(value, Categories) else value)
    return pd.MultiIndex.from_arrays(parts) if len(parts) > 1 else pd.Index(parts[0])


@dataclass(frozen=True, eq=False)
class Structure:
    """The complete rows of a table, as a mixed model sees them."""

    formula: MixedFormula
    family: Family
    data: pd.DataFrame  # the columns that the model reads
    table: pd.DataFrame  # its complete rows
    y: Array
    trials: Array
    known_se: Array | None
    fixed: Design
    factors: tuple[Factor, ...]

    @classmethod
    def build(
        cls, formula: MixedFormula, family: Family, known_se: str | None, data: Any
    ) -> "Structure":
        """Drop the rows that lack any value the model reads, and check what is left."""
        table = select(as_table(data), [*formula.columns, *([known_se] if known_se else [])])
        rows = table.dropna()
        if len(rows) < 2:
            raise DataError(
                f"Only {len(rows)} of {len(table)} rows have values in all of {listed(table)}."
            )
        name = formula.outcome.name
        if family.name == "gaussian" and formula.outcome.columns == (name,):
            rows = rows.assign(**{name: numeric(rows, [name])[name]})  # names a cell that is text
        y, trials = family.read(formula.outcome.evaluate(rows), name)
        if family.name == "bernoulli" and (trials != 1).any():
            raise DataError(f"{name!r} has rows of several trials; use family='binomial'.")
        if family.name == "gaussian" and not known_se and not np.ptp(y):
            raise DataError(f"The outcome {name!r} is constant, so there is nothing to model.")
        errors = _standard_errors(rows[known_se]) if known_se else None
        fixed = formula.fixed.design(rows)
        built = cls(formula, family, table, rows, y, trials, errors, fixed, _factors(formula, rows))
        built._require_replication()
        return built

    @property
    def n(self) -> int:
        """The number of rows used."""
        return len(self.y)

    @property
    def predictors(self) -> list[str]:
        """The columns that the fixed terms read, offsets aside."""
        return list(dict.fromkeys(c for part in self.formula.fixed.variables for c in part.columns))

    @property
    def dropped(self) -> int:
        """The number of rows left out for a missing value."""
        return len(self.data) - self.n

    @property
    def dispersion(self) -> str | None:
        """The name of the family's own parameter, if the model has it."""
        return self.family.dispersion if self.known_se is None else None

    @property
    def row_scale(self) -> Array:
        """What each Gaussian row is divided by to give all the same residual variance."""
        return np.ones(self.n) if self.known_se is None else self.known_se

    def alike(self, *more: Array) -> tuple[Array, Array]:
        """Return the first row of each cell, and each row's cell.

        The rows of a cell share every predictor and level, and their values in `more`.
        """
        parts = [part for factor in self.factors for part in (factor.codes, factor.matrix)]
        keys = pd.DataFrame(np.column_stack([self.fixed.offset, self.fixed.matrix, *parts, *more]))
        cells = keys.groupby(list(keys), sort=False).ngroup().to_numpy()
        return np.unique(cells, return_index=True)[1], cells

    def describe(self) -> str:
        """Return the numbers of rows and levels, as a line of a summary."""
        text = f"{self.n:,} rows"
        if self.dropped:
            text += f" ({self.dropped:,} dropped for missing values)"
        return "; ".join([text, *(f"{len(f.levels):,} levels of {f.name}" for f in self.factors)])

    def _require_replication(self) -> None:
        # Counts and known errors fix the residual variance, so each row may have its own effect.
        binary = isinstance(self.family, Binomial) and self.trials.max() <= 1
        most = self.n - (self.dispersion == "sigma" or binary)
        for factor in self.factors:
            for bar, design in zip(factor.bars, factor.designs, strict=True):
                if (effects := len(factor.levels) * len(design.names)) > most:
                    raise DataError(
                        f"The term {bar} has {effects} effects for {self.n} rows, so its variance "
                        "cannot be told from the residual's. Simplify or remove it; for a "
                        "meta-analysis, give known_se."
                    )
        if self.dispersion == "sigma" and len(self.fixed.names) >= self.n:
            raise DataError(
                f"{self.formula.fixed.text!r} has as many coefficients as rows; remove terms."
            )


def _standard_errors(column: pd.Series) -> Array:
    values = numeric(column.to_frame(), [str(column.name)]).to_numpy()[:, 0]
    if not (np.isfinite(values) & (values > 0)).all():
        raise DataError(f"known_se={column.name!r} must hold positive, finite standard errors.")
    return values


def _factors(formula: MixedFormula, rows: pd.DataFrame) -> tuple[Factor, ...]:
    by_grouping: dict[frozenset[Expression], list[BarTerm]] = {}
    for bar in formula.bars:
        by_grouping.setdefault(frozenset(bar.grouping), []).append(bar)
    factors: list[Factor] = []
    for bars in by_grouping.values():
        codes, levels = group_labels(bars[0].grouping, rows).factorize(sort=True)
        if len(levels) < 2:
            raise DataError(
                f"The grouping factor {bars[0].group!r} has one level, so {bars[0]} has no "
                "variance to estimate. Remove the term."
            )
        factor = Factor(tuple(bars), tuple(bar.effects.design(rows) for bar in bars), levels, codes)
        if len(set(factor.effects)) < len(factor.effects):
            raise ModelError(
                f"{' and '.join(map(str, bars))} repeat an effect. A slope without its own "
                f"intercept is written (0 + x | {factor.name})."
            )
        if len(factor.effects) > MOST_EFFECTS_PER_LEVEL:
            raise DataError(
                f"{bars[-1]} gives each level {len(factor.effects)} effects, and the limit is "
                f"{MOST_EFFECTS_PER_LEVEL}. For a factor f, try (1 | {factor.name}:f)."
            )
        for other in factors:
            same = len(other.levels) == len(levels) and factor.parents_in(other) is not None
            if same and set(other.effects) & set(factor.effects):
                raise DataError(
                    f"{other.bars[0]} and {bars[0]} divide the rows into the same groups, so "
                    "their variances cannot be told apart. Remove one."
                )
        factors.append(factor)
    return tuple(factors)
