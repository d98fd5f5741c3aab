"""Which state was a transmon in, given the pulse that its resonator sent back?"""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from qhtjax.models.detectors import Heterodyne
from qhtjax.models.modulated import Modulated
from qhtjax.models.quantum.model import QuantumModel
from qhtjax.operators import destroy, fock, number
from qhtjax.scenarios.parameters import check_positive, check_rates
from qhtjax.status import python_integer
from qhtjax.tracing import as_inexact, is_concrete


class ReadoutPulse(eqx.Module):
    """A drive from time 0 to `length`: `amplitudes`, interpolated linearly, with sin² edges."""

    amplitudes: Any
    rise: Any
    length: Any

    def __call__(self, time: Any) -> Array:
        knots = self.length * jnp.linspace(0, 1, len(self.amplitudes))
        edge = jnp.clip(jnp.minimum(time, self.length - time) / self.rise, 0, 1)
        return jnp.interp(time, knots, self.amplitudes) * jnp.sin(jnp.pi / 2 * edge) ** 2


def dispersive_readout(
    *,
    kappa: float = 12.6,
    chi: float = 6.3,
    photons: float = 3.0,
    efficiency: float = 0.4,
    decay: float = 0.05,
    occupation: float = 0.02,
    length: float = 0.5,
    rise: float = 0.05,
    amplitudes: Any = 1.0,
    levels: int = 18,
    transmon_levels: int = 3,
) -> tuple[QuantumModel, QuantumModel]:
    """A transmon in its ground (h0) or excited state (h1), read through a resonator. Times in µs.

    `H = χ(1 - 2b†b)a†a + ε(t)(a + a†)`, for a drive midway between the resonator's frequencies
    under h0 and h1. The resonator starts empty, and its output `√κ a` is heterodyned. The
    transmon is the first factor of the tensor product.

    Args:
        kappa: κ, the resonator's linewidth, in radians per µs.
        chi: χ, half the shift of the resonator for each quantum in the transmon.
        photons: The mean number that an amplitude of 1 would hold in the steady state.
        efficiency: The share of the output that is detected.
        decay: γ, the rate 1/T₁ of the transmon at zero temperature.
        occupation: N, the mean number of quanta in the transmon's bath.
        length: Of the pulse, with its edges.
        rise: The length of each of the pulse's two sin² edges.
        amplitudes: Of the pulse: a number, or real values evenly spaced from its start to its end.
        levels: Of the resonator.
        transmon_levels: Of the transmon.

    >>> ground, excited = dispersive_readout(amplitudes=[2.0, 1.0, 1.0, 0.5])
    >>> excited.dimension, excited.channels
    (54, (2, 0))
    """
    check_positive(kappa=kappa, photons=photons, length=length, rise=rise)
    check_rates(decay=decay, occupation=occupation)
    if is_concrete(rise, length) and 2 * rise > length:
        raise ValueError(f"`rise` must be at most half of `length`, {length / 2:g}, not {rise}.")
    amplitudes = as_inexact(amplitudes, "`amplitudes`")
    if amplitudes.ndim > 1 or not amplitudes.size or jnp.iscomplexobj(amplitudes):
        raise ValueError("`amplitudes` must be a real number, or a vector of one or more.")
    levels = python_integer(levels, "levels", least=2)
    transmon_levels = python_integer(transmon_levels, "transmon_levels", least=2)

    a = np.kron(np.eye(transmon_levels), destroy(levels))
    b = np.kron(destroy(transmon_levels), np.eye(levels))
    shift = np.kron(np.eye(transmon_levels) - 2 * number(transmon_levels), number(levels))
    drive = photons**0.5 * (kappa**2 / 4 + chi**2) ** 0.5
    pulse = ReadoutPulse(
        drive * amplitudes.reshape(-1), as_inexact(rise, "`rise`"), as_inexact(length, "`length`")
    )
    h0, h1 = (
        QuantumModel(
            hamiltonian=Modulated(chi, shift) + Modulated(pulse, a + a.T),
            initial=np.kron(fock(transmon_levels, level), fock(levels, 0)),
            detectors=[Heterodyne(Modulated(kappa**0.5, a), efficiency=efficiency)],
            dissipators=[
                Modulated(decay**0.5 * (1 + occupation) ** 0.5, b),
                Modulated(decay**0.5 * occupation**0.5, b.T),
            ],
            truncated=[levels * (k + 1) - 1 for k in range(transmon_levels)],
        )
        for level in (0, 1)
    )
    return h0, h1
