"""What a structural model's posterior says beyond its parameters."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bsem_stan._types import Array
from bsem_stan.errors import ModelError
from bsem_stan.inference.draws import describe
from bsem_stan.priors import LKJ, InverseWishart
from bsem_stan.sem.covariances import Block
from bsem_stan.sem.likelihood import wishart_root
from bsem_stan.sem.matrices import correlation, layouts, transposed
from bsem_stan.sem.rows import Row

if TYPE_CHECKING:
    from bsem_stan.sem.fit import SEMFit

_DRAWS = 1000


def r_squared(fit: "SEMFit") -> pd.DataFrame:
    """Return 1 less the standardised residual variance of each outcome and indicator."""
    rows = fit.problem.table.rows
    paths = (row for row in rows if row.op in ("=~", "~"))
    outcomes = {(row.rhs if row.op == "=~" else row.lhs, row.level) for row in paths}
    chosen = [
        i for i, row in enumerate(rows) if row.is_variance and (row.lhs, row.level) in outcomes
    ]
    names = [rows[index].lhs + rows[index].suffix for index in chosen]
    return describe(1 - fit.standardised_draws[:, chosen], names)


def omega(fit: "SEMFit") -> pd.DataFrame:
    """Return the squared correlation of each factor with the sum of its indicators.

    That is McDonald's omega, in a form that allows for cross-loadings and correlated
    residuals. An item that runs against its factor is reversed first.
    """
    table, values = fit.problem.table, fit.draws.thinned(_DRAWS).matrix()
    listed: dict[tuple[int, int], dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in table.rows:
        if row.op == "=~" and row.origin == "user" and row.rhs in table.items and row.value != 0:
            listed[row.level, row.group][row.lhs].append(row)
    if not listed:
        raise ModelError("The model has no factor with observed indicators.")
    levels, shares = layouts(table), {}
    for (level, group), factors in listed.items():
        layout = levels[level - 1]
        matrices = layout.matrices(values, group)
        latent = matrices.latent.marginal(matrices.x_mean, matrices.x_cov)[1]
        covariance, with_latents = matrices.marginal()[1], matrices.lambda_ @ latent
        for factor, rows in factors.items():
            items, column = [layout.items.index(r.rhs) for r in rows], layout.latents.index(factor)
            key = np.sign(np.median(with_latents[:, items, column], axis=0))
            shared = with_latents[:, items, column] @ key
            total = covariance[:, items][:, :, items] @ key @ key
            shares[factor + rows[0].suffix] = shared**2 / (total * latent[:, column, column])
    return describe(np.column_stack(list(shares.values())), shares)


def residual_correlations(fit: "SEMFit") -> pd.DataFrame:
    """Return observed less implied correlations, given the covariates, with predictive checks."""
    pieces = []
    blocks = fit.problem.pair_correlations(fit.draws, fit.rng("residual correlations"))
    for suffix, items, observed, implied, replicated in blocks:
        first, second = np.triu_indices(len(items), 1)
        names = [f"{items[i]} ~~ {items[j]}{suffix}" for i, j in zip(first, second, strict=True)]
        table = describe((observed - implied)[:, first, second], names)
        ppp = (replicated >= observed).mean(axis=0)[first, second]
        misfit = np.minimum(ppp, 1 - ppp) < 0.025
        pieces.append(table.assign(observed=observed[first, second], ppp=ppp, misfit=misfit))
    return pd.concat(pieces).sort_values("median", key=np.abs, ascending=False)


def minor_parameters(fit: "SEMFit") -> pd.DataFrame:
    """Return the root mean square of each kind of minor parameter, against its prior's."""
    rows = {}
    for name, posterior, prior in _minor_draws(fit, fit.rng("minor parameters")):
        sizes = [np.sqrt(np.square(draws).mean(axis=1)) for draws in (posterior, prior)]
        p = float((sizes[1] >= sizes[0]).mean())
        verdict = "larger than the prior says" if p < 0.05 else "as small as the prior says"
        rows[name] = [posterior.shape[1], *map(np.median, sizes), p, verdict]
    if not rows:
        raise ModelError("The model has no cross_loadings=, residual_covariances= or approximate=.")
    columns = ["count", "posterior_rms", "prior_rms", "p", "verdict"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns)


def _minor_draws(fit: "SEMFit", rng: np.random.Generator) -> Iterator[tuple[str, Array, Array]]:
    """Yield each kind's name with its posterior draws and as many prior draws."""
    problem, draws = fit.problem, fit.draws.thinned(_DRAWS)
    coordinates, count = problem.coordinates, len(draws)

    def prior_draws(frees: list[int]) -> Array:
        return np.column_stack([coordinates.elements[j].quantile(rng.random(count)) for j in frees])

    cross = [j for j, choice in enumerate(problem.choices) if choice.source == "cross_loadings"]
    if cross:
        posterior = (
            draws.matrix(problem.choices[j].row.name for j in cross) / coordinates.unit[cross]
        )
        yield "cross_loadings", posterior, prior_draws(cross)
    blocks = [
        block
        for block in problem.blocks
        if any(row.origin == "residual_covariance" for row in block.covariances)
    ]
    if blocks:
        posterior, prior = [], []
        for block in blocks:
            sds = {row.lhs: np.sqrt(draws[row.name]) for row in block.variances}
            free = [row for row in block.covariances if row.free is not None]
            posterior += [draws[row.name] / (sds[row.lhs] * sds[row.rhs]) for row in free]
            frees = [row.free for row in free if row.free is not None]
            prior.append(
                _matrix_correlations(block, count, rng) if block.prior else prior_draws(frees)
            )
        yield "residual_correlations", np.column_stack(posterior), np.hstack(prior)
    for family, difference in fit.model.approximate.items():
        sets = [near.rows for near in problem.table.approximate if near.family == family]
        if sets:
            contrasts = (draws.matrix()[:, sets] @ coordinates.contrasts).reshape(count, -1)
            prior_differences = rng.normal(0, difference.sd, contrasts.shape)
            yield f"differences in {family}", np.sqrt(2) * contrasts, prior_differences


def _matrix_correlations(block: Block, count: int, rng: np.random.Generator) -> Array:
    """Draw the correlations of an LKJ or an inverse-Wishart prior with a diagonal scale."""
    size, prior = block.size, block.prior
    # The correlations of a Wishart matrix with 2 eta + size - 1 degrees of freedom are LKJ.
    df = prior.df if isinstance(prior, InverseWishart) else 2 * prior.eta + size - 1  # type: ignore[union-attr]
    root = wishart_root(rng.standard_normal((count, size, size)), df, rng)
    matrices = transposed(root) @ root
    if not isinstance(prior, LKJ):
        matrices = np.linalg.inv(matrices)
    first, second = np.triu_indices(size, 1)
    return correlation(matrices)[:, first, second]
