"""Stan data for the cases' missing items in a two-level model.

As in `gaps.py`, a case's missing items m follow from the block Omega[m, m] of the within
precision, which the program inverts once for each pattern. What a cluster then needs are sums
over its cases, and those are sparse linear maps of the inverses and of the filled-in residuals.
"""

from typing import Any

import numpy as np

from bsem_stan._types import Array
from bsem_stan.sem.patterns import Patterns


def missing_data(
    rows: Patterns, row_unit: Array, row_weight: Array, kinds: Array, most_rows: int
) -> dict[str, Any]:
    """Return one group's data, with indices from 1. No array is empty.

    Args:
        rows: The contrasts and the weighted means, sorted by pattern; `counts` are of cases.
        row_unit, row_weight: A mean's unit and the root of its cases; 0 for a contrast.
        kinds: (kinds, patterns) a cluster's cases of each pattern, padded as the program has it.
        most_rows: The number of rows, likewise padded.
    """
    absent = ~rows.observed
    size, widths = absent.shape[1], absent.sum(axis=1)
    block_end = np.append(0, np.cumsum(widths**2))
    _, across, down = np.nonzero(absent[:, :, None] & absent[:, None, :])
    gap_row, gap_item = np.nonzero(~rows.present)

    kind, pattern = np.nonzero(kinds)
    lengths = widths[pattern] ** 2
    cell = np.arange(lengths.sum()) + np.repeat(block_end[pattern + 1] - lengths.cumsum(), lengths)
    target = down[cell] + size * (np.repeat(kind, lengths) + len(kinds) * across[cell])
    cases = np.repeat(kinds[kind, pattern], lengths)

    mean_row, mean_item = np.nonzero(np.broadcast_to(row_weight[:, None], rows.present.shape))
    row, item = np.append(mean_row, gap_row), np.append(mean_item, gap_item)
    source = np.append(size * mean_row + mean_item, size * most_rows + np.arange(len(gap_row)))
    return {
        "pattern_count": rows.counts.astype(float),
        "pattern_width": widths,
        "block_end": block_end,
        "block_cell": np.append(down + size * across, 0) + 1,
        "gap_end": np.append(0, np.cumsum(widths * np.bincount(rows.pattern))),
        "gap_cell": np.append(gap_item + size * gap_row, 0) + 1,
        **_sums("unseen", target, cell, cases, len(kinds) * size**2),
        **_sums("total", item + size * row_unit[row], source, row_weight[row], 0),
    }


def _sums(name: str, target: Array, source: Array, weight: Array, least: int) -> dict[str, Array]:
    """Return the arguments of the Stan function `sums`, which adds weighted sources by target."""
    terms = np.flatnonzero(weight)
    terms = terms[np.argsort(target[terms], kind="stable")]
    return {
        f"{name}_source": np.append(source[terms], 0) + 1,
        f"{name}_weight": np.append(weight[terms], 0.0),
        f"{name}_start": np.append(0, np.bincount(target[terms], minlength=least).cumsum()) + 1,
    }
