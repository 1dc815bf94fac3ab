"""What a model family tells the core about one model on one data set."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bsem_stan._types import Array
from bsem_stan.errors import ModelError
from bsem_stan.inference.draws import Draws
from bsem_stan.priors import Prior
from bsem_stan.stan.program import Program


class Problem(ABC):
    """A model bound to checked data.

    `program` and `named_draws` serve sampling. Every other method works from named
    draws alone, so that it also serves a fit saved under an earlier template.

    Attributes:
        data: What a saved fit keeps so that `Model.bind` can rebuild this object:
            the columns that the model reads, with the rows that were dropped.
        n: The number of observations used.
        dropped: The number of rows left out, by the reason, such as
            {"every item is missing": 3}.
        counted_by: The column of `outcomes()` that holds each row's frequency, if one does.
        row_cost: The work of a row's log-likelihood, relative to a closed form. Information
            criteria use fewer draws where it is large.
    """

    data: Any
    n: int
    dropped: Mapping[str, int] = {}
    counted_by: str | None = None
    row_cost: int = 1

    @property
    @abstractmethod
    def program(self) -> Program:
        """The Stan program with its data and starting values."""

    @property
    @abstractmethod
    def parameters(self) -> pd.DataFrame:
        """A row for each reported parameter, indexed by name.

        The column `prior` has its prior as text, in the user's units, or "" if it is
        fixed or derived. `variable` names its array in `idata`, such as "loading".
        Other columns pass on to `Fit.parameters()`.
        """

    @abstractmethod
    def named_draws(
        self, stan: Mapping[str, Array], rng: np.random.Generator
    ) -> tuple[Array, Mapping[str, Array]]:
        """Return a column for each row of `parameters`, and any latent arrays.

        Every array, given or returned, has the draw as its first axis.
        """

    @abstractmethod
    def legend(self) -> list[str]:
        """Return the name map and the rescaling, for the program's opening comment."""

    @abstractmethod
    def outcomes(self) -> pd.DataFrame:
        """Return the rows and columns whose density the model gives, as it models them."""

    @abstractmethod
    def log_likelihood(self, draws: Draws, units: slice) -> Array:
        """Return the log-likelihood by draw and unit, latent variables integrated out."""

    @abstractmethod
    def simulate(self, draw: Draws, rng: np.random.Generator) -> Any:
        """Return a copy of `data` with new outcomes, given a single draw.

        Covariates, groups and missing cells stay; latent variables are drawn anew.
        """

    def pointwise(self, draws: Draws) -> Callable[[slice], Array]:
        """Return `log_likelihood` at these draws, for a family to do their share of it once."""
        return partial(self.log_likelihood, draws)

    def units(self) -> tuple[str, Array]:
        """Return what cross-validation leaves out, and how often each such unit occurs."""
        return "row", np.ones(self.n)

    def leaving_out(self, unit: str) -> "Problem":
        """Return this problem with `units` and `log_likelihood` for another kind of unit."""
        if unit != self.units()[0]:
            raise ModelError(f"This model can leave out a {self.units()[0]}, but not {unit!r}.")
        return self

    def total_log_likelihood(self, draws: Draws) -> Array:
        """Return the log-likelihood of all the data, for each draw."""
        _, counts = self.units()
        width = max(1, 2_000_000 // len(draws))
        blocks = (slice(start, start + width) for start in range(0, len(counts), width))
        return np.sum([self.log_likelihood(draws, units) @ counts[units] for units in blocks], 0)

    @property
    def prior_alone(self) -> Program | None:
        """The program without its likelihood and latent values, if evidence needs that.

        A family gives it when it samples many latent values that `log_likelihood` integrates
        out.
        """
        return None

    def prior_values(self, stan: Mapping[str, Array]) -> list[dict[str, Any]]:
        """Return the parameters of `prior_alone` for each draw of Stan's variables."""
        return []

    @property
    def likelihood_error(self) -> float:
        """About how far `total_log_likelihood` may be from the exact value."""
        return 0.0

    def latent_coordinates(self) -> Mapping[str, Mapping[str, list[str]]]:
        """Return, for each latent array, the name and the labels of each further axis."""
        return {}

    def priors_in_force(self) -> tuple[Mapping[str, Prior], Mapping[str, Prior]]:
        """Return the priors of locations, then of spreads, by keys that `with_prior` takes."""
        return {}, {}

    def check(self) -> None:  # noqa: B027
        """Refuse data that should not be sampled from, though results can be given for them.

        `Model.bind` also opens saved fits, so it must never come to refuse more than it did.
        """

    def unidentified(self) -> str | None:
        """Return, if it is known beforehand, why the priors leave the model unidentified."""
        return None

    def evidence_refusal(self) -> str | None:
        """Return, if there is one, the reason why no Bayes factor may use this model."""
        return None
