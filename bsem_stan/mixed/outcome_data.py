"""The outcome as the Stan program reads it, reduced as far as its likelihood allows."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import linalg, special

from bsem_stan._types import Array
from bsem_stan.data.design import square_root
from bsem_stan.mixed.families import log_choose
from bsem_stan.mixed.plan import Plan, parents_along
from bsem_stan.mixed.statistics import Statistics
from bsem_stan.mixed.structure import Factor, Structure, consecutive


def count_data(structure: Structure, beta: Array, beta_root: Array) -> dict[str, Any]:
    """Return a binary or count outcome, summed over the rows that share a linear predictor."""
    fixed, y, (rows, cells) = structure.fixed, structure.y, structure.alike()
    data = {
        "N": len(rows),
        "y": np.bincount(cells, y),
        "n": np.bincount(cells, structure.trials),
        "eta_guess": fixed.offset[rows] + fixed.matrix[rows] @ beta,
        "X_root": fixed.matrix[rows] @ beta_root,
    }
    if structure.family.name == "negative_binomial":
        count, frequency = np.unique(y, return_counts=True)
        data |= {"M": len(count), "count": count, "frequency": frequency}
    elif structure.family.name == "poisson":
        data["log_constant"] = -special.gammaln(y + 1).sum()
    else:
        data["log_constant"] = log_choose(structure.trials, y).sum()
    for f, factor in enumerate(structure.factors, 1):
        data |= {f"level_{f}": factor.codes[rows] + 1, f"Z_{f}": factor.matrix[rows].T}
    return data


def gaussian_data(
    structure: Structure, plan: Plan, beta: Array, beta_root: Array, unit: float
) -> dict[str, Any]:
    """Return the sufficient statistics of a Gaussian outcome, measured in `unit`s."""
    x, scale, chain = structure.fixed.matrix, structure.row_scale * unit, _sorted(plan.nested)
    columns = np.column_stack([structure.y - structure.fixed.offset - x @ beta, x @ beta_root])
    sums = Statistics.of(chain, plan.crossed + plan.sampled, columns, scale**-2.0)
    data = {"N": structure.n, "log_unit": np.log(scale).sum(), "Y_root": sums.y_root}
    if not chain:
        return data
    levels, depth, _ = sums.z_z.shape
    width, size = sums.z_y.shape[1], sums.w_w.shape[0]
    z_z, multiplicity = sums.z_z.reshape(levels, -1), np.ones(levels)
    scores = np.hstack([sums.z_y, sums.z_w.toarray()]) if plan.crossed else sums.z_y
    if len(chain) == 1 and not plan.sampled:
        z_z, scores, multiplicity = _merge_alike(z_z, scores.reshape(levels, -1))
        scores = scores.reshape(len(z_z) * depth, -1)
    by_effect = np.arange(len(scores)).reshape(-1, depth).T.ravel()
    data |= {"D": depth, "G": len(z_z), "multiplicity": multiplicity}
    data |= {"ZtZ": z_z, "ZtY": scores[by_effect, :width]}
    for f, parents in enumerate(parents_along(chain), 2):
        data[f"start_{f}"] = np.cumsum([1, *np.bincount(parents)])
    if size:
        data |= {"Q": size, "WtY": sums.w_y}
    if plan.crossed:
        _, *spans = consecutive([len(factor.effects) for factor in plan.factors])
        pairs = zip(plan.crossed, spans, strict=True)
        by_level = [range(span.start, span.stop) for factor, span in pairs for _ in factor.levels]
        z_w = scores[:, width:].reshape(-1, depth, size).transpose(2, 0, 1)
        data |= {"WtW": sums.w_w.toarray(), "ZtW": z_w.reshape(-1, depth)}
        data["effect_of"] = np.concatenate(by_level) + 1
        data["same_level"] = linalg.block_diag(*(np.ones((len(at),) * 2) for at in by_level))
    elif plan.sampled:
        data["W_first"] = np.cumsum([1, *(factor.size for factor in plan.sampled)])
        w_w, z_w = sums.w_w.tocoo(), sums.z_w[by_effect]
        data |= {"N_WtW": w_w.nnz, "WtW": w_w.data}
        data |= {"WtW_row": w_w.row + 1, "WtW_column": w_w.col + 1}
        data |= {"N_ZtW": z_w.nnz, "ZtW": z_w.data}
        data |= {"ZtW_column": z_w.indices + 1, "ZtW_start": z_w.indptr + 1}
    return data


def _sorted(chain: tuple[Factor, ...]) -> tuple[Factor, ...]:
    """Return nested factors renumbered, so that the levels within an outer level lie together."""
    done = list(chain[-1:])
    for factor in reversed(chain[:-1]):
        order = np.argsort(np.asarray(factor.parents_in(done[0])), kind="stable")
        codes = np.argsort(order)[factor.codes]
        done.insert(0, replace(factor, levels=factor.levels[order], codes=codes))
    return tuple(done)


def _merge_alike(z_z: Array, scores: Array) -> tuple[Array, Array, Array]:
    """Replace levels that share a Z'Z by a few whose scores have the same sums of products.

    The likelihood is unchanged, and in a balanced design its cost no longer grows with the levels.
    """
    mantissa, exponent = np.frexp(z_z)  # equal sums differ in their last bits
    keys = np.hstack([mantissa.round(12), exponent])
    _, kinds, counts = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    width = scores.shape[1]
    keep = counts[kinds] <= width
    parts = [(z_z[keep], scores[keep], np.ones(keep.sum()))]
    for kind in np.flatnonzero(counts > width):
        members = np.flatnonzero(kinds == kind)
        shares = np.full(width, len(members) / width)
        parts.append((z_z[members[:width]], square_root(scores[members]), shares))
    merged_z_z, merged_scores, multiplicity = map(np.concatenate, zip(*parts, strict=True))
    return merged_z_z, merged_scores, multiplicity
