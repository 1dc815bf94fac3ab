"""The two-level program and its NumPy twin, against each cluster's stacked normal density."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from support import assert_engines_agree, assert_readable

import bsem_stan as bs
from bsem_stan.inference.draws import Draws
from bsem_stan.sem.parameter_block import ParameterBlock
from bsem_stan.stan.density import Density, variables

FACTOR = "f =~ y1 + y2 + y3"
MIXED = "level: 1\nf =~ y1 + y2 + y3 + y4\nf ~ x\nlevel: 2\ng =~ z + y3 + y1 + y2\nv ~ g + w"
TWO = "f =~ y1 + y2 + y3\ng =~ y4 + y5 + y6"
SMALL = bs.Normal(0, var=0.01)


def both(block):
    return f"level: 1\n{block}\nlevel: 2\n{block}"


def pupils(seed=0, missing=0.0, clusters=40, largest=5):
    """Unequal clusters in shuffled rows, with variables of very different origins and units."""
    rng = np.random.default_rng(seed)
    school = rng.permutation(np.repeat(range(clusters), rng.integers(1, largest + 1, clusters)))
    n = len(school)

    def own(gaps=0.0):
        return np.where(rng.random(clusters) < gaps, np.nan, rng.normal(size=clusters))[school]

    ability, climate = rng.normal(size=n), own()
    frame = pd.DataFrame({"school": school, "x": 50 + 4 * rng.normal(size=n), "w": own() - 7})
    for i in range(1, 13):
        item = 3 * i + 2.0 ** (i % 5) * (ability + climate + rng.normal(size=n) + own())
        frame[f"y{i}"] = np.where(rng.random(n) < missing, np.nan, item)
    z, v = 100 + 30 * (climate + own(missing)), (climate + own(missing)) / 10
    return frame.assign(z=z, v=v, sector=np.where(school % 5 < 2, "private", "public"))


def stacked(problem, draw):
    """Yield each cluster's rows, matrices, residuals, and how both levels' parts make those."""
    within, between = problem.table.levels
    shared = np.array([[a == b for b in between.items] for a in within.items], dtype=float)
    own = [name for name in between.items if name not in within.items]
    frame = problem.data[problem.sample.cases.kept]
    for _, rows in frame.groupby("school", sort=False):
        group = problem.table.groups.index(rows.sector.iloc[0]) if problem.model.group else 0
        inner, outer = (layout.matrices(draw.matrix()[0], group) for layout in problem.layouts)
        values = np.append(rows[list(within.items)], rows[own].max())
        of_cluster = np.vstack(
            [np.tile(shared, (len(rows), 1)), np.eye(len(shared.T))[~shared.any(axis=0)]]
        )
        of_cases = np.eye(len(values), len(rows) * len(shared))
        x, w = (rows[list(level.covariates)].to_numpy(float) for level in (within, between))
        values -= of_cluster @ (outer.implied.intercept + outer.implied.slope @ w[0])
        values -= of_cases @ (inner.implied.intercept + x @ inner.implied.slope.T).ravel()
        seen = ~np.isnan(values)
        of_cases, of_cluster = of_cases[seen], of_cluster[seen]
        cov = of_cluster @ outer.implied.covariance @ of_cluster.T
        cov += of_cases @ np.kron(np.eye(len(rows)), inner.implied.covariance) @ of_cases.T
        yield rows, inner, outer, values[seen], cov, of_cases, of_cluster


def somewhere(problem):
    """Return a draw near the start, and the log-likelihood that the program gives it."""
    program = replace(problem.program, plain=None)
    full, prior = Density(program), Density(program.powered(0))
    point = full.point(program.inits[0]) + 0.05 * np.random.default_rng(0).normal(size=full.size)
    names = tuple(full._bridge.param_names(include_tp=True))
    stan = variables(names, full._bridge.param_constrain(point, include_tp=True)[None])
    draw = Draws(tuple(problem.parameters.index), problem.named_draws(stan, None)[0][None])
    return draw, full.gradient(point)[0] - prior.gradient(point)[0]


def assert_densities_agree(model, data):
    problem = model.bind(data)
    assert_readable(problem.program.code)
    draw, found = somewhere(problem)
    expected = [
        stats.multivariate_normal.logpdf(values, cov=cov)
        for _, _, _, values, cov, *_ in stacked(problem, draw)
    ]
    assert found == pytest.approx(sum(expected), abs=1e-5)
    assert problem.total_log_likelihood(draw)[0] == pytest.approx(sum(expected), abs=1e-7)
    np.testing.assert_allclose(problem.log_likelihood(draw, slice(None))[0], expected)
    np.testing.assert_allclose(problem.log_likelihood(draw, slice(3, 5))[0], expected[3:5])


MODELS = {
    "plain": bs.CFA(both(FACTOR), cluster="school"),
    "items of one level": bs.SEM(MIXED, cluster="school"),
    "groups": bs.SEM(MIXED, cluster="school", group="sector"),
    "own intercept priors": bs.SEM(
        MIXED, cluster="school", priors={"intercept": bs.Normal(0, sd=100)}
    ),
    "invariant groups": bs.CFA(
        both(FACTOR), cluster="school", group="sector", approximate={"loadings": SMALL}
    ),
    "singular and tied": bs.CFA(
        both("f =~ y1 + a*y2 + b*y3") + "\ny1 ~~ 0*y1\ny2 ~~ 0*y2\ny3 ~~ 0*y3", cluster="school"
    ),
    "split predictor": bs.SEM(
        "level: 1\ny1 ~ y2 + y4 + x\ny4 ~ x\nlevel: 2\ny1 ~ y2 + z\nz ~ w", cluster="school"
    ),
    "nothing shared": bs.SEM("level: 1\ny1 ~ x\nlevel: 2\nz ~ w", cluster="school"),
    "small-variance priors": bs.CFA(
        both(TWO),
        cluster="school",
        cross_loadings={"within": SMALL},
        residual_covariances={"between": bs.InverseWishart(30)},
    ),
    "correlated residuals": bs.CFA(
        both(TWO + "\ny1 ~~ y4\ny1 ~~ y5"), cluster="school", group="sector"
    ),
    "wide": bs.CFA(both("f =~ " + " + ".join(f"y{i}" for i in range(1, 13))), cluster="school"),
}


@pytest.mark.parametrize(
    ("name", "missing"),
    [(name, 0.1) for name in MODELS]
    + [(name, 0) for name in ("plain", "groups", "nothing shared")],
)
def test_the_program_has_each_clusters_normal_density(name, missing):
    data = pupils(missing=missing)
    assert_densities_agree(MODELS[name], data)


@settings(max_examples=6)
@given(st.integers(0, 999), st.sampled_from([0, 0.02, 0.3]), st.integers(3, 6))
def test_any_sizes_and_gaps_give_that_density(seed, missing, largest):
    assert_densities_agree(MODELS["groups"], pupils(seed, missing, 70, largest))


def density_of_free(problem, program, point):
    """Return the free parameters at a point, and the program's log density over them."""
    density, steps = Density(program), 1e-5 * np.eye(len(point))
    free, above, below = (
        problem.writer.free_values(density.outputs(point + shift))
        for shift in (0 * steps[:1], steps, -steps)
    )
    return free[0], density.gradient(point)[0] - np.linalg.slogdet((above - below) / 2e-5)[1]


@pytest.mark.parametrize(
    "priors",
    [
        bs.LKJ(4),
        bs.InverseWishart(15),
        {"within": bs.InverseWishart(15), "between": bs.LKJ(2)},
        {"within": bs.LKJ(4), "between": bs.InverseWishart(15)},
    ],
)
def test_sampling_the_within_covariance_leaves_the_density_as_it_is(priors):
    syntax = "level: 1\nf =~ y1 + y2 + y3 + y4\nf ~ x\nlevel: 2\nf =~ y1 + y2 + y3 + y4"
    data = pupils(missing=0.02, clusters=100, largest=20)
    problem = bs.SEM(syntax, cluster="school", residual_covariances=priors).bind(data)
    program = problem.program
    assert "L_whitened" in program.code
    assert_readable(program.code)
    point = Density(program).point(program.inits[0])
    point += 0.02 * np.random.default_rng(0).normal(size=len(point))
    free, found = density_of_free(problem, program, point)
    plain = ParameterBlock(problem.coordinates, problem.wishart_scales)
    point = Density(program.plain).point(plain.start(problem.coordinates.stan_values(free)))
    same, expected = density_of_free(problem, program.plain, point)
    np.testing.assert_allclose(same, free, atol=1e-6)
    assert found == pytest.approx(expected, abs=1e-4)


def test_complete_data_need_only_statistics_by_cluster_size():
    data = MODELS["plain"].bind(pupils(clusters=5000)).program.data
    assert data["N_kinds"] == 5
    assert data["N_units"] <= 40


@pytest.mark.parametrize(("name", "missing"), [("small-variance priors", 0), ("groups", 0.1)])
def test_the_engines_agree(name, missing, cmdstan):
    program = MODELS[name].bind(pupils(missing=missing)).program
    assert_engines_agree(program, cmdstan)


def test_factor_scores_have_the_conditional_means_and_variances():
    problem = MODELS["groups"].bind(pupils(missing=0.1))
    draw, _ = somewhere(problem)
    means, variances = np.full((2, len(problem.data), 2), np.nan)
    for rows, inner, outer, values, cov, of_cases, of_cluster in stacked(problem, draw):
        each = np.eye(len(rows))
        crosses = (
            of_cases @ np.kron(each, inner.lambda_ @ inner.latent.covariance[:, :1]),
            of_cluster @ outer.lambda_ @ outer.latent.covariance[:, :1],
        )
        for level, (model, cross, x) in enumerate(
            zip((inner.latent, outer.latent), crosses, (rows.x, rows.w), strict=True)
        ):
            slopes = np.linalg.solve(cov, cross)
            means[rows.index, level] = model.intercept[0] + model.slope[0, 0] * x + values @ slopes
            variances[rows.index, level] = model.covariance[0, 0] - (cross * slopes).sum(axis=0)
    np.testing.assert_allclose(next(problem.factor_draws(draw, problem.data, None)), means)
    count = 300
    drawn = problem.factor_draws(draw.take([0] * count), problem.data, np.random.default_rng(0))
    scores = (np.array(list(drawn)) - means) / np.sqrt(variances)
    assert np.nanmax(np.abs(scores.mean(axis=0))) < 4.5 / np.sqrt(count)
    np.testing.assert_allclose(np.nanmean(scores**2, axis=(0, 1)), 1, atol=4 * np.sqrt(2 / 9000))


def test_simulated_clusters_have_that_density():
    problem = MODELS["groups"].bind(pupils(missing=0.1, clusters=200))
    draw, _ = somewhere(problem)
    data = problem.simulate(draw, np.random.default_rng(0))
    assert data.isna().equals(problem.data.isna())
    clusters = stacked(problem.model.bind(data), draw)
    white = np.concatenate([np.linalg.solve(np.linalg.cholesky(c[4]), c[3]) for c in clusters])
    assert stats.kstest(white, "norm").pvalue > 1e-3
    assert abs(white.var() - 1) < 4 * np.sqrt(2 / len(white))
