"""The distributions of an outcome: checks, likelihood, moments and simulation."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy import special

from bsem_stan._types import Array
from bsem_stan.data.expressions import Categories
from bsem_stan.errors import DataError, ModelError, listed, suggestion

_LARGEST_COUNT = 2**31 - 1  # Stan's integers


@dataclass(frozen=True)
class Family:
    """The Gaussian family, and the methods that the others override.

    `trials` is 1 except for binomial counts. `dispersion` is the residual SD of a Gaussian outcome
    and the shape of a negative binomial one.
    """

    name: str = "gaussian"
    link: str = "identity"
    dispersion: ClassVar[str | None] = "sigma"

    def read(self, value: Any, name: str) -> tuple[Array, Array]:
        """Return the outcome and the number of trials, from the evaluated left-hand side."""
        if isinstance(value, Categories | dict):
            raise DataError(
                f"A {self.name} outcome is one column of numbers, which {name!r} is not. For two "
                "classes or cbind(successes, failures), use family='binomial'."
            )
        return value, np.ones(len(value))

    def mean(self, eta: Array) -> Array:
        """Return the expected outcome of one trial, given the linear predictor."""
        return eta

    def log_density(self, y: Array, trials: Array, eta: Array, dispersion: Any) -> Array:
        """Return each row's log density, with every constant."""
        return -0.5 * ((y - eta) / dispersion) ** 2 - np.log(dispersion * np.sqrt(2 * np.pi))

    def draw(self, rng: np.random.Generator, trials: Array, eta: Array, dispersion: Any) -> Array:
        """Simulate outcomes."""
        return rng.normal(eta, dispersion)

    def start(self, y: Array, trials: Array) -> Array:
        """Return the outcome on the scale of the linear predictor, kept finite."""
        return y

    def linearise(
        self, y: Array, trials: Array, eta: Array, dispersion: Any
    ) -> tuple[Array, Array]:
        """Return the working response and weights of a Gaussian approximation at `eta`."""
        return y, np.broadcast_to(dispersion**-2.0, len(y))

    def latent_variance(self, mean: Array, dispersion: Any) -> Any:
        """Return the residual variance on the scale of the linear predictor."""
        return dispersion**2


@dataclass(frozen=True)
class Binomial(Family):
    """Successes in one trial or several, with a logit or probit link."""

    dispersion = None

    def read(self, value: Any, name: str) -> tuple[Array, Array]:
        if isinstance(value, dict) and len(value) == 2:
            successes, failures = (_counts(part, name) for part in value.values())
            return successes, _counts(successes + failures, name)
        if isinstance(value, Categories):
            classes = value.values.remove_unused_categories()
            value = classes.codes.astype(float) if len(classes.categories) == 2 else None
        if not isinstance(value, np.ndarray) or not np.isin(value, (0, 1)).all():
            raise DataError(
                f"A {self.name} outcome holds 0 and 1 or two labels, which {name!r} does not. "
                "Recode it, or write counts as cbind(successes, failures)."
            )
        return value, np.ones(len(value))

    def mean(self, eta: Array) -> Array:
        return special.expit(eta) if self.link == "logit" else special.ndtr(eta)

    def log_density(self, y: Array, trials: Array, eta: Array, dispersion: Any) -> Array:
        ways = log_choose(trials, y) if trials.max() > 1 else 0.0
        if self.link == "logit":
            return ways + y * eta + trials * special.log_expit(-eta)
        if (trials == 1).all():
            return special.log_ndtr((2 * y - 1) * eta)
        return ways + y * special.log_ndtr(eta) + (trials - y) * special.log_ndtr(-eta)

    def draw(self, rng: np.random.Generator, trials: Array, eta: Array, dispersion: Any) -> Array:
        return rng.binomial(trials.astype(int), self.mean(eta))

    def start(self, y: Array, trials: Array) -> Array:
        return (special.logit if self.link == "logit" else special.ndtri)((y + 0.5) / (trials + 1))

    def linearise(
        self, y: Array, trials: Array, eta: Array, dispersion: Any
    ) -> tuple[Array, Array]:
        eta = np.clip(eta, -15, 15) if self.link == "logit" else np.clip(eta, -5, 5)
        variance = self.mean(eta) * self.mean(-eta)
        slope = variance if self.link == "logit" else np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi)
        share = y / np.maximum(trials, 1)
        return eta + (share - self.mean(eta)) / slope, trials * slope**2 / variance

    def latent_variance(self, mean: Array, dispersion: Any) -> Any:
        return np.pi**2 / 3 if self.link == "logit" else 1.0


@dataclass(frozen=True)
class Poisson(Family):
    """Counts, with a log link."""

    dispersion: ClassVar[str | None] = None

    def read(self, value: Any, name: str) -> tuple[Array, Array]:
        y, trials = super().read(value, name)
        return _counts(y, name), trials

    def mean(self, eta: Array) -> Array:
        return np.exp(eta)

    def log_density(self, y: Array, trials: Array, eta: Array, dispersion: Any) -> Array:
        return y * eta - np.exp(eta) - special.gammaln(y + 1)

    def draw(self, rng: np.random.Generator, trials: Array, eta: Array, dispersion: Any) -> Array:
        return rng.poisson(np.exp(np.minimum(eta, np.log(_LARGEST_COUNT / 2))))

    def start(self, y: Array, trials: Array) -> Array:
        return np.log(y + 0.5)

    def linearise(
        self, y: Array, trials: Array, eta: Array, dispersion: Any
    ) -> tuple[Array, Array]:
        mean = np.exp(np.clip(eta, -20, 25))
        return np.log(mean) + y / mean - 1, 1 / (1 / mean + self._excess(dispersion))

    def latent_variance(self, mean: Array, dispersion: Any) -> Any:
        """Return the variance of a log-normal with the count's mean and variance."""
        return np.log1p(1 / mean + self._excess(dispersion))

    def _excess(self, dispersion: Any) -> Any:
        return 0.0


@dataclass(frozen=True)
class NegativeBinomial(Poisson):
    """Counts whose variance is mean + mean^2 / shape."""

    dispersion = "shape"

    def log_density(self, y: Array, trials: Array, eta: Array, dispersion: Any) -> Array:
        odds = eta - np.log(dispersion)
        counts, places = np.unique(y, return_inverse=True)
        ways = -np.log(counts + dispersion) - special.betaln(counts + 1, dispersion)
        return ways[..., places] + y * odds + (y + dispersion) * special.log_expit(-odds)

    def draw(self, rng: np.random.Generator, trials: Array, eta: Array, dispersion: Any) -> Array:
        frailty = rng.gamma(dispersion, 1 / dispersion, eta.shape)
        return super().draw(rng, trials, eta + np.log(np.maximum(frailty, 1e-300)), None)

    def _excess(self, dispersion: Any) -> Any:
        return 1 / dispersion


_FAMILIES: dict[str, tuple[type[Family], tuple[str, ...]]] = {
    "gaussian": (Family, ("identity",)),
    "bernoulli": (Binomial, ("logit", "probit")),
    "binomial": (Binomial, ("logit", "probit")),
    "poisson": (Poisson, ("log",)),
    "negative_binomial": (NegativeBinomial, ("log",)),
}
_SPELLINGS = {
    "normal": "gaussian",
    "negbinomial": "negative_binomial",
    "negativebinomial": "negative_binomial",
}


def find_family(name: str, link: str | None) -> Family:
    """Return the named family, with its usual link unless another is given."""
    key = str(name).lower().replace("-", "_").replace(" ", "_")
    key = _SPELLINGS.get(key, key)
    if key not in _FAMILIES:
        raise ModelError(
            f"There is no family {name!r}.{suggestion(name, _FAMILIES)} Choose from "
            f"{listed(_FAMILIES)}; a probit model is family='binomial', link='probit'."
        )
    kind, links = _FAMILIES[key]
    if link is not None and link not in links:
        raise ModelError(f"The {key} family has no link {link!r}; choose from {listed(links)}.")
    return kind(key, link or links[0])


def log_choose(trials: Array, successes: Array) -> Array:
    """Return the log of the binomial coefficient."""
    return -np.log1p(trials) - special.betaln(successes + 1, trials - successes + 1)


def _counts(values: Array, name: str) -> Array:
    wrong = (values < 0) | (values % 1 != 0) | (values > _LARGEST_COUNT)
    if wrong.any():
        raise DataError(
            f"{name!r} must hold whole numbers from 0 to {_LARGEST_COUNT:,}, but it has "
            f"{values[wrong][0]:g}. For a rate, model the count with offset(log(exposure))."
        )
    return values
