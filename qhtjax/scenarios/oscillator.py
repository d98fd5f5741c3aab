"""Is an oscillator in a thermal bath quantum? Its energy can tell, and its quadratures cannot.

These are Eqs. 15 to 21 of Tsang's paper, in the frame that turns with the oscillator. Both
hypotheses start in their steady state, and have the mean energy N + ½. Give a measured record
in the paper's units through `qht.Calibration(noise=R)`.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from qhtjax.models.classical.axis import Axis
from qhtjax.models.classical.diffusion import DiffusionModel
from qhtjax.models.classical.markov import MarkovModel
from qhtjax.models.quantum.model import QuantumModel
from qhtjax.operators import destroy
from qhtjax.scenarios.parameters import check_positive, check_rates, jump
from qhtjax.status import python_integer, python_number
from qhtjax.tracing import is_concrete

_MOST_LEVELS = 4096
_DEPTH = 24  # nats of thermal tail that are kept, so that 1e9 trajectories stay inside
_STRETCH = 16


def energy_quantization(
    *,
    decay: float = 1.0,
    occupation: float = 0.5,
    noise: float = 0.05,
    levels: int | None = None,
    points: int | None = None,
) -> tuple[DiffusionModel, MarkovModel]:
    """A measured energy that varies continuously (h0) or jumps between n + ½ (h1).

    The measurement cannot see the phase, so the classical oscillator reduces to
    `dE = γ(N + ½ - E) dt + √(γ(2N + 1)E) dW`, and the quantum one to its populations.

    Args:
        decay: γ, the rate at which the energy relaxes.
        occupation: N, the mean number of quanta.
        noise: R, the variance of the noise on the energy record.
        levels: Of the quantum oscillator. By default enough for any record that either gives.
        points: Of the classical energy's grid, which reaches as high. By default enough.
    """
    check_positive(decay=decay, noise=noise)
    check_rates(occupation=occupation)
    energy = occupation + 0.5
    if levels is None:
        levels = math.ceil(_DEPTH * (_number(occupation, "levels") + 0.5)) + 2
    levels = _check_levels(levels)
    if points is None:
        mean, sharpness = _number(energy, "points"), _number(decay * noise, "points")
        # The filter knows an energy E to about (γ(2N + 1)ER)^¼.
        width = min((2 * mean * mean * sharpness) ** 0.25, mean)
        points = 16 * math.ceil(levels / width / 8)

    classical = DiffusionModel(
        drift=lambda x: decay * (energy - x),
        diffusion=lambda x: 2 * decay * energy * x,
        observation=lambda x: x / noise**0.5,
        initial=lambda x: jnp.exp(-x / energy),
        grid=Axis(0, levels, points, edges=("reflecting", "truncated"), stretch=_STRETCH),
    )
    steps = np.diag(np.arange(1.0, levels), 1)
    quantum = MarkovModel(
        rates=decay * (occupation * steps + (occupation + 1) * steps.T),
        initial=_thermal(occupation, levels),
        signals=(np.arange(levels) + 0.5) / noise**0.5,
        cutoff=[-1],
    )
    return classical, quantum


def quadrature_equivalence(
    *,
    decay: float = 1.0,
    occupation: float = 0.5,
    noise: float = 0.25,
    efficiency: float = 1.0,
    angle: float = 0.7,
    levels: int | None = None,
    points: int | None = None,
) -> tuple[DiffusionModel, QuantumModel]:
    """One measured quadrature of a classical (h0) or a quantum (h1) oscillator. ln Λ stays at 0.

    Args:
        decay: γ, the rate at which the energy relaxes.
        occupation: N, the mean number of quanta.
        noise: R, the variance of the noise on the record.
        efficiency: Q/R, the share of that noise which is quantum limited.
        angle: θ, for the quadrature q cos θ + p sin θ.
        levels: Of the quantum oscillator. By default enough for the heating by back-action.
        points: Along each axis of the classical grid. By default enough.
    """
    check_positive(decay=decay, noise=noise, efficiency=efficiency)
    check_rates(occupation=occupation)
    variance = _number(occupation, "occupation") + 0.5
    if levels is None:
        heated = variance + 1 / _number(4 * decay * noise * efficiency, "levels")
        levels = 8 * math.ceil((20 * variance + 11 * heated) / 8)
    if points is None:
        rate = _number(decay * noise, "points")
        known = math.sqrt(rate * rate / 4 + rate * variance) - rate / 2  # the filter's variance
        points = 8 * math.ceil(5 * math.sqrt(variance / known))

    cos, sin, reach = jnp.cos(angle), jnp.sin(angle), 7.5 * math.sqrt(variance)
    classical = DiffusionModel(
        drift=lambda x: -decay / 2 * x,
        diffusion=decay * variance,
        observation=lambda x: (x[0] * cos + x[1] * sin) / noise**0.5,
        initial=lambda x: jnp.exp(-(x @ x) / (2 * variance)),
        grid=[Axis(-reach, reach, points)] * 2,
    )
    a = destroy(_check_levels(levels))
    turned = a * np.exp(-1j * python_number(angle, "angle", positive=False)) / math.sqrt(2)
    quantum = QuantumModel.from_variances(
        c=turned + turned.conj().T,
        Q=noise * efficiency,
        R=noise,
        initial=np.diag(_thermal(occupation, levels)),
        dissipators=[
            jump(decay * (occupation + 1), a, "decay"),
            jump(decay * occupation, a.T, "decay"),
        ],
    )
    return classical, quantum


def _check_levels(levels: Any) -> int:
    if python_integer(levels, "levels", least=2) > _MOST_LEVELS:
        raise ValueError(
            f"The oscillator would have {levels:,.0f} `levels`, and the limit is {_MOST_LEVELS:,}. "
            "Give fewer, or a smaller `occupation`."
        )
    return int(levels)


def _thermal(occupation: Any, levels: int) -> Any:
    weights = (occupation / (occupation + 1)) ** np.arange(float(levels))
    return weights / weights.sum()


def _number(value: Any, name: str) -> float:
    """A value from which the size `name` is chosen."""
    if not is_concrete(value):
        raise ValueError(f"A scenario cannot size itself from traced parameters: give `{name}`.")
    return float(value)
