"""The classic BROC model beside JAGS, and the cost of binary tests by the number of rows.

python benchmarks/roc_speed.py           (needs Rscript with rjags)
python benchmarks/roc_speed.py 1000000   (each call on so many values of one marker)
"""

import io
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from measure import SEEDS, ess_rate, timed
from scipy.special import expit

import bsem_stan as bs
from bsem_stan.inference.convergence import convergence

UNIT = bs.Normal(0, sd=1)
CLASSIC = bs.BROC(
    "score",
    shape="normal",
    prevalence="~ x",
    priors={
        "mean": UNIT,
        "shift": bs.HalfNormal(sd=1),
        "precision": bs.Gamma(0.001, 0.001),
        "Intercept": UNIT,
        "x": UNIT,
    },
)
JAGS = """
suppressMessages(library(rjags))
data <- as.list(read.csv("data.csv"))
code <- "model {
  for (i in 1:length(x)) {
    case[i] ~ dbern(ilogit(eta + psi * x[i]))
    score[i] ~ dnorm(alpha + beta * case[i], tau)
  }
  alpha ~ dnorm(0, 1)
  beta ~ dnorm(0, 1) T(0,)
  eta ~ dnorm(0, 1)
  psi ~ dnorm(0, 1)
  tau ~ dgamma(0.001, 0.001)
}"
seeds <- lapply(1:4, function(seed) list(.RNG.name = "base::Mersenne-Twister", .RNG.seed = seed))
spent <- system.time({
  model <- jags.model(textConnection(code), data, seeds, 4, n.adapt = 500, quiet = TRUE)
  draws <- coda.samples(model, c("alpha", "beta", "eta", "psi", "tau"), 1000, progress.bar = "none")
})
write.csv(cbind(as.matrix(draws), seconds = sum(spent[1:2])), row.names = FALSE)
"""


def scores(n: int) -> pd.DataFrame:
    """Return data like `broc_sim_500`."""
    rng = np.random.default_rng(n)
    x = rng.normal(size=n)
    case = rng.random(n) < expit(-0.7 + 1.2 * x)
    return pd.DataFrame({"score": rng.normal(-0.3 + 1.4 * case, 0.7), "x": x})


def jags_rate(data: pd.DataFrame) -> float:
    """Return JAGS's smallest bulk ESS per CPU second."""
    with tempfile.TemporaryDirectory() as folder:
        data.to_csv(Path(folder) / "data.csv", index=False)
        output = subprocess.check_output(["Rscript", "-"], input=JAGS, cwd=folder, text=True)
    draws = pd.read_csv(io.StringIO(output))
    seconds = draws.pop("seconds")[0]
    return convergence(draws.to_numpy().reshape(4, 1000, -1)).ess_bulk.min() / seconds


def binary_seconds(n: int) -> float:
    """Return the median CPU seconds of fitting three tests to n rows."""
    rng = np.random.default_rng(n)
    case = rng.random((n, 1)) < 0.3
    data = pd.DataFrame(1 * (rng.random((n, 3)) < np.where(case, 0.85, 0.1)), columns=list("abc"))
    model = bs.BROC(tests=list("abc"))
    return np.median([timed(lambda seed=seed: model.fit(data, seed=seed))[1] for seed in SEEDS])


def each_call(n: int) -> None:
    """Print the CPU seconds of each call on n values of a skewed marker."""
    rng = np.random.default_rng(n)
    case = rng.random(n) < 0.3
    data = pd.DataFrame({"score": rng.lognormal(2 * case, 0.5), "case": case})
    fit, spent = timed(lambda: bs.BROC("score").fit(data, seed=1, cores=1, progress=False))
    print(f"bs.roc {timed(lambda: bs.roc(data, 'score', 'case'))[1]:.1f}\nfit {spent:.1f}")
    for call in (fit.summary, fit.class_probabilities, fit.marginal_likelihood, fit.dic, fit.loo):
        print(f"{call.__name__} {timed(call)[1]:.1f}", flush=True)


def beside_jags() -> None:
    """Print the cost of binary tests, and the classic model's rate beside JAGS's."""
    for n in (100, 1_000_000):
        print(f"Three tests, {n:,} rows: {binary_seconds(n):.2f} CPU seconds", flush=True)
    for n in (500, 5000):
        ours, theirs = ess_rate(CLASSIC, scores(n)), jags_rate(scores(n))
        print(
            f"n = {n}: {ours:.0f} ESS/s, JAGS {theirs:.1f}, ratio {ours / theirs:.0f}", flush=True
        )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        each_call(int(sys.argv[1]))
    else:
        beside_jags()
