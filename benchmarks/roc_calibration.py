"""Simulation-based calibration of each form of BROC.

python benchmarks/roc_calibration.py 200 [form ...]
"""

import sys

import numpy as np
import pandas as pd

import bsem_stan as bs

TESTS = ["a", "b", "c"]
FORMS = {
    "dependent tests": bs.BROC(tests=TESTS, population="site", dependence=[("a", "b")]),
    "classic": bs.BROC("y", shape="normal", prevalence="~ age"),
    "skewed": bs.BROC("y"),
    "skewed score and a test": bs.BROC("score", tests="a", lower="score"),
    "correlated, partly verified": bs.BROC(
        ["y", "z"], shape="normal", dependence=True, covariates="~ age", reference="known"
    ),
}


def design(n: int = 60) -> pd.DataFrame:
    """Return rows whose covariates, missing cells and scales the replications keep."""
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            **{name: rng.normal(size=n) for name in ("y", "z")},
            **{name: rng.integers(2, size=n) for name in (*TESTS, "site")},
            "age": rng.normal(50, 10, n),
            "score": rng.integers(5, size=n),
            "known": np.where(np.arange(n) < n / 2, np.arange(n) % 2, np.nan),
        }
    )


if __name__ == "__main__":
    replications = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    for name in sys.argv[2:] or FORMS:
        result = bs.calibrate(
            FORMS[name], design(), replications=replications, seed=1, workers=1, chains=1, draws=390
        )
        print(f"{name}: passed {result.passed}, p = {result.p_value:.3f}", flush=True)
