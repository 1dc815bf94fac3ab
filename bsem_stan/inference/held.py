"""A program's density as a function of its parameters alone, with its latent values held."""

from dataclasses import dataclass

import numpy as np

from bsem_stan._types import Array
from bsem_stan.stan.density import Density, maximise


@dataclass
class Held:
    """The density of the first `size` coordinates, with the others at `latent`."""

    whole: Density
    latent: Array
    size: int

    def log_density(self, points: Array) -> Array:
        """Return the log density of each row."""
        return np.array([self.gradient(point)[0] for point in points])

    def gradient(self, point: Array) -> tuple[float, Array]:
        """Return the log density and its gradient."""
        value, slope = self.whole.gradient(np.append(point, self.latent))
        return value, slope[: self.size]

    def climb(self, start: Array) -> Array:
        """Return the mode that a short run of L-BFGS reaches from `start`."""
        return maximise(self.gradient, start, evaluations=200)
