"""A mixed model bound to its data: what the core needs to sample, compare and check it."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from bsem_stan._types import Array
from bsem_stan.errors import ModelError, listed, suggestion
from bsem_stan.inference.draws import Draws
from bsem_stan.inference.problem import Problem
from bsem_stan.mixed import pointwise
from bsem_stan.mixed.plan import Plan
from bsem_stan.mixed.posterior import Conditional, Sample
from bsem_stan.mixed.priors import OutcomeScale, Priors
from bsem_stan.mixed.program import Translation
from bsem_stan.mixed.structure import Factor, Structure
from bsem_stan.priors import Prior
from bsem_stan.stan.program import Program

_INVERSES: dict[str, Callable[[Array], Array]] = {
    "log": np.exp,
    "log1p": np.expm1,
    "log2": np.exp2,
    "log10": lambda y: 10.0**y,
}


class MixedProblem(Problem):
    """The rows, priors and plan of one mixed model."""

    def __init__(
        self, structure: Structure, priors: Mapping[str, Prior], scale: OutcomeScale | None = None
    ) -> None:
        self.structure, self.data, self.n = structure, structure.data, structure.n
        self.dropped = {"a value that the model reads is missing": structure.dropped}
        self.scale = scale or OutcomeScale.of(structure)
        self.priors = Priors(priors, structure, self.scale)
        if not self.priors.text:
            raise ModelError("The model has no parameter to estimate; give it an intercept.")
        self.plan = Plan.choose(structure)
        self.left_out: Factor | None = None
        self._samples: WeakKeyDictionary[Draws, Sample] = WeakKeyDictionary()

    @cached_property
    def translation(self) -> Translation:
        """The model in the sampler's coordinates."""
        return Translation(self.structure, self.plan, self.priors)

    @cached_property
    def program(self) -> Program:
        return self.translation.program

    @cached_property
    def parameters(self) -> pd.DataFrame:
        variables = dict.fromkeys(self.structure.fixed.names, "coefficient")
        for factor in self.structure.factors:
            variables |= dict.fromkeys(factor.sd_names, "group_sd")
            variables |= dict.fromkeys(factor.correlation_names.values(), "group_correlation")
        if name := self.structure.dispersion:
            variables[name] = name
        return pd.DataFrame({"variable": variables, "prior": self.priors.text}, list(variables))

    def named_draws(
        self, stan: Mapping[str, Array], rng: np.random.Generator
    ) -> tuple[Array, Mapping[str, Array]]:
        named, effects = self.translation.read(stan)
        return np.column_stack([named[name] for name in self.parameters.index]), effects

    def legend(self) -> list[str]:
        return self.translation.legend() + self.priors.notes()

    def latent_coordinates(self) -> Mapping[str, Mapping[str, list[str]]]:
        return {
            factor.latent_name: {
                f"{factor.latent_name}_level": factor.labels,
                f"{factor.latent_name}_term": list(factor.effects),
            }
            for factor in self.plan.sampled
        }

    def priors_in_force(self) -> tuple[Mapping[str, Prior], Mapping[str, Prior]]:
        return self.priors.locations, self.priors.spreads

    def outcomes(self) -> pd.DataFrame:
        structure = self.structure
        y = structure.y if structure.family.name == "gaussian" else structure.y.astype(int)
        columns = {structure.formula.outcome.name: y}
        if (structure.trials != 1).any():
            columns = {"successes": y, "trials": structure.trials.astype(int)}
        return pd.DataFrame(columns, index=structure.table.index)

    def with_effects(self, draws: Draws, rng: np.random.Generator) -> Sample:
        """Return the draws with every factor's effects, those integrated out drawn exactly."""
        sample = Sample.of(draws, self.structure)
        return self._conditional.complete(sample, rng) if self.plan.nested else sample

    def units(self) -> tuple[str, Array]:
        if self.left_out is None:
            return super().units()
        return f"level of {self.left_out.name}", np.ones(len(self.left_out.levels))

    def leaving_out(self, unit: str) -> "MixedProblem":
        """Return this problem with a "row", or a level of a grouping factor, as its unit."""
        factors = self.structure.factors
        options: dict[str, Factor | None] = {factor.name: factor for factor in factors}
        if factors:
            options.setdefault("group", min(factors, key=lambda factor: len(factor.levels)))
        options["row"] = None
        if (name := str(unit).removeprefix("level of ")) not in options:
            raise ModelError(
                f"This model can leave out {listed(options)}, but not {unit!r}."
                + suggestion(unit, options)
            )
        changed = copy.copy(self)
        changed.left_out = options[name]
        return changed

    def log_likelihood(self, draws: Draws, units: slice) -> Array:
        structure, sample = self.structure, self._sample(draws)
        if factor := self.left_out:
            return pointwise.groups(structure, sample, factor, np.arange(len(factor.levels))[units])
        if self.plan.nested:
            return pointwise.rows_given_the_rest(self._innermost, sample, units)
        finest = self.plan.sampled[-1] if self.plan.sampled else None
        if finest and len(finest.levels) == self.n:  # a row's effect says nothing without the row
            return pointwise.groups(structure, sample, finest, finest.codes[units])
        return pointwise.rows_given_effects(structure, sample, units)

    def steadier_log_likelihood(self, draws: Draws, units: Array) -> Array | None:
        """Return rows of counts with the effects of their finest factor integrated out."""
        if self.left_out or self.plan.nested or not self.plan.sampled:
            return None
        sample, finest = self._sample(draws), self.plan.sampled[-1]
        return pointwise.counts_given_the_rest(self.structure, sample, finest, units)

    def total_log_likelihood(self, draws: Draws) -> Array:
        """Return the program's log-likelihood, given any sampled effects.

        Draws that lack them, as the true values of a calibration do, take them as zero.
        """
        sample = Sample.of(draws, self.structure)
        shapes = {f: (len(draws), len(f.levels), len(f.effects)) for f in self.plan.sampled}
        zeros = {factor: np.broadcast_to(0.0, shape) for factor, shape in shapes.items()}
        sample = replace(sample, effects=zeros | sample.effects)
        if self.structure.family.name == "gaussian":
            return self._conditional.log_likelihood(sample)
        rows, cells = self.structure.alike(self.structure.y, self.structure.trials)
        counts, batches = np.bincount(cells), sample.batches(len(rows))
        return np.concatenate(
            [pointwise.rows_given_effects(self.structure, b, rows) @ counts for b in batches]
        )

    def simulate(self, draw: Draws, rng: np.random.Generator) -> pd.DataFrame:
        structure, sample = self.structure, Sample.of(draw, self.structure)
        effects = {f: sample.new_effects(f, len(f.levels), rng) for f in structure.factors}
        eta = replace(sample, effects=effects).predictor(structure, slice(None))[0]
        dispersion = sample.dispersion[0] * structure.row_scale
        return _with_outcome(
            structure, structure.family.draw(rng, structure.trials, eta, dispersion)
        )

    @cached_property
    def _conditional(self) -> Conditional:
        return Conditional(self.structure, self.plan.nested)

    @cached_property
    def _innermost(self) -> Conditional:
        return Conditional(self.structure, self.plan.nested[:1])

    def _sample(self, draws: Draws) -> Sample:
        """Return the draws with the effects to condition on, the same for every block of units."""
        if draws not in self._samples:
            several = len(self.structure.factors) > 1
            self._samples[draws] = (
                self.with_effects(draws, np.random.default_rng(0))
                if several
                else Sample.of(draws, self.structure)
            )
        return self._samples[draws]


def _with_outcome(structure: Structure, y: Array) -> pd.DataFrame:
    """Return the data with the outcome's columns set so that the formula reads `y` from them."""
    outcome, rows = structure.formula.outcome, structure.table
    first, *rest = outcome.columns
    function = (outcome.function or "").removeprefix("np.")
    columns = {first: _INVERSES.get(function, np.asarray)(y)}
    if not pd.api.types.is_numeric_dtype(rows[first]):
        labels = pd.Categorical(rows[first]).remove_unused_categories()
        columns[first] = pd.Categorical.from_codes(y.astype(int), labels.categories)
    options = [columns, *(columns | {other: structure.trials - y} for other in rest)]
    for option in options:
        value = outcome.evaluate(rows.assign(**option))
        parts = list(value.values()) if isinstance(value, dict) else [value]
        wanted = [y, structure.trials - y][: len(parts)]
        if isinstance(columns[first], pd.Categorical) or np.allclose(parts, wanted):
            # The rows that were dropped stay dropped.
            used = structure.data.notna().all(axis=1).to_numpy()
            positions = np.flatnonzero(used)
            filled = {
                name: pd.Series(values, positions).reindex(range(len(used))).array
                for name, values in option.items()
            }
            return structure.data.assign(**filled)
    raise ModelError(
        f"New data cannot be simulated for the outcome {outcome.name!r}. Add it to the data as a "
        "column of its own."
    )
