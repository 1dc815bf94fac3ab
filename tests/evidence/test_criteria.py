"""LOO, WAIC and DIC against ArviZ and against exact answers."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from arviz_base import from_dict
from arviz_stats import loo as arviz_loo
from scipy import special, stats
from toy import Toy

import bsem_stan as bs
from bsem_stan.evidence import criteria
from bsem_stan.evidence.pareto import tail_length, tail_shape


@pytest.fixture(scope="module")
def with_outlier():
    y = np.r_[np.random.default_rng(1).normal(size=20), 25.0]
    return Toy().fit({"y": y}, seed=1)


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_loo_equals_arviz(with_outlier):
    fit = with_outlier
    pointwise = fit.problem.log_likelihood(fit.draws, slice(None)).reshape(4, -1, fit.n)
    tree = from_dict({"posterior": {"mu": pointwise[..., 0]}, "log_likelihood": {"y": pointwise}})
    efficiency = min(fit.parameters()["ess_bulk"].mean() / len(fit.draws), 1)
    theirs, ours = arviz_loo(tree, pointwise=True, reff=efficiency), fit.loo()
    np.testing.assert_allclose(ours.elpd_i, theirs.elpd_i, rtol=1e-6)
    np.testing.assert_allclose(ours.pareto_k, theirs.pareto_k, atol=1e-6)
    # ArviZ divides by n - 1 from version 1, and by n before.
    error = np.sqrt(fit.n * np.var(theirs.elpd_i.to_numpy(), ddof=1))
    assert (ours.elpd, ours.se, ours.p) == pytest.approx((theirs.elpd, error, theirs.p))
    assert ours.looic == -2 * float(ours)


def test_an_influential_row_is_reported(with_outlier):
    assert "1 of 21 units have a Pareto k above 0.70" in repr(with_outlier.loo())
    assert "Use loo()" in with_outlier.waic().problems[0]


def test_criteria_agree_with_quadrature(toy_fit):
    y = toy_fit.problem.y
    mu, sigma = np.meshgrid(np.linspace(1440, 1620, 200), np.linspace(25, 160, 200))
    pointwise = stats.norm.logpdf(y[:, None], mu.ravel(), sigma.ravel())
    deviance = -2 * pointwise.sum(axis=0)
    prior = stats.norm.logpdf(mu, 0, 2000) + stats.norm.logpdf(sigma, 0, 100)
    weights = special.softmax(prior.ravel() - deviance / 2)
    exact_loo = -np.log(np.exp(-pointwise) @ weights).sum()
    penalty = pointwise**2 @ weights - (pointwise @ weights) ** 2
    exact_waic = (np.log(np.exp(pointwise) @ weights) - penalty).sum()
    at_mean = -2 * stats.norm.logpdf(y, mu.ravel() @ weights, sigma.ravel() @ weights).sum()

    # The deviance has an SD of 2, and the fit an ESS of at least 1,000.
    error = 3.5 * 2 / np.sqrt(1000)
    assert toy_fit.loo().elpd == pytest.approx(exact_loo, abs=error)
    assert toy_fit.waic().elpd == pytest.approx(exact_waic, abs=error)
    assert toy_fit.dic().pd == pytest.approx(deviance @ weights - at_mean, abs=error)
    assert float(toy_fit.dic()) == pytest.approx(2 * deviance @ weights - at_mean, abs=2 * error)


def test_counted_units_equal_repeated_rows():
    values, counts = np.array([-1.0, 0.5, 2.0]), np.array([5, 12, 3])
    rows = Toy().fit({"y": values.repeat(counts)}, seed=1)
    counted = replace(rows)
    counted.problem = Toy().bind({"y": values})
    counted.problem.units = lambda: ("row", counts)
    for criterion in (criteria.loo, criteria.waic):
        a, b = criterion(rows), criterion(counted)
        assert (a.elpd, a.se, a.p) == pytest.approx((b.elpd, b.se, b.p))


def test_memory_does_not_grow_with_draws_times_rows(toy_fit):
    large = replace(toy_fit)
    large.problem = Toy().bind({"y": np.tile(toy_fit.problem.y, 300)})
    tracemalloc.start()
    found = large.loo()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.elpd == pytest.approx(300 * toy_fit.loo().elpd)
    assert peak < 8 * len(large.draws) * large.problem.n / 4


def test_a_constant_or_extreme_log_likelihood_stays_finite():
    rows = np.vstack([np.full(1000, -3.0), -np.exp(np.linspace(0, 12, 1000))])
    elpd, penalty, shape = criteria.psis_scores(rows.T, tail_length(1000))
    assert (elpd[0], penalty[0], shape[0]) == pytest.approx((-3, 0, 0))
    assert np.isfinite(elpd[1])
    assert shape[1] > 1


@pytest.mark.parametrize("shape", [0.2, 0.9])
def test_the_tail_shape_is_recovered(shape):
    weights = stats.genpareto.rvs(shape, size=200_000, random_state=1)
    error = (1 + shape) / np.sqrt(tail_length(len(weights)))
    assert tail_shape(weights) == pytest.approx(shape, abs=3.5 * error)


def test_an_unconverged_fit_is_marked(yields):
    with pytest.warns(bs.ConvergenceWarning):
        fit = Toy().fit(yields, seed=1, draws=4, chains=1)
    for result in (fit.loo(), fit.waic(), fit.dic()):
        assert "did not converge" in result.problems[0]
