"""The Stan program of a model with ordered items, in the form that costs least."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from bsem_stan._types import Array
from bsem_stan.errors import DataError
from bsem_stan.inference.plan import Sampler, Settings
from bsem_stan.sem.likelihood import LOG_2PI
from bsem_stan.sem.matrices import Layout, diagonal, row_values, transposed
from bsem_stan.sem.ordered import forms
from bsem_stan.sem.ordered.forms import Form, Grid
from bsem_stan.sem.ordered.sample import OrderedSample
from bsem_stan.sem.ordered.thresholds import Thresholds
from bsem_stan.sem.ordered.tuning import Shear, tune
from bsem_stan.sem.parameter_block import ParameterBlock
from bsem_stan.sem.structure import Structure
from bsem_stan.stan.density import Density, variables
from bsem_stan.stan.engines import Embedded
from bsem_stan.stan.program import Program, render

MOST_SAMPLED = 100_000  # latent values; their draws then take about 3 GB
MOST_FEATURES = 20_000_000  # a grid's distinct cases times their categories

# Nodes this many posterior SDs of a factor apart give a case a relative error of 1e-4 at most.
_SPACING = 1.4
_REACH = 5.2
_CHEAP_GRADIENT = 1.2e6  # nanoseconds
_COSTLY_CELLS = 2000
_NO_LIKELIHOOD = Form("", {})


class ProgramWriter:
    """Chooses the form of the likelihood, and writes the program.

    Args:
        start: Starting values of the free parameters, with the thresholds in order.
        errors: Their rough standard errors.
    """

    def __init__(
        self,
        layout: Layout,
        thresholds: Thresholds,
        sample: OrderedSample,
        *,
        start: Array,
        errors: Array,
        wishart_scales: Mapping[str, Array],
    ) -> None:
        self.layout, self.thresholds, self.sample = layout, thresholds, sample
        self.start, self.errors, self.wishart_scales = start, errors, wishart_scales
        self.coordinates = coordinates = thresholds.coordinates
        centres, self.units = coordinates.scales.arrays(layout.items)
        x_units = coordinates.scales.arrays(layout.covariates)[1]
        self.groups = [
            replace(g, y=np.where(g.sizes > 0, g.y, (g.y - centres) / self.units), x=g.x / x_units)
            for g in sample.groups
        ]
        self._tuned = ParameterBlock(coordinates, wishart_scales, errors)
        self.structure = self._structure(ParameterBlock(coordinates, wishart_scales))

    def _structure(self, block: ParameterBlock) -> Structure:
        return Structure(self.layout, block, centred=False)

    def program(self) -> Program:
        """Return the program, which holds its plain form too.

        Where latent values are sampled, the plain form is the prior alone.
        """
        form = self.form
        plain = self._program(_NO_LIKELIHOOD if form.sampled else form, tuned=False)
        if not form.sampled:
            return replace(self._program(form), plain=plain)
        tuning = tune(Density(self._program(form)), Density(self.prior), self._tuned, form.batches)
        program = self._program(form, shear=tuning.shear)
        return replace(program, inits=(tuning.start,), inv_metric=tuning.variances, plain=plain)

    @cached_property
    def prior(self) -> Program:
        """The prior alone, in the tuned coordinates but without a shear."""
        return self._program(_NO_LIKELIHOOD)

    def sampled(self, values: Mapping[str, Any], free: Array) -> dict[str, Any]:
        """Return the parameters of `prior`, from values like those of `Coordinates.stan_values`."""
        return self._tuned.start(self.thresholds.start(values, free))

    @cached_property
    def form(self) -> Form:
        """The form that gives the most effective draws per second."""
        structure = self.structure
        separate = structure.theta != "full" and structure.cells["theta"].diagonal.used.all()
        if not separate or structure.psi == "singular":
            unknown = sum((np.isnan(g.y) | (g.sizes > 0)).sum() for g in self.groups)
            self._check_sampled(unknown, "drop the residual covariances, ")
            return forms.responses(self.groups)
        if grid := self._grid():
            return forms.quadrature(self.groups, grid)
        self._check_sampled(self.sample.n * len(self.layout.latents))
        return forms.scores(self.groups, len(self.layout.latents))

    def _check_sampled(self, count: int, remedy: str = "") -> None:
        if count > MOST_SAMPLED:
            raise DataError(
                f"This model must sample {count:,} latent values for its {self.sample.n:,} "
                f"cases, and the limit is {MOST_SAMPLED:,}. Fit a random sample of the rows, "
                f"{remedy}fit fewer factors at a time, or leave out ordered=."
            )

    def _grid(self) -> Grid | None:
        """Return a grid fine enough for the whole posterior, unless sampling scores is faster."""
        structure, factors = self.structure, len(self.layout.latents)
        # A case's probability is formed on the plain scale, where it must not underflow.
        sizes = self.groups[0].sizes
        small = np.log(np.where(sizes > 0, sizes, 5)).sum() > 400 or self._farthest > 8
        if not 0 < factors <= 3 or "Kappa" in structure.filled or small:
            return None
        loads = structure.cells["lambda_"].used.any(axis=0)
        apart = factors == 2 and loads.sum(axis=1).max() == 1 and loads.any(axis=0).all()
        ways = [loads.argmax(axis=1)] if apart and not self.layout.covariates else []
        for sides in (*ways, None):
            rough = self._grid_for(self.start[None], sides)
            pilot = replace(rough, spacing=rough.spacing / 1.3, reach=rough.reach * 1.1)
            if self._worthwhile(replace(pilot, reach=rough.reach)):
                grid = self._grid_for(self._pilot_draws(pilot), sides)
                if self._worthwhile(grid):
                    return grid
        return None

    @cached_property
    def _farthest(self) -> float:
        """The largest standardised value of a continuous item."""
        return max(np.nanmax(np.abs(g.y[:, g.sizes == 0]), initial=0) for g in self.groups)

    def _grid_for(self, free: Array, sides: Array | None) -> Grid:
        """Return the grid that resolves every case's factors under each of some draws."""
        values = row_values(self.layout.table, free, self.sample.covariate_moments)
        information, shift = np.zeros((2, len(self.layout.latents)))
        for index, group in enumerate(self.sample.groups):
            matrices = self.layout.matrices(values, index)
            root = matrices.total @ np.linalg.cholesky(matrices.psi)
            prior = np.ones(root.shape[:2])
            if sides is not None:
                covariance = root @ transposed(root)
                prior = diagonal(np.linalg.inv(covariance)) * diagonal(covariance)
                root = np.sqrt(covariance * np.eye(2))
            loadings = np.square(matrices.lambda_ @ root) / diagonal(matrices.theta)[..., None]
            information = np.maximum(information, (prior + loadings.sum(axis=1)).max(axis=0))
            for slope in np.linalg.solve(root, matrices.latent.slope) if group.x.size else ():
                shifts = np.abs((group.x - group.x_moments[0]) @ slope.T)
                shift = np.maximum(shift, shifts.max(axis=0))
        reach = max(_REACH, self._farthest + 1.5) + shift
        return Grid(np.minimum(_SPACING / np.sqrt(information), 0.7), reach, sides)

    def _worthwhile(self, grid: Grid) -> bool:
        """Return whether a grid beats sampled scores, by measured nanoseconds per gradient.

        With the factors summed out, an effective draw takes fewer gradients and the evidence is
        exact, which is worth a gradient that costs several times as much.
        """
        sizes, nodes = self.groups[0].sizes, grid.size
        features = np.where(sizes > 0, sizes, 3).sum()
        each = features / 3 + 7 + (7 + nodes / 3 if grid.sides is not None else 0)
        cases = sum(group.distinct[0].n for group in self.groups)
        cost = nodes * (cases * each + 40 * features * len(self.groups))
        worth = 5 if self.sample.n * len(grid.reach) <= MOST_SAMPLED else 12
        allowed = max(worth * 50 * self.sample.n * len(sizes), _CHEAP_GRADIENT)
        return bool(cost < allowed and grid.reach.max() < 25 and cases * features <= MOST_FEATURES)

    def _pilot_draws(self, grid: Grid) -> Array:
        """Return a hundred rough draws of the free parameters."""
        program = self._program(forms.quadrature(self.groups, grid))
        sampler = Sampler(Density(program), Embedded(), Settings(seed=0, chains=2, cores=1))
        starts, tuning, _ = sampler.start()
        chains = sampler.sample(starts, replace(tuning, max_depth=4), 10, 50)
        rows = chains.values.reshape(-1, len(chains.columns))
        return self.coordinates.free_values(variables(chains.columns, rows))

    def _program(self, form: Form, *, tuned: bool = True, shear: Shear | None = None) -> Program:
        layout, thresholds, grouped = self.layout, self.thresholds, len(self.groups) > 1
        block = ParameterBlock(
            self.coordinates, self.wishart_scales, self.errors if tuned else None
        )
        structure = self._structure(block)
        sizes = {
            "P": len(layout.items),
            "Q": len(layout.latents),
            "C": len(layout.covariates),
            "G": len(self.groups) * grouped,
        }
        data: dict[str, Any] = {
            **{name: size for name, size in sizes.items() if size},
            "likelihood_power": 1.0 if form.name else 0.0,
            **block.data(),
            **{key: rows if grouped else rows[0] for key, rows in structure.data().items()},
            **thresholds.data(),
            **(shear.data if shear else {}),
            **form.data,
        }
        if form.name:
            known = sum((~np.isnan(g.y) & (g.sizes == 0)).sum(axis=0) for g in self.groups)
            data["log_constant"] = -np.log(self.units) @ known
            data["log_constant"] -= LOG_2PI / 2 * np.sum(known) * (form.name in ("grid", "pair"))
        code = render(
            "sem/ordered.stan.j2",
            p=block,
            s=structure,
            t=thresholds,
            sizes=sizes,
            form=form,
            shear=shear,
            given=data,
        )
        values = thresholds.start(self.coordinates.stan_values(self.start), self.start)
        inits = (block.start(values) | {n: np.zeros(shape) for n, shape in form.latent.items()},)
        cells = form.data.get("N", 0) * len(layout.items)
        costly = tuned and (cells >= _COSTLY_CELLS or form.sampled > 0)
        return Program(
            code=code,
            data=data,
            inits=inits,
            start_at_mode=not form.sampled,
            costly=costly,
            walled=block.constrained,
        )
