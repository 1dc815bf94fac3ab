"""The Bayes factor of one model over another."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from bsem_stan.errors import ModelError, listed
from bsem_stan.evidence.marginal import marginal_likelihood
from bsem_stan.evidence.result import Checked, Evidence
from bsem_stan.evidence.same_data import require_same_data
from bsem_stan.evidence.sources import require_convergence
from bsem_stan.inference.fit import Fit

_JEFFREYS = ((3, "anecdotal"), (10, "substantial"), (30, "strong"))
_SIDES = ("the first model", "the second model")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class BayesFactor(Checked):
    """How much more probable the data are under the first of two models.

    Attributes:
        log_bf: The natural log of the Bayes factor.
        se: The Monte Carlo standard error of `log_bf`, which is the relative error of `bf`.
        notes: What else a reader should know.
    """

    log_bf: float
    se: float
    sides: tuple[str, str] = _SIDES
    notes: tuple[str, ...] = ()

    @property
    def bf(self) -> float:
        """The Bayes factor; infinite where a float cannot hold it."""
        return math.exp(self.log_bf) if self.log_bf < 709 else math.inf

    @property
    def strength(self) -> str:
        """Jeffreys's grade: anecdotal to 3, substantial to 10, strong to 30, then very strong."""
        grades = (word for limit, word in _JEFFREYS if abs(self.log_bf) < math.log(limit))
        return next(grades, "very strong")

    @property
    def interpretation(self) -> str:
        """The grade and the model that it favours."""
        if abs(self.log_bf) <= 2 * self.se:
            return "no evidence either way, within Monte Carlo error"
        return f"{self.strength} evidence for {self.sides[int(self.log_bf < 0)]}"

    def __float__(self) -> float:
        return self.bf

    def __repr__(self) -> str:
        power = math.floor(self.log_bf / math.log(10))
        leading = math.exp(self.log_bf - power * math.log(10))
        figure = f"{self.bf:.4g}" if abs(power) < 4 else f"{leading:.2f}e{power:+d}"
        error = f", standard error {self.se:.2g}" if self.se > 0 else ""
        line = f"Bayes factor {figure} (log {self.log_bf:.3f}{error}): {self.interpretation}"
        return self._with_problems("\n".join([line, *self.notes]))


def bayes_factor(
    first: Fit[Any] | Evidence, second: Fit[Any] | Evidence, **options: Any
) -> BayesFactor:
    """Return the Bayes factor of `first` over `second`: fits, or their marginal likelihoods.

    `options` go to `marginal_likelihood`. Fits of different data raise `DataError`.
    """
    models = dict(zip(_SIDES, (first, second), strict=True))
    require_comparable(models)
    if refused := refusals(models):
        raise ModelError(refused[0])
    a, b = estimates = [evidence_of(model, **options) for model in models.values()]
    return BayesFactor(
        log_bf=a.log_ml - b.log_ml,
        se=math.hypot(a.se, b.se),
        problems=named_problems(dict(zip(_SIDES, estimates, strict=True))),
        notes=unequal_priors(models),
    )


def evidence_of(model: Fit[Any] | Evidence, **options: Any) -> Evidence:
    """Return a fit's marginal likelihood, or one that is given."""
    return model if isinstance(model, Evidence) else marginal_likelihood(model, **options)


def require_comparable(models: Mapping[str, Any]) -> None:
    """Refuse anything but converged fits, or marginal likelihoods, of one data set."""
    outcomes = {}
    for name, model in models.items():
        if not isinstance(model, Fit | Evidence):
            raise ModelError(
                f"Expected a fit or a marginal likelihood for {name}, not a "
                f"{type(model).__name__}. Call .fit(data) or bs.marginal_likelihood first."
            )
        outcomes[name] = model.problem.outcomes() if isinstance(model, Fit) else model.outcomes
    require_same_data({name: table for name, table in outcomes.items() if table is not None})
    for name, model in models.items():
        if isinstance(model, Fit):
            require_convergence(model.diagnostics().problems, f"The fit of {name}")


def refusals(models: Mapping[str, Fit[Any] | Evidence]) -> list[str]:
    """Return, for each model that may have no Bayes factor, the reason."""
    reasons = {
        name: model.problem.evidence_refusal() if isinstance(model, Fit) else model.refusal
        for name, model in models.items()
    }
    return [f"There is no Bayes factor for {name}. {why}" for name, why in reasons.items() if why]


def named_problems(results: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the problems of several results, each with the name of its model."""
    return tuple(f"({name}) {why}" for name, result in results.items() for why in result.problems)


def unequal_priors(models: Mapping[str, Any]) -> tuple[str, ...]:
    """Return a note on the parameters that the models share but give different priors."""
    texts = [model.naming["prior"] for model in models.values() if isinstance(model, Fit)]
    if not texts:
        return ()
    # An intercept's prior is the same wherever the covariates put its origin.
    priors = pd.concat(texts).str.replace(r" at .*", "", regex=True)
    counts = priors[priors != ""].groupby(level=0, sort=False).nunique()
    if not len(unequal := counts.index[counts > 1]):
        return ()
    return (f"This also compares priors: those of {listed(unequal, 4)} differ between the models.",)
