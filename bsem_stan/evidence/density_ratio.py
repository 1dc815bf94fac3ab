"""The Savage-Dickey Bayes factor for one value of one parameter."""

import copy
import math
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from bsem_stan._types import Array
from bsem_stan.errors import ModelError, listed, suggestion
from bsem_stan.evidence.bayes_factors import BayesFactor, refusals, require_comparable
from bsem_stan.evidence.ratio import variance_of_mean
from bsem_stan.inference.fit import Fit
from bsem_stan.inference.plan import Settings
from bsem_stan.inference.threads import one_blas_thread
from bsem_stan.stan.density import maximise
from bsem_stan.stan.engines import Embedded

_FEWEST_BEYOND = 20
_LARGEST_SE = 0.2
_REACH = 5  # bandwidths


def savage_dickey(
    fit: Fit[Any], name: str, value: float = 0.0, *, draws: int = 5000
) -> BayesFactor:
    """Return the Bayes factor of a fit's model over the same model with `name` at `value`.

    It is the prior density at `value` over the posterior density there. Both are estimated
    from new runs of `draws` in each chain.
    """
    if not isinstance(fit, Fit) or not isinstance(value, Real) or not math.isfinite(value):
        raise ModelError("savage_dickey needs a fit, a parameter's name and a finite value.")
    require_comparable({"this model": fit})
    if refused := refusals({"this model": fit}):
        raise ModelError(refused[0])
    free = [
        n
        for n, spread in zip(fit.draws.names, np.ptp(fit.draws.matrix(), 0), strict=True)
        if spread
    ]
    if name not in free:
        raise ModelError(
            f"{name!r} is not a free parameter.{suggestion(name, free)} "
            f"The model has {listed(free)}."
        )
    seed = int(fit.rng("savage-dickey").integers(2**31))
    runs = [_sampled(fit, power, Settings(seed=seed + power, draws=draws)) for power in (0, 1)]
    prior, posterior = (run.draws[name].reshape(-1, draws) - value for run in runs)
    # A value that no draw of either run passes is a bound, such as 0 for an SD.
    sides = [side for side in (-1, 1) if (side * prior > 0).any() or (side * posterior > 0).any()]
    (above, prior_variance), (below, posterior_variance) = (
        _log_density_at_zero(sample, sides, f"{what} of {name!r} at {value:g}")
        for sample, what in ((prior, "prior"), (posterior, "posterior"))
    )
    se = math.sqrt(prior_variance + posterior_variance)
    problems = [
        f"Sampling the {what} did not converge. " + " ".join(run.diagnostics().problems)
        for run, what in zip(runs, ("prior", "posterior"), strict=True)
        if not run.converged
    ]
    if se > _LARGEST_SE:
        problems.append(f"The standard error is {se:.2g}. Raise draws=, or use bs.bayes_factor.")
    sides_named = (f"a free {name}", f"{name} = {value:g}")
    return BayesFactor(log_bf=above - below, se=se, sides=sides_named, problems=tuple(problems))


def _sampled(fit: Fit[Any], power: int, settings: Settings) -> Fit[Any]:
    problem = copy.copy(fit.problem)
    if not power:
        problem.program = replace(problem.program.powered(0), start_at_mode=False)
    with one_blas_thread():
        return fit.model.sample(problem, settings, Embedded())


def _log_density_at_zero(chains: Array, sides: list[int], what: str) -> tuple[float, float]:
    """Return the log density at 0 and its variance, by local likelihood (Loader 1996).

    A quadratic is fitted to the log density near 0. That is exact for a normal, even in its
    tail, and holds at a bound, where a kernel estimate would be half the truth.
    """
    spread = min(chains.std(), float(np.ptp(np.quantile(chains, [0.25, 0.75]))) / 1.349)
    # At a bound the fit sees one side only, so it looks twice as far.
    width = 1.4 / len(sides) * spread * chains.size ** (-1 / 9)
    near = [np.count_nonzero((side * chains > 0) & (side * chains < 2 * width)) for side in sides]
    if min(near) < _FEWEST_BEYOND:
        raise ModelError(
            f"Too few draws lie near the value to estimate the {what}: the evidence against it "
            "is strong, or the prior rules it out. Fit the model with that value fixed, and use "
            "bs.bayes_factor."
        )

    def basis(at: Array) -> tuple[Array, Array]:
        return np.stack([np.ones_like(at), at, at**2]), np.exp(-(at**2) / 2) * (abs(at) < _REACH)

    nodes, masses = np.polynomial.legendre.leggauss(40)
    grid, kernel = basis(np.concatenate([side * (nodes + 1) * _REACH / 2 for side in sides]))
    kernel = kernel * np.tile(masses, len(sides)) * _REACH / 2
    powers, weights = basis(np.clip(chains / width, -_REACH, _REACH))
    scores = powers * weights / weights.mean()
    moments = scores.mean(axis=(1, 2))

    def likelihood(coefficients: Array) -> tuple[float, Array]:
        fitted = kernel * np.exp(coefficients @ grid)
        return coefficients @ moments - fitted.sum(), moments - grid @ fitted

    best = maximise(likelihood, np.zeros(3), 500)
    information = grid * kernel * np.exp(best @ grid) @ grid.T
    influence = np.tensordot(np.linalg.inv(information)[0], scores, 1)
    return best[0] + math.log(weights.mean() / width), variance_of_mean(influence)
