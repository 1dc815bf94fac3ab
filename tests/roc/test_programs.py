import copy
from itertools import product

import numpy as np
import pandas as pd
import pytest
from roc.roc_cases import EVERYTHING, FORMS, clinic
from scipy import integrate, stats
from support import assert_engines_agree, assert_readable

import bsem_stan as bs
from bsem_stan.inference.draws import Draws
from bsem_stan.inference.model import name_draws
from bsem_stan.inference.plan import Sampler, Settings
from bsem_stan.roc.condensing import condensed
from bsem_stan.roc.likelihood import log_joint, replicate
from bsem_stan.stan.density import Density
from bsem_stan.stan.engines import Embedded


def some_draws(problem):
    """Return a few unconstrained points, and the named draws that they stand for."""
    density = Density(problem.program)
    sampler = Sampler(density, Embedded(), Settings(seed=1, chains=1))
    starts, tuning, _ = sampler.start()
    chains = sampler.sample(starts, tuning, 10, 4)
    return density.unconstrain(chains.values)[0], name_draws(problem, chains, sampler.rng)


@pytest.mark.parametrize("form", FORMS)
def test_stan_and_numpy_have_one_likelihood(form):
    problem = FORMS[form].bind(clinic(120))
    points, draws = some_draws(problem)
    posterior, prior = (Density(problem.program.powered(p)).log_density(points) for p in (1, 0))
    np.testing.assert_allclose(problem.total_log_likelihood(draws), posterior - prior, rtol=1e-9)
    assert_readable(FORMS[form].stan_code(clinic(120)))


@pytest.mark.parametrize("form", ["everything", "lone skewed"])
def test_engines_agree(form, cmdstan):
    assert_engines_agree(FORMS[form].bind(clinic(120)).program, cmdstan)


@pytest.mark.parametrize("form", FORMS)
def test_the_prior_integrates_to_one(form):
    evidence = bs.marginal_likelihood(FORMS[form].bind(clinic(60)).program.powered(0), seed=1)
    assert abs(evidence.log_ml) < 4 * evidence.se + 0.005


@pytest.mark.parametrize("form", FORMS)
def test_setting_the_priors_in_force_changes_nothing(form):
    problem = FORMS[form].bind(clinic(120))
    locations, spreads = problem.priors_in_force()
    model = FORMS[form]
    for key, prior in {**locations, **spreads}.items():
        model = model.with_prior(key, prior)
    assert model.stan_code(clinic(120)) == FORMS[form].stan_code(clinic(120))
    np.testing.assert_equal(model.bind(clinic(120)).program.data, problem.program.data)


def test_a_skewed_density_integrates_to_one():
    problem = bs.BROC("crp").bind(clinic())
    values = {"Intercept": 0, "mean": 1, "shift": 2, "sd": 0.6, "log_sd_ratio": -0.5, "skew": 0.6}
    draw = Draws(tuple(problem.parameters.index), np.zeros((1, 1, len(problem.parameters))))
    draw.values[0, 0, : len(values)] = list(values.values())
    grid = np.linspace(*problem.study.markers[0].limits, 20_000)
    people = problem.study.read(pd.DataFrame({"crp": grid}))
    joint = log_joint(problem.study, problem.layout.classes(draw), people, problem.study.stepped)
    simulated = np.concatenate(
        [problem.simulate(draw, np.random.default_rng(seed))["crp"].dropna() for seed in range(40)]
    )
    cumulative = integrate.cumulative_trapezoid(np.exp(joint).sum(axis=0)[0], grid)
    shares = np.searchsorted(np.sort(simulated), grid) / len(simulated)
    assert np.abs(cumulative - (shares[1:] - shares[0])).max() < 2 / np.sqrt(len(simulated))


def test_dependent_tests_have_a_distribution_which_simulation_follows():
    names = ["swab", "smear", "scan"]
    problem = bs.BROC(tests=names, dependence=True).bind(clinic())
    study = problem.study
    cells = study.read(pd.DataFrame(product([0, 1], repeat=3), columns=names))
    _, draws = some_draws(problem)
    extreme = copy.deepcopy(draws)
    extreme.values[..., [name.startswith("dependence") for name in draws.names]] = 0.999
    classes = problem.layout.classes(extreme)
    chances = np.exp(log_joint(study, classes, cells, study.stepped)).sum(axis=0)
    np.testing.assert_allclose(chances.sum(axis=1), 1)

    crowd = study.read(pd.DataFrame([[0, 0, 0]], columns=names), np.array([10**8]))
    people, _ = replicate(study, classes.take(slice(1)), crowd, np.random.default_rng(0))
    found = np.bincount((people.results @ [4, 2, 1]).astype(int), people.count) / 10**8
    np.testing.assert_allclose(found, chances[0], atol=2.5e-4)

    # A missing result is summed over.
    partial = study.read(pd.DataFrame({"swab": [1], "scan": [0]}))
    marginal = np.exp(log_joint(study, classes, partial, study.stepped)).sum(axis=0)
    np.testing.assert_allclose(marginal[:, 0], chances[:, 4] + chances[:, 6])


def test_simulated_data_keep_covariates_and_missing_cells():
    data = clinic(120).set_axis(range(500, 620))
    data.loc[503, "age"] = np.nan
    problem = EVERYTHING.bind(data)
    new = problem.simulate(some_draws(problem)[1].take([0]), np.random.default_rng(0))
    pd.testing.assert_frame_equal(new.isna(), problem.data.isna())
    pd.testing.assert_series_equal(new["age"], data["age"])
    assert set(new["memory"].dropna()) <= set(data["memory"])
    assert not np.allclose(new["crp"], data["crp"], equal_nan=True)


def test_one_program_serves_other_data_and_any_number_of_rows():
    model = bs.BROC(tests=["swab", "smear", "scan"], population="site")
    few = clinic(100).dropna(subset=model.tests)
    small, large = (model.bind(data).program for data in (few, pd.concat([few] * 1000)))
    assert small.code == large.code
    assert large.data["N"] == small.data["N"] <= 16
    assert "swab" not in small.code


@pytest.mark.parametrize("shift", [1.5, 30])
def test_many_values_of_one_marker_are_condensed_without_loss(shift):
    rng, size = np.random.default_rng(0), 30_000
    ill = rng.random(size) < 0.3
    score = np.exp(0.1 * (rng.normal(size=size) + shift * ill))
    data = {
        "y": np.where(rng.random(size) < 0.01, np.nan, score),
        "t": ill ^ (score % 0.01 < 0.001),
    }
    problem = bs.BROC("y", tests="t").bind(data)
    assert problem.program.data["N"] < size / 5
    assert len(problem.units()[1]) == size  # LOO leaves out people, not bins
    whole, prior = Density(problem.program), Density(problem.program.powered(0))
    points = np.array([whole.point(start) for start in problem.program.inits])
    values, _ = problem.named_draws(whole.outputs(points), rng)
    draws = Draws(tuple(problem.parameters.index), values[None])
    exact = problem.log_likelihood(draws, slice(None)).sum(axis=1)
    np.testing.assert_allclose(problem.total_log_likelihood(draws), exact, atol=1e-3, rtol=0)
    np.testing.assert_allclose(
        whole.log_density(points) - prior.log_density(points), exact, atol=1e-3, rtol=0
    )


def test_condensing_resolves_a_narrow_class():
    rng, size = np.random.default_rng(0), 200_000
    score = np.where(rng.random(size) < 0.3, rng.normal(1, 0.01, size), rng.normal(size=size))
    people = condensed(bs.BROC("y", shape="normal", variances="unequal").bind({"y": score}).study)

    def log_density(y):
        return np.log(0.7 * stats.norm.pdf(y) + 0.3 * stats.norm.pdf(y, 1, 0.01))

    assert len(people.count) < size / 40
    total = people.count @ log_density(people.scores[:, 0])
    assert total == pytest.approx(log_density(score).sum(), abs=0.001)
