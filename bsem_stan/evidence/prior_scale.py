"""A Bayes factor as the spread of a prior varies."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from numbers import Real
from typing import Any

import pandas as pd

from bsem_stan.errors import ModelError, listed, suggestion
from bsem_stan.evidence.bayes_factors import bayes_factor
from bsem_stan.inference.fit import Fit
from bsem_stan.inference.threads import one_blas_thread
from bsem_stan.priors import Prior
from bsem_stan.stan.engines import Embedded


def bayes_factor_curve(
    first: Fit[Any],
    second: Fit[Any],
    key: str,
    scales: Iterable[float | Prior] = (0.25, 0.5, 1, 2, 4),
) -> pd.DataFrame:
    """Return the Bayes factor of `first` over `second` under wider and narrower priors.

    Each model that has a prior under `key` is fitted again, so shared priors stay shared.

    Args:
        key: A key of `priors=`, or "cross_loadings" or "residual_covariances".
        scales: Factors by which to multiply the prior's spread, or priors to put in its place.
    """
    if not (isinstance(first, Fit) and isinstance(second, Fit)):
        raise ModelError("bayes_factor_curve needs two fits. Call model.fit(data) first.")
    scales = list(scales) if isinstance(scales, Iterable) else [scales]
    if not scales or not all(
        isinstance(s, Prior) or (isinstance(s, Real) and s > 0) for s in scales
    ):
        raise ModelError(f"scales= must list positive numbers or priors, not {scales!r}.")
    base = bayes_factor(first, second)
    changes = [[_changes(fit, key, scale) for fit in (first, second)] for scale in scales]
    if not any(changes[0]):
        valid = list(dict.fromkeys([*_priors(first), *_priors(second)]))
        raise ModelError(
            f"Neither model has a prior under {key!r}.{suggestion(key, valid)} "
            f"Valid keys: {listed(valid, most=60)}."
        )
    rows = []
    for scale, (for_first, for_second) in zip(scales, changes, strict=True):
        result = (
            base
            if scale == 1
            else bayes_factor(_refit(first, for_first), _refit(second, for_second))
        )
        priors = ", ".join(dict.fromkeys(map(str, [*for_first.values(), *for_second.values()])))
        if result.problems:
            warnings.warn(f"Under {priors}: " + " ".join(result.problems), stacklevel=2)
        figures = ("log_bf", "se", "bf", "interpretation", "reliable")
        rows.append({"prior": priors} | {name: getattr(result, name) for name in figures})
    labels = [str(scale) if isinstance(scale, Prior) else scale for scale in scales]
    return pd.DataFrame(rows, pd.Index(labels, name="scale"))


def _priors(fit: Fit[Any]) -> dict[str, Prior]:
    locations, spreads = fit.problem.priors_in_force()
    return {**locations, **spreads, **fit.model.given_priors()}


def _changes(fit: Fit[Any], key: str, scale: Any) -> dict[str, Prior]:
    """Return the priors to set in one model: that of `key`, or of each parameter of its class."""
    priors = _priors(fit)
    members = fit.naming.index[fit.naming["variable"] == key]
    keys = [name for name in dict.fromkeys([key, *members]) if name in priors]
    return {k: scale if isinstance(scale, Prior) else priors[k].widened(scale) for k in keys}


def _refit(fit: Fit[Any], priors: dict[str, Prior]) -> Fit[Any]:
    if not priors:
        return fit
    model = fit.model
    for key, prior in priors.items():
        model = model.with_prior(key, prior)
    with one_blas_thread():
        return model.sample(model.bind(fit.data), replace(fit.settings, draws=None), Embedded())
