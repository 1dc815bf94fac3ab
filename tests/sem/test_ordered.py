"""Ordered items: the programs and the integrated likelihood, against direct integration."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import logsumexp, ndtr
from support import assert_engines_agree, assert_readable, dataset, mcse, reference

import bsem_stan as bs
from bsem_stan.inference.draws import Draws
from bsem_stan.sem.matrices import row_values
from bsem_stan.sem.ordered import forms
from bsem_stan.sem.ordered.polychoric import latent_correlations
from bsem_stan.sem.ordered.truncated import Truncated
from bsem_stan.stan.density import Density

N = "n =~ N1 + N2 + N3 + N4\n"
E = "e =~ E1 + E2 + E4\n"
SMALL = bs.Normal(0, var=0.01)
EQUAL = {"group": "gender", "group_equal": ["loadings", "thresholds"]}
NEAR = {"group": "gender", "approximate": {"loadings": SMALL, "thresholds": SMALL}}
SOME = ["N1", "N3"]

# Each model, with the form that its likelihood takes.
MODELS = {
    "one factor": (bs.CFA(N, ordered=True), "grid"),
    "two factors": (bs.SEM(N + E + "n ~ e", ordered=[*SOME, "E2"], **EQUAL), "pair"),
    "covariates": (bs.SEM(N + "n ~ age", ordered=SOME, **NEAR), "grid"),
    "cross-loadings": (bs.CFA(N + E, ordered=True, cross_loadings=SMALL), "scores"),
    "partial": (bs.CFA(N, ordered=True, group_partial=["N2 | t2"], **EQUAL), "grid"),
    "probit": (bs.SEM("N1 ~ age + gender", ordered=True), "scores"),
    "direct effect": (bs.SEM(N + "N1 ~ age", ordered=SOME, **EQUAL), "scores"),
    "residual": (bs.SEM(N + "N1 ~~ N2\nn ~ age", ordered=SOME, **NEAR), "responses"),
    "mediator": (bs.SEM("N1 ~ N2 + age\nN2 ~ age", ordered=True), "responses"),
}


@pytest.fixture(scope="module")
def bfi():
    return dataset("bfi").iloc[:150]


def draws_at(problem, density, points):
    values, _ = problem.named_draws(density.outputs(points), None)
    return Draws(tuple(problem.parameters.index), values[None])


def by_quadrature(problem, draw):
    """Return each case's log-likelihood and factor means by a fine rule, for up to two factors."""
    table, cases = problem.table, problem.sample.cases
    size = len(table.factors)
    axis = np.linspace(-6, 6, 61)
    z = np.array(np.meshgrid(*[axis] * size)).reshape(size, -1) if size else np.zeros((0, 1))
    log_weight = -0.5 * (z**2).sum(axis=0)
    log_weight -= logsumexp(log_weight)
    logs, means = [], []
    models = [problem.layout.matrices(draw.matrix()[0], g) for g in range(table.n_groups)]
    for y, x, g in zip(cases.y, cases.x, cases.group, strict=True):
        m, suffix = models[g], f" [{table.groups[g]}]" if table.groups else ""
        eta = m.total @ ((m.alpha + m.gamma @ x)[:, None] + np.linalg.cholesky(m.psi) @ z)
        location, sd = (m.nu + m.kappa @ x)[:, None] + m.lambda_ @ eta, np.diag(m.theta) ** 0.5
        total = log_weight.copy()
        for j in np.flatnonzero(~np.isnan(y)):
            item = table.items[j]
            if item not in table.categories:
                total -= ((y[j] - location[j]) / sd[j]) ** 2 / 2 + math.log(sd[j] * 2.5066282746)
                continue
            cuts = [draw[f"{item} | t{k}{suffix}"][0] for k in range(1, table.categories[item])]
            low, high = [-np.inf, *cuts, np.inf][int(y[j]) : int(y[j]) + 2]
            chance = ndtr((high - location[j]) / sd[j]) - ndtr((low - location[j]) / sd[j])
            total += np.log(chance + 1e-300)
        logs.append(logsumexp(total))
        means.append(eta @ np.exp(total - logs[-1]))
    return np.array(logs), np.array(means)


@pytest.mark.parametrize("name", MODELS)
def test_each_model_takes_its_form_and_reads_well(name, bfi):
    model, form = MODELS[name]
    problem = model.bind(bfi)
    assert problem.writer.form.name == form
    assert_readable(problem.program.code)
    if name == "cross-loadings":  # smaller models than this one get a grid of two factors
        problem, grid = model.bind(bfi), forms.Grid(np.full(2, 0.4), np.full(2, 5.5))
        problem.writer.form = forms.quadrature(problem.writer.groups, grid)
    assert_readable(problem.program.powered(0).code)
    if form == "responses" or problem.prior_alone:
        return
    density = Density(problem.program)
    point = density.point(problem.program.inits[0])[None]
    prior = Density(replace(problem.program, plain=None).powered(0))
    draw = draws_at(problem, density, point)
    exact, means = by_quadrature(problem, draw)
    likelihood = density.log_density(point) - prior.log_density(point)
    assert likelihood[0] == pytest.approx(exact.sum(), abs=0.005)
    np.testing.assert_allclose(problem.log_likelihood(draw, slice(None))[0], exact, atol=0.005)
    scores = next(problem.factor_draws(draw, problem.data, None))
    np.testing.assert_allclose(scores[problem.sample.cases.kept], means, atol=0.01)


@pytest.mark.parametrize("name", ["cross-loadings", "direct effect", "residual"])
def test_the_shear_changes_coordinates_and_nothing_else(name, bfi):
    problem = MODELS[name][0].bind(bfi)
    writer, sheared = problem.writer, Density(problem.program)
    plain = Density(writer._program(writer.form))
    noise = np.random.default_rng(1).standard_normal((3, sheared.size))
    points = sheared.point(problem.program.inits[0]) + noise * problem.program.inv_metric**0.5 / 2
    stan = sheared.outputs(points)
    same = [
        plain.point(values | {key: stan[key][draw] for key in writer.form.latent})
        for draw, values in enumerate(problem.prior_values(stan))
    ]
    np.testing.assert_allclose(plain.log_density(np.array(same)), sheared.log_density(points))
    assert np.isfinite(sheared.log_density(points)).all()


def test_tuning_is_not_misled_by_data_simulated_from_seed_zero():
    rng = np.random.default_rng(0)
    factors = rng.multivariate_normal(np.zeros(3), 0.3 + 0.7 * np.eye(3), 500)
    y = np.digitize(np.repeat(factors, 8, axis=1) + rng.normal(size=(500, 24)), [-1, 0, 1])
    names = np.char.add("y", np.arange(24).astype(str))
    syntax = ";".join(f"f{k} =~ {'+'.join(own)}" for k, own in enumerate(names.reshape(3, 8)))
    problem = bs.CFA(syntax, ordered=True).bind(pd.DataFrame(y, columns=names))
    density = Density(problem.program)
    start = draws_at(problem, density, density.point(problem.program.inits[0])[None])
    assert all(0.4 < start[f"f{k} ~~ f{k}"][0] < 2 for k in range(3))


def test_repeated_cases_are_worked_out_once_with_the_same_result(bfi):
    problem = bs.CFA(N, ordered=True, **EQUAL).bind(pd.concat([bfi, bfi[::-2]], ignore_index=True))
    draw = Draws(
        tuple(problem.parameters.index), row_values(problem.table, problem.writer.start)[None, None]
    )
    exact = by_quadrature(problem, draw)[0]
    np.testing.assert_allclose(
        problem.pointwise(draw)(slice(100, 200))[0], exact[100:200], atol=5e-3
    )
    assert problem.total_log_likelihood(draw)[0] == pytest.approx(exact.sum(), abs=0.05)


def test_likelihood_with_correlated_residuals_is_a_normal_box(bfi):
    problem = bs.CFA(N + "N1 ~~ N2\nN1 ~~ N4", ordered=True, std_lv=True).bind(bfi)
    free = problem.writer.start.copy()
    free[[j for j, choice in enumerate(problem.choices) if choice.row.op == "~~"]] = 0.5, -0.3
    values = np.array([r.value if r.free is None else free[r.free] for r in problem.table.rows])
    draw = Draws(tuple(problem.parameters.index), values[None, None])
    covariance = problem.layout.matrices(values).implied.covariance
    cuts = np.array(
        [[-40, *(draw[f"N{j} | t{k}"][0] for k in range(1, 6)), 40] for j in range(1, 5)]
    )
    normal = stats.multivariate_normal(cov=covariance, seed=1, abseps=1e-7, maxpts=40_000)
    codes = problem.sample.cases.y[:8].astype(int)
    exact = [normal.cdf(cuts[range(4), y + 1], lower_limit=cuts[range(4), y]) for y in codes]
    np.testing.assert_allclose(problem.log_likelihood(draw, slice(8))[0], np.log(exact), atol=0.01)


@pytest.mark.parametrize("name", ["two factors", "direct effect", "residual"])
def test_engines_agree(name, bfi, cmdstan):
    assert_engines_agree(replace(MODELS[name][0].bind(bfi).program, plain=None), cmdstan)


def test_the_three_forms_give_one_posterior_and_one_evidence(bfi):
    data = bfi.iloc[:80].assign(N1=lambda d: (d.N1 + 1) // 2, N3=lambda d: d.N3 // 4)
    data.loc[::7, "N2"] = data.loc[::9, "N1"] = np.nan
    priors = {"loading": bs.Normal(0.9, sd=0.25), "residual_sd": bs.Gamma(20, 20)}
    model = bs.SEM("n =~ N1 + N2 + N3\nn ~ age", ordered=SOME, std_lv=True, priors=priors)
    exact = model.fit(data, seed=1)
    expected, evidence = exact.parameters().query("free"), exact.marginal_likelihood()
    for make in (lambda groups: forms.scores(groups, 1), forms.responses):
        problem = model.bind(data)
        problem.writer.form = make(problem.writer.groups)
        engine = bs.stan.engines.choose("embedded")
        fit = model.sample(problem, replace(exact.settings, draws=700, warmup=300), engine)
        found = fit.parameters().query("free")
        error = np.hypot(mcse(found), mcse(expected))
        assert ((found["mean"] - expected["mean"]).abs() < 4.5 * error).all()
        np.testing.assert_allclose(found["sd"], expected["sd"], rtol=0.15)
    integrated = fit.marginal_likelihood()
    assert integrated.reliable
    assert abs(integrated.log_ml - evidence.log_ml) < 4 * np.hypot(integrated.se, evidence.se)
    with pytest.raises(bs.ModelError, match="samples latent values"):
        fit.marginal_likelihood("path")
    scaled = [each.power_scaling()[["prior", "likelihood"]] for each in (fit, exact)]
    np.testing.assert_allclose(*scaled, atol=0.05)


@pytest.mark.filterwarnings("ignore:The fit did not converge")  # the run is short
def test_standardised_medians_match_lavaan():
    case = reference("sem_ml")["bfi_neuroticism_ordered"]
    model = bs.CFA(case["model"], std_lv=True, ordered=True, missing="listwise")
    fit = model.fit(dataset("bfi"), seed=1, chains=2, draws=350)
    assert fit.n == case["n"]
    found = fit.standardised()
    for row in case["parameters"]:
        if row["op"] in ("=~", "|", "~~"):
            own = found.loc[f"{row['lhs']} {row['op']} {row['rhs']}"]
            assert abs(own["median"] - row["std_all"]) < max(0.05, own["sd"])
    indices = fit.fit_indices()
    assert indices.loc["ppp", "estimate"] == 0
    assert indices.loc["df", "estimate"] == pytest.approx(case["fit"]["df"], abs=2.5)


def test_binary_evidence_matches_quadrature():
    """With one loading and one threshold for all items, the integral has three dimensions."""
    rng = np.random.default_rng(3)
    y = (1.2 * rng.normal(size=(120, 1)) + rng.normal(size=(120, 4)) > 0.3) * 1
    syntax = "f =~ l*a + l*b + l*c + l*d\n" + "\n".join(f"{item} | t*t1" for item in "abcd")
    priors = {"loading": bs.Normal(0, sd=1), "threshold": bs.Normal(0, sd=2)}
    model = bs.CFA(syntax, ordered=True, std_lv=True, priors=priors)
    evidence = model.fit(pd.DataFrame(y, columns=list("abcd")), seed=1).marginal_likelihood()
    loading, cut = np.meshgrid(np.arange(-3, 3, 0.03), np.arange(-1, 2, 0.03))
    z, weight = np.polynomial.hermite_e.hermegauss(61)
    p = ndtr(loading[..., None] * z - cut[..., None])
    total = stats.norm.logpdf(loading) + stats.norm.logpdf(cut, scale=2)
    for ones, count in enumerate(np.bincount(y.sum(axis=1))):
        total += count * np.log(p**ones * (1 - p) ** (4 - ones) @ weight / weight.sum())
    assert evidence.log_ml == pytest.approx(logsumexp(total) + 2 * math.log(0.03), abs=0.02)


RISING = {f"N1 | t{k}": bs.Normal(k - 2, sd=1 + k / 2) for k in (1, 2)}


@pytest.mark.parametrize(
    ("syntax", "options"),
    [
        ("", {"priors": RISING}),
        ("N1 | 0.2*t1\nN1 ~ 1", {}),
        ("", {**EQUAL, "group_partial": ["N1 | t2"]}),
        ("", {"group": "gender", "approximate": {"thresholds": bs.Normal(0, sd=1)}}),
    ],
)
def test_the_prior_is_normalised_over_ordered_thresholds(syntax, options, bfi):
    """Importance sampling, since a wall between thresholds would make NUTS diverge."""
    data = bfi.assign(N1=np.clip(bfi.N1, 1, 4 if "group_partial" in options else 3))
    data = data.assign(N2=data.N2 // 4)
    model = bs.CFA(f"n =~ 1*N1 + 1*N2\nn ~~ 1*n\n{syntax}", ordered=True, **options)
    density, rng = Density(model.bind(data).program.powered(0)), np.random.default_rng(1)
    centre, shape = np.zeros(density.size), 4 * np.eye(density.size)
    for count in (4000, 4000, 8000, 30_000):
        proposal = stats.multivariate_t(centre, shape, df=5, seed=rng)
        points = proposal.rvs(count)
        weights = np.exp(density.log_density(points) - proposal.logpdf(points))
        centre, shape = np.average(points, 0, weights), np.cov(points.T, aweights=weights)
    error = weights.std() / math.sqrt(count)
    assert error < 0.03
    assert abs(weights.mean() - 1) < 4 * error + 0.01


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.floats(-9, 9), st.sampled_from([0.05, 1.0, 4.0, np.inf]), st.booleans())
def test_truncated_moments(lower, width, mirrored):
    bounds = (-lower - width, -lower) if mirrored else (lower, lower + width)
    ours, theirs = Truncated(*np.array(bounds)[:, None]), stats.truncnorm(*bounds)
    np.testing.assert_allclose(np.ravel(ours.moments()), theirs.stats(), rtol=1e-4, atol=1e-8)
    assert bounds[0] <= ours.draw(np.random.default_rng(0))[0] <= bounds[1]


@pytest.mark.parametrize("correlation", [-0.6, 0.0, 0.85])
def test_latent_correlations_are_recovered(correlation):
    rng = np.random.default_rng(2)
    truth = np.array([[1, correlation, 0.2], [correlation, 1, 0.3], [0.2, 0.3, 1]])
    z = rng.multivariate_normal(np.zeros(3), truth, 100_000)
    values = np.column_stack([z[:, 0] > 0.8, np.digitize(z[:, 1], [-1, 0, 1.5]), 5 * z[:, 2]])
    values[rng.random(values.shape) < 0.1] = np.nan
    np.testing.assert_allclose(latent_correlations(values, np.array([2, 4, 0])), truth, atol=0.02)


def test_prior_draws_keep_thresholds_in_order(bfi):
    data = bs.CFA(N, ordered=["N1"], **NEAR).simulate(bfi, seed=1)
    cuts = [data.attrs["values"][f"N1 | t{k} [2]"] for k in range(1, 6)]
    assert all(low < high for low, high in pairwise(cuts))
    assert data.isna().equals(bfi[data.columns].isna())
