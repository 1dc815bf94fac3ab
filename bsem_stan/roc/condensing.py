"""A few weighted rows that have the likelihood of very many values of one marker."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import ndtr

from bsem_stan._types import Array
from bsem_stan.roc.study import MANY_ROWS, People, Study

_NORMAL_SCORES = np.arange(-6, 6, 0.005)  # of the first bins' edges
_SURROUNDINGS = np.linspace(-6, 7, 27)  # a bin and six on either side, in its own widths
_MOST_HALVINGS = 40


def condensed(study: Study) -> People:
    """Return the rows for Stan: the study's own, or two for each narrow bin of a lone marker.

    The two are the bin's Gauss rule, which sums every cubic exactly. A log density is so nearly
    cubic within a bin that a million rows' log-likelihood changes by under 0.001.
    """
    people = study.people
    if len(study.markers) != 1 or study.stepped[0] or len(people.count) <= MANY_ROWS:
        return people
    count, seen = people.count, ~np.isnan(people.scores[:, 0])
    values = np.nan_to_num(people.scores[:, 0])
    places = np.searchsorted(_edges(values[seen], count[seen]), values, side="right")
    others = [people.results, people.diagnosis, people.population, people.offset]
    keys = pd.DataFrame(
        np.column_stack([places, seen, *others, people.risk_factors, people.covariates])
    )
    bins = keys.groupby(list(keys), dropna=False).ngroup().to_numpy()
    size = np.bincount(bins, count)
    if 4 * len(size) >= len(count):  # as with a continuous covariate
        return people

    mean = np.bincount(bins, count * values) / size
    variance, third = (np.bincount(bins, count * (values - mean[bins]) ** k) / size for k in (2, 3))
    lean = np.divide(third, 2 * variance, out=np.zeros(len(size)), where=variance > 0)
    reach = np.sqrt(variance + lean**2)
    upper = (1 - np.divide(lean, reach, out=np.zeros(len(size)), where=reach > 0)) / 2
    example = np.tile(np.unique(bins, return_index=True)[1], 2)
    nodes = np.r_[mean + lean - reach, mean + lean + reach]
    return replace(
        people.take(example),
        count=np.r_[size * (1 - upper), size * upper],
        scores=np.where(seen[example], nodes, np.nan)[:, None],
    )


def _edges(values: Array, count: Array) -> Array:
    """Return edges such that the values' density is nearly even in and around each bin.

    A log density bends sharply only where the data do, as beside a narrow class or a gap.
    """
    order = np.argsort(values)
    values, below = values[order], np.r_[0, np.cumsum(count[order])]
    ranks = np.searchsorted(below[1:], below[-1] * ndtr(_NORMAL_SCORES))
    edges = np.unique(values[np.r_[0, ranks, -1]])
    for _ in range(_MOST_HALVINGS):
        widths = np.diff(edges)
        marks = edges[:-1, None] + widths[:, None] * _SURROUNDINGS
        people = np.diff(below[np.searchsorted(values, marks)])
        mean = people.mean(axis=1)
        uneven = np.ptp(people, axis=1) > 0.1 * mean + 6 * np.sqrt(mean)  # by more than chance
        halved = uneven & (np.diff(np.searchsorted(values, edges)) > 2)
        if not halved.any():
            break
        edges = np.union1d(edges, (edges[:-1] + widths / 2)[halved])
    return edges
