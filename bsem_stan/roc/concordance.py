"""Rank estimates of an AUC, each with the errors that its rows contribute.

An estimate's variance is the sum of its rows' squared `influence`, and the covariance of two
markers' estimates is the sum of the products. Everything takes O(n log n) time.
"""

from dataclasses import dataclass

import numpy as np

from bsem_stan._types import Array


@dataclass(frozen=True, eq=False)
class Concordance:
    """An AUC, and each row's share of its sampling error."""

    auc: float
    influence: Array


def share_below(values: Array, others: Array, weights: Array | None = None) -> Array:
    """Return the weighted share of `others` under each value, a tie counting half."""
    order = np.argsort(others)
    cumulative = np.cumsum(np.r_[0, np.ones(len(others)) if weights is None else weights[order]])
    # Searching for values in order is several times as fast on large samples.
    rising = order if values is others else np.argsort(values)
    under, through = (others[order].searchsorted(values[rising], x) for x in ("left", "right"))
    shares = np.empty(len(values))
    shares[rising] = (cumulative[under] + cumulative[through]) / (2 * cumulative[-1])
    return shares


def delong(score: Array, cases: Array, non_cases: Array) -> Concordance:
    """Return the AUC of two masks of rows, with DeLong's structural components."""
    beaten = share_below(score[cases], score[non_cases])
    beating = 1 - share_below(score[non_cases], score[cases])
    auc = float(beaten.mean())
    influence = np.zeros(len(score))
    for rows, components in ((cases, beaten), (non_cases, beating)):
        size = len(components)
        influence[rows] = (components - auc) / np.sqrt(size * (size - 1)) if size > 1 else np.nan
    return Concordance(auc, influence)


def ordinal(score: Array, grade: Array, penalty: Array) -> Concordance:
    """Return Obuchowski's accuracy: one less the mean penalty of misordered pairs of rows.

    `grade` counts from 0, and `penalty[i, j]` is the loss from confusing grades i < j.
    """
    sizes = np.bincount(grade, minlength=len(penalty))
    pairs = np.triu(np.outer(sizes, sizes), 1)
    accuracy, influence = 1.0, np.zeros(len(score))
    for low, high in zip(*np.nonzero(pairs), strict=True):
        rows = (grade == low) | (grade == high)
        pair = delong(score[rows], grade[rows] == high, grade[rows] == low)
        weight = penalty[low, high] * pairs[low, high] / pairs.sum()
        accuracy -= weight * (1 - pair.auc)
        influence[rows] += weight * pair.influence
    return Concordance(accuracy, influence)


@dataclass(frozen=True, eq=False)
class Censoring:
    """The Kaplan-Meier estimate of censoring. At a tied time, events come first."""

    step: Array  # each row's place among the distinct times
    event: Array
    at_risk: Array
    hazard: Array

    @classmethod
    def estimate(cls, time: Array, event: Array) -> "Censoring":
        """Estimate it from follow-up times and whether each ended in the event."""
        step = np.unique(time, return_inverse=True)[1]
        censored = np.bincount(step, ~event)
        later = len(time) - np.cumsum(np.bincount(step))
        at_risk = np.maximum(later + censored, 1)
        return cls(step, event, at_risk, censored / at_risk)

    def weights(self) -> Array:
        """Return one over the chance of being uncensored just before each row's time."""
        return 1 / np.r_[1, np.cumprod(1 - self.hazard)][self.step]

    def influence(self, errors: Array) -> Array:
        """Return what estimating the weights adds to the errors of a weighted mean."""
        later = (errors.sum() - np.cumsum(np.bincount(self.step, errors))) / self.at_risk
        expected = np.r_[0, np.cumsum(later * self.hazard)]
        return ~self.event * later[self.step] - expected[self.step + ~self.event]


def cumulative_dynamic(score: Array, time: Array, event: Array, horizon: float) -> Concordance:
    """Return the AUC of events by `horizon` against survivors, weighted for censoring."""
    cases, survivors = event & (time <= horizon), time > horizon
    censoring = Censoring.estimate(time, event)
    weights = censoring.weights()[cases]
    beaten = share_below(score[cases], score[survivors])
    beating = 1 - share_below(score[survivors], score[cases], weights)
    auc = float(np.average(beaten, weights=weights))
    influence = np.zeros(len(score))
    influence[cases] = weights * (beaten - auc) / weights.sum()
    influence += censoring.influence(influence)
    influence[survivors] += (beating - auc) / survivors.sum()
    return Concordance(auc, influence)
