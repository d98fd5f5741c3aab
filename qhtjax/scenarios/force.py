"""Is a random force acting on a mirror?"""

import numpy as np

from qhtjax.models.detectors import Homodyne
from qhtjax.models.gaussian.model import GaussianModel
from qhtjax.scenarios.parameters import check_positive, jump

_POSITION, _MOMENTUM = np.eye(2)


def force_detection(
    *,
    omega: float = 1.0,
    mass: float = 1.0,
    noise: float = 0.25,
    efficiency: float = 1.0,
    force_decay: float = 0.5,
    force_noise: float = 1.0,
) -> tuple[GaussianModel, GaussianModel]:
    """An undamped mirror whose position is measured, without (h0) and with (h1) a random force.

    This is Appendix A.2 of Tsang's paper. The mirror starts in its ground state, and the force is
    a stationary Ornstein-Uhlenbeck process.

    Args:
        omega: The angular frequency of the mirror.
        mass: The mass of the mirror, with ħ = 1.
        noise: R, the variance of the noise on the position record.
        efficiency: Q/R, the share of that noise which is quantum limited.
        force_decay: The rate at which the force forgets its past.
        force_noise: B, the variance of the noise that drives the force.
    """
    check_positive(omega=omega, mass=mass, noise=noise, efficiency=efficiency)
    position, momentum = np.diag(_POSITION), np.diag(_MOMENTUM)
    probe = jump(1 / (4 * noise * efficiency), _POSITION, "noise")
    mirror = GaussianModel.from_quantum(
        hamiltonian=mass * omega**2 * position + momentum / mass,
        detectors=[Homodyne(probe, efficiency=efficiency)],
        initial_covariance=(position / (mass * omega) + momentum * mass * omega) / 2,
    )
    pushed = mirror.attach(
        dynamics=-force_decay, process_noise=force_noise, force=_MOMENTUM[:, None]
    )
    return mirror, pushed
