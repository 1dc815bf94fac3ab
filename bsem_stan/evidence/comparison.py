"""Several models of the same data, side by side."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from bsem_stan._types import Array
from bsem_stan.errors import DataError, ModelError, listed
from bsem_stan.evidence.bayes_factors import (
    evidence_of,
    named_problems,
    refusals,
    require_comparable,
    unequal_priors,
)
from bsem_stan.evidence.criteria import Criterion, error_of_sum
from bsem_stan.evidence.result import Evidence
from bsem_stan.evidence.same_data import row_positions
from bsem_stan.inference.fit import Fit

_EVIDENCE = ["log_ml", "se", "log_bf", "prior", "probability", "reliable"]
_CRITERIA = ["elpd_loo", "se_loo", "elpd_diff", "se_diff", "p_loo", "pareto_k", "waic", "dic", "pd"]


def compare(
    fits: Mapping[Any, Fit[Any] | Evidence],
    prior: Any = None,
    *,
    leave_out: str | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Return a row for each model, with its posterior probability and information criteria.

    `log_bf` and `elpd_diff` are against the best model, and `pareto_k` is the largest.
    `attrs["notes"]` lists every caveat. Fits of different data raise `DataError`.

    Args:
        prior: The models' prior probabilities or odds, by name or in order; equal by default.
        leave_out: The unit of LOO and WAIC, such as a grouping factor.
        options: They go to `marginal_likelihood`.
    """
    models = by_label(fits)
    chances = model_weights(fits, prior, "prior")
    require_comparable(models)
    refused = refusals(models)
    estimates = {
        name: evidence_of(model, **options)
        for name, model in models.items()
        if not refusals({name: model})
    }
    table = pd.DataFrame(math.nan, list(models), _EVIDENCE + _CRITERIA)
    for name, evidence in estimates.items():
        table.loc[name, ["log_ml", "se"]] = evidence.log_ml, evidence.se
    table["log_bf"] = table["log_ml"] - table["log_ml"].max()
    table["prior"] = chances
    table["probability"] = posterior_probabilities(table["log_ml"].to_numpy(), chances)
    table["reliable"] = [name in estimates and estimates[name].reliable for name in models]
    if doubts := [*refused, *named_problems(estimates)]:
        warnings.warn("\n".join(doubts), stacklevel=2)

    sampled = {name: model for name, model in models.items() if isinstance(model, Fit)}
    caveats = _add_criteria(table, sampled, leave_out)
    table.attrs["notes"] = (*doubts, *unequal_priors(models), *caveats)
    return table.set_axis(pd.Index(list(fits), name="model", tupleize_cols=False))


def by_label(fits: Any) -> dict[str, Any]:
    """Return the models under the labels that messages use."""
    if not isinstance(fits, Mapping) or not fits:
        raise ModelError("Give the fits as a dict with a name for each: {'one factor': fit, ...}.")
    return {repr(name): fit for name, fit in fits.items()}


def model_weights(fits: Mapping[Any, Any], given: Any, argument: str) -> Array:
    """Return a user's weights for the models, in their order and with a sum of 1."""
    if isinstance(given, Mapping | pd.Series):
        if set(given.keys()) != set(fits):
            raise ModelError(f"{argument}= must have exactly the models' names: {listed(fits)}.")
        given = [given[name] for name in fits]
    try:
        weights = np.ones(len(fits)) if given is None else np.asarray(given, dtype=float)
    except (TypeError, ValueError):
        weights = np.empty(0)
    if weights.shape != (len(fits),) or not (weights >= 0).all() or not 0 < weights.sum() < np.inf:
        raise ModelError(
            f"{argument}= needs a number for each of the {len(fits)} models, none negative and "
            f"not all 0, but is {given!r}."
        )
    return weights / weights.sum()


def posterior_probabilities(log_ml: Array, prior: Array) -> Array:
    """Return each model's probability given the data."""
    with np.errstate(divide="ignore"):
        return softmax(log_ml + np.log(prior))


def aligned_elpd(
    fits: Mapping[str, Fit[Any]], criteria: Mapping[str, Criterion]
) -> tuple[Array, Array] | None:
    """Return the elpd by model and unit, and the units' counts, if the units can be matched."""
    first = next(iter(fits))
    outcomes, unit, counts = fits[first].problem.outcomes(), criteria[first].unit, None
    rows = []
    for name, criterion in criteria.items():
        order = row_positions(outcomes, fits[name].problem.outcomes())
        if order is None or criterion.unit != unit:
            return None
        if unit != "row" or len(criterion.counts) != len(order):
            if (order != np.arange(len(order))).any():
                return None
            order = np.arange(len(criterion.counts))
        counts = criterion.counts[order] if counts is None else counts
        if not np.array_equal(counts, criterion.counts[order]):
            return None
        rows.append(criterion.elpd_i[order])
    return np.array(rows), np.asarray(counts)


def _add_criteria(
    table: pd.DataFrame, fits: Mapping[str, Fit[Any]], leave_out: str | None
) -> list[str]:
    """Fill in LOO, WAIC and DIC, and return the caveats."""
    notes: list[str] = []
    loos = {}
    for name, fit in fits.items():
        dic = fit.dic()
        table.loc[name, ["dic", "pd"]] = dic.dic, dic.pd
        notes += named_problems({name: dic})
        try:
            loos[name] = loo = fit.loo(leave_out)
        except (DataError, ModelError) as error:  # a fit of summary statistics has no rows
            if leave_out is not None:
                raise ModelError(f"For {name}: {error}") from error
            notes.append(f"({name}) {error}")
            continue
        figures = loo.elpd, loo.se, loo.p, loo.largest_k, fit.waic(leave_out).ic
        table.loc[name, ["elpd_loo", "se_loo", "p_loo", "pareto_k", "waic"]] = figures
    if conditional := [name for name, fit in fits.items() if fit.draws.latent]:
        notes.append(
            f"DIC is conditional on the sampled effects of {', '.join(conditional)}, and not on "
            "effects that are integrated out. Rank these models by elpd_loo or probability."
        )
    notes += named_problems(loos)
    if len(units := {loo.unit for loo in loos.values()}) > 1:
        return [*notes, f"LOO and WAIC leave out unlike units ({listed(units)}); set leave_out=."]
    table["elpd_diff"] = table["elpd_loo"] - table["elpd_loo"].max()
    if loos and (aligned := aligned_elpd({name: fits[name] for name in loos}, loos)):
        elpd, counts = aligned
        differences = elpd - elpd[(elpd @ counts).argmax()]
        table.loc[list(loos), "se_diff"] = [error_of_sum(row, counts) for row in differences]
    elif loos:
        notes.append("se_diff is empty because the models' units cannot be matched one to one.")
    return notes
