"""Is a random magnetic field acting on a spin?"""

import jax.numpy as jnp

from qhtjax.models.classical.axis import Axis
from qhtjax.models.classical.diffusion import DiffusionModel
from qhtjax.models.detectors import Homodyne
from qhtjax.models.hybrid.model import HybridModel
from qhtjax.models.modulated import Modulated
from qhtjax.models.quantum.model import QuantumModel
from qhtjax.operators import excited, sigma_plus, sigma_x, sigma_y
from qhtjax.scenarios.parameters import check_positive, jump

_REACH = 8  # standard deviations of the field


def magnetometer(
    *,
    field: float = 4.0,
    field_decay: float = 0.5,
    strength: float = 1.0,
    efficiency: float = 1.0,
    pumping: float = 4.0,
    points: int = 48,
) -> tuple[QuantumModel, HybridModel]:
    """A spin ½, pumped along z and probed along x, without (h0) and with (h1) a field along y.

    The field is a stationary Ornstein-Uhlenbeck process. The hidden state of h1 is the field in
    units of its standard deviation.

    Args:
        field: The standard deviation of the Larmor frequency that the field gives.
        field_decay: The rate at which the field forgets its past.
        strength: k, for homodyne detection of √k σx.
        efficiency: The share of the probe that is detected.
        pumping: The rate at which the spin is returned to +z.
        points: Of the field's grid.
    """
    check_positive(field_decay=field_decay)

    def spin(larmor: float) -> QuantumModel:
        return QuantumModel(
            hamiltonian=Modulated(larmor / 2, sigma_y.copy()),
            initial=excited,
            detectors=[Homodyne(jump(strength, sigma_x, "strength"), efficiency=efficiency)],
            dissipators=[jump(pumping, sigma_plus, "pumping")],
        )

    hidden = DiffusionModel(
        drift=lambda x: -field_decay * x,
        diffusion=2 * field_decay,
        initial=lambda x: jnp.exp(-(x**2) / 2),
        grid=Axis(-_REACH, _REACH, points),
    )
    return spin(0.0), HybridModel(hidden=hidden, system=lambda x: spin(field * x))
