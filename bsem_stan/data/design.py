"""From the right-hand side of a formula and a table to a design matrix.

formulaic expands the operators and codes the factors, but sees only placeholders: the variables
are computed by `Expression`, which runs no code from the formula.
"""

import math
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from bsem_stan._types import Array
from bsem_stan.data.expressions import Categories, Expression, tokens
from bsem_stan.data.tables import numeric, select
from bsem_stan.errors import DataError, ModelError, listed

INTERCEPT = "Intercept"
_MOST_GRADES = 10
MOST_COLUMNS = 1000
_HIGHEST_INTERACTION = 12
_RANK_TOLERANCE = 1e-7


def plain_name(name: str) -> str:
    """Return a form of a term's name in which spacing, quotes and R's spellings do not matter."""
    return re.sub(r"[\s`]", "", name).replace("**", "^").replace("(Intercept)", INTERCEPT)


def square_root(matrix: Array) -> Array:
    """Return a square, upper triangular matrix with the same cross-product as `matrix`."""
    root = np.asarray(np.linalg.qr(matrix, mode="r"))
    return np.pad(root, ((0, matrix.shape[1] - len(root)), (0, 0)))


@dataclass(frozen=True)
class Predictors:
    """The right-hand side of a formula, read and checked without data."""

    text: str
    terms: tuple[tuple[Expression, ...], ...]  # the intercept is the empty term
    offsets: tuple[Expression, ...]

    @classmethod
    def parse(cls, text: str) -> "Predictors":
        """Read `a * b + log(x)`, with or without a leading `~`."""
        from formulaic import Formula
        from formulaic.errors import FormulaicError

        text = text.strip().removeprefix("~").strip()
        skeleton, variables = _skeleton(text)
        try:
            expanded = Formula(skeleton or "1")
            terms = [
                tuple(variables[factor.expr] for factor in term.factors if factor.expr != "1")
                for term in expanded
            ]
        except (FormulaicError, KeyError, SyntaxError) as error:
            raise ModelError(
                f"Cannot read the terms {text!r}. Join variables with +, :, * or /, and put "
                "arithmetic inside I()."
            ) from error
        offsets = [term for term in terms if any(part.function == "offset" for part in term)]
        if any(len(term) > 1 for term in offsets):
            raise ModelError(f"An offset cannot be part of an interaction, as it is in {text!r}.")
        kept = tuple(term for term in terms if term not in offsets)
        return cls(text, kept, tuple(term[0] for term in offsets))

    @property
    def variables(self) -> tuple[Expression, ...]:
        """The distinct variables of the terms."""
        return tuple(dict.fromkeys(part for term in self.terms for part in term))

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns of the data that the formula reads."""
        parts = (*self.variables, *self.offsets)
        return tuple(dict.fromkeys(column for part in parts for column in part.columns))

    def design(self, table: pd.DataFrame) -> "Design":
        """Learn levels and transforms from complete rows, and check that the rank is full."""
        for variable in self.variables:
            if variable.columns == (variable.name,):
                _refuse_stray_text(select(table, variable.columns), variable.name)
        state: dict[str, Any] = {}
        matrix, names, terms = _encode(self, table, state)
        design = Design(self, names, terms, matrix, _offset(self, table, state), state)
        _require_full_rank(design)
        return design


@dataclass(frozen=True, eq=False)
class Design:
    """A design matrix, and the encoding that gives the same columns for new rows."""

    predictors: Predictors
    names: tuple[str, ...]  # of the columns: "Intercept", "dose[T.high]", "age"
    terms: dict[str, tuple[int, ...]]  # each term's columns: {"dose": (1, 2)}
    matrix: Array
    offset: Array
    _state: dict[str, Any] = field(repr=False)

    def encode(self, table: pd.DataFrame) -> tuple[Array, Array]:
        """Return the design matrix and the offset of new rows."""
        matrix, _, _ = _encode(self.predictors, table, self._state)
        return matrix, _offset(self.predictors, table, self._state)


def _skeleton(text: str) -> tuple[str, dict[str, Expression]]:
    """Return the formula with a placeholder for each variable, and what each stands for."""
    found = tokens(text)
    placeholders: dict[Expression, str] = {}
    pieces: list[str] = []
    position = 0
    while position < len(found):
        first = last = found[position]
        position += 1
        if first[0] == ".":
            raise ModelError("'.' is not supported in a formula: list the predictors by name.")
        if first.lastgroup in ("name", "quoted") or first[0] == "{":
            called = first.lastgroup == "name" and text[first.end() :].lstrip().startswith("(")
            depth = int(first[0] == "{")
            while depth or (called and last is first):
                last = found[position]
                depth += (last[0] in ("(", "{")) - (last[0] in (")", "}"))
                position += 1
            variable = Expression.parse(text[first.start() : last.end()].strip("{}"))
            pieces.append(placeholders.setdefault(variable, f"v{len(placeholders)}v"))
        elif first.lastgroup == "number" or first[0] in (*"+-*/:^()", "**", "%in%"):
            pieces.append(first[0])
        else:
            raise ModelError(
                f"{first[0]!r} has no meaning in {text!r}. Put a column's name in backquotes if "
                "it holds symbols, and a comparison inside I()."
            )
    skeleton = " ".join(pieces)
    # Expansion doubles with each factor, so refuse before formulaic tries.
    orders = [int(power) for power in re.findall(r"(?:\^|\*\*) (\d+)", skeleton)]
    orders += [part.count(" * ") + 1 for part in skeleton.split("+")]
    if max(orders) > _HIGHEST_INTERACTION:
        raise ModelError(f"Interactions of over {_HIGHEST_INTERACTION} variables are refused.")
    return skeleton, {key: variable for variable, key in placeholders.items()}


def _refuse_stray_text(table: pd.DataFrame, name: str) -> None:
    """Refuse a file's column of numbers that a few cells of text would turn into a factor."""
    if "file_rows" not in table.attrs or not pd.api.types.is_string_dtype(table[name].dtype):
        return
    counts = table[name].value_counts()
    if len(counts) <= _MOST_GRADES and counts.index.str.contains(r"\d").all():  # 1, 2 and "3+"
        return
    numbers = pd.to_numeric(counts.index, errors="coerce").notna()
    if counts[numbers].sum() > counts.sum() / 2:
        try:
            numeric(table, [name])
        except DataError as error:
            raise DataError(f"{error} If its values are labels, write factor({name}).") from None


def _offset(predictors: Predictors, table: pd.DataFrame, state: dict[str, Any]) -> Array:
    return sum((part.evaluate(table, state) for part in predictors.offsets), np.zeros(len(table)))


def _fix_levels(name: str, values: pd.Categorical, state: dict[str, Any]) -> pd.Categorical:
    """Give the values the levels that the first table had."""
    values = values.remove_unused_categories()
    levels = state.setdefault(f"levels of {name}", values.categories)
    if len(levels) < 2:
        raise DataError(f"The factor {name!r} has only the level {listed(levels)}; remove it.")
    if len(unseen := values.categories.difference(levels, sort=False)):
        raise DataError(
            f"{name!r} has the level {listed(unseen)}, which the fitted data did not have. "
            f"Its levels are {listed(levels)}."
        )
    return pd.Categorical.from_codes(levels.get_indexer(values.categories)[values.codes], levels)


def _encode(
    predictors: Predictors, table: pd.DataFrame, state: dict[str, Any]
) -> tuple[Array, tuple[str, ...], dict[str, tuple[int, ...]]]:
    from formulaic import Formula
    from formulaic.errors import FormulaicError
    from formulaic.transforms import C

    if not predictors.terms:
        return np.empty((len(table), 0)), (), {}
    keys = {variable: f"v{k}v" for k, variable in enumerate(predictors.variables)}
    context, widths = {}, {}
    for variable, key in keys.items():
        value = variable.evaluate(table, state)
        is_factor = isinstance(value, Categories)
        if state.setdefault(f"kind of {variable.name}", is_factor) != is_factor:
            was = "numbers" if is_factor else "a factor"
            raise DataError(f"{variable.name!r} was {was} in the fitted data, but is not here.")
        widths[variable] = len(value) if isinstance(value, dict) else 1
        if is_factor:
            values = _fix_levels(variable.name, value.values, state)
            widths[variable] = len(values.categories) - 1
            value = C(pd.Series(values), value.contrast, levels=list(values.categories))
        context[key] = value

    labels = [":".join(part.name for part in term) or INTERCEPT for term in predictors.terms]
    sizes = [math.prod(widths[part] for part in term) for term in predictors.terms]
    if sum(sizes) > MOST_COLUMNS:
        raise DataError(
            f"The term {labels[int(np.argmax(sizes))]!r} has {max(sizes)} columns, and a design "
            f"may have {MOST_COLUMNS} in all. If it should be a number, look for text in it."
        )
    written = [":".join(keys[part] for part in term) or "1" for term in predictors.terms]
    try:
        built = Formula(written).get_model_matrix(
            pd.DataFrame(index=range(len(table))), context, output="numpy", na_action="ignore"
        )
    except (FormulaicError, ValueError, AttributeError, TypeError) as error:
        raise DataError(f"Cannot code the factors of {predictors.text!r}: {error}") from error

    shown = {key: variable.name for variable, key in keys.items()}
    spec: Any = built.model_spec
    names = tuple(
        re.sub(r"(?:^|(?<=:))v\d+v", lambda key: shown.get(key[0], key[0]), name)
        for name in spec.column_names
    )
    if len(set(names)) < len(names):
        repeated = {name for name in names if names.count(name) > 1}
        raise DataError(f"Two coefficients would be named {listed(repeated)}; rename the column.")
    terms = dict(zip(labels, map(tuple, spec.term_indices.values()), strict=True))
    return np.asarray(built, dtype=float), names, terms


def _require_full_rank(design: Design) -> None:
    rows, width = design.matrix.shape
    if width > rows:
        raise DataError(
            f"{design.predictors.text!r} has {width} coefficients but the data have {rows} "
            "complete rows. Remove terms."
        )
    if not width:
        return
    matrix = design.matrix.copy()
    if () in design.predictors.terms:
        # Without its level, a predictor such as a date is not mistaken for the intercept.
        matrix[:, 1:] -= matrix[0, 1:].copy()
    lengths = np.linalg.norm(matrix, axis=0)
    triangle = square_root(matrix / np.where(lengths > 0, lengths, 1))
    redundant = np.flatnonzero(np.abs(np.diag(triangle)) < _RANK_TOLERANCE)
    if not len(redundant):
        return
    column = redundant[0]
    weights = np.linalg.solve(triangle[:column, :column], triangle[:column, column])
    sources = [design.names[k] for k in np.flatnonzero(np.abs(weights) > 1e-6)]
    term = next(label for label, columns in design.terms.items() if column in columns)
    cause = f"is a linear combination of {listed(sources)}" if sources else "is constant"
    raise DataError(
        f"The design is rank deficient: {design.names[column]!r} {cause}. "
        f"Remove the term {term!r}, or merge levels that have no rows."
    )
