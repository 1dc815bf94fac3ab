"""Reading the categories of ordered items from a table's columns."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import pandas as pd

from bsem_stan.data.tables import numeric
from bsem_stan.errors import DataError, listed
from bsem_stan.sem.defaults import Roles
from bsem_stan.sem.syntax import parse

if TYPE_CHECKING:
    from bsem_stan.sem.model import SEM

Levels: TypeAlias = Mapping[str, pd.Index]
"""Each ordered item's categories, lowest first."""

MOST_CATEGORIES = 30
_STRAY = 6  # a code this many usual steps from its neighbour is hardly on the same scale
_STRAY_NINE = 3  # less is enough for a 9, the usual code for no answer
_AS_CATEGORICAL = "pd.Categorical(column, categories=[lowest, ..., highest], ordered=True)"


def item_names(model: "SEM") -> tuple[str, ...]:
    """Return the observed variables that the model explains."""
    return Roles(parse(model.syntax).terms).variables().items


def ordered_names(model: "SEM") -> tuple[str, ...]:
    """Return the items that `ordered=` names."""
    return item_names(model) if isinstance(model.ordered, bool) else tuple(model.ordered)


def read_columns(model: "SEM", table: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """Return the named columns as floats, but an item's ordered categorical as it is."""
    ordered, columns = ordered_names(model), {}
    for name in names:
        column = table[name]
        if name in ordered and isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered:
            columns[name] = column.array
            continue
        cells = column.dropna().astype(object)
        if name in ordered and len(cells) and pd.to_numeric(cells, errors="coerce").isna().all():
            raise DataError(
                f"The ordered item {name!r} holds labels with no order: {listed(cells.unique())}. "
                f"Use whole numbers, or {_AS_CATEGORICAL}."
            )
        columns[name] = numeric(table, [name])[name].to_numpy()
    return pd.DataFrame(columns, index=table.index)


def find_levels(column: pd.Series) -> pd.Index:
    """Return the categories that occur in a column, lowest first."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        levels = column.cat.remove_unused_categories().cat.categories
    else:
        levels = pd.Index(np.unique(column.dropna()))
        _check_whole(str(column.name), levels.to_numpy())
    if len(levels) < 2:
        problem = "is constant" if len(levels) else "has no values"
        raise DataError(
            f"The column {column.name!r} {problem} among the rows used. Leave it out of the model."
        )
    if len(levels) > MOST_CATEGORIES:
        raise DataError(
            f"The ordered item {column.name!r} has {len(levels):,} categories, and the limit is "
            f"{MOST_CATEGORIES}. Leave it out of ordered=, to model it as continuous."
        )
    return levels


def _check_whole(name: str, codes: np.ndarray) -> None:
    for code in codes[codes != np.round(codes)]:
        raise DataError(
            f"The ordered item {name!r} holds {code:g}, which is not a whole number. Leave it out "
            f"of ordered= if it is continuous; if these are its categories, use {_AS_CATEGORICAL}."
        )


def refuse_missing_codes(column: pd.Series, levels: pd.Index) -> None:
    """Refuse a number that lies apart from an item's others, as a code for missing does."""
    if isinstance(column.dtype, pd.CategoricalDtype) or len(levels) < 3:
        return
    codes = levels.to_numpy()
    gaps = np.diff(codes) / np.diff(codes).min()
    if gaps.max() >= _STRAY or (codes[-1] == 9 and gaps[-1] >= _STRAY_NINE):
        shown = ", ".join(f"{code:g}" for code in codes)
        raise DataError(
            f"The ordered item {column.name!r} has the codes {shown}, and one that lies so far off "
            "usually stands for a missing value. Set it to NaN; if it is a category, use "
            f"{_AS_CATEGORICAL}."
        )


def coded(frame: pd.DataFrame, levels: Levels, *, strict: bool = True) -> pd.DataFrame:
    """Return `frame` with each ordered item as the number of its category, from 0.

    Unless `strict`, a value that is no category counts as missing.
    """
    codes = {}
    for name, known in levels.items():
        column = frame[name].astype(object)
        positions = known.astype(object).get_indexer(column)
        for value in column[(positions < 0) & column.notna().to_numpy() & strict]:
            raise DataError(
                f"{name!r} holds {value!r}, which is none of the categories that the model was "
                f"fitted to: {listed(known)}."
            )
        codes[name] = np.where(positions < 0, np.nan, positions)
    return frame.assign(**codes)


def labelled(codes: np.ndarray, levels: pd.Index, like: pd.Series) -> pd.Series:
    """Return numbers of categories, NaN where missing, as a column of the type of `like`."""
    values = pd.Categorical.from_codes(np.nan_to_num(codes, nan=-1).astype(int), levels)
    column = pd.Series(values, like.index)
    if isinstance(like.dtype, pd.CategoricalDtype):
        return column.cat.set_categories(like.cat.categories, ordered=True)
    return column.astype(float)
