"""Simulated designs for the mixed-model tests, and their algebra done on n-by-n matrices."""

import json

import numpy as np
import pandas as pd
from support import DATA

import bsem_stan as bs
from bsem_stan.inference.draws import Draws
from bsem_stan.stan.density import variables


def peers():
    return json.loads((DATA / "mixed" / "peers.json").read_text())


def simulated(n=150, seed=0):
    """Return unbalanced rows: `pupil` within `room` within `school`, crossed with the rest."""
    rng = np.random.default_rng(seed)
    pupil, rater, item = (rng.integers(levels, size=n) for levels in (48, 4, 45))
    x, se = rng.normal(1, 1, n), rng.uniform(0.5, 1.5, n)
    eta = 0.3 * x + 0.6 * rng.normal(size=48)[pupil] + 0.5 * rng.normal(size=4)[rater]
    eta += rng.normal(size=12)[pupil // 4] * (0.5 + 0.3 * x) + 0.4 * rng.normal(size=45)[item]
    trials = rng.integers(1, 9, n)
    return pd.DataFrame(
        {
            "pupil": pupil,
            "room": pupil // 4,
            "school": pupil // 12,
            "rater": rater,
            "item": item,
            "row": np.arange(n),
            "x": x,
            "w": rng.normal(size=n),
            "f": rng.choice(list("abc"), n),
            "se": se,
            "y": 10 + eta + rng.normal(0, se),
            "passed": (eta + rng.normal(size=n) > 0).astype(int),
            "trials": trials,
            "wins": rng.binomial(trials, 1 / (1 + np.exp(-eta))),
            "count": rng.negative_binomial(4, 4 / (4 + trials * np.exp(eta))),
        }
    )


GAUSSIAN = {
    "regression": bs.Mixed("y ~ x * f + offset(w)"),
    "no fixed effects": bs.Mixed("y ~ 0 + (1 | room)"),
    "slopes": bs.Mixed("y ~ x + (x + w | room)"),
    "merged levels": bs.Mixed("y ~ 1 + (1 | pupil)"),
    "nested": bs.Mixed("y ~ x + (1 | pupil) + (x | room) + (w || school)"),
    "crossed": bs.Mixed("y ~ x + (x | room) + (w | rater)"),
    "crossed known": bs.Mixed("y ~ x + (1 | row) + (1 | rater) + (1 | school)", known_se="se"),
    "sampled": bs.Mixed("y ~ x + (1 | room/pupil) + (1 | item) + (x | rater)"),
    "far slope": bs.Mixed("y ~ I(x + 2000) + (I(x + 2000) | room)"),
    "bounded": bs.Mixed(
        "y ~ x + w + (1 | room)",
        priors={
            "x": bs.HalfNormal(sd=1),
            "w": bs.Uniform(-1, 2),
            "group_precision": bs.Gamma(3, 2),
            "residual_variance": bs.InverseGamma(3, 2),
        },
    ),
}
COUNTS = {
    "logit": bs.Mixed(
        "cbind(wins, trials - wins) ~ x + (x | room) + (1 | rater)", family="binomial"
    ),
    "probit": bs.Mixed("passed ~ x + (1 | room)", family="bernoulli", link="probit"),
    "poisson": bs.Mixed("count ~ x + offset(log(trials)) + (1 | row)", family="poisson"),
    "negative binomial": bs.Mixed("count ~ x + offset(log(trials))", family="negative_binomial"),
    "nested counts": bs.Mixed(
        "count ~ f + (1 | pupil) + (x | room) + (1 | school)", family="poisson"
    ),
    "logit cells": bs.Mixed("cbind(wins, trials - wins) ~ f + (1 | rater)", family="binomial"),
    "poisson cells": bs.Mixed("count ~ f + offset(log(trials))", family="poisson"),
    "negative binomial cells": bs.Mixed("count ~ f + (1 | rater)", family="negative_binomial"),
}


def named_at(problem, density, point):
    """Return the named draw at one unconstrained point."""
    bridge = density._bridge
    row = bridge.param_constrain(point, include_tp=True)
    stan = variables(tuple(bridge.param_names(include_tp=True)), row[None])
    values, latent = problem.named_draws(stan, None)
    latent = {name: array[None] for name, array in latent.items()}
    return Draws(tuple(problem.parameters.index), values[None], latent)


def dense(structure, sample, integrated):
    """Return the first draw's mean and covariance matrix of y, with some factors integrated."""
    mean = structure.fixed.offset + structure.fixed.matrix @ sample.beta[0]
    covariance = np.diag((sample.dispersion[0] * structure.row_scale) ** 2)
    for factor in structure.factors:
        if factor in integrated:
            scaled = factor.matrix @ sample.roots[factor][0]
            covariance += (scaled @ scaled.T) * (factor.codes[:, None] == factor.codes)
        else:
            mean = mean + (factor.matrix * sample.effects[factor][0][factor.codes]).sum(axis=1)
    return mean, covariance
