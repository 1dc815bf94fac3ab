"""Bayes factors, tables of models, averages and the scale of a prior."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from support import dataset, reference
from toy import Toy

import bsem_stan as bs
from bsem_stan.evidence.averaging import stacking_weights
from bsem_stan.evidence.bayes_factors import BayesFactor
from bsem_stan.evidence.same_data import require_same_data

CASES = reference("evidence")
LOG_BF = CASES["dyestuff_mean_group"]["log_ml"] - CASES["dyestuff_mean"]["log_ml"]
TABLE = pd.DataFrame({"y": [0.5, np.nan, 2.0, 4.0], "z": [0, 0, 0, 1]}, [10, 11, 12, 13])


def batch_log_bf(scale):
    """Return the log Bayes factor for a batch effect under HalfNormal(scale), on a grid."""
    y = dataset("dyestuff").groupby("Batch")["Yield"]
    means, within = y.mean().to_numpy(), 4 * y.var().sum()
    sigma = np.linspace(15, 200, 400)[:, None]
    probabilities = (np.arange(2000) + 0.5) / 2000

    def log_integral(tau):
        between = sigma**2 / 5 + tau**2
        grand = stats.norm.logpdf(means.mean(), 0, np.sqrt(between / 6 + 2000**2))
        spread = -2.5 * np.log(between) - 3 * means.var() / between
        logs = grand + spread - 24 * np.log(sigma) - within / (2 * sigma**2) - sigma**2 / 2e4
        return special.logsumexp(logs) - np.log(len(tau))

    return log_integral(stats.halfnorm.ppf(probabilities, 0, scale)) - log_integral(np.zeros(1))


def test_a_bayes_factor_and_its_inverse(batches):
    found = bs.bayes_factor(batches["batch"], batches["pooled"])
    assert abs(found.log_bf - LOG_BF) < 3.5 * found.se
    assert bs.bayes_factor(batches["pooled"], batches["batch"]).bf == pytest.approx(1 / found.bf)
    assert repr(found).endswith("substantial evidence for the first model")


@pytest.mark.parametrize(
    ("log_bf", "text"),
    [
        (math.log(2.9), "2.9 .*anecdotal evidence for the first"),
        (-math.log(3.1), "substantial evidence for the second"),
        (math.log(29), ": strong evidence"),
        (math.log(31), "very strong"),
        (1000 * math.log(10) + 1, r"2.72e\+1000"),
        (0.01, "no evidence either way"),
    ],
)
def test_jeffreys_wording(log_bf, text):
    assert pd.Series([repr(BayesFactor(log_bf=log_bf, se=0.01))]).str.contains(text).all()


def test_the_table_of_models(batches):
    table = bs.compare(batches, prior={"batch": 1, "pooled": 3})
    assert list(table["prior"]) == [0.75, 0.25]
    exact = special.expit(LOG_BF - math.log(3))
    assert table.loc["batch", "probability"] == pytest.approx(exact, abs=table["se"].sum())
    pooled, batch = (fit.loo() for fit in batches.values())
    differences = pooled.elpd_i - batch.elpd_i
    expected = [pooled.elpd, differences.sum(), differences.std(ddof=1) * math.sqrt(30)]
    assert list(table.loc["pooled", ["elpd_loo", "elpd_diff", "se_diff"]]) == pytest.approx(
        expected
    )
    assert list(table["dic"]) == [fit.dic().dic for fit in batches.values()]


def test_shuffled_rows_are_matched_by_their_labels(batches):
    shuffled = dataset("dyestuff").sample(frac=1, random_state=1)
    again = batches["pooled"].model.fit(shuffled, seed=2)
    table = bs.compare({"a": batches["pooled"], "b": again})
    assert table["log_bf"].min() > -3.5 * np.hypot(*table["se"])
    assert table["se_diff"].max() < 0.1 * table["se_loo"].min()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (TABLE.iloc[1:], "a uses 4 rows and b 3; only a has the rows '10'"),
        (TABLE[["y"]], "only a models 'z'"),
        (TABLE.rename(columns={"y": "log(y)"}), r"only a models 'y' and only b models 'log\(y\)'"),
        (TABLE.assign(y=TABLE["y"] * 10), "the values of 'y' differ"),
        (TABLE.fillna(1.0), "the values of 'y' differ"),
        (TABLE.astype(float), "treats 'z' as continuous and the other as discrete"),
    ],
)
def test_a_difference_in_the_data_is_named(other, message):
    with pytest.raises(bs.DataError, match=message):
        require_same_data({"a": TABLE, "b": other})


def test_equal_counts_from_different_rows_are_refused():
    with pytest.raises(bs.DataError, match="only a has the rows '11' and only b has the rows '10'"):
        require_same_data({"a": TABLE[["z"]].drop(10), "b": TABLE[["z"]].drop(11)})


@given(st.permutations(range(4)), st.booleans())
@settings(max_examples=30)
def test_order_and_storage_do_not_make_data_different(order, relabel):
    other = TABLE.iloc[order, ::-1].astype({"z": "category"})
    other = other.reset_index(drop=True) if relabel else other
    require_same_data({"a": TABLE, "b": other})
    with pytest.raises(bs.DataError):
        require_same_data({"a": TABLE, "b": other.assign(y=other["y"] + 1e-6)})


def test_every_comparison_refuses_other_data(batches):
    logged = bs.Mixed("log(Yield) ~ 1").fit(dataset("dyestuff"), seed=1)
    fits = {"raw": batches["pooled"], "logged": logged}
    estimates = [fit.marginal_likelihood() for fit in fits.values()]
    for call in (
        lambda: bs.compare(fits),
        lambda: bs.average(fits),
        lambda: bs.bayes_factor(*fits.values()),
        lambda: bs.bayes_factor(*estimates),
    ):
        with pytest.raises(bs.DataError, match=r"log\(Yield\)"):
            call()


def test_a_prior_fitted_to_the_data_gives_no_bayes_factor(toy_fit):
    fitted = replace(toy_fit)
    fitted.problem.evidence_refusal = lambda: "Use LKJ."
    fits = {"plain": toy_fit, "fitted": fitted}
    assert not fitted.marginal_likelihood().reliable
    for call in (
        lambda: bs.bayes_factor(toy_fit, fitted),
        lambda: bs.bayes_factor(toy_fit, fitted.marginal_likelihood()),
        lambda: bs.average(fits),
        lambda: bs.savage_dickey(fitted, "mu", 1500),
    ):
        with pytest.raises(bs.ModelError, match="Use LKJ"):
            call()
    with pytest.warns(UserWarning, match="no Bayes factor for 'fitted'"):
        table = bs.compare(fits)
    assert table["probability"].isna().all()
    assert table["elpd_loo"].notna().all()


def test_unequal_priors_on_a_shared_parameter_are_noted(toy_fit, yields):
    assert "'mu', 'sigma' differ" in repr(bs.bayes_factor(toy_fit, Toy().fit(yields, seed=1)))


@pytest.mark.parametrize("prior", [[1], [1, -1], [0, 0], [1, np.nan], {"pooled": 1}, "equal"])
def test_bad_prior_probabilities_are_refused(batches, prior):
    with pytest.raises(bs.ModelError, match="prior="):
        bs.compare(batches, prior)


def test_a_model_or_a_list_is_not_taken_for_fits(batches):
    with pytest.raises(bs.ModelError, match=r"Call \.fit"):
        bs.bayes_factor(batches["batch"], Toy())
    with pytest.raises(bs.ModelError, match="as a dict"):
        bs.compare(list(batches.values()))


def test_averaged_parameters_follow_the_exact_mixture(batches):
    table = bs.average(batches).parameters()
    row, share = table.loc["sd(Intercept | Batch)"], special.expit(LOG_BF)
    exact = CASES["dyestuff_mean_group"]["posterior_mean"]["sd_group"]
    error = 3.5 * row["sd"] / math.sqrt(1000)
    assert row["inclusion"] == pytest.approx(share, abs=0.002)
    assert row["inclusion_bf"] == pytest.approx(math.exp(LOG_BF), rel=0.02)
    assert row["conditional_mean"] == pytest.approx(exact, abs=error)
    assert row["mean"] == pytest.approx(share * exact, abs=error)
    assert row["lower"] == 0
    assert table.loc["sigma", "inclusion"] == pytest.approx(1)


def test_parameters_on_different_scales_are_not_averaged():
    data = dataset("holzinger_swineford")
    fits = {s: bs.CFA("f =~ x4 + x5 + x6", std_lv=s).fit(data, seed=1) for s in (False, True)}
    with pytest.raises(bs.ModelError, match="fixes 'f =~ x4' and another 'f ~~ f'"):
        bs.average(fits, [1, 1]).parameters()


def test_averaged_predictions_lie_between_the_models(batches):
    new = pd.DataFrame({"Batch": ["E", "F"]}, ["best", "worst"])
    mixture = bs.average(batches, {"pooled": 0.3, "batch": 0.7})
    pooled, batch = (fit.predict(new) for fit in batches.values())
    found = mixture.predict(new)
    assert list(found.index) == ["best", "worst"]
    np.testing.assert_allclose(found["mean"], 0.3 * pooled["mean"] + 0.7 * batch["mean"])
    assert (found["sd"] > batch["sd"]).all()
    sigma = mixture.apply(lambda fit: {"sigma": fit.draws["sigma"]})
    pd.testing.assert_frame_equal(sigma, mixture.parameters().loc[["sigma"], sigma.columns])
    grand = [data["Yield"].mean() for data in mixture.simulate(1000)]
    assert abs(np.mean(grand) - 1527.5) < 3.5 * np.std(grand) / math.sqrt(1000)


@given(st.integers(0, 1000), st.integers(2, 6))
@settings(max_examples=20)
def test_no_mixture_predicts_better_than_the_stacked_one(seed, models):
    rng = np.random.default_rng(seed)
    elpd, counts = rng.normal(size=(models, 50)), rng.integers(1, 4, 50)
    rivals = np.vstack([np.eye(models), rng.dirichlet(np.ones(models), 200)])
    best, *others = (
        np.log(np.vstack([stacking_weights(elpd, counts), rivals]) @ np.exp(elpd)) @ counts
    )
    assert best >= max(others) - 1e-6


def test_stacking_prefers_the_model_that_predicts(batches):
    assert bs.average(batches, "stacking").weights["batch"] > 0.8


def test_the_bayes_factor_follows_the_scale_of_the_prior(batches):
    assert batch_log_bf(100) == pytest.approx(LOG_BF, abs=1e-3)
    scales = [0.1, 1, bs.HalfNormal(sd=2000)]
    curve = bs.bayes_factor_curve(batches["batch"], batches["pooled"], "group_sd", scales)
    exact = [batch_log_bf(scale) for scale in (10, 100, 2000)]
    assert (abs(curve["log_bf"] - exact) < 3.5 * curve["se"] + 1e-3).all()
    assert curve["interpretation"].iloc[-1].endswith("second model")  # Bartlett's paradox
    with pytest.raises(bs.ModelError, match="Did you mean 'group_sd'"):
        bs.bayes_factor_curve(batches["batch"], batches["pooled"], "groups_sd")


def test_savage_dickey_at_a_bound():
    spread = bs.HalfNormal(sd=5)
    priors = {"Intercept": bs.Normal(0, sd=10), "sigma": spread, "group_sd": spread}
    fit = bs.Mixed("Yield ~ 1 + (1 | Batch)", priors=priors).fit(dataset("dyestuff2"), seed=1)
    found = bs.savage_dickey(fit, "sd(Intercept | Batch)")
    exact = CASES["dyestuff2_mean_group"]["log_ml"] - CASES["dyestuff2_mean"]["log_ml"]
    assert abs(found.log_bf - exact) < 3.5 * found.se < 0.5


def test_savage_dickey_inside_the_range(toy_fit):
    sigma = np.linspace(20, 250, 2000)
    logs = stats.norm.logpdf(toy_fit.problem.y[:, None], 1505, sigma).sum(axis=0)
    null = special.logsumexp(logs + stats.halfnorm.logpdf(sigma, 0, 100), b=sigma[1] - sigma[0])
    found = bs.savage_dickey(toy_fit, "mu", 1505)
    assert abs(found.log_bf - (CASES["dyestuff_mean"]["log_ml"] - null)) < 3.5 * found.se < 0.3
    with pytest.raises(bs.ModelError, match=r"Too few draws.*bs\.bayes_factor"):
        bs.savage_dickey(toy_fit, "mu", 0, draws=500)
    with pytest.raises(bs.ModelError, match="Did you mean 'sigma'"):
        bs.savage_dickey(toy_fit, "sigm")


def test_conjugate_regression_is_a_multivariate_t():
    data = dataset("sleepstudy")
    priors = {"Intercept": bs.Normal(250, sd=3), "Days": bs.Normal(0, sd=0.5)}
    variance = bs.InverseGamma(3, 4000)
    found = bs.conjugate_regression("Reaction ~ Days", data, coefficient=priors, variance=variance)
    shape = 4000 / 3 * (np.eye(180) + 9 + 0.25 * np.outer(data["Days"], data["Days"]))
    exact = stats.multivariate_t.logpdf(data["Reaction"], np.full(180, 250), shape, df=6)
    assert found.log_ml == pytest.approx(exact, abs=1e-8)
    null = bs.conjugate_regression(
        "Reaction ~ 1", data, coefficient=priors["Intercept"], variance=variance
    )
    assert bs.bayes_factor(found, null).strength == "very strong"
    with pytest.raises(bs.ModelError, match="'Days'"):
        bs.conjugate_regression(
            "Reaction ~ Days", data, coefficient={"Intercept": priors["Days"]}, variance=variance
        )
