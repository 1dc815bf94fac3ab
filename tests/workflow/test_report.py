import csv
import html
import os
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from support import dataset
from toy import Toy

import bsem_stan as bs
from bsem_stan.workflow import tables, wambs

HOSTILE = ["<script>", "=1+1", "视觉"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("reports")


def sem():
    data = dataset("holzinger_swineford").rename(
        columns=dict(zip(["x1", "x2", "x3"], HOSTILE, strict=True))
    )
    return bs.CFA("f =~ " + " + ".join(f"`{name}`" for name in HOSTILE)), data


def roc():
    data = dataset("pima").head(120).rename(columns={"glu": HOSTILE[0], "true_class": HOSTILE[1]})
    return bs.BROC(HOSTILE[0], reference=HOSTILE[1], shape="normal"), data


def mixed():
    data = dataset("sleepstudy").set_axis(HOSTILE, axis=1)
    data.iloc[3, 0] = np.nan
    return bs.Mixed("`<script>` ~ `=1+1` + (1 | 视觉)"), data


@pytest.fixture(scope="module", params=[sem, roc, mixed])
def page(request, folder):
    model, data = request.param()
    fit, name = model.fit(data, seed=1), request.param.__name__
    before = fit.draws.values.copy()
    path = fit.report(folder / f"{name}.html", tables=folder / name, sensitivity=name == "mixed")
    np.testing.assert_array_equal(fit.draws.values, before)
    return path


def test_the_page_is_whole_and_names_stay_text(page):
    text = page.read_text(encoding="utf-8")
    assert "<script" not in text
    assert html.escape(HOSTILE[0]) in text
    assert all(
        link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="(.*?)"', text)
    )
    assert text.count('<span class="verdict') == 10
    assert text.count("<img") >= 7
    assert "not drawn" not in text
    assert "likelihood_power" in text


def test_its_tables_hold_no_formula_or_markup(page):
    files = list(page.with_suffix("").iterdir())
    assert len(files) >= 3 * 6
    for path in files:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix == ".csv":
            assert not any(
                cell.startswith("=") for row in csv.reader(text.splitlines()) for cell in row
            )
        else:
            assert "<script>" not in text


def open_in_browser(path, profile):
    """Return the page's DOM and its console messages."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        *("--enable-logging=stderr", f"--user-data-dir={profile}", "--dump-dom"),
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
    ]
    run = subprocess.run(
        [browser, *flags, path.as_uri()],
        capture_output=True,
        encoding="utf-8",
        timeout=300,
        check=True,
    )
    return run.stdout, [line for line in run.stderr.splitlines() if ":CONSOLE" in line]


def test_a_browser_loads_it_with_no_network_and_no_console_error(page, tmp_path):
    dom, messages = open_in_browser(page, tmp_path / "profile")
    assert messages == []
    assert "<td>&lt;script&gt;</td>" in dom
    assert dom.count("<h2") == 11


def test_the_browser_check_would_notice_an_outside_file(tmp_path):
    fit = Toy().fit({"y": [1.0, 2, 4, 3]}, seed=1)
    path = fit.report(tmp_path / "page.html", sensitivity=False)
    text = path.read_text(encoding="utf-8").replace("<main>", '<main><img src="other.png">')
    path.write_text(text, encoding="utf-8")
    assert "other.png" in open_in_browser(path, tmp_path / "profile")[1][0]


@pytest.mark.filterwarnings("ignore::bsem_stan.ConvergenceWarning")
def test_a_fit_that_did_not_converge_says_so_first(tmp_path):
    fit = Toy().fit({"y": [1.0, 2, 4, 3]}, seed=1, draws=6, chains=1)
    text = fit.report(tmp_path / "page.html").read_text(encoding="utf-8")
    assert text.index("Not converged") < text.index("<h2")
    assert "did NOT converge" in text
    assert 'class="verdict passed"' not in text


@pytest.mark.parametrize(("sd", "verdict"), [(0.2, wambs.LOOK), (50, wambs.PASSED)])
def test_the_checklist_flags_a_prior_that_drives_the_result(sd, verdict):
    fit = Toy(priors={"mu": bs.Normal(0, sd=sd)}).fit({"y": np.linspace(0, 3, 30)}, seed=1)
    how = {"executor": None, "workers": 1, "show_progress": False}
    refits = wambs.Refits.of(fit, wambs.Sampling(fit.settings, fit.engine), how)
    points = wambs.checklist(fit, fit.classic_diagnostics(), refits, [])
    assert [points[i - 1].verdict for i in (3, 8, 9)] == [wambs.PASSED, verdict, verdict]
    assert len(refits.analysis.fits[refits.rows[3][0]].draws) == 2 * len(fit.draws)


TABLE = pd.DataFrame({"@est": [-1.23456, np.nan]}, ["=1+1", "[a] x_1 ~~ <b>|50%"])


def test_csv_keeps_numbers_and_disarms_formulas(tmp_path):
    text = bs.write_table(TABLE, tmp_path / "t.csv").read_text(encoding="utf-8-sig")
    assert text == '"","\'@est"\n"\'=1+1",-1.23456\n"[a] x_1 ~~ <b>|50%",""\n'


def test_markdown():
    assert tables.to_markdown(TABLE).splitlines() == [
        "|  | @est |",
        "|:---|---:|",
        "| =1+1 | -1.235 |",
        r"| \[a\] x\_1 \~\~ &lt;b&gt;\|50% |  |",
    ]


def test_latex():
    assert tables.to_latex(TABLE).splitlines()[4:6] == [
        r"=1+1 & $-$1.235 \\",
        r"{[}a] x\_1 \textasciitilde{}\textasciitilde{} "
        r"\textless{}b\textgreater{}\textbar{}50\% &  \\",
    ]


def test_an_unknown_format_is_refused(tmp_path):
    with pytest.raises(bs.ModelError, match=r"'\.csv', '\.md', '\.tex'"):
        bs.write_table(TABLE, tmp_path / "t.docx")


def test_long_text_wraps_in_latex(tmp_path):
    table = pd.DataFrame({"finding": ["a long sentence " * 9], "p": [0.5]}, ["first"])
    opening = bs.write_table(table, tmp_path / "table.tex").read_text().splitlines()[0]
    assert re.fullmatch(r"\\begin\{tabular\}\{lp\{0\.\d+\\linewidth\}r\}", opening)
