"""A fit's outcomes beside replicates of them, for predictive checks."""

import contextlib
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from bsem_stan._types import Array
from bsem_stan.errors import DataError, ModelError
from bsem_stan.inference.draws import Draws
from bsem_stan.inference.fit import Fit
from bsem_stan.inference.threads import one_blas_thread

_REPLICATES = 40
_MOST_CELLS = 20_000_000  # in all replicates together, though there are never fewer than five


@dataclass(frozen=True, eq=False)
class Outcomes:
    """The modelled columns of one data set, and how many people each row stands for."""

    table: pd.DataFrame
    weights: Array

    @classmethod
    def of(cls, table: pd.DataFrame, counted_by: str | None) -> Self:
        """Return the outcomes in `table`, one of whose columns may count its rows."""
        if counted_by is None:
            return cls(table, np.ones(len(table)))
        return cls(table.drop(columns=counted_by), table[counted_by].to_numpy(float))

    def column(self, name: str) -> tuple[Array, Array]:
        """Return a column's values that are present, and their weights."""
        column = self.table[name]
        if isinstance(column.dtype, pd.CategoricalDtype):
            column = column.cat.codes.where(column.notna())
        values = column.to_numpy(float, na_value=np.nan)
        present = np.isfinite(values)
        return values[present], self.weights[present]


def replicated(fit: Fit[Any], draws: Draws) -> tuple[Outcomes, list[Outcomes]]:
    """Return the observed outcomes, and a replicate for each of some of `draws`."""
    problem, rng = fit.problem, fit.rng("replicates")
    observed = problem.outcomes()
    counted_by = problem.counted_by
    some = draws.thinned(int(np.clip(_MOST_CELLS // observed.size, 5, _REPLICATES)))
    verbatim = counted_by is None and _verbatim(observed, problem.data)
    replicates = []
    with one_blas_thread(), np.errstate(all="ignore"):
        for i in range(len(some)):
            data = problem.simulate(some.take([i]), rng)
            # A vague prior can give data that the model refuses, such as a constant column.
            with contextlib.suppress(DataError):
                table = (
                    data.loc[observed.index, observed.columns]
                    if verbatim
                    else fit.model.bind(data, like=problem).outcomes()
                )
                replicates.append(Outcomes.of(table, counted_by))
    if not replicates:
        raise ModelError("No replicate could be drawn: the draws give degenerate data.")
    return Outcomes.of(observed, counted_by), replicates


def _verbatim(outcomes: pd.DataFrame, data: Any) -> bool:
    """Return whether the outcomes are plain columns of the data, which saves binding again."""
    if not (isinstance(data, pd.DataFrame) and data.index.is_unique):
        return False
    columns = data.select_dtypes("number").reindex(outcomes.index, columns=outcomes.columns)
    numbers = outcomes.select_dtypes("number").to_numpy(float)
    return np.array_equal(columns.to_numpy(float), numbers, equal_nan=True)
