"""The mixed model that users write."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bsem_stan.errors import ModelError
from bsem_stan.inference.model import Model
from bsem_stan.inference.threads import one_blas_thread
from bsem_stan.mixed.families import find_family
from bsem_stan.mixed.fit import MixedFit
from bsem_stan.mixed.formula import MixedFormula
from bsem_stan.mixed.ml import MixedML
from bsem_stan.mixed.problem import MixedProblem
from bsem_stan.mixed.structure import Structure


@dataclass(frozen=True)
class Mixed(Model[MixedFit]):
    """A regression with random effects, in lme4's syntax: `y ~ x + (x | group)`.

    Attributes:
        formula: Without a bar term it is a plain regression.
        family: "gaussian", "bernoulli", "binomial", "poisson" or "negative_binomial".
        link: "probit" in place of a binary outcome's "logit".
        known_se: The column of each row's known standard error, for a meta-analysis.
        priors: By a term's name, "coefficient" (all but the intercept), "sigma", "shape",
            "group_sd", "group_correlation", or the name of one parameter.
    """

    formula: str
    _: KW_ONLY
    family: str = "gaussian"
    link: str | None = None
    known_se: str | None = None
    fit_class = MixedFit

    def __post_init__(self) -> None:
        super().__post_init__()
        family = find_family(self.family, self.link)
        if self.known_se is not None and not (isinstance(self.known_se, str) and self.known_se):
            raise ModelError("known_se= takes the name of the column of standard errors.")
        if self.known_se and family.name != "gaussian":
            raise ModelError(f"known_se= is for Gaussian outcomes, not the {family.name} family.")
        if self._parsed.outcome.function == "cbind" and family.link not in ("logit", "probit"):
            raise ModelError("An outcome cbind(successes, failures) needs family='binomial'.")

    @cached_property
    def _parsed(self) -> MixedFormula:
        return MixedFormula.parse(self.formula)

    def _structure(self, data: Any) -> Structure:
        family = find_family(self.family, self.link)
        return Structure.build(self._parsed, family, self.known_se, data)

    def bind(self, data: Any, *, like: MixedProblem | None = None) -> MixedProblem:
        return MixedProblem(self._structure(data), self.priors, like.scale if like else None)

    def scaffold(self, design: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
        outcome, rows = self._parsed.outcome, len(design)
        gaussian = find_family(self.family, self.link).name == "gaussian"
        values = rng.standard_normal(rows) if gaussian else np.arange(rows) % 2
        if gaussian and outcome.function:  # a transform such as log needs positive values
            values = np.exp(values)
        first = outcome.columns[0]  # the trials of a binomial belong to the design
        return design if first in design else design.assign(**{first: values})

    def describe(self) -> list[str]:
        family = find_family(self.family, self.link)
        kind = "mixed model" if self._parsed.bars else "regression"
        title = f"{family.name.replace('_', ' ').capitalize()} {kind} ({family.link} link)"
        if family.name == "gaussian":
            title = f"Linear {kind}"
        if self.known_se:
            title = f"{'Random' if self._parsed.bars else 'Fixed'}-effects meta-analysis"
            return [title, self.formula, f"Known standard errors: {self.known_se}"]
        return [title, self.formula]

    def fit_ml(self, data: Any, reml: bool = True, adjust: str | None = "auto") -> MixedML:
        """Fit a Gaussian outcome by REML or maximum likelihood; the priors play no part.

        Args:
            adjust: The standard errors and degrees of freedom: "kenward-roger",
                "kackar-harville", "satterthwaite" or "none". By default Kenward-Roger under
                REML, and none under ML, for which it is not defined.
        """
        if find_family(self.family, self.link).name != "gaussian":
            raise ModelError(f"fit_ml is for Gaussian outcomes; use fit() for {self.family!r}.")
        with one_blas_thread():
            return MixedML.estimate(self.formula, self._structure(data), reml, adjust)
