"""Plots of ROC curves, and of fitted classes over the data."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bsem_stan._types import Array
from bsem_stan.roc.likelihood import Classes, replicate
from bsem_stan.roc.marker import Marker
from bsem_stan.roc.study import Study
from bsem_stan.workflow.canvas import axes, panels

_BINS = 40
_DRAWS, _PEOPLE_PER_DRAW = 200, 1000


def plot_curves(curves: pd.DataFrame, height: str, ax: Axes | None) -> Axes:
    """Draw the column `height` of each marker's curve, and its band if it has one."""
    ax = axes(ax, size=(4.8, 4.6))
    ax.plot([0, 1], [0, 1], color="0.7", linestyle=":")
    lines, labels = [], []
    for name, curve in curves.groupby("marker", sort=False):
        lines += ax.plot(curve["false_positive_rate"], curve[height])
        identified = "identified" not in curve or curve["identified"].all()
        labels.append(str(name) if identified else f"{name} (not identified)")
        if "lower" in curve:
            band = curve[["false_positive_rate", "lower", "upper"]].to_numpy().T
            ax.fill_between(*band, color=lines[-1].get_color(), alpha=0.2, linewidth=0)
    ax.set(xlabel="1 - specificity", ylabel="Sensitivity", aspect="equal")
    ax.legend(lines, labels, loc="lower right", frameon=False)
    return ax


def plot_classes(
    study: Study, classes: Classes, cutoffs: pd.DataFrame, rng: np.random.Generator, ax: Any
) -> Any:
    """Draw each marker's histogram under the counts that each class is expected to add to it."""
    grid = (
        [axes(ax, size=(6, 3.6))] if len(cutoffs) == 1 and ax is None else panels(len(cutoffs), ax)
    )
    scores, case = _simulated(study, classes.thinned(_DRAWS), rng)
    for m, (marker, panel) in enumerate(zip(study.markers, grid, strict=True)):
        seen = ~np.isnan(study.people.scores[:, m])
        edges = _bins(marker)
        observed, _ = np.histogram(study.people.scores[seen, m], edges, weights=study.count[seen])
        panel.stairs(observed, edges, fill=True, color="0.85", label="data")
        weight = observed.sum() / max(1, np.count_nonzero(~np.isnan(scores[:, m])))
        expected = [weight * np.histogram(scores[case == k, m], edges)[0] for k in (0, 1)]
        middles = (edges[1:] + edges[:-1]) / 2
        panel.plot(middles, expected[0], label="non-cases")
        panel.plot(middles, expected[1], label="cases")
        panel.plot(middles, expected[0] + expected[1], color="0.2", linewidth=0.8, label="both")
        cutoff = cutoffs.loc[marker.name]
        if np.isfinite(cutoff["median"]):
            panel.axvline(cutoff["median"], color="0.2", linestyle="--", label="Youden cut-off")
        doubt = "" if cutoff["identified"] else " (classes not identified)"
        panel.set(xlabel=marker.name + doubt, ylabel="People")
    grid[0].legend(frameon=False, fontsize="small")
    return grid[0] if len(grid) == 1 else grid


def _simulated(study: Study, classes: Classes, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return the scores and the true classes of people like the sample's."""
    scores, case = [], []
    size = len(classes), _PEOPLE_PER_DRAW
    chosen = rng.choice(len(study.count), size, p=study.count / study.count.sum())
    for draw, rows in enumerate(chosen):
        verified = replace(
            study.people.take(rows), count=np.ones(len(rows)), diagnosis=np.zeros(len(rows))
        )
        people, _ = replicate(study, classes.take(slice(draw, draw + 1)), verified, rng)
        scores.append(people.scores)
        case.append(people.diagnosis)
    return np.vstack(scores), np.concatenate(case)


def _bins(marker: Marker) -> Array:
    """Return edges such that each bin holds equally many of a rounded score's values."""
    step, span = np.diff(marker.levels).min(), np.ptp(marker.levels)
    width = step * np.ceil(span / step / _BINS)
    return marker.levels[0] - step / 2 + width * np.arange(np.ceil((span + step) / width) + 1)
