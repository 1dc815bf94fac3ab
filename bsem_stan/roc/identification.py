"""Whether the data tell two classes apart, and what would help if they do not.

Two classes can be established in three ways: by known diagnoses, by agreement between results
that are independent within a class, or by a distribution that no single skewed class could give.
Results also agree when they follow a continuum of severity. Two classes fitted to one overstate
every AUC, so agreement counts only if that rival does not explain it better.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from bsem_stan._types import Array
from bsem_stan.errors import listed
from bsem_stan.inference.convergence import effective_size
from bsem_stan.roc.checks import rank_correlation
from bsem_stan.roc.concordance import share_below
from bsem_stan.roc.likelihood import Classes, binormal, in_blocks, log_joint, log_sum
from bsem_stan.roc.parameters import Parameters
from bsem_stan.roc.rival import basis, normal_scores, one_class_score, ordered_logistic
from bsem_stan.roc.study import People, Study

# Margins are in log-likelihood units, after a penalty of one for each parameter. A lone marker
# needs less than several, whose rival has more ways of being wrong.
_LONE_MARGIN, _MARGIN = 1.0, 5.0
# In a large sample any model of a marker is measurably wrong, so the margin grows with it.
_MARGIN_PER_PERSON = 0.003
# Binary results hardly tell classes from a continuum, so with fewer than two markers true classes
# can trail the rival: by chance, and by a part of the agreement if their shape is off.
_SHORTFALL, _SHARE_UNEXPLAINED = 3.0, 0.05
# Shape alone shows classes only if an AUC is surely above this; else it shows heavy tails.
_LEAST_AUC = 0.8
_ERRORS = 3  # Monte Carlo errors by which shape alone must clear the margin
_FEWEST_MEMBERS = 7
# The default prior's 95% interval for an AUC is 0.48 wide.
_WIDEST_INTERVAL = 0.35
_INFORMATIVE_WIDTH = 0.7  # of a proportion's central 95% prior interval
_USELESS_AUC = 0.525  # a result whose interval reaches below this is no source of evidence
# An AUC leans on the unverified people if they narrow it to this share of the standard error that
# the verified ones give, or move it by as much.
_LEANING = 0.75
_DRAWS = 1000

_REMEDIES = (
    "a verified diagnosis for some dozens of cases and of non-cases (reference=); "
    "more people, with three markers or tests whose errors are unrelated (or dependence= for "
    "those that are related); populations or covariates that move the prevalence (population=, "
    "prevalence=); a binary test whose accuracy is known (tests=, with Beta priors)"
)


@dataclass(frozen=True)
class Identification:
    """The verdict on a fit.

    Attributes:
        identified: Whether the data establish two classes.
        reason: What the verdict rests on.
        doubts: Why a marker has no estimate although the classes are identified, by its name.
        gain: How much better two classes predict the data than one skewed class, in
            log-likelihood less the number of parameters. The one class may have correlated
            results that depend on the covariates. NaN where it was not needed.
    """

    identified: bool
    reason: str
    doubts: dict[str, str]
    gain: float = math.nan

    def holds_for(self, *names: str) -> bool:
        """Return whether the classes, and the accuracy of each named marker, are identified."""
        return self.identified and not any(name in self.doubts for name in names)

    def __str__(self) -> str:
        if not self.identified:
            return f"Two classes are NOT identified: {self.reason}. What would help: {_REMEDIES}."
        doubts = [f"{name} is NOT identified: {why}." for name, why in self.doubts.items()]
        return " ".join([f"Two classes are identified: {self.reason}.", *doubts])


def identify(study: Study, parameters: Parameters, classes: Classes) -> Identification:
    """Judge whether a posterior describes two real classes."""
    classes = classes.thinned(_DRAWS)
    average = study.average_covariates
    aucs = [binormal(study, classes, m, average).auc() for m in range(len(study.markers))]
    needed = int((parameters.table["prior"] != "").sum())
    if study.anchored:
        return _by_diagnosis(study, classes, aucs, needed)
    informed, free = _informative_priors(parameters), _free_proportions(study)
    if free + len(informed) < needed:
        reason = f"the results have {free} degrees of freedom for {needed} parameters"
        return Identification(False, reason, {})
    if informed and not study.markers:
        return Identification(True, f"with the help of the priors on {listed(informed)}", {})

    aucs += list((1 + np.diff(classes.positive_rate, axis=1)[:, 0].T) / 2)  # the tests'
    intervals = np.quantile(aucs, [0.025, 0.975], axis=1).T
    study = study.thinned()
    score, error, case_chance = _two_class_score(study, classes, needed)
    identified, reason, gain = _against_one_class(
        study, score, error, intervals[:, 0], _spread_out(study, case_chance), len(informed)
    )
    doubts = _doubts(study, intervals[: len(study.markers)], case_chance) if identified else {}
    if doubts and len(doubts) == len(study.model.markers + study.model.tests):
        return Identification(False, next(iter(doubts.values())), {}, gain)
    return Identification(identified, reason, doubts, gain)


def _by_diagnosis(study: Study, classes: Classes, aucs: list[Array], size: int) -> Identification:
    """Trust an AUC if the verified people carry it, or else if the model fits the others."""
    non_cases, cases = study.verified
    reason = f"the diagnosis is known for {cases:.0f} cases and {non_cases:.0f} non-cases"
    if not study.markers or cases + non_cases == study.count.sum():
        return Identification(True, reason, {})
    leaning, verified_aucs = [], _verified_aucs(study, classes)
    for marker, auc, verified in zip(study.markers, aucs, verified_aucs, strict=True):
        slack = _LEANING * _standard_error(auc.mean(), cases, non_cases)
        if auc.std() < slack or abs(auc.mean() - verified) > slack:
            leaning.append(marker.name)
    if not leaning:
        return Identification(True, reason, {})
    study = study.thinned()
    gain = _two_class_score(study, classes, size)[0] - _rival_score(study)
    doubt = (
        "its AUC leans on the unverified people, whose results the model fits poorly "
        f"({_figure(gain)}); verify more of them or, if the verified were chosen at random, "
        "analyse them alone with bs.roc"
    )
    misfit = gain < -_margin(study)
    return Identification(True, reason, dict.fromkeys(leaning, doubt) if misfit else {}, gain)


def _verified_aucs(study: Study, classes: Classes) -> list[float]:
    """Return the markers' AUCs with no assumption about the shape of the classes.

    Who was verified may depend on the results, so the others count too, with the chance of being
    a case that a logistic regression on the verified people gives them.
    """
    people, count = study.people, study.count
    results = normal_scores(np.c_[people.scores, people.results], count)
    predictors = basis(np.c_[results, _risks(study), people.covariates], count)[:, 1:]
    known = ~np.isnan(people.diagnosis)
    _, (threshold, *slopes) = ordered_logistic(
        people.diagnosis[known], count[known], predictors[known]
    )
    cases = count * np.where(known, people.diagnosis, expit(predictors @ slopes - threshold))
    aucs = []
    for m, (marker, values) in enumerate(zip(study.markers, people.scores.T, strict=True)):
        seen = ~np.isnan(values)
        # The model's AUC is that among people with the same covariates.
        skew = np.median(classes.skew[:, m]) if classes.skew.size else None
        values = marker.straighten(values, skew) - people.covariates @ classes.slope[:, m].mean(0)
        scores = marker.direction * values[seen]
        beaten = share_below(scores, scores, (count - cases)[seen])
        aucs.append(cases[seen] @ beaten / cases[seen].sum())
    return aucs


def _standard_error(auc: float, cases: float, non_cases: float) -> float:
    """Return Hanley and McNeil's standard error of an AUC from verified people alone."""
    excess = (cases - 1) * (1 - auc) / (2 - auc) + (non_cases - 1) * auc / (1 + auc)
    return math.sqrt(auc * (1 - auc) * (1 + excess) / (cases * non_cases))


def _rival_score(study: Study, *, independent: bool = False, stratified: bool = True) -> float:
    """Return one class's score, if need be without new correlations or prevalence's covariates."""
    people, links = study.people, study.model.clusters
    covariates = np.c_[_risks(study), people.covariates] if stratified else people.covariates
    return one_class_score(
        study.markers, study.outcomes(people), study.count, covariates, links * independent
    )


def _risks(study: Study) -> Array:
    """Return the columns that move the prevalence."""
    people = study.people
    grouping = people.population[:, None] == np.arange(1, len(study.populations))
    return np.c_[grouping, people.risk_factors, people.offset]


def _margin(study: Study) -> float:
    least = _MARGIN if len(study.model.outcomes) > 1 else _LONE_MARGIN
    return max(least, _MARGIN_PER_PERSON * study.count.sum() * bool(study.markers))


def _figure(gain: float) -> str:
    return f"gain in penalised log-likelihood {gain:.1f}"


def _against_one_class(
    study: Study, score: float, error: float, least_aucs: Array, graded: list[bool], informed: int
) -> tuple[bool, str, float]:
    """Return the verdict, its reason, and the gain over one class with correlated results.

    `least_aucs` has the lower end of the AUC's interval for each marker and then each test.
    """
    model, correlated = study.model, _rival_score(study)
    gain, margin = score - correlated, _margin(study)
    figure, markers = _figure(gain), len(study.markers)
    # A run that has missed a tail of the posterior overstates both the gain and the least AUC.
    clear = gain > margin + _ERRORS * error
    if clear and least_aucs[:markers][graded].max(initial=0) > _LEAST_AUC:
        return True, f"they fit better than one skewed class ({figure})", gain

    if len(np.unique(model.clusters)) < 2:
        reason = f"one skewed class fits about as well, or better ({figure})"
        if not any(graded):
            reason = "the only evidence is shape, and a class has too few distinct values"
        elif clear:
            reason = "they overlap too much for their shape alone to part them"
        return False, reason, gain
    agreement = correlated - _rival_score(study, independent=True)
    if min(agreement, gain + agreement) < margin:
        return False, "the results agree too little to point to a common cause", gain

    useful = model.clusters[: len(least_aucs)][least_aucs > _USELESS_AUC]
    sources = len(np.unique(useful)) + informed + bool(study.verified.min())
    if sources == 2 and model.conditions:
        sources += correlated - _rival_score(study, stratified=False) > _LONE_MARGIN
    if sources < 3 and not markers:
        reason = "fewer than three independent tests are seen to tell the classes apart"
        if model.conditions:
            reason += ", and the prevalence varies too little to stand in for one"
        return False, reason, gain
    # Agreement between three sources fixes two classes whatever their shape, if there are classes.
    coarse = sources >= 3 and len(np.unique(model.clusters[:markers])) < 2
    if gain < (-_SHORTFALL - _SHARE_UNEXPLAINED * agreement if coarse else 0):
        reason = (
            f"one class with correlated results fits better ({figure}), so they follow a "
            "continuum of severity, or are related within a class"
        )
        return False, reason, gain
    reason = "the results agree, and are assumed to have unrelated errors"
    if gain < margin:
        reason += (
            f". These data cannot rule out a continuum of severity ({figure}), under which "
            "the estimates may be too high"
        )
    return True, reason, gain


def _two_class_score(study: Study, classes: Classes, size: int) -> tuple[float, float, Array]:
    """Return the penalised log-likelihood, its error, and each row's chance of being a case."""
    # Ties are intervals here for either shape, or a class on a floor would win by its height.
    tied = np.array([marker.tied for marker in study.markers])
    totals = np.zeros(len(classes))

    def chance(people: People) -> Array:
        joint = log_joint(study, classes, people, tied)
        both = log_sum(*joint)
        np.add(totals, both @ people.count, out=totals)
        return np.exp(joint[1] - both).mean(axis=0)

    case_chance = np.concatenate([chance(part) for part in in_blocks(study.people, classes)])
    # With p parameters the draws fall p / 2 short of the maximum, and have a variance of p / 2.
    score = totals.mean() - min(totals.var(), size)
    terms = totals - np.square(totals - totals.mean()) * (totals.var() < size)
    error = terms.std() / np.sqrt(effective_size(terms[None, None])[0])
    return float(score), float(error), case_chance


def _spread_out(study: Study, case_chance: Array) -> list[bool]:
    """Return for each marker whether both classes are more than a few outliers or one value."""
    members = study.count * np.array([1 - case_chance, case_chance])
    verdicts = []
    for marker, values in zip(study.markers, study.people.scores.T, strict=True):
        seen = ~np.isnan(values)
        level = np.searchsorted(marker.levels, values[seen])
        sizes = np.array([np.bincount(level, weights[seen]) for weights in members])
        beyond_mode = sizes.sum(axis=1) - sizes.max(axis=1)
        verdicts.append(not marker.short and beyond_mode.min() >= _FEWEST_MEMBERS)
    return verdicts


def _doubts(study: Study, intervals: Array, case_chance: Array) -> dict[str, str]:
    doubts = {}
    for marker, values, (low, high) in zip(
        study.markers, study.people.scores.T, intervals, strict=True
    ):
        agreement = marker.direction * rank_correlation(values, case_chance, study.count)
        if agreement < -4 / math.sqrt(study.count @ ~np.isnan(values)):
            doubts[marker.name] = "it runs against the other results; check its direction (lower=)"
        elif high - low > _WIDEST_INTERVAL:
            doubts[marker.name] = "the posterior of the AUC is nearly as wide as its prior"
    return doubts


def _informative_priors(parameters: Parameters) -> list[str]:
    """Return the proportions whose priors carry outside knowledge."""
    # Beside a marker, a known prevalence says nothing of where the classes lie.
    others = [] if parameters.markers else ["prevalence", "dependence"]
    return [
        element.name
        for kind in ("sensitivity", "specificity", *others)
        for element in parameters.elements.get(kind, [])
        if np.ptp(element.scalar.quantile(np.array([0.025, 0.975]))) < _INFORMATIVE_WIDTH
    ]


def _free_proportions(study: Study) -> int:
    """Return the degrees of freedom of the table of results by the covariates' values."""
    cells = math.prod(len(marker.levels) for marker in study.markers) * 2 ** len(study.model.binary)
    conditions = study.distinct[list(study.model.conditions)]
    return (cells - 1) * (len(conditions.drop_duplicates()) if conditions.size else 1)
