"""The part of a program that declares the parameters and gives their priors."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from bsem_stan._types import Array
from bsem_stan.priors import LKJ, InverseWishart
from bsem_stan.sem.coordinates import COEFFICIENTS, BlockArray, Coordinates

_PLAIN_SOFTNESS = 0.25


class ParameterBlock:
    """What `parameters.stan.j2` needs. It serves every likelihood.

    Args:
        wishart_scales: The standardised scale matrices of each inverse-Wishart array.
        errors: The free parameters' standard errors, to which the coordinates are tuned.
            Without them the coordinates suit the prior too.
        unscaled: The free variances in whose SD no path is sampled.

    Attributes:
        divisors: For each vector that is sampled in factor SDs, each element's SD.
    """

    def __init__(
        self,
        coordinates: Coordinates,
        wishart_scales: Mapping[str, Array],
        errors: Array | None = None,
        unscaled: Collection[int] = (),
    ) -> None:
        self.coordinates, self.wishart_scales = coordinates, wishart_scales
        self.vectors = coordinates.vectors
        self.coefficients = [self.vectors[name] for name in COEFFICIENTS if self.vectors[name]]
        self.arrays = coordinates.matrices
        self.parts = dict(coordinates.parts)
        self.near = bool(coordinates.near)
        self.constrained = bool(coordinates.constrained_blocks)
        self.soft = self.vectors["sd"].constraint == "<lower=0>"
        sds = coordinates.members["sd"]
        self.softness = np.full(len(sds), _PLAIN_SOFTNESS)
        self.divisors: dict[str, Array] = {}
        if errors is not None:
            self.softness = np.clip(
                0.6 * errors[sds] / coordinates.unit[sds], 1e-3, _PLAIN_SOFTNESS
            )
            self._divide_by_factor_sds(unscaled)

    def _divide_by_factor_sds(self, unscaled: Collection[int]) -> None:
        """Sample the paths from a factor with a marker as if its variance were 1.

        The data fix a loading times its factor's SD, which makes a curved ridge of the two.
        An outcome's residual SD may be near 0, so only exogenous factors are treated so.
        """
        coordinates = self.coordinates
        rows = coordinates.table.rows
        outcomes = {row.rhs if row.op == "=~" else row.lhs for row in rows if row.op in ("=~", "~")}
        loadings = [row for row in rows if row.op == "=~"]
        factors = {r.lhs for r in loadings if r.value} & {
            r.lhs for r in loadings if r.value is None
        }
        variances = [row for row in rows if row.is_variance and row.lhs in factors - outcomes]
        variances = [row for row in variances if row.free not in unscaled]
        keys = [(row.group, row.level, row.lhs) for row in variances]
        source = dict(zip(keys, coordinates.sd_source(variances), strict=True))
        fixed = len(self.softness)
        for name in ("loading", "regression"):
            paths = [coordinates.choices[free].row for free in coordinates.members[name]]
            causes = [(r.group, r.level, r.lhs if r.op == "=~" else r.rhs) for r in paths]
            divisors = np.array([source.get(cause, fixed) for cause in causes])
            if (divisors < fixed).any() and not self.vectors[name].constraint:
                self.divisors[name] = divisors
                self.softness[[at for at in source.values() if at < fixed]] = 1  # the log scale

    @property
    def transforms(self) -> bool:
        """Whether some parameters are sampled in other coordinates than their priors use."""
        return bool(self.soft or self.divisors) or any(each.wishart for each in self.arrays)

    @property
    def scaled_arrays(self) -> list[BlockArray]:
        """The arrays of correlation matrices that enter `free` as covariances."""
        return [each for each in self.arrays if each.name in self.parts and not each.wishart]

    def data(self) -> dict[str, Any]:
        """Return the Stan data."""
        coordinates = self.coordinates
        data: dict[str, Any] = {"N_free": sum(self.parts.values())}
        for vector in self.vectors.values():
            data |= vector.data if vector else {}
        data |= {f"{name}_divisor": divisors + 1 for name, divisors in self.divisors.items()}
        if self.soft:
            data["softness"] = self.softness
        if self.near:
            data["N_varying"] = len(coordinates.near)
            data["varying_mean"] = coordinates.mean_position + 1
            data["contrast_sd"] = coordinates.deviation_sd
            data["contrast_basis"] = coordinates.contrasts
        if self.vectors["correlation"]:
            data["first_sd"], data["second_sd"] = coordinates.correlation_sds + 1
        if self.constrained:
            data["definite_log_mass"] = coordinates.log_definite_mass
        for each in self.arrays:
            name, priors = each.name, [block.prior for block in each.blocks]
            data |= {f"N_{name}": len(priors), f"K_{name}": each.size}
            if each.wishart:
                data[f"{name}_df"] = [p.df for p in priors if isinstance(p, InverseWishart)]
                data[f"{name}_scale_root"] = np.linalg.cholesky(self.wishart_scales[name])
            else:
                data[f"{name}_eta"] = [p.eta for p in priors if isinstance(p, LKJ)]
            if each in self.scaled_arrays:
                sources = [coordinates.sd_source(block.variances) for block in each.blocks]
                data[f"{name}_sds"] = np.array(sources) + 1
        return data

    def start(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return `Coordinates.stan_values` in the form that is sampled."""
        start = dict(values)
        for name, divisors in self.divisors.items():
            start[f"{name}_scaled"] = start.pop(name) * np.append(values["sd"], 1)[divisors]
        if self.soft:
            inner = np.log1p(np.square(start.pop("sd"))) / self.softness
            start["sd_raw"] = self.softness * (inner + np.log(-np.expm1(-inner)))
        return start
