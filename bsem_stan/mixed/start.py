"""Where sampling starts when a program has too many group effects for a Hessian to be cheap."""

from dataclasses import replace

import numpy as np

from bsem_stan.inference.held import Held
from bsem_stan.inference.mode import find_mode, starting_points
from bsem_stan.stan.density import Density
from bsem_stan.stan.program import Program


def with_start(program: Program, effects: int) -> Program:
    """Return the program with a start and a metric, if its sampled `effects` are many.

    The guide has made them nearly standard normal, so only the other parameters need a search.
    It holds the effects at typical values: at 0 they would pull the variances down.
    """
    if effects <= program.dense_up_to:
        return program
    density = Density(program)
    size, typical = density.size - effects, np.random.default_rng(0).standard_normal(effects)
    mode = find_mode(Held(density, typical, size), [starting_points(density)[0][:size]])
    if not mode.found:
        return program
    start = density.values(np.pad(mode.point, (0, effects)))
    return replace(
        program, inits=(start,), inv_metric=np.append(np.diag(mode.covariance), np.ones(effects))
    )
