"""Information criteria: leave-one-out cross-validation, WAIC and DIC."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from bsem_stan._types import Array
from bsem_stan.evidence.pareto import smoothed_tail, tail_length
from bsem_stan.evidence.result import Checked
from bsem_stan.inference.draws import Draws
from bsem_stan.inference.fit import Fit
from bsem_stan.inference.problem import Problem
from bsem_stan.inference.threads import one_blas_thread

_BLOCK = 1_000_000  # log-likelihoods in memory at a time
_MOST_CELLS = 200_000_000  # beyond this many, draws are thinned, though never under 1,000
_IN_CACHE = 32_000  # and how many are worked on at a time
_WIDEST = 700.0  # a range of logs whose exponentials a float can hold
_WAIC_LIMIT = 0.4

Scores = tuple[Array, Array, Array]


@runtime_checkable
class Steadied(Protocol):
    """A problem with a second log-likelihood, to which LOO turns where its weights fail."""

    def steadier_log_likelihood(self, draws: Draws, units: Array) -> Array | None:
        """Return that of the listed units with more integrated out; None if nothing more can be."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Criterion(Checked):
    """An estimate of the expected log predictive density (elpd) of new data.

    Attributes:
        kind: "loo" or "waic".
        unit: What is left out, such as "row".
        elpd_i: The elpd of each distinct unit.
        counts: How often each of those occurs in the data.
        p: The effective number of parameters.
        pareto_k: For LOO, each unit's Pareto k; above `good_k` its estimate is poor.
    """

    kind: str
    unit: str
    elpd_i: Array
    counts: Array
    p: float
    n_samples: int
    pareto_k: Array | None = None
    good_k: float = 0.7

    @property
    def elpd(self) -> float:
        """The sum over units; higher is better."""
        return float(self.elpd_i @ self.counts)

    @property
    def se(self) -> float:
        """The standard error of `elpd` over samples of units."""
        return error_of_sum(self.elpd_i, self.counts)

    @property
    def ic(self) -> float:
        """The criterion on the deviance scale, -2 elpd; lower is better."""
        return -2 * self.elpd

    @property
    def largest_k(self) -> float:
        """The largest Pareto k; NaN for WAIC."""
        return math.nan if self.pareto_k is None else float(self.pareto_k.max())

    looic = waic = ic
    elpd_loo = elpd_waic = elpd

    def __float__(self) -> float:
        return self.elpd

    def __repr__(self) -> str:
        name = {"loo": "LOOIC", "waic": "WAIC"}[self.kind]
        tails = "" if self.pareto_k is None else f"; largest Pareto k {self.largest_k:.2f}"
        return self._with_problems(
            f"elpd_{self.kind} {self.elpd:.1f} (standard error {self.se:.1f}), "
            f"p_{self.kind} {self.p:.1f}, {name} {self.ic:.1f}\n"
            f"{self.counts.sum():.0f} units ({self.unit}), {self.n_samples} draws{tails}"
        )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class DIC(Checked):
    """The deviance information criterion; lower is better.

    Attributes:
        pd: The mean deviance less the deviance at the posterior mean.
    """

    mean_deviance: float
    pd: float

    @property
    def dic(self) -> float:
        """The mean deviance plus `pd`."""
        return self.mean_deviance + self.pd

    def __float__(self) -> float:
        return self.dic

    def __repr__(self) -> str:
        figures = f"DIC {self.dic:.1f} (mean deviance {self.mean_deviance:.1f}, pD {self.pd:.1f})"
        return self._with_problems(figures)


def error_of_sum(values: Array, counts: Array) -> float:
    """Return the standard error of the sum of `values`, each taken `counts` times."""
    squares = np.square(values - np.average(values, weights=counts)) @ counts
    return math.sqrt(squares * counts.sum() / max(counts.sum() - 1, 1))


def loo(fit: Fit[Any], leave_out: str | None = None) -> Criterion:
    """Return leave-one-out cross-validation by Pareto-smoothed importance sampling."""
    problem, draws = _pointwise(fit, leave_out)
    unit, counts = problem.units()
    efficiency = np.nanmean(fit.run.convergence.ess_bulk) / len(draws)
    length = tail_length(len(draws), min(efficiency, 1.0))
    elpd, penalty, shape = _by_block(problem, draws, lambda block: psis_scores(block, length))
    good = min(1 - 1 / math.log10(len(draws)), 0.7)
    if isinstance(problem, Steadied):
        failed = np.flatnonzero(shape > good)
        for units in (failed[block] for block in _blocks(len(failed), draws)):
            if (steadier := problem.steadier_log_likelihood(draws, units)) is not None:
                again, _, shape[units] = psis_scores(steadier, length)
                penalty[units] += elpd[units] - again
                elpd[units] = again
    problems = _unconverged(fit)
    if poor := counts[shape > good].sum():
        problems += (
            f"{poor:.0f} of {counts.sum():.0f} units have a Pareto k above {good:.2f}: each moves "
            "the posterior too far for importance sampling, so elpd is likely too high. Find "
            "them in .pareto_k and check them for errors, or compare models by Bayes factor.",
        )
    return Criterion(
        kind="loo",
        unit=unit,
        elpd_i=elpd,
        counts=counts,
        p=float(penalty @ counts),
        n_samples=len(draws),
        pareto_k=shape,
        good_k=good,
        problems=problems,
    )


def waic(fit: Fit[Any], leave_out: str | None = None) -> Criterion:
    """Return the widely applicable information criterion."""
    problem, draws = _pointwise(fit, leave_out)
    unit, counts = problem.units()
    elpd, penalty = _by_block(problem, draws, _waic_scores)
    problems = _unconverged(fit)
    if poor := counts[penalty > _WAIC_LIMIT].sum():
        problems += (
            f"The log-likelihood of {poor:.0f} of {counts.sum():.0f} units has a variance above "
            f"{_WAIC_LIMIT}, where WAIC starts to fail. Use loo().",
        )
    return Criterion(
        kind="waic",
        unit=unit,
        elpd_i=elpd,
        counts=counts,
        p=float(penalty @ counts),
        n_samples=len(draws),
        problems=problems,
    )


def dic(fit: Fit[Any]) -> DIC:
    """Return the deviance information criterion."""
    problem, draws = fit.problem, _thinned(fit.draws, fit.n * fit.problem.row_cost)
    with one_blas_thread():
        mean = -2 * float(problem.total_log_likelihood(draws).mean())
        at_mean = -2 * float(problem.total_log_likelihood(fit.draws.mean())[0])
    problems = _unconverged(fit)
    if not mean >= at_mean:
        problems += (
            "pD is negative: the posterior mean fits worse than a typical draw, as it does when "
            "the posterior is curved or has several modes. Use loo().",
        )
    return DIC(mean_deviance=mean, pd=mean - at_mean, problems=problems)


def psis_scores(log_likelihood: Array, length: int) -> Scores:
    """Return each column's elpd, effective parameters and Pareto k, for a tail of `length`."""
    draws = len(log_likelihood)
    parts = (_importance_weights(rows, length) for rows in _by_unit(log_likelihood))
    lowest, log_mean, body, largest = (np.hstack(part) for part in zip(*parts, strict=True))
    largest = np.ascontiguousarray(largest)
    smoothed, shape = smoothed_tail(largest)
    # A weight times its likelihood is the same for every draw that was not smoothed.
    products = draws - length + (smoothed / largest[1:]).sum(axis=0)
    elpd = lowest + np.log(products / (body + smoothed.sum(axis=0)))
    return elpd, log_mean - elpd, shape


def _importance_weights(rows: Array, length: int) -> tuple[Array, Array, Array, Array]:
    """Return what PSIS needs of each row of log-likelihoods, whose largest weight is set to 1.

    That is its lowest value, its log mean likelihood, the sum of the weights below the tail, and
    a column of the `length + 1` largest weights.
    """
    lowest = rows.min(axis=1)
    weights = lowest[:, None] - rows
    wide = weights.min(axis=1) < -_WIDEST
    weights[wide] = np.maximum(weights[wide], -_WIDEST)
    np.exp(weights, out=weights).partition(-length - 1, axis=1)
    log_mean = lowest + np.log((1 / weights.shape[1] / weights).sum(axis=1))
    log_mean[wide] = _log_mean(rows[wide])
    largest = np.sort(weights[:, -length - 1 :], axis=1)
    return lowest, log_mean, weights[:, :-length].sum(axis=1), largest.T


def _waic_scores(log_likelihood: Array) -> tuple[Array, Array]:
    parts = [(_log_mean(rows), rows.var(axis=1, ddof=1)) for rows in _by_unit(log_likelihood)]
    log_mean, penalty = np.hstack(parts)
    return log_mean - penalty, penalty


def _by_unit(log_likelihood: Array) -> Iterator[Array]:
    """Yield a few columns at a time as rows: every pass over them then stays in the cache."""
    width = max(1, _IN_CACHE // len(log_likelihood))
    for start in range(0, log_likelihood.shape[1], width):
        yield np.ascontiguousarray(log_likelihood[:, start : start + width].T)


def _log_mean(logs: Array) -> Array:
    highest = logs.max(axis=1)
    return highest + np.log(np.exp(logs - highest[:, None]).mean(axis=1))


def _pointwise(fit: Fit[Any], leave_out: str | None) -> tuple[Problem, Draws]:
    problem = fit.problem if leave_out is None else fit.problem.leaving_out(leave_out)
    return problem, _thinned(fit.draws, fit.n * problem.row_cost)


def _thinned(draws: Draws, rows: int) -> Draws:
    most = max(1000, _MOST_CELLS // rows)
    return draws if len(draws) <= most else draws.thinned(most)


def _blocks(units: int, draws: Draws) -> Iterator[slice]:
    width = max(1, _BLOCK // len(draws))
    return (slice(start, start + width) for start in range(0, units, width))


def _by_block(problem: Problem, draws: Draws, score: Callable[[Array], Any]) -> Array:
    """Return `score` of the log-likelihood by draw and unit, taken a block of units at a time."""
    blocks = _blocks(len(problem.units()[1]), draws)
    with one_blas_thread():
        of_units = problem.pointwise(draws)
        return np.hstack([score(of_units(block)) for block in blocks])


def _unconverged(fit: Fit[Any]) -> tuple[str, ...]:
    return () if fit.converged else ("The fit did not converge; see its diagnostics().",)
