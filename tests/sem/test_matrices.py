import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sem_cases import prepare
from support import dataset

from bsem_stan.errors import DataError
from bsem_stan.sem import likelihood
from bsem_stan.sem.casewise import Casewise
from bsem_stan.sem.matrices import Layout, row_values, std_all
from bsem_stan.sem.ml import Objective, estimate
from bsem_stan.sem.sample import Moments

MODEL = "f =~ x1 + x2 + x3\nx4 ~ a*f + x7\nx5 ~ b*x4 + f\nx6 ~ x7\nx6 ~~ x4\nf ~ x8\nab := a*b"


@pytest.fixture(scope="module")
def holed():
    frame = dataset("holzinger_swineford")
    items = [f"x{i}" for i in range(1, 7)]
    frame[items] = frame[items].mask(np.random.default_rng(1).random((len(frame), 6)) < 0.15)
    return frame


def draws(table, sample, count):
    centre = estimate(table, sample).free
    free = centre * np.random.default_rng(2).uniform(0.9, 1.1, (count, len(centre)))
    return row_values(table, free, sample.covariate_moments)


def test_phantoms_are_made_only_where_needed(holed):
    layout = Layout(prepare(MODEL, holed)[0])
    assert layout.latents == ("f", "x4", "x5", "x6")  # x5 ~~ x6 is a default
    assert layout.place("x3", "~", "x4") == ("lambda_", 2, 1)
    assert layout.place("x4", "~", "x7") == ("gamma", 1, 0)


def test_batches_equal_single_draws(holed):
    table, sample = prepare(MODEL, holed, group="school")
    values = draws(table, sample, 6)
    batched = std_all(table, values.reshape(2, 3, -1)).reshape(6, -1)
    np.testing.assert_allclose(batched, [std_all(table, row) for row in values])


@pytest.mark.parametrize("common", [0.05, 20])
def test_the_likelihood_is_the_normal_density_of_what_is_observed(holed, monkeypatch, common):
    monkeypatch.setattr("bsem_stan.sem.casewise._CASES_PER_WEIGHT", common)
    monkeypatch.setattr(likelihood, "WORKING_SIZE", 1)
    table, sample = prepare(MODEL, holed.sample(frac=1, random_state=0), group="school")
    implied = Layout(table).implied(draws(table, sample, 3))
    expected = []
    for y, x, group in zip(sample.cases.y, sample.cases.x, sample.cases.group, strict=True):
        model, seen = implied[group][2], ~np.isnan(y)
        mean, cov = model.intercept + model.slope @ x, model.covariance[np.ix_(seen, seen)]
        expected.append(stats.multivariate_normal.logpdf(y[seen], mean[seen], cov))
    for index, rows in enumerate(sample.cases.members(2)):
        casewise = Casewise(sample.groups[index], implied[index])
        found = casewise(sample.cases.y[rows], sample.cases.x[rows])
        np.testing.assert_allclose(found[:, 2], np.array(expected)[rows])
    np.testing.assert_allclose(likelihood.log_likelihood(sample, implied)[2], sum(expected))


def test_the_gradient_is_that_of_the_likelihood(holed):
    table, sample = prepare(MODEL, holed, group="school")
    objective, point = Objective(table, sample), 1.1 * estimate(table, sample).free
    numeric = [
        (objective.evaluate(point + step)[0] - objective.evaluate(point - step)[0]) / 2e-6
        for step in 1e-6 * np.eye(len(point))
    ]
    np.testing.assert_allclose(objective.evaluate(point)[1], numeric, atol=1e-4)


@pytest.mark.parametrize("missing", ["fiml", "listwise"])
def test_replicated_discrepancies_are_chi_square(holed, missing):
    table, sample = prepare(MODEL, pd.concat([holed] * 10), missing=missing)
    (implied,) = Layout(table).implied(draws(table, sample, 400))
    found = likelihood.replicated_discrepancy(sample.groups[0], implied, np.random.default_rng(3))
    moments = 6 + 21 + 12
    assert abs(found.mean() - moments) < 4 * np.sqrt(2 * moments / 400)
    assert abs(found.std() / np.sqrt(2 * moments) - 1) < 4 / np.sqrt(2 * 400)


def test_statistics_do_not_grow_with_n_or_lose_digits_to_a_large_mean():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(50_000, 3)), columns=list("abc"))
    (data,) = prepare("f =~ a + b + c", frame + 1e9)[1].groups
    assert data.responses.shape == (4, 3)
    np.testing.assert_allclose(data.moments(0)[1] / data.n, frame.cov(ddof=0), atol=1e-6)


def test_unusable_rows_are_dropped_and_counted():
    frame = dataset("holzinger_swineford")
    frame.loc[:1, ["x1", "x2", "x3"]] = np.nan
    frame.loc[[1, 2], "x7"] = np.nan
    frame.loc[3, "school"] = None
    frame.loc[4, "x1"] = np.nan
    sample = prepare("f =~ x1 + x2 + x3\nf ~ x7", frame, group="school")[1]
    assert sample.dropped == {
        "the group is missing": 1,
        "every item is missing": 2,
        "a covariate is missing": 1,
    }
    assert list(np.flatnonzero(~sample.cases.kept)) == [0, 1, 2, 3]
    assert [group.complete for group in sample.groups] == [False, True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.assign(x2=d.x2.where(d.school == "Pasteur", 1)), "'x2' is constant in the gr"),
        (lambda d: d.assign(x2=np.nan), "'x2' has no values"),
        (lambda d: d.assign(x3=d.x1 - 2 * d.x2), "'x1', 'x2', 'x3' are linearly dependent"),
        (lambda d: d.head(4), "4 usable rows"),
    ],
)
def test_bad_data_are_named(change, message):
    with pytest.raises(DataError, match=message):
        prepare("f =~ x1 + x2 + x3 + x4", change(dataset("holzinger_swineford")), group="school")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cov": [[1, 0.5], [0.4, 1]]}, "differs between the two triangles"),
        ({"cov": [[1, 0], [0, 0]]}, "not a positive variance"),
        ({"cov": [[1, 2], [2, 1]]}, "not positive definite"),
        ({"cov": [[1, 0, 0], [0, 1, 0]]}, "square"),
        ({"cov": [[1, "a"], [0, 1]]}, "numbers"),
        ({"names": None}, "no variable names"),
        ({"means": {"a": 1}}, "no finite value for 'b'"),
        ({"means": [1, 2, 3]}, "one number for each"),
        ({"n": 10.5}, "whole number"),
        ({"cov": [[2], [0, 1]], "sd": [1, 2]}, "correlations"),
    ],
)
def test_bad_moments_are_named(arguments, message):
    with pytest.raises(DataError, match=message):
        prepare("a ~ b", Moments(**{"cov": np.eye(2), "n": 50, "names": ["a", "b"], **arguments}))
