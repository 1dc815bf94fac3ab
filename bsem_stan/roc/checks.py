"""The posterior predictive check of a BROC model."""

from itertools import combinations

import numpy as np
import pandas as pd

from bsem_stan._types import Array
from bsem_stan.inference.draws import describe
from bsem_stan.roc.concordance import share_below
from bsem_stan.roc.likelihood import Classes, replicate
from bsem_stan.roc.marker import mean_and_sd
from bsem_stan.roc.study import People, Study

_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)


def predictive_check(study: Study, classes: Classes, rng: np.random.Generator) -> pd.DataFrame:
    """Return each statistic's observed value, its replicates' range, and its mid p value."""
    observed = pd.Series(_statistics(study, study.people))
    replicates = (
        replicate(study, classes.take(slice(draw, draw + 1)), study.people, rng)[0]
        for draw in range(len(classes))
    )
    values = np.array([list(_statistics(study, people).values()) for people in replicates])
    table = describe(values, observed.index.rename(["statistic", "of"]))
    above = np.sign(np.round(values - observed.to_numpy(), 12)).mean(axis=0)
    table = table.assign(observed=observed, p=(1 + above) / 2)
    return table[["observed", "median", "lower", "upper", "p"]]


def rank_correlation(first: Array, second: Array, count: Array) -> float:
    """Return Spearman's correlation in the rows that have both, or 0 if it has no value."""
    seen = ~np.isnan(first + second)
    if not seen.any():
        return 0.0
    ranks = np.column_stack([share_below(x, x, count[seen]) for x in (first[seen], second[seen])])
    mean, sd = mean_and_sd(ranks, count[seen])
    covariance = np.average((ranks - mean).prod(axis=1), weights=count[seen])
    return float(covariance / sd.prod()) if sd.min() > 1e-12 else 0.0


def _statistics(study: Study, people: People) -> dict[tuple[str, str], float]:
    """Return what tests each result's distribution, and the assumption of unrelated errors."""
    outcomes = dict(zip(study.model.outcomes, study.outcomes(people).T, strict=True))
    statistics: dict[tuple[str, str], float] = {}
    for name, values in outcomes.items():
        seen = ~np.isnan(values)
        count = people.count[seen]
        if name in study.model.markers:
            found = np.quantile(values[seen], _QUANTILES, weights=count, method="inverted_cdf")
            statistics |= {
                (f"{q:.0%} quantile", name): x for q, x in zip(_QUANTILES, found, strict=True)
            }
        else:
            statistics["share positive", name] = np.average(values[seen], weights=count)
    for first, second in combinations(outcomes, 2):
        correlation = rank_correlation(outcomes[first], outcomes[second], people.count)
        statistics["rank correlation", f"{first}, {second}"] = correlation
    return statistics
