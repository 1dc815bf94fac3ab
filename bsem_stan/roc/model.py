"""The model of ROC analysis without a gold standard."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from bsem_stan._types import Array
from bsem_stan.data.design import INTERCEPT, Predictors
from bsem_stan.errors import ModelError, listed, suggestion
from bsem_stan.inference.frozen import FrozenMap
from bsem_stan.inference.model import Model
from bsem_stan.roc.columns import as_names, require_among
from bsem_stan.roc.fit import BROCFit
from bsem_stan.roc.problem import BROCProblem

_MOST_RESULTS = 100
_CHOICES = {"shape": ("skewed", "normal"), "variances": ("equal", "unequal")}


@dataclass(frozen=True)
class BROC(Model[BROCFit]):
    """Markers and tests of a condition whose true presence is unknown.

    Each person is a case or a non-case. Cases score higher on average and test positive more
    often, which names the classes. Results are independent within a class unless `dependence`
    says otherwise.

    Attributes:
        markers: The columns of continuous scores.
        tests: The columns of binary results.
        prevalence: A formula for the log odds of being a case, such as "~ age + sex".
        population: A column of groups, each with its own prevalence.
        shape: "skewed" classes are normal after a shifted logarithm, which is estimated for each
            marker. "normal" with one marker is the classic model.
        dependence: Groups of markers, or of tests, that are correlated within a class, such as
            [("a", "b")]. True relates every two markers and every two tests.
        reference: A column with the true diagnosis, missing where it is unknown.
        covariates: A formula of terms that move the markers within each class.
        lower: The markers on which lower means ill.
        variances: Whether the classes' variances are "equal" or "unequal". By default they are
            equal only for a single normal marker.
        count: A column with the number of people that each row stands for.
        positive: The value that means positive, by column, where the coding leaves a doubt.
        priors: Priors in the data's units, by a parameter's name or its kind.
    """

    markers: Any = None
    _: KW_ONLY
    tests: Any = None
    prevalence: str = "~ 1"
    population: str | None = None
    shape: str = "skewed"
    dependence: Any = None
    reference: str | None = None
    covariates: str = "~ 1"
    lower: Any = None
    variances: str | None = None
    count: str | None = None
    positive: Any = None
    fit_class = BROCFit

    def __post_init__(self) -> None:
        super().__post_init__()
        for argument in ("markers", "tests", "lower"):
            object.__setattr__(self, argument, as_names(argument, getattr(self, argument)))
        self._check_arguments()
        object.__setattr__(self, "positive", FrozenMap(self.positive or {}))
        object.__setattr__(self, "dependence", self._groups())
        require_among("lower", self.lower, self.markers, "markers")
        require_among("positive", self.positive, self.binary, "tests and the reference")
        roles = [*self.outcomes, *dict.fromkeys(self.conditions), *filter(None, [self.count])]
        if repeated := [name for name in dict.fromkeys(roles) if roles.count(name) > 1]:
            raise ModelError(f"{listed(repeated)} has two roles in the model; give it one.")
        moving = self.marker_predictors
        if () not in moving.terms or moving.offsets:
            raise ModelError("covariates= keeps its intercept, and cannot have an offset.")
        if moving.columns and not self.markers:
            raise ModelError("covariates= moves markers, and there are none. Use prevalence=.")
        if not self.risk_predictors.terms:
            raise ModelError("prevalence= needs an intercept or another term.")

    def bind(self, data: Any, *, like: Any = None) -> BROCProblem:
        """Check `data` and return the model bound to it."""
        return BROCProblem(self, data, like)

    def scaffold(self, design: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
        """Return `design` with a placeholder column for each outcome that it lacks."""
        size = len(design)
        placeholders = {
            name: rng.standard_normal(size) if name in self.markers else np.arange(size) % 2
            for name in self.outcomes
            if name not in design
        }
        return pd.concat([design, pd.DataFrame(placeholders, index=design.index)], axis=1)

    def describe(self) -> list[str]:
        """Return the model's title, then its specification."""
        shape = f"{self.shape} classes, {'equal' if self.equal_variances else 'unequal'} variances"
        parts = {
            "Markers": self.markers and f"{', '.join(self.markers)} ({shape})",
            "Lower means ill": ", ".join(self.lower),
            "Marker covariates": self.marker_predictors.columns and self.covariates,
            "Tests": ", ".join(self.tests),
            "Prevalence": self.prevalence if self.prevalence != "~ 1" else "",
            "Populations": self.population,
            "Dependent within a class": "; ".join(map(", ".join, self.dependence)),
            "Known diagnosis": self.reference,
        }
        return ["Latent-class ROC model", *(f"{key}: {x}" for key, x in parts.items() if x)]

    @property
    def binary(self) -> tuple[str, ...]:
        """The two-valued columns: the tests, then the reference."""
        return (*self.tests, *filter(None, [self.reference]))

    @property
    def outcomes(self) -> tuple[str, ...]:
        """The columns that the model explains."""
        return (*self.markers, *self.binary)

    @property
    def conditions(self) -> tuple[str, ...]:
        """The columns that the model conditions on."""
        formulas = (*self.risk_predictors.columns, *self.marker_predictors.columns)
        return tuple(dict.fromkeys((*formulas, *filter(None, [self.population]))))

    @property
    def equal_variances(self) -> bool:
        """Whether a marker has one SD for both classes."""
        classic = self.shape == "normal" and len(self.markers) == 1
        return classic if self.variances is None else self.variances == "equal"

    @cached_property
    def by_population(self) -> bool:
        """Whether prevalences are parameters themselves, and not a logistic regression."""
        formula = Predictors.parse(self.prevalence)
        if formula.terms != ((),) or formula.offsets or INTERCEPT in self.priors:
            return False
        asked = any(key.partition("[")[0] == "prevalence" for key in self.priors)
        return asked or not self.markers or self.population is not None

    @cached_property
    def risk_predictors(self) -> Predictors:
        """The terms of the log odds of being a case."""
        if self.population is None or self.by_population:
            return Predictors.parse(self.prevalence)
        if self.population in (formula := Predictors.parse(self.prevalence)).columns:
            return formula
        return Predictors.parse(f"{self.prevalence} + factor(`{self.population}`)")

    @cached_property
    def marker_predictors(self) -> Predictors:
        """The terms that move the markers."""
        return Predictors.parse(self.covariates)

    @cached_property
    def clusters(self) -> Array:
        """A label for each outcome; those that are dependent within a class share one."""
        labels = np.arange(len(self.outcomes))
        for group in self.dependence:
            joined = labels[[self.outcomes.index(name) for name in group]]
            labels[np.isin(labels, joined)] = joined.min()
        return labels

    @cached_property
    def marker_blocks(self) -> list[Array]:
        """The positions of each set of correlated markers."""
        labels = self.clusters[: len(self.markers)]
        blocks = (np.flatnonzero(labels == label) for label in np.unique(labels))
        return [block for block in blocks if len(block) > 1]

    @cached_property
    def test_pairs(self) -> Array:
        """A row for each two dependent tests: their positions, and their cluster from 0."""
        groups = [group for group in self.dependence if group[0] in self.tests]
        pairs = {
            pair
            for group in groups
            for pair in combinations(sorted(map(self.tests.index, group)), 2)
        }
        ends = np.array(sorted(pairs), dtype=int).reshape(-1, 2)
        labels = self.clusters[len(self.markers) + ends[:, 0]]
        return np.c_[ends, np.unique(labels, return_inverse=True)[1]]

    def _check_arguments(self) -> None:
        if not 1 <= len(self.markers + self.tests) <= _MOST_RESULTS:
            raise ModelError(
                f"BROC needs from 1 to {_MOST_RESULTS} markers (continuous) and tests= (binary)."
            )
        for argument in ("prevalence", "covariates"):
            if not isinstance(value := getattr(self, argument), str):
                raise ModelError(
                    f"{argument}= takes a formula such as '~ age', not {value!r}. "
                    "Priors go in priors=."
                )
        for argument in ("population", "reference", "count"):
            if not isinstance(value := getattr(self, argument), str | None):
                raise ModelError(f"{argument}= takes one column's name, not {value!r}.")
        for argument, choices in _CHOICES.items():
            value = getattr(self, argument)
            if value not in choices and (argument, value) != ("variances", None):
                raise ModelError(
                    f"{argument}= is one of {listed(choices)}, not {value!r}."
                    + suggestion(value, choices)
                )
        if not isinstance(self.positive, Mapping | None):
            raise ModelError("positive= maps a column to its positive value: {'pcr': 'detected'}.")

    def _groups(self) -> tuple[tuple[str, ...], ...]:
        given = self.dependence or ()
        if given is True:
            if len(self.markers) < 2 and len(self.tests) < 2:
                raise ModelError("dependence= needs at least two markers, or two tests.")
            return tuple(group for group in (self.markers, self.tests) if len(group) > 1)
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise ModelError(f"dependence= takes True or groups like [('a', 'b')], not {given!r}.")
        given = list(given)
        one_group = given and all(isinstance(name, str) for name in given)
        groups = tuple(as_names("dependence", group) for group in ([given] if one_group else given))
        for group in groups:
            require_among("dependence", group, self.markers + self.tests, "markers and tests")
            if len(group) < 2 or len({name in self.tests for name in group}) > 1:
                raise ModelError(
                    f"A group in dependence= has two or more markers, or two or more tests, but "
                    f"one has {listed(group)}."
                )
        return groups
