"""Plots of any fit. Each takes axes, and returns them: one, or an array with one a panel."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from unicodedata import east_asian_width
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from bsem_stan._types import Array
from bsem_stan.errors import ModelError, listed, suggestion
from bsem_stan.inference.draws import Draws
from bsem_stan.inference.fit import Fit, Names
from bsem_stan.inference.threads import one_blas_thread
from bsem_stan.workflow import checks
from bsem_stan.workflow.canvas import axes, panels
from bsem_stan.workflow.replicates import Outcomes, replicated
from bsem_stan.workflow.simulation import prior_sketch

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
GREY = "#8a8a8a"
MAX_PANELS = 120
MAX_ROWS = 400
DEFAULT_OUTCOMES = 28

_DEFAULT_PANELS = 9
_DEFAULT_ROWS = 60
_MOST_LEVELS = 12  # an outcome with more values is binned
_SAMPLED_VALUES = 20_000  # of each replicate, to choose the bins

_priors: WeakKeyDictionary[Fit[Any], Draws] = WeakKeyDictionary()


def trace(fit: Fit[Any], names: Names = None, *, ax: Any = None) -> Any:
    """Plot each chain's draws in order; by default, of the slowest parameters of each kind."""
    chosen = _parameters(fit, names, ax)
    grid = _Grid(chosen, ax, "draw", "")
    for (panel, _), chains in zip(grid, checks.by_chain(fit, chosen), strict=True):
        panel.set_prop_cycle(color=COLOURS)
        panel.plot(np.arange(1, chains.shape[1] + 1), chains.T, linewidth=0.4, alpha=0.6)
        panel.margins(x=0)
    return grid.result


def rank(fit: Fit[Any], names: Names = None, *, ax: Any = None) -> Any:
    """Plot a histogram of each chain's ranks among all draws. Agreeing chains are flat."""
    chosen = _parameters(fit, names, ax)
    grid = _Grid(chosen, ax, "rank among all draws", "chain")
    edges = np.linspace(0, 1, 21)
    for (panel, _), chains in zip(grid, checks.by_chain(fit, chosen), strict=True):
        ranks = (pd.Series(chains.ravel()).rank().to_numpy() - 0.5) / chains.size
        shares = np.array([np.histogram(row, edges)[0] for row in ranks.reshape(chains.shape)])
        heights = 0.9 * shares / shares.max()
        for i, row in enumerate(heights):
            panel.stairs(i + 1 + row, edges, baseline=i + 1, fill=True, color=_colour(i))
        numbers = np.arange(1, len(chains) + 1)
        panel.hlines(numbers + heights.mean(), 0, 1, color="black", linewidth=0.5)
        panel.set_yticks(numbers[:8] + 0.4, map(str, numbers[:8]))
    return grid.result


def autocorrelation(fit: Fit[Any], names: Names = None, *, ax: Any = None) -> Any:
    """Plot each chain's autocorrelation by lag."""
    chosen = _parameters(fit, names, ax)
    grid = _Grid(chosen, ax, "lag", "correlation")
    series = checks.by_chain(fit, chosen)
    correlations = checks.autocorrelation(series, min(30, series.shape[2] - 1))
    for (panel, _), chains in zip(grid, correlations, strict=True):
        panel.axhline(0, color=GREY, linewidth=0.6)
        panel.set_prop_cycle(color=COLOURS)
        panel.plot(chains.T, linewidth=1)
        panel.set_ylim(min(-0.2, correlations.min() - 0.05), 1.05)
    return grid.result


def prior_posterior(fit: Fit[Any], names: Names = None, *, ax: Any = None) -> Any:
    """Plot the posterior's histogram under the prior's density, near the posterior."""
    chosen = _parameters(fit, names, ax, among=fit.naming["prior"] != "")
    prior = _prior(fit)
    grid = _Grid(chosen, ax, "", "density")
    for panel, name in grid:
        low, high = np.quantile(fit.draws[name], [0.002, 0.998])
        margin = (high - low) or 1.0
        ends = np.quantile(prior[name], [0.002, 0.998])
        low, high = np.clip(ends, [low - margin, high], [low, high + margin])
        counts, edges = np.histogram(fit.draws[name], 50, (low, high))
        heights = counts / len(fit.draws) / np.diff(edges)
        panel.stairs(heights, edges, fill=True, color=COLOURS[0], alpha=0.75)
        panel.plot(edges, _smoothed(prior[name], edges), color=COLOURS[1], linewidth=1.3)
        panel.set_yticks([])
    grid.key({"posterior": COLOURS[0], "prior": COLOURS[1]})
    return grid.result


def predictive(fit: Fit[Any], names: Names = None, *, ax: Any = None) -> Any:
    """Plot the named outcomes against replicates from the posterior."""
    return _predictive(*replicated(fit, fit.draws), names, ax)


def prior_predictive(fit: Fit[Any], names: Names = None, *, ax: Any = None) -> Any:
    """Plot the named outcomes against replicates from the prior."""
    return _predictive(*replicated(fit, _prior(fit)), names, ax)


def intervals(fit: Fit[Any], names: Names = None, *, ax: Axes | None = None) -> Axes:
    """Plot medians and 95% intervals, a row for each parameter."""
    free = fit.naming.index[fit.naming["prior"] != ""]
    chosen = named(names, fit.naming.index, fit.naming["variable"]) or list(free[:_DEFAULT_ROWS])
    return forest({"": fit.parameters().loc[chosen]}, "median and 95% interval", ax)


def forest(tables: dict[str, pd.DataFrame], label: str, ax: Axes | None) -> Axes:
    """Plot the intervals in several tables with one index, each in its own colour."""
    names = next(iter(tables.values())).index
    if len(names) > MAX_ROWS:
        raise ModelError(f"A plot holds up to {MAX_ROWS} rows, not {len(names)}. Name fewer.")
    labels = [_fitted(name, 60) for name in names]
    lines = 1 + max(label.count("\n") for label in labels)
    height = len(names) * max(0.13 + 0.06 * len(tables), 0.15 * lines)
    ax = axes(ax, (7.5, 1.0 + height + 0.1 * len(tables)))
    ax.axvline(0, color=GREY, linewidth=0.6)
    for i, table in enumerate(tables.values()):
        rows = np.arange(len(names)) + 0.7 * (i + 0.5) / len(tables) - 0.35
        ax.hlines(rows, table["lower"], table["upper"], color=_colour(i), linewidth=1.2)
        ax.plot(table["median"], rows, "o", color=_colour(i), markersize=3)
    ax.set_yticks(range(len(names)), labels, fontsize=8)
    ax.set(xlabel=label, ylim=(len(names) - 0.4, -0.6))
    if len(tables) > 1:
        marks = [
            Line2D([], [], color=_colour(i), marker="o", markersize=3) for i in range(len(tables))
        ]
        place: dict[str, Any] = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": 2}
        ax.legend(marks, [_fitted(key, 45) for key in tables], frameon=False, fontsize=8, **place)
    return ax


def by_prior(values: pd.Series, converged: pd.Series, ax: Axes | None) -> Axes:
    """Plot a figure of each fit in a sensitivity analysis."""
    ax = axes(ax, (6.5, 1.0 + 0.3 * len(values)))
    ax.plot(values.to_numpy(), range(len(values)), "o", color=COLOURS[0])
    for row in np.flatnonzero(~converged.to_numpy(bool)):
        place: dict[str, Any] = {"transform": ax.get_yaxis_transform(), "va": "center"}
        ax.text(0.02, int(row), "did not converge", color=COLOURS[1], fontsize=8, **place)
    ax.set_yticks(range(len(values)), [_fitted(label, 45) for label in values.index], fontsize=8)
    ax.set(xlabel=values.name, ylim=(len(values) - 0.5, -0.5))
    return ax


def calibration(ranks: pd.DataFrame, names: Names, *, ax: Any = None) -> Any:
    """Plot the distribution of ranks less the uniform, inside its simultaneous 95% band."""
    chosen = named(names, ranks.columns) or list(ranks.columns[: _room(ax, _DEFAULT_PANELS)])
    grid = _Grid(chosen, ax, "rank of the truth", "ECDF less uniform")
    for panel, name in grid:
        ordered = np.sort(ranks[name].dropna().to_numpy())
        half_width = 1.358 / np.sqrt(len(ordered))  # Kolmogorov's 95% point
        panel.axhspan(-half_width, half_width, color="#e6e6e6")
        excess = np.arange(1, len(ordered) + 1) / len(ordered) - ordered
        panel.plot([0, *ordered, 1], [0, *excess, 0], color=COLOURS[0], linewidth=1)
    return grid.result


def _predictive(observed: Outcomes, replicates: list[Outcomes], names: Names, ax: Any) -> Any:
    columns = observed.table.columns
    chosen = named(names, columns) or list(columns[: _room(ax, DEFAULT_OUTCOMES)])
    grid = _Grid(chosen, ax, "", "share")
    for panel, name in grid:
        values, weights = observed.column(name)
        others = [each.column(name) for each in replicates if name in each.table]
        own = np.unique(values)
        pooled = np.concatenate([own, *(v[:: 1 + len(v) // _SAMPLED_VALUES] for v, _ in others)])
        levels = own if len(own) > _MOST_LEVELS else np.unique(pooled)
        if discrete := len(levels) <= _MOST_LEVELS:
            edges = np.r_[levels[0] - 1, (levels[1:] + levels[:-1]) / 2, levels[-1] + 1]
            panel.set_xticks(levels if len(levels) <= 7 else levels[::2])
        else:
            edges = _bins(own, len(values), pooled)
        places = levels if discrete else (edges[1:] + edges[:-1]) / 2
        shares = [_shares(v, w, edges) for v, w in others if len(v)]
        marker = "o" if discrete else ""
        panel.plot(places, np.transpose(shares), color=COLOURS[5], alpha=0.35, linewidth=0.7)
        data = _shares(values, weights, edges)
        panel.plot(places, data, color="black", linewidth=1.4, marker=marker, markersize=3)
        panel.set_ylim(bottom=0)
    grid.key({"data": "black", "replicates": COLOURS[5]})
    return grid.result


def _smoothed(draws: Array, places: Array) -> Array:
    """Return a kernel estimate of the density, mirrored at the ends so as to keep a bound sharp."""
    width = 0.25 * np.ptp(np.quantile(draws, [0.25, 0.75])) or 1.0
    mirrored = np.r_[draws, 2 * draws.min() - draws, 2 * draws.max() - draws]
    kernels = np.exp(-0.5 * ((places[:, None] - mirrored) / width) ** 2)
    inside = (draws.min() - width / 4 <= places) & (places <= draws.max() + width / 4)
    return inside * kernels.sum(axis=1) / (len(draws) * width * np.sqrt(2 * np.pi))


def _shares(values: Array, weights: Array, edges: Array) -> Array:
    """Return the weight between each two edges; values outside them keep their share."""
    bins = np.searchsorted(edges, values, side="right")
    return np.bincount(bins, weights, len(edges) + 1)[1:-1] / weights.sum()


def _bins(values: Array, count: int, pooled: Array) -> Array:
    """Return edges that cover the data's distinct values and the bulk of the replicates."""
    low, high = np.quantile(pooled, [0.005, 0.995])
    reach = 5 * np.ptp(values)
    low, high = np.clip(
        [low, high], [values.min() - reach, values.max()], [values.min(), values.max() + reach]
    )
    width = (high - low) / np.clip(2.5 * count ** (1 / 3), 8, 40)
    step = np.diff(values).min(initial=np.inf)
    if np.allclose(values / step, np.round(values / step)) and step > width / 20:
        # Bins that held unequal numbers of possible scores would show false peaks.
        width, low = step * np.ceil(width / step), step * (np.floor(low / step) - 0.5)
    return low + width * np.arange(np.ceil((high - low) / width + 1e-9) + 1)


class _Grid:
    """A titled panel for each name."""

    def __init__(self, names: Sequence[str], ax: Any, across: str, up: str) -> None:
        if len(names) > MAX_PANELS:
            raise ModelError(
                f"A plot holds up to {MAX_PANELS} panels, not {len(names)}. Name fewer."
            )
        titles = [_fitted(name, 32) for name in names]
        lines = 1 + max(title.count("\n") for title in titles)
        self.names, self.panels = names, panels(len(names), ax, title_lines=lines)
        columns = 1 if ax is not None else self.panels[0].get_gridspec().ncols
        for i, (panel, title) in enumerate(zip(self.panels, titles, strict=True)):
            panel.set_title(title, fontsize=9, y=1)  # a given y spares a search for room
            panel.tick_params(labelsize=7)
            panel.xaxis.set_major_locator(MaxNLocator(4))
            panel.yaxis.set_major_locator(MaxNLocator(3))
            panel.set_xlabel(across if ax is not None or i >= len(names) - columns else "", size=8)
            panel.set_ylabel("" if i % columns else up, size=8)

    def __iter__(self) -> Iterator[tuple[Axes, str]]:
        return zip(self.panels, self.names, strict=True)

    @property
    def result(self) -> Any:
        return self.panels[0] if len(self.panels) == 1 else self.panels

    def key(self, colours: dict[str, str]) -> None:
        lines = [Line2D([], [], color=colour) for colour in colours.values()]
        style = {"frameon": False, "fontsize": 7, "handlelength": 1, "borderaxespad": 0}
        self.panels[0].legend(lines, colours, loc="upper right", **style)


def _colour(i: int) -> str:
    return COLOURS[i % len(COLOURS)]


def _fitted(name: str, width: int) -> str:
    """Return `name` in up to three lines of `width` letters; Chinese ones count double."""
    wide = sum(east_asian_width(letter) in "WF" for letter in name)
    return textwrap.fill(
        name, round(width / (1 + wide / max(len(name), 1))), max_lines=3, placeholder="…"
    )


def _room(ax: Any, most: int) -> int:
    return most if ax is None else np.size(ax)


def _prior(fit: Fit[Any]) -> Draws:
    """Return draws of the fit's prior, which is sampled once."""
    if fit not in _priors:
        with one_blas_thread():
            _priors[fit] = prior_sketch(fit.problem, fit.seed)
    return _priors[fit]


def named(names: Names, known: Iterable[str], kinds: pd.Series | None = None) -> list[str]:
    """Return the names asked for; one of `kinds`, such as "loading", stands for all of it."""
    known = list(known)
    chosen: list[str] = []
    for name in [] if names is None else [names] if isinstance(names, str) else names:
        members = [] if kinds is None else list(kinds.index[kinds == name])
        if name not in known and not members:
            hint = suggestion(name, known) or f" There are {listed(known)}."
            raise ModelError(f"There is no {name!r} to plot.{hint}")
        chosen += [name] if name in known else members
    return chosen


def _parameters(fit: Fit[Any], names: Names, ax: Any, among: Any = True) -> list[str]:
    """Return the names asked for, or else the slowest-mixing few, taking each kind in turn."""
    if chosen := named(names, fit.naming.index, fit.naming["variable"]):
        return chosen
    table = fit.naming.assign(ess=fit.run.convergence.ess_bulk, place=range(len(fit.naming)))
    usable = table["ess"].notna() & among
    table = (table[usable] if usable.any() else table).sort_values("ess", kind="stable")
    turns = table.assign(turn=table.groupby("variable").cumcount())
    first = turns.sort_values("turn", kind="stable").head(_room(ax, _DEFAULT_PANELS))
    return list(first.sort_values("place").index)
