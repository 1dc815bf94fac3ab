"""How often BROC's default reports an AUC, and whether its interval is right.

python benchmarks/roc_identification.py simulated --replications 40
python benchmarks/roc_identification.py panels --replications 40 --n 120
python benchmarks/roc_identification.py real
python benchmarks/roc_identification.py verified
python benchmarks/roc_identification.py others   (needs Rscript with MASS, boot, psych, survival)
"""

import argparse
import io
import subprocess
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
from measure import dataset
from scipy import stats
from scipy.special import ndtr, ndtri

import bsem_stan as bs

Sampler = Callable[[np.random.Generator, int], np.ndarray]
PREVALENCE = 0.3
ONE_CLASS: dict[str, Sampler] = {
    "lognormal": lambda rng, n: rng.lognormal(0, 0.7, n),
    "gamma": lambda rng, n: rng.gamma(2, size=n),
    "exponential": lambda rng, n: rng.exponential(size=n),
    "skew-normal": lambda rng, n: stats.skewnorm.rvs(6, size=n, random_state=rng),
    "score with a floor": lambda rng, n: np.minimum(rng.negative_binomial(1.5, 0.2, n), 27),
}
# Each has its markers' shifts in SDs, and the transform that skews them.
TWO_CLASSES = {
    "normal, 4 SDs apart": ([4.0], lambda z: z),
    "lognormal, 4 SDs apart": ([4.0], lambda z: np.exp(0.4 * z)),
    "normal, 3 SDs apart": ([3.0], lambda z: z),
    "three lognormal markers": ([1.2, 1.5, 2.0], lambda z: np.exp(0.7 * z)),
}
REAL = {
    "pima": ["glu", "bmi", "ped", "age", "bp", "skin", "npreg"],
    "asah": ["s100b", "ndka", "wfns"],
}
PANELS = [
    ("pima", ["glu", "bmi", "age"]),
    ("pima", ["glu", "bmi", "ped"]),
    ("asah", REAL["asah"]),
    ("asah", ["s100b", "wfns"]),
]
# Each has its data in R, the diagnosis, and the markers; a minus sign marks "lower means ill".
OTHERS = [
    ("MASS::biopsy", "class == 'malignant'", "V1 V2 V6"),
    ("MASS::biopsy", "class == 'malignant'", "V4 V5 V7"),
    ("MASS::biopsy", "class == 'malignant'", "V3 V8 V9"),
    ("survival::pbc", "stage == 4", "bili -albumin protime"),
    ("survival::pbc", "stage == 4", "copper -albumin -platelet"),
    ("survival::pbc", "status == 2", "bili copper ast"),
    ("survival::flchain[1:1000 * 7, ]", "death == 1", "kappa lambda creatinine"),
    ("survival::lung", "status == 2", "-ph.karno -pat.karno wt.loss"),
    ("survival::gbsg", "status == 1", "nodes size -pgr"),
    ("survival::mgus2", "death == 1", "-hgb creat age"),
    ("boot::urine", "r == 1", "gravity calc -ph"),
    ("MASS::survey", "Sex == 'Male'", "Wr.Hnd Height -Pulse"),
    ("MASS::crabs", "sp == 'O'", "FL RW BD"),
    ("psych::sat.act", "education >= 4", "ACT SATV SATQ"),
]


def simulated(replications: int, n: int, options: dict[str, int]) -> None:
    """Print the share of data sets with a reported AUC, and the coverage of those reported."""

    def aucs(sampler: Sampler, stream: int) -> pd.DataFrame:
        tables = []
        for seed in range(replications):
            data = pd.DataFrame(sampler(np.random.default_rng([stream, seed]), n)).add_prefix("y")
            tables.append(bs.BROC(list(data)).fit(data, seed=seed, **options).auc())
        return pd.concat(tables)

    for stream, (name, sampler) in enumerate(ONE_CLASS.items()):
        reported = aucs(sampler, stream)["identified"]
        print(f"one class, {name}: reported {reported.sum()} of {len(reported)}", flush=True)
    for stream, (name, (shifts, skew)) in enumerate(TWO_CLASSES.items(), len(ONE_CLASS)):

        def mixture(rng: np.random.Generator, n: int, shifts=shifts, skew=skew) -> np.ndarray:
            return skew(
                rng.normal(size=(n, len(shifts))) + (rng.random((n, 1)) < PREVALENCE) * shifts
            )

        table = aucs(mixture, stream)
        truth = np.resize(ndtr(np.divide(shifts, np.sqrt(2))), len(table))
        covered = (table["lower"] < truth) & (truth < table["upper"])
        reported = table["identified"].sum()
        print(f"{name}: reported {reported} of {len(table)}, covered {covered.sum()}", flush=True)


def panels(replications: int, n: int, options: dict[str, int]) -> None:
    """Print how often three results that share classes, or a continuum, get AUCs."""

    def classes(rng: np.random.Generator, shifts: list[float]) -> tuple[np.ndarray, np.ndarray]:
        ill = rng.random(n) < PREVALENCE
        return rng.normal(size=(n, 3)) + ill[:, None] * shifts, ill

    def continuum(rng: np.random.Generator, loadings: list[float]) -> tuple[np.ndarray, np.ndarray]:
        severity = rng.normal(size=n)
        noise = rng.normal(size=(n, 3)) * np.sqrt(1 - np.square(loadings))
        return severity[:, None] * loadings + noise, severity > ndtri(1 - PREVALENCE)

    truths = [
        (classes, [1.2, 1.5, 2.0], 0),
        (classes, [1.0, 1.2, 1.4], 0),
        (classes, [1.5, 2.0, 2.0], 2),
        (continuum, [0.7, 0.8, 0.1], 0),
        (continuum, [0.5, 0.6, 0.7], 0),
        (continuum, [0.6, 0.7, 0.7], 2),
    ]
    for stream, (truth, strengths, tests) in enumerate(truths):
        excess = []
        for seed in range(replications):
            scores, ill = truth(np.random.default_rng([stream, seed, n]), strengths)
            data = pd.DataFrame(np.exp(0.7 * scores), columns=list("abc")).assign(ill=ill)
            markers, binary = list("abc")[: 3 - tests], list("abc")[3 - tests :]
            data[binary] = data[binary] > data[binary].quantile(0.65)
            fit = bs.BROC(markers, tests=binary).fit(data, seed=seed, **options)
            excess.append((fit.auc()["median"] - bs.roc(data, markers, "ill").auc()["auc"]).mean())
        print(
            f"{truth.__name__} {strengths}, {tests} of them binary: reported "
            f"{pd.Series(excess).count()} of {replications}, "
            f"{pd.Series(excess).mean():+.2f} from DeLong's AUCs",
            flush=True,
        )


def shown(table: pd.DataFrame, estimate: str = "median") -> pd.Series:
    """Return estimates with their intervals, as text."""
    text = "{:.2f} ({:.2f} to {:.2f})".format
    return table[[estimate, "lower", "upper"]].apply(lambda row: text(*row), axis=1)


def beside_delong(data: pd.DataFrame, model: bs.BROC, options: dict[str, int]) -> pd.DataFrame:
    """Return BROC's AUCs with the diagnosis hidden, beside DeLong's with it."""
    fit = model.fit(data, seed=1, **options)
    classical = bs.roc(data, model.markers, "true_class", lower=model.lower)
    return pd.DataFrame(
        {
            "DeLong": shown(classical.auc(), "auc"),
            "identified": fit.auc()["identified"],
            "gain": round(fit.identification().gain, 1),
            "if assumed": shown(fit.assuming_two_classes().auc()),
        }
    )


def real(options: dict[str, int]) -> None:
    """Print the results for pima and asah, under both shapes."""
    singles = [(name, [marker]) for name, markers in REAL.items() for marker in markers]
    for name, markers in singles + PANELS:
        table = beside_delong(dataset(name), bs.BROC(markers), options)
        normal = bs.BROC(markers, shape="normal").fit(dataset(name), seed=1, **options).auc()
        table = table.assign(normal=shown(normal), normal_identified=normal["identified"])
        print(name, table.to_string(), sep="\n", flush=True)


def others(options: dict[str, int]) -> None:
    """Print the results for panels that R's packages hold."""
    for source, diagnosis, signed in OTHERS:
        code = f"write.csv(transform({source}, true_class = as.integer({diagnosis})))"
        data = pd.read_csv(io.StringIO(subprocess.check_output(["Rscript", "-e", code], text=True)))
        lower = [name[1:] for name in signed.split() if name[0] == "-"]
        model = bs.BROC(signed.replace("-", "").split(), lower=lower)
        table = beside_delong(data, model, options)
        print(f"{source}, {diagnosis}", table.to_string(), sep="\n", flush=True)


def verified(replications: int, options: dict[str, int]) -> None:
    """Print how often a pima marker gets an AUC when some rows are verified, and if it is right."""
    pima = dataset("pima")
    for marker in ("glu", "age", "bmi", "ped"):
        truth = bs.roc(pima, marker, "true_class").auc()["auc"].item()
        for size in (40, 100, 266):
            tables = []
            for seed in range(replications):
                chosen = np.random.default_rng([seed, size, 1]).permutation(len(pima)) < size
                data = pima.assign(known=pima["true_class"].where(chosen))
                tables.append(bs.BROC(marker, reference="known").fit(data, seed=1, **options).auc())
            table = pd.concat(tables)
            covered = (table["lower"] < truth) & (truth < table["upper"])
            counts = f"reported {table['identified'].sum()} of {len(table)}"
            print(f"{marker}, {size} verified: {counts}, covered {covered.sum()}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["simulated", "panels", "real", "verified", "others"])
    parser.add_argument("--replications", type=int, default=40)
    parser.add_argument("--n", type=int, default=400)
    parser.add_argument("--short", action="store_true", help="take 2 chains of 500 draws")
    arguments = parser.parse_args()
    settings = {"cores": 1} | ({"chains": 2, "draws": 500} if arguments.short else {})
    warnings.simplefilter("ignore", bs.ConvergenceWarning)
    if arguments.study in ("real", "others"):
        {"real": real, "others": others}[arguments.study](settings)
    elif arguments.study == "verified":
        verified(arguments.replications, settings)
    else:
        study = {"simulated": simulated, "panels": panels}[arguments.study]
        study(arguments.replications, arguments.n, settings)
