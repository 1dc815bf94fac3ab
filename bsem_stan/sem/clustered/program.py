"""The Stan program of a two-level model.

Given its cluster's between part, a case follows the within model alone. That part is a
Cholesky factor of the between covariance times a standard normal vector, which the program
integrates out: a cluster adds (h' inverse(A) h - log|A|) / 2, where A is the vector's
posterior precision and h its pull. The blocks of `gaps.py` compute just that. Nothing inverts
the between covariance, so it may be singular.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bsem_stan._types import Array
from bsem_stan.sem.clustered.missing import missing_data
from bsem_stan.sem.clustered.statistics import Clusters
from bsem_stan.sem.coordinates import Coordinates
from bsem_stan.sem.gaps import Blocks, block_data
from bsem_stan.sem.likelihood import LOG_2PI
from bsem_stan.sem.parameter_block import ParameterBlock
from bsem_stan.sem.patterns import Patterns
from bsem_stan.sem.ridges import Total
from bsem_stan.sem.structure import Structure
from bsem_stan.stan.program import Program, render

if TYPE_CHECKING:
    from bsem_stan.sem.clustered.problem import TwoLevelProblem

_COSTLY_CELLS = 4000  # in the precision matrices of all kinds
_WITHIN = {f"residual_{name}": f"residual_{name}_w" for name in ("eta", "df", "scale_root")}


class Kinds(NamedTuple):
    """Clusters that have as many cases of each pattern, and so share their precision.

    Attributes:
        patterns: (kinds, patterns) the cases of a cluster that have each pattern.
        observed: (kinds, between items) the items of its own that a cluster has.
    """

    patterns: Array
    observed: Array
    counts: Array
    of_unit: Array

    @classmethod
    def of(cls, data: Clusters) -> "Kinds":
        """Return the kinds of a group, joining those whose clusters have several patterns."""
        patterns = np.zeros((len(data.counts), len(data.contrasts.counts)))
        patterns[data.slot_kind, data.slot_pattern] = data.slot_size
        signature = np.hstack([patterns, data.observed])
        _, example, kind = np.unique(signature, return_index=True, return_inverse=True, axis=0)
        counts = np.bincount(kind, data.counts)
        return cls(patterns[example], data.observed[example], counts, kind[data.unit_kind])


class TwoLevelWriter:
    """Writes the program; `start` holds the free parameters as the program samples them."""

    def __init__(self, problem: "TwoLevelProblem", start: Array) -> None:
        self.problem, self.start = problem, start
        self.groups: Sequence[Clusters] = problem.sample.groups
        self.kinds = [Kinds.of(group) for group in self.groups]
        shared = self.groups[0].link.any(axis=0)
        self.order = np.argsort(shared, kind="stable")  # items of the cluster itself come first
        self.own = self.order[: (~shared).sum()]
        self.incomplete = not all(group.contrasts.complete for group in self.groups)
        self.sizes = {"G": len(self.groups) * (len(self.groups) > 1), "Z": len(self.own)}
        for letter, layout in zip("wb", problem.layouts, strict=True):
            counts = map(len, (layout.items, layout.latents, layout.covariates))
            self.sizes |= {f"{size}_{letter}": n for size, n in zip("PQC", counts, strict=True)}

    def program(self) -> Program:
        """Return the program, which holds its plain form too."""
        return replace(self._program(self.problem.errors, self.total), plain=self._program())

    def free_values(self, stan: Mapping[str, Array]) -> Array:
        """Return the sampled free parameters, by draw, from either form's variables."""
        if "L_whitened" in stan and self.total is not None:
            return self.total.free_values(stan)
        return self.problem.coordinates.free_values(stan)

    @cached_property
    def total(self) -> Total | None:
        """The coordinates for many cases whose residual covariances are all free."""
        problem, (y_centre, y_unit, *x_scale) = self.problem, self._scales[0]
        mean, covariance = problem.sample.rough_moments(0, 1)
        cases = [
            Patterns.of_moments(
                mean, covariance * data.n, data.n - data.n_clusters, self.sizes["C_w"]
            ).rescaled(y_centre, y_unit, *x_scale)
            for data in self.groups
        ]
        found = Total.if_useful(
            problem.layouts[0], problem.coordinates, cases, problem.wishart_scales
        )
        block = found.coordinates.without if found else None
        return found if block and block.variances[0].level == 1 else None

    def _program(self, errors: Array | None = None, total: Total | None = None) -> Program:
        problem = self.problem
        coordinates = total.coordinates if total else problem.coordinates
        block = ParameterBlock(
            coordinates, self._wishart_scales(coordinates), errors, problem.unscaled
        )
        within, between = (Structure(at, block, centred=problem.centred) for at in problem.layouts)
        code = render(
            "sem/twolevel.stan.j2",
            p=block,
            within=within,
            between=between,
            sizes=self.sizes,
            incomplete=self.incomplete,
            blocks=self._blocks,
            total=total,
        )
        data = self._data | block.data() | self._by_group(within.data() | between.data())
        values = coordinates.stan_values(self.start)
        if total:
            # The between level may have constants of the same names.
            data |= {_WITHIN.get(key, key): value for key, value in total.data().items()}
            values = total.start(values, self.start)
        start = block.start(values)
        costly = self._lengths["N_kinds"] * len(self.order) ** 2 >= _COSTLY_CELLS
        return Program(
            code=code, data=data, inits=(start,), costly=costly, walled=block.constrained
        )

    def _wishart_scales(self, coordinates: Coordinates) -> dict[str, Array]:
        """Return the scale matrices of the blocks that `coordinates` keep."""
        plain, scales = self.problem.coordinates.matrices, self.problem.wishart_scales
        of_block = {
            block.variances[0].name: scale
            for each in plain
            for block, scale in zip(each.blocks, scales.get(each.name, ()), strict=False)
        }
        return {
            each.name: np.array([of_block[block.variances[0].name] for block in each.blocks])
            for each in coordinates.matrices
            if each.wishart
        }

    def _by_group(self, data: Mapping[str, Any]) -> dict[str, Any]:
        return {key: rows if self.sizes["G"] else rows[0] for key, rows in data.items()}

    @cached_property
    def _scales(self) -> list[tuple[Array, Array, Array, Array]]:
        """Each level's centres and units of the items, then of the covariates."""
        found = []
        for layout in self.problem.layouts:
            scales = self.problem.scales.at(layout.level)
            centre, unit = scales.arrays(layout.covariates)
            found.append((*scales.arrays(layout.items), centre * self.problem.centred, unit))
        return found

    @cached_property
    def _statistics(self) -> dict[str, Array]:
        """The statistics with a leading axis for the groups, all padded to the longest."""
        groups = [*map(self._group_statistics, self.groups, self.kinds)]
        stacked = {}
        for key in groups[0]:
            arrays = [np.asarray(group[key]) for group in groups]
            if arrays[0].ndim:
                # A repeated index points at something, and a repeated end makes an empty run.
                mode: Any = "edge" if arrays[0].dtype.kind == "i" else "constant"
                longest = np.max([array.shape for array in arrays], axis=0)
                arrays = [np.pad(a, [(0, n) for n in longest - a.shape], mode) for a in arrays]
            stacked[key] = np.array(arrays)
        return stacked

    def _group_statistics(self, data: Clusters, kinds: Kinds) -> dict[str, Any]:
        (y_centre, y_unit, *x_scale), (z_centre, z_unit, *w_scale) = self._scales
        contrasts, weight = data.contrasts, np.sqrt(data.cell_size)
        pattern = np.append(contrasts.pattern, data.slot_pattern[data.cell_slot])
        order = np.argsort(pattern, kind="stable")
        rows = replace(
            contrasts,
            pattern=pattern[order],
            design=np.vstack([contrasts.design, weight * data.cell_design])[order],
            responses=np.vstack([contrasts.responses, weight * data.cell_values])[order],
        ).rescaled(y_centre + data.link @ z_centre, y_unit, *x_scale)
        units = replace(
            contrasts,
            observed=data.observed,
            pattern=data.unit_kind,
            design=data.unit_design,
            responses=data.unit_values,
        ).rescaled(z_centre, z_unit, *w_scale)
        blank = np.zeros(len(contrasts.pattern), dtype=int)
        row_unit, row_weight = (np.append(blank, each)[order] for each in (data.cell_unit, weight))
        statistics = {
            "N": float(data.n),
            "y": rows.responses.T,
            "x": rows.design.T,
            "row_weight": row_weight,
            "row_unit": row_unit + 1,
            "w": units.design.T,
            "cluster_size": kinds.patterns.sum(axis=1),
        }
        if len(self.own):
            statistics |= {"J": float(data.n_clusters), "z": units.responses[:, self.own].T}
        if not self.incomplete:
            return statistics | {"mean_row": np.argsort(order)[len(blank) :] + 1}
        most_kinds = max(len(each.counts) for each in self.kinds)
        most_rows = max(len(each.contrasts.pattern) + len(each.cell_unit) for each in self.groups)
        padded = np.pad(kinds.patterns, ((0, most_kinds - len(kinds.counts)), (0, 0)))
        rows = replace(rows, counts=kinds.counts @ kinds.patterns)
        return statistics | missing_data(rows, row_unit, row_weight, padded, most_rows)

    @cached_property
    def _lengths(self) -> dict[str, int]:
        keys = {"rows": "y", "units": "w", "kinds": "cluster_size"}
        if self.incomplete:
            keys |= {"patterns": "pattern_count", "block": "block_cell", "gap": "gap_cell"}
            keys |= {"unseen": "unseen_source", "total": "total_source"}
        return {f"N_{name}": self._statistics[key].shape[-1] for name, key in keys.items()}

    @cached_property
    def _blocks(self) -> dict[str, Any]:
        return block_data(self._unknowns())

    def _unknowns(self) -> Iterator[Blocks]:
        """Yield where each kind's A and each unit's h stand, less the items that it observes."""
        size, kinds, units = len(self.order), self._lengths["N_kinds"], self._lengths["N_units"]
        for index, data in enumerate(self.kinds):
            first = index * size * (size * kinds + units)
            unknown = ~data.observed[:, self.order]
            widths = unknown.sum(axis=1)
            for width in np.unique(widths[widths > 0]):
                chosen = np.flatnonzero(widths == width)
                items = np.nonzero(unknown[chosen])[1].reshape(-1, width)
                members = np.flatnonzero(widths[data.of_unit] == width)
                owner = np.searchsorted(chosen, data.of_unit[members])
                columns = size * (size * chosen[:, None] + items)
                yield Blocks(
                    first + columns[:, None, :] + items[:, :, None],
                    first + size * (size * kinds + members[:, None]) + items[owner],
                    owner,
                    data.counts[chosen],
                )

    @cached_property
    def _data(self) -> dict[str, Any]:
        """The Stan data that do not depend on the coordinates."""
        y_unit, z_unit = (scales[1] for scales in self._scales)
        seen = sum(
            kinds.counts @ np.hstack([kinds.patterns @ data.contrasts.observed, kinds.observed])
            for data, kinds in zip(self.groups, self.kinds, strict=True)
        )
        return {
            **{name: size for name, size in self.sizes.items() if size},
            **self._lengths,
            "likelihood_power": 1.0,
            "log_constant": -(LOG_2PI / 2 + np.log(np.append(y_unit, z_unit))) @ seen,
            "link": (self.groups[0].link * z_unit / y_unit[:, None])[:, self.order],
            **({"order": self.order + 1} if len(self.own) else {}),
            **self._by_group(self._statistics),
            **self._blocks,
        }
