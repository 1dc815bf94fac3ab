import warnings

import numpy as np
import pandas as pd
import pytest
from sem_cases import THREE_FACTORS, case_data, fit_case, fitted, key, lavaan_cases, prepare
from support import dataset

from bsem_stan.errors import ConvergenceWarning, ModelError
from bsem_stan.sem.ml import estimate
from bsem_stan.sem.ml_fit import HeywoodWarning
from bsem_stan.sem.sample import Moments

CASES = lavaan_cases()
HS = dataset("holzinger_swineford")


def close(value, floor=1e-4):
    """The floor allows for lavaan's own convergence tolerance."""
    return pytest.approx(value, rel=1e-3, abs=floor)


@pytest.mark.filterwarnings("ignore::bsem_stan.sem.ml_fit.HeywoodWarning")
@pytest.mark.parametrize("name", CASES)
def test_lavaan_is_reproduced(name):
    case = CASES[name]
    fit = fit_case(case)
    assert fit.converged
    ours = fit.parameters().to_dict("records")
    assert [key(row, fit.table) for row in ours] == [key(r, fit.table) for r in case["parameters"]]
    for row, theirs in zip(ours, case["parameters"], strict=True):
        assert (row["label"], row["free"]) == (theirs.get("label") or "", theirs["free"]), theirs
        floor = max(1e-4, 2e-3 * theirs["se"])
        for column in ("est", "se", "std_all"):
            assert row[column] == close(theirs[column], floor), (column, theirs)
    indices = fit.fit_indices()
    for index, value in case["fit"].items():
        # With missing values, lavaan's EM stops short of the two-level saturated maximum.
        rough = name == "two_level_fiml" and index.startswith("srmr")
        assert indices[index] == close(value, 5e-4 if rough else 1e-4), index
    if largest := case["modification_indices"]:
        # Paths into covariates are tested against refits instead.
        found = fit.modification_indices()
        found = found[~found["lhs"].isin(fit.table.covariates)]
        largest = [row for row in largest if row["lhs"] not in fit.table.covariates]
        assert list(found["mi"][: len(largest)]) == close([row["mi"] for row in largest])
        by_key = {key(row, fit.table): row for row in found.to_dict("records")}
        for theirs in largest:
            row = by_key[key(theirs, fit.table)]
            assert [row["mi"], row["epc"]] == close([theirs["mi"], theirs["epc"]])


@pytest.mark.parametrize("name", ["hs_second_order", "effects_of_age", "fiml_groups_covariate"])
def test_units_do_not_matter(name):
    plain = case_data(CASES[name])
    wild = plain.assign(x1=plain.x1 * 1e8, x2=plain.x2 * 1e-7, x5=plain.x5 + 1e7)
    wild = wild.assign(x7=plain.x7 * 1e-5, ageyr=plain.ageyr * 1e6 + 2e9)
    first, second = fit_case(CASES[name], plain), fit_case(CASES[name], wild)
    slopes = first.parameters()["op"] != "~1"
    for column in ("std_all", "z"):
        a, b = (fit.parameters()[column][slopes] for fit in (first, second))
        np.testing.assert_allclose(a, b, atol=1e-3)
    assert second.fit_indices()["chisq"] == pytest.approx(first.fit_indices()["chisq"])
    np.testing.assert_allclose(*(f.modification_indices()["mi"][:9] for f in (first, second)), 1e-3)


def test_the_index_of_a_path_into_a_covariate_predicts_the_refit():
    model = "x4 ~ x5\nx6 ~ x4 + x7"
    index = fitted(model, HS).modification_indices().set_index(["lhs", "op", "rhs"])["mi"]
    # With both predictors modelled, the refit has the same variables as the original.
    before, after = (
        fitted(model + more, HS).loglik for more in ("\nx5 ~~ x7", "\nx5 ~~ x7\nx7 ~ x4")
    )
    assert index["x7", "~", "x4"] == pytest.approx(2 * (after - before), rel=0.05)


def test_names_do_not_matter():
    names = {"x1": "視覚", "x2": "in", "x3": "my item"}
    renamed = fitted("λ =~ 視覚 + in + `my item`", HS.rename(columns=names))
    np.testing.assert_array_equal(renamed.free, fitted("f =~ x1 + x2 + x3", HS).free)
    assert "λ =~ my item" in renamed.summary()


def test_freeing_the_first_item_is_one_model_under_either_identification():
    options = {"group": "school", "group_equal": ["loadings"], "group_partial": ["visual =~ x1"]}
    marker, unit = (fitted(THREE_FACTORS, HS, std_lv=flag, **options) for flag in (False, True))
    np.testing.assert_allclose(marker.fit_indices(), unit.fit_indices(), rtol=1e-4, atol=1e-6)
    assert marker.fit_indices()["df"] == 53


def test_a_table_of_moments_gives_the_fit_of_its_rows():
    model, columns = THREE_FACTORS + "speed ~ ageyr", HS.filter(regex="x|ageyr")
    published = Moments(columns.corr(), columns.mean(), len(HS), sd=columns.std())
    pd.testing.assert_frame_equal(*(fitted(model, data).parameters() for data in (HS, published)))


def test_a_negative_variance_is_reported_first():
    with pytest.warns(HeywoodWarning, match="'x8 ~~ x8' is negative"):
        fit = fit_case(CASES["heywood"])
    assert fit.summary().startswith("Problems\n  Heywood case")


def test_a_correlation_beyond_one_is_a_heywood_case():
    cov = [[1], [0.3, 1], [0.4, 0.4, 1], [0.4, 0.4, 0.3, 1]]
    with pytest.warns(HeywoodWarning, match="covariances of 'f', 'g' are not positive definite"):
        fit = fitted("f =~ a + b\ng =~ c + d", Moments(cov, n=200, names=list("abcd")))
    assert fit.parameters().loc["f ~~ g", "std_all"] == pytest.approx(4 / 3, 1e-4)


def test_a_likelihood_with_no_maximum_is_reported():
    cov = [[1], [0.3, 1], [0.3, -0.2, 1]]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit = fitted("f =~ a + b + c", Moments(cov, n=200, names=list("abc")), std_lv=True)
    assert not fit.converged
    assert ConvergenceWarning in {warning.category for warning in caught}
    assert "did not converge" in fit.summary().splitlines()[1]


def test_items_never_seen_together_leave_their_covariance_undetermined():
    half = np.arange(len(HS)) % 2 == 0
    frame = HS.assign(x1=HS.x1.mask(half), x2=HS.x2.mask(~half))
    with pytest.warns(ConvergenceWarning, match="do not determine 'x1 ~~ x2'"):
        fitted("f =~ x4 + x5 + x1 + x2\nx1 ~~ x2", frame)


def test_a_feedback_loop_is_solved_beyond_its_pole():
    frame = dataset("political_democracy")
    fit = fitted("y1 ~ y5 + x1 + y2\ny5 ~ y1 + y6\ny1 ~~ y5", frame)

    # The first equation is just identified and the second is fitted by LIML, an eigenproblem.
    def residual(columns):
        design, y = np.column_stack([np.ones(len(frame)), frame[columns]]), frame[["y5", "y1"]]
        left = y.to_numpy() - design @ np.linalg.lstsq(design, y)[0]
        return left.T @ left

    values, vectors = np.linalg.eig(np.linalg.solve(residual(["x1", "y2", "y6"]), residual(["y6"])))
    weights = vectors[:, values.argmin()]
    assert fit.parameters().loc["y5 ~ y1", "est"] == pytest.approx(-weights[1] / weights[0], 1e-4)


def test_penalised_cross_loadings_give_the_plain_model():
    table, sample = prepare(THREE_FACTORS, HS, std_lv=True, cross_loadings=True)
    minor = np.array([table.rows[index].origin == "cross_loading" for index in table.free_rows])
    plain = fitted(THREE_FACTORS, HS, std_lv=True).free
    tight = estimate(table, sample, (np.diag(1e9 * minor), np.zeros(len(minor))))
    np.testing.assert_allclose(tight.free[~minor], plain, atol=1e-4)


def test_a_model_with_nothing_free_has_a_likelihood():
    fit = fitted("x1 ~~ 1*x1\nx1 ~ 5*1\nd := 2", HS)
    assert fit.loglik == pytest.approx(-0.5 * (np.log(2 * np.pi) + (HS.x1 - 5) ** 2).sum())
    assert "Chi-square" in fit.summary()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"categories": {"x1": 3}}, "continuous items"),
        ({"group": "school", "approximate": ["loadings"]}, "Approximate invariance is a prior"),
        ({"cross_loadings": True}, "maximum likelihood cannot"),
    ],
)
def test_what_needs_a_prior_is_refused(options, message):
    with pytest.raises(ModelError, match=message):
        fitted(THREE_FACTORS, HS, **options)


def test_an_index_with_missing_values_predicts_the_refit():
    data = HS.assign(
        **{f"x{j}": HS[f"x{j}"].mask((HS.index * j) % 11 < 2) for j in (2, 3, 4, 6)}
    ).sample(frac=1, random_state=0)
    model = "f =~ x1 + x2 + x3\ng =~ x4 + x5 + x6"
    before = fitted(model, data)
    index = before.modification_indices().set_index(["lhs", "op", "rhs"])["mi"]
    after = fitted(model + "\nf =~ x5", data)
    assert index["f", "=~", "x5"] == pytest.approx(2 * (after.loglik - before.loglik), rel=0.15)
