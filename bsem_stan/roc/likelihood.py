"""The likelihood of BROC's models in NumPy, for many draws at once, and data drawn from it."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import numpy as np
from scipy.special import expit

from bsem_stan._types import Array
from bsem_stan.roc.curves import Binormal, Stepped
from bsem_stan.roc.marker import log_normal_mass
from bsem_stan.roc.study import People, Study

_BLOCK = 50_000  # draws times rows, few enough to stay in the processor's cache
_MOST_CELLS, _FEWEST_DRAWS = 20_000_000, 100


@dataclass(frozen=True, eq=False)
class Classes:
    """Draws of everything that describes the two classes, in the data's units.

    The first axis is the draw. Where the second is the class, non-cases come first.
    """

    log_odds: Array  # draw, population or term of the prevalence formula
    mean: Array  # draw, marker
    shift: Array  # draw, marker
    sd: Array  # draw, class, marker
    skew: Array  # draw, marker; no columns for normal classes
    slope: Array  # draw, marker, covariate
    shift_slope: Array  # draw, marker, covariate
    correlation: Array  # draw, class, marker, marker
    positive_rate: Array  # draw, class, test
    covariance: Array  # draw, class, pair of tests

    def __len__(self) -> int:
        return len(self.log_odds)

    def take(self, draws: Array | slice) -> "Classes":
        """Return the chosen draws."""
        return Classes(*(getattr(self, field.name)[draws] for field in fields(self)))

    def thinned(self, most: int) -> "Classes":
        """Return at most so many draws, evenly spaced."""
        return self.take(slice(None, None, -(-len(self) // most)))

    def for_rows(self, rows: int, most: int) -> "Classes":
        """Return at most so many draws, and fewer where each is to be applied to many rows."""
        return self.thinned(min(most, max(_FEWEST_DRAWS, _MOST_CELLS // rows)))


def prior_log_odds(study: Study, classes: Classes, people: People) -> Array:
    """Return the log odds of being a case before any result is seen: draw by row."""
    if study.model.by_population:
        return classes.log_odds[:, people.population]
    return classes.log_odds @ people.risk_factors.T + people.offset


def binormal(study: Study, classes: Classes, m: int, covariates: Array) -> Binormal:
    """Return a marker's two classes, with a column for each row of covariates."""
    marker = study.markers[m]
    if not covariates.size:
        covariates = np.empty((1, 0))  # one column serves every row
    return (Stepped if study.stepped[m] else Binormal)(
        marker,
        classes.mean[:, [m]] + classes.slope[:, m] @ covariates.T,
        classes.shift[:, [m]] + classes.shift_slope[:, m] @ covariates.T,
        classes.sd[:, 0, [m]],
        classes.sd[:, 1, [m]],
        classes.skew[:, [m]] if classes.skew.size else None,
    )


def log_joint(study: Study, classes: Classes, people: People, stepped: Array) -> Array:
    """Return log p(class, results) by class, draw and row; `stepped` markers are intervals."""
    joint = _log_markers(study, classes, people, stepped)
    distinct = people if study.model.conditions else people.take(slice(1))
    log_odds = prior_log_odds(study, classes, distinct)
    joint -= log_sum(0.0, log_odds)
    joint[1] += log_odds
    for k in (0, 1):
        if study.model.tests:
            joint[k] += _log_tests(study, classes, people.results, k)
        joint[k][:, people.diagnosis == 1 - k] = -np.inf
    return joint


def log_sum(first: Array | float, second: Array) -> Array:
    """Return `np.logaddexp` of the two, in a third of its time."""
    return np.maximum(first, second) + np.log1p(np.exp(-np.abs(first - second)))


def in_blocks(people: People, classes: Classes) -> Iterator[People]:
    """Yield the rows in blocks small enough for arrays over every draw."""
    width = max(1, _BLOCK // len(classes))
    for start in range(0, len(people.count), width):
        yield people.take(slice(start, start + width))


def correlated_patterns(study: Study, scores: Array) -> list[tuple[Array, Array]]:
    """Return the rows and the markers of each set of correlated markers measured together."""
    if not study.model.marker_blocks:
        return []
    correlated = np.concatenate(study.model.marker_blocks)
    patterns, pattern = np.unique(~np.isnan(scores[:, correlated]), axis=0, return_inverse=True)
    return [
        (np.flatnonzero(pattern == number), correlated[seen])
        for number, seen in enumerate(patterns)
        if seen.sum() > 1
    ]


def _log_markers(study: Study, classes: Classes, people: People, stepped: Array) -> Array:
    total = np.zeros((2, len(classes), len(people.count)))
    standard = {}
    for m, (marker, values) in enumerate(zip(study.markers, people.scores.T, strict=True)):
        shape = binormal(study, classes, m, people.covariates)
        mean, sd = np.stack([shape.of_class(k)[0] for k in (0, 1)]), classes.sd.T[m, :, :, None]
        standard[m] = (marker.straighten(values, shape.skew) - mean) / sd
        if stepped[m]:
            ends = marker.interval(values, shape.skew)
            density = log_normal_mass(*((end - mean) / sd for end in ends))
            density -= marker.log_width(values)
        else:
            density = -0.5 * standard[m] ** 2
            density += marker.log_slope(values, shape.skew)
            density -= np.log(sd * np.sqrt(2 * np.pi))
        density[..., np.isnan(values)] = 0
        total += density
    for rows, seen in correlated_patterns(study, people.scores):
        factor = np.linalg.cholesky(classes.correlation.swapaxes(0, 1)[..., seen[:, None], seen])
        z = np.stack([standard[m][..., rows] for m in seen], axis=2)
        total[..., rows] += (z**2 - (np.linalg.inv(factor) @ z) ** 2).sum(axis=2) / 2
        total[..., rows] -= np.log(np.linalg.diagonal(factor)).sum(axis=2, keepdims=True)
    return total


def _log_tests(study: Study, classes: Classes, results: Array, k: int) -> Array:
    rate = classes.positive_rate[:, k]
    total = np.log(rate) @ (results == 1).T + np.log1p(-rate) @ (results == 0).T

    def surprise(test: int) -> Array:
        result = results[:, test]
        return (result == 1) / rate[:, [test]] - (result == 0) / (1 - rate[:, [test]])

    pairs = study.model.test_pairs
    for cluster in np.unique(pairs[:, 2]):
        total += np.log1p(
            sum(
                classes.covariance[:, k, [p]] * surprise(pairs[p, 0]) * surprise(pairs[p, 1])
                for p in np.flatnonzero(pairs[:, 2] == cluster)
            )
        )
    return total


def replicate(
    study: Study, draw: Classes, people: People, generator: np.random.Generator
) -> tuple[People, Array]:
    """Return new results from one draw, missing where the old were, and each row's old row.

    Rows are split by binomial draws, so that counted binary results stay a short table.
    """
    origin = np.arange(len(people.count))
    count = people.count.astype(int)
    if study.markers:
        origin, count = np.repeat(origin, count), np.ones(count.sum(), dtype=int)
    chance = expit(prior_log_odds(study, draw, people))[0, origin]
    rows, case, count = _split(count, chance, generator)
    origin = origin[rows]
    results = np.full((len(origin), len(study.model.tests)), np.nan)
    for test in range(results.shape[1]):
        before = [_log_tests(study, draw, results, k)[0] for k in (0, 1)]
        results[:, test] = 1
        after = [_log_tests(study, draw, results, k)[0] for k in (0, 1)]
        chance = np.exp(np.minimum(np.choose(case, np.subtract(after, before)), 0))
        rows, positive, count = _split(count, chance, generator)
        origin, case, results = origin[rows], case[rows], results[rows]
        results[:, test] = positive
    old = people.take(origin)
    scores = _draw_scores(study, draw, old.covariates, case, generator)
    return replace(
        old,
        count=count,
        scores=np.where(np.isnan(old.scores), np.nan, scores),
        results=np.where(np.isnan(old.results), np.nan, results),
        diagnosis=np.where(np.isnan(old.diagnosis), np.nan, case),
    ), origin


def _split(
    count: Array, chance: Array, generator: np.random.Generator
) -> tuple[Array, Array, Array]:
    """Return the old row, the outcome and the count of each part that is not empty."""
    successes = generator.binomial(count, chance)
    parts = np.c_[count - successes, successes]
    rows, outcome = np.nonzero(parts)
    return rows, outcome, parts[rows, outcome]


def _draw_scores(
    study: Study, draw: Classes, covariates: Array, case: Array, generator: np.random.Generator
) -> Array:
    scores = generator.standard_normal((len(case), len(study.markers)))
    for k in (0, 1):
        scores[case == k] = scores[case == k] @ np.linalg.cholesky(draw.correlation[0, k]).T
    for m, marker in enumerate(study.markers):
        shape = binormal(study, draw, m, covariates)
        straight = [mean + sd * scores[:, m] for mean, sd in map(shape.of_class, (0, 1))]
        scores[:, m] = marker.bend(np.choose(case, straight), shape.skew)[0]
        if study.stepped[m]:
            scores[:, m] = marker.levels[np.searchsorted(marker.edges, scores[:, m])]
    return scores
