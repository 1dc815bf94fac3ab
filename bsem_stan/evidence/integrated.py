"""The marginal likelihood of a fit whose program samples latent values.

Thousands of those are too many for bridge sampling. The family's own log-likelihood integrates
them out, and with the prior's program it gives the density of the other parameters.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from bsem_stan._types import Array
from bsem_stan.evidence.function_density import FunctionDensity
from bsem_stan.evidence.posterior import Posterior, patched
from bsem_stan.inference.draws import Draws
from bsem_stan.inference.fit import Fit
from bsem_stan.stan.density import Density, variables

_DRAWS_PER_PARAMETER, _FEWEST_DRAWS = 25, 1000


class IntegratedDensity(FunctionDensity):
    """The log posterior density of a fit's parameters, on the sampler's scale."""

    def __init__(self, fit: Fit[Any], prior: Density) -> None:
        self.problem, self.prior, self.size = fit.problem, prior, prior.size
        self.rng = fit.rng("integrated density")

    def log_density(self, points: Array) -> Array:
        """Return the log density of each row; minus infinity where the prior is 0."""
        logs = self.prior.log_density(points)
        if (inside := np.isfinite(logs)).any():
            values, _ = self.problem.named_draws(self.prior.outputs(points[inside]), self.rng)
            draws = Draws(tuple(self.problem.parameters.index), values[None])
            logs[inside] += self.problem.total_log_likelihood(draws)
        return logs


class _PriorAlone(Density):
    """The density of `Problem.prior_alone`, whose coordinates need not be those of the fit."""

    def __init__(self, fit: Fit[Any]) -> None:
        super().__init__(fit.problem.prior_alone)
        self.problem, self.columns = fit.problem, fit.run.chains.columns

    def unconstrain(self, rows: Array) -> Array:
        """Return this program's point for each row of the fit's output."""
        stan = variables(self.columns, rows.reshape(-1, rows.shape[-1]))
        points = np.full((*rows.shape[:-1], self.size), np.nan)
        for at, values in zip(
            np.ndindex(rows.shape[:-1]), self.problem.prior_values(stan), strict=True
        ):
            with suppress(RuntimeError):  # rounding put it on a bound
                points[at] = self.point(values)
        return points


def prior_density(fit: Fit[Any]) -> Density:
    """Return the density of the parameters' prior, without the latent values."""
    return _PriorAlone(fit)


def integrated_posterior(fit: Fit[Any]) -> Posterior:
    """Return the posterior, from no more draws than a costly density needs."""
    prior, values = prior_density(fit), fit.run.chains.values
    stride = max(1, len(fit.draws) // max(_FEWEST_DRAWS, _DRAWS_PER_PARAMETER * prior.size))
    draws = patched(prior.unconstrain(values[:, ::stride]))
    return Posterior(IntegratedDensity(fit, prior), draws, searched=False)
