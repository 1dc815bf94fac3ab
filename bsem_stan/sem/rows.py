"""The parameter table: one row for each parameter of a model, fixed or free."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import pandas as pd

from bsem_stan.errors import suggestion
from bsem_stan.sem.expressions import Expression
from bsem_stan.sem.syntax import Syntax, parameter_name
from bsem_stan.sem.tokens import Token

LEVELS = ("within", "between")
MINOR = ("cross_loading", "residual_covariance")  # origins that only a prior identifies


@dataclass(frozen=True, slots=True)
class Row:
    """One parameter.

    Attributes:
        group: Index into the table's groups; 0 for one group and for `:=` rows.
        level: 1, or 2 in the between part of a two-level model.
        free: Index into the vector of distinct free parameters; None if fixed or defined.
        value: The fixed value. NaN for a covariate's own moments, which the data supply.
        prior: The text inside `prior("...")`, which `prior_token` points at.
        origin: "user", "default", "cross_loading" or "residual_covariance".
        family: The class that `group_equal` knows the row by, such as "loadings".
            "covariates" for a covariate's own moments and "defined" for `:=`.
    """

    name: str
    lhs: str
    op: str
    rhs: str
    group: int = 0
    level: int = 1
    label: str | None = None
    free: int | None = None
    value: float | None = None
    start: float | None = None
    prior: str | None = None
    origin: str = "default"
    family: str = ""
    prior_token: Token | None = field(default=None, repr=False)
    expression: Expression | None = field(default=None, repr=False)

    @property
    def is_variance(self) -> bool:
        """Whether the row is a variance or a residual variance."""
        return self.op == "~~" and self.lhs == self.rhs

    @property
    def suffix(self) -> str:
        """What the name says of the row's group and level."""
        return self.name.removeprefix(parameter_name(self.lhs, self.op, self.rhs))


@dataclass(frozen=True)
class Variables:
    """The variables of one level: modelled, conditioned on, and latent."""

    items: tuple[str, ...]
    covariates: tuple[str, ...]
    factors: tuple[str, ...]


@dataclass(frozen=True)
class ApproximateSet:
    """The rows (indices, in group order) of one parameter that is nearly equal across groups."""

    family: str
    name: str
    rows: tuple[int, ...]


@dataclass(frozen=True)
class ParameterTable:
    """A model's parameters in lavaan's order, with `:=` rows last.

    Attributes:
        groups: The groups' labels; empty for a single group.
        levels: The variables of each level; one entry unless the model has two levels.
        labels: The row that each label in a `:=` expression stands for.
        categories: The number of categories of each ordered item.
    """

    rows: tuple[Row, ...] = field(repr=False)
    groups: tuple[object, ...]
    levels: tuple[Variables, ...]
    approximate: tuple[ApproximateSet, ...]
    labels: dict[str, int] = field(repr=False)
    categories: dict[str, int]
    kind: str
    std_lv: bool
    syntax: Syntax = field(repr=False)

    @cached_property
    def items(self) -> tuple[str, ...]:
        """The observed variables that the model explains."""
        return unique(name for level in self.levels for name in level.items)

    @cached_property
    def covariates(self) -> tuple[str, ...]:
        """The observed variables that the model conditions on."""
        return unique(name for level in self.levels for name in level.covariates)

    @cached_property
    def factors(self) -> tuple[str, ...]:
        """The latent variables."""
        return unique(name for level in self.levels for name in level.factors)

    @property
    def n_groups(self) -> int:
        """The number of groups, at least 1."""
        return max(1, len(self.groups))

    @cached_property
    def free_rows(self) -> tuple[int, ...]:
        """The index of the first row of each distinct free parameter."""
        first: dict[int, int] = {}
        for index, row in enumerate(self.rows):
            if row.free is not None:
                first.setdefault(row.free, index)
        return tuple(first[free] for free in range(len(first)))

    @property
    def n_free(self) -> int:
        """The number of distinct free parameters."""
        return len(self.free_rows)

    def frame(self) -> pd.DataFrame:
        """Return the naming columns of every row, indexed by name."""
        groups = self.groups or (None,)
        frame = pd.DataFrame(
            [
                (row.lhs, row.op, row.rhs, row.level, row.label or "", row.free is not None)
                for row in self.rows
            ],
            columns=["lhs", "op", "rhs", "level", "label", "free"],
            index=pd.Index([row.name for row in self.rows], name="name"),
        )
        labels = [None if row.op == ":=" else groups[row.group] for row in self.rows]
        frame.insert(3, "group", pd.Series(labels, index=frame.index, dtype=object))
        return frame if len(self.levels) > 1 else frame.drop(columns="level")

    def check_columns(self, columns: Iterable[object]) -> None:
        """Raise a `ModelError` at the first observed variable that is not a column."""
        check_columns(self.syntax, columns)


def unique(names: Iterable[str]) -> tuple[str, ...]:
    """Return each name once, in order of first appearance."""
    return tuple(dict.fromkeys(names))


def block_suffix(groups: tuple[object, ...], group: int, level: int | None = None) -> str:
    """Return what follows a name to tell its group and level, such as " [girls, within]"."""
    block = [str(groups[group])] if len(groups) > 1 else []
    block += [LEVELS[level - 1]] if level else []
    return f" [{', '.join(block)}]" if block else ""


def observed_names(syntax: Syntax) -> dict[str, Token]:
    """Return the columns that a model needs, each with its first mention."""
    factors = {(term.lhs, term.level) for term in syntax.terms if term.op == "=~"}
    found: dict[str, Token] = {}
    for term in syntax.terms:
        mentions = [(term.lhs, term.lhs_token), (term.rhs, term.rhs_token)]
        for name, token in mentions[: 1 if term.op in ("~1", "|") else 2]:
            if (name, term.level) not in factors:
                found.setdefault(name, token)
    return found


def check_columns(syntax: Syntax, columns: Iterable[object]) -> None:
    """Raise a `ModelError` that points at the first observed variable that is not a column."""
    present = dict.fromkeys(map(str, columns))
    for name, token in observed_names(syntax).items():
        if name not in present:
            factors = [term.lhs for term in syntax.terms if term.op == "=~"]
            raise token.error(
                f"uses {name!r}, which is not a column of the data.",
                suggestion(name, [*present, *factors]),
            )
