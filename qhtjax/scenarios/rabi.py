"""How hard is an atom being driven?"""

import math
from typing import Any

from qhtjax.models.detectors import Counter, Heterodyne, Homodyne
from qhtjax.models.quantum.model import QuantumModel
from qhtjax.operators import ground, sigma_minus, sigma_x
from qhtjax.scenarios.parameters import jump

_DETECTORS: dict[str, Any] = {"homodyne": Homodyne, "heterodyne": Heterodyne, "counting": Counter}


def rabi_frequency(
    *,
    omega0: float = 1.0,
    omega1: float = 2.0,
    decay: float = 1.0,
    efficiency: float = 1.0,
    detection: str = "homodyne",
    phase: float = math.pi / 2,
) -> tuple[QuantumModel, QuantumModel]:
    """A driven two-level atom, `H = Ω σx/2` and `L = √γ σ₋`, that starts in its ground state.

    Args:
        omega0: The Rabi frequency Ω under h0.
        omega1: The Rabi frequency Ω under h1.
        decay: The decay rate γ.
        efficiency: The share of the fluorescence that is detected.
        detection: homodyne, heterodyne or counting.
        phase: The homodyne phase in radians. At π/2 the current follows the Rabi oscillation.
    """
    if detection not in _DETECTORS:
        raise ValueError(f"`detection` must be one of {', '.join(_DETECTORS)}, not {detection!r}.")
    settings = {"efficiency": efficiency} | ({"phase": phase} if detection == "homodyne" else {})
    detector = _DETECTORS[detection](jump(decay, sigma_minus, "decay"), **settings)

    def atom(omega: float) -> QuantumModel:
        return QuantumModel(hamiltonian=omega / 2 * sigma_x, initial=ground, detectors=[detector])

    return atom(omega0), atom(omega1)
