"""Prior sensitivity: refits under other priors, and what changes between them."""

import contextlib
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from bsem_stan.errors import DataError, EngineError, ModelError, listed
from bsem_stan.inference.convergence import convergence
from bsem_stan.inference.draws import describe
from bsem_stan.inference.fit import Fit, Names
from bsem_stan.inference.model import Model
from bsem_stan.inference.summary import Section, Summary
from bsem_stan.inference.threads import one_blas_thread
from bsem_stan.priors import Prior, ScalarPrior
from bsem_stan.workflow.ladders import rescaled
from bsem_stan.workflow.runner import Sampling, Shelf, run_all
from bsem_stan.workflow.studies import Summarised

MAX_PRIORS = 1000

_CONCLUSIONS = np.array(["below 0", "includes 0", "above 0"])
_QUANTILE_ERROR = 2.67  # the Monte Carlo error of a normal's 2.5% point, in SD / sqrt(ESS)


@dataclass(frozen=True, eq=False)
class Refit:
    """One prior's fit, if there is one, with the figures of its row in the table."""

    fit: Fit[Any] | None
    figures: Mapping[str, Any]


@dataclass(frozen=True, eq=False, repr=False)
class Sensitivity(Summarised):
    """Fits of one data set under several priors.

    Attributes:
        title: What was varied.
        preferred: The row to measure the others from, if it converged.
        signed: Whether to list the varied parameters whose intervals exclude 0.
    """

    title: str
    refits: Mapping[str, Refit]
    preferred: str | None = None
    signed: bool = False

    @property
    def fits(self) -> dict[str, Fit[Any]]:
        """The fit under each prior, converged or not."""
        return {label: refit.fit for label, refit in self.refits.items() if refit.fit is not None}

    @property
    def reference(self) -> str | None:
        """The model's own prior if it is listed and converged; else the first that converged."""
        return (
            self.preferred
            if self.preferred in self._posteriors
            else next(iter(self._posteriors), None)
        )

    @cached_property
    def estimates(self) -> pd.DataFrame:
        """Each parameter under each prior that converged.

        `shift` is the median's distance from the reference's, in the reference's posterior SDs,
        and `percent` the same as a percentage of the reference's median. `borderline` marks a
        changed conclusion that Monte Carlo error could explain.
        """
        if self.reference is None:
            raise ModelError("No fit converged, so there are no estimates. See the table's notes.")
        base = self._posteriors[self.reference]
        tables = {label: _compared(table, base) for label, table in self._posteriors.items()}
        return pd.concat(tables, names=["prior", "parameter"])

    @property
    def changes(self) -> pd.DataFrame:
        """The rows of `estimates` whose 95% interval lies otherwise to 0 than the reference's."""
        changed = self.estimates[self.estimates["changed"]]
        return changed[["median", "lower", "upper", "conclusion", "reference", "borderline"]]

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each prior: convergence, fit, evidence, the largest shift and any note."""
        rows = {label: {**r.figures, **self._movement(label)} for label, r in self.refits.items()}
        table = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="prior"))
        if "changes" in table:
            table["changes"] = table["changes"].astype("Int64")
        return table[[*table.columns.drop("note"), "note"]]

    def sections(self) -> list[Section]:
        """Return the body of the summary, which the report shows too."""
        groups = self.table.groupby("note", sort=False)
        notes = [f"{'; '.join(rows.index)}: {note}" for note, rows in groups if note]
        if self.reference is not None:
            notes.insert(0, f"Shifts are in posterior SDs, from the fit under {self.reference}.")
        sections = [Section(self.title, self.table.drop(columns="note"), tuple(notes))]
        if self.reference is not None:
            changed = Section("Conclusions that change", self.changes)
            same = Section(changed.heading, notes=("None: no 95% interval changes its side of 0.",))
            sections.append(changed if len(self.changes) else same)
        return sections

    def summary(self) -> Summary:
        """Return the results as text, which a notebook shows as HTML."""
        return Summary.of(self.sections())

    def plot(self, names: Names = None, *, ax: Any = None) -> Any:
        """Plot intervals under each prior; by default, of the 12 parameters that move most.

        Named parameters keep their units; the default ones are in the reference's posterior SDs.
        """
        from bsem_stan.workflow import plots

        movement = self.estimates["shift"].abs().groupby("parameter", sort=False).max().dropna()
        kinds = self.fits[str(self.reference)].naming["variable"]
        chosen = plots.named(names, movement.index, kinds.reindex(movement.index))
        shown = chosen or list(movement.index[movement.rank(method="first", ascending=False) <= 12])
        base = self._posteriors[str(self.reference)].reindex(shown)
        tables = {
            label: table.reindex(shown)[["median", "lower", "upper"]]
            for label, table in self._posteriors.items()
        }
        if chosen:
            return plots.forest(tables, "median and 95% interval", ax)
        scaled = {
            k: t.sub(base["median"], axis=0).div(base["sd"], axis=0) for k, t in tables.items()
        }
        return plots.forest(scaled, "median and 95% interval, in SDs from the reference", ax)

    def plot_fit(self, column: str | None = None, *, ax: Any = None) -> Any:
        """Plot a column of `table` by prior; by default the first measure of fit or evidence."""
        from bsem_stan.workflow import plots

        numbers = self.table.select_dtypes("number").astype(float)
        measures = [name for name in numbers if name not in ("rhat", "ess", "divergences")]
        name = plots.named(column or [*measures, "rhat"][0], numbers.columns)[0]
        return plots.by_prior(numbers[name], self.table["converged"], ax)

    @cached_property
    def _posteriors(self) -> dict[str, pd.DataFrame]:
        tables = {label: _posterior(fit) for label, fit in self.fits.items() if fit.converged}
        return {label: table[table["sd"] > 0] for label, table in tables.items()}

    @cached_property
    def _varied(self) -> pd.Index:
        """The parameters whose priors differ between the rows, variances aside."""
        naming = pd.concat([fit.naming for fit in self.fits.values()])
        if "lhs" in naming:
            naming = naming[naming["lhs"] != naming["rhs"]]
        kinds = naming["prior"].groupby(level=0, sort=False).nunique()
        return kinds.index[kinds > 1]

    def _movement(self, label: str) -> dict[str, Any]:
        if label not in self._posteriors:
            return {}
        rows = self.estimates.loc[label]
        distance = rows["shift"].abs().fillna(0.0)
        figures = {
            "largest_shift": distance.max(),
            "moved_most": distance.idxmax() if distance.max() else "",
            "changes": rows["changed"].sum(),
        }
        clear = rows.index[rows["conclusion"] != _CONCLUSIONS[1]].intersection(self._varied)
        return figures | ({"excluding_zero": ", ".join(clear)} if self.signed else {})


def _posterior(fit: Any) -> pd.DataFrame:
    """Return the parameters, and any further quantities that the family reports, such as an AUC."""
    derived = fit.derived_draws()
    if not derived:
        return fit.parameters()
    values = np.column_stack(list(derived.values()))
    sizes = convergence(values.reshape(*fit.draws.values.shape[:2], -1))
    return pd.concat([fit.parameters(), describe(values, derived).assign(ess_tail=sizes.ess_tail)])


def _compared(table: pd.DataFrame, base: pd.DataFrame) -> pd.DataFrame:
    def conclusion(rows: pd.DataFrame) -> Any:
        return _CONCLUSIONS[1 + (rows["lower"] > 0).astype(int) - (rows["upper"] < 0)]

    base = base.reindex(table.index)
    difference = table["median"] - base["median"]
    changed = (conclusion(table) != conclusion(base)) & base["sd"].notna()
    end = np.where(
        base["median"] > 0, table["lower"] - base["lower"], table["upper"] - base["upper"]
    )
    error = _QUANTILE_ERROR * np.sqrt(sum(t["sd"] ** 2 / t["ess_tail"] for t in (table, base)))
    return table[["median", "sd", "lower", "upper"]].assign(
        shift=difference / base["sd"],
        percent=100 * difference / base["median"].abs(),
        conclusion=conclusion(table),
        reference=conclusion(base),
        changed=changed,
        borderline=changed & (np.abs(end) < 3 * error),
    )


def sensitivity(
    model: Model[Any],
    data: Any,
    key: str,
    priors: Iterable[Prior] | Mapping[str, Prior] | None = None,
    *,
    evidence: bool = True,
    seed: int = 1,
    folder: str | PathLike[str] | None = None,
    executor: Executor | None = None,
    workers: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Sensitivity:
    """Refit `model` with each of `priors` under `key`, and return what changes.

    A prior under which the fit does not converge is a row with a note.

    Args:
        key: A key of the model's `priors=`, "cross_loadings" or "residual_covariances".
        priors: A list, or a dict by label. Left out: the prior in force, from a quarter to
            four times as wide.
        evidence: Whether to compute each marginal likelihood and DIC.
        folder: Where to keep each fit, with its data, so that the same call resumes.
        executor, workers, options: As for `bs.study`.
    """
    sampling = Sampling.of(seed, options)
    with one_blas_thread():
        own = model.given_priors().get(key)
        labelled = _labelled(_around(model, data, key) if priors is None else priors)
        models = {label: model.with_prior(key, prior) for label, prior in labelled.items()}
        for each in models.values():  # so that bad input fails before any fit
            data = each.bind(data).data
    how = {"executor": executor, "workers": workers, "show_progress": progress}
    jobs = {label: (each, data, sampling, evidence) for label, each in models.items()}
    return Sensitivity(
        f"Sensitivity to the prior of {key}",
        refit_all(jobs, how, folder),
        next((label for label, prior in labelled.items() if prior == own), None),
        all(not isinstance(p, ScalarPrior) or p.support[0] < 0 for p in labelled.values()),
    )


def _around(model: Model[Any], data: Any, key: str) -> list[Prior]:
    locations, spreads = model.bind(data).priors_in_force()
    known = {**locations, **spreads, **model.given_priors()}
    if key not in known:
        raise ModelError(f"Give a list of priors for {key!r}, or take one of {listed(known, 60)}.")
    return list(dict.fromkeys(rescaled(known[key], factor) for factor in (1, 0.25, 0.5, 2, 4)))


def _labelled(priors: Any) -> dict[str, Prior]:
    several = isinstance(priors, Iterable) and not isinstance(priors, str)
    given = list(priors.values() if isinstance(priors, Mapping) else priors) if several else []
    if not 1 <= len(given) <= MAX_PRIORS or not all(isinstance(p, Prior) for p in given):
        raise ModelError(
            f"priors must be a list of 1 to {MAX_PRIORS:,} priors, such as "
            f"[bs.Normal(0, var=0.01), bs.Normal(0, var=0.1)], not {priors!r}."
        )
    labelled: dict[str, Prior] = {}
    labels = map(str, priors if isinstance(priors, Mapping) else given)
    for i, (label, prior) in enumerate(zip(labels, given, strict=True), 1):
        labelled[f"{label} ({i})" if label in labelled else label] = prior
    return labelled


def refit_all(
    jobs: Mapping[str, tuple[Model[Any], Any, Sampling, bool]],
    how: Mapping[str, Any],
    folder: str | PathLike[str] | None = None,
) -> dict[str, Refit]:
    """Return `refit` of each job, by label. Those already in `folder` are not run again."""
    done: dict[str, Refit] = {}
    names = {}
    shelf = None if folder is None else Shelf(folder)
    if shelf is not None:
        from bsem_stan.inference.storage import load

        for label, (model, data, sampling, evidence) in jobs.items():
            names[label] = sampling.fingerprint(model.bind(data), model, evidence)
            if (figures := shelf.get(names[label])) is not None:
                with contextlib.suppress(DataError):  # a damaged fit is made again
                    done[label] = Refit(load(shelf.folder / f"{names[label]}.nc"), figures)

    def finish(label: str, result: Refit) -> None:
        done[label] = result
        if shelf is not None and result.fit is not None:
            result.fit.save(shelf.folder / f"{names[label]}.nc")
            shelf.put(names[label], result.figures)

    run_all(refit, {label: job for label, job in jobs.items() if label not in done}, finish, **how)
    return {label: done[label] for label in jobs}


def refit(
    model: Model[Any], data: Any, sampling: Sampling, evidence: bool, **changes: Any
) -> Refit:
    """Fit one model. A failure is a note."""
    try:
        fit = sampling.fit(model, model.bind(data), **changes)
    except (ModelError, EngineError) as error:
        return Refit(None, {"converged": False, "note": str(error)})
    return measured(fit, evidence)


def measured(fit: Fit[Any], evidence: bool) -> Refit:
    """Return a fit with its convergence and, if it converged, its fit and evidence."""
    checks = fit.diagnostics()
    figures: dict[str, Any] = {
        "converged": checks.converged,
        "rhat": checks.max_rhat,
        "ess": fit.run.convergence.smallest_ess,
        "divergences": checks.divergences,
    }
    notes = list(checks.problems)
    measures = [_fit_indices, *([_evidence, _dic] if evidence else [])]
    for measure in measures if checks.converged else []:
        try:
            figures |= {name: float(value) for name, value in measure(fit).items()}
        except (ModelError, DataError, EngineError) as error:
            notes.append(str(error))
    return Refit(fit, figures | {"note": " ".join(notes)})


def _fit_indices(fit: Any) -> dict[str, float]:
    if not hasattr(fit, "fit_indices"):
        return {}
    return fit.fit_indices()["estimate"].filter(["ppp", "brmsea", "bcfi", "btli"]).to_dict()


def _evidence(fit: Fit[Any]) -> dict[str, float]:
    if refusal := fit.problem.evidence_refusal():
        raise ModelError(refusal)
    result = fit.marginal_likelihood()
    if not result.reliable:
        raise ModelError(f"Its marginal likelihood is not reliable. {' '.join(result.problems)}")
    return {"log_ml": result.log_ml, "log_ml_se": result.se}


def _dic(fit: Fit[Any]) -> dict[str, float]:
    result = fit.dic()
    if not result.reliable:
        raise ModelError(f"Its DIC is not reliable. {' '.join(result.problems)}")
    return {"dic": result.dic}
