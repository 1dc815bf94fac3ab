"""Posteriors against published values, maximum likelihood and independent answers."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sem_models import (
    ITEMS,
    SMALL,
    THREE_FACTORS,
    TWO_FACTORS,
    both_schools,
    grant_white,
    published,
    reference_model,
)
from support import DATA, dataset, mcse, reference

import bsem_stan as bs

CONTINUOUS = [name for name, case in reference("sem_ml").items() if case["estimator"] == "ML"]


def assert_same_posterior(first, second, names=None):
    a, b = first.parameters(), second.parameters()
    names = a.index[a["free"]] if names is None else names
    error = np.hypot(mcse(a.loc[names]), mcse(b.loc[names]))
    assert (abs(a.loc[names, "mean"] - b.loc[names, "mean"]) < 4.5 * error).all()


def assert_near_maximum_likelihood(model, data):
    fit = model.fit(data, seed=1)
    table = fit.parameters().assign(ml=model.fit_ml(data).parameters()["est"]).query("free")
    assert fit.converged
    assert (abs(table["median"] - table["ml"]) < 0.5 * table["sd"]).all()
    return fit


@pytest.mark.parametrize(
    ("variance", "ppp", "tolerance", "found"),
    [(0.01, 0.436, 0.06, ["visual =~ x9"]), (0.0001, 0.023, 0.02, [])],
)
def test_grant_white_as_in_mplus(engine, variance, ppp, tolerance, found):
    model = bs.CFA(THREE_FACTORS, cross_loadings=bs.Normal(0, var=variance))
    fit = model.fit(grant_white(), seed=1, engine=engine)
    table = fit.parameters()
    cross = table[table["prior"].str.contains("standardised")]
    assert fit.converged
    assert table[["ess_bulk", "ess_tail"]].min().min() >= 1000
    assert fit.fit_indices().loc["ppp", "estimate"] == pytest.approx(ppp, abs=tolerance)
    assert list(cross.index[cross["excludes_zero"]]) == found


def test_flat_cross_loadings_are_named_as_not_identified():
    model = bs.CFA(THREE_FACTORS, cross_loadings=bs.Normal(0, var=1e10))
    with pytest.warns(bs.ConvergenceWarning, match="not identified.*visual =~ x4"):
        fit = model.fit(grant_white(), seed=1, draws=100)
    assert fit.summary().startswith("NOT CONVERGED")


@pytest.mark.parametrize("shift", [3, 1000])
def test_a_marker_intercept_may_be_fixed_far_from_its_items_mean(shift):
    model = bs.CFA("f =~ x1 + x2 + x3; g =~ x4 + x5 + x6; x1 + x4 ~ 0*1; f + g ~ 1")
    fit = assert_near_maximum_likelihood(model, grant_white()[list(ITEMS)] + shift)
    assert fit.run.chains.statistic("n_steps").mean() < 31


@pytest.mark.parametrize("first", [11, 70])
def test_defaults_allow_for_times_that_are_ages(first):
    times = " + ".join(f"{first + k}*t{k + 1}" for k in range(4))
    model = bs.Growth(f"i =~ 1*t1 + 1*t2 + 1*t3 + 1*t4; s =~ {times}; i + s ~ x1")
    assert_near_maximum_likelihood(model, dataset("demo_growth"))


@pytest.mark.parametrize("syntax", ["y ~ age + square", "f =~ y + z + w; f ~ age + square"])
def test_defaults_allow_for_a_covariate_and_its_square(syntax):
    rng = np.random.default_rng(1)
    age = rng.uniform(40, 60, 300)
    level = rng.standard_normal(300) - ((age - 50) / 8) ** 2
    items = {name: level + rng.standard_normal(300) for name in "yzw"}
    assert_near_maximum_likelihood(bs.SEM(syntax), {"age": age, "square": age**2, **items})


def test_evidence_equals_importance_sampling():
    case = reference("evidence")["cfa_three_indicators"]
    unit = bs.Normal(0, sd=1)
    priors = {"loading": unit, "intercept": unit, "residual_sd": bs.HalfNormal(sd=1)}
    fit = bs.CFA(case["model"], std_lv=True, priors=priors).fit(dataset(case["name"]), seed=1)
    assert fit.marginal_likelihood().log_ml == pytest.approx(case["log_ml"], abs=0.05)
    for item in ("x1", "x2", "x3"):
        row = fit.parameters().loc[f"f =~ {item}"]
        assert abs(row["mean"] - case["posterior_mean"][f"abs_loading[{item}]"]) < 4 * mcse(row)


@pytest.mark.parametrize("name", CONTINUOUS)
def test_default_posteriors_lie_near_lavaans_estimates(name):
    model, data = reference_model(name)
    fit = model.fit(data, seed=1)
    table = fit.parameters().assign(
        ml=[row["est"] for row in reference("sem_ml")[name]["parameters"]]
    )
    moving = table[table["sd"] > 0]
    assert fit.converged
    assert (abs(moving["median"] - moving["ml"]) < 0.5 * moving["sd"] + 2 * mcse(moving)).all()


@pytest.mark.parametrize("options", [{}, {"cross_loadings": SMALL}])
def test_a_columns_unit_changes_no_standardised_result(options):
    data = grant_white()
    model = bs.CFA(THREE_FACTORS, **options)
    before, after = model.fit(data, seed=1), model.fit(data.assign(x1=data["x1"] * 1000), seed=1)
    for key, values in before.program.data.items():
        if key != "log_constant":
            np.testing.assert_allclose(after.program.data[key], values, rtol=1e-6, atol=1e-9)
    a, b = before.standardised(), after.standardised()
    assert (abs(a["mean"] - b["mean"]) <= 4.5 * a["sd"] * np.sqrt(2 / 1000) + 1e-12).all()
    first, second = before.marginal_likelihood(), after.marginal_likelihood()
    change = second.log_ml - first.log_ml + len(data) * np.log(1000)
    assert abs(change) < 4 * np.hypot(first.se, second.se)


def test_any_names_give_the_same_draws():
    names = {"x1": "视觉", "x2": "λ", "x3": "in", "x4": "lambda", "x5": "target", "x6": "a b"}
    syntax = "空間 =~ 视觉 + λ + in\nfor =~ lambda + target + `a b`"
    odd = bs.CFA(syntax).fit(grant_white().rename(columns=names), seed=1)
    plain = bs.CFA(TWO_FACTORS).fit(grant_white(), seed=1)
    np.testing.assert_array_equal(odd.draws.values, plain.draws.values)
    assert "空間 =~ λ" in odd.summary()


def test_a_covariance_table_gives_the_posterior_of_its_rows():
    model = bs.CFA(THREE_FACTORS, std_lv=True)
    assert_same_posterior(model.fit(published(145), seed=1), model.fit(grant_white(), seed=2))


def test_a_million_cases_need_no_longer_trajectories():
    fit = bs.CFA(THREE_FACTORS, cross_loadings=SMALL).fit(published(10**6), seed=1)
    assert fit.converged
    assert fit.run.chains.statistic("n_steps").mean() < 32


def test_sampling_the_means_equals_sampling_the_intercepts():
    syntax = "visual =~ x1 + x2 + x3\nx4 ~ visual + ageyr\nx5 ~ x4\nvisual ~ ageyr"
    direct = bs.SEM(syntax, priors={"intercept": bs.Normal(0, sd=100)})
    assert_same_posterior(
        bs.SEM(syntax).fit(both_schools(), seed=1), direct.fit(both_schools(), seed=2)
    )


def test_each_prior_lands_on_its_path_in_any_order():
    lines = [
        'x1 ~ prior("normal(3, .001)")*x4 + b*x5',
        'x2 ~ x5 + prior("normal(-2, .001)")*x4',
        "x3 ~ x4",
    ]
    priors = {"b": bs.Normal(1, sd=0.001), "x3~x4": bs.Normal(-1, sd=0.001)}
    priors["regression"] = bs.Normal(5, sd=0.001)
    expected = {"x1 ~ x4": 3, "x1 ~ x5": 1, "x2 ~ x4": -2, "x2 ~ x5": 5, "x3 ~ x4": -1}
    for order in (lines, lines[::-1]):
        table = bs.SEM("\n".join(order), priors=priors).fit(grant_white(), seed=1).parameters()
        assert table.loc[list(expected), "mean"].to_dict() == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_negative_latent_mean_stays_negative(seed):
    equal = ["loadings", "intercepts"]
    model = bs.CFA(THREE_FACTORS, std_lv=True, group="school", group_equal=equal)
    fit = model.fit(both_schools(), seed=seed)
    assert fit.parameters().loc["speed ~1 [Grant-White]", "median"] < -0.1
    assert fit.draws["speed =~ x7 [Pasteur]"].min() > 0


def test_a_first_indicator_near_zero_does_not_let_the_factor_flip():
    data = grant_white().assign(noise=np.random.default_rng(0).standard_normal(145))
    fit = bs.CFA("f =~ noise + x4 + x5 + x6", std_lv=True).fit(data, seed=1)
    assert fit.converged
    assert len(set(np.sign(fit.draws["f =~ x5"]))) == 1


def test_a_prior_that_favours_negative_loadings_turns_the_factor():
    model = bs.CFA("f =~ x4 + x5 + x6", std_lv=True, priors={"loading": bs.Normal(-1, sd=0.3)})
    assert model.fit(grant_white(), seed=1).draws["f =~ x4"].max() < 0


def test_equal_loadings_and_a_freed_first_item_run_under_either_identification():
    options = {"group": "school", "group_equal": ["loadings"], "group_partial": ["visual =~ x1"]}
    fits = [
        bs.CFA(TWO_FACTORS, std_lv=std_lv, **options).fit(both_schools(), seed=1)
        for std_lv in (False, True)
    ]
    marker, unit = (fit.standardised().loc["visual =~ x1 [Grant-White]"] for fit in fits)
    assert all(fit.converged for fit in fits)
    assert abs(marker["median"] - unit["median"]) < 0.5 * unit["sd"]


@pytest.mark.parametrize("std_lv", [False, True])
def test_twenty_cases_with_loadings_near_one(std_lv):
    rng = np.random.default_rng(4)
    values = 0.95 * rng.standard_normal((20, 1)) + 0.31 * rng.standard_normal((20, 4))
    fit = bs.CFA("f =~ a + b + c + d", std_lv=std_lv).fit(
        pd.DataFrame(values, columns=list("abcd")), seed=1
    )
    assert fit.converged
    assert fit.draws.matrix(f"{item} ~~ {item}" for item in "abcd").min() > 0
    assert f"{fit.diagnostics().divergences} divergent" in " ".join(fit.summary().split())


def test_one_residual_covariance_has_evidence_that_favours_it():
    plain, linked = (
        bs.CFA(THREE_FACTORS + extra, std_lv=True).fit(grant_white(), seed=1)
        for extra in ("", "\nx7 ~~ x8")
    )
    assert bs.bayes_factor(linked, plain).log_bf > 5


def test_the_default_wishart_scale_is_the_plain_models_residual_variances():
    model = bs.CFA(THREE_FACTORS, residual_covariances=bs.InverseWishart(100), cross_loadings=SMALL)
    fit = model.fit(grant_white(), seed=1)
    rows = reference("sem_ml")["hs_grant_white"]["parameters"]
    plain = [row["est"] for row in rows if row["lhs"] == row["rhs"] and row["lhs"] in ITEMS]
    scale = np.diag(fit.problem.wishart_scales["residual"][0]) * grant_white()[ITEMS].var()
    np.testing.assert_allclose(scale / 100, plain, rtol=0.05)
    assert fit.converged
    with pytest.raises(bs.ModelError, match="LKJ"):
        bs.bayes_factor(fit, fit)


def test_approximate_invariance_states_the_prior_of_each_difference():
    data = both_schools().assign(third=np.arange(301) % 3)
    near = {"intercepts": bs.Normal(0, sd=0.2)}
    model = bs.CFA("f =~ x4 + x5 + x6", group="third", group_equal=["loadings"], approximate=near)
    problem = model.bind(data)
    rng = np.random.default_rng(1)
    stan = {
        name: np.repeat(np.asarray(value)[None], 20_000, axis=0)
        for name, value in problem.coordinates.stan_values(problem.start).items()
    }
    stan["contrast"] = rng.standard_normal(stan["contrast"].shape)
    values = pd.DataFrame(problem.named_draws(stan, rng)[0], columns=problem.parameters.index)
    for a, b in [(0, 1), (0, 2), (1, 2)]:
        difference = values[f"x5 ~1 [{a}]"] - values[f"x5 ~1 [{b}]"]
        assert difference.std() == pytest.approx(0.2, rel=4 / np.sqrt(2 * 20_000))


@pytest.mark.parametrize("name", ["political_democracy", "hs_scalar"])
def test_under_blavaans_priors_the_posterior_is_an_independent_samplers(name):
    wide, spread = bs.Normal(0, sd=10), bs.Gamma(1, 0.5)
    priors = dict.fromkeys(["loading", "regression", "factor_mean"], wide)
    priors |= {"intercept": bs.Normal(0, sd=32), "residual_correlation": bs.Beta(1, 1)}
    priors |= {"residual_sd": spread, "factor_sd": spread}
    model, data = reference_model(name)
    table = replace(model, priors=priors).fit(data, seed=1).parameters()
    for key, theirs in json.loads((DATA / "sem" / "metropolis.json").read_text())[name].items():
        ours = table.loc[key]
        assert abs(ours["mean"] - theirs["mean"]) < 4 * np.hypot(mcse(ours), theirs["mcse"])
        assert ours["sd"] == pytest.approx(theirs["sd"], rel=0.1)
