"""The Stan program of a BROC model, with its data and starting values."""

import math
from typing import Any

import numpy as np
from scipy.special import logit

from bsem_stan._types import Array
from bsem_stan.roc.likelihood import correlated_patterns
from bsem_stan.roc.marker import OPEN_END, Marker, mean_and_sd
from bsem_stan.roc.parameters import Parameters
from bsem_stan.roc.study import MANY_ROWS, People, Study
from bsem_stan.stan.program import Program, render

# One normal class split in two leaves 36% of its variance unexplained, and a flat one 25%.
_GAP = 0.15
_LARGEST_LOG_ODDS = 700  # beyond it a probability underflows
_STARTING_PREVALENCES = (0.2, 0.7)


def build(study: Study, people: People, parameters: Parameters) -> Program:
    """Return the program: the short one of the classic model, or the general one."""
    model, vectors = study.model, parameters.vectors
    data: dict[str, Any] = {"likelihood_power": 1.0}
    for vector in filter(None, vectors.values()):
        data |= vector.data
    starts = _starts(study, people, parameters)
    costly = len(people.count) > MANY_ROWS
    if _is_classic(study, people):
        covariates = bool(model.risk_predictors.columns)
        code = render("roc/classic.stan.j2", covariates=covariates, signed=model.lower, **vectors)
        data |= _classic_data(study, people, parameters)
        return Program(code=code, data=data, inits=starts, costly=costly)

    pooled = _overlapping(study, people, parameters)
    data |= {"N": len(people.count), "count": people.count * np.isnan(people.diagnosis)}
    if model.reference:
        data["verified"] = np.array([people.count * (people.diagnosis == k) for k in (0, 1)])
    if model.by_population:
        data["population"] = people.population + 1
    elif model.risk_predictors.columns:
        data["risk_factors"] = parameters.risk_scaling.apply(people.risk_factors)
    if model.risk_predictors.offsets:
        data["risk_offset"] = people.offset
    if model.markers:
        data |= _marker_data(study, people, parameters)
    if model.marker_blocks:
        data |= _correlation_data(study, people, parameters)
    if model.tests:
        data |= _test_data(study, people, parameters)
    code = render(
        "roc/latent_class.stan.j2",
        model=model,
        ordered=not study.anchored,
        stepped=study.stepped.any(),
        continuous=not study.stepped.all(),
        pooled=pooled,
        specificity_bounded="specificity_range" in data,
        **vectors,
    )
    inits = tuple(_pooled_start(start) if pooled else start for start in starts)
    return Program(code=code, data=data, inits=inits, costly=costly)


def _is_classic(study: Study, people: People) -> bool:
    model = study.model
    plain = not (model.by_population or model.risk_predictors.offsets or study.covariate_names)
    # The classic program has a row for each person, which is slower only if many are alike.
    few_ties = people.count.sum() <= max(1000, 2 * len(people.count))
    one_normal = len(model.outcomes) == len(model.markers) == 1 and model.shape == "normal"
    return one_normal and model.equal_variances and plain and few_ties


def _classic_data(study: Study, people: People, parameters: Parameters) -> dict[str, Any]:
    people = people.take(np.repeat(np.arange(len(people.count)), people.count.astype(int)))
    (marker,) = study.markers
    data: dict[str, Any] = {
        "N": len(people.count),
        "score": marker.standard(people.scores[:, 0]),
        "log_unit": math.log(marker.scale),
    }
    if study.model.risk_predictors.columns:
        data["risk_factors"] = parameters.risk_scaling.apply(people.risk_factors)
        # Generous bounds on the log odds that the covariates and the score can each add.
        tails = np.array([1e-9, 1 - 1e-9])
        reach = [
            np.abs(e.scalar.quantile(tails)).max() / e.unit
            for e in parameters.elements["coefficient"]
        ]
        by_covariates = np.abs(data["risk_factors"]).max(axis=0) @ reach
        within = _best_split(data["score"], people.count)[1]
        data["moderate"] = bool(
            np.ptp(data["score"]) ** 2 < within * (_LARGEST_LOG_ODDS - by_covariates)
        )
    return data


def _marker_data(study: Study, people: People, parameters: Parameters) -> dict[str, Any]:
    """Return the markers' distinct entries, one marker after another, and each row's entry."""
    covariates = parameters.marker_scaling.apply(people.covariates)
    pieces, entry, log_unit = [], [], 0.0
    for marker, values, stepped in zip(study.markers, people.scores.T, study.stepped, strict=True):
        seen = ~np.isnan(values)
        distinct, place = np.unique(np.c_[values, covariates][seen], axis=0, return_inverse=True)
        entry.append(np.full(len(values), len(distinct) + 1))
        entry[-1][seen] = place.ravel() + 1
        ends = np.transpose(marker.interval(distinct[:, 0]))
        closed = marker.standard(np.where(np.isinf(ends), distinct[:, :1], ends))
        opening = OPEN_END * np.sign(ends) * np.isinf(ends)
        pieces.append(np.c_[marker.standard(distinct[:, 0]), closed, opening, distinct[:, 1:]])
        widths = marker.log_width(values) if stepped else math.log(marker.scale)
        log_unit += (people.count * widths)[seen].sum()
    entries, sizes = np.vstack(pieces), np.array([len(piece) for piece in pieces])
    data = {
        "M": len(pieces),
        "E": len(entries),
        "direction": np.array([marker.direction for marker in study.markers]),
        "first": np.cumsum(sizes) - sizes + 1,
        "entries": sizes,
        "entry": np.array(entry),
        "log_unit": log_unit,
    }
    if not study.stepped.all():
        data["score"] = entries[:, 0]
    if study.stepped.any():
        data |= zip(("below", "above", "open_below", "open_above"), entries.T[1:5], strict=True)
        data["tied"] = study.stepped
    if study.covariate_names:
        data |= {"Q": covariates.shape[1], "covariates": entries[:, 5:]}
    return data


def _correlation_data(study: Study, people: People, parameters: Parameters) -> dict[str, Any]:
    data: dict[str, Any] = {"lkj_eta": parameters.lkj.eta}
    for number, block in enumerate(study.model.marker_blocks, 1):
        data |= {f"M_block_{number}": len(block), f"block_{number}": block + 1}
    rows, seen = zip(*correlated_patterns(study, people.scores), strict=True)
    sizes = np.array(list(map(len, rows)))
    return data | {
        "C": len(rows),
        "pattern_rows": np.concatenate(rows) + 1,
        "pattern_first": np.cumsum(sizes) - sizes + 1,
        "pattern_size": sizes,
        "pattern_width": np.array(list(map(len, seen))),
        "pattern_markers": np.array([np.resize(m + 1, len(study.markers)) for m in seen]),
    }


def _test_data(study: Study, people: People, parameters: Parameters) -> dict[str, Any]:
    results, pairs = people.results, study.model.test_pairs
    data: dict[str, Any] = {"positive": results == 1, "negative": results == 0}
    if not study.anchored:
        data["log_ordered_mass"] = parameters.log_ordered_mass()
        if ((bounds := parameters.vectors["specificity"].bounds).T != (0, 1)).any():
            data["specificity_range"] = bounds
    if len(pairs):
        data |= {
            "P": len(pairs),
            "G": pairs[:, 2].max() + 1,
            "pair": pairs[:, :2] + 1,
            "cluster": pairs[:, 2] + 1,
            "share": parameters.covariance_shares,
        }
    return data


def _overlapping(study: Study, people: People, parameters: Parameters) -> bool:
    """Return whether to sample the pooled mean and SD in place of the non-cases'.

    Where a lone marker's classes overlap, the data fix only the pooled moments, and sampling
    those is several times as efficient. Where a gap parts the classes, it is far less so.
    """
    if len(study.model.outcomes) > 1 or not study.markers:
        return False
    bounds = [tuple(parameters.vectors[name].bounds[:, 0]) for name in ("mu", "shift", "sigma")]
    if bounds != [(-math.inf, math.inf), (0, math.inf), (0, math.inf)]:
        return False
    (marker,), values = study.markers, people.scores[:, 0]
    straightened = (marker.straighten(values, skew) for skew in _starting_skews(study, marker))
    return all(_best_split(scores, people.count)[1] > _GAP for scores in straightened)


def _pooled_start(start: dict[str, Any]) -> dict[str, Any]:
    """Return a start whose pooled moments are near those of the standardised marker."""
    pooled = {
        "pooled_mean": [0.0],
        "pooled_sd": [1.0],
        "separation": start["shift"] / start["sigma"],
    }
    return pooled | {key: x for key, x in start.items() if key not in ("mu", "shift", "sigma")}


def _starting_skews(study: Study, marker: Marker) -> list[Any]:
    skew = np.clip(marker.skew, *np.multiply(marker.skew_bounds, 0.999))
    return [None] if study.model.shape == "normal" else [0.05 * skew, skew]


def _best_split(values: Array, count: Array) -> tuple[float, float]:
    """Return the share above the best cut into two groups, and the variance it leaves."""
    order = np.argsort(values)
    mean, sd = mean_and_sd(values, count)
    below = np.cumsum(count[order])[:-1] / count.sum()
    between = (np.cumsum((count * (values - mean))[order])[:-1] / count.sum()) ** 2
    explained = between / (below * (1 - below) * sd**2)
    return 1 - below[explained.argmax()], 1 - explained.max()


def _starts(study: Study, people: People, parameters: Parameters) -> tuple[dict[str, Any], ...]:
    """Return starting values from several ways of calling the highest-scoring rows cases."""
    starts = []
    skew_sets = list(zip(*(_starting_skews(study, m) for m in study.markers), strict=True))
    for skews in skew_sets or [()]:
        scores = np.zeros_like(people.scores)
        for m, (marker, skew) in enumerate(zip(study.markers, skews, strict=True)):
            scores[:, m] = marker.standard(marker.straighten(people.scores[:, m], skew))
        directions = [marker.direction for marker in study.markers]
        illness = np.nansum(np.c_[scores * directions, 2 * people.results - 1], axis=1)
        order = np.argsort(-illness)
        from_top = np.empty(len(order))
        from_top[order] = (
            np.cumsum(people.count[order]) - people.count[order] / 2
        ) / people.count.sum()
        best = [_best_split(illness, people.count)[0]] if np.ptp(illness) else []
        for share in (*best, *_STARTING_PREVALENCES):
            case = np.where(np.isnan(people.diagnosis), from_top < share, people.diagnosis)
            starts.append(_start(study, people, parameters, scores, case, skews))
    return tuple(starts)


def _start(
    study: Study,
    people: People,
    parameters: Parameters,
    scores: Array,
    case: Array,
    skews: tuple[Any, ...],
) -> dict[str, Any]:
    weights = people.count * np.array([1 - case, case])
    share = (weights[1].sum() + 1) / (weights.sum() + 2)

    def class_means(values: Array, fallback: float) -> Array:
        return (weights @ np.nan_to_num(values) + fallback) / (weights @ ~np.isnan(values) + 1)

    means, rates = class_means(scores, 0), class_means(people.results, 0.5)
    variances = class_means((scores - means[case.astype(int)]) ** 2, 0.1)
    directions = np.array([marker.direction for marker in study.markers])
    guesses = {
        "prevalence": share,
        "coefficient": logit(share) * (np.ptp(people.risk_factors, axis=0) == 0),
        "mu": means[0],
        "shift": (means[1] - means[0]) * directions,
        "sigma": np.sqrt([1 - share, share] @ variances),
        "skew": skews,
        "sensitivity": np.clip(rates[1], 0.6, 0.9),
        "specificity": np.clip(1 - rates[0], 0.6, 0.9),
        "dependence": 0.2,
    }
    start = {
        name: vector.inside(np.broadcast_to(guesses.get(name, 0.0), len(vector)))
        for name, vector in parameters.vectors.items()
        if vector
    }
    if study.model.tests and not study.anchored:
        lowest, highest = 1 - start["sensitivity"], parameters.vectors["specificity"].bounds[1]
        start["specificity"] = np.maximum(start["specificity"], (lowest + highest) / 2)
    for number, block in enumerate(study.model.marker_blocks, 1):
        start[f"L_block_{number}"] = np.array([np.eye(len(block))] * 2)
    return start
