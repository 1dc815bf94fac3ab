"""How large collinearity lets a standardised coefficient be, which default priors allow for."""

import numpy as np

from bsem_stan._types import Array

COVERED = 2.5  # a size, in the variables' units, that the usual defaults cover


def largest_coefficients(correlations: Array) -> Array:
    """Return the root of each predictor's variance inflation factor; 0 for a row of zeros."""
    return np.sqrt(np.abs(np.diag(np.linalg.pinv(correlations, hermitian=True))))
