import numpy as np
import pandas as pd
import pytest
from roc.roc_cases import quick
from scipy import stats
from scipy.special import ndtr
from support import dataset, reference

import bsem_stan as bs
from bsem_stan.roc.rival import one_class_score, ordered_logistic

pytestmark = pytest.mark.filterwarnings("ignore::bsem_stan.ConvergenceWarning")
REAL = [
    (name, marker) for name in ("pima", "asah") for marker in reference("broc")[name]["markers"]
]


def three_markers(n, shifts, seed=0, shared=0.0):
    rng = np.random.default_rng(seed)
    ill = rng.random((n, 1)) < 0.35
    noise = np.sqrt(1 - shared) * rng.normal(size=(n, 3)) + np.sqrt(shared) * rng.normal(
        size=(n, 1)
    )
    return pd.DataFrame(np.exp(0.5 * (noise + ill * shifts)), columns=list("abc"))


@pytest.mark.parametrize(("name", "known"), REAL, ids=[marker["marker"] for _, marker in REAL])
def test_no_real_marker_gets_a_misleading_interval(name, known):
    auc = quick(bs.BROC(known["marker"]), dataset(name)).auc().iloc[0]
    assert not (auc["lower"] > known["ci_upper"] or auc["upper"] < known["ci_lower"])


def test_no_short_run_identifies_a_marker_near_the_margin():
    fits = (quick(bs.BROC("s100b"), dataset("asah"), seed) for seed in range(13, 19))
    assert not any(fit.identification().identified for fit in fits)


def test_an_unidentified_fit_gives_no_estimate_and_says_what_would_help():
    fit = quick(bs.BROC("glu"), dataset("pima"))
    results = (fit.auc(), fit.cutoff(), fit.curve(), fit.accuracy(), fit.class_probabilities())
    for table in (*results, fit.partial_auc(), fit.prevalence()):
        assert not table["identified"].any()
        assert table[["mean", "median", "sd", "lower", "upper"]].isna().all().all()
    assert "NOT identified" in fit.summary()
    assert "reference=" in fit.summary()
    assumed = fit.assuming_two_classes().auc().iloc[0]
    assert assumed["median"] > 0.9
    assert not assumed["identified"]
    assert fit.auc()["median"].isna().all()


def test_normal_classes_give_their_numbers_with_the_verdict():
    auc = quick(bs.BROC("glu", shape="normal"), dataset("pima")).auc().iloc[0]
    assert auc["median"] == pytest.approx(0.98, abs=0.01)
    assert not auc["identified"]


def test_a_covariate_that_moves_the_marker_is_no_second_class():
    assert (
        not quick(bs.BROC("glu", prevalence="~ age"), dataset("pima")).identification().identified
    )


@pytest.mark.parametrize("shift", [5, 40])
def test_separated_classes_are_identified(shift):
    rng = np.random.default_rng(0)
    fit = quick(bs.BROC("y"), {"y": rng.normal(size=200) + shift * (np.arange(200) < 60)})
    assert fit.auc()["identified"].item()
    assert fit.prevalence()["median"].item() == pytest.approx(0.3, abs=0.02)


@pytest.mark.parametrize(
    "sampler",
    [
        lambda rng: rng.standard_t(3, 120),
        lambda rng: np.maximum(rng.lognormal(size=200), 0.6),
        lambda rng: np.r_[rng.normal(size=100), 1e6],
        lambda rng: np.r_[rng.normal(20, 4, 100), [999] * 12],
        lambda rng: np.r_[rng.normal(20, 4, 100), [0] * 40],
    ],
    ids=["heavy tails", "detection limit", "outlier", "missing code", "excess zeros"],
)
def test_flaws_of_measurement_are_no_second_class(sampler):
    fit = quick(bs.BROC("y"), {"y": sampler(np.random.default_rng(0))})
    assert not fit.identification().identified


def test_three_markers_are_identified_and_recovered():
    shifts = np.array([1.2, 1.6, 2.2])
    auc = quick(bs.BROC(list("abc")), three_markers(300, shifts)).auc()
    assert auc["identified"].all()
    assert (abs(auc["mean"] - ndtr(shifts / np.sqrt(2))) < 3.5 * auc["sd"]).all()


@pytest.mark.parametrize(("shared", "reason"), [(0, "agree too little"), (0.7, "correlated")])
def test_markers_of_one_class_are_not(shared, reason):
    data = three_markers(120, np.zeros(3), shared=shared)
    verdict = quick(bs.BROC(list("abc")), data).identification()
    assert not verdict.identified
    assert reason in verdict.reason


@pytest.mark.parametrize("markers", [["s100b", "ndka", "wfns"], ["s100b", "wfns"]])
def test_a_real_panel_that_follows_severity_gets_no_estimate(markers):
    fit = quick(bs.BROC(markers), dataset("asah"))
    assert fit.auc()["median"].isna().all()
    assert "continuum of severity" in fit.identification().reason


def test_a_useless_test_is_no_third_source():
    rng = np.random.default_rng(0)
    ill = rng.random((600, 1)) < 0.3
    results = rng.random((600, 3)) < np.where(ill, [0.9, 0.85, 0.4], [0.05, 0.1, 0.4])
    fit = quick(bs.BROC(tests=list("abc")), pd.DataFrame(results, columns=list("abc")))
    assert "fewer than three" in fit.identification().reason


def test_the_rival_is_the_multivariate_normal_for_normal_results():
    size, covariance = 500, 0.4 * np.eye(3) + 0.6
    values = np.random.default_rng(0).multivariate_normal(np.zeros(3), covariance, size)
    study = bs.BROC(list("abc")).bind(pd.DataFrame(values, columns=list("abc"))).study
    score = one_class_score(study.markers, values, np.ones(size), values[:, :0], np.zeros(3))
    normal = stats.multivariate_normal(values.mean(0), np.cov(values.T)).logpdf(values).sum()
    # Nine more parameters of shape add half a chi-square; the rival has 18 in all.
    assert -2 < score + 18 - normal < stats.chi2(9).isf(1e-3) / 2


def test_the_ordered_logistic_matches_polr():
    data = dataset("asah")
    score, estimates = ordered_logistic(
        data["wfns"].to_numpy(), np.ones(len(data)), data[["s100b"]].to_numpy()
    )
    # MASS::polr(factor(wfns) ~ s100b)
    assert (score + 5, estimates[-1]) == pytest.approx((-132.2313, 7.9846), abs=1e-3)


def test_a_marker_in_the_wrong_direction_gets_no_estimate():
    fit = quick(bs.BROC(list("abc")), three_markers(200, np.array([4, 3, -2])))
    assert fit.auc()["identified"].tolist() == [True, True, False]
    assert "lower=" in fit.summary()


def test_two_tests_in_one_population_lack_degrees_of_freedom():
    fit = quick(bs.BROC(tests=["stool", "serology"]), dataset("strongyloides"))
    assert "3 degrees of freedom for 5 parameters" in fit.identification().reason
    assert not fit.accuracy()["identified"].any()


def test_populations_of_equal_prevalence_do_not_help():
    data = dataset("hui_walter").assign(population=lambda table: table.index % 2)
    fit = quick(bs.BROC(tests=["mantoux", "tine"], population="population"), data)
    assert "varies too little" in fit.identification().reason


def test_irrelevant_populations_do_not_weaken_the_rival():
    data = dataset("pima").assign(clinic=lambda table: table.index % 20)
    assert not quick(bs.BROC("npreg", population="clinic"), data).identification().identified


def test_a_known_diagnosis_gives_the_classical_answer():
    data = dataset("pima")
    auc = quick(bs.BROC(["glu", "bmi"], reference="true_class"), data).auc()
    classical = bs.roc(data, ["glu", "bmi"], "true_class").auc()
    assert (abs(auc["mean"] - classical["auc"]) < classical["se"]).all()
    np.testing.assert_allclose(auc["sd"], classical["se"], rtol=0.2)


def test_a_few_diagnoses_do_not_vouch_for_a_shape_that_fits_poorly():
    data = dataset("pima")
    model, order = bs.BROC("glu", reference="verified"), np.random.default_rng(0).permutation(532)
    few, half = (
        quick(model, data.assign(verified=data["true_class"].where(order < size))).auc().iloc[0]
        for size in (40, 266)
    )
    assert not few["identified"]
    assert half["lower"] < 0.794 < half["upper"]


def test_unverified_people_may_not_move_an_auc_by_a_shape_that_fits_poorly():
    data = dataset("pima")
    chosen = np.random.default_rng([0, 100]).permutation(532) < 100
    fit = quick(bs.BROC("glu", reference="v"), data.assign(v=data["true_class"].where(chosen)))
    assert fit.assuming_two_classes().auc()["median"].item() > 0.85  # it is 0.79
    assert not fit.auc()["identified"].item()


def test_noise_with_a_known_diagnosis_averages_one_half():
    rng = np.random.default_rng(0)
    noise = pd.DataFrame(rng.normal(size=(30, 24))).rename(columns=str)
    fit = quick(
        bs.BROC(list(noise), reference="ill", shape="normal"), noise.assign(ill=[0, 1] * 15)
    )
    aucs = fit.auc()["mean"]
    assert abs(aucs.mean() - 0.5) < 3 * aucs.sem()
    assert aucs.min() < 0.45


def test_labels_never_swap():
    model = bs.BROC(tests=["mantoux", "tine"], population="population")
    for seed in range(5):
        draws = quick(model, dataset("hui_walter"), seed=seed).draws
        assert draws["prevalence[pop1]"].max() < 0.1
        draws = quick(bs.BROC("score", shape="normal"), dataset("broc_sim_100"), seed=seed).draws
        assert draws["shift"].min() > 0


def test_a_large_sample_is_judged_on_an_even_share_of_its_people():
    rng, size = np.random.default_rng(0), 60_000
    floor, rare = rng.random(size) < 0.25, np.arange(size) < 6
    data = {"y": np.where(floor, 0, rng.lognormal(size=size)), "t": np.where(rare, floor, np.nan)}
    data["t"][:2] = 0, 1
    few = bs.BROC("y", tests="t").bind(data).study.thinned()
    assert few.count.sum() == pytest.approx(20_000, abs=6)
    assert few.count @ (few.people.scores[:, 0] == 0) == pytest.approx(floor.sum() / 3, abs=6)
    assert np.isfinite(few.people.results).any()
