"""A model of each kind for the survey, as a function of one parameter that JAX may trace."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.sparse

import qhtjax as qht
from qhtjax.operators import destroy, fock, ground, number, sigma_minus, sigma_x, sigma_z

NULL, TRUE = 1.0, 1.3  # the parameter under h0 and h1
LADDER = destroy(3)


def qutrit(x: float, detectors: list | None = None) -> qht.QuantumModel:
    return qht.QuantumModel(
        hamiltonian=0.7 * x * (LADDER + LADDER.T) + np.diag([0, 0.2, -0.5]),
        initial=fock(3, 0),
        detectors=detectors or [qht.Homodyne(0.9 * LADDER, efficiency=0.7, phase=1.2)],
        dissipators=[0.25 * number(3)],
    )


def counting(x: float) -> qht.QuantumModel:
    return qutrit(x, [qht.Counter(1.1 * LADDER, efficiency=0.45, dark_rate=0.03)])


def qubit(hamiltonian: object, *detectors: object) -> qht.QuantumModel:
    return qht.QuantumModel(hamiltonian=hamiltonian, initial=ground, detectors=detectors)


def atom(x: float) -> qht.QuantumModel:
    return qubit(0.85 * x * sigma_x, qht.Homodyne(sigma_minus, efficiency=0.75, phase=1.4))


def pulsed(x: float) -> qht.QuantumModel:
    drive = qht.Modulated(_envelope, 1.2 * x * sigma_x)
    return qubit(0.15 * sigma_z + drive, qht.Heterodyne(0.8 * sigma_minus, efficiency=0.85))


def _envelope(time: float) -> float:
    return jnp.cos(0.7 * time)


def cavity(x: float) -> qht.QuantumModel:
    """A qubit that shifts a driven cavity of 14 levels."""
    a = scipy.sparse.csr_array(np.kron(np.eye(2), destroy(14)))
    spin_x, spin_z = (scipy.sparse.csr_array(np.kron(s, np.eye(14))) for s in (sigma_x, sigma_z))
    return qht.QuantumModel(
        hamiltonian=qht.Modulated(0.45 * x, a + a.T) + (0.3 * spin_x + 0.2 * spin_z @ a.T @ a),
        initial=fock(28, 0),
        detectors=[qht.Homodyne(1.1 * a, efficiency=0.8, phase=1.3)],
    )


def spin(x: float) -> qht.QuantumModel:
    """A spin 45 that loses nothing, and so runs on kets."""
    m = np.arange(-45.0, 46)
    raising = scipy.sparse.diags_array(np.sqrt(45 * 46 - m[:-1] * m[1:]), offsets=-1)
    return qht.QuantumModel(
        hamiltonian=qht.Modulated(0.1 * x, raising + raising.T),
        initial=fock(91, 90),
        detectors=[qht.Homodyne(scipy.sparse.diags_array(0.025 * m))],
    )


def adaptive(x: float) -> qht.QuantumModel:
    flip = qht.FiniteStateController(settings=[[0.45j], [-0.45j]], transitions=[[1], [0]])
    return qubit(0.8 * x * sigma_x, qht.Adaptive(qht.Counter(sigma_minus, efficiency=0.9), flip))


def markov(x: float) -> qht.MarkovModel:
    rates = 0.6 * np.eye(5, k=1) + 0.9 * np.eye(5, k=-1) + 0.2 * np.eye(5, k=-4)
    levels = np.arange(5.0)
    return qht.MarkovModel(
        rates=rates,
        initial=fock(5, 2),
        signals=x * (levels - 1.5),
        click_rates=0.3 + x * levels / 4,
    )


def gaussian(x: float) -> qht.GaussianModel:
    return qht.GaussianModel(
        dynamics=1.3 * (np.eye(4, k=1) - np.eye(4, k=-1)) - 0.35 * np.eye(4),
        process_noise=x**4 * np.diag([0.5, 0.9, 0.3, 0.7]),
        observation=1.2 * np.eye(4)[[0, 3]],
        initial_mean=[0.4, 0, 0, -0.2],
        initial_covariance=0.6 * np.eye(4),
    )


def _wells(points: int, **seen: object) -> qht.DiffusionModel:
    return qht.DiffusionModel(
        drift=lambda y: 0.8 * y - 0.6 * y**3,
        diffusion=0.7,
        initial=lambda y: jnp.exp(-1.5 * y**2),
        grid=qht.Axis(-3.3, 3.3, points),
        **seen,
    )


def diffusion(x: float) -> qht.DiffusionModel:
    return _wells(90, observation=lambda y: 1.4 * x * y)


def hybrid(x: float) -> qht.HybridModel:
    return qht.HybridModel(hidden=_wells(40), system=lambda y: atom(x + 0.3 * y))


def discrete(x: float) -> qht.DiscreteModel:
    angles, turn = 0.65 + 0.04 * x * np.array([-1, 1, 4]), np.linalg.qr(np.eye(3) + LADDER.T / 5)[0]
    kraus = [turn * jnp.cos(angles), turn * jnp.sin(angles)]
    return qht.DiscreteModel(kraus=kraus, initial=fock(3, 1))


def mixture(x: float) -> qht.MixtureModel:
    return qht.MixtureModel([atom(x * share) for share in (0.85, 0.95, 1.05, 1.15)])


def detected(x: float) -> qht.DetectedModel:
    return qht.DetectedModel(atom(x), bandwidths=4.5, white_noise=0.15)


def channels(x: float) -> qht.QuantumModel:
    """Sixteen currents that do not commute."""
    operators = 0.12 * np.random.default_rng(5).standard_normal((16, 3, 3))
    return qutrit(x, [qht.Homodyne(operator, efficiency=0.8) for operator in operators])


class Kind(NamedTuple):
    build: Callable[[float], qht.AbstractModel]
    records: int  # in the large size
    bins: int = 250
    dt: float = 0.04
    first_call: float = np.inf  # the most seconds

    def small(self) -> "Kind":
        return self._replace(records=min(self.records, 48), bins=60)


KINDS = {
    "quantum": Kind(qutrit, 20_000),
    "counting": Kind(counting, 20_000),
    "pulsed": Kind(pulsed, 30_000),
    "sparse": Kind(cavity, 150),
    "ket": Kind(spin, 600),
    "adaptive": Kind(adaptive, 20_000),
    "markov": Kind(markov, 20_000),
    "gaussian": Kind(gaussian, 20_000),
    "diffusion": Kind(diffusion, 300),
    "hybrid": Kind(hybrid, 300),
    "discrete": Kind(discrete, 20_000, dt=1.0),
    "mixture": Kind(mixture, 10_000),
    "detected": Kind(detected, 3000),
    "tags": Kind(counting, 5000),  # for as long as these bins would last
    "16-channels": Kind(channels, 500, first_call=5),
    "million-bins": Kind(atom, 1, bins=10**6, first_call=5),
}
