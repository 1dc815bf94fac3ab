"""BROC's parameters: their names and priors, and the way between Stan's draws and named ones."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, product
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from bsem_stan._types import Array
from bsem_stan.data.design import INTERCEPT, plain_name
from bsem_stan.data.inflation import COVERED, largest_coefficients
from bsem_stan.errors import ModelError
from bsem_stan.inference.draws import Draws
from bsem_stan.priors import (
    LKJ,
    Beta,
    Gamma,
    HalfStudentT,
    Normal,
    Prior,
    StudentT,
    Uniform,
    check_keys,
)
from bsem_stan.roc.likelihood import Classes
from bsem_stan.roc.marker import Marker, mean_and_sd
from bsem_stan.roc.study import Study
from bsem_stan.stan.prior_vector import Element, PriorVector

CLASSES = ("non-case", "case")
_SPREADS = ("sd", "variance", "precision")
_KINDS = {
    *("prevalence", "coefficient", "mean", "shift", *_SPREADS, "log_sd_ratio", "case_sd", "skew"),
    *("slope", "shift_slope", "correlation", "sensitivity", "specificity"),
    *("dependence", "covariance"),
}
# Stan has functions named mean and sd.
STAN_NAMES = {"mean": "mu", "sd": "sigma"}


@dataclass(frozen=True, eq=False)
class Scaling:
    """How a design's columns are standardised for Stan.

    Attributes:
        step: The change in each column that a default prior takes as ordinary: its SD, or less
            where large effects can cancel, as do those of age and its square.
    """

    center: Array
    scale: Array
    step: Array

    @classmethod
    def of(cls, design: Array, count: Array, *, centered: bool) -> "Scaling":
        """Measure the columns. A constant one is left as it is."""
        mean, sd = mean_and_sd(design, count)
        varies = np.ptp(design, axis=0) > 0
        scale = np.where(varies, sd, 1)
        standard = (design - mean) / scale * varies
        largest = largest_coefficients(standard.T * count @ standard / count.sum())
        widening = np.maximum(1, largest / COVERED)
        return cls(mean * varies * centered, scale, scale / widening)

    def apply(self, design: Array) -> Array:
        """Return the standardised columns."""
        return (design - self.center) / self.scale

    def columns(self, names: tuple[str, ...]) -> list[tuple[str, float, float]]:
        """Return each column's name, centre and scale."""
        return list(zip(names, self.center, self.scale, strict=True))


class Parameters:
    """The parameters of one model on one study.

    Attributes:
        elements: By kind, the parameters that have a prior of their own.
        in_force: Their priors, by the most specific key that would set each.
        markers: The markers whose scale the default priors follow.
    """

    def __init__(self, study: Study, like: "Parameters | None" = None) -> None:
        self.study, self.model = study, study.model
        self.markers: tuple[Marker, ...] = like.markers if like else study.markers
        self._priors = {plain_name(key): prior for key, prior in self.model.priors.items()}
        self._keys: list[str] = []
        self.in_force: dict[str, Prior] = {}
        self.elements: dict[str, list[Element]] = {}

        # A user's prior is for the intercept itself; a default is for the average person.
        terms, people = study.risk_design.names, study.people
        centered = INTERCEPT in terms and INTERCEPT not in self._priors
        self.risk_scaling: Scaling = (
            like.risk_scaling
            if like
            else Scaling.of(people.risk_factors, study.count, centered=centered)
        )
        centered = not any(key.partition("[")[0] in ("mean", "shift") for key in self._priors)
        self.marker_scaling: Scaling = (
            like.marker_scaling
            if like
            else Scaling.of(people.covariates, study.count, centered=centered)
        )
        self._add_prevalence()
        for marker, observed in zip(self.markers, study.markers, strict=True):
            self._add_marker(marker, observed.skew_bounds)
        self._add_tests()
        self.lkj = self._correlation_prior()
        known = set(map(plain_name, self._keys))
        unknown = {k: p for k, p in self.model.priors.items() if plain_name(k) not in known}
        check_keys(unknown, self._keys)

    @cached_property
    def vectors(self) -> dict[str, PriorVector]:
        """The Stan vectors, by their Stan names; those that the model lacks are empty."""
        names = {kind: STAN_NAMES.get(kind, kind) for kind in sorted(_KINDS)}
        return {
            name: PriorVector(name, tuple(self.elements.get(kind, ())))
            for kind, name in names.items()
        }

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each reported parameter, with its prior and its kind."""
        rows = {}
        for kind, elements in self.elements.items():
            for element in elements:
                where = " at the covariates' means" * self._at_average(kind, element.name)
                rows[element.name] = (f"{element}{where}", kind)
        for kind, names in self._derived.items():
            prior = str(self.lkj) if kind == "correlation" else ""
            rows |= dict.fromkeys(names, (prior, kind))
        return pd.DataFrame.from_dict(rows, orient="index", columns=["prior", "variable"])

    @cached_property
    def covariance_shares(self) -> Array:
        """For each pair of tests, the part of its largest covariance that it may take.

        Pairs that share a test can disagree at once, and no pattern's probability may be negative.
        """
        pairs = self.model.test_pairs
        clusters = (pairs[pairs[:, 2] == cluster, :2] for cluster in pairs[:, 2])
        return np.array([1 / min(len(ends), len(np.unique(ends)) ** 2 // 4) for ends in clusters])

    def log_ordered_mass(self) -> float:
        """Return the log prior probability that every test is better than chance."""
        # The ends of a Beta's quantile function are steep, so the nodes crowd there.
        nodes = np.linspace(-12, 12, 193)
        weights = expit(nodes) * expit(-nodes)
        total = 0.0
        for first, second in zip(
            *(self.elements[k] for k in ("sensitivity", "specificity")), strict=True
        ):
            chances = [
                second.scalar.stan_mass(1 - x, 1) for x in first.scalar.quantile(expit(nodes))
            ]
            mass = np.average(chances, weights=weights) / first.mass
            if mass < 1e-4:
                raise ModelError(
                    f"The priors on {first.name} and {second.name} say that the test is worse "
                    "than chance. Reverse its coding with positive=, or change them."
                )
            total += math.log(mass)
        return total

    def named(self, stan: Mapping[str, Array]) -> Array:
        """Return a column for each row of `table`."""
        values = {
            kind: stan[STAN_NAMES.get(kind, kind)] * [element.unit for element in elements]
            + [element.offset for element in elements]
            for kind, elements in self.elements.items()
        }
        if "coefficient" in values:
            values["coefficient"][:, 0] -= values["coefficient"] @ self.risk_scaling.center
        if "slope" in values:
            for kind, slope in (("mean", "slope"), ("shift", "shift_slope")):
                by_marker = values[slope].reshape(*values[kind].shape, -1)
                values[kind] -= by_marker @ self.marker_scaling.center
        derived = []
        if "prevalence" in self._derived:
            derived.append(expit(values["coefficient"]))
        if "case_sd" in self._derived:
            derived.append(values["sd"] * np.exp(values["log_sd_ratio"]))
        if "correlation" in self._derived:
            derived.append(self._correlations(stan))
        if "covariance" in self._derived:
            rates = np.stack([1 - values["specificity"], values["sensitivity"]], axis=1)
            derived.append(self._covariances(rates, values["dependence"]).reshape(len(rates), -1))
        return np.hstack([*values.values(), *derived])

    def classes(self, draws: Draws) -> Classes:
        """Return named draws as the arrays that the likelihood reads."""
        size, markers = len(draws), len(self.markers)

        def of(kind: str) -> Array:
            return draws.matrix(self.table.index[self.table["variable"] == kind])

        correlation = np.broadcast_to(np.eye(markers), (size, 2, markers, markers))
        if pairs := self._marker_pairs:
            first, second = np.transpose(pairs)
            correlation = correlation.copy()
            correlation[..., first, second] = of("correlation").reshape(size, 2, -1)
            correlation[..., second, first] = correlation[..., first, second]
        slopes = (size, markers, len(self.study.covariate_names))
        rates = _inside(np.stack([1 - of("specificity"), of("sensitivity")], axis=1))
        sd_ratio = 1 if self.model.equal_variances else np.exp(of("log_sd_ratio"))
        return Classes(
            log_odds=logit(_inside(of("prevalence")))
            if self.model.by_population
            else of("coefficient"),
            mean=of("mean"),
            shift=of("shift"),
            sd=np.stack([of("sd"), of("sd") * sd_ratio], axis=1),
            skew=of("skew"),
            slope=of("slope").reshape(slopes),
            shift_slope=of("shift_slope").reshape(slopes),
            correlation=correlation,
            positive_rate=rates,
            covariance=self._covariances(rates, of("dependence")),
        )

    def _add(
        self, kind: str, name: str, default: Prior, keys: list[str], **placement: Any
    ) -> Element:
        """Add a parameter under the user's prior for the first of `keys` that has one."""
        if self._at_average(kind, name):
            keys = [*(f"average_{key}" for key in keys), *keys]
        self._keys += keys
        key = next((key for key in keys if plain_name(key) in self._priors), None)
        prior = default if key is None else self._priors[plain_name(key)]
        own_key = keys[0]
        if key is not None and key.startswith(_SPREADS[1:]) and kind == "sd":
            placement["on"] = key.partition("[")[0]
            own_key = placement["on"] + own_key.removeprefix("sd")
        self.in_force[own_key] = prior
        self.elements.setdefault(kind, []).append(element := Element(name, prior, **placement))
        return element

    def _at_average(self, kind: str, name: str) -> bool:
        """Return whether Stan's parameter is the named one at the covariates' means."""
        if name == INTERCEPT:
            return bool(self.risk_scaling.center.any())
        return kind in ("mean", "shift") and bool(self.marker_scaling.center.any())

    def _add_proportion(self, kind: str, labels: list[str], default: Prior) -> Element:
        name = _name(kind, *labels)
        element = self._add(kind, name, default, [name, kind], lower=0, upper=1)
        if not isinstance(element.prior, Beta | Uniform) or element.mass < 1:
            raise ModelError(
                f"{name!r} is a proportion, so its prior is a Beta, or a Uniform within 0 to 1, "
                f"not {element.prior}."
            )
        return element

    def _add_prevalence(self) -> None:
        if self.model.by_population:
            # Without a gold standard a marker cannot show that a class is empty.
            default = Beta(2, 2) if self.markers else Beta(1, 1)
            for labels in [[str(level)] for level in self.study.populations] or [[]]:
                self._add_proportion("prevalence", labels, default)
            return
        design = self.study.risk_design
        term_of = {column: term for term, columns in design.terms.items() for column in columns}
        for column, term in enumerate(design.names):
            scale, step = self.risk_scaling.scale[column], self.risk_scaling.step[column]
            name = _name("coefficient", term) if term.partition("[")[0] in _KINDS else term
            keys = [name, *({term_of[column]} - _KINDS), *["coefficient"] * (term != INTERCEPT)]
            self._add("coefficient", name, Normal(0, sd=1.5 / step), keys, unit=1 / scale)

    def _add_marker(self, marker: Marker, skew_bounds: tuple[float, float]) -> None:
        def add(kind: str, default: Prior, *terms: str, **placement: Any) -> None:
            kinds = _SPREADS if kind == "sd" else (kind,)
            name = self._marker_name(kind, marker, *terms)
            full = [_name(each, marker.name, *terms) for each in kinds]
            self._add(kind, name, default, [*full, *[name] * bool(terms), *kinds], **placement)

        scale = marker.scale
        add("mean", Normal(marker.center, sd=1.5 * scale), unit=scale, offset=marker.center)
        if self.study.anchored:
            add("shift", StudentT(4, 0, 1.5 * scale), unit=scale)
        else:
            add("shift", HalfStudentT(4, 1.5 * scale), unit=scale, lower=0)
        add("sd", Gamma(3, 3.5 / scale), unit=scale, lower=0)
        if not self.model.equal_variances:
            add("log_sd_ratio", Normal(0, sd=0.4))
        if self.model.shape == "skewed":
            add("skew", Uniform(*marker.skew_bounds), lower=skew_bounds[0], upper=skew_bounds[1])
        for column, term in enumerate(self.study.covariate_names):
            unit, step = scale / self.marker_scaling.scale[column], self.marker_scaling.step[column]
            add("slope", Normal(0, sd=scale / step), term, unit=unit)
            add("shift_slope", Normal(0, sd=0.5 * scale / step), term, unit=unit)

    def _add_tests(self) -> None:
        for test in self.model.tests:
            sensitivity = self._add_proportion("sensitivity", [test], Beta(1, 1))
            specificity = self._add_proportion("specificity", [test], Beta(1, 1))
            if not self.study.anchored:
                # Any lower, and no specificity could make the test better than chance.
                self.elements["sensitivity"][-1] = replace(
                    sensitivity, lower=1 - specificity.bounds[1]
                )
        for labels in self._pair_labels(self.model.tests, self.model.test_pairs[:, :2].tolist()):
            self._add_proportion("dependence", labels, Beta(1, 1))

    def _correlation_prior(self) -> LKJ:
        self._keys += ["correlation"] * bool(self.model.marker_blocks)
        prior = self._priors.get("correlation", LKJ(2)) if self.model.marker_blocks else LKJ(2)
        if not isinstance(prior, LKJ):
            raise ModelError(f"The prior on 'correlation' is an LKJ, such as LKJ(2), not {prior}.")
        return prior

    def _marker_name(self, kind: str, marker: Marker, *terms: str) -> str:
        return _name(kind, *[marker.name] * (len(self.markers) > 1), *terms)

    @staticmethod
    def _pair_labels(names: tuple[str, ...], pairs: list[Any]) -> list[list[str]]:
        return [[names[i], names[j], group] for group, (i, j) in product(CLASSES, pairs)]

    @property
    def _marker_pairs(self) -> list[tuple[int, int]]:
        return [pair for block in self.model.marker_blocks for pair in combinations(block, 2)]

    @cached_property
    def _derived(self) -> dict[str, list[str]]:
        model = self.model
        constant = not model.by_population and not model.risk_predictors.columns
        correlated = self._pair_labels(model.markers, self._marker_pairs)
        dependent = self._pair_labels(model.tests, model.test_pairs[:, :2].tolist())
        names = {
            "prevalence": ["prevalence"] * constant,
            "case_sd": [self._marker_name("case_sd", marker) for marker in self.markers]
            * (not model.equal_variances),
            "correlation": [_name("correlation", *labels) for labels in correlated],
            "covariance": [_name("covariance", *labels) for labels in dependent],
        }
        return {kind: rows for kind, rows in names.items() if rows}

    def _correlations(self, stan: Mapping[str, Array]) -> Array:
        parts = []
        for number, block in enumerate(self.model.marker_blocks, 1):
            factor = stan[f"L_block_{number}"]
            parts.append((factor @ factor.swapaxes(-1, -2))[..., *np.triu_indices(len(block), 1)])
        return np.concatenate(parts, axis=-1).reshape(len(factor), -1)

    def _covariances(self, rates: Array, dependence: Array) -> Array:
        first, second = (rates[..., tests] for tests in self.model.test_pairs.T[:2])
        largest = (np.minimum(first, second) - first * second) * self.covariance_shares
        return dependence.reshape(largest.shape) * largest


def _name(kind: str, *labels: str) -> str:
    return f"{kind}[{','.join(labels)}]" if labels else kind


def _inside(proportions: Array) -> Array:
    """Return proportions of which none has been rounded to 0 or 1."""
    return np.clip(proportions, 1e-16, 1 - 1e-16)
