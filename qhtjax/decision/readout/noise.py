"""The noise of a shot: correlated between channels, and coloured in time."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import fft, linalg, sparse, special

_JITTER = 1e-12  # of the mean variance, for channels or bands that hold no noise at all
_LEAST_DATA = 4  # windows for each number in a window
_SPARSE = 0.03  # the filled share of a matrix below which sparse products are faster
_BAND, _FALSE_DETAIL = 8, 1e-3  # cosines judged together, and the chance of keeping mere noise


class Noise(NamedTuple):
    """An autoregression: each sample is predicted from the `order` samples before it.

    `whitening` is the lower-triangular W for which `W·row` has independent unit noise.
    """

    whitening: np.ndarray
    order: int
    channels: int

    @property
    def _operator(self) -> Any:
        thin = (self.order + 1) * self.channels < _SPARSE * len(self.whitening)
        return sparse.csr_array(self.whitening) if thin else self.whitening

    def whiten(self, rows: np.ndarray) -> np.ndarray:
        return rows @ self._operator.T

    def filters(self, white: np.ndarray) -> np.ndarray:
        """The rows whose products with a shot are those of `white` with the whitened shot."""
        return white @ self._operator

    def smooth(self, means: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """`means` of `counts` shots, without the differences between them that noise explains.

        Left in, these would cost a filter more than it gains over a boxcar when shots are few.
        """
        common = counts @ means / counts.sum()
        white = self.whiten(means - common).reshape(len(means), -1, self.channels)
        cosines = fft.dct(white, axis=1, norm="ortho")
        band = np.arange(white.shape[1]) // _BAND
        energy = np.bincount(band, np.einsum("k,ktc->t", counts, cosines**2))
        freedom = np.bincount(band) * self.channels * (len(means) - 1)
        real = special.chdtrc(freedom, energy) < _FALSE_DETAIL
        gains = np.where(real, 1 - freedom / np.maximum(energy, freedom), 0.0)
        gains[0] = 1.0
        white = fft.idct(cosines * gains[band, None], axis=1, norm="ortho").reshape(means.shape)
        return common + linalg.solve_triangular(self.whitening, white.T, lower=True).T


def fit_noise(covariance: np.ndarray, shots: int, channels: int, orders: list[int]) -> Noise:
    """Of `orders`, the one that Akaike's criterion prefers, given the `covariance` of `shots`.

    The highest, one less than the samples, takes the covariance as it is, stationary or not.
    """
    samples, best = len(covariance) // channels, (math.inf, np.zeros(0), 0)
    for order in orders:
        size, windows = (order + 1) * channels, samples - order
        if order and shots * windows < _LEAST_DATA * size:
            break
        places = [slice(k * channels, k * channels + size) for k in range(windows)]
        pooled = sum(covariance[place, place] for place in places) / windows
        pooled += _JITTER * max(np.trace(pooled) / size, _JITTER) * np.eye(size)
        try:
            head = linalg.lapack.dtrtri(np.linalg.cholesky(pooled), lower=True)[0]
        except np.linalg.LinAlgError:  # the noise is predictable to rounding at a lower order
            break
        early, logs = head[:-channels], np.log(np.diag(head))
        misfit = np.sum(early @ covariance[:size, :size] * early) + windows * channels
        misfit -= 2 * (logs[:-channels].sum() + windows * logs[-channels:].sum())
        parameters = size * channels + len(early) ** 2 / (2 * windows)
        cost = shots * misfit + 2 * parameters / (1 - min(size / (shots * windows), 0.5))
        best = min(best, (cost, head, order), key=lambda each: each[0])
    _, head, order = best
    if not head.size:
        raise ValueError("The shots hold no noise, so there is nothing to learn.")
    whitening = np.zeros_like(covariance)
    whitening[: len(head), : len(head)] = head
    for stop in range(len(head) + channels, len(whitening) + 1, channels):
        whitening[stop - channels : stop, stop - len(head) : stop] = head[-channels:]
    return Noise(whitening, order, channels)


def orders_up_to(most: int) -> list[int]:
    return sorted({0, most, *(2**k for k in range(most.bit_length()))})
