"""Simulation-based calibration of every branch of the mixed models' templates.

python benchmarks/mixed_calibration.py [replications [case ...]]
"""

import sys

import numpy as np
import pandas as pd
from measure import timed

import bsem_stan as bs

FIXED = {"Intercept": bs.Normal(0.5, sd=1), "coefficient": bs.Normal(0, sd=0.5)}
PRIORS = FIXED | {"group_sd": bs.HalfNormal(sd=1)}
BOUNDED = PRIORS | {"x": bs.HalfNormal(sd=0.5), "group_sd": bs.Uniform(0, 2)}
SHAPE = {"shape": bs.Gamma(4, 1)}

# name: the number of rows, and the model
CASES = {
    "regression": (30, bs.Mixed("y ~ x * half", priors=FIXED)),
    "slopes": (30, bs.Mixed("y ~ x + (x | five)", priors=PRIORS)),
    "bounded": (30, bs.Mixed("y ~ x + (1 | five)", priors=BOUNDED)),
    "nested": (60, bs.Mixed("y ~ x + (1 | five) + (1 | ten)", priors=PRIORS)),
    "crossed": (30, bs.Mixed("y ~ x + (1 | five) + (1 | third)", known_se="se", priors=PRIORS)),
    "sampled": (210, bs.Mixed("y ~ x + (1 | five) + (1 | item)", priors=PRIORS)),
    "logit": (
        30,
        bs.Mixed("cbind(y, 5 - y) ~ half + (1 | five)", family="binomial", priors=PRIORS),
    ),
    "probit": (
        30,
        bs.Mixed("y ~ x + (1 | five)", family="bernoulli", link="probit", priors=PRIORS),
    ),
    "poisson": (40, bs.Mixed("y ~ x + (1 | five) + (1 | ten)", family="poisson", priors=PRIORS)),
    "negative-binomial": (
        30,
        bs.Mixed("y ~ half + (1 | five)", family="negative_binomial", priors=PRIORS | SHAPE),
    ),
    "many-effects": (520, bs.Mixed("y ~ x + (1 | two)", family="bernoulli", priors=PRIORS)),
}


def design(count: int) -> pd.DataFrame:
    """Return rows in nested groups of two, five and ten, which the other factors cross."""
    rng, row = np.random.default_rng(1), np.arange(count)
    nested = {"two": row // 2, "five": row // 5, "ten": row // 10}
    crossed = {"half": row % 2, "third": row % 3, "item": row % 41}
    values = {"x": rng.standard_normal(count), "se": rng.uniform(0.5, 1.5, count)}
    return pd.DataFrame(nested | crossed | values)


def study(name: str, replications: int) -> None:
    """Print the p-value of the test that a case's ranks are uniform."""
    rows, model = CASES[name]
    options = {"replications": replications, "workers": 1, "chains": 1, "draws": 390}
    result, spent = timed(lambda: bs.calibrate(model, design(rows), **options))
    verdict = "passed" if result.passed else "FAILED"
    print(f"{name}: {verdict}, p = {result.p_value:.3f}, {len(result.ranks)} fitted, {spent:.0f} s")


if __name__ == "__main__":
    for case in sys.argv[2:] or CASES:
        study(case, int(sys.argv[1]) if len(sys.argv) > 1 else 200)
