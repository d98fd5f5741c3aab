"""The white part of a detector's noise: finding it, and scaling it to 1."""

from typing import Any

import jax
import numpy as np
import scipy.special

from qhtjax.tracing import array_module, as_inexact

_FLAT = 0.05  # how far a part of the spectrum may lie from the floor, beyond chance
_CHANCE = 1e-6  # that white noise puts one part further out
_PART = 1000  # frequencies in a part, for it to be known well enough to find a plateau
_HANN = 35 / 18  # neighbouring frequencies that count as one


def whitening(covariance: Any, channels: int, name: str) -> Any:
    """The lower-triangular W with `W·covariance·Wᵀ = 1`. Numbers and vectors are diagonals."""
    covariance = as_inexact(covariance, name)
    xp = array_module(covariance)
    if np.iscomplexobj(covariance) or covariance.shape not in ((), (channels,), (channels,) * 2):
        raise ValueError(
            f"{name} must be real, with shape (), ({channels},) or ({channels}, {channels})."
        )
    if covariance.ndim < 2:
        covariance = xp.diag(xp.broadcast_to(covariance, (channels,)))
    # Each channel in its own unit, so that neither the factors nor their derivatives overflow.
    if xp is np and not (covariance.diagonal() > 0).all():
        raise ValueError(f"{name} must be positive.")
    scales = xp.sqrt((np.asarray if xp is np else jax.lax.stop_gradient)(covariance).diagonal())
    correlation = covariance / scales[:, None] / scales[None]
    if xp is np and not (
        np.allclose(correlation, correlation.T) and np.linalg.eigvalsh(correlation)[0] > 1e-12
    ):
        raise ValueError(f"{name} must be positive; as a matrix, symmetric and positive definite.")
    return xp.linalg.inv(xp.linalg.cholesky(correlation)) / scales[None]


def white_floor(noise: np.ndarray, dt: float, band: Any = None) -> np.ndarray:
    """The covariance of the white part of `noise`: `(records, bins, channels)` of mean 0.

    The spectrum is cut into equal parts. Those above the lowest plateau hold peaks or drift, and
    are left out. The plateau must span half of them, and none may lie below it.
    """
    records, bins, _ = noise.shape
    window = np.sin(np.pi * np.arange(bins) / bins) ** 2
    spectrum = np.fft.rfft(noise * window[:, None], axis=1)[:, 1:] / np.linalg.norm(window)
    if band is not None:
        if np.shape(band) != (2,) or not 0 <= band[0] < band[1]:
            raise ValueError("`band` must be a lower and a higher frequency, in cycles per time.")
        frequencies = np.fft.rfftfreq(bins, dt)[1:]
        spectrum = spectrum[:, (band[0] <= frequencies) & (frequencies <= band[1])]
    width = spectrum.shape[1]
    if width < 8 or records * width < 128:
        raise ValueError(
            "The reference is too short to give its noise. It needs 256 samples, at least 16 of "
            f"them in a row, and more if `band` covers only some of 0 to {0.5 / dt:g}."
        )
    count = min(width, int(np.clip(records * width // _PART, 8, 32)))
    parts = [x.reshape(-1, x.shape[-1]) for x in np.array_split(spectrum, count, axis=1)]
    covariances = np.array([(x.conj().T @ x).real / len(x) for x in parts])
    flat = _plateau(np.diagonal(covariances, axis1=1, axis2=2), len(parts[-1]))
    if flat.all() and band is None:  # white, so no sample need be tapered
        return np.tensordot(noise, noise, ((0, 1), (0, 1))) / (records * bins - 1)
    return covariances[flat].mean(0)


def _plateau(powers: np.ndarray, size: int) -> np.ndarray:
    """Which of `powers`, each `(channels,)` and a mean of `size` frequencies, lie on the floor."""
    freedom = size / _HANN
    low, high = scipy.special.gammaincinv(freedom, [_CHANCE, 1 - _CHANCE]) / freedom
    low, high = min(low, 1 - _FLAT), max(high, 1 + _FLAT)

    def near(level: np.ndarray) -> np.ndarray:
        return ((low * level <= powers) & (powers <= high * level)).all(1)

    if (flat := near(powers.mean(0))).all():
        return flat
    if size < _PART:
        raise ValueError(
            "The reference is not white, and too short to find its white floor. Use "
            f"{16 * _PART:,} samples or more, give a `band` in which its spectrum is flat, or "
            "average it with `qht.rebin`."
        )
    level = np.quantile(powers, 0.25, axis=0)
    for _ in range(3):
        flat = near(level)
        level = powers[flat].mean(0) if flat.any() else level
    if flat.mean() < 0.5 or (powers < low * level).any():
        raise ValueError(
            "The reference has no white floor: its spectrum is not flat over half the frequencies, "
            "or falls below that level, as behind a filter. Average it and the records with "
            "`qht.rebin` until it is white, or give a `band` in which it is flat."
        )
    return flat
