"""CPU seconds of each public call, at the usual size and at the largest that users bring.

    python benchmarks/calls.py [case ...] [--engine cmdstan]

Each case runs in a process of its own, so that its peak memory can be read, and prints a row of
a table. The case `commands` times the command line, each command as a whole process.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from measure import DATA, dataset, timed

import bsem_stan as bs
from bsem_stan.stan import engines

SMALL = bs.Normal(0, var=0.01)
RNG = np.random.default_rng(1)


def factors(items, count, rows, **options):
    own = np.repeat(np.arange(count), items // count)
    scores = RNG.standard_normal((rows, count)) + 0.6 * RNG.standard_normal((rows, 1))
    data = pd.DataFrame(scores[:, own] + RNG.standard_normal((rows, items))).add_prefix("x")
    lines = [f"f{k} =~ " + " + ".join(data.columns[own == k]) for k in range(count)]
    return bs.CFA("\n".join(lines), **options), data


def nations():
    near = dict.fromkeys(["loadings", "intercepts"], SMALL)
    model, data = factors(8, 2, 30_000, group="nation", approximate=near)
    return model, data.assign(nation=np.arange(len(data)) % 30)


def gaps(model, data, share):
    return model, data.mask(RNG.random(data.shape) < share)


def likert(items, count, rows):
    model, data = factors(items, count, rows, ordered=True)
    return model, data.apply(np.digitize, bins=[-1.8, -0.6, 0.6, 1.8])


def clusters(count, size):
    (model, within), (_, between) = factors(6, 2, count * size), factors(6, 2, count)
    cluster = np.arange(count * size) % count
    data = (within + 0.5 * between.to_numpy()[cluster]).assign(cluster=cluster)
    return bs.CFA(f"level: 1\n{model.syntax}\nlevel: 2\n{model.syntax}", cluster="cluster"), data


def marker(rows):
    return bs.BROC("score"), {"score": RNG.lognormal(2 * (RNG.random(rows) < 0.3), 0.5)}


def groups(count, rows):
    group, x = RNG.integers(count, size=rows), RNG.standard_normal(rows)
    effects = RNG.standard_normal((count, 2))[group]
    y = effects[:, 0] + (1 + 0.5 * effects[:, 1]) * x + RNG.standard_normal(rows)
    return bs.Mixed("y ~ x + (x | group)"), pd.DataFrame({"y": y, "x": x, "group": group})


def screening(rows):
    ill = RNG.random((rows, 1)) < 0.3
    results = RNG.random((rows, 3)) < np.where(ill, 0.85, 0.1)
    return bs.BROC(tests=list("abc")), pd.DataFrame(results.astype(int), columns=list("abc"))


CASES = {
    "cfa": lambda: factors(9, 3, 300, cross_loadings=SMALL),
    "cfa-100-items": lambda: factors(100, 10, 1000),
    "cfa-100-items-missing": lambda: gaps(*factors(100, 10, 1000), 0.02),
    "cfa-million-rows": lambda: factors(9, 3, 10**6, cross_loadings=SMALL),
    "cfa-million-rows-missing": lambda: gaps(*factors(9, 3, 10**6, cross_loadings=SMALL), 0.05),
    "cfa-30-groups": nations,
    "ordered": lambda: likert(10, 2, 1000),
    "ordered-100000-rows": lambda: likert(5, 1, 10**5),
    "two-level": lambda: clusters(200, 10),
    "two-level-20000-clusters": lambda: clusters(20_000, 10),
    "mixed": lambda: (bs.Mixed("Reaction ~ Days + (Days | Subject)"), dataset("sleepstudy")),
    "mixed-20000-groups": lambda: groups(20_000, 200_000),
    "roc": lambda: (bs.BROC("score", prevalence="~ x", shape="normal"), dataset("broc_sim_500")),
    "roc-million-scores": lambda: marker(10**6),
    "roc-million-tests": lambda: screening(10**6),
}


CALLS = (
    "parse",
    "fit",
    "indices",
    "summary",
    "scores",
    "loo",
    "evidence",
    "save",
    "load",
    "report",
)


def measure(name, engine, folder):
    model, data = CASES[name]()
    saved, fits = folder / "fit.nc", []

    def first_of(*methods):
        found = next((getattr(fits[0], m) for m in methods if hasattr(fits[0], m)), None)
        return found and found()

    calls = {
        "parse": lambda: model.stan_code(data),
        "fit": lambda: fits.append(model.fit(data, seed=1, engine=engine, progress=False)),
        "indices": lambda: first_of("fit_indices"),
        "summary": lambda: first_of("summary"),
        "scores": lambda: first_of("factor_scores", "group_effects", "class_probabilities"),
        "loo": lambda: first_of("loo"),
        "evidence": lambda: first_of("marginal_likelihood"),
        "save": lambda: fits[0].save(saved),
        "load": lambda: bs.load(saved),
        "report": lambda: fits[0].report(folder / "report.html", sensitivity=False),
    }
    print(f"| {name} |", end="")
    for label in CALLS:
        if label == "fit" and engine == "cmdstan":
            engines.choose(engine).model(model.bind(data).program.code)  # compiles
        print(f" {timed(calls[label])[1]:.1f} |", end="", flush=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f" {peak:.1f} |{'' if fits[0].converged else ' NOT CONVERGED'}")


def commands(engine, folder):
    model = [DATA / "holzinger_swineford.csv", "f =~ x1+x2+x3; g =~ x4+x5+x6; h =~ x7+x8+x9"]
    fit = ["fit", "cfa", *model, "--seed", "1", "--save"]
    lines = {
        "--help": ["--help"],
        "doctor": ["doctor"],
        "example": ["example"],
        "fit": [*fit, "a.nc"],
        "fit with cross-loadings": [*fit, "b.nc", "--cross-loadings", "Normal(0, var=0.01)"],
        "export": ["export", "cfa", *model, "--to", "export"],
        "compare": ["compare", "a.nc", "b.nc"],
        "report --no-refits": ["report", "b.nc", "b.html", "--no-refits"],
        "report": ["report", "b.nc", "b.html"],
    }
    program = Path(sys.executable).with_name("bsem-stan")
    lines = {"import": [sys.executable, "-c", "from bsem_stan import CFA"]} | {
        label: [program, *words] for label, words in lines.items()
    }
    options = {"cwd": folder, "env": os.environ | {"BSEM_STAN_ENGINE": engine}}
    for label, words in lines.items():
        run = partial(subprocess.run, words, capture_output=True, check=True, **options)
        run()  # compiles
        print(f"| {label} | {timed(run)[1]:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", default=[*CASES, "commands"])
    parser.add_argument("--engine", default="embedded")
    arguments = parser.parse_args()
    if len(arguments.cases) > 1:
        print(f"| case | {' | '.join(CALLS)} | peak GB |", flush=True)
        for case in arguments.cases:
            command = [sys.executable, __file__, case, "--engine", arguments.engine]
            subprocess.run(command)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            case = arguments.cases[0]
            job = commands if case == "commands" else partial(measure, case)
            job(arguments.engine, Path(scratch))
