"""Mappings that cannot change, so that the model that holds one cannot."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from bsem_stan.errors import ModelError
from bsem_stan.priors import Prior

Value = TypeVar("Value")


class FrozenMap(Mapping[str, Value]):
    """A hashable copy of a mapping."""

    def __init__(self, items: Mapping[str, Value]) -> None:
        self._items = dict(items)

    def __getitem__(self, key: str) -> Value:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


def frozen_priors(argument: str, priors: object) -> FrozenMap[Prior]:
    """Return a checked copy of an argument that maps names to priors."""
    priors = {} if priors is None else priors
    if not isinstance(priors, Mapping):
        raise ModelError(f"{argument}= must be a dict of names and priors, not {priors!r}.")
    for key, prior in priors.items():
        if not isinstance(key, str) or not isinstance(prior, Prior):
            raise ModelError(
                f"{argument}= needs a name and a prior such as bs.Normal(0, sd=1), "
                f"but has {key!r}: {prior!r}."
            )
    return FrozenMap(priors)
