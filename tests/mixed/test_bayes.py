from functools import cache

import numpy as np
import pandas as pd
import pytest
from mixed_support import COUNTS, GAUSSIAN, peers, simulated
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from support import DATA, dataset, mcse, reference

import bsem_stan as bs

CASES = reference("mixed_reml")
EVIDENCE = {
    name: case
    for name, case in reference("evidence").items()
    if case["kind"] in ("linear", "mixed", "known_se")
}
SLEEP = dataset("sleepstudy")


@cache
def fitted(name):
    case = CASES[name]
    return bs.Mixed(case["model"], family=case["family"]).fit(dataset(case["data"][5:-4]), seed=1)


@pytest.mark.parametrize("name", CASES)
def test_reference_cases_converge_near_the_likelihoods_peak(name):
    fit, case = fitted(name), CASES[name]
    assert fit.converged
    assert fit.run.divergences == 0
    fixed = fit.fixed_effects()
    expected = [row["est"] for row in case.get("reml", case["ml"])["fixed"]]
    assert (np.abs(fixed["median"] - expected) < 0.3 * fixed["sd"]).all()


@pytest.mark.parametrize("name", EVIDENCE)
def test_evidence_matches_quadrature(name):
    case = EVIDENCE[name]
    kinds = {"normal": bs.Normal, "half_normal": bs.HalfNormal, "half_cauchy": bs.HalfCauchy}
    keys = {"sd_group": "group_sd", "tau": "group_sd", "mu": "Intercept"}
    priors = {
        keys.get(key, key): kinds[prior["dist"]](**{k: v for k, v in prior.items() if k != "dist"})
        for key, prior in case["priors"].items()
    }
    model = bs.Mixed("y ~ 1 + (1 | school)", known_se="se", priors=priors)
    if case["kind"] != "known_se":
        model = bs.Mixed(case["model"], priors=priors)
    fit = model.fit(dataset(case["data"][5:-4]), seed=1)
    assert fit.marginal_likelihood().log_ml == pytest.approx(case["log_ml"], abs=0.02)
    row = fit.parameters().iloc[-1]
    means = case["posterior_mean"]
    assert row["mean"] == pytest.approx(means.get("sigma", means.get("tau")), abs=4 * mcse(row))


def test_cbpp_agrees_with_rstanarm_under_the_same_priors():
    normal, theirs = bs.Normal(0, sd=2.5), peers()["cbpp"]
    priors = {"Intercept": normal, "coefficient": normal, "group_sd": bs.Exponential(1)}
    model = bs.Mixed(CASES["cbpp"]["model"], family="binomial", priors=priors)
    ours = model.fit(dataset("cbpp"), seed=1).parameters()
    error = np.hypot(mcse(ours), theirs["mcse"])
    assert (np.abs(ours["mean"] - theirs["mean"]) < 4 * error).all()
    assert (np.abs(ours["sd"] - theirs["sd"]) < 5 * error).all()


def test_the_turtles_bayes_factor():
    rows, normal = pd.read_csv(DATA / "mixed" / "turtles.csv"), bs.Normal(0, var=10)
    options = {"family": "bernoulli", "link": "probit"}
    priors = {"Intercept": normal, "x": normal}
    plain = bs.Mixed("y ~ x", priors=priors, **options).fit(rows, seed=1)
    priors["group_sd"] = bs.HalfCauchy(1)
    mixed = bs.Mixed("y ~ x + (1 | clutch)", priors=priors, **options).fit(rows, seed=1, draws=3000)
    # The published prior is 1 / (1 + variance)^2; its ratio to the half-Cauchy is bounded.
    sd = mixed.draws["sd(Intercept | clutch)"]
    ratio = np.mean(np.pi * sd / (1 + sd**2))
    assert bs.bayes_factor(plain, mixed).bf / ratio == pytest.approx(1.273, rel=0.02)


@pytest.mark.parametrize(
    "name", ["regression", "slopes", "far slope", "bounded", "sampled", *COUNTS]
)
def test_without_the_likelihood_the_evidence_is_one(name):
    program = (GAUSSIAN | COUNTS)[name].bind(simulated(100)).program
    evidence = bs.marginal_likelihood(program.powered(0), seed=1)
    assert abs(evidence.log_ml) < 4 * evidence.se + 0.005


def test_rescaling_the_outcome_moves_the_evidence_by_its_jacobian():
    fit = fitted("sleepstudy")
    other = fit.model.fit(SLEEP.assign(Reaction=1e-5 * SLEEP.Reaction + 3), seed=1)
    first, second = fit.marginal_likelihood(), other.marginal_likelihood()
    gap = second.log_ml - first.log_ml + 180 * np.log(1e-5)
    assert abs(gap) < 4 * np.hypot(first.se, second.se)


def test_shared_parameters_have_the_same_default_prior():
    rows = simulated()
    formulas = ["y ~ 1", "y ~ x + (1 | room)", "y ~ x * f + (x | room) + (1 | item)"]
    priors = [bs.Mixed(formula).bind(rows).parameters["prior"] for formula in formulas]
    for smaller in priors[:2]:
        assert smaller.to_dict() == priors[2][smaller.index].to_dict()


def test_default_priors_do_not_mind_a_predictor_far_from_zero():
    rows = simulated().assign(year=lambda rows: rows.x + 2000)
    model = bs.Mixed("y ~ year * f + (year | room)")
    fit, reml = model.fit(rows, seed=1), model.fit_ml(rows)
    ours = fit.parameters()
    expected = pd.concat([reml.parameters()["est"], reml.variance_parameters])
    assert (np.abs(ours["median"] - expected) < 0.6 * ours["sd"]).all()
    locations, spreads = fit.problem.priors_in_force()
    again = bs.Mixed(model.formula, priors={**locations, **spreads})
    assert_array_equal(again.fit(rows, seed=1).draws.values, fit.draws.values)


def test_default_priors_do_not_shrink_collinear_columns():
    rng = np.random.default_rng(1)
    age = rng.uniform(40, 60, 200)
    rows = {"age": age, "age2": age**2, "y": (age - 50) ** 2 / 30 + rng.standard_normal(200)}
    model = bs.Mixed("y ~ age + age2")
    ours, exact = model.fit(rows, seed=1).fixed_effects(), model.fit_ml(rows).parameters()
    assert (np.abs(ours["median"] - exact["est"]) < 0.25 * exact["se"]).all()


def test_many_effects_start_from_a_metric_that_fits_their_posterior():
    rng, pair = np.random.default_rng(1), np.arange(1200) // 2
    rows = {"pair": pair, "y": 1 * (rng.logistic(size=1200) < 2 * rng.normal(size=600)[pair])}
    fit = bs.Mixed("y ~ 1 + (1 | pair)", family="bernoulli").fit(rows, seed=1)
    assert fit.converged
    points = fit.density.unconstrain(fit.run.chains.values[:, ::4]).reshape(-1, fit.density.size)
    start, widths = fit.density.point(fit.program.inits[0]), np.sqrt(fit.program.inv_metric)
    assert (np.abs(points.mean(axis=0) - start) < 3 * points.std(axis=0)).all()
    assert np.abs(np.log2(points.std(axis=0) / widths)).max() < 1


@pytest.mark.filterwarnings("error")
def test_rows_without_trials_change_nothing():
    rows = simulated()
    model = bs.Mixed("cbind(wins, trials - wins) ~ 1 + (1 | room)", family="binomial")
    tables = rows, pd.concat([rows, rows[:20].assign(wins=0, trials=0)], ignore_index=True)
    plain, padded = (model.bind(table).program.data for table in tables)
    assert padded["log_constant"] == pytest.approx(plain["log_constant"])
    assert padded["sd_guess"] == pytest.approx(plain["sd_guess"], rel=0.3)


def test_the_most_specific_prior_wins():
    priors = {
        "coefficient": bs.Normal(0, sd=1),
        "f": bs.Normal(0, sd=2),
        "f[T.c]": bs.Normal(0, sd=3),
        "I(x**2)": bs.Normal(0, sd=4),
        "group_sd": bs.Exponential(1),
        "group_sd[room]": bs.Exponential(2),
        "sd(x|room)": bs.Exponential(3),
        "group_correlation": bs.LKJ(5),
    }
    model = bs.Mixed("y ~ x + f + I(x^2) + (x | room) + (1 | rater)", priors=priors)
    shown = model.bind(simulated()).parameters["prior"].tolist()
    expected = [f"Normal(0, sd={sd})" for sd in (1, 2, 3, 4)]
    assert shown[1:-1] == [
        *expected,
        "Exponential(2)",
        "Exponential(3)",
        "LKJ(5)",
        "Exponential(1)",
    ]


def test_any_column_name_gives_the_same_draws():
    rows = SLEEP.rename(columns={"Reaction": "yield", "Days": "日数", "Subject": "target */ a"})
    fit = bs.Mixed("yield ~ 日数 + (日数 | `target */ a`)").fit(rows, seed=1)
    assert_array_equal(fit.draws.values, fitted("sleepstudy").draws.values)


def test_reml_and_bayes_use_the_same_rows():
    rows = SLEEP.astype(float).assign(unused=np.nan)
    for position, column in enumerate(["Reaction", "Days", "Subject"]):
        rows.loc[20 * position, column] = np.nan
    model = bs.Mixed("Reaction ~ Days + (1 | Subject)")
    fit, complete = model.fit(rows, seed=1), model.fit_ml(SLEEP.drop([0, 20, 40]))
    assert fit.n == model.fit_ml(rows).n == 177
    table = fit.side_by_side()
    assert_allclose(
        table["REML + KR"].loc[["Intercept", "Days"], "df"], complete.parameters()["df"]
    )
    assert_allclose(table["Bayes", "median"], fit.parameters()["median"])
    spread = table.loc["sd(Intercept | Subject)"]
    assert spread["ML", "est"] < spread["REML + KR", "est"]
    assert fit.group_effects().index[0] == ("Subject", "308", "Intercept")


def test_a_variance_near_zero_gets_a_note():
    assert "may be zero" in fitted("dyestuff2").summary()
    assert "may be zero" not in fitted("sleepstudy").summary()


def test_shares_of_variance_and_contrasts():
    fit = fitted("sleepstudy_intercept")
    group, residual = fit.draws["sd(Intercept | Subject)"] ** 2, fit.draws["sigma"] ** 2
    fixed = fit.draws["Days"] ** 2 * SLEEP.Days.var()
    assert_allclose(fit.icc()["mean"], np.mean(group / (group + residual)))
    shares = np.array([fixed, fixed + group]) / (fixed + group + residual)
    assert_allclose(fit.r2()["mean"], shares.mean(axis=1))
    day_nine = fit.contrast({"day 9": {"Intercept": 1, "Days": 9}})
    assert_allclose(day_nine["sd"], np.std(fit.draws["Intercept"] + 9 * fit.draws["Days"], ddof=1))
    herd = fitted("cbpp").draws["sd(Intercept | herd)"] ** 2
    assert_allclose(fitted("cbpp").icc()["mean"], np.mean(herd / (herd + np.pi**2 / 3)))


def test_predictions_for_known_and_new_groups():
    fit = fitted("sleepstudy")
    before = fit.draws.values.copy()
    rows = pd.DataFrame({"Days": [4, 4], "Subject": [309, 999]}, index=["known", "new"])
    draws, effects = fit.draws, fit.group_effect_draws()[:, 1]
    line = draws["Intercept"] + 4 * draws["Days"]
    level, slope = draws["sd(Intercept | Subject)"], 4 * draws["sd(Days | Subject)"]
    between = level**2 + slope**2 + 2 * level * slope * draws["cor(Intercept, Days | Subject)"]
    mean, outcome = fit.predict(rows), fit.predict(rows, kind="observation")
    assert mean["new_group"].tolist() == [False, True]
    assert_allclose(mean.loc["known", "mean"], np.mean(line + effects @ [1, 4]))
    assert_allclose(fit.predict(rows[["Days"]], groups="typical")["mean"], line.mean())
    variance = line.var() + between.mean() + np.array([0, np.mean(draws["sigma"] ** 2)])
    assert_allclose([mean["sd"]["new"], outcome["sd"]["new"]], np.sqrt(variance), rtol=0.06)
    assert_array_equal(fit.draws.values, before)
    with pytest.raises(bs.DataError, match="another type"):
        fit.predict(rows.astype({"Subject": str}))


def test_rows_of_one_new_group_share_its_effects():
    fit = fitted("sleepstudy_intercept")
    draws = fit.predict_draws({"Days": [0, 3, 0], "Subject": [1, 1, 2]})
    assert_allclose(draws[1] - draws[0], 3 * fit.draws["Days"])
    expected = np.sqrt(2 * np.mean(fit.draws["sd(Intercept | Subject)"] ** 2))
    assert np.std(draws[2] - draws[0]) == pytest.approx(expected, rel=0.06)


def test_leaving_out_a_group_matches_refitting_without_it():
    priors = {"Intercept": bs.Normal(1500, sd=200), "sigma": bs.HalfNormal(sd=80)}
    model = bs.Mixed("Yield ~ 1 + (1 | Batch)", priors=priors | {"group_sd": bs.HalfNormal(sd=80)})
    rows = dataset("dyestuff")
    fit, out = model.fit(rows, seed=1), rows.Batch == "A"
    by_group = fit.loo(leave_out="group")
    assert (by_group.unit, fit.loo().unit) == ("level of Batch", "row")
    draws = model.fit(rows[~out], seed=2).draws.thinned(1000).matrix()
    logs = [
        stats.multivariate_normal(np.full(5, mean), tau**2 + sigma**2 * np.eye(5)).logpdf(
            rows.Yield[out]
        )
        for mean, tau, sigma in draws
    ]
    assert by_group.elpd_i[0] == pytest.approx(special.logsumexp(logs) - np.log(1000), abs=0.08)


def test_an_influential_row_of_counts_matches_refitting_without_it():
    rows = simulated(60).assign(visit=np.arange(60) // 3)
    rows["count"] = np.random.default_rng(1).poisson(8 * (1 + rows.visit % 5))
    rows.loc[0, "count"] = 45
    priors = {"Intercept": bs.Normal(3, sd=2), "group_sd": bs.HalfNormal(sd=1)}
    model = bs.Mixed("count ~ 1 + (1 | visit)", family="poisson", priors=priors)
    found = model.fit(rows, seed=1).loo()
    assert found.reliable

    # The row lies far beyond any draw of its level's effect, so that goes on a grid.
    mean, sd = model.fit(rows[1:], seed=2).draws.matrix().T[..., None]
    eta = np.linspace(0, 5, 200)
    rest = stats.norm.logpdf(eta, mean, sd)
    rest += stats.poisson.logpmf(rows["count"].to_numpy()[1:3, None], np.exp(eta)).sum(axis=0)
    densities = special.softmax(rest, axis=1) @ stats.poisson.pmf(45, np.exp(eta))
    error = np.sqrt(2 / 1000) * densities.std() / densities.mean()
    assert found.elpd_i[0] == pytest.approx(np.log(densities.mean()), abs=4 * error)


def test_a_comparison_says_when_dic_is_conditional():
    plain = bs.Mixed("cbind(incidence, size - incidence) ~ 1", family="binomial")
    table = bs.compare({"herds": fitted("cbpp"), "plain": plain.fit(dataset("cbpp"), seed=1)})
    assert any("sampled effects of 'herds'," in note for note in table.attrs["notes"])


@pytest.mark.parametrize("name", ["pastes", "cbpp"])
def test_a_loaded_fit_gives_the_same_results(name, tmp_path):
    fit = fitted(name)
    loaded = bs.load(fit.save(tmp_path / "fit.nc"))
    assert loaded.summary() == fit.summary()
    pd.testing.assert_frame_equal(loaded.group_effects(), fit.group_effects())
    assert loaded.marginal_likelihood().log_ml == pytest.approx(fit.marginal_likelihood().log_ml)


@pytest.mark.parametrize("name", ["sleepstudy", "cake", "cbpp"])
def test_plots_show_the_fit(name):
    from bsem_stan.workflow.canvas import offscreen

    fit = fitted(name)
    with offscreen():
        effects, *_, lines = (plot() for plot in fit.figures().values())
    expected = fit.group_effects().xs("Intercept", level="term")["median"]
    assert_allclose(effects.lines[1].get_xdata(), np.sort(expected))
    assert len(lines.lines[0].get_ydata()) == fit.n
    assert np.isfinite(lines.lines[-1].get_ydata()).all()


@pytest.mark.parametrize(
    ("model", "values", "mean"),
    [
        (bs.Mixed("log(y) ~ 1"), {"sigma": 0.5}, np.exp(1.125)),
        (bs.Mixed("cbind(y, 5 - y) ~ 1", family="binomial"), {}, 5 * special.expit(1)),
        (bs.Mixed("y ~ 1", family="bernoulli", link="probit"), {}, special.ndtr(1)),
        (bs.Mixed("y ~ 1", family="negative_binomial"), {"shape": 2}, np.e),
        (bs.Mixed("y ~ (1 | g)", family="poisson"), {"sd(Intercept | g)": 0.5}, np.exp(1.125)),
    ],
)
def test_simulated_outcomes_have_the_models_mean(model, values, mean):
    y = model.simulate({"g": np.arange(3000)}, {"Intercept": 1, **values}, seed=1)["y"]
    assert y.mean() == pytest.approx(mean, abs=4 * y.sem())
