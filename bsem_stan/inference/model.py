"""What every model can do."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import pandas as pd

from bsem_stan._version import __version__
from bsem_stan.errors import ConvergenceWarning
from bsem_stan.inference.draws import Draws
from bsem_stan.inference.export import write_folder
from bsem_stan.inference.fit import Fit
from bsem_stan.inference.frozen import frozen_priors
from bsem_stan.inference.plan import Sampler, Settings
from bsem_stan.inference.problem import Problem
from bsem_stan.inference.threads import one_blas_thread
from bsem_stan.priors import Prior
from bsem_stan.stan import engines
from bsem_stan.stan.density import Density, variables
from bsem_stan.stan.program import comment
from bsem_stan.stan.progress import wanted

FitT = TypeVar("FitT", bound=Fit[Any])


def name_draws(problem: Problem, chains: engines.Chains, rng: np.random.Generator) -> Draws:
    """Return an engine's output in the user's names and units."""
    shape = chains.values.shape[:2]
    stan = variables(chains.columns, chains.values.reshape(shape[0] * shape[1], -1))
    values, latent = problem.named_draws(stan, rng)
    return Draws(
        tuple(problem.parameters.index),
        values.reshape(*shape, -1),
        {name: array.reshape(*shape, *array.shape[1:]) for name, array in latent.items()},
    )


@dataclass(frozen=True)
class Model(ABC, Generic[FitT]):
    """A model without data. `data` is a DataFrame, a mapping of columns or a file's path."""

    priors: Mapping[str, Prior] = field(default_factory=dict, kw_only=True)
    fit_class: ClassVar[type[Fit[Any]]]

    def __post_init__(self) -> None:
        object.__setattr__(self, "priors", frozen_priors("priors", self.priors))

    @abstractmethod
    def bind(self, data: Any, *, like: Any = None) -> Problem:
        """Check `data` and return the model bound to it.

        Default priors follow the scale of `data`. Calibration needs the same priors for
        many data sets, and passes as `like` the `Problem` whose scale they follow instead.
        """

    @abstractmethod
    def describe(self) -> list[str]:
        """Return the model's title, then its specification, as lines."""

    def with_prior(self, key: str, prior: Prior) -> Self:
        """Return this model with one prior set or replaced."""
        return replace(self, priors={**self.priors, key: prior})

    def given_priors(self) -> Mapping[str, Prior]:
        """Return the priors that the user set, by keys that `with_prior` takes."""
        return self.priors

    def scaffold(self, design: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
        """Return `design` with a placeholder column for each outcome that it lacks."""
        return design

    def simulate(
        self, data: Any, values: Any = None, *, n: int | None = None, seed: int | None = None
    ) -> Any:
        """Return data drawn from the given parameter values, or from the prior."""
        from bsem_stan.workflow.simulation import simulate

        return simulate(self, data, values, n=n, seed=seed)

    def prior_predictive(self, data: Any, draws: int = 100, *, seed: int | None = None) -> Any:
        """Return data sets like `data`, each drawn from the prior."""
        from bsem_stan.workflow.simulation import prior_predictive

        return prior_predictive(self, data, draws, seed=seed)

    def stan_code(self, data: Any) -> str:
        """Return the Stan program, under a comment that gives the model, priors and names."""
        problem = self.bind(data)
        return self._heading(problem) + problem.program.code

    def export(self, data: Any, folder: str | PathLike[str], *, seed: int = 1) -> Path:
        """Write the program, its data, starting values and the commands that run them."""
        problem = self.bind(data)
        return write_folder(Path(folder), self._heading(problem), problem.program, seed)

    def fit(
        self,
        data: Any,
        *,
        seed: int | None = None,
        chains: int = 4,
        draws: int | None = None,
        warmup: int | None = None,
        cores: int | None = None,
        engine: str | None = None,
        progress: bool | None = None,
    ) -> FitT:
        """Sample the posterior.

        Args:
            seed: With the engine, it fixes the draws. Left out, one is chosen and recorded.
            draws: Draws to keep in each chain. Left out, sampling goes on until every
                R-hat is at most 1.01 and every ESS at least 1,000, up to 10,000 draws.
            warmup: Warm-up iterations in each chain. From 150, Stan adapts the metric.
            cores: How many chains run at once. It does not change the draws.
            engine: "cmdstan" or "embedded"; by default CmdStan if there is one.
            progress: Whether to show progress; by default in a terminal or a notebook.
        """
        given = {"seed": seed, "chains": chains, "draws": draws, "warmup": warmup, "cores": cores}
        settings = Settings(**{name: value for name, value in given.items() if value is not None})
        chosen = engines.choose(engine)
        with one_blas_thread():
            fit = self.sample(self.bind(data), settings, chosen, progress=wanted(progress))
        if not fit.converged:
            message = "The fit did not converge. " + " ".join(fit.diagnostics().problems)
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return fit

    def sample(
        self,
        problem: Problem,
        settings: Settings,
        engine: engines.Engine,
        *,
        progress: bool = False,
    ) -> FitT:
        """Return the fit of a bound model, without a warning. `fit` is the usual way in."""
        problem.check()
        unidentified = problem.unidentified()
        density = Density(problem.program)
        name = partial(name_draws, problem)
        sampler = Sampler(density, engine, settings, name=name, progress=progress)
        fit = self.fit_class(
            model=self,
            data=problem.data,
            n=problem.n,
            naming=problem.parameters,
            heading=self._heading(problem),
            program=problem.program,
            run=sampler.run(persist=unidentified is None),
            settings=settings,
            engine=engine.name,
            software=f"bsem_stan {__version__}, {engine.version}",
            unidentified=unidentified,
        )
        fit.problem, fit.density = problem, density
        return fit  # type: ignore[return-value]

    def _heading(self, problem: Problem) -> str:
        title, *lines = self.describe()
        priors = [
            f"{name}: {prior}" for name, prior in problem.parameters["prior"].items() if prior
        ]
        return comment(
            [
                f"{title}, written by bsem_stan {__version__}.",
                *(f"  {line}" for line in lines),
                "",
                "Priors, in the data's units:",
                *(f"  {line}" for line in priors),
                "",
                "Names:",
                *(f"  {line}" for line in problem.legend()),
            ]
        )
