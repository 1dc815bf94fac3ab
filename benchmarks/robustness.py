"""Default fits of real data sets that no test uses, beside lavaan and lme4.

    python benchmarks/robustness.py [name ...]

The data come from R packages, through Rscript. `z` is the largest gap between a posterior
median and the peer's estimate, in posterior SDs. For ROC, where the diagnosis is hidden from
the fit, a reported AUC's interval should meet the DeLong interval against that diagnosis.
"""

import io
import json
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
from measure import timed

import bsem_stan as bs

# name: R expression for the data, formula, family
MIXED = {
    "Orthodont": ("nlme::Orthodont", "distance ~ age + Sex + (age | Subject)"),
    "Oxboys": ("nlme::Oxboys", "height ~ age + (age | Subject)"),
    "Rail": ("nlme::Rail", "travel ~ 1 + (1 | Rail)"),
    "Machines": ("nlme::Machines", "score ~ Machine + (1 | Worker/Machine)"),
    "Oats": ("nlme::Oats", "yield ~ nitro + (1 | Block/Variety)"),
    "ergoStool": ("nlme::ergoStool", "effort ~ Type + (1 | Subject)"),
    "BodyWeight": ("nlme::BodyWeight", "weight ~ Time + (Time | Rat)"),
    "Oxide": ("nlme::Oxide", "Thickness ~ 1 + (1 | Lot/Wafer)"),
    "RatPupWeight": ("nlme::RatPupWeight", "weight ~ Lsize + sex + (1 | Litter)"),
    "Pixel": ("nlme::Pixel", "pixel ~ day + I(day^2) + (day | Dog)"),
    "IGF": ("nlme::IGF", "conc ~ age + (age | Lot)"),
    "Milk": ("nlme::Milk", "protein ~ Time + Diet + (Time | Cow)"),
    "MathAchieve": ("nlme::MathAchieve", "MathAch ~ SES + MEANSES + (SES | School)"),
    "nlschools": ("MASS::nlschools", "lang ~ IQ + SES + (1 | class)"),
    "Sitka": ("MASS::Sitka", "size ~ Time + treat + (Time | tree)"),
    "Exam": ("mlmRev::Exam", "normexam ~ standLRT + sex + (standLRT | school)"),
    "ScotsSec": ("mlmRev::ScotsSec", "attain ~ verbal + (1 | primary) + (1 | second)"),
    "Chem97": ("mlmRev::Chem97", "score ~ gcsecnt + (1 | school)"),
    "ChickWeight": ("datasets::ChickWeight", "weight ~ Time + (Time | Chick)"),
    "bacteria": ("transform(MASS::bacteria, y = +(y == 'y'))", "y ~ week + (1 | ID)", "binomial"),
    "epil": ("MASS::epil", "y ~ lbase + trt + (1 | subject)", "poisson"),
    "Mmmec": ("mlmRev::Mmmec", "deaths ~ uvb + offset(log(expected)) + (1 | region)", "poisson"),
    "Contraception": (
        "transform(mlmRev::Contraception, use = +(use == 'Y'))",
        "use ~ age + urban + (1 | district)",
        "binomial",
    ),
}


def _normal(name, n):
    """Return R code for rows that have exactly a published correlation matrix."""
    rows = f"MASS::mvrnorm({n}, rep(0, ncol(R)), R, empirical = TRUE)"
    return (
        f"local({{R <- as.matrix({name}); setNames(data.frame({rows}), paste0('v', 1:ncol(R)))}})"
    )


THREE = "a =~ v1 + v2 + v3; b =~ v4 + v5 + v6; c =~ v7 + v8 + v9"
SEM = {
    "Thurstone": (_normal("psych::Thurstone", 213), THREE),
    "Holzinger.9": (_normal("psych::Holzinger.9", 145), THREE + "; g =~ a + b + c"),
    "Tucker": (
        _normal("psych::Tucker", 710),
        "a =~ v1 + v2 + v3 + v4; b =~ v5 + v6 + v7 + v8 + v9",
    ),
    "Harman.8": (_normal("psych::Harman.8", 305), "a =~ v1 + v2 + v3 + v4; b =~ v5 + v6 + v7 + v8"),
    "ability": (_normal("cov2cor(ability.cov$cov)", 112), "a =~ v1 + v2 + v3 + v4; b =~ v5 + v6"),
    "Harman74": (
        _normal("Harman74.cor$cov[1:19, 1:19]", 145),
        "a =~ v1 + v2 + v3 + v4; b =~ v5 + v6 + v7 + v8 + v9; c =~ v10 + v11 + v12 + v13;"
        "d =~ v14 + v15 + v16 + v17 + v18 + v19",
    ),
    "sat.act": ("psych::sat.act", "f =~ ACT + SATV + SATQ; f ~ education + age"),
    "Garcia": ("psych::Garcia", "respappr ~ prot2; liking ~ respappr + prot2 + sexism"),
    "attitude": ("attitude", "f =~ rating + complaints + privileges + learning + raises"),
    "swiss": ("swiss", "f =~ Examination + Education + Agriculture; Fertility ~ f + Catholic"),
    "USJudgeRatings": ("USJudgeRatings", "f =~ INTG + DMNR + DILG + CFMG + DECI + PHYS"),
    "mtcars": ("mtcars", "f =~ wt + disp + cyl + hp; mpg ~ f"),
    "airquality": ("airquality", "f =~ Ozone + Temp + Wind + Solar.R"),
    "Boston": ("MASS::Boston", "f =~ nox + indus + age + dis; medv ~ f + rm"),
    "biopsy": ("MASS::biopsy", "f =~ V1 + V2 + V3 + V4 + V5 + V6 + V7 + V8"),
    "crabs": ("MASS::crabs", "f =~ FL + RW + CW + BD"),
    "bdf": (
        "nlme::bdf",
        "f =~ IQ.verb + IQ.perf + aritPRET + langPRET; langPOST + aritPOST ~ f + ses",
    ),
    "Cars93": (
        "transform(MASS::Cars93, square = Length^2)",
        "f =~ MPG.city + MPG.highway + Fuel.tank.capacity; f ~ Length + square",
    ),
    "Orthodont growth": (
        "setNames(data.frame(matrix(nlme::Orthodont$distance, 27, byrow = TRUE)), letters[1:4])",
        "i =~ 1*a + 1*b + 1*c + 1*d; s =~ 8*a + 10*b + 12*c + 14*d; i + s ~ 1; a + b + c + d ~ 0*1",
    ),
}

LSAT = "local({{data(bock, package = 'psych'); data.frame({})}})"
ORDERED = {
    "lsat6": (LSAT.format("lsat6"), "f =~ NA*Q1 + Q2 + Q3 + Q4 + Q5; f ~~ 1*f"),
    "lsat7": (LSAT.format("lsat7"), "f =~ NA*Q1 + Q2 + Q3 + Q4 + Q5; f ~~ 1*f"),
}

# name: R expression with a column `cluster`, syntax
TESTS = "f{0} =~ aritPRET + langPRET + aritPOST + langPOST"
TWO_LEVEL = {
    "bdf by school": (
        "transform(nlme::bdf, cluster = as.integer(schoolNR))",
        f"level: 1\n{TESTS.format('w')}\nlevel: 2\n{TESTS.format('b')}",
    ),
    "Hsb82": (
        "transform(mlmRev::Hsb82, cluster = as.integer(school))",
        "level: 1\nmAch ~ cses\nlevel: 2\nmAch ~ meanses",
    ),
}

# name: R expression with a column `truth`, markers
ROC = {
    "biopsy markers": ("transform(MASS::biopsy, truth = class == 'malignant')", ["V1", "V5", "V7"]),
    "iris": ("transform(iris[51:150, ], truth = Species == 'virginica')", ["Petal.Length"]),
    "cats": ("transform(MASS::cats, truth = Sex == 'M')", ["Bwt"]),
    "synth.tr": ("transform(MASS::synth.tr, truth = yc == 1)", ["ys"]),
    "Melanoma": ("transform(MASS::Melanoma, truth = status == 1)", ["thickness"]),
}

R_DATA = """
set.seed(1); d <- as.data.frame({data})
for (v in names(d)) if (is.factor(d[[v]])) d[[v]] <- paste0('l', d[[v]])
write.csv(d, row.names = FALSE, na = ''); cat('=====')
cat(jsonlite::toJSON(as.list(suppressWarnings(suppressMessages({peer}))), digits = NA))
"""
R_LAVAAN = "lavaan::coef(lavaan::sem('{}', d, {}))"
# the cases, their arguments for us, and those for lavaan
STRUCTURAL = [
    (SEM, {}, "meanstructure = TRUE, missing = 'ml'"),
    (ORDERED, {"ordered": True}, "ordered = TRUE, parameterization = 'theta'"),
    (TWO_LEVEL, {"cluster": "cluster"}, "cluster = 'cluster'"),
]


def from_r(data, peer="NULL"):
    script = R_DATA.format(data=data, peer=peer).encode()
    printed = subprocess.run(["Rscript", "-"], input=script, capture_output=True, check=True)
    table, estimates = printed.stdout.decode().split("=====")
    found = json.loads(estimates) or {}
    return pd.read_csv(io.StringIO(table)), {name: value[0] for name, value in found.items()}


def squeezed(name):
    name = name.replace(" [within]", "").replace(" [between]", ".l2")
    return "".join(char for char in name.replace("[T.", "") if char not in " ()]").replace(
        "**", "^"
    )


def largest_gap(fit, estimates):
    table = fit.parameters().rename(index=squeezed).loc[list(map(squeezed, estimates))]
    z = abs(table["median"] - list(estimates.values())) / table["sd"]
    return f"z = {z.max():.2f} ({z.idxmax()})"


def roc_verdict(fit, data, markers):
    ours, known = fit.auc(), bs.roc(data, markers, "truth").auc()
    meets = (ours["lower"] <= known["upper"]) & (ours["upper"] >= known["lower"])
    words = np.where(
        ours["identified"], np.where(meets, "meets DeLong", "MISSES"), "not identified"
    )
    return "; ".join(
        f"{word} ({a:.2f}, known {b:.2f})"
        for word, a, b in zip(words, ours["median"], known["auc"], strict=True)
    )


def run(name):
    if name in MIXED:
        source, formula, *family = MIXED[name]
        call = f"glmer({formula}, d, {family[0]})" if family else f"lmer({formula}, d)"
        data, estimates = from_r(source, f"lme4::fixef(lme4::{call})")
        model = bs.Mixed(formula, family=family[0] if family else "gaussian")
    elif name in ROC:
        data, model = from_r(ROC[name][0])[0], bs.BROC(ROC[name][1])
    else:
        cases, ours, theirs = next(kind for kind in STRUCTURAL if name in kind[0])
        source, syntax = cases[name]
        data, estimates = from_r(source, R_LAVAAN.format(syntax, theirs))
        model = bs.SEM(syntax, **ours)
    fit, spent = timed(lambda: model.fit(data, seed=1, engine="embedded", progress=False))
    check = roc_verdict(fit, data, ROC[name][1]) if name in ROC else largest_gap(fit, estimates)
    why = "" if fit.converged else f"NOT CONVERGED: {fit.diagnostics().problems[0]}"
    print(f"{name:16} {spent:6.1f} s  {check}  {why}", flush=True)
    return fit.converged


if __name__ == "__main__":
    warnings.simplefilter("ignore", bs.ConvergenceWarning)
    converged = [run(name) for name in sys.argv[1:] or [*SEM, *ORDERED, *TWO_LEVEL, *MIXED, *ROC]]
    print(f"{sum(converged)} of {len(converged)} converged")
