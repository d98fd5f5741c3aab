"""Every test is a bank of linear filters, whose outputs are summed as likelihoods."""

from typing import NamedTuple

import numpy as np
from scipy import special


class Scorer(NamedTuple):
    """The log-likelihood of class k is `ln Σ_m exp(filters[k, m]·row + offsets[k, m])`."""

    filters: np.ndarray
    offsets: np.ndarray

    def terms(self, rows: np.ndarray) -> np.ndarray:
        """`(shots, classes, filters)`, the exponents."""
        products = rows @ self.filters.reshape(self.offsets.size, -1).T
        return products.reshape(len(rows), *self.offsets.shape) + self.offsets

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return special.logsumexp(self.terms(rows), axis=2)
