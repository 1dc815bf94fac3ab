"""Two-level fits, as users call them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sem_cases import key, lavaan_cases
from support import dataset

import bsem_stan as bs
from bsem_stan.sem.clustered.reference import reference_model

DEMO = dataset("sem/demo_twolevel")
CASE = lavaan_cases()["two_level"]
TWO = "f =~ y1 + y2 + y3\ng =~ y4 + y5 + y6"
BOTH = f"level: 1\n{TWO}\nlevel: 2\n{TWO}"
SMALL = bs.Normal(0, var=0.01)


@pytest.fixture(scope="module")
def fit():
    return bs.SEM(CASE["model"], cluster="cluster").fit(DEMO, seed=1)


def questionnaire(within=0.0, between=0.0, clusters=150):
    """Two factors at each level, where f may also load on y4."""
    rng = np.random.default_rng(0)
    school = np.repeat(range(clusters), 10)

    def part(count, cross, error):
        loadings = np.kron(np.eye(2), np.full(3, 0.7))
        loadings[0, 3] = cross
        return rng.normal(size=(count, 2)) @ loadings + rng.normal(0, error, (count, 6))

    y = part(len(school), within, 0.7) + part(clusters, between, 0.4)[school]
    return pd.DataFrame(y, columns=[f"y{i}" for i in range(1, 7)]).assign(school=school)


def test_ml_is_lavaans_and_the_posterior_agrees(fit):
    table, ml = fit.problem.table, fit.model.fit_ml(DEMO)
    theirs = {key(row, table): row for row in CASE["parameters"]}
    estimates, posterior = ml.parameters(), fit.parameters()
    assert fit.converged
    assert ml.fit_indices()["chisq"] == pytest.approx(CASE["fit"]["chisq"], abs=1e-3)
    for name, row in posterior[posterior["free"]].iterrows():
        expected = theirs[key(row, table)]
        assert estimates.loc[name, "est"] == pytest.approx(expected["est"], abs=1e-3)
        assert abs(row["median"] - expected["est"]) < 0.4 * expected["se"]
        assert row["sd"] == pytest.approx(expected["se"], rel=0.15)


def test_intraclass_correlations_are_near_lavaans(fit):
    icc = fit.icc()
    assert (abs(icc["median"] - [0.331, 0.263, 0.232]) < icc["sd"] / 2).all()
    assert "200 clusters" in str(fit.summary())


def test_each_levels_parameters_are_counted_in_its_indices(fit):
    indices = fit.fit_indices()["estimate"]
    np.testing.assert_allclose(indices[["pd", "pd_within", "pd_between"]], [20, 9, 11], atol=1.5)
    np.testing.assert_allclose(indices[["df", "df_within", "df_between"]], [10, 6, 4], atol=1.5)
    assert (indices[["ppp", "ppp_within", "ppp_between"]] > 0.1).all()


@pytest.mark.parametrize("level", [0, 1])
def test_a_level_is_judged_as_if_the_other_were_saturated(level):
    free = "y1 ~~ y2 + y3 + y4\ny2 ~~ y3 + y4\ny3 ~~ y4\ny1 + y2 + y3 + y4 ~ {}"
    blocks = ["f =~ y1 + y2 + y3 + y4\nf ~ x1", "f =~ y1 + y2 + y3 + y4\nf ~ w1"]
    blocks[1 - level] = free.format(["w1", "x1"][level])
    model = bs.SEM("level: 1\n{}\nlevel: 2\n{}".format(*blocks), cluster="cluster")
    data = DEMO.assign(x1=DEMO.x1 + 5)
    problem, ml = model.bind(data), model.fit_ml(data)
    values = ml.parameters()["est"].to_numpy()
    start = [layout.matrices(values).implied for layout in problem.layouts]
    other = start[1 - level]
    shift = 0.0 if level == 0 else 0.1 * data.x1.mean()  # the items' means stay
    start[1 - level] = type(other)(
        other.intercept - shift, other.slope + 0.1, 1.3 * other.covariance
    )
    forms = [("held", "free"), ("free", "held")][level]
    found = reference_model(problem.sample.groups[0], start, forms).log_likelihood
    assert found == pytest.approx(ml.fit_indices()["logl"], abs=1e-3)
    start[level] = replace(start[level], intercept=start[level].intercept + 0.2)
    moved = reference_model(problem.sample.groups[0], start, forms).log_likelihood
    assert (moved < found - 1) == (level == 1)  # the means belong to the between model


@pytest.mark.filterwarnings("ignore::bsem_stan.ConvergenceWarning")
@pytest.mark.parametrize(("wrong", "right"), [("within", "between"), ("between", "within")])
def test_misfit_is_found_at_its_level(wrong, right):
    model = bs.CFA(BOTH, cluster="school", std_lv=True)
    fit = model.fit(questionnaire(**{wrong: 0.6}), seed=1, chains=1, draws=200)
    indices = fit.fit_indices()["estimate"]
    assert indices[f"ppp_{wrong}"] < 0.01 < indices[f"ppp_{right}"]
    assert indices[f"bcfi_{wrong}"] < 0.95 < indices[f"bcfi_{right}"]
    misfit = fit.residual_correlations()["misfit"]
    assert misfit.filter(like=wrong).sum() > 2 >= misfit.filter(like=right).sum()


@pytest.fixture(scope="module")
def relaxed():
    model = bs.CFA(BOTH, cluster="school", cross_loadings={"between": SMALL})
    return model.fit(questionnaire(between=0.6), seed=1)


def test_a_small_variance_prior_at_one_level_finds_its_cross_loading(relaxed):
    fit = relaxed
    rows = fit.parameters()[fit.naming["variable"] == "cross_loading"]
    assert (len(rows), set(rows["level"])) == (6, {2})
    assert rows.loc[rows["excludes_zero"], "median"].abs().idxmax() == "f =~ y4 [between]"
    assert list(fit.factor_scores()) == ["f [within]", "g [within]", "f [between]", "g [between]"]


def test_a_cross_loadings_prior_is_in_its_levels_own_sds():
    data = questionnaire()
    problem = bs.CFA(BOTH, cluster="school", cross_loadings=SMALL).bind(data)
    means = data.groupby("school")["y4"].transform("mean")
    units = {c.row.name: problem.coordinates.unit[j] for j, c in enumerate(problem.choices)}
    assert units["f =~ y4 [within]"] == pytest.approx((data.y4 - means).std(), rel=0.01)
    assert units["f =~ y4 [between]"] == pytest.approx(means.std(), rel=0.01)


def test_the_priors_in_force_can_be_set_again_by_level():
    minor = {"cross_loadings": {"within": SMALL}, "residual_covariances": {"between": bs.LKJ(9)}}
    model = again = bs.CFA(BOTH, cluster="school", **minor)
    locations, spreads = model.bind(questionnaire()).priors_in_force()
    for name, prior in {**locations, **spreads}.items():
        again = again.with_prior(name, prior)
    assert again.bind(questionnaire()).priors_in_force() == (locations, spreads)
    wide = bs.Normal(0, var=0.04)
    assert model.with_prior("cross_loadings", wide).cross_loadings == {"within": wide}
    changed = bs.CFA(BOTH, cluster="school", cross_loadings=SMALL)
    changed = changed.with_prior("cross_loadings[between]", wide)
    assert changed.cross_loadings == {"within": SMALL, "between": wide}


def test_the_evidence_of_a_random_intercept_is_that_of_quadrature():
    data = DEMO[DEMO.cluster <= 24].assign(y=lambda d: 40 + 5 * d.y1)
    priors = {"intercept": bs.Normal(35, sd=10), "residual_sd": bs.HalfNormal(sd=8)}
    model = bs.SEM("level: 1\ny ~~ y\nlevel: 2\ny ~~ y", cluster="cluster", priors=priors)
    found = model.fit(data, seed=1).marginal_likelihood()
    axes = np.linspace(25, 55, 80), np.linspace(5, 10, 60), np.linspace(0.05, 14, 80)
    mean, within, between = np.meshgrid(*axes, sparse=True)
    density = stats.norm.logpdf(mean, 35, 10)
    density = density + sum(stats.halfnorm.logpdf(sd, scale=8) for sd in (within, between))
    for _, y in data.groupby("cluster")["y"]:
        density += stats.norm.logpdf(y.mean(), mean, np.sqrt(between**2 + within**2 / len(y)))
        density -= (len(y) - 1) * (np.log(2 * np.pi * within**2) + y.var() / within**2) / 2
        density -= np.log(len(y)) / 2
    exact = special.logsumexp(density) + sum(np.log(axis[1] - axis[0]) for axis in axes)
    assert found.reliable
    assert abs(found.log_ml - exact) < 4 * found.se + 1e-3


def test_the_prior_integrates_to_one():
    model = bs.SEM(CASE["model"], cluster="cluster", std_lv=True)
    found = bs.marginal_likelihood(model.bind(DEMO).program.powered(0), seed=1)
    assert abs(found.log_ml) < 4 * found.se


def test_cross_validation_leaves_out_clusters(fit):
    loo = fit.loo()
    assert len(loo.elpd_i) == 200
    assert fit.loo(leave_out="cluster").elpd == loo.elpd
    assert loo.looic == pytest.approx(CASE["fit"]["aic"], abs=6)
    with pytest.raises(bs.ModelError, match="can leave out a cluster"):
        fit.loo(leave_out="row")


def test_a_saved_fit_keeps_its_levels_and_reports(relaxed, tmp_path):
    relaxed.save(tmp_path / "fit.nc")
    loaded = bs.load(tmp_path / "fit.nc")
    assert loaded.model == relaxed.model
    pd.testing.assert_frame_equal(loaded.icc(), relaxed.icc())
    loaded.report(tmp_path / "report.html", sensitivity=False)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Intraclass correlations" in page
    assert "BRMSEA_BETWEEN" in page


def test_one_levels_prior_can_be_varied(relaxed):
    priors = {"own": SMALL, "narrow": bs.Normal(0, var=0.0001)}
    varied = bs.sensitivity(
        relaxed.model, relaxed.data, "cross_loadings[between]", priors, evidence=False, workers=1
    )
    own, narrow = (varied.fits[label].parameters()["median"] for label in priors)
    assert narrow["f =~ y4 [between]"] < own["f =~ y4 [between]"] / 5
    assert narrow["g =~ y4 [within]"] == pytest.approx(own["g =~ y4 [within]"], abs=0.01)


def test_a_study_can_be_planned_without_data():
    model = bs.SEM("level: 1\ny ~~ y\nlevel: 2\ny ~ z\nz ~~ z", cluster="school")
    values = {"y ~~ y [within]": 4, "y ~~ y [between]": 1, "y ~ z [between]": 0.5}
    values |= {"z ~~ z [between]": 1, "y ~1 [between]": 3, "z ~1 [between]": 0}
    data = model.simulate(pd.DataFrame({"school": np.repeat(range(500), 4)}), values, seed=1)
    found = model.fit_ml(data).parameters().loc[list(values)]
    assert (abs(found["est"] - pd.Series(values)) < 4 * found["se"]).all()
    with pytest.raises(bs.DataError, match="needs a table with the column 'school'"):
        model.simulate(100, values)


@pytest.mark.parametrize("call", ["fit", "fit_ml"])
@pytest.mark.parametrize(
    ("syntax", "options", "message"),
    [
        (BOTH, {}, "name the column of the clusters"),
        (TWO, {"cluster": "school"}, "needs a model in two blocks"),
        (BOTH, {"cluster": "school", "ordered": ["y1"]}, "ordered= cannot be combined"),
        (BOTH, {"cluster": "school", "group": "school"}, "both group= and cluster="),
        (BOTH, {"cluster": "schol"}, "schol"),
        (BOTH, {"cluster": "y1"}, "cannot both divide the rows"),
        (BOTH, {"cluster": "school", "cross_loadings": {2: SMALL}}, "'within'.*'between'"),
        (TWO, {"cross_loadings": {"within": SMALL}}, "a dict only with cluster="),
        (BOTH, {"cluster": "school", "residual_covariances": {"within": SMALL}}, "bs.LKJ"),
    ],
)
def test_bad_settings_are_named(call, syntax, options, message):
    with pytest.raises((bs.ModelError, bs.DataError), match=message):
        getattr(bs.CFA(syntax, **options), call)(questionnaire())


def test_means_that_groups_or_growth_free_are_between_clusters():
    data = questionnaire().assign(sector=lambda d: d.school % 2)
    line = "i =~ 1*y1 + 1*y2 + 1*y3\ns =~ 0*y1 + 1*y2 + 2*y3"
    growth = bs.Growth(f"level: 1\n{line}\nlevel: 2\n{line}", cluster="school")
    scalar = bs.CFA(BOTH, cluster="school", group="sector", group_equal=["loadings", "intercepts"])
    for model in (growth, scalar):
        rows = model.bind(data).table.rows
        assert [row.level for row in rows if row.family == "means" and row.value is None] == [2, 2]


def test_an_items_mean_cannot_be_free_at_both_levels():
    model = bs.CFA(f"level: 1\n{TWO}\ny2 ~ NA*1\nlevel: 2\n{TWO}", cluster="school")
    with pytest.raises(bs.ModelError, match=r"not identified.*y2 ~1 \[within\]"):
        model.fit(questionnaire())


def test_too_many_clusters_with_gaps_are_refused():
    rng, items = np.random.default_rng(0), [f"y{i}" for i in range(50)]
    data = pd.DataFrame(rng.normal(size=(4500, 50)), columns=items)
    data.loc[::3, "y0"] = np.nan
    block = "f =~ " + " + ".join(items)
    model = bs.CFA(f"level: 1\n{block}\nlevel: 2\n{block}", cluster="school")
    data["school"] = np.arange(4500) // 3
    with pytest.raises(bs.DataError, match=r"1,500 clusters.*limit is 3,000,000.*listwise"):
        model.fit(data)
    listwise = replace(model, missing="listwise").bind(data)
    listwise.check()
    assert listwise.n == 3000


def test_moments_are_refused():
    items = questionnaire().drop(columns="school")
    with pytest.raises(bs.DataError, match="not Moments"):
        bs.CFA(BOTH, cluster="school").fit(bs.Moments(items.cov(), n=len(items)))


@pytest.mark.filterwarnings("ignore:The fit did not converge")  # the run is short
def test_fit_is_checked_when_no_two_cases_of_a_cluster_share_their_gaps():
    data = questionnaire(clusters=40)
    data.loc[::25, "y1"] = data.loc[3::40, "y2"] = np.nan
    block = "f =~ y1 + y2 + y3"
    model = bs.CFA(f"level: 1\n{block}\nlevel: 2\n{block}", cluster="school")
    fit = model.fit(data, seed=1, chains=1, draws=100)
    assert fit.fit_indices().loc["ppp", "estimate"] > 0.05
    assert not fit.residual_correlations()["misfit"].any()
