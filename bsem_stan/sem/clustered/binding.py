"""From a model with `cluster=` and a table of data to a checked problem."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bsem_stan.errors import DataError, ModelError
from bsem_stan.sem.clustered.problem import TwoLevelProblem
from bsem_stan.sem.clustered.sample import TwoLevelSample
from bsem_stan.sem.rows import ParameterTable
from bsem_stan.sem.sample import Moments, group_labels
from bsem_stan.sem.scales import Scales
from bsem_stan.sem.syntax import parse

if TYPE_CHECKING:
    from bsem_stan.sem.model import SEM


def bind(model: "SEM", data: Any, like: Any = None) -> TwoLevelProblem:
    """Return the model bound to `data`; default priors follow `like` if it is given."""
    frame, table, sample = prepare(model, data)
    scales = replace(_level_scales(sample, 1), between=_level_scales(sample, 2))
    return TwoLevelProblem(model, frame, table, sample, scales, like)


def prepare(model: "SEM", data: Any) -> tuple[pd.DataFrame, ParameterTable, TwoLevelSample]:
    """Return the columns to keep, the parameter table and the sufficient statistics."""
    cluster = _checked_cluster(model)
    given = data.values() if isinstance(data, Mapping) else [data]
    if any(isinstance(each, Moments) for each in given):
        raise DataError("A two-level model needs the rows with their clusters, not Moments.")
    frame = model.columns(data)
    table = model.table(group_labels(frame[model.group]) if model.group is not None else ())
    options: dict[str, Any] = {"cluster": cluster, "group": model.group, "missing": model.missing}
    return frame, table, TwoLevelSample.from_frame(table, frame, **options)


def scaffold(model: "SEM", design: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Return `design` with a placeholder for each item that it lacks, of variance 1 by level."""
    cluster = _checked_cluster(model)
    if cluster not in design:
        raise DataError(
            f"A two-level simulation needs a table with the column {cluster!r}, such as "
            f"pd.DataFrame({{{cluster!r}: np.repeat(range(50), 10)}}) for 50 clusters of 10."
        )
    table = model.table(group_labels(design[model.group]) if model.group in design else ())
    within, between = table.levels
    codes = pd.factorize(design[cluster], use_na_sentinel=False)[0]
    placeholders = {
        item: (item in within.items) * rng.standard_normal(len(design))
        + (item in between.items) * rng.standard_normal(len(design))[codes]
        for item in table.items
        if item not in design
    }
    return design.assign(**placeholders)


def _checked_cluster(model: "SEM") -> str:
    """Return the cluster column's name, or refuse settings that do not go with two levels."""
    if model.cluster is None:
        raise ModelError(
            "The model has 'level:' blocks, so name the column of the clusters: cluster='school'."
        )
    if parse(model.syntax).levels != 2:
        raise ModelError(
            "cluster= needs a model in two blocks: 'level: 1' for the differences within "
            "clusters and 'level: 2' for those between them. Both may hold the same model."
        )
    if model.ordered:
        raise ModelError(
            "ordered= cannot be combined with cluster=: two-level models take continuous items. "
            "Leave out ordered= to treat the categories as scores."
        )
    if model.cluster == model.group:
        raise ModelError(f"{model.cluster!r} cannot be both group= and cluster=. Keep one.")
    return model.cluster


def _level_scales(sample: TwoLevelSample, level: int) -> Scales:
    """Return the SDs within clusters, or those of the cluster means, over all groups."""
    table = sample.table
    variables = table.levels[level - 1]
    moments = [sample.rough_moments(group, level) for group in range(table.n_groups)]
    counts = [data.n if level == 1 else data.n_clusters for data in sample.clusters]
    centres = np.average([mean for mean, _ in moments], axis=0, weights=counts)
    squares = [np.diag(cov) + (mean - centres) ** 2 for mean, cov in moments]
    units = np.sqrt(np.average(squares, axis=0, weights=counts))
    centres, units = (np.roll(each, -len(variables.covariates)) for each in (centres, units))
    if level == 1:
        centres[: len(variables.items)][sample.clusters[0].link.any(axis=1)] = 0
    rows = tuple(row for row in table.rows if row.level == level)
    return Scales.of(replace(table, rows=rows, levels=(variables,)), centres, units)
