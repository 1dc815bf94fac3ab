"""Which random effects the Stan program integrates out, and how, by the design's shape and size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from bsem_stan._types import Array
from bsem_stan.errors import DataError, listed
from bsem_stan.mixed.structure import Factor, Structure

# Integrating crossed effects out costs a dense factorisation at each gradient. That pays for a
# few levels, whose variance is also where sampling the effects would meet a funnel.
_ALWAYS_DENSE = 12
_MOST_DENSE = 40
_DENSE_OPERATIONS = 100_000

MOST_SAMPLED_EFFECTS = 100_000  # whose draws take gigabytes


def nested_chain(inner: Factor, factors: Sequence[Factor]) -> tuple[Factor, ...]:
    """Return `inner`, then factors that each contain the one before."""
    chain = [inner]
    for factor in sorted(factors, key=lambda factor: -len(factor.levels)):
        if factor not in chain and chain[-1].parents_in(factor) is not None:
            chain.append(factor)
    return tuple(chain)


def largest_chain(factors: Sequence[Factor]) -> tuple[Factor, ...]:
    """Return the chain of nested factors that holds the most effects."""
    chains = [nested_chain(factor, factors) for factor in factors]
    return max(chains, key=lambda chain: sum(factor.size for factor in chain), default=())


def parents_along(chain: tuple[Factor, ...]) -> list[Array]:
    """Return, for each factor of a nested chain but the last, its levels' levels in the next."""
    return [np.asarray(inner.parents_in(outer)) for inner, outer in pairwise(chain)]


@dataclass(frozen=True)
class Plan:
    """The grouping factors, by what the program does with their effects."""

    nested: tuple[Factor, ...] = ()  # integrated out level by level, innermost first
    crossed: tuple[Factor, ...] = ()  # integrated out jointly, after a single nested factor
    sampled: tuple[Factor, ...] = ()  # those with the fewest levels first

    @classmethod
    def choose(cls, structure: Structure) -> "Plan":
        """Integrate out as much as stays cheap."""
        factors = structure.factors
        coarse_first = tuple(sorted(factors, key=lambda factor: len(factor.levels)))
        if structure.family.name != "gaussian":
            return cls(sampled=coarse_first)
        chain = largest_chain(factors)
        if len(chain) == len(factors):
            return cls(nested=chain)
        first, *others = sorted(factors, key=lambda factor: -factor.size)
        size = sum(factor.size for factor in others)
        cheap = size <= _MOST_DENSE and first.size * size**2 <= _DENSE_OPERATIONS
        if cheap or size <= _ALWAYS_DENSE:
            return cls(nested=(first,), crossed=tuple(others))
        return cls(nested=chain, sampled=tuple(f for f in coarse_first if f not in chain))

    @property
    def factors(self) -> tuple[Factor, ...]:
        """Every factor, in the order that the program numbers them."""
        return self.nested + self.crossed + self.sampled

    @property
    def sampled_effects(self) -> int:
        """The number of effects that are parameters of the program."""
        return sum(factor.size for factor in self.sampled)

    def require_feasible(self) -> None:
        """Refuse more sampled effects than memory can hold the draws of."""
        if self.sampled_effects > MOST_SAMPLED_EFFECTS:
            raise DataError(
                f"The model would sample {self.sampled_effects:,} effects of "
                f"{listed(factor.name for factor in self.sampled)}, and the limit is "
                f"{MOST_SAMPLED_EFFECTS:,}. Give each level fewer effects, or fit a random "
                "sample of the levels."
            )

    def around(self, factor: Factor) -> tuple[Factor, ...]:
        """Return the sampled factors in which a sampled factor is nested."""
        earlier = self.sampled[: self.sampled.index(factor)]
        return tuple(outer for outer in earlier if factor.parents_in(outer) is not None)

    def over(self, others: Mapping[Factor, Factor]) -> "Plan":
        """Return the same plan for the factors that stand in for these."""
        parts = (self.nested, self.crossed, self.sampled)
        return Plan(*(tuple(others[factor] for factor in part) for part in parts))

    def describe(self) -> str:
        """Return a sentence on what happens to the effects."""
        parts = [
            f"The effects of {listed(factor.name for factor in factors)} are {fate}."
            for factors, fate in (
                (self.nested + self.crossed, "integrated out, and drawn exactly afterwards"),
                (self.sampled, "sampled"),
            )
            if factors
        ]
        return " ".join(parts)
