"""The Stan program of a structural equation model with continuous items."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from bsem_stan._types import Array
from bsem_stan.sem.assignment import tied_rows
from bsem_stan.sem.coordinates import Coordinates
from bsem_stan.sem.gaps import gap_data
from bsem_stan.sem.likelihood import LOG_2PI
from bsem_stan.sem.matrices import Layout
from bsem_stan.sem.parameter_block import ParameterBlock
from bsem_stan.sem.patterns import Patterns, scatter_root
from bsem_stan.sem.ridges import Anchored, Total
from bsem_stan.sem.structure import Structure
from bsem_stan.stan.program import Program, render


class ProgramWriter:
    """Writes the program in the coordinates that suit the data, and reads its draws.

    Args:
        groups: Each group's standardised data.
        start: Starting values of the free parameters.
        errors: Their rough standard errors.
        unscaled: The free variances in whose SD no path is sampled.
        centred: Whether the program samples the items' means rather than their intercepts.
    """

    def __init__(
        self,
        layout: Layout,
        coordinates: Coordinates,
        groups: list[Patterns],
        *,
        start: Array,
        errors: Array,
        unscaled: list[int],
        wishart_scales: Mapping[str, Array],
        centred: bool,
    ) -> None:
        self.layout, self.coordinates, self.groups = layout, coordinates, groups
        self.start, self.errors, self.unscaled = start, errors, unscaled
        self.wishart_scales, self.centred = wishart_scales, centred
        self.total = Total.if_useful(layout, coordinates, groups, wishart_scales)
        self.gaps = {} if all(group.complete for group in groups) else gap_data(groups)
        self.sizes = {
            "P": len(layout.items),
            "Q": len(layout.latents),
            "C": len(layout.covariates),
            "G": len(groups) if len(groups) > 1 else 0,
        }

    def program(self) -> Program:
        """Return the program, which holds its plain form too."""
        program = replace(self._program(tuned=True), plain=self._program(tuned=False))
        table = self.layout.table
        shared = any(len({row.group for row in rows}) > 1 for rows in tied_rows(table))
        if shared or table.approximate:
            # Groups that share parameters all move together against the reference group.
            return replace(program, dense_up_to=1500, costly=table.n_free > 400)
        # Gaps make a gradient dearer, and the metric's own cost counts for less.
        return replace(program, dense_up_to=400) if self.gaps else program

    def free_values(self, stan: Mapping[str, Array]) -> Array:
        """Return the table's free parameters, by draw, from either form's variables."""
        if self.total is not None and "L_whitened" in stan:
            return self.total.free_values(stan)
        return self.coordinates.free_values(stan)

    def _program(self, *, tuned: bool) -> Program:
        total = self.total if tuned else None
        coordinates = total.coordinates if total else self.coordinates
        block = ParameterBlock(
            coordinates, self.wishart_scales, self.errors if tuned else None, self.unscaled
        )
        structure = Structure(self.layout, block, centred=self.centred)
        if not self.layout.phantoms:
            structure.keep_residual_root(block)
        values = coordinates.stan_values(self.start)
        n = self.groups[0].n
        anchored = None
        if tuned and not total:
            anchored = Anchored.if_useful(coordinates, structure.cells, values, n)
        data = {**self._data, **block.data(), **self._by_group(structure.data())}
        if ridge := total or anchored:
            data, values = data | ridge.data(), ridge.start(values, self.start)
        code = render(
            "sem/sem.stan.j2",
            p=block,
            s=structure,
            sizes=self.sizes,
            gaps=self.gaps,
            anchored=anchored,
            total=total,
        )
        return Program(code=code, data=data, inits=(block.start(values),), walled=block.constrained)

    @cached_property
    def _data(self) -> dict[str, Any]:
        """The Stan data that do not depend on the coordinates."""
        statistics = [_statistics(group) for group in self.groups]
        by_group = {key: [each[key] for each in statistics] for key in statistics[0]}
        by_group |= {key: self.gaps[key] for key in ("gap_first", "gap_last") if self.gaps}
        log_units = np.log(self.coordinates.scales.arrays(self.layout.items)[1])
        seen = sum(np.diag(group.coverage) for group in self.groups)
        return {
            **{name: size for name, size in self.sizes.items() if size},
            "likelihood_power": 1.0,
            "log_constant": -(LOG_2PI / 2 + log_units) @ seen,
            **self.gaps,
            **self._by_group(by_group),
        }

    def _by_group(self, data: Mapping[str, Any]) -> dict[str, Any]:
        """Return data with a row for each group; a single group's program has no such axis."""
        return {key: rows if self.sizes["G"] else rows[0] for key, rows in data.items()}


def _statistics(group: Patterns) -> dict[str, Any]:
    """Return one group's sufficient statistics; a missing value counts as 0."""
    basis, triangle = np.linalg.qr(group.design)
    projected = basis.T @ group.responses
    residuals = group.responses - basis @ projected
    statistics = {"N": float(group.n), "scatter_root": scatter_root(residuals.T @ residuals).T}
    least_squares = np.linalg.solve(triangle, projected).T
    if len(triangle) == 1:
        return statistics | {"y_mean": least_squares[:, 0]}
    return statistics | {"least_squares": least_squares, "design_root": triangle.T}
