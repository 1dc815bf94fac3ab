"""Ordered items as users meet them: categories, bad input, checks of fit, and the workflow."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest

import bsem_stan as bs

pytestmark = pytest.mark.filterwarnings("ignore:The fit did not converge")  # runs are short

WORDS = ["never", "sometimes", "often"]
ONE = "f =~ a + b + c + d"
MODEL = bs.CFA(ONE, ordered=True, std_lv=True)
QUICK = {"seed": 1, "chains": 2, "draws": 400}


def likert(loadings, n, seed, correlation=0.3):
    """Return items with the categories 1 to 3, and the factors behind them."""
    rng, loadings = np.random.default_rng(seed), np.array(loadings, ndmin=2).T
    phi = np.where(np.eye(loadings.shape[1]), 1, correlation)
    factors = rng.multivariate_normal(np.zeros(len(phi)), phi, n)
    errors = rng.normal(size=(n, len(loadings))) * np.sqrt(1 - np.diag(loadings @ phi @ loadings.T))
    codes = np.digitize(factors @ loadings.T + errors, [-0.5, 0.6]) + 1.0
    return pd.DataFrame(codes, columns=list("abcdeghk")[: len(loadings)]), factors


def in_words(data):
    return data.apply(lambda c: pd.Categorical.from_codes(c.astype(int) - 1, WORDS, ordered=True))


@pytest.fixture(scope="module")
def data():
    return likert([0.7] * 4, 200, 1)[0]


@pytest.fixture(scope="module")
def fit(data):
    return MODEL.fit(in_words(data).set_axis(range(500, 700)), seed=1)


def test_codes_labels_and_spss_files_give_one_program(data, tmp_path):
    labels = {item: dict(enumerate(WORDS, 1)) for item in data}
    pyreadstat.write_sav(data, str(tmp_path / "a.sav"), variable_value_labels=labels)
    unused = in_words(data).apply(lambda c: c.cat.set_categories(["none", *WORDS], ordered=True))
    expected = MODEL.bind(data).program.data
    sources = [data.replace(3, 4).astype("Int64"), in_words(data), unused, tmp_path / "a.sav"]
    for source in [*sources, bs.read_table(tmp_path / "a.sav", labels=True)]:
        np.testing.assert_equal(MODEL.bind(source).program.data, expected)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (lambda a: a.map(dict(enumerate(WORDS, 1))), "labels with no order"),
        (lambda a: a.mask(a.index == 3, 2.4), "2.4, which is not a whole number"),
        (lambda a: a.mask(a.index == 3, 99), "missing value"),
        (lambda a: a.mask(a.index == 3, 9), "missing value"),
        (lambda a: a * 0 + 1, "'a' is constant"),
        (lambda a: a * np.nan, "'a' has no values"),
        (lambda a: a.index % 50, "50 categories"),
    ],
)
def test_bad_items_are_refused(data, column, message):
    with pytest.raises(bs.DataError, match=message):
        MODEL.fit(data.assign(a=column(data["a"])))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (bs.CFA(ONE, ordered=["z"]), "does not explain"),
        (bs.CFA(ONE + "\na | t3", ordered=True), "not a threshold"),
        (bs.CFA(ONE + "\na | 1*t1 + 0*t2", ordered=True), "must be below"),
        (bs.CFA(ONE + "\na | t*t1 + t*t2", ordered=True), "must be below"),
        (bs.CFA(ONE + "\na ~~ NA*a", ordered=True), "not identified"),
        (bs.CFA(ONE, ordered=True, residual_covariances=bs.InverseWishart(20)), "Use LKJ"),
    ],
)
def test_bad_models_are_refused(data, model, message):
    with pytest.raises(bs.ModelError, match=message):
        model.fit(data)


def test_a_copied_item_and_one_absent_from_a_group_are_refused(data):
    with pytest.raises(bs.DataError, match="'a' and 'c' are the same"):
        MODEL.fit(data.assign(c=data["a"] + 1))
    grouped = data.assign(site=data.index % 2, a=data["a"].where(data.index % 2 == 0))
    with pytest.raises(bs.DataError, match="'a' has no values in the group '1'"):
        bs.CFA(ONE, ordered=True, group="site").fit(grouped)


def test_what_needs_continuous_items_says_so(data):
    with pytest.raises(bs.ModelError, match="continuous items"):
        MODEL.fit_ml(data)
    with pytest.raises(bs.DataError, match="Moments"):
        MODEL.fit(bs.Moments(data.cov(), n=200))
    with pytest.raises(bs.DataError, match="limit is 100,000"):
        bs.CFA(ONE + "\na ~~ b", ordered=True).fit(pd.concat([data] * 130))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"group_equal": ["loadings", "thresholds"]},
        {"approximate": dict.fromkeys(["loadings", "thresholds"], bs.Normal(0, var=0.01))},
    ],
)
def test_a_category_may_be_empty_in_one_group(options):
    data = likert([0.65] * 4, 400, 2)[0].assign(site=["x", "y"] * 200)
    data.loc[(data["site"] == "y") & (data["a"] == 2), "a"] = 1
    model = bs.CFA(ONE, ordered=True, std_lv=True, group="site", **options)
    fit = model.fit(data, seed=1, chains=2, draws=600)
    assert fit.run.convergence.largest_rhat < 1.03
    assert (fit.draws["a | t1 [y]"] < fit.draws["a | t2 [y]"]).all()
    assert "Nobody in the group 'y' has a = 2." in fit.problem.sections()[0].notes
    if "group_equal" in options:
        assert fit.fit_indices().loc["ppp", "estimate"] < 0.05


@pytest.mark.parametrize(("cross", "rejected"), [(0.0, False), (0.5, True)])
def test_an_omitted_cross_loading_is_noticed(cross, rejected):
    data = likert([[0.7, 0.7, 0.6, 0, 0, 0], [0, 0, cross, 0.7, 0.7, 0.7]], 700, 3)[0]
    # Missing at random, by another item's value: it must not pass for misfit.
    data.loc[(data["a"] == 3) & (data.index % 3 > 0), "b"] = np.nan
    model = bs.CFA("f =~ a + b + c\nf2 =~ d + e + g", ordered=True)
    indices = model.fit(data, seed=1, chains=1, draws=200, warmup=30).fit_indices()
    assert (indices.loc["ppp", "estimate"] < 0.05) == rejected
    assert (indices.loc["brmsea", "estimate"] > 0.07) == rejected


def test_scores_keep_the_index_and_plausible_values_the_variance(fit, data):
    scores, values = fit.factor_scores(), fit.plausible_values(50)
    assert scores.index.equals(fit.data.index)
    assert np.corrcoef(scores["f"], likert([0.7] * 4, 200, 1)[1][:, 0])[0, 1] > 0.75
    assert values.var().mean() == pytest.approx(1, abs=0.06)
    assert (values.mean(axis=1) - scores["f"]).std() < 1.3 * 0.55 / np.sqrt(50)
    pd.testing.assert_frame_equal(fit.factor_scores(fit.data[:3]), scores[:3], atol=1e-3)
    with pytest.raises(bs.DataError, match="none of the categories"):
        fit.factor_scores(data)


def test_save_report_and_sensitivity(fit, tmp_path):
    again = bs.load(fit.save(tmp_path / "fit.nc"))
    assert str(again.summary()) == str(fit.summary())
    assert "never < sometimes < often" in str(again.summary())
    assert again.loo().elpd == fit.loo().elpd
    assert again.loo().p == pytest.approx(12, abs=3)
    assert not fit.residual_correlations()["misfit"].any()
    page = fit.report(tmp_path / "fit.html", sensitivity=False)
    assert "Ordered items" in page.read_text(encoding="utf-8")
    priors = [bs.Normal(0, sd=2), bs.Normal(0, sd=0.1)]
    wide, narrow = bs.sensitivity(
        MODEL, fit.data, "loading", priors, workers=1, **QUICK
    ).fits.values()
    assert narrow.draws["f =~ a"].mean() < wide.draws["f =~ a"].mean() - 0.3


def test_ordered_and_continuous_fits_are_not_compared(data):
    fits = [bs.CFA(ONE, ordered=ordered).fit(data, seed=1) for ordered in (["a"], ())]
    with pytest.raises(bs.DataError):
        bs.bayes_factor(*fits)


def test_simulation_needs_no_data():
    values = {f"f =~ {item}": 1 for item in "abcd"} | {f"{item} | t1": 1 for item in "abcd"}
    model = bs.CFA(ONE + "\na + b + c + d | t1", ordered=True, std_lv=True)
    data = model.simulate(4000, values, seed=1)
    # P(response > 1) for a response of variance 2
    np.testing.assert_allclose((data == 2).mean(), 0.2398, atol=4 * 0.0068)
