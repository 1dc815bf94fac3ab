"""The prior of each parameter of a mixed model: the user's, or a default on the data's scale.

Unless columns are nearly collinear, a default depends on the outcome and on the parameter's own
term alone, so two models give the parameters that they share the same prior.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bsem_stan._types import Array
from bsem_stan.data.design import INTERCEPT, Design, plain_name, square_root
from bsem_stan.errors import ModelError, listed
from bsem_stan.mixed.families import Poisson
from bsem_stan.mixed.structure import Factor, Structure
from bsem_stan.priors import (
    LKJ,
    HalfStudentT,
    InverseGamma,
    Normal,
    Prior,
    check_keys,
    most_specific,
)
from bsem_stan.stan.prior_vector import Element, Scale

_WIDTH = 2.5  # of a coefficient's default prior, in outcome SDs per predictor SD
_FAR = 3.0  # a predictor whose mean is this many SDs from 0 makes 0 an extrapolation
_GROUP_CLASSES: dict[str, Scale] = {
    "group_sd": "sd",
    "group_variance": "variance",
    "group_precision": "precision",
}
_SIGMA_KEYS: dict[str, Scale] = {
    "sigma": "sd",
    "residual_variance": "variance",
    "residual_precision": "precision",
}
_AT_MEANS = " at means"  # ends the key of a prior that holds at the predictors' means


@dataclass(frozen=True)
class OutcomeScale:
    """Where the linear predictor lies, and how much it may plausibly vary."""

    centre: float
    unit: float

    @classmethod
    def of(cls, structure: Structure) -> "OutcomeScale":
        """Read the scale from the outcome alone."""
        y, offset = structure.y, structure.fixed.offset
        if isinstance(structure.family, Poisson):
            return cls(float(np.log(y.sum() + 0.5) - np.logaddexp.reduce(offset)), 1.0)
        if structure.family.name != "gaussian":
            return cls(-float(offset.mean()) + 0.0, 1.0)
        known = 0 if structure.known_se is None else np.median(structure.known_se) ** 2
        return cls(float(np.mean(y - offset)), float(np.sqrt(np.var(y - offset, ddof=1) + known)))


@dataclass(frozen=True)
class GroupPriors:
    """The priors of one grouping factor.

    They describe the effects of the columns `factor.matrix @ basis`; the basis is the identity
    unless a default prior centres a predictor.
    """

    sds: tuple[Element, ...]
    correlations: dict[int, LKJ]  # by bar term
    basis: Array


class Priors:
    """Every prior of a model, each parameter having the most specific one given.

    Attributes:
        to_prior: The priors of the fixed effects describe `to_prior @ beta`.
        text: Each parameter's prior, as it is printed.
        locations, spreads: The priors in force, by keys that would set them again.
    """

    def __init__(self, given: Mapping[str, Prior], structure: Structure, scale: OutcomeScale):
        self._given, self._scale = _recognised(given, structure), scale
        self.text: dict[str, str] = {}
        self.locations: dict[str, Prior] = {}
        self.spreads: dict[str, Prior] = {}
        self.coefficients, self.to_prior = self._coefficients(structure.fixed)
        self.groups = {factor: self._group(factor) for factor in structure.factors}
        self.dispersion: tuple[Element, ...] = ()
        if structure.dispersion == "sigma":
            self.dispersion = (self._spread("sigma", _SIGMA_KEYS, scale.unit),)
        elif structure.dispersion == "shape":
            # 1 / sqrt(shape), the counts' extra coefficient of variation, is then half-normal.
            prior = self.spreads["shape"] = self._given.get("shape", InverseGamma(0.5, 0.25))
            self.dispersion, self.text["shape"] = (Element("shape", prior, lower=0),), str(prior)

    def notes(self) -> list[str]:
        """Return a sentence on the priors that hold at the predictors' means, if any do."""
        keys = (*self.locations, *self.spreads)
        names = [key.removesuffix(_AT_MEANS) for key in keys if key.endswith(_AT_MEANS)]
        if not names or len(self.coefficients) < 2:
            return []
        return [f"Priors that hold with the predictors at their means: {listed(names)}."]

    def _coefficients(self, design: Design) -> tuple[tuple[Element, ...], Array]:
        scale, (level, centred, to_prior) = self._scale, _centred(design)
        reach = scale.unit if level else np.hypot(scale.unit, scale.centre)
        identity, elements = np.eye(len(to_prior)), []
        # Collinear columns can have large coefficients that cancel, so their priors are wider.
        sds = reach * np.maximum(_WIDTH / _sizes(centred), 1 / _unexplained(centred))
        for label, columns in design.terms.items():
            for k in columns:
                name = design.names[k]
                default = Normal(0, sd=sds[k])
                if k in level:
                    default = Normal(scale.centre, sd=_WIDTH * scale.unit)
                at_means = name + _AT_MEANS
                moved = k in level or not np.allclose(to_prior[k], identity[k], atol=0)
                keys = (at_means, name, label, None if name == INTERCEPT else "coefficient")
                fallback = (at_means if moved else name, default)
                key, prior = most_specific(self._given, *keys) or fallback
                if key != at_means:
                    to_prior[k] = identity[k]
                self.locations[key] = prior
                self.text[name] = f"{prior}{_AT_MEANS * (key == at_means and k in level)}"
                elements.append(Element(name, prior))
        return tuple(elements), to_prior

    def _spread(self, name: str, keys: Mapping[str, Scale], unit: float) -> Element:
        key, prior = most_specific(self._given, *keys) or (next(iter(keys)), HalfStudentT(3, unit))
        element = Element(name, prior, keys[key], unit, lower=0)
        self.spreads[key] = prior
        self.text[name] = str(prior if element.on == "sd" else element)
        return element

    def _group(self, factor: Factor) -> GroupPriors:
        sizes, means = _sizes(factor.matrix), factor.matrix.mean(axis=0)
        sds, correlations, basis = [], {}, np.eye(len(sizes))
        for term, block in enumerate(factor.blocks):
            effects, own = range(block.start, block.stop), factor.sd_names[block.start]
            # Intercepts in year 0 would vary hugely, and almost exactly against the slopes.
            far = [k for k in effects[1:] if abs(means[k]) > _FAR * sizes[k]]
            centring = own + _AT_MEANS in self._given or (
                bool(far)
                and factor.effects[block.start] == INTERCEPT
                and not most_specific(self._given, *_sd_keys(factor, block.start))
                and not most_specific(self._given, *_correlation_keys(factor, block))
            )
            if centring:
                basis[block.start, far] = -means[far]
            note = _AT_MEANS * centring
            for k in effects:
                name, first = factor.sd_names[k], note * (k == block.start)
                keys: dict[str, Scale] = {name + first: "sd", **_sd_keys(factor, k)}
                sds.append(self._spread(name, keys, self._scale.unit / sizes[k]))
            if options := _correlation_keys(factor, block):
                key, prior = most_specific(self._given, *options) or (options[0], LKJ(2))
                if not isinstance(prior, LKJ):
                    raise ModelError(f"{key!r} needs a prior such as bs.LKJ(2), not {prior}.")
                correlations[term] = self.spreads[key] = prior
                names = [name for (a, _), name in factor.correlation_names.items() if a in effects]
                self.text |= dict.fromkeys(names, f"{prior}{note}")
        return GroupPriors(tuple(sds), correlations, basis)


def _sd_keys(factor: Factor, effect: int) -> dict[str, Scale]:
    """Return the keys that reach one SD, the most specific first, and what each describes."""
    own = {f"{key}[{factor.name}]": on for key, on in _GROUP_CLASSES.items()}
    return {factor.sd_names[effect]: "sd", **own, **_GROUP_CLASSES}


def _correlation_keys(factor: Factor, block: slice) -> list[str]:
    if block.stop - block.start < 2:
        return []
    pair = block.stop - block.start == 2  # in a larger matrix no entry has a prior of its own
    own = [factor.correlation_names[block.start, block.start + 1]] if pair else []
    return [*own, f"group_correlation[{factor.name}]", "group_correlation"]


def _recognised(given: Mapping[str, Prior], structure: Structure) -> dict[str, Prior]:
    """Return the user's priors under this model's own spelling of each key."""
    fixed = structure.fixed
    valid = ["coefficient"]
    valid += {"sigma": [*_SIGMA_KEYS], "shape": ["shape"], None: []}[structure.dispersion]
    for factor in structure.factors:
        valid += [key for k in range(len(factor.effects)) for key in [*_sd_keys(factor, k)][::-1]]
        valid += [key for block in factor.blocks for key in _correlation_keys(factor, block)[::-1]]
    for name in fixed.terms:
        if name in valid and (name in given or name == structure.dispersion):
            raise ModelError(f"The predictor {name!r} has a parameter's name; write I({name}).")
    with_intercept = [factor for factor in structure.factors if INTERCEPT in factor.effects]
    centred = [*fixed.names, *(f"sd({INTERCEPT} | {f.name})" for f in with_intercept)]
    valid = [*fixed.terms, *fixed.names, *valid, *(name + _AT_MEANS for name in centred)]
    spelled = {plain_name(key): key for key in valid} | {key: key for key in valid}
    found = {spelled.get(key) or spelled.get(plain_name(key), key): p for key, p in given.items()}
    if len(found) < len(given):
        raise ModelError("priors= names one parameter twice, in different spellings.")
    if set(fixed.names) <= {INTERCEPT} - set(found):
        valid.remove("coefficient")  # it would reach nothing: the intercept has its own key
    check_keys(found, valid)
    for keys in (_SIGMA_KEYS, _GROUP_CLASSES):
        if len(both := [key for key in keys if key in found]) > 1:
            raise ModelError(
                f"{both[0]!r} and {both[1]!r} are priors for the same thing; keep one."
            )
    return found


def _sizes(columns: Array) -> Array:
    """Return each column's SD, or its value if it is constant."""
    return np.where(np.ptp(columns, axis=0) > 0, columns.std(axis=0, ddof=1), np.abs(columns[0]))


def _unexplained(columns: Array) -> Array:
    """Return the SD of what is left of each column when the others have explained all they can."""
    inverse = np.linalg.inv(square_root(columns))
    return 1 / np.linalg.norm(inverse, axis=1) / np.sqrt(len(columns) - 1)


def _centred(design: Design) -> tuple[tuple[int, ...], Array, Array]:
    """Return the columns that carry the outcome's level, a centred X, and T with X = centred T.

    Each term loses what the lower terms within it explain. A default prior then describes the
    intercept at the predictors' means, and `a` in `a * year` in the mean year, not in year 0.
    """
    x, terms = design.matrix, [list(columns) for columns in design.terms.values()]
    reads = [{c for part in term for c in part.columns} for term in design.predictors.terms]
    # That is the intercept, or else a factor with a column for each of its levels.
    level = next((at for at in terms if at and np.allclose(x[:, at].sum(axis=1), 1)), [])
    centred, to_prior = x.copy(), np.eye(x.shape[1])
    for t, columns in enumerate(terms):
        margins = [c for s in range(t) for c in terms[s] if reads[s] <= reads[t]]
        if level and columns and level[-1] < columns[0] and level[0] not in margins:
            means = x[:, columns].mean(axis=0)
            to_prior[np.ix_(level, columns)] = means
            centred[:, columns] -= means
        if margins and columns:
            sizes = np.linalg.norm(centred[:, margins], axis=0)
            weights = np.linalg.lstsq(centred[:, margins] / sizes, centred[:, columns])[0]
            to_prior[np.ix_(margins, columns)] = weights / sizes[:, None]
            centred[:, columns] -= centred[:, margins] @ to_prior[np.ix_(margins, columns)]
    return tuple(level), centred, to_prior
