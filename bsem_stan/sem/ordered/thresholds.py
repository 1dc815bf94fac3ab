"""Keeping each item's thresholds in order, whatever is fixed, tied or nearly equal.

The free thresholds are cut into rising chains, sampled as a first value and positive steps. An
order that no chain implies, as under partial invariance, is kept by rejection. The thresholds'
prior is the product of their own, truncated to the order and normalised.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from bsem_stan._types import Array
from bsem_stan.errors import ModelError
from bsem_stan.sem.cells import Cells
from bsem_stan.sem.coordinates import Coordinates
from bsem_stan.sem.matrices import row_values
from bsem_stan.sem.ordered.sample import threshold_rows

_QUANTILES = (np.arange(2000) + 0.5) / 2000
_MASS_DRAWS = 100_000


def rising_chains(nodes: Iterable[int], pairs: Iterable[tuple[int, int]]) -> list[list[int]]:
    """Return chains that hold each node once, linked by as many (lower, upper) pairs as fit."""
    chain_of = {node: [node] for node in nodes}
    for lower, upper in pairs:
        below, above = chain_of[lower], chain_of[upper]
        if below is not above and below[-1] == lower and above[0] == upper:
            below += above
            chain_of |= dict.fromkeys(above, below)
    return list({chain[0]: chain for chain in chain_of.values()}.values())


class Thresholds:
    """What `ordered_thresholds.stan.j2` needs.

    Attributes:
        rows: The thresholds' rows of the table, by group.
        pairs: Each two neighbouring thresholds, as positions in the flattened `rows`.
        frees: The free thresholds, chain after chain.
        checked: The pairs that only rejection keeps in order.
        near: The positions of thresholds among the approximately equal parameters.
    """

    def __init__(self, coordinates: Coordinates) -> None:
        self.coordinates, table = coordinates, coordinates.table
        self.rows = threshold_rows(table)
        self._flat = flat = [table.rows[index] for index in self.rows.ravel()]
        distinct = {
            tuple((row.free, row.value) for row in (low, high)): (at, at + 1)
            for at, (low, high) in enumerate(pairwise(flat))
            if (low.group, low.lhs) == (high.group, high.lhs)
        }
        self.pairs = list(distinct.values())
        frees = [row.free for row in flat if row.free is not None]
        for row in (coordinates.choices[free].row for free in frees):
            if row.op != "|":
                raise ModelError(f"A threshold can be tied only to thresholds, not {row.name!r}.")
        self.chains = rising_chains(frees, self._free_pairs(self.pairs))
        self.frees = [free for chain in self.chains for free in chain]
        linked = {pair for chain in self.chains for pair in pairwise(chain)}
        self.checked = [(a, b) for a, b in self.pairs if (flat[a].free, flat[b].free) not in linked]
        self.near = [at for at, near in enumerate(coordinates.near) if near.frees[0] in set(frees)]
        self.others = [at for at in range(len(coordinates.near)) if at not in self.near]
        self.stepped = bool(linked)
        self._first = np.array([at == 0 for chain in self.chains for at in range(len(chain))])

    def _free_pairs(self, pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
        ends = ((self._flat[a].free, self._flat[b].free) for a, b in pairs)
        return [(low, high) for low, high in ends if low is not None and high is not None]

    def cells(self) -> Cells:
        """Return all thresholds, as one row, in the items' units."""
        coordinates, flat = self.coordinates, self._flat
        units = np.array([coordinates.scales.units[row.lhs] for row in flat])
        free = [row.free or 0 for row in flat]
        moves = np.array([row.free is not None for row in flat])
        fixed = np.array([row.value or 0.0 for row in flat]) / units
        weight = moves * coordinates.unit[free] / units
        return Cells(fixed[None], weight[None], coordinates.position[free][None])

    def in_order(self, free: Array) -> Array:
        """Return free parameters with the thresholds moved, where they must be, into order."""
        free, flat = free.copy(), self._flat
        for _ in range(1000):
            values = row_values(self.coordinates.table, free)[self.rows.ravel()]
            close = [(a, b) for a, b in self.pairs if values[b] - values[a] < 1e-3]
            if not close:
                return free
            for a, b in close:
                for row, direction in ((flat[a], -1), (flat[b], 1)):
                    if row.free is not None:
                        free[row.free] += direction * (0.02 + (values[a] - values[b]) / 2)
        raise ModelError(
            f"'{flat[close[0][0]].name}' must be below '{flat[close[0][1]].name}', but fixed "
            "values or equalities forbid it. Change those."
        )

    def data(self) -> dict[str, Any]:
        """Return the Stan data."""
        coordinates = self.coordinates
        cells = {name: rows[0] for name, rows in self.cells().data("cut").items()}
        data: dict[str, Any] = {"T": self.rows.shape[1], **cells}
        if self.checked:
            below = np.array(self.checked)[:, 0] + 1
            data |= {"N_checked": len(below), "checked_below": below, "checked_above": below + 1}
        if not self.frees:
            return data
        at = {free: index + 1 for index, free in enumerate(self.frees)}
        members = coordinates.members["threshold"]
        log_jacobian = -np.log(coordinates.unit[self.frees]).sum()
        data |= {"N_cutpoint": len(at), "threshold_unit": coordinates.unit[members]}
        data["threshold_cutpoint"] = [at[free] for free in members]
        if self.stepped:
            data["is_step"] = 1.0 - self._first
            data["chain_start"] = [at[chain[0]] for chain in self.chains for _ in chain]
        if self.near:
            count = coordinates.table.n_groups
            sets = {coordinates.near[i].frees[0]: coordinates.near[i].frees for i in self.near}
            spread = [sets.get(free, (free,) * count) for free in members]
            data["threshold_cutpoint"] = [at[free] for frees in spread for free in frees]
            data["N_near"] = len(sets)
            data["near_threshold"] = [members.index(free) + 1 for free in sets]
            data["near_sd"] = coordinates.deviation_sd[self.near]
            data["contrast_order"] = np.argsort(self.others + self.near) + 1
            log_jacobian -= (count - 1) * np.log(data["near_sd"]).sum()
            log_jacobian -= len(sets) * math.log(count) / 2
        return data | {"order_constant": log_jacobian - self.log_mass}

    def start(self, values: Mapping[str, Any], free: Array) -> dict[str, Any]:
        """Return `Coordinates.stan_values` in the form that is sampled."""
        start = dict(values)
        if not self.frees:
            return start
        del start["threshold"]
        raw = free[self.frees]
        raw[~self._first] = np.log(np.expm1(2 * np.diff(raw, prepend=0)[~self._first])) / 2
        if self.near:
            contrast = start.pop("contrast")[:, self.others]
            start |= {"other_contrast": contrast} if self.others else {}
        return start | {"cutpoint_raw": raw}

    @cached_property
    def log_mass(self) -> float:
        """The log of the probability that the untruncated priors give to the order."""
        coordinates, flat = self.coordinates, self._flat
        sets = {free: near for near in coordinates.near for free in near.frees}
        element = {free: sets[free].frees[0] if free in sets else free for free in self.frees}
        links = self._free_pairs(self.pairs)
        # The order of two thresholds in every group implies that of their means.
        alike = [(element[a], element[b]) for a, b in links if (a in sets) == (b in sets)]
        chains = rising_chains(element.values(), alike)
        linked = {pair for chain in chains for pair in pairwise(chain) if pair[0] not in sets}
        ends = np.array([(element[a], element[b]) for a, b in links], dtype=int).reshape(-1, 2).T
        graph = coo_array((np.ones(len(links)), tuple(ends)), shape=(len(coordinates.choices),) * 2)
        part = connected_components(graph)[1]
        left: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for a, b in self.pairs:
            moving = [free for free in (flat[a].free, flat[b].free) if free is not None]
            if moving and tuple(moving) not in linked:
                left[part[element[moving[0]]]].append((a, b))
        priors = {chain[0]: _OrderedPriors(coordinates, chain) for chain in chains}
        total, rng = sum(each.log_mass for each in priors.values()), np.random.default_rng(0)
        for label, pairs in left.items():
            draws: dict[int | None, Array] = {}
            for chain in (chain for chain in chains if part[chain[0]] == label):
                for free, values in zip(chain, priors[chain[0]].draw(rng), strict=True):
                    draws[free] = values
                    if free in sets:
                        noise = rng.standard_normal((len(sets[free].frees), _MASS_DRAWS))
                        noise = (noise - noise.mean(axis=0)) * sets[free].difference.sd / 2**0.5
                        draws |= dict(zip(sets[free].frees, values + noise, strict=True))
            kept = np.ones(_MASS_DRAWS, dtype=bool)
            for pair in pairs:
                low, high = (draws.get(flat[at].free, flat[at].value or 0.0) for at in pair)
                kept &= low < high
            if kept.sum() < 10:
                raise ModelError(
                    f"The priors give almost no probability to '{flat[pairs[0][0]].name}' and its "
                    "item's other thresholds being in order. Give them priors that rise."
                )
            total += math.log(kept.mean())
        return total


class _OrderedPriors:
    """The independent priors of a chain, given that its members rise; worked out on a grid."""

    def __init__(self, coordinates: Coordinates, chain: list[int]) -> None:
        elements = [coordinates.elements[free] for free in chain]
        quantiles = [each.unit * each.quantile(_QUANTILES) for each in elements]
        self.grid = np.unique(quantiles)
        self.cumulative: list[Array] = []
        self.log_mass = 0.0
        below = np.ones(len(self.grid))
        for each, own in zip(elements, quantiles, strict=True):
            masses = np.diff(np.searchsorted(own, self.grid, "right"), prepend=0) / len(own) * below
            if not masses.any():
                raise ModelError(
                    f"The prior of {each.name!r} lies wholly below that of the threshold before "
                    "it. Give the thresholds priors that rise."
                )
            self.log_mass += math.log(masses.sum())
            self.cumulative.append(np.cumsum(masses) / masses.sum())
            below = self.cumulative[-1] - masses / masses.sum() / 2

    def draw(self, rng: np.random.Generator) -> list[Array]:
        """Return draws of each member."""
        draws = [np.full(_MASS_DRAWS, np.inf)]
        for cumulative in reversed(self.cumulative):
            room = np.interp(draws[-1], self.grid, cumulative)
            draws.append(np.interp(room * rng.random(_MASS_DRAWS), cumulative, self.grid))
        return draws[:0:-1]
