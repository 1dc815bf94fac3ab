"""One self-contained page with everything that a paper reports about a fit."""

import base64
import io
import platform
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bsem_stan._version import __version__
from bsem_stan.data.writing import replacing
from bsem_stan.errors import DataError, EngineError, ModelError
from bsem_stan.inference.fit import Fit
from bsem_stan.inference.summary import Section
from bsem_stan.inference.threads import one_blas_thread
from bsem_stan.stan import engines, toolchain
from bsem_stan.stan.program import render
from bsem_stan.workflow import canvas, checks, plots, prose, wambs
from bsem_stan.workflow import tables as table_files
from bsem_stan.workflow.refits import Sensitivity
from bsem_stan.workflow.runner import Sampling

_DPI = 144
_MOST_PIXELS = 6000  # along a figure's longer side
_UNAVAILABLE = (ModelError, DataError, EngineError)


@dataclass(frozen=True)
class Picture:
    """A figure as a PNG in base 64, with its width on the page in pixels."""

    caption: str
    png: str
    width: int


Block = Section | Picture


def write_report(
    fit: Fit[Any],
    path: str | PathLike[str],
    *,
    title: str | None = None,
    sensitivity: bool | Sensitivity | Iterable[Sensitivity] = True,
    tables: str | PathLike[str] | None = None,
    executor: Executor | None = None,
    workers: int | None = 1,
    progress: bool | None = None,
) -> Path:
    """Write the report of `fit` as HTML that needs no other file and no network.

    Args:
        sensitivity: True runs the refits of the WAMBS checklist, and False none. Results of
            `bs.sensitivity` are shown beside those refits.
        tables: A folder that gets each of the report's tables as CSV, Markdown and LaTeX.
        executor, workers: Where the refits run; by default here, with their chains in parallel.
    """
    path = Path(path)
    if path.is_dir() or not path.parent.is_dir():
        raise DataError(f"Cannot write {str(path)!r}. Name a file in a folder that exists.")
    analyses = _analyses(sensitivity)
    with one_blas_thread():
        refits = None
        if sensitivity is not False and fit.converged:
            how = {"executor": executor, "workers": workers, "show_progress": progress}
            refits = wambs.Refits.of(fit, _sampling(fit), how)
        classic = checks.classic_diagnostics(fit)
        points = wambs.checklist(fit, classic, refits, analyses)
        shown = [*([refits.analysis] if refits else []), *analyses]
        parts: dict[str, list[Section]] = {"Model": [], "Fit": [], "Estimates": []}
        for section in fit.sections():
            parts[_chapter(section)].append(section)
        chapters = {
            "Sample": list(_sample(fit)),
            "Model": list(_model(fit, parts["Model"])),
            "Priors": list(_priors(fit)),
            "Software and settings": list(_settings(fit)),
            "Convergence": list(_convergence(fit, classic)),
            "Fit": list(_fit(fit, parts["Fit"])),
            "Estimates": list(_estimates(fit, parts["Estimates"])),
            "Sensitivity": list(_sensitivity(fit, shown)),
        }
    page = render(
        "report/page.html.j2",
        title=title or fit.model.describe()[0],
        fit=fit,
        checks=fit.diagnostics(),
        chapters=chapters,
        points=points,
        methods=prose.methods(fit, shown),
        cells=table_files.cells,
    )
    with replacing(path) as file:
        file.write(page.encode())
    if tables is not None:
        checklist = pd.DataFrame(map(vars, points), pd.RangeIndex(1, 11, name="point"))
        sections = [block for blocks in chapters.values() for block in blocks]
        _write_tables(Path(tables), [*sections, Section("WAMBS checklist", checklist)])
    return path


def _analyses(given: Any) -> list[Sensitivity]:
    analyses = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(each, bool | Sensitivity) for each in analyses):
        raise ModelError("sensitivity= takes True, False, or results of bs.sensitivity.")
    return [each for each in analyses if isinstance(each, Sensitivity)]


def _sampling(fit: Fit[Any]) -> Sampling:
    """Return the fit's own settings; a fit may be opened on a machine that lacks its engine."""
    available = fit.engine == engines.Embedded.name or toolchain.find()
    return Sampling(fit.settings, fit.engine if available else engines.Embedded.name)


def _sample(fit: Fit[Any]) -> Iterator[Block]:
    yield Section(notes=(prose.sample(fit),))
    if not isinstance(fit.data, pd.DataFrame):
        return
    numbers = fit.data.select_dtypes("number").astype(float)
    counts = {
        "observed": fit.data.count(),
        "missing": fit.data.isna().sum(),
        "% missing": 100 * fit.data.isna().mean(),
        "distinct": fit.data.nunique(),
    }
    moments = {
        "mean": numbers.mean(),
        "sd": numbers.std(),
        "min": numbers.min(),
        "max": numbers.max(),
    }
    yield Section("Variables", pd.DataFrame(counts).join(pd.DataFrame(moments)))


def _model(fit: Fit[Any], sections: list[Section]) -> Iterator[Block]:
    for section in sections:  # the page gives the model's own lines already
        notes = tuple(note for note in section.notes if note not in fit.model.describe())
        yield replace(section, notes=notes)
    for caption, plot in fit.figures().items():
        if "diagram" in caption.lower():
            yield _picture(caption, plot)


def _priors(fit: Fit[Any]) -> Iterator[Block]:
    rows = {prior: ", ".join(names) for prior, names in prose.by_prior(fit).items()}
    table = pd.Series(rows, name="parameters").rename_axis("prior").to_frame()
    yield Section("Each prior", table)
    yield _picture("Priors against posteriors", partial(plots.prior_posterior, fit))
    yield _picture(_replicates(fit, "prior"), partial(plots.prior_predictive, fit))


def _settings(fit: Fit[Any]) -> Iterator[Block]:
    chains, draws, _ = fit.draws.values.shape
    settings = {
        "Sampled with": f"{fit.software} ({fit.engine} engine)",
        "Sampler": "Stan's no-U-turn sampler",
        "Chains": chains,
        "Draws kept in each chain": draws,
        "Seed": fit.seed,
        "Report written with": f"bsem_stan {__version__}, Python {platform.python_version()}, "
        f"NumPy {np.__version__}, pandas {pd.__version__}",
    }
    table = pd.Series(settings, name="value").astype(str).rename_axis("setting").to_frame()
    yield Section("Settings", table, fit.diagnostics().log)


def _convergence(fit: Fit[Any], classic: pd.DataFrame) -> Iterator[Block]:
    run = fit.diagnostics()
    notes = (
        f"{'Converged' if run.converged else 'Not converged'}: {run.figures}. The lowest E-BFMI "
        f"of a chain is {min(run.ebfmi):.2f} (under 0.3 is poor), and {run.max_depth_hits} draws "
        "reached the greatest tree depth.",
        "The plots show up to 9 parameters: of each kind, those that mix most slowly.",
    )
    yield Section(notes=notes)
    yield _picture("Traces, a colour for each chain", partial(plots.trace, fit))
    yield _picture("Ranks, which are flat when the chains agree", partial(plots.rank, fit))
    yield _picture("Autocorrelation", partial(plots.autocorrelation, fit))
    modern = fit.parameters().loc[classic.index, ["rhat", "ess_bulk", "ess_tail"]]
    yield Section("Convergence of each parameter", modern.join(classic))


def _fit(fit: Fit[Any], sections: list[Section]) -> Iterator[Block]:
    if not fit.converged:
        yield Section(notes=("The fit did not converge, so it is not assessed.",))
        return
    yield from sections
    criteria = (fit.marginal_likelihood, fit.loo, fit.dic)
    notes = [_or_reason(criterion) for criterion in criteria]
    yield Section(
        "Evidence and information criteria",
        notes=(*notes, *filter(None, [fit.problem.evidence_refusal()])),
    )
    yield _picture(_replicates(fit, "posterior"), partial(plots.predictive, fit))


def _replicates(fit: Fit[Any], source: str) -> str:
    """Return the caption of a predictive plot."""
    count, shown = len(fit.problem.outcomes().columns), plots.DEFAULT_OUTCOMES
    some = f", for the first {shown} of {count} outcomes" if count > shown else ""
    return f"Data against replicates from the {source}{some}"


def _chapter(section: Section) -> str:
    """Return the chapter in which a section of the family's summary belongs."""
    if re.search(r"\b(fit|predictive)\b", section.heading, re.IGNORECASE):
        return "Fit"
    return "Model" if section.heading == "Model" else "Estimates"


def _estimates(fit: Fit[Any], sections: list[Section]) -> Iterator[Block]:
    warning = () if fit.converged else ("The fit did not converge: do not use these estimates.",)
    yield Section(notes=(*warning, "The columns lower and upper bound central intervals."))
    yield from sections
    for caption, plot in fit.figures().items():
        if "diagram" not in caption.lower():
            yield _picture(caption, plot)


def _sensitivity(fit: Fit[Any], analyses: list[Sensitivity]) -> Iterator[Block]:
    for analysis in analyses:
        yield from analysis.sections()
        if analysis.reference is not None:
            yield _picture("The parameters that move most", analysis.plot)
    try:
        table = checks.power_scaling(fit)
    except _UNAVAILABLE as error:
        yield Section("Power-scaling", notes=(str(error),))
    else:
        yield Section("Power-scaling", table, (wambs.power_scaling_note(table),))


def _or_reason(compute: Callable[[], object]) -> str:
    try:
        return str(compute())
    except _UNAVAILABLE as error:
        return f"No {compute.__name__.replace('_', ' ')}: {error}"


def _picture(caption: str, plot: Callable[[], Any]) -> Block:
    """Return a plot as a picture, or a note on why this fit has none."""
    try:
        with canvas.offscreen():
            figure = np.ravel(plot())[0].figure
    except _UNAVAILABLE as error:
        return Section(notes=(f"{caption}: not drawn. {error}",))
    content = io.BytesIO()
    dpi = min(_DPI, _MOST_PIXELS / max(figure.get_size_inches()))
    figure.savefig(content, format="png", dpi=dpi, metadata={"Software": None})
    width = round(96 * figure.get_figwidth())
    return Picture(caption, base64.b64encode(content.getvalue()).decode(), width)


def _write_tables(folder: Path, blocks: list[Block]) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DataError(f"Cannot make the folder {str(folder)!r}: {error.strerror}.") from error
    sections = [b for b in blocks if isinstance(b, Section) and b.table is not None]
    for number, section in enumerate(sections, 1):
        stem = (
            "-".join(re.findall(r"\w+", section.heading.lower().partition(";")[0]))[:50] or "table"
        )
        for suffix in table_files.WRITERS:
            table_files.write_table(section.table, folder / f"{number:02}-{stem}{suffix}")
