"""The results of a BROC model, in the markers' own units."""

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from itertools import chain, combinations
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import expit

from bsem_stan._types import Array
from bsem_stan.data.tables import as_table, select
from bsem_stan.errors import DataError, ModelError
from bsem_stan.inference.draws import describe
from bsem_stan.inference.fit import Fit
from bsem_stan.inference.summary import Section
from bsem_stan.roc import columns
from bsem_stan.roc.checks import predictive_check
from bsem_stan.roc.curves import Binormal
from bsem_stan.roc.identification import Identification, identify
from bsem_stan.roc.likelihood import Classes, binormal, in_blocks, log_joint, prior_log_odds
from bsem_stan.roc.problem import BROCProblem
from bsem_stan.roc.study import People
from bsem_stan.workflow.simulation import MAX_REPLICATIONS, require_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Covariates = Mapping[str, Any] | None
_ESTIMATES = ["mean", "median", "sd", "lower", "upper"]
_DRAWS_FOR_ROWS, _REPLICATES = 4000, 500


class BROCFit(Fit[BROCProblem]):
    """A BROC model's posterior.

    Results have `mean, median, sd, lower, upper` (95%). With skewed classes they are missing where
    `identified` is False. `at=` gives values of the markers' covariates, such as {"age": 60};
    without it a result is for the covariates' means.
    """

    @cached_property
    def classes(self) -> Classes:
        """The draws as arrays."""
        return self.problem.layout.classes(self.draws)

    def identification(self) -> Identification:
        """Return whether the data tell two classes apart, and why."""
        return self._identification

    def assuming_two_classes(self) -> Self:
        """Return this fit with its estimates shown even where `identified` is False."""
        trusting = copy.copy(self)
        trusting.extras = {**self.extras, "assume_two_classes": True}
        return trusting

    def auc(self, *, at: Covariates = None) -> pd.DataFrame:
        """Return each marker's area under the ROC curve."""
        return self._by_marker(lambda shape: shape.auc(), at)

    def derived_draws(self) -> Mapping[str, Array]:
        shapes = self._shapes(None) if self.model.markers else {}
        return {
            f"{result}[{name}]": draws.ravel()
            for name, shape in shapes.items()
            if not self._withholds or self.identification().holds_for(name)
            for result, draws in [("auc", shape.auc()), ("cutoff", shape.best_cutoff())]
        }

    def partial_auc(
        self, false_positive: tuple[float, float] = (0, 0.2), *, at: Covariates = None
    ) -> pd.DataFrame:
        """Return each marker's area over a range of false positive rates, not rescaled."""
        columns.require_range(false_positive)
        return self._by_marker(lambda shape: shape.partial_auc(*false_positive), at)

    def cutoff(
        self,
        *,
        sensitivity: float | None = None,
        specificity: float | None = None,
        cost_ratio: float | None = None,
        prevalence: float | None = None,
        at: Covariates = None,
    ) -> pd.DataFrame:
        """Return each marker's cut-off: by default, the one with the largest Youden index.

        Args:
            sensitivity, specificity: The rate to reach in its place.
            cost_ratio: The cost of a missed case over that of a false alarm; the cut-off then
                has the least expected cost.
            prevalence: With `cost_ratio`, the prevalence where the cut-off will be used, if it
                differs from the sample's.
        """
        if sum(goal is not None for goal in (sensitivity, specificity, cost_ratio)) > 1:
            raise ModelError("Give one of sensitivity=, specificity= and cost_ratio=.")
        if prevalence is not None and cost_ratio is None:
            raise ModelError("prevalence= changes a cut-off only together with cost_ratio=.")
        if sensitivity is not None:
            columns.require_proportion("sensitivity", sensitivity)
            return self._by_marker(lambda shape: shape.cutoff_for_sensitivity(sensitivity), at)
        if specificity is not None:
            columns.require_proportion("specificity", specificity)
            return self._by_marker(lambda shape: shape.cutoff_for_specificity(specificity), at)
        if cost_ratio is None:
            return self._by_marker(lambda shape: shape.best_cutoff(), at)
        if not 0 < cost_ratio < np.inf:
            raise ModelError(f"cost_ratio= must be a positive number, not {cost_ratio}.")
        share = self._case_share(prevalence)[:, None]
        return self._by_marker(lambda shape: shape.best_cutoff((1 / share - 1) / cost_ratio), at)

    def curve(
        self, false_positive: ArrayLike | None = None, *, at: Covariates = None
    ) -> pd.DataFrame:
        """Return each marker's sensitivity, with a pointwise band, by false positive rate."""
        rates = np.linspace(0, 1, 101) if false_positive is None else np.ravel(false_positive)
        if not ((rates >= 0) & (rates <= 1)).all():
            raise ModelError("false_positive= takes rates from 0 to 1.")
        tables = [
            self._shown(describe(shape.sensitivity(rates), rates), name)
            .reset_index(names="false_positive_rate")
            .assign(marker=name)
            for name, shape in self._shapes(at).items()
        ]
        order = ["marker", "false_positive_rate", *_ESTIMATES, "identified"]
        return pd.concat(tables, ignore_index=True)[order]

    def accuracy(
        self,
        cutoff: float | Mapping[str, float] | None = None,
        *,
        prevalence: float | None = None,
        at: Covariates = None,
    ) -> pd.DataFrame:
        """Return the sensitivity, specificity and predictive values of each marker and test.

        Args:
            cutoff: A score at or past it is positive. One number for a lone marker, or numbers by
                name; by default, the median of each marker's Youden cut-off.
            prevalence: For the predictive values, if it differs from the sample's.
        """
        markers = self.model.markers
        if cutoff is not None and not isinstance(cutoff, Mapping):
            if len(markers) != 1:
                raise ModelError("Give cut-offs by the marker's name, such as {'crp': 5}.")
            cutoff = {markers[0]: cutoff}
        columns.require_among("cutoff", cutoff or {}, markers, "markers")
        rates = {}
        for name, shape in (self._shapes(at) if markers else {}).items():
            value = (cutoff or {}).get(name)
            value = np.median(shape.best_cutoff()) if value is None else float(value)
            rates[name] = (value, *np.hstack(shape.rates(np.array([value]))).T)
        for test, name in enumerate(self.model.tests):
            rates[name] = (np.nan, *self.classes.positive_rate[:, :, test].T)
        share, tables = self._case_share(prevalence), {}
        for name, (value, false, true) in rates.items():
            with np.errstate(invalid="ignore"):
                measures = {
                    "sensitivity": true,
                    "specificity": 1 - false,
                    "ppv": share * true / (share * true + (1 - share) * false),
                    "npv": (1 - share) * (1 - false) / (1 - share * true - (1 - share) * false),
                }
            table = describe(np.column_stack(list(measures.values())), measures)
            tables[name] = self._shown(table.assign(cutoff=value), name)
        return pd.concat(tables, names=["marker", "measure"])

    def compare(self, *, at: Covariates = None) -> pd.DataFrame:
        """Return the difference of each two markers' AUCs, and `p_better`: P(first > second)."""
        aucs = {name: shape.auc() for name, shape in self._shapes(at).items()}
        if len(aucs) < 2:
            raise ModelError("A comparison needs at least two markers.")
        tables = []
        for pair in combinations(aucs, 2):
            difference = aucs[pair[0]] - aucs[pair[1]]
            index = pd.MultiIndex.from_tuples([pair], names=["first", "second"])
            table = describe(difference[:, None], index).assign(p_better=np.mean(difference > 0))
            tables.append(self._shown(table, *pair))
        return pd.concat(tables)

    def prevalence(self) -> pd.DataFrame:
        """Return the mean chance of being a case, overall and in each population."""
        study = self.problem.study
        shares = {"overall": self._prevalence}
        for number, label in enumerate(study.populations):
            members = study.people.take(study.people.population == number)
            shares[f"{self.model.population} = {label}"] = self._mean_chance(members)
        return self._shown(describe(np.column_stack(list(shares.values())), shares))

    def class_probabilities(self, data: Any = None) -> pd.DataFrame:
        """Return each person's probability of being a case, for the fitted rows or new ones.

        New rows need the covariates; a result that they lack counts as missing. The index is
        the data's, and a row that cannot be used has no estimate.
        """
        study = self.problem.study
        if data is None:
            people, pattern, index = study.people, study.pattern, self.data.index
        else:
            table = as_table(data)
            present = [name for name in self.model.outcomes if name in table]
            table = select(table, [*(present or self.model.outcomes), *self.model.conditions])
            people, pattern, index = *study.read_distinct(table), table.index
        classes = self.classes.for_rows(len(people.count), _DRAWS_FOR_ROWS)
        tables = []
        for part in in_blocks(people, classes):
            non_case, case = log_joint(study, classes, part, study.stepped)
            tables.append(describe(expit(case - non_case), range(len(part.count))))
        by_row = pd.concat(tables, ignore_index=True).reindex(pattern).set_axis(index)
        return self._shown(by_row)

    def predictive_check(self, replicates: int | None = None) -> pd.DataFrame:
        """Return statistics of the data beside those of data simulated from the posterior.

        `p` is the share of replicates above the observed value; near 0 or 1, the model fails.
        By default there are 500 replicates, and down to 100 for a large sample of markers.
        """
        if replicates is None:
            classes = self.classes.for_rows(self.n if self.model.markers else 1, _REPLICATES)
        else:
            require_count("replicates", replicates, MAX_REPLICATIONS)
            classes = self.classes.thinned(replicates)
        return predictive_check(self.problem.study, classes, self.rng("predictive check"))

    def plot_curve(self, *, at: Covariates = None, ax: "Axes | None" = None) -> "Axes":
        """Draw each marker's ROC curve and its band."""
        from bsem_stan.roc.plots import plot_curves

        return plot_curves(self.curve(np.linspace(0, 1, 101) ** 2, at=at), "median", ax)

    def plot_classes(self, *, ax: Any = None) -> Any:
        """Draw the fitted classes over each marker's histogram, a panel for each marker."""
        from bsem_stan.roc.plots import plot_classes

        study, rng = self.problem.study, self.rng("plot of the classes")
        return plot_classes(study, self.classes, self.cutoff(), rng, ax)

    def figures(self) -> Mapping[str, Callable[..., "Axes"]]:
        """Return the plots for the report, by caption."""
        plots: dict[str, Callable[..., Axes]] = {
            "ROC curves with 95% bands": self.plot_curve,
            "Fitted classes over the data": self.plot_classes,
        }
        return plots if self.model.markers else {}

    def sections(self) -> Iterable[Section]:
        """Return the body of the summary."""
        study, verdict = self.problem.study, self.identification()
        codings = (columns.describe_coding(*item) for item in study.meanings.items())
        yield Section("Model", notes=(*self.model.describe()[1:], *chain(*codings)))
        notes = [str(verdict)]
        if not verdict.identified:
            notes.append(
                "No AUC or cut-off is given, and the parameters describe an arbitrary split."
                if self._withholds
                else "The estimates below rest on the assumed shape and the priors, not the data."
            )
        elif not study.anchored:
            notes.append(
                "The classes are whatever these results have in common. Only verified diagnoses "
                "(reference=) can show that they are the condition that you mean."
            )
        yield Section("Identification", notes=tuple(notes))
        if verdict.identified or not self._withholds:
            if study.markers:
                where = " at the covariates' means" if study.covariate_names else ""
                yield Section(f"AUC{where}", self.auc())
                yield Section(f"Youden cut-off{where}", self.cutoff())
            if len(study.markers) > 1:
                yield Section("Differences in AUC", self.compare())
            yield Section("Accuracy", self.accuracy().dropna(axis=1, how="all"))
            yield Section("Prevalence", self.prevalence())
        yield from super().sections()

    @cached_property
    def _identification(self) -> Identification:
        return identify(self.problem.study, self.problem.layout, self.classes)

    @property
    def _withholds(self) -> bool:
        """Whether unidentified results are hidden. Those of tests alone have honest intervals."""
        skewed = self.model.shape == "skewed" and bool(self.model.markers)
        return skewed and not self.extras.get("assume_two_classes")

    def _shown(self, table: pd.DataFrame, *names: str) -> pd.DataFrame:
        """Add the verdict on the named markers, and hide what it does not support."""
        identified = self.identification().holds_for(*names)
        return (table * np.nan if self._withholds and not identified else table).assign(
            identified=identified
        )

    def _shapes(self, at: Covariates) -> dict[str, Binormal]:
        study = self.problem.study
        if not study.markers:
            raise ModelError("Binary tests have no ROC curve or cut-off; see accuracy().")
        if at is None:
            covariates = study.average_covariates
        else:
            needed = self.model.marker_predictors.columns
            columns.require_among("at", at, needed, "columns of covariates=")
            if not all(map(np.isscalar, at.values())):
                raise DataError("at= takes one value for each covariate, such as {'age': 60}.")
            covariates = study.marker_design.encode(pd.DataFrame([at]))[0][:, 1:]
        return {
            marker.name: binormal(study, self.classes, m, covariates)
            for m, marker in enumerate(study.markers)
        }

    def _by_marker(self, result: Callable[[Binormal], Array], at: Covariates) -> pd.DataFrame:
        tables = [
            self._shown(describe(result(shape).reshape(-1, 1), [name]), name)
            for name, shape in self._shapes(at).items()
        ]
        return pd.concat(tables).rename_axis("marker")

    @cached_property
    def _prevalence(self) -> Array:
        return self._mean_chance(self.problem.study.people)

    def _mean_chance(self, people: People) -> Array:
        study, classes = self.problem.study, self.classes
        if not self.model.conditions:
            people = people.take(slice(1))
        parts = in_blocks(people, classes)
        cases = np.sum([expit(prior_log_odds(study, classes, x)) @ x.count for x in parts], axis=0)
        return cases / people.count.sum()

    def _case_share(self, prevalence: float | None) -> Array:
        if prevalence is None:
            return self._prevalence
        columns.require_proportion("prevalence", prevalence)
        return np.full(len(self.classes), prevalence)
