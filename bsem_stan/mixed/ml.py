"""Maximum likelihood and REML for Gaussian outcomes."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import special

from bsem_stan._types import Array
from bsem_stan.data.design import INTERCEPT
from bsem_stan.errors import DataError, ModelError, listed, suggestion
from bsem_stan.inference.summary import Section, Summary
from bsem_stan.mixed.adjustments import KenwardRoger, Satterthwaite
from bsem_stan.mixed.deviance import CrossProducts, Solution, minimise
from bsem_stan.mixed.hypotheses import Contrasts, contrast_rows, term_hypothesis
from bsem_stan.mixed.structure import Factor, Structure

# How many times each adjustment adds the inflation term to the coefficients' covariance.
_INFLATIONS = {"kenward-roger": 2, "kackar-harville": 1, "satterthwaite": 0, "none": 0}


@dataclass(frozen=True)
class FTest:
    """A test that several coefficients are all zero."""

    F: float
    ndf: int
    ddf: float
    p: float
    scaling: float  # Kenward and Roger's factor, already applied to F

    def __str__(self) -> str:
        return f"F({self.ndf}, {self.ddf:.2f}) = {self.F:.3f}, p = {self.p:.3g}"


@dataclass(frozen=True, eq=False, repr=False)
class MixedML:
    """An ML or REML fit. `Mixed.fit_ml` makes one."""

    formula: str
    structure: Structure
    reml: bool
    adjust: str
    _solution: Solution

    @classmethod
    def estimate(
        cls, formula: str, structure: Structure, reml: bool, adjust: str | None
    ) -> "MixedML":
        """Check the options and maximise the likelihood."""
        name = str(adjust).lower().replace("_", "-")
        if name == "auto":
            name = "kenward-roger" if reml else "none"
        if name not in _INFLATIONS:
            raise ModelError(
                f"There is no adjustment {adjust!r}.{suggestion(adjust, _INFLATIONS)} Choose from "
                f"{listed(_INFLATIONS)}."
            )
        if _INFLATIONS[name] and not reml:
            raise ModelError(
                f"adjust={name!r} is defined for REML. Use reml=True, or adjust='satterthwaite' "
                "or 'none'."
            )
        products = CrossProducts(structure)
        _require_free_effects(products)
        return cls(formula, structure, bool(reml), name, minimise(products, bool(reml)))

    @property
    def n(self) -> int:
        """The number of rows used."""
        return self.structure.n

    @property
    def sigma(self) -> float:
        """The residual SD; with `known_se` it is 1, the multiplier of those errors."""
        return self._solution.products.unit * float(np.sqrt(self._solution.variance(self.reml)))

    @property
    def loglik(self) -> float:
        """The maximised log-likelihood, restricted under REML, with lme4's constants."""
        products = self._solution.products
        deviance = self._solution.deviance(self.reml) + self.reml * products.log_det_x
        return -deviance / 2 - products.log_row_scale

    @property
    def singular(self) -> bool:
        """Whether a variance is zero or a correlation perfect."""
        return bool(self.notes)

    @cached_property
    def notes(self) -> list[str]:
        """A sentence on each bar term whose estimate is on the boundary."""
        notes = []
        for factor in self.structure.factors:
            root = self._root(factor)
            for bar, block in zip(factor.bars, factor.blocks, strict=True):
                if not root[block, block].any():
                    notes.append(
                        f"The variance of {bar} is estimated as zero (a singular fit): its levels "
                        "differ no more than chance makes them, and the coefficients are those "
                        "of the model without it."
                    )
                elif np.linalg.svd(root[block, block], compute_uv=False).min() < 1e-4:
                    notes.append(
                        f"The covariance matrix of {bar} is singular: a variance is zero or a "
                        "correlation is perfect. The data support fewer effects than it has."
                    )
        return notes

    def parameters(self) -> pd.DataFrame:
        """Return the fixed effects: `est, se, df, t, p` and a 95% interval."""
        names = self.structure.fixed.names
        return self._t_tests(list(names), np.eye(len(names)))

    def contrast(self, contrasts: Contrasts) -> pd.DataFrame:
        """Test `{coefficient: weight}`, or several such contrasts by label."""
        return self._t_tests(*contrast_rows(self.structure.fixed, contrasts))

    def covariance(self) -> pd.DataFrame:
        """Return the covariance matrix of the fixed effects, as adjusted."""
        back, names = self._solution.products.to_coefficients, list(self.structure.fixed.names)
        return pd.DataFrame(back @ self._covariance @ back.T, index=names, columns=names)

    def test(self, terms: str | Iterable[str]) -> FTest:
        """Test that the coefficients of the named terms, or the named coefficients, are zero."""
        rows = term_hypothesis(self.structure.fixed, terms)
        rows = rows @ self._solution.products.to_coefficients
        effect = rows @ self._beta
        wald = effect @ np.linalg.solve(rows @ self._covariance @ rows.T, effect) / len(rows)
        df, scaling = self._reference(rows)
        statistic = float(scaling * wald)
        return FTest(statistic, len(rows), df, _f_tail(statistic, len(rows), df), scaling)

    def anova(self) -> pd.DataFrame:
        """Return an F test of each term's coefficients, given all the other coefficients."""
        terms = [term for term in self.structure.fixed.terms if term != INTERCEPT]
        tests = [vars(self.test([term])) for term in terms]
        return pd.DataFrame(tests, index=terms, columns=["F", "ndf", "ddf", "p"])

    def variance_components(self) -> pd.DataFrame:
        """Return a row per random effect and the residual, with correlations as lme4 prints."""
        rows = {}
        for factor in self.structure.factors:
            variances = np.diag(self._group_covariance(factor))
            for k, name in enumerate(factor.sd_names):
                row = {"group": factor.name, "term": factor.effects[k], "variance": variances[k]}
                rows[name] = row | {"sd": self.variance_parameters[name]}
            for (a, b), name in factor.correlation_names.items():
                row = rows[factor.sd_names[b]]
                row[f"cor {factor.effects[a]}"] = self.variance_parameters[name]
        if self.structure.known_se is None:
            residual = {"variance": self.sigma**2, "sd": self.sigma}
            rows["sigma"] = {"group": "Residual", "term": ""} | residual
        return pd.DataFrame(list(rows.values()), index=list(rows))

    @cached_property
    def variance_parameters(self) -> pd.Series:
        """The SDs and correlations, named as in a Bayesian fit."""
        values: dict[str, float] = {}
        for factor in self.structure.factors:
            covariance = self._group_covariance(factor)
            sd = np.sqrt(np.diag(covariance))
            values |= dict(zip(factor.sd_names, sd, strict=True))
            for (a, b), name in factor.correlation_names.items():
                values[name] = covariance[a, b] / (sd[a] * sd[b]) if sd[a] * sd[b] else np.nan
        if self.structure.known_se is None:
            values["sigma"] = self.sigma
        return pd.Series(values, dtype=float)

    def summary(self) -> Summary:
        """Return the results as text, which a notebook shows as HTML."""
        title = "Linear model fitted by " + ("REML" if self.reml else "maximum likelihood")
        likelihood = "Restricted log-likelihood" if self.reml else "Log-likelihood"
        facts = (self.formula, f"{self.structure.describe()}. {likelihood} {self.loglik:.3f}.")
        adjusted = f"Standard errors and degrees of freedom: {self.adjust.title()}."
        if self.adjust == "none":
            adjusted = "Unadjusted z tests: with few groups they reject too often."
        return Summary.of(
            [
                Section(title, notes=facts),
                Section("Fixed effects", self.parameters(), (adjusted,)),
                Section("Variation", self.variance_parameters.to_frame("est"), tuple(self.notes)),
            ]
        )

    def __repr__(self) -> str:
        return f"<{'REML' if self.reml else 'ML'} fit of {self.formula}: n = {self.n}>"

    def _root(self, factor: Factor) -> Array:
        products = self._solution.products
        return products.roots(self._solution.theta)[products.factors.index(factor)]

    def _group_covariance(self, factor: Factor) -> Array:
        products = self._solution.products
        root = self.sigma * products.bases[products.factors.index(factor)] @ self._root(factor)
        return root @ root.T

    @property
    def _beta(self) -> Array:
        products = self._solution.products
        return products.least_squares + products.unit * self._solution.beta

    @cached_property
    def _kenward_roger(self) -> KenwardRoger:
        return KenwardRoger.of(self._solution)

    @cached_property
    def _satterthwaite(self) -> Satterthwaite:
        return Satterthwaite.of(self._solution, self.reml)

    @cached_property
    def _covariance(self) -> Array:
        times = _INFLATIONS[self.adjust]
        inflation = times * self._kenward_roger.inflation if times else 0
        return self.sigma**2 * (self._solution.covariance + inflation)

    def _reference(self, rows: Array) -> tuple[float, float]:
        if self.adjust == "none":
            return np.inf, 1.0
        method = self._kenward_roger if self.adjust == "kenward-roger" else self._satterthwaite
        return method.reference(rows)

    def _t_tests(self, labels: list[str], weights: Array) -> pd.DataFrame:
        rows = weights @ self._solution.products.to_coefficients
        est, se = rows @ self._beta, np.sqrt(((rows @ self._covariance) * rows).sum(axis=1))
        df = np.array([self._reference(row[None])[0] for row in rows])
        margin = special.stdtrit(df, 0.975) * se
        p = 2 * special.stdtr(df, -np.abs(est / se))
        columns = {"est": est, "se": se, "df": df, "t": est / se, "p": p}
        return pd.DataFrame(columns | {"lower": est - margin, "upper": est + margin}, index=labels)


def _f_tail(statistic: float, ndf: int, ddf: float) -> float:
    if np.isinf(ddf):
        return float(special.chdtrc(ndf, ndf * statistic))
    return float(special.fdtrc(ndf, ddf, statistic))


def _require_free_effects(products: CrossProducts) -> None:
    """Refuse a random effect that the fixed effects already span: its likelihood is flat."""
    for f, factor in enumerate(products.factors):
        for k, effect in enumerate(factor.effects):
            rows = products.rows(f, k)
            explained = (products.z_xy[rows, :-1] ** 2).sum()
            if explained > (1 - 1e-9) * products.z_z.diagonal()[rows].sum():
                raise DataError(
                    f"The fixed effects already give each level of {factor.name!r} its own "
                    f"{effect!r}, so ({effect} | {factor.name}) has no variance to estimate. "
                    "Keep the factor as fixed or as random, not both."
                )
