"""Finding the table in a sheet of text cells: below any title, and above any notes."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bsem_stan._types import Array
from bsem_stan.errors import DataError

MAX_BYTES = 2 << 30
MAX_COLUMNS = 20_000
MAX_CELLS = 250_000_000
SAMPLE_ROWS = 200  # the header is looked for among this many

NUMERAL = re.compile(r"[-+−]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")
_SUMMARY = re.compile(
    r"((grand|sub) ?)?(totals?|sum|means?|average|sd|summe|gesamt|mittelwert|合计|总计|平均值?):?",
    re.IGNORECASE,
)


def require_size(rows: int, columns: int, most: int = MAX_CELLS) -> None:
    """Refuse a table beyond the stated limits."""
    if columns > MAX_COLUMNS or rows * columns > most:
        raise DataError(
            f"It has more than {MAX_COLUMNS:,} columns or {most:,} cells. "
            "Keep only the columns you need."
        )


@dataclass(frozen=True)
class Layout:
    """What the user said about where the table lies."""

    names: tuple[str, ...] | None = None
    header: int | None = None
    footer: int | None = None

    @classmethod
    def of(cls, names: str | Iterable[str] | None, header: Any, footer: Any) -> Self:
        """Return the checked options."""
        for option, value, least in (("header", header, 1), ("footer", footer, 0)):
            if value is not None and (type(value) is not int or value < least):
                raise DataError(f"{option}= must be a whole number from {least}, not {value!r}.")
        if isinstance(names, str):
            words = re.sub(r"\s*-\s*", "-", names).replace(",", " ").replace(";", " ").split()
            names = [name for word in words for name in _expanded(word)]
        return cls(None if names is None else tuple(map(str, names)), header, footer)

    def find(self, sample: Sequence[Sequence[str]]) -> tuple[Sequence[str], int]:
        """Return the columns' names, and how many of the first rows hold no data."""
        if self.header is not None:
            if self.header > len(sample) or not any(sample[self.header - 1]):
                raise DataError(f"header={self.header} names an empty row.")
            return self.names or sample[self.header - 1], self.header
        if self.names is not None:
            first = next((i for i, row in enumerate(sample) if any(row)), 0)
            return self.names, first + (tuple(sample[first]) == self.names)
        # Under its names, Qualtrics writes a row of questions and a row of its own identifiers.
        if len(sample) > 2 and any(cell.startswith('{"ImportId":') for cell in sample[2]):
            return sample[0], 3
        at = _header_row(sample)
        return sample[at], at + 1


def _expanded(word: str) -> list[str]:
    """Return y1, y2, y3 for Mplus's "y1-y3"."""
    found = re.fullmatch(r"(.*?)(\d+)-\1(\d+)", word)
    if not found or int(found[2]) > int(found[3]):
        return [word]
    require_size(0, int(found[3]) - int(found[2]))
    return [f"{found[1]}{i:0{len(found[2])}}" for i in range(int(found[2]), int(found[3]) + 1)]


def _header_row(sample: Sequence[Sequence[str]]) -> int:
    filled = [sum(map(bool, row)) for row in sample]
    numbers = [sum(bool(NUMERAL.fullmatch(cell)) for cell in row) for row in sample]
    counts = [count for count in filled if count]
    if not counts:
        raise DataError("It is empty.")
    usual = np.median(counts[len(counts) // 2 :])
    wide = [i for i, count in enumerate(filled) if count > usual / 2]
    for position, row in enumerate(wide):
        if not numbers[row]:
            continue
        if position:
            # Labels or units may follow the names; a title is as wide only over one column.
            above = wide[:position]
            return above[-1] if max(filled) == 1 else max(above, key=filled.__getitem__)
        # Names such as 2019 are numbers, but some other name is text above a column of numbers.
        below = [sample[i] for i in wide[1:]]
        if sum(_heads_numbers(cell, j, below) for j, cell in enumerate(sample[row])) > 0:
            return row
        break
    if any(numbers):
        raise DataError(
            "No row of column names was found. Give them in order with names=, as in "
            "names='id y1-y6', or give the number of their row with header=."
        )
    return wide[0]


def _heads_numbers(cell: str, column: int, below: Sequence[Sequence[str]]) -> bool:
    others = [row[column] for row in below if column < len(row) and row[column]]
    text = any(map(str.isalpha, cell)) and not NUMERAL.fullmatch(cell) and cell != "NA"
    return text and bool(others) and all(map(NUMERAL.fullmatch, others))


@dataclass(frozen=True, eq=False)
class Grid:
    """A table whose cells are still text.

    Attributes:
        rows: The number of each row in the file, from 1.
        marks: The decimal marks that the program that saved it may have used.
    """

    names: list[str]
    columns: list[pa.ChunkedArray]
    rows: Array
    marks: str = "."

    @classmethod
    def of(
        cls, names: Sequence[str], columns: Sequence[Any], rows: Array, layout: Layout, marks: str
    ) -> Self:
        """Return the grid without empty rows, unnamed empty columns or the footer."""
        columns = [pc.utf8_trim_whitespace(column) for column in columns]
        filled = np.zeros(len(rows), int)
        kept = {}
        for j, column in enumerate(columns):
            present = np.asarray(pc.not_equal(column, ""))
            filled += present
            if names[j] or present.any():
                kept[j] = " ".join(names[j].splitlines()) or f"column {j + 1}"
        used = np.flatnonzero(filled)
        if layout.footer is None:
            used = _above_notes(used, filled, columns, rows)
        else:
            used = used[: max(len(used) - layout.footer, 0)]
        if not len(used):
            raise DataError("It has no rows of data.")
        gaps = used[-1] >= len(used)  # without any, a slice saves copying every cell
        cells = [columns[j].take(used) if gaps else columns[j][: len(used)] for j in kept]
        return cls(list(kept.values()), cells, rows[used], marks)


def _above_notes(used: Array, filled: Array, columns: Sequence[Any], rows: Array) -> Array:
    """Return `used` without the notes under the table, and refuse a row of totals."""

    def first_cell(i: int) -> tuple[Any, str]:
        return next((column, column[i].as_py()) for column in columns if column[i].as_py())

    def only_here(column: Any, text: str) -> bool:
        return pc.sum(pc.equal(column, text)).as_py() == 1

    end = len(used)
    while len(columns) > 1 and end > max(1, len(used) - 20) and filled[used[end - 1]] == 1:
        column, text = first_cell(used[end - 1])
        if column is not columns[0] or " " not in text:
            break
        end -= 1
    for i in used[max(end - 3, 0) : end]:
        column, text = first_cell(i)
        if _SUMMARY.fullmatch(text) and only_here(column, text):
            raise DataError(
                f"Row {rows[i]} starts with {text!r}, so it seems to sum up the others. Leave it "
                f"out with footer={(used >= i).sum()}, or keep it with footer=0."
            )
    return used[:end]
