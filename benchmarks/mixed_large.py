"""CPU seconds of large mixed models under the defaults. The real data sets need R.

python benchmarks/mixed_large.py [case ...]
"""

import sys

import numpy as np
import pandas as pd
from measure import timed
from robustness import from_r

import bsem_stan as bs

# name: R expression for the data (None to simulate them), formula, family
CASES = {
    "nested": (None, "y ~ x + (1 | room) + (x | school)", "gaussian"),
    "crossed": (None, "y ~ x + (1 | rater) + (1 | item)", "gaussian"),
    "Chem97": ("mlmRev::Chem97", "score ~ gcsecnt + gender + (1 | school) + (1 | lea)", "gaussian"),
    "InstEval": ("lme4::InstEval", "y ~ service + (1 | s) + (1 | d) + (1 | dept)", "gaussian"),
    "VerbAgg": ("lme4::VerbAgg", "r2 ~ Anger + btype + situ + (1 | id) + (1 | item)", "bernoulli"),
    "guImmun": ("mlmRev::guImmun", "immun ~ kid2p + rural + (1 | comm/mom)", "bernoulli"),
}


def simulated(formula: str, rows: int = 100_000) -> pd.DataFrame:
    """Return rows in 10,000 rooms of 500 schools, crossed with 3,000 raters and 1,000 items."""
    rng, levels = np.random.default_rng(1), {"room": 10_000, "rater": 3000, "item": 1000}
    table = pd.DataFrame({name: rng.integers(size, size=rows) for name, size in levels.items()})
    table["school"], x = table["room"] // 20, rng.standard_normal(rows)
    eta = 0.5 * x
    for name in (name for name in table if f"| {name}" in formula):
        intercepts, slopes = rng.normal(0, [[0.8], [0.3]], (2, 10_000))[:, table[name]]
        eta += intercepts + (f"x | {name}" in formula) * slopes * x
    return table.assign(x=x, y=rng.normal(eta))


def measure(name: str) -> None:
    """Print the time of one case's fit, LOO and marginal likelihood."""
    source, formula, family = CASES[name]
    data = from_r(source)[0] if source else simulated(formula)
    model = bs.Mixed(formula, family=family)
    fit, spent = timed(lambda: model.fit(data, seed=1, engine="embedded", progress=False, cores=1))
    print(f"{name}: {fit.problem.structure.describe()}")
    print(f"  fit {spent:.1f}{'' if fit.converged else ' (NOT CONVERGED)'}", flush=True)
    for call in (fit.loo, fit.marginal_likelihood):
        result, spent = timed(call)
        print(f"  {call.__name__} {spent:.1f}: {result}".replace("\n", "; "), flush=True)


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        measure(case)
