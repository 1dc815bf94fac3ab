import numpy as np
import pytest
from mixed_support import simulated

import bsem_stan as bs

ROWS = simulated().assign(site="only", twice=lambda rows: 2 * rows.x, ward=lambda r: r.room + 1)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y = x", {}, "looks like"),
        ("y ~ x + 1 | g", {}, "in parentheses"),
        ("y ~ x + (1 | g", {}, "parentheses"),
        ("y ~ x + (0 | g)", {}, "intercept or a slope"),
        ("y ~ y", {}, "both the outcome"),
        ("y ~ x", {"family": "poison"}, "Did you mean 'poisson'"),
        ("y ~ x", {"link": "probit"}, "no link"),
        ("y ~ x", {"family": "poisson", "known_se": "se"}, "Gaussian"),
        ("cbind(a, b) ~ x", {}, "family='binomial'"),
    ],
)
def test_a_bad_model_is_refused_without_data(formula, options, message):
    with pytest.raises(bs.ModelError, match=message):
        bs.Mixed(formula, **options)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x + twice + (1 | room)", {}, "rank deficient: 'twice'"),
        ("y ~ x + (1 | site)", {}, "'site' has one level"),
        ("y ~ x + (1 | row)", {}, r"\(1 \| row\) has 150 effects for 150 rows"),
        ("passed ~ (1 | row)", {"family": "bernoulli"}, "150 effects"),
        ("y ~ (1 | room) + (1 | ward)", {}, "same groups"),
        ("y ~ (1 | room) + (x | room)", {}, "repeat an effect"),
        ("y ~ (1 | rooms)", {}, "Did you mean 'room'"),
        ("f ~ x", {}, "'f' must hold numbers"),
        ("y ~ x", {"family": "poisson"}, "whole numbers"),
        ("wins ~ x", {"family": "binomial"}, "cbind"),
        ("cbind(wins, 1 - wins) ~ x", {"family": "binomial"}, "whole numbers"),
        ("y ~ x", {"known_se": "w"}, "positive"),
        ("y ~ x", {"priors": {"group_sd": bs.Exponential(1)}}, "Valid keys"),
        ("y ~ (x | room)", {"priors": {"group_correlation": bs.Beta(2, 2)}}, "LKJ"),
    ],
)
def test_bad_data_are_refused_before_any_program(formula, options, message):
    with pytest.raises((bs.DataError, bs.ModelError), match=message):
        bs.Mixed(formula, **options).bind(ROWS)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (bs.Mixed("count ~ x", family="poisson"), {}, "Gaussian"),
        (bs.Mixed("y ~ x"), {"adjust": "kenward"}, "Did you mean 'kenward-roger'"),
        (bs.Mixed("y ~ x"), {"reml": False, "adjust": "kenward-roger"}, "defined for REML"),
        (bs.Mixed("y ~ f + (1 | f)"), {}, "fixed or as random"),
        (bs.Mixed("twice ~ x"), {}, "exactly"),
        (bs.Mixed("ward ~ x + (1 | room)"), {}, "exactly"),
    ],
)
def test_fit_ml_refuses_what_it_cannot_estimate(model, options, message):
    with pytest.raises((bs.DataError, bs.ModelError), match=message):
        model.fit_ml(ROWS, **options)


def test_too_many_sampled_effects_are_refused():
    rows = {"y": np.arange(100_001) % 3, "id": np.arange(100_001)}
    with pytest.raises(bs.DataError, match="100,001 effects of 'id', and the limit is 100,000"):
        bs.Mixed("y ~ (1 | id)", family="poisson").fit(rows)


def test_an_unknown_term_lists_the_known_ones():
    with pytest.raises(bs.ModelError, match=r"'z' is not a fixed term.*'f\[T.b\]'"):
        bs.Mixed("y ~ f").fit_ml(ROWS).test(["z"])
