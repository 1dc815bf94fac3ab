"""Simulation studies: many data sets drawn from a model, and a fit of each."""

import shutil
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from numbers import Real
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from bsem_stan._types import Array
from bsem_stan.errors import DataError, EngineError, ModelError
from bsem_stan.inference.convergence import convergence
from bsem_stan.inference.draws import Draws
from bsem_stan.inference.fit import Fit
from bsem_stan.inference.model import Model
from bsem_stan.inference.summary import Section, Summary
from bsem_stan.inference.threads import one_blas_thread
from bsem_stan.stan.toolchain import home
from bsem_stan.workflow import simulation
from bsem_stan.workflow.runner import Sampling, Shelf, run_all

LOG_LIKELIHOOD = "log-likelihood"

_ESTIMATES = ["mean", "median", "sd", "lower", "upper"]
_MOST_RANK_DRAWS = 200


class Summarised:
    """A result that prints as its summary, in a terminal and in a notebook."""

    def summary(self) -> Summary:
        """Return the results as text, which a notebook shows as HTML."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


@dataclass(frozen=True, eq=False, repr=False)
class Study(Summarised):
    """The fits of a simulation study.

    Attributes:
        results: A row for each replication and parameter, with its `truth` and its posterior.
        replications: A row for each replication: its `seed`, whether it `converged`, and the
            `error` if its data could not be fitted.
        level: The probability of the intervals.
    """

    results: pd.DataFrame
    replications: pd.DataFrame
    level: float

    def parameters(self, *, converged_only: bool = False) -> pd.DataFrame:
        """Return each parameter's bias, coverage and power, with their Monte Carlo errors."""
        rows = self.results
        if converged_only:
            rows = rows[rows["replication"].map(self.replications["converged"])]
        known = rows["truth"].notna()
        error = rows["mean"] - rows["truth"]
        groups = rows.assign(
            error=error,
            square=error**2,
            covered=rows["truth"].between(rows["lower"], rows["upper"]).astype(float).where(known),
            found=(rows["lower"] > 0) | (rows["upper"] < 0),
        ).groupby("parameter", sort=False)
        coverage, power, count = groups["covered"].mean(), groups["found"].mean(), groups.size()
        columns = {
            "truth": groups["truth"].mean(),
            "estimate": groups["mean"].mean(),
            "bias": groups["error"].mean(),
            "bias_se": groups["error"].sem(),
            "empirical_sd": groups["mean"].std(),
            "posterior_sd": groups["sd"].mean(),
            "rmse": np.sqrt(groups["square"].mean()),
            "coverage": coverage,
            "coverage_se": np.sqrt(coverage * (1 - coverage) / count),
            "power": power,
            "power_se": np.sqrt(power * (1 - power) / count),
        }
        return pd.DataFrame(columns).rename_axis(index=None)

    def summary(self) -> Summary:
        """Return the results as text, which a notebook shows as HTML."""
        table = self.parameters().drop(columns=["bias_se", "coverage_se", "power_se"])
        note = (
            f"Coverage is the share of {100 * self.level:g}% intervals that hold the truth, and "
            "power the share that exclude 0. Their Monte Carlo error is at most "
            f"{0.5 / np.sqrt(self.results['replication'].nunique()):.3f}."
        )
        return Summary.of([Section("Simulation study", table, (*tally(self.replications), note))])


def tally(replications: pd.DataFrame) -> list[str]:
    """Return sentences that count the fits that converged, did not, and failed."""
    errors = replications["error"][replications["error"] != ""]
    converged = replications["converged"].sum()
    lines = [f"{len(replications)} replications, of which {converged} converged."]
    if rest := len(replications) - converged - len(errors):
        lines.append(f"{rest} did not converge; they are included.")
    if len(errors):
        lines.append(f"{len(errors)} could not be fitted and are left out: {errors.iloc[0]}")
    return lines


def study(
    model: Model[Any],
    data: Any,
    values: simulation.Values | None = None,
    *,
    replications: int = 200,
    n: int | None = None,
    population: Model[Any] | None = None,
    level: float = 0.95,
    seed: int = 1,
    folder: str | PathLike[str] | None = None,
    executor: Executor | None = None,
    workers: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Study:
    """Draw data sets, fit `model` to each, and return its bias, coverage and power.

    Args:
        data, values, n: As for `Model.simulate`.
        population: The model that generates the data, if it is not `model`.
        folder: Where finished fits stay. Left out, they wait in the cache folder until the
            study ends. Either way, the same call resumes a study that was killed.
        executor: Any `concurrent.futures.Executor`; by default, local processes.
        workers: How many local processes; 1 runs the fits in this one.
        options: `chains`, `draws`, `warmup` and `engine`, for each fit.
    """
    if not isinstance(level, Real) or not 0 < level < 1:
        raise ModelError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")
    plan = Plan.of(model, population or model, data, n, Sampling.of(seed, options), level=level)
    how = {"executor": executor, "workers": workers, "show_progress": progress}
    return Study(*plan.run(values, replications, folder, how), level)


@dataclass(frozen=True, eq=False)
class Plan:
    """What every replication shares.

    Attributes:
        calibrating: Whether every fit keeps the priors of `design`, and ranks the truth.
    """

    model: Model[Any]
    population: Model[Any]
    design: pd.DataFrame
    sampling: Sampling
    level: float = 0.95
    calibrating: bool = False

    @classmethod
    def of(
        cls,
        model: Model[Any],
        population: Model[Any],
        data: Any,
        n: int | None,
        sampling: Sampling,
        **fields: Any,
    ) -> "Plan":
        """Return the plan for data shaped like `data`."""
        with one_blas_thread():
            design = simulation.bind_design(population, data, n, sampling.settings.seed).data
        return cls(model, population, design, sampling, **fields)

    def run(
        self,
        values: simulation.Values | None,
        replications: int,
        folder: str | PathLike[str] | None,
        how: Mapping[str, Any],
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the results, and a row for each replication. Only unfinished fits are run."""
        simulation.require_count("replications", replications, simulation.MAX_REPLICATIONS)
        seed = self.sampling.settings.seed
        with one_blas_thread():
            source = self.population.bind(self.design)
            if values is None:
                fixed = None
                truths = simulation.prior_draws(source, replications, seed)
            else:
                fixed = truths = simulation.given(source, values)
                # Impossible values, or a column that the analysis lacks, fail here and once.
                simulation.draw_data(source, fixed, np.random.default_rng(seed))
            analysis = source if self.model is self.population else self.model.bind(self.design)
        name = self.sampling.fingerprint(analysis, self, fixed)
        shelf = Shelf(f"{home() / 'studies' if folder is None else folder}/{name}")
        records = {i: shelf.get(str(i)) for i in range(replications)}

        def finish(index: int, record: dict[str, Any]) -> None:
            shelf.put(str(index), record)
            records[index] = record

        jobs = {i: (i, fixed or truths.take([i])) for i in records if records[i] is None}
        run_all(self.replicate, jobs, finish, **how)
        if folder is None:
            shutil.rmtree(shelf.folder, ignore_errors=True)
        return _tables(records)

    def replicate(self, index: int, truth: Draws, **changes: Any) -> dict[str, Any]:
        """Draw and fit one data set, and return plain values that depend on `index` alone."""
        seed = simulation.derived_seed(self.sampling.settings.seed, 3, index)
        rng = np.random.default_rng([self.sampling.settings.seed, 4, index])
        source = self.population.bind(self.design)
        try:
            data = simulation.draw_data(source, truth, rng)
            true = data.attrs.pop("values")
            problem = self.model.bind(data, like=source if self.calibrating else None)
            fit = self.sampling.fit(self.model, problem, seed=seed, **changes)
        except (DataError, ModelError) as error:
            return {"seed": seed, "converged": False, "error": str(error)}
        except EngineError as error:
            if self.sampling.engine != "embedded":  # a compiler or a disk failed, not these data
                raise
            return {"seed": seed, "converged": False, "error": str(error)}
        table = fit.parameters(self.level)
        table = table[table["sd"] > 0]
        results = table[_ESTIMATES].assign(truth=[true.get(name, np.nan) for name in table.index])
        if self.calibrating:
            ranks = _ranks(fit, table, truth, rng)
            results = results.reindex(list(ranks)).assign(rank=list(ranks.values()))
        listing = results.rename_axis("parameter").reset_index().to_dict("list")
        return {"seed": seed, "converged": fit.converged, "error": "", "results": listing}


def _ranks(
    fit: Fit[Any], table: pd.DataFrame, truth: Draws, rng: np.random.Generator
) -> dict[str, float]:
    """Return the truth's rank in each parameter's posterior and in the log-likelihood's."""
    sizes = np.fmin(table["ess_bulk"], table["ess_tail"])
    ranks = {
        name: fractional_rank(fit.draws[name], truth[name][0], size, rng)
        for name, size in sizes.items()
        if name in truth
    }
    # The truth has no latent arrays, so the draws go without theirs too.
    thinned = fit.draws.thinned(2 * _MOST_RANK_DRAWS)
    some = fit.problem.total_log_likelihood(Draws(thinned.names, thinned.values))
    size = convergence(some[None, :, None]).smallest_ess
    at_truth = fit.problem.total_log_likelihood(truth)[0]
    return ranks | {LOG_LIKELIHOOD: fractional_rank(some, at_truth, size, rng)}


def fractional_rank(draws: Array, truth: float, ess: float, rng: np.random.Generator) -> float:
    """Return the rank of `truth` among draws thinned to half their ESS, on the scale 0 to 1.

    Spreading each rank evenly over its cell makes it uniform whatever the number of draws.
    """
    count = int(np.clip(np.nan_to_num(ess) / 2, 1, min(_MOST_RANK_DRAWS, len(draws))))
    kept = draws[np.linspace(len(draws) - 1, 0, count).astype(int)]
    return float(((kept < truth).sum() + rng.random() * ((kept == truth).sum() + 1)) / (count + 1))


def _tables(records: Mapping[int, dict[str, Any]]) -> tuple[pd.DataFrame, pd.DataFrame]:
    overview = pd.DataFrame(list(records.values()), columns=["seed", "converged", "error"])
    fitted = {i: pd.DataFrame(r["results"]) for i, r in records.items() if not r["error"]}
    if not fitted:
        raise DataError(f"No simulated data set could be fitted. The first: {records[0]['error']}")
    results = pd.concat(fitted, names=["replication", None]).reset_index(level=0)
    return results.reset_index(drop=True), overview.rename_axis("replication")
