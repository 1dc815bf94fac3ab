"""The three ways in which a program deals with the latent responses, and their Stan data.

`templates/sem/ordered_<name>.stan.j2` renders each. Groups arrive standardised.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
from scipy.special import ndtr

from bsem_stan._types import Array
from bsem_stan.sem.likelihood import LOG_2PI
from bsem_stan.sem.ordered.sample import Group


@dataclass(frozen=True)
class Form:
    """A likelihood's template and data.

    Attributes:
        latent: The shape of each variable of latent values that it samples.
        batches: A label for each of those values. No two with one label are of the same case.
    """

    name: str
    data: dict[str, Any]
    latent: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    batches: Array = field(default_factory=lambda: np.zeros(0))

    @property
    def sampled(self) -> int:
        """The number of latent values that are parameters."""
        return len(self.batches)


def _ranges(counts: list[int]) -> dict[str, Any]:
    """Return the number of cases and, for several groups, where each group's lie."""
    ends = np.cumsum(counts)
    several = {"first_case": ends - counts + 1, "last_case": ends} if len(counts) > 1 else {}
    return {"N": ends[-1], **several}


def _indices(**named: Array) -> dict[str, Array]:
    """Return positions as Stan counts them."""
    return {name: np.asarray(positions) + 1 for name, positions in named.items()}


def _categories(sizes: Array) -> tuple[Array, Array, Array, Array]:
    """Return each category's item and number, and the thresholds below and above it.

    With T thresholds in all, T and T + 1 stand for the two infinities.
    """
    item = np.repeat(np.arange(len(sizes)), sizes)
    code = np.concatenate([np.arange(size) for size in sizes])
    inner = code < sizes[item] - 1
    above = np.cumsum(inner) - 1
    below = np.where(code == 0, inner.sum(), np.roll(above, 1))
    return item, code, below, np.where(inner, above, inner.sum() + 1)


@dataclass(frozen=True)
class Grid:
    """Evenly spaced nodes for standard normal factors.

    Attributes:
        spacing: The distance between nodes along each factor.
        reach: How far they extend.
        sides: For two factors that share no item, the factor of each item. The sum over the
            square of nodes is then a product of three matrices.
    """

    spacing: Array
    reach: Array
    sides: Array | None = None

    @property
    def size(self) -> float:
        """About how many nodes there are."""
        along = 2 * self.reach / self.spacing + 1
        if self.sides is not None:
            return float(along.max())
        dimensions = len(along)
        return (
            float(along.prod()) * (math.pi / 4) ** (dimensions / 2) / math.gamma(dimensions / 2 + 1)
        )

    def nodes(self) -> tuple[Array, float]:
        """Return the nodes, a row for each factor, and the volume that each stands for."""
        spacing, reach = self.spacing, self.reach
        if self.sides is not None:
            spacing, reach = spacing.min(keepdims=True), reach.max(keepdims=True)
        counts = np.ceil(reach / spacing)
        steps = np.array(list(product(*(np.arange(-count, count + 1) for count in counts))))
        inside = np.square(steps / counts).sum(axis=1) <= 1
        return (steps[inside] * spacing).T, float(spacing.prod())


def quadrature(groups: list[Group], grid: Grid) -> Form:
    """Return the form that sums each distinct case's probability over a grid of factor values."""
    sizes = groups[0].sizes
    ordered, continuous = np.flatnonzero(sizes), np.flatnonzero(sizes == 0)
    y = np.vstack([group.distinct[0].y for group in groups])
    item, code, below, above = _categories(sizes)
    known = np.nan_to_num(y[:, continuous])
    features = np.hstack([y[:, item] == code, ~np.isnan(y[:, continuous]), known, known**2])
    nodes, volume = grid.nodes()
    data = _ranges([group.distinct[0].n for group in groups]) | _indices(
        cut_item=np.repeat(ordered, sizes[ordered] - 1), below=below, above=above
    )
    data |= {"K": len(item), "M": nodes.shape[1], "F": features.shape[1]}
    data["count"] = np.concatenate([np.bincount(group.distinct[1]) for group in groups])
    if len(continuous):
        data |= {"P_continuous": len(continuous)} | _indices(continuous=continuous)
    log_weight = math.log(volume) - (np.square(nodes) + LOG_2PI).sum(axis=0) / 2
    data["weight"] = np.exp(log_weight)
    if grid.sides is not None:
        sides = grid.sides[np.append(item, np.tile(continuous, 3))]
        for side, name in enumerate(("first", "second")):
            own = np.flatnonzero(sides == side)
            data |= {f"F_{name}": len(own), f"{name}_features": features[:, own]}
            data |= _indices(**{f"{name}_terms": own})
        return Form("pair", data | {"node": nodes[0]})
    data |= {"node": nodes, "features": features}
    if groups[0].x.size:
        x_mean = np.array([group.x_moments[0] for group in groups])
        data["x"] = np.vstack([group.distinct[0].x - group.x_moments[0] for group in groups])
        data["x_mean"] = x_mean if len(groups) > 1 else x_mean[0]
    return Form("grid", data)


class _Cells:
    """Every item of every case, case by case, sorted by what bounds its latent response."""

    def __init__(self, groups: list[Group]) -> None:
        self.groups, self.sizes = groups, groups[0].sizes
        self.y = np.vstack([group.y for group in groups])
        self.group = np.repeat(np.arange(len(groups)), [group.n for group in groups])[:, None]
        self.item = np.broadcast_to(np.arange(len(self.sizes)), self.y.shape)
        self.missing = np.isnan(self.y)
        self.known = ~self.missing & (self.sizes == 0)
        ordered = ~self.missing & ~self.known
        self.code = np.where(ordered, self.y, 0).astype(int)
        self.top = ordered & (self.code == self.sizes - 1)
        self.end = self.top | (ordered & (self.code == 0))
        self.middle = ordered & ~self.end
        # A continuous item counts as one category, next to a threshold of 0 that comes last.
        counts = np.maximum(self.sizes, 1)
        self.category_item, code, below, above = _categories(counts)
        self.left = np.where(code == 0, above, below)
        self.right = np.where(code == counts[self.category_item] - 1, below, above)
        self.left = np.minimum(self.left, (counts - 1).sum())
        first = np.cumsum(counts) - counts
        self.category = np.where(self.missing, counts.sum() + self.item, first + self.code)

    def by_group(self, rows: Array) -> Array:
        """Return an array with a row for each group, as the program declares it."""
        return rows if len(self.groups) > 1 else rows[0]

    def data(self) -> dict[str, Any]:
        """Return the Stan data that every program with cells has."""
        data = _ranges([group.n for group in self.groups])
        data |= {"N_end": self.end.sum(), "end_side": np.where(self.top, 1.0, -1.0)[self.end]}
        if self.middle.any():
            data["N_middle"] = self.middle.sum()
        if self.known.any():
            data["known"] = np.where(self.known, self.y, 0).T
        if self.groups[0].x.size:
            data["x"] = np.vstack([group.x for group in self.groups]).T
        return data

    def category_data(self) -> dict[str, Any]:
        """Return the Stan data with which a value for each category is spread over the cells."""
        data = {"K": len(self.left)} | _indices(
            category_item=self.category_item,
            left_cut=self.left,
            right_cut=self.right,
            category=self.category.ravel(),
        )
        masked = self.groups[0].x.size and self.missing.any()
        return data | ({"seen": 1.0 - self.missing.T} if masked else {})


def scores(groups: list[Group], factors: int) -> Form:
    """Return the form that samples each case's factors, and integrates the residuals out."""
    cells = _Cells(groups)
    cuts = np.tile(np.maximum(cells.sizes - 1, 0), len(groups))
    item = cells.group * len(cells.sizes) + cells.item
    below = (np.cumsum(cuts) - cuts)[item] + cells.code - 1
    data = cells.data() | _indices(
        end_cell=np.flatnonzero(cells.end),
        end_cut=(below + ~cells.top)[cells.end],
        cut_item=np.repeat(np.arange(len(cuts)), cuts),
    )
    if cells.middle.any():
        high, below = (2 * cells.code >= cells.sizes)[cells.middle], below[cells.middle]
        mirrored = below + cuts.sum()
        data["middle_side"] = np.where(high, -1.0, 1.0)
        data |= _indices(
            middle_cell=np.flatnonzero(cells.middle),
            below=np.where(high, mirrored + 1, below),
            above=np.where(high, mirrored, below + 1),
        )
    if cells.known.any():
        data["N_known"] = cells.known.sum()
        data |= _indices(known_cell=np.flatnonzero(cells.known), known_item=item[cells.known])
    if not factors:
        return Form("scores", data)
    data |= cells.category_data() | _stand_ins(cells)
    cases = len(cells.y)
    return Form("scores", data, {"deviation": (factors, cases)}, np.tile(range(factors), cases))


def _stand_ins(cells: _Cells) -> dict[str, Array]:
    """Return a continuous stand-in for each category: its latent response plus noise.

    It lies a fixed number of the response's SDs from the thresholds next to it.
    """
    blur = np.zeros((len(cells.groups), len(cells.sizes)))
    offset = np.empty((len(cells.groups), len(cells.left)))
    for index, group in enumerate(cells.groups):
        cuts = np.concatenate([*(margin.thresholds for margin in group.margins.values()), [0]])
        offset[index] = -(cuts[cells.left] + cuts[cells.right]) / 2
        for j, margin in group.margins.items():
            shares = np.diff(ndtr(margin.thresholds), prepend=0, append=1)
            explained = max(shares @ margin.scores**2, 0.1)
            blur[index, j] = 1 / explained - 1
            offset[index, cells.category_item == j] += margin.scores / explained
    return {"category_offset": cells.by_group(offset), "blur": cells.by_group(blur)}


def responses(groups: list[Group]) -> Form:
    """Return the form that samples every latent response, and integrates the factors out."""
    cells = _Cells(groups)
    kinds = {"end_raw": cells.end, "middle_raw": cells.middle, "missing_raw": cells.missing}
    order = np.concatenate([np.flatnonzero(kind) for kind in kinds.values()])
    source = np.full(cells.y.size, len(order))
    source[order] = np.arange(len(order))
    sampled = np.zeros((len(groups), len(cells.left) + len(cells.sizes)))
    np.add.at(sampled, (cells.group, cells.category), ~cells.known)
    data = cells.data() | cells.category_data() | _indices(place_source=source)
    data |= {"unbounded": 1.0 * (cells.left == cells.right), "sampled": cells.by_group(sampled)}
    if cells.missing.any():
        data["N_missing"] = cells.missing.sum()
    latent = {name: (int(kind.sum()),) for name, kind in kinds.items() if kind.any()}
    return Form("responses", data, latent, cells.item.ravel()[order])
