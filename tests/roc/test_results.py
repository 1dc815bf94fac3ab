import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from roc.roc_cases import EVERYTHING, clinic, quick
from scipy import integrate, stats
from support import dataset

import bsem_stan as bs
from bsem_stan.roc.curves import Binormal, Stepped
from bsem_stan.roc.marker import Marker
from bsem_stan.workflow.canvas import offscreen

pytestmark = pytest.mark.filterwarnings("ignore::bsem_stan.ConvergenceWarning")


@pytest.fixture(scope="module")
def data():
    table = clinic(250).set_axis(range(1000, 1250))
    table.loc[1003, "age"] = np.nan
    return table


@pytest.fixture(scope="module")
def fit(data):
    return quick(EVERYTHING, data)


def shape(kind, direction, shift, ratio, skew):
    marker = Marker("y", direction, np.arange(-12.0, 13), 0.0, 1.0, tied=kind is Stepped)
    return kind(marker, *(np.array([[x]]) for x in (0.0, shift, 1.0, ratio, skew)))


shapes = st.builds(
    shape,
    st.sampled_from([Binormal, Stepped]),
    st.sampled_from([1, -1]),
    st.floats(0.1, 3),
    st.floats(0.5, 2),
    st.floats(0.001, 0.03) | st.floats(-0.03, -0.001),
)


@settings(max_examples=60)
@given(shapes, st.floats(0.2, 5))
def test_no_cutoff_beats_the_best(curve, slope):
    false, true = curve.rates(np.linspace(-12, 12, 2001))
    best_false, best_true = curve.rates(curve.best_cutoff(slope))
    assert (best_true - slope * best_false).item() >= (true - slope * false).max() - 1e-9


@settings(max_examples=60)
@given(shapes, st.floats(0.05, 0.95))
def test_areas_and_targeted_cutoffs_agree_with_the_curve(curve, rate):
    grid = np.linspace(0, 1, 4001)
    area = integrate.trapezoid(curve.sensitivity(grid * rate)[0], grid * rate)
    assert curve.partial_auc(0, rate).item() == pytest.approx(area, abs=3e-4)
    assert curve.partial_auc(0, rate) + curve.partial_auc(rate, 1) == pytest.approx(curve.auc())
    step = curve.marker.direction * (1 if isinstance(curve, Stepped) else 1e-6)
    cutoff = curve.cutoff_for_sensitivity(rate)
    assert curve.rates(cutoff)[1] + 1e-12 >= rate > curve.rates(cutoff + step)[1]
    cutoff = curve.cutoff_for_specificity(rate)
    assert 1 - curve.rates(cutoff)[0] + 1e-12 >= rate > 1 - curve.rates(cutoff - step)[0]


def test_the_auc_of_a_rounded_score_counts_ties_as_half():
    rng = np.random.default_rng(0)
    curve = shape(Stepped, 1, 1.0, 1.0, 1e-9)
    scores = np.round(rng.normal(size=(2, 200_000)) + np.array([[1], [0]]))
    expected = stats.mannwhitneyu(*scores).statistic / 200_000**2
    assert curve.auc().item() == pytest.approx(expected, abs=0.003)
    assert curve.auc().item() < stats.norm.cdf(1 / np.sqrt(2)) - 0.01


def test_the_generating_values_are_recovered(fit):
    table = fit.parameters()
    truth = {
        "age": 0.06,
        "slope[esr,age]": 0.2,
        "slope[memory,age]": 0,
        "shift[memory]": 4,
        "correlation[crp,esr,case]": 0.5,
        "correlation[crp,esr,non-case]": 0.5,
        "sensitivity[smear]": 0.7,
        "specificity[scan]": 0.9,
        "covariance[swab,smear,case]": 0,
    }
    rows = table.loc[list(truth)]
    assert (abs(rows["mean"] - list(truth.values())) < 3.5 * rows["sd"]).all()
    auc = fit.auc()
    expected = stats.norm.cdf(np.array([2, 1.5, 1.6]) / np.sqrt(2))
    assert (abs(auc["mean"] - expected) < 3.5 * auc["sd"]).all()


def test_cutoffs_are_in_the_markers_units_and_follow_the_goal(fit):
    cutoff = fit.cutoff()
    expected = [np.exp(0.6), 23.75, 24]
    assert (abs(cutoff["mean"] - expected) < 3.5 * cutoff["sd"] + [0, 0, 0.5]).all()
    assert cutoff.loc["memory", "median"] % 1 == 0.5
    older = fit.cutoff(at={"age": 75})["mean"] - fit.cutoff(at={"age": 55})["mean"]
    assert older["esr"] == pytest.approx(4, abs=2.5)
    lenient = fit.cutoff(cost_ratio=10)["mean"] - cutoff["mean"]
    assert np.sign(lenient).tolist() == [-1, -1, 1]
    pd.testing.assert_frame_equal(fit.cutoff(cost_ratio=4, prevalence=0.2), cutoff)
    sensitive = fit.cutoff(sensitivity=0.95).loc["esr", "median"]
    reached = fit.accuracy({"esr": sensitive}).loc[("esr", "sensitivity"), "median"]
    assert reached == pytest.approx(0.95, abs=1e-3)


def test_predictive_values_follow_bayes_rule(fit):
    true, false = fit.draws["sensitivity[swab]"], 1 - fit.draws["specificity[swab]"]
    table = fit.accuracy(prevalence=0.1).loc["swab", "mean"]
    assert table["ppv"] == pytest.approx(np.mean(true / (true + 9 * false)))
    assert table["npv"] == pytest.approx(np.mean(1 / (1 + (1 - true) / (9 * (1 - false)))))


def test_comparison_is_of_the_aucs(fit):
    row, auc = fit.compare().loc[("crp", "esr")], fit.auc()["mean"]
    assert row["mean"] == pytest.approx(auc["crp"] - auc["esr"])
    assert row["p_better"] == pytest.approx(stats.norm.cdf(row["mean"] / row["sd"]), abs=0.05)


def test_class_probabilities_keep_the_index_and_serve_new_people(fit, data):
    people = fit.class_probabilities()
    assert people.index.equals(data.index)
    assert people["mean"].isna().tolist() == (data.index == 1003).tolist()
    verified = data["biopsy"].dropna()
    assert people.loc[verified.index, "mean"].equals(verified.rename("mean"))
    assert ((people["mean"] > 0.5) == data["ill"]).mean() > 0.9
    pd.testing.assert_frame_equal(fit.class_probabilities(data.iloc[:9]), people.iloc[:9])
    new = pd.DataFrame({"memory": [10, 30, 99], "age": 55, "site": "north", "exposure": 0})
    assert (fit.class_probabilities(new)["median"] > 0.5).tolist() == [True, False, False]
    with pytest.raises(bs.DataError, match="east"):
        fit.class_probabilities(new.assign(site="east"))


def test_the_predictive_check_finds_ignored_dependence(fit):
    assert fit.predictive_check(100)["p"].between(0.005, 0.995).all()
    twins = clinic(2000).assign(copy=lambda x: x["swab"].where(x.index % 2 == 0, x["smear"]))
    independent = quick(bs.BROC(tests=["swab", "smear", "scan", "copy"]), twins)
    assert not independent.predictive_check(100)["p"].between(0.005, 0.995).all()


def test_a_saved_fit_gives_the_same_results(fit, tmp_path):
    loaded = bs.load(fit.save(tmp_path / "fit.nc"))
    assert loaded.model == fit.model
    assert loaded.summary() == fit.summary()


def test_plots(fit):
    with offscreen():
        legend = fit.plot_curve().get_legend()
        panels = fit.plot_classes()
    assert [text.get_text() for text in legend.texts] == ["crp", "esr", "memory"]
    observed, fitted = panels[1].patches[0].get_data().values, panels[1].lines[2].get_ydata()
    assert fitted.sum() == pytest.approx(observed.sum(), rel=0.05)


def test_names_units_and_direction_do_not_change_the_answer():
    plain = dataset("broc_sim_100")
    expected = quick(bs.BROC("score", prevalence="~ x"), plain)
    odd = plain.rename(columns={"score": "得分 */ target", "x": "sd"})
    renamed = quick(bs.BROC("得分 */ target", prevalence="~ sd"), odd)
    np.testing.assert_array_equal(renamed.draws.values, expected.draws.values)

    mirrored = plain.assign(score=5e9 - 1e6 * plain["score"], x=2000 + plain["x"] / 1000)
    other = quick(bs.BROC("score", prevalence="~ x", lower="score"), mirrored)
    ours, theirs = (x.assuming_two_classes().cutoff().iloc[0] for x in (expected, other))
    assert (5e9 - theirs["mean"]) / 1e6 == pytest.approx(ours["mean"], abs=0.35 * ours["sd"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.cutoff(sensitivity=90), "90% as 0.9"),
        (lambda fit: fit.cutoff(sensitivity=0.9, cost_ratio=2), "Give one of"),
        (lambda fit: fit.auc(at={"ag": 3}), "Did you mean 'age'"),
        (lambda fit: fit.accuracy(3), "by the marker's name"),
        (lambda fit: fit.partial_auc((0.5, 0.2)), "range within 0 to 1"),
    ],
)
def test_bad_requests_are_refused(fit, call, message):
    with pytest.raises(bs.ModelError, match=message):
        call(fit)


def test_default_priors_leave_a_curve_in_age_to_the_data():
    rng, size = np.random.default_rng(1), 1000
    age = rng.uniform(40, 60, size)
    bend = ((age - 50) / 6) ** 2
    ill = rng.random(size) < stats.logistic.cdf(0.3 - 0.7 * bend)
    data = {"age": age, "ill": ill, "y": rng.normal(size=size) + 2 * ill + 0.5 * bend}
    curve = "~ age + I(age**2)"
    model = bs.BROC("y", prevalence=curve, covariates=curve, reference="ill", shape="normal")
    found = quick(model, data).parameters().loc[["I(age ** 2)", "slope[I(age ** 2)]"]]
    assert (np.abs(found["mean"] - np.array([-0.7, 0.5]) / 36) < 3 * found["sd"]).all()
