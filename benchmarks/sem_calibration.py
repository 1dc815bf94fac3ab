"""Simulation-based calibration of each branch of the continuous SEM template.

python benchmarks/sem_calibration.py [replications] [case ...]
"""

import sys

import numpy as np
import pandas as pd

import bsem_stan as bs

TWO = "f =~ a + b + c\ng =~ d + e + h"
SMALL = bs.Normal(0, var=0.01)
# Priors that keep the factors real, so that few simulated data sets are barely identified.
SPREADS = {"residual_sd": bs.Gamma(16, 20), "factor_sd": bs.Gamma(16, 16)}
PRIORS = SPREADS | {"loading": bs.Normal(0.9, sd=0.2), "factor_correlation": bs.LKJ(4)}
GROUPS = {"group": "group", "approximate": {"loadings": SMALL, "intercepts": SMALL}}
SCALAR = {"group": "group", "group_equal": ["loadings", "intercepts"]}

CASES = {
    "marker": (bs.CFA(TWO, priors=PRIORS), 100),
    "cross-loadings": (bs.CFA(TWO, cross_loadings=SMALL, priors=PRIORS), 100),
    "anchored": (bs.CFA(TWO, cross_loadings=SMALL, priors=PRIORS), 2000),
    "wishart": (bs.CFA(TWO, residual_covariances=bs.InverseWishart(60, 35), priors=PRIORS), 100),
    "total": (bs.CFA(TWO, residual_covariances=bs.InverseWishart(60, 35), priors=PRIORS), 2500),
    "lkj": (bs.CFA(TWO, residual_covariances=bs.LKJ(30), priors=PRIORS), 100),
    "total-lkj": (bs.CFA(TWO, residual_covariances=bs.LKJ(30), priors=PRIORS), 3500),
    "missing": (bs.CFA(TWO + "\na ~~ d + e", priors=PRIORS | {"residual_correlation": SMALL}), 100),
    "groups": (bs.CFA("f =~ a + b + c", priors=PRIORS, **GROUPS), 150),
    "scalar-missing": (bs.CFA("f =~ a + b + c + d", priors=PRIORS, **SCALAR), 150),
    "growth": (
        bs.Growth("i =~ 1*a + 1*b + 1*c + 1*d; s =~ 0*a + 1*b + c + 3*d", priors=PRIORS),
        100,
    ),
    "paths": (bs.SEM("f =~ a + b + c\nf ~ x\nd ~ f + x\ne ~ d", priors=PRIORS), 100),
}


def design(name, n):
    rng = np.random.default_rng(1)
    items = pd.DataFrame(rng.standard_normal((n, 6)), columns=list("abcdeh"))
    if name.endswith("missing"):
        items = items.mask(rng.random(items.shape) < 0.15)
    return items.assign(x=rng.normal(1, 1, n), group=np.arange(n) % 3)


def main(replications="200", *names):
    for name in names or CASES:
        model, n = CASES[name]
        result = bs.calibrate(
            model, design(name, n), replications=int(replications), workers=1, chains=1, draws=390
        )
        verdict = "passed" if result.passed else "FAILED"
        print(f"{name}: {verdict}, p = {result.p_value:.2f}, {len(result.ranks)} sets", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
