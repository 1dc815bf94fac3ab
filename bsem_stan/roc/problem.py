"""A BROC model bound to its data."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bsem_stan._types import Array
from bsem_stan.data.tables import as_table, select
from bsem_stan.inference.draws import Draws
from bsem_stan.inference.problem import Problem
from bsem_stan.priors import Prior
from bsem_stan.roc.condensing import condensed
from bsem_stan.roc.likelihood import Classes, in_blocks, log_joint, log_sum, replicate
from bsem_stan.roc.parameters import Parameters
from bsem_stan.roc.program import build
from bsem_stan.roc.study import People, Study
from bsem_stan.stan.program import Program

if TYPE_CHECKING:
    from bsem_stan.roc.model import BROC


class BROCProblem(Problem):
    """The checked rows of a BROC model, with its parameters and its program."""

    def __init__(self, model: "BROC", data: Any, like: "BROCProblem | None") -> None:
        names = [*model.outcomes, *model.conditions, *filter(None, [model.count])]
        self.data = select(as_table(data), names)
        self.study: Study = Study.of(model, self.data, like.study if like else None)
        self.layout: Parameters = Parameters(self.study, like.layout if like else None)
        self.n = int(self.study.count.sum())
        self.counted_by = model.count
        unusable = np.count_nonzero((self.study.pattern < 0) & (self.study.row_count > 0))
        self.dropped = {"a covariate or every result is missing": int(unusable)}

    @cached_property
    def program(self) -> Program:
        """The Stan program with its data and starting values."""
        return build(self.study, self._condensed, self.layout)

    @property
    def parameters(self) -> pd.DataFrame:
        """A row for each reported parameter."""
        return self.layout.table

    def named_draws(
        self, stan: Mapping[str, Array], rng: np.random.Generator
    ) -> tuple[Array, Mapping[str, Array]]:
        """Return Stan's draws in the data's units."""
        return self.layout.named(stan), {}

    def legend(self) -> list[str]:
        """Return the name map and the rescaling."""
        study, layout = self.study, self.layout
        lines = [line for vector in layout.vectors.values() for line in vector.legend()]
        scaled = [
            *((marker.name, marker.center, marker.scale) for marker in study.markers),
            *layout.risk_scaling.columns(study.risk_design.names),
            *layout.marker_scaling.columns(study.covariate_names),
        ]
        if len(self._condensed.count) < len(study.count):
            lines.append("Each narrow bin of scores enters as two weighted rows, its Gauss rule.")
        return lines + [
            f"{name} enters as ({name} - {center:.6g}) / {scale:.6g}"
            for name, center, scale in dict.fromkeys(scaled)
            if (center, scale) != (0, 1)
        ]

    def outcomes(self) -> pd.DataFrame:
        """Return the coded results of the rows that are used, and any column of counts."""
        model, used = self.study.model, self.study.pattern >= 0
        values = self.study.outcomes(self.study.people)[self.study.pattern[used]]
        table = pd.DataFrame(values, self.data.index[used], list(model.outcomes))
        if model.count:
            table[model.count] = self.study.row_count[used]
        return table.astype(dict.fromkeys(table.columns[len(model.markers) :], "Int64"))

    def priors_in_force(self) -> tuple[Mapping[str, Prior], Mapping[str, Prior]]:
        """Return the priors of locations, then of spreads, by keys that `with_prior` takes."""
        locations = dict(self.layout.in_force)
        kinds = ("sd[", "variance[", "precision[", "log_sd_ratio[")
        spreads = {key: locations.pop(key) for key in list(locations) if key.startswith(kinds)}
        if self.study.model.marker_blocks:
            spreads["correlation"] = self.layout.lkj
        return locations, spreads

    def units(self) -> tuple[str, Array]:
        """Return how many people each unit of `log_likelihood` stands for."""
        return "row", self._units.count

    def log_likelihood(self, draws: Draws, units: slice) -> Array:
        """Return one person's log-likelihood by draw and unit, the class summed out."""
        return self.pointwise(draws)(units)

    def pointwise(self, draws: Draws) -> Callable[[slice], Array]:
        """Return `log_likelihood` at these draws."""
        classes = self.layout.classes(draws)
        return lambda units: np.hstack(list(self._by_block(classes, self._units.take(units))))

    def total_log_likelihood(self, draws: Draws) -> Array:
        """Return the log-likelihood of all the data for each draw, from the rows that Stan has."""
        classes, people = self.layout.classes(draws), self._condensed
        blocks = zip(self._by_block(classes, people), in_blocks(people, classes), strict=True)
        return sum((values @ part.count for values, part in blocks), np.zeros(len(classes)))

    def simulate(self, draw: Draws, rng: np.random.Generator) -> pd.DataFrame:
        """Return the data with new results. A table of counts is split into the new patterns."""
        study, model = self.study, self.study.model
        people, origin = replicate(study, self.layout.classes(draw), study.rows, rng)
        rows = np.flatnonzero(study.pattern >= 0)[origin]
        new = self.data.iloc[rows].copy()
        for name, values in zip(model.outcomes, study.outcomes(people).T, strict=True):
            if name in study.meanings:
                codes = {meaning: value for value, meaning in study.meanings[name].items()}
                values = pd.Series(values).map({0.0: 0, 1.0: 1} | codes).to_numpy()
            new[name] = values
        if model.count:
            return new.assign(**{model.count: people.count}).reset_index(drop=True)
        dropped = np.flatnonzero(study.pattern < 0)
        if not len(dropped):
            return new
        return pd.concat([new, self.data.iloc[dropped]]).iloc[np.argsort(np.r_[rows, dropped])]

    def _by_block(self, classes: Classes, people: People) -> Iterator[Array]:
        for part in in_blocks(people, classes):
            yield log_sum(*log_joint(self.study, classes, part, self.study.stepped))

    @cached_property
    def _condensed(self) -> People:
        return condensed(self.study)

    @cached_property
    def _units(self) -> People:
        """Rows in the data's order, so that models line up; for tests alone, their patterns."""
        return self.study.rows if self.study.markers else self.study.people
