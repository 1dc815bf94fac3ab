"""Data drawn from a model, at given values or from its prior."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from bsem_stan.data.tables import as_table
from bsem_stan.errors import ConvergenceWarning, ModelError, listed, suggestion
from bsem_stan.inference.convergence import convergence
from bsem_stan.inference.diagnostics import diagnose
from bsem_stan.inference.draws import Draws
from bsem_stan.inference.fit import Fit
from bsem_stan.inference.model import Model, name_draws
from bsem_stan.inference.plan import Run, Sampler, Settings
from bsem_stan.inference.problem import Problem
from bsem_stan.inference.threads import one_blas_thread
from bsem_stan.stan.density import Density
from bsem_stan.stan.engines import Embedded
from bsem_stan.stan.program import Program

MAX_ROWS = 10_000_000
MAX_REPLICATIONS = 100_000

# A converged run has an ESS of 1,000, so this many evenly spaced draws are as good as independent.
_INDEPENDENT_DRAWS = 250
_SKETCH_DRAWS, _SKETCH_ESS = 500, 25

# The possible values of a parameter, by the last word of its variable's name.
_RANGES = {
    **dict.fromkeys(["variance", "sd", "sigma", "shape"], (0, math.inf)),
    **dict.fromkeys(["prevalence", "sensitivity", "specificity"], (0, 1)),
    "correlation": (-1, 1),
}

Values: TypeAlias = Mapping[str, float] | pd.Series | Fit[Any]


def simulate(
    model: Model[Any],
    data: Any,
    values: Values | None = None,
    *,
    n: int | None = None,
    seed: int | None = None,
) -> pd.DataFrame:
    """Return one data set drawn from `model`.

    Args:
        data: A number of rows, or a table whose covariates, groups and missing cells are kept.
        values: A value for each free parameter, by its name in `parameters()`, or a fit whose
            posterior means serve. Left out, the values are drawn from the prior.
        n: A number of rows to draw from those of `data`.

    The result's `attrs["values"]` holds the parameters' values.
    """
    seed = chosen_seed(seed)
    with one_blas_thread():
        problem = bind_design(model, data, n, seed)
        truth = prior_draws(problem, 1, seed) if values is None else given(problem, values)
        return draw_data(problem, truth, np.random.default_rng([seed, 1]))


def prior_predictive(
    model: Model[Any], data: Any, draws: int = 100, *, seed: int | None = None
) -> list[pd.DataFrame]:
    """Return `draws` data sets shaped like `data`, each from its own draw of the prior."""
    seed = chosen_seed(seed)
    require_count("draws", draws, MAX_REPLICATIONS)
    with one_blas_thread():
        problem = bind_design(model, data, None, seed)
        truths, rng = prior_draws(problem, draws, seed), np.random.default_rng([seed, 1])
        return [draw_data(problem, truths.take([i]), rng) for i in range(draws)]


def chosen_seed(seed: int | None) -> int:
    """Return `seed` once checked, or a new one."""
    return (Settings() if seed is None else Settings(seed=seed)).seed


def derived_seed(*parts: int) -> int:
    """Return a seed that depends on `parts` alone."""
    return int(np.random.default_rng(parts).integers(2**31))


def require_count(name: str, value: object, most: int) -> None:
    """Refuse anything but a whole number from 1 to `most`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= most:
        raise ModelError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}.")


def bind_design(model: Model[Any], data: Any, n: int | None, seed: int) -> Problem:
    """Return `model` bound to the rows that simulated data sets will have."""
    # [seed, 0] would repeat the numbers of default_rng(seed), from which a design may be drawn.
    rng = np.random.default_rng([seed, 6])
    if isinstance(data, Real):
        require_count("The number of rows", data, MAX_ROWS)
        data = pd.DataFrame(index=range(int(data)))  # type: ignore[call-overload]
    design = as_table(data)
    if n is not None:
        require_count("n", n, MAX_ROWS)
        # Every row is used before any is used again, so groups keep their shares.
        rows = np.sort(np.resize(rng.permutation(len(design)), n if len(design) else 0))
        design = design.iloc[rows].reset_index(drop=True)
    return model.bind(model.scaffold(design, rng))


def prior_run(problem: Problem, seed: int) -> Run:
    """Return a converged run of `problem` with its likelihood switched off."""
    return _prior_sampler(problem, problem.program.powered(0), Settings(seed=seed)).run()


def prior_sketch(problem: Problem, seed: int) -> Draws:
    """Return enough draws of the prior to plot, at a small part of a fit's cost."""
    # A prior's parameters are nearly independent, so a dense metric would only add to the cost.
    program = replace(problem.program.powered(0), dense_up_to=0)
    sampler = _prior_sampler(problem, program, Settings(seed=seed, chains=1))
    starts, tuning, warmup = sampler.start()
    chains = sampler.sample(starts, replace(tuning, max_depth=6), warmup, _SKETCH_DRAWS)
    draws = sampler.name(chains, sampler.rng)
    if np.nanmin(convergence(draws.values).ess_bulk, initial=np.inf) >= _SKETCH_ESS:
        return draws
    return prior_run(problem, seed).draws


def _prior_sampler(problem: Problem, program: Program, settings: Settings) -> Sampler:
    return Sampler(Density(program), Embedded(), settings, name=partial(name_draws, problem))


def prior_draws(problem: Problem, count: int, seed: int) -> Draws:
    """Return nearly independent draws of the prior. Asking for more leaves the first unchanged."""
    blocks, problems = [], []
    for block in range(math.ceil(count / _INDEPENDENT_DRAWS)):
        block_seed = derived_seed(seed, 2, block)
        run = prior_run(problem, block_seed)
        order = np.random.default_rng([block_seed, *b"prior draws"]).permutation(_INDEPENDENT_DRAWS)
        blocks.append(run.draws.thinned(_INDEPENDENT_DRAWS).matrix()[order])
        if not run.mixed(_INDEPENDENT_DRAWS):
            problems.append(diagnose(run, Settings(), None).figures)
    if problems:
        warnings.warn(
            f"The prior could not be sampled well ({problems[0]}), so these draws may miss part "
            "of it. Very vague priors do this: choose firmer ones.",
            ConvergenceWarning,
            stacklevel=3,
        )
    return Draws(tuple(problem.parameters.index), np.concatenate(blocks)[None, :count])


def given(problem: Problem, values: Values) -> Draws:
    """Return the user's values as a draw, with fixed and tied rows filled in.

    A derived row is NaN unless it is given.
    """
    probe = _probe(problem)
    names = list(probe.names)
    free = problem.parameters.index[problem.parameters["prior"] != ""]
    if isinstance(values, Fit):
        values = {name: values.draws[name].mean() for name in free if name in values.draws}
    if not isinstance(values, Mapping | pd.Series):
        raise ModelError(f"values= must be a dict of names and numbers, or a fit, not {values!r}.")
    # Rows that agree in every draw of the probe are tied, and rows that never move are fixed.
    tie = {name: probe[name].tobytes() for name in names}
    known = {tie[name]: probe[name][0] for name in names if np.ptp(probe[name]) == 0}
    plain = {"".join(name.split()): name for name in names}
    for key, value in values.items():
        name = key if key in tie else plain.get("".join(str(key).split()))
        if name is None:
            hint = suggestion(key, names) or f" Its free parameters are {listed(free, most=60)}."
            raise ModelError(f"values= has {key!r}, which is not a parameter of this model.{hint}")
        if not isinstance(value, Real) or not math.isfinite(value):
            raise ModelError(f"The value of {name!r} must be a finite number, not {value!r}.")
        kind = problem.parameters.loc[name, "variable"].rpartition("_")[2]
        low, high = _RANGES.get(kind, (-math.inf, math.inf))
        if not low <= float(value) <= high:
            raise ModelError(f"{name!r} must lie from {low} to {high}, so it cannot be {value}.")
        if not math.isclose(known.setdefault(tie[name], value), value, abs_tol=1e-12):
            raise ModelError(
                f"{name!r} cannot be {value}: the model fixes it at, or ties it to, "
                f"{known[tie[name]]:g}. Leave it out of values=, or change the model."
            )
    if missing := [name for name in free if tie[name] not in known]:
        raise ModelError(f"values= needs a number for {listed(missing, most=60)} too.")
    return Draws(probe.names, np.array([[[known.get(tie[name], np.nan) for name in names]]], float))


def _probe(problem: Problem) -> Draws:
    """Return a few draws in which every parameter that can move does."""
    program = replace(problem.program.powered(0), start_at_mode=False)
    sampler = _prior_sampler(problem, program, Settings(seed=0))
    starts, tuning, _ = sampler.start()
    chains = sampler.sample(starts, replace(tuning, max_depth=1), 0, 2)
    return sampler.name(chains, sampler.rng)


def draw_data(problem: Problem, truth: Draws, rng: np.random.Generator) -> pd.DataFrame:
    """Return a data set at the single draw `truth`, which it records in its `attrs`."""
    try:
        with np.errstate(invalid="raise"):
            table = problem.simulate(truth, rng)
    except (ValueError, FloatingPointError) as error:
        if isinstance(error, ModelError):
            raise
        raise ModelError(
            f"No data can be drawn at these values ({error}). Check that variances are positive, "
            "probabilities lie between 0 and 1, and correlations are possible together."
        ) from error
    values = zip(truth.names, truth.matrix()[0].tolist(), strict=True)
    table.attrs["values"] = {name: value for name, value in values if not math.isnan(value)}
    return table
