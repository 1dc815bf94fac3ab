"""The Stan programs and their NumPy counterparts, against n-by-n algebra and SciPy."""

import numpy as np
import pytest
from mixed_support import COUNTS, GAUSSIAN, dense, named_at, simulated
from numpy.testing import assert_allclose
from scipy import integrate, special, stats
from support import assert_engines_agree, assert_readable, dataset

import bsem_stan as bs
from bsem_stan.mixed.posterior import Sample
from bsem_stan.stan.density import Density

pytestmark = pytest.mark.filterwarnings("error:stanli")
ROWS = simulated()
MODELS = GAUSSIAN | COUNTS


def somewhere(model):
    """Return a problem, a draw away from the start, and the program's log-likelihood there."""
    problem = model.bind(ROWS)
    on, off = (Density(problem.program.powered(power)) for power in (1, 0))
    noise = np.random.default_rng(1).standard_normal(on.size)
    point = on.point(on.program.inits[0]) + 0.3 * noise
    return problem, named_at(problem, on, point), on.gradient(point)[0] - off.gradient(point)[0]


@pytest.mark.parametrize(
    ("name", "plan"),
    [("nested", (3, 0, 0)), ("crossed", (1, 1, 0)), ("sampled", (2, 0, 2)), ("logit", (0, 0, 2))],
)
def test_the_plan_follows_the_design(name, plan):
    assert tuple(map(len, vars(MODELS[name].bind(ROWS).plan).values())) == plan


def test_a_balanced_design_costs_the_same_for_any_number_of_groups():
    data = bs.Mixed("Reaction ~ Days + (Days | Subject)").bind(dataset("sleepstudy")).program.data
    assert data["G"] == 6
    assert data["multiplicity"].sum() == pytest.approx(18)


@pytest.mark.parametrize("name", GAUSSIAN)
def test_the_gaussian_likelihood_is_the_multivariate_normal(name):
    problem, draw, ours = somewhere(GAUSSIAN[name])
    structure, plan = problem.structure, problem.plan
    mean, covariance = dense(structure, Sample.of(draw, structure), plan.nested + plan.crossed)
    expected = stats.multivariate_normal(mean, covariance).logpdf(structure.y)
    assert_allclose([ours, *problem.total_log_likelihood(draw)], expected, rtol=1e-8)


def scipy_density(name, rows, eta, draw):
    return {
        "logit": lambda: stats.binom.logpmf(rows.wins, rows.trials, special.expit(eta)),
        "probit": lambda: stats.bernoulli.logpmf(rows.passed, special.ndtr(eta)),
        "poisson": lambda: stats.poisson.logpmf(rows["count"], np.exp(eta)),
        "nested counts": lambda: stats.poisson.logpmf(rows["count"], np.exp(eta)),
        "negative binomial": lambda: stats.nbinom.logpmf(
            rows["count"], draw["shape"], draw["shape"] / (draw["shape"] + np.exp(eta))
        ),
    }[name.removesuffix(" cells")]()


@pytest.mark.parametrize("name", COUNTS)
def test_the_other_likelihoods_are_scipys(name):
    problem, draw, ours = somewhere(COUNTS[name])
    eta, _ = dense(problem.structure, Sample.of(draw, problem.structure), ())
    expected = scipy_density(name, ROWS, eta, draw).sum()
    assert_allclose([ours, *problem.total_log_likelihood(draw)], expected, rtol=1e-9)


@pytest.mark.parametrize("name", ["sampled", "logit", "slopes", "nested counts"])
def test_the_guided_coordinates_leave_the_density_unchanged(name):
    """Both forms, divided by their Jacobians, must be one density of the named values."""
    problem = MODELS[name].bind(ROWS.iloc[:90])
    remainders, target = [], None
    for program in (problem.program, problem.program.powered(1)):
        density = Density(program)
        point = density.point(program.inits[0])

        def named(point, density=density):
            draw = named_at(problem, density, point)
            return np.concatenate([draw.values.ravel(), *(a.ravel() for a in draw.latent.values())])

        target = named(point + 0.1) if target is None else target
        for _ in range(8):
            steps = 1e-5 * np.eye(density.size)
            jacobian = np.array([named(point + h) - named(point - h) for h in steps]).T / 2e-5
            point = point + np.linalg.solve(jacobian, target - named(point))
        remainders.append(density.gradient(point)[0] - np.linalg.slogdet(jacobian)[1])
    assert remainders[0] == pytest.approx(remainders[1], abs=1e-5)


@pytest.mark.parametrize("name", ["slopes", "nested", "crossed", "crossed known", "sampled"])
def test_group_effects_are_drawn_from_their_exact_distribution(name):
    problem, draw, _ = somewhere(GAUSSIAN[name])
    structure, count = problem.structure, 4000
    integrated = problem.plan.nested + problem.plan.crossed
    drawn = problem.with_effects(draw.take([0] * count), np.random.default_rng(2))
    mean, covariance = dense(structure, drawn, integrated)
    # The sum over factors tests their joint distribution: it is the signal in y = signal + noise.
    noise = np.diag((drawn.dispersion[0] * structure.row_scale) ** 2)
    gain = (covariance - noise) @ np.linalg.inv(covariance)
    sd = np.sqrt(np.diag(gain @ noise))
    eta = drawn.predictor(structure, slice(None))
    error = (eta.mean(axis=0) - mean - gain @ (structure.y - mean)) / sd
    assert np.abs(error).max() < 4.5 / np.sqrt(count)
    assert_allclose(eta.std(axis=0), sd, rtol=4.5 / np.sqrt(2 * count))


@pytest.mark.parametrize("name", ["regression", "slopes", "nested", "crossed known", "sampled"])
def test_a_left_out_row_is_predicted_from_the_others(name):
    problem, draw, _ = somewhere(GAUSSIAN[name])
    mean, covariance = dense(problem.structure, problem._sample(draw), problem.plan.nested[:1])
    precision = np.linalg.inv(covariance)
    sd = np.diag(precision) ** -0.5
    expected = stats.norm.logpdf(sd**2 * (precision @ (problem.structure.y - mean)), scale=sd)
    assert_allclose(problem.log_likelihood(draw, slice(20, 70))[0], expected[20:70], rtol=1e-7)


@pytest.mark.parametrize(
    ("name", "group", "inside"),
    [
        ("slopes", "group", ["room"]),
        ("nested", "school", ["pupil", "room", "school"]),
        ("nested", "room", ["pupil", "room"]),
        ("crossed known", "rater", ["row", "rater"]),
    ],
)
def test_a_left_out_group_has_its_marginal_density(name, group, inside):
    problem, draw, _ = somewhere(GAUSSIAN[name])
    structure, by_group = problem.structure, problem.leaving_out(group)
    integrated = [factor for factor in structure.factors if factor.name in inside]
    mean, covariance = dense(structure, problem._sample(draw), integrated)
    members = (ROWS[inside[-1]].to_numpy() == level for level in (1, 2))
    expected = [
        stats.multivariate_normal(mean[at], covariance[at][:, at]).logpdf(structure.y[at])
        for at in members
    ]
    assert_allclose(by_group.log_likelihood(draw, slice(1, 3))[0], expected)
    assert by_group.units()[0] == f"level of {inside[-1]}"


@pytest.mark.parametrize(
    ("name", "unit", "column"), [("probit", "room", "room"), ("poisson", "row", "row")]
)
def test_a_left_out_unit_of_counts_has_its_effect_integrated(name, unit, column):
    problem = COUNTS[name].bind(ROWS)
    density = Density(problem.program)
    draw = named_at(problem, density, density.point(problem.program.inits[0]))
    structure, sd = problem.structure, draw[f"sd(Intercept | {column})"][0]
    eta, _ = dense(structure, Sample.of(draw, structure), structure.factors)
    effects, expected = np.linspace(-7 * sd, 7 * sd, 801), []
    for level in range(3):
        at = ROWS[column].to_numpy() == level
        logs = scipy_density(name, ROWS[at], eta[at] + effects[:, None], draw).sum(axis=1)
        expected.append(integrate.simpson(np.exp(logs) * stats.norm.pdf(effects, 0, sd), x=effects))
    ours = problem.leaving_out(unit).log_likelihood(draw, slice(0, 3))[0]
    assert_allclose(ours, np.log(expected), atol=1e-3)


@pytest.mark.parametrize("name", ["probit", "nested counts"])
def test_a_row_of_counts_can_be_predicted_from_the_rest_of_its_level(name):
    rows = ROWS.assign(count=ROWS["count"].where(ROWS.row != 1, 400))  # far from its level's others
    problem = COUNTS[name].bind(rows)
    density = Density(problem.program)
    draw = named_at(problem, density, density.point(problem.program.inits[0]))
    structure, finest = problem.structure, problem.plan.sampled[-1]
    eta, _ = dense(structure, Sample.of(draw, structure), [finest])
    sd, chosen, expected = draw[finest.sd_names[0]][0], np.arange(0, 150, 7) + 1, []
    effects = np.linspace(-12 * sd, 12 * sd, 4001)[:, None]
    for row in chosen:
        at = finest.codes == finest.codes[row]
        logs = scipy_density(name, rows[at], eta[at] + effects, draw)
        without = logs[:, np.flatnonzero(at) != row].sum(axis=1) - (effects[:, 0] / sd) ** 2 / 2
        whole = without + logs[:, at[:row].sum()]
        expected.append(special.logsumexp(whole) - special.logsumexp(without))
    assert_allclose(problem.steadier_log_likelihood(draw, chosen)[0], expected, atol=1e-3)


def test_rows_that_share_their_predictors_cost_as_much_as_one():
    model = COUNTS["negative binomial cells"]
    assert model.bind(ROWS).program.data["N"] == len(ROWS.groupby(["f", "rater"]))


@pytest.mark.parametrize("name", MODELS)
def test_programs_are_readable_and_hold_nothing_from_the_data(name):
    assert_readable(MODELS[name].stan_code(ROWS))
    other = simulated(seed=1)
    assert MODELS[name].bind(ROWS).program.code == MODELS[name].bind(other).program.code


@pytest.mark.parametrize(
    "model",
    [
        GAUSSIAN["regression"],
        GAUSSIAN["sampled"]
        .with_prior("x", bs.HalfNormal(sd=1))
        .with_prior("group_sd", bs.Uniform(0, 9)),
        bs.Mixed("y ~ x + (x | room) + (w | rater)", known_se="se"),
        COUNTS["logit"],
        COUNTS["probit"],
        COUNTS["negative binomial"],
        COUNTS["nested counts"],
    ],
    ids=lambda model: model.formula,
)
def test_the_engines_agree(model, cmdstan):
    assert_engines_agree(model.bind(ROWS).program, cmdstan)
