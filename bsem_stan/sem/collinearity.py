"""How much wider than usual a default prior must be, where large effects can cancel.

Age and its square, or an intercept and a slope whose times are ages, can each have an effect
of many SDs on a variable that they hardly move together.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from bsem_stan.data.inflation import COVERED, largest_coefficients
from bsem_stan.sem.matrices import correlation
from bsem_stan.sem.ml import Statistics
from bsem_stan.sem.rows import ParameterTable, Row
from bsem_stan.sem.scales import Scales


def widenings(table: ParameterTable, scales: Scales, sample: Statistics) -> dict[str, float]:
    """Return, by name, the factor above 1 by which a row's default prior is widened."""
    sizes = {}
    for level in range(1, len(table.levels) + 1):
        rows = [row for row in table.rows if row.level == level]
        factors = _factor_sizes(rows, scales.at(level).units)
        paths = _path_sizes(table, rows, sample, level)
        for row in rows:
            moved = row.rhs if row.op == "=~" else row.lhs
            sizes[row.name] = factors.get(moved, 1.0) * paths.get((row.lhs, row.op, row.rhs), 1.0)
    return {name: size / COVERED for name, size in sizes.items() if size > COVERED}


def _factor_sizes(rows: list[Row], units: Mapping[str, float]) -> dict[str, float]:
    """Return how many units a factor's SD may be, if it shares its fixed loadings' indicators.

    That is the SD of its least-squares estimate from those indicators, were they unrelated.
    """
    loadings: dict[str, dict[str, float | None]] = defaultdict(dict)
    for row in rows:
        if row.op == "=~" and row.origin == "user" and row.value != 0:
            loadings[row.rhs][row.lhs] = row.value
    fixed = {name: own for name, own in loadings.items() if None not in own.values()}
    factors = sorted({factor for own in fixed.values() for factor in own})
    if not factors:
        return {}
    design = [
        [(own.get(factor) or 0) * units[factor] / units[name] for factor in factors]
        for name, own in fixed.items()
    ]
    return dict(zip(factors, np.linalg.norm(np.linalg.pinv(design), axis=1).tolist(), strict=True))


def _path_sizes(
    table: ParameterTable, rows: list[Row], sample: Statistics, level: int
) -> dict[tuple[str, str, str], float]:
    """Return the largest standardised coefficient that each observed predictor can have.

    That is the root of its variance inflation factor among the outcome's observed predictors.
    """
    variables = table.levels[level - 1]
    place = {name: index for index, name in enumerate(variables.covariates + variables.items)}
    predictors: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        if row.op == "~" and row.free is not None and row.rhs in place:
            predictors[row.lhs].add(row.rhs)
    equations = {outcome: sorted(own) for outcome, own in predictors.items() if len(own) > 1}
    if not equations:
        return {}
    covariances = [sample.rough_moments(group, level)[1] for group in range(table.n_groups)]
    correlations, sizes = correlation(np.mean(covariances, axis=0)), {}
    for outcome, own in equations.items():
        at = [place[name] for name in own]
        largest = largest_coefficients(correlations[np.ix_(at, at)])
        for name, size in zip(own, largest.tolist(), strict=True):
            sizes[outcome, "~", name] = size
    return sizes
