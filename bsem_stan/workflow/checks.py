"""Checks beyond the sampler's own: the classic diagnostics, and power-scaling."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bsem_stan._types import Array
from bsem_stan.errors import ModelError
from bsem_stan.evidence.integrated import IntegratedDensity, prior_density
from bsem_stan.inference.convergence import effective_size
from bsem_stan.inference.fit import Fit
from bsem_stan.inference.threads import one_blas_thread
from bsem_stan.stan.density import Density

SENSITIVE = 0.05
CONFLICT = "prior and data may conflict"
DOMINANT = "the prior outweighs the data"

_POWERS = (0.99, 1.01)
_MOST_DRAWS = 4000


def moving(fit: Fit[Any]) -> pd.Index:
    """Return the names of the parameters that are not fixed."""
    return fit.naming.index[np.ptp(fit.draws.matrix(), axis=0) > 0]


def by_chain(fit: Fit[Any], names: Any) -> Array:
    """Return the named draws with the axes parameter, chain and draw."""
    return fit.draws.matrix(names).T.reshape(len(names), *fit.draws.values.shape[:2])


def classic_diagnostics(fit: Fit[Any]) -> pd.DataFrame:
    """Return each parameter's PSR, lag-1 autocorrelation, and Geweke's z for each chain.

    The PSR is Mplus's, sqrt((W + B) / W); a single chain is cut in two. Geweke's z compares
    the mean of a chain's first tenth with that of its last half.
    """
    names = moving(fit)
    series = by_chain(fit, names)
    count, chains, draws = series.shape
    parts = series if chains > 1 else series[..., draws % 2 :].reshape(count, 2, -1)
    with np.errstate(invalid="ignore", divide="ignore"):
        ratio = parts.mean(axis=2).var(axis=1, ddof=1) / parts.var(axis=2).mean(axis=1)
        columns = {"psr": np.sqrt(1 + ratio), "lag_1": autocorrelation(series, 1)[..., 1].mean(1)}
        for chain in range(chains):
            columns[f"geweke_z_{chain + 1}"] = geweke(series[:, chain])
    return pd.DataFrame(columns, names)


def geweke(series: Array) -> Array:
    """Return Geweke's z for each row; NaN for fewer than 100 draws."""
    draws = series.shape[1]
    if draws < 100:
        return np.full(len(series), np.nan)
    ends = series[:, : draws // 10], series[:, draws // 2 :]
    variances = [end.var(axis=1, ddof=1) / effective_size(end[:, None]) for end in ends]
    return (ends[0].mean(axis=1) - ends[1].mean(axis=1)) / np.sqrt(sum(variances))


def autocorrelation(series: Array, lags: int) -> Array:
    """Return the autocorrelations from lag 0 to `lags` along the last axis."""
    centred = series - series.mean(axis=-1, keepdims=True)
    draws = series.shape[-1]
    sums = [(centred[..., k:] * centred[..., : draws - k]).sum(axis=-1) for k in range(lags + 1)]
    return np.stack(sums, axis=-1) / np.maximum(sums[0], 1e-300)[..., None]


def power_scaling(fit: Fit[Any]) -> pd.DataFrame:
    """Return how much each posterior moves when the prior, or the likelihood, gains weight.

    It reweights the draws as ArviZ does, with no refit. From 0.05 a parameter counts as
    sensitive.
    """
    from arviz_stats.base import array_stats

    if not fit.converged:
        raise ModelError("The fit did not converge, so its draws cannot be reweighted.")
    names = moving(fit)
    chosen = np.linspace(0, len(fit.draws) - 1, min(_MOST_DRAWS, len(fit.draws))).astype(int)
    with one_blas_thread():
        prior, likelihood = log_prior_and_likelihood(fit, chosen)
    usable = np.isfinite(prior + likelihood)
    values = fit.draws.matrix(names)[chosen[usable]].T
    table = pd.DataFrame(index=names)
    for part, log_density in (("prior", prior[usable]), ("likelihood", likelihood[usable])):
        if np.ptp(log_density) < 1e-8:  # a flat prior is the same at every power
            table[part] = 0.0
            continue
        less, more = (np.exp(array_stats.power_scale_lw(log_density, a))[None] for a in _POWERS)
        table[part] = [
            float(array_stats.power_scale_sense(row[None], less, more, *_POWERS)) for row in values
        ]
    verdict = np.where(table["likelihood"] >= SENSITIVE, CONFLICT, DOMINANT)
    return table.assign(diagnosis=np.where(table["prior"] >= SENSITIVE, verdict, ""))


def log_prior_and_likelihood(fit: Fit[Any], chosen: Array) -> tuple[Array, Array]:
    """Return both at the chosen draws, each up to a constant."""
    chains = fit.run.chains
    rows = chains.values.reshape(len(fit.draws), -1)[chosen]
    integrated = fit.problem.prior_alone is not None
    density = (
        prior_density(fit) if integrated else Density(replace(fit.program, plain=None).powered(0))
    )
    prior_only, points = density.program, density.unconstrain(rows)
    with np.errstate(invalid="ignore"):
        prior = density.log_density(points)
        if integrated:
            likelihood = IntegratedDensity(fit, density).log_density(points) - prior
        else:
            likelihood = chains.statistic("lp").ravel()[chosen] - prior
        if "lprior" in chains.columns:
            return rows[:, chains.columns.index("lprior")], likelihood
        # With its declarations alone, a program's density is the Jacobian of its constraints.
        declarations = re.split(r"(?m)^(?:transformed parameters|model) \{", prior_only.code)[0]
        jacobian = Density(replace(prior_only, code=declarations + "model {}")).log_density(points)
        if "log_jacobian" in chains.columns:  # of the program's own change of coordinates
            jacobian += rows[:, chains.columns.index("log_jacobian")]
        return prior - jacobian, likelihood
