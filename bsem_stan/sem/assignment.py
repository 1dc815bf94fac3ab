"""Which prior each free parameter gets: the user's most specific one, or the default."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from bsem_stan.errors import ModelError, listed
from bsem_stan.priors import LKJ, HalfNormal, Normal, Prior, check_keys
from bsem_stan.sem.prior_text import written_prior
from bsem_stan.sem.rows import LEVELS, ParameterTable, Row
from bsem_stan.sem.scales import Scales
from bsem_stan.sem.syntax import parameter_name
from bsem_stan.stan.prior_vector import Scale

SPREADS: tuple[Scale, ...] = ("sd", "variance", "precision")
CLASSES = (
    "loading",
    "intercept",
    "regression",
    "threshold",
    "factor_mean",
    "factor_correlation",
    "residual_correlation",
    *(f"{owner}_{spread}" for owner in ("residual", "factor") for spread in SPREADS),
)

_KINDS = {
    "loadings": "loading",
    "regressions": "regression",
    "intercepts": "intercept",
    "means": "factor_mean",
    "thresholds": "threshold",
    "residuals": "residual_variance",
    "lv.variances": "factor_variance",
    "residual.covariances": "residual_covariance",
    "lv.covariances": "factor_covariance",
    "covariates": "covariate",
    "defined": "defined",
}
_WIDE = 2.5  # default prior SD of a coefficient, in the variables' units


def kind(row: Row) -> str:
    """Return what sort of parameter a row is, such as "loading" or "factor_variance"."""
    return "cross_loading" if row.origin == "cross_loading" else _KINDS[row.family]


@dataclass(frozen=True)
class Choice:
    """The prior of one free parameter.

    Attributes:
        row: The row that stands for the parameter, among those that are tied.
        on: What the prior of a variance describes. That of a covariance is always
            on the correlation.
        source: "parameter" (a name, a label or the syntax), "class", "default", or the
            argument "cross_loadings" or "residual_covariances".
    """

    row: Row
    prior: Prior
    on: Scale
    source: str

    @property
    def standardised(self) -> bool:
        """Whether the prior is in the variables' units rather than the data's."""
        return self.source == "cross_loadings"


def tied_rows(table: ParameterTable) -> list[list[Row]]:
    """Return each free parameter's rows. A variance comes first, as it must be positive."""
    tied: list[list[Row]] = [[] for _ in range(table.n_free)]
    for row in table.rows:
        if row.free is not None:
            tied[row.free].append(row)
    return [sorted(rows, key=lambda row: not row.is_variance) for rows in tied]


def choose_priors(
    table: ParameterTable,
    scales: Scales,
    priors: Mapping[str, Prior],
    minor: Mapping[str, Prior],
    wider: Mapping[str, float],
) -> list[Choice]:
    """Return each free parameter's prior.

    Args:
        minor: The two small-variance arguments.
        wider: The factors by which collinearity widens the defaults of some rows.
    """
    named, tied = _named(table, priors), tied_rows(table)
    given = [_specific(rows, named) or _by_class(rows[0], priors, minor) for rows in tied]
    own_intercepts = any(choice and kind(choice.row) == "intercept" for choice in given)
    reach = 0.0 if means_are_free(table) and not own_intercepts else _reach(table, scales, wider)
    markers = {(row.level, row.lhs) for row in table.rows if row.op == "=~" and row.value}
    return [
        choice or _default(rows[0], scales, reach, markers, wider.get(rows[0].name, 1.0))
        for choice, rows in zip(given, tied, strict=True)
    ]


def means_are_free(table: ParameterTable) -> bool:
    """Return whether the model leaves every item's mean, in every group, to the data."""
    # An item of both levels has its mean between clusters.
    elsewhere = {(1, item, 0.0) for level in table.levels[1:] for item in level.items}
    rows = (row for row in table.rows if (row.level, row.lhs, row.value) not in elsewhere)
    intercepts = [row.free for row in rows if row.family == "intercepts"]
    tied = tied_rows(table)
    return (
        len(intercepts) == table.n_groups * len(table.items)
        and all(free is not None and len(tied[free]) == 1 for free in intercepts)
        and all(row.free is None for row in table.rows if row.family == "means")
        and all(near.family != "intercepts" for near in table.approximate)
    )


def _squeezed(key: str) -> str:
    return "".join(key.replace("`", "").split())


def _keys(row: Row) -> Iterator[list[str]]:
    """Yield the keys that name a row, most specific first, each in all its spellings."""
    names = [parameter_name(row.lhs, row.op, row.rhs)]
    if row.op == "~~":
        names.append(parameter_name(row.rhs, row.op, row.lhs))
    yield [name + row.suffix for name in names]
    yield names
    if row.label and not row.label.startswith(".p"):
        yield [row.label]


def _suffixes(row: Row) -> dict[str, Scale]:
    """Return what may follow a row's key, and what the prior then describes."""
    if not row.is_variance:
        return {"": "value"}
    return {"": "variance", **{f"[{spread}]": spread for spread in SPREADS}}


def _named(table: ParameterTable, priors: Mapping[str, Prior]) -> dict[str, Prior]:
    """Return the priors whose keys are names or labels, with spaces taken out of the keys."""
    named = {key: prior for key, prior in priors.items() if key not in CLASSES}
    rows: dict[str, list[Row]] = defaultdict(list)
    for row in table.rows if named else ():
        for name in (name for spellings in _keys(row) for name in spellings):
            for suffix in _suffixes(row):
                rows[_squeezed(name + suffix)].append(row)
    free = [row for row in table.rows if row.free is not None]
    for key, prior in named.items():
        if _squeezed(key) not in rows:
            labels = [row.label for row in free if row.label and not row.label.startswith(".p")]
            check_keys({key: prior}, [*CLASSES, *labels, *(row.name for row in free)])
        if all(row.free is None for row in rows[_squeezed(key)]):
            raise ModelError(
                f"priors= has the key {key!r}, which is fixed or derived and so takes no prior. "
                "Free it with NA*, or drop the prior. With std_lv=True a first loading is free."
            )
    return {_squeezed(key): prior for key, prior in named.items()}


def _specific(rows: list[Row], named: Mapping[str, Prior]) -> Choice | None:
    """Return the prior that names one of the tied rows, or that the syntax gives."""
    keys = [list(_keys(row)) for row in rows] if named else []
    for rank in range(3):
        found = {
            (named[key], on): key
            for spellings in keys
            for name in (spellings[rank] if rank < len(spellings) else ())
            for suffix, on in _suffixes(rows[0]).items()
            if (key := _squeezed(name + suffix)) in named
        }
        if len(found) > 1:
            raise ModelError(
                f"priors= gives one parameter several priors: {listed(found.values())}. Keep one."
            )
        for prior, on in found:
            return Choice(rows[0], prior, on, "parameter")
    written = next((row for row in rows if row.prior is not None), None)
    return Choice(rows[0], *written_prior(written), "parameter") if written else None


def minor_key(argument: str, level: int, minor: Mapping[str, Prior]) -> str | None:
    """Return the key under which a small-variance argument reaches a level, if it does."""
    keys = (argument, f"{argument}[{LEVELS[level - 1]}]")
    return next((key for key in keys if key in minor), None)


def _by_class(row: Row, priors: Mapping[str, Prior], minor: Mapping[str, Prior]) -> Choice | None:
    if given := minor_key(f"{row.origin}s", row.level, minor):
        return Choice(row, minor[given], "value", f"{row.origin}s")
    keys: dict[str, Scale] = {kind(row).replace("covariance", "correlation"): "value"}
    if row.is_variance:
        keys = {kind(row).replace("variance", spread): spread for spread in SPREADS}
    found = [key for key in keys if key in priors]
    if len(found) > 1:
        raise ModelError(f"priors= has {listed(found)}, which set the same parameters. Keep one.")
    return Choice(row, priors[found[0]], keys[found[0]], "class") if found else None


def _reach(table: ParameterTable, scales: Scales, wider: Mapping[str, float]) -> float:
    """Return how many SDs from an item's mean its intercept, or a factor's mean, may lie.

    They lie far off when a predictor's mean is far from 0, or an item's mean is far
    from the value that its intercept is fixed to.
    """
    gaps = {(row.level, row.rhs): 0.0 for row in table.rows if row.op == "~"}
    intercepts = (row for row in table.rows if row.family == "intercepts")
    gaps |= {(row.level, row.lhs): row.value for row in intercepts if row.value is not None}
    # A within predictor moves a between intercept by within SDs, which may be far larger.
    between = scales.at(2).units
    stretch = max([1.0, *(scales.units[n] / between[n] for n in scales.centres if n in between)])
    widest = max((wider.get(row.name, 1.0) for row in table.rows if row.op == "~"), default=1.0)
    return widest * math.hypot(
        *(
            (own.centres[name] - gap) / own.units[name] * (stretch if level == 1 else 1)
            for (level, name), gap in gaps.items()
            if name in (own := scales.at(level)).centres
        )
    )


def _default(
    row: Row, scales: Scales, reach: float, markers: set[tuple[int, str]], wider: float
) -> Choice:
    unit = wider * scales.unit(row)
    if row.is_variance:
        return Choice(row, HalfNormal(sd=2 * wider * scales.sd(row)), "sd", "default")
    prior: Prior
    if row.op == "~~":
        prior = LKJ(1 if kind(row) == "factor_covariance" else 2)
    elif row.op in ("~1", "|"):
        prior = Normal(scales.centre(row), sd=_WIDE * math.hypot(1, reach) * unit)
    else:
        # Without a marker, an item's loading is standardised and so at most about 1.
        of_item = row.op == "=~" and row.rhs in scales.at(row.level).centres
        standardised = of_item and (row.level, row.lhs) not in markers
        prior = Normal(0, sd=(1.5 if standardised else _WIDE) * unit)
    return Choice(row, prior, "value", "default")
