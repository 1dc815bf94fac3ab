"""Turning columns of text into numbers, without a guess that could change a value."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bsem_stan.data.grid import SAMPLE_ROWS, Grid
from bsem_stan.errors import DataError

_OTHER_MARK = {".": ",", ",": "."}
_NOT_A_NUMBER = ["NA", "NaN", "nan"]
_BLANKS = "[ \u00a0\u202f'’]"


def _plain(mark: str) -> str:
    return rf"[-+]?(\d+[{mark}]?\d*|[{mark}]\d+)([eE][-+]?\d+)?"


def _grouped(mark: str, separator: str | None = None) -> str:
    separator = separator or f"[{_OTHER_MARK[mark]}]"
    return rf"[-+]?[1-9]\d{{0,2}}({separator}\d{{3}})+([{mark}]\d*)?"


def _matching(cells: Any, pattern: str) -> Any:
    return np.asarray(pc.match_substring_regex(cells, f"^({pattern})$"))


@dataclass(frozen=True, eq=False)
class _Column:
    """A column's distinct cells, which are far fewer than its rows when it holds ratings.

    Attributes:
        at: For each row, the position of its cell in `cells`.
        reads: For each decimal mark, the cells that are numbers under it.
    """

    name: str
    cells: pa.Array
    at: Any
    absent: Any
    reads: Mapping[str, Any]

    @classmethod
    def of(cls, name: str, column: Any, codes: list[str]) -> "_Column":
        encoded = column.combine_chunks().dictionary_encode()
        cells = encoded.dictionary
        signed = pc.replace_substring(cells, "−", "-")
        reads = {
            mark: _matching(
                signed, "|".join([_plain(mark), _grouped(mark), _grouped(mark, _BLANKS)])
            )
            for mark in ".,"
        }
        absent = np.asarray(pc.is_in(cells, pa.array(["", *codes, *_NOT_A_NUMBER])))
        return cls(name, cells, np.asarray(encoded.indices), absent, reads)

    @property
    def numeric(self) -> bool:
        """Whether most of the cells that are filled hold numbers."""
        numbers = (self.reads["."] | self.reads[","]) & ~self.absent
        return 2 * numbers[self.at].sum() >= (~self.absent)[self.at].sum()

    def evidence(self, mark: str) -> int:
        """Return how many rows hold a number only if `mark` is the decimal mark."""
        return int((self.reads[mark] & ~self.reads[_OTHER_MARK[mark]])[self.at].sum())

    def first(self, cells: Any) -> int:
        """Return the first row that holds one of the chosen cells."""
        return int(cells[self.at].argmax())


def to_table(
    grid: Grid, codes: Mapping[str | None, list[Any]] | None, decimal: str | None
) -> pd.DataFrame:
    """Return the grid with its numbers read. A column with a stray text cell stays text.

    `attrs["file_rows"]` then tells where in the file the first such cell lies.
    """
    words = [_missing_words(codes or {}, name) for name in grid.names]
    values, columns = {}, {}
    for j, (name, cells) in enumerate(zip(grid.names, grid.columns, strict=True)):
        if decimal != "," and (floats := _long_decimals(cells, words[j])) is not None:
            values[j] = floats
        else:
            columns[j] = _Column.of(name, cells, words[j])
    numeric = {j: column for j, column in columns.items() if column.numeric}
    shown = {mark for mark in ".," for column in numeric.values() if column.evidence(mark)}
    marks, strays = "".join(shown | {"."} if values else shown), {}
    for j, column in columns.items():
        if j not in numeric:
            values[j] = _words(column, words[j])
            continue
        mark = decimal or _decimal_mark(column, marks, grid)
        stray = ~column.reads[mark] & ~column.absent
        if stray.any():
            row = column.first(stray)
            strays[str(row)] = f"{grid.rows[row]} of the file"
        values[j] = _numbers(column, mark, stray)
    table = pd.DataFrame(dict(sorted(values.items()))).set_axis(grid.names, axis=1)
    if strays:
        table.attrs["file_rows"] = strays
    return table


def _long_decimals(cells: Any, codes: list[str]) -> Any:
    """Return a column of numbers such as 0.1234, which leave no doubt; None for any other.

    Such cells seldom repeat, so examining each distinct one would take many times as long.
    """
    if not _matching(cells[:SAMPLE_ROWS], r"-?\d*[.]\d{4,}").any():
        return None
    absent = pc.is_in(cells, pa.array(["", *codes, *_NOT_A_NUMBER]))
    try:
        floats = pc.cast(pc.if_else(absent, None, cells), pa.float64())
    except pa.ArrowInvalid:
        return None
    return floats.to_numpy() if pc.all(pc.is_finite(floats)).as_py() else None


def _missing_words(codes: Mapping[str | None, list[Any]], name: str) -> list[str]:
    """Return the cells that mean missing. The code "" says that NA is a word like any other."""
    given = [str(code) for code in (*codes.get(None, []), *codes.get(name, []))]
    return given if "" in given else [*given, "NA"]


def _decimal_mark(column: _Column, in_file: str, grid: Grid) -> str:
    """Return the column's decimal mark; refuse a cell such as 1,234 that could be read two ways."""
    doubtful = {
        mark: _matching(column.cells, rf"[-+−]?[1-9]\d{{0,2}}[{mark}]\d{{3}}") for mark in ".,"
    }
    own = {mark: column.evidence(mark) for mark in ".,"}
    if any(own.values()):
        mark = max(own, key=own.__getitem__)
        # Among decimals, the other mark is as likely a slip as a separator of thousands.
        proof = _matching(column.cells, _grouped(mark)) & ~doubtful[_OTHER_MARK[mark]]
        doubt = doubtful[_OTHER_MARK[mark]] & ~proof.any()
    elif len(in_file) == 1:
        mark = in_file
        whole = (_matching(column.cells, r"[-+]?\d+")).any() or grid.marks != "."
        doubt = doubtful["."] & (mark == "," and not whole)
    else:
        mark = "."
        doubt = doubtful[","] | (doubtful["."] & (grid.marks != "." or bool(in_file)))
    if doubt.any():
        row = column.first(doubt)
        cell = column.cells[column.at[row]].as_py()
        raise DataError(
            f"Row {grid.rows[row]} of column {column.name!r} holds {cell!r}, which may mean "
            f"{re.sub('[.,]', '', cell)} or a number with three decimals. Give the file's decimal "
            "mark with decimal='.' or decimal=','."
        )
    return mark


def _numbers(column: _Column, mark: str, stray: Any) -> Any:
    bare = pc.replace_substring_regex(column.cells, f"{_BLANKS}|[{_OTHER_MARK[mark]}]|^[+]", "")
    bare = pc.replace_substring(pc.replace_substring(bare, ",", "."), "−", "-")
    if stray.any():
        return _spread(column, pc.if_else(stray, column.cells, bare), column.absent)
    bare = pc.if_else(column.absent, None, bare)
    floats = pc.cast(bare, pa.float64()).to_numpy(zero_copy_only=False)
    if not (_matching(column.cells, r"[-+]?\d+") | column.absent).all():
        return floats[column.at]
    present = floats[~column.absent]
    padded = _matching(column.cells, r"0\d+").any() and len(np.unique(present)) < len(present)
    if padded or np.abs(present).max(initial=0) >= 2**53:  # as numbers, two identifiers would merge
        return _spread(column, column.cells, column.absent)
    return floats[column.at] if column.absent.any() else floats.astype(np.int64)[column.at]


def _words(column: _Column, codes: list[str]) -> Any:
    absent = np.asarray(pc.is_in(column.cells, pa.array(["", *codes])))
    true, false = (_matching(column.cells, f"(?i:{word})") for word in ("true", "false"))
    if (true | false | absent).all():
        return np.where(absent, np.nan, true)[column.at] if absent.any() else true[column.at]
    # A label pasted with a no-break space looks the same, and must not become another group.
    return _spread(column, pc.replace_substring(column.cells, "\u00a0", " "), absent)


def _spread(column: _Column, cells: Any, absent: Any) -> pd.Series:
    return pc.if_else(absent, None, cells).take(column.at).to_pandas()
