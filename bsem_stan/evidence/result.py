"""Results that carry a verdict, and the log marginal likelihood among them."""

import math
from dataclasses import dataclass

import pandas as pd

RELIABLE_SE = 0.05


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Checked:
    """A result that carries the verdict of its own checks.

    Attributes:
        problems: Why it cannot be trusted, with remedies.
    """

    problems: tuple[str, ...] = ()

    @property
    def reliable(self) -> bool:
        """Whether every check passed; if not, `problems` says what to do."""
        return not self.problems

    def _with_problems(self, text: str) -> str:
        return "\n".join([text, *(f"NOT RELIABLE: {problem}" for problem in self.problems)])


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Evidence(Checked):
    """The natural log of a marginal likelihood, with every constant kept.

    Attributes:
        se: The Monte Carlo standard error of `log_ml`; NaN for an approximation.
        pareto_k: The shape of the heavier tail of the bridge's weights.
        log: What was done.
        outcomes: The data that it is the probability of, where they are known.
        refusal: Why no Bayes factor may use it.
    """

    log_ml: float
    se: float
    method: str
    pareto_k: float = math.nan
    log: tuple[str, ...] = ()
    outcomes: pd.DataFrame | None = None
    refusal: str | None = None

    def __float__(self) -> float:
        return self.log_ml

    def __repr__(self) -> str:
        error = f", standard error {self.se:.2g}" if self.se > 0 else ""
        figure = f"Log marginal likelihood {self.log_ml:.3f} ({self.method}{error})"
        return self._with_problems(figure)
