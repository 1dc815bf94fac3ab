import io

import arviz_stats
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure
from scipy import signal, stats
from toy import Toy

import bsem_stan as bs
from bsem_stan.workflow import canvas, checks

Y = 3 + 2 * stats.norm.ppf((np.arange(12) + 0.5) / 12)


@pytest.fixture(scope="module")
def fit():
    model = Toy(priors={"mu": bs.Normal(0, sd=0.7), "sd": bs.HalfNormal(sd=5)})
    return model.fit({"y": Y}, seed=1, draws=1000)


def test_geweke_is_standard_normal_for_correlated_chains_and_finds_a_drift():
    noise = np.random.default_rng(0).standard_normal((500, 3000))
    chains = signal.lfilter([1], [1, -0.6], noise)
    assert checks.geweke(chains).std() == pytest.approx(1, abs=0.12)
    assert (checks.geweke(chains + np.linspace(2, 0, 3000)) > 3).all()
    np.testing.assert_allclose(checks.autocorrelation(chains, 2).mean(0), [1, 0.6, 0.36], atol=0.01)


def test_psr_is_the_ratio_of_total_to_within_chain_spread(fit):
    chains = fit.draws["mu"].reshape(4, -1)
    within, between = np.mean([np.var(c) for c in chains]), np.var(chains.mean(1), ddof=1)
    assert fit.classic_diagnostics()["psr"]["mu"] == pytest.approx(np.sqrt(1 + between / within))


def test_power_scaling_equals_arviz_with_densities_written_by_hand(fit):
    mu, sigma = (fit.draws[name].reshape(4, -1) for name in ("mu", "sigma"))
    groups = {
        "posterior": {"mu": mu, "sigma": sigma},
        "log_prior": {"all": stats.norm(0, 0.7).logpdf(mu) + stats.halfnorm(0, 5).logpdf(sigma)},
        "log_likelihood": {"y": stats.norm(mu, sigma).logpdf(Y[:, None, None]).sum(axis=0)},
    }
    tree = xr.DataTree.from_dict(
        {
            group: xr.Dataset({name: (("chain", "draw"), x) for name, x in arrays.items()})
            for group, arrays in groups.items()
        }
    )
    table = fit.power_scaling()
    for part in ("prior", "likelihood"):
        theirs = arviz_stats.psense(tree, group=part)
        np.testing.assert_allclose(table[part], [theirs["mu"], theirs["sigma"]], rtol=1e-3)
    assert table["diagnosis"]["mu"] == checks.CONFLICT


PLOTS = ["trace", "rank", "autocorrelation", "prior_posterior", "predictive", "prior_predictive"]


@pytest.mark.parametrize("kind", [*PLOTS, "intervals"])
def test_plots_take_and_return_axes(fit, kind):
    plot, ax = getattr(fit, f"plot_{kind}"), Figure().add_subplot()
    assert plot(ax=ax) is ax
    assert ax.has_data()
    with pytest.raises(bs.ModelError, match="no 'nothing' to plot"):
        plot("nothing")


def test_too_few_axes(fit):
    with pytest.raises(bs.ModelError, match="2 panels"):
        fit.plot_trace(["mu", "sigma"], ax=Figure().add_subplot())


def test_predictive_plots_weight_a_table_of_counts():
    cells = pd.DataFrame({"a": [0, 0, 1, 1], "b": [0, 1, 0, 1], "people": [70, 10, 5, 15]})
    firm = {"specificity[a]": bs.Beta(95, 5), "specificity[b]": bs.Beta(90, 10)}
    fit = bs.BROC(tests=["a", "b"], count="people", priors=firm).fit(cells, seed=1)
    *replicates, observed = fit.plot_predictive("a", ax=Figure().add_subplot()).lines
    np.testing.assert_allclose(observed.get_ydata(), [0.8, 0.2])
    assert np.mean([line.get_ydata()[1] for line in replicates]) == pytest.approx(0.2, abs=0.05)


@pytest.mark.filterwarnings("error")
def test_names_are_drawn_as_text():
    names = [r"$\nonsense$", "λ"] + ["视觉"] * bool(canvas._cjk_font())
    with canvas.offscreen():
        ax = canvas.axes()
    ax.set_yticks(range(len(names)), names)
    ax.set_xscale("log")
    ax.figure.savefig(io.BytesIO())  # a formula would fail to parse, and a missing glyph warn
    assert not ax.get_yticklabels()[0].get_parse_math()
    assert ax.get_xticklabels()[0].get_parse_math()


def test_the_prior_is_drawn_at_its_own_density(fit):
    places, heights = fit.plot_prior_posterior("mu", ax=Figure().add_subplot()).lines[0].get_data()
    # A kernel estimate from 500 draws, at an ESS of 100, has an SD under 0.06 at the mode.
    np.testing.assert_allclose(heights, stats.norm(0, 0.7).pdf(places), atol=0.18)
