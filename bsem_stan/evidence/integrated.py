"""The marginal likelihood of a fit whose program samples latent values.

Thousands of those are too many for bridge sampling. The family's own log-likelihood integrates
them out, and with the prior's program it gives the density of the other parameters.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from bsem_stan._types import Array
from bsem_stan.errors import ModelError
from bsem_stan.evidence.function_density import FunctionDensity
from bsem_stan.evidence.posterior import Posterior, patched
from bsem_stan.inference.draws import Draws
from bsem_stan.inference.fit import Fit
from bsem_stan.stan.density import Density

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


def prior_density(fit: Fit[Any]) -> Density:
    """Return the density of `Problem.prior_alone`, which reads the leading columns of the draws."""
    if fit.problem.program.code != fit.program.code:
        raise ModelError("This fit was sampled by another version's program. Fit the model again.")
    # Coordinates that an optimiser chose may differ on another machine; the draws use the saved.
    alone = fit.problem.prior_alone
    data = {key: fit.program.data.get(key, value) for key, value in alone.data.items()}
    return Density(replace(alone, data=data | {"likelihood_power": 0.0}))


def integrated_posterior(fit: Fit[Any]) -> Posterior:
    """Return the posterior, from no more draws than a costly density needs."""
    prior, values = prior_density(fit), fit.run.chains.values
    stride = max(1, len(fit.draws) // max(_FEWEST_DRAWS, _DRAWS_PER_PARAMETER * prior.size))
    draws = patched(prior.unconstrain(values[:, ::stride]))
    return Posterior(IntegratedDensity(fit, prior), draws, searched=False)
