"""The sampling plan: start well, check, retune if needed, and draw until converged.

Each decision depends on the draws alone, never on a clock, so a seed fixes the result.
"""

import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from numbers import Integral

import numpy as np

from bsem_stan._types import Array
from bsem_stan.errors import ModelError
from bsem_stan.inference.convergence import Convergence, convergence
from bsem_stan.inference.draws import Draws
from bsem_stan.inference.mode import find_mode, scatter, starting_points
from bsem_stan.stan.density import Density
from bsem_stan.stan.engines import Chains, Engine, Request, Tuning

MAX_RHAT = 1.01
TARGET_ESS = 1000
MIN_ESS = 400  # what counts as converged when the user fixes the number of draws
FIRST_DRAWS = 1000
MAX_DRAWS = 10_000
MAX_GRADIENTS = 3_000_000  # about 100 times what a well-behaved model takes
MAX_DIVERGENT_SHARE = 0.001

# A short warm-up overshoots its target: aiming at 0.7, it ends near Stan's usual 0.8.
_SHORT_ACCEPTANCE = 0.7
_CAUTIOUS_ACCEPTANCES = (0.9, 0.95, 0.99)
_MAX_HESSIAN = 2500
_SHORT_WARMUP, _FULL_WARMUP = 100, 500
_LIMITS = {"seed": (0, 2**63), "chains": (1, 64), "draws": (4, 10**6), "warmup": (0, 10**6)}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How to sample. None leaves the choice to the plan."""

    seed: int = field(default_factory=lambda: secrets.randbelow(2**31))
    chains: int = 4
    draws: int | None = None
    warmup: int | None = None
    cores: int | None = None

    def __post_init__(self) -> None:
        for name, (low, high) in {**_LIMITS, "cores": (1, 4096)}.items():
            value = getattr(self, name)
            if value is None and name in ("draws", "warmup", "cores"):
                continue
            if (
                isinstance(value, bool)
                or not isinstance(value, Integral)
                or not low <= int(value) <= high
            ):
                raise ModelError(
                    f"{name} must be a whole number from {low} to {high:,}, not {value!r}."
                )
            object.__setattr__(self, name, int(value))

    @property
    def required_ess(self) -> int:
        """The smallest bulk and tail ESS that count as converged."""
        return TARGET_ESS if self.draws is None else MIN_ESS


@dataclass(frozen=True, kw_only=True, eq=False)
class Run:
    """The chains that a plan kept.

    Attributes:
        log: What was done, a sentence for each call of the sampler.
    """

    chains: Chains
    draws: Draws
    convergence: Convergence
    log: tuple[str, ...]

    @property
    def divergences(self) -> int:
        """The number of kept draws whose trajectory diverged."""
        return int(self.chains.statistic("diverging").sum())

    def mixed(self, required_ess: float) -> bool:
        """Return whether every R-hat and every ESS is good enough."""
        checks = self.convergence
        return checks.largest_rhat <= MAX_RHAT and checks.smallest_ess >= required_ess


Namer = Callable[[Chains, np.random.Generator], Draws]


def stan_columns(chains: Chains, rng: np.random.Generator) -> Draws:
    """Name draws as Stan does, for a program that has no family behind it."""
    return Draws(chains.columns, chains.values)


class Sampler:
    """Runs the plan for one program.

    Args:
        name: Turns an engine's output into the draws whose convergence is checked.
        stream: Separates the random numbers of runs that share a seed.
    """

    def __init__(
        self,
        density: Density,
        engine: Engine,
        settings: Settings,
        *,
        name: Namer = stan_columns,
        progress: bool = False,
        stream: int = 0,
    ) -> None:
        self.density, self.engine, self.settings = density, engine, settings
        self.name, self.progress = name, progress
        self.rng = np.random.default_rng([settings.seed, stream])
        self.log: list[str] = []
        self.gradients = 0.0

    def run(self, *, persist: bool = True) -> Run:
        """Sample until converged or capped; without `persist`, make one short attempt."""
        starts, tuning, warmup = self.start()
        draws = self.settings.draws or FIRST_DRAWS // (2 if self.density.program.costly else 1)
        if not persist:
            chains = self._warm_up(starts, replace(tuning, max_depth=5), warmup, draws)
            return self._checked(chains, self.name(chains, self.rng))
        # A quarter of the draws shows most faults, before much is spent on a run with one.
        pilot = draws if draws < 400 else draws // 4
        chains = self._warm_up(starts, tuning, warmup, pilot)
        retries, run = 2, None
        while True:
            done = chains.values.shape[1]
            if retries and self._stuck(chains, run) and self._affordable(chains, 2 * draws):
                self.log.append("The chains mixed poorly, so the run was replaced.")
                retries, run = retries - 1, None
                chains = self._warm_up(
                    self.ends(chains), self._learnt(chains), _SHORT_WARMUP, pilot
                )
            elif cautious := self._more_cautious(chains, draws):
                self.log.append("Some draws diverged, so the run was replaced.")
                chains, run = self._warm_up(self.ends(chains), cautious, _SHORT_WARMUP, pilot), None
            elif done < draws:
                chains = chains.followed_by(self._continued(chains, draws - done))
            elif run is None:
                run = self._checked(chains, self.name(chains, self.rng))
            elif more := self._shortfall(run):
                run = self.extend(run, more)
                chains = run.chains
            else:
                return run

    def start(self) -> tuple[Array, Tuning, int]:
        """Return the chains' starting points, the first tuning and the warm-up's length."""
        density, given = self.density, self.settings.warmup
        points = starting_points(density)
        noise = self.rng.standard_normal((self.settings.chains, density.size))
        if (known := self._approximation(points, noise)) is None:
            tuning = Tuning(inv_metric=np.ones(density.size), step_size=0.1)
            full = _FULL_WARMUP // (2 if density.program.costly else 1)
            starts = scatter(density, points[0], 0.3 * noise)
            return starts, tuning, full if given is None else given
        starts, metric = known
        tuning = Tuning(inv_metric=metric, step_size=0.5, max_depth=8)
        if given is not None and given >= 150:
            return starts, self._adaptable(tuning), given
        tuning = replace(tuning, target_accept=_SHORT_ACCEPTANCE)
        return starts, tuning, _SHORT_WARMUP if given is None else given

    def extend(self, run: Run, draws: int) -> Run:
        """Return `run` with `draws` more in each chain."""
        later = self._continued(run.chains, draws)
        named = run.draws.followed_by(self.name(later, self.rng))
        return self._checked(run.chains.followed_by(later), named)

    def sample(self, starts: Array, tuning: Tuning, warmup: int, draws: int) -> Chains:
        """Call the engine once."""
        request = Request(
            starts=starts,
            tuning=tuning,
            seed=int(self.rng.integers(2**31 - 1)),
            warmup=warmup,
            draws=draws,
            cores=min(self.settings.cores or os.cpu_count() or 1, len(starts)),
            label=("Sampling" if warmup else "Sampling on") if self.progress else None,
        )
        chains = self.engine.sample(self.density, request)
        self.gradients += _cost(chains, warmup + draws)
        program = self.density.program
        if program.walled and program.data["likelihood_power"] == 0:
            # Such a prior has mass up to its wall. Stan flags each trajectory that ends there,
            # but the draws are valid and no step size avoids it.
            chains.statistic("diverging")[:] = 0
        return chains

    def ends(self, chains: Chains) -> Array:
        """Return each chain's last unconstrained point."""
        recent = self.density.unconstrain(chains.values[:, -4:])
        usable = [points[np.isfinite(points[:, 0])] for points in recent]
        return np.array([p[-1] if len(p) else starting_points(self.density)[0] for p in usable])

    def _approximation(self, points: list[Array], noise: Array) -> tuple[Array, Array] | None:
        """Return starting points and a metric from a normal approximation, if there is one."""
        density, program = self.density, self.density.program
        if program.inv_metric is not None:
            variances = np.asarray(program.inv_metric)
            return scatter(density, points[0], noise * np.sqrt(variances)), variances
        if not program.start_at_mode or density.size > _MAX_HESSIAN:
            return None
        mode = find_mode(density, points)
        if not mode.found:
            return None
        dense = density.size <= program.dense_up_to
        metric = mode.covariance if dense else np.square(mode.root).sum(axis=1)
        return scatter(density, mode.point, noise @ mode.root.T), metric

    def _warm_up(self, starts: Array, tuning: Tuning, warmup: int, draws: int) -> Chains:
        kind = "dense" if tuning.inv_metric.ndim == 2 else "diagonal"
        self.log.append(
            f"{len(starts)} chains of {warmup} warm-up iterations and {draws} draws, with "
            f"{'an adapted' if warmup >= 150 else 'a fixed'} {kind} metric and a target "
            f"acceptance of {tuning.target_accept}."
        )
        return self.sample(starts, tuning, warmup, draws)

    def _continued(self, chains: Chains, draws: int) -> Chains:
        self.log.append(f"Each chain was continued for {draws} draws.")
        return self.sample(self.ends(chains), chains.tuning, 0, draws)

    def _checked(self, chains: Chains, draws: Draws) -> Run:
        checks = convergence(draws.values)
        return Run(chains=chains, draws=draws, convergence=checks, log=tuple(self.log))

    def _stuck(self, chains: Chains, run: Run | None) -> bool:
        """Return whether a new metric is likely to cost less than going on."""
        if run is not None:
            enough = run.convergence.smallest_ess >= self.settings.required_ess
            return not enough and run.convergence.smallest_ess < 0.06 * len(run.draws)
        return bool(chains.statistic("n_steps").mean() > 0.7 * 2**chains.tuning.max_depth)

    def _learnt(self, chains: Chains) -> Tuning:
        """Return the tuning with its metric moved toward the covariance of the draws."""
        step = max(1, chains.values.shape[1] // 250)
        points = self.density.unconstrain(chains.values[:, ::step]).reshape(-1, self.density.size)
        points = points[np.isfinite(points[:, 0])]
        old = chains.tuning.inv_metric
        if len(points) < 100:
            return replace(chains.tuning, max_depth=10)
        if old.ndim == 1 and len(old) <= len(points) / 10:
            old = np.diag(old)
        new = np.atleast_2d(np.cov(points.T)) if old.ndim == 2 else points.var(axis=0)
        weight = len(points) / (len(points) + (3 * len(old) if old.ndim == 2 else 100))
        return replace(chains.tuning, inv_metric=weight * new + (1 - weight) * old, max_depth=10)

    def _affordable(self, chains: Chains, iterations: float) -> bool:
        """Return whether so many more iterations like these stay within the cap on work."""
        return self.gradients + _cost(chains, iterations) <= MAX_GRADIENTS

    def _adaptable(self, tuning: Tuning) -> Tuning:
        """Return `tuning` with a metric small enough for warm-up to estimate."""
        metric = tuning.inv_metric
        keep = metric.ndim == 1 or len(metric) <= 40
        return replace(tuning, inv_metric=metric if keep else np.diag(metric), max_depth=10)

    def _more_cautious(self, chains: Chains, draws: int) -> Tuning | None:
        """Return a tuning with smaller steps, if the chains diverged and one is left to try."""
        higher = [each for each in _CAUTIOUS_ACCEPTANCES if each > chains.tuning.target_accept]
        if not (higher and chains.statistic("diverging").any()):
            return None
        if not self._affordable(chains, 2 * draws):
            return None
        return replace(self._learnt(chains), target_accept=higher[0])

    def _shortfall(self, run: Run) -> int:
        """Return how many more draws each chain should take; 0 to stop."""
        done = run.draws.values.shape[1]
        if self.settings.draws is not None or run.mixed(TARGET_ESS):
            return 0
        needed = done * TARGET_ESS / max(run.convergence.smallest_ess, 1.0)
        if needed > 4 * MAX_DRAWS:  # the cap would not be enough, by far
            return 0
        wanted = 100 * int(np.ceil(max(1.15 * needed - done, done / 4) / 100))
        more = min(wanted, 3 * done, MAX_DRAWS - done)
        return more if self._affordable(run.chains, more) else 0


def _cost(chains: Chains, iterations: float) -> float:
    """Return about how many gradients so many iterations of each of these chains take."""
    return float(chains.statistic("n_steps").mean(axis=1).sum() * iterations)
