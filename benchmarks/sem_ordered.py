"""Ordered items: calibration, the predictive check's error rates, accuracy and speed.

    python benchmarks/sem_ordered.py STUDY [SIZE] [CASE ...]

STUDY is calibration, ppp, accuracy, speed or forms. Only calibration takes cases.
"""

import sys
from dataclasses import replace

import numpy as np
import pandas as pd
from measure import dataset, timed
from scipy.special import ndtr
from sem_two_level import report_calibration

import bsem_stan as bs
from bsem_stan.inference.convergence import convergence
from bsem_stan.inference.plan import Settings
from bsem_stan.sem.ordered import forms
from bsem_stan.sem.ordered.propagation import Box
from bsem_stan.stan import engines

ONE = "n =~ N1 + N2 + N3 + N4 + N5\n"
TWO = ONE + "e =~ E1 + E2 + E3 + E4 + E5\n"

SMALL = bs.Normal(0, var=0.01)
EQUAL = {"group": "group", "group_equal": ["loadings", "thresholds"]}
NEAR = {"group": "group", "approximate": {"loadings": SMALL, "thresholds": SMALL}}
CALIBRATED = {  # a to d are ordered, y is continuous and x is a covariate
    "one-factor": ("f =~ a + b + c", {}),
    "approximate": ("f =~ a + b + y\nf ~ x", NEAR),
    "partial": ("f =~ a + b + c", {**EQUAL, "group_partial": ["c | t2"]}),
    "two-factors": ("f =~ a + b\ng =~ c + d", {}),
    "cross-loadings": ("f =~ a + b\ng =~ c + y\na ~ x", {"cross_loadings": SMALL}),
    "groups": ("f =~ b + c + a\na ~ x", EQUAL),
    "residuals": ("f =~ a + b + c + y\nf ~ x\na ~~ b", {}),
    "binary-lkj": ("f =~ y + a + d", {**NEAR, "residual_covariances": bs.LKJ(6), "std_lv": False}),
    "probit": ("c ~ x", {}),
}

# The yardstick: a latent response for each cell, between its thresholds, case by case.
PLAIN = """
data {
  int N, P, Q, K;
  array[N, P] int y; // 0 if missing
  array[P] int factor_of;
}
parameters {
  vector[P] loading;
  cholesky_factor_corr[Q] L;
  array[P] ordered[K - 1] threshold;
  array[N] vector[P] raw;
}
model {
  matrix[P, Q] Lambda = rep_matrix(0, P, Q);
  array[N] vector[P] response = raw;
  for (j in 1:P) {
    Lambda[j, factor_of[j]] = loading[j];
    target += normal_lpdf(threshold[j] | 0, 3.5);
    for (n in 1:N) {
      int k = y[n, j];
      if (k == 1 || k == K) {
        response[n, j] = k == 1 ? threshold[j, 1] - exp(raw[n, j])
                                : threshold[j, K - 1] + exp(raw[n, j]);
        target += raw[n, j];
      } else if (k > 0) {
        real width = threshold[j, k] - threshold[j, k - 1];
        real share = inv_logit(raw[n, j]);
        response[n, j] = threshold[j, k - 1] + width * share;
        target += log(width * share * (1 - share));
      }
    }
  }
  target += normal_lpdf(loading | 0, 2) + lkj_corr_cholesky_lpdf(L | 1);
  target += multi_normal_cholesky_lpdf(
      response | rep_vector(0, P), cholesky_decompose(add_diag(tcrossprod(Lambda * L), 1)));
}
"""


def calibration(replications: int = 200, *names: str) -> None:
    """Run simulation-based calibration of each form of the program, on 40 cases."""
    rng = np.random.default_rng(1)
    sizes = {"a": 2, "b": 3, "c": 4, "d": 2}
    design = pd.DataFrame({k: rng.permutation(np.arange(40.0) % n) for k, n in sizes.items()})
    design = design.assign(x=rng.normal(1, 1, 40), y=rng.normal(size=40), group=np.arange(40) % 2)
    design.loc[:3, "b"] = design.loc[4:6, "y"] = np.nan
    common = {"loading": bs.Normal(0.8, sd=0.3), "threshold": bs.Normal(0, sd=1)}
    common |= {"regression": bs.Normal(0, sd=0.5), "residual_sd": bs.Gamma(16, 20)}
    common |= {"factor_correlation": bs.LKJ(4), "residual_correlation": bs.Normal(0, sd=0.3)}
    common |= {"factor_mean": bs.Normal(0, sd=0.5), "factor_sd": bs.Gamma(16, 16)}
    for name in names or CALIBRATED:
        syntax, options = CALIBRATED[name]
        ordered = [item for item in sizes if item in syntax.split()]
        model = bs.SEM(syntax, ordered=ordered, **{"std_lv": True} | options)
        kinds = set(model.bind(design).parameters.query("free")["variable"])
        kinds = {k.replace("covariance", "correlation").replace("variance", "sd") for k in kinds}
        kinds -= {"residual_correlation"} if model.residual_covariances else set()
        model = replace(model, priors={k: prior for k, prior in common.items() if k in kinds})
        form = model.bind(design).writer.form.name
        report_calibration(f"{name} ({form})", model, design, replications, draws=250)


def ppp(replications: int = 100) -> None:
    """Count rejections at n = 500, of a true model and of one without its cross-loading."""
    model = bs.CFA("f =~ y0 + y1 + y2 + y3\ng =~ y4 + y5 + y6 + y7", ordered=True, std_lv=True)
    phi = np.array([[1, 0.3], [0.3, 1]])
    for cuts in ([0.3], [-0.9, 0.0, 0.8]):
        for cross in (0.0, 0.5):
            loadings = np.kron(np.eye(2), [[0.7], [0.7], [0.7], [0.6]])
            loadings[3, 1] = cross
            covariance = np.where(np.eye(8), 1, loadings @ phi @ loadings.T)
            found = []
            for seed in range(replications):
                z = np.random.default_rng(seed).multivariate_normal(np.zeros(8), covariance, 500)
                problem = model.bind(pd.DataFrame(np.digitize(z, cuts)).add_prefix("y"))
                settings = Settings(seed=seed, chains=1, draws=150, warmup=30)
                fit = model.sample(problem, settings, engines.Embedded())
                found.append(fit.fit_indices().loc[["ppp", "brmsea"], "estimate"])
            p, rmsea = np.transpose(found)
            print(
                f"{len(cuts) + 1} categories, cross-loading {cross}: {(p < 0.05).sum()} of {len(p)}"
                f" rejected; PPP {p.min():.2f} to {p.max():.2f}; BRMSEA {np.median(rmsea):.3f}",
                flush=True,
            )


def accuracy(n: int = 1000) -> None:
    """Compare the log-likelihood by expectation propagation with fine quadrature."""
    rng, z = np.random.default_rng(0), np.linspace(-7, 7, 281)
    weight = np.exp(-z * z / 2) / np.exp(-z * z / 2).sum()
    print("items categories loading largest_error total_error correction")
    for items, size, standard in [(i, k, s) for i in (5, 15) for k in (2, 5) for s in (0.7, 0.9)]:
        loading = standard / np.sqrt(1 - standard**2)
        inner = np.linspace(-1, 1, size - 1) * (size > 2) + rng.normal(0, 0.5, (items, 1))
        cuts = np.pad(inner * np.hypot(1, loading), ((0, 0), (1, 1)), constant_values=(-99, 99))
        responses = loading * rng.normal(size=(n, 1)) + rng.normal(size=(n, items))
        codes = (responses[..., None] > cuts[:, 1:]).sum(axis=2)
        lower, upper = cuts[range(items), codes], cuts[range(items), codes + 1]
        chances = ndtr(upper[..., None] - loading * z) - ndtr(lower[..., None] - loading * z)
        fitted = Box(np.full((items, 1), loading), np.ones(items), lower, upper).propagate()
        correction = fitted.correction()
        errors = fitted.log_probability + correction - np.log(chances.prod(axis=1) @ weight)
        figures = abs(errors).max(), errors.sum(), abs(correction).sum()
        print(items, size, standard, *np.round(figures, 4))


def speed(draws: int = 1000) -> None:
    """Compare the smallest bulk ESS per CPU second with the plain program's, on 1,000 rows."""
    data = dataset("bfi")[:1000]
    fit, spent = timed(lambda: bs.CFA(TWO, ordered=True, std_lv=True).fit(data, seed=1))
    rate = fit.diagnostics().min_ess_bulk / spent
    print(f"bsem_stan: {spent:.0f} s, converged {fit.converged}, {rate:.1f} ESS/s", flush=True)
    y = data[list(fit.problem.table.items)].fillna(0).astype(int).to_numpy()
    given = {"N": len(y), "P": 10, "Q": 2, "K": 6, "y": y, "factor_of": [1] * 5 + [2] * 5}
    inits = {
        "loading": fit.draws.matrix(fit.naming.index[:10]).mean(axis=0),
        "threshold": np.tile(np.linspace(-1.5, 1.5, 5), (10, 1)),
        "L": np.eye(2),
    }
    plain = engines.choose("cmdstan").model(PLAIN)
    options = {"iter_warmup": draws // 2, "iter_sampling": draws, "show_progress": False}
    run, spent = timed(lambda: plain.sample(given, chains=1, seed=1, inits=inits, **options))
    kept = np.hstack([run.stan_variable(name).reshape(draws, -1) for name in inits])
    theirs = np.nanmin(convergence(kept[None]).ess_bulk) / spent
    print(f"plain: {spent:.0f} s, {theirs:.2f} ESS/s; ratio {rate / theirs:.0f}")


def compare_forms(draws: int = 500) -> None:
    """Measure each form of the likelihood on one model that allows all three."""
    model, data = bs.CFA(ONE, ordered=True, std_lv=True), dataset("bfi")[:1000]
    for make in (None, lambda groups: forms.scores(groups, 1), forms.responses):
        problem = model.bind(data)
        if make:
            problem.writer.form = make(problem.writer.groups)
        settings = Settings(seed=1, chains=1, draws=draws)
        fit, spent = timed(lambda p=problem, s=settings: model.sample(p, s, engines.Embedded()))
        print(f"{problem.writer.form.name}: {fit.diagnostics().min_ess_bulk / spent:.0f} ESS/s")


if __name__ == "__main__":
    studies = {each.__name__: each for each in (calibration, ppp, accuracy, speed)}
    (studies | {"forms": compare_forms})[sys.argv[1]](*map(int, sys.argv[2:3]), *sys.argv[3:])
