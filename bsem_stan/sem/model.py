"""The models that users write: `CFA`, `SEM` and `Growth`."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd

from bsem_stan.data.tables import as_table, numeric, select
from bsem_stan.errors import DataError, ModelError, listed
from bsem_stan.inference.frozen import FrozenMap, frozen_priors
from bsem_stan.inference.model import Model
from bsem_stan.priors import LKJ, InverseWishart, Normal, Prior, ScalarPrior
from bsem_stan.sem.assignment import minor_key
from bsem_stan.sem.continuous import ContinuousProblem
from bsem_stan.sem.fit import SEMFit
from bsem_stan.sem.problem import StructuralProblem
from bsem_stan.sem.rows import LEVELS, ParameterTable, check_columns, observed_names
from bsem_stan.sem.sample import MISSING, Moments, Sample, group_labels
from bsem_stan.sem.scales import Scales
from bsem_stan.sem.syntax import parse
from bsem_stan.sem.table import build_table

if TYPE_CHECKING:
    from bsem_stan.sem.invariance import InvarianceTests
    from bsem_stan.sem.ml_fit import MLFit

MOST_GROUPS = 200
_MINOR = ("cross_loadings", "residual_covariances")
_APPROXIMATE = ("loadings", "intercepts", "thresholds", "regressions")


@dataclass(frozen=True)
class SEM(Model[SEMFit]):
    """A structural equation model in lavaan's syntax, with the defaults of lavaan's `sem`.

    Args:
        cross_loadings: A prior that frees every unlisted loading, in item SDs per
            factor SD. It turns `std_lv` on.
        residual_covariances: An `InverseWishart` or `LKJ` prior that frees them all.
            With two levels, this and `cross_loadings` reach both, unless given as a
            dict with the keys "within" or "between".
        priors: Priors by class, label or parameter name, in the data's units.
        std_lv: Fix each factor's variance to 1, rather than its first loading.
        group: The column that holds the groups.
        group_equal: Classes of parameters that are equal across groups, as in lavaan.
        group_partial: Parameters exempt from `group_equal` and `approximate`.
        approximate: For each class, the prior of the difference between two groups.
        missing: "fiml" uses every observed value; "listwise" drops incomplete rows.
        ordered: The items that are ordered categories; True for all.
        cluster: The column that holds the clusters of a two-level model.
    """

    syntax: str
    _: KW_ONLY
    cross_loadings: Prior | Mapping[str, Prior] | None = None
    residual_covariances: Prior | Mapping[str, Prior] | None = None
    std_lv: bool = False
    group: str | None = None
    group_equal: Iterable[str] = ()
    group_partial: Iterable[str] = ()
    approximate: Mapping[str, Prior] = field(default_factory=dict)
    missing: str = "fiml"
    ordered: Iterable[str] | bool = ()
    cluster: str | None = None

    fit_class = SEMFit
    kind: ClassVar[str] = "sem"
    title: ClassVar[str] = "Bayesian structural equation model"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.syntax, str):
            raise ModelError(f"The model must be text in lavaan's syntax, not {self.syntax!r}.")
        parse(self.syntax)
        for name in ("group_equal", "group_partial", "ordered"):
            object.__setattr__(self, name, _names(name, getattr(self, name)))
        object.__setattr__(self, "approximate", _approximate(self.approximate))
        if not isinstance(self.std_lv, bool | np.bool_):
            raise ModelError(f"std_lv must be True or False, not {self.std_lv!r}.")
        if self.missing not in MISSING:
            raise ModelError(f"missing must be one of {listed(MISSING)}, not {self.missing!r}.")
        for name in _MINOR:
            object.__setattr__(self, name, _by_level(name, getattr(self, name), self.cluster))
        if not all(isinstance(p, ScalarPrior) for p in self._minor("cross_loadings").values()):
            raise ModelError(
                "cross_loadings= takes a prior such as bs.Normal(0, var=0.01), "
                f"not {self.cross_loadings!r}."
            )
        matrix_priors = self._minor("residual_covariances").values()
        if not all(isinstance(prior, InverseWishart | LKJ) for prior in matrix_priors):
            raise ModelError(
                "residual_covariances= takes bs.InverseWishart(df) or bs.LKJ(eta), not "
                f"{self.residual_covariances!r}. For single pairs, list them in the model."
            )

    @property
    def minor_priors(self) -> Mapping[str, Prior]:
        """The small-variance priors that were given, by their arguments' names."""
        return {key: prior for name in _MINOR for key, prior in self._minor(name).items()}

    @property
    def approximate_priors(self) -> Mapping[str, Prior]:
        """The priors of differences between groups, by keys such as "approximate[loadings]"."""
        return self._minor("approximate")

    def _minor(self, name: str) -> dict[str, Prior]:
        given = getattr(self, name)
        if isinstance(given, Mapping):
            return {f"{name}[{level}]": prior for level, prior in given.items()}
        return {} if given is None else {name: given}

    def _levels_with(self, name: str) -> list[bool]:
        return [bool(minor_key(name, level, self.minor_priors)) for level in (1, 2)]

    def with_prior(self, key: str, prior: Prior) -> Self:
        """Return this model with one prior set.

        Besides those of `priors=`, the keys are "cross_loadings", "residual_covariances"
        and "approximate", which sets the prior of every class that is approximately equal.
        A key such as "cross_loadings[between]" sets one level, and "approximate[loadings]"
        one class.
        """
        changes: dict[str, Any] = {key: prior}
        name, _, level = key.removesuffix("]").partition("[")
        given = getattr(self, name) if name in (*_MINOR, "approximate") else None
        if level and (name in _MINOR or given):
            both = dict.fromkeys(LEVELS, given) if isinstance(given, Prior) else given
            changes = {name: {**(both or {}), level: prior}}
        elif given and isinstance(given, Mapping) and not level:
            changes = {key: dict.fromkeys(given, prior)}
        elif key not in _MINOR:
            return super().with_prior(key, prior)
        return replace(self, **changes)

    def given_priors(self) -> Mapping[str, Prior]:
        return {**self.minor_priors, **self.approximate_priors, **self.priors}

    def describe(self) -> list[str]:
        lines = [line.strip() for line in self.syntax.splitlines() if line.strip()]
        settings: dict[str, object] = {
            **self.minor_priors,
            "std_lv": self.std_lv,
            "group": self.group,
        }
        settings |= {
            name: ", ".join(getattr(self, name)) for name in ("group_equal", "group_partial")
        }
        settings |= {f"approximate {name}": prior for name, prior in self.approximate.items()}
        settings |= {"ordered": self.ordered, "cluster": self.cluster}
        settings["missing"] = self.missing if self.missing != "fiml" else None
        return [
            self.title,
            *lines,
            *(f"{name}: {value}" for name, value in settings.items() if value),
        ]

    @property
    def _two_level(self) -> bool:
        return self.cluster is not None or parse(self.syntax).levels > 1

    def bind(self, data: Any, *, like: Any = None) -> StructuralProblem:
        if self._two_level:
            from bsem_stan.sem import clustered

            return clustered.bind(self, data, like)
        if self.ordered:
            from bsem_stan.sem import ordered

            return ordered.bind(self, data, like)
        data, table, sample = self._prepare(data)
        return ContinuousProblem(self, data, table, sample, Scales.of_sample(table, sample), like)

    def fit_ml(self, data: Any) -> "MLFit":
        """Return the maximum-likelihood fit. Priors play no part in it."""
        from bsem_stan.sem.ml_fit import fit_ml

        if self.ordered and not self._two_level:
            raise ModelError("fit_ml() is for continuous items. With ordered=, use fit().")
        if self.minor_priors or self.approximate:
            raise ModelError(
                "Maximum likelihood cannot fit cross_loadings=, residual_covariances= or "
                "approximate=, which only their priors identify. Use fit(), or leave them out."
            )
        if self._two_level:
            from bsem_stan.sem import clustered

            return fit_ml(*clustered.prepare(self, data)[1:])
        return fit_ml(*self._prepare(data)[1:])

    def invariance(
        self, data: Any, difference: Prior | None = None, **options: Any
    ) -> "InvarianceTests":
        """Fit and compare the configural, metric, scalar and approximate models.

        Args:
            difference: The prior of each difference between two groups in the approximate
                model; by default `Normal(0, var=0.01)`, in the data's units.
            options: Passed on to `fit`.
        """
        from bsem_stan.sem.invariance import invariance

        return invariance(self, data, difference or Normal(0, var=0.01), options)

    def scaffold(self, design: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
        if self._two_level:
            from bsem_stan.sem import clustered

            return clustered.scaffold(self, design, rng)
        if self.ordered:
            from bsem_stan.sem import ordered

            return ordered.scaffold(self, design, rng)
        groups = group_labels(design[self.group]) if self.group in design else ()
        absent = [item for item in self.table(groups).items if item not in design]
        return design.assign(**{item: rng.standard_normal(len(design)) for item in absent})

    def table(self, groups: tuple[object, ...], **options: Any) -> ParameterTable:
        """Return the parameter table for the given groups; `options` go to `build_table`."""
        if len(groups) > MOST_GROUPS:
            raise DataError(
                f"{self.group!r} has {len(groups):,} groups, and the limit is {MOST_GROUPS}. "
                "For many small groups, use cluster=."
            )
        return build_table(
            self.syntax,
            kind=self.kind,
            std_lv=bool(self.std_lv) or self.cross_loadings is not None,
            groups=groups,
            group_equal=self.group_equal,
            group_partial=self.group_partial,
            approximate=self.approximate,
            cross_loadings=self._levels_with("cross_loadings"),
            residual_covariances=self._levels_with("residual_covariances"),
            **options,
        )

    def _prepare(self, data: Any) -> tuple[Any, ParameterTable, Sample]:
        """Return the data to keep, the parameter table and the sufficient statistics."""
        by_group = isinstance(data, Mapping) and any(isinstance(m, Moments) for m in data.values())
        if by_group or isinstance(data, Moments):
            table = self.table(tuple(data) if by_group else ())
            return data, table, Sample.from_moments(table, data)
        frame = self.columns(data)
        table = self.table(group_labels(frame[self.group]) if self.group is not None else ())
        return frame, table, Sample.from_frame(table, frame, group=self.group, missing=self.missing)

    def columns(self, data: Any) -> pd.DataFrame:
        """Return the checked columns that the model reads."""
        given, syntax = as_table(data), parse(self.syntax)
        check_columns(syntax, given.columns)
        names = list(observed_names(syntax))
        labels = [name for name in (self.group, self.cluster) if name is not None]
        for name in set(labels) & set(names):
            raise ModelError(f"{name!r} cannot both divide the rows and be in the model.")
        chosen = select(given, names + labels)
        if self.ordered:
            from bsem_stan.sem import ordered

            return pd.concat([ordered.read_columns(self, chosen, names), chosen[labels]], axis=1)
        return pd.concat([numeric(chosen, names), chosen[labels]], axis=1)


@dataclass(frozen=True)
class CFA(SEM):
    """A confirmatory factor model, with the defaults of lavaan's `cfa`. See `SEM`."""

    kind = "cfa"
    title = "Bayesian confirmatory factor analysis"


@dataclass(frozen=True)
class Growth(SEM):
    """A growth curve: intercepts are 0 and factor means free, as in lavaan. See `SEM`."""

    kind = "growth"
    title = "Bayesian growth curve model"


def _names(argument: str, value: Any) -> tuple[str, ...] | bool:
    if value is True and argument == "ordered":
        return True
    if value is None or value is False:
        return ()
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(name, str) for name in names):
        raise ModelError(f"{argument}= must be a list of names, not {value!r}.")
    return names


def _by_level(argument: str, given: object, cluster: str | None) -> object:
    if not isinstance(given, Mapping):
        return given
    if cluster is None or not set(given) <= set(LEVELS):
        raise ModelError(
            f"{argument}= takes a dict only with cluster=, and then its keys are "
            f"{listed(LEVELS)}. It has {dict(given)!r}."
        )
    chosen = {level: given[level] for level in LEVELS if given.get(level) is not None}
    return frozen_priors(argument, chosen) or None


def _approximate(given: object) -> FrozenMap[Prior]:
    priors = frozen_priors("approximate", given)
    for name, prior in priors.items():
        if name not in _APPROXIMATE:
            raise ModelError(f"approximate= has {name!r}; its classes are {listed(_APPROXIMATE)}.")
        if not isinstance(prior, Normal) or prior.mean != 0:
            raise ModelError(
                f"approximate= gives {name!r} the prior {prior}, but a difference between any two "
                "groups needs a normal prior around 0, such as bs.Normal(0, var=0.01)."
            )
    return priors
