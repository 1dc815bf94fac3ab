"""A structural equation model bound to data."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bsem_stan._types import Array
from bsem_stan.errors import ModelError, listed
from bsem_stan.inference.draws import Draws
from bsem_stan.inference.problem import Problem
from bsem_stan.inference.summary import Section
from bsem_stan.priors import InverseWishart, Prior
from bsem_stan.sem.assignment import choose_priors, kind, minor_key
from bsem_stan.sem.collinearity import widenings
from bsem_stan.sem.coordinates import Coordinates
from bsem_stan.sem.covariances import Block, find_blocks
from bsem_stan.sem.identification import check_identified, unidentified
from bsem_stan.sem.matrices import Layout, row_values
from bsem_stan.sem.rows import MINOR, ParameterTable
from bsem_stan.sem.scales import Scales
from bsem_stan.sem.start import plain_estimate, prior_spreads, settle_signs

if TYPE_CHECKING:
    from bsem_stan.sem.model import SEM

_NARROW, _FLAT = 0.5, 0.99  # standardised prior SDs that do, and do not, identify a parameter
_FAR = 1.5  # factor SDs


class StructuralProblem(Problem):
    """What every structural model shares: its table, priors, start and coordinates.

    Attributes:
        sample: The statistics that the likelihood and the starting values need.
    """

    def __init__(
        self,
        model: "SEM",
        data: Any,
        table: ParameterTable,
        sample: Any,
        scales: Scales,
        like: "StructuralProblem | None",
    ) -> None:
        self.model, self.data, self.table, self.sample, self.like = model, data, table, sample, like
        self.n, self.dropped = sample.n, sample.dropped
        self.scales: Scales = like.scales if like else scales
        self._wider: Mapping[str, float] = like._wider if like else widenings(table, scales, sample)
        choices = choose_priors(table, self.scales, model.priors, model.minor_priors, self._wider)
        self.blocks, self.choices = find_blocks(table, choices)
        spreads = prior_spreads(self.choices, self.scales)
        minor = {j for j, choice in enumerate(self.choices) if choice.row.origin in MINOR}
        self._known = minor | {free for free, (_, sd) in spreads.items() if sd <= _NARROW}
        self._flat = {free for free in minor & set(spreads) if spreads[free][1] >= _FLAT}
        check_identified(table, self._known)

    @cached_property
    def _estimate(self) -> tuple[Array, Array]:
        approximate = self.model.approximate
        return plain_estimate(self.table, self.sample, self.scales, self.choices, approximate)

    @cached_property
    def _signed_start(self) -> tuple[Array, Mapping[int, float]]:
        held = self.like._signed_start[1] if self.like else None
        return settle_signs(self.table, self.scales, self.choices, self._estimate[0], held)

    @property
    def start(self) -> Array:
        """The free parameters at which the search for the mode begins."""
        return self._signed_start[0]

    @property
    def errors(self) -> Array:
        """Rough standard errors of the free parameters."""
        return self._estimate[1]

    @property
    def unscaled(self) -> list[int]:
        """The free variances in whose SD no path should be sampled.

        One that the data do not show to be positive would make a funnel. That of a factor whose
        mean is far from 0 would bend the ridge that each loading makes with its intercept.
        """
        rows, values = self.table.rows, row_values(self.table, self.start)
        means = {
            (row.group, row.level, row.lhs): value
            for row, value in zip(rows, values, strict=True)
            if row.family == "means"
        }
        far = [
            row.free
            for row, variance in zip(rows, values, strict=True)
            if row.is_variance and row.free is not None
            if means.get((row.group, row.level, row.lhs), 0) ** 2 > _FAR**2 * variance
        ]
        return [*np.flatnonzero(self.start < 2.5 * self.errors).tolist(), *far]

    @cached_property
    def coordinates(self) -> Coordinates:
        """The parameters of the Stan program."""
        anchors = self._signed_start[1]
        return Coordinates(
            self.table, self.scales, self.choices, self.blocks, anchors, self.model.approximate
        )

    @cached_property
    def wishart_scales(self) -> Mapping[str, Array]:
        """The inverse-Wishart scale matrices of each array of blocks, standardised."""
        if self.like:
            return self.like.wishart_scales
        arrays = (each for each in self.coordinates.matrices if each.wishart)
        return {each.name: np.array([*map(self._wishart_scale, each.blocks)]) for each in arrays}

    def _wishart_scale(self, block: Block) -> Array:
        assert isinstance(block.prior, InverseWishart)
        units = np.array([self.scales.sd(row) for row in block.variances])
        if block.prior.scale is None:
            # A plain model may put a variance at or below 0, which no scale can be.
            variances = np.maximum(np.diag(block.matrix(self.start)) / units**2, 0.05)
            return np.diag(block.prior.df * variances)
        scale = np.array(block.prior.scale)
        matrix = scale if scale.ndim == 2 else scale * np.eye(block.size)
        return matrix / np.outer(units, units)

    @cached_property
    def parameters(self) -> pd.DataFrame:
        rows = self.table.rows
        priors = ["" if row.free is None else self.prior_text(row.free) for row in rows]
        return self.table.frame().assign(prior=priors, variable=[kind(row) for row in rows])

    def prior_text(self, free: int) -> str:
        """Return a free parameter's prior as text."""
        return self.coordinates.describe(free)

    def legend(self) -> list[str]:
        lines = []
        for level, variables in enumerate(self.table.levels, 1):
            scales = self.scales.at(level)
            lines += [f"Level {level}:"] * (len(self.table.levels) > 1)
            lines += [
                f"{name} enters as (value - {scales.centres[name]:.6g}) / {scales.units[name]:.6g}"
                for name in variables.items + variables.covariates
            ]
            latents = Layout(self.table, level).latents
            named = {
                "Items": variables.items,
                "Latents": latents,
                "Covariates": variables.covariates,
            }
            lines += [f"{what}: {', '.join(names)}." for what, names in named.items() if names]
        if self.table.groups:
            lines.append(f"Groups: {', '.join(map(str, self.table.groups))}.")
        for vector in self.coordinates.vectors.values():
            lines += vector.legend()
        for each in self.coordinates.matrices:
            for index, block in enumerate(each.blocks, 1):
                lines.append(f"L_{each.name}[{index}]: {', '.join(r.lhs for r in block.variances)}")
        return lines

    def priors_in_force(self) -> tuple[Mapping[str, Prior], Mapping[str, Prior]]:
        locations = dict(self.model.approximate_priors)
        spreads: dict[str, Prior] = {}
        whole = {
            row.free: block for block in self.blocks if block.prior for _, _, row in block.cells
        }
        for free, choice in enumerate(self.choices):
            row, block = choice.row, whole.get(free)
            key = row.name + (f"[{choice.on}]" if row.is_variance else "")
            if minor := minor_key(choice.source, row.level, self.model.minor_priors):
                key = minor
            elif block and row.is_variance and isinstance(block.prior, InverseWishart):
                continue
            elif block and not row.is_variance and choice.source != "parameter":
                key = f"{block.owner}_correlation"
            if minor and choice.source == "residual_covariances":
                spreads[key] = self.model.minor_priors[key]
            elif not self.stands_for_mean(free):
                (spreads if row.op == "~~" else locations)[key] = choice.prior
        return locations, spreads

    def stands_for_mean(self, free: int) -> bool:
        """Return whether an intercept's prior is that of its item's mean instead."""
        return False

    @abstractmethod
    def fit_indices(self, draws: Draws, rng: np.random.Generator) -> pd.DataFrame:
        """Return the table of `fit_indices.index_table`."""

    @abstractmethod
    def factor_draws(
        self, draws: Draws, frame: pd.DataFrame, rng: np.random.Generator | None
    ) -> Iterator[Array]:
        """Yield, for each draw, the factors' values in each row of checked columns.

        Without `rng` they are conditional means. A row that cannot be scored gets NaN.
        """

    @property
    def factor_names(self) -> tuple[str, ...]:
        """The columns of `factor_draws`."""
        return self.table.factors

    def intraclass_correlations(self, draws: Draws) -> Mapping[str, Array]:
        """Return the draws of the share of each item's variance that is between clusters."""
        raise ModelError("Intraclass correlations need a two-level model, with cluster=.")

    def pair_correlations(
        self, draws: Draws, rng: np.random.Generator
    ) -> Iterator[tuple[str, tuple[str, ...], Array, Array, Array]]:
        """Yield each block's suffix, items, and observed, implied and replicated correlations."""
        raise ModelError("Residual correlations are not available for this kind of model.")

    def sections(self) -> Iterable[Section]:
        """Return what the summary says of this kind of data."""
        return ()

    def unidentified(self) -> str | None:
        rows = unidentified(self.table, self._known - self._flat) if self._flat else []
        if not rows:
            return None
        rows.sort(key=lambda row: row.origin not in MINOR)
        return (
            f"The model is not identified: under so wide a prior no data can determine "
            f"{listed(row.name for row in rows)}. Cross-loadings need a small variance, such as "
            "Normal(0, var=0.01)."
        )

    def evidence_refusal(self) -> str | None:
        if any(isinstance(b.prior, InverseWishart) and b.prior.scale is None for b in self.blocks):
            return (
                "The inverse-Wishart's default scale was fitted to these data, so its evidence "
                "would use them twice. Use residual_covariances=bs.LKJ(eta), or give scale=."
            )
        return None
