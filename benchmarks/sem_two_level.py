"""Two-level SEM: speed, calibration and the PPP's error rates.

    python benchmarks/sem_two_level.py speed | ppp | calibration [REPLICATIONS] [CASE ...]

`speed` compares the `Demo.twolevel` model with PLAIN below: the same posterior, written cluster
by cluster with the random intercepts integrated out, and run by CmdStan with its defaults.
"""

import sys
import warnings

import numpy as np
import pandas as pd
from measure import dataset, ess_rate, timed

import bsem_stan as bs
from bsem_stan.inference.convergence import convergence
from bsem_stan.stan import engines

DEMO = """
level: 1
  fw =~ y1 + y2 + y3
  fw ~ x1 + x2 + x3
level: 2
  fb =~ y1 + y2 + y3
  fb ~ w1 + w2
"""

CALIBRATED = {  # the largest cluster; whether there are gaps and an item of the cluster; settings
    "complete": (8, False, {}),
    "missing": (8, True, {}),
    "groups": (8, True, {"group": "sector", "group_equal": ["loadings"]}),
    "within-lkj": (120, False, {"residual_covariances": {"within": bs.LKJ(10)}}),
}

PLAIN = """
data {
  int N, J;
  array[J] int n;
  matrix[N, 3] y, x; // sorted by cluster
  matrix[J, 2] w;
}
parameters {
  vector[2] loading_w, loading_b, slope_b;
  vector[3] slope_w, nu;
  vector<lower=0>[4] sd_w, sd_b; // three residuals, then the factor
}
model {
  append_row(loading_w, loading_b) ~ normal(0, 2);
  append_row(slope_w, slope_b) ~ normal(0, 3);
  nu ~ normal(0, 2.5);
  append_row(sd_w, sd_b) ~ normal(0, 2);
  vector[3] l_w = append_row(1, loading_w);
  vector[3] l_b = append_row(1, loading_b);
  matrix[3, 3] Sigma_w = add_diag(square(sd_w[4]) * l_w * l_w', square(sd_w[1:3]));
  matrix[3, 3] Sigma_b = add_diag(square(sd_b[4]) * l_b * l_b', square(sd_b[1:3]));
  matrix[3, 3] Omega = inverse_spd(Sigma_w);
  target += -0.5 * (N - J) * log_determinant_spd(Sigma_w);
  int first = 1;
  for (j in 1:J) {
    matrix[n[j], 3] r = block(y, first, 1, n[j], 3) - block(x, first, 1, n[j], 3) * slope_w * l_w';
    row_vector[3] r_mean = rep_row_vector(inv(n[j]), n[j]) * r;
    target += -0.5 * sum(Omega .* (crossprod(r) - n[j] * r_mean' * r_mean));
    r_mean ~ multi_normal(nu + l_b * (w[j] * slope_b), Sigma_b + Sigma_w / n[j]);
    first += n[j];
  }
}
"""


def speed() -> None:
    """Print the smallest bulk ESS per CPU second, warm-up included and compiling not."""
    data = dataset("sem/demo_twolevel").sort_values("cluster")
    clusters = data.groupby("cluster")
    given = {
        "N": len(data),
        "J": clusters.ngroups,
        "n": clusters.size().to_numpy(),
        "y": data[["y1", "y2", "y3"]].to_numpy(),
        "x": data[["x1", "x2", "x3"]].to_numpy(),
        "w": clusters[["w1", "w2"]].first().to_numpy(),
    }
    ours = ess_rate(bs.SEM(DEMO, cluster="cluster"), data, cores=1)
    print(f"bsem_stan, embedded: {ours:.0f} ESS per CPU second", flush=True)
    program = engines.choose("cmdstan").model(PLAIN)
    run, spent = timed(lambda: program.sample(given, chains=1, seed=1, show_progress=False))
    draws = run.draws()[..., len(run.method_variables()) :].swapaxes(0, 1)
    plain = convergence(draws).ess_bulk.min() / spent
    print(f"Cluster by cluster, CmdStan: {plain:.1f}. Ratio: {ours / plain:.0f}")


def report_calibration(
    name: str, model: bs.SEM, design: pd.DataFrame, replications: int, draws: int
) -> None:
    """Run simulation-based calibration with one short chain a data set, and print the result."""
    options = {"workers": 1, "chains": 1, "draws": draws, "progress": False}
    result, spent = timed(lambda: bs.calibrate(model, design, replications=replications, **options))
    print(
        f"{name}: {'passed' if result.passed else 'FAILED'}, p = {result.p_value:.2f} "
        f"(smallest unadjusted {result.table['p'].min():.3f} of {len(result.table)}), "
        f"{len(result.ranks)} sets, {spent:.0f} s",
        flush=True,
    )


def calibration(replications: int = 200, *names: str) -> None:
    """Calibrate each of CALIBRATED on 25 clusters of unequal size, with a covariate."""
    priors = {"loading": bs.Normal(1, sd=0.3), "regression": bs.Normal(0, sd=0.5)}
    priors |= dict.fromkeys(["residual_sd", "factor_sd"], bs.Gamma(8, 10))
    syntax = "level: 1\nf =~ y1 + y2 + y3\nf ~ x\nlevel: 2\nf =~ y1 + y2 + y3"
    for name in names or CALIBRATED:
        (largest, gaps, options), rng = CALIBRATED[name], np.random.default_rng(0)
        school = np.repeat(range(25), rng.integers(1, largest + 1, 25))
        design = pd.DataFrame({"school": school, "x": rng.normal(2, 1, len(school))})
        model = bs.SEM(syntax + " + z" * gaps, cluster="school", priors=priors, **options)
        data = model.scaffold(design.assign(sector=school % 2), rng)
        if gaps:
            data[["y1", "y2"]] = data[["y1", "y2"]].mask(rng.random((len(data), 2)) < 0.15)
            data["z"] = data["z"].mask(school < 3)
        report_calibration(name, model, data, replications, draws=390)


def questionnaire(rng: np.random.Generator, within: float, between: float) -> pd.DataFrame:
    """Draw 50 clusters of 10 with an ICC of 0.2, and standardised cross-loadings on y4."""

    def part(count: int, cross: float) -> np.ndarray:
        loadings = np.kron(np.eye(2), np.full((3, 1), 0.7))
        loadings[3] = [cross, 0.5] if cross else loadings[3]
        common = loadings @ np.array([[1, 0.3], [0.3, 1]]) @ loadings.T
        np.fill_diagonal(common, 1)
        return rng.multivariate_normal(np.zeros(6), common, count)

    school = np.repeat(range(50), 10)
    y = np.sqrt(0.8) * part(500, within) + np.sqrt(0.2) * part(50, between)[school]
    return pd.DataFrame(y, columns=[f"y{i}" for i in range(1, 7)]).assign(school=school)


def ppp() -> None:
    """Print how often each PPP is under 0.05."""
    block = "f =~ y1 + y2 + y3\ng =~ y4 + y5 + y6"
    model = bs.CFA(f"level: 1\n{block}\nlevel: 2\n{block}", cluster="school", std_lv=True)
    warnings.simplefilter("ignore", bs.ConvergenceWarning)  # short chains are enough for a PPP
    conditions = {
        "true model": (0, 0, 80),
        "cross-loading at both levels": (0.5, 0.5, 40),
        "cross-loading between clusters": (0, 0.5, 20),
    }
    for index, (name, (within, between, count)) in enumerate(conditions.items()):
        values = []
        for seed in range(count):
            data = questionnaire(np.random.default_rng([index, seed]), within, between)
            fit = model.fit(data, seed=seed, chains=1, draws=200, engine="embedded")
            values.append(fit.fit_indices().loc[["ppp", "ppp_within", "ppp_between"], "estimate"])
        print(f"{name}, of {count}:", (pd.DataFrame(values) < 0.05).sum().to_dict(), flush=True)


if __name__ == "__main__":
    studies = {"speed": speed, "calibration": calibration, "ppp": ppp}
    studies[sys.argv[1]](*map(int, sys.argv[2:3]), *sys.argv[3:])
