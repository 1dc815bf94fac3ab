"""Tables as CSV, Markdown and LaTeX, in which users' names stay text."""

import csv
import html
import re
from os import PathLike
from pathlib import Path

import pandas as pd

from bsem_stan.data.writing import replacing
from bsem_stan.errors import ModelError, listed
from bsem_stan.inference.summary import formatted

_LINE, _LONGEST_CELL = 90, 45  # in characters; a column with a longer cell is wrapped
_LATEX = {
    **{char: "\\" + char for char in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After the \\ that ends a row, these would be read as its options.
    "[": "{[}",
    "*": "{*}",
}


def flat(table: pd.DataFrame | pd.Series) -> pd.DataFrame:
    """Return a table whose index has become columns, under one row of names."""
    table = table.to_frame(table.name or "value") if isinstance(table, pd.Series) else table
    labels = table.index.to_frame(index=False)
    joined = pd.concat([labels, table.reset_index(drop=True)], axis=1)
    names = [" ".join(map(str, n)) if isinstance(n, tuple) else str(n) for n in table.columns]
    return joined.set_axis([*(str(name or "") for name in table.index.names), *names], axis=1)


def cells(table: pd.DataFrame | pd.Series) -> tuple[list[str], list[list[str]], list[bool]]:
    """Return the names, the rows as text, and whether each column holds numbers."""
    columns = [column for _, column in flat(table).items()]
    text = [formatted(column.to_frame()).iloc[:, 0] for column in columns]
    rows = [list(row) for row in zip(*text, strict=True)]
    return [c.name for c in columns], rows, [c.dtype.kind in "fiu" for c in columns]


def to_csv(table: pd.DataFrame | pd.Series) -> str:
    """Return CSV at full precision. Text that a spreadsheet would evaluate gets an apostrophe."""

    def inert(cell: object) -> object:
        risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if risky else cell

    safe = flat(table).astype(object).map(inert).rename(columns=inert)
    # Where the separator is a semicolon, only quotes keep "a;=1+1" in one cell.
    return safe.to_csv(index=False, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)


def to_markdown(table: pd.DataFrame | pd.Series) -> str:
    """Return a pipe table."""

    def line(row: list[str]) -> str:
        plain = (html.escape(" ".join(cell.split()), quote=False) for cell in row)
        return "| " + " | ".join(re.sub(r"([\\`*_\[\]|~$])", r"\\\1", c) for c in plain) + " |\n"

    names, rows, numeric = cells(table)
    rule = "|" + "|".join("---:" if number else ":---" for number in numeric) + "|\n"
    return line(names) + rule + "".join(map(line, rows))


def to_latex(table: pd.DataFrame | pd.Series) -> str:
    """Return a `tabular` that needs the package booktabs."""

    def line(row: list[str]) -> str:
        escaped = (" ".join(cell.split()).translate(str.maketrans(_LATEX)) for cell in row)
        return " & ".join(re.sub(r"^-(?=\d)", "$-$", cell) for cell in escaped) + " \\\\\n"

    names, rows, numeric = cells(table)
    lengths = [max(map(len, column)) for column in zip(names, *rows, strict=True)]
    wrapped = [length for length in lengths if length > _LONGEST_CELL]
    left = _LINE - sum(length for length in lengths if length <= _LONGEST_CELL) - 3 * len(names)
    paragraph = f"p{{{max(0.25, left / _LINE / max(len(wrapped), 1)):.2f}\\linewidth}}"
    alignment = "".join(
        "r" if number else paragraph if length > _LONGEST_CELL else "l"
        for number, length in zip(numeric, lengths, strict=True)
    )
    return (
        f"\\begin{{tabular}}{{{alignment}}}\n\\toprule\n{line(names)}\\midrule\n"
        f"{''.join(map(line, rows))}\\bottomrule\n\\end{{tabular}}\n"
    )


WRITERS = {".csv": to_csv, ".md": to_markdown, ".tex": to_latex}


def table_path(path: str | PathLike[str]) -> Path:
    """Return `path` if its ending names a format."""
    if Path(path).suffix.lower() not in WRITERS:
        raise ModelError(f"A table's file must end in one of {listed(WRITERS)}, not {str(path)!r}.")
    return Path(path)


def write_table(table: pd.DataFrame | pd.Series, path: str | PathLike[str]) -> Path:
    """Write a table, such as `fit.parameters()`, to a .csv, .md or .tex file."""
    target = table_path(path)
    if not isinstance(table, pd.DataFrame | pd.Series):
        raise ModelError(
            f"write_table takes a DataFrame, such as fit.parameters(), not {type(table).__name__}."
        )
    suffix = target.suffix.lower()
    # Excel reads a CSV as UTF-8 only if it starts with a byte-order mark.
    content = WRITERS[suffix](table).encode("utf-8-sig" if suffix == ".csv" else "utf-8")
    with replacing(target) as file:
        file.write(content)
    return target
