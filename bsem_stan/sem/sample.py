"""The data that a model is fitted to: cases, or a published table of moments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bsem_stan._types import Array
from bsem_stan.data.tables import require_variation
from bsem_stan.errors import DataError, ModelError, listed
from bsem_stan.sem.derivatives import Weight
from bsem_stan.sem.likelihood import Unrestricted, complete, independence, invert, saturated
from bsem_stan.sem.matrices import CovariateMoments, Implied, correlation
from bsem_stan.sem.patterns import Patterns
from bsem_stan.sem.rows import ParameterTable

MISSING = ("fiml", "listwise")


@dataclass(frozen=True, eq=False, init=False)
class Moments:
    """A covariance matrix with means and n, to reanalyse a published table.

    Args:
        cov: The covariances with divisor n - 1, as `DataFrame.cov()` gives and papers print.
            One triangle may be NaN, or the rows of a lower triangle may be given as lists.
        means: The means, by name or in the order of `cov`. They are 0 if left out.
        n: The number of cases.
        names: The variables, if `cov` is not a DataFrame.
        sd: Standard deviations, if `cov` holds correlations.
    """

    cov: pd.DataFrame
    means: pd.Series
    n: int

    def __init__(
        self,
        cov: Any,
        means: Any = None,
        n: int | None = None,
        *,
        names: Sequence[str] | None = None,
        sd: Any = None,
    ) -> None:
        matrix = _square(cov, names)
        if sd is not None:
            spread = _by_name(sd, matrix.columns, "sd").to_numpy()
            if not np.allclose(np.diag(matrix), 1) or (spread <= 0).any():
                raise DataError("With sd=, cov must hold correlations and each SD be positive.")
            matrix = matrix * np.outer(spread, spread)
        if not isinstance(n, Real) or not 2 <= float(n) < 2**53 or n != int(float(n)):
            raise DataError(f"Moments needs n, a whole number of cases above 1, not {n!r}.")
        means = np.zeros(len(matrix)) if means is None else means
        object.__setattr__(self, "cov", matrix)
        object.__setattr__(self, "means", _by_name(means, matrix.columns, "means"))
        object.__setattr__(self, "n", int(float(n)))


def _square(cov: Any, names: Sequence[str] | None) -> pd.DataFrame:
    """Return the full symmetric matrix, labelled on both sides."""
    try:
        if isinstance(cov, list | tuple):
            cov = [[*row, *[np.nan] * (len(cov) - len(row))] for row in cov]
        frame = pd.DataFrame(cov).astype(float)
    except (TypeError, ValueError) as error:
        raise DataError(f"cov must be a square table of numbers: {error}") from error
    if frame.empty or frame.shape[0] != frame.shape[1]:
        raise DataError(f"cov must be square, but has shape {frame.shape}.")
    if names is None and isinstance(frame.columns, pd.RangeIndex):
        raise DataError("cov has no variable names. Pass a DataFrame, or add names=.")
    if not isinstance(frame.index, pd.RangeIndex):
        if set(frame.index) != set(frame.columns):
            raise DataError("The rows and columns of cov name different variables.")
        frame = frame.loc[frame.columns] if frame.index.is_unique else frame
    labels = [str(name) for name in (frame.columns if names is None else names)]
    if not len(set(labels)) == len(labels) == len(frame):
        raise DataError(f"cov needs {len(frame)} different names, but has {listed(labels)}.")
    values = frame.to_numpy()
    values = np.where(np.isnan(values), values.T, values)
    scale = np.sqrt(np.abs(np.outer(np.diag(values), np.diag(values))))
    for problem, bad in (
        ("is missing or infinite", ~np.isfinite(values)),
        ("is not a positive variance", np.diag(np.diag(values) <= 0)),
        ("differs between the two triangles", ~np.isclose(values, values.T, 0, 1e-6 * scale)),
    ):
        for row, column in np.argwhere(bad):
            raise DataError(f"The entry of cov for {labels[row]!r}, {labels[column]!r} {problem}.")
    return pd.DataFrame((values + values.T) / 2, index=labels, columns=labels)


def _by_name(values: Any, names: pd.Index, what: str) -> pd.Series:
    try:
        if isinstance(values, Mapping | pd.Series):
            series = pd.Series(values).rename(str).reindex(names).astype(float)
        else:
            series = pd.Series(np.asarray(values, dtype=float), index=names)
    except (TypeError, ValueError) as error:
        raise DataError(f"{what} must hold one number for each of {listed(names)}.") from error
    if not np.isfinite(series).all():
        raise DataError(f"{what} has no finite value for {listed(names[~np.isfinite(series)])}.")
    return series


@dataclass(frozen=True, eq=False)
class Cases:
    """The rows that a fit uses, in the input's order.

    Attributes:
        kept: For each row of the input, whether it is used.
        y: (n, items), NaN where missing.
        x: (n, covariates).
        group: (n,) the index of each case's group.
        dropped: The number of rows left out, by reason.
    """

    kept: Array
    y: Array
    x: Array
    group: Array
    dropped: dict[str, int]

    def members(self, groups: int) -> list[Array]:
        """Return the positions of each group's cases."""
        order = np.argsort(self.group, kind="stable")
        return np.split(order, np.cumsum(np.bincount(self.group, minlength=groups))[:-1])


@dataclass(frozen=True, eq=False)
class Sample:
    """Each group's sufficient statistics, and the cases unless a table was given."""

    groups: tuple[Patterns, ...] = field(repr=False)
    cases: Cases | None = field(default=None, repr=False)

    @classmethod
    def from_frame(
        cls,
        table: ParameterTable,
        frame: pd.DataFrame,
        *,
        group: str | None = None,
        missing: str = "fiml",
    ) -> "Sample":
        """Summarise numeric columns; `group` names the column that holds `table.groups`."""
        cases = select_cases(table, frame, group=group, missing=missing)
        members: Sequence[Array | slice] = (
            cases.members(table.n_groups) if table.n_groups > 1 else [slice(None)]
        )
        groups = []
        for index, rows in enumerate(members):
            y, x = cases.y[rows], cases.x[rows]
            check_variation(table.items + table.covariates, [*y.T, *x.T], where(table, index))
            groups.append(Patterns.of_cases(y, x).compressed())
        return cls(tuple(groups), cases)._checked(table)

    @classmethod
    def from_moments(
        cls, table: ParameterTable, moments: Moments | Mapping[Any, Moments]
    ) -> "Sample":
        """Take a published table, or a mapping from each of `table.groups` to its table."""
        tables = [moments] if isinstance(moments, Moments) else [moments[g] for g in table.groups]
        if len(tables) != table.n_groups:
            raise DataError("Give one Moments for each group: {label: Moments(...), ...}.")
        names = list(table.covariates + table.items)
        groups = []
        for given in tables:
            table.check_columns(given.cov.columns)
            cov = given.cov.loc[names, names].to_numpy()
            if np.linalg.eigvalsh(correlation(cov))[0] < -1e-10:
                raise DataError(
                    "The covariance matrix is not positive definite, so no data can have "
                    "produced it. Look for a typing error, or for pairwise deletion."
                )
            mean, scatter = given.means[names].to_numpy(), cov * (given.n - 1)
            groups.append(Patterns.of_moments(mean, scatter, given.n, len(table.covariates)))
        return cls(tuple(groups))._checked(table)

    def _checked(self, table: ParameterTable) -> "Sample":
        names = table.covariates + table.items
        for index, group in enumerate(self.groups):
            place = where(table, index)
            if group.n <= len(names):
                raise DataError(
                    f"There are {group.n} usable rows{place}, too few for {len(names)} "
                    f"variables. At least {len(names) + 1} are needed."
                )
            check_independent(table.covariates, group.x_cov, place)
            # With missing values, a dependence among few complete cases may be chance.
            if group.observed[0].all() and (group.complete or group.counts[0] > 3 * len(names)):
                check_independent(names, group.moments(0)[1], place)
        return self

    @property
    def n(self) -> int:
        """The number of cases used."""
        return sum(group.n for group in self.groups)

    @property
    def sizes(self) -> list[int]:
        """The number of cases used in each group."""
        return [data.n for data in self.groups]

    @property
    def complete(self) -> bool:
        """Whether no value is missing in the cases used."""
        return all(group.complete for group in self.groups)

    @property
    def dropped(self) -> dict[str, int]:
        """The number of rows left out, by reason."""
        return self.cases.dropped if self.cases else {}

    @property
    def covariate_moments(self) -> CovariateMoments:
        """The covariates' means and covariances, as `row_values` takes them."""
        return {(index, 1): (g.x_mean, g.x_cov) for index, g in enumerate(self.groups)}

    @cached_property
    def saturated(self) -> tuple[Unrestricted, ...]:
        """Each group's model with free means, slopes and covariances."""
        return tuple(saturated(group) for group in self.groups)

    @cached_property
    def independence(self) -> tuple[Unrestricted, ...]:
        """Each group's model with unrelated items, the baseline of CFI and TLI."""
        return tuple(independence(group) for group in self.groups)

    def rough_moments(self, group: int, level: int = 1) -> tuple[Array, Array]:
        """Return a quick mean and covariance of [covariates, items], for starting values."""
        return self.groups[group].rough_moments()

    def size(self, group: int) -> int:
        """Return about how many numbers one evaluation of a group works on."""
        return self.groups[group].present.size

    def scores(
        self, group: int, implied: Sequence[Implied]
    ) -> tuple[Array, list[tuple[Array, Array]]]:
        """Return a group's log-likelihood and its derivatives by the implied moments."""
        filled = complete(self.groups[group], implied[0])
        return filled.log_likelihood(), [filled.scores()]

    def weights(self, group: int, implied: Sequence[Implied]) -> list[Weight]:
        """Return the weight of the expected information, as if no value were missing."""
        data = self.groups[group]
        return [Weight(data.n, invert(implied[0].covariance)[0], data.design.T @ data.design)]


def group_labels(column: pd.Series) -> tuple[object, ...]:
    """Return a grouping column's labels in order of appearance, as lavaan orders them."""
    return tuple(column.dropna().drop_duplicates().tolist())


def select_cases(
    table: ParameterTable,
    frame: pd.DataFrame,
    *,
    group: str | None = None,
    missing: str = "fiml",
    cluster: str | None = None,
) -> Cases:
    """Return the rows that can be used, and count the others by reason."""
    if missing not in MISSING:
        raise ModelError(f"missing must be one of {listed(MISSING)}, not {missing!r}.")
    table.check_columns(frame.columns)
    y = frame[list(table.items)].to_numpy(dtype=float)
    x = frame[list(table.covariates)].to_numpy(dtype=float)
    codes = np.zeros(len(frame), dtype=int)
    if group is not None:
        codes = pd.Index(table.groups, dtype=object).get_indexer(frame[group].astype(object))
    absent = np.isnan(y)
    reasons = {
        "the group is missing": codes < 0,
        "every item is missing": absent.all(axis=1),
        "a covariate is missing": np.isnan(x).any(axis=1),
    }
    if cluster is not None:
        reasons["the cluster is missing"] = frame[cluster].isna().to_numpy()
    if missing == "listwise":
        reasons["an item is missing"] = absent.any(axis=1)
    kept = np.ones(len(frame), dtype=bool)
    dropped = {}
    for reason, rows in reasons.items():
        if count := int((kept & rows).sum()):
            dropped[reason] = count
            kept &= ~rows
    used = kept if dropped else slice(None)
    return Cases(kept, y[used], x[used], codes[used], dropped)


def where(table: ParameterTable, group: int) -> str:
    """Return " in the group 'a'" for a message, or "" if there is one group."""
    return f" in the group {str(table.groups[group])!r}" if table.groups else ""


def check_variation(names: Sequence[str], columns: Sequence[Array], place: str) -> None:
    """Raise a `DataError` for the first column that is empty or constant."""
    if not all(map(len, columns)):
        raise DataError(f"No usable rows are left{place}. Look at the missing values.")
    table = pd.DataFrame(dict(zip(names, columns, strict=True)), copy=False)
    require_variation(table, f"{place} among the rows used")


def check_independent(names: Sequence[str], scatter: Array, place: str) -> None:
    """Raise a `DataError` that names the columns of which one is a combination of the others."""
    varying = np.flatnonzero(np.diag(scatter) > 0)
    values, vectors = np.linalg.eigh(correlation(scatter[np.ix_(varying, varying)]))
    if len(values) and values[0] < 1e-11:
        involved = [names[index] for index in varying[np.abs(vectors[:, 0]) > 1e-4]]
        raise DataError(
            f"The columns {listed(involved)} are linearly dependent{place}: one is a copy or a "
            "combination of the others. Leave one of them out of the model."
        )
