"""The one way in to every estimator of a marginal likelihood."""

import math
from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from os import PathLike
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from bsem_stan._types import Array
from bsem_stan.errors import ModelError, listed, suggestion
from bsem_stan.evidence import sources
from bsem_stan.evidence.approximations import bic, laplace
from bsem_stan.evidence.bridge import bridge
from bsem_stan.evidence.integrated import integrated_posterior
from bsem_stan.evidence.path import path_sampling
from bsem_stan.evidence.posterior import Posterior
from bsem_stan.evidence.result import Evidence
from bsem_stan.inference.fit import Fit
from bsem_stan.inference.plan import Settings
from bsem_stan.inference.threads import one_blas_thread
from bsem_stan.stan.program import Program

# Each method's options, with their ranges.
_OPTIONS: dict[str, dict[str, tuple[float, float]]] = {
    "bridge": {"target_se": (1e-5, 10), "max_evaluations": (1000, 1e9)},
    "path": {"draws": (100, 100_000)},
    "laplace": {},
    "bic": {},
}

_known: WeakKeyDictionary[Fit[Any], dict[Any, Evidence]] = WeakKeyDictionary()


def marginal_likelihood(
    source: Any,
    data: Any = None,
    *,
    method: str = "bridge",
    stan_file: Any = None,
    log_density: Callable[[Array], float] | None = None,
    lower: Any = None,
    upper: Any = None,
    seed: int | None = None,
    **options: Any,
) -> Evidence:
    """Return the log marginal likelihood, with its error and whether it can be trusted.

    Args:
        source: A fit; or the path of a Stan file, with `data`; or a cmdstanpy fit, with `data`
            and `stan_file`; or draws, with `log_density`.
        data: Stan data, as a dict or a JSON file's path.
        method: "bridge", or as a cross-check "path", "laplace" or "bic".
        log_density: The log prior plus the log-likelihood of one draw, with every constant.
            It gets an array in the order of the draws' columns.
        lower, upper: The bounds of the draws: a number, a list, or a dict by name.
        seed: A fit uses its own by default, and anything else 1.
        options: For "bridge", `target_se` (0.03) and `max_evaluations` of the density
            (500,000). For "path", `draws` in each chain at each power (500).
    """
    _check(method, options)
    own = seed is None and isinstance(source, Fit)
    seed = Settings(seed=1 if seed is None else seed).seed
    rng = source.rng("evidence") if own else np.random.default_rng(seed)
    given = {"data": data, "stan_file": stan_file, "log_density": log_density}
    given |= {"lower": lower, "upper": upper}
    with one_blas_thread():
        if isinstance(source, Fit):
            _only(given, "A fit")
            key = (method, own, seed, *sorted(options.items()))
            if key not in (known := _known.setdefault(source, {})):
                known[key] = _of_fit(source, method, rng, options)
            return known[key]
        if method == "bic":
            raise ModelError("method='bic' needs one of this library's fits. Use 'bridge'.")
        if isinstance(source, str | PathLike):
            _only(given, "A Stan file", "data")
            source, given = sources.user_program(source, data, rng), {}
        if isinstance(source, Program):
            _only(given, "A program")
            if method == "path":
                return path_sampling(source, rng, **options)
            return _estimate(sources.of_program(source, rng), method, rng, options)
        if method == "path":
            raise ModelError("method='path' needs a fit or a Stan file. Use 'bridge'.")
        if hasattr(source, "method_variables"):
            _only(given, "A cmdstanpy fit", "data", "stan_file")
            posterior = sources.of_cmdstan(source, stan_file, data, rng)
        elif log_density is not None:
            _only(given, "A set of draws", "log_density", "lower", "upper")
            posterior = sources.of_draws(source, log_density, lower, upper)
        else:
            raise ModelError(
                f"A {type(source).__name__} has no marginal likelihood by itself. Pass a fit, a "
                "Stan file, a cmdstanpy fit from sample(), or draws with log_density=."
            )
        return _estimate(posterior, method, rng, options)


def _of_fit(
    fit: Fit[Any], method: str, rng: np.random.Generator, options: dict[str, Any]
) -> Evidence:
    sources.require_convergence(fit.diagnostics().problems)
    if method == "bic":
        evidence = bic(fit)
    elif fit.problem.prior_alone is not None:
        if method != "bridge":
            raise ModelError(
                f"This fit samples latent values, which method={method!r} cannot integrate out. "
                "Use method='bridge'."
            )
        evidence = bridge(integrated_posterior(fit), rng, **{"target_se": 0.1, **options})
        evidence = replace(evidence, se=math.hypot(evidence.se, fit.problem.likelihood_error))
    elif method == "path":
        evidence = path_sampling(fit.program, rng, **options)
    else:
        evidence = _estimate(sources.of_fit(fit, rng), method, rng, options)
    refusal = fit.problem.evidence_refusal()
    problems = (*filter(None, [refusal]), *evidence.problems)
    return replace(evidence, outcomes=fit.problem.outcomes(), refusal=refusal, problems=problems)


def _estimate(
    posterior: Posterior, method: str, rng: np.random.Generator, options: dict[str, Any]
) -> Evidence:
    return laplace(posterior) if method == "laplace" else bridge(posterior, rng, **options)


def _only(given: dict[str, Any], what: str, *wanted: str) -> None:
    if extra := [name for name, value in given.items() if value is not None and name not in wanted]:
        raise ModelError(f"{what} takes no {listed(extra)}. Leave that out.")


def _check(method: str, options: dict[str, Any]) -> None:
    if str(method).startswith("harmonic"):
        raise ModelError(
            "The harmonic mean is not offered: its variance is usually infinite, and it barely "
            "depends on the prior. Use method='bridge'."
        )
    if not isinstance(method, str) or method not in _OPTIONS:
        raise ModelError(
            f"method= must be one of {listed(_OPTIONS)}, not {method!r}."
            + suggestion(method, _OPTIONS)
        )
    valid = _OPTIONS[method]
    for name, value in options.items():
        if name not in valid:
            raise ModelError(
                f"method={method!r} has no option {name!r}. It takes {listed(valid) or 'none'}."
            )
        low, high = valid[name]
        whole = name == "draws"
        number = float(value) if isinstance(value, int if whole else Real) else math.nan
        if not low <= number <= high:
            kind = "a whole number" if whole else "a number"
            raise ModelError(f"{name} must be {kind} from {low:g} to {high:g}, not {value!r}.")
